"""Markers for scatter plots: rings around coincident points, and labels that do not overlap."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.render.plots.canvas import TEXT_COLOR

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# As fractions of an axis.
_COINCIDENCE_RADIUS = 0.005  # about one pixel
_MIN_VISIBLE_EXTENT = 0.05
# A ring needs both.
_MIN_RING_FRACTION = 0.02
_MIN_RING_COUNT = 5
# In points.
_RING_DIAMETER = 14
_LABEL_SIZE = np.array([17.0, 13.0])  # two bold digits, with a margin
_OFFSET_GRID: Float64Array = np.mgrid[-80.0:81:4, -80.0:81:4].reshape(2, -1).T
_LABEL_OFFSETS: Float64Array = _OFFSET_GRID[np.argsort(np.square(_OFFSET_GRID).sum(axis=1), kind="stable")]


class CoincidentPoints(NamedTuple):
    """The positions, of shape (n, 2), where many points overlap, and the total number of those points."""

    centers: Float64Array
    point_count: int


def find_coincident_points(points: Float64Array, axis_lengths: Float64Array | float) -> CoincidentPoints:
    """Find where many of `points`, of shape (n, 2), would be drawn as one dot on axes of `axis_lengths` data units."""
    scaled_points = points / axis_lengths
    if len(points) and np.ptp(scaled_points, axis=0).max() < _MIN_VISIBLE_EXTENT:
        return CoincidentPoints(points.mean(axis=0, keepdims=True), len(points))
    min_count = max(_MIN_RING_COUNT, _MIN_RING_FRACTION * len(points))
    centers = []
    while len(scaled_points) >= min_count:
        bins = np.round(scaled_points / _COINCIDENCE_RADIUS) @ [1, 1j]
        occupied_bins, bin_counts = np.unique(bins, return_counts=True)
        center = scaled_points.compress(bins == occupied_bins.take(bin_counts.argmax()), axis=0).mean(axis=0)
        is_coincident = np.linalg.norm(scaled_points - center, axis=1) <= _COINCIDENCE_RADIUS
        if is_coincident.sum() < min_count:
            break
        centers.append(center * axis_lengths)
        scaled_points = scaled_points[~is_coincident]
    return CoincidentPoints(np.reshape(centers, (-1, 2)), len(points) - len(scaled_points))


def draw_rings(axes: Axes, centers: Float64Array, color: str) -> None:
    """Draw an opaque dot in a ring at each of `centers`, of shape (n, 2)."""
    if len(centers):
        axes.plot(*centers.T, "o", color=color, markersize=4, clip_on=False)
        axes.plot(
            *centers.T, "o", color=color, fillstyle="none", markersize=_RING_DIAMETER, markeredgewidth=2, clip_on=False
        )


def draw_labels(axes: Axes, labels: Sequence[str], positions: Float64Array, ring_centers: Float64Array) -> None:
    """Draw each label at the nearest location that is free of labels and rings, with a line to its position if moved.

    The limits of `axes` must be final. `positions` and `ring_centers` are in data units, with the shape (n, 2).
    """
    points_per_pixel = 72 / axes.figure.dpi
    lower_corner, upper_corner = axes.bbox.get_points() * points_per_pixel + [_LABEL_SIZE / 2, -_LABEL_SIZE / 2]
    occupied = axes.transData.transform(ring_centers) * points_per_pixel
    for label, position in zip(labels, positions, strict=True):
        candidates = axes.transData.transform(position) * points_per_pixel + _LABEL_OFFSETS
        is_inside = ((candidates >= lower_corner) & (candidates <= upper_corner)).all(axis=1)
        is_free = (np.abs(candidates[:, None] - occupied) >= _LABEL_SIZE).any(axis=2).all(axis=1)
        index = (is_inside & is_free).argmax()
        occupied = np.vstack([occupied, candidates[index]])
        _draw_label(axes, label, position, _LABEL_OFFSETS[index])


def _draw_label(axes: Axes, label: str, position: Float64Array, offset: Float64Array) -> None:
    line_style = {"arrowstyle": "-", "color": TEXT_COLOR, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}
    axes.annotate(
        label,
        tuple(position),
        tuple(offset),
        textcoords="offset points",
        arrowprops=line_style if math.hypot(*offset) > _LABEL_SIZE[1] / 2 else None,
        ha="center",
        va="center",
        weight="bold",
        size=10,
    )
