"""Array type aliases, and numeric helpers that depend only on numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]

MISSING_LABEL = "<NA>"  # as pandas prints a missing value
MAX_ALWAYS_DENSE_SIZE = 20_000_000  # a matrix with at most this many values is scored dense, whatever its density
MAX_FLOAT32_EXP_INPUT = 80.0  # exp() of this value does not overflow float32
_DENSITY_PROBE_SIZE = 400  # above 500 values, numpy releases the GIL, which costs more than the count


def to_float32(values: NDArray[Any]) -> Float32Array:
    """Cast `values` to float32, copying only if needed. Values that overflow become inf, as in the official scorer."""
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32)


def estimate_density(values: NDArray[Any]) -> float:
    """Estimate the fraction of non-zero values from a few of them."""
    probe = values.flat[:: 1 + values.size // _DENSITY_PROBE_SIZE]
    return np.count_nonzero(probe) / max(len(probe), 1)


def compute_fast_expm1(values: Float32Array) -> Float32Array:
    """Compute `exp(values) - 1`, five times faster than `np.expm1` on most processors.

    The precision lost near zero is negligible relative to a cell's total.
    """
    result: Float32Array = np.exp(values)
    result -= 1
    return result


def take_unchecked[T: np.generic](values: NDArray[T], indices: NDArray[Any], axis: int | None = None) -> NDArray[T]:
    """Return `values.take(indices, axis)` for `indices` that are in range. Omitting the check halves the time."""
    selected: NDArray[T] = values.take(indices, axis, mode="wrap")
    return selected


def compute_median(values: NDArray[Any], *, overwrite_input: bool = False) -> float:
    """Compute the median of a 1-D array. `np.median` imports numpy.ma, which would add about 5% to a check."""
    middle = len(values) // 2
    partitioned = values if overwrite_input else values.copy()
    partitioned.partition(middle)  # partitioning at two indices is several times slower
    return float(partitioned[: middle + len(values) % 2].max() + partitioned[middle]) / 2


def compute_quantile(values: NDArray[Any], probability: float) -> float:
    """Return the nearest-rank quantile of a 1-D array, ignoring NaN. It is NaN if no value remains."""
    values = values[~np.isnan(values)]
    rank = round(probability * (len(values) - 1))
    return float(np.partition(values, rank)[rank]) if len(values) else float("nan")


def find_run_boundaries(sorted_values: NDArray[Any]) -> IndexArray:
    """Return the start index of every run of equal values, followed by the end index of the last run."""
    is_boundary = np.ones(len(sorted_values) + 1, bool)
    is_boundary[1:-1] = sorted_values[1:] != sorted_values[:-1]
    return np.flatnonzero(is_boundary)


def make_even_slices(length: int, slice_count: int) -> list[slice]:
    """Split `range(length)` into `slice_count` contiguous slices whose lengths differ by at most 1."""
    return [slice(length * index // slice_count, length * (index + 1) // slice_count) for index in range(slice_count)]


def sample_stratified_rows(row_count: int, sample_size: int) -> IndexArray:
    """Select one row index from each of `sample_size` equal strata, deterministically.

    The offset within a stratum is hashed, so that a periodic pattern in the rows cannot alias.
    """
    sample_size = min(row_count, sample_size)
    edges = np.arange(sample_size + 1) * row_count // max(sample_size, 1)
    # A hash replaces numpy.random, which takes 15 ms to import.
    hashes = (np.arange(1, sample_size + 1) ** 3 % 1000003 * 2654435761) % 1000003
    row_indices: IndexArray = edges[:-1] + hashes % np.diff(edges)
    return row_indices


def build_distance_factors(points: NDArray[Any], other_points: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return `left` and `right` such that `left @ right.T` equals `compute_squared_distances`.

    Each has two more columns than its points, so that a single product computes |a|² + |b|² − 2ab.
    """
    norms, other_norms = (np.einsum("ij,ij->i", array, array) for array in (points, other_points))
    left = np.column_stack([-2 * points, norms, np.ones_like(norms)])
    return left, np.column_stack([other_points, np.ones_like(other_norms), other_norms])


def compute_squared_distances(points: NDArray[Any], other_points: NDArray[Any]) -> NDArray[Any]:
    """Compute the (n, m) squared Euclidean distances between `points` (n, d) and `other_points` (m, d)."""
    left, right = build_distance_factors(points, other_points)
    distances: NDArray[Any] = left @ right.T
    return distances


def find_nearest_centroids(points: NDArray[Any], centroids: NDArray[Any]) -> IndexArray:
    """Return the index of the nearest row of `centroids` (k, d) for every row of `points` (n, d)."""
    centroid_indices: IndexArray = compute_squared_distances(points, centroids).argmin(axis=1)
    return centroid_indices


def compute_group_means(values: NDArray[Any], group_indices: IndexArray, group_count: int) -> NDArray[Any]:
    """Compute the (group_count, d) means of the rows of `values` (n, d). The mean of an empty group is 0."""
    indicators = (group_indices == np.arange(group_count)[:, None]).astype(values.dtype)
    means: NDArray[Any] = indicators @ values / np.maximum(indicators.sum(axis=1, keepdims=True), 1)
    return means


def _bisect_clusters(points: NDArray[Any], cluster_count: int) -> IndexArray:
    """Assign clusters by repeatedly splitting the one with the largest inertia along its principal axis."""
    labels = np.zeros(len(points), np.intp)
    for new_label in range(1, cluster_count):
        centroids = compute_group_means(points, labels, new_label).take(labels, axis=0)
        residuals = points - centroids
        inertias = np.bincount(labels, np.einsum("ij,ij->i", residuals, residuals))
        member_indices = np.flatnonzero(labels == inertias.argmax())
        principal_axis = np.linalg.eigh(residuals[member_indices].T @ residuals[member_indices])[1][:, -1]
        labels[member_indices[residuals[member_indices] @ principal_axis > 0]] = new_label
    return labels


def fit_k_means(points: NDArray[Any], cluster_count: int, iteration_count: int = 25) -> NDArray[Any]:
    """Return the centroids of the non-empty k-means clusters of `points` (n, d). Initialization is deterministic."""
    labels = _bisect_clusters(points, cluster_count)
    for _ in range(iteration_count):
        is_occupied = np.bincount(labels, minlength=cluster_count) > 0
        centroids = compute_group_means(points, labels, cluster_count)[is_occupied]
        labels = find_nearest_centroids(points, centroids)
    return centroids


def compute_average_ranks(values: NDArray[Any]) -> Float64Array:
    """Rank a 1-D array from 1, giving tied values their average rank."""
    order = np.argsort(values)
    boundaries = find_run_boundaries(values[order])
    ranks = np.empty(len(values))
    ranks[order] = np.repeat((boundaries[:-1] + boundaries[1:] + 1) / 2, np.diff(boundaries))
    return ranks


def build_inverse_index(selected_indices: IndexArray, length: int) -> IndexArray:
    """Map every index in `range(length)` to its position in `selected_indices`, or to -1 if it is not selected."""
    inverse_index = np.full(length, -1)
    inverse_index[selected_indices] = np.arange(len(selected_indices))
    return inverse_index


def standardize_rows(rows: Float32Array) -> Float32Array:
    """Center each row and scale it to unit norm, so that the dot product of two rows is their correlation."""
    centered: Float32Array = rows - rows.mean(axis=1, keepdims=True)
    squared_norms = np.einsum("ij,ij->i", centered, centered)
    centered /= np.sqrt(squared_norms).clip(1e-20)[:, None]
    return centered


def standardize_columns(rows: Float32Array) -> Float32Array:
    """Center each column and scale it to unit norm. A constant column becomes 0."""
    centered: Float32Array = rows - rows.mean(axis=0)
    norms = np.sqrt(np.einsum("ij,ij->j", centered, centered))
    centered /= np.where(norms > 1e-3, norms, np.inf)
    return centered
