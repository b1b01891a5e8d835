"""Statistics of the per-cell annotations: value counts of obs columns, and the geometry of the coordinates."""

import math
from collections.abc import Sequence
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from vecheck.arrays import BoolArray, Float32Array, Float64Array, IndexArray, compute_median, find_run_boundaries
from vecheck.h5ad.elements import STRING_DTYPE, EncodedColumn
from vecheck.profiling import thresholds
from vecheck.schemas.text import MAX_EXAMPLES

_COINCIDENCE_RATIO = 1e-3  # positions coincide within this fraction of the tissue's longest side
_MAX_VOXEL_INDEX = (1 << 20) - 1  # three signed indices fit in one int64


class ValueCounts(NamedTuple):
    """The row count of each value of a column, in descending order, and the rows whose value is missing."""

    counts: dict[str, int]
    missing_rows: IndexArray


class CellGroups(NamedTuple):
    """The cells grouped by their values in several columns."""

    sizes: dict[tuple[str, ...], int]
    group_indices: IndexArray  # per cell, an index into `sizes`, or -1 if a value is missing
    missing_group_count: int  # the required combinations that do not occur
    missing_group_examples: list[tuple[str, ...]]


def factorize_column(column: EncodedColumn) -> tuple[list[str], IndexArray]:
    """Return the distinct values as strings, and each row's index into them, or -1 for a missing value."""
    levels, codes = column
    codes = np.arange(len(levels)) if codes is None else codes
    if levels.dtype.kind == "f":
        is_missing: BoolArray = np.append(np.isnan(levels), True).take(codes)
        codes = np.where(is_missing, -1, codes)
    present_codes = codes[codes >= 0]
    used_codes = np.flatnonzero(np.bincount(present_codes, minlength=len(levels)))
    used_values = levels[used_codes].astype(STRING_DTYPE)
    index_by_value: dict[str, int] = {}
    new_codes = np.full(len(levels) + 1, -1)
    new_codes[used_codes] = [index_by_value.setdefault(value, len(index_by_value)) for value in used_values]
    return list(index_by_value), new_codes[codes]


def count_values(column: EncodedColumn) -> ValueCounts:
    """Count the rows of each value. Values with equal counts are sorted by name."""
    values, codes = factorize_column(column)
    counts = zip(values, np.bincount(codes[codes >= 0], minlength=len(values)).tolist(), strict=True)
    return ValueCounts(dict(sorted(counts, key=lambda item: (-item[1], item[0]))), np.flatnonzero(codes < 0))


def count_groups(columns: Sequence[EncodedColumn], *, require_all_combinations: bool) -> CellGroups:
    """Group the cells by `columns`. With `require_all_combinations`, also report the combinations that are absent."""
    factorized = [factorize_column(column) for column in columns]
    is_complete = np.min([codes for _, codes in factorized], axis=0) >= 0
    keys = np.zeros(int(is_complete.sum()), np.intp)
    for values, codes in factorized:  # the keys are renumbered after each column, so that they cannot overflow
        combined_keys = keys * len(values) + codes[is_complete]
        _, first_indices, keys = np.unique(combined_keys, return_index=True, return_inverse=True)
    first_rows = np.flatnonzero(is_complete)[first_indices]
    group_indices = np.full(len(is_complete), -1)
    group_indices[is_complete] = keys
    groups = zip(*([values[code] for code in codes[first_rows]] for values, codes in factorized), strict=True)
    sizes = dict(zip(groups, np.bincount(keys).tolist(), strict=True))
    if not require_all_combinations:
        return CellGroups(sizes, group_indices, 0, [])
    column_values = [values for values, _ in factorized]
    missing_examples = list(islice((group for group in product(*column_values) if group not in sizes), MAX_EXAMPLES))
    return CellGroups(sizes, group_indices, math.prod(map(len, column_values)) - len(sizes), missing_examples)


def find_finite_points(points: Float32Array) -> BoolArray:
    """Return the mask of the `points` (cells, 3) whose coordinates are all finite."""
    return np.isfinite(points, order="F").all(axis=1)  # in row-major order, the reduction is 10 times slower


def compute_median_distances(points: Float32Array) -> Float64Array:
    """Return the Chebyshev distance of each of the finite `points` (cells, 3) from the median of each axis."""
    axes = points.T.astype(np.float64, order="C")
    distances: Float64Array = np.max([np.abs(axis - compute_median(axis)) for axis in axes], axis=0)
    return distances


def trim_outlier_points(points: Float32Array) -> Float64Array:
    """Drop the 1% of `points` (cells, 3) farthest from the median, so that no outlier decides a finding."""
    distances = compute_median_distances(points)
    kept_count = len(points) - len(points) // 100
    max_distance = np.partition(distances, kept_count - 1)[kept_count - 1]
    is_kept = distances < max_distance
    is_kept[np.flatnonzero(distances == max_distance)[: kept_count - np.count_nonzero(is_kept)]] = True
    return points.compress(is_kept, axis=0).astype(np.float64, order="F")  # column statistics are then 10 times faster


def count_coincident_points(points: Float32Array, tissue_width: float, min_count: int) -> tuple[IndexArray, IndexArray]:
    """Find the positions that at least `min_count` of `points` (cells, 3) occupy.

    A position is a voxel, whose size is proportional to `tissue_width`. That must be positive.

    Returns:
        The first row and the cell count of each such position, in descending order of count.
    """
    voxel_size = _COINCIDENCE_RATIO * tissue_width
    offsets = points.astype(np.float64, order="F") - [compute_median(axis) for axis in points.T]
    voxels = np.rint(offsets / voxel_size).clip(-_MAX_VOXEL_INDEX, _MAX_VOXEL_INDEX).astype(np.int64)
    keys = (voxels * [1 << 42, 1 << 21, 1]).sum(axis=1)
    sorted_keys = np.sort(keys)
    boundaries = find_run_boundaries(sorted_keys)
    counts = np.diff(boundaries)
    runs = np.flatnonzero(counts >= min_count)
    runs = runs[np.argsort(-counts[runs], kind="stable")]
    run_keys = sorted_keys.take(boundaries.take(runs)).tolist()
    first_rows = [int(np.argmax(keys == key)) for key in run_keys]
    return np.array(first_rows, np.intp), counts[runs]


def compute_principal_extents(points: Float64Array) -> Float64Array:
    """Return the standard deviation along each principal axis, in descending order."""
    extents: Float64Array = np.linalg.svd(points - points.mean(axis=0), compute_uv=False) / np.sqrt(len(points))
    return extents


def compute_max_edge_fraction(points: Float64Array) -> float:
    """Return the largest fraction of `points` in the outer tenth of a coordinate axis or a principal axis.

    The density of an intact tissue decreases toward its boundary, but not toward a cut face.
    """
    centered = points - points.mean(axis=0)
    projections = np.vstack([centered.T, np.linalg.svd(centered, full_matrices=False)[2] @ centered.T]).T
    minima = projections.min(axis=0)
    maxima = projections.max(axis=0)
    ranges = maxima - minima
    is_thick_axis = ranges > thresholds.THIN_AXIS_RATIO * ranges.max()
    lower_fractions = (projections < minima + ranges / 10).mean(axis=0)
    upper_fractions = (projections > maxima - ranges / 10).mean(axis=0)
    return float(np.max(np.array([lower_fractions, upper_fractions])[:, is_thick_axis], initial=0))
