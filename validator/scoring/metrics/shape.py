"""Metrics of the tissue's shape. All are invariant to translation and rotation of the prediction."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, Float64Array, IndexArray, take_unchecked
from vecheck.scoring.dataset import CellDataset, memoize_per_dataset
from vecheck.scoring.linalg import compute_wasserstein_distance
from vecheck.scoring.registry import (
    SPATIAL_TASKS,
    MetricInput,
    UndefinedMetricError,
    register_metric,
    sample_without_replacement,
)
from vecheck.threads import import_module_with_lock, limit_blas_threads, map_in_parallel

_POINT_PAIR_COUNT = 200_000
_DIRECTION_COUNT = 200
_SPACING_SAMPLE_SIZE = 4000
_VOXELS_PER_AXIS = 16
_GRID_HALF_WIDTH = 3.0  # in units of the RMS radius
# The sign of a principal axis is arbitrary. These are the sign flips that are rotations, not reflections.
AXIS_SIGN_ROTATIONS = np.array([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)])


def require_coordinates(cells: CellDataset) -> Float64Array:
    """Return the coordinates as float64, cells × 3, or raise `UndefinedMetricError` if there are none."""
    if cells.coordinates is None:
        raise UndefinedMetricError("the contract does not require coordinates")
    return cells.coordinates.astype(np.float64)


def center_points(points: Float64Array) -> tuple[Float64Array, float]:
    """Return the offsets of `points` from their centroid, and their RMS radius."""
    offsets = points - points.mean(axis=0)
    return offsets, math.sqrt(np.einsum("ij,ij->", offsets, offsets) / len(points))


def compute_principal_axes(centered_points: Float64Array) -> Float64Array:
    """Return the principal axes as the rows of a right-handed 3 × 3 frame."""
    if len(centered_points) < 3:
        raise UndefinedMetricError("it needs three cells on each side")
    axes: Float64Array = np.linalg.svd(centered_points - centered_points.mean(axis=0), full_matrices=False)[2]
    if np.linalg.det(axes) < 0:  # a left-handed frame would reflect the points, depending on their orientation
        axes[2] *= -1
    return axes


def to_canonical_frame(points: Float64Array) -> Float64Array:
    """Center `points`, rotate them onto their principal axes, and scale them to unit RMS radius."""
    offsets, radius = center_points(points)
    if radius < 1e-12:
        return offsets
    canonical_points: Float64Array = offsets @ compute_principal_axes(offsets).T / radius
    return canonical_points


@memoize_per_dataset
def _sample_canonical_points(prediction: CellDataset, target: CellDataset, seed: int) -> list[Float64Array]:
    """Return equal-sized samples of the predicted and target points, each in its canonical frame."""
    rng = np.random.default_rng(seed)
    sample_size = min(len(prediction), len(target))
    return [
        to_canonical_frame(require_coordinates(cells)[sample_without_replacement(rng, len(cells), sample_size)])
        for cells in (prediction, target)
    ]


@lru_cache(16)  # the prediction's and the target's, for the anchors, two predictions and their halves
def _sample_pair_rows(seed: int, cell_counts: tuple[int, ...]) -> NDArray[np.unsignedinteger]:
    """Return pairs of distinct rows (2 × pairs) for the last of `cell_counts`, which one generator samples in turn."""
    rng = np.random.default_rng(seed)
    for cell_count in cell_counts:
        rows = rng.integers(0, cell_count, (2, _POINT_PAIR_COUNT))
    return rows.compress(rows[0] != rows[1], axis=1).astype(np.min_scalar_type(cell_count))


def _sample_pair_distances(cells: CellDataset, seed: int, earlier_cell_counts: tuple[int, ...] = ()) -> Float32Array:
    """Return the sorted distances of random pairs, in units of the radius. If that is 0, return [0]."""
    offsets, radius = center_points(require_coordinates(cells))
    if radius < 1e-12:
        return np.zeros(1, np.float32)
    first_rows, second_rows = _sample_pair_rows(seed, (*earlier_cell_counts, len(cells))).astype(np.intp)
    distances = np.zeros(len(first_rows), np.float32)
    for axis_values in (offsets.T / radius).astype(np.float32, order="C"):
        differences = take_unchecked(axis_values, first_rows)
        differences -= take_unchecked(axis_values, second_rows)
        distances += np.square(differences, out=differences)
    distances.sort()
    return np.sqrt(distances, out=distances)


_sample_target_distances = memoize_per_dataset(_sample_pair_distances)


@register_metric(5, SPATIAL_TASKS)
def compute_d2_shape(inputs: MetricInput) -> float:
    """The difference between the distributions of distances between cells, each in units of the tissue's radius.

    It does not change when the tissue is moved, turned or scaled.

    Returns:
        The Wasserstein distance between the distributions of pairwise distances, each in units of its radius.
    """
    distances = _sample_pair_distances(inputs.prediction, inputs.seed)
    # veckit samples the prediction's pairs first, unless its radius is 0.
    earlier_cell_counts = (len(inputs.prediction),) if len(distances) > 1 else ()
    target_distances = _sample_target_distances(inputs.target, inputs.seed, earlier_cell_counts)
    return compute_wasserstein_distance(distances, target_distances)


def _find_occupied_voxels(points: Float64Array) -> set[int]:
    clipped = points.clip(-_GRID_HALF_WIDTH, _GRID_HALF_WIDTH - 1e-9)
    grid_indices = np.floor((clipped + _GRID_HALF_WIDTH) / (2 * _GRID_HALF_WIDTH) * _VOXELS_PER_AXIS)
    return set((grid_indices.astype(np.intp) @ [_VOXELS_PER_AXIS**2, _VOXELS_PER_AXIS, 1]).tolist())


@register_metric(4, SPATIAL_TASKS)
def compute_occupancy_dice(inputs: MetricInput) -> float:
    """The overlap of the volumes that the two tissues fill, once both have the same size and axes.

    Returns:
        The Dice coefficient of the occupied voxels, maximized over `AXIS_SIGN_ROTATIONS`.
    """
    predicted_points, target_points = _sample_canonical_points(inputs.prediction, inputs.target, inputs.seed)
    target_voxels = _find_occupied_voxels(target_points)
    candidates = (_find_occupied_voxels(predicted_points * signs) for signs in AXIS_SIGN_ROTATIONS)
    return max(2 * len(voxels & target_voxels) / (len(voxels) + len(target_voxels)) for voxels in candidates)


@register_metric(5, SPATIAL_TASKS)
def compute_sliced_wasserstein(inputs: MetricInput) -> float:
    """The mean Wasserstein distance between the two tissues' positions, along random directions.

    Returns:
        The sliced 1-Wasserstein distance of the canonical points, minimized over `AXIS_SIGN_ROTATIONS`.
    """
    predicted_points, target_points = _sample_canonical_points(inputs.prediction, inputs.target, inputs.seed)
    directions = np.random.default_rng(inputs.seed).normal(size=(_DIRECTION_COUNT, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)

    def project_and_sort(points: Float64Array) -> Float32Array:
        projections: Float32Array = (directions @ points.T).astype(np.float32)
        projections.sort()
        return projections

    target_projections = project_and_sort(target_points)

    def compute_distance(signs: IndexArray) -> float:
        differences = project_and_sort(predicted_points * signs)
        differences -= target_projections
        return float(np.abs(differences, out=differences).mean(dtype=np.float64))

    with limit_blas_threads():
        return min(map_in_parallel(compute_distance, AXIS_SIGN_ROTATIONS))


def _compute_radii(inputs: MetricInput) -> list[float]:
    return [center_points(require_coordinates(cells))[1] for cells in (inputs.prediction, inputs.target)]


@register_metric(4, SPATIAL_TASKS)
def compute_scale_log_ratio(inputs: MetricInput) -> float:
    """The log of the predicted tissue's radius over the true one."""
    predicted_radius, target_radius = _compute_radii(inputs)
    if not (predicted_radius and target_radius):
        raise UndefinedMetricError("all cells of one side lie at one point")
    return math.log(predicted_radius / target_radius)


@register_metric(4, ("T2",))
def compute_scale_ratio(inputs: MetricInput) -> float:
    """The smaller over the larger of the two tissues' radii."""
    return math.exp(-abs(compute_scale_log_ratio(inputs)))


@memoize_per_dataset
def _compute_median_spacing(cells: CellDataset) -> float:
    rows = sample_without_replacement(np.random.default_rng(0), len(cells), _SPACING_SAMPLE_SIZE)
    points = require_coordinates(cells)[rows]
    tree = import_module_with_lock("scipy.spatial").KDTree(points)
    return float(np.median(tree.query(points, 2)[0][:, 1])) if len(points) > 1 else 0.0


@register_metric(4, ("T2",))
def compute_size_fidelity(inputs: MetricInput) -> float:
    """The mean of two ratios, smaller over larger: of the radii, and of the spacing of the cells.

    Returns:
        The mean of two smaller-over-larger ratios: RMS radius, and median nearest-neighbour distance.
    """
    radii = _compute_radii(inputs)
    spacings = [_compute_median_spacing(cells) for cells in (inputs.prediction, inputs.target)]
    return sum(min(pair) / max(pair) for pair in (radii, spacings) if min(pair) > 0) / 2
