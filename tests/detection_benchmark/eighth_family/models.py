"""Sound predictions. Each model maps a pair and a generator to a stage of counts.

A model that reads the later stage represents an accurate predictor. A generated cell has its source cell's position.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression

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


def embed_stages(pair):
    """Return the released and the later scores in one PCA of both stages."""
    scores = embed_cells(normalize_counts(np.vstack([pair.released.counts, pair.later.counts])))
    return np.split(scores, [len(pair.released.counts)])


def compute_transport_plan(source_scores, target_scores, regularization=0.05):
    """Return a Sinkhorn plan whose rows sum to 1. `regularization` is relative to the mean squared distance."""
    costs = cdist(source_scores, target_scores, "sqeuclidean")
    plan = np.exp(-(costs - costs.min(axis=1, keepdims=True)) / (regularization * costs.mean())) + 1e-100
    for _ in range(30):
        plan /= plan.sum(axis=0)
        plan /= plan.sum(axis=1, keepdims=True)
    return plan


def compute_neighbor_distance(positions):
    """Return the median positive distance from a position to its nearest neighbour."""
    distances = KDTree(positions).query(positions, k=2)[0][:, 1]
    return np.median(distances[distances > 0])


def return_later_stage(pair, _rng):
    """The true later stage."""
    return pair.later


def sample_stratified_cells(pair, rng):
    """Two thirds of each later cell type, stored type by type."""
    groups = [rng.permutation(np.flatnonzero(pair.later.labels == label)) for label in np.unique(pair.later.labels)]
    return pair.later.select_rows(np.concatenate([rows[: round(len(rows) * 2 / 3)] for rows in groups]))


def favor_rare_cell_states(pair, rng):
    """A sample of 60% of the later cells, weighted by the inverse square root of each cell's cluster size."""
    clusters = assign_clusters(normalize_counts(pair.later.counts), 12)
    return sample_weighted_rows(pair.later, np.bincount(clusters)[clusters] ** -0.5, 0.6, rng)


def reweight_by_density_ratio(pair, rng):
    """A sample of 70% of the released cells, weighted by a logistic classifier's clipped odds of the later stage."""
    released_scores, later_scores = embed_stages(pair)
    scores = np.vstack([released_scores, later_scores])
    classifier = LogisticRegression(max_iter=500).fit(scores, np.arange(len(scores)) >= len(released_scores))
    log_odds = classifier.decision_function(released_scores)
    return sample_weighted_rows(pair.released, np.exp(np.clip(log_odds - np.median(log_odds), -1.5, 1.5)), 0.7, rng)


def sample_transport_descendants(pair, rng):
    """One later cell for each released cell, sampled from its row of an entropic transport plan."""
    plan = compute_transport_plan(*embed_stages(pair))
    return pair.later.select_rows(rng.multinomial(1, plan).argmax(axis=1))


def interpolate_transport_molecules(pair, rng):
    """Each later cell has 80% of its molecules and 20% of those of an ancestor from a transport plan."""
    released_scores, later_scores = embed_stages(pair)
    ancestors = rng.multinomial(1, compute_transport_plan(later_scores, released_scores, 0.02)).argmax(axis=1)
    counts = rng.binomial(pair.later.counts, 0.8) + rng.binomial(pair.released.counts[ancestors], 0.2)
    return pair.later._replace(counts=counts)


def apply_local_fold_changes(pair, rng):
    """Released counts, thinned or supplemented by fold changes between each of 5 clusters and its descendants."""
    counts, plan = pair.released.counts, compute_transport_plan(*embed_stages(pair))
    clusters, factors = assign_clusters(normalize_counts(counts), 5), np.ones(counts.shape)
    for cluster in np.unique(clusters):
        descendant_counts = plan[clusters == cluster].sum(axis=0, keepdims=True) @ pair.later.counts
        factors[clusters == cluster] = estimate_fold_changes(counts[clusters == cluster], descendant_counts)
    return pair.released._replace(counts=rescale_counts(counts, factors, rng))


def round_scaled_counts(pair, rng):
    """Released counts times the square root of each gene's fold change, with stochastic rounding."""
    scaled = pair.released.counts * np.sqrt(estimate_fold_changes(pair.released.counts, pair.later.counts))
    return pair.released._replace(counts=np.floor(scaled + rng.random(scaled.shape)).astype(np.int64))


def map_gene_quantiles(pair, rng):
    """Released counts mapped by rank to each gene's later distribution, with ties ordered by noisy local means."""
    counts = pair.released.counts
    tie_keys = (estimate_local_means(counts) + 0.01) / rng.exponential(size=counts.shape)
    ranks = np.lexsort((tie_keys, counts), axis=0).argsort(axis=0)
    later_ranks = ((ranks + 0.5) * len(pair.later.counts) / len(counts)).astype(int)
    return pair.released._replace(counts=np.take_along_axis(np.sort(pair.later.counts, axis=0), later_ranks, axis=0))


def cap_library_sizes(pair, rng):
    """Later cells whose molecules are sampled without replacement down to at most the median library size."""
    limit = int(np.median(pair.later.counts.sum(axis=1)))
    counts = [rng.multivariate_hypergeometric(row, min(row.sum(), limit)) for row in pair.later.counts]
    return pair.later._replace(counts=np.array(counts))


def sample_dirichlet_multinomial(pair, rng):
    """A Dirichlet-multinomial decoder with a concentration of 4 per molecule, around a cell and its neighbours."""
    counts = pair.later.counts
    fractions = scale_rows(rng.gamma(counts + 3 * estimate_local_means(counts)), 1)
    return pair.later._replace(counts=rng.multinomial(counts.sum(axis=1), fractions))


def sample_poisson_lognormal(pair, rng):
    """A Poisson log-normal decoder around local means, with each gene's variance estimated by moments."""
    counts = pair.later.counts
    means = estimate_local_means(counts)
    moment_ratios = (counts * (counts - 1)).sum(axis=0) / np.maximum((means**2).sum(axis=0), 1e-9)
    variances = np.log(np.clip(moment_ratios, 1.02, 3))
    noise = rng.lognormal(-variances / 2, np.sqrt(variances), counts.shape)
    return pair.later._replace(counts=rng.poisson(means * noise))


def sample_topic_model(pair, rng):
    """Multinomial counts at the measured library sizes from 30 topics, fitted by 25 steps of EM."""
    counts = pair.later.counts
    memberships = np.eye(30)[assign_clusters(normalize_counts(counts), 30)] + 0.01
    topics = scale_rows(memberships.T @ counts, 1)
    for _ in range(25):
        ratios = counts / np.maximum(memberships @ topics, 1e-12)
        memberships, topics = memberships * (ratios @ topics.T), scale_rows(topics * (memberships.T @ ratios), 1)
    return pair.later._replace(counts=rng.multinomial(counts.sum(axis=1), scale_rows(memberships @ topics, 1)))


def retain_natural_doublets(pair, rng):
    """The later stage with a doublet rate of 3%, as in a droplet experiment."""
    counts = pair.later.counts.copy()
    rows = rng.choice(len(counts), (2, round(0.03 * len(counts))), replace=False)
    counts[rows[0]] += counts[rows[1]]
    return pair.later._replace(counts=counts)


def exchange_neighbor_molecules(pair, rng):
    """Each later cell has 60% of its molecules and 20% of those of each of its two nearest neighbours."""
    counts = pair.later.counts
    neighbor_counts = counts[find_neighbor_rows(counts, 2)].sum(axis=1)
    return pair.later._replace(counts=rng.binomial(counts, 0.6) + rng.binomial(neighbor_counts, 0.2))


def align_principal_axes(pair, _rng):
    """The later stage, centred and rotated to its principal axes without reflection."""
    centered = pair.later.positions - pair.later.positions.mean(axis=0)
    axes = np.linalg.svd(centered, full_matrices=False).Vh
    axes[2] *= np.sign(np.linalg.det(axes))
    return pair.later._replace(positions=centered @ axes.T)


def bend_later_stage(pair, _rng):
    """The later stage, bent in the xy plane by a parabola of 8% of the deviation of y per squared z-score of x."""
    positions = pair.later.positions.copy()
    x_scores = (positions[:, 0] - positions[:, 0].mean()) / positions[:, 0].std()
    positions[:, 1] += 0.08 * positions[:, 1].std() * (x_scores**2 - 1)
    return pair.later._replace(positions=positions)


def divide_released_cells(pair, rng):
    """Released cells with fold changes, of which 20% gain an adjacent daughter, in a volume that grows to match."""
    stage = apply_local_fold_changes(pair, rng)
    cell_count = len(stage.counts)
    parents = rng.choice(cell_count, cell_count // 5, replace=False)
    grown = stage.select_rows(np.concatenate([np.arange(cell_count), parents]))
    local_means = estimate_local_means(stage.counts)[parents]
    grown.counts[cell_count:] = rng.binomial(stage.counts[parents], 0.5) + rng.poisson(local_means / 2)
    grown.positions[cell_count:] += rng.normal(0, compute_neighbor_distance(stage.positions) / 2, (len(parents), 3))
    center = grown.positions.mean(axis=0)
    return grown._replace(positions=center + np.cbrt(1.2) * (grown.positions - center))


def move_towards_neighbors(pair, rng):
    """Each later cell moves up to 40% of the distance to one of its 6 nearest spatial neighbours."""
    positions = pair.later.positions
    neighbors = KDTree(positions).query(positions, k=7)[1]
    targets = positions[neighbors[np.arange(len(positions)), rng.integers(1, 7, len(positions))]]
    return pair.later._replace(positions=positions + rng.uniform(0, 0.4, (len(positions), 1)) * (targets - positions))


MODELS = {
    model.__name__: model
    for model in (
        return_later_stage,
        sample_stratified_cells,
        favor_rare_cell_states,
        reweight_by_density_ratio,
        sample_transport_descendants,
        interpolate_transport_molecules,
        apply_local_fold_changes,
        round_scaled_counts,
        map_gene_quantiles,
        cap_library_sizes,
        sample_dirichlet_multinomial,
        sample_poisson_lognormal,
        sample_topic_model,
        retain_natural_doublets,
        exchange_neighbor_molecules,
    )
}
SPATIAL_MODELS = {
    model.__name__: model
    for model in (align_principal_axes, bend_later_stage, divide_released_cells, move_towards_neighbors)
}
