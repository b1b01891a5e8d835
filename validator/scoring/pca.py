"""The PCA that is fitted on the target and applied to every prediction.

veckit uses scikit-learn's `auto` solver with `random_state=0`, and an exact PCA would change `mmd_u` by up to 5%. This
module reproduces that solver selection and random initialization, but accepts sparse input and is fast to import.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, Float64Array, IndexArray, make_even_slices
from vecheck.scoring.dataset import (
    MAX_COVARIANCE_GENE_COUNT,
    CellDataset,
    ExpressionMatrix,
    compute_pseudobulk,
    is_csc,
    is_sparse,
    iter_row_blocks,
    memoize_per_dataset,
    slice_columns,
    to_dense,
)
from vecheck.scoring.linalg import PartitionedMatrix, partition_matrix
from vecheck.scoring.registry import UndefinedMetricError
from vecheck.threads import map_in_parallel

PCA_COMPONENT_COUNT = 30
_OVERSAMPLE_COUNT = 10
_FLOATS_PER_REGISTER = 4  # scipy's product is 10% faster if its columns fill whole SIMD registers
_GENE_PARTITION_COUNT = 16  # fixed, so that results do not depend on the thread count


class PcaModel(NamedTuple):
    """The gene means and principal axes of a fitted PCA."""

    mean: Float32Array
    axes: Float32Array  # genes × components

    def project_rows(self, x: ExpressionMatrix, rows: IndexArray | None = None) -> Float64Array:
        """Project `rows` of `x` (default: all) onto the axes. The result is rows × components."""
        rows = np.arange(x.shape[0]) if rows is None else rows
        products = (_multiply_column_major if is_csc(x) else _multiply_row_major)(x, rows, self.axes)
        projections: Float64Array = (products - self.mean @ self.axes).astype(np.float64)
        return projections


def _multiply_row_major(x: ExpressionMatrix, rows: IndexArray, axes: Float32Array) -> Float32Array:
    batches = np.array_split(rows, 1 + len(rows) * x.shape[1] // (1 << 23))
    padded_axes = np.pad(axes, [(0, 0), (0, -axes.shape[1] % _FLOATS_PER_REGISTER)]) if is_sparse(x) else axes
    return np.concatenate(map_in_parallel(lambda batch: x[batch] @ padded_axes, batches))[:, : axes.shape[1]]


def _multiply_column_major(x: ExpressionMatrix, rows: IndexArray, axes: Float32Array) -> Float32Array:
    def multiply_partition(genes: slice) -> Any:
        columns = slice_columns(x, genes)
        # Selecting rows of CSC costs about half as much as multiplying them. Both orders give identical results.
        return columns[rows] @ axes[genes] if 2 * len(rows) < x.shape[0] else (columns @ axes[genes])[rows]

    gene_slices = make_even_slices(x.shape[1], _GENE_PARTITION_COUNT)
    products: Float32Array = np.sum(map_in_parallel(multiply_partition, gene_slices), axis=0)
    return products


def _orthonormalize_columns(vectors: NDArray[Any]) -> Float32Array:
    """Return an orthonormal basis of the same span from the Gram matrix, much faster than QR on 32,285 rows."""
    vectors = vectors.astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(vectors.T @ vectors)
    is_nonzero = eigenvalues > 1e-14 * eigenvalues[-1]
    basis: Float32Array = (vectors @ (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero]))).astype(
        np.float32
    )
    return basis


def _compute_scatter_matrix(x: Float32Array, mean: Float32Array) -> Float32Array:
    centered = x - mean  # centering the product instead would lose the digits of a small variance
    scatter: Float32Array = centered.T @ centered
    return scatter


def _compute_randomized_axes(
    matrix: PartitionedMatrix, mean: Float32Array, component_count: int, scatter: Float32Array | None
) -> NDArray[Any]:
    """Run the subspace iteration of Halko, Martinsson and Tropp, with implicit centering.

    `scatter`, the genes × genes matrix of a `matrix` that is not wide, replaces the two products of each iteration.
    """

    def map_to_cells(vectors: Float32Array) -> Any:
        return matrix.multiply_vectors(vectors) - mean @ vectors

    def map_to_genes(vectors: Float32Array) -> Any:
        return matrix.multiply_transposed(vectors) - np.outer(mean, vectors.sum(axis=0))

    is_wide = matrix.shape[0] < matrix.shape[1]
    map_to_long_axis = map_to_genes if is_wide else map_to_cells
    map_to_short_axis = map_to_cells if is_wide else map_to_genes
    subspace_shape = (min(matrix.shape), component_count + _OVERSAMPLE_COUNT)
    subspace = np.random.RandomState(0).normal(size=subspace_shape).astype(np.float32)
    for _ in range(7 if component_count < 0.1 * min(matrix.shape) else 4):
        products = map_to_short_axis(map_to_long_axis(subspace)) if scatter is None else scatter @ subspace
        subspace = _orthonormalize_columns(products)
    basis = _orthonormalize_columns(map_to_long_axis(subspace))
    left_vectors, _, right_vectors = np.linalg.svd(map_to_short_axis(basis), full_matrices=False)
    axes: NDArray[Any] = basis @ right_vectors.T if is_wide else left_vectors
    return axes


def _compute_axes(cells: CellDataset, x: ExpressionMatrix, mean: Float32Array, component_count: int) -> NDArray[Any]:
    """Run the solver that scikit-learn's `auto` policy selects: covariance, full SVD or randomized."""
    cell_count, gene_count = x.shape
    if gene_count <= MAX_COVARIANCE_GENE_COUNT and cell_count >= 10 * gene_count:
        scatter = sum(block.T @ block for block in map(to_dense, iter_row_blocks(cells.x, values_per_block=1 << 25)))
        return np.linalg.eigh((scatter - cell_count * np.outer(mean, mean)) / (cell_count - 1))[1][:, ::-1]
    if max(x.shape) <= 500 or component_count >= 0.8 * min(x.shape):
        return np.linalg.svd(to_dense(x) - mean, full_matrices=False)[2].T
    is_narrow = gene_count <= min(cell_count, MAX_COVARIANCE_GENE_COUNT) and not is_sparse(x)
    with partition_matrix(x) as matrix:
        return _compute_randomized_axes(
            matrix, mean, component_count, _compute_scatter_matrix(x, mean) if is_narrow else None
        )


def _are_rows_identical(x: ExpressionMatrix) -> bool:
    first, second = to_dense(x[:2])
    return bool((first == second).all()) and all(
        (to_dense(block) == first).all()
        for block in iter_row_blocks(x.tocsr() if is_csc(x) else x, values_per_block=1 << 18)
    )


@memoize_per_dataset
def fit_pca(cells: CellDataset) -> PcaModel:
    """Fit up to `PCA_COMPONENT_COUNT` components. Too few cells, or identical ones, raise `UndefinedMetricError`."""
    x = cells.values  # read first: any access to `cells.x` converts CSC to CSR
    mean = compute_pseudobulk(cells)
    component_count = min(PCA_COMPONENT_COUNT, x.shape[1])
    min_cell_count = max(component_count, 2)
    if len(cells) < min_cell_count:
        raise UndefinedMetricError(f"the target has {len(cells)} cells, and its PCA needs {min_cell_count}")
    if _are_rows_identical(x):
        raise UndefinedMetricError("all cells of the target are alike")
    axes = _compute_axes(cells, x, mean, component_count)[:, :component_count]
    return PcaModel(mean, axes.astype(np.float32, order="C"))
