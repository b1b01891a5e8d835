"""The inputs of an attribution, and the cached intermediate results that several corrections share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from vecheck.arrays import (
    Float32Array,
    Float64Array,
    IndexArray,
    compute_squared_distances,
    find_nearest_centroids,
    fit_k_means,
    sample_stratified_rows,
)
from vecheck.scoring.attribution.gene_means import sample_balanced_indices
from vecheck.scoring.dataset import CellDataset, extract_dense_submatrix, memoize_per_dataset
from vecheck.scoring.metrics.summaries import compute_gene_variances
from vecheck.scoring.pca import fit_pca
from vecheck.threads import limit_blas_threads, map_in_parallel

_MAX_CLUSTER_COUNT = 12
_CELLS_PER_CLUSTER = 30
_COMPONENT_COUNT = 15
_VARIABLE_GENE_COUNT = 300
_MAX_SAMPLE_SIZE = 1500
_MATCHING_BLOCK_SIZE = 400


class CorrectedPrediction(NamedTuple):
    """A prediction with one aspect corrected, and a description of the discrepancy for the participant."""

    cells: CellDataset
    evidence: str
    alternative: CellDataset | None = None  # another correction of the same aspect; the one that scores higher counts


class _TargetClustering(NamedTuple):
    projections: Float64Array
    centroids: Float64Array


@memoize_per_dataset
def _cluster_target(target: CellDataset) -> _TargetClustering:
    projections = fit_pca(target).project_rows(target.x)[:, :_COMPONENT_COUNT]
    cluster_count = min(_MAX_CLUSTER_COUNT, 1 + len(target) // _CELLS_PER_CLUSTER)
    return _TargetClustering(projections, fit_k_means(projections, cluster_count))


@dataclass
class AttributionContext:
    """A prediction and its target. A property with two elements has the prediction's first and the target's second."""

    prediction: CellDataset
    target: CellDataset
    gene_names: Sequence[str]
    full_prediction: CellDataset | None = None  # set if `prediction` is a sample of it

    @property
    def full_datasets(self) -> tuple[CellDataset, CellDataset]:
        """All predicted cells and the target, for statistics of single genes."""
        return self.prediction if self.full_prediction is None else self.full_prediction, self.target

    @property
    def datasets(self) -> tuple[CellDataset, CellDataset]:
        """The prediction and the target."""
        return self.prediction, self.target

    @cached_property
    def projections(self) -> tuple[Float64Array, Float64Array]:
        """The cells in the target's PCA space, cells × components."""
        predicted_projections = fit_pca(self.target).project_rows(self.prediction.x)[:, :_COMPONENT_COUNT]
        return predicted_projections, _cluster_target(self.target).projections

    @property
    def cluster_count(self) -> int:
        """The number of k-means clusters in the target."""
        return len(_cluster_target(self.target).centroids)

    @cached_property
    def cluster_assignments(self) -> list[IndexArray]:
        """The index of each cell's nearest target cluster."""
        return [find_nearest_centroids(points, _cluster_target(self.target).centroids) for points in self.projections]

    @cached_property
    def matched_target_rows(self) -> IndexArray:
        """The row of a similar target cell for each predicted cell. All target cells are used equally often."""
        target_rows = sample_balanced_indices(len(self.target), len(self.prediction))
        return target_rows[match_points(self.projections[0], self.projections[1][target_rows])]

    @cached_property
    def variable_gene_samples(self) -> list[tuple[Float32Array, IndexArray]]:
        """Equal-sized samples: dense values of the target's most variable genes, and cluster assignments."""
        genes = np.argsort(-compute_gene_variances(self.target), kind="stable")[:_VARIABLE_GENE_COUNT]
        sample_size = min(_MAX_SAMPLE_SIZE, *map(len, self.datasets))
        row_samples = [sample_stratified_rows(len(cells), sample_size) for cells in self.datasets]
        return [
            (extract_dense_submatrix(cells.x, rows, genes), clusters[rows])
            for cells, clusters, rows in zip(self.datasets, self.cluster_assignments, row_samples, strict=True)
        ]


# Returns None if the aspect does not differ significantly from the target.
type CorrectionFunction = Callable[[AttributionContext], CorrectedPrediction | None]


def match_points(
    query_points: Float64Array, candidate_points: Float64Array, block_size: int = _MATCHING_BLOCK_SIZE
) -> IndexArray:
    """Return a distinct candidate index for each query point, by optimal assignment within random blocks."""
    rng = np.random.default_rng(0)
    block_count = -(-len(query_points) // block_size)
    query_blocks, candidate_blocks = (np.array_split(rng.permutation(len(query_points)), block_count) for _ in range(2))
    matches = np.empty(len(query_points), np.intp)

    def match_block(block_index: int) -> None:
        query_rows, candidate_rows = query_blocks[block_index], candidate_blocks[block_index]
        costs = compute_squared_distances(query_points[query_rows], candidate_points[candidate_rows])
        matches[query_rows] = candidate_rows[linear_sum_assignment(costs)[1]]

    with limit_blas_threads():
        map_in_parallel(match_block, range(block_count))
    return matches
