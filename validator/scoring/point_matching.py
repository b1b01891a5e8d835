"""Point clouds that derive from a tissue: a lattice of its extent, and an interpolation towards another tissue."""

from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float32Array, Float64Array, IndexArray
from vecheck.scoring.metrics.shape import AXIS_SIGN_ROTATIONS, center_points, to_canonical_frame


def _find_kd_order(points: Float64Array) -> IndexArray:
    """Return the rows in the leaf order of a balanced k-d tree that splits the axes in turn."""
    order = np.arange(len(points))
    for depth in range(len(points).bit_length()):
        node_indices = (np.arange(len(points)) << depth) // len(points)
        order = order[np.lexsort((points[order, depth % 3], node_indices))]
    return order


def _match_points(source_order: IndexArray, destination: Float64Array) -> Float64Array:
    """Reorder `destination` so that each row has the position in its k-d tree that this row has in `source_order`."""
    matched_points = np.empty_like(destination)
    matched_points[source_order] = destination[_find_kd_order(destination)]
    return matched_points


def _normalize_points(coordinates: Float32Array) -> tuple[Float64Array, float]:
    """Return the points in their canonical frame, and their RMS radius. Fewer than 3 points have no such frame."""
    points = coordinates.astype(np.float64)
    offsets, radius = center_points(points)
    return (to_canonical_frame(points) if len(points) >= 3 else offsets), radius


def _scale_to_radius(points: Float64Array, radius: float) -> Float32Array:
    offsets, current_radius = center_points(points)
    return (offsets * (radius / (current_radius or 1))).astype(np.float32)


def build_lattice(coordinates: Float32Array) -> Float32Array:
    """Move each cell to a nearby node of a cubic lattice that has the tissue's proportions and radius."""
    points, radius = _normalize_points(coordinates)
    extents = points.std(axis=0)
    node_counts = np.ones(3, np.intp)
    while node_counts.prod() < len(points):
        node_counts[np.argmax(extents / node_counts)] += 1
    node_indices = np.linspace(0, node_counts.prod() - 1, len(points)).round().astype(np.intp)
    nodes = np.column_stack(np.unravel_index(node_indices, node_counts.tolist())).astype(np.float64)
    return _scale_to_radius(_match_points(_find_kd_order(points), nodes), radius)


class TissueInterpolation(NamedTuple):
    """Matched points of two tissues, each in its canonical frame, and their radii."""

    source: Float64Array
    destination: Float64Array
    radii: tuple[float, float]

    def compute_coordinates(self, fraction: float) -> Float32Array:
        """Return the source's cells, with shape and radius moved `fraction` of the way to the destination's."""
        radius = (1 - fraction) * self.radii[0] + fraction * self.radii[1]
        return _scale_to_radius((1 - fraction) * self.source + fraction * self.destination, radius)


def match_tissues(source: Float32Array, destination: Float32Array) -> TissueInterpolation:
    """Match two tissues with equal cell counts, under the rotation that moves the cells least."""
    source_points, source_radius = _normalize_points(source)
    destination_points, destination_radius = _normalize_points(destination)
    source_order = _find_kd_order(source_points)
    candidates = (_match_points(source_order, destination_points * signs) for signs in AXIS_SIGN_ROTATIONS)
    matched_points = min(candidates, key=lambda points: float(np.square(points - source_points).sum()))
    return TissueInterpolation(source_points, matched_points, (source_radius, destination_radius))
