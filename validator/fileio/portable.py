"""Write an AnnData in encodings that both old and new versions of anndata can read."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from anndata.io import write_elem

from vecheck.fileio.block_matrix import BlockMatrix, write_block_matrix
from vecheck.fileio.hdf5_output import open_hdf5_output
from vecheck.fileio.provenance import INPUT_RECORD_ATTRIBUTE, InputRecord
from vecheck.fileio.recognition import WRITER_ATTRIBUTE, OutputKind
from vecheck.threads import suppress_library_warnings

ANNDATA_MAPPING_KEYS = ("obsm", "layers", "uns", "obsp", "varm", "varp")


def find_unused_column_name(name: str, table: pd.DataFrame) -> str:
    """Append underscores to `name` until it is not a column of `table`."""
    candidates = (name + "_" * suffix_length for suffix_length in count())
    return next(candidate for candidate in candidates if candidate not in table)


def to_portable_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return a shallow copy of `table` without nullable strings or names that anndata cannot write."""
    table = table.copy(deep=False)
    if "_index" in table:  # the row names of some writers load as this column, whose name anndata reserves
        table = table.rename(columns={"_index": find_unused_column_name("former_index", table)})
    if isinstance(table.index.dtype, pd.StringDtype):
        table.index = table.index.astype(object).fillna(str(table.index.dtype.na_value))
    if table.index.name in table and list(table[table.index.name]) != list(table.index):
        table.index = table.index.rename(None)
    for name, column in list(table.items()):
        if isinstance(column.dtype, pd.StringDtype):
            column = column.astype(object)
            table[name] = column = column.astype("category") if column.isna().any() else column
        if isinstance(column.dtype, pd.CategoricalDtype) and isinstance(column.cat.categories.dtype, pd.StringDtype):
            table[name] = column.cat.rename_categories(column.cat.categories.astype(object))
    return table


def _to_portable_element(value: Any) -> Any:
    """Convert nullable strings to object strings, and drop None keys and values.

    anndata lists X among the layers under the key None.
    """
    if isinstance(value, pd.DataFrame):
        return to_portable_table(value)
    if isinstance(value, dict):
        return {key: _to_portable_element(item) for key, item in value.items() if key is not None and item is not None}
    return value


def write_portable_h5ad(
    adata: anndata.AnnData,
    path: Path,
    *,
    compress: bool = False,
    kind: OutputKind | None = None,
    input_record: InputRecord | None = None,
    block_matrices: Mapping[str, BlockMatrix] | None = None,
) -> None:
    """Write `adata` to `path`, recording `kind` and `input_record` so that a later run can recognize its output.

    Each of `block_matrices` replaces the element of `adata` at its key, such as "X", "layers/counts" or "raw/X".
    """
    elements = {"X": adata.X, "obs": adata.obs, "var": adata.var}
    elements |= {name: dict(getattr(adata, name)) for name in ANNDATA_MAPPING_KEYS}
    if adata.raw is not None:
        elements["raw"] = {"X": adata.raw.X, "var": adata.raw.var, "varm": dict(adata.raw.varm)}
    elements = _to_portable_element(elements)
    block_matrices = block_matrices or {}
    for matrix_path in block_matrices:
        group_name, _, key = matrix_path.rpartition("/")
        del (elements[group_name] if group_name else elements)[key]
    compression = "gzip" if compress else None
    with suppress_library_warnings(), open_hdf5_output(path) as output:
        file = output.file
        for name, element in elements.items():
            write_elem(file, name, element, dataset_kwargs={"compression": compression})
            output.raise_deferred_error()
        for matrix_path, matrix in block_matrices.items():
            write_block_matrix(output, matrix_path, matrix, compression)
        if "raw" in elements:
            file["raw"].attrs["encoding-type"] = "raw"
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        if kind:
            file.attrs[WRITER_ATTRIBUTE] = np.bytes_(f"vecheck {kind}")
        if input_record:
            file.attrs[INPUT_RECORD_ATTRIBUTE] = np.bytes_(input_record.encode())
