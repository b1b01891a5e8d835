"""Pipeline bugs. Each function corrupts a log-normalised matrix `x` or an array of 3D `positions`."""

import numpy as np

from tests.detection_benchmark.fourth_family.datasets import TARGET_SUM, normalize_counts, recover_counts, scale_rows
from tests.detection_benchmark.sixth_family.models import find_neighbors, fit_pca

BATCH_SIZE = 64


def split_batches(array):
    """Return views of consecutive batches of BATCH_SIZE rows."""
    return np.split(array, range(BATCH_SIZE, len(array), BATCH_SIZE))


def select_shard(length, rng):
    """Return a slice over one random quarter of `length` indices."""
    index = rng.integers(4)
    return slice(index * length // 4, (index + 1) * length // 4)


def standardize_columns(x):
    """Return the z-scores of `x`, and each column's mean and standard deviation."""
    means, deviations = x.mean(axis=0), x.std(axis=0)
    return (x - means) / np.where(deviations > 0, deviations, 1), means, deviations


def scale_to_unit_range(array):
    """Map each column of `array` to the range from 0 to 1."""
    ranges = np.ptp(array, axis=0)
    return (array - array.min(axis=0)) / np.where(ranges > 0, ranges, 1)


def keep_min_max_scaling(x, _rng):
    """The per-gene MinMaxScaler used for training is never inverted."""
    return scale_to_unit_range(x)


def add_mean_before_scaling(x, _rng):
    """Standardisation is inverted as (z + mean) * std instead of z * std + mean."""
    scores, means, deviations = standardize_columns(x)
    return np.maximum((scores + means) * deviations, 0)


def misalign_scaler_statistics(x, rng):
    """The saved scaler's means and standard deviations are in another gene order than the model's output."""
    scores, means, deviations = standardize_columns(x)
    order = rng.permutation(x.shape[1])
    return np.maximum(scores * deviations[order] + means[order], 0)


def normalize_by_batch_total(x, _rng):
    """Counts are divided by counts.sum() without an axis, so that each batch sums to 10,000."""
    batches = split_batches(recover_counts(x).toarray())
    return np.vstack([np.log1p(batch * TARGET_SUM / batch.sum()) for batch in batches])


def normalize_by_euclidean_norm(x, _rng):
    """Library sizes are normalised with F.normalize, whose default is p=2 instead of p=1."""
    linear = np.expm1(x)
    return np.log1p(TARGET_SUM * linear / np.maximum(np.linalg.norm(linear, axis=1, keepdims=True), 1e-12))


def add_pseudocount_before_normalization(x, _rng):
    """A pseudocount of 1 is added to the raw counts before library size normalisation."""
    return normalize_counts(recover_counts(x).toarray() + 1)


def truncate_logs_to_integers(x, _rng):
    """Log values are assigned to a buffer from np.zeros_like(counts), which has an integer dtype."""
    return np.floor(x)


def add_input_to_absolute_output(x, _rng):
    """The model predicts expression, but inference treats it as a residual and adds the similar input cell."""
    return x + x[find_neighbors(x)[:, 1]]


def multiply_logs_by_fold_changes(x, rng):
    """Linear fold changes of 30% of the genes multiply the log values instead of the counts."""
    is_changed = rng.random(x.shape[1]) < 0.3
    return x * np.where(is_changed, 2 ** rng.normal(0, 1, x.shape[1]), 1)


def divide_by_near_zero_means(x, rng):
    """Fold changes are later / (earlier + 1e-8), which explodes for the 2% of genes absent from the earlier stage."""
    linear = np.expm1(x)
    columns = rng.choice(x.shape[1], round(0.02 * x.shape[1]), replace=False)
    linear[:, columns] *= np.maximum(linear[:, columns].mean(axis=0) / 1e-8, 1)
    return normalize_counts(linear)


def omit_euler_step_size(x, rng):
    """A flow from source cells is integrated in 4 Euler steps without the factor dt, then clipped at zero."""
    sources = x[find_neighbors(x)[np.arange(len(x)), rng.integers(1, 10, len(x))]]
    return np.maximum(sources + 4 * (x - sources), 0)


def decode_with_refitted_pca(x, rng):
    """PCA scores are decoded with the loadings of a second fit, whose components differ in sign and order."""
    scores, _ = fit_pca(x, 30)
    _, loadings = fit_pca(x[rng.permutation(len(x))[: len(x) // 2]], 30)
    signs = rng.choice([-1, 1], (len(loadings), 1))
    return np.maximum(scores @ (signs * loadings) + x.mean(axis=0), 0)


def invert_dispersion_parameter(x, rng):
    """The negative binomial sampler receives the dispersion, about 0.1, where it expects the inverse dispersion."""
    thetas = 1 / rng.lognormal(np.log(10), 0.5, x.shape[1])
    return normalize_counts(rng.poisson(rng.gamma(thetas, recover_counts(x).toarray() / thetas)))


def share_gamma_noise_within_batch(x, rng):
    """Gamma noise is drawn with shape (genes,) and broadcast over each batch instead of being drawn per cell."""
    batches = split_batches(recover_counts(x).toarray())
    return normalize_counts(np.vstack([rng.poisson(batch * rng.gamma(0.5, 2, x.shape[1])) for batch in batches]))


def sample_from_top_genes(x, rng):
    """Molecules are sampled with a text generator's default top_k, which keeps only each cell's 50 likeliest genes."""
    counts = recover_counts(x).toarray()
    columns = np.argsort(-(counts + rng.random(x.shape)), axis=1)[:, 50:]
    totals = counts.sum(axis=1, keepdims=True)
    np.put_along_axis(counts, columns, 0, axis=1)
    return normalize_counts(rng.poisson(scale_rows(counts, totals)))


def shuffle_each_gene(x, rng):
    """Cells are shuffled with rng.permuted instead of rng.permutation, which shuffles each column independently."""
    return rng.permuted(x, axis=0)


def scatter_values_in_column_order(x, _rng):
    """A hurdle model's positive values are collected gene by gene, but assigned through the mask cell by cell."""
    x[x > 0] = x.T[x.T > 0]
    return x


def sum_duplicate_sparse_entries(x, rng):
    """A retried shard appends its COO entries twice, and conversion to CSR sums the duplicate log values."""
    x[select_shard(len(x), rng)] *= 2
    return x


def omit_sparse_column_offset(x, rng):
    """One of four gene shards writes COO entries without its column offset, so that they add to the first shard."""
    width = x.shape[1] // 4
    start = width * rng.integers(1, 4)
    x[:, :width] += x[:, start : start + width]
    x[:, start : start + width] = 0
    return x


def sum_neighbors_without_weights(x, _rng):
    """Smoothing multiplies the log values by a 5-neighbour adjacency matrix whose rows are not normalised."""
    return sum(x[rows] for rows in find_neighbors(x, 5).T)


def keep_noise_augmentation(x, rng):
    """Gaussian input noise from training stays on at inference, and negative values are clipped."""
    return np.maximum(x + rng.normal(0, 0.5 * x.std(), x.shape), 0)


def apply_layer_norm_to_output(x, _rng):
    """The output layer reuses the hidden block, so that it ends in LayerNorm over genes and ReLU."""
    return np.maximum(standardize_columns(x.T)[0].T, 0)


def repeat_samples_across_workers(x, _rng):
    """Sixteen sampling workers inherit one random state and return the same cells."""
    return x[np.arange(len(x)) % -(-len(x) // 16)]


def decode_shard_without_latent(x, rng):
    """One shard's latent vectors stay zero, so that its counts are sampled from the mean profile."""
    counts, rows = recover_counts(x).toarray(), select_shard(len(x), rng)
    x[rows] = normalize_counts(rng.poisson(np.outer(counts[rows].sum(axis=1), counts.sum(axis=0) / counts.sum())))
    return x


def keep_axis_standardization(positions, _rng):
    """The per-axis StandardScaler of the positions is never inverted."""
    return standardize_columns(positions)[0]


def return_displacements(positions, rng):
    """The predicted displacements, growth plus noise, are saved without adding the source positions."""
    return 0.1 * (positions - positions.mean(axis=0)) + rng.normal(0, 0.05 * positions.std(axis=0), positions.shape)


def rotate_axes_in_place(positions, rng):
    """A rotation by 70 to 85 degrees overwrites x before computing y from it, which flattens the shape."""
    angle = np.radians(rng.uniform(70, 85))
    positions[:, 0] = np.cos(angle) * positions[:, 0] - np.sin(angle) * positions[:, 1]
    positions[:, 1] = np.sin(angle) * positions[:, 0] + np.cos(angle) * positions[:, 1]
    return positions


def scale_jitter_by_global_spread(positions, rng):
    """Jitter is scaled by the standard deviation of all positions instead of the distance between neighbours."""
    return positions + rng.normal(0, positions.std(axis=0).max(), positions.shape)


def repeat_first_position_batch(positions, _rng):
    """The batch offset is not applied to the positions, so that every batch receives those of the first one."""
    return positions[np.arange(len(positions)) % BATCH_SIZE]


def saturate_positions_with_tanh(positions, _rng):
    """A tanh on the position head limits the z-scores to the range from -1 to 1 before they are rescaled."""
    scores, means, deviations = standardize_columns(positions)
    return np.tanh(scores) * deviations + means


EXPRESSION_MISTAKES = {
    mistake.__name__: mistake
    for mistake in (
        keep_min_max_scaling,
        add_mean_before_scaling,
        misalign_scaler_statistics,
        normalize_by_batch_total,
        normalize_by_euclidean_norm,
        add_pseudocount_before_normalization,
        truncate_logs_to_integers,
        add_input_to_absolute_output,
        multiply_logs_by_fold_changes,
        divide_by_near_zero_means,
        omit_euler_step_size,
        decode_with_refitted_pca,
        invert_dispersion_parameter,
        share_gamma_noise_within_batch,
        sample_from_top_genes,
        shuffle_each_gene,
        scatter_values_in_column_order,
        sum_duplicate_sparse_entries,
        omit_sparse_column_offset,
        sum_neighbors_without_weights,
        keep_noise_augmentation,
        apply_layer_norm_to_output,
        repeat_samples_across_workers,
        decode_shard_without_latent,
    )
}
POSITION_MISTAKES = {
    mistake.__name__: mistake
    for mistake in (
        keep_axis_standardization,
        return_displacements,
        rotate_axes_in_place,
        scale_jitter_by_global_spread,
        repeat_first_position_batch,
        saturate_positions_with_tanh,
    )
}
