"""Sort the parts of a matrix into blocks of consecutive rows, through temporary files.

This is a distribution sort with one bucket for each output block, so each value is written once and read once.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from vecheck.arrays import IndexArray, find_run_boundaries

_SEGMENT_DTYPE = np.dtype([("row", np.int32), ("length", np.int32)])


class DenseTile(NamedTuple):
    """A rectangular part of a dense matrix."""

    first_row: int
    first_column: int
    values: NDArray[Any]


class RowSegments(NamedTuple):
    """Parts of the rows of a sparse matrix, as the arrays of a CSR matrix. `row_indices` is increasing."""

    row_indices: IndexArray
    indptr: NDArray[Any]
    indices: NDArray[Any]
    data: NDArray[Any]


class _BucketFile:
    """A file that is divided into buckets of fixed capacity, each an array of `dtype`."""

    def __init__(self, file: IO[bytes], capacities: IndexArray, dtype: DTypeLike) -> None:
        self._file = file
        self._dtype = np.dtype(dtype)
        self._start_offsets: list[int] = ((np.cumsum(capacities) - capacities) * self._dtype.itemsize).tolist()
        self._end_offsets = self._start_offsets.copy()

    def append_values(self, bucket: int, values: NDArray[Any]) -> None:
        self._file.seek(self._end_offsets[bucket])
        self._end_offsets[bucket] += self._file.write(np.ascontiguousarray(values, self._dtype).data)

    def read_values(self, bucket: int) -> NDArray[Any]:
        self._file.seek(self._start_offsets[bucket])
        return np.frombuffer(self._file.read(self._end_offsets[bucket] - self._start_offsets[bucket]), self._dtype)


@contextmanager
def _open_bucket_files(directory: Path, capacities: IndexArray, *dtypes: DTypeLike) -> Iterator[list[_BucketFile]]:
    with ExitStack() as stack:
        yield [
            _BucketFile(stack.enter_context(tempfile.TemporaryFile(dir=directory)), capacities, dtype)
            for dtype in dtypes
        ]


def merge_dense_tiles(
    tiles: Iterable[DenseTile], shape: tuple[int, int], dtype: DTypeLike, values_per_block: int, temp_directory: Path
) -> Iterator[NDArray[Any]]:
    """Yield the matrix that `tiles` partition, in blocks of whole rows."""
    row_count, column_count = shape
    step = max(1, values_per_block // max(column_count, 1))
    block_starts = range(0, row_count, step)
    capacities = np.full(len(block_starts), step * column_count)
    tile_bounds = []
    with _open_bucket_files(temp_directory, capacities, dtype) as (value_file,):
        for first_row, first_column, values in tiles:
            stop_row = first_row + len(values)
            tile_bounds.append((first_row, stop_row, first_column, first_column + values.shape[1]))
            for start in range(first_row // step * step, stop_row, step):
                value_file.append_values(start // step, values[max(start - first_row, 0) : start + step - first_row])
        bounds = np.array(tile_bounds, np.intp).reshape(-1, 4)
        for bucket, start in enumerate(block_starts):
            block = np.empty((min(step, row_count - start), column_count), dtype)
            _fill_block(block, bounds - [start, start, 0, 0], value_file.read_values(bucket))
            yield block


def _fill_block(block: NDArray[Any], tile_bounds: IndexArray, values: NDArray[Any]) -> None:
    """Copy `values`, the overlaps of the tiles with `block` in order. `tile_bounds` are relative to `block`."""
    is_overlapping = (tile_bounds[:, 0] < len(block)) & (tile_bounds[:, 1] > 0)
    offset = 0
    for first_row, stop_row, first_column, stop_column in tile_bounds[is_overlapping].tolist():
        overlap = block[max(first_row, 0) : stop_row, first_column:stop_column]
        overlap[:] = values[offset : offset + overlap.size].reshape(overlap.shape)
        offset += overlap.size


def merge_row_segments(
    parts: Iterable[RowSegments],
    row_lengths: IndexArray,
    column_count: int,
    dtype: DTypeLike,
    values_per_block: int,
    temp_directory: Path,
) -> Iterator[Any]:
    """Yield `csr_matrix` blocks in which each row is the concatenation of its segments, in the order of `parts`.

    `row_lengths` is the total number of entries that `parts` have for each row.
    """
    indptr = np.concatenate([[0], np.cumsum(row_lengths)])
    boundaries = find_run_boundaries(indptr[:-1] // values_per_block)
    capacities = np.diff(indptr[boundaries])  # of the segments too, because empty ones are not stored
    with _open_bucket_files(temp_directory, capacities, _SEGMENT_DTYPE, np.int32, dtype) as files:
        for part in parts:
            _distribute_segments(part, boundaries, *files)
        for bucket, (start, stop) in enumerate(pairwise(boundaries)):
            segments, indices, data = (file.read_values(bucket) for file in files)
            segment_indptr = np.concatenate([[0], np.cumsum(segments["length"])])
            unsorted_rows = sparse.csr_matrix((data, indices, segment_indptr), (len(segments), column_count))
            rows = unsorted_rows[np.argsort(segments["row"], kind="stable")]
            block_indptr = indptr[start : stop + 1] - indptr[start]
            yield sparse.csr_matrix((rows.data, rows.indices, block_indptr), (stop - start, column_count))


def _distribute_segments(
    part: RowSegments,
    boundaries: IndexArray,
    segment_file: _BucketFile,
    index_file: _BucketFile,
    data_file: _BucketFile,
) -> None:
    lengths = np.diff(part.indptr)
    is_stored = lengths > 0
    segments = np.empty(np.count_nonzero(is_stored), _SEGMENT_DTYPE)
    segments["row"], segments["length"] = part.row_indices[is_stored], lengths[is_stored]
    segment_offsets = segments["row"].searchsorted(boundaries).tolist()
    entry_offsets = part.indptr[part.row_indices.searchsorted(boundaries)].tolist()
    for bucket in np.flatnonzero(np.diff(segment_offsets)).tolist():
        entries = slice(*entry_offsets[bucket : bucket + 2])
        segment_file.append_values(bucket, segments[slice(*segment_offsets[bucket : bucket + 2])])
        index_file.append_values(bucket, part.indices[entries])
        data_file.append_values(bucket, part.data[entries])
