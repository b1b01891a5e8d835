"""Reading the cells of a perturbation screen by group, in batches of bounded size, from any layout."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecheck.arrays import IndexArray, build_inverse_index
from vecheck.challenges.arc.summaries import CountMatrix
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.elements import EncodedColumn
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.profiling.obs_stats import factorize_column
from vecheck.threads import map_in_parallel

CONTEXT_COLUMN = "context"
PERTURBATION_COLUMN = "target_gene"
CONTROL_LABEL = "non-targeting"
# A file that is CSC, or whose groups are interleaved, is read once per batch.
_MAX_BATCH_BYTES = 240_000_000
MAX_BATCH_GROUPS = 64  # bounds the summaries of a batch, at 25 bytes for each gene of each group

type RowsByLabel = dict[str, IndexArray]


def group_rows(column: EncodedColumn) -> RowsByLabel:
    """Return the ascending rows of each label, in the order of pandas' groupby: by category, or else sorted."""
    labels, codes = factorize_column(column)
    order = np.argsort(codes, kind="stable")
    _missing_rows, *row_groups = np.split(order, codes[order].searchsorted(np.arange(len(labels))))
    rows_by_label = dict(zip(labels, row_groups, strict=True))
    return {label: rows_by_label[label] for label in (sorted(labels) if column.codes is None else labels)}


def group_rows_by_context(contexts: EncodedColumn, perturbations: EncodedColumn) -> dict[str, RowsByLabel]:
    """Return the rows of each perturbation, including the controls, in each context."""
    rows_by_perturbation = group_rows(perturbations)
    groups = {}
    for context, context_rows in group_rows(contexts).items():
        is_in_context = np.zeros(len(contexts.levels if contexts.codes is None else contexts.codes), bool)
        is_in_context[context_rows] = True
        selections = {label: rows[is_in_context[rows]] for label, rows in rows_by_perturbation.items()}
        groups[context] = {label: rows for label, rows in selections.items() if len(rows)}
    return groups


@dataclass(frozen=True)
class Screen:
    """A validated matrix of counts, with the rows of each context and perturbation."""

    open_matrix: Callable[[], AbstractContextManager[MatrixReader]]
    groups: dict[str, RowsByLabel]
    gene_names: Sequence[str]
    max_count: int
    nonzero_count: int
    panel_columns: IndexArray | None = None  # None if the columns are exactly `gene_names`

    @property
    def perturbations(self) -> list[str]:
        """The sorted labels of all contexts, without the controls."""
        return sorted(set[str]().union(*self.groups.values()) - {CONTROL_LABEL})

    @property
    def cell_count(self) -> int:
        """The number of cells in `groups`."""
        return sum(len(rows) for rows_by_label in self.groups.values() for rows in rows_by_label.values())

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.max_count)

    def read_rows(self, rows: IndexArray) -> CountMatrix:
        """Return the counts of the unique `rows`, in that order."""
        with self.open_matrix() as matrix:
            collector = _CountCollector(matrix.shape, rows, self.panel_columns, self._dtype)
            ReadOptions().accumulate_blocks(matrix, lambda: collector, collector.cell_mask)
        return collector.counts

    def map_groups[R](
        self, function: Callable[[CountMatrix], R], row_groups: Sequence[IndexArray]
    ) -> Iterator[tuple[int, R]]:
        """Apply `function` to the counts of the disjoint `row_groups` in parallel, and yield (index, result) pairs."""
        for batch in self._iter_batches(row_groups):
            yield from zip(batch, self._map_batch(function, [row_groups[index] for index in batch]), strict=True)

    def _map_batch[R](self, function: Callable[[CountMatrix], R], row_groups: list[IndexArray]) -> list[R]:
        counts = self.read_rows(np.concatenate(row_groups))
        return map_in_parallel(function, np.split(counts, np.cumsum([len(rows) for rows in row_groups[:-1]])))

    def _iter_batches(self, row_groups: Sequence[IndexArray]) -> Iterator[list[int]]:
        """Yield indices into `row_groups` in file order, so that a batch covers few blocks."""
        max_row_count = _MAX_BATCH_BYTES // (len(self.gene_names) * self._dtype.itemsize)
        batch: list[int] = []
        row_count = 0
        for index in sorted(range(len(row_groups)), key=lambda index: row_groups[index].min()):
            if batch and (row_count + len(row_groups[index]) > max_row_count or len(batch) == MAX_BATCH_GROUPS):
                yield batch
                batch, row_count = [], 0
            batch.append(index)
            row_count += len(row_groups[index])
        yield batch


class _CountCollector:
    """Copies `rows` and `columns` into a dense integer matrix. It is thread-safe, because blocks are disjoint."""

    def __init__(
        self, shape: tuple[int, int], rows: IndexArray, columns: IndexArray | None, dtype: np.dtype[Any]
    ) -> None:
        self.counts = np.zeros((len(rows), shape[1] if columns is None else len(columns)), dtype)
        self._row_offsets = build_inverse_index(rows, shape[0]) * self.counts.shape[1]
        self._column_indices = None if columns is None else build_inverse_index(columns, shape[1])
        self.cell_mask = self._row_offsets >= 0

    def add_block(self, block: MatrixBlock) -> None:
        block = block.select_cells(self.cell_mask)
        if self._column_indices is None:
            columns = block.minor_indices if block.is_cell_major else block.gene_indices
        else:
            block = block.select_genes(self._column_indices >= 0)
            columns = self._column_indices.take(block.gene_indices)
        if block.is_cell_major:
            flat_indices = np.repeat(self._row_offsets[block.major_slice], np.diff(block.indptr))
        else:
            flat_indices = self._row_offsets.take(block.cell_indices)
        flat_indices += columns
        self.counts.reshape(-1)[flat_indices] = block.values.astype(self.counts.dtype)
