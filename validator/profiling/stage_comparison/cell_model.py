"""A model of single measured cells: their similarity to the stage's cells, their non-zero values, and duplicates."""

import math
from typing import NamedTuple

import numpy as np

from vecheck.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    IndexArray,
    compute_group_means,
    compute_quantile,
    compute_squared_distances,
    find_nearest_centroids,
    find_run_boundaries,
    fit_k_means,
    standardize_rows,
    take_unchecked,
)
from vecheck.profiling import thresholds
from vecheck.profiling.correlations import ExpressionSample
from vecheck.profiling.stage_comparison.count_levels import find_distorted_cells
from vecheck.profiling.stage_comparison.value_stats import ValueStats, measure_values

_MAX_PROTOTYPES = 40
_CELLS_PER_PROTOTYPE = 8
_MIN_DETECTED_FEATURES = 10  # sparser cells can be equal by chance, and their statistics are noise
_SKETCH_WIDTH = 96
_TOP_GENE_COUNT = 10
_NEAR_MAXIMUM_DISTANCE = 0.1
_MAX_STEP_SIZE = 0.1  # a rule on the number of levels reports coarser values


class CellModel(NamedTuple):
    """The parameters that `measure_cells` takes from a stage."""

    detection_limit: float  # a smaller value is a model's offset or noise, not a count
    nonzero_rates: Float64Array  # of each feature
    prototypes: Float32Array  # (clusters, features): cluster means, centered and scaled to unit norm
    low_similarity: float  # the 2nd percentile of the stage's leave-one-out similarities
    neighbor_distance: float  # the median squared distance to the nearest distinct cell


class DuplicateStats(NamedTuple):
    """The repetition in a sample of cells or of positions."""

    pool_size: float  # the size of a population whose resampling gives the median copy count; inf without copies
    largest_group_fraction: float
    distinct_count: int
    row_count: int

    @classmethod
    def from_copy_counts(cls, copy_counts: IndexArray) -> DuplicateStats:
        """Summarize `copy_counts`, the number of other rows that equal each row."""
        # The interquartile mean ignores a single large group, and is less coarse than the median of small integers.
        quartile = len(copy_counts) // 4
        typical_count = float(np.sort(copy_counts)[quartile : len(copy_counts) - quartile].mean())
        pool_size = len(copy_counts) / typical_count if typical_count >= 1 else math.inf
        distinct_count = round(float((1 / (copy_counts + 1)).sum()))
        return cls(pool_size, int(copy_counts.max()) / len(copy_counts), distinct_count, len(copy_counts))

    def is_small_pool(self, stage: DuplicateStats) -> bool:
        """Return whether the rows are copies of few rows, and of fewer than a resampling of `stage` retains."""
        # Unequal weights, as in a matching or a transport plan, give a `pool_size` below the number of distinct rows.
        is_weighted = self.pool_size < self.distinct_count
        fraction = thresholds.MIN_WEIGHTED_DISTINCT_FRACTION if is_weighted else thresholds.MIN_DISTINCT_CELL_FRACTION
        min_distinct_count = fraction * min(self.row_count, stage.distinct_count)
        pool_size = max(self.pool_size, self.distinct_count)
        return pool_size < thresholds.MIN_POOL_SIZE and self.distinct_count < min_distinct_count


class CellMeasurements(NamedTuple):
    """Measurements of a sample. Each array has one value per cell, which is NaN if the cell is too sparse."""

    similarities: Float64Array  # the correlation with the most similar prototype
    typicalities: Float32Array  # the correlation with the sample's own mean
    detected_gene_counts: Float64Array  # over the entire panel
    value_spreads: Float64Array  # the standard deviation of the detected values
    max_values: Float32Array  # over the features
    zero_run_scores: Float64Array  # -log of the probability of the cell's longest run of undetected features
    is_distorted: BoolArray  # true if the values are tied as counts are, but are not multiples of one count
    is_distinct: BoolArray  # false for every duplicate of an earlier cell
    duplicates: DuplicateStats
    value_skew: float  # the median skewness of the detected values of a cell; most measured values are single counts
    detected_fraction: float  # of the feature values
    value_level_count: int  # the number of distinct values that cover 99% of the detected values
    saturated_fraction: float  # the fraction of the detected values that equal the maximum
    near_maximum_fraction: float  # the fraction within _NEAR_MAXIMUM_DISTANCE of it, beyond a chance count
    single_count_value: float  # the median of the cells' minimum detected values; it decreases with the library size
    single_count_fraction: float  # the fraction of the detected values that equal their cell's minimum
    single_count_rates: Float64Array  # P(count = 1) of each feature
    zero_excess: float  # the minimum of P(count = 0) - P(count = 1) over the most frequently detected genes
    value_stats: ValueStats

    @property
    def distinct_count(self) -> int:
        """The number of sampled cells, not counting duplicates."""
        return int(np.count_nonzero(self.is_distinct))


def fit_cell_model(rows: Float32Array, projections: Float32Array) -> CellModel:
    """Fit the model to `rows` (cells, features), clustered by their `projections` (cells, components)."""
    centers = fit_k_means(projections, min(_MAX_PROTOTYPES, 1 + len(rows) // _CELLS_PER_PROTOTYPE), iteration_count=5)
    cluster_indices = find_nearest_centroids(projections, centers)
    cluster_means = compute_group_means(rows, cluster_indices, len(centers))
    detection_limit = compute_quantile(rows[rows > 0], 0.05) / 2 if rows.any() else 0.0
    distances = _compute_sketch_distances(rows)
    distances[distances <= 1e-3 * distances.mean()] = np.inf
    neighbor_distance = np.nan_to_num(compute_quantile(distances.min(axis=1), 0.5), posinf=0)
    is_measurable = np.count_nonzero(rows > detection_limit, axis=1) >= _MIN_DETECTED_FEATURES
    similarities = _compute_held_out_similarities(rows, cluster_indices, cluster_means)
    low_similarity = compute_quantile(similarities[is_measurable], 0.02)
    nonzero_rates = np.count_nonzero(rows, axis=0) / len(rows)
    return CellModel(
        detection_limit, nonzero_rates, standardize_rows(cluster_means), low_similarity, float(neighbor_distance)
    )


def _compute_held_out_similarities(
    rows: Float32Array, cluster_indices: IndexArray, cluster_means: Float32Array
) -> Float32Array:
    """Return each row's highest correlation with a cluster mean. The mean of its own cluster excludes it."""
    profiles = standardize_rows(rows)
    cluster_sizes = np.bincount(cluster_indices).astype(np.float32)
    other_sums = cluster_means[cluster_indices] * cluster_sizes[cluster_indices, None] - rows
    correlations = profiles @ standardize_rows(cluster_means).T
    correlations[np.arange(len(rows)), cluster_indices] = np.einsum("ij,ij->i", profiles, standardize_rows(other_sums))
    similarities: Float32Array = correlations.max(axis=1)
    return similarities


def measure_cells(sample: ExpressionSample, detected_gene_counts: Float64Array, model: CellModel) -> CellMeasurements:
    """Measure `sample`. `detected_gene_counts` has each cell's non-zero count over the panel."""
    rows = sample.rows
    entry_indices = np.flatnonzero(rows > model.detection_limit)
    feature_counts = np.diff(entry_indices.searchsorted(np.arange(len(rows) + 1) * rows.shape[1]))
    is_measurable = feature_counts >= _MIN_DETECTED_FEATURES
    cell_indices = np.repeat(np.arange(len(rows)), feature_counts)
    feature_indices = entry_indices - cell_indices * rows.shape[1]
    values = rows.take(entry_indices)
    is_duplicate = _find_duplicate_pairs(rows, is_measurable, model)
    min_values = np.full(len(rows), np.inf, np.float32)
    np.minimum.at(min_values, cell_indices, values)
    single_counts = np.bincount(feature_indices[values <= 1.001 * min_values[cell_indices]], minlength=rows.shape[1])
    detection_rates = np.bincount(feature_indices, minlength=rows.shape[1]) / len(rows)
    top_genes = np.argsort(-detection_rates, kind="stable")[:_TOP_GENE_COUNT]
    sorted_values = np.sort(values)
    level_boundaries = find_run_boundaries(sorted_values)
    level_sizes = np.diff(level_boundaries)
    step_size = min(float(np.diff(sorted_values[level_boundaries[:-1]]).min(initial=1)), _MAX_STEP_SIZE)
    value_spreads, value_skews = _compute_row_moments(cell_indices, values, feature_counts)
    profiles = standardize_rows(rows)
    value_count = max(len(values), 1)
    near_maximum_count = len(values) - int(sorted_values.searchsorted(values.max(initial=0) - _NEAR_MAXIMUM_DISTANCE))
    is_distinct = is_duplicate.argmax(axis=1) == np.arange(len(rows))
    return CellMeasurements(
        similarities=np.where(is_measurable, (profiles @ model.prototypes.T).max(axis=1), np.nan),
        typicalities=profiles @ standardize_rows(profiles.mean(axis=0, keepdims=True))[0],
        detected_gene_counts=detected_gene_counts,
        value_spreads=np.where(is_measurable, value_spreads, np.nan),
        max_values=rows.max(axis=1),
        zero_run_scores=np.where(
            is_measurable, _score_zero_runs(feature_indices, feature_counts, detection_rates), np.nan
        ),
        is_distorted=find_distorted_cells(cell_indices, values, len(rows), step_size),
        is_distinct=is_distinct,
        duplicates=DuplicateStats.from_copy_counts(np.count_nonzero(is_duplicate, axis=1) - 1),
        value_skew=compute_quantile(value_skews[is_measurable], 0.5),
        detected_fraction=len(values) / rows.size,
        value_level_count=int(np.cumsum(np.sort(level_sizes)[::-1]).searchsorted(0.99 * len(values))) + 1,
        saturated_fraction=int(level_sizes[-1:].sum()) / value_count,
        near_maximum_fraction=max(near_maximum_count - thresholds.MIN_SIGNIFICANT_COUNT, 0) / value_count,
        single_count_value=compute_quantile(min_values[feature_counts > 0], 0.5),
        single_count_fraction=int(single_counts.sum()) / value_count,
        single_count_rates=single_counts / len(rows),
        zero_excess=float((1 - detection_rates - single_counts / len(rows))[top_genes].min()),
        value_stats=measure_values(sample, is_distinct, model.detection_limit, model.nonzero_rates),
    )


def _compute_row_moments(
    row_indices: IndexArray, values: Float32Array, value_counts: IndexArray
) -> tuple[Float64Array, Float64Array]:
    """Return the standard deviation and the skewness of each row. The skewness of equal values is 0."""
    squares = np.square(values, dtype=np.float64)
    means, mean_squares, mean_cubes = (
        np.bincount(row_indices, terms, len(value_counts)) / np.maximum(value_counts, 1)
        for terms in (values, squares, squares * values)
    )
    variances = np.maximum(mean_squares - means**2, 0)
    third_moments = mean_cubes - 3 * means * variances - means**3
    return np.sqrt(variances), third_moments / np.maximum(variances, 1e-4) ** 1.5


def _score_zero_runs(
    feature_indices: IndexArray, feature_counts: IndexArray, detection_rates: Float64Array
) -> Float64Array:
    """Score each row's longest run of zeros. n detections leave a gap g with a probability of n * (1 - g) ** n.

    `feature_indices` lists the detected features row by row, and `feature_counts` has their number in each row.
    """
    cumulative_rates = (np.cumsum(np.r_[0, detection_rates]) / max(detection_rates.sum(), 1e-20)).astype(np.float32)
    row_stops = np.cumsum(feature_counts)
    row_starts = row_stops - feature_counts
    # A row has one more run than it has detections. A run is empty between adjacent detections.
    run_starts = np.insert(take_unchecked(cumulative_rates[1:], feature_indices), row_starts, 0)
    run_stops = np.insert(take_unchecked(cumulative_rates, feature_indices), row_stops, cumulative_rates[-1])
    gaps = np.maximum.reduceat(run_stops - run_starts, row_starts + np.arange(len(row_starts)))
    detected_counts = np.maximum(feature_counts, 1)
    scores: Float64Array = -detected_counts * np.log1p(-gaps.clip(max=0.999)) - np.log(detected_counts)
    return scores


def _compute_sketch_distances(rows: Float32Array) -> Float32Array:
    """Approximate the squared distances between all rows with a count sketch (signed feature hashing)."""
    feature_indices = np.arange(rows.shape[1])
    hash_matrix = np.zeros((rows.shape[1], _SKETCH_WIDTH), np.float32)
    hash_matrix[feature_indices, feature_indices % _SKETCH_WIDTH] = np.sign((feature_indices**2 * math.pi) % 1 - 0.5)
    sketches = rows @ hash_matrix
    sketches -= sketches.mean(axis=0)
    return compute_squared_distances(sketches, sketches)


def _find_duplicate_pairs(rows: Float32Array, is_measurable: BoolArray, model: CellModel) -> BoolArray:
    """Return the symmetric (cells, cells) mask of near-duplicates, with a true diagonal."""
    is_duplicate = _compute_sketch_distances(rows) < thresholds.NEAR_DUPLICATE_DISTANCE_RATIO * model.neighbor_distance
    is_duplicate &= is_measurable & is_measurable[:, None]
    np.fill_diagonal(is_duplicate, val=True)
    return is_duplicate
