"""Reading of spatial coordinates from obsm, with the same conversion as the scorer."""

import numpy as np

from vecheck.arrays import Float32Array, to_float32
from vecheck.h5ad.elements import ColumnElement, DataFrame, DatasetElement, Element, InvalidElement, Nullable
from vecheck.h5ad.reader import H5adDocument
from vecheck.hdf5.errors import ReadError
from vecheck.schemas.text import format_examples, quote_value

# The scorer converts every column, and one chunk may span them all. This is 2,000,000 cells with 8 float64 columns.
_MAX_COORDINATE_BYTES = 128_000_000


def read_coordinates(document: H5adDocument, key: str) -> Float32Array | None:
    """Read the first three columns of `obsm[key]`, shape (cells, 3). Return None if its error is already recorded."""
    path = f"/obsm/{key}"
    entry = _get_obsm_entry(document, key, path)
    if entry is None:
        return None
    shape = entry.shape or ()
    if len(shape) != 2 or shape[1] < 3:
        raise ReadError("not-coordinates", path, f"has the shape {shape}, not cells × 3 or more")
    document.parser.require_rows_within_limit(path, shape[:1])
    byte_count = _count_declared_bytes(entry)
    if byte_count > _MAX_COORDINATE_BYTES:
        cause = f"(shape {shape}) declares {byte_count:,} bytes; the limit for coordinates is {_MAX_COORDINATE_BYTES:,}"
        raise ReadError("limit", path, cause, "Keep only the three columns x, y and z in it.")
    return _read_xyz_columns(entry, shape[0], path)


def _get_obsm_entry(document: H5adDocument, key: str, path: str) -> Element | None:
    obsm = document.aligned_elements.mappings.get("obsm")
    if obsm is None or isinstance(document.members.get("obsm"), InvalidElement):
        return None
    if key not in obsm:
        available_keys = format_examples(map(quote_value, obsm), len(obsm)) or "nothing"
        raise ReadError("no-coordinates", path, f"is absent; obsm has {available_keys}")
    return None if isinstance(obsm[key], InvalidElement) else obsm[key]


def _count_declared_bytes(element: Element) -> int:
    if isinstance(element, DatasetElement):
        return element.array.declared_bytes
    children = element.columns.values() if isinstance(element, DataFrame) else element.list_children()
    return sum(map(_count_declared_bytes, children))


def _read_xyz_columns(entry: Element, row_count: int, path: str) -> Float32Array:
    if isinstance(entry, DataFrame):
        return np.column_stack([_read_numeric_column(column, row_count) for column in entry.columns.values()][:3])
    if not (isinstance(entry, DatasetElement) and entry.dtype.kind in "biuf"):
        raise ReadError("not-coordinates", path, f"is {entry.description}, not a dense array of numbers")
    if entry.field_name:
        return to_float32(entry.read_values()[:, :3])
    return to_float32(entry.array.read_region((slice(0, row_count), slice(0, 3))))


def _read_numeric_column(element: Element, row_count: int) -> Float32Array:
    if isinstance(element, ColumnElement) and element.shape == (row_count,):
        levels, codes = element.column
        if levels.dtype.kind in "biuf" and (codes is None or not isinstance(element, Nullable)):
            return to_float32(levels if codes is None else np.append(levels, np.nan)[codes])
    raise ReadError("not-coordinates", element.path, "is not a column of numbers, and the scorer converts every column")
