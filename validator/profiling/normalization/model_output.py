"""Patterns that a model leaves in a few complete rows. They explain a cell's total without a wrong log base."""

import numpy as np

from vecheck.arrays import MAX_FLOAT32_EXP_INPUT, Float32Array, Float64Array, IndexArray, compute_median
from vecheck.profiling import thresholds
from vecheck.profiling.normalization.patterns import PositiveEntries
from vecheck.profiling.normalization.scales import LOG1P_SCALE

_MAX_PAIRED_CELLS = 200
_MAX_FITTED_VALUES = 200_000
_BISECTION_STEPS = 16
_MIN_NEIGHBOR_VARIANCE_RATIO = 0.6  # 1 for random size factors, and under 0.5 for most averaged logs
_MAX_SLOPE_ERROR = 0.1  # averaged logs have 0.12 or more
_MIN_RELATIVE_CHANGE = 1e-4  # a smaller difference between two cells is rounding error


def has_log_shift(rows: Float32Array) -> bool:
    """Return whether `rows` are natural log1p of measured counts, plus an offset that differs between the genes.

    A positive offset moves a gene's zeros to one minimum. Subtracting it restores the multiples of a single count.
    """
    offsets = rows.min(axis=0)
    is_shifted = (offsets > offsets.min()) & (np.count_nonzero(rows == offsets, axis=0) > len(rows) / 2)
    entries = PositiveEntries(rows[:, is_shifted] - offsets[is_shifted])
    return bool(len(entries.values)) and entries.has_integer_multiples(LOG1P_SCALE, thresholds.EXACT_TOTAL_TOLERANCE)


def _to_linear_values(rows: Float32Array) -> Float32Array:
    linear_values: Float32Array = np.expm1(np.minimum(rows, MAX_FLOAT32_EXP_INPUT))
    return linear_values


def has_constrained_totals(rows: Float32Array) -> bool:
    """Return whether the totals vary much less than a sum of independent genes would, as they do after normalization.

    Cells that are merely similar to each other have similar totals too, but fail this test.
    """
    linear_values = _to_linear_values(rows)
    independent_std = np.sqrt(linear_values.var(axis=0, dtype=np.float64).sum())
    total_std = linear_values.sum(axis=1, dtype=np.float64).std()
    return bool(total_std < thresholds.MAX_CONSTRAINED_TOTAL_STD_RATIO * independent_std)


def has_size_factors(rows: Float32Array) -> bool:
    """Return whether cells of similar composition differ by one factor on all linear values, as expected counts do.

    The factor between two such cells is the ratio of their totals, and it predicts the ratio of their sums of logs.
    The totals of averaged logs depend on a few high genes, so that prediction fails for them.
    """
    rows = rows[:: 1 + len(rows) // _MAX_PAIRED_CELLS]
    if len(rows) < thresholds.MIN_SIGNIFICANT_COUNT:
        return False
    linear_values = _to_linear_values(rows)
    totals = linear_values.sum(axis=1, dtype=np.float64)
    log_sums = rows.sum(axis=1, dtype=np.float64)
    root_fractions = np.sqrt(linear_values / totals[:, None].astype(np.float32))
    similarities = root_fractions @ root_fractions.T  # Bhattacharyya coefficients
    np.fill_diagonal(similarities, -1)
    neighbors = similarities.argmax(axis=1)
    # The derivative of log(log_sums) with respect to the log of a size factor.
    slopes: Float64Array = (linear_values / (1 + linear_values)).sum(axis=1, dtype=np.float64) / log_sums
    predicted = np.log(totals / totals[neighbors]) * (slopes + slopes[neighbors]) / 2
    error = compute_median(np.abs(np.log(log_sums / log_sums[neighbors]) - predicted))
    change = compute_median(np.abs(predicted))
    if not change > _MIN_RELATIVE_CHANGE:
        return False
    return error < thresholds.MAX_SIZE_FACTOR_ERROR_RATIO * change or _has_random_size_factors(linear_values, neighbors)


def _has_random_size_factors(linear_values: Float32Array, neighbors: IndexArray) -> bool:
    """Detect factors that vary too little to predict a single pair of cells, by a regression over all pairs.

    Their totals differ as much between `neighbors` as between any cells, and high and low genes follow them equally.
    """
    gene_means = linear_values.mean(axis=0, dtype=np.float64)
    order = np.argsort(-gene_means)
    cumulative_fractions = (np.cumsum(gene_means[order]) - gene_means[order] / 2) / gene_means.sum()
    gene_groups = np.split(order, cumulative_fractions.searchsorted([0.25, 0.5, 0.75]))
    group_sums = np.stack([linear_values[:, genes].sum(axis=1, dtype=np.float64) for genes in gene_groups])
    log_totals = np.log(group_sums.sum(axis=0))
    changes = log_totals - log_totals[neighbors]
    log_group_sums = np.log(group_sums)
    slopes = (log_group_sums - log_group_sums[:, neighbors]) @ changes / (changes @ changes)
    is_random = np.mean(changes**2) > _MIN_NEIGHBOR_VARIANCE_RATIO * 2 * log_totals.var()
    return bool(is_random and np.abs(slopes - 1).max() < _MAX_SLOPE_ERROR)


def estimate_depth_factor(rows: Float32Array, detected_gene_count: float) -> float:
    """Return the factor on the linear values at which Poisson draws detect `detected_gene_count` genes per cell."""
    linear_values = _to_linear_values(rows[:: 1 + rows.size // _MAX_FITTED_VALUES])
    lower, upper = 1e-4, 1e4
    for _ in range(_BISECTION_STEPS):
        factor = float(np.sqrt(lower * upper))
        is_too_low = -np.expm1(-factor * linear_values).sum(axis=1).mean() < detected_gene_count
        lower, upper = (factor, upper) if is_too_low else (lower, factor)
    return factor
