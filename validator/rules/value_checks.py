"""The tests of `released-values`. Each returns a deviation or a message, or None if the prediction passes."""

import math
from typing import TYPE_CHECKING

from vecheck.arrays import MAX_FLOAT32_EXP_INPUT
from vecheck.profiling import thresholds
from vecheck.profiling.profile import FileProfile
from vecheck.rules.messages import format_genes
from vecheck.rules.registry import Violation
from vecheck.rules.released import CALIBRATION_REMEDY
from vecheck.rules.stage_registry import StageDeviation, build_gene_violation, check_gene_selection
from vecheck.schemas import Contract

if TYPE_CHECKING:  # only a check with a released stage may load this module
    from vecheck.profiling.stage_comparison.comparison import StageComparison

_MIN_STAGE_GENE_EFFECT = 0.1
_RESIDUAL_DRIFT_SLOPE = 0.3
_MIN_PEAK_RATIO = 1.5  # `released-cells` reports cells whose values are all equal


def check_value_model(comparison: StageComparison, profile: FileProfile, contract: Contract) -> StageDeviation | None:
    """Return the deviation of the first test that fails."""
    cells = comparison.cells
    stage_cells = comparison.stage.cell_measurements
    stage_name = comparison.stage.name
    if cells.detected_fraction and cells.value_level_count < min(
        thresholds.MIN_VALUE_LEVELS, stage_cells.value_level_count / 2
    ):
        message = (
            f"99% of the non-zero values are one of {cells.value_level_count} numbers, "
            f"against {stage_cells.value_level_count:,} in {stage_name}. They were probably rounded or binned."
        )
        return StageDeviation(-cells.value_level_count, Violation("/X", message))
    if cells.saturated_fraction > thresholds.MAX_SATURATED_FRACTION + 2 * stage_cells.saturated_fraction:
        message = (
            f"{cells.saturated_fraction:.1%} of the non-zero values equal the largest one, "
            f"against {stage_cells.saturated_fraction:.1%} in {stage_name}. They were probably clipped."
        )
        return StageDeviation(cells.saturated_fraction, Violation("/X", message))
    if cells.value_stats.modal_fraction > thresholds.MAX_MODAL_FRACTION + 2 * stage_cells.value_stats.modal_fraction:
        message = (
            f"{cells.value_stats.modal_fraction:.0%} of the non-zero values equal {cells.value_stats.modal_value:.4g}, "
            f"which is not so in {stage_name}. That is probably a default, a mask token or an offset."
        )
        remedy = "Find the step that writes this value. Predict those entries, or leave them zero."
        return StageDeviation(cells.value_stats.modal_fraction, Violation("/X", message, remedy))
    if deviation := _check_dominant_gene(comparison, profile, contract):
        return deviation
    return None if comparison.has_filled_zeros else _check_value_distribution(comparison, profile)


def _check_dominant_gene(
    comparison: StageComparison, profile: FileProfile, contract: Contract
) -> StageDeviation | None:
    means = comparison.gene_moments.means
    fraction, stage_fraction = (
        math.expm1(min(float(gene_means.max()), MAX_FLOAT32_EXP_INPUT)) / contract.expression.target_sum
        for gene_means in (means, comparison.stage.gene_means)
    )
    if fraction < thresholds.MAX_TOP_GENE_FRACTION + 2 * stage_fraction or not comparison.has_informative_cells:
        return None
    columns = means.argmax(keepdims=True)
    message = (
        f"{format_genes(profile, columns)} typically holds {fraction:.0%} of a cell's expected library size, against "
        f"{stage_fraction:.0%} for the highest gene in {comparison.stage.name}. Its column may hold something else."
    )
    return StageDeviation(fraction, build_gene_violation(message, columns, profile))


def _check_value_distribution(comparison: StageComparison, profile: FileProfile) -> StageDeviation | None:
    """Test the non-zero values within each cell and within each gene. Filled zeros would distort both."""
    skew = comparison.cells.value_skew
    stage_skew = comparison.stage.cell_measurements.value_skew
    if skew < min(stage_skew, 0) + thresholds.MIN_VALUE_SKEW:
        message = (
            f"The non-zero values of a cell have a skewness of {skew:.2f}, against {stage_skew:.2f} in "
            f"{comparison.stage.name}. Most are near the cell's highest value, as ranks are."
        )
        return StageDeviation(-skew, Violation("/X", message))
    if (correlation := comparison.genes.level_correlation) < thresholds.MIN_LEVEL_CORRELATION:
        message = (
            f"The rarer a gene is, the higher are its non-zero values, with a correlation of {-correlation:.2f}. "
            "In measured cells, rare genes have the lowest values. Each gene was probably scaled or standardised."
        )
        return StageDeviation(-correlation, Violation("/X", message))
    predicate = f"have non-zero values that moved by over {thresholds.MAX_GENE_LEVEL_CHANGE} relative to the others"
    conclusion = "They are probably on another scale."
    if deviation := check_gene_selection(comparison.genes.rescaled, comparison, profile, predicate, conclusion):
        return deviation
    if departure := _describe_value_departure(comparison):
        return StageDeviation(0, Violation("/X", departure))
    return _check_residual_spread(comparison)


def _check_residual_spread(comparison: StageComparison) -> StageDeviation | None:
    stats = comparison.cells.value_stats
    stage_stats = comparison.stage.cell_measurements.value_stats
    has_subcounts = stats.subcount_fraction > thresholds.MAX_SUBCOUNT_FRACTION + 2 * stage_stats.subcount_fraction
    max_spread = thresholds.MAX_RESIDUAL_SPREAD_RATIO * stage_stats.residual_spread
    if not (comparison.has_informative_cells and has_subcounts and stats.residual_spread > max_spread):
        return None
    message = (
        f"Apart from depth, the non-zero values of a typical gene vary by {stats.residual_spread:.2g}, against "
        f"{stage_stats.residual_spread:.2g} in {comparison.stage.name}, and {stats.subcount_fraction:.0%} of them are "
        "far below one count. The cells were probably interpolated, or went through a wrong transform."
    )
    remedy = f"First see that each transform of the values is inverted exactly. {CALIBRATION_REMEDY}"
    return StageDeviation(stats.residual_spread, Violation("/X", message, remedy))


def _describe_value_departure(comparison: StageComparison) -> str | None:
    """Return the message of the first test that fails."""
    if not (comparison.has_informative_cells and comparison.cells.value_stats.median_peak_ratio > _MIN_PEAK_RATIO):
        return None
    return (
        _describe_count_ceiling(comparison)
        or _describe_gene_ceilings(comparison)
        or _describe_value_ceiling(comparison)
        or _describe_gene_effect(comparison)
        or _describe_even_values(comparison)
    )


def _describe_value_ceiling(comparison: StageComparison) -> str | None:
    fraction = comparison.cells.near_maximum_fraction
    stage_fraction = comparison.stage.cell_measurements.near_maximum_fraction
    if fraction <= thresholds.MAX_NEAR_MAXIMUM_FRACTION + 2 * stage_fraction:
        return None
    return (
        f"{fraction:.1%} of the non-zero values are just below the largest one, against {stage_fraction:.2%} in "
        f"{comparison.stage.name}. Larger values were probably removed or compressed."
    )


def _describe_count_ceiling(comparison: StageComparison) -> str | None:
    stats = comparison.cells.value_stats
    stage_stats = comparison.stage.cell_measurements.value_stats
    ceiling = stats.high_peak_ratio
    is_shared = stats.median_peak_ratio > 0.99 * ceiling
    if not (is_shared and ceiling < stage_stats.high_peak_ratio / 2):
        return None
    return (
        f"In about half of the cells or more, the highest count is {ceiling:.3g} times the lowest, and almost no cell "
        f"exceeds that. Cells of {comparison.stage.name} reach {stage_stats.high_peak_ratio:,.0f} times. "
        "Larger counts were probably clipped or lost, as in an overflow."
    )


def _describe_gene_ceilings(comparison: StageComparison) -> str | None:
    """Counts at exactly one library size repeat a gene's maximum too."""
    fraction = comparison.cells.value_stats.gene_saturation
    stage_fraction = comparison.stage.cell_measurements.value_stats.gene_saturation
    if comparison.has_single_counts or not fraction > thresholds.MAX_GENE_SATURATION + 2 * stage_fraction:
        return None
    return (
        f"In a typical gene, {fraction:.0%} of the non-zero values equal its largest one, against "
        f"{stage_fraction:.0%} in {comparison.stage.name}. Each gene was probably clipped."
    )


def _describe_even_values(comparison: StageComparison) -> str | None:
    spread = comparison.cells.value_stats.residual_spread
    stage_spread = comparison.stage.cell_measurements.value_stats.residual_spread
    min_ratio = thresholds.MIN_RESIDUAL_SPREAD_RATIO * (1 - _RESIDUAL_DRIFT_SLOPE * comparison.genes.drift)
    if not spread < min_ratio * stage_spread:
        return None
    return (
        f"Apart from depth, the non-zero values of a typical gene vary by only {spread:.2g}, against "
        f"{stage_spread:.2g} in {comparison.stage.name}. They were probably rounded, compressed or replaced by means."
    )


def _describe_gene_effect(comparison: StageComparison) -> str | None:
    effect = comparison.cells.value_stats.gene_effect
    stage_effect = comparison.stage.cell_measurements.value_stats.gene_effect
    if not (stage_effect > _MIN_STAGE_GENE_EFFECT and effect < thresholds.MIN_GENE_EFFECT_RATIO * stage_effect):
        return None
    message = (
        f"The genes explain {max(effect, 0):.0%} of the variance of a cell's non-zero values, "
        f"against {stage_effect:.0%} in {comparison.stage.name}."
    )
    if comparison.has_single_counts:
        message += " The values may be under the wrong genes, as when sparse indices are sorted without their data."
    return message
