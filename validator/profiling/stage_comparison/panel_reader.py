"""Read a matrix as log-normalized panel genes: the moments of all genes, and the values of selected features."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    IndexArray,
    build_inverse_index,
    compute_fast_expm1,
    sample_stratified_rows,
    take_unchecked,
)
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import BlockAccumulator, BlockSum, ReadOptions
from vecheck.profiling.gene_stats import GeneMoments, accumulate_moments
from vecheck.profiling.matrix_scan import HashArray, hash_entries


class PanelSample(NamedTuple):
    """A stratified sample of cells."""

    cell_indices: IndexArray
    gene_moments: GeneMoments  # of every panel gene
    rows: Float32Array  # (cells, requested features)
    detected_gene_counts: Float64Array  # the non-zero values of each cell, over the panel


class _Submatrix(NamedTuple):
    """A dense output array and the index maps into it. Threads can share it, because blocks are disjoint."""

    values: Float32Array
    row_by_cell: IndexArray  # -1 for a cell that is not selected
    feature_by_column: IndexArray  # -1 for a matrix column that is not selected
    cell_mask: BoolArray  # the selected cells
    column_mask: BoolArray  # the selected matrix columns

    def write_entries(self, block: MatrixBlock, entry_values: Float32Array) -> None:
        """Write one of `entry_values` for each entry of `block`, which must have only selected cells and columns."""
        rows = take_unchecked(self.row_by_cell, block.cell_indices)
        features = take_unchecked(self.feature_by_column, block.gene_indices)
        self.values.ravel()[rows * self.values.shape[1] + features] = entry_values


@dataclass
class PanelReader:
    """A view of `matrix` as log-normalized values of the panel's genes. Feature indices refer to the panel."""

    matrix: MatrixReader
    read_options: ReadOptions
    panel_columns: IndexArray | None = None  # None if the columns are exactly the panel
    has_counts: bool = False
    normalization_factors: Float32Array | None = None  # per cell, applied to the linear values before log1p

    def __post_init__(self) -> None:
        self.cell_count, column_count = self.matrix.shape
        panel_columns = np.arange(column_count) if self.panel_columns is None else self.panel_columns
        self.gene_count = len(panel_columns)
        self._gene_by_column = build_inverse_index(panel_columns, column_count)
        self.panel_mask: BoolArray = self._gene_by_column >= 0

    def set_normalization(self, target_sum: float, cell_totals: Float64Array | None = None) -> None:
        """Normalize each cell to `target_sum`. `cell_totals` are sums over the panel; if None, they cost one pass."""
        if cell_totals is None:
            totals = BlockSum(self.cell_count, np.float64, self._add_panel_totals)
            cell_totals = self.read_options.sum_blocks(self.matrix, totals)
        self.normalization_factors = (target_sum / np.maximum(cell_totals, 1e-20)).astype(np.float32)

    def _add_panel_totals(self, totals: Float64Array, block: MatrixBlock) -> None:
        is_in_panel = take_unchecked(self.panel_mask, block.gene_indices)
        block.accumulate_cell_sums(totals, self.to_linear_values(block.values) * is_in_panel)

    def to_linear_values(self, values: Float32Array) -> Float32Array:
        """Invert log1p, unless the matrix contains counts."""
        return values if self.has_counts else compute_fast_expm1(values)

    def get_normalized_values(self, block: MatrixBlock) -> Float32Array:
        """Return the log-normalized values of `block`. Without normalization factors, these are the stored values."""
        if self.normalization_factors is None:
            return block.values
        factors = take_unchecked(self.normalization_factors, block.cell_indices)
        normalized_values: Float32Array = np.log1p(self.to_linear_values(block.values) * factors)
        return normalized_values

    def map_genes_to_columns(self, gene_values: NDArray[Any], fill_value: object) -> NDArray[Any]:
        """Reindex `gene_values` from panel genes to matrix columns, with `fill_value` outside the panel."""
        padded_values = np.append(gene_values, np.array([fill_value], gene_values.dtype))
        column_values: NDArray[Any] = padded_values[self._gene_by_column]
        return column_values

    def sample_cells(self, sample_size: int, feature_indices: IndexArray) -> PanelSample:
        """Read up to `sample_size` cells: the moments of every panel gene, and the values of `feature_indices`."""
        return CellSampler(self, sample_size, feature_indices).read_sample()

    def read_genes(self, feature_indices: IndexArray) -> Float32Array:
        """Return the values of `feature_indices` in all cells, with the shape (cells, features)."""
        return self.read_rows_and_hashes(feature_indices, np.arange(self.cell_count), compute_hashes=False)[0]

    def read_rows_and_hashes(
        self, feature_indices: IndexArray, cell_indices: IndexArray, *, compute_hashes: bool = True
    ) -> tuple[Float32Array, HashArray]:
        """Return the values of `feature_indices` in `cell_indices`, and a hash of those features for every cell."""
        output = self.allocate_submatrix(cell_indices, feature_indices)
        accumulators = self.read_options.accumulate_blocks(
            self.matrix,
            lambda: _FeatureAccumulator(self, output, compute_hashes=compute_hashes),
            gene_mask=output.column_mask,
        )
        return output.values, np.sum([accumulator.hashes for accumulator in accumulators], axis=0, dtype=np.uint64)

    def allocate_submatrix(self, cell_indices: IndexArray, feature_indices: IndexArray) -> _Submatrix:
        """Allocate the zeroed output for `cell_indices` × `feature_indices`."""
        values = np.zeros((len(cell_indices), len(feature_indices)), np.float32)
        row_by_cell = build_inverse_index(cell_indices, self.cell_count)
        feature_by_column = self.map_genes_to_columns(build_inverse_index(feature_indices, self.gene_count), -1)
        return _Submatrix(values, row_by_cell, feature_by_column, row_by_cell >= 0, feature_by_column >= 0)


class CellSampler:
    """Collects a `PanelSample`, in a pass of its own or in one that another caller makes over the whole matrix."""

    def __init__(self, reader: PanelReader, sample_size: int, feature_indices: IndexArray) -> None:
        self.reader = reader
        self.feature_indices = feature_indices
        self._cell_indices = sample_stratified_rows(reader.cell_count, sample_size)
        self._output = reader.allocate_submatrix(self._cell_indices, feature_indices)
        self._accumulators: list[_SampleAccumulator] = []

    def create_accumulator(self) -> BlockAccumulator:
        """Return the accumulator of one thread. Together, the accumulators must receive every block once."""
        self._accumulators.append(_SampleAccumulator(self.reader, self._output))
        return self._accumulators[-1]

    def read_sample(self) -> PanelSample:
        """Return the sample. The matrix is read only if no accumulator has been created."""
        reader = self.reader
        if not self._accumulators:
            reader.read_options.accumulate_blocks(reader.matrix, self.create_accumulator, self._output.cell_mask)
        sums = np.sum([accumulator.sums for accumulator in self._accumulators], axis=0)
        panel_sums = sums if reader.panel_columns is None else sums[:, reader.panel_columns]
        moments = GeneMoments.from_sums(panel_sums, len(self._cell_indices))
        detected_counts = np.sum([accumulator.detected_gene_counts for accumulator in self._accumulators], axis=0)
        return PanelSample(self._cell_indices, moments, self._output.values, detected_counts[self._cell_indices])


class _SampleAccumulator:
    """Fills `output`, sums the moments of all columns over the selected cells, and counts their detected genes."""

    def __init__(self, reader: PanelReader, output: _Submatrix) -> None:
        self._reader = reader
        self._output = output
        self.sums = np.zeros((3, len(output.feature_by_column)))
        self.detected_gene_counts = np.zeros(reader.cell_count)

    def add_block(self, block: MatrixBlock) -> None:
        block = block.select_cells(self._output.cell_mask)
        values = self._reader.get_normalized_values(block)
        accumulate_moments(self.sums, block, values)
        is_detected = values != 0
        if self._reader.panel_columns is not None:
            is_detected &= take_unchecked(self._reader.panel_mask, block.gene_indices)
        block.accumulate_cell_sums(self.detected_gene_counts, is_detected)
        entries = block.find_gene_entries(self._output.column_mask)
        self._output.write_entries(block.select_entries(entries), take_unchecked(values, entries))


class _FeatureAccumulator:
    """Fills `output`, and optionally hashes the selected features of all cells."""

    def __init__(self, reader: PanelReader, output: _Submatrix, *, compute_hashes: bool) -> None:
        self._reader = reader
        self._output = output
        self.hashes = np.zeros(reader.cell_count if compute_hashes else 0, np.uint64)

    def add_block(self, block: MatrixBlock) -> None:
        block = block.select_genes(self._output.column_mask)
        values = self._reader.get_normalized_values(block)
        if len(self.hashes):
            features = take_unchecked(self._output.feature_by_column, block.gene_indices)
            np.add.at(self.hashes, block.cell_indices, hash_entries(features, values))
        entries = block.find_cell_entries(self._output.cell_mask)
        self._output.write_entries(block.select_entries(entries), take_unchecked(values, entries))
