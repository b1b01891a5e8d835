"""Rules that compare a prediction with the model of measured cells in a stage summary.

Cell types and gene means change with development, but the way in which cells are measured does not. Each rule reports
departures from one part of the model, and runs only if no rule of `released` has identified a cause.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from vecheck.arrays import BoolArray, Float64Array, compute_quantile
from vecheck.profiling import thresholds
from vecheck.profiling.profile import FileProfile
from vecheck.rules.depth_messages import describe_detection_departure, get_median_depths
from vecheck.rules.messages import FILL_GENES_REMEDY, format_cells, format_genes
from vecheck.rules.registry import Violation, take_examples
from vecheck.rules.released import WRONG_EXPRESSION_CODES
from vecheck.rules.row_order_checks import check_row_order
from vecheck.rules.stage_registry import (
    StageDeviation,
    build_gene_violation,
    check_gene_selection,
    register_stage_rule,
)
from vecheck.rules.value_checks import check_value_model
from vecheck.schemas import Contract

if TYPE_CHECKING:  # only a check with a released stage may load this module
    from vecheck.profiling.stage_comparison.comparison import StageComparison

# Each code suppresses those after it.
MEASUREMENT_CODES = (
    "released-repeats",
    "released-values",
    "released-cells",
    "released-depth",
    "released-genes-detached",
    "released-library-size",
)
_SCALED_VALUES_REMEDY = (
    "Find the step that scales or shifts the values, and correct it there. If your model does that on purpose, "
    "back-test it with and without normalising each cell again, which can gain or lose points."
)
_ZERO_RUN_MARGIN = 4  # in units of -log(probability)


def _list_suppressing_codes(code: str) -> tuple[str, ...]:
    earlier_codes = MEASUREMENT_CODES[: MEASUREMENT_CODES.index(code)]
    return (*WRONG_EXPRESSION_CODES, "values-extreme", "population-empty-run", "population-empty", *earlier_codes)


@register_stage_rule(
    "released-repeats",
    remedy="Draw new cells for each batch. Look for a seed that is set inside the loop, and for padding that was kept.",
    suppressed_by=_list_suppressing_codes("released-repeats"),
)
def check_repeated_cells(comparison: StageComparison, _: FileProfile, __: Contract) -> StageDeviation | None:
    """The cells are copies or near-copies of far fewer cells than a resampling of the released stage would give.

    The metrics of distribution see only the distinct cells, and a small sample is far from the target.
    """
    stats = comparison.cells.duplicates
    stage_stats = comparison.stage.cell_measurements.duplicates
    if stats.is_small_pool(stage_stats):
        message = (
            f"{stats.row_count:,} sampled cells are copies or near-copies of {stats.distinct_count:,} cells. "
            f"In {comparison.stage.name}, {stage_stats.distinct_count:,} of {stage_stats.row_count:,} are distinct."
        )
        return StageDeviation(-stats.distinct_count, Violation("/X", message, count=stats.distinct_count))
    if not _is_large_group(stats.largest_group_fraction - 2 * stage_stats.largest_group_fraction, comparison):
        return None
    message = (
        f"{stats.largest_group_fraction:.0%} of the sampled cells are copies or near-copies of one cell, "
        f"against {stage_stats.largest_group_fraction:.0%} in {comparison.stage.name}."
    )
    return StageDeviation(stats.largest_group_fraction, Violation("/X", message))


def _is_large_group(cell_fraction: float, comparison: StageComparison) -> bool:
    min_fraction = thresholds.MIN_SIGNIFICANT_COUNT / comparison.sample_stats.cell_count
    return cell_fraction >= max(thresholds.MAX_OUTLYING_CELL_FRACTION, min_fraction)


@register_stage_rule(
    "released-values",
    remedy="Find the step that rounds, clips or rescales the values, and keep all genes on one scale.",
    suppressed_by=_list_suppressing_codes("released-values"),
)
def check_nonzero_values(
    comparison: StageComparison, profile: FileProfile, contract: Contract
) -> StageDeviation | None:
    """The non-zero values are rounded to a few levels, are clipped, or are on another scale in some or all genes.

    Normalised counts have neither few levels nor a ceiling, and one count has about the same value in every gene.
    """
    return check_value_model(comparison, profile, contract)


@register_stage_rule(
    "released-cells",
    remedy="Find where these cells come from. It is often one batch or one file that took another path, or was joined "
    "with its genes in another order.",
    suppressed_by=_list_suppressing_codes("released-cells"),
)
def check_outlying_cells(
    comparison: StageComparison, profile: FileProfile, contract: Contract
) -> StageDeviation | None:
    """Some or all of the cells are unlike any measured cell of the released stage, in a way that a new type is not.

    A new cell type has other genes, but it is measured as the others are. These cells lie far from all of the target.
    """
    for is_outlying, predicate in _iter_outlying_cells(comparison, profile, contract):
        fraction = float(is_outlying.mean())
        if _is_large_group(fraction, comparison):
            rows = comparison.sampled_cell_indices[is_outlying]
            message = f"{fraction:.0%} of the sampled cells {predicate}: {format_cells(profile, rows)}."
            examples = take_examples(map(profile.obs.get_name, rows))
            return StageDeviation(fraction, Violation("/X", message, count=len(rows), examples=examples))
    return check_row_order(comparison, profile)


def _iter_outlying_cells(
    comparison: StageComparison, profile: FileProfile, contract: Contract
) -> Iterator[tuple[BoolArray, str]]:
    """Yield the mask of the sampled cells that fail each test, with a predicate that says what was measured."""
    cells = comparison.cells
    stage_cells = comparison.stage.cell_measurements
    name = comparison.stage.name
    factor = thresholds.CELL_OUTLIER_FACTOR
    yield comparison.dissimilar_cell_mask, f"resemble no cell of {name}, nor a new type with its gene correlations"
    is_truncated = cells.zero_run_scores > compute_quantile(stage_cells.zero_run_scores, 0.99) + _ZERO_RUN_MARGIN
    yield is_truncated, f"are zero over a longer range of columns than cells of {name} are"
    is_flat = factor**2 * cells.value_spreads < compute_quantile(stage_cells.value_spreads, 0.02)
    depths = _divide_by_median(cells.detected_gene_counts)
    stage_depths = _divide_by_median(stage_cells.detected_gene_counts)
    comparative = f"genes than the other cells, beyond the range in {name}"
    tails = (
        (is_flat, f"have non-zero values that are much closer to equal than in cells of {name}"),
        (factor * depths < compute_quantile(stage_depths, 0.02), f"detect far fewer {comparative}"),
        (depths > factor * compute_quantile(stage_depths, 0.98), f"detect far more {comparative}"),
    )
    yield from ((mask, predicate) for mask, predicate in tails if mask.mean() > thresholds.MAX_DEPTH_TAIL_FRACTION)
    predicate = f"have over {thresholds.MAX_CELL_GENE_FRACTION:.0%} of their library size in one gene"
    yield _find_dominated_cells(comparison, profile, contract), f"{predicate}, unlike cells of {name}"
    if cells.is_distorted.mean() > thresholds.MAX_DISTORTED_CELL_FRACTION + 2 * stage_cells.is_distorted.mean():
        predicate = "have tied values that are not multiples of one count, as after a second transform or a wrong join"
        yield cells.is_distorted & (not _can_be_interpolated(profile, contract)), predicate


def _find_dominated_cells(comparison: StageComparison, profile: FileProfile, contract: Contract) -> BoolArray:
    """Return the mask of the sampled cells that are nearly one gene. It is empty if the stage has such cells."""
    target_sum = contract.expression.target_sum
    totals: Float64Array | float = target_sum  # counts are normalized for the comparison
    if profile.x.scan and not profile.x.scan.expects_counts:
        totals = profile.x.scan.cell_totals[comparison.sampled_cell_indices]
    stage_max_value = compute_quantile(comparison.stage.cell_measurements.max_values, 0.98)
    is_dominated: BoolArray = (
        (comparison.cells.max_values > np.log1p(thresholds.MAX_CELL_GENE_FRACTION * totals))
        & (comparison.cells.detected_gene_counts >= thresholds.MIN_INFORMATIVE_GENE_COUNT)
        & (stage_max_value < np.log1p(thresholds.MAX_CELL_GENE_FRACTION * target_sum))
    )
    return is_dominated


def _can_be_interpolated(profile: FileProfile, contract: Contract) -> bool:
    """A weighted mean of log-normalized cells has distorted levels too, and it lowers the library size."""
    diagnosis = profile.x.scale_diagnosis
    max_total = (1 - thresholds.TARGET_SUM_TOLERANCE) * contract.expression.target_sum
    return diagnosis is not None and diagnosis.median_total < max_total


def _divide_by_median(counts: Float64Array) -> Float64Array:
    return counts / max(compute_quantile(counts, 0.5), 1)


@register_stage_rule(
    "released-depth",
    remedy="Draw counts at the library sizes of the released stage. Turn off any dropout, mask or threshold, and add "
    "no background or pseudocount.",
    suppressed_by=_list_suppressing_codes("released-depth"),
)
def check_detection(comparison: StageComparison, _: FileProfile, __: Contract) -> StageDeviation | None:
    """Cells detect far fewer or far more genes than in the released stage, or lack genes that they should detect.

    The target is measured at about the depth of the released stage, and `variogram` mostly follows the zeros.
    """
    message = describe_detection_departure(comparison)
    depth, stage_depth = get_median_depths(comparison)
    return StageDeviation(abs(math.log(depth / stage_depth)), Violation("/X", message)) if message else None


@register_stage_rule(
    "released-genes-detached",
    remedy=f"Take all the genes of a row from one cell. {FILL_GENES_REMEDY}",
    suppressed_by=_list_suppressing_codes("released-genes-detached"),
)
def check_detached_genes(comparison: StageComparison, profile: FileProfile, _: Contract) -> StageDeviation | None:
    """Some genes do not vary with the others, as if they had been taken from other cells or drawn by themselves.

    All the genes of a measured cell share its type and its depth. A row that joins two cells resembles neither.
    """
    genes = comparison.genes
    if genes.dependence.between_ratio < thresholds.MIN_BETWEEN_PART_RATIO:
        columns = comparison.stage.feature_indices[genes.dependence.is_minor_part]
        message = (
            f"Of {len(genes.dependence.is_minor_part):,} genes compared with {comparison.stage.name}, {len(columns):,} "
            f"vary with each other but not with the rest, such as {format_genes(profile, columns)}. "
            "The two sets probably come from different cells."
        )
        return StageDeviation(genes.dependence.between_ratio - 1, build_gene_violation(message, columns, profile))
    if genes.detached.excess_fraction < thresholds.MAX_DETACHED_GENE_FRACTION:
        return None
    conclusion = "They were probably drawn by themselves."
    return check_gene_selection(
        genes.detached, comparison, profile, "no longer correlate with any other gene", conclusion
    )


@register_stage_rule(
    "released-library-size",
    remedy="Find the step that changes the library sizes, such as a wrong size factor, or genes that are dropped or "
    "scaled after normalising. Correct it, and normalise each cell last.",
    suppressed_by=_list_suppressing_codes("released-library-size"),
)
def check_library_sizes(comparison: StageComparison, profile: FileProfile, contract: Contract) -> StageDeviation | None:
    """The cells have the zeros of measured cells, but not their library size.

    Averaging lowers the library sizes and is no mistake, but it also fills the zeros. Without that, each value is too
    low or too high.
    """
    if profile.x.scan is None or contract.expression.values == "counts" or not comparison.has_unfilled_zeros:
        return None
    target_sum = contract.expression.target_sum
    totals = profile.x.scan.cell_totals
    zeros_clause = f"although they have about as many zeros as cells of {comparison.stage.name}"
    if not comparison.has_single_counts:
        median_total = compute_quantile(totals, 0.5)
        if not _is_off_target(np.array(median_total), target_sum, thresholds.MAX_TOTAL_FOLD_CHANGE):
            return None
        message = f"The cells have a median library size of {median_total:,.0f}, not {target_sum:,g}, {zeros_clause}."
        return StageDeviation(1, Violation("/X", message, _SCALED_VALUES_REMEDY))
    fraction = float(_is_off_target(totals, target_sum, thresholds.MAX_COUNT_TOTAL_FOLD_CHANGE).mean())
    if fraction <= thresholds.MAX_OFF_TARGET_CELL_FRACTION:
        return None
    message = (
        f"{fraction:.0%} of the cells have a library size that differs from {target_sum:,g} by over "
        f"{thresholds.MAX_COUNT_TOTAL_FOLD_CHANGE:g} times, {zeros_clause}. "
        f"The central half is from {compute_quantile(totals, 0.25):,.0f} to {compute_quantile(totals, 0.75):,.0f}."
    )
    return StageDeviation(fraction, Violation("/X", message))


def _is_off_target(totals: Float64Array, target_sum: float, max_fold_change: float) -> BoolArray:
    return (totals > max_fold_change * target_sum) | (max_fold_change * totals < target_sum)
