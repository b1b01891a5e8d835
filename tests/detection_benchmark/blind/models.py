"""Sound predictions. Each model maps a pair and a generator to a stage of counts.

A model that reads the later stage represents an accurate predictor. A generated cell has its source cell's position.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from tests.detection_benchmark.eighth_family.models import compute_neighbor_distance, embed_stages, return_later_stage
from tests.detection_benchmark.fourth_family.datasets import normalize_counts, scale_rows
from tests.detection_benchmark.seventh_family.models import (
    assign_clusters,
    embed_cells,
    estimate_fold_changes,
    estimate_local_means,
    find_neighbor_rows,
    rescale_counts,
    sample_weighted_rows,
)
from tests.detection_benchmark.sixth_family.models import estimate_type_fold_changes


def compute_kernel(points, centers, bandwidth):
    """Return Gaussian similarities. `bandwidth` is relative to the median squared distance."""
    distances = cdist(points, centers, "sqeuclidean")
    return np.exp(-distances / (bandwidth * np.median(distances)))


def sample_fitted_counts(counts, means, rng):
    """Sample negative binomial counts around `means`, with each gene's dispersion fitted to `counts` by moments."""
    excess_variances = ((counts - means) ** 2 - means).sum(axis=0)
    dispersions = np.clip(excess_variances / np.maximum((means**2).sum(axis=0), 1e-9), 0.01, 2)
    return rng.poisson(rng.gamma(1 / dispersions, means * dispersions))


def select_cells_by_herding(pair, _rng):
    """65% of the later cells, selected greedily to match the kernel mean of the whole stage."""
    scores = embed_cells(normalize_counts(pair.later.counts))
    kernel = compute_kernel(scores, scores, 0.5)
    target, similarities, rows = kernel.mean(axis=0), np.zeros(len(scores)), []
    for step in range(round(0.65 * len(scores))):
        rows.append(np.argmax(target - similarities / (step + 1)))
        similarities += kernel[rows[-1]]
        similarities[rows[-1]] = np.inf
    return pair.later.select_rows(np.array(rows))


def order_cells_by_pseudotime(pair, rng):
    """A random 85% of the later cells, stored in the order of the first principal component."""
    rows = np.argsort(embed_cells(normalize_counts(pair.later.counts))[:, 0])
    return pair.later.select_rows(rows[rng.random(len(rows)) < 0.85])


def reweight_by_growth_rates(pair, rng):
    """75% of the released cells, weighted by the clipped ratio of the later to the released kernel density."""
    released_scores, later_scores = embed_stages(pair)
    kernel = compute_kernel(released_scores, np.vstack([released_scores, later_scores]), 0.3)
    released_densities, later_densities = (part.mean(axis=1) for part in np.hsplit(kernel, [len(released_scores)]))
    return sample_weighted_rows(pair.released, np.clip(later_densities / released_densities, 0.2, 5), 0.75, rng)


def retain_lagging_cells(pair, rng):
    """The later stage, in which 20% of the cells have the counts of a distinct, matched released cell."""
    released_scores, later_scores = embed_stages(pair)
    rows = rng.choice(len(later_scores), len(later_scores) // 5, replace=False)
    indices, ancestors = linear_sum_assignment(cdist(later_scores[rows], released_scores))
    counts = pair.later.counts.copy()
    counts[rows[indices]] = pair.released.counts[ancestors]
    return pair.later._replace(counts=counts)


def shift_cell_types(pair, rng):
    """Released counts resampled by the geometric mean of the global fold changes and those of their cell type."""
    released, type_factors = pair.released, estimate_type_fold_changes(pair, estimate_fold_changes, 20)
    factors = np.sqrt(estimate_fold_changes(released.counts, pair.later.counts) * type_factors)
    return released._replace(counts=rescale_counts(released.counts, factors, rng))


def advance_cells_asynchronously(pair, rng):
    """Released counts resampled by the global fold changes, raised to a progress of 0.4 to 1.1 per cell."""
    counts = pair.released.counts
    factors = estimate_fold_changes(counts, pair.later.counts) ** rng.uniform(0.4, 1.1, (len(counts), 1))
    return pair.released._replace(counts=rescale_counts(counts, factors, rng))


def simulate_molecule_turnover(pair, rng):
    """25% to 55% of each gene's released molecules decay, and are replaced from the nearest later local mean."""
    released_scores, later_scores = embed_stages(pair)
    counts, targets = pair.released.counts, cdist(released_scores, later_scores).argmin(axis=1)
    means = scale_rows(estimate_local_means(pair.later.counts)[targets], counts.sum(axis=1, keepdims=True))
    turnover = rng.uniform(0.25, 0.55, counts.shape[1])
    return pair.released._replace(counts=rng.binomial(counts, 1 - turnover) + rng.poisson(means * turnover))


def simulate_technical_replicate(pair, rng):
    """Later molecules captured with the product of an efficiency per cell and one per gene, about 0.75 in all."""
    counts = pair.later.counts
    efficiencies = rng.beta(17, 3, (len(counts), 1)) * rng.beta(18, 2, counts.shape[1])
    return pair.later._replace(counts=rng.binomial(counts, efficiencies))


def sample_posterior_predictive(pair, rng):
    """Poisson counts from each later entry's gamma posterior, under a prior of shape 3 around the local mean."""
    counts = pair.later.counts
    means = 0.95 * estimate_local_means(counts) + 0.05 * np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    return pair.later._replace(counts=rng.poisson(rng.gamma(3 + counts, means / (3 + means))))


def sample_negative_binomial_mixture(pair, rng):
    """Negative binomial counts from the profiles of 20 later clusters, at the measured library sizes."""
    counts = pair.later.counts
    memberships = np.eye(20)[assign_clusters(normalize_counts(counts), 20)]
    means = scale_rows(memberships @ (memberships.T @ counts), counts.sum(axis=1, keepdims=True))
    return pair.later._replace(counts=sample_fitted_counts(counts, means, rng))


def sample_kernel_decoder(pair, rng):
    """Negative binomial counts from a kernel regression of the later counts on 20 principal components."""
    counts = pair.later.counts
    scores = embed_cells(normalize_counts(counts))
    distances = cdist(scores, scores, "sqeuclidean")
    weights = np.exp(-3 * distances / np.partition(distances, 10, axis=1)[:, 10:11])
    means = scale_rows(weights @ counts, counts.sum(axis=1, keepdims=True))
    return pair.later._replace(counts=sample_fitted_counts(counts, means, rng))


def recombine_gene_modules(pair, rng):
    """Each later cell takes each of 6 co-expression modules from itself or from one of its 3 nearest neighbours."""
    counts = pair.later.counts
    x = normalize_counts(counts)
    modules = assign_clusters(((x - x.mean(axis=0)) / (x.std(axis=0) + 0.1)).T, 6)
    candidates = np.column_stack([np.arange(len(counts)), find_neighbor_rows(counts, 3)])
    sources = np.take_along_axis(candidates, rng.integers(4, size=(len(counts), 6)), axis=1)
    return pair.later._replace(counts=np.take_along_axis(counts, sources[:, modules], axis=0))


def impute_masked_counts(pair, rng):
    """The later stage, with 30% of its entries sampled from a negative binomial around the local mean."""
    counts = pair.later.counts
    samples = sample_fitted_counts(counts, estimate_local_means(counts), rng)
    return pair.later._replace(counts=np.where(rng.random(counts.shape) < 0.3, samples, counts))


def warp_later_positions(pair, rng):
    """The later stage under a smooth random deformation, of 7% of each axis's standard deviation."""
    positions = pair.later.positions
    field = compute_kernel(positions, rng.choice(positions, 8, replace=False), 1) @ rng.normal(size=(8, 3))
    field = (field - field.mean(axis=0)) / field.std(axis=0)
    return pair.later._replace(positions=positions + 0.07 * positions.std(axis=0) * field)


def transport_released_positions(pair, rng):
    """Released cells with fold changes, moved 85% of the distance to their optimally assigned later positions."""
    stage, targets = shift_cell_types(pair, rng), pair.later.positions
    sources = stage.positions - stage.positions.mean(axis=0) + targets.mean(axis=0)
    cell_count = min(len(sources), len(targets))
    rows, targets = rng.choice(len(sources), cell_count, replace=False), rng.choice(targets, cell_count, replace=False)
    targets = targets[linear_sum_assignment(cdist(sources[rows], targets, "sqeuclidean"))[1]]
    return stage.select_rows(rows)._replace(positions=0.15 * sources[rows] + 0.85 * targets)


def elongate_released_stage(pair, rng):
    """Released cells with fold changes, 15% longer on the main axis, with a jitter of 0.3 neighbour distances."""
    stage = advance_cells_asynchronously(pair, rng)
    centered = stage.positions - stage.positions.mean(axis=0)
    axis = np.linalg.svd(centered, full_matrices=False).Vh[0]
    jitter = rng.normal(0, 0.3 * compute_neighbor_distance(centered), centered.shape)
    return stage._replace(positions=stage.positions + 0.15 * np.outer(centered @ axis, axis) + jitter)


MODELS = {
    model.__name__: model
    for model in (
        return_later_stage,
        select_cells_by_herding,
        order_cells_by_pseudotime,
        reweight_by_growth_rates,
        retain_lagging_cells,
        shift_cell_types,
        advance_cells_asynchronously,
        simulate_molecule_turnover,
        simulate_technical_replicate,
        sample_posterior_predictive,
        sample_negative_binomial_mixture,
        sample_kernel_decoder,
        recombine_gene_modules,
        impute_masked_counts,
    )
}
SPATIAL_MODELS = {
    model.__name__: model for model in (warp_later_positions, transport_released_positions, elongate_released_stage)
}
