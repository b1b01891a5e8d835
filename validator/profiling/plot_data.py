"""The data for the figures of one file. Most checks build it, so it uses only the profile and reads nothing."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, Float64Array, sample_stratified_rows
from vecheck.profiling.matrix_scan import MatrixScan
from vecheck.profiling.obs_stats import compute_median_distances, find_finite_points
from vecheck.profiling.profile import FileProfile, ObsProfile
from vecheck.schemas import Contract, Finding
from vecheck.schemas.plot_data import (
    SCATTER_GRID_SIZE,
    BinnedScatter,
    GeneOrderPlotData,
    Histogram,
    PlotData,
)
from vecheck.schemas.report import MatrixSummary
from vecheck.schemas.text import escape_unprintable, truncate_text

# In units of the 90th percentile of the distances. A cell beyond it would dominate the axis limits of the figure.
OUTLIER_RELATIVE_DISTANCE = 5
_BIN_COUNT = 48
_HISTOGRAM_SAMPLE_SIZE = 100_000
_MAX_POINTS = 1200
_MAX_OUTLIER_POINTS = 20
_MAX_LABELS = 14
_MAX_SUSPECT_LABELS = 6


def build_matrix_summary(scan: MatrixScan) -> MatrixSummary:
    """Summarize `scan` for a report. The minimum, maximum and mean are None if the matrix is empty or not finite."""
    cell_count, gene_count = scan.shape
    min_value = max_value = mean = None
    if scan.size and not scan.nonfinite.count:
        min_value = scan.min_value
        max_value = scan.max_value
        # Rounded, because the last digits of a sum depend on the summation order.
        mean = float(f"{(scan.positive_sum - scan.negative_sum) / scan.size:.8g}")
    return MatrixSummary(
        cells=cell_count, genes=gene_count, min=min_value, max=max_value, mean=mean, nonzero=scan.nonzero_count
    )


def build_plot_data(profile: FileProfile, contract: Contract) -> PlotData:
    """Build the data for the figures that depend on no finding and on no released stage."""
    expression = contract.expression
    fields: dict[str, Any] = {}
    if (scan := profile.x.scan) and scan.size:
        fields |= _build_total_fields(scan, expression.target_sum) | _build_value_fields(scan)
        fields |= {"holds_counts": expression.values == "counts", "max_total": expression.max_total}
    if profile.coordinates is not None and len(profile.coordinates):
        fields |= _build_coordinate_fields(profile.coordinates) | {"coordinates_key": contract.coordinates.key}
    if profile.var.names and not profile.var.matches_panel and contract.genes.names:
        fields["gene_order"] = build_gene_order_plot_data(profile.var.names, contract.genes.names)
    return PlotData.model_construct(target_sum=expression.target_sum, counted=True, **fields)


def _build_total_fields(scan: MatrixScan, target_sum: float) -> dict[str, object]:
    log_ratios = np.log10(scan.cell_totals[scan.cell_totals > 0]) - np.log10(target_sum)
    histogram = None
    if len(log_ratios):
        bin_width = float(max(log_ratios.max(), 1) - min(log_ratios.min(), -1)) / _BIN_COUNT
        # target_sum is at the center of a bin, so rounding errors cannot split its cells between two bins.
        bin_indices = np.rint(log_ratios / bin_width).astype(np.intp)
        start, stop = np.log10(target_sum) + bin_width * np.array([bin_indices.min() - 0.5, bin_indices.max() + 0.5])
        histogram = _build_histogram(start, stop, np.bincount(bin_indices - bin_indices.min()))
    return {
        "cells": scan.shape[0],
        "zero_totals": scan.shape[0] - len(log_ratios),
        "log10_totals": histogram,
        "flawed_cells": int(np.count_nonzero(scan.invalid_value_counts)),
    }


def _build_value_fields(scan: MatrixScan) -> dict[str, object]:
    sample = scan.sample.rows.ravel()
    sample = sample[:: max(1, sample.size // _HISTOGRAM_SAMPLE_SIZE) | 1]
    sample = sample[(sample > 0) & (sample < np.inf)].astype(np.float64)
    histogram = None
    if positive_count := scan.nonzero_count - scan.negative.count - scan.nonfinite.count:
        bin_indices = (sample * (_BIN_COUNT / scan.max_value)).astype(np.intp).clip(max=_BIN_COUNT - 1)
        counts = np.bincount(bin_indices, minlength=_BIN_COUNT) * (positive_count / max(len(sample), 1))
        counts[-1] = max(counts[-1], 1)  # the sample may not contain the maximum
        histogram = _build_histogram(0, scan.max_value, counts)
    return {
        "values": histogram,
        "zeros": scan.size - scan.nonzero_count,
        "negative": scan.negative.count,
        "nonfinite": scan.nonfinite.count,
        "lowest": scan.min_value,
    }


def _build_histogram(start: float, stop: float, counts: Any) -> Histogram:
    integer_counts = tuple(np.rint(counts).astype(np.int64).tolist())
    return Histogram.model_construct(start=float(start), stop=float(stop), counts=integer_counts)


def build_label_fields(obs: ObsProfile, vocabulary: Collection[str], findings: Sequence[Finding]) -> dict[str, object]:
    """Select the most frequent labels, and suspect labels of any frequency. Those that `findings` cite are suspect."""
    if not (label_counts := obs.label_counts):
        return {}
    location = f"/obs/{obs.label_column}"
    cited_labels = {label for finding in findings if finding.location == location for label in finding.examples}
    counts = label_counts.counts
    allowed = set(vocabulary)
    suspect = [label for label in counts if label in cited_labels or (allowed and label not in allowed)]
    displayed = dict.fromkeys([*list(counts)[:_MAX_LABELS], *suspect[:_MAX_SUSPECT_LABELS]])
    composition = [(format_plot_label(label), counts[label]) for label in displayed]
    if omitted_count := len(counts) - len(displayed):
        omitted_cell_count = sum(counts.values()) - sum(counts[label] for label in displayed)
        composition.append((f"{omitted_count:,} other label{'' if omitted_count == 1 else 's'}", omitted_cell_count))
    return {
        "label_column": obs.label_column,
        "composition": tuple(composition),
        "unlabelled": len(label_counts.missing_rows),
        "doubted_labels": tuple(format_plot_label(label) for label in suspect if label in displayed),
    }


def _build_coordinate_fields(coordinates: Float32Array) -> dict[str, object]:
    distances = compute_relative_distances(coordinates)
    inliers = np.flatnonzero(distances <= OUTLIER_RELATIVE_DISTANCE)
    outliers = np.flatnonzero(distances > OUTLIER_RELATIVE_DISTANCE)
    farthest_outliers = outliers[np.argsort(-distances[outliers], kind="stable")[:_MAX_OUTLIER_POINTS]]
    return {
        "cells": len(coordinates),
        "unplaced": len(coordinates) - len(inliers) - len(outliers),
        "strays": len(outliers),
        "points": to_nested_tuples(coordinates[inliers[sample_stratified_rows(len(inliers), _MAX_POINTS)]]),
        "stray_points": to_nested_tuples(coordinates[farthest_outliers]),
    }


def build_gene_order_plot_data(gene_names: Sequence[str], panel_names: Sequence[str]) -> GeneOrderPlotData:
    """Pair each panel index with its column in the file, by exact name. Later duplicates count as extra genes."""
    first_columns = {name: column for column, name in reversed(list(enumerate(gene_names)))}
    columns = np.array([first_columns.get(name, -1) for name in panel_names])
    missing_indices = np.flatnonzero(columns < 0)
    panel_indices = np.flatnonzero(columns >= 0)
    columns = columns[panel_indices]
    extra_columns = np.delete(np.arange(len(gene_names)), columns)
    is_in_order = columns == np.sort(columns)
    axis_limit = max(len(gene_names), len(panel_names))
    return GeneOrderPlotData.model_construct(
        in_place=build_binned_scatter(panel_indices[is_in_order], columns[is_in_order], axis_limit),
        misplaced=build_binned_scatter(panel_indices[~is_in_order], columns[~is_in_order], axis_limit),
        missing=build_binned_scatter(missing_indices, np.zeros_like(missing_indices), axis_limit),
        extra=build_binned_scatter(np.zeros_like(extra_columns), extra_columns, axis_limit),
    )


def build_binned_scatter(x: NDArray[Any], y: NDArray[Any], axis_limit: float) -> BinnedScatter:
    """Count the points (x, y) on a square grid. Both coordinates are clipped to [0, `axis_limit`]."""
    columns, rows = (
        np.rint(values.clip(0, axis_limit) / axis_limit * (SCATTER_GRID_SIZE - 1)).astype(np.intp) for values in (x, y)
    )
    counts = np.bincount(rows * SCATTER_GRID_SIZE + columns)
    bin_indices = np.flatnonzero(counts)
    return BinnedScatter.model_construct(
        top=float(axis_limit), squares=tuple(bin_indices.tolist()), counts=tuple(counts[bin_indices].tolist())
    )


def compute_relative_distances(coordinates: Float32Array) -> Float64Array:
    """Return the Chebyshev distances from the median, divided by their 90th percentile. A non-finite row gives NaN."""
    is_finite = find_finite_points(coordinates)
    relative_distances = np.full(len(coordinates), np.nan)
    if is_finite.any():
        distances = compute_median_distances(coordinates.compress(is_finite, axis=0))
        percentile_index = (len(distances) - 1) * 9 // 10
        percentile = np.partition(distances, percentile_index)[percentile_index]
        relative_distances[is_finite] = distances / percentile if percentile else 0
    return relative_distances


def format_plot_label(label: str) -> str:
    """Truncate an untrusted label, and escape its unprintable characters."""
    return escape_unprintable(truncate_text(label, 40))


def to_nested_tuples(rows: NDArray[Any]) -> tuple[Any, ...]:
    """Convert a 2-D array to a tuple of row tuples."""
    return tuple(map(tuple, rows.tolist()))
