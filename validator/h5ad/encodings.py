"""Parsers from HDF5 nodes to elements, selected by encoding tag. They accept what anndata 0.12.19 accepts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np

from vecheck.h5ad.elements import (
    Categorical,
    ColumnElement,
    DataFrame,
    DatasetElement,
    Element,
    Group,
    InvalidElement,
    NestedAnnData,
    Null,
    Nullable,
    RecordArrayElement,
    SparseElement,
    format_dtype,
)
from vecheck.h5ad.matrices import SparseMatrixReader
from vecheck.hdf5.arrays import Hdf5Array
from vecheck.hdf5.errors import ReadError, make_limit_error, require_declared_bytes_within_limit
from vecheck.hdf5.nodes import Hdf5Node
from vecheck.schemas import Limits
from vecheck.schemas.text import quote_value

EMPTY_ENCODING_TAG = ("", "")
ANNDATA_ENCODING_TAGS = (("anndata", "0.1.0"), ("raw", "0.1.0"))
ANNDATA_KEYS = ("X", "obs", "var", "obsm", "varm", "obsp", "varp", "layers", "uns", "raw")
SCORER_COORDINATES_KEY = "spatial_3D"
_FATAL_ERROR_KINDS = ("limit", "external", "unchecked")
_ANNDATA_0_14_ENCODING_TAGS = (("dataframe", "0.3.0"), ("dict", "0.2.0"), ("accessor", "0.1.0"))
_DTYPE_KINDS_BY_NULLABLE_ENCODING = {"nullable-integer": "iu", "nullable-boolean": "b", "nullable-string-array": "OS"}

type ParseFunction = Callable[[ElementParser, Hdf5Node], Element]


class _CachedGroup(NamedTuple):
    element: Element
    object_count: int
    declared_bytes: int


@dataclass(eq=False, repr=False)
class ElementParser:
    """Traverses the HDF5 tree within `limits`. An error invalidates only its element, so one pass finds all errors."""

    limits: Limits
    errors: list[ReadError] = field(default_factory=list)
    arrays: list[Hdf5Array] = field(default_factory=list)
    paths_by_encoding: dict[str, list[str]] = field(default_factory=dict)
    nested_anndata: list[Group] = field(default_factory=list)
    _object_count: int = 0
    _declared_bytes: int = 0
    _group_cache: dict[Any, _CachedGroup] = field(default_factory=dict)
    _ancestor_ids: list[Any] = field(default_factory=list)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Suppress a non-fatal `ReadError` from the `with` block, and append it to `errors`."""
        try:
            yield
        except ReadError as error:
            if error.kind in _FATAL_ERROR_KINDS:
                raise
            self.errors.append(error)

    def parse_member(self, parent: Hdf5Node, name: str, parse_function: ParseFunction | None = None) -> Element:
        """Parse a member of `parent`. On a non-fatal error, record it and return an `InvalidElement`."""
        with self.collect_errors():
            return self.parse_node(parent.open_member(name), parse_function)
        return InvalidElement(f"{parent.path.rstrip('/')}/{name}")

    def parse_node(self, node: Hdf5Node, parse_function: ParseFunction | None = None) -> Element:
        """Parse `node` by its encoding tag. `parse_function` overrides the parser, but anndata must know the tag."""
        is_cacheable = node.is_group and parse_function is None
        cached = self._group_cache.get(node.id) if is_cacheable else None
        if cached:  # anndata reads a group again for every link to it, so each link counts towards the limits
            self._consume_budget(node.path, cached.object_count, cached.declared_bytes)
            return cached.element
        initial_object_count = self._object_count
        initial_declared_bytes = self._declared_bytes
        element = self._parse_uncached_node(node, parse_function)
        if is_cacheable:
            self._group_cache[node.id] = _CachedGroup(
                element, self._object_count - initial_object_count, self._declared_bytes - initial_declared_bytes
            )
        return element

    def _parse_uncached_node(self, node: Hdf5Node, parse_function: ParseFunction | None) -> Element:
        self._consume_budget(node.path, object_count=1)
        if len(self._ancestor_ids) > self.limits.depth:
            raise make_limit_error(node.path, "is nested too deeply", self.limits, "depth")
        if node.is_group and node.id in self._ancestor_ids:
            raise ReadError("encoding", node.path, "is a link to a group that contains it")
        default_parse_function = (_GROUP_PARSERS if node.is_group else _DATASET_PARSERS).get(node.encoding_tag)
        if default_parse_function is None:
            raise _make_unknown_encoding_error(node)
        self.paths_by_encoding.setdefault(node.encoding_tag[0], []).append(node.path)
        self._ancestor_ids.append(node.id)
        try:
            return (parse_function or default_parse_function)(self, node)
        finally:
            self._ancestor_ids.pop()

    def _consume_budget(
        self, path: str, object_count: int = 0, declared_bytes: int = 0, shape: tuple[int, ...] = ()
    ) -> None:
        self._object_count += object_count
        self._declared_bytes += declared_bytes
        if self._object_count > self.limits.objects:
            raise make_limit_error("/", "holds too many objects", self.limits, "objects")
        require_declared_bytes_within_limit(self._declared_bytes, path, shape, self.limits)

    def open_array(self, node: Hdf5Node) -> Hdf5Array:
        """Open a dataset, count it towards `limits.declared_bytes`, and append it to `arrays`."""
        if node.is_group:
            raise ReadError("encoding", node.path, "is a group where a dataset is needed")
        array = Hdf5Array(node)
        self._consume_budget(node.path, declared_bytes=array.declared_bytes, shape=array.shape)
        self.arrays.append(array)
        return array

    def require_column_element(self, element: Element) -> ColumnElement:
        """Return `element` if it is a 1-D column within `limits.rows`, and otherwise raise."""
        if not isinstance(element, ColumnElement) or len(element.shape or ()) != 1:
            raise ReadError("encoding", element.path, f"is {element.description} where a list of values is needed")
        self.require_rows_within_limit(element.path, element.shape)
        return element

    def require_rows_within_limit(self, path: str, shape: tuple[int, ...] | None) -> None:
        """Raise if any axis of `shape` exceeds `limits.rows`."""
        if shape and max(shape) > self.limits.rows:
            raise make_limit_error(path, f"declares {max(shape):,} rows", self.limits, "rows")

    def build_dataframe(
        self, path: str, index: Element | None, columns: dict[str, Element], row_count: int = 0
    ) -> DataFrame:
        """Build a dataframe, replacing invalid `columns` in place. `row_count` applies only if `index` is None."""
        index = None if index is None else self._require_index_element(index)
        row_count = index.shape[0] if index and index.shape else row_count
        for name, column in columns.items():
            columns[name] = InvalidElement(column.path)
            with self.collect_errors():
                # pandas broadcasts a scalar and aligns a mapping by row name, so a shape of None is valid.
                if column.shape not in (None, (row_count,)):
                    raise ReadError("shape", column.path, f"has shape {column.shape} in a table of {row_count:,} rows")
                _require_native_byte_order(column)
                columns[name] = column
        return DataFrame(path, row_count, index, columns)

    def _require_index_element(self, element: Element) -> ColumnElement:
        index = self.require_column_element(element)
        if isinstance(index, DatasetElement) and index.dtype == np.float16:
            raise ReadError("encoding", index.path, "holds float16 values, which pandas cannot index")
        _require_native_byte_order(index)
        return index

    def build_categorical(self, path: str, codes: Element, categories: Element) -> Categorical:
        """Build a categorical after validating the shapes and the dtype of `codes`. No values are read."""
        codes = self.require_column_element(codes)
        if not isinstance(codes, DatasetElement) or (codes.dtype.kind not in "iu" and codes.array.size):
            raise ReadError("encoding", codes.path, f"is {codes.description} where integer codes are needed")
        return Categorical(path, codes, self.require_column_element(categories))


def _require_native_byte_order(column: Element) -> None:
    if isinstance(column, Nullable) and not column.values.dtype.isnative:
        cause = f"holds {format_dtype(column.values.dtype)} values, which pandas refuses in a nullable column"
        raise ReadError("encoding", column.values.path, cause)


def _make_unknown_encoding_error(node: Hdf5Node) -> ReadError:
    node_type = "group" if node.is_group else "dataset"
    tag = quote_value(" ".join(node.encoding_tag).strip())
    if node.encoding_tag not in _ANNDATA_0_14_ENCODING_TAGS:
        return ReadError("encoding", node.path, f"is a {node_type} with the unknown encoding {tag}")
    remedy = """Write the file without `compat="0.14"`. If anndata then refuses a key or a value, rename or remove it:
    adata.write_h5ad("prediction.h5ad")"""
    if node.path.count("/") == 1:  # every top-level group has such a tag, and equal errors are reported once
        return ReadError("encoding", "", "is in the format of anndata 0.14, which the scorer cannot read", remedy)
    cause = f"has the encoding {tag} of anndata 0.14, which the scorer cannot read"
    return ReadError("encoding", node.path, cause, remedy)


def _parse_array(parser: ElementParser, node: Hdf5Node) -> Element:
    array = parser.open_array(node)
    if array.dtype.names:
        return RecordArrayElement(
            node.path, {name: DatasetElement(node.path, array, None, name) for name in array.dtype.names}, array
        )
    return DatasetElement(node.path, array, is_scalar=not array.shape)


def _parse_strings(parser: ElementParser, node: Hdf5Node) -> Element:
    array = parser.open_array(node)
    string_info = h5py.check_string_dtype(array.dtype)
    if string_info is None or not array.has_dataspace:
        raise ReadError("encoding", node.path, f"is tagged {node.encoding_tag[0]!r} but holds no strings")
    return DatasetElement(node.path, array, string_info.encoding, is_scalar=not array.shape)


def _parse_scalar(parser: ElementParser, node: Hdf5Node) -> Element:
    array = parser.open_array(node)
    if array.size != 1 or array.dtype.names or (array.dtype.hasobject and not array.shape):
        raise ReadError(
            "encoding", node.path, f"is tagged {node.encoding_tag[0]!r} but is not one value of a fixed size"
        )
    return DatasetElement(node.path, array, is_scalar=True)


def parse_record_array(parser: ElementParser, node: Hdf5Node) -> RecordArrayElement:
    """Parse a packed compound dataset into one element per field."""
    array = parser.open_array(node)
    names = array.dtype.names
    if not names or not array.has_dataspace or len(array.dtype.descr) != len(names):
        raise ReadError("encoding", node.path, "is not the packed record array that anndata expects here")
    fields: dict[str, Element] = {}
    for name in names:
        string_info = h5py.check_string_dtype(array.dtype[name])
        if string_info and string_info.length and string_info.encoding == "utf-8" and array.size:
            raise ReadError("encoding", node.path, f"has fixed-length UTF-8 in the field {quote_value(name)}")
        is_decoded = string_info and (string_info.length or string_info.encoding == "utf-8")
        fields[name] = DatasetElement(f"{node.path}/{name}", array, string_info.encoding if is_decoded else None, name)
    return RecordArrayElement(node.path, fields, array)


def _parse_untagged_dataset(parser: ElementParser, node: Hdf5Node) -> Element:
    array = Hdf5Array(node)
    string_info = h5py.check_string_dtype(array.dtype)
    if len(array.dtype.descr) > 1:
        return parse_record_array(parser, node)
    if string_info is None or (string_info.encoding == "ascii" and not string_info.length):
        return _parse_array(parser, node)
    strings = _parse_strings(parser, node)
    if isinstance(strings, DatasetElement) and string_info.encoding == "ascii" and strings.shape == (1,):
        strings.is_scalar = True  # anndata loads a one-element array of fixed-length strings as a scalar
    return strings


def _parse_mapping(parser: ElementParser, node: Hdf5Node) -> Element:
    return Group(node.path, {name: parser.parse_member(node, name) for name in node.list_member_names()})


def _parse_untagged_group(parser: ElementParser, node: Hdf5Node) -> Element:
    is_legacy_sparse = node.read_attribute("h5sparse_format", None) is not None
    return _parse_sparse_matrix(parser, node) if is_legacy_sparse else _parse_mapping(parser, node)


def _parse_nested_anndata(parser: ElementParser, node: Hdf5Node) -> Element:
    group = NestedAnnData(
        node.path, {name: parser.parse_member(node, name) for name in node.list_member_names() if name in ANNDATA_KEYS}
    )
    parser.nested_anndata.append(group)
    return group


def _parse_sparse_matrix(parser: ElementParser, node: Hdf5Node) -> Element:
    sparse_format = str(node.read_attribute("h5sparse_format", node.encoding_tag[0].removesuffix("_matrix")))
    shape = _read_sparse_shape(node)
    if sparse_format not in ("csr", "csc") or min(shape) < 0:
        raise ReadError(
            "encoding", node.path, f"has the sparse format {quote_value(sparse_format)} and the shape {shape}"
        )
    parser.require_rows_within_limit(node.path, shape)
    data, indices, indptr = (parser.open_array(node.open_member(name)) for name in ("data", "indices", "indptr"))
    if data.dtype.kind not in "biufc" or data.dtype == np.float16 or not data.dtype.isnative:
        cause = f"holds {format_dtype(data.dtype)} values, which scipy refuses in a sparse matrix"
        raise ReadError("sparse-type", data.path, cause, is_convertible=data.dtype.kind in "biuf")
    return SparseElement(node.path, SparseMatrixReader(node.path, shape, sparse_format == "csr", data, indices, indptr))


def _read_sparse_shape(node: Hdf5Node) -> tuple[int, int]:
    shape = node.read_attribute("shape", None)
    try:
        row_count, column_count = map(int, node.read_attribute("h5sparse_shape") if shape is None else shape)
    except TypeError, ValueError, OverflowError:
        raise ReadError("encoding", node.path, "has a shape attribute that is not two numbers") from None
    return row_count, column_count


def _parse_dataframe(parser: ElementParser, node: Hdf5Node) -> Element:
    column_order = node.read_attribute("column-order")
    if not isinstance(column_order, str | list | np.ndarray) or not all(isinstance(name, str) for name in column_order):
        raise ReadError("encoding", node.path, "has a column-order attribute that is not a list of names")
    index = _parse_column(parser, node, node.read_attribute("_index"))
    columns: dict[str, Element] = {}
    for name in dict.fromkeys(column_order):
        columns[name] = InvalidElement(f"{node.path}/{name}")
        with parser.collect_errors():
            columns[name] = _parse_column(parser, node, name)
    return parser.build_dataframe(node.path, index, columns)


def _parse_column(parser: ElementParser, dataframe_node: Hdf5Node, name: object) -> Element:
    """Parse a column or the index. In dataframe 0.1.0, the attribute `categories` references a categorical's labels."""
    member = dataframe_node.open_member(name)
    values = parser.parse_node(member)
    reference = member.read_attribute("categories", None) if dataframe_node.encoding_tag[1] == "0.1.0" else None
    if reference is None:
        return values
    return parser.build_categorical(member.path, values, parser.parse_node(dataframe_node.open_member(reference)))


def _parse_categorical(parser: ElementParser, node: Hdf5Node) -> Element:
    ordered = node.read_attribute("ordered")
    if np.size(ordered) != 1:
        raise ReadError("encoding", node.path, "has an attribute 'ordered' that is not one value")
    categorical = parser.build_categorical(
        node.path, parser.parse_node(node.open_member("codes")), parser.parse_node(node.open_member("categories"))
    )
    categorical.is_ordered = np.ravel(ordered).tolist() == [True]
    return categorical


def _parse_nullable(parser: ElementParser, node: Hdf5Node) -> Element:
    values, mask = (
        parser.require_column_element(parser.parse_node(node.open_member(name))) for name in ("values", "mask")
    )
    allowed_kinds = _DTYPE_KINDS_BY_NULLABLE_ENCODING[node.encoding_tag[0]]
    if not (isinstance(values, DatasetElement) and values.dtype.kind in allowed_kinds):
        raise ReadError(
            "encoding", values.path, f"is {values.description}, which does not fit a {node.encoding_tag[0]}"
        )
    if not (isinstance(mask, DatasetElement) and mask.dtype.kind == "b" and mask.shape == values.shape):
        raise ReadError("encoding", mask.path, f"is {mask.description}, not one boolean for each value")
    if values.has_undecoded_bytes:
        values.encoding = "utf-8"
    return Nullable(node.path, values, mask)


def _reject_awkward_array(_parser: ElementParser, node: Hdf5Node) -> Element:
    raise ReadError("encoding", node.path, "is an awkward array, and the scorer does not install the awkward package")


_DATASET_PARSERS: dict[tuple[str, str], ParseFunction] = {
    EMPTY_ENCODING_TAG: _parse_untagged_dataset,
    ("array", "0.2.0"): _parse_array,
    ("string-array", "0.2.0"): _parse_strings,
    ("string", "0.2.0"): _parse_strings,
    ("numeric-scalar", "0.2.0"): _parse_scalar,
    ("bytes", "0.2.0"): _parse_scalar,
    ("rec-array", "0.2.0"): parse_record_array,
    ("null", "0.1.0"): lambda _, node: Null(node.path),
}
_GROUP_PARSERS: dict[tuple[str, str], ParseFunction] = {
    EMPTY_ENCODING_TAG: _parse_untagged_group,
    ("dict", "0.1.0"): _parse_mapping,
    ("csr_matrix", "0.1.0"): _parse_sparse_matrix,
    ("csc_matrix", "0.1.0"): _parse_sparse_matrix,
    ("dataframe", "0.1.0"): _parse_dataframe,
    ("dataframe", "0.2.0"): _parse_dataframe,
    ("categorical", "0.2.0"): _parse_categorical,
    ("awkward-array", "0.1.0"): _reject_awkward_array,
    **{(encoding_type, "0.1.0"): _parse_nullable for encoding_type in _DTYPE_KINDS_BY_NULLABLE_ENCODING},
    **dict.fromkeys(ANNDATA_ENCODING_TAGS, _parse_nested_anndata),
}
