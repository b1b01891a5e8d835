"""Sound predictions, as counts. Most are fitted to the later stage, so that they represent an accurate model."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from tests.detection_benchmark.fourth_family.datasets import normalize_counts, scale_rows

NEIGHBOR_COUNT = 15


def fit_pca(x, component_count=20):
    """Return the scores and loadings of the first `component_count` principal components, by randomised SVD."""
    centered = x - x.mean(axis=0)
    basis = centered @ np.random.default_rng(0).normal(size=(x.shape[1], 2 * component_count))
    for _ in range(2):
        basis = np.linalg.qr(centered @ (centered.T @ basis)).Q
    loadings = np.linalg.svd(basis.T @ centered, full_matrices=False).Vh[:component_count]
    return centered @ loadings.T, loadings


def find_neighbors(x, neighbor_count=NEIGHBOR_COUNT):
    """Return the indices of each row's `neighbor_count` nearest rows in PCA space, starting with the row itself."""
    scores, _ = fit_pca(x)
    return np.argsort(cdist(scores, scores), axis=1, kind="stable")[:, :neighbor_count]


def fit_negative_binomial(counts):
    """Return each cell's expected counts from its neighbours, and each gene's inverse dispersion by moments."""
    pooled = sum(counts[rows] for rows in find_neighbors(normalize_counts(counts)).T)
    means = scale_rows(pooled, counts.sum(axis=1, keepdims=True))
    excess_variances = ((counts - means) ** 2 - means).sum(axis=0)
    dispersions = excess_variances / np.maximum((means**2).sum(axis=0), 1e-9)
    return means, 1 / np.clip(dispersions, 0.05, 4)


def scale_counts(counts, factors, rng):
    """Multiply the expected `counts` by `factors`, with binomial thinning below 1 and Poisson increments above 1."""
    return rng.binomial(counts, np.minimum(factors, 1)) + rng.poisson(counts * np.maximum(factors - 1, 0))


def compute_fold_changes(released_counts, later_counts):
    """Return each gene's regularised ratio of later to released count fractions, within a factor of 3."""
    released, later = (counts.sum(axis=0) + 5.0 for counts in (released_counts, later_counts))
    return np.clip((later / later.sum()) / (released / released.sum()), 1 / 3, 3)


def get_later_stage(pair, _rng):
    """Return the true later stage."""
    return pair.later


def copy_released_stage(pair, rng):
    """Carry the released stage forward, in random row order."""
    return pair.released.select_rows(rng.permutation(len(pair.released.counts)))


def subsample_later_cells(pair, rng):
    """Draw 70% of the later cells without replacement."""
    cell_count = len(pair.later.counts)
    return pair.later.select_rows(rng.permutation(cell_count)[: round(0.7 * cell_count)])


def bootstrap_later_cells(pair, rng):
    """Draw 80% as many cells as the later stage has, with replacement."""
    cell_count = len(pair.later.counts)
    return pair.later.select_rows(rng.integers(cell_count, size=round(0.8 * cell_count)))


def reweight_cell_types(pair, rng):
    """Keep 50% to 100% of each later cell type, and store the cells type by type."""
    types, codes = np.unique(pair.later.labels, return_inverse=True)
    rows = np.flatnonzero(rng.random(len(codes)) < rng.uniform(0.5, 1, len(types))[codes])
    return pair.later.select_rows(rows[np.argsort(codes[rows], kind="stable")])


def filter_by_library_size(pair, _rng):
    """Remove the later cells below the 15th or above the 98th percentile of library size."""
    totals = pair.later.counts.sum(axis=1)
    low, high = np.percentile(totals, [15, 98])
    return pair.later.select_rows((totals >= low) & (totals <= high))


def thin_later_counts(pair, rng):
    """Measure the later cells at 85% of their depth."""
    return pair.later._replace(counts=rng.binomial(pair.later.counts, 0.85))


def simulate_replicate(pair, rng):
    """Measure the later cells with a 20% variation in each gene's efficiency and with 2% ambient RNA."""
    counts = pair.later.counts
    ambient = np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum())
    efficiencies = 0.98 * rng.lognormal(0, 0.2, counts.shape[1])
    return pair.later._replace(counts=scale_counts(counts, efficiencies, rng) + rng.poisson(0.02 * ambient))


def substitute_released_cells(pair, rng):
    """Replace 30% of the later cells with distinct released cells, matched by expression."""
    released, later = pair.released.counts, pair.later.counts.copy()
    rows = rng.permutation(len(later))[: round(0.3 * min(len(released), len(later)))]
    costs = cdist(normalize_counts(later[rows]), normalize_counts(released), "correlation")
    later[rows] = released[linear_sum_assignment(costs)[1]]
    return pair.later._replace(counts=later)


def estimate_type_fold_changes(pair, estimate_fold_changes, min_cell_count):
    """Return the fold changes of each released cell's type, or the overall ones if a stage has too few such cells."""
    released, later = pair.released, pair.later
    factors = np.tile(estimate_fold_changes(released.counts, later.counts), (len(released.counts), 1))
    for label in np.unique(released.labels):
        released_mask, later_mask = released.labels == label, later.labels == label
        if min(released_mask.sum(), later_mask.sum()) >= min_cell_count:
            factors[released_mask] = estimate_fold_changes(released.counts[released_mask], later.counts[later_mask])
    return factors


def apply_type_fold_changes(pair, rng):
    """Scale the released counts by each cell type's fold changes, or by the overall ones for a rare type."""
    released, factors = pair.released, estimate_type_fold_changes(pair, compute_fold_changes, 30)
    return released._replace(counts=scale_counts(released.counts, factors, rng))


def sample_negative_binomial_counts(pair, rng):
    """Sample negative binomial counts with each later cell's depth and neighbourhood mean, and fitted dispersions."""
    means, thetas = fit_negative_binomial(pair.later.counts)
    return pair.later._replace(counts=rng.poisson(rng.gamma(thetas, means / thetas)))


def sample_posterior_counts(pair, rng):
    """Sample each later cell's gamma-Poisson posterior predictive distribution, as a count autoencoder does."""
    means, thetas = fit_negative_binomial(pair.later.counts)
    rates = rng.gamma(thetas + pair.later.counts, means / (thetas + means))
    return pair.later._replace(counts=rng.poisson(rates))


def interpolate_neighbor_counts(pair, rng):
    """Combine 75% of each later cell's molecules with 25% of those of one of its 5 nearest neighbours."""
    counts = pair.later.counts
    partners = find_neighbors(normalize_counts(counts))[np.arange(len(counts)), rng.integers(1, 6, len(counts))]
    return pair.later._replace(counts=rng.binomial(counts, 0.75) + rng.binomial(counts[partners], 0.25))


def rotate_positions(pair, rng):
    """Rotate the later stage at random about its centroid, and move the centroid to the origin."""
    positions = pair.later.positions
    return pair.later._replace(positions=Rotation.random(rng=rng).apply(positions - positions.mean(axis=0)))


def grow_positions(pair, rng):
    """Enlarge each axis of the later stage by 5% to 20% about the centroid."""
    positions, centroid = pair.later.positions, pair.later.positions.mean(axis=0)
    return pair.later._replace(positions=centroid + (positions - centroid) * rng.uniform(1.05, 1.2, 3))


def jitter_positions(pair, rng):
    """Add noise of 30% of the median distance between neighbouring positions to the later stage."""
    positions = pair.later.positions
    distinct = np.unique(positions, axis=0)
    spacing = np.median(KDTree(distinct).query(distinct, k=2)[0][:, 1])
    return pair.later._replace(positions=positions + rng.normal(0, 0.3 * spacing, positions.shape))


def warp_positions(pair, rng):
    """Deform the later stage smoothly, by at most 10% of each axis's standard deviation."""
    positions = pair.later.positions
    deviations = positions.std(axis=0)
    phases = (positions - positions.mean(axis=0)) @ rng.normal(size=(3, 3)) / np.linalg.norm(deviations)
    return pair.later._replace(positions=positions + 0.1 * deviations * np.sin(phases))


MODELS = {
    model.__name__: model
    for model in (
        get_later_stage,
        copy_released_stage,
        subsample_later_cells,
        bootstrap_later_cells,
        reweight_cell_types,
        filter_by_library_size,
        thin_later_counts,
        simulate_replicate,
        substitute_released_cells,
        apply_type_fold_changes,
        sample_negative_binomial_counts,
        sample_posterior_counts,
        interpolate_neighbor_counts,
    )
}
SPATIAL_MODELS = {
    model.__name__: model for model in (rotate_positions, grow_positions, jitter_positions, warp_positions)
}
