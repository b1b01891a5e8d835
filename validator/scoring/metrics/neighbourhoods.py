"""Metrics that combine expression and position through each cell's nearest neighbours."""

import numpy as np

from vecheck.arrays import Float64Array, IndexArray
from vecheck.scoring.dataset import (
    CellDataset,
    ExpressionMatrix,
    is_sparse,
    make_row_slices,
    memoize_per_dataset,
    select_columns,
    to_dense,
)
from vecheck.scoring.linalg import compute_pearson_correlation
from vecheck.scoring.metrics.distribution import estimate_unbiased_mmd
from vecheck.scoring.metrics.shape import require_coordinates
from vecheck.scoring.metrics.summaries import compute_gene_variances
from vecheck.scoring.registry import SPATIAL_TASKS, MetricInput, UndefinedMetricError, register_metric
from vecheck.threads import get_default_thread_count, import_module_with_lock, map_in_parallel

_NEIGHBOUR_COUNT = 15
_MORAN_GENE_COUNT = 200
_MAX_DENSE_GENE_COUNT = 1000
_QUERIES_PER_THREAD = 2500


def _has_boundary_tie(cells: CellDataset, distances: Float64Array, neighbours: IndexArray, boundary: int) -> bool:
    """Return whether, in any row, cells with different expression tie at columns `boundary - 1` and `boundary`."""
    is_tied = distances[:, boundary] <= distances[:, boundary - 1] * (1 + 1e-12)
    pairs = neighbours[is_tied, boundary - 1 : boundary + 1]
    return bool(len(pairs) and (cells.x[pairs[:, 0]] != cells.x[pairs[:, 1]]).sum())


def _find_neighbours(cells: CellDataset, rows: IndexArray | slice, skip_count: int = 0) -> IndexArray:
    """Return the neighbours of each of `rows`, after the nearest `skip_count`. A cell is its own nearest neighbour."""
    points = require_coordinates(cells)
    query_count = skip_count + _NEIGHBOUR_COUNT
    if len(cells) < query_count:
        raise UndefinedMetricError(f"it needs {query_count} cells on each side")
    tree = import_module_with_lock("scipy.spatial").KDTree(points, balanced_tree=False)
    query_points = points[rows]
    thread_count = min(get_default_thread_count(), 1 + len(query_points) // _QUERIES_PER_THREAD)
    distances, neighbours = tree.query(query_points, query_count + 1, workers=thread_count)
    if any(_has_boundary_tie(cells, distances, neighbours, boundary) for boundary in {skip_count, query_count} - {0}):
        # Only scikit-learn's tree breaks ties as veckit does. It is the fallback because it is slow to import.
        assert cells.coordinates is not None
        model = import_module_with_lock("sklearn.neighbors").NearestNeighbors(n_neighbors=query_count)
        neighbours = model.fit(cells.coordinates).kneighbors(cells.coordinates[rows])[1]
    selected: IndexArray = neighbours[:, skip_count:query_count]
    return selected


def _average_neighbours(neighbours: IndexArray, x: ExpressionMatrix) -> ExpressionMatrix:
    indptr = np.arange(len(neighbours) + 1) * _NEIGHBOUR_COUNT
    adjacency = import_module_with_lock("scipy.sparse").csr_array(
        (np.ones(neighbours.size, np.float32), neighbours.ravel(), indptr), (len(neighbours), x.shape[0])
    )
    if is_sparse(x):
        return adjacency @ x / np.float32(_NEIGHBOUR_COUNT)
    means = np.empty((len(neighbours), x.shape[1]), np.float32)

    def average_block(rows: slice) -> None:
        means[rows] = adjacency[rows] @ x / _NEIGHBOUR_COUNT

    map_in_parallel(average_block, make_row_slices(means))
    return means


@memoize_per_dataset
def _smooth_expression(cells: CellDataset) -> CellDataset:
    # A mean of 15 cells has few zeros, so a small panel is averaged dense.
    x = to_dense(cells.x) if cells.x.shape[1] <= _MAX_DENSE_GENE_COUNT else cells.x
    return CellDataset(_average_neighbours(_find_neighbours(cells, slice(None)), x))


@register_metric(5, SPATIAL_TASKS, priority=3)
def compute_neighborhood_mmd(inputs: MetricInput) -> float:
    """`mmd_u` on the mean of each cell's 15 nearest cells in space.

    It grows when cell types lie in the wrong places. On T2, a value worse than the floor also lowers the points of the
    three shape metrics.

    Returns:
        The unbiased squared MMD. Like veckit, it samples with seed 0, not `inputs.seed`.
    """
    cells = inputs.prediction
    return estimate_unbiased_mmd(
        len(cells),
        lambda pca, rows: pca.project_rows(_average_neighbours(_find_neighbours(cells, rows), cells.x)),
        _smooth_expression(inputs.target),
        0,
    )


@memoize_per_dataset
def _compute_morans_i(cells: CellDataset, genes: tuple[int, ...]) -> Float64Array:
    values = to_dense(select_columns(cells.x, np.array(genes)))
    values -= values.mean(axis=0)
    spatial_lags = _average_neighbours(_find_neighbours(cells, slice(None), skip_count=1), values)

    def sum_products(rows: slice) -> list[Float64Array]:
        block, lag_block = values[rows], spatial_lags[rows]
        return [np.einsum("ij,ij->j", block, other).astype(np.float64) for other in (lag_block, block)]

    cross_products, squares = np.sum(map_in_parallel(sum_products, make_row_slices(values)), axis=0)
    morans_i: Float64Array = cross_products / (squares + 1e-12)
    return morans_i


@register_metric(4, ("T2",), priority=1, name="morans_I_agreement")
def compute_morans_i_agreement(inputs: MetricInput) -> float:
    """Whether the same genes vary smoothly in space, among the target's 200 most variable.

    Returns:
        The correlation of the predicted and true Moran's I across the target's most variable genes.
    """
    genes = tuple(np.argsort(-compute_gene_variances(inputs.target).astype(np.float32))[:_MORAN_GENE_COUNT].tolist())
    return compute_pearson_correlation(
        _compute_morans_i(inputs.prediction, genes), _compute_morans_i(inputs.target, genes)
    )
