"""The single pass over a matrix, and the layout-independent hash of its entries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import (
    MAX_FLOAT32_EXP_INPUT,
    BoolArray,
    Float32Array,
    Float64Array,
    IndexArray,
    compute_fast_expm1,
    sample_stratified_rows,
)
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import BlockAccumulator, BlockSum, ReadOptions
from vecheck.profiling import thresholds
from vecheck.schemas.text import MAX_EXAMPLES

type HashArray = NDArray[np.uint64]

_MAX_SAMPLE_VALUES = 1_300_000
_MAX_SAMPLE_CELLS = 400


def scan_matrix(
    matrix: MatrixReader,
    read_options: ReadOptions,
    target_sum: float,
    *,
    expects_counts: bool = False,
    observer_factories: Sequence[Callable[[], BlockAccumulator]] = (),
) -> MatrixScan:
    """Read every value of `matrix` once. Values are treated as log1p unless `expects_counts` is set.

    The accumulators of `observer_factories` receive the same blocks, which saves them a pass.
    """
    cell_count, gene_count = matrix.shape
    sample_size = min(_MAX_SAMPLE_CELLS, max(2, _MAX_SAMPLE_VALUES // max(gene_count, 1)))
    sample = DenseRowCollector(matrix.shape, sample_stratified_rows(cell_count, sample_size))
    extreme_threshold = min(float(np.log1p(thresholds.EXTREME_VALUE_TOTAL_RATIO * target_sum)), MAX_FLOAT32_EXP_INPUT)

    def create_scan() -> MatrixScan:
        cell_totals = np.zeros(cell_count)
        invalid_value_counts = np.zeros(cell_count, np.int32)
        return MatrixScan(matrix.shape, sample, cell_totals, invalid_value_counts, extreme_threshold, expects_counts)

    scan, *partial_scans = read_options.accumulate_blocks(matrix, create_scan, observer_factories=observer_factories)
    for partial_scan in partial_scans:
        scan.merge_scan(partial_scan)
    if scan.nonzero_count < scan.size:
        scan.min_value = min(0.0, scan.min_value)
        scan.max_value = max(0.0, scan.max_value)
    return scan


@dataclass(eq=False, repr=False)
class FlaggedEntries:
    """The number of entries that meet a condition, and the first `MAX_EXAMPLES` of them as (cell, gene, value)."""

    count: int = 0
    first_entries: list[tuple[int, int, float]] = field(default_factory=list)

    def record_entries(self, block: MatrixBlock, is_flagged: BoolArray) -> None:
        """Record the entries of `block` that `is_flagged` selects. Blocks may arrive in any order."""
        count = int(np.count_nonzero(is_flagged))
        self.count += count
        if not count or self._is_after_examples(block):
            return
        entries = np.flatnonzero(is_flagged)
        if not block.is_cell_major:  # cell indices ascend within a gene, so only its first entries are candidates
            candidates = entries.searchsorted(block.indptr[:-1])[:, None] + np.arange(MAX_EXAMPLES)
            entries = entries[np.unique(candidates.clip(max=count - 1))]
            entries = entries[np.argsort(block.locate_entries(entries)[0], kind="stable")]
        entries = entries[:MAX_EXAMPLES]
        cells, genes = block.locate_entries(entries)
        self._add_examples(list(zip(cells.tolist(), genes.tolist(), block.values[entries].tolist(), strict=True)))

    def merge_entries(self, other: FlaggedEntries) -> None:
        """Add the entries that another thread recorded."""
        self.count += other.count
        self._add_examples(other.first_entries)

    def _is_after_examples(self, block: MatrixBlock) -> bool:
        """Return whether the list of examples is full and every cell of `block` comes after it."""
        is_full = len(self.first_entries) == MAX_EXAMPLES
        return block.is_cell_major and is_full and block.major_start > self.first_entries[-1][0]

    def _add_examples(self, entries: list[tuple[int, int, float]]) -> None:
        self.first_entries = sorted(self.first_entries + entries)[:MAX_EXAMPLES]


class DenseRowCollector:
    """Collects the sorted `cell_indices` as dense rows. It is thread-safe, because blocks are disjoint."""

    def __init__(self, shape: tuple[int, int], cell_indices: IndexArray) -> None:
        self.cell_indices = cell_indices
        self.rows = np.zeros((len(cell_indices), shape[1]), np.float32)
        self.cell_mask = np.zeros(shape[0], bool)
        self.cell_mask[cell_indices] = True

    def add_block(self, block: MatrixBlock) -> None:
        """Copy the entries of the selected cells from `block` into `rows`."""
        entries = block.find_cell_entries(self.cell_mask)
        if len(entries):
            cells, genes = block.locate_entries(entries)
            self.rows[self.cell_indices.searchsorted(cells), genes] = block.values[entries]


@dataclass(eq=False, repr=False)
class MatrixScan:
    """Statistics over all values of a matrix. `sample` has a few complete rows, selected by the shape alone."""

    shape: tuple[int, int]
    sample: DenseRowCollector
    cell_totals: Float64Array  # per cell, the sum of the valid values if they are counts, and otherwise of their expm1
    invalid_value_counts: NDArray[np.int32]  # per cell, the number of negative or non-finite values
    extreme_threshold: float
    expects_counts: bool
    nonzero_count: int = 0
    min_value: float = np.inf
    max_value: float = -np.inf
    positive_sum: float = 0.0  # of the finite values
    negative_sum: float = 0.0
    extreme_excess_sum: float = 0.0  # the sum of max(value - extreme_threshold, 0)
    nonfinite: FlaggedEntries = field(default_factory=FlaggedEntries)
    negative: FlaggedEntries = field(default_factory=FlaggedEntries)
    extreme: FlaggedEntries = field(default_factory=FlaggedEntries)
    fractional: FlaggedEntries = field(default_factory=FlaggedEntries)

    def add_block(self, block: MatrixBlock) -> None:
        """Update every statistic with the entries of `block`."""
        values = block.values
        if not len(values):
            return
        block_min, block_max = _compute_value_range(values)
        self.nonzero_count += len(values) if block_min > 0 else int(np.count_nonzero(values != 0))
        self.sample.add_block(block)
        if not -np.inf < block_min <= block_max < np.inf:
            values = self._exclude_invalid(self.nonfinite, block, values, ~np.isfinite(values))
            block_min, block_max = _compute_value_range(values)
        self.min_value = min(self.min_value, block_min)
        self.max_value = max(self.max_value, block_max)
        if block_min < 0:
            self.negative_sum -= float(np.minimum(values, 0).sum(dtype=np.float64))
            values = self._exclude_invalid(self.negative, block, values, values < 0)
        self.positive_sum += float(np.einsum("i->", values, dtype=np.float64))
        if self.expects_counts:
            block.accumulate_cell_sums(self.cell_totals, values)
            self.fractional.record_entries(block, np.rint(values) != values)
            return
        if block_max > self.extreme_threshold:
            self.extreme.record_entries(block, values > self.extreme_threshold)
            self.extreme_excess_sum += float(np.maximum(values - self.extreme_threshold, 0).sum(dtype=np.float64))
            values = np.minimum(values, MAX_FLOAT32_EXP_INPUT)
        block.accumulate_cell_sums(self.cell_totals, compute_fast_expm1(values))

    def _exclude_invalid(
        self, flagged_entries: FlaggedEntries, block: MatrixBlock, values: Float32Array, is_invalid: BoolArray
    ) -> Float32Array:
        """Record the invalid entries in `flagged_entries`, and return `values` with them set to zero."""
        flagged_entries.record_entries(block, is_invalid)
        block.accumulate_cell_sums(self.invalid_value_counts, is_invalid)
        # An integer multiplication, because np.where is several times slower.
        valid_values: Float32Array = (values.view(np.int32) * ~is_invalid).view(np.float32)
        return valid_values

    def merge_scan(self, other: MatrixScan) -> None:
        """Add the statistics that another thread accumulated."""
        self.cell_totals += other.cell_totals
        self.invalid_value_counts += other.invalid_value_counts
        self.nonzero_count += other.nonzero_count
        self.min_value = min(self.min_value, other.min_value)
        self.max_value = max(self.max_value, other.max_value)
        self.positive_sum += other.positive_sum
        self.negative_sum += other.negative_sum
        self.extreme_excess_sum += other.extreme_excess_sum
        for name in ("nonfinite", "negative", "extreme", "fractional"):
            getattr(self, name).merge_entries(getattr(other, name))

    def has_cell_totals(self, target_sum: float) -> bool:
        """Return whether the total of every non-empty cell is within tolerance of `target_sum`."""
        is_close = np.abs(self.cell_totals - target_sum) < thresholds.TARGET_SUM_TOLERANCE * target_sum
        return bool(((self.cell_totals == 0) | is_close).all())

    @property
    def size(self) -> int:
        """The number of entries, including zeros."""
        return self.shape[0] * self.shape[1]

    @property
    def sanitized_sample(self) -> Float32Array:
        """The sampled rows, with negative and non-finite values set to zero."""
        return self.sample.rows if self.is_finite_nonnegative else zero_invalid_values(self.sample.rows)

    @property
    def is_finite_nonnegative(self) -> bool:
        """Whether no value is NaN, infinite or negative."""
        return not (self.nonfinite.count or self.negative.count)

    @property
    def is_centered(self) -> bool:
        """Whether the negative and the positive values have sums of similar magnitude, as z-scores do."""
        smaller_sum, larger_sum = sorted([self.positive_sum, self.negative_sum])
        return smaller_sum > thresholds.MIN_CENTERED_SUM_RATIO * larger_sum

    @property
    def empty_cell_indices(self) -> IndexArray:
        """The rows whose values are all zero."""
        return np.flatnonzero((self.cell_totals == 0) & (self.invalid_value_counts == 0))


def _compute_value_range(values: Float32Array) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def zero_invalid_values(values: Float32Array) -> Float32Array:
    """Return `values` with the negative and non-finite ones, which separate rules report, set to zero."""
    return np.where(np.isfinite(values) & (values > 0), values, np.float32(0))


def hash_entries(gene_indices: NDArray[np.integer[Any]], values: Float32Array) -> HashArray:
    """Hash each (gene index, value) pair to 64 bits. A zero value hashes to 0.

    A cell's hash is the sum of its entries' hashes, so it is independent of the layout and of the entry order.
    Receipts store digests of these sums, so this function must never change.
    """
    hashes = gene_indices.astype(np.uint64)
    hashes <<= 32
    hashes |= values.view(np.uint32)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # from SplitMix64
        hashes *= multiplier
        hashes ^= hashes >> 31
    hashes *= values != 0
    return hashes


def compute_cell_hashes(
    matrix: MatrixReader, read_options: ReadOptions, cell_mask: BoolArray | None = None
) -> HashArray:
    """Return the sum of `hash_entries` for each cell, in one pass. It is 0 for a cell outside `cell_mask`."""

    def add_hashes(hashes: HashArray, block: MatrixBlock) -> None:
        block = block if cell_mask is None else block.select_cells(cell_mask)
        block.accumulate_cell_sums(hashes, hash_entries(block.gene_indices, block.values))

    return read_options.sum_blocks(matrix, BlockSum(matrix.shape[0], np.uint64, add_hashes), cell_mask)
