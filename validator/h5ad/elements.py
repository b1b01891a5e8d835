"""Lazy counterparts of the objects that anndata loads. Construction reads no values; `verify_values` reads all."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import MISSING_LABEL, BoolArray, IndexArray
from vecheck.h5ad.matrices import SparseMatrixReader
from vecheck.hdf5.arrays import Hdf5Array
from vecheck.hdf5.errors import ReadError

STRING_DTYPE = np.dtypes.StringDType()

_R_NA_INTEGER = -(2**31)  # R's NA_integer_
# The script repairs every column in one run, so it names none.
_R_NA_REMEDY = f"""anndata marks a missing value with -1, and cannot open this file. Write -1 there, in a copy:
    import shutil
    import h5py
    def fix(name, item):
        if "categories" in item.attrs or (name.endswith("/codes") and "ordered" in item.parent.attrs):
            codes = item[()].astype("int64")
            codes[codes == {_R_NA_INTEGER}] = -1
            item[...] = codes
    with h5py.File(shutil.copyfile("prediction.h5ad", "fixed-prediction.h5ad"), "r+") as file:
        file.visititems(fix)"""


class EncodedColumn(NamedTuple):
    """A dictionary-encoded column.

    Row i is `levels[codes[i]]`, and code -1 means missing. If `codes` is None, row i is `levels[i]`.
    """

    levels: NDArray[Any]
    codes: NDArray[np.integer[Any]] | None = None

    def expand_present_rows(self, level_values: NDArray[Any]) -> NDArray[Any]:
        """Expand `level_values`, which has one value per level, to one value per row that is not missing."""
        if self.codes is None:
            return level_values
        is_present: BoolArray = self.codes >= 0
        row_values: NDArray[Any] = level_values.take(self.codes.compress(is_present))
        return row_values

    def to_strings(self, rows: IndexArray | slice = slice(None)) -> NDArray[Any]:
        """Return `rows` as strings, with `MISSING_LABEL` for missing values."""
        strings = self.levels.astype(STRING_DTYPE, copy=False)
        if self.codes is None:
            return strings[rows]
        missing_label = np.array([MISSING_LABEL], STRING_DTYPE)
        codes = self.codes[rows]
        labels: NDArray[Any] = np.append(strings, missing_label)[codes]
        return labels


@dataclass(eq=False, repr=False)
class Element:
    """The object that anndata loads from the HDF5 node at `path`."""

    path: str

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape, or None for a scalar, a mapping or a null."""
        return None

    @property
    def description(self) -> str:
        """A noun phrase for `ReadError.cause`."""
        return f"a {type(self).__name__.lower()}"  # renaming a subclass changes the text of findings

    def list_children(self) -> list[Element]:
        """Return the elements whose errors are reported individually."""
        return []

    def verify_values(self) -> None:
        """Read the values, excluding the children's, and raise `ReadError` if anndata would fail on them."""


class InvalidElement(Element):
    """A placeholder for an element whose error is already recorded."""


class Null(Element):
    """An element that anndata loads as None."""


class ColumnElement(Element):
    """An element that can be the index or a column of a dataframe."""

    @cached_property
    def column(self) -> EncodedColumn:
        """The decoded values, read on first access."""
        raise NotImplementedError

    @property
    def has_undecoded_bytes(self) -> bool:
        """Whether anndata loads the strings as `bytes` instead of `str`."""
        return False


def format_dtype(dtype: np.dtype[Any]) -> str:
    """Return the name of `dtype`, with its byte order if that is not native."""
    return dtype.name if dtype.isnative else f"big-endian {dtype.name}"


def _decode_strings(strings: NDArray[Any], encoding: str, path: str) -> list[str]:
    try:
        return list(map(bytes.decode, strings.ravel().tolist(), repeat(encoding)))
    except UnicodeDecodeError as error:
        raise ReadError("encoding", path, f"is declared as {encoding} text but holds {error.object[:40]!r}") from None


@dataclass(eq=False, repr=False)
class DatasetElement(ColumnElement):
    """A dataset, or the field `field_name` of a compound one. anndata decodes its strings with `encoding`, if set."""

    array: Hdf5Array
    encoding: str | None = None
    field_name: str | None = None
    is_scalar: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the dataset, or the base dtype of the field."""
        return self.array.dtype if self.field_name is None else self.array.dtype[self.field_name].base

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The dataset's shape followed by the field's, or None for a scalar."""
        field_shape = () if self.field_name is None else self.array.dtype[self.field_name].shape
        return None if self.is_scalar else self.array.shape + field_shape

    @property
    def description(self) -> str:
        """A noun phrase with the dtype and the shape."""
        type_name = "text" if self.is_text else self.dtype.name
        return f"a single {type_name} value" if self.is_scalar else f"a {type_name} array of shape {self.shape}"

    @property
    def is_text(self) -> bool:
        """Whether the values are fixed-length or variable-length strings."""
        return h5py.check_string_dtype(self.dtype) is not None

    @property
    def has_undecoded_bytes(self) -> bool:
        """Whether the values are strings without an `encoding`."""
        return self.is_text and self.encoding is None

    def _iter_batches(self) -> Iterator[NDArray[Any]]:
        for batch in self.array.iter_batches():
            yield batch if self.field_name is None else batch[self.field_name]

    def read_values(self) -> NDArray[Any]:
        """Read all values, without decoding strings."""
        values = self.array.read_region()
        return values if self.field_name is None else values[self.field_name]

    @cached_property
    def column(self) -> EncodedColumn:
        """The flattened numbers or decoded strings, without codes."""
        if not self.is_text:
            if self.dtype.kind not in "biuf":
                raise ReadError("encoding", self.path, f"holds {self.dtype.name} values, neither text nor numbers")
            return EncodedColumn(self.read_values().ravel())
        strings = np.empty(self.array.size, STRING_DTYPE)
        offset = 0
        for batch in self._iter_batches():
            strings[offset : offset + batch.size] = _decode_strings(batch, self.encoding or "utf-8", self.path)
            offset += batch.size
        return EncodedColumn(strings)

    def verify_values(self) -> None:
        """Validate the storage, then read and decode every value unless `column` is already cached."""
        self.array.require_stored_values()
        if "column" not in vars(self):
            for batch in self._iter_batches():
                if self.encoding:
                    _decode_strings(batch, self.encoding, self.path)


@dataclass(eq=False, repr=False)
class Categorical(ColumnElement):
    """A column of integer `codes` into `categories`."""

    codes: DatasetElement
    categories: ColumnElement
    is_ordered: bool = False

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of `codes`."""
        return self.codes.shape

    @property
    def has_undecoded_bytes(self) -> bool:
        """Whether anndata loads the categories as `bytes`."""
        return self.categories.has_undecoded_bytes

    @cached_property
    def column(self) -> EncodedColumn:
        """The categories and int32 codes, validated as pandas would."""
        return self._read_column()

    def list_children(self) -> list[Element]:
        """Return the codes and the categories."""
        return [self.codes, self.categories]

    def verify_values(self) -> None:
        """Validate the codes and the categories, unless `column` is already cached."""
        if "column" not in vars(self):
            self._read_column()

    def _read_column(self) -> EncodedColumn:
        levels, level_codes = self.categories.column
        codes = self.codes.read_values()
        if level_codes is not None:
            levels = levels[level_codes]
        self._validate_categories(levels, level_codes)
        self._validate_codes(codes, len(levels))
        return EncodedColumn(levels, codes.astype(np.int32))

    def _validate_categories(self, levels: NDArray[Any], level_codes: NDArray[Any] | None) -> None:
        if levels.dtype.char in "eg" or not levels.dtype.isnative:  # "e" is float16 and "g" is long double
            cause = f"holds {format_dtype(levels.dtype)} values, which pandas cannot use as categories"
            raise ReadError("encoding", self.categories.path, cause)
        has_missing = (level_codes is not None and (level_codes < 0).any()) or (levels != levels).any()
        if has_missing or len(set(levels.tolist())) < len(levels):
            raise ReadError("encoding", self.categories.path, "holds a missing or repeated category")

    def _validate_codes(self, codes: NDArray[Any], category_count: int) -> None:
        if codes.size and codes.min() == _R_NA_INTEGER and self.codes.field_name is None:
            raise ReadError("encoding", self.codes.path, f"holds R's NA ({_R_NA_INTEGER}) as a code", _R_NA_REMEDY)
        if codes.size and (codes.min() < -1 or codes.max() >= category_count):
            cause = f"holds codes from {codes.min()} to {codes.max()} for {category_count:,} categories"
            raise ReadError("encoding", self.codes.path, cause)


@dataclass(eq=False, repr=False)
class Nullable(ColumnElement):
    """A column whose `values` are missing where `mask` is true."""

    values: DatasetElement
    mask: DatasetElement

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of `values`."""
        return self.values.shape

    @cached_property
    def column(self) -> EncodedColumn:
        """The values, with codes only if any is missing."""
        levels = self.values.column.levels
        is_missing = self.mask.read_values()
        return EncodedColumn(levels, np.where(is_missing, -1, np.arange(len(levels))) if is_missing.any() else None)

    def list_children(self) -> list[Element]:
        """Return the values and the mask."""
        return [self.values, self.mask]


@dataclass(eq=False, repr=False)
class SparseElement(Element):
    """A CSR or CSC matrix."""

    matrix: SparseMatrixReader

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape that the attributes declare."""
        return self.matrix.shape

    @property
    def description(self) -> str:
        """The same noun phrase for CSR and CSC."""
        return "a sparse matrix"

    def verify_values(self) -> None:
        """Validate the storage and the structure of `data`, `indices` and `indptr`."""
        for array in (*self.matrix.arrays, self.matrix.indptr):
            array.require_stored_values()
        self.matrix.verify_structure()


@dataclass(eq=False, repr=False)
class Group(Element):
    """A mapping from names to elements."""

    members: dict[str, Element]

    def list_children(self) -> list[Element]:
        """Return all members."""
        return list(self.members.values())


class NestedAnnData(Group):
    """An AnnData that is stored inside another, typically in `uns`."""

    @property
    def description(self) -> str:
        """A noun phrase that distinguishes it from a mapping."""
        return "an AnnData"


@dataclass(eq=False, repr=False)
class RecordArrayElement(Group):
    """A compound dataset, as used for legacy dataframes and scanpy's gene rankings. Its members are the fields."""

    array: Hdf5Array

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the dataset."""
        return self.array.shape

    @property
    def description(self) -> str:
        """A noun phrase with numpy's term for a compound dataset."""
        return "a record array"

    def list_children(self) -> list[Element]:
        """Return the fields that need decoding, or else the first, because reading one field reads all of them."""
        fields = super().list_children()
        return [child for child in fields if isinstance(child, DatasetElement) and child.encoding] or fields[:1]


@dataclass(eq=False, repr=False)
class DataFrame(Element):
    """A dataframe. If `index` is None, anndata numbers the rows."""

    row_count: int
    index: ColumnElement | None
    columns: dict[str, Element] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The row count and the column count, excluding the index."""
        return (self.row_count, len(self.columns))

    def read_row_names(self) -> NDArray[Any]:
        """Read the index as strings, or return the row numbers as strings if there is none."""
        return self.index.column.to_strings() if self.index else np.arange(self.row_count).astype(STRING_DTYPE)

    def list_children(self) -> list[Element]:
        """Return the index, if any, and the columns."""
        return [*([self.index] if self.index else []), *self.columns.values()]
