"""The candidate scales of X, their inverse transforms, and the per-cell sums that distinguish them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import MAX_FLOAT32_EXP_INPUT, BoolArray, Float32Array, Float64Array
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.profiling.matrix_scan import MatrixScan, zero_invalid_values

type InverseTransform = Callable[[NDArray[Any]], NDArray[Any]]

MAX_CELL_TOTAL = 1e9  # no cell has more counts or a larger target sum, and values that overflow are all equal
_VALUES_PER_BLOCK = 1 << 18


class ExpressionScale(NamedTuple):
    """A transform that may have produced X, and the rule that reports it."""

    rule_code: str
    description: str
    inverse_transform: InverseTransform  # from stored values to linear values
    inverse_script: str  # the same as a numpy expression, with {0} for the stored values


def _make_inverse_log1p(base: float) -> InverseTransform:
    def invert_log(values: NDArray[Any]) -> NDArray[Any]:
        exponents = values * math.log(base)
        exponents = np.minimum(exponents, MAX_FLOAT32_EXP_INPUT)
        linear_values: NDArray[Any] = np.exp(exponents)
        linear_values -= 1
        return linear_values

    return invert_log


_invert_log1p = _make_inverse_log1p(math.e)


def _invert_double_log1p(values: NDArray[Any]) -> NDArray[Any]:
    return _invert_log1p(_invert_log1p(values))


def _apply_identity(values: NDArray[Any]) -> NDArray[Any]:
    return values


_INVERSE_LOG1P_SCRIPT = "np.expm1({0})"
_INVERSE_LOG2_SCRIPT = "np.expm1({0} * np.log(2))"

LOG1P_SCALE = ExpressionScale("scale-total", "normalised to another library size", _invert_log1p, _INVERSE_LOG1P_SCRIPT)
RAW_COUNTS_SCALE = ExpressionScale("scale-counts", "raw counts", _apply_identity, "{0}")
LINEAR_SCALE = ExpressionScale("scale-unlogged", "normalised but not logged", _apply_identity, "{0}")
DOUBLE_LOG_SCALE = ExpressionScale("scale-double-log", "logged twice", _invert_double_log1p, "np.expm1(np.expm1({0}))")
# The factor of each cell is unknown, so these two scales are never inverted.
RESCALED_LOG_SCALE = ExpressionScale("scale-rescaled-log", "logs that were normalised again", _apply_identity, "{0}")
LINEAR_OR_RESCALED_LOG_SCALE = ExpressionScale("scale-total", "normalised as its last step", _apply_identity, "{0}")

# Their inverses give integers. The order matters: the log of an integer is rarely an integer, but a power of 2 is.
COUNT_SCALES = (
    RAW_COUNTS_SCALE,
    ExpressionScale("scale-unnormalised", "log1p of raw counts", _invert_log1p, _INVERSE_LOG1P_SCRIPT),
    ExpressionScale("scale-unnormalised", "log2 of raw counts", _make_inverse_log1p(2), _INVERSE_LOG2_SCRIPT),
)
# Their inverses give cells with equal totals.
NORMALIZED_SCALES = (
    LOG1P_SCALE,
    LINEAR_SCALE,
    ExpressionScale("scale-log-base", "in log base 2", _make_inverse_log1p(2), _INVERSE_LOG2_SCRIPT),
    ExpressionScale("scale-log-base", "in log base 10", _make_inverse_log1p(10), "np.expm1({0} * np.log(10))"),
    DOUBLE_LOG_SCALE,
    ExpressionScale("scale-square-root", "square roots of normalised counts", np.square, "abs({0}) ** 2"),
)


class ScaleStats:
    """Per cell, the total under each normalized scale, and the integer and non-integer counts under each count scale.

    `cell_totals` are the totals under `LOG1P_SCALE`, from the scan. `precision` is the relative storage error.
    """

    def __init__(self, cell_totals: Float64Array, scales: Sequence[ExpressionScale], precision: float) -> None:
        cell_count = len(cell_totals)
        self.precision = precision
        self._summed_scales = [scale for scale in scales if scale not in COUNT_SCALES and scale is not LOG1P_SCALE]
        self.totals_by_scale = {LOG1P_SCALE: cell_totals}
        self.totals_by_scale |= {scale: np.zeros(cell_count) for scale in self._summed_scales}
        self.integer_counts = {scale: np.zeros(cell_count, np.int32) for scale in scales if scale in COUNT_SCALES}
        self.non_integer_counts = {scale: np.zeros(cell_count, np.int32) for scale in self.integer_counts}

    @classmethod
    def from_rows(
        cls, rows: Float32Array, cell_totals: Float64Array, scales: Sequence[ExpressionScale], precision: float
    ) -> Self:
        """Compute the statistics of the dense array `rows` (cells, genes)."""
        stats = cls(cell_totals, scales, precision)
        rows_per_block = max(1, _VALUES_PER_BLOCK // rows.shape[1])
        for start in range(0, len(rows), rows_per_block):
            stats.add_block(MatrixBlock.from_dense(rows[start : start + rows_per_block], start))
        return stats

    def add_block(self, block: MatrixBlock) -> None:
        """Accumulate the entries of `block` under every scale, treating invalid values as zero."""
        if not len(block.values):
            return
        is_valid = block.values.min() >= 0 and block.values.max() < np.inf
        values = block.values if is_valid else zero_invalid_values(block.values)
        for scale in self._summed_scales:
            block.accumulate_cell_sums(self.totals_by_scale[scale], scale.inverse_transform(values))
        for scale in self.integer_counts:
            self._count_integers(block, scale, scale.inverse_transform(values))

    def _count_integers(self, block: MatrixBlock, scale: ExpressionScale, linear_values: Float32Array) -> None:
        if scale is RAW_COUNTS_SCALE:  # released counts include multiples of 0.5
            is_non_integer = np.rint(linear_values * 2) != linear_values * 2
            is_informative = linear_values > 0
        else:
            tolerance = self.precision * (1 + linear_values)
            is_non_integer = np.abs(linear_values - np.rint(linear_values)) > tolerance
            is_non_integer |= linear_values > MAX_CELL_TOTAL
            is_informative = (linear_values > 0.5) & (tolerance < 0.1)  # any large value is an integer within tolerance
        block.accumulate_cell_sums(self.integer_counts[scale], is_informative)
        if is_non_integer.any():
            block.accumulate_cell_sums(self.non_integer_counts[scale], is_non_integer)

    def merge_stats(self, other: ScaleStats) -> None:
        """Add the sums that another thread accumulated."""
        for scale in self._summed_scales:
            self.totals_by_scale[scale] += other.totals_by_scale[scale]
        for scale in self.integer_counts:
            self.integer_counts[scale] += other.integer_counts[scale]
            self.non_integer_counts[scale] += other.non_integer_counts[scale]

    def find_integer_cells(self, scale: ExpressionScale) -> BoolArray:
        """Return the mask of cells that have informative values, and only integers, under the count scale `scale`."""
        return (self.integer_counts[scale] > 0) & (self.non_integer_counts[scale] == 0)


def compute_scale_stats(
    matrix: MatrixReader, scan: MatrixScan, read_options: ReadOptions, scales: list[ExpressionScale], precision: float
) -> ScaleStats:
    """Accumulate the statistics of `scales` over all cells. `matrix` is not read if `scales` is empty."""
    if not scales:
        return ScaleStats(scan.cell_totals, scales, precision)
    stats, *partial_stats = read_options.accumulate_blocks(
        matrix, lambda: ScaleStats(scan.cell_totals, scales, precision)
    )
    for thread_stats in partial_stats:
        stats.merge_stats(thread_stats)
    return stats
