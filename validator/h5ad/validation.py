"""Validation of parsed elements: the checks of AnnData's constructor, and the limits on text size."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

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
    RecordArrayElement,
    SparseElement,
)
from vecheck.h5ad.encodings import SCORER_COORDINATES_KEY, ElementParser
from vecheck.hdf5.errors import ReadError, TextBudget, make_limit_error
from vecheck.schemas import Limits

SCORER_LABEL_COLUMN = "celltype"
RAW_KEYS = ("X", "var", "varm")
_AXES_BY_MAPPING = {"obsm": (0,), "varm": (1,), "obsp": (0, 0), "varp": (1, 1), "layers": (0, 1)}
_INDEX_KEYS_BY_AXIS = (("obs_names", "row_names"), ("var_names", "col_names"))
_GRAPH_KEYS = ("distances", "connectivities")
_MULTICOLUMN_KEYS = [f"{prefix}{axis}_keys_multicol" for axis in ("obs", "smp", "var") for prefix in ("", "_")]
_RENAME_UNS_REMEDY = "Give that entry of `uns` another name."
_REORDER_TABLE_REMEDY = "In the program that wrote the file, put the rows of the table in the order of obs or var."


@dataclass(eq=False, repr=False)
class AlignedElements:
    """The elements of an AnnData whose shapes match its axes.

    An invalid `obs` or `var` is None, an invalid mapping is absent, and an invalid entry is an `InvalidElement`.
    """

    x: Element | None
    obs: DataFrame | None = None
    var: DataFrame | None = None
    mappings: dict[str, dict[str, Element]] = field(default_factory=dict)


def align_elements(parser: ElementParser, members: dict[str, Element], path: str = "") -> AlignedElements:
    """Validate `members` against the cell and gene axes, as AnnData's constructor does. Errors go to `parser`."""
    dataframes, axis_lengths = _align_dataframes(parser, members, path)
    aligned = AlignedElements(members.get("X"), obs=dataframes[0], var=dataframes[1])
    for name, axes in _AXES_BY_MAPPING.items():
        with parser.collect_errors():
            entries = aligned.mappings[name] = _get_mapping_entries(members.get(name))
            axis_dataframe = dataframes[axes[0]] if len(axes) == 1 else None
            _invalidate_misaligned_entries(parser, entries, [axis_lengths[axis] for axis in axes], axis_dataframe)
    with parser.collect_errors():
        _validate_uns(members.get("uns"))
    raw = members.get("raw")
    if isinstance(raw, Group) and "X" in raw.members:
        with parser.collect_errors():
            _align_raw(parser, raw, axis_lengths[0])
    return aligned


def _align_dataframes(
    parser: ElementParser, members: dict[str, Element], path: str
) -> tuple[list[DataFrame | None], list[int | None]]:
    """Return obs and var (None if invalid), and the lengths of their axes (None if unknown)."""
    x = members.get("X")
    shape = x.shape if isinstance(x, DatasetElement | SparseElement | DataFrame) and len(x.shape or ()) == 2 else None
    axis_lengths: list[int | None] = [*(shape or (None, None))]
    dataframes: list[DataFrame | None] = [None, None]
    for axis, name in enumerate(("obs", "var")):
        with parser.collect_errors():
            dataframe = _to_dataframe(parser, members.get(name, Null(f"{path}/{name}")), axis, axis_lengths[axis])
            if dataframe and axis_lengths[axis] not in (None, dataframe.row_count):
                cause = f"has {dataframe.row_count:,} rows, but X has the shape {shape}"
                raise ReadError("shape", dataframe.path, cause)
            dataframes[axis] = dataframe
            if dataframe and dataframe.index:
                axis_lengths[axis] = dataframe.row_count
    return dataframes, axis_lengths


def _to_dataframe(parser: ElementParser, element: Element, axis: int, row_count: int | None) -> DataFrame | None:
    if isinstance(element, DataFrame):
        return element
    if any(isinstance(candidate, InvalidElement) for candidate in (element, *element.list_children())):
        return None
    if isinstance(element, RecordArrayElement):
        (_, index), *columns = element.members.items()
        return parser.build_dataframe(element.path, index, dict(columns))
    if isinstance(element, NestedAnnData) or not isinstance(element, Group | Null):
        raise ReadError("encoding", element.path, f"is {element.description} where a table is needed")
    members = dict(element.members) if isinstance(element, Group) else {}
    index_key = next((key for key in _INDEX_KEYS_BY_AXIS[axis] if key in members), "")
    if row_count is None:
        row_count = next((member.shape[0] for member in members.values() if member.shape), 0)
    parser.require_rows_within_limit(element.path, (row_count,))
    return parser.build_dataframe(element.path, members.pop(index_key, None), members, row_count)


def _get_mapping_entries(element: Element | None) -> dict[str, Element]:
    if isinstance(element, Group) and not isinstance(element, NestedAnnData):
        return dict(element.members)
    if element is None or isinstance(element, Null | InvalidElement):
        return {}
    raise ReadError("encoding", element.path, f"is {element.description} where a mapping of arrays is needed")


def _invalidate_misaligned_entries(
    parser: ElementParser, entries: dict[str, Element], axis_lengths: list[int | None], axis_dataframe: DataFrame | None
) -> None:
    for key, entry in entries.items():
        entries[key] = InvalidElement(entry.path)
        with parser.collect_errors():
            _require_aligned_shape(entry, axis_lengths)
            _require_matching_index(entry, axis_dataframe)
            entries[key] = entry


def _require_aligned_shape(entry: Element, axis_lengths: list[int | None]) -> None:
    if isinstance(entry, InvalidElement):
        return
    if not isinstance(entry, DatasetElement | RecordArrayElement | SparseElement | DataFrame) or not entry.shape:
        hint = "; a '/' in a key makes a group" if isinstance(entry, Group) else ""
        raise ReadError("encoding", entry.path, f"is {entry.description} where an array is needed{hint}")
    if any(expected not in (None, actual) for expected, actual in zip(axis_lengths, (*entry.shape, 1), strict=False)):
        expected_shape = " × ".join(f"{length:,}" if length is not None else "any" for length in axis_lengths)
        if len(axis_lengths) == 1:
            expected_shape += " rows"
        raise ReadError("shape", entry.path, f"has the shape {entry.shape}, but needs {expected_shape}")


def _require_matching_index(entry: Element, axis_dataframe: DataFrame | None) -> None:
    if not (isinstance(entry, DataFrame) and entry.index and axis_dataframe and entry.row_count):
        return
    is_text = entry.index.column.levels.dtype.kind == "T" and not entry.index.has_undecoded_bytes
    table_names, axis_names = entry.read_row_names().tolist(), axis_dataframe.read_row_names().tolist()
    if is_text and table_names == axis_names:
        return
    cause = f"is a table whose index differs from that of {axis_dataframe.path}"
    if _are_row_numbers(table_names):
        cause += f": it has the row numbers {table_names[0]} to {table_names[-1]}"
    elif table_names != axis_names and sorted(table_names) == sorted(axis_names):
        cause += ": it has the same names in another order"
        raise _make_index_error(entry, axis_dataframe, cause, _REORDER_TABLE_REMEDY)
    raise _make_index_error(entry, axis_dataframe, cause)


def _make_index_error(table: DataFrame, axis: DataFrame, cause: str, remedy: str | None = None) -> ReadError:
    rows = match_table_rows(table.read_row_names().tolist(), axis.read_row_names().tolist())
    is_top_level = table.path.rpartition("/")[0] == f"{axis.path}m" and axis.path in ("/obs", "/var")
    return ReadError("index", table.path, cause, remedy, is_convertible=is_top_level and rows is not None)


def _are_row_numbers(names: list[str]) -> bool:
    """Return whether `names` are a default index: from 0, as in pandas, or from 1, as in R."""
    return names[0] in ("0", "1") and all(name == str(number) for number, name in enumerate(names, int(names[0])))


def match_table_rows(table_names: list[str], axis_names: list[str]) -> list[int] | None:
    """Return the table's row for each of `axis_names`, or None unless the names determine it."""
    row_by_name = {name: row for row, name in enumerate(table_names)}
    is_permutation = len(row_by_name) == len(table_names) and row_by_name.keys() == set(axis_names)
    is_numbered = _are_row_numbers(table_names)
    if table_names == axis_names or (is_numbered and not is_permutation):
        return list(range(len(table_names)))
    # Row numbers that are also the names of the axis, in another order, could denote positions or names.
    return [row_by_name[name] for name in axis_names] if is_permutation and not is_numbered else None


def _align_raw(parser: ElementParser, raw: Group, cell_count: int | None) -> None:
    x = raw.members["X"]
    if not isinstance(x, Null):
        _require_aligned_shape(x, [cell_count, None])
        if x.shape and len(x.shape) < 2:
            raise ReadError("shape", x.path, f"has the shape {x.shape}, not cells × genes")
        align_elements(parser, {key: raw.members[key] for key in RAW_KEYS if key in raw.members}, raw.path)


def _validate_uns(uns: Element | None) -> None:
    """Validate the entries that AnnData's constructor inspects to migrate legacy files."""
    if isinstance(uns, RecordArrayElement):
        raise ReadError("encoding", uns.path, "is a record array where a mapping is needed")
    entries = _get_mapping_entries(uns)
    neighbors = entries.get("neighbors")
    if neighbors and not _can_migrate_neighbors(neighbors):
        cause = f"is {neighbors.description}, and anndata fails as it looks for a graph inside it"
        raise ReadError("encoding", neighbors.path, cause, f"{_RENAME_UNS_REMEDY} A graph belongs in `obsp`.")
    for entry in map(entries.get, _MULTICOLUMN_KEYS):
        if entry and not _can_migrate_multicolumn_keys(entry):
            cause = f"is {entry.description}, and anndata takes it for columns to move into obsm or varm"
            raise ReadError("encoding", entry.path, cause, _RENAME_UNS_REMEDY)


def _can_migrate_neighbors(neighbors: Element) -> bool:
    """Return whether anndata's `_move_adj_mtx` succeeds: it reads `neighbors[key]` if `key in neighbors`."""
    if not isinstance(neighbors, ColumnElement):
        return type(neighbors) in (Group, DataFrame, InvalidElement)
    if not isinstance(neighbors, DatasetElement):
        is_graph_key = np.array([level in _GRAPH_KEYS for level in neighbors.column.levels.tolist()], bool)
        return neighbors.has_undecoded_bytes or not neighbors.column.expand_present_rows(is_graph_key).any()
    if not neighbors.encoding:
        return not neighbors.is_scalar and (neighbors.is_text or neighbors.dtype.kind in "biufc")
    strings = neighbors.column.levels
    if neighbors.is_scalar:
        return not any(key in strings[0] for key in _GRAPH_KEYS)
    return not any((strings == key).any() for key in _GRAPH_KEYS)


def _can_migrate_multicolumn_keys(element: Element) -> bool:
    """Return whether anndata's `_clean_up_old_format` succeeds and preserves the coordinates.

    For each key in `element`, it overwrites that entry of obsm or varm with the columns that have the key as a prefix.
    """
    if not isinstance(element, DatasetElement) or len(element.shape or ()) != 1:
        return isinstance(element, InvalidElement)
    return not element.array.size or (
        element.encoding is not None and SCORER_COORDINATES_KEY not in element.column.levels
    )


def apply_legacy_categories(parser: ElementParser, aligned_elements: AlignedElements, uns: Element | None) -> None:
    """Convert columns in the format before anndata 0.7: integer codes, with labels in `uns/<column>_categories`."""
    for key, labels in (uns.members if isinstance(uns, Group) else {}).items():
        if key.endswith("_categories") and isinstance(labels, DatasetElement):
            for dataframe in filter(None, (aligned_elements.obs, aligned_elements.var)):
                with parser.collect_errors():
                    _convert_legacy_column(parser, dataframe, key.replace("_categories", ""), labels)


def _convert_legacy_column(parser: ElementParser, dataframe: DataFrame, name: str, labels: DatasetElement) -> None:
    codes = dataframe.columns.get(name)
    if not isinstance(codes, DatasetElement):
        return
    parser.require_rows_within_limit(labels.path, labels.shape)
    if codes.is_text or (codes.read_values() < labels.array.size).all():
        categories = replace(labels, is_scalar=False)
        dataframe.columns[name] = (
            parser.build_categorical(codes.path, codes, categories)
            if categories.shape or codes.dtype.kind not in "iu"
            else Categorical(codes.path, codes, categories)
        )


def enforce_stored_text_limits(parser: ElementParser, text_budget: TextBudget) -> None:
    """Charge the strings of every parsed dataset to `text_budget`, because shapes do not bound their size."""
    for array in parser.arrays:
        with parser.collect_errors():
            if array.dtype.kind in "SV":
                text_budget.consume_bytes(array.path, array.dtype.itemsize, array.dtype.itemsize * array.size)
            if array.vlen_layout.has_vlen_data:
                array.require_vlen_within_limits()


def enforce_expanded_text_limits(obs: DataFrame | None, var: DataFrame | None, limits: Limits) -> None:
    """Apply `limits.text_bytes` to labels that are stored once but expanded to one string per row in memory."""
    labels = obs.columns.get(SCORER_LABEL_COLUMN) if obs else None
    if obs and isinstance(labels, ColumnElement):
        _require_padded_labels_within_limit(labels, obs.row_count, limits)
    # A check expands the cell names, the gene names, and any column of var that may hold the panel.
    expanded_elements: list[Element | None] = [dataframe.index for dataframe in (obs, var) if dataframe]
    if var:
        expanded_elements += var.columns.values()
    for element in expanded_elements:
        if isinstance(element, Categorical):
            _require_expanded_labels_within_limit(element, limits)


def _require_padded_labels_within_limit(labels: ColumnElement, row_count: int, limits: Limits) -> None:
    # The scorer's astype(str) allocates 4 * max_length bytes per row.
    max_length = int(_measure_string_lengths(labels).max(initial=0))
    if row_count * max_length > limits.text_bytes:
        description = f"holds a label of {max_length:,} characters, to which the scorer pads all {row_count:,} rows"
        description += f": {row_count * max_length:,} characters"
        raise make_limit_error(labels.path, description, limits, "text_bytes", "Give the cell types short names.")


def _require_expanded_labels_within_limit(labels: Categorical, limits: Limits) -> None:
    total_length = _measure_string_lengths(labels).sum()
    if total_length > limits.text_bytes:
        raise make_limit_error(labels.path, f"repeats its labels to {total_length:,} characters", limits, "text_bytes")


def _measure_string_lengths(element: ColumnElement) -> NDArray[np.int64]:
    """Return the character count of each non-missing row, or an empty array if the column is not readable text."""
    with suppress(ReadError):  # `verify_values` reports the error if the scorer would fail on it
        levels = element.column.levels
        if levels.dtype.kind == "T":
            return element.column.expand_present_rows(np.fromiter(map(len, levels), np.int64, len(levels)))
    return np.empty(0, np.int64)
