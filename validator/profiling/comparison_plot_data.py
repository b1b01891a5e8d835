"""The data for the figures that compare a prediction with a released stage or with the target."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, Float64Array, sample_stratified_rows
from vecheck.profiling.plot_data import (
    OUTLIER_RELATIVE_DISTANCE,
    build_binned_scatter,
    compute_relative_distances,
    format_plot_label,
    to_nested_tuples,
)
from vecheck.profiling.profile import FileProfile
from vecheck.profiling.stage_comparison.comparison import StageComparison
from vecheck.profiling.stage_comparison.summary import StageSummary
from vecheck.schemas.plot_data import ComparisonPlotData, SamplePlotData

_MAX_DISPLAYED_CELLS = 600
_MAX_ANNOTATED_GENES = 3
_MAX_LABELS = 12


class ComparisonSample(NamedTuple):
    """The population that a prediction is plotted against. Both arrays have one value for each panel gene."""

    name: str
    gene_means: NDArray[Any]
    detection_rates: NDArray[Any]
    label_fractions: dict[str, float]
    plot_data: SamplePlotData


def build_stage_plot_data(profile: FileProfile) -> tuple[ComparisonPlotData, ...]:
    """Build the plot data for each stage that `profile` was compared with."""
    return tuple(
        build_comparison_plot_data(profile, comparison, _build_stage_sample(comparison.stage))
        for comparison in profile.stages.comparisons
    )


def _build_stage_sample(stage: StageSummary) -> ComparisonSample:
    plot_data = build_sample_plot_data(
        stage.sampled_cell_count, stage.projections, stage.sample_stats.cluster_fractions, stage.coordinates
    )
    label_fractions = dict(zip(stage.label_names.tolist(), stage.label_fractions.tolist(), strict=True))
    return ComparisonSample(stage.name, stage.gene_means, stage.detection_rates, label_fractions, plot_data)


def build_sample_plot_data(
    sampled_cell_count: int,
    projections: Float32Array,
    cluster_fractions: Float64Array,
    coordinates: Float32Array | None,
) -> SamplePlotData:
    """Subsample a population for display. `projections` (cells, 2) and `coordinates` (cells, 3) have aligned rows."""
    displayed_rows = sample_stratified_rows(len(projections), _MAX_DISPLAYED_CELLS)
    rounded_projections = projections.astype(np.float64).round(2)
    spatial_fields: dict[str, Any] = {}
    if coordinates is not None and len(coordinates):
        inliers = displayed_rows[compute_relative_distances(coordinates[displayed_rows]) <= OUTLIER_RELATIVE_DISTANCE]
        spatial_fields["points"] = to_nested_tuples(coordinates[inliers])
        spatial_fields["first_component"] = tuple(rounded_projections[inliers, 0].tolist())
    return SamplePlotData.model_construct(
        sampled=sampled_cell_count,
        places=to_nested_tuples(rounded_projections[displayed_rows]),
        shares=tuple(cluster_fractions.tolist()),
        **spatial_fields,
    )


def build_comparison_plot_data(
    profile: FileProfile, comparison: StageComparison, comparison_sample: ComparisonSample
) -> ComparisonPlotData:
    """Pair the prediction with `comparison_sample`, which must be projected with the PCA of `comparison.stage`."""
    moments = comparison.gene_moments
    stats = comparison.sample_stats
    means = moments.means.astype(np.float32)  # drops the digits that depend on the thread count
    max_mean = float(max(means.max(), comparison_sample.gene_means.max()))
    annotated_genes = _find_largest_differences(means, comparison_sample.gene_means)
    coordinates = None if profile.coordinates is None else profile.coordinates[comparison.sampled_cell_indices]
    return ComparisonPlotData.model_construct(
        name=comparison_sample.name,
        frame=comparison.stage.name,
        own=build_sample_plot_data(stats.cell_count, comparison.projections, stats.cluster_fractions, coordinates),
        other=comparison_sample.plot_data,
        centres=to_nested_tuples(comparison.stage.pca_model.cluster_centers[:, :2].astype(np.float64).round(2)),
        gene_means=build_binned_scatter(comparison_sample.gene_means, means, max_mean or 1),
        zeros=build_binned_scatter(1 - comparison_sample.detection_rates, 1 - moments.detection_rates, 1),
        furthest=tuple(format_plot_label(profile.var.get_name(gene)) for gene in annotated_genes),
        negative_means=int(np.count_nonzero(means < 0)),
        labels=_pair_label_fractions(_compute_label_fractions(profile), comparison_sample.label_fractions),
    )


def _find_largest_differences(means: Float32Array, comparison_means: NDArray[Any]) -> list[int]:
    """Return the indices of the genes whose means differ most, by descending difference."""
    differences = np.abs(means - comparison_means)
    partitioned = np.argpartition(-differences, min(_MAX_ANNOTATED_GENES, len(differences) - 1))
    return sorted(partitioned[:_MAX_ANNOTATED_GENES].tolist(), key=lambda gene: -differences[gene])


def _compute_label_fractions(profile: FileProfile) -> dict[str, float]:
    assert profile.x.scan
    counts = profile.obs.label_counts.counts if profile.obs.label_counts else {}
    return {label: count / profile.x.scan.shape[0] for label, count in counts.items()}


def _pair_label_fractions(
    prediction: Mapping[str, float], comparison: Mapping[str, float]
) -> tuple[tuple[str, float, float], ...]:
    """Return rows of (label, prediction fraction, comparison fraction), or none if the vocabularies are disjoint."""
    if prediction.keys().isdisjoint(comparison):
        return ()
    rows = [(label, prediction.get(label, 0.0), comparison.get(label, 0.0)) for label in {**prediction, **comparison}]
    rows.sort(key=lambda row: -max(row[1:]))
    displayed = [(format_plot_label(row[0]), *row[1:]) for row in rows[:_MAX_LABELS]]
    if omitted := rows[_MAX_LABELS:]:
        label = f"all others ({len(omitted):,})"
        displayed.append((label, sum(row[1] for row in omitted), sum(row[2] for row in omitted)))
    remainders = [max(0.0, round(1 - sum(fractions.values()), 6)) for fractions in (prediction, comparison)]
    if any(remainders):  # a stage summary stores only the most frequent labels
        displayed.append(("no label, or a rare one", remainders[0], remainders[1]))
    return tuple(displayed)
