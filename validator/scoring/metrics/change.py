"""Metrics of the change from the reference: the affected genes, the direction and the magnitude."""

import math

import numpy as np

from vecheck.arrays import Float32Array, compute_average_ranks
from vecheck.scoring.dataset import compute_pseudobulk
from vecheck.scoring.differential_expression import DifferentialGenes, compute_mean_shift, find_differential_genes
from vecheck.scoring.registry import MetricInput, UndefinedMetricError, register_metric

NO_RESPONSE_LOG_SLOPE = math.log(0.001)


def _compute_shifts(inputs: MetricInput) -> tuple[Float32Array, Float32Array]:
    """Return the predicted and the true shift of each gene's mean from the reference."""
    return compute_mean_shift(inputs.prediction, inputs.reference), compute_mean_shift(inputs.target, inputs.reference)


def _is_shift_negligible(predicted_shifts: Float32Array, true_shifts: Float32Array) -> bool:
    return bool(predicted_shifts.std() < 0.01 * true_shifts.std())


def _require_differential_genes(inputs: MetricInput, min_gene_count: int) -> DifferentialGenes:
    genes = find_differential_genes(inputs.target, inputs.reference)
    gene_count = len(genes.gene_indices)
    if gene_count < min_gene_count or _compute_shifts(inputs)[1].std() < 1e-12:
        raise UndefinedMetricError(
            f"{gene_count} genes differ between target and reference, and it needs {min_gene_count}"
        )
    return genes


def _compute_recall(gene_scores: Float32Array, genes: DifferentialGenes) -> float:
    """Return the fraction of `genes` that `gene_scores` ranks at the top (upregulated) or bottom (downregulated)."""
    ranks = np.empty(len(gene_scores), np.intp)
    # The same unstable sort as veckit's, so that ties break identically on the same CPU.
    ranks[np.argsort(-gene_scores.astype(np.float64))] = np.arange(len(gene_scores))
    upregulated_hits = (ranks[genes.upregulated] < len(genes.upregulated)).sum()
    downregulated_hits = (ranks[genes.downregulated] >= len(gene_scores) - len(genes.downregulated)).sum()
    return float((upregulated_hits + downregulated_hits) / len(genes.gene_indices))


@register_metric(4, priority=1, is_light=True)
def compute_de_score(inputs: MetricInput) -> float:
    """The share of the genes that really changed from the reference which the prediction also ranks as most changed.

    It counts only those beyond what the reference's own levels would find, and depends on the genes' means alone.

    Returns:
        The recall of differential genes, relative to a baseline that ranks genes by their reference mean.
    """
    genes = _require_differential_genes(inputs, 1)
    predicted_shifts, true_shifts = _compute_shifts(inputs)
    if _is_shift_negligible(predicted_shifts, true_shifts):
        return 0.0
    reference_means = compute_pseudobulk(inputs.reference)
    baseline_recall = max(_compute_recall(reference_means, genes), _compute_recall(-reference_means, genes))
    if baseline_recall == 1:
        raise UndefinedMetricError("the reference's own levels recover every changed gene")
    return (_compute_recall(predicted_shifts, genes) - baseline_recall) / (1 - baseline_recall)


@register_metric(4, is_light=True)
def compute_de_direction(inputs: MetricInput) -> float:
    """The rank correlation between the predicted and the true change in each gene's mean.

    The reference's level is held fixed. A prediction of no change gets 0.

    Returns:
        The partial rank correlation of the predicted and true shifts, controlling for the reference means.
    """
    predicted_shifts, true_shifts = _compute_shifts(inputs)
    if true_shifts.std() < 1e-12 or _is_shift_negligible(predicted_shifts, true_shifts):
        return 0.0
    variables = (predicted_shifts, true_shifts, compute_pseudobulk(inputs.reference))
    correlations = np.atleast_2d(np.corrcoef([compute_average_ranks(values) for values in variables]))
    if not np.isfinite(correlations).all() or abs(correlations[0, 2]) > 1 - 1e-6:
        return 0.0
    residual_covariance = correlations[0, 1] - correlations[0, 2] * correlations[1, 2]
    residual_variance_product = max((1 - correlations[0, 2] ** 2) * (1 - correlations[1, 2] ** 2), 1e-12)
    return float(np.clip(residual_covariance / math.sqrt(residual_variance_product), -1, 1))


@register_metric(4, ("T3",))
def compute_severity_slope(inputs: MetricInput) -> float:
    """The log of the size of the predicted response over the true one, on the genes that really changed.

    It is below 0 if the prediction responds too little, and above 0 if it responds too much.

    Returns:
        The log slope, through the origin, of the predicted on the true shifts of the differential genes.
    """
    genes = _require_differential_genes(inputs, 5).gene_indices
    shifts = _compute_shifts(inputs)
    if _is_shift_negligible(*shifts):
        return NO_RESPONSE_LOG_SLOPE
    predicted_shifts, true_shifts = (values[genes].astype(np.float64) for values in shifts)
    slope = true_shifts @ predicted_shifts / (true_shifts @ true_shifts)
    residuals = predicted_shifts - slope * true_shifts
    r_squared = 1 - (residuals**2).sum() / max(predicted_shifts.var() * len(genes), 1e-12)
    return math.log(slope) if slope > 0 and r_squared > 0.01 else NO_RESPONSE_LOG_SLOPE


@register_metric(4, ("T3",))
def compute_severity_ratio(inputs: MetricInput) -> float:
    """The smaller over the larger of the predicted and the true response, from `severity_slope`.

    Returns:
        The smaller of the severity slope and its reciprocal, or 0 if no response is predicted.
    """
    log_slope = compute_severity_slope(inputs)
    return math.exp(-abs(log_slope)) if log_slope > NO_RESPONSE_LOG_SLOPE else 0.0


def _to_signed_indices(genes: DifferentialGenes) -> set[int]:
    """Encode the direction in the index: a downregulated gene becomes its bitwise complement."""
    return {*genes.upregulated.tolist(), *(~genes.downregulated).tolist()}


@register_metric(4, (), is_on_task_page=True)
def compute_deg_jaccard(inputs: MetricInput) -> float:
    """The overlap of the two sets of genes that differ from the reference in the same direction.

    Returns:
        The Jaccard index of the differential genes. A gene matches only if its direction does too.
    """
    predicted_genes = _to_signed_indices(find_differential_genes(inputs.prediction, inputs.reference))
    true_genes = _to_signed_indices(find_differential_genes(inputs.target, inputs.reference))
    if not predicted_genes | true_genes:
        raise UndefinedMetricError("no gene differs from the reference, in the prediction or in the target")
    return len(predicted_genes & true_genes) / len(predicted_genes | true_genes)
