"""Adapters that read an in-memory dense or sparse matrix in the same blocks as one on disk."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from vecheck.h5ad.matrices import DenseMatrixReader, MatrixReader, SparseMatrixReader
from vecheck.hdf5.arrays import ArrayRegion


class InMemoryArray:
    """A `ReadableArray` over a numpy array, equivalent to a contiguous, uncompressed dataset."""

    filter_pipeline: tuple[()] = ()
    values_per_chunk = 1

    def __init__(self, values: NDArray[Any], path: str) -> None:
        self._values = values
        self.path = path
        self.shape = values.shape
        self.dtype = values.dtype
        self.size = values.size

    def iter_tiles(self, values_per_region: int) -> Iterator[list[ArrayRegion]]:
        """Partition a 2-D array into tiles of complete rows, each with one region."""
        row_count, column_count = self.shape
        rows_per_tile = max(1, values_per_region // max(column_count, 1))
        for start in range(0, row_count if column_count else 0, rows_per_tile):
            yield [(slice(start, min(start + rows_per_tile, row_count)), slice(0, column_count))]

    def read_region(self, region: ArrayRegion | None = None) -> NDArray[Any]:
        """Return a view of `region`, by default the entire array."""
        return self._values if region is None else self._values[region]

    def clear_chunk_cache(self) -> None:
        """Do nothing, because there is no cache."""

    def require_stored_values(self) -> None:
        """Do nothing, because an in-memory array has no unwritten values."""


def wrap_in_memory_matrix(matrix: Any, path: str) -> MatrixReader:
    """Return a reader for a numpy array or a CSR or CSC matrix. `path` identifies it in errors."""
    if not hasattr(matrix, "indptr"):
        return DenseMatrixReader(InMemoryArray(matrix, path))
    data, indices, indptr = (
        InMemoryArray(getattr(matrix, name), f"{path}/{name}") for name in ("data", "indices", "indptr")
    )
    return SparseMatrixReader(path, matrix.shape, matrix.format == "csr", data, indices, indptr)
