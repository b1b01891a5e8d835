"""Metrics that compare two distributions of expression profiles."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float32Array, Float64Array, IndexArray, compute_median, to_float32
from vecheck.scoring.dataset import CellDataset, memoize_per_dataset
from vecheck.scoring.distances import (
    CellSample,
    compute_distance_matrix,
    extract_cell_sample,
    find_rare_genes,
    map_squared_distances,
)
from vecheck.scoring.gene_pairs import compute_mean_root_differences
from vecheck.scoring.linalg import compute_wasserstein_distance
from vecheck.scoring.pca import PcaModel, fit_pca
from vecheck.scoring.registry import MetricInput, UndefinedMetricError, register_metric, sample_without_replacement

_MMD_SAMPLE_SIZE = 2000
_BANDWIDTH_COUNT = 5  # gamma doubles from one bandwidth to the next
_ENERGY_SAMPLE_SIZE = 1500
_VARIOGRAM_SAMPLE_SIZE = 1500
_GENE_PAIR_COUNT = 20_000
_DIRECTION_COUNT = 100


def _require_two_cells(*cell_counts: int) -> None:
    if min(cell_counts) < 2:
        raise UndefinedMetricError("it needs two cells on each side")


def _sum_kernels(exponents: Float32Array) -> float:
    """Sum the RBF kernels of all bandwidths, overwriting `exponents`. Squaring a kernel doubles its gamma."""
    if exponents.max(initial=0) > 0:  # only by rounding; the test is six times faster than the clipping
        np.minimum(exponents, 0, out=exponents)
    kernel = np.exp(exponents, out=exponents)
    total = float(kernel.sum()) + float(kernel @ kernel)  # the product squares and sums in one pass
    for _ in range(_BANDWIDTH_COUNT - 2):
        kernel *= kernel
        total += float(kernel @ kernel)
    return total


def _compute_mean_kernel(points: Float64Array, other_points: Float64Array | None, min_gamma: float) -> float:
    """Average the RBF kernel over all bandwidths and all pairs, which are within `points` if `other_points` is None."""
    pair_count = math.comb(len(points), 2) if other_points is None else len(points) * len(other_points)
    total = sum(map_squared_distances(_sum_kernels, points, other_points, -min_gamma, np.float32))
    return total / pair_count / _BANDWIDTH_COUNT


class _TargetKernelStats(NamedTuple):
    points: Float64Array
    min_gamma: float
    mean_kernel: float


def _compute_median_squared_distance(points: Float64Array) -> float:
    distances = np.concatenate(map_squared_distances(to_float32, points))
    is_distinct = distances > 1e-11 * distances.max()  # duplicate cells are at distance 0, up to rounding
    if not is_distinct.any():
        raise UndefinedMetricError("all drawn cells of the target are alike")
    return compute_median(distances if is_distinct.all() else distances[is_distinct], overwrite_input=True)


@memoize_per_dataset
def _compute_target_kernel_stats(target: CellDataset, rows: tuple[int, ...]) -> _TargetKernelStats:
    points = fit_pca(target).project_rows(target.values, np.array(rows))
    min_gamma = 0.25 / (_compute_median_squared_distance(points) + 1e-9)
    return _TargetKernelStats(points, min_gamma, _compute_mean_kernel(points, None, min_gamma))


def estimate_unbiased_mmd(
    prediction_cell_count: int,
    project_prediction: Callable[[PcaModel, IndexArray], Float64Array],
    target: CellDataset,
    seed: int,
) -> float:
    """Estimate the squared MMD in the target's PCA space, averaged over five RBF kernels.

    `project_prediction` receives the target's PCA and the sampled prediction rows, and returns their projections.
    """
    _require_two_cells(prediction_cell_count, len(target))
    rng = np.random.default_rng(seed)
    predicted_rows = sample_without_replacement(rng, prediction_cell_count, _MMD_SAMPLE_SIZE)
    target_rows = sample_without_replacement(rng, len(target), _MMD_SAMPLE_SIZE)
    predicted_points = project_prediction(fit_pca(target), predicted_rows)
    target_stats = _compute_target_kernel_stats(target, tuple(sorted(target_rows.tolist())))
    cross_kernel, predicted_kernel = (
        _compute_mean_kernel(predicted_points, other_points, target_stats.min_gamma)
        for other_points in (target_stats.points, None)
    )
    return predicted_kernel + target_stats.mean_kernel - 2 * cross_kernel


@register_metric(5, is_on_task_page=True, priority=2, is_light=True)
def compute_mmd_u(inputs: MetricInput) -> float:
    """The distance between the predicted and the true population, in the target's 30 principal components.

    It grows with wrong shares of cell types, and with cells that are too alike.

    Returns:
        The unbiased squared MMD between the expression profiles of the prediction and the target.
    """
    return estimate_unbiased_mmd(
        len(inputs.prediction),
        lambda pca, rows: pca.project_rows(inputs.prediction.values, rows),
        inputs.target,
        inputs.seed,
    )


def _compute_mean_within_distance(sample: CellSample) -> float:
    distances = compute_distance_matrix(sample, sample)
    return float(distances.sum() / (distances.size - len(distances)))


@register_metric(5, is_on_task_page=True, priority=1)
def compute_energy_distance(inputs: MetricInput) -> float:
    """The energy distance between the two populations, over all genes."""
    _require_two_cells(len(inputs.prediction), len(inputs.target))
    rng = np.random.default_rng(inputs.seed)
    selections = [
        (cells.x, sample_without_replacement(rng, len(cells), _ENERGY_SAMPLE_SIZE))
        for cells in (inputs.prediction, inputs.target)
    ]
    is_rare = find_rare_genes(*selections)
    predicted, target = (extract_cell_sample(x, rows, is_rare) for x, rows in selections)
    cross_distance = compute_distance_matrix(predicted, target).mean()
    return float(2 * cross_distance - _compute_mean_within_distance(predicted) - _compute_mean_within_distance(target))


class _TargetVariogram(NamedTuple):
    predicted_rows: IndexArray
    gene_pairs: IndexArray  # 2 × distinct unordered pairs
    draw_counts: IndexArray  # how often each pair was sampled
    values: Float64Array


@memoize_per_dataset
def _compute_target_variogram(target: CellDataset, prediction_cell_count: int, seed: int) -> _TargetVariogram:
    """Sample the prediction rows and the gene pairs, and compute the target's variogram.

    A single generator samples the prediction rows first, so the gene pairs depend on `prediction_cell_count`.
    """
    rng = np.random.default_rng(seed)
    predicted_rows = sample_without_replacement(rng, prediction_cell_count, _VARIOGRAM_SAMPLE_SIZE)
    target_rows = sample_without_replacement(rng, len(target), _VARIOGRAM_SAMPLE_SIZE)
    gene_count = target.values.shape[1]
    first_genes, second_genes = (rng.integers(0, gene_count, _GENE_PAIR_COUNT) for _ in range(2))
    pair_keys: IndexArray = np.minimum(first_genes, second_genes) * gene_count + np.maximum(first_genes, second_genes)
    pair_keys, draw_counts = np.unique(pair_keys.compress(first_genes != second_genes), return_counts=True)
    if not len(pair_keys):
        raise UndefinedMetricError("it needs two genes")
    gene_pairs = np.array(divmod(pair_keys, gene_count))
    values = compute_mean_root_differences(target.values, target_rows, gene_pairs)
    return _TargetVariogram(predicted_rows, gene_pairs, draw_counts, values)


@register_metric(6, priority=1, is_light=True)
def compute_variogram(inputs: MetricInput) -> float:
    """The error in how much pairs of genes differ within a cell.

    It mostly follows each gene's share of zeros, so smoothed or shifted cells do badly on it.

    Returns:
        The variogram score of order 1/2, which compares within-cell differences of random gene pairs.
    """
    target = _compute_target_variogram(inputs.target, len(inputs.prediction), inputs.seed)
    predicted = compute_mean_root_differences(inputs.prediction.values, target.predicted_rows, target.gene_pairs)
    return float(np.average((predicted - target.values) ** 2, weights=target.draw_counts))


@register_metric(5, (), is_on_task_page=True)
def compute_expression_sliced_wasserstein(inputs: MetricInput) -> float:
    """The mean Wasserstein distance along 100 random directions in gene space."""
    directions = np.random.default_rng(inputs.seed).normal(size=(inputs.target.x.shape[1], _DIRECTION_COUNT))
    directions = (directions / np.linalg.norm(directions, axis=0)).astype(np.float32)
    projections = [np.sort((cells.x @ directions).T) for cells in (inputs.prediction, inputs.target)]
    return float(np.mean(list(map(compute_wasserstein_distance, *projections, strict=True))))


@register_metric(5, (), is_on_task_page=True)
def compute_frechet_distance(inputs: MetricInput) -> float:
    """The squared Fréchet distance between the populations, in the target's principal components.

    Returns:
        The squared Fréchet distance, as in FID, between Gaussians fitted in the target's PCA space.
    """
    _require_two_cells(len(inputs.prediction), len(inputs.target))
    projections = [fit_pca(inputs.target).project_rows(cells.x) for cells in (inputs.prediction, inputs.target)]
    predicted_covariance, target_covariance = (np.atleast_2d(np.cov(points, rowvar=False)) for points in projections)
    cross_term = np.sqrt(np.linalg.eigvals(predicted_covariance @ target_covariance).real.clip(0)).sum()
    mean_term = ((projections[0].mean(axis=0) - projections[1].mean(axis=0)) ** 2).sum()
    return max(0.0, float(mean_term + np.trace(predicted_covariance + target_covariance) - 2 * cross_term))
