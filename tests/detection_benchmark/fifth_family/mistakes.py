"""Pipeline bugs. Each maps a sound array (log-normalised X, or positions) and a generator to a corrupted array.

A function may modify its argument.
"""

import numpy as np
from scipy import stats
from sklearn.decomposition import PCA

from tests.detection_benchmark.fourth_family.datasets import normalize_counts, recover_counts, scale_rows


def select_shard(length, fraction, rng):
    """Return a slice that covers `fraction` of `length` indices, at a random offset."""
    size = round(length * fraction)
    start = rng.integers(length - size + 1)
    return slice(start, start + size)


def standardize_columns(array):
    """Return the z-scores of each column of `array`, with the column means and standard deviations."""
    means, deviations = array.mean(axis=0), array.std(axis=0)
    return (array - means) / np.where(deviations > 0, deviations, 1), means, deviations


def estimate_count_means(x):
    """Return a decoder's expected counts for `x`: 70% from each cell's counts and 30% from the mean profile."""
    counts = recover_counts(x).toarray()
    return 0.7 * counts + 0.3 * counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum()


# Loading and joining


def sort_sparse_indices_without_data(x, rng):
    """The unsorted column indices of each CSR row are sorted in place, but its data array is not reordered."""
    gene_ranks = rng.permutation(x.shape[1])
    for row in x:
        columns = np.flatnonzero(row)
        row[columns] = row[columns[np.argsort(gene_ranks[columns])]]
    return x


def concatenate_raw_count_shard(x, rng):
    """One shard, a fifth of the cells, is read from the raw count layer and concatenated with normalised shards."""
    rows = select_shard(len(x), 0.2, rng)
    x[rows] = recover_counts(x[rows]).toarray()
    return x


def include_total_count_column(x, rng):
    """The metadata column of total counts overwrites one gene before normalisation."""
    counts = np.expm1(x)
    counts[:, -1] = counts.sum(axis=1)
    return normalize_counts(counts)


def index_with_integer_mask(x, rng):
    """A boolean cell filter is cast to integers, so that indexing repeats rows 0 and 1."""
    return x[(rng.random(len(x)) < 0.7).astype(int)]


def subtract_reference_cells(x, rng):
    """The predicted residual is saved, clipped at zero, without adding the input cell to it."""
    return np.maximum(x - x[rng.permutation(len(x))], 0)


# Preprocessing and its inverse


def misalign_size_factors(x, rng):
    """Counts are divided by library sizes that were computed before the cells were shuffled."""
    counts = recover_counts(x).toarray()
    return np.log1p(1e4 * counts / rng.permutation(np.maximum(counts.sum(axis=1, keepdims=True), 1)))


def use_decimal_logarithm(x, rng):
    """The output is transformed with log10(1 + x) instead of the natural logarithm."""
    return x / np.log(10)


def keep_quantile_bin_indices(x, rng):
    """Each cell's values are tokenised into 50 quantile bins, and the bin indices are saved as expression."""
    for row in x:
        columns = np.flatnonzero(row)
        row[columns] = np.ceil(50 * stats.rankdata(row[columns]) / max(len(columns), 1))
    return x


def invert_scaling_with_variance(x, rng):
    """The inverse standardisation multiplies by each gene's variance instead of its standard deviation."""
    scores, means, deviations = standardize_columns(x)
    return np.maximum(scores * deviations**2 + means, 0)


def omit_pca_mean(x, rng):
    """Cells are reconstructed as scores @ components from 50 principal components, without the PCA mean."""
    pca = PCA(50, random_state=0)
    return np.maximum(pca.fit_transform(x) @ pca.components_, 0)


def keep_gene_median_scaling(x, rng):
    """The tokeniser divides each gene by its non-zero median, and the decoder does not multiply by it."""
    counts = np.expm1(x)
    medians = np.ma.median(np.ma.masked_equal(counts, 0), axis=0).filled(1)
    return np.log1p(counts / medians)


# The model and its decoder


def pool_over_batch_axis(x, rng):
    """Attention runs along the batch axis (wrong batch_first), which mixes each cell with the mean of its 32 rows."""
    for start in range(0, len(x), 32):
        batch = x[start : start + 32]
        batch[:] = 0.4 * batch + 0.6 * batch.mean(axis=0)
    return x


def apply_softplus_to_output(x, rng):
    """Inference applies a softplus to values that are already non-negative, which maps 0 to log(2)."""
    return np.logaddexp(x, 0)


def clip_diffusion_samples(x, rng):
    """A diffusion sampler's default clip_sample limits the standardised values to [-1, 1]."""
    scores, means, deviations = standardize_columns(x)
    return np.maximum(np.clip(scores, -1, 1) * deviations + means, 0)


def stop_denoising_early(x, rng):
    """A timestep mismatch ends the reverse diffusion with Gaussian noise of deviation 0.8, which is clipped at zero."""
    return np.maximum(x + rng.normal(0, 0.8, x.shape), 0)


def swap_negative_binomial_probability(x, rng):
    """NumPy's negative binomial sampler receives PyTorch's `probs`, which is 1 - p, and inverts the gene means."""
    means = np.maximum(estimate_count_means(x), 0.01)
    return normalize_counts(rng.negative_binomial(2, means / (means + 2)))


def invert_zero_inflation_gate(x, rng):
    """The zero-inflation probability is used as the probability of keeping a count."""
    dropout_probabilities = 0.05 + 0.6 * (x == 0).mean(axis=0)
    return normalize_counts(np.expm1(x) * (rng.random(x.shape) < dropout_probabilities))


def sample_poisson_from_log_values(x, rng):
    """The Poisson sampler receives log-normalised values as rates, and its samples are saved unchanged."""
    return rng.poisson(x).astype(float)


def reuse_random_key_for_each_cell(x, rng):
    """Every cell is sampled with the same random key, so that each gene has one noise quantile in all cells."""
    quantiles = rng.uniform(0.001, 0.999, x.shape[1])
    rates = estimate_count_means(x) * stats.gamma.ppf(quantiles, 1)
    return normalize_counts(np.floor(rates + quantiles))


def apply_softmax_to_fractions(x, rng):
    """Softmax is applied to gene fractions instead of logits, and counts are sampled from the near-uniform result."""
    counts = recover_counts(x).toarray()
    probabilities = scale_rows(np.exp(scale_rows(counts, 1)), 1)
    return normalize_counts(rng.poisson(counts.sum(axis=1, keepdims=True) * probabilities))


def ignore_gene_token_ids(x, rng):
    """In a quarter of the cells, the non-zero values are written at their sequence indices instead of gene indices."""
    for row in x[select_shard(len(x), 0.25, rng)]:
        values = row[row > 0]
        row[:] = np.pad(values, (0, len(row) - len(values)))
    return x


# Post-processing and saving


def sum_overlapping_gene_windows(x, rng):
    """Gene windows of 128 with a stride of 96 are summed without dividing by the coverage."""
    coverage = np.zeros(x.shape[1])
    for start in range(0, x.shape[1], 96):
        coverage[start : start + 128] += 1
    return x * coverage


def average_unaligned_ensemble(x, rng):
    """Four ensemble members are averaged row by row, although each generates its cells in another order."""
    return sum(x[rng.permutation(len(x))] for _ in range(4)) / 4


def shift_by_gene_minimum(x, rng):
    """Negative regression outputs are removed by subtracting each gene's minimum instead of clipping."""
    output = x + rng.normal(0, 0.25, x.shape) * x.std(axis=0)
    return output - output.min(axis=0)


def invert_sparsification_threshold(x, rng):
    """A reversed comparison sets the largest tenth of the non-zero values to zero instead of the smallest."""
    return np.where(x > np.quantile(x[x > 0], 0.9), 0, x)


def omit_logarithm_for_gene_subset(x, rng):
    """A separate output head predicts 3% of the genes on the linear scale, and its columns are not log-transformed."""
    columns = rng.choice(x.shape[1], round(0.03 * x.shape[1]), replace=False)
    x[:, columns] = np.expm1(x[:, columns])
    return x


def keep_uninitialized_buffer_rows(x, rng):
    """One worker never writes its 15% of an np.empty buffer, which retains the values of a freed uniform array."""
    rows = select_shard(len(x), 0.15, rng)
    x[rows] = rng.random(x[rows].shape)
    return x


def overflow_float16_product(x, rng):
    """Counts times 10,000 overflow float16 from 7 counts, and nan_to_num(posinf=0) erases those entries."""
    x[recover_counts(x).toarray() * 1e4 > float(np.finfo(np.float16).max)] = 0
    return x


# Positions


def sort_coordinate_columns(positions, rng):
    """np.sort(axis=0) is used to order the cells, and sorts each coordinate independently."""
    return np.sort(positions, axis=0)


def keep_spherical_coordinates(positions, rng):
    """Radius, polar angle and azimuth are saved without conversion to Cartesian coordinates."""
    centered = positions - positions.mean(axis=0)
    polar_angles = np.arctan2(np.hypot(centered[:, 0], centered[:, 1]), centered[:, 2])
    return np.column_stack([np.linalg.norm(centered, axis=1), polar_angles, np.arctan2(centered[:, 1], centered[:, 0])])


def read_row_index_as_coordinate(positions, rng):
    """The index column of a CSV file is read as x, so that x becomes y, y becomes z and z is lost."""
    return np.column_stack([np.arange(len(positions)), positions[:, :2]])


def truncate_standardized_positions(positions, rng):
    """Standardised positions are assigned to an integer array before the inverse transform."""
    scores, means, deviations = standardize_columns(positions)
    return np.trunc(scores) * deviations + means


def keep_missing_position_sentinel(positions, rng):
    """The 4% of cells without a position retain the fill value -99,999."""
    positions[rng.random(len(positions)) < 0.04] = -99_999
    return positions


def keep_tile_local_positions(positions, rng):
    """Positions stay relative to their tile of a 3 by 3 grid, so that all tiles are superimposed."""
    planar = positions[:, :2]
    positions[:, :2] = (planar - planar.min(axis=0)) % (np.ptp(planar, axis=0) / 3)
    return positions


def integrate_displacements_over_cells(positions, rng):
    """Predicted displacements are integrated with cumsum along the cell axis instead of the time axis."""
    displacements = rng.normal(0.02, 0.05, positions.shape) * positions.std(axis=0)
    return positions + displacements.cumsum(axis=0)


def swap_planar_axes_in_shard(positions, rng):
    """One shard, 40% of the cells, is stored in the image axis order (row, column), which swaps x and y."""
    rows = select_shard(len(positions), 0.4, rng)
    positions[rows] = positions[rows][:, [1, 0, 2]]
    return positions


EXPRESSION_MISTAKES = {
    mistake.__name__: mistake
    for mistake in (
        sort_sparse_indices_without_data,
        concatenate_raw_count_shard,
        include_total_count_column,
        index_with_integer_mask,
        subtract_reference_cells,
        misalign_size_factors,
        use_decimal_logarithm,
        keep_quantile_bin_indices,
        invert_scaling_with_variance,
        omit_pca_mean,
        keep_gene_median_scaling,
        pool_over_batch_axis,
        apply_softplus_to_output,
        clip_diffusion_samples,
        stop_denoising_early,
        swap_negative_binomial_probability,
        invert_zero_inflation_gate,
        sample_poisson_from_log_values,
        reuse_random_key_for_each_cell,
        apply_softmax_to_fractions,
        ignore_gene_token_ids,
        sum_overlapping_gene_windows,
        average_unaligned_ensemble,
        shift_by_gene_minimum,
        invert_sparsification_threshold,
        omit_logarithm_for_gene_subset,
        keep_uninitialized_buffer_rows,
        overflow_float16_product,
    )
}
POSITION_MISTAKES = {
    mistake.__name__: mistake
    for mistake in (
        sort_coordinate_columns,
        keep_spherical_coordinates,
        read_row_index_as_coordinate,
        truncate_standardized_positions,
        keep_missing_position_sentinel,
        keep_tile_local_positions,
        integrate_displacements_over_cells,
        swap_planar_axes_in_shard,
    )
}
