"""HDF5 groups and datasets, validated so that reading them never opens another file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np

from vecheck.hdf5.binary_format import ObjectHeader, RawFile, VlenLayout, trace_attribute_values
from vecheck.hdf5.errors import (
    ReadError,
    TextBudget,
    make_limit_error,
    require_declared_bytes_within_limit,
    translate_h5py_errors,
)
from vecheck.schemas import Limits
from vecheck.schemas.text import quote_value

_STRING_MEMORY_TYPE = h5py.h5t.py_create(h5py.string_dtype())


class _StringAttributeType(NamedTuple):
    dtype: np.dtype[Any]
    vlen_layout: VlenLayout


@dataclass(eq=False, repr=False)
class Hdf5Node:
    """A group or a dataset.

    Attributes:
        id: The low-level h5py identifier.
        path: The absolute HDF5 path.
        unguarded_file: The same file, opened without `HeapValidatingFile`, which would slow down matrix reads.
        raw_file: The bytes of the same file.
        text_budget: The budget that all nodes of the file share.
        string_attribute_types: The types of scalar string attributes, by `AttributeMessage.prefix`. All nodes share
            it, because every node has the same two encoding tags, and inspecting a type costs more than the read.
        validated_members: The members that `validate_links_and_storage` has opened, by name.
    """

    id: Any
    path: str
    unguarded_file: Any
    raw_file: RawFile
    text_budget: TextBudget
    string_attribute_types: dict[bytes, _StringAttributeType] = field(default_factory=dict)
    validated_members: dict[bytes, Hdf5Node] = field(default_factory=dict, init=False)

    @cached_property
    def h5py_object(self) -> Any:
        """The high-level object. `validate_links_and_storage` avoids it, as older h5py reads the fill value here."""
        return h5py.Group(self.id) if self.is_group else h5py.Dataset(self.id, readonly=True)

    @cached_property
    def header(self) -> ObjectHeader:
        """The object header, which is parsed lazily."""
        return ObjectHeader(self.id, self.raw_file)

    @cached_property
    def datatype(self) -> Any:
        """The `h5t.TypeID` of a dataset."""
        return self.id.get_type()

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of a dataset, or None if it has no dataspace. Read it only after the storage is validated."""
        shape: tuple[int, ...] | None = self.id.shape
        return shape

    @cached_property
    def vlen_layout(self) -> VlenLayout:
        """The layout of the variable-length descriptors in a dataset's items."""
        return VlenLayout(self.datatype, self.raw_file, self.path)

    @cached_property
    def creation_properties(self) -> Any:
        """The creation property list, which holds a dataset's layout, chunk shape and filters."""
        return self.id.get_create_plist()

    def open_unguarded_dataset(self) -> Any:
        """Return this dataset's id in `unguarded_file`. Use it only for fixed-size types, which need no global heap."""
        reference = h5py.h5r.create(self.id, b".", h5py.h5r.OBJECT)
        return h5py.h5r.dereference(reference, self.unguarded_file.id)

    @property
    def is_group(self) -> bool:
        """True for a group, False for a dataset."""
        return isinstance(self.id, h5py.h5g.GroupID)

    @cached_property
    def encoding_tag(self) -> tuple[str, str]:
        """The attributes `encoding-type` and `encoding-version`, each "" if absent."""
        encoding_type = self.read_attribute("encoding-type", "")
        encoding_version = self.read_attribute("encoding-version", "")
        if not (isinstance(encoding_type, str) and isinstance(encoding_version, str)):
            raise ReadError("encoding", self.path, "has an encoding-type or encoding-version that is not one string")
        return encoding_type, encoding_version

    def read_attribute(self, name: str, default: object = ...) -> Any:
        """Read an attribute and decode its strings. If it is absent, return `default`, or raise if there is none."""
        with translate_h5py_errors(self.path):
            if name.encode() in self.header.compact_attributes or h5py.h5a.exists(self.id, name.encode()):
                return self._read_existing_attribute(name)
        if default is ...:
            raise ReadError("encoding", self.path, f"lacks the attribute {name!r}")
        return default

    def _read_existing_attribute(self, name: str) -> Any:
        attribute = h5py.h5a.open(self.id, name.encode())
        messages = self.header.compact_attributes.get(name.encode(), [])
        is_unambiguous = len(messages) == 1 and not self.header.has_dense_or_shared_attributes
        cached_type = self.string_attribute_types.get(messages[0].prefix) if is_unambiguous else None
        if cached_type:
            self._consume_attribute_budget(name, cached_type.vlen_layout, 1)
            return _read_string_attribute(attribute, cached_type.dtype)
        datatype = attribute.get_type()
        shape = attribute.shape
        vlen_layout = VlenLayout(datatype, self.raw_file, self.path)
        if vlen_layout.has_vlen_data and shape is not None and 0 not in shape:
            self._consume_attribute_budget(name, vlen_layout, math.prod(shape))
        if not (vlen_layout.is_vlen_string and shape == ()):
            return _decode_fixed_length_strings(self.h5py_object.attrs[name])
        dtype = datatype.dtype  # raises on an unknown character set, as the scorer does
        if is_unambiguous:
            self.string_attribute_types[messages[0].prefix] = _StringAttributeType(dtype, vlen_layout)
        return _read_string_attribute(attribute, dtype)

    def _consume_attribute_budget(self, name: str, vlen_layout: VlenLayout, item_count: int) -> None:
        sizes = [
            vlen_layout.measure_vlen_bytes(message.values, item_count)
            for message in self.header.compact_attributes.get(name.encode(), [])
        ]
        if self.header.has_dense_or_shared_attributes:
            traced_sizes = [
                vlen_layout.measure_vlen_bytes(raw_data, item_count)
                for raw_data in trace_attribute_values(self.h5py_object, name, self.raw_file)
            ]
            # Stale bytes of a deleted attribute, or another object's attribute, decode to impossible lengths.
            sizes += [size for size in traced_sizes if size[0] <= self.raw_file.size] or traced_sizes
        if not sizes:
            raise ReadError("damaged", self.path, f"keeps its attribute {name!r} in a way that HDF5 does not write")
        self.consume_text_budget(max(max_bytes for max_bytes, _ in sizes), max(total_bytes for _, total_bytes in sizes))

    def consume_text_budget(self, max_value_bytes: int, total_bytes: int) -> None:
        """Charge variable-length values to the text budget. Call this before HDF5 reads them."""
        if max_value_bytes > self.raw_file.size:  # heaps are never compressed
            cause = f"claims a string of {max_value_bytes:,} bytes, more than the file has"
            raise ReadError("damaged", self.path, cause)
        self.text_budget.consume_bytes(self.path, max_value_bytes, total_bytes)

    def make_node(self, object_id: Any, path: str) -> Hdf5Node:
        """Wrap another object of the same file."""
        shared_state = (self.unguarded_file, self.raw_file, self.text_budget, self.string_attribute_types)
        return Hdf5Node(object_id, path, *shared_state)

    def list_member_names(self) -> list[str]:
        """Return the link names of a group, or an empty list for a dataset."""
        with translate_h5py_errors(self.path):
            names = list(self.h5py_object) if self.is_group else []
        if not all(isinstance(name, str) for name in names):
            raise ReadError("encoding", self.path, "holds a name that is not UTF-8")
        return names

    def open_member(self, name: Any) -> Hdf5Node:
        """Open a member by name or by object reference. Safe only after `validate_links_and_storage`."""
        path = f"{self.path.rstrip('/')}/{name if isinstance(name, str) else '(reference)'}"
        with translate_h5py_errors(path):
            if isinstance(name, str) and name.encode() in self.validated_members:
                return self.validated_members[name.encode()]
            member = self._find_member(name, path)
        if member is None:
            raise ReadError("encoding", self.path, f"needs the member {quote_value(name)}, which is absent")
        if isinstance(member, h5py.Datatype):
            raise ReadError("encoding", path, "is a named HDF5 datatype, which anndata cannot read")
        node = self.make_node(member.id, path)
        if not (isinstance(name, str) or node.is_group):
            _validate_dataset_storage(node)  # a reference can point to an object that has no link
        return node

    def _find_member(self, name: Any, path: str) -> Any:
        """Return the h5py object, or None if no link has that name. Raise if the link exists but cannot be opened."""
        member = self.h5py_object.get(name) if isinstance(name, str | h5py.Reference) and name else None
        if member is None and isinstance(name, str) and name and name in self.h5py_object:
            link = self.h5py_object.get(name, getlink=True)
            if isinstance(link, h5py.SoftLink):
                raise ReadError("encoding", path, f"is a link to {quote_value(link.path)}, which does not exist")
            return self.h5py_object[name]
        return member


def _read_string_attribute(attribute: Any, dtype: np.dtype[Any]) -> Any:
    """Read a scalar variable-length string, several times faster than `attrs`."""
    text = np.empty((), dtype)
    attribute.read(text, _STRING_MEMORY_TYPE)
    return text.item().decode(errors="surrogateescape")


def _decode_fixed_length_strings(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    is_string_array = hasattr(value, "ndim") and value.dtype.kind == "S"
    return [entry.decode() for entry in value] if is_string_array else value


def validate_links_and_storage(root: Hdf5Node, limits: Limits) -> None:
    """Reject external links, external storage and exceeded `limits`, before any link is followed.

    After this returns, a soft link can only resolve to an object in the same file.
    """
    declared_bytes = 0
    groups = {b"": root}
    for name, link_type in _list_links(root, limits):
        if link_type == h5py.h5l.TYPE_SOFT:
            continue
        path = _decode_path(name)
        if link_type != h5py.h5l.TYPE_HARD:
            raise ReadError("external", path, "is an external link to another file")
        with translate_h5py_errors(path):
            object_id = h5py.h5o.open(root.id, name)
            if isinstance(object_id, h5py.h5d.DatasetID):
                node = root.make_node(object_id, path)
                _validate_dataset_storage(node)
                # ElementParser enforces this limit too, but only after it has read the encoding tags.
                shape = node.shape or ()
                declared_bytes += math.prod(shape) * node.datatype.get_size()
                require_declared_bytes_within_limit(declared_bytes, path, shape, limits)
            elif isinstance(object_id, h5py.h5g.GroupID):
                node = groups[name] = root.make_node(object_id, path)
            else:
                continue
        parent_name, _, base_name = name.rpartition(b"/")
        if parent_name in groups:  # a corrupt name may contain a slash
            groups[parent_name].validated_members[base_name] = node


def iter_hdf5_2_paths(node: Hdf5Node) -> Iterator[str]:
    """Yield the path of each object from `node` down that HDF5 1.x cannot read. Links must have been validated."""
    with translate_h5py_errors(node.path):
        requires_hdf5_2 = node.header.requires_hdf5_2
    if requires_hdf5_2:
        yield node.path
    for member in node.validated_members.values():
        yield from iter_hdf5_2_paths(member)


def _list_links(root: Hdf5Node, limits: Limits) -> list[tuple[bytes, int]]:
    """Return the name and the type of every link below `root`, within `limits.objects` and `limits.depth`."""
    links: list[tuple[bytes, int]] = []

    def record_link(name: bytes, link_info: Any) -> bool | None:
        links.append((name, link_info.type))
        return len(links) > limits.objects or name.count(b"/") >= limits.depth or None

    with translate_h5py_errors("/"):
        is_limit_exceeded = root.id.links.visit(record_link, info=True)
    if is_limit_exceeded and len(links) > limits.objects:
        raise make_limit_error("/", "holds too many objects", limits, "objects")
    if is_limit_exceeded:
        raise make_limit_error(_decode_path(links[-1][0]), "is nested too deeply", limits, "depth")
    return links


def _decode_path(name: bytes) -> str:
    return "/" + name.decode(errors="backslashreplace")


def _validate_dataset_storage(dataset: Hdf5Node) -> None:
    with translate_h5py_errors(dataset.path):
        if dataset.vlen_layout.has_vlen_data:  # HDF5 reads the fill value to build the creation property list
            for fill_value in dataset.header.iter_fill_values():
                dataset.consume_text_budget(*dataset.vlen_layout.measure_vlen_bytes(fill_value, 1))
        # This must precede any access to the shape, for which HDF5 may open the sources of a virtual dataset.
        if dataset.creation_properties.get_layout() == h5py.h5d.VIRTUAL:
            raise ReadError("external", dataset.path, "is a virtual dataset, whose values come from other datasets")
        if dataset.creation_properties.get_external_count():
            raise ReadError("external", dataset.path, "has external storage: its values are in another file")
