"""Sound predictions. Each model maps a pair and a generator to a stage of counts.

A model that is fitted to `pair.later` represents an accurate predictor of the later stage.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA

from tests.detection_benchmark.fourth_family.datasets import Stage, normalize_counts, scale_rows


def compute_profile(counts):
    """Return each gene's fraction of the total of `counts`, with a pseudocount of 0.5."""
    totals = counts.sum(axis=0) + 0.5
    return totals / totals.sum()


def generate_label_rows(stage):
    """Yield the row indices of each label of `stage`."""
    for label in np.unique(stage.labels):
        yield np.flatnonzero(stage.labels == label)


def find_neighbors(counts, neighbor_count):
    """Return the indices of each cell's nearest cells, itself first, in 15 principal components."""
    embedding = PCA(15, random_state=0).fit_transform(normalize_counts(counts))
    return KDTree(embedding).query(embedding, neighbor_count)[1]


def sample_gamma_poisson(means, counts, rng):
    """Sample negative binomial counts with `means` and each gene's moment estimate of the dispersion of `counts`."""
    excess_variances = ((counts - means) ** 2 - means).sum(axis=0)
    dispersions = np.clip(excess_variances / np.maximum((means**2).sum(axis=0), 1e-9), 0.01, 10)
    return rng.poisson(rng.gamma(1 / dispersions, means * dispersions))


def apply_count_ratios(counts, ratios, profile, rng):
    """Thin the genes with `ratios` below 1, and add Poisson counts around `profile` to the others."""
    rates = 0.7 * counts + 0.3 * counts.sum(axis=1, keepdims=True) * profile
    return rng.binomial(counts, np.minimum(ratios, 1)) + rng.poisson(rates * np.maximum(ratios - 1, 0))


def get_later_stage(pair, rng):
    """The true later stage."""
    return pair.later


def bootstrap_later_stage(pair, rng):
    """The later stage, resampled with replacement to 1,500 cells."""
    return pair.later.select_rows(rng.integers(len(pair.later.counts), size=1500))


def subsample_and_sort_cells(pair, rng):
    """A random 60% of the later stage, sorted by label and then by library size."""
    stage = pair.later.select_rows(rng.random(len(pair.later.counts)) < 0.6)
    return stage.select_rows(np.lexsort((stage.counts.sum(axis=1), stage.labels)))


def perturb_label_proportions(pair, rng):
    """The later stage, resampled with a log-normal error in the proportion of each label."""
    labels, codes = np.unique(pair.later.labels, return_inverse=True)
    weights = rng.lognormal(0, 0.5, len(labels))[codes]
    return pair.later.select_rows(rng.choice(len(codes), len(codes), p=weights / weights.sum()))


def thin_later_counts(pair, rng):
    """The later stage at 75% of its sequencing depth."""
    return pair.later._replace(counts=rng.binomial(pair.later.counts, 0.75))


def add_ambient_counts(pair, rng):
    """The later stage with 5% of its counts replaced by ambient RNA, as in another experimental batch."""
    counts = pair.later.counts
    ambient = rng.poisson(0.05 * counts.sum(axis=1, keepdims=True) * compute_profile(counts))
    return pair.later._replace(counts=rng.binomial(counts, 0.95) + ambient)


def select_matching_released_cells(pair, rng):
    """For each later cell, one of its 10 nearest released cells in a joint embedding, at the later cell's position."""
    released, later = pair.released, pair.later
    embedding = PCA(15, random_state=0).fit_transform(normalize_counts(np.vstack([released.counts, later.counts])))
    released_embedding, later_embedding = np.split(embedding, [len(released.counts)])
    neighbors = KDTree(released_embedding).query(later_embedding, 10)[1]
    rows = rng.permuted(neighbors, axis=1)[:, 0]
    return Stage(released.counts[rows], released.labels[rows], later.positions)


def rescale_released_counts(pair, rng):
    """Released cells with 70% of each gene's true log fold change, applied by thinning and Poisson sampling."""
    counts, profile = pair.released.counts, compute_profile(pair.released.counts)
    ratios = np.clip(compute_profile(pair.later.counts) / profile, 1 / 8, 8) ** 0.7
    return pair.released._replace(counts=apply_count_ratios(counts, ratios, profile, rng))


def rescale_counts_by_label(pair, rng):
    """Released cells with half of their own label's log fold changes, where the later stage has 20 cells of it."""
    counts = pair.released.counts.copy()
    for rows in generate_label_rows(pair.released):
        target_counts = pair.later.counts[pair.later.labels == pair.released.labels[rows[0]]]
        if min(len(rows), len(target_counts)) >= 20:
            profile = compute_profile(counts[rows])
            ratios = np.clip(compute_profile(target_counts) / profile, 1 / 8, 8) ** 0.5
            counts[rows] = apply_count_ratios(counts[rows], ratios, profile, rng)
    return pair.released._replace(counts=counts)


def sample_label_negative_binomial(pair, rng):
    """A negative binomial model for each label, with the measured library sizes and fitted dispersions."""
    counts = pair.later.counts.copy()
    for rows in generate_label_rows(pair.later):
        means = counts[rows].sum(axis=1, keepdims=True) * scale_rows(counts[rows].sum(axis=0, keepdims=True), 1)
        counts[rows] = sample_gamma_poisson(means, counts[rows], rng)
    return pair.later._replace(counts=counts)


def sample_neighborhood_negative_binomial(pair, rng):
    """A negative binomial decoder whose means are the pooled profile of each cell's 20 nearest cells."""
    counts = pair.later.counts
    pooled = sum(counts[rows] for rows in find_neighbors(counts, 20).T)
    means = counts.sum(axis=1, keepdims=True) * scale_rows(pooled, 1)
    return pair.later._replace(counts=sample_gamma_poisson(means, counts, rng))


def sample_low_rank_negative_binomial(pair, rng):
    """A negative binomial decoder whose means are a rank-25 reconstruction of the gene fractions."""
    counts, scales = pair.later.counts, np.sqrt(compute_profile(pair.later.counts))
    fractions, pca = scale_rows(counts, 1), PCA(25, random_state=0)
    rates = np.maximum(pca.inverse_transform(pca.fit_transform(fractions / scales)), 0.02 * scales)
    rates *= fractions.mean(axis=0) / rates.mean(axis=0)
    means = counts.sum(axis=1, keepdims=True) * scale_rows(rates, 1)
    return pair.later._replace(counts=sample_gamma_poisson(means, counts, rng))


def sample_empirical_copula(pair, rng):
    """A Gaussian copula for each label, with the measured marginals and the correlations of the log counts."""
    counts = pair.later.counts.copy()
    for rows in generate_label_rows(pair.later):
        logs = np.log1p(counts[rows])
        scores = (logs - logs.mean(axis=0)) / (logs.std(axis=0) + 1e-9)
        latent = rng.normal(size=(len(rows), len(rows))) @ scores
        counts[rows] = np.take_along_axis(np.sort(counts[rows], axis=0), latent.argsort(axis=0).argsort(axis=0), axis=0)
    return pair.later._replace(counts=counts)


def interpolate_neighbor_counts(pair, rng):
    """Each later cell with 30% of its counts replaced by those of one of its 5 nearest cells."""
    counts = pair.later.counts
    rows = rng.permuted(find_neighbors(counts, 6)[:, 1:], axis=1)[:, 0]
    return pair.later._replace(counts=rng.binomial(counts, 0.7) + rng.binomial(counts[rows], 0.3))


def rotate_and_translate_positions(pair, rng):
    """The later stage in another coordinate frame: a random rotation and translation."""
    positions = pair.later.positions
    offset = rng.normal(size=3) * np.ptp(positions, axis=0).max()
    return pair.later._replace(positions=positions @ Rotation.random(rng=rng).as_matrix() + offset)


def jitter_positions(pair, rng):
    """The later stage with Gaussian position errors of 4% of each axis's standard deviation."""
    positions = pair.later.positions
    return pair.later._replace(positions=rng.normal(positions, 0.04 * positions.std(axis=0)))


def scale_positions_anisotropically(pair, rng):
    """The later stage, centred, with a growth factor of 1.05 to 1.35 on each axis."""
    positions = pair.later.positions
    return pair.later._replace(positions=(positions - positions.mean(axis=0)) * rng.uniform(1.05, 1.35, 3))


def deform_positions_smoothly(pair, rng):
    """The later stage under a sinusoidal displacement field with an amplitude of 15% of each axis's deviation."""
    positions, scales = pair.later.positions, pair.later.positions.std(axis=0)
    phases = (positions / scales) @ rng.normal(0, 0.5, (3, 3))
    return pair.later._replace(positions=positions + 0.15 * scales * np.sin(phases))


MODELS = {
    model.__name__: model
    for model in (
        get_later_stage,
        bootstrap_later_stage,
        subsample_and_sort_cells,
        perturb_label_proportions,
        thin_later_counts,
        add_ambient_counts,
        select_matching_released_cells,
        rescale_released_counts,
        rescale_counts_by_label,
        sample_label_negative_binomial,
        sample_neighborhood_negative_binomial,
        sample_low_rank_negative_binomial,
        sample_empirical_copula,
        interpolate_neighbor_counts,
    )
}
SPATIAL_MODELS = {
    model.__name__: model
    for model in (
        rotate_and_translate_positions,
        jitter_positions,
        scale_positions_anisotropically,
        deform_positions_smoothly,
    )
}
