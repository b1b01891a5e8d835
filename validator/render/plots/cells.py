"""Figures of a cell population: labels, clusters and the PCA embedding."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.render.plots.bar_chart import BarChartRow, build_bar_chart
from vecheck.render.plots.canvas import (
    COMPARISON_COLOR,
    ERROR_COLOR,
    PREDICTION_COLOR,
    FigureSpec,
    Legend,
    add_axes,
    draw_scatter,
    format_percent_tick,
    set_ticks,
)
from vecheck.render.plots.genes import format_sample_sizes
from vecheck.render.plots.markers import draw_labels, draw_rings, find_coincident_points
from vecheck.schemas.plot_data import ComparisonPlotData, PlotData
from vecheck.schemas.text import escape_unprintable, format_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_EMBEDDING_HEIGHT = 262  # points


def build_comparison_legend(comparison: ComparisonPlotData) -> Legend:
    """Build the legend of a figure that shows both the prediction and the compared population."""
    return ("series-prediction", "prediction"), ("series-comparison", escape_unprintable(comparison.name))


def build_label_counts_figure(plot_data: PlotData) -> FigureSpec | None:
    """Build a bar chart of the cell count per label, highlighting missing and unknown labels."""
    rows = _build_label_count_rows(plot_data)
    if not rows:
        return None
    location = f" in obs[{plot_data.label_column!r}]" if plot_data.label_column else ""
    caption = f"The number of cells with each label{location}."
    if plot_data.unlabelled:
        caption += f" Without a label: {format_count(plot_data.unlabelled, 'cell')}."
    has_errors = plot_data.unlabelled or plot_data.doubted_labels
    legend = (("series-error", "no label, or not a known one"),) if has_errors else ()
    return build_bar_chart("Labels", caption, rows, "cells", legend=legend)


def _build_label_count_rows(plot_data: PlotData) -> list[BarChartRow]:
    rows = []
    if plot_data.unlabelled:
        rows.append(BarChartRow("(no label)", f"{plot_data.unlabelled:,}", (plot_data.unlabelled,), (ERROR_COLOR,)))
    for label, count in plot_data.composition:
        color = ERROR_COLOR if label in plot_data.doubted_labels else PREDICTION_COLOR
        rows.append(BarChartRow(label if label.strip() else repr(label), f"{count:,}", (count,), (color,)))
    return rows


def build_label_fractions_figure(comparison: ComparisonPlotData) -> FigureSpec | None:
    """Build a bar chart of the fraction of cells per label in both populations."""
    if not comparison.labels:
        return None
    caption = "The share of the cells with each label. The first figure is the prediction's."
    return _build_fractions_figure("Shares of labels", caption, comparison.labels, comparison)


def build_cluster_fractions_figure(comparison: ComparisonPlotData) -> FigureSpec:
    """Build a bar chart of the fraction of cells per cluster in both populations."""
    cluster_names = (f"cluster {number}" for number in range(1, len(comparison.centres) + 1))
    caption = (
        f"Each cell counts for the nearest cluster of {escape_unprintable(comparison.frame)}, whatever its label. "
        f"Measured on up to {format_sample_sizes(comparison)}. The first figure is the prediction's."
    )
    fractions = zip(cluster_names, comparison.own.shares, comparison.other.shares, strict=True)
    return _build_fractions_figure("Shares of types", caption, fractions, comparison)


def _build_fractions_figure(
    title: str, caption: str, fractions: Iterable[tuple[str, float, float]], comparison: ComparisonPlotData
) -> FigureSpec:
    colors = (PREDICTION_COLOR, COMPARISON_COLOR)
    rows = [
        BarChartRow(name, f"{predicted:.1%} / {observed:.1%}", (predicted, observed), colors)
        for name, predicted, observed in fractions
    ]
    legend = build_comparison_legend(comparison)
    return build_bar_chart(
        title, caption, rows, "share of the cells", legend=legend, tick_formatter=format_percent_tick
    )


def build_embedding_figure(comparison: ComparisonPlotData) -> FigureSpec:
    """Build a scatter plot of both populations in the first two principal components."""
    caption = (
        f"{len(comparison.own.places):,} predicted cells and {len(comparison.other.places):,} of "
        f"{escape_unprintable(comparison.name)}, in the first two principal components of "
        f"{escape_unprintable(comparison.frame)}. The numbers mark its clusters."
    )
    all_points = _pad_to_two_components([*comparison.own.places, *comparison.other.places, *comparison.centres])
    axis_lengths = np.ptp(all_points, axis=0)
    rings = find_coincident_points(
        _pad_to_two_components(comparison.own.places), np.where(axis_lengths, axis_lengths, 1)
    )
    if rings.point_count:
        caption += (
            f" Circled: {format_count(rings.point_count, 'predicted cell')} "
            f"in {format_count(len(rings.centers), 'spot')}, too close to tell apart."
        )
    draw = partial(_draw_embedding, comparison=comparison, ring_centers=rings.centers)
    return FigureSpec("Both populations", caption, _EMBEDDING_HEIGHT, draw, build_comparison_legend(comparison))


def _draw_embedding(figure: Figure, comparison: ComparisonPlotData, ring_centers: Float64Array) -> None:
    axes = add_axes(figure, top=6, xlabel="component 1", ylabel="component 2")
    for sample, color in ((comparison.other, COMPARISON_COLOR), (comparison.own, PREDICTION_COLOR)):
        x, y = _pad_to_two_components(sample.places).T
        draw_scatter(axes, x, y, color)
    draw_rings(axes, ring_centers, PREDICTION_COLOR)
    centroids = _pad_to_two_components(comparison.centres)
    axes.update_datalim(centroids)
    axes.autoscale_view()
    draw_labels(axes, [str(number) for number in range(1, len(centroids) + 1)], centroids, ring_centers)
    set_ticks(axes.xaxis)
    set_ticks(axes.yaxis)


def _pad_to_two_components(projections: Sequence[tuple[float, ...]]) -> Float64Array:
    """Return an array of shape (n, 2). A panel of one gene has no second component, which is then 0."""
    return np.array([(*projection, 0)[:2] for projection in projections], np.float64).reshape(-1, 2)
