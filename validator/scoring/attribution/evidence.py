"""Descriptions of how a prediction differs from its target: the table of genes, and the names of clusters."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from vecheck.arrays import Float32Array
from vecheck.schemas.text import quote_value
from vecheck.scoring.attribution.context import AttributionContext
from vecheck.scoring.dataset import CellDataset, compute_detection_rates, compute_pseudobulk
from vecheck.scoring.metrics.summaries import compute_gene_variances

_MARKER_GENE_COUNT = 3
_MIN_SECOND_LABEL_FRACTION = 0.2


def build_gene_columns(
    prediction: CellDataset, target: CellDataset, reference_means: Float32Array, gene_names: Sequence[str]
) -> dict[str, Sequence[str] | Sequence[float]]:
    """Return the columns of the gene table. Unlike an ndarray, an `array` lets results be compared with `==`."""
    means, target_means = compute_pseudobulk(prediction), compute_pseudobulk(target)
    columns = {
        "predicted_mean": means,
        "target_mean": target_means,
        "reference_mean": reference_means,
        "difference": means - target_means,
        "predicted_zero_fraction": 1 - compute_detection_rates(prediction),
        "target_zero_fraction": 1 - compute_detection_rates(target),
        "predicted_variance": compute_gene_variances(prediction),
        "target_variance": compute_gene_variances(target),
    }
    return {"gene": gene_names} | {name: array("d", values.tolist()) for name, values in columns.items()}


def describe_cluster(context: AttributionContext, cluster: int) -> str:
    """Describe a target cluster by its most frequent labels, and by the genes most above the target's mean in it."""
    is_member = context.cluster_assignments[1] == cluster
    member_means = is_member.astype(np.float32) @ context.target.x / max(int(is_member.sum()), 1)
    genes = np.argsort(compute_pseudobulk(context.target) - member_means, kind="stable")[:_MARKER_GENE_COUNT]
    markers = ", ".join(quote_value(context.gene_names[gene]) for gene in genes.tolist())
    if context.target.labels is None:
        return f"the cells high in {markers}"
    label_counts = Counter(context.target.labels[is_member].tolist()).most_common(2)
    labels = " and ".join(
        quote_value(label)
        for rank, (label, cell_count) in enumerate(label_counts)
        if rank == 0 or cell_count >= _MIN_SECOND_LABEL_FRACTION * is_member.sum()
    )
    return f"the {labels} cells high in {markers}"
