"""Histograms of X: the cell totals and the values."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vecheck.render.plots.canvas import (
    ERROR_COLOR,
    FIGURE_WIDTH,
    PREDICTION_COLOR,
    TEXT_COLOR,
    FigureSpec,
    add_axes,
    format_compact_number,
    set_ticks,
)
from vecheck.schemas.plot_data import Histogram, PlotData
from vecheck.schemas.text import format_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FIGURE_HEIGHT = 200  # points
_COUNT_AXIS_MIN = 0.5  # below 1, so that a count of 1 has a visible bar on the logarithmic axis


def build_cell_totals_figure(plot_data: PlotData) -> FigureSpec | None:
    """Build a histogram of log10 of the cell totals, with a separate bar for totals of 0."""
    if not (plot_data.log10_totals or plot_data.zero_totals):
        return None
    title = "Library sizes" if plot_data.holds_counts else "Implied library sizes"
    draw = partial(_draw_cell_totals, plot_data=plot_data)
    return FigureSpec(title, _format_cell_totals_caption(plot_data), _FIGURE_HEIGHT, draw)


def _format_cell_totals_caption(plot_data: PlotData) -> str:
    if plot_data.holds_counts:
        caption = "The sum of the counts in every cell."
    else:
        caption = f"The sum of expm1(X) in every cell. Log-normalised cells stand at {plot_data.target_sum:,.0f}."
    if plot_data.zero_totals:
        caption += f" The library size is 0 in {plot_data.zero_totals:,} of {format_count(plot_data.cells, 'cell')}."
    if plot_data.flawed_cells:
        caption += f" Negative and non-finite values count as 0, in {format_count(plot_data.flawed_cells, 'cell')}."
    return caption


def _draw_cell_totals(figure: Figure, plot_data: PlotData) -> None:
    axes = _draw_histogram(figure, "cells", plot_data.log10_totals, plot_data.zero_totals, "0")
    reference_total = plot_data.max_total if plot_data.holds_counts else plot_data.target_sum
    limits = _compute_log10_limits(plot_data.log10_totals, reference_total)
    axes.set(xlim=limits, xlabel="library size (log scale)")
    set_ticks(axes.xaxis, 4, lambda exponent, _: format_compact_number(10.0**exponent), integer=True)
    if reference_total:
        label = f"{'at most' if plot_data.holds_counts else 'expected'} {reference_total:,.0f}"
        _draw_reference_line(axes, math.log10(reference_total), label, limits)


def _compute_log10_limits(histogram: Histogram | None, reference_total: float | None) -> tuple[int, int]:
    """Return integer exponents that enclose `histogram` and half a decade on each side of `reference_total`."""
    bounds = [histogram.start, histogram.stop] if histogram else []
    if reference_total:
        bounds += [math.log10(reference_total) - 0.5, math.log10(reference_total) + 0.5]
    return math.floor(min(bounds, default=0)), math.ceil(max(bounds, default=1))


def _draw_reference_line(axes: Axes, x: float, label: str, limits: tuple[int, int]) -> None:
    x_min, x_max = limits
    label_x = min(max((x - x_min) / (x_max - x_min), 0.25), 0.75)
    axes.axvline(x, color=TEXT_COLOR, linestyle="--", linewidth=0.9)
    axes.text(label_x, 1.03, label, transform=axes.transAxes, ha="center", size=10)


def build_value_histogram_figure(plot_data: PlotData) -> FigureSpec | None:
    """Build a histogram of the positive values, with separate bars for negative and non-finite values."""
    if not (plot_data.values or plot_data.negative or plot_data.nonfinite):
        return None
    draw = partial(_draw_values, plot_data=plot_data)
    return FigureSpec("Values of X", _format_values_caption(plot_data), _FIGURE_HEIGHT, draw)


def _format_values_caption(plot_data: PlotData) -> str:
    caption = "The bars above 0 are estimated from a sample of cells."
    if plot_data.values:
        caption += f" The highest value is {format_compact_number(plot_data.values.stop)}."
    if not plot_data.holds_counts:
        caption += f" A log-normalised value is at most {math.log1p(plot_data.target_sum):.1f}."
    if plot_data.negative:
        caption += (
            f" One bar holds the {format_count(plot_data.negative, 'value')} below 0,"
            f" of which the lowest is {format_compact_number(plot_data.lowest)}."
        )
    if plot_data.nonfinite:
        caption += f" NaN or infinite: {format_count(plot_data.nonfinite, 'value')}."
    if plot_data.zeros:
        caption += f" Not drawn: {format_count(plot_data.zeros, 'zero')}."
    return caption


def _draw_values(figure: Figure, plot_data: PlotData) -> None:
    histogram = plot_data.values
    axes = _draw_histogram(figure, "values", histogram, plot_data.nonfinite, "NaN, inf", plot_data.negative)
    x_min = histogram.start if histogram else 0
    x_max = histogram.stop if histogram else 1
    if plot_data.negative:
        x_min = min(plot_data.lowest, -x_max / 50)  # a minimum width keeps the bar visible
        axes.bar(x_min, plot_data.negative, -x_min, align="edge", color=ERROR_COLOR)
        _annotate_count(axes, x_min, plot_data.negative, "left")
    margin = (x_max - x_min) / 40
    axes.set(xlim=(x_min - margin, x_max + margin), xlabel="value")
    set_ticks(axes.xaxis, 4 if x_max - x_min > 1e4 else 7)


def _draw_histogram(
    figure: Figure,
    unit: str,
    histogram: Histogram | None,
    off_axis_count: int,
    off_axis_label: str,
    extra_bar_count: int = 0,
) -> Axes:
    """Draw `histogram` with a logarithmic count axis, and return its axes.

    `off_axis_count` items have no position on the x axis, and get a bar in separate axes on the left. The count axis
    also covers `extra_bar_count`, the height of a bar that the caller adds.
    """
    max_count = max(off_axis_count, extra_bar_count, *(histogram.counts if histogram else ()), 3)
    y_max = max_count * (max_count / _COUNT_AXIS_MIN) ** 0.14
    y_options: dict[str, Any] = {"yscale": "log", "ylim": (_COUNT_AXIS_MIN, y_max)}
    axes = leftmost_axes = add_axes(figure, left=104 if off_axis_count else 52, **y_options)
    if off_axis_count:
        leftmost_axes = add_axes(figure, right=FIGURE_WIDTH - 92, xlim=(-1, 1), **y_options)
        _draw_off_axis_bar(leftmost_axes, off_axis_count, off_axis_label)
        _hide_y_axis(axes)
    _label_count_axis(leftmost_axes, unit, max_count)
    if histogram:
        edges = np.linspace(histogram.start, histogram.stop, len(histogram.counts) + 1)
        heights = np.maximum(histogram.counts, _COUNT_AXIS_MIN)
        axes.stairs(heights, edges, baseline=_COUNT_AXIS_MIN, fill=True, color=PREDICTION_COLOR)
    return axes


def _draw_off_axis_bar(axes: Axes, count: int, label: str) -> None:
    axes.bar(0, count, 1, color=ERROR_COLOR)
    axes.set_xticks([0], [label])
    _annotate_count(axes, 0, count, "center")


def _hide_y_axis(axes: Axes) -> None:
    axes.spines["left"].set_visible(False)
    axes.set_yticks([])
    axes.minorticks_off()


def _label_count_axis(axes: Axes, unit: str, max_count: int) -> None:
    exponents = range(0, int(math.log10(max_count)) + 1, 2 if max_count >= 1e6 else 1)
    ticks = [10**exponent for exponent in exponents]
    axes.set_yticks(ticks, [format_compact_number(tick) for tick in ticks])
    axes.set_ylabel(f"{unit} (log scale)", labelpad=2)
    axes.minorticks_off()


def _annotate_count(axes: Axes, x: float, count: int, alignment: str) -> None:
    text = f"{count:,}" if count < 100_000 else format_compact_number(float(f"{count:.2g}"))
    axes.annotate(text, (x, count), (0, 3), textcoords="offset points", ha=alignment, size=10, weight="bold")
