"""Pipeline bugs. Each function corrupts, and may modify, a log-normalised matrix `x` or an array of 3D `positions`."""

import numpy as np
from scipy import ndimage, special
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA

from tests.detection_benchmark.fifth_family.mistakes import select_shard, standardize_columns
from tests.detection_benchmark.fourth_family.datasets import normalize_counts, recover_counts, scale_rows
from tests.detection_benchmark.seventh_family.models import assign_clusters, estimate_local_means


def get_counts(x):
    """Return the dense integer counts of log-normalised `x`."""
    return recover_counts(x).toarray().astype(np.int64)


def sample_counts(rates, x, rng):
    """Return log-normalised negative binomial samples of the profiles `rates`, at the library sizes of `x`."""
    means = scale_rows(rates, get_counts(x).sum(axis=1, keepdims=True))
    return normalize_counts(rng.poisson(rng.gamma(4, means / 4)))


# Loading


def keep_empty_droplets(x, rng):
    """One sample is read from the unfiltered barcode matrix, so that 30% of the rows hold a few ambient molecules."""
    counts, rows = get_counts(x), select_shard(len(x), 0.3, rng)
    totals = 1 + rng.poisson(0.02 * counts[rows].sum(axis=1))
    x[rows] = normalize_counts(rng.multinomial(totals, counts.sum(axis=0) / counts.sum()))
    return x


def read_memmap_with_wrong_width(x, rng):
    """One shard has an extra column but is read with the panel's width, which shifts each row further than the last."""
    rows = select_shard(len(x), 0.33, rng)
    x[rows] = np.pad(x[rows], ((0, 0), (0, 1))).ravel()[: x[rows].size].reshape(x[rows].shape)
    return x


def underflow_unsigned_counts(x, _rng):
    """One background count is subtracted from the top 5% of genes in uint16, which wraps their zeros to 65,535."""
    counts = get_counts(x).astype(np.uint16)
    counts[:, np.argsort(-x.mean(axis=0))[: x.shape[1] // 20]] -= 1
    return normalize_counts(counts)


def omit_special_token_offset(x, _rng):
    """Token IDs are used as column indices without subtracting the 3 special tokens that precede the genes."""
    return np.pad(x, ((0, 0), (3, 0)))[:, :-3]


# Preprocessing and its inverse


def discard_normalization_result(x, _rng):
    """The result of normalize_total(inplace=False) is discarded, so that log1p is applied to raw counts."""
    return np.log1p(get_counts(x))


def invert_log1p_with_exp(x, _rng):
    """log1p is inverted with exp instead of expm1 before the final normalisation, which adds 1 to every entry."""
    return normalize_counts(np.exp(x))


def divide_by_gene_lengths(x, rng):
    """A TPM helper for bulk data divides UMI counts by gene length before normalising them."""
    return normalize_counts(np.expm1(x) / rng.lognormal(0, 1.3, x.shape[1]))


def keep_pearson_residuals(x, _rng):
    """The Pearson residuals used for training are clipped at zero and saved as expression."""
    counts = get_counts(x)
    means = np.maximum(np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum()), 1e-9)
    return np.clip((counts - means) / np.sqrt(means + means**2 / 100), 0, np.sqrt(len(x)))


def keep_square_root_transform(x, _rng):
    """A model of square-root counts is not squared before normalisation and log1p."""
    return normalize_counts(np.sqrt(np.expm1(x)))


def invert_symmetric_range_incorrectly(x, _rng):
    """Outputs scaled to [-1, 1] per gene are inverted as if they were in [0, 1], then clipped at zero."""
    return np.maximum(2 * x - x.max(axis=0), 0)


def omit_pca_unwhitening(x, _rng):
    """Whitened PCA scores are decoded without multiplying them by the component standard deviations."""
    pca = PCA(50, whiten=True, random_state=0)
    return np.maximum(pca.fit_transform(x) @ pca.components_ + pca.mean_, 0)


def confuse_argsort_with_ranks(x, _rng):
    """A per-cell quantile mapping indexes the sorted positive values with argsort instead of ranks."""
    for row in x:
        values = row[row > 0]
        row[row > 0] = np.sort(values)[np.argsort(values, kind="stable")]
    return x


# The model and its decoder


def skip_output_layer_weights(x, rng):
    """load_state_dict(strict=False) skips a renamed output layer, so that counts are sampled from random weights."""
    hidden = np.maximum(PCA(32, whiten=True, random_state=0).fit_transform(x), 0)
    logits = hidden @ rng.normal(0, np.sqrt(2 / 32), (32, x.shape[1]))
    return sample_counts(special.softmax(logits, axis=1), x, rng)


def keep_batch_norm_in_training_mode(x, _rng):
    """Without model.eval(), BatchNorm gives each batch of one cell type the global gene means and deviations."""
    clusters, (_, means, deviations) = assign_clusters(x, 8), standardize_columns(x)
    for cluster in np.unique(clusters):
        x[clusters == cluster] = standardize_columns(x[clusters == cluster])[0] * deviations + means
    return np.maximum(x, 0)


def decode_with_negative_binomial_mode(x, _rng):
    """Inference returns the mode of a negative binomial with inverse dispersion 2 instead of a sample."""
    return normalize_counts(np.floor(estimate_local_means(get_counts(x)) / 2))


def threshold_detection_probabilities(x, _rng):
    """A hurdle model's detection probabilities are thresholded at 0.5 per cell type instead of being sampled."""
    clusters = assign_clusters(x, 8)
    for cluster in np.unique(clusters):
        x[clusters == cluster] *= (x[clusters == cluster] > 0).mean(axis=0) > 0.5
    return normalize_counts(np.expm1(x))


def split_interleaved_parameters(x, rng):
    """An output of interleaved (mean, dispersion) pairs is split with chunk(2), and its first half used as means."""
    counts = get_counts(x)
    dispersions = np.broadcast_to(rng.lognormal(0, 0.7, x.shape[1]), x.shape)
    output = np.stack([estimate_local_means(counts), dispersions], axis=2).reshape(len(x), -1)
    return sample_counts(output[:, : x.shape[1]], x, rng)


def save_gene_fractions(x, _rng):
    """get_normalized_expression keeps its default library size of 1, so that log1p is applied to fractions."""
    return np.log1p(scale_rows(np.expm1(x), 1))


def keep_mask_token_values(x, rng):
    """Iterative unmasking ends one step early, and 10% of the entries retain the mask value -1, saved through abs."""
    return np.where(rng.random(x.shape) < 0.1, 1, x)


def extrapolate_with_hours(x, rng):
    """A log-scale slope per day, for 20% of the genes, is multiplied by 24 hours and added to every cell."""
    slopes = rng.normal(0, 0.15, x.shape[1]) * x.std(axis=0) * (rng.random(x.shape[1]) < 0.2)
    return np.maximum(x + 24 * slopes, 0)


def compound_fold_changes_across_batches(x, rng):
    """The fold change vector is updated in place for each of 12 batches, so that batch k receives its kth power."""
    factors, linear = rng.lognormal(0, 0.3, x.shape[1]), np.expm1(x)
    for exponent, batch in enumerate(np.array_split(linear, 12), 1):
        batch *= factors**exponent
    return normalize_counts(linear)


# Post-processing and saving


def smooth_along_gene_axis(x, _rng):
    """A Gaussian filter for the time axis runs along the default last axis, which mixes adjacent genes."""
    return ndimage.gaussian_filter1d(x, 1)


def reuse_row_buffer_without_reset(x, _rng):
    """Positive values are scattered into one dense buffer per batch of 32 cells, which is not zeroed between cells."""
    for row in range(1, len(x)):
        if row % 32:
            x[row] = np.where(x[row] > 0, x[row], x[row - 1])
    return x


def round_fractions_in_csv(x, _rng):
    """Gene fractions pass through a CSV file with float_format="%.2f", which erases the weakly expressed genes."""
    return normalize_counts(np.round(scale_rows(np.expm1(x), 1), 2))


# Positions


def apply_pixel_size_twice(positions, _rng):
    """Coordinates that are already in micrometres are multiplied by the pixel size of 0.108 again."""
    return positions * 0.108


def apply_log1p_to_positions(positions, _rng):
    """Positions from a corner origin are concatenated with the counts before log1p, which is never inverted."""
    return np.log1p(positions - positions.min(axis=0))


def keep_rotation_augmentation(positions, rng):
    """The random rotation from training stays on at inference, with another rotation for each of 8 batches."""
    center = positions.mean(axis=0)
    batches = np.array_split(positions - center, 8)
    return center + np.vstack([Rotation.from_quat(rng.normal(size=4)).apply(batch) for batch in batches])


def keep_per_region_centering(positions, _rng):
    """Each of 8 tissue regions is generated around its own centroid, and the centroids are never added back."""
    seeds = positions[np.linspace(0, len(positions) - 1, 8).astype(int)]
    regions = cdist(positions, seeds).argmin(axis=1)
    for region in np.unique(regions):
        positions[regions == region] -= positions[regions == region].mean(axis=0)
    return positions


def omit_transport_row_normalization(positions, rng):
    """The barycentric projection is not divided by the row sums of an unbalanced transport plan."""
    return positions * rng.lognormal(0, 0.7, (len(positions), 1))


def take_absolute_positions(positions, _rng):
    """The abs that makes the expression output non-negative also folds the centred positions into one octant."""
    return np.abs(positions - positions.mean(axis=0))


def return_initial_position_noise(positions, rng):
    """The flow sampler returns trajectory[0], the Gaussian prior, which is then rescaled like real positions."""
    return rng.normal(positions.mean(axis=0), positions.std(axis=0), positions.shape)


EXPRESSION_MISTAKES = {
    mistake.__name__: mistake
    for mistake in (
        keep_empty_droplets,
        read_memmap_with_wrong_width,
        underflow_unsigned_counts,
        omit_special_token_offset,
        discard_normalization_result,
        invert_log1p_with_exp,
        divide_by_gene_lengths,
        keep_pearson_residuals,
        keep_square_root_transform,
        invert_symmetric_range_incorrectly,
        omit_pca_unwhitening,
        confuse_argsort_with_ranks,
        skip_output_layer_weights,
        keep_batch_norm_in_training_mode,
        decode_with_negative_binomial_mode,
        threshold_detection_probabilities,
        split_interleaved_parameters,
        save_gene_fractions,
        keep_mask_token_values,
        extrapolate_with_hours,
        compound_fold_changes_across_batches,
        smooth_along_gene_axis,
        reuse_row_buffer_without_reset,
        round_fractions_in_csv,
    )
}
POSITION_MISTAKES = {
    mistake.__name__: mistake
    for mistake in (
        apply_pixel_size_twice,
        apply_log1p_to_positions,
        keep_rotation_augmentation,
        keep_per_region_centering,
        omit_transport_row_normalization,
        take_absolute_positions,
        return_initial_position_noise,
    )
}
