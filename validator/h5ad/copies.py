"""Copies of a matrix that are filled by the pass that scans it, so that loading it needs no second pass."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import MAX_ALWAYS_DENSE_SIZE, Float32Array
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.matrices import MatrixReader, SparseMatrixReader

_MAX_SPARSE_ENTRIES = 50_000_000  # 400 MB, which is wasted if the file is then rejected


def write_dense_entries(
    output: Float32Array, block: MatrixBlock, major_indices: NDArray[Any], minor_indices: NDArray[Any]
) -> None:
    """Write `block` into the row-major `output`, given the output index of each major index and of each entry."""
    major_stride, minor_stride = (output.shape[1], 1) if block.is_cell_major else (1, output.shape[1])
    flat_indices = np.repeat(major_indices.astype(np.intp) * major_stride, np.diff(block.indptr))
    flat_indices += minor_indices if minor_stride == 1 else minor_indices.astype(np.intp) * minor_stride
    output.ravel()[flat_indices] = block.values + 0  # the addition converts -0.0 to 0.0


class DenseCopy:
    """Collects every block in one cells × genes array. It is thread-safe, because blocks are disjoint.

    Attributes:
        values: None once it has been taken.
    """

    def __init__(self, shape: tuple[int, int]) -> None:
        self.values: Float32Array | None = np.zeros(shape, np.float32)
        self.is_cell_major = True  # of the stored matrix

    def add_block(self, block: MatrixBlock) -> None:
        """Copy the entries of `block`."""
        self.is_cell_major = block.is_cell_major
        assert self.values is not None
        write_dense_entries(self.values, block, np.r_[block.major_slice], block.minor_indices)


class SparseCopy:
    """Collects every block at its stored offset. It is thread-safe, because blocks are disjoint.

    Attributes:
        arrays: `data`, `indices` and `indptr`. It is None if a block had duplicates, or if the arrays were taken.
    """

    def __init__(self, matrix: SparseMatrixReader) -> None:
        self.shape = matrix.shape
        self.is_cell_major = matrix.is_cell_major
        indptr = matrix.validated_indptr.astype(np.int32)
        arrays = np.empty(indptr[-1], np.float32), np.empty(indptr[-1], np.int32), indptr
        self.arrays: tuple[NDArray[Any], NDArray[Any], NDArray[Any]] | None = arrays

    def add_block(self, block: MatrixBlock) -> None:
        """Copy the entries of `block`."""
        if not (arrays := self.arrays):
            return
        data, indices, indptr = arrays
        start, stop = indptr[block.major_slice.start], indptr[block.major_slice.stop]
        if len(block.values) == stop - start:
            data[start:stop], indices[start:stop] = block.values, block.minor_indices
        else:
            self.arrays = None


def create_matrix_copy(matrix: MatrixReader) -> DenseCopy | SparseCopy | None:
    """Return an empty copy of `matrix`, or None if it is too large."""
    if math.prod(matrix.shape) <= MAX_ALWAYS_DENSE_SIZE:
        return DenseCopy(matrix.shape)
    if isinstance(matrix, SparseMatrixReader) and matrix.data.size <= _MAX_SPARSE_ENTRIES:
        return SparseCopy(matrix)
    return None
