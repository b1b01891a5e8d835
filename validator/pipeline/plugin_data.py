"""Read obs and X in the forms that plug-ins receive: a pandas DataFrame, and dense blocks of rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from vecheck.arrays import Float32Array
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.elements import Categorical, DatasetElement, Element, Nullable
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.h5ad.reader import H5adDocument
from vecheck.threads import import_module_with_lock

if TYPE_CHECKING:
    from vecheck.pipeline.in_memory import InMemoryDocument

_VALUES_PER_BLOCK = 1 << 22
_BLOCKS_PER_PASS = 8  # each pass over a CSC matrix reads all of it, so a pass fills 128 MB of rows


def read_obs_dataframe(document: H5adDocument | InMemoryDocument) -> Any:
    """Return obs as a pandas DataFrame with the dtypes that anndata gives it, or None for a bare matrix."""
    if not isinstance(document, H5adDocument):
        return None if document.obs is None else document.obs.copy()
    pandas = import_module_with_lock("pandas")
    obs = document.aligned_elements.obs
    assert obs
    columns = {name: _read_pandas_array(document, name, element) for name, element in obs.columns.items()}
    return pandas.DataFrame(columns, pandas.Index(obs.read_row_names().tolist(), dtype="str"))


def _read_pandas_array(document: H5adDocument, name: str, element: Element) -> Any:
    if isinstance(element, DatasetElement) and element.dtype.kind == "c":  # an EncodedColumn has no complex numbers
        return element.read_values()
    pandas = import_module_with_lock("pandas")
    column = document.read_obs_column(name)
    assert column  # a document with an invalid column cannot be reopened
    levels, codes = column
    values = pandas.array(levels.tolist(), dtype="str") if levels.dtype.kind == "T" else levels
    if isinstance(element, Categorical):
        return pandas.Categorical.from_codes(codes, values, ordered=element.is_ordered)
    if isinstance(element, Nullable):
        values = pandas.array(values)
    return values if codes is None else pandas.api.extensions.take(values, codes, allow_fill=True)


class _RowWindow:
    """Accumulates the cells from `start` to `stop` in a dense array."""

    def __init__(self, shape: tuple[int, int], start: int, stop: int) -> None:
        self._start = start
        self.cell_mask = np.zeros(shape[0], bool)
        self.cell_mask[start:stop] = True
        self.values = np.zeros((stop - start, shape[1]), np.float32)

    def add_block(self, block: MatrixBlock) -> None:
        block = block.select_cells(self.cell_mask)
        self.values[block.cell_indices - self._start, block.gene_indices] = block.values


def _read_dense_rows(matrix: MatrixReader, start: int, stop: int) -> Float32Array:
    window = _RowWindow(matrix.shape, start, stop)
    ReadOptions(thread_count=1).accumulate_blocks(matrix, lambda: window, window.cell_mask)
    return window.values


def iter_dense_blocks(matrix: MatrixReader) -> Iterator[Float32Array]:
    """Yield all rows of `matrix` in order, as new dense arrays. Memory use is independent of the row count."""
    cell_count, gene_count = matrix.shape
    rows_per_block = max(1, _VALUES_PER_BLOCK // max(gene_count, 1))
    rows_per_pass = rows_per_block * _BLOCKS_PER_PASS
    for start in range(0, cell_count, rows_per_pass):
        rows = _read_dense_rows(matrix, start, min(start + rows_per_pass, cell_count))
        yield from np.split(rows, range(rows_per_block, len(rows), rows_per_block))
