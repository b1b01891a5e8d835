"""The tests of `released-depth`. Each returns a message, or None if the prediction passes."""

import math
from typing import TYPE_CHECKING

import numpy as np

from vecheck.arrays import compute_quantile
from vecheck.profiling import thresholds

if TYPE_CHECKING:  # only a check with a released stage may load this module
    from vecheck.profiling.stage_comparison.comparison import StageComparison

# The limits on depth increase with the drift of the gene means, by these fractions of themselves at the highest drift.
_DEPTH_DRIFT_SLOPE = 0.75
_ZERO_EXCESS_DRIFT_SLOPE = 0.7
_ZERO_EXCESS_DEPTH_SLOPE = 0.8  # per unit of the log of the change in library size
_ZERO_EXCESS_STANDARD_DEVIATION = 0.6  # of one cell's contribution
_BACKGROUND_DRIFT_SLOPE = 3
# Below a mean count of 1, P(count = 0) - P(count = 1) is positive and follows the mean, which development changes.
_MAX_STABLE_ZERO_EXCESS = 0.02
_ZERO_EXCESS_SPARSITY_SLOPE = 14  # per unit of the stage's zero excess above that


def describe_detection_departure(comparison: StageComparison) -> str | None:
    """Return the message of the first test that fails."""
    tests = (
        _describe_background,
        _describe_missing_zeros,
        _describe_depth_change,
        _describe_fixed_depth,
        _describe_equal_rates,
        _describe_depth_ceiling,
        _describe_zero_excess,
        _describe_noise,
        _describe_underdispersion,
    )
    return next(filter(None, (describe(comparison) for describe in tests)), None)


def get_median_depths(comparison: StageComparison) -> list[float]:
    """Return the median number of detected genes in a cell of the prediction and of the stage, at least 1."""
    samples = (comparison.cells, comparison.stage.cell_measurements)
    return [max(compute_quantile(cells.detected_gene_counts, 0.5), 1) for cells in samples]


def _compute_detection_gain(comparison: StageComparison) -> float:
    """Return the factor by which detections have increased. A model's small offsets are not detections."""
    depth, stage_depth = get_median_depths(comparison)
    stage_fraction = max(comparison.stage.cell_measurements.detected_fraction, 1e-20)
    return min(depth / stage_depth, comparison.cells.detected_fraction / stage_fraction)


def _describe_background(comparison: StageComparison) -> str | None:
    stage_means = comparison.stage.gene_means
    decile, stage_decile = (compute_quantile(means, 0.1) for means in (comparison.gene_moments.means, stage_means))
    has_more_detections = _compute_detection_gain(comparison) ** 1.5 > thresholds.MAX_DETECTED_GENE_FOLD_CHANGE
    limit = thresholds.MAX_BACKGROUND_RISE * (1 + _BACKGROUND_DRIFT_SLOPE * comparison.genes.drift)
    if decile - stage_decile <= limit * stage_means.mean() / (1 + has_more_detections):
        return None
    return (
        f"Nine tenths of the genes have a mean over {decile:.2g}, against {stage_decile:.2g} in "
        f"{comparison.stage.name}. A background was probably added to every gene."
    )


def _describe_missing_zeros(comparison: StageComparison) -> str | None:
    ratio = comparison.genes.offset_ratio
    if not ratio > thresholds.MAX_OFFSET_RATIO:
        return None
    return (
        f"The genes that most cells of {comparison.stage.name} lack are above zero in every sampled cell, and their "
        f"means are typically {ratio:.2g} times as high. Something was probably added to every gene."
    )


def _describe_depth_change(comparison: StageComparison) -> str | None:
    """A count model can concentrate the stage's library size in fewer genes, so a loss also needs larger values."""
    depth, stage_depth = get_median_depths(comparison)
    limit = thresholds.MAX_DETECTED_GENE_FOLD_CHANGE ** (1 + _DEPTH_DRIFT_SLOPE * comparison.genes.drift)
    value_rise = comparison.cells.single_count_value - comparison.stage.cell_measurements.single_count_value
    is_shallower = stage_depth / depth > (limit if 2 * value_rise > math.log(limit) else limit**2)
    if not (is_shallower or _compute_detection_gain(comparison) > limit):
        return None
    return f"The median cell detects {depth:,.0f} genes, against {stage_depth:,.0f} in {comparison.stage.name}."


def _describe_fixed_depth(comparison: StageComparison) -> str | None:
    depth, stage_depth = get_median_depths(comparison)
    fraction = float(np.mean(comparison.cells.detected_gene_counts == depth))
    stage_fraction = float(np.mean(comparison.stage.cell_measurements.detected_gene_counts == stage_depth))
    if (
        fraction < stage_fraction + 0.5
        or depth > thresholds.MAX_DETECTED_GENE_FOLD_CHANGE * stage_depth
        or comparison.has_filled_zeros
    ):
        return None
    return (
        f"{fraction:.0%} of the sampled cells detect exactly {depth:,.0f} genes, which is not so in "
        f"{comparison.stage.name}. Only each cell's largest values were probably kept."
    )


def _describe_equal_rates(comparison: StageComparison) -> str | None:
    spread, stage_spread = (float(genes.detection_rates.std()) for genes in (comparison.gene_moments, comparison.stage))
    if comparison.has_filled_zeros or not spread < thresholds.MIN_RATE_SPREAD_RATIO * stage_spread:
        return None
    return (
        f"The fraction of the cells that detect a gene varies by {spread:.2g} between the genes, against "
        f"{stage_spread:.2g} in {comparison.stage.name}. The zeros were probably set without regard to the gene."
    )


def _describe_depth_ceiling(comparison: StageComparison) -> str | None:
    """A measured cell with a larger library detects more genes, unless it nearly saturates the panel."""
    depth, stage_depth = get_median_depths(comparison)
    high_depth, stage_high_depth = (
        max(compute_quantile(cells.detected_gene_counts, 0.98), 1)
        for cells in (comparison.cells, comparison.stage.cell_measurements)
    )
    max_log_ratio = thresholds.MIN_DEPTH_TAIL_RATIO * math.log(stage_high_depth / stage_depth)
    is_testable = comparison.cells.value_stats.has_variable_depth and depth < stage_depth
    if not (is_testable and math.log(high_depth / depth) < max_log_ratio):
        return None
    return (
        f"The median cell detects {depth:,.0f} genes, and 98% detect at most {high_depth:,.0f}, against "
        f"{stage_depth:,.0f} and {stage_high_depth:,.0f} in {comparison.stage.name}. "
        "The number of genes in a cell was probably limited."
    )


def _describe_zero_excess(comparison: StageComparison) -> str | None:
    """A mask retains the fraction of single counts, unlike overdispersion. Another depth can mimic it."""
    cells = comparison.cells
    stage_cells = comparison.stage.cell_measurements
    depth_change = abs(cells.single_count_value - stage_cells.single_count_value)
    tolerance = _ZERO_EXCESS_DEPTH_SLOPE * depth_change + _ZERO_EXCESS_DRIFT_SLOPE * comparison.genes.drift
    tolerance += _ZERO_EXCESS_SPARSITY_SLOPE * max(stage_cells.zero_excess - _MAX_STABLE_ZERO_EXCESS, 0)
    rise = cells.zero_excess - stage_cells.zero_excess
    sampling_error = _ZERO_EXCESS_STANDARD_DEVIATION / math.sqrt(min(cells.distinct_count, stage_cells.distinct_count))
    is_testable = comparison.has_single_counts and comparison.has_informative_cells
    if not (is_testable and rise > thresholds.MAX_ZERO_EXCESS * (1 + tolerance) + sampling_error):
        return None
    return (
        "In the most detected genes, the fraction of zeros minus that of single counts is at least "
        f"{cells.zero_excess:.2f}, against {stage_cells.zero_excess:.2f} in {comparison.stage.name}. "
        "Values were probably set to zero whatever their size."
    )


def _describe_noise(comparison: StageComparison) -> str | None:
    stats = comparison.cells.value_stats
    is_noise = stats.noise_structure < thresholds.MIN_SMALL_VALUE_STRUCTURE
    if not (comparison.has_filled_zeros and is_noise and stats.noise_level > thresholds.MAX_NOISE_LEVEL):
        return None
    return (
        f"Many values are above zero but below one count in {comparison.stage.name}, with a mean of "
        f"{stats.noise_level:.2g}. They are equally frequent in all genes and cells, so they are probably noise."
    )


def _describe_underdispersion(comparison: StageComparison) -> str | None:
    """No mixture of Poisson distributions gives a count of 1 with a probability above 1 / e."""
    gene_count, stage_gene_count = (
        int(np.count_nonzero(cells.single_count_rates > thresholds.MAX_SINGLE_COUNT_RATE + cells.distinct_count**-0.5))
        for cells in (comparison.cells, comparison.stage.cell_measurements)
    )
    has_counts = comparison.has_single_counts and not comparison.has_filled_zeros
    if not has_counts or gene_count < thresholds.MIN_AFFECTED_GENES + 2 * stage_gene_count:
        return None
    return (
        f"{gene_count:,} genes have a single count in over {thresholds.MAX_SINGLE_COUNT_RATE:.0%} of the cells, "
        f"against {stage_gene_count:,} in {comparison.stage.name}. Poisson sampling gives at most 37%. "
        "The counts were probably rounded, or drawn with the same random numbers in every cell."
    )
