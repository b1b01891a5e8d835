"""Population statistics that a true later stage preserves, and that defective predictions do not."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vecheck.arrays import (
    Float32Array,
    Float64Array,
    compute_group_means,
    find_nearest_centroids,
)
from vecheck.profiling.correlations import ExpressionSample, compute_coexpression

_MIN_SUBSET_SIZE = 35


class StagePcaModel(NamedTuple):
    """The principal components of a stage, and its k-means centers in component space."""

    mean: Float32Array  # (features,)
    components: Float32Array  # (features, components)
    cluster_centers: Float32Array  # (clusters, components)

    def project_rows(self, rows: Float32Array) -> Float32Array:
        """Project `rows` (cells, features) to (cells, components)."""
        projections: Float32Array = (rows - self.mean) @ self.components
        return projections


class SampleSizeCurve(NamedTuple):
    """A statistic of a stage that depends on the sample size, so that a prediction is compared at its own size."""

    cell_counts: Float64Array  # ascending
    values: Float64Array

    @classmethod
    def fit(cls, compute_statistic: Callable[[slice], float], row_count: int) -> SampleSizeCurve:
        """Evaluate `compute_statistic` on all rows, and average it over interleaved subsets of decreasing size."""
        strides = [*(stride for stride in (16, 8, 3) if row_count >= stride * _MIN_SUBSET_SIZE), 1]
        values = [
            np.mean([compute_statistic(slice(start, None, stride)) for start in range(1 + stride // 3)])
            for stride in strides
        ]
        return cls(row_count / np.array(strides), np.array(values))

    def interpolate(self, cell_count: int) -> float:
        """Return the statistic for a sample of `cell_count` cells."""
        return float(np.interp(math.log(cell_count), np.log(self.cell_counts), self.values))


class SampleStats(NamedTuple):
    """Statistics of a sample of cells, over the stage's features. An unmeasurable statistic is NaN."""

    cell_count: int
    cluster_fractions: Float64Array  # over the stage's clusters
    centroid: Float32Array  # in the stage's component space
    mean_expression_sum: float  # the sum of the gene means
    within_cluster_variance: float  # summed over the genes
    coexpression: float
    coexpression_standard_error: float
    zero_fraction: float


def compute_sample_stats(sample: ExpressionSample, projections: Float32Array, pca_model: StagePcaModel) -> SampleStats:
    """Measure `sample`, whose cells have the `projections` in `pca_model`."""
    rows = sample.rows
    cluster_count = len(pca_model.cluster_centers)
    cluster_indices = find_nearest_centroids(projections, pca_model.cluster_centers)
    cluster_sizes = np.bincount(cluster_indices, minlength=cluster_count)
    residual_sum = _sum_squares(rows - compute_group_means(rows, cluster_indices, cluster_count)[cluster_indices])
    coexpression, coexpression_error = compute_coexpression(sample) or (math.nan, math.nan)
    return SampleStats(
        cell_count=len(rows),
        cluster_fractions=cluster_sizes / len(rows),
        centroid=projections.mean(axis=0),
        mean_expression_sum=float(rows.sum(dtype=np.float64)) / len(rows),
        within_cluster_variance=residual_sum / max(len(rows) - int(np.count_nonzero(cluster_sizes)), 1),
        coexpression=coexpression,
        coexpression_standard_error=coexpression_error,
        zero_fraction=(rows.size - int(sample.nonzero_counts.sum())) / rows.size,
    )


def _sum_squares(values: Float32Array) -> float:
    return float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))
