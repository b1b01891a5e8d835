"""Small models and array operations that the held-out generators share."""

from functools import wraps

import numpy as np
from scipy.spatial.transform import Rotation
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors


def sample_seed(rng):
    return int(rng.integers(2**31))


def scale_rows(values, target_sum=1e4):
    return target_sum * values / np.maximum(values.sum(axis=1, keepdims=True), 1e-12)


def log_normalize(counts, target_sum=1e4):
    return np.log1p(scale_rows(counts, target_sum)).astype(np.float32)


def replace_x_clipped(sample, x):
    return sample.replace_x(np.maximum(x, 0))


def sample_noise(x, std, rng):
    return std * rng.standard_normal(x.shape, dtype=np.float32)


def add_noise_to_nonzeros(x, std, rng):
    """Simulate model error on the non-zero values."""
    return np.maximum(x + (x > 0) * sample_noise(x, std, rng), 0)


def apply_fold_changes(x, fold_changes):
    return log_normalize(np.expm1(x) * fold_changes)


def sample_indices(population_size, fraction, rng):
    return rng.choice(population_size, max(1, round(fraction * population_size)), replace=False)


def resample_cells(sample, rng, weights=None):
    probabilities = None if weights is None else weights / weights.sum()
    return sample.take(rng.choice(len(sample.x), len(sample.x), p=probabilities))


def fit_pca(x, rank, rng):
    model = PCA(rank, svd_solver="randomized", iterated_power=2, random_state=sample_seed(rng))
    return model, model.fit_transform(x)


def reconstruct_low_rank(x, rank, rng):
    model, scores = fit_pca(x, rank, rng)
    return model.inverse_transform(scores)


def cluster_cells(x, cluster_count, rng):
    return KMeans(cluster_count, n_init=1, random_state=sample_seed(rng)).fit_predict(fit_pca(x, 15, rng)[1])


def group_rows_by_label(labels):
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def average_by_label(x, labels):
    means = np.empty_like(x)
    for rows in group_rows_by_label(labels):
        means[rows] = x[rows].mean(axis=0)
    return means


def find_nearest_neighbors(candidates, queries, neighbor_count=1):
    return NearestNeighbors(n_neighbors=neighbor_count).fit(candidates).kneighbors(queries, return_distance=False)


def build_smoothing_matrix(x, neighbor_count, rng):
    """Build the sparse matrix that averages each cell with its neighbors in expression space."""
    scores = fit_pca(x, 20, rng)[1]
    graph = NearestNeighbors(n_neighbors=neighbor_count).fit(scores).kneighbors_graph(scores)
    return (graph / neighbor_count).astype(np.float32)


def estimate_gene_fractions(sample, rng):
    """Estimate each cell's gene fractions from the pooled counts of its neighbors."""
    return scale_rows(build_smoothing_matrix(sample.x, 20, rng) @ sample.counts, 1)


def sample_counts(sample, rates, rng, dispersion=None):
    """Sample Poisson or negative binomial counts at the depths of `sample`, then log-normalize."""
    means = rates * sample.counts.sum(axis=1, keepdims=True)
    if dispersion:
        means = means * rng.gamma(dispersion, 1 / dispersion, means.shape)
    return sample.replace_x(log_normalize(rng.poisson(means)))


def sample_transport_targets(pair, rng):
    """Sample the index of a later cell for each released cell, from an entropic transport plan."""
    source_x, target_x = pair.released.x, pair.later.x
    scores = fit_pca(np.vstack([source_x, target_x]), 15, rng)[1]
    source_scores, target_scores = scores[: len(source_x)], scores[len(source_x) :]
    cost = (
        (source_scores**2).sum(axis=1)[:, None] + (target_scores**2).sum(axis=1) - 2 * source_scores @ target_scores.T
    )
    plan = np.exp(-np.minimum(cost / (0.08 * cost.mean()), 40))
    weights = np.ones(len(target_x), np.float32)
    for _ in range(15):
        weights = 1 / (plan.T @ (1 / (plan @ weights)))
    cumulative = np.cumsum(plan * weights, axis=1)
    return (cumulative < rng.random((len(source_x), 1)) * cumulative[:, -1:]).sum(axis=1)


def shuffle_genes_by_label(x, labels, rng):
    """Shuffle each gene independently among the cells with the same label."""
    x = x.copy()
    for rows in group_rows_by_label(labels):
        x[rows] = rng.permuted(x[rows], axis=0)
    return x


def align_to_principal_axes(coordinates):
    """Center the coordinates and rotate them onto their principal axes, longest first."""
    centered = coordinates - coordinates.mean(axis=0)
    return centered @ np.linalg.svd(centered, full_matrices=False)[2].T


def compute_rms_radius(coordinates):
    return np.sqrt(coordinates.var(axis=0).sum())


def rotate_randomly(coordinates, rng):
    return Rotation.from_quat(rng.normal(size=4)).apply(coordinates - coordinates.mean(axis=0))


def require_coordinates(function):
    """Make `function` return None for a stage pair or a sample without coordinates."""

    @wraps(function)
    def call_if_spatial(source, rng):
        return None if getattr(source, "later", source).coordinates is None else function(source, rng)

    return call_if_spatial
