"""Statistics of how a sample's values are distributed over its genes and cells. Development changes them little."""

import math
from typing import NamedTuple

import numpy as np

from vecheck.arrays import (
    MAX_FLOAT32_EXP_INPUT,
    BoolArray,
    Float32Array,
    Float64Array,
    compute_quantile,
    find_run_boundaries,
    sample_stratified_rows,
)
from vecheck.profiling import thresholds
from vecheck.profiling.correlations import ExpressionSample

_MAX_CELL_COUNT = 300  # the statistics pool all values, so more cells only cost time
_MIN_VALUE_COUNT = 500
_MIN_CELL_VALUES = 5
_MIN_GENE_VALUES = 10
_MIN_TESTED_COUNT = 20  # of genes or of cells
_MIN_LEVEL_COUNT = 200  # counts at one library size have fewer, and their counts of 1 are all equal
_MIN_SIZE_FACTOR_SPREAD = 0.25  # counts that are drawn at one depth have under 0.1
_MIN_NOISE_FRACTION = 0.3  # of the undetected values; zero-mean noise makes half of them positive
MAX_DETECTION_GAIN = 1.25  # a shift or a smoothing fills the zeros of a gene, and thus raises its rate by more
_MIN_UNFILLED_FRACTION = 0.25
_LEVEL_DOMINANCE_FACTOR = 5  # over the next most frequent value; no true stage or sound model reaches it


class ValueStats(NamedTuple):
    """Statistics of the distinct cells. An unmeasurable statistic is NaN."""

    gene_effect: float  # the fraction of the variance of a cell's detected values that their genes explain
    gene_saturation: float  # the median fraction of a gene's detected values that repeat its maximum
    median_peak_ratio: float  # of a cell's linear maximum to its linear minimum, which is its highest count
    high_peak_ratio: float  # the 98th percentile of that ratio
    size_factor_spread: float  # the standard deviation of the log of the cells' linear minima
    noise_level: float  # the mean of the positive values below the detection limit; NaN if they are few
    noise_structure: float  # the fraction of the variance of their occurrence that genes or cells explain
    residual_spread: float  # the standard deviation of the median gene's non-zero values, apart from their cell
    subcount_fraction: float  # the median fraction of those values that are below the detection limit
    modal_value: float  # the most frequent value above the level of noise
    modal_fraction: float  # its fraction of those values, or 0 unless it is far more frequent than any other

    @property
    def has_variable_depth(self) -> bool:
        """Whether the value of one count differs between the cells, as it does unless they have one library size."""
        return self.size_factor_spread > _MIN_SIZE_FACTOR_SPREAD


@np.errstate(all="ignore")
def measure_values(
    sample: ExpressionSample,
    cell_mask: BoolArray,
    detection_limit: float,
    stage_rates: Float64Array,
) -> ValueStats:
    """Measure some of the cells of `sample` in `cell_mask`. `stage_rates` are the stage's non-zero rates."""
    cell_indices = np.flatnonzero(cell_mask)
    cell_indices = cell_indices[sample_stratified_rows(len(cell_indices), _MAX_CELL_COUNT)]
    values = sample.rows[cell_indices].clip(0, MAX_FLOAT32_EXP_INPUT)
    is_detected = values > detection_limit
    is_tested = np.count_nonzero(is_detected, axis=1) >= _MIN_CELL_VALUES
    if np.count_nonzero(is_tested) < _MIN_TESTED_COUNT or np.count_nonzero(is_detected) < _MIN_VALUE_COUNT:
        return ValueStats(*[math.nan] * len(ValueStats._fields))
    minima: Float32Array = np.where(is_detected, values, np.inf).min(axis=1).compress(is_tested)
    maxima: Float32Array = values.max(axis=1).compress(is_tested)
    linear_minima = np.expm1(minima, dtype=np.float64)
    peak_ratios = np.expm1(maxima) / linear_minima
    noise_level, noise_structure = _measure_noise(values, ~is_detected)
    is_unfilled = sample.nonzero_counts <= MAX_DETECTION_GAIN * len(sample.rows) * stage_rates
    residual_spread, subcount_fraction = _measure_residuals(values, is_unfilled, detection_limit)
    modal_value, modal_fraction = _find_dominant_value(values)
    return ValueStats(
        gene_effect=_compute_column_effect(_center_rows(values, is_detected), is_detected),
        gene_saturation=_compute_gene_saturation(values, is_detected),
        median_peak_ratio=compute_quantile(peak_ratios, 0.5),
        high_peak_ratio=compute_quantile(peak_ratios, 0.98),
        size_factor_spread=float(np.log(linear_minima).std()),
        noise_level=noise_level,
        noise_structure=noise_structure,
        residual_spread=residual_spread,
        subcount_fraction=subcount_fraction,
        modal_value=modal_value,
        modal_fraction=modal_fraction,
    )


def _measure_residuals(values: Float32Array, is_unfilled: BoolArray, detection_limit: float) -> tuple[float, float]:
    """Return `residual_spread` and `subcount_fraction`, or NaN if the zeros of many genes were filled.

    A factor on a gene or on a cell does not change the spread. The medians ignore a shift of a few genes in some cells.
    """
    is_used = values > thresholds.MAX_NOISE_LEVEL
    counts = np.count_nonzero(is_used, axis=0)
    is_tested = is_unfilled & (counts >= _MIN_GENE_VALUES)
    if np.count_nonzero(is_tested) < _MIN_TESTED_COUNT or is_unfilled.mean() < _MIN_UNFILLED_FRACTION:
        return math.nan, math.nan
    values, is_used = values.compress(is_tested, axis=1), is_used.compress(is_tested, axis=1)
    counts = counts.compress(is_tested)
    residuals = _center_rows(_center_rows(values.T, is_used.T).T, is_used)
    variances = np.einsum("ij,ij->j", residuals, residuals) / (counts - 1)
    subcount_fractions = np.count_nonzero(is_used & (values < detection_limit), axis=0) / counts
    return math.sqrt(compute_quantile(variances, 0.5)), compute_quantile(subcount_fractions, 0.5)


def _find_dominant_value(values: Float32Array) -> tuple[float, float]:
    """Return `modal_value` and `modal_fraction`."""
    sorted_values = np.sort(values[values > thresholds.MAX_NOISE_LEVEL])
    boundaries = find_run_boundaries(sorted_values)
    level_sizes = np.diff(boundaries)
    if len(level_sizes) < _MIN_LEVEL_COUNT:
        return math.nan, math.nan
    second_size, largest_size = np.partition(level_sizes, -2)[-2:].tolist()
    is_dominant = largest_size > _LEVEL_DOMINANCE_FACTOR * second_size
    return float(sorted_values[boundaries[level_sizes.argmax()]]), is_dominant * largest_size / len(sorted_values)


def _center_rows(values: Float32Array, mask: BoolArray) -> Float32Array:
    """Subtract each row's mean over `mask`, and set the entries outside `mask` to 0."""
    centered: Float32Array = values * mask
    counts = np.maximum(np.count_nonzero(mask, axis=1), 1)
    means = (centered.sum(axis=1) / counts).astype(np.float32)
    centered -= means[:, None]
    centered *= mask
    return centered


def _compute_column_effect(centered: Float32Array, mask: BoolArray) -> float:
    """Return the fraction of the variance of `centered` over `mask` that its columns explain, in excess of chance."""
    counts = np.count_nonzero(mask, axis=0)
    column_sums = centered.sum(axis=0, dtype=np.float64)
    between_sum = float(np.sum(column_sums**2 / np.maximum(counts, 1)))
    total_sum = float(np.einsum("ij,ij->i", centered, centered).sum(dtype=np.float64))
    value_count = int(counts.sum())
    chance_level = int(np.count_nonzero(counts)) / value_count
    if total_sum < 1e-6 * value_count or chance_level == 1:
        return math.nan
    return (between_sum / total_sum - chance_level) / (1 - chance_level)


def _compute_gene_saturation(values: Float32Array, is_detected: BoolArray) -> float:
    counts = np.count_nonzero(is_detected, axis=0)
    is_tested = counts >= _MIN_GENE_VALUES
    if np.count_nonzero(is_tested) < _MIN_TESTED_COUNT:
        return math.nan
    repeat_counts = np.count_nonzero(values == values.max(axis=0), axis=0) - 1
    return compute_quantile((repeat_counts / counts).compress(is_tested), 0.5)


def _measure_noise(values: Float32Array, is_undetected: BoolArray) -> tuple[float, float]:
    """Return the level and the structure of the positive undetected values. A smooth model's follow genes and cells."""
    is_noise = is_undetected & (values > 0)
    noise_count = int(np.count_nonzero(is_noise))
    if noise_count < max(_MIN_VALUE_COUNT, _MIN_NOISE_FRACTION * int(np.count_nonzero(is_undetected))):
        return math.nan, math.nan
    indicators = is_noise.astype(np.float32)
    gene_effect = _compute_column_effect(_center_rows(indicators, is_undetected), is_undetected)
    cell_effect = _compute_column_effect(_center_rows(indicators.T, is_undetected.T), is_undetected.T)
    level = float(np.einsum("ij,ij->i", values, indicators).sum(dtype=np.float64)) / noise_count
    return level, gene_effect + cell_effect
