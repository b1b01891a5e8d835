"""Load the cells of a validated source into memory, through the same reader that validated it."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, IndexArray, build_inverse_index, take_unchecked
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.copies import DenseCopy, SparseCopy, write_dense_entries
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.plugin_scoring import load_annotations
from vecheck.pipeline.sources import ValidatedSource
from vecheck.profiling.matrix_scan import scan_matrix
from vecheck.scoring.annotations import CellAnnotations
from vecheck.scoring.dataset import (
    CellDataset,
    ExpressionMatrix,
    is_dense_preferred,
    is_sparse,
    log_normalize,
    select_columns,
)
from vecheck.scoring.sampling import sort_rows_canonically
from vecheck.threads import import_module_with_lock, map_in_parallel


def load_dataset(source: ValidatedSource, rows: IndexArray | None = None) -> CellDataset:
    """Load the log-normalized panel genes of `rows`, in that order. `rows` must be unique; None selects all."""
    return _load_arrays(source, rows).build_dataset()


def load_subsamples(
    source: ValidatedSource, row_samples: list[IndexArray], *, should_sort: bool = False
) -> list[CellDataset]:
    """Load one dataset for each sorted array of `row_samples`, in one pass. Equal arrays share a dataset.

    If `should_sort` is set, the cells of each dataset are in canonical order.
    """
    distinct_samples = {rows.tobytes(): rows for rows in row_samples}
    datasets = _load_row_samples(source, list(distinct_samples.values()))
    if should_sort:  # only now, when the union of the samples has been freed
        datasets = map_in_parallel(sort_rows_canonically, datasets)
    datasets_by_rows = dict(zip(distinct_samples, datasets, strict=True))
    return [datasets_by_rows[rows.tobytes()] for rows in row_samples]


def _load_row_samples(source: ValidatedSource, row_samples: list[IndexArray]) -> list[CellDataset]:
    all_rows = np.flatnonzero(np.bincount(np.concatenate(row_samples), minlength=1))
    arrays = _load_arrays(source, all_rows)

    def build_sample(rows: IndexArray) -> CellDataset:
        sample = arrays if len(rows) == len(all_rows) else arrays.select_rows(all_rows.searchsorted(rows))
        return sample.build_dataset()

    return map_in_parallel(build_sample, row_samples)


def load_panel_matrix(source: ValidatedSource, rows: IndexArray, layer: str | None = None) -> ExpressionMatrix:
    """Load the panel genes of `rows` from X or from `layer`, without normalization."""
    with source.validation_result.reopen_document() as document:
        matrix = document.get_x_matrix() if layer is None else document.get_layer(layer)
        assert matrix
        nonzero_count = scan_matrix(matrix, ReadOptions(), 1, expects_counts=True).nonzero_count
        return CellDataset(_read_matrix(source, matrix, nonzero_count, rows)[0]).x


class _DatasetArrays(NamedTuple):
    """The arguments of `CellDataset`, with X in its stored layout."""

    x: ExpressionMatrix
    coordinates: Float32Array | None
    labels: NDArray[Any] | None
    embryo_ids: NDArray[Any] | None
    is_gene_major: bool
    annotations: CellAnnotations | None

    def select_rows(self, rows: IndexArray) -> _DatasetArrays:
        x, coordinates, labels, embryo_ids = (None if array is None else array[rows] for array in self[:4])
        annotations = self.annotations and self.annotations.select_rows(rows)
        return _DatasetArrays(x, coordinates, labels, embryo_ids, self.is_gene_major, annotations)

    def build_dataset(self) -> CellDataset:
        return CellDataset(*self[:-1], annotations=self.annotations)


def _load_arrays(source: ValidatedSource, rows: IndexArray | None) -> _DatasetArrays:
    profile = source.validation_result.file_profile
    x, is_gene_major = _load_normalized_x(source, rows)
    row_selection = slice(None) if rows is None else rows
    coordinates = None if profile.coordinates is None else profile.coordinates[row_selection]
    labels, embryo_ids = (
        None if column is None else column.to_strings(row_selection)
        for column in (profile.scoring_columns.labels, profile.scoring_columns.embryo_ids)
    )
    annotations = load_annotations(source)
    annotations = annotations and annotations.select_rows(rows)
    return _DatasetArrays(x, coordinates, labels, embryo_ids, is_gene_major, annotations)


def _load_normalized_x(source: ValidatedSource, rows: IndexArray | None) -> tuple[ExpressionMatrix, bool]:
    """Return X, and whether it is stored gene-major. An in-memory X that needs no change is not copied."""
    result = source.validation_result
    expression = result.contract.expression
    has_counts = expression.values == "counts"
    needs_normalization = has_counts or source.needs_normalization
    is_subset = rows is not None or source.panel_columns is not None
    if not (isinstance(result.origin, Path) or needs_normalization or is_subset):
        return result.origin.values, False
    assert result.file_profile.x.scan
    nonzero_count = result.file_profile.x.scan.nonzero_count
    if rows is None and not needs_normalization and (copied := _take_copied_x(source, nonzero_count)):
        return copied
    with result.reopen_x_matrix() as matrix:
        x, is_gene_major = _read_matrix(source, matrix, nonzero_count, rows)
    if needs_normalization:
        x = x.tocsr() if is_sparse(x) else x
        log_normalize(x, expression.target_sum, np.positive if has_counts else np.expm1)
    return x, is_gene_major


def _take_copied_x(source: ValidatedSource, nonzero_count: int) -> tuple[ExpressionMatrix, bool] | None:
    """Return the panel genes of the copy that validation kept, if any, and whether X is stored gene-major.

    The copy gives up its arrays, so that they are freed as soon as the caller converts or reorders them.
    """
    matrix_copy = source.validation_result.file_profile.x.matrix_copy
    if isinstance(matrix_copy, DenseCopy) and matrix_copy.values is not None:
        x = matrix_copy.values
        matrix_copy.values = None
    elif isinstance(matrix_copy, SparseCopy) and matrix_copy.arrays:
        sparse = import_module_with_lock("scipy.sparse")
        x = (sparse.csr_array if matrix_copy.is_cell_major else sparse.csc_array)(matrix_copy.arrays, matrix_copy.shape)
        matrix_copy.arrays = None
        if x.nnz > nonzero_count:
            x.eliminate_zeros()  # in place, which `CellDataset` may not do
    else:
        return None
    return x if source.panel_columns is None else select_columns(x, source.panel_columns), not matrix_copy.is_cell_major


def _read_matrix(
    source: ValidatedSource, matrix: MatrixReader, nonzero_count: int, rows: IndexArray | None
) -> tuple[ExpressionMatrix, bool]:
    """Return the panel genes of `rows`, and whether `matrix` is stored gene-major."""
    builder = _MatrixBuilder(matrix.shape, nonzero_count, rows, source.panel_columns)
    ReadOptions(thread_count=1).accumulate_blocks(matrix, lambda: builder, builder.cell_mask)
    return builder.build_matrix(), not builder.is_cell_major


class _MatrixBuilder:
    """Copies blocks into one dense array or, for large sparse data, appends them to preallocated buffers."""

    def __init__(
        self, shape: tuple[int, int], nonzero_count: int, rows: IndexArray | None, columns: IndexArray | None
    ) -> None:
        # For each axis, the output index of every input index (-1 to drop it), or None for the identity.
        self._index_maps = [
            None if indices is None else build_inverse_index(indices, length).astype(np.int32)
            for indices, length in zip((rows, columns), shape, strict=True)
        ]
        self.cell_mask, self._gene_mask = (
            None if index_map is None else index_map >= 0 for index_map in self._index_maps
        )
        self._shape = (shape[0] if rows is None else len(rows), shape[1] if columns is None else len(columns))
        self._is_dense = is_dense_preferred(self._shape, nonzero_count / max(shape[0] * shape[1], 1))
        # Unwritten pages use no physical memory, so a capacity of nonzero_count is free even for a subset of the rows.
        self._values = np.zeros(self._shape if self._is_dense else nonzero_count, np.float32)
        self._minor_indices = np.empty(0 if self._is_dense else nonzero_count, np.int32)
        self._entry_count = 0
        self._major_indices: list[NDArray[Any]] = []  # one array per block, with one element per non-empty segment
        self._segment_lengths: list[IndexArray] = []
        self.is_cell_major = True

    def add_block(self, block: MatrixBlock) -> None:
        block = self._filter_block(block)
        self.is_cell_major = block.is_cell_major
        major_map, minor_map = self._index_maps if block.is_cell_major else self._index_maps[::-1]
        major_indices = np.r_[block.major_slice]
        major_indices = major_indices if major_map is None else major_map[major_indices]
        minor_indices = block.minor_indices if minor_map is None else take_unchecked(minor_map, block.minor_indices)
        if self._is_dense:
            write_dense_entries(self._values, block, major_indices, minor_indices)
        else:
            self._append_sparse(block, major_indices, minor_indices)

    def _filter_block(self, block: MatrixBlock) -> MatrixBlock:
        """Drop the cells and genes that are not selected, and explicit zeros."""
        if self.cell_mask is not None:
            block = block.select_cells(self.cell_mask)
        if self._gene_mask is not None:
            block = block.select_genes(self._gene_mask)
        is_nonzero = block.values != 0
        return block if is_nonzero.all() else block.select_entries(np.flatnonzero(is_nonzero))

    def _append_sparse(self, block: MatrixBlock, major_indices: NDArray[Any], minor_indices: NDArray[Any]) -> None:
        values, lengths = block.values, np.diff(block.indptr)
        destination = slice(self._entry_count, self._entry_count + len(values))
        self._values[destination] = values
        self._minor_indices[destination] = minor_indices
        self._entry_count = destination.stop
        self._major_indices.append(major_indices[lengths > 0])
        self._segment_lengths.append(lengths[lengths > 0])

    def build_matrix(self) -> ExpressionMatrix:
        if self._is_dense:
            return self._values
        major_size, minor_size = self._shape if self.is_cell_major else self._shape[::-1]
        major_indices = np.concatenate([np.empty(0, np.intp), *self._major_indices])
        lengths = np.concatenate([np.empty(0, np.intp), *self._segment_lengths])
        for buffer in (self._values, self._minor_indices):
            buffer.resize(self._entry_count, refcheck=False)  # in place: scipy would copy a slice of a large array
        x = _build_csr_array(self._values, self._minor_indices, lengths, minor_size)
        if (np.diff(major_indices) < 0).any():  # the chunks of a dense matrix, or the selected indices, are unsorted
            x = x[np.argsort(major_indices, kind="stable")]
        x = _build_csr_array(x.data, x.indices, np.bincount(major_indices, lengths, major_size), minor_size)
        return x if self.is_cell_major else x.T


def _build_csr_array(values: NDArray[Any], indices: NDArray[Any], row_lengths: NDArray[Any], column_count: int) -> Any:
    indptr = np.concatenate([[0], np.cumsum(row_lengths)]).astype(np.int32 if len(values) < 2**31 else np.int64)
    return import_module_with_lock("scipy.sparse").csr_array(
        (values, indices, indptr), (len(row_lengths), column_count)
    )
