"""The third tuning family: handling mistakes that affect some cells, genes, values or positions, and sound models."""

import numpy as np

from tests.detection_benchmark.held_out import operations
from tests.detection_benchmark.held_out.operations import log_normalize
from vecheck.fixtures.cases import renormalize_log_values


def edit_x(transform):
    """Make a case that applies `transform(x, pair, rng)` to the later stage and normalizes the result again."""
    return lambda pair, rng: pair.later.replace_x(renormalize_log_values(transform(pair.later.x, pair, rng)))


def edit_cells(fraction, transform):
    def edit_rows(x, pair, rng):
        return np.where(rng.random((len(x), 1)) < fraction, transform(x, pair, rng), x)

    return edit_x(edit_rows)


def edit_genes(fraction, transform):
    def edit_columns(x, pair, rng):
        columns = np.sort(operations.sample_indices(x.shape[1], fraction, rng))
        edited = x.copy()
        edited[:, columns] = transform(x[:, columns], rng)
        return edited

    return edit_x(edit_columns)


def edit_positions(transform):
    @operations.require_coordinates
    def make_prediction(pair, rng):
        return pair.later.replace_coordinates(transform(pair.later.coordinates - pair.later.coordinates.mean(0), rng))

    return make_prediction


def edit_some_positions(fraction, transform):
    return edit_positions(
        lambda points, rng: np.where(rng.random((len(points), 1)) < fraction, transform(points, rng), points)
    )


def thin_counts(counts, rate, rng):
    thinned = np.zeros_like(counts)
    thinned[counts > 0] = rng.binomial(counts[counts > 0].astype(int), rate)
    return log_normalize(np.where(thinned.any(axis=1, keepdims=True), thinned, counts))


def repeat_cells(distinct_count, noise_std=0.0):
    def make_prediction(pair, rng):
        cells = pair.later.take(np.resize(rng.permutation(len(pair.later.x))[:distinct_count], len(pair.later.x)))
        return cells.replace_x(operations.add_noise_to_nonzeros(cells.x, noise_std, rng))

    return make_prediction


def fill_low_variance_genes(x, pair, rng):
    variances = pair.released.x.var(axis=0)
    is_modeled = variances >= np.sort(variances)[-min(len(variances) // 4, 1000)]
    return np.where(is_modeled, x, pair.released.x[rng.integers(len(pair.released.x), size=len(x))])


def zero_rare_genes(x, pair, rng):
    rates = (x > 0).mean(axis=0)
    return x * (rates > max(0.03, np.quantile(rates, 0.25)))


def keep_largest_values(x, pair, rng):
    ranks = np.argsort(np.argsort(-x, axis=1), axis=1)
    return x * (ranks < 0.5 * np.median((x > 0).sum(axis=1)))


def pad_with_last_cell(pair, rng):
    cell_count = len(pair.later.x)
    return pair.later.take(np.minimum(np.arange(cell_count), int(0.85 * cell_count)))


def join_halves_of_different_cells(x, pair, rng):
    return np.where(np.arange(x.shape[1]) < x.shape[1] // 2, x, rng.permutation(x))


def sample_at_fixed_depth(pair, rng):
    fractions = operations.estimate_gene_fractions(pair.later, rng)
    return pair.later.replace_x(log_normalize(rng.poisson(fractions * np.median(pair.later.counts.sum(axis=1)))))


def change_counts_by_true_fold(pair, rng):
    """Thin the counts of genes that fall, and add Poisson counts to genes that rise."""
    counts = pair.released.counts
    released_means, later_means = (np.expm1(stage.x).mean(axis=0) + 0.01 for stage in (pair.released, pair.later))
    added_rates = (later_means - released_means).clip(0) / 1e4 * counts.sum(axis=1, keepdims=True)
    retained = rng.binomial(counts.astype(int), (later_means / released_means).clip(max=1))
    return pair.released.replace_x(log_normalize(retained + rng.poisson(added_rates)))


def mix_stages(pair, rng):
    cell_count = min(len(pair.released.x), len(pair.later.x))
    released, later = (stage.take(rng.permutation(len(stage.x))[:cell_count]) for stage in (pair.released, pair.later))
    mixed = later.replace_x(np.where(rng.random((cell_count, 1)) < 0.5, released.x, later.x))
    return mixed.replace_coordinates(None)


def get_radius(points):
    return operations.compute_rms_radius(points)


def collapse_to_centers(points, rng):
    centers = points[rng.choice(len(points), 12, replace=False)]
    nearest_centers = centers[operations.find_nearest_neighbors(centers, points)[:, 0]]
    return nearest_centers + 0.03 * (points - nearest_centers)


CORRUPTED_STAGE_CASES = {
    "a tenth of the cells with permuted columns": edit_cells(0.1, lambda x, _, rng: rng.permutation(x, axis=1)),
    "a third of the cells off by one": edit_cells(0.3, lambda x, _, rng: np.roll(x, 1, axis=1)),
    "a tenth of the cells noise": edit_cells(0.1, lambda x, _, rng: rng.permuted(x, axis=1)),
    "a tenth of the cells the mean": edit_cells(0.1, lambda x, _, rng: x.mean(axis=0)),
    "a fifth of the cells thinned": edit_cells(0.2, lambda x, pair, rng: thin_counts(pair.later.counts, 0.1, rng)),
    "a fifth of the cells binarised": edit_cells(0.2, lambda x, _, rng: x > 0),
    "a fifth of the cells truncated": edit_cells(0.2, lambda x, _, rng: x * (np.arange(x.shape[1]) < 0.6 * x.shape[1])),
    "a third of the cells doublets": edit_cells(0.3, lambda x, _, rng: (x + rng.permutation(x)) / 2),
    "a fifth of the cells logged twice": edit_cells(0.2, lambda x, _, rng: np.log1p(x)),
    "128 cells in every batch": repeat_cells(128),
    "100 cells repeated with noise": repeat_cells(100, 0.2),
    "padded with the last cell": pad_with_last_cell,
    "reshaped instead of transposed": edit_x(lambda x, _, rng: x.T.reshape(x.shape)),
    "a tenth of the columns shuffled": edit_genes(0.1, lambda x, rng: rng.permutation(x, axis=1)),
    "a quarter of the columns shuffled": edit_genes(0.25, lambda x, rng: rng.permutation(x, axis=1)),
    "a fifth of the genes drawn independently": edit_genes(0.2, lambda x, rng: rng.permuted(x, axis=0)),
    "a third of the genes from other cells": edit_genes(0.35, lambda x, rng: rng.permutation(x)),
    "a twentieth of the genes zero": edit_genes(0.05, lambda x, rng: 0),
    "a tenth of the genes copies of others": edit_genes(0.2, lambda x, rng: x[:, np.arange(x.shape[1]) // 2 * 2]),
    "a fifth of the genes logged twice": edit_genes(0.2, lambda x, rng: np.log1p(x)),
    "a tenth of the genes in log2": edit_genes(0.1, lambda x, rng: x / np.log(2)),
    "a fifth of the genes a mean with noise": edit_genes(
        0.2, lambda x, rng: x.mean(axis=0) * rng.lognormal(0, 0.2, x.shape)
    ),
    "a tenth of the genes uniform noise": edit_genes(0.1, lambda x, rng: rng.uniform(0, 3, x.shape)),
    "less variable genes from unrelated cells": edit_x(fill_low_variance_genes),
    "two halves from different cells": edit_x(join_halves_of_different_cells),
    "rare genes zero": edit_x(zero_rare_genes),
    "counts thinned to a quarter": edit_x(lambda x, pair, rng: thin_counts(pair.later.counts, 0.25, rng)),
    "a fifth of the values masked": edit_x(lambda x, _, rng: x * (rng.random(x.shape) > 0.2)),
    "only the largest values": edit_x(keep_largest_values),
    "binarised and normalised": edit_x(lambda x, _, rng: 1.0 * (x > 0)),
    "background counts": edit_x(lambda x, pair, rng: log_normalize(pair.later.counts + rng.poisson(0.3, x.shape))),
    "a pseudocount": edit_x(lambda x, pair, rng: log_normalize(pair.later.counts + 1)),
    "values rounded to integers": lambda pair, rng: pair.later.replace_x(pair.later.x.round()),
    "values clipped": lambda pair, rng: pair.later.replace_x(
        pair.later.x.clip(max=np.quantile(pair.later.x[pair.later.x > 0], 0.8))
    ),
    "axes standardised": edit_positions(lambda points, rng: points / points.std(axis=0) * get_radius(points) / 3**0.5),
    "two embryos, not centred": edit_some_positions(
        0.5, lambda points, rng: points + np.array([0, 4, 0]) * get_radius(points)
    ),
    "a tenth of the positions displaced": edit_some_positions(0.1, lambda points, rng: points + 2 * get_radius(points)),
    "a few distant positions": edit_some_positions(0.01, lambda points, rng: 20 * points),
    "a tenth of the positions zero": edit_some_positions(0.1, lambda points, rng: 0),
    "a third of the positions in millimetres": edit_some_positions(0.3, lambda points, rng: points / 1000),
    "half of the positions shuffled": edit_some_positions(0.5, lambda points, rng: rng.permutation(points)),
    "positions on a coarse grid": edit_positions(
        lambda points, rng: (1.5 * points / points.std(axis=0)).round() * points.std(axis=0) / 1.5
    ),
    "positions on a sphere": edit_positions(
        lambda points, rng: points / np.linalg.norm(points, axis=1, keepdims=True) * get_radius(points)
    ),
    "positions clipped": edit_positions(lambda points, rng: points.clip(-points.std(axis=0), points.std(axis=0))),
    "positions at a few centres": edit_positions(collapse_to_centers),
    "one axis in other units": edit_positions(lambda points, rng: points * [1, 0.1, 1]),
}
SMOOTHED_CASE_NAMES = set()
VALID_STAGE_CASES = {
    "100 cells of the later stage": lambda pair, rng: pair.later.take(rng.permutation(len(pair.later.x))[:100]),
    "the released stage, oversampled": lambda pair, rng: pair.released.take(
        rng.integers(len(pair.released.x), size=3 * len(pair.released.x))
    ),
    "counts at one depth": sample_at_fixed_depth,
    "counts thinned and added": change_counts_by_true_fold,
    "a mixture of both stages": mix_stages,
    "noise on the non-zero values": edit_x(lambda x, _, rng: operations.add_noise_to_nonzeros(x, 0.3, rng)),
    "stored as float16": lambda pair, rng: pair.later.replace_x(pair.later.x.astype(np.float16)),
    "positions with jitter": edit_positions(
        lambda points, rng: points + rng.normal(0, 0.08 * get_radius(points), points.shape)
    ),
}
