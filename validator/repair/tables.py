"""Repair of obsm and varm tables whose index differs from that of their axis."""

from collections.abc import Iterator

import h5py
import pandas as pd
from anndata.io import read_elem, write_elem

from vecheck.fileio.portable import to_portable_table
from vecheck.h5ad.elements import DataFrame, Group
from vecheck.h5ad.reader import H5adDocument
from vecheck.h5ad.validation import match_table_rows
from vecheck.schemas import Change
from vecheck.schemas.text import escape_unprintable
from vecheck.threads import suppress_library_warnings


def reindex_tables(file: h5py.File, document: H5adDocument, table_paths: list[str]) -> Iterator[Change]:
    """Give each table in `file` the index of its axis. `document` is the same file, parsed before any repair."""
    axes = {"obsm": document.aligned_elements.obs, "varm": document.aligned_elements.var}
    for path in table_paths:
        _, mapping_name, key = path.split("/")
        axis, mapping = axes[mapping_name], document.members[mapping_name]
        element = mapping.members[key] if isinstance(mapping, Group) else None
        assert axis
        assert isinstance(element, DataFrame)
        axis_names = axis.read_row_names().tolist()
        rows = match_table_rows(element.read_row_names().tolist(), axis_names)
        with suppress_library_warnings():
            table = read_elem(file[path]).iloc[rows].set_axis(pd.Index(axis_names, dtype=object))
            del file[path]
            write_elem(file[mapping_name], key, to_portable_table(table))
        is_reordered = rows != list(range(len(axis_names)))
        action = "matching the rows by name" if is_reordered else "keeping the order of the rows"
        description = f"Gave the table {escape_unprintable(path)} the index of {axis.path}, {action}."
        yield Change(step="portable", description=description, script="")
