"""A matrix that is produced in blocks, and its writer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from anndata.io import sparse_dataset, write_elem
from scipy import sparse

from vecheck.fileio.hdf5_output import Hdf5Output

type MatrixLayout = Literal["dense", "csr", "csc"]

_MIN_CHUNK_VALUES = 1 << 8
_MAX_CHUNK_VALUES = 1 << 16
_MIN_CHUNK_COUNT = 64  # the last chunk is stored at full size, so this bounds the padding


@dataclass(frozen=True)
class BlockMatrix:
    """A cells × genes matrix whose values are computed whenever they are read.

    Attributes:
        shape: The numbers of cells and genes.
        dtype: The type of the values.
        layout: How the matrix is written. Its major axis is the genes for "csc", and otherwise the cells.
        max_entry_count: An upper bound on the number of stored values.
        read_blocks: Yields consecutive ranges of the major axis, each as the rows of an ndarray or a `csr_matrix`.
            A block must not be modified.
    """

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    layout: MatrixLayout
    max_entry_count: int
    read_blocks: Callable[[], Iterator[Any]]


def write_block_matrix(output: Hdf5Output, path: str, matrix: BlockMatrix, compression: str | None) -> None:
    """Write `matrix` at the HDF5 `path` in anndata's encoding, with one block in memory at a time."""
    write_blocks = _write_dense_blocks if matrix.layout == "dense" else _write_sparse_blocks
    write_blocks(output, path, matrix, compression)


def _write_dense_blocks(output: Hdf5Output, path: str, matrix: BlockMatrix, compression: str | None) -> None:
    cell_count, gene_count = matrix.shape
    chunk_shape = None
    if compression and cell_count and gene_count:  # whole rows, so that a block leaves at most one chunk incomplete
        chunk_shape = (min(cell_count, max(1, _MAX_CHUNK_VALUES // gene_count)), gene_count)
    dataset = output.file.create_dataset(path, matrix.shape, matrix.dtype, chunks=chunk_shape, compression=compression)
    dataset.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    start = 0
    for block in matrix.read_blocks():
        dataset[start : start + len(block)] = block
        start += len(block)
        output.raise_deferred_error()


def _write_sparse_blocks(output: Hdf5Output, path: str, matrix: BlockMatrix, compression: str | None) -> None:
    is_csr = matrix.layout == "csr"
    empty_block = sparse.csr_matrix((0, matrix.shape[1 if is_csr else 0]), dtype=matrix.dtype)
    chunk_length = min(max(matrix.max_entry_count // _MIN_CHUNK_COUNT, _MIN_CHUNK_VALUES), _MAX_CHUNK_VALUES)
    indptr_dtype = np.int32 if matrix.max_entry_count < np.iinfo(np.int32).max else np.int64
    options = {"compression": compression, "chunks": (chunk_length,), "indptr_dtype": indptr_dtype}
    parent_path, _, key = path.rpartition("/")
    write_elem(output.file[parent_path or "/"], key, empty_block if is_csr else empty_block.T, dataset_kwargs=options)
    # An open dataset keeps its chunk cache. Otherwise each append would compress the last chunk again, and move it.
    open_datasets = list(output.file[path].values())
    element = sparse_dataset(output.file[path])
    for block in matrix.read_blocks():
        element.append(block if is_csr else block.T)
        output.raise_deferred_error()
    open_datasets.clear()
