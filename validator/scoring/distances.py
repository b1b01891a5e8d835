"""Pairwise Euclidean distances: between points in a few dimensions, and between cells over all genes."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vecheck.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    IndexArray,
    build_distance_factors,
    make_even_slices,
    take_unchecked,
)
from vecheck.scoring.dataset import ExpressionMatrix, is_sparse, to_dense
from vecheck.threads import limit_blas_threads, map_in_parallel

_ROWS_PER_BLOCK = 128  # with fewer, the threads lose more time in waiting for the GIL than they gain in cache hits
_PAIRS_PER_PARTITION = 500_000
_MAX_RARE_GENE_DENSITY = 0.05  # above this, BLAS is faster than a product of two sparse matrices
_DENSITY_SAMPLE_SIZE = 200
_VALUES_PER_DENSE_BLOCK = 1 << 20


def map_squared_distances[R](
    function: Callable[[NDArray[Any]], R],
    points: Float64Array,
    other_points: Float64Array | None = None,
    factor: float = 1,
    dtype: DTypeLike = np.float64,
) -> list[R]:
    """Apply `function` to `factor` times the pairwise squared distances, in flat blocks of a few rows.

    If `other_points` is None, the distances are within `points`, and each pair appears once. `function` runs on several
    threads and may overwrite its block. The blocks and their order do not depend on the thread count.
    """
    is_within = other_points is None
    center = points.mean(axis=0)  # small norms limit the cancellation in a product of `dtype`
    left, right = build_distance_factors(points - center, (points if other_points is None else other_points) - center)
    left, right = (factor * left).astype(dtype), right.astype(dtype)
    upper_triangle = np.triu(np.ones((_ROWS_PER_BLOCK,) * 2, bool), 1)

    def process_rows(start: int) -> list[R]:
        stop = start + _ROWS_PER_BLOCK
        block = left[start:stop]
        results = [function((block @ right[stop if is_within else 0 :].T).ravel())]
        if is_within:
            results.append(function((block @ right[start:stop].T)[upper_triangle[: len(block), : len(block)]]))
        return results

    with limit_blas_threads():
        return list(chain.from_iterable(map_in_parallel(process_rows, range(0, len(left), _ROWS_PER_BLOCK))))


class CellSample(NamedTuple):
    """Rows of an expression matrix, split by gene so that each part has the format with the faster product."""

    frequent_genes: Float32Array
    rare_genes: Any  # a CSR matrix, or None if no gene is rare
    squared_norms: Float32Array
    self_products: Float32Array  # the same quantity as `squared_norms`, with the rounding of a matrix product


def find_rare_genes(*samples: tuple[ExpressionMatrix, IndexArray]) -> BoolArray:
    """Return the mask of the genes that are non-zero in few of the random rows of each (matrix, rows) in `samples`."""
    if not all(is_sparse(x) for x, _ in samples):
        return np.zeros(samples[0][0].shape[1], bool)
    blocks = [x[rows[:_DENSITY_SAMPLE_SIZE]] for x, rows in samples]
    densities = np.mean([block.count_nonzero(axis=0) / block.shape[0] for block in blocks], axis=0)
    is_rare: BoolArray = densities < _MAX_RARE_GENE_DENSITY
    return is_rare


def extract_cell_sample(x: ExpressionMatrix, rows: IndexArray, is_rare: BoolArray) -> CellSample:
    """Copy `rows` of `x`. It must be a CSR matrix if `is_rare` selects any gene."""
    frequent_columns = np.flatnonzero(~is_rare)
    frequent_genes = np.empty((len(rows), len(frequent_columns)), np.float32)
    squared_norms, self_products = np.empty((2, len(rows)), np.float32)

    def extract_block(row_slice: slice) -> None:
        block = to_dense(x[rows[row_slice]])
        frequent_genes[row_slice] = take_unchecked(block, frequent_columns, axis=1)
        squared_norms[row_slice] = np.einsum("ij,ij->i", block, block)
        self_products[row_slice] = (block @ block.T).diagonal()

    with limit_blas_threads():
        map_in_parallel(
            extract_block, make_even_slices(len(rows), 1 + len(rows) * len(is_rare) // _VALUES_PER_DENSE_BLOCK)
        )
    rare_genes = x[rows][:, np.flatnonzero(is_rare)] if is_rare.any() else None
    return CellSample(frequent_genes, rare_genes, squared_norms, self_products)


def compute_distance_matrix(first: CellSample, second: CellSample) -> Float32Array:
    """Return the distances between the cells of two samples that have the same rare genes.

    The arithmetic is float32, as in veckit, where rounding leaves a cell at a small distance from itself. For similar
    distributions, the sum of those distances is as large as the last reported decimal.
    """
    products = first.frequent_genes @ second.frequent_genes.T
    if first.rare_genes is not None:
        transposed = second.rare_genes.T.tocsr()

        def add_rare_products(row_slice: slice) -> None:
            products[row_slice] += (first.rare_genes[row_slice] @ transposed).toarray()

        map_in_parallel(add_rare_products, make_even_slices(len(products), 1 + products.size // _PAIRS_PER_PARTITION))
    if first is second:
        np.fill_diagonal(products, first.self_products)
    products *= -2
    products += first.squared_norms[:, None] + second.squared_norms
    distances: Float32Array = np.sqrt(np.maximum(products, 0, out=products), out=products)
    return distances
