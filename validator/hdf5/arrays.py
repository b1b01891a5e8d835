"""Reading an HDF5 dataset in regions of bounded size."""

import math
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from vecheck.hdf5 import filters
from vecheck.hdf5.chunks import ChunkOrigin, ChunkReader
from vecheck.hdf5.errors import ReadError, translate_h5py_errors
from vecheck.hdf5.nodes import Hdf5Node

type ArrayRegion = tuple[slice, ...]
_MAX_TRIAL_READ_BYTES = 1 << 23  # per chunk; a larger trial read would cost as much as a block of the main pass
_MAX_UNBATCHED_CHUNKS = 2  # a 1-D region that is smaller than a chunk overlaps at most two chunks
_BATCH_BYTES = 1 << 20  # fits in the CPU cache, and still amortizes the overhead of an HDF5 call
_DESCRIPTORS_PER_READ = 1 << 16  # 1 MB
_MAX_GUARDED_SIZE = 10_000  # for so few values, a second opening costs more than a read through `HeapValidatingFile`
_MAX_CHUNKS_PER_TILE = 2048  # HDF5 allocates a few kB for each chunk that one read overlaps


class Hdf5Array:
    """A dataset whose storage is validated before it is read, and whose chunks are decoded outside h5py's lock."""

    def __init__(self, node: Hdf5Node) -> None:
        self.path = node.path
        self._node = node
        with translate_h5py_errors(self.path):
            self.vlen_layout = node.vlen_layout
            properties = node.creation_properties
            self.has_dataspace = node.shape is not None
            self.shape: tuple[int, ...] = node.shape or ()
            self.dtype: np.dtype[Any] = node.datatype.dtype
            is_chunked = properties.get_layout() == h5py.h5d.CHUNKED
            is_small = not is_chunked and math.prod(self.shape) <= _MAX_GUARDED_SIZE
            self._dataset_id = node.id if self.dtype.hasobject or is_small else node.open_unguarded_dataset()
            self.chunk_shape: tuple[int, ...] | None = properties.get_chunk() if is_chunked else None
            self.filter_pipeline = _read_filter_pipeline(properties) if self.chunk_shape else []
        if self.chunk_shape is not None and (len(self.chunk_shape) != len(self.shape) or 0 in self.chunk_shape):
            cause = f"has chunks of shape {self.chunk_shape}, unlike its shape {self.shape}"
            raise ReadError("damaged", self.path, cause)
        self.size = math.prod(self.shape) if self.has_dataspace else 0
        self._full_region = tuple(slice(0, length) for length in self.shape)
        self._unit_shape = self.chunk_shape or (1,) * len(self.shape)  # one chunk, or one value if not chunked
        self._chunk_count = math.prod(
            -(-length // unit_length) for length, unit_length in zip(self.shape, self._unit_shape, strict=True)
        )
        self.values_per_chunk = math.prod(self._unit_shape)
        self._chunk_cache = threading.local()  # `origin` and `values` of the last chunk that each thread read
        self._is_storage_validated = False

    @cached_property
    def _dataset(self) -> Any:
        with translate_h5py_errors(self.path):
            return h5py.Dataset(self._dataset_id, readonly=True)

    @property
    def declared_bytes(self) -> int:
        """The uncompressed size, with partial chunks counted as full."""
        return self._chunk_count * self.values_per_chunk * self.dtype.itemsize

    def require_stored_values(self) -> None:
        """Raise unless every value was written, and the stored size is consistent with the declared size.

        HDF5 returns the fill value for unwritten storage, so the scorer would silently read zeros.
        """
        if not self.size or self._is_storage_validated:
            return
        with translate_h5py_errors(self.path):
            stored_bytes = self._dataset_id.get_storage_size()
            written_chunk_count = self._dataset_id.get_num_chunks() if self.chunk_shape else self._chunk_count
        if stored_bytes > self._node.raw_file.size:
            raise ReadError("damaged", self.path, f"claims {stored_bytes:,} stored bytes, more than the file has")
        self._require_all_chunks_written(written_chunk_count if stored_bytes else 0)
        if self.filter_pipeline:
            self._require_possible_compression_ratio(stored_bytes)
            if self._is_directly_decodable:
                self._run_trial_read()
        self._is_storage_validated = True

    def _require_all_chunks_written(self, written_chunk_count: int) -> None:
        if written_chunk_count < self._chunk_count:
            missing_chunks = f"{self._chunk_count - written_chunk_count:,} of its {self._chunk_count:,} chunks"
            cause = f"was declared, but {missing_chunks if written_chunk_count else 'its values'} were never written"
            raise ReadError("unwritten", self.path, cause)

    def _require_possible_compression_ratio(self, stored_bytes: int) -> None:
        if self.declared_bytes > stored_bytes * filters.compute_max_compression_ratio(self.filter_pipeline):
            cause = f"declares {self.declared_bytes:,} bytes, more than its {stored_bytes:,} stored bytes can hold"
            raise ReadError("damaged", self.path, cause)

    def _run_trial_read(self) -> None:
        """Read one value through HDF5, because direct chunk reads bypass its validation of the dataset properties."""
        with translate_h5py_errors(self.path):
            self._dataset_id.get_create_plist().fill_value_defined()
        if self.chunk_reader.chunk_bytes <= _MAX_TRIAL_READ_BYTES:
            self.chunk_reader.decode_chunk((0,) * len(self.shape))  # first, because HDF5's decompression is unbounded
            self._read_through_hdf5((slice(0, 1),) * len(self.shape))

    def iter_tiles(self, values_per_region: int) -> Iterator[list[ArrayRegion]]:
        """Partition the array into chunk-aligned tiles, each a list of regions of about `values_per_region` values.

        The regions of a tile share chunks, so read them on one thread.
        """
        if not self.size:
            return
        values_per_tile = values_per_region
        if self.chunk_shape:
            values_per_tile = min(values_per_tile, _MAX_CHUNKS_PER_TILE * self.values_per_chunk)
        for tile in _split_region(self._full_region, _fit_region_shape(self.shape, self._unit_shape, values_per_tile)):
            tile_shape = [span.stop - span.start for span in tile]
            yield list(_split_region(tile, _fit_region_shape(tile_shape, [1] * len(tile), values_per_region)))

    def iter_batches(self) -> Iterator[NDArray[Any]]:
        """Yield all values in arrays of about 1 MB."""
        item_bytes = max(self.dtype.itemsize, 1)
        if self.dtype.hasobject:
            item_bytes *= 4  # itemsize counts only the pointer, not the string
        for tile in self.iter_tiles(max(1, _BATCH_BYTES // item_bytes)):
            yield from map(self.read_region, tile)
        self.clear_chunk_cache()

    def read_region(self, region: ArrayRegion | None = None) -> NDArray[Any]:
        """Read `region`, by default the entire array. Do not modify the result: it may be a view of a cached chunk."""
        region = self._full_region if region is None else region
        if self.vlen_layout.has_vlen_data:
            self.require_vlen_within_limits()
        if not self.filter_pipeline:
            return self._read_unfiltered(region)
        self.require_stored_values()  # a corrupt size must be detected before a buffer is allocated for it
        origin_ranges = [
            range(span.start // chunk_length * chunk_length, span.stop, chunk_length)
            for span, chunk_length in zip(region, self._unit_shape, strict=True)
        ]
        if self._is_directly_decodable and math.prod(map(len, origin_ranges)) > _MAX_UNBATCHED_CHUNKS:
            return self._read_chunks_batched(region, origin_ranges)
        return self._read_chunks_individually(region, origin_ranges)

    def _read_unfiltered(self, region: ArrayRegion) -> NDArray[Any]:
        """Read a range of whole rows of a contiguous array from the file itself, so that threads read concurrently."""
        if region == self._full_region or region[1:] != self._full_region[1:] or self._contiguous_offset is None:
            return self._read_through_hdf5(region)
        start, stop, _ = region[0].indices(self.shape[0])
        offset = self._contiguous_offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        with translate_h5py_errors(self.path):
            return self._node.raw_file.read_array(offset, self.dtype, (stop - start, *self.shape[1:]))

    @cached_property
    def _contiguous_offset(self) -> int | None:
        """The file offset of the values if they are contiguous and need no conversion, and otherwise None."""
        if self.chunk_shape or not (self.size and self._has_numpy_layout):
            return None
        # HDF5 rejects storage beyond the end of the allocated space, which the superblock can set before the file's.
        self._read_through_hdf5(tuple(slice(length - 1, length) for length in self.shape))
        with translate_h5py_errors(self.path):
            offset: int | None = self._dataset_id.get_offset()
        return offset

    def _read_chunks_individually(self, region: ArrayRegion, origin_ranges: list[range]) -> NDArray[Any]:
        """Copy only the selected part of each chunk, which may be very large or have to be decoded by HDF5."""
        overlaps_by_axis = [
            list(_iter_chunk_overlaps(span, origins)) for span, origins in zip(region, origin_ranges, strict=True)
        ]
        if all(len(overlaps) == 1 for overlaps in overlaps_by_axis):
            origin, source, _ = zip(*(overlaps[0] for overlaps in overlaps_by_axis), strict=True)
            return np.asarray(self._read_chunk(origin)[source])
        values = np.empty([span.stop - span.start for span in region], self.dtype)
        for overlap in product(*overlaps_by_axis):
            origin, source, destination = zip(*overlap, strict=True)
            values[destination] = self._read_chunk(origin)[source]
        return values

    def _read_chunks_batched(self, region: ArrayRegion, origin_ranges: list[range]) -> NDArray[Any]:
        """Assemble the chunks with one transpose, which avoids interpreter overhead per chunk when they are small."""
        chunks = self._decode_chunk_stack(list(product(*origin_ranges)))
        ndim = len(region)
        interleaved_axes = [axis for pair in enumerate(range(ndim, 2 * ndim)) for axis in pair]
        grid = chunks.reshape(*map(len, origin_ranges), *self._unit_shape).transpose(interleaved_axes)
        values = grid.reshape([len(origins) * origins.step for origins in origin_ranges])
        selection = tuple(
            slice(span.start - origins.start, span.stop - origins.start)
            for span, origins in zip(region, origin_ranges, strict=True)
        )
        return values[selection]

    def _decode_chunk_stack(self, origins: list[ChunkOrigin]) -> NDArray[Any]:
        """Return the chunks as one array of shape (len(origins), *chunk_shape), and cache the last."""
        chunks = np.empty((len(origins), *self._unit_shape), self.dtype)
        cached_count = int(getattr(self._chunk_cache, "origin", None) == origins[0])
        if cached_count:
            chunks[0] = self._chunk_cache.values
        buffers = chunks.reshape(len(origins), -1).view(np.uint8)
        self.chunk_reader.decode_chunks_into(origins[cached_count:], buffers[cached_count:])
        self._chunk_cache.values = chunks[-1].copy()  # a view would keep all of `chunks` alive
        self._chunk_cache.origin = origins[-1]
        return chunks

    def clear_chunk_cache(self) -> None:
        """Release the chunk that each thread read last."""
        self._chunk_cache = threading.local()

    @cached_property
    def chunk_reader(self) -> ChunkReader:
        """The reader of raw chunks. Valid only for a chunked dataset."""
        return ChunkReader(self._dataset, self.path, self.filter_pipeline, self._node.header)

    def iter_chunk_origins(self) -> Iterator[ChunkOrigin]:
        """Iterate over the index of each chunk's first value, in row-major order."""
        return product(*(range(0, length, step) for length, step in zip(self.shape, self._unit_shape, strict=True)))

    def require_vlen_within_limits(self) -> None:
        """Charge the variable-length values to the text budget once. If that fails, every call raises the error."""
        if self._vlen_error:
            raise self._vlen_error

    @cached_property
    def _vlen_error(self) -> ReadError | None:
        try:
            self._node.consume_text_budget(0, self.size)  # rejects a billion empty strings without reading them
            self.require_stored_values()
            for raw_data, item_count in self._iter_raw_items():
                self._node.consume_text_budget(*self.vlen_layout.measure_vlen_bytes(raw_data, item_count))
        except ReadError as error:
            return error
        return None

    def _iter_raw_items(self) -> Iterator[tuple[filters.ByteBuffer, int]]:
        """Yield batches of items in their on-disk form, each with its item count."""
        if not self.size:
            return
        if self.chunk_shape:
            for data in map(self.chunk_reader.decode_chunk, self.iter_chunk_origins()):
                if data is None:
                    raise ReadError("damaged", self.path, "has strings behind a filter that is made for numbers")
                yield data, self.values_per_chunk
            return
        with translate_h5py_errors(self.path):
            offset = self._dataset_id.get_offset()
            if offset is None:
                yield self._node.header.read_compact_values(), self.size
            else:
                item_bytes = self.vlen_layout.item_bytes
                yield from self._node.raw_file.iter_item_batches(offset, self.size, item_bytes, _DESCRIPTORS_PER_READ)

    @cached_property
    def _has_numpy_layout(self) -> bool:
        """Whether the on-disk type is identical to `dtype`, so that HDF5 applies no conversion."""
        with translate_h5py_errors(self.path):
            return self.dtype.kind in "biuf" and self._dataset_id.get_type() == h5py.h5t.py_create(self.dtype, True)

    @cached_property
    def _is_directly_decodable(self) -> bool:
        return self._has_numpy_layout and all(
            hdf5_filter.filter_id in filters.FILTER_DECODERS for hdf5_filter in self.filter_pipeline
        )

    def _read_chunk(self, origin: ChunkOrigin) -> NDArray[Any]:
        cache = self._chunk_cache
        if getattr(cache, "origin", None) != origin:
            cache.origin = cache.values = None  # evict first, so that a thread never holds two decoded chunks
            data = self.chunk_reader.decode_chunk(origin)
            if data is not None and self._has_numpy_layout:
                cache.values = np.frombuffer(data, self.dtype).reshape(self._unit_shape)
            else:
                bounds = zip(origin, self._unit_shape, strict=True)
                cache.values = self._read_through_hdf5(tuple(slice(start, start + length) for start, length in bounds))
            cache.origin = origin
        values: NDArray[Any] = cache.values
        return values

    def _read_through_hdf5(self, region: ArrayRegion) -> NDArray[Any]:
        with translate_h5py_errors(self.path):
            # Fast path for most of `uns`: h5py's high-level indexing is several times slower.
            if self.size and region == self._full_region and not self.dtype.shape:
                values = np.zeros(self.shape, self.dtype)
                self._dataset_id.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
                return values
            return np.asarray(self._dataset[region or ...])


def _read_filter_pipeline(creation_properties: Any) -> list[filters.Hdf5Filter]:
    entries = map(creation_properties.get_filter, range(creation_properties.get_nfilters()))
    return [filters.Hdf5Filter(filter_id, options) for filter_id, _flags, options, _name in entries]


def _split_region(region: ArrayRegion, subregion_shape: Sequence[int]) -> Iterator[ArrayRegion]:
    axes = [range(span.start, span.stop, step) for span, step in zip(region, subregion_shape, strict=True)]
    for origin in product(*axes):
        yield tuple(slice(start, min(start + axis.step, axis.stop)) for start, axis in zip(origin, axes, strict=True))


def _fit_region_shape(array_shape: Sequence[int], unit_shape: Sequence[int], value_count: int) -> list[int]:
    """Return the largest multiple of `unit_shape` with about `value_count` values, extending the last axis first."""
    region_shape = list(unit_shape)
    for axis in reversed(range(len(array_shape))):
        unit_count = -(-array_shape[axis] // unit_shape[axis])
        region_shape[axis] *= max(1, min(value_count // math.prod(region_shape), unit_count))
    return region_shape


def _iter_chunk_overlaps(span: slice, origins: range) -> Iterator[tuple[int, slice, slice]]:
    """Yield the origin of each chunk on one axis, with its overlap relative to the chunk and relative to `span`."""
    for origin in origins:
        start = max(span.start, origin)
        stop = min(span.stop, origin + origins.step)
        yield origin, slice(start - origin, stop - origin), slice(start - span.start, stop - span.start)
