"""Parsers for the on-disk structures that h5py does not expose, following the HDF5 File Format Specification.

They cover object headers (section IV.A), variable-length descriptors and global heaps.
"""

import io
import math
import os
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5t
from numpy.typing import NDArray

from vecheck.hdf5.errors import ReadError, translate_h5py_errors
from vecheck.hdf5.filters import ByteBuffer

_DATATYPE_MESSAGE = 0x03
_OLD_FILL_VALUE_MESSAGE = 0x04
_FILL_VALUE_MESSAGE = 0x05
_LAYOUT_MESSAGE = 0x08
_ATTRIBUTE_MESSAGE = 0x0C
_CONTINUATION_MESSAGE = 0x10
_ATTRIBUTE_INFO_MESSAGE = 0x15
_SHARED_MESSAGE_FLAG = 0x02  # the message body is a pointer to the content
_OBJECT_HEADER_SIGNATURE = b"OHDR"  # version 2; a version 1 header has neither signature nor checksum
_FRACTAL_HEAP_BLOCK_SIGNATURE = b"FHDB"
_GLOBAL_HEAP_SIGNATURE = b"GCOL\x01"
_MAX_HEADER_PREFIX_BYTES = 34  # with every optional field
_HEADER_BUFFER_BYTES = 4096  # object headers are small and scattered
_MIN_BUFFER_BYTES = 2  # a buffered stream repeats short reads, and this buffer is too small to cost a copy
_HDF5_2_MESSAGE_VERSION = 5  # of both the layout and the datatype message; HDF5 1.14 reads up to 4

type _HeaderMessage = tuple[int, int, bytes]  # type, flags, body


def _decode_uint(data: bytes) -> int:
    return int.from_bytes(data, "little")


class AttributeMessage(NamedTuple):
    """The parts of an attribute message. `prefix` is all before the values: the name, datatype and dataspace."""

    name: bytes
    datatype: bytes
    prefix: bytes
    values: bytes


class RawFile:
    """The size and superblock parameters of the open `h5py.File` `file`, and its bytes.

    `exit_stack` closes the streams that read them.
    """

    def __init__(self, file: Any, exit_stack: ExitStack) -> None:
        self.path = Path(file.filename)
        self._exit_stack = exit_stack
        self._stream = exit_stack.enter_context(self.path.open("rb", buffering=_HEADER_BUFFER_BYTES))
        self._stream_lock = threading.Lock()
        self._idle_array_streams: list[Any] = []
        creation_properties = file.id.get_create_plist()
        self.size = int(file.id.get_filesize())
        self.base_address: int = creation_properties.get_userblock()
        self.address_bytes, self.length_bytes = map(int, creation_properties.get_sizes())

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Read up to `size` bytes from `offset`. Any thread may call this."""
        with self._stream_lock:
            self._stream.seek(offset)
            return self._stream.read(size)

    def read_array(self, offset: int, dtype: np.dtype[Any], shape: Sequence[int]) -> NDArray[Any]:
        """Read a contiguous array from `offset`. Concurrent calls use separate streams, so they need no lock."""
        values = np.empty(shape, dtype)
        try:
            stream = self._idle_array_streams.pop()
        except IndexError:
            stream = self._exit_stack.enter_context(self.path.open("rb", buffering=_MIN_BUFFER_BYTES))
        stream.seek(offset)
        if stream.readinto(values.data) < values.nbytes:
            raise OSError(f"the array at byte {offset:,} runs past the end of the file")
        self._idle_array_streams.append(stream)
        return values

    def iter_item_batches(
        self, offset: int, item_count: int, item_bytes: int, batch_size: int
    ) -> Iterator[tuple[bytes, int]]:
        """Yield the bytes and the item count of each batch of the contiguous items at byte `offset`."""
        for start in range(0, item_count, batch_size):
            batch_item_count = min(batch_size, item_count - start)
            yield self.read_bytes(offset + start * item_bytes, batch_item_count * item_bytes), batch_item_count


class ObjectHeader:
    """The header messages of an open object. HDF5 validated their blocks and sizes when it opened the object."""

    def __init__(self, object_id: Any, raw_file: RawFile) -> None:
        self._object_id = object_id
        self._raw_file = raw_file

    @cached_property
    def _messages(self) -> list[_HeaderMessage]:
        low_bits, high_bits = h5py.h5g.get_objinfo(self._object_id).objno  # h5o.get_info traverses the chunk index
        address = self._raw_file.base_address + low_bits + (high_bits << 32)
        messages = []
        read_bytes = self._raw_file.read_bytes
        message_prefix, offset, size = _parse_header_prefix(read_bytes(address, _MAX_HEADER_PREFIX_BYTES))
        blocks = [(address + offset, size)]
        for block in blocks:
            for message_type, flags, body in _split_messages(read_bytes(*block), message_prefix):
                if message_type == _CONTINUATION_MESSAGE:
                    blocks.append(self._parse_continuation(body, has_signature=message_prefix.size < 8))
                else:
                    messages.append((message_type, flags, body))
        return messages

    def _parse_continuation(self, body: bytes, *, has_signature: bool) -> tuple[int, int]:
        """Return the file offset and the size of the next block of messages."""
        address_bytes = self._raw_file.address_bytes
        start = self._raw_file.base_address + _decode_uint(body[:address_bytes])
        size = _decode_uint(body[address_bytes : address_bytes + self._raw_file.length_bytes])
        return (start + 4, size - 8) if has_signature else (start, size)  # without the signature and the checksum

    def _find_messages(self, selected_type: int) -> list[bytes]:
        return [
            body
            for message_type, flags, body in self._messages
            if message_type == selected_type and not flags & _SHARED_MESSAGE_FLAG
        ]

    @property
    def has_filtered_partial_chunks(self) -> bool:
        """False if H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS is set, which the chunks' filter masks do not record."""
        version, _, flags = self._find_messages(_LAYOUT_MESSAGE)[0][:3]
        return version < 4 or not flags & 1

    @property
    def requires_hdf5_2(self) -> bool:
        """Whether the layout, the datatype or an attribute's datatype has a version that HDF5 1.x rejects.

        With libver="latest", that applies to filtered chunks and to enum (boolean), compound and array types.
        """
        attribute_types = [message.datatype for messages in self.compact_attributes.values() for message in messages]
        versions = [body[0] >> 4 for body in (*self._find_messages(_DATATYPE_MESSAGE), *attribute_types) if body]
        versions += [body[0] for body in self._find_messages(_LAYOUT_MESSAGE) if body]
        return max(versions, default=0) >= _HDF5_2_MESSAGE_VERSION

    def read_compact_values(self) -> bytes:
        """Return the raw values of a compact dataset, which are stored in its layout message."""
        layout = self._find_messages(_LAYOUT_MESSAGE)[0]
        if layout[0] < 3:
            return layout[8 + 4 * layout[1] + 4 :]  # after the dimensions and the size
        return layout[4:]

    def iter_fill_values(self) -> Iterator[bytes]:
        """Yield the raw value of each fill value message, in the old and in the new format."""
        for body in self._find_messages(_OLD_FILL_VALUE_MESSAGE):
            yield body[4:]
        for body in self._find_messages(_FILL_VALUE_MESSAGE):
            is_defined, size_offset = (body[3], 4) if body[0] < 3 else (body[1] & 0x20, 2)
            if is_defined:
                yield body[size_offset + 4 :][: _decode_uint(body[size_offset : size_offset + 4])]

    @cached_property
    def compact_attributes(self) -> dict[bytes, list[AttributeMessage]]:
        """The attributes in the header, by name. A corrupt header may repeat one."""
        messages_by_name: dict[bytes, list[AttributeMessage]] = {}
        for message in map(_split_attribute, self._find_messages(_ATTRIBUTE_MESSAGE)):
            messages_by_name.setdefault(message.name, []).append(message)
        return messages_by_name

    @cached_property
    def has_dense_or_shared_attributes(self) -> bool:
        """Whether any attribute is in a fractal heap or a shared message, where it may shadow a compact one."""
        address_bytes = self._raw_file.address_bytes
        heap_addresses = [
            body[4 if body[1] & 1 else 2 :][:address_bytes] for body in self._find_messages(_ATTRIBUTE_INFO_MESSAGE)
        ]
        has_shared_attributes = any(
            message_type == _ATTRIBUTE_MESSAGE and flags & _SHARED_MESSAGE_FLAG
            for message_type, flags, _ in self._messages
        )
        return has_shared_attributes or any(address != b"\xff" * address_bytes for address in heap_addresses)


def _parse_header_prefix(prefix: bytes) -> tuple[struct.Struct, int, int]:
    """Return the struct of a message's type, size and flags, and the offset and size of the first message block."""
    if not prefix.startswith(_OBJECT_HEADER_SIGNATURE):
        return struct.Struct("<HHB3x"), 16, _decode_uint(prefix[8:12])
    flags = prefix[5]
    size_offset = 6
    if flags & 0x20:  # four timestamps
        size_offset += 16
    if flags & 0x10:  # two attribute count thresholds
        size_offset += 4
    block_offset = size_offset + (1 << (flags & 0x03))
    message_prefix = struct.Struct("<BHB2x" if flags & 0x04 else "<BHB")
    return message_prefix, block_offset, _decode_uint(prefix[size_offset:block_offset])


def _split_messages(block: bytes, message_prefix: struct.Struct) -> Iterator[_HeaderMessage]:
    offset = 0
    while offset + message_prefix.size <= len(block):
        message_type, size, flags = message_prefix.unpack_from(block, offset)
        offset += message_prefix.size + size
        yield message_type, flags, block[offset - size : offset]


def _split_attribute(message: bytes) -> AttributeMessage:
    field_sizes = [_decode_uint(message[offset : offset + 2]) for offset in (2, 4, 6)]
    if message.startswith(b"\x01"):
        field_sizes = [-(-size // 8) * 8 for size in field_sizes]
    name_offset = 9 if message.startswith(b"\x03") else 8
    name = message[name_offset : name_offset + field_sizes[0]].partition(b"\0")[0]
    datatype_offset = name_offset + field_sizes[0]
    datatype = message[datatype_offset : datatype_offset + field_sizes[1]]
    values_offset = name_offset + sum(field_sizes)
    return AttributeMessage(name, datatype, message[:values_offset], message[values_offset:])


class _ReadRecordingFile(io.FileIO):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.blocks: list[bytes] = []

    def readinto(self, buffer: Any) -> int:
        byte_count = super().readinto(buffer) or 0
        self.blocks.append(bytes(memoryview(buffer)[:byte_count]))
        return byte_count


def trace_attribute_values(h5py_object: Any, name: str, raw_file: RawFile) -> Iterator[bytes]:
    """Yield the candidate raw values of an attribute outside the header: a dense, large or shared one.

    HDF5 looks up the attribute with an empty cache, and the blocks that it reads are searched for the message.
    """
    with _ReadRecordingFile(raw_file.path) as recording_file, h5py.File(recording_file, "r") as file:
        file[h5py_object.ref].attrs.get_id(name)
    message_pattern = re.compile(rb"(?s)(?=(?:[\x01\x02].{7}|\x03.{8})" + re.escape(name.encode()) + rb"\x00)")
    for block in recording_file.blocks:
        for match in message_pattern.finditer(block):
            if block.startswith(_FRACTAL_HEAP_BLOCK_SIGNATURE) or match.start() == 0:  # a large message is one block
                yield _split_attribute(block[match.start() :]).values


class VlenLayout:
    """The offsets of the variable-length descriptors in the on-disk form of one HDF5 datatype.

    A descriptor holds a length and a heap address. HDF5 allocates the length before it resolves the address, and many
    descriptors may share one address, so the lengths must be validated before HDF5 reads any value.
    """

    def __init__(self, datatype: Any, raw_file: RawFile, path: str) -> None:
        self._raw_file = raw_file
        self._path = path
        self._bytes_per_element = 0  # the unit of a descriptor's length; 0 unless the type is itself a descriptor
        self._members: list[tuple[int, int, VlenLayout]] = []  # offset, repeat count, layout
        with translate_h5py_errors(path):
            self.item_bytes: int = datatype.get_size()
            type_class = datatype.get_class()
            self.is_vlen_string: bool = type_class == h5t.STRING and datatype.is_variable_str()
            if self.is_vlen_string or type_class == h5t.VLEN:
                self._bytes_per_element = 1 if self.is_vlen_string else self._measure_element_bytes(datatype)
                self.item_bytes = 4 + raw_file.address_bytes + 4
            elif type_class == h5t.ARRAY:
                self._add_member(datatype.get_super(), 0, math.prod(datatype.get_array_dims()))
            elif type_class == h5t.COMPOUND:
                self._add_compound_members(datatype)

    @property
    def has_vlen_data(self) -> bool:
        """Whether the datatype contains a descriptor at any depth."""
        return bool(self._bytes_per_element or self._members)

    def _measure_element_bytes(self, sequence_type: Any) -> int:
        if sequence_type.encode()[3] & 0x0F:  # HDF5 2.0 crashes on a type other than sequence (0) and string (1)
            raise ReadError("damaged", self._path, "has a corrupt datatype")
        element_layout = VlenLayout(sequence_type.get_super(), self._raw_file, self._path)
        if element_layout.has_vlen_data:
            cause = "nests variable-length values, whose size cannot be known before they are read"
            raise ReadError("limit", self._path, cause, "Remove that element, or store it as a plain array.")
        return element_layout.item_bytes

    def _add_compound_members(self, datatype: Any) -> None:
        # h5py returns in-memory offsets. A member that is larger on disk shifts all subsequent members.
        in_memory_bytes = self.item_bytes
        for index in sorted(range(datatype.get_nmembers()), key=datatype.get_member_offset):
            offset = datatype.get_member_offset(index) + self.item_bytes - in_memory_bytes
            self._add_member(datatype.get_member_type(index), offset, 1)

    def _add_member(self, datatype: Any, offset: int, repeat_count: int) -> None:
        layout = VlenLayout(datatype, self._raw_file, self._path)
        self.item_bytes += repeat_count * (layout.item_bytes - datatype.get_size())
        if layout.has_vlen_data:
            self._members.append((offset, repeat_count, layout))

    def measure_vlen_bytes(self, raw_data: ByteBuffer, item_count: int) -> tuple[int, int]:
        """Return the maximum and the total size in bytes of the values in the first `item_count` stored items."""
        item_count = min(item_count, len(raw_data) // self.item_bytes)
        if item_count == 1 and self._bytes_per_element:  # fast path for encoding tags: numpy is 10 times slower
            size = int.from_bytes(raw_data[:4], "little") * self._bytes_per_element
            return size, size
        items = np.frombuffer(raw_data, np.uint8, item_count * self.item_bytes).reshape(item_count, self.item_bytes)
        sizes = list(self._measure_descriptors(items))
        return max(max_bytes for max_bytes, _ in sizes), sum(total_bytes for _, total_bytes in sizes)

    def _measure_descriptors(self, items: NDArray[np.uint8]) -> Iterator[tuple[int, int]]:
        if self._bytes_per_element:
            lengths = items[:, :4].view("<u4")
            yield (
                int(lengths.max(initial=0)) * self._bytes_per_element,
                int(lengths.sum(dtype=np.int64)) * self._bytes_per_element,
            )
        for offset, repeat_count, layout in self._members:
            member_items = items[:, offset : offset + repeat_count * layout.item_bytes]
            yield from layout._measure_descriptors(member_items.reshape(-1, layout.item_bytes))


class HeapValidatingFile(io.FileIO):
    """A file object that validates each global heap (the storage of variable-length strings) as HDF5 reads it.

    HDF5 2.0 iterates over a heap by its object sizes, and loops forever on a size of 0, as in a zeroed byte range. It
    has no API to locate a heap before loading it, so metadata and strings are read through this object.
    """

    def readinto(self, buffer: Any) -> int:
        """Read into `buffer`, and raise `OSError` if the bytes begin a corrupt global heap."""
        offset = self.tell()
        byte_count = super().readinto(buffer) or 0
        header = bytes(memoryview(buffer)[:16])
        if header.startswith(_GLOBAL_HEAP_SIGNATURE):
            self._validate_heap(offset, _decode_uint(header[8:]))
        return byte_count

    def _validate_heap(self, offset: int, size: int) -> None:
        # These messages become part of `ReadError.cause`.
        if offset + size > os.fstat(self.fileno()).st_size:
            raise OSError(f"the heap of strings at byte {offset:,} runs past the end of the file")
        self.seek(offset)
        heap = self.read(size) or b""
        if not _has_valid_object_sizes(memoryview(heap)[: len(heap) // 8 * 8].cast("Q")):
            raise OSError(f"the heap of strings at byte {offset:,} is corrupt")


def _has_valid_object_sizes(heap_words: Any) -> bool:
    """Return whether iteration over a global heap, given as 64-bit words, terminates within its bounds.

    After a two-word header, each object has one word for its id and one for its size. Id 0 is free space.
    """
    index = 2
    word_count = len(heap_words)
    while index + 1 < word_count:
        if heap_words[index] & 0xFFFF:
            index += 2 + (heap_words[index + 1] + 7 >> 3)
        elif heap_words[index + 1] and not heap_words[index + 1] % 8:
            index += heap_words[index + 1] >> 3
        else:
            return False
    return index <= word_count
