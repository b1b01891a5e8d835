"""Patterns in the values of a few complete rows that identify a scale."""

import math

import numpy as np

from vecheck.arrays import Float32Array, Float64Array, IndexArray, compute_median, find_run_boundaries
from vecheck.profiling import thresholds
from vecheck.profiling.normalization.scales import ExpressionScale

_MAX_SAMPLE_VALUES = 100_000
_MAX_FITTED_CELLS = 12
_MAX_COUNT_RATIO = 1e6  # of the highest count of a cell to its lowest
_MAX_ERROR_AMPLIFICATION = math.log(10)  # of the log scales, base 10 amplifies a storage error most


def estimate_storage_precision(rows: Float32Array) -> float:
    """Estimate the relative error that decimal rounding or a narrow dtype causes in a linear value.

    Values too coarse for exact evidence get the tolerance of float32, which they then fail.
    """
    values = rows[rows > 0][:_MAX_SAMPLE_VALUES]
    step_sizes = [10.0**-decimals for decimals in range(1, 6) if _is_rounded(values, decimals)]
    used_bits = int(np.bitwise_or.reduce(values.view(np.uint32), initial=1 << 23))
    step_sizes.append((used_bits & -used_bits) * 2.0**-21)  # the lowest mantissa bit in use, for a value in [4, 8)
    precision = _MAX_ERROR_AMPLIFICATION * max(step_sizes) / 2
    is_usable = thresholds.EXACT_TOTAL_TOLERANCE < precision < 2 * thresholds.TARGET_SUM_TOLERANCE
    return precision if is_usable else thresholds.EXACT_TOTAL_TOLERANCE


def _is_rounded(values: Float32Array, decimals: int) -> bool:
    return np.array_equal(values, values.astype(np.float64).round(decimals).astype(np.float32))


class PositiveEntries:
    """The positive values of a subsample of `rows`, in row-major order."""

    def __init__(self, rows: Float32Array) -> None:
        row_lengths = np.count_nonzero(rows, axis=1)
        stride = 1 + int(row_lengths.sum()) // _MAX_SAMPLE_VALUES
        rows = rows[::stride]
        row_lengths = row_lengths[::stride]
        self.values: Float64Array = rows[rows > 0].astype(np.float64)
        self.density = len(self.values) / max(rows.size, 1)
        self._row_lengths: IndexArray = row_lengths[row_lengths > 0]
        self._row_starts = np.cumsum(self._row_lengths) - self._row_lengths

    def _divide_by_row_minimum(self, values: Float64Array) -> Float64Array:
        ratios: Float64Array = values / np.repeat(np.minimum.reduceat(values, self._row_starts), self._row_lengths)
        return ratios

    def _compute_row_means(self, values: Float64Array) -> Float64Array:
        means: Float64Array = np.add.reduceat(values, self._row_starts) / self._row_lengths
        return means

    def has_single_counts(self) -> bool:
        """Return whether many values, but not all, equal their row minimum, as in measured cells on any scale."""
        minimum_count = int(np.count_nonzero(self._divide_by_row_minimum(self.values) == 1))
        return (
            minimum_count > thresholds.MIN_SINGLE_COUNT_FRACTION * len(self.values)
            and len(self.values) - minimum_count >= thresholds.MIN_SIGNIFICANT_COUNT
        )

    def has_integer_multiples(self, scale: ExpressionScale, precision: float) -> bool:
        """Return whether the linear values under `scale` are integer multiples of their row minimum.

        This is true of a measured cell under the correct scale, regardless of its total.
        """
        ratios = self._divide_by_row_minimum(scale.inverse_transform(self.values))
        # A zero that was standardized and restored can be a multiple of the machine epsilon, which is no count.
        is_countable = np.maximum.reduceat(ratios, self._row_starts) < _MAX_COUNT_RATIO
        ratios = ratios[np.repeat(is_countable, self._row_lengths)]
        # Smaller ratios are 1 up to rounding, and larger ones have too much rounding error.
        ratios = ratios[(ratios > 1 + thresholds.EXACT_TOTAL_TOLERANCE) & (ratios < 5.5)]
        is_integer = (ratios > 1.5) & (np.abs(ratios / np.rint(ratios) - 1) < 4 * precision)
        multiples = set(np.rint(ratios[is_integer]).tolist())
        # At a coarse precision, a single multiple can match by chance.
        has_enough_multiples = 2 in multiples and (len(multiples) > 1 or precision == thresholds.EXACT_TOTAL_TOLERANCE)
        return (
            has_enough_multiples
            and len(ratios) >= thresholds.MIN_SIGNIFICANT_COUNT
            and bool(is_integer.mean() >= thresholds.MIN_INTEGER_MULTIPLE_FRACTION)
        )

    def has_near_integer_counts(self, scale: ExpressionScale) -> bool:
        """Return whether the linear values are noisy counts: decreasing modes at 1, 2 and 3, with little between."""
        linear_values = scale.inverse_transform(self.values)
        linear_values = linear_values[linear_values > 0.3]

        def count_near(center: int, tolerance: float) -> int:
            return int(np.count_nonzero(np.abs(linear_values - center) < tolerance))

        one_count = count_near(1, thresholds.NEAR_INTEGER_TOLERANCE)
        two_count = count_near(2, thresholds.NEAR_INTEGER_TOLERANCE)
        if not one_count > two_count >= max(count_near(3, 0.5), thresholds.MIN_SIGNIFICANT_COUNT):
            return False
        if one_count < thresholds.MIN_SINGLE_COUNT_FRACTION * len(self.values):
            return False
        small_value_count = int(np.count_nonzero(linear_values < 2.5))
        return one_count + two_count >= thresholds.MIN_NEAR_INTEGER_FRACTION * small_value_count

    def compute_moment_ratio(self) -> float:
        """Return the rows' median of sum(x) * sum(x^3) / sum(x^2)^2. It is 1 for equal values, and near 1 for logs."""
        first, second, third = (self._compute_row_means(self.values**power) for power in (1, 2, 3))
        return compute_median(first * third / second**2)

    def has_averaging_pattern(self) -> bool:
        """Return whether the rows resemble averaged cells or decoder output. In log space, both lower the total."""
        linear_values = np.expm1(np.minimum(self.values, 80))
        dispersions = np.log(self._compute_row_means(linear_values)) - self._compute_row_means(np.log(linear_values))
        return (
            self.density > thresholds.MIN_AVERAGED_DENSITY
            or compute_median(dispersions) > thresholds.MIN_AVERAGED_DISPERSION
        )


def has_log_ratios(rows: Float32Array, scale: ExpressionScale) -> bool:
    """Return whether the linear values under `scale` are logs of measured counts, times a factor for each cell.

    A cell's three smallest linear values are then proportional to log1p(u), log1p(2u) and log1p(3u), for some u.
    """
    units = np.geomspace(0.1, 1e4, 200)[::-1]
    second_ratios, third_ratios = (np.log1p(count * units) / np.log1p(units) for count in (2, 3))
    fit_results = []
    for row in rows[:: 1 + len(rows) // _MAX_FITTED_CELLS]:
        sorted_values = np.sort(row[row > 0])
        levels = scale.inverse_transform(sorted_values[find_run_boundaries(sorted_values)[:-1][:3]].astype(np.float64))
        if len(levels) == 3:
            expected_ratio = np.interp(levels[1] / levels[0], second_ratios, third_ratios, left=np.nan, right=np.nan)
            fit_results.append(abs(expected_ratio * levels[0] / levels[2] - 1) < 10 * thresholds.EXACT_TOTAL_TOLERANCE)
    return sum(fit_results) >= max(thresholds.MIN_AGREEING_CELLS, len(fit_results) / 2)
