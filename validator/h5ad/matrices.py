"""Readers that split dense, CSR and CSC matrices into tasks that yield blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import BoolArray, IndexArray, estimate_density, make_even_slices, to_float32
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.hdf5.arrays import ArrayRegion
from vecheck.hdf5.errors import ReadError

_BLOCKS_PER_TASK = 2  # more would leave a thread idle at the end; fewer would decompress more chunks twice
_MIN_PARALLEL_CHUNK_VALUES = 1 << 12  # below this, interpreter overhead exceeds the decompression time
_MAX_PARALLEL_CHUNK_VALUES = 1 << 21  # above this, a pair of chunks dominates the memory use of a thread
_MAX_BLOCK_MAJOR_LENGTH = 1 << 14  # nearly empty rows or columns use memory that the entry count does not reflect
_GENE_READ_COST_IN_VALUES = 40_000  # a sequential pass reads this many values in the time of one single-gene read
_GENES_PER_TASK = 64
DEFAULT_VALUES_PER_BLOCK = 200_000  # 0.8 MB of float32, which fits in the CPU cache

type _MajorRange = tuple[int, int]  # start and stop on the major axis
type _EntryBatch = tuple[NDArray[Any], NDArray[Any]]  # slices of `data` and `indices`


class ReadableArray(Protocol):
    """The array interface that a `MatrixReader` requires, implemented by `Hdf5Array` and `InMemoryArray`."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    size: int
    values_per_chunk: int

    @property
    def filter_pipeline(self) -> Sequence[object]:
        """The HDF5 filters, empty if the values are stored unfiltered."""

    def iter_tiles(self, values_per_region: int) -> Iterator[list[ArrayRegion]]:
        """Partition the array into tiles, each a list of regions to read on one thread."""

    def read_region(self, region: ArrayRegion | None = None) -> NDArray[Any]:
        """Read `region`, by default the entire array. The result must not be modified."""

    def clear_chunk_cache(self) -> None:
        """Release any cached chunks."""

    def require_stored_values(self) -> None:
        """Raise `ReadError` unless every value was written."""


class BlockReadTask(NamedTuple):
    """The work of one thread. `blocks` is read lazily, and contains no cell outside `cell_slice`."""

    cell_slice: slice
    blocks: Iterator[MatrixBlock]


class MatrixReader(ABC):
    """A matrix of shape (cells, genes) that is read in blocks. `arrays[0]` holds its values."""

    shape: tuple[int, int]
    arrays: tuple[ReadableArray, ...]

    @abstractmethod
    def make_read_tasks(self, values_per_block: int) -> list[BlockReadTask]:
        """Return tasks that cover the matrix once, in blocks of about `values_per_block` entries."""

    def make_gene_read_tasks(self, gene_mask: BoolArray, values_per_block: int) -> list[BlockReadTask]:
        """Return tasks that cover at least the genes in `gene_mask`."""
        return self.make_read_tasks(values_per_block)

    def clear_chunk_cache(self) -> None:
        """Release the cached chunks of all `arrays`."""
        for array in self.arrays:
            array.clear_chunk_cache()

    @property
    def can_read_in_parallel(self) -> bool:
        """False for very small compressed chunks, for which threads would only contend for the GIL."""
        return not any(
            array.filter_pipeline and array.values_per_chunk < _MIN_PARALLEL_CHUNK_VALUES for array in self.arrays
        )


class DenseMatrixReader(MatrixReader):
    """A reader for a 2-D array."""

    def __init__(self, array: ReadableArray) -> None:
        self.arrays = (array,)
        self.shape = (array.shape[0], array.shape[1])

    def make_read_tasks(self, values_per_block: int) -> list[BlockReadTask]:
        """Return one task per tile."""
        # A tile exceeds a block because most values are zeros, which are dropped immediately.
        tiles = self.arrays[0].iter_tiles(3 * values_per_block)
        return [
            BlockReadTask(slice(tile[0][0].start, tile[-1][0].stop), self._read_blocks(tile, values_per_block))
            for tile in tiles
        ]

    def _read_blocks(self, regions: list[ArrayRegion], values_per_block: int) -> Iterator[MatrixBlock]:
        for cell_slice, gene_slice in regions:
            values = self.arrays[0].read_region((cell_slice, gene_slice))
            estimated_entry_count = int(estimate_density(values) * values[1:].size)
            block_count = min(1 + estimated_entry_count // values_per_block, len(values))
            for row_slice in make_even_slices(len(values), block_count):
                yield MatrixBlock.from_dense(values[row_slice], cell_slice.start + row_slice.start, gene_slice.start)


@dataclass(eq=False, repr=False)
class SparseMatrixReader(MatrixReader):
    """A reader for a CSR (`is_cell_major`) or CSC matrix.

    It validates `indices` and `indptr`. scipy does not, so invalid ones cause shifted values or a crash in the scorer.
    """

    path: str
    shape: tuple[int, int]
    is_cell_major: bool
    data: ReadableArray
    indices: ReadableArray
    indptr: ReadableArray

    def __post_init__(self) -> None:
        self.arrays = (self.data, self.indices)
        self._major_length, self._minor_length = self.shape if self.is_cell_major else self.shape[::-1]

    @property
    def can_read_in_parallel(self) -> bool:
        """Also False for very large compressed chunks, as each thread caches one of `data` and one of `indices`."""
        return super().can_read_in_parallel and not any(
            array.filter_pipeline and array.values_per_chunk > _MAX_PARALLEL_CHUNK_VALUES for array in self.arrays
        )

    @cached_property
    def validated_indptr(self) -> IndexArray:
        """The values of `indptr`. Raise `ReadError` unless they fit the shape and the other arrays."""
        self._validate_array_metadata()
        indptr = self.indptr.read_region().astype(np.intp)
        decrease_indices = np.flatnonzero(indptr[1:] < indptr[:-1])
        if decrease_indices.size:
            cause = f"falls at position {int(decrease_indices[0]) + 1:,}; it may only rise"
            raise ReadError("sparse-structure", self.indptr.path, cause)
        if indptr[0] != 0 or indptr[-1] > self.data.size:
            cause = f"runs from {indptr[0]:,} to {indptr[-1]:,}; it must start at 0 and end within {self.data.size:,}"
            raise ReadError("sparse-structure", self.indptr.path, cause)
        return indptr

    def _validate_array_metadata(self) -> None:
        for array in (self.indices, self.indptr):
            if array.dtype.kind not in "iu" or len(array.shape) != 1:
                raise ReadError("sparse-structure", array.path, f"must be a list of integers, not {array.dtype}")
        if len(self.data.shape) != 1 or self.data.size != self.indices.size:
            cause = f"has data of shape {self.data.shape} for {self.indices.size:,} indices"
            raise ReadError("sparse-structure", self.path, cause)
        if self.indptr.size != self._major_length + 1:
            cause = f"has {self.indptr.size:,} entries where the shape {self.shape} needs {self._major_length + 1:,}"
            raise ReadError("sparse-structure", self.indptr.path, cause)

    def make_read_tasks(self, values_per_block: int) -> list[BlockReadTask]:
        """Return tasks for consecutive ranges of the major axis, and a last one that reads the unused entries."""
        major_ranges = self._split_major_axis(values_per_block)
        tasks = [
            BlockReadTask(
                slice(batch[0][0], batch[-1][1]) if self.is_cell_major else slice(None),
                self._read_blocks(batch, values_per_block),
            )
            for batch in batched(major_ranges, self._compute_blocks_per_task(values_per_block), strict=False)
        ]
        return [*tasks, BlockReadTask(slice(0, 0), self._read_unused_entries(values_per_block))]

    def _split_major_axis(self, values_per_block: int) -> list[_MajorRange]:
        indptr = self.validated_indptr
        boundaries = [0]
        while boundaries[-1] < self._major_length:
            start = boundaries[-1]
            stop = int(indptr.searchsorted(indptr[start] + values_per_block, "right")) - 1
            boundaries.append(min(max(stop, start + 1), start + _MAX_BLOCK_MAJOR_LENGTH))
        return list(pairwise(boundaries))

    def _compute_blocks_per_task(self, values_per_block: int) -> int:
        if not any(array.filter_pipeline for array in self.arrays):  # blocks share no decoded chunks
            return 1
        return max(_BLOCKS_PER_TASK, *(array.values_per_chunk // values_per_block for array in self.arrays))

    def make_gene_read_tasks(self, gene_mask: BoolArray, values_per_block: int) -> list[BlockReadTask]:
        """Return tasks that read single columns of a CSC matrix, if that is faster than a full pass."""
        gene_ranges = [(gene_index, gene_index + 1) for gene_index in np.flatnonzero(gene_mask).tolist()]
        if self.is_cell_major or len(gene_ranges) * _GENE_READ_COST_IN_VALUES > self.data.size:
            return self.make_read_tasks(values_per_block)
        return [
            BlockReadTask(slice(None), self._read_blocks(batch, values_per_block))
            for batch in batched(gene_ranges, _GENES_PER_TASK, strict=False)
        ]

    def iter_stored_blocks(self, values_per_block: int) -> Iterator[tuple[NDArray[Any], NDArray[Any], IndexArray]]:
        """Yield `data`, `indices` and `indptr` of consecutive ranges of the major axis, validated but not converted."""
        for major_start, major_stop in self._split_major_axis(values_per_block):
            indptr = self.validated_indptr[major_start : major_stop + 1]
            start, stop = int(indptr[0]), int(indptr[-1])
            no_entries = (np.empty(0, self.data.dtype), np.empty(0, self.indices.dtype))
            data, indices = next(self._read_entries(start, stop, max(stop - start, 1)), no_entries)
            yield data, indices, indptr - start
        self.clear_chunk_cache()

    def verify_structure(self, values_per_block: int = DEFAULT_VALUES_PER_BLOCK) -> None:
        """Read and validate every entry without building blocks, for a matrix whose values are not needed."""
        for _ in self._read_entries(0, int(self.validated_indptr[-1]), values_per_block):
            pass
        list(self._read_unused_entries(values_per_block))
        self.clear_chunk_cache()

    def _read_unused_entries(self, values_per_block: int) -> Iterator[MatrixBlock]:
        """Read the entries past `indptr[-1]` and yield nothing. The scorer reads them too, and fails if it cannot."""
        for start in range(int(self.validated_indptr[-1]), self.data.size, values_per_block):
            for array in self.arrays:
                array.read_region((slice(start, min(start + values_per_block, array.size)),))
        yield from ()

    def _read_entries(self, start: int, stop: int, batch_size: int) -> Iterator[_EntryBatch]:
        for batch_start in range(start, stop, batch_size):
            region = (slice(batch_start, min(batch_start + batch_size, stop)),)
            indices = self.indices.read_region(region)
            if _has_out_of_range_index(indices, self._minor_length):
                raise self._make_index_error(indices)
            yield self.data.read_region(region), indices

    def _make_index_error(self, indices: NDArray[Any]) -> ReadError:
        invalid_index = next(index for index in indices.tolist() if not 0 <= index < self._minor_length)
        cause = f"holds the index {invalid_index:,}, outside 0 to {self._minor_length - 1:,}"
        if invalid_index == self._minor_length:
            cause += ". Perhaps it counts from 1, as R and Julia do"
        return ReadError("sparse-structure", self.indices.path, cause)

    def _read_blocks(self, major_ranges: Sequence[_MajorRange], values_per_block: int) -> Iterator[MatrixBlock]:
        for major_start, major_stop in major_ranges:
            start = int(self.validated_indptr[major_start])
            stop = int(self.validated_indptr[major_stop])
            batches = self._read_entries(start, stop, values_per_block)
            if stop - start > values_per_block:
                yield from self._split_oversized_vector(major_start, batches, values_per_block)
                continue
            for data, indices in batches:
                indptr = self.validated_indptr[major_start : major_stop + 1] - start
                if not _has_canonical_format(indices, indptr):
                    data, indices, indptr = _sum_duplicates(data, indices, indptr, self._minor_length)
                yield MatrixBlock(to_float32(data), indptr, major_start, self.is_cell_major, indices)

    def _split_oversized_vector(
        self, major_index: int, batches: Iterator[_EntryBatch], values_per_block: int
    ) -> Iterator[MatrixBlock]:
        """Sum the duplicates of one row or column that exceeds `values_per_block`, and yield it in several blocks."""
        sums = np.zeros(self._minor_length, self.data.dtype)
        for data, indices in batches:
            np.add.at(sums, indices, data)
        for start in range(0, self._minor_length, values_per_block):
            nonzero_indices = np.flatnonzero(sums[start : start + values_per_block] != 0) + start
            indptr = np.array([0, len(nonzero_indices)])
            yield MatrixBlock(
                to_float32(sums[nonzero_indices]), indptr, major_index, self.is_cell_major, nonzero_indices
            )


def _has_out_of_range_index(indices: NDArray[Any], minor_length: int) -> bool:
    if indices.dtype in (np.int32, np.int64):  # as unsigned, a negative index exceeds the bound, so one pass suffices
        return bool(indices.view(f"u{indices.itemsize}").max() >= minor_length)
    return bool(indices.min() < 0 or indices.max() >= minor_length)


def _has_canonical_format(indices: NDArray[Any], indptr: IndexArray) -> bool:
    """Return whether `indices` is strictly increasing within each segment of `indptr`."""
    is_out_of_order = np.empty(len(indices) + 1, bool)
    later_indices, earlier_indices, comparisons = indices[1:], indices[:-1], is_out_of_order[1:-1]
    np.less_equal(later_indices, earlier_indices, out=comparisons)
    is_out_of_order[indptr] = False
    return not is_out_of_order.any()


def _sum_duplicates(
    data: NDArray[Any], indices: NDArray[Any], indptr: IndexArray, minor_length: int
) -> tuple[NDArray[Any], NDArray[Any], IndexArray]:
    """Return canonical `data`, `indices` and `indptr`. As in scipy, sums use the stored dtype and the stored order."""
    entry_index_bits = len(data).bit_length()
    segment_keys = np.arange(len(indptr)) * minor_length
    keys = np.repeat(segment_keys[:-1], np.diff(indptr))
    keys += indices
    # The entry index is packed into the low bits, because sort is several times faster than argsort.
    keys <<= entry_index_bits
    keys |= np.arange(len(data))
    keys.sort()
    order = keys & ((1 << entry_index_bits) - 1)
    keys >>= entry_index_bits
    is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
    first_indices = np.flatnonzero(is_first)
    duplicate_indices = np.flatnonzero(~is_first)
    sums = data.take(order.take(first_indices))
    sum_indices = duplicate_indices - np.arange(1, len(duplicate_indices) + 1)
    np.add.at(sums, sum_indices, data.take(order.take(duplicate_indices)))
    return sums, indices.take(order.take(first_indices)), first_indices.searchsorted(indptr)
