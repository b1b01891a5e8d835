"""Repeated products of a matrix with a few vectors, and two-sample statistics.

The statistics use numpy only: importing scipy.stats takes longer than computing the ranked metrics.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, IndexArray, make_even_slices
from vecheck.scoring.dataset import ExpressionMatrix, is_sparse, slice_columns
from vecheck.scoring.registry import UndefinedMetricError
from vecheck.threads import limit_blas_threads, map_in_parallel

_MAX_COPIED_VALUES = 25_000_000  # bounds memory
_MAX_SPARSE_COLUMN_DENSITY = 0.2  # above this, BLAS is faster than a sparse product
_PARTITIONS_PER_FORMAT = 2  # fixed, so that results do not depend on the thread count


class _ColumnPartition(NamedTuple):
    genes: IndexArray | slice
    columns: ExpressionMatrix


def _partition_columns(x: ExpressionMatrix) -> list[_ColumnPartition]:
    """Store frequently detected genes dense, and the rest as CSC, whose products stay in the CPU cache."""
    if not is_sparse(x):
        return [_ColumnPartition(slice(None), x)]
    csc = x.tocsc()
    if csc.nnz > _MAX_COPIED_VALUES:
        gene_slices = make_even_slices(x.shape[1], 2 * _PARTITIONS_PER_FORMAT)
        return [_ColumnPartition(genes, slice_columns(csc, genes)) for genes in gene_slices]
    is_dense = np.diff(csc.indptr) > _MAX_SPARSE_COLUMN_DENSITY * x.shape[0]
    dense_genes = np.array_split(np.flatnonzero(is_dense), _PARTITIONS_PER_FORMAT)
    sparse_genes = np.array_split(np.flatnonzero(~is_dense), _PARTITIONS_PER_FORMAT)
    return [
        *map_in_parallel(lambda genes: _ColumnPartition(genes, csc[:, genes].toarray()), dense_genes),
        *map_in_parallel(lambda genes: _ColumnPartition(genes, csc[:, genes]), sparse_genes),
    ]


class PartitionedMatrix:
    """A cells × genes matrix X, split into column partitions that are multiplied in parallel."""

    def __init__(self, x: ExpressionMatrix) -> None:
        self.shape = x.shape
        self._partitions = _partition_columns(x)

    def multiply_vectors(self, vectors: Float32Array) -> Float32Array:
        """Return `X @ vectors`, where `vectors` is genes × k."""
        terms = map_in_parallel(lambda partition: partition.columns @ vectors[partition.genes], self._partitions)
        products: Float32Array = np.sum(terms, axis=0)
        return products

    def multiply_transposed(self, vectors: Float32Array) -> Float32Array:
        """Return `X.T @ vectors`, where `vectors` is cells × k."""
        products = np.empty((self.shape[1], vectors.shape[1]), np.float32)

        def multiply_partition(partition: _ColumnPartition) -> None:
            products[partition.genes] = (vectors.T @ partition.columns).T

        map_in_parallel(multiply_partition, self._partitions)
        return products


@contextmanager
def partition_matrix(x: ExpressionMatrix) -> Iterator[PartitionedMatrix]:
    """Yield `x` partitioned. If it is sparse, BLAS is limited to one thread until the context exits."""
    with limit_blas_threads() if is_sparse(x) else nullcontext():
        yield PartitionedMatrix(x)


def compute_pearson_correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the correlation of two vectors, or raise `UndefinedMetricError` if either is constant."""
    if len(first) < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        raise UndefinedMetricError("one side is constant, so it correlates with nothing")
    return float(np.corrcoef(first, second)[0, 1])


def compute_wasserstein_distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the 1-Wasserstein distance of two sorted 1-D samples: the area between their empirical CDFs."""
    samples: list[Any] = sorted((first, second), key=len)  # with the array type, mypy takes 20 s for this function
    shorter, longer = samples
    # Integrate over the quantiles. A step of `longer` overlaps at most two steps of `shorter`, so no merge is needed.
    step_edges = np.arange(len(longer) + 1) * (len(shorter) / len(longer))
    step_indices = step_edges.astype(np.intp)
    matched_values = shorter.take(step_indices, mode="clip")
    lower_gaps = np.abs(longer - matched_values[:-1])
    upper_gaps = np.abs(longer - matched_values[1:])
    upper_weights = step_edges[1:] - step_indices[1:]
    return float(lower_gaps.mean(dtype=np.float64) + upper_weights @ (upper_gaps - lower_gaps) / len(shorter))
