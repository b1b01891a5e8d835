"""Corrections of the expression values. Each changes one aspect and preserves the others as far as possible."""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from vecheck.arrays import BoolArray, Float32Array, Float64Array, IndexArray, compute_group_means, to_float32
from vecheck.schemas.text import quote_value
from vecheck.scoring.attribution.context import (
    AttributionContext,
    CorrectedPrediction,
    match_points,
)
from vecheck.scoring.attribution.evidence import describe_cluster
from vecheck.scoring.attribution.gene_means import (
    compute_scale_factors,
    match_gene_means,
    replace_expression,
    sample_balanced_indices,
    scale_genes,
)
from vecheck.scoring.attribution.spatial import align_coordinates
from vecheck.scoring.dataset import (
    CellDataset,
    ExpressionMatrix,
    compute_detection_rates,
    compute_pseudobulk,
    dense_to_csr,
    is_sparse,
    slice_columns,
    to_dense,
)
from vecheck.scoring.metrics.summaries import compute_gene_variances
from vecheck.threads import map_in_parallel

_MAX_SQUARED_ERROR_RATIO = 2  # squared differences over squared standard errors; sampling noise alone gives 1
_PROPORTION_TOLERANCE = 0.05  # fraction of the cells in a different cluster, in addition to sampling noise
_MAX_VARIANCE_RATIO = 1.25
_MAX_VARIANCE_RATIO_FROM_ZEROS = 2  # filling or adding zeros alone changes the variance by a smaller factor
_MAX_DENSITY_RATIO = 1.2
_MEAN_BIN_COUNT = 25  # bins of genes, ordered by mean, over which the effect of the zeros is averaged
_MIN_COEXPRESSION_RATIO = 0.5
_MIN_GENE_COEXPRESSION_RATIO = 0.1
_MAX_DECORRELATED_FRACTION = 0.2
_MAX_COPIES_PER_CELL = 3  # a cluster that needs more copies of its predicted cells is sampled from the target


def _transform_gene_blocks(
    context: AttributionContext,
    transform: Callable[[Float32Array, Float32Array, slice], Float32Array],
    target_rows: IndexArray,
) -> CellDataset:
    """Build a dataset from `transform(predicted_values, values_of_target_rows, gene_slice)` on dense gene blocks."""
    x, target_x = (
        matrix.tocsc() if is_sparse(matrix) else matrix
        for matrix in (context.prediction.x, context.target.x[target_rows])
    )
    step = max(1, (1 << 20) // len(context.prediction))

    def transform_block(start: int) -> ExpressionMatrix:
        genes = slice(start, start + step)
        values = transform(to_dense(slice_columns(x, genes)), to_dense(slice_columns(target_x, genes)), genes)
        values = to_float32(values)
        return dense_to_csr(values.T).T.tocsr() if is_sparse(x) else values

    blocks = map_in_parallel(transform_block, range(0, len(context.gene_names), step))
    return replace_expression(context.prediction, sparse.hstack(blocks, "csr") if is_sparse(x) else np.hstack(blocks))


def _exceeds_sampling_noise(
    context: AttributionContext, means: list[Float64Array], variances: list[Float64Array]
) -> bool:
    squared_errors = sum(
        variance / len(cells) for variance, cells in zip(variances, context.full_datasets, strict=True)
    )
    return bool(((means[0] - means[1]) ** 2).sum() > _MAX_SQUARED_ERROR_RATIO * np.sum(squared_errors))


def _format_largest_differences(context: AttributionContext, gene_stats: list[Float64Array], format_spec: str) -> str:
    actual, expected = gene_stats
    genes = np.argsort(-np.abs(actual - expected), kind="stable")[:3].tolist()
    return ", ".join(
        f"{quote_value(context.gene_names[gene])} "
        f"({actual[gene]:{format_spec}} instead of {expected[gene]:{format_spec}})"
        for gene in genes
    )


def correct_gene_means(context: AttributionContext) -> CorrectedPrediction | None:
    """Give each gene the target's mean."""
    means = [compute_pseudobulk(cells).astype(np.float64) for cells in context.full_datasets]
    if not _exceeds_sampling_noise(context, means, [compute_gene_variances(cells) for cells in context.full_datasets]):
        return None
    rms_error = math.sqrt(np.mean((means[0] - means[1]) ** 2))
    examples = _format_largest_differences(context, means, ".2f")
    evidence = f"A gene's mean is typically {rms_error:.2g} off. The furthest off are {examples}."
    return CorrectedPrediction(match_gene_means(context.prediction, means[1]), evidence)


def _assign_by_rank(sorted_values: Float32Array, rank_scores: Float32Array) -> Float32Array:
    """Assign each gene's `sorted_values` to the cells in order of `rank_scores` (non-negative). Ties break randomly."""
    cell_count = len(rank_scores)
    tie_breakers = np.random.default_rng(0).permutation(cell_count)
    # Non-negative float32 values sort like their bit patterns, and sort is several times faster than argsort.
    keys = np.ascontiguousarray(rank_scores.T, np.float32).view(np.uint32).astype(np.int64)
    keys <<= 31
    keys |= tie_breakers
    keys.sort()
    source = np.ascontiguousarray(sorted_values.T)
    result = np.zeros(keys.shape, np.float32)
    flat_indices = np.flatnonzero(source != 0)  # most values are zeros, which need no assignment
    cell_indices = np.argsort(tie_breakers).take(keys.take(flat_indices) & (1 << 31) - 1)
    result.ravel()[flat_indices - flat_indices % cell_count + cell_indices] = source.take(flat_indices)
    return result.T


def _has_detection_rate_mismatch(context: AttributionContext) -> bool:
    detection_rates = [compute_detection_rates(cells) for cells in context.full_datasets]
    return _exceeds_sampling_noise(context, detection_rates, [rates * (1 - rates) for rates in detection_rates])


def has_density_mismatch(context: AttributionContext) -> bool:
    """Return whether zeros were added or filled across all genes, which shifts every mean and distorts the clusters."""
    nonzeros_per_cell = [compute_detection_rates(cells).sum() for cells in context.full_datasets]
    return bool(max(nonzeros_per_cell) > _MAX_DENSITY_RATIO * min(nonzeros_per_cell))


def _add_mean_trend(means: Float64Array, changed_means: Float32Array) -> Float64Array:
    """Add to `means` the part of the change to `changed_means` that genes with a similar mean share."""
    gene_bins = np.array_split(np.argsort(means, kind="stable"), min(_MEAN_BIN_COUNT, len(means)))
    bin_means: Float64Array = np.array([means[genes].mean() for genes in gene_bins])
    changed_bin_means: Float64Array = np.array([changed_means[genes].mean() for genes in gene_bins])
    shifts: Float64Array = np.interp(means, bin_means, changed_bin_means - bin_means)
    shifted_means: Float64Array = (means + shifts).clip(0)
    return shifted_means


def _match_zero_fractions(values: Float32Array, matched_values: Float32Array, rates: Float64Array) -> Float32Array:
    """Give each gene of `values` its detection rate in `rates`, preserving ranks.

    The non-zero values are the prediction's own: its highest ones, or repeats of them if it has too few. Ties among
    zeros break by `matched_values`, those of the matched target cells.
    """
    nonzero_counts = np.count_nonzero(values, axis=0)
    expected_counts = np.rint(rates * len(values)).astype(np.intp)
    genes = np.repeat(np.arange(len(rates)), expected_counts)
    starts = np.cumsum(expected_counts) - expected_counts
    entry_starts = np.repeat(starts, expected_counts)
    ranks = np.arange(len(genes)) - entry_starts
    source_counts: IndexArray = np.minimum(nonzero_counts, expected_counts).take(genes)
    entry_counts: IndexArray = expected_counts.take(genes)
    source_ranks = ranks * source_counts // entry_counts
    sorted_values = np.zeros(values.shape, np.float32, order="F")
    sorted_values[-1 - ranks, genes] = np.sort(values, axis=0)[-1 - source_ranks, genes]
    return _assign_by_rank(sorted_values, values + 1e-4 * matched_values)


def correct_zero_fractions(context: AttributionContext) -> CorrectedPrediction | None:
    """Give each gene the target's fraction of zeros. No mean and no non-zero value of the target is used.

    Each gene keeps its mean. If zeros were added or filled in all genes, the alternative lets the means follow from
    the prediction's own non-zero values. Only their trend is used, as a single gene's zeros would reveal its mean.
    """
    if not _has_detection_rate_mismatch(context):
        return None
    rates = compute_detection_rates(context.target)

    def transform_values(values: Float32Array, matched_values: Float32Array, genes: slice) -> Float32Array:
        return _match_zero_fractions(values, matched_values, rates[genes])

    unscaled = _transform_gene_blocks(context, transform_values, context.matched_target_rows)

    def scale_to_means(means: Float64Array) -> CellDataset:
        return replace_expression(unscaled, scale_genes(unscaled, compute_scale_factors(unscaled, means)))

    means = compute_pseudobulk(context.prediction).astype(np.float64)
    alternative = None
    if has_density_mismatch(context):
        alternative = scale_to_means(_add_mean_trend(means, compute_pseudobulk(unscaled)))
    zero_fractions = [1 - compute_detection_rates(cells) for cells in context.full_datasets]
    evidence = (
        f"{zero_fractions[0].mean():.0%} of the values are zero, against {zero_fractions[1].mean():.0%} in the target. "
        f"The furthest off are {_format_largest_differences(context, zero_fractions, '.0%')}."
    )
    return CorrectedPrediction(scale_to_means(means), evidence, alternative)


def _decompose_by_cluster(
    values: Float32Array, clusters: IndexArray, cluster_count: int
) -> tuple[Float32Array, Float32Array]:
    """Return each cell's offset from its cluster mean, and that mean's offset from the overall mean."""
    cluster_means = compute_group_means(values, clusters, cluster_count)[clusters]
    return values - cluster_means, cluster_means - values.mean(axis=0)


def _compute_sums_of_squares(values: Float32Array, clusters: IndexArray, cluster_count: int) -> Float64Array:
    """Return the within-cluster and between-cluster sums of squares."""
    components = _decompose_by_cluster(values, clusters, cluster_count)
    return np.array([np.square(offsets).sum(dtype=np.float64) for offsets in components])


def correct_variance(context: AttributionContext) -> CorrectedPrediction | None:
    """Scale the within-cluster and between-cluster variance to the target's. Zeros and gene means are preserved."""
    squares, target_squares = (
        _compute_sums_of_squares(*sample, context.cluster_count) for sample in context.variable_gene_samples
    )
    ratios = np.array([squares[0] / target_squares[0], squares.sum() / target_squares.sum()])
    max_ratio = _MAX_VARIANCE_RATIO_FROM_ZEROS if _has_detection_rate_mismatch(context) else _MAX_VARIANCE_RATIO
    if not np.abs(np.log(ratios)).max() > math.log(max_ratio):
        return None
    within_factor, overall_factor = np.minimum(ratios**-0.5, 1e3).tolist()
    # Cells that were all shrunk towards one mean have wrong cluster assignments, so both components get one factor.
    if ratios[0] < 1:
        is_uniform = squares[1] < target_squares[1] / _MAX_VARIANCE_RATIO
    else:
        is_uniform = squares[1] > target_squares[1] * _MAX_VARIANCE_RATIO

    def transform_values(values: Float32Array, _target_values: Float32Array, _: slice) -> Float32Array:
        within, between = _decompose_by_cluster(values, context.cluster_assignments[0], context.cluster_count)
        offsets = (within + between) * overall_factor if is_uniform else within * within_factor + between
        clipped = (values.mean(axis=0) + offsets).clip(0) * (values > 0)
        scaled: Float32Array = clipped * (values.mean(axis=0) / np.maximum(clipped.mean(axis=0), 1e-12))
        return scaled

    evidence = f"The variance within a cluster is {ratios[0]:.0%} of the target's, and over all cells {ratios[1]:.0%}."
    return CorrectedPrediction(_transform_gene_blocks(context, transform_values, np.empty(0, np.intp)), evidence)


def _compute_gene_coexpression(values: Float32Array) -> Float64Array:
    """Return each gene's mean squared correlation with the others, minus its chance level. NaN for a constant gene."""
    centered = values - values.mean(axis=0)
    is_variable: BoolArray = centered.any(axis=0)
    standardized = centered.compress(is_variable, axis=1)
    norms = np.linalg.norm(standardized, axis=0)
    standardized /= norms
    square_sums = np.square(standardized.T @ standardized).sum(axis=0)
    coexpression = np.full(len(is_variable), np.nan)
    coexpression[is_variable] = (square_sums - 1) / max(is_variable.sum() - 1, 1)
    coexpression -= 1 / (len(values) - 1)
    return coexpression


def _compute_mean_coexpression(values: Float32Array) -> float:
    coexpression = _compute_gene_coexpression(values)
    return float(np.nansum(coexpression) / max(int(np.isfinite(coexpression).sum()), 1))


def _compute_decorrelated_fraction(context: AttributionContext) -> float:
    """Return the fraction of the target's co-expressed genes that keep their variance but lose their correlations."""
    (values, _), (target_values, _) = context.variable_gene_samples
    target_coexpression = _compute_gene_coexpression(target_values)
    is_coexpressed = target_coexpression > 2 / len(target_values)
    is_decorrelated = _compute_gene_coexpression(values) < _MIN_GENE_COEXPRESSION_RATIO * target_coexpression
    keeps_variance = values.var(axis=0) > target_values.var(axis=0) / _MAX_VARIANCE_RATIO
    return float((is_decorrelated & keeps_variance & is_coexpressed).sum() / max(is_coexpressed.sum(), 1))


def _has_weak_coexpression(context: AttributionContext, overall_coexpression: list[float]) -> bool:
    within_coexpression = [
        _compute_mean_coexpression(_decompose_by_cluster(*sample, context.cluster_count)[0])
        for sample in context.variable_gene_samples
    ]
    noise_level = 12 / context.variable_gene_samples[0][0].size  # six standard errors
    # Missing cell types also weaken the overall correlations, but not those within a cluster.
    actual, expected = within_coexpression if within_coexpression[1] > 2 * noise_level else overall_coexpression
    is_weaker = expected > 2 * noise_level and actual < _MIN_COEXPRESSION_RATIO * expected
    return is_weaker or _compute_decorrelated_fraction(context) > _MAX_DECORRELATED_FRACTION


def _match_rows_by_position(context: AttributionContext) -> IndexArray:
    points, target_points = align_coordinates(context)
    target_rows = sample_balanced_indices(len(target_points), len(points))
    return target_rows[match_points(points, target_points[target_rows])]


def correct_coexpression(context: AttributionContext) -> CorrectedPrediction | None:
    """Permute each gene's values among the cells to follow their rank order in the matched target cells."""
    coexpression = [_compute_mean_coexpression(values) for values, _ in context.variable_gene_samples]
    if not _has_weak_coexpression(context, coexpression):
        return None
    matched_rows = context.matched_target_rows
    has_coordinates = all(cells.coordinates is not None for cells in context.datasets)
    if has_coordinates and coexpression[0] < _MIN_COEXPRESSION_RATIO * coexpression[1]:
        matched_rows = _match_rows_by_position(context)  # the expression no longer identifies a cell's type

    def transform_values(values: Float32Array, matched_values: Float32Array, _: slice) -> Float32Array:
        return _assign_by_rank(np.sort(values, axis=0), matched_values + 1e-6 * values)

    rms_correlation, target_rms_correlation = (math.sqrt(max(mean_square, 0)) for mean_square in coexpression)
    evidence = (
        f"Two variable genes typically correlate at {rms_correlation:.3f} beyond chance, "
        f"against {target_rms_correlation:.3f} in the target."
    )
    return CorrectedPrediction(_transform_gene_blocks(context, transform_values, matched_rows), evidence)


def sample_cluster_rows(assignments: IndexArray, cell_counts: IndexArray) -> IndexArray:
    """Sample `cell_counts[cluster]` rows from each cluster."""
    rows = [np.empty(0, np.intp)]
    for cluster in np.flatnonzero(cell_counts):
        members = np.flatnonzero(assignments == cluster)
        rows.append(members[sample_balanced_indices(len(members), int(cell_counts[cluster]))])
    return np.concatenate(rows)


def _resample_clusters(context: AttributionContext, cell_counts: IndexArray, is_from_target: BoolArray) -> CellDataset:
    """Build a dataset with `cell_counts` per cluster, from the target where `is_from_target`, else the prediction."""
    rows = sample_cluster_rows(context.cluster_assignments[0], np.where(is_from_target, 0, cell_counts))
    target_rows = sample_cluster_rows(context.cluster_assignments[1], np.where(is_from_target, cell_counts, 0))
    blocks = [sparse.csr_array(context.prediction.x[rows]), sparse.csr_array(context.target.x[target_rows])]
    coordinates = None
    if context.prediction.coordinates is not None and context.target.coordinates is not None:
        points, target_points = align_coordinates(context, keep_overlapping_target=True)
        coordinates = np.vstack([points[rows], target_points[target_rows]]).astype(np.float32)
    annotations = context.prediction.annotations
    if annotations and context.target.annotations:
        annotations = annotations.select_rows(rows).append_rows(context.target.annotations.select_rows(target_rows))
    return CellDataset(sparse.vstack(blocks, "csr"), coordinates, annotations=annotations)


def correct_cell_type_proportions(context: AttributionContext) -> CorrectedPrediction | None:
    """Resample the cells to match the proportions of the target's clusters."""
    actual, expected = (
        np.bincount(clusters, minlength=context.cluster_count) / len(clusters)
        for clusters in context.cluster_assignments
    )
    noise_level = np.sqrt(expected * (1 / len(context.prediction) + 1 / len(context.target))).sum() / 2
    total_variation = np.abs(actual - expected).sum() / 2
    if total_variation < 1.5 * noise_level + _PROPORTION_TOLERANCE:
        return None
    cell_counts = np.ceil(expected * len(context.prediction)).astype(np.intp)
    cells = _resample_clusters(context, cell_counts, is_from_target=actual * _MAX_COPIES_PER_CELL < expected)
    examples = "; ".join(
        f"{describe_cluster(context, cluster)} ({actual[cluster]:.0%} instead of {expected[cluster]:.0%})"
        for cluster in np.argsort(-np.abs(actual - expected), kind="stable")[:3].tolist()
    )
    evidence = f"{total_variation:.0%} of the cells would have to change their type. The furthest off are {examples}."
    return CorrectedPrediction(cells, evidence)
