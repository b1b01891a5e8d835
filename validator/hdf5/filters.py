"""Decoders for HDF5 filters. They run outside h5py's lock, with output bounded by the declared chunk size."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

FILTER_GZIP = 1
FILTER_SHUFFLE = 2
FILTER_FLETCHER32 = 3
FILTER_LZF = 32000
HDF5_DECODED_FILTER_NAMES = {4: "szip", 5: "n-bit", 6: "scale-offset"}
# These require hdf5plugin, which the scorer does not import.
PLUGIN_FILTER_NAMES = {
    307: "bzip2",
    32001: "Blosc",
    32004: "LZ4",
    32008: "Bitshuffle",
    32015: "Zstandard",
    32026: "Blosc2",
}
_MAX_GZIP_LEVEL = 9
_MAX_COMPRESSION_RATIO = 1032  # deflate encodes a 258-byte match in at least 2 bits, and lzf's ratio is lower
_MAX_BYTE_PLANES = 16  # the widest numeric type, or a string descriptor; a wider item would need too many passes

type ByteBuffer = Any  # bytes, a memoryview or a uint8 array


class Hdf5Filter(NamedTuple):
    """One entry of a dataset's filter pipeline. `options` is HDF5's `cd_values`."""

    filter_id: int
    options: tuple[int, ...]


# A decoder takes the input, an output buffer and the filter. It returns the filled part of the buffer, or raises if the
# buffer is too small.
type FilterDecoder = Callable[[ByteBuffer, ByteBuffer, Hdf5Filter], ByteBuffer]


def _decode_shuffle(data: ByteBuffer, buffer: ByteBuffer, hdf5_filter: Hdf5Filter) -> ByteBuffer:
    if len(hdf5_filter.options) != 1 or not hdf5_filter.options[0]:
        raise ValueError(f"shuffle `options` must be one non-zero item size, got {hdf5_filter.options}")
    if len(data) > len(buffer):
        raise ValueError(f"`data` must fit in the {len(buffer)} bytes of `buffer`, got {len(data)}")
    item_bytes = hdf5_filter.options[0]
    shuffled = np.frombuffer(data, np.uint8)
    output = buffer[: len(data)]
    aligned_length = len(shuffled) // item_bytes * item_bytes
    output[aligned_length:] = shuffled[aligned_length:]
    byte_planes = shuffled[:aligned_length].reshape(item_bytes, -1)
    if item_bytes > _MAX_BYTE_PLANES:
        output[:aligned_length].reshape(-1, item_bytes)[:] = byte_planes.T
    else:  # one copy per byte plane is several times faster than one transposed copy
        for byte_index, plane in enumerate(byte_planes):
            output[byte_index:aligned_length:item_bytes] = plane
    return output


def _decode_fletcher32(data: ByteBuffer, buffer: ByteBuffer, _hdf5_filter: Hdf5Filter) -> ByteBuffer:
    payload = np.frombuffer(data, np.uint8)[:-4]
    if imagecodecs.h5checksum_fletcher32(payload) != int.from_bytes(data[-4:], "little"):
        raise ValueError("Fletcher-32 checksum mismatch in `data`")
    buffer[: len(payload)] = payload
    return buffer[: len(payload)]


def _decode_gzip(data: ByteBuffer, buffer: ByteBuffer, hdf5_filter: Hdf5Filter) -> ByteBuffer:
    # HDF5 rejects an invalid level, although decompression does not use it.
    if len(hdf5_filter.options) != 1 or hdf5_filter.options[0] > _MAX_GZIP_LEVEL:
        raise ValueError(f"gzip `options` must be one level in [0, {_MAX_GZIP_LEVEL}], got {hdf5_filter.options}")
    return imagecodecs.deflate_decode(data, out=buffer)


def make_bounded_decoder(codec_name: str) -> FilterDecoder:
    """Wrap the imagecodecs function `codec_name`, which is resolved lazily, as a `FilterDecoder`."""
    return lambda data, buffer, _: getattr(imagecodecs, codec_name)(data, out=buffer)


FILTER_DECODERS: dict[int, FilterDecoder] = {
    FILTER_GZIP: _decode_gzip,
    FILTER_LZF: make_bounded_decoder("lzf_decode"),
    FILTER_SHUFFLE: _decode_shuffle,
    FILTER_FLETCHER32: _decode_fletcher32,
}
# The scorer supports none of these, so only `fix` uses them.
PLUGIN_FILTER_DECODERS: dict[int, FilterDecoder] = {
    307: make_bounded_decoder("bz2_decode"),
    32001: make_bounded_decoder("blosc_decode"),
    32004: make_bounded_decoder("lz4h5_decode"),
    32015: make_bounded_decoder("zstd_decode"),
}


def compute_max_compression_ratio(filter_pipeline: Sequence[Hdf5Filter]) -> float:
    """Return an upper bound on decoded bytes per stored byte, or infinity if a filter is not in `FILTER_DECODERS`."""
    filter_ids = [hdf5_filter.filter_id for hdf5_filter in filter_pipeline]
    if any(filter_id not in FILTER_DECODERS for filter_id in filter_ids):
        return math.inf
    return float(_MAX_COMPRESSION_RATIO) ** sum(filter_id in (FILTER_GZIP, FILTER_LZF) for filter_id in filter_ids)


def decode_filter_pipeline(
    data: ByteBuffer,
    filter_pipeline: Sequence[Hdf5Filter],
    filter_mask: int,
    buffer: ByteBuffer,
    decoders: dict[int, FilterDecoder],
) -> tuple[ByteBuffer, Hdf5Filter | None]:
    """Decode one chunk into `buffer`, in reverse pipeline order. Bit i of `filter_mask` skips filter i.

    Returns:
        The filled part of `buffer` and None, or the partly decoded data and the first filter not in `decoders`.
    """
    pending_filters = (
        [hdf5_filter for index, hdf5_filter in enumerate(filter_pipeline) if not filter_mask >> index & 1]
        if filter_mask
        else [*filter_pipeline]
    )
    if not pending_filters:
        buffer[: len(data)] = np.frombuffer(data, np.uint8)
        return buffer[: len(data)], None
    while pending_filters:
        hdf5_filter = pending_filters.pop()
        if hdf5_filter.filter_id not in decoders:
            return data, hdf5_filter
        # An intermediate result may exceed the chunk size by a checksum or a compressor's overhead.
        output = np.empty(len(buffer) * 9 // 8 + 64, np.uint8) if pending_filters else buffer
        data = decoders[hdf5_filter.filter_id](data, output, hdf5_filter)
    return data, None
