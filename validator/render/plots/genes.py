"""Scatter plots with one point per gene."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vecheck.render.plots.canvas import (
    ERROR_COLOR,
    PREDICTION_COLOR,
    TEXT_COLOR,
    FigureSpec,
    TickFormatter,
    add_axes,
    draw_scatter,
    format_compact_number,
    format_percent_tick,
    set_ticks,
)
from vecheck.render.plots.labels import truncate_middle
from vecheck.schemas.plot_data import SCATTER_GRID_SIZE, BinnedScatter, ComparisonPlotData, GeneOrderPlotData, PlotData
from vecheck.schemas.text import escape_unprintable, format_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FIGURE_HEIGHT = 262  # points


def build_gene_order_figure(plot_data: PlotData) -> FigureSpec | None:
    """Build a scatter plot of each gene's column index in the file against its index in the panel."""
    gene_order = plot_data.gene_order
    if not gene_order:
        return None
    draw = partial(_draw_gene_order, gene_order=gene_order)
    legend = (("series-prediction", "in order"), ("series-error", "out of place, missing or extra"))
    return FigureSpec("Order of the genes", _format_gene_order_caption(gene_order), _FIGURE_HEIGHT, draw, legend)


def _format_gene_order_caption(gene_order: GeneOrderPlotData) -> str:
    sentences = [
        "Each gene's column in the file, against its place in the panel, by its exact name.",
        f"In the panel's order: {format_count(sum(gene_order.in_place.counts), 'gene')}.",
        f"Out of place: {sum(gene_order.misplaced.counts):,}.",
    ]
    if missing_count := sum(gene_order.missing.counts):
        sentences.append(f"Missing from the file, and marked at the bottom: {missing_count:,}.")
    if extra_count := sum(gene_order.extra.counts):
        sentences.append(f"Not in the panel or repeated, and marked at the left: {extra_count:,}.")
    return " ".join(sentences)


def _draw_gene_order(figure: Figure, gene_order: GeneOrderPlotData) -> None:
    max_index = gene_order.in_place.top
    axes = _add_square_axes(
        figure, max_index, "place in the panel", "column in the file", format_compact_number, lower_margin=0.08
    )
    misplaced_marker_size = 30 if len(gene_order.misplaced.squares) < 20 else 7
    draw_scatter(axes, *_compute_bin_coordinates(gene_order.in_place), PREDICTION_COLOR, alpha=1)
    draw_scatter(axes, *_compute_bin_coordinates(gene_order.misplaced), ERROR_COLOR, misplaced_marker_size, alpha=1)
    missing_x, _ = _compute_bin_coordinates(gene_order.missing)
    _, extra_y = _compute_bin_coordinates(gene_order.extra)
    axes.vlines(missing_x, -0.07 * max_index, -0.02 * max_index, ERROR_COLOR, linewidth=2)
    axes.hlines(extra_y, -0.07 * max_index, -0.02 * max_index, ERROR_COLOR, linewidth=2)


def build_gene_means_figure(comparison: ComparisonPlotData) -> FigureSpec:
    """Build a parity plot of the mean expression of each gene."""
    gene_count = sum(comparison.gene_means.counts)
    caption = (
        f"The mean of each of the {format_count(gene_count, 'gene')}, in {format_sample_sizes(comparison)}. "
        f"A gene on the line has the same mean in both. Furthest from it: {', '.join(comparison.furthest)}."
    )
    if comparison.negative_means:
        caption += f" Drawn at 0: {format_count(comparison.negative_means, 'negative mean')}."
    draw = partial(
        _draw_parity_plot, scatter=comparison.gene_means, name=comparison.name, tick_formatter=format_compact_number
    )
    return FigureSpec("Gene means", caption, _FIGURE_HEIGHT, draw)


def build_zero_fractions_figure(comparison: ComparisonPlotData) -> FigureSpec:
    """Build a parity plot of the fraction of zeros of each gene."""
    caption = (
        f"The share of the cells in which each gene is 0, in {format_sample_sizes(comparison)}. "
        "Smoothed genes lie below the line, and genes that are always 0 lie along the top."
    )
    draw = partial(
        _draw_parity_plot, scatter=comparison.zeros, name=comparison.name, tick_formatter=format_percent_tick
    )
    return FigureSpec("Share of zeros", caption, _FIGURE_HEIGHT, draw)


def format_sample_sizes(comparison: ComparisonPlotData) -> str:
    """Format the number of sampled cells in both populations, for a caption."""
    name = escape_unprintable(comparison.name)
    return f"{comparison.own.sampled:,} predicted cells and {comparison.other.sampled:,} of {name}"


def _draw_parity_plot(figure: Figure, scatter: BinnedScatter, name: str, tick_formatter: TickFormatter) -> None:
    """Plot the prediction against the population `name`. Marker size increases with the number of genes in a bin."""
    x_label = truncate_middle(escape_unprintable(name), 34)
    axes = _add_square_axes(figure, scatter.top, x_label, "prediction", tick_formatter)
    axes.plot([0, scatter.top], [0, scatter.top], color=TEXT_COLOR, linestyle="--", linewidth=0.9)
    draw_scatter(axes, *_compute_bin_coordinates(scatter), PREDICTION_COLOR, 9 + 5 * np.log2(scatter.counts))


def _add_square_axes(
    figure: Figure,
    max_value: float,
    x_label: str,
    y_label: str,
    tick_formatter: TickFormatter,
    lower_margin: float = 0.03,
) -> Axes:
    limits = (-lower_margin * max_value, 1.03 * max_value)
    axes = add_axes(figure, left=58, top=6, right=24, xlim=limits, ylim=limits, xlabel=x_label, ylabel=y_label)
    set_ticks(axes.xaxis, 6, tick_formatter)
    set_ticks(axes.yaxis, 6, tick_formatter)
    return axes


def _compute_bin_coordinates(scatter: BinnedScatter) -> tuple[Any, Any]:
    """Convert flat bin indices to arrays (x, y) in data units."""
    rows, columns = np.divmod(np.array(scatter.squares, np.intp), SCATTER_GRID_SIZE)
    return columns * scatter.top / (SCATTER_GRID_SIZE - 1), rows * scatter.top / (SCATTER_GRID_SIZE - 1)
