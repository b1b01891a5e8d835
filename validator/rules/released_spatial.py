"""Rules that compare a prediction's spatial coordinates with the released stages."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from vecheck.arrays import BoolArray, Float64Array
from vecheck.profiling import thresholds
from vecheck.profiling.profile import FileProfile
from vecheck.rules.coords import COORDINATE_CODES
from vecheck.rules.registry import Violation
from vecheck.rules.released import WRONG_EXPRESSION_CODES
from vecheck.rules.released_measurement import MEASUREMENT_CODES
from vecheck.rules.stage_registry import StageDeviation, register_stage_rule
from vecheck.schemas import Contract

if TYPE_CHECKING:  # only a check with a released stage may load this module
    from vecheck.profiling.stage_comparison.comparison import StageComparison
    from vecheck.profiling.stage_comparison.geometry import GeometryStats

_MIN_AUTOCORRELATION_Z_SCORE = 4
_EDGE_STANDARD_DEVIATION = 0.3  # of the indicator that a cell is in a tenth of a uniform range
_SHRINKAGE_DRIFT_SLOPE = 1.25
_MIN_MIXED_FRAME_GROWTH = 2  # of the radius; two embryos gave 2.9 or more, and the two ends of one tissue under 2


@register_stage_rule(
    "released-size",
    remedy="Give positions in the units of the released stage. Undo any scaling that the model needed.",
    suppressed_by=COORDINATE_CODES,
    requires_coordinates=True,
)
def check_tissue_size(comparison: StageComparison, _: FileProfile, contract: Contract) -> StageDeviation | None:
    """The tissue is many times larger or smaller than the released stage, so its units are probably others.

    `scale_log_ratio` compares the two radii as they are given.
    """
    if not (comparison.geometry and comparison.stage.geometry):
        return None
    radius = float(np.linalg.norm(comparison.geometry.principal_extents))
    stage_radius = float(np.linalg.norm(comparison.stage.geometry.principal_extents))
    is_too_large = radius > thresholds.MAX_GROWTH_FACTOR * stage_radius
    max_shrinkage = thresholds.MAX_SHRINKAGE_FACTOR * (1 + _SHRINKAGE_DRIFT_SLOPE * comparison.genes.drift)
    is_too_small = stage_radius > min(max_shrinkage, thresholds.MAX_GROWTH_FACTOR) * radius
    if not (radius > 0 and (is_too_large or is_too_small)):
        return None
    size_ratio = max(radius / stage_radius, stage_radius / radius)
    message = (
        f"The tissue's radius is {radius:.3g}, against {stage_radius:.3g} in {comparison.stage.name}: "
        f"{size_ratio:,.1f} times {'larger' if radius > stage_radius else 'smaller'}. "
        "The positions are probably in other units, or were scaled."
    )
    if size_ratio < thresholds.MAX_GROWTH_FACTOR:
        message += " The cells may also cover only a part of it, or that stage may be later than yours."
    return StageDeviation(size_ratio, Violation(f"/obsm/{contract.coordinates.key}", message))


@register_stage_rule(
    "released-geometry",
    remedy="Plot the positions beside those of the released stage. Draw cells from the whole tissue. Give all cells "
    "in one frame and one unit, centre each embryo, and undo any scaling, rounding or clipping that the model needed.",
    suppressed_by=(*COORDINATE_CODES, "released-types", "released-size", "released-repeats", "population-collapsed"),
    requires_coordinates=True,
)
def check_tissue_geometry(comparison: StageComparison, _: FileProfile, contract: Contract) -> StageDeviation | None:
    """The positions are outlying, split, tied or distorted in a way that growth cannot cause.

    The three metrics of shape take all positions as one tissue, in one frame.
    """
    if not (comparison.geometry and comparison.stage.geometry):
        return None
    for measurement, reference, conclusion in _iter_geometry_departures(comparison.geometry, comparison.stage.geometry):
        message = f"{measurement}, against {reference} in {comparison.stage.name}. {conclusion}"
        return StageDeviation(0, Violation(f"/obsm/{contract.coordinates.key}", message))
    return None


def _iter_geometry_departures(stats: GeometryStats, stage: GeometryStats) -> Iterator[tuple[str, str, str]]:
    """Yield the measurement, the stage's value and the probable cause of each departure, most specific first."""
    yield from _iter_coordinate_departures(stats, stage)
    yield from _iter_shape_departures(stats, stage)


def _iter_coordinate_departures(stats: GeometryStats, stage: GeometryStats) -> Iterator[tuple[str, str, str]]:
    """Test for coordinates that were standardized, filled in, clipped or compressed."""
    factor = thresholds.MAX_SHAPE_STATISTIC_CHANGE
    tied_fraction = thresholds.MAX_TIED_POSITION_FRACTION
    if stats.axis_inequality < thresholds.MAX_STANDARDIZED_AXIS_INEQUALITY < stage.axis_inequality / 10:
        yield (
            f"The scales of the three axes differ by {stats.axis_inequality:.1%}",
            f"{stage.axis_inequality:.0%}",
            "Each axis was probably standardised by itself.",
        )
    if stats.duplicates.largest_group_fraction > factor * stage.duplicates.largest_group_fraction + tied_fraction:
        yield (
            f"{stats.duplicates.largest_group_fraction:.0%} of the cells are at one position",
            f"{stage.duplicates.largest_group_fraction:.0%}",
            "Their positions were probably filled in or rounded.",
        )
    if stats.clipped_fraction > max(factor * stage.clipped_fraction, 0) + tied_fraction:
        yield (
            f"{stats.clipped_fraction:.0%} of the cells are exactly at the end of an axis",
            f"{max(stage.clipped_fraction, 0):.0%}",
            "The positions were probably clipped.",
        )
    edge_error = _EDGE_STANDARD_DEVIATION / math.sqrt(stats.duplicates.distinct_count)
    if stats.min_edge_fraction > max(thresholds.MAX_EDGE_FRACTION + edge_error, 1.5 * stage.min_edge_fraction):
        yield (
            f"Each end of the two widest axes has at least {stats.min_edge_fraction:.0%} of the cells in a tenth of "
            "its range",
            f"{stage.min_edge_fraction:.0%}",
            "The positions were probably compressed into a box, as by a tanh or a sigmoid.",
        )


def _describe_split_cause(stats: GeometryStats, stage: GeometryStats) -> str:
    """Parts in different frames span more than one tissue does, unlike the parts that remain of one tissue."""
    if np.linalg.norm(stats.principal_extents) > _MIN_MIXED_FRAME_GROWTH * np.linalg.norm(stage.principal_extents):
        return "The cells are probably in more than one frame."
    return "The cells probably cover only parts of the tissue, or some positions were rounded or displaced."


def _iter_shape_departures(stats: GeometryStats, stage: GeometryStats) -> Iterator[tuple[str, str, str]]:
    """Test for positions that are outlying, split or collapsed."""
    factor = thresholds.MAX_SHAPE_STATISTIC_CHANGE
    if stats.outlier_distance > factor * stage.outlier_distance:
        yield (
            f"The farthest cells are {stats.outlier_distance:.1f} times as far from the centre as the third quartile",
            f"{stage.outlier_distance:.1f} times",
            "Some cells are probably in another frame or unit.",
        )
    split_cause = _describe_split_cause(stats, stage)
    if stats.gap_width > max(thresholds.MAX_GAP_WIDTH, factor * stage.gap_width):
        yield (
            f"The cells form separate parts, with a gap of {stats.gap_width:.2f} of the tissue's radius",
            f"{stage.gap_width:.2f}",
            split_cause,
        )
    if factor**1.5 * stats.bisection_residual < stage.bisection_residual:
        yield (
            f"A split into two parts explains {1 - stats.bisection_residual:.0%} of the variance along an axis",
            f"{1 - stage.bisection_residual:.0%}",
            split_cause,
        )
    if factor * stats.radial_spread < stage.radial_spread:
        yield (
            f"The cells' distances from the centre vary by {stats.radial_spread:.0%}",
            f"{stage.radial_spread:.0%}",
            "The positions were probably projected onto a surface.",
        )
    if factor**2 * stats.neighborhood_radius < stage.neighborhood_radius:
        yield (
            f"The densest neighbourhoods span {stats.neighborhood_radius:.1%} of the tissue's radius",
            f"{stage.neighborhood_radius:.1%}",
            "Many positions have probably collapsed onto a few points or a line.",
        )
    if stats.duplicates.is_small_pool(stage.duplicates):
        yield (
            f"The sampled cells have {stats.duplicates.distinct_count:,} distinct positions",
            f"{stage.duplicates.distinct_count:,}",
            "The positions were probably rounded or repeated.",
        )


@register_stage_rule(
    "released-coverage",
    remedy="Draw cells at random from the whole tissue. Stages are stored section by section, so the first rows are a "
    "slab. See also that all three axes have one unit.",
    suppressed_by=(*COORDINATE_CODES, "released-types", "released-size", "released-geometry"),
    requires_coordinates=True,
)
def check_tissue_coverage(comparison: StageComparison, _: FileProfile, contract: Contract) -> StageDeviation | None:
    """The tissue's proportions are far from the released stage's, as in a slab or another part of it.

    The three metrics of shape compare the whole tissue. A slab scored 10 points below a random draw.
    """
    if not (comparison.geometry and comparison.stage.geometry):
        return None
    extents = comparison.geometry.principal_extents
    stage_extents = comparison.stage.geometry.principal_extents
    if not (extents[2] > 0 and stage_extents[2] > 0):
        return None
    # A thin axis measures the thickness of one section, not the tissue, so it counts only if it has become thick.
    axis_mask = stage_extents > thresholds.THIN_AXIS_RATIO * stage_extents[0]
    axis_changes = (extents / extents[0] / (stage_extents / stage_extents[0]))[axis_mask]
    thin_axis_change = (extents / extents[0])[~axis_mask].max(initial=0) / (2 * thresholds.THIN_AXIS_RATIO)
    aspect_change = float(max(np.maximum(axis_changes, 1 / axis_changes).max(), thin_axis_change))
    max_change = _select_max_aspect_change(comparison.geometry, comparison.stage.geometry, axis_mask)
    # A stage that is distant in expression is distant in shape too.
    if aspect_change <= min(max_change * (1 + comparison.genes.drift), thresholds.MAX_ASPECT_CHANGE):
        return None
    message = (
        f"The tissue's length, width and thickness have the proportions {_format_proportions(extents)}, "
        f"against {_format_proportions(stage_extents)} in {comparison.stage.name}. "
        f"That is a change of at least {aspect_change:.1f} times. "
        "The cells probably cover only a part of the tissue, or one axis has other units."
    )
    return StageDeviation(aspect_change, Violation(f"/obsm/{contract.coordinates.key}", message))


def _select_max_aspect_change(stats: GeometryStats, stage_stats: GeometryStats, axis_mask: BoolArray) -> float:
    """Select the threshold by the number of indicators of a partial tissue: a cut face, and a shortened axis."""
    has_cut_face = stats.max_edge_fraction > thresholds.CUT_FACE_DENSITY_RATIO * stage_stats.max_edge_fraction
    ratios = stats.principal_extents[axis_mask] / stage_stats.principal_extents[axis_mask]
    is_shortened = bool(ratios.min() < thresholds.SHORTENED_AXIS_RATIO)
    # A tissue that bends as it grows on every axis has a dense face too.
    has_grown = bool(ratios.min() > 1.5)
    indicator_count = is_shortened + (has_cut_face and not has_grown)
    return (
        thresholds.MAX_ASPECT_CHANGE,
        thresholds.MAX_ASPECT_CHANGE_ONE_INDICATOR,
        thresholds.MAX_ASPECT_CHANGE_TWO_INDICATORS,
    )[indicator_count]


def _format_proportions(extents: Float64Array) -> str:
    return " : ".join(f"{extent / extents[0]:.2g}" for extent in extents)


@register_stage_rule(
    "released-positions",
    remedy="Keep each cell's position in the same row as its expression. Shuffle or subset the AnnData as a whole.",
    suppressed_by=(*COORDINATE_CODES, *WRONG_EXPRESSION_CODES, *MEASUREMENT_CODES, "released-geometry"),
    requires_coordinates=True,
)
def check_spatial_autocorrelation(
    comparison: StageComparison, _: FileProfile, contract: Contract
) -> StageDeviation | None:
    """A cell's expression has much less to do with its position than it has in the released stage.

    `neighborhood_mmd` is a quarter of the score on T2, and a poor one lowers the points for shape as well.
    """
    if not comparison.stage.spatial_autocorrelation:
        return None
    cell_count = comparison.cells.distinct_count
    correlation = comparison.spatial_autocorrelation
    stage_correlation = comparison.stage.spatial_autocorrelation.interpolate(cell_count)
    # Under spatial independence, with 8 neighbors.
    standard_error = 0.5 / math.sqrt(min(cell_count, comparison.stage.cell_measurements.distinct_count))
    is_significant = stage_correlation > _MIN_AUTOCORRELATION_Z_SCORE * standard_error
    max_correlation = thresholds.MIN_SPATIAL_AUTOCORRELATION_RATIO * stage_correlation - 1.5 * standard_error
    if not (is_significant and correlation < max_correlation):
        return None
    rounded_correlation = round(correlation, 2) + 0.0  # the addition turns -0.0 into 0.0
    message = (
        f"Cells that lie side by side correlate at {rounded_correlation:.2f}, "
        f"against {stage_correlation:.2f} in {comparison.stage.name}. "
        "All or many rows of the coordinates are probably in another order than those of X."
    )
    return StageDeviation(-correlation / stage_correlation, Violation(f"/obsm/{contract.coordinates.key}", message))
