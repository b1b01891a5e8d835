"""Figures of spatial coordinates: three orthographic views at one scale, and expression in space."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.render.plots.canvas import (
    COMPARISON_COLOR,
    ERROR_COLOR,
    FIGURE_WIDTH,
    NEUTRAL_COLOR,
    PREDICTION_COLOR,
    FigureSpec,
    add_axes,
    draw_scatter,
    format_compact_number,
)
from vecheck.render.plots.cells import build_comparison_legend
from vecheck.render.plots.labels import truncate_middle
from vecheck.render.plots.markers import draw_rings, find_coincident_points
from vecheck.schemas.plot_data import ComparisonPlotData, PlotData, Point3D
from vecheck.schemas.text import escape_unprintable, format_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type _PointCloud = tuple[Float64Array, str]  # points of shape (n, 3), and their color

# In points.
_VIEW_SIZE = 112
_VIEW_GAP = 12
_LEFT_MARGIN = 54
_BOTTOM_MARGIN = 38
_TOP_MARGIN = 6
_FIGURE_HEIGHT = _BOTTOM_MARGIN + 2 * _VIEW_SIZE + _VIEW_GAP + _TOP_MARGIN
_EXPRESSION_VIEW_SIZE = 146


class _View(NamedTuple):
    """The two dimensions that a view plots, and its grid position. Row 0 is at the bottom."""

    x_dimension: int
    y_dimension: int
    column: int
    row: int


_VIEWS = (_View(0, 1, 0, 0), _View(2, 1, 1, 0), _View(0, 2, 0, 1))  # adjacent views have one axis in common


def build_coordinates_figure(plot_data: PlotData) -> FigureSpec | None:
    """Build three views of a file's coordinates, with the counts of outliers and non-finite positions."""
    if not (plot_data.points or plot_data.unplaced):
        return None
    points = _convert_to_array(plot_data.points)
    outliers = _convert_to_array(plot_data.stray_points)
    error_counts = ((plot_data.unplaced, "with no position"), (plot_data.strays, "far outside (×)"))
    error_labels = [f"{format_count(count, 'cell')}\n{description}" for count, description in error_counts if count]
    draw = partial(_draw_views, point_clouds=[(points, PREDICTION_COLOR)], outliers=outliers, error_labels=error_labels)
    return FigureSpec("Positions", _format_coordinates_caption(plot_data, points, outliers), _FIGURE_HEIGHT, draw)


def _format_coordinates_caption(plot_data: PlotData, points: Float64Array, outliers: Float64Array) -> str:
    source = f"obsm[{plot_data.coordinates_key!r}] of " if plot_data.coordinates_key else ""
    total_suffix = f" of the {plot_data.cells:,}" if plot_data.cells > len(points) else ""
    caption = f"{source}{len(points):,}{total_suffix} cells, from three sides at one scale, in the file's own units."
    if len(points):
        caption += f" They span {_format_extent(points)}."
    if plot_data.strays:
        farthest = ", ".join(map(format_compact_number, outliers[0]))
        caption += f" Far outside the views: {format_count(plot_data.strays, 'cell')}, the farthest at ({farthest})."
    if plot_data.unplaced:
        caption += f" Not drawn: {format_count(plot_data.unplaced, 'cell')} whose position is NaN or infinite."
    return caption + _format_ring_note(points)


def build_coordinate_comparison_figure(comparison: ComparisonPlotData) -> FigureSpec | None:
    """Build three views of both populations, each centered on its mean."""
    if not (comparison.own.points and comparison.other.points):
        return None
    predicted = _center_points(comparison.own.points)
    observed = _center_points(comparison.other.points)
    point_clouds = [(observed, COMPARISON_COLOR), (predicted, PREDICTION_COLOR)]
    caption = _format_comparison_caption(comparison, predicted, observed)
    draw = partial(_draw_views, point_clouds=point_clouds, outliers=_convert_to_array(()), error_labels=[])
    return FigureSpec("Positions at one scale", caption, _FIGURE_HEIGHT, draw, build_comparison_legend(comparison))


def _format_comparison_caption(comparison: ComparisonPlotData, predicted: Float64Array, observed: Float64Array) -> str:
    caption = (
        "Both tissues are centred, and neither is turned or scaled. "
        f"{len(predicted):,} predicted cells span {_format_extent(predicted)}, "
        f"and {len(observed):,} of {escape_unprintable(comparison.name)} span {_format_extent(observed)}."
    )
    omitted_count = sum(len(sample.places) - len(sample.points) for sample in (comparison.own, comparison.other))
    if omitted_count:
        caption += f" Not drawn: {format_count(omitted_count, 'sampled cell')} far outside, or with no position."
    return caption + _format_ring_note(predicted, observed)


def _format_ring_note(*point_clouds: Float64Array) -> str:
    """Return the sentence that explains a ring, or "" if no view of `point_clouds` has one."""
    _, half_width = _compute_bounding_cube(np.vstack(point_clouds))
    projections = (points[:, [view.x_dimension, view.y_dimension]] for points in point_clouds for view in _VIEWS)
    has_ring = any(find_coincident_points(points, 2 * half_width).point_count for points in projections)
    return " A ring marks many cells in one spot." if has_ring else ""


def _convert_to_array(points: Sequence[Point3D]) -> Float64Array:
    return np.array(points, np.float64).reshape(-1, 3)


def _center_points(points: Sequence[Point3D]) -> Float64Array:
    centered_points = _convert_to_array(points)
    centered_points -= centered_points.mean(axis=0)
    return centered_points


def _format_extent(points: Float64Array) -> str:
    return " × ".join(format_compact_number(float(f"{length:.3g}")) for length in np.ptp(points, axis=0))


def _draw_views(
    figure: Figure, point_clouds: list[_PointCloud], outliers: Float64Array, error_labels: list[str]
) -> None:
    center, half_width = _compute_bounding_cube(np.vstack([points for points, _ in point_clouds]))
    # Far from 0, all tick labels would round to the same text, so such an axis is relative to the center.
    origin = np.where(np.abs(center) > 50 * half_width, center, 0)
    limits = (center - origin)[:, None] + [-half_width, half_width]
    clipped_outliers = center - origin + (outliers - center).clip(-0.95 * half_width, 0.95 * half_width)
    for view in _VIEWS:
        axes = _add_view_axes(figure, view, limits, _format_axis_labels(origin))
        dimensions = [view.x_dimension, view.y_dimension]
        for points, color in point_clouds:
            _draw_point_cloud(axes, (points - origin)[:, dimensions], color, half_width)
        axes.plot(*clipped_outliers[:, dimensions].T, "x", color=ERROR_COLOR, markeredgewidth=2, clip_on=False)
        _set_inner_ticks(axes)
        axes.tick_params(labelbottom=not view.row, labelleft=not view.column)
    _draw_error_labels(figure, error_labels)


def _compute_bounding_cube(points: Float64Array) -> tuple[Float64Array, float]:
    """Return the center, of shape (3,), and the half-width of a cube that contains `points` with a margin."""
    lower_bounds = points.min(axis=0) if len(points) else np.zeros(3)
    upper_bounds = points.max(axis=0) if len(points) else np.zeros(3)
    return (lower_bounds + upper_bounds) / 2, 0.55 * (upper_bounds - lower_bounds).max() or 1


def _format_axis_labels(origin: Float64Array) -> list[str]:
    return [
        f"{name} from {format_compact_number(offset)}" if offset else name
        for name, offset in zip("xyz", origin, strict=True)
    ]


def _add_view_axes(figure: Figure, view: _View, limits: Float64Array, axis_labels: list[str]) -> Axes:
    left = _LEFT_MARGIN + view.column * (_VIEW_SIZE + _VIEW_GAP)
    bottom = _BOTTOM_MARGIN + view.row * (_VIEW_SIZE + _VIEW_GAP)
    axes = add_axes(figure, left, bottom, FIGURE_WIDTH - left - _VIEW_SIZE, _FIGURE_HEIGHT - bottom - _VIEW_SIZE)
    axes.set(xlim=limits[view.x_dimension], ylim=limits[view.y_dimension])
    axes.set_xlabel("" if view.row else axis_labels[view.x_dimension])
    axes.set_ylabel("" if view.column else axis_labels[view.y_dimension], labelpad=0)
    return axes


def _draw_point_cloud(axes: Axes, points: Float64Array, color: str, half_width: float) -> None:
    """Draw `points` of shape (n, 2), and circle those that would appear as one dot."""
    draw_scatter(axes, points[:, 0], points[:, 1], color, size=4)
    draw_rings(axes, find_coincident_points(points, 2 * half_width).centers, color)


def _set_inner_ticks(axes: Axes) -> None:
    """Set ticks away from the axis limits, where their labels would overlap those of the adjacent view."""
    for axis in (axes.xaxis, axes.yaxis):
        lower_limit, upper_limit = axis.get_view_interval()
        step = float(f"{(upper_limit - lower_limit) / 3:.1g}")
        margin = (upper_limit - lower_limit) / 12
        ticks = step * np.arange(np.ceil((lower_limit + margin) / step), np.floor((upper_limit - margin) / step) + 1)
        axis.set_ticks(ticks, [format_compact_number(tick) for tick in ticks])
    axes.tick_params(labelsize=9, pad=2)


def _draw_error_labels(figure: Figure, error_labels: list[str]) -> None:
    """Draw `error_labels` in the unused top right cell of the grid."""
    x = (_LEFT_MARGIN + 1.5 * _VIEW_SIZE + _VIEW_GAP) / FIGURE_WIDTH
    y = 1 - (_TOP_MARGIN + _VIEW_SIZE / 2) / _FIGURE_HEIGHT
    figure.text(x, y, "\n\n".join(error_labels), color=ERROR_COLOR, weight="bold", ha="center", va="center")


def build_spatial_expression_figure(comparison: ComparisonPlotData) -> FigureSpec | None:
    """Build one view per population, with the cells colored by the first principal component of expression."""
    if not (comparison.own.points and comparison.other.points):
        return None
    caption = (
        "Each tissue along its two longest axes, at its own scale. "
        f"A cell's colour is its first principal component of {escape_unprintable(comparison.frame)}, "
        "from purple to green. Patches of one colour show that like cells lie together."
    ) + _format_ring_note(_center_points(comparison.own.points))
    draw = partial(_draw_spatial_expression, comparison=comparison)
    return FigureSpec("Expression in space", caption, _EXPRESSION_VIEW_SIZE + 22, draw)


def _draw_spatial_expression(figure: Figure, comparison: ComparisonPlotData) -> None:
    from matplotlib.colors import LinearSegmentedColormap

    colormap = LinearSegmentedColormap.from_list("component", ["#b04fe0", NEUTRAL_COLOR, "#1fae4b"])
    min_value, max_value = np.percentile(comparison.other.first_component, [15, 85])
    subplots = (
        (comparison.own, "prediction", 2),
        (comparison.other, truncate_middle(escape_unprintable(comparison.name), 20), FIGURE_WIDTH / 2 + 2),
    )
    for sample, title, left in subplots:
        colors = colormap((np.array(sample.first_component) - min_value) / (max_value - min_value or 1))
        _draw_principal_plane(figure, _center_points(sample.points), colors, title, left)


def _draw_principal_plane(figure: Figure, points: Float64Array, colors: Float64Array, title: str, left: float) -> None:
    """Project centered `points` of shape (n, 3) on their two longest principal axes, and draw them."""
    x, y = (points @ np.linalg.eigh(points.T @ points).eigenvectors[:, 1:]).T
    half_width = 1.05 * np.abs([x, y]).max() or 1
    limits = (-half_width, half_width)
    axes = add_axes(figure, left, 2, FIGURE_WIDTH - left - _EXPRESSION_VIEW_SIZE, 20, xlim=limits, ylim=limits)
    draw_scatter(axes, x, y, colors, size=12, alpha=0.9)
    draw_rings(axes, find_coincident_points(np.column_stack([x, y]), 2 * half_width).centers, NEUTRAL_COLOR)
    axes.set_title(title, size=11)
    axes.set_axis_off()
