"""Parsing of an entire .h5ad file into lazy elements and the errors that the scorer's loader would raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vecheck.h5ad.elements import (
    ColumnElement,
    DatasetElement,
    Element,
    EncodedColumn,
    Group,
    InvalidElement,
    Null,
    RecordArrayElement,
    SparseElement,
)
from vecheck.h5ad.encodings import (
    ANNDATA_ENCODING_TAGS,
    ANNDATA_KEYS,
    EMPTY_ENCODING_TAG,
    ElementParser,
    parse_record_array,
)
from vecheck.h5ad.matrices import DenseMatrixReader, MatrixReader, ReadableArray
from vecheck.h5ad.validation import (
    RAW_KEYS,
    SCORER_LABEL_COLUMN,
    AlignedElements,
    align_elements,
    apply_legacy_categories,
    enforce_expanded_text_limits,
    enforce_stored_text_limits,
)
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import FileSignature, open_hdf5_root, read_file_signature, require_file_unchanged
from vecheck.hdf5.nodes import Hdf5Node, validate_links_and_storage
from vecheck.schemas import Limits, VecheckError
from vecheck.schemas.text import quote_value

_MAX_GENOME_GROUPS = 5  # a 10x file has one top-level group per genome, or a single one


@dataclass(eq=False, repr=False)
class H5adDocument:
    """A parsed file. `members` holds its top-level elements, and `parser.errors` the errors recorded so far."""

    parser: ElementParser
    members: dict[str, Element]
    aligned_elements: AlignedElements

    def read_obs_column(self, name: str) -> EncodedColumn | None:
        """Read a column of obs, or return None if it is absent or invalid. A scalar is broadcast, as in pandas."""
        obs = self.aligned_elements.obs
        element = obs.columns.get(name) if obs else None
        if obs is None or element is None or isinstance(element, InvalidElement):
            return None
        if isinstance(element, ColumnElement) and element.shape:
            return element.column
        levels = element.column.levels if isinstance(element, ColumnElement) else np.empty(0)
        return EncodedColumn(levels, np.full(obs.row_count, 0 if len(levels) == 1 else -1))

    def get_x_matrix(self) -> MatrixReader | None:
        """Return a reader for X, or None if its error is already recorded."""
        x = self.aligned_elements.x
        if x is None or isinstance(x, Null):
            raise ReadError("no-matrix", "/X", "is absent")
        return None if isinstance(x, InvalidElement) else to_matrix_reader(x)

    def get_layer(self, name: str) -> MatrixReader:
        """Return a reader for `layers[name]`, which must exist."""
        return to_matrix_reader(self.aligned_elements.mappings["layers"][name])

    def verify_elements(self, excluded_elements: list[Element | None]) -> None:
        """Read every value, as the scorer's loader does, except in `excluded_elements`, which the caller reads."""
        obs = self.aligned_elements.obs
        visited_ids = {id(element) for element in excluded_elements}
        stack: list[Element] = [*self.members.values(), *filter(None, (obs, self.aligned_elements.var))]
        while stack:
            element = stack.pop()
            if id(element) not in visited_ids:
                visited_ids.add(id(element))
                stack += element.list_children()
                with self.parser.collect_errors():
                    element.verify_values()
        if obs and SCORER_LABEL_COLUMN in obs.columns:
            with self.parser.collect_errors():
                _require_castable_to_string(obs.columns[SCORER_LABEL_COLUMN])


def _require_castable_to_string(labels: Element) -> None:
    """Raise if the scorer's `astype(str)` would fail on the label column."""
    if (
        isinstance(labels, ColumnElement)
        and labels.has_undecoded_bytes
        and not "".join(labels.column.levels.tolist()).isascii()
    ):
        raise ReadError("encoding", labels.path, "holds undecoded bytes that the scorer cannot turn into text")
    if isinstance(labels, RecordArrayElement) or (
        isinstance(labels, DatasetElement) and labels.dtype.kind in "OV" and not labels.is_text
    ):
        raise ReadError("encoding", labels.path, f"is {labels.description}, which the scorer cannot turn into text")


def to_matrix_reader(element: Element) -> MatrixReader:
    """Return a reader for `element`. Raise `ReadError` unless it is a fully stored 2-D matrix of real numbers."""
    matrix: MatrixReader
    if isinstance(element, SparseElement) and element.matrix.data.dtype.kind in "biuf":
        matrix = element.matrix
        _validate_index_array(matrix.indices)
        _validate_index_array(matrix.indptr)
    elif isinstance(element, DatasetElement) and len(element.shape or ()) == 2 and element.array.dtype.kind in "biuf":
        matrix = DenseMatrixReader(element.array)
    else:
        raise ReadError("not-matrix", element.path, f"is {element.description}, not a 2-D matrix of real numbers")
    matrix.arrays[0].require_stored_values()
    return matrix


def _validate_index_array(array: ReadableArray) -> None:
    array.require_stored_values()
    if not np.can_cast(array.dtype, np.int64) and array.dtype.kind == "u":
        cause = "holds uint64 indices, with which scipy cannot densify"
        raise ReadError("sparse-type", array.path, cause, is_convertible=True)


def parse_h5ad_document(root: Hdf5Node, limits: Limits) -> H5adDocument:
    """Parse the structure of a file. Fatal errors are raised, and the others are collected in `parser.errors`."""
    validate_links_and_storage(root, limits)
    parser = ElementParser(limits)
    names = root.list_member_names()
    _require_anndata_format(root, names)
    members = _parse_root_members(parser, root, names)
    enforce_stored_text_limits(parser, root.text_budget)
    aligned = align_elements(parser, members)
    for nested_anndata in parser.nested_anndata:
        align_elements(parser, nested_anndata.members, nested_anndata.path)
    if missing_names := [name for name in ("obs", "var") if name not in names]:
        aligned.var = aligned.var if "var" in names else None
        aligned.obs = aligned.obs if "obs" in names else None
        cause = "is absent: an unfinished write stopped before it"
        parser.errors.append(ReadError("unfinished", f"/{missing_names[0]}", cause))
    elif isinstance(members["obs"], RecordArrayElement):
        apply_legacy_categories(parser, aligned, members.get("uns"))
    enforce_expanded_text_limits(aligned.obs, aligned.var, limits)
    return H5adDocument(parser, members, aligned)


def _require_anndata_format(root: Hdf5Node, names: list[str]) -> None:
    if "mod" in names and "X" not in names:
        raise ReadError("h5mu", "", "is a MuData (.h5mu) file, which holds several AnnData objects")
    if "obs" not in names:
        if {"row_attrs", "col_attrs"} & set(names):
            raise ReadError("loom", "", "is a loom file")
        if "assays" in names and {"cell.names", "meta.data"} & set(names):
            raise ReadError("h5seurat", "", "is an h5Seurat file")
        if any("barcodes" in root.open_member(name).list_member_names() for name in names[:_MAX_GENOME_GROUPS]):
            raise ReadError("10x", "", "is a 10x Genomics matrix (.h5)")
    if root.encoding_tag not in (EMPTY_ENCODING_TAG, *ANNDATA_ENCODING_TAGS):
        raise ReadError("encoding", "/", f"has the unknown encoding {quote_value(' '.join(root.encoding_tag).strip())}")


def _parse_root_members(parser: ElementParser, root: Hdf5Node, names: list[str]) -> dict[str, Element]:
    members = {name: _parse_root_member(parser, root, name) for name in names if name in ANNDATA_KEYS and name != "raw"}
    for name in names:
        if name not in ANNDATA_KEYS and not name.startswith("raw."):
            parser.errors.append(ReadError("encoding", f"/{name}", "is a top-level key that AnnData does not have"))
    if "raw" in names or "raw.X" in names:
        members["raw"] = _parse_raw(parser, root, names)
    return members


def _parse_root_member(parser: ElementParser, root: Hdf5Node, name: str) -> Element:
    with parser.collect_errors():
        node = root.open_member(name)
        is_legacy_dataframe = name in ("obs", "var", "raw.var") and not node.is_group
        return parser.parse_node(node, parse_record_array if is_legacy_dataframe else None)
    return InvalidElement(f"/{name}")


def _parse_raw(parser: ElementParser, root: Hdf5Node, names: list[str]) -> Element:
    """Parse `.raw` from its group or, in legacy files, from the top-level keys `raw.X`, `raw.var` and `raw.varm`."""
    raw = parser.parse_member(root, "raw", _parse_raw_group) if "raw" in names else Null("/raw")
    if not raw.list_children() and "raw.X" in names:
        members = {key: _parse_root_member(parser, root, f"raw.{key}") for key in RAW_KEYS if f"raw.{key}" in names}
        return Group("/raw.", members)
    if raw.list_children() and any(name.startswith("raw.") for name in names):
        parser.errors.append(ReadError("encoding", "/raw", "stands beside the older `raw.` keys; anndata refuses both"))
    return raw


def _parse_raw_group(parser: ElementParser, node: Hdf5Node) -> Element:
    members = {key: parser.parse_member(node, key) for key in node.list_member_names() if key in RAW_KEYS}
    return Group(node.path, members)


@contextmanager
def open_h5ad_document(
    path: Path, limits: Limits, file_signature: FileSignature | None = None
) -> Iterator[H5adDocument]:
    """Open a file that gets no report, or that was already validated when it had `file_signature`.

    Raises:
        VecheckError: For any `ReadError`, including one in the `with` block, and if the file has changed.
    """
    with _open_unchanged_root(path, limits, file_signature) as root:
        document = parse_h5ad_document(root, limits)
        if document.parser.errors:
            raise document.parser.errors[0]
        yield document


@contextmanager
def open_x_matrix(path: Path, limits: Limits, file_signature: FileSignature | None) -> Iterator[MatrixReader]:
    """Open only X, as `open_h5ad_document` would. Other elements are not parsed, so they cost no time or errors."""
    with _open_unchanged_root(path, limits, file_signature) as root:
        validate_links_and_storage(root, limits)
        yield to_matrix_reader(ElementParser(limits).parse_node(root.open_member("X")))


@contextmanager
def _open_unchanged_root(path: Path, limits: Limits, file_signature: FileSignature | None) -> Iterator[Hdf5Node]:
    try:
        expected_signature = file_signature or read_file_signature(path)
        require_file_unchanged(path, expected_signature)
        with open_hdf5_root(path, limits) as root:
            yield root
        require_file_unchanged(path, expected_signature)
    except ReadError as error:
        location = f"{path}:{error.path}" if error.path else path
        raise VecheckError(f"{location} {error.cause}. Run `vecheck check` on it.") from None
