"""A model of measured positions. Every statistic is invariant to translation, and only the extents have a unit."""

import math
from typing import NamedTuple

import numpy as np

from vecheck.arrays import (
    Float32Array,
    Float64Array,
    IndexArray,
    build_distance_factors,
    compute_quantile,
    compute_squared_distances,
    find_run_boundaries,
    make_even_slices,
    sample_stratified_rows,
)
from vecheck.profiling.obs_stats import compute_max_edge_fraction, compute_principal_extents, trim_outlier_points
from vecheck.profiling.stage_comparison.cell_model import DuplicateStats

_MAX_POINTS = 5000
_MAX_GRAPH_POINTS = 400
_MIN_PART_FRACTION = 0.04
_MIN_CONTINUOUS_LEVELS = 50
_NEIGHBOR_COUNT = 8
_NEIGHBORHOOD_FRACTION = 0.025
_ROWS_PER_DISTANCE_BLOCK = 64  # fits in the CPU cache


class GeometryStats(NamedTuple):
    """The shape of a tissue. Distances are in units of its radius."""

    principal_extents: Float64Array  # standard deviations, in descending order
    max_edge_fraction: float  # the fraction of the cells at the densest face of the tissue
    min_edge_fraction: float  # the fraction of the cells at the sparsest end of the two widest coordinate axes
    axis_inequality: float  # the smaller of max / min - 1 over the axes' standard deviations and over their ranges
    outlier_distance: float  # the 99.8th percentile of the distances from the center, over their 75th percentile
    radial_spread: float  # the coefficient of variation of the distances from the center
    gap_width: float  # the widest gap between two parts of the tissue
    bisection_residual: float  # the fraction of a principal axis' variance that remains after its best split in two
    clipped_fraction: float  # the cells tied at an axis' minimum or maximum, in excess of any other tie
    neighborhood_radius: float  # first decile of the radius that holds _NEIGHBORHOOD_FRACTION of the positions
    duplicates: DuplicateStats


def measure_geometry(coordinates: Float32Array | None) -> GeometryStats | None:
    """Measure `coordinates` (cells, 3). Return None if they are absent, not finite, or a single point."""
    if coordinates is None or not np.isfinite(coordinates).all() or (coordinates == coordinates[0]).all():
        return None
    points = coordinates.take(sample_stratified_rows(len(coordinates), _MAX_POINTS), axis=0)
    inliers = trim_outlier_points(points)
    extents = compute_principal_extents(inliers)
    radius = max(float(np.linalg.norm(extents)), 1e-30)
    sorted_points = points.take(np.lexsort(points.T), axis=0).astype(np.float64, order="F")
    boundaries = find_run_boundaries(np.cumsum(np.diff(sorted_points, axis=0, prepend=0).any(axis=1)))
    group_sizes = np.diff(boundaries)
    graph_rows = boundaries[sample_stratified_rows(len(group_sizes), _MAX_GRAPH_POINTS)]
    graph_points = (sorted_points[graph_rows] - inliers.mean(axis=0)) / radius
    distances = np.sqrt(compute_squared_distances(graph_points, graph_points).clip(0))
    neighbor_rank = math.ceil(_NEIGHBORHOOD_FRACTION * (len(distances) - 1))
    median_distances = np.linalg.norm(sorted_points - [compute_quantile(axis, 0.5) for axis in inliers.T], axis=1)
    radii = np.linalg.norm(inliers - inliers.mean(axis=0), axis=1)
    return GeometryStats(
        principal_extents=extents,
        max_edge_fraction=compute_max_edge_fraction(inliers),
        min_edge_fraction=_compute_min_edge_fraction(inliers),
        axis_inequality=_compute_axis_inequality(coordinates.astype(np.float64, order="F")),
        outlier_distance=compute_quantile(median_distances, 0.998)
        / max(compute_quantile(median_distances, 0.75), 1e-30),
        radial_spread=float(radii.std() / max(radii.mean(), 1e-30)),
        gap_width=_find_widest_gap(distances),
        bisection_residual=_compute_bisection_residual(inliers),
        clipped_fraction=max(map(_compute_clipped_fraction, points.T)),
        neighborhood_radius=compute_quantile(np.partition(distances, neighbor_rank)[:, neighbor_rank], 0.1),
        duplicates=DuplicateStats.from_copy_counts(np.repeat(group_sizes - 1, group_sizes)),
    )


def _compute_min_edge_fraction(points: Float64Array) -> float:
    """Count the outer tenth of each range. A uniform square gives 0.1, and a disc 0.05."""
    widest_axes: Float64Array = points[:, points.std(axis=0).argsort()[1:]]
    minima, maxima = widest_axes.min(axis=0), widest_axes.max(axis=0)
    margins = (maxima - minima) / 10
    is_at_edge = np.hstack([widest_axes < minima + margins, widest_axes > maxima - margins])
    return float(is_at_edge.mean(axis=0).min())


def _compute_axis_inequality(points: Float64Array) -> float:
    scales = (points.std(axis=0), np.ptp(points, axis=0))
    return min(float(scale.max() / scale.min()) - 1 if scale.all() else math.inf for scale in scales)


def _compute_bisection_residual(points: Float64Array) -> float:
    """Apply Otsu's method to the two longest principal axes. A normal axis gives 0.36, and a uniform one 0.25."""
    centered = points - points.mean(axis=0)
    scatter = centered.T @ centered
    axes = np.linalg.eigh(scatter)[1][:, 1:]
    projections = np.sort(axes.T @ centered.T).T
    lower_sizes = np.arange(1, len(points))[:, None]
    between_variances = projections.cumsum(axis=0)[:-1] ** 2 / (lower_sizes * (len(points) - lower_sizes))
    return 1 - float((between_variances.max(axis=0) / np.maximum(projections.var(axis=0), 1e-60)).max())


def _compute_clipped_fraction(values: Float32Array) -> float:
    """Return 0 for an axis of few levels, such as the sections, whose first and last level can be the largest."""
    tie_sizes = np.diff(find_run_boundaries(np.sort(values)))
    if len(tie_sizes) < _MIN_CONTINUOUS_LEVELS:
        return 0.0
    return int(tie_sizes[[0, -1]].max() - tie_sizes[1:-1].max()) / len(values)


def _find_widest_gap(distances: Float64Array) -> float:
    """Return the longest edge of the minimum spanning tree that has _MIN_PART_FRACTION of the points on each side."""
    point_count = len(distances)
    edge_lengths = np.zeros(point_count)  # in Prim's order, every single-linkage cluster is a contiguous range
    is_visited = np.zeros(point_count, bool)
    tree_distances = np.full(point_count, np.inf)
    point = int(distances.sum(axis=1).argmin())
    for step in range(1, point_count):
        is_visited[point] = True
        np.minimum(tree_distances, distances[point], out=tree_distances)
        tree_distances[is_visited] = np.inf
        point = int(tree_distances.argmin())
        edge_lengths[step] = tree_distances[point]
    part_size = max(math.ceil(_MIN_PART_FRACTION * point_count), 4)
    for step in np.argsort(-edge_lengths, kind="stable").tolist():
        is_inside = part_size <= step <= point_count - part_size
        if is_inside and edge_lengths[step] >= edge_lengths[step - part_size + 1 : step + part_size].max():
            return float(edge_lengths[step])
    return 0.0


def _find_neighbors(left: Float64Array, right: Float64Array, rows: slice) -> IndexArray:
    """Search with the factors of `build_distance_factors`. Of equally distant points, the first ones are selected."""
    distances = left[rows] @ right.T
    np.fill_diagonal(distances[:, rows], np.inf)
    row_indices = np.arange(len(distances))
    neighbors = np.empty((len(distances), _NEIGHBOR_COUNT), np.intp)
    for rank in range(_NEIGHBOR_COUNT):  # for so few neighbors, this is faster than argpartition
        neighbors[:, rank] = distances.argmin(axis=1)
        distances[row_indices, neighbors[:, rank]] = np.inf
    return neighbors


def compute_morans_i(projections: Float32Array, coordinates: Float32Array) -> float:
    """Return Moran's I of `projections` (cells, components) over each cell's nearest neighbors."""
    if len(projections) <= _NEIGHBOR_COUNT:
        return math.nan
    centered_coordinates = coordinates.astype(np.float64) - coordinates.mean(axis=0, dtype=np.float64)
    left, right = build_distance_factors(centered_coordinates, centered_coordinates)
    row_slices = make_even_slices(len(projections), 1 + len(projections) // _ROWS_PER_DISTANCE_BLOCK)
    neighbors = np.concatenate([_find_neighbors(left, right, rows) for rows in row_slices])
    centered = (projections - projections.mean(axis=0)).astype(np.float64)
    spatial_lags = centered[neighbors].mean(axis=1)
    return float(np.vdot(centered, spatial_lags)) / max(float(np.vdot(centered, centered)), 1e-20)
