"""Corrections of the spatial coordinates."""

import math

import numpy as np
from scipy.spatial import KDTree

from vecheck.arrays import Float64Array, sample_stratified_rows
from vecheck.scoring.attribution.context import (
    AttributionContext,
    CorrectedPrediction,
    match_points,
)
from vecheck.scoring.attribution.gene_means import sample_balanced_indices
from vecheck.scoring.dataset import CellDataset
from vecheck.scoring.metrics.shape import (
    AXIS_SIGN_ROTATIONS,
    center_points,
    compute_principal_axes,
    require_coordinates,
    to_canonical_frame,
)

SPATIAL_METRIC_NAMES = frozenset({"d2_shape", "occupancy_dice", "scale_log_ratio", "neighborhood_mmd"})
_MAX_RADIUS_RATIO = 1.08
_MAX_CHAMFER_RATIO = 1.3  # relative to the Chamfer distance between two halves of the target
_AXIS_EXTENT_TOLERANCE = 0.02  # in units of the radius, in addition to sampling noise
_MIN_AUTOCORRELATION_RATIO = 0.7
_MAX_SAMPLE_SIZE = 1000
_NEIGHBOUR_COUNT = 8


def _compute_chamfer_distance(first: Float64Array, second: Float64Array) -> float:
    """Return the RMS distance from a point of either set to the nearest point of the other."""
    mean_squares = (
        float(np.mean(KDTree(points).query(queries)[0] ** 2)) for points, queries in ((first, second), (second, first))
    )
    return math.sqrt(sum(mean_squares) / 2)


def _sample_points(points: Float64Array, sample_size: int = _MAX_SAMPLE_SIZE) -> Float64Array:
    return points[sample_stratified_rows(len(points), sample_size)]


def _replace_coordinates(cells: CellDataset, points: Float64Array) -> CellDataset:
    return CellDataset(
        cells.x, points.astype(np.float32), is_column_major=cells.is_column_major, annotations=cells.annotations
    )


def align_coordinates(
    context: AttributionContext, *, keep_overlapping_target: bool = False
) -> tuple[Float64Array, Float64Array]:
    """Return the predicted points, and the target's points aligned to their centroid, radius and orientation.

    With `keep_overlapping_target`, the target is not transformed if the prediction lies inside it, as a subset does.
    """
    points, target_points = (require_coordinates(cells) for cells in context.datasets)
    offsets, radius = center_points(points)
    target_offsets, target_radius = center_points(target_points)
    sample = _sample_points(points)
    if keep_overlapping_target and np.median(KDTree(target_points).query(sample)[0]) < target_radius / 10:
        return points, target_points
    unrotated = target_offsets / max(target_radius, 1e-12)
    rotated = [
        to_canonical_frame(target_points) * signs @ compute_principal_axes(offsets) for signs in AXIS_SIGN_ROTATIONS
    ]
    candidates = [unit_points * radius + points.mean(axis=0) for unit_points in (unrotated, *rotated)]
    distances = np.array([_compute_chamfer_distance(sample, _sample_points(candidate)) for candidate in candidates])
    distances[1:] *= _MAX_CHAMFER_RATIO  # a tissue can be symmetric, so a rotation must fit clearly better
    return points, candidates[int(distances.argmin())]


def correct_tissue_size(context: AttributionContext) -> CorrectedPrediction | None:
    """Scale the coordinates to the target's RMS radius."""
    offsets, radius = center_points(require_coordinates(context.prediction))
    _, target_radius = center_points(require_coordinates(context.target))
    if not (radius > 0 and target_radius > 0):
        return None
    if not max(radius / target_radius, target_radius / radius) > _MAX_RADIUS_RATIO:
        return None
    evidence = f"The tissue's radius is {radius:.3g}, against {target_radius:.3g} in the target."
    return CorrectedPrediction(_replace_coordinates(context.prediction, offsets * target_radius / radius), evidence)


def _standardize_axes(points: Float64Array) -> Float64Array:
    """Scale each axis to unit variance. The factor is capped, because the thickness of a flat tissue is noise."""
    extents = points.std(axis=0)
    min_extent = float(extents.max()) / 5 + 1e-12
    scales: Float64Array = extents.clip(min_extent)
    standardized: Float64Array = center_points(points)[0] / scales
    return standardized


def _move_to_target_points(points: Float64Array, target_points: Float64Array, jitter: float) -> Float64Array:
    """Return a nearby target point for each of `points`. Gaussian noise of scale `jitter` prevents distance ties."""
    destinations = target_points[sample_balanced_indices(len(target_points), len(points))]
    destinations = destinations + np.random.default_rng(0).normal(0, jitter, destinations.shape)
    return destinations[match_points(_standardize_axes(points), _standardize_axes(destinations), _MAX_SAMPLE_SIZE)]


def correct_tissue_shape(context: AttributionContext) -> CorrectedPrediction | None:
    """Move each cell to a nearby position in the target's shape, keeping the prediction's radius."""
    points, target_points = align_coordinates(context)
    sample_size = min(_MAX_SAMPLE_SIZE, len(points), len(target_points) // 2)
    target_rows = sample_balanced_indices(len(target_points), 2 * sample_size)
    first_half, second_half = target_points[target_rows].reshape(2, sample_size, 3)
    extents: list[list[float]] = [to_canonical_frame(array).std(axis=0).tolist() for array in (points, target_points)]
    extent_error = max(abs(extent - expected) for extent, expected in zip(*extents, strict=True))
    is_stretched = extent_error > _AXIS_EXTENT_TOLERANCE + 2 / math.sqrt(sample_size)
    noise_distance = _compute_chamfer_distance(first_half, second_half)
    distance = _compute_chamfer_distance(_sample_points(points, sample_size), first_half)
    if not (is_stretched or distance > _MAX_CHAMFER_RATIO * noise_distance):
        return None
    corrected_points = _move_to_target_points(points, target_points, noise_distance / 100)
    axes, target_axes = (" : ".join(f"{extent:.2g}" for extent in array) for array in extents)
    evidence = f"In units of the radius, the tissue's axes are {axes}, against {target_axes} in the target."
    return CorrectedPrediction(_replace_coordinates(context.prediction, corrected_points), evidence)


def _compute_spatial_autocorrelation(projections: Float64Array, points: Float64Array, sample_size: int) -> float:
    rows = sample_stratified_rows(len(points), sample_size)
    offsets = projections[rows] - projections[rows].mean(axis=0)
    neighbours = KDTree(points[rows]).query(points[rows], min(_NEIGHBOUR_COUNT + 1, sample_size))[1][:, 1:]
    return float((offsets * offsets[neighbours].mean(axis=1)).sum() / max(np.square(offsets).sum(), 1e-20))


def correct_cell_positions(context: AttributionContext) -> CorrectedPrediction | None:
    """Permute the positions among the cells, so that each cell lies where the target has similar cells."""
    sample_size = min(_MAX_SAMPLE_SIZE, *map(len, context.datasets))
    correlation, target_correlation = (
        _compute_spatial_autocorrelation(projections, require_coordinates(cells), sample_size)
        for projections, cells in zip(context.projections, context.datasets, strict=True)
    )
    is_target_structured = target_correlation > 3 / math.sqrt(sample_size * _NEIGHBOUR_COUNT)
    if not (is_target_structured and correlation < _MIN_AUTOCORRELATION_RATIO * target_correlation):
        return None
    points, target_points = align_coordinates(context)
    expected_projections = context.projections[1][KDTree(target_points).query(points)[1]]
    corrected_points = points[match_points(context.projections[0], expected_projections)]
    evidence = (
        f"Cells that lie side by side correlate at {correlation:.2f}, against {target_correlation:.2f} in the target."
    )
    return CorrectedPrediction(_replace_coordinates(context.prediction, corrected_points), evidence)
