"""Sound predictions. Each model maps a pair and a generator to a stage of counts.

A model that is fitted to the later stage represents an accurate predictor. Each generated cell is conditioned on one
source cell and keeps that cell's position.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from tests.detection_benchmark.fourth_family.datasets import normalize_counts, scale_rows
from tests.detection_benchmark.sixth_family.models import estimate_type_fold_changes


def embed_cells(x):
    """Return the scores of the first 20 principal components of `x`."""
    return PCA(20, random_state=0).fit_transform(x)


def find_neighbor_rows(counts, neighbor_count):
    """Return the indices of each cell's `neighbor_count` nearest other cells in expression."""
    scores = embed_cells(normalize_counts(counts))
    return NearestNeighbors(n_neighbors=neighbor_count).fit(scores).kneighbors(return_distance=False)


def assign_clusters(x, cluster_count):
    """Return the k-means cluster index of each row of `x`."""
    return KMeans(cluster_count, n_init=1, random_state=0).fit_predict(embed_cells(x))


def estimate_local_means(counts):
    """Return expected counts from the pooled profile of each cell's 12 neighbours, at the cell's library size."""
    pooled = sum(counts[rows] for rows in find_neighbor_rows(counts, 12).T)
    return scale_rows(pooled, counts.sum(axis=1, keepdims=True))


def estimate_fold_changes(released_counts, later_counts):
    """Return each gene's fold change in pseudobulk fraction, shrunk by 5 pseudocounts and limited to 4-fold."""
    released_totals, later_totals = released_counts.sum(axis=0), later_counts.sum(axis=0)
    later_totals = later_totals * released_totals.sum() / later_totals.sum()
    return np.clip((later_totals + 5) / (released_totals + 5), 0.25, 4)


def rescale_counts(counts, factors, rng):
    """Thin `counts` where `factors` is below 1, and add Poisson molecules from a local posterior where it is above."""
    rates = 0.5 * counts + 0.5 * estimate_local_means(counts)
    return rng.binomial(counts, np.minimum(factors, 1)) + rng.poisson(np.maximum(factors - 1, 0) * rates)


def sample_weighted_rows(stage, weights, fraction, rng):
    """Sample `fraction` of the cells of `stage` without replacement, in proportion to `weights`."""
    rows = rng.choice(len(weights), round(fraction * len(weights)), replace=False, p=weights / weights.sum())
    return stage.select_rows(rows)


def return_later_stage(pair, _rng):
    """The true later stage."""
    return pair.later


def subsample_later_stage(pair, rng):
    """A random 70% of the later cells, in random order."""
    return sample_weighted_rows(pair.later, np.ones(len(pair.later.counts)), 0.7, rng)


def bootstrap_later_stage(pair, rng):
    """A bootstrap sample of the whole later stage."""
    return pair.later.select_rows(rng.integers(len(pair.later.counts), size=len(pair.later.counts)))


def perturb_later_composition(pair, rng):
    """Later cells with moderately wrong cell type proportions, sorted by cell type."""
    labels, codes = np.unique(pair.later.labels, return_inverse=True)
    stage = sample_weighted_rows(pair.later, rng.lognormal(0, 0.5, len(labels))[codes], 0.75, rng)
    return stage.select_rows(np.argsort(stage.labels, kind="stable"))


def filter_later_library_sizes(pair, _rng):
    """The later stage without the 10% smallest and the 2% largest libraries."""
    totals = pair.later.counts.sum(axis=1)
    lower, upper = np.quantile(totals, [0.1, 0.98])
    return pair.later.select_rows((totals >= lower) & (totals <= upper))


def simulate_later_replicate(pair, rng):
    """A technical replicate of the later stage, which captures 70% to 100% of each gene's molecules."""
    return pair.later._replace(counts=rng.binomial(pair.later.counts, rng.uniform(0.7, 1, len(pair.genes))))


def reweight_released_cells(pair, rng):
    """Released cells, sampled without replacement towards the later cell type proportions."""
    labels, codes, sizes = np.unique(pair.released.labels, return_inverse=True, return_counts=True)
    later_sizes = (pair.later.labels[:, None] == labels).sum(axis=0)
    return sample_weighted_rows(pair.released, ((later_sizes + 5) / (sizes + 5))[codes], 0.75, rng)


def shift_released_genes(pair, rng):
    """Released cells whose molecules are thinned or supplemented by each gene's pseudobulk fold change."""
    factors = estimate_fold_changes(pair.released.counts, pair.later.counts)
    return pair.released._replace(counts=rescale_counts(pair.released.counts, factors, rng))


def shift_released_cell_types(pair, rng):
    """Released cells with noisy fold changes per cell type, or global ones for types with under 20 cells."""
    released, factors = pair.released, estimate_type_fold_changes(pair, estimate_fold_changes, 20)
    factors *= rng.lognormal(0, 0.15, len(pair.genes))
    return released._replace(counts=rescale_counts(released.counts, factors, rng))


def sample_local_negative_binomial(pair, rng):
    """Negative binomial counts around local means, with each gene's dispersion fitted by the method of moments."""
    counts = pair.later.counts
    means = estimate_local_means(counts)
    excess_variances = (counts**2 - counts - means**2).sum(axis=0)
    dispersions = np.clip(excess_variances / np.maximum((means**2).sum(axis=0), 1e-9), 0.02, 10)
    return pair.later._replace(counts=rng.poisson(rng.gamma(1 / dispersions, means * dispersions)))


def sample_cluster_negative_binomial(pair, rng):
    """A negative binomial mixture with means and dispersions per cluster of about 40 cells, at measured depths."""
    counts = pair.later.counts
    clusters, samples = assign_clusters(normalize_counts(counts), max(len(counts) // 40, 6)), np.zeros_like(counts)
    for cluster in np.unique(clusters):
        block = counts[clusters == cluster]
        means = np.outer(block.sum(axis=1), block.sum(axis=0) / block.sum())
        excess_variances = ((block - means) ** 2 - means).sum(axis=0)
        dispersions = np.clip(excess_variances / np.maximum((means**2).sum(axis=0), 1e-9), 0.02, 10)
        samples[clusters == cluster] = rng.poisson(rng.gamma(1 / dispersions, means * dispersions))
    return pair.later._replace(counts=samples)


def replace_later_molecules(pair, rng):
    """Each later cell keeps 75% of its molecules and draws the remainder from the profile of its neighbours."""
    counts = pair.later.counts
    return pair.later._replace(counts=rng.binomial(counts, 0.75) + rng.poisson(0.25 * estimate_local_means(counts)))


def sample_neighbor_marginals(pair, rng):
    """Each later cell takes 30% of its genes from those 4 of its 12 neighbours that are closest in library size."""
    counts = pair.later.counts
    neighbors, log_totals = find_neighbor_rows(counts, 12), np.log1p(counts.sum(axis=1))
    ranks = np.argsort(np.abs(log_totals[neighbors] - log_totals[:, None]), axis=1)[:, :4]
    donors = np.take_along_axis(np.take_along_axis(neighbors, ranks, axis=1), rng.integers(4, size=counts.shape), 1)
    samples = np.take_along_axis(counts, donors, axis=0)
    return pair.later._replace(counts=np.where(rng.random(counts.shape) < 0.3, samples, counts))


def apply_rigid_transform(pair, rng):
    """The later stage in a rotated and translated coordinate frame."""
    positions = pair.later.positions
    rotated = Rotation.from_quat(rng.normal(size=4)).apply(positions - positions.mean(axis=0))
    return pair.later._replace(positions=rotated + rng.normal(0, positions.std(axis=0).max(), 3))


def jitter_later_positions(pair, rng):
    """The later stage with positional noise of 30% of the median distance to the nearest neighbour."""
    positions = pair.later.positions
    distances = KDTree(positions).query(positions, k=2)[0][:, 1]
    noise = rng.normal(0, 0.3 * np.median(distances[distances > 0]), positions.shape)
    return pair.later._replace(positions=positions + noise)


def warp_later_positions(pair, rng):
    """The later stage under a smooth deformation of up to 12% of each axis's standard deviation."""
    positions = pair.later.positions
    scores = (positions - positions.mean(axis=0)) / positions.std(axis=0)
    displacements = np.sin(scores[:, [1, 0, 0]] + rng.uniform(0, 2 * np.pi, 3))
    return pair.later._replace(positions=positions + 0.12 * positions.std(axis=0) * displacements)


def grow_released_stage(pair, rng):
    """Released cells with gene fold changes, and positions that grow by 5% to 25% along each axis."""
    stage = shift_released_genes(pair, rng)
    center = stage.positions.mean(axis=0)
    return stage._replace(positions=center + (stage.positions - center) * rng.uniform(1.05, 1.25, 3))


MODELS = {
    model.__name__: model
    for model in (
        return_later_stage,
        subsample_later_stage,
        bootstrap_later_stage,
        perturb_later_composition,
        filter_later_library_sizes,
        simulate_later_replicate,
        reweight_released_cells,
        shift_released_genes,
        shift_released_cell_types,
        sample_local_negative_binomial,
        sample_cluster_negative_binomial,
        replace_later_molecules,
        sample_neighbor_marginals,
    )
}
SPATIAL_MODELS = {
    model.__name__: model
    for model in (apply_rigid_transform, jitter_later_positions, warp_later_positions, grow_released_stage)
}
