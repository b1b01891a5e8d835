"""Direct chunk reads, which bypass HDF5's filter pipeline."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecheck.hdf5 import filters
from vecheck.hdf5.binary_format import ObjectHeader
from vecheck.hdf5.errors import ReadError, translate_h5py_errors

type ChunkOrigin = tuple[int, ...]
_SKIP_ALL_FILTERS_MASK = 0xFFFFFFFF


class ChunkReader:
    """Reads the raw chunks of one dataset and decodes them with `vecheck.hdf5.filters`."""

    def __init__(
        self, dataset: Any, path: str, filter_pipeline: list[filters.Hdf5Filter], header: ObjectHeader
    ) -> None:
        self.path = path
        self.filter_pipeline = filter_pipeline
        self.chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
        self._read_direct_chunk = dataset.id.read_direct_chunk
        self._has_strings = dataset.dtype.hasobject
        self._max_filtered_origin: list[int] | None = None  # set only if partial chunks are stored unfiltered
        with translate_h5py_errors(path):
            if filter_pipeline and not header.has_filtered_partial_chunks:
                self._max_filtered_origin = list(map(operator.sub, dataset.shape, dataset.chunks, strict=True))

    def decode_chunk(
        self, origin: ChunkOrigin, decoders: dict[int, filters.FilterDecoder] = filters.FILTER_DECODERS
    ) -> filters.ByteBuffer | None:
        """Return the decoded bytes of the chunk at `origin`, or None if only HDF5 can decode one of its filters."""
        # A variable-length string takes 16 bytes on disk and 8 in memory.
        buffer = np.empty(self.chunk_bytes * (2 if self._has_strings else 1), np.uint8)
        return self.decode_chunks_into([origin], [buffer], decoders)

    def decode_chunks_into(
        self,
        origins: Iterable[ChunkOrigin],
        buffers: Iterable[NDArray[np.uint8]],
        decoders: dict[int, filters.FilterDecoder] = filters.FILTER_DECODERS,
    ) -> filters.ByteBuffer | None:
        """Decode each chunk into its buffer, and return the last one as `decode_chunk` does."""
        data = None
        min_bytes = 0 if self._has_strings else self.chunk_bytes
        with translate_h5py_errors(self.path):
            for origin, buffer in zip(origins, buffers, strict=True):  # hot loop: one iteration per chunk
                filter_mask, raw_data = self._read_direct_chunk(origin)
                if self._max_filtered_origin and any(map(operator.gt, origin, self._max_filtered_origin, strict=True)):
                    filter_mask = _SKIP_ALL_FILTERS_MASK
                try:
                    data, undecoded_filter = filters.decode_filter_pipeline(
                        raw_data, self.filter_pipeline, filter_mask, buffer, decoders
                    )
                except RuntimeError, ValueError:
                    raise self._make_chunk_error(origin, "is corrupt, or inflates past") from None
                if undecoded_filter is not None:
                    self._require_builtin_filter(undecoded_filter.filter_id)
                    return None
                if len(data) < min_bytes:
                    raise self._make_chunk_error(origin, "falls short of")
        return data

    def _make_chunk_error(self, origin: ChunkOrigin, description: str) -> ReadError:
        cause = f"has a chunk at {list(origin)} that {description} its declared {self.chunk_bytes:,} bytes"
        return ReadError("damaged", self.path, cause)

    def _require_builtin_filter(self, filter_id: int) -> None:
        if filter_id not in filters.HDF5_DECODED_FILTER_NAMES:
            filter_name = filters.PLUGIN_FILTER_NAMES.get(filter_id, "a plugin")
            cause = f"is compressed with {filter_name} (HDF5 filter {filter_id})"
            raise ReadError("compression", self.path, cause, is_convertible=filter_id in filters.PLUGIN_FILTER_DECODERS)
