"""Sources and lazy transformations of a `BlockMatrix`. No value is read until the result is written or loaded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from vecheck.arrays import IndexArray, build_inverse_index, to_float32
from vecheck.fileio.block_matrix import BlockMatrix, MatrixLayout
from vecheck.h5ad.matrices import ReadableArray, SparseMatrixReader
from vecheck.profiling.normalization.matcher import ScaleMatch
from vecheck.repair.external_sort import DenseTile, RowSegments, merge_dense_tiles, merge_row_segments
from vecheck.scoring.dataset import log_normalize

VALUES_PER_BLOCK = 1 << 20


def wrap_sparse_reader(reader: SparseMatrixReader) -> BlockMatrix:
    """Return the stored CSR or CSC matrix, with its dtype, its order of entries, duplicates and explicit zeros."""
    minor_length = reader.shape[1 if reader.is_cell_major else 0]

    def read_blocks() -> Iterator[Any]:
        for data, indices, indptr in reader.iter_stored_blocks(VALUES_PER_BLOCK):
            yield sparse.csr_matrix((data, indices, indptr), (len(indptr) - 1, minor_length))

    layout: MatrixLayout = "csr" if reader.is_cell_major else "csc"
    return BlockMatrix(reader.shape, reader.data.dtype, layout, reader.data.size, read_blocks)


def wrap_dense_dataset(array: ReadableArray, temp_directory: Path) -> BlockMatrix:
    """Return the stored 2-D array. Each of its chunks is decoded once in a pass, whatever their shape."""
    shape = (array.shape[0], array.shape[1])

    def read_blocks() -> Iterator[Any]:
        regions = [region for tile in array.iter_tiles(VALUES_PER_BLOCK) for region in tile]
        if all(columns == slice(0, shape[1]) for _, columns in regions):
            yield from map(array.read_region, regions)
        else:
            tiles = (
                DenseTile(rows.start, columns.start, array.read_region((rows, columns))) for rows, columns in regions
            )
            yield from merge_dense_tiles(tiles, shape, array.dtype, VALUES_PER_BLOCK, temp_directory)
        array.clear_chunk_cache()

    return BlockMatrix(shape, array.dtype, "dense", array.size, read_blocks)


def wrap_matrix(x: Any) -> BlockMatrix:
    """Return an ndarray or a `csr_matrix` that is in memory."""
    step = max(1, VALUES_PER_BLOCK * x.shape[0] // max(x.size, 1))  # a sparse matrix's size is its nnz

    def read_blocks() -> Iterator[Any]:
        return (x[start : start + step] for start in range(0, x.shape[0], step))

    return BlockMatrix(x.shape, x.dtype, "csr" if sparse.issparse(x) else "dense", x.size, read_blocks)


def load_matrix(matrix: BlockMatrix) -> Any:
    """Read all of `matrix` into an ndarray, a `csr_matrix` or a `csc_matrix`."""
    if matrix.layout != "dense":
        x = sparse.vstack(list(matrix.read_blocks()), format="csr")
        return x if matrix.layout == "csr" else x.T
    x = np.empty(matrix.shape, matrix.dtype)
    for start, block in _enumerate_blocks(matrix):
        x[start : start + len(block)] = block
    return x


def transpose_matrix(matrix: BlockMatrix, temp_directory: Path) -> BlockMatrix:
    """Swap the axes. CSR becomes CSC and the reverse, as in scipy."""
    shape = (matrix.shape[1], matrix.shape[0])
    if matrix.layout != "dense":
        return replace(matrix, shape=shape, layout="csc" if matrix.layout == "csr" else "csr")

    def read_blocks() -> Iterator[Any]:
        tiles = (DenseTile(0, start, block.T) for start, block in _enumerate_blocks(matrix))
        return merge_dense_tiles(tiles, shape, matrix.dtype, VALUES_PER_BLOCK, temp_directory)

    return replace(matrix, shape=shape, read_blocks=read_blocks)


def select_cells(matrix: BlockMatrix, cell_indices: IndexArray) -> BlockMatrix:
    """Retain the rows at the increasing `cell_indices`."""

    def select_from_block(start: int, block: Any) -> Any:
        if matrix.layout == "csc":
            return block[:, cell_indices]
        return block[_find_block_rows(cell_indices, start, block)]

    return replace(_map_blocks(matrix, select_from_block), shape=(len(cell_indices), matrix.shape[1]))


def select_genes(matrix: BlockMatrix, gene_indices: IndexArray, temp_directory: Path) -> BlockMatrix:
    """Retain the columns at the unique `gene_indices`, in that order."""
    if matrix.layout == "dense":
        result = _map_blocks(matrix, lambda _, block: block.take(gene_indices, axis=1))
    elif matrix.layout == "csr":
        result = _map_blocks(matrix, lambda _, block: block[:, gene_indices])
    else:
        result = _select_csc_columns(matrix, gene_indices, temp_directory)
    return replace(result, shape=(matrix.shape[0], len(gene_indices)))


def _select_csc_columns(matrix: BlockMatrix, gene_indices: IndexArray, temp_directory: Path) -> BlockMatrix:
    new_indices = build_inverse_index(gene_indices, matrix.shape[1])

    @cache
    def count_entries() -> IndexArray:
        return np.concatenate([np.diff(block.indptr) for block in matrix.read_blocks()])[gene_indices].astype(np.intp)

    def iter_segments() -> Iterator[RowSegments]:
        for start, block in _enumerate_blocks(matrix):
            block_indices = new_indices[start : start + block.shape[0]]
            order = np.argsort(block_indices)[np.count_nonzero(block_indices < 0) :]
            rows = block[order]
            yield RowSegments(block_indices[order], rows.indptr, rows.indices, rows.data)

    return _merge_segments(matrix, iter_segments, count_entries, matrix.shape[0], temp_directory)


def _convert_csc_to_csr(matrix: BlockMatrix, temp_directory: Path) -> BlockMatrix:
    cell_count, gene_count = matrix.shape

    @cache
    def count_entries() -> IndexArray:
        block_counts = (np.bincount(block.indices, minlength=cell_count) for block in matrix.read_blocks())
        return sum(block_counts, np.zeros(cell_count, np.intp))

    def iter_segments() -> Iterator[RowSegments]:
        for start, block in _enumerate_blocks(matrix):
            rows = block.T.tocsr()
            yield RowSegments(np.arange(cell_count), rows.indptr, rows.indices + start, rows.data)

    return replace(_merge_segments(matrix, iter_segments, count_entries, gene_count, temp_directory), layout="csr")


def _merge_segments(
    matrix: BlockMatrix,
    iter_segments: Callable[[], Iterator[RowSegments]],
    count_entries: Callable[[], IndexArray],
    minor_length: int,
    temp_directory: Path,
) -> BlockMatrix:
    def read_blocks() -> Iterator[Any]:
        return merge_row_segments(
            iter_segments(), count_entries(), minor_length, matrix.dtype, VALUES_PER_BLOCK, temp_directory
        )

    return replace(matrix, read_blocks=read_blocks)


def cast_to_float32(matrix: BlockMatrix) -> BlockMatrix:
    """Sum duplicate sparse entries and cast to float32, as the scorer does. Each block is a mutable copy."""

    def cast_block(_: int, block: Any) -> Any:
        if matrix.layout == "dense":
            return block.copy() if block.dtype == np.float32 else to_float32(block)
        block = block.copy()
        block.sum_duplicates()
        block.data = to_float32(block.data)
        return block

    return replace(_map_blocks(matrix, cast_block), dtype=np.dtype(np.float32))


def clip_at_zero(matrix: BlockMatrix) -> BlockMatrix:
    """Cast to float32, and set the negative values to zero."""

    def clip_block(_: int, block: Any) -> Any:
        values = block if matrix.layout == "dense" else block.data
        np.maximum(values, 0, out=values)
        return block

    return _map_blocks(cast_to_float32(matrix), clip_block)


def normalize_cells(
    matrix: BlockMatrix, scale_matches: Sequence[ScaleMatch], target_sum: float, temp_directory: Path
) -> BlockMatrix:
    """Cast to float32, and log-normalize the cells of each of `scale_matches` to `target_sum`. CSC becomes CSR."""
    matrix = cast_to_float32(matrix)
    if matrix.layout == "csc":
        matrix = _convert_csc_to_csr(matrix, temp_directory)

    def normalize_block(start: int, block: Any) -> Any:
        for match in scale_matches:
            rows = _find_block_rows(match.cell_indices, start, block)
            log_normalize(block, target_sum, match.scale.inverse_transform, rows)
        return block

    return _map_blocks(matrix, normalize_block)


def _map_blocks(matrix: BlockMatrix, transform_block: Callable[[int, Any], Any]) -> BlockMatrix:
    """Apply `transform_block` to the first major index and the values of each block."""
    return replace(matrix, read_blocks=lambda: (transform_block(*item) for item in _enumerate_blocks(matrix)))


def _enumerate_blocks(matrix: BlockMatrix) -> Iterator[tuple[int, Any]]:
    """Yield each block after its first index on the major axis."""
    start = 0
    for block in matrix.read_blocks():
        yield start, block
        start += block.shape[0]


def _find_block_rows(row_indices: IndexArray, start: int, block: Any) -> IndexArray:
    """Return those of `row_indices` that are in `block`, relative to its first row, `start`."""
    block_rows: IndexArray = row_indices[(row_indices >= start) & (row_indices < start + block.shape[0])] - start
    return block_rows
