"""Sound models. Each maps a `Pair` and a generator to a `Stage` of integer counts, and should be `valid`."""

import numpy as np
from scipy.spatial.transform import Rotation

from tests.detection_benchmark.fourth_family.datasets import Stage, scale_rows

MODELS = {}
SPATIAL_MODELS = {}


def register_in(registry):
    def register_function(function):
        registry[function.__name__] = function
        return function

    return register_function


def compute_fold_changes(pair):
    """Return the per-gene ratio of the later to the released mean, with a pseudocount of 10% of the average gene."""
    released, later = (scale_rows(stage.counts).mean(axis=0) for stage in (pair.released, pair.later))
    pseudocount = 0.1 * released.mean()
    return (later + pseudocount) / (released + pseudocount)


def resample_counts(counts, fold_changes, rng):
    """Scale expected counts by `fold_changes`: binomial thinning below 1, and additional Poisson counts above 1."""
    totals = counts.sum(axis=1, keepdims=True)
    rates = 0.5 * counts + 0.5 * totals * counts.sum(axis=0) / counts.sum()
    result = rng.binomial(counts, np.minimum(fold_changes, 1)) + rng.poisson(rates * np.maximum(fold_changes - 1, 0))
    return np.where(result.any(axis=1, keepdims=True), result, counts)


def sample_multinomial(stage, rates, rng):
    return stage._replace(counts=rng.multinomial(stage.counts.sum(axis=1), scale_rows(rates, 1)))


def jitter_positions(stage, rng):
    if stage.positions is None:
        return stage
    noise = rng.normal(0, 0.02 * stage.positions.std(axis=0), stage.positions.shape)
    return stage._replace(positions=stage.positions + noise)


@register_in(MODELS)
def copy_later_stage(pair, rng):
    return pair.later


@register_in(MODELS)
def bootstrap_later_stage(pair, rng):
    cell_count = len(pair.later.counts)
    return jitter_positions(pair.later.select_rows(rng.integers(cell_count, size=cell_count)), rng)


@register_in(MODELS)
def sample_few_cells(pair, rng):
    return pair.later.select_rows(rng.permutation(len(pair.later.counts))[:60])


@register_in(MODELS)
def sort_cells_by_type(pair, rng):
    return pair.later.select_rows(np.argsort(pair.later.labels, kind="stable"))


@register_in(MODELS)
def sort_cells_by_library_size(pair, rng):
    return pair.later.select_rows(np.argsort(-pair.later.counts.sum(axis=1), kind="stable"))


@register_in(MODELS)
def reduce_sequencing_depth(pair, rng):
    return pair.later._replace(counts=resample_counts(pair.later.counts, 0.8, rng))


@register_in(MODELS)
def apply_fold_changes(pair, rng):
    return pair.released._replace(counts=resample_counts(pair.released.counts, compute_fold_changes(pair), rng))


@register_in(MODELS)
def apply_noisy_fold_changes(pair, rng):
    fold_changes = compute_fold_changes(pair) ** 0.6 * rng.lognormal(0, 0.2, len(pair.genes))
    return pair.released._replace(counts=resample_counts(pair.released.counts, fold_changes, rng))


@register_in(MODELS)
def apply_fold_changes_by_type(pair, rng):
    fold_changes = np.tile(compute_fold_changes(pair), (len(pair.released.counts), 1))
    for label in np.unique(pair.released.labels):
        released, later = (stage.select_rows(stage.labels == label) for stage in (pair.released, pair.later))
        if min(len(released.counts), len(later.counts)) >= 20:
            subset = pair._replace(released=released, later=later)
            fold_changes[pair.released.labels == label] = compute_fold_changes(subset)
    return pair.released._replace(counts=resample_counts(pair.released.counts, fold_changes, rng))


@register_in(MODELS)
def decode_counts_from_neighbors(pair, rng):
    """Sample overdispersed counts from the pooled profile of each cell's 10 nearest neighbours by cosine similarity."""
    counts = pair.later.counts
    features = np.sqrt(scale_rows(counts, 1)).astype(np.float32)
    neighbors = np.argsort(-(features @ features.T), axis=1, kind="stable")[:, :10]
    rates = sum(counts[column] for column in neighbors.T) * rng.gamma(5, 0.2, counts.shape)
    return jitter_positions(sample_multinomial(pair.later, rates, rng), rng)


@register_in(MODELS)
def decode_counts_from_factors(pair, rng):
    """Fit a rank-20 Poisson factorisation with multiplicative updates, and sample overdispersed counts from it."""
    counts = pair.later.counts.astype(np.float32)
    loadings = rng.gamma(1, 1, (len(counts), 20)).astype(np.float32)
    factors = scale_rows(counts[rng.choice(len(counts), 20, replace=False)] + counts.mean(axis=0), 1).astype(np.float32)
    for _ in range(30):
        loadings *= counts / (loadings @ factors + 1e-9) @ factors.T / (factors.sum(axis=1) + 1e-9)
        factors *= loadings.T @ (counts / (loadings @ factors + 1e-9)) / (loadings.sum(axis=0)[:, None] + 1e-9)
    return sample_multinomial(pair.later, (loadings @ factors) * rng.gamma(4, 0.25, counts.shape), rng)


@register_in(MODELS)
def mix_stages(pair, rng):
    """Concatenate 30% of the released cells and 70% of the later cells, with their centroids aligned."""
    released, later = (
        stage.select_rows(rng.random(len(stage.counts)) < fraction)
        for stage, fraction in ((pair.released, 0.3), (pair.later, 0.7))
    )
    positions = None
    if later.positions is not None:
        positions = np.vstack([stage.positions - stage.positions.mean(axis=0) for stage in (released, later)])
    return Stage(np.vstack([released.counts, later.counts]), np.concatenate([released.labels, later.labels]), positions)


@register_in(MODELS)
def change_type_proportions(pair, rng):
    labels, label_indices = np.unique(pair.later.labels, return_inverse=True)
    weights = rng.lognormal(0, 0.6, len(labels))[label_indices]
    rows = rng.choice(len(weights), len(weights) * 2 // 3, replace=False, p=weights / weights.sum())
    return pair.later.select_rows(rows)


@register_in(SPATIAL_MODELS)
def apply_rigid_motion(pair, rng):
    positions = pair.later.positions
    translation = rng.normal(0, 2 * positions.std(axis=0).max(), 3)
    return pair.later._replace(positions=Rotation.random(rng=rng).apply(positions) + translation)


@register_in(SPATIAL_MODELS)
def grow_positions(pair, rng):
    stage = apply_fold_changes(pair, rng)
    centroid = stage.positions.mean(axis=0)
    positions = centroid + (stage.positions - centroid) * rng.uniform(1.1, 1.3, 3)
    return jitter_positions(stage._replace(positions=positions), rng)
