"""Horizontal bar charts. Each label is above its bar, so that the chart fits a phone viewport."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from vecheck.render.plots.canvas import (
    PREDICTION_COLOR,
    TEXT_COLOR,
    FigureSpec,
    Legend,
    TickFormatter,
    add_axes,
    format_compact_number,
    set_ticks,
)
from vecheck.render.plots.labels import shorten_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In points.
_ROW_HEIGHT = 29
_BOTTOM_MARGIN = 38
_TOP_MARGIN = 4
# In rows, from the top of the row.
_LABEL_OFFSET = 0.42
_BAR_OFFSET = 0.7

_MAX_ROW_CHARACTERS = 41


class BarChartRow(NamedTuple):
    """A row with one bar per element of `values`. With `interval`, it has a point and an error bar instead.

    `label_prefix` precedes `label`, and is never shortened.
    """

    label: str
    annotation: str
    values: tuple[float, ...]
    colors: tuple[str, ...] = (PREDICTION_COLOR,)
    interval: tuple[float, float] | None = None
    label_prefix: str = ""


def build_bar_chart(
    title: str,
    caption: str,
    rows: Sequence[BarChartRow],
    x_label: str,
    *,
    legend: Legend = (),
    reference_value: float | None = None,
    tick_formatter: TickFormatter = format_compact_number,
) -> FigureSpec:
    """Build a chart of `rows`, with a vertical reference line at `reference_value` if provided."""
    draw = partial(
        _draw_bar_chart, rows=rows, x_label=x_label, reference_value=reference_value, tick_formatter=tick_formatter
    )
    height = _ROW_HEIGHT * len(rows) + _BOTTOM_MARGIN + _TOP_MARGIN
    alt_text = "; ".join(f"{row.label_prefix}{row.label} {row.annotation}" for row in rows)
    return FigureSpec(title, caption, height, draw, legend, alt_text)


def _draw_bar_chart(
    figure: Figure,
    rows: Sequence[BarChartRow],
    x_label: str,
    reference_value: float | None,
    tick_formatter: TickFormatter,
) -> None:
    axes = add_axes(figure, 14, _BOTTOM_MARGIN, 14, _TOP_MARGIN, xlabel=x_label, ylim=(len(rows), 0), yticks=[])
    axes.spines["left"].set_visible(False)
    max_label_width = _MAX_ROW_CHARACTERS - max(len(row.label_prefix + row.annotation) for row in rows)
    short_labels = shorten_labels((row.label for row in rows), max_label_width)
    for index, row in enumerate(rows):
        _draw_row_text(axes, row._replace(label=short_labels[row.label]), index + _LABEL_OFFSET)
        if row.interval:
            _draw_error_bar(axes, row, row.interval, index + _BAR_OFFSET)
        else:
            _draw_bars(axes, row, index + _BAR_OFFSET)
    if reference_value is not None:
        _draw_reference_line(axes, reference_value, len(rows))
    set_ticks(axes.xaxis, formatter=tick_formatter)


def _draw_row_text(axes: Axes, row: BarChartRow, y: float) -> None:
    transform = axes.get_yaxis_transform()
    axes.text(0, y, row.label_prefix + row.label, transform=transform)
    axes.text(1, y, row.annotation, transform=transform, ha="right")


def _draw_error_bar(axes: Axes, row: BarChartRow, interval: tuple[float, float], center_y: float) -> None:
    axes.axhline(center_y, color=TEXT_COLOR, alpha=0.15, linewidth=0.6)
    axes.plot(interval, [center_y] * 2, color=row.colors[0], linewidth=2)
    axes.plot(row.values, [center_y], "o", color=row.colors[0], markersize=6)


def _draw_bars(axes: Axes, row: BarChartRow, center_y: float) -> None:
    thickness = 0.34 / len(row.values)
    tops = [center_y - 0.17 + thickness * index for index in range(len(row.values))]
    # The edge keeps a count of 1 visible on an axis that extends to 100,000.
    edge_colors = [color if value else "none" for value, color in zip(row.values, row.colors, strict=True)]
    axes.barh(tops, row.values, thickness - 0.04, align="edge", color=row.colors, edgecolor=edge_colors, linewidth=1)


def _draw_reference_line(axes: Axes, x: float, row_count: int) -> None:
    """Draw one segment per row, so that the line crosses no label."""
    centers = [index + _BAR_OFFSET for index in range(row_count)]
    axes.vlines([x] * row_count, [y - 0.2 for y in centers], [y + 0.22 for y in centers], TEXT_COLOR, linewidth=1.2)
