"""Mistakes of handling, which should be `suspect`.

An expression mistake maps a sound log-normalised matrix to a corrupted one. A position mistake does so for
coordinates. Each receives its own copy of the array and may modify it.
"""

import numpy as np

from tests.detection_benchmark.fourth_family.datasets import normalize_counts, scale_rows
from tests.detection_benchmark.fourth_family.models import register_in

EXPRESSION_MISTAKES = {}
POSITION_MISTAKES = {}


def renormalize_rows(x):
    return normalize_counts(np.expm1(np.clip(x, 0, 30)))


def get_tail_slice(length, fraction):
    return slice(length - round(length * fraction), length)


def sample_indices(length, fraction, rng):
    return rng.permutation(length)[: round(length * fraction)]


def rank_genes_by_variance(x):
    return np.argsort(-x.var(axis=0), kind="stable")


@register_in(EXPRESSION_MISTAKES)
def keep_model_gene_order(x, rng):
    """The columns are in order of variance, under the panel's names."""
    return x[:, rank_genes_by_variance(x)]


@register_in(EXPRESSION_MISTAKES)
def shift_genes_after_missing_column(x, rng):
    """A gene at 60% of the panel is missing, and a zero column is appended to restore the width."""
    return renormalize_rows(np.pad(np.delete(x, int(0.6 * x.shape[1]), axis=1), ((0, 0), (0, 1))))


@register_in(EXPRESSION_MISTAKES)
def permute_genes_in_one_shard(x, rng):
    """One of four workers iterates over a set of gene names."""
    rows = get_tail_slice(len(x), 0.25)
    x[rows] = x[rows][:, rng.permutation(x.shape[1])]
    return x


@register_in(EXPRESSION_MISTAKES)
def sort_gene_chunks_lexicographically(x, rng):
    """Chunk 10 is concatenated before chunk 2."""
    chunks = np.array_split(x, 12, axis=1)
    return np.hstack([chunks[index] for index in sorted(range(12), key=str)])


@register_in(EXPRESSION_MISTAKES)
def scatter_variable_genes_with_sorted_indices(x, rng):
    """The top 20% of genes are gathered by rank and scattered by a boolean mask."""
    columns = rank_genes_by_variance(x)[: x.shape[1] // 5]
    x[:, np.sort(columns)] = x[:, columns]
    return x


@register_in(EXPRESSION_MISTAKES)
def reshape_instead_of_transpose(x, rng):
    return renormalize_rows(x.T.reshape(x.shape))


@register_in(EXPRESSION_MISTAKES)
def fill_unmatched_genes_with_zero(x, rng):
    """A join on gene names misses 25% of the genes."""
    x[:, sample_indices(x.shape[1], 0.25, rng)] = 0
    return renormalize_rows(x)


@register_in(EXPRESSION_MISTAKES)
def fill_unmodeled_genes_with_mean(x, rng):
    columns = rank_genes_by_variance(x)[x.shape[1] // 4 :]
    x[:, columns] = x[:, columns].mean(axis=0)
    return renormalize_rows(x)


@register_in(EXPRESSION_MISTAKES)
def forward_fill_unmatched_genes(x, rng):
    """A reindex with method="ffill" copies the preceding column into 30% of the genes."""
    for column in np.sort(1 + sample_indices(x.shape[1] - 1, 0.3, rng)):
        x[:, column] = x[:, column - 1]
    return renormalize_rows(x)


@register_in(EXPRESSION_MISTAKES)
def gather_unmatched_genes_from_last_column(x, rng):
    """`get_indexer` returns -1 for 25% of the genes."""
    x[:, sample_indices(x.shape[1], 0.25, rng)] = x[:, [-1]]
    return renormalize_rows(x)


@register_in(EXPRESSION_MISTAKES)
def join_gene_blocks_in_different_cell_orders(x, rng):
    """Each of eight passes over gene blocks uses a shuffling data loader."""
    return renormalize_rows(np.hstack([rng.permutation(block) for block in np.array_split(x, 8, axis=1)]))


@register_in(EXPRESSION_MISTAKES)
def sort_each_gene(x, rng):
    """A quantile mapping omits the inverse permutation."""
    return renormalize_rows(np.sort(x, axis=0))


@register_in(EXPRESSION_MISTAKES)
def leave_last_batch_zero(x, rng):
    x[get_tail_slice(len(x), 0.15)] = 0
    return x


@register_in(EXPRESSION_MISTAKES)
def pad_with_last_cell(x, rng):
    rows = get_tail_slice(len(x), 0.25)
    x[rows] = x[rows.start - 1]
    return x


@register_in(EXPRESSION_MISTAKES)
def reuse_batch_buffer(x, rng):
    """Every batch is a view of one buffer of 16 rows."""
    return np.resize(x[-16:], x.shape)


@register_in(EXPRESSION_MISTAKES)
def replace_nan_cells_with_mean(x, rng):
    x[sample_indices(len(x), 0.25, rng)] = x.mean(axis=0)
    return renormalize_rows(x)


@register_in(EXPRESSION_MISTAKES)
def accumulate_batches_without_reset(x, rng):
    """The count buffer is not zeroed between ten batches."""
    batch_size = len(x) // 10
    counts = np.expm1(x)
    for row in range(batch_size, len(x)):
        counts[row] += counts[row - batch_size]
    return normalize_counts(counts)


@register_in(EXPRESSION_MISTAKES)
def truncate_token_sequences(x, rng):
    """A maximum sequence length of 60% of the median drops each cell's last expressed genes."""
    max_length = 0.6 * np.median((x > 0).sum(axis=1))
    return renormalize_rows(x * ((x > 0).cumsum(axis=1) <= max_length))


@register_in(EXPRESSION_MISTAKES)
def leave_dropout_enabled(x, rng):
    return renormalize_rows(x * (rng.random(x.shape) < 0.5))


@register_in(EXPRESSION_MISTAKES)
def keep_training_mask_in_one_batch(x, rng):
    rows = get_tail_slice(len(x), 0.3)
    x[rows, sample_indices(x.shape[1], 0.6, rng)] = 0
    return renormalize_rows(x)


@register_in(EXPRESSION_MISTAKES)
def impute_zeros_as_missing(x, rng):
    """30% of the genes have their zeros replaced by the mean of their positive values."""
    means = x.sum(axis=0) / np.maximum((x > 0).sum(axis=0), 1)
    columns = sample_indices(x.shape[1], 0.3, rng)
    x[:, columns] = np.where(x > 0, x, means)[:, columns]
    return renormalize_rows(x)


@register_in(EXPRESSION_MISTAKES)
def normalize_log_values_again(x, rng):
    return normalize_counts(x)


@register_in(EXPRESSION_MISTAKES)
def apply_log1p_twice_in_one_shard(x, rng):
    rows = get_tail_slice(len(x), 0.2)
    x[rows] = np.log1p(x[rows])
    return x


@register_in(EXPRESSION_MISTAKES)
def use_other_target_sum_in_one_shard(x, rng):
    rows = get_tail_slice(len(x), 0.25)
    x[rows] = np.log1p(100 * np.expm1(x[rows]))
    return x


@register_in(EXPRESSION_MISTAKES)
def invert_log2_with_exp(x, rng):
    return renormalize_rows(x / np.log(2))


@register_in(EXPRESSION_MISTAKES)
def normalize_gene_chunks_separately(x, rng):
    return np.hstack([normalize_counts(np.expm1(block)) for block in np.array_split(x, 5, axis=1)])


@register_in(EXPRESSION_MISTAKES)
def normalize_along_gene_axis(x, rng):
    return normalize_counts(scale_rows(np.expm1(x).T).T)


@register_in(EXPRESSION_MISTAKES)
def omit_inverse_standardization(x, rng):
    return renormalize_rows(np.minimum((x - x.mean(axis=0)) / (x.std(axis=0) + 1e-8), 10))


@register_in(EXPRESSION_MISTAKES)
def add_gene_means_twice(x, rng):
    return renormalize_rows(x + x.mean(axis=0))


@register_in(EXPRESSION_MISTAKES)
def wrap_linear_values_in_int8(x, rng):
    return normalize_counts(np.maximum(np.expm1(x).astype(np.int64).astype(np.int8), 0))


@register_in(EXPRESSION_MISTAKES)
def cast_counts_to_boolean(x, rng):
    return normalize_counts(x > 0)


@register_in(EXPRESSION_MISTAKES)
def decode_with_small_library_size(x, rng):
    """The decoder receives the logarithm of the library size instead of the library size."""
    return normalize_counts(rng.multinomial(9, scale_rows(np.expm1(x), 1)))


@register_in(EXPRESSION_MISTAKES)
def fill_one_batch_with_random_initialization(x, rng):
    rows = get_tail_slice(len(x), 0.12)
    x[rows] = rng.normal(0, 1, x[rows].shape)
    return renormalize_rows(x)


@register_in(POSITION_MISTAKES)
def shuffle_positions_against_cells(positions, rng):
    return rng.permutation(positions)


@register_in(POSITION_MISTAKES)
def fill_missing_positions_with_zero(positions, rng):
    positions[sample_indices(len(positions), 0.2, rng)] = 0
    return positions


@register_in(POSITION_MISTAKES)
def reshape_positions_instead_of_transpose(positions, rng):
    return positions.T.reshape(positions.shape)


@register_in(POSITION_MISTAKES)
def duplicate_first_axis(positions, rng):
    return positions[:, [0, 0, 2]]


@register_in(POSITION_MISTAKES)
def convert_units_of_one_axis(positions, rng):
    return positions * [1, 10, 1]


@register_in(POSITION_MISTAKES)
def omit_translation_in_one_shard(positions, rng):
    positions[get_tail_slice(len(positions), 0.25)] += 1.5 * np.ptp(positions, axis=0)
    return positions


@register_in(POSITION_MISTAKES)
def normalize_positions_along_wrong_axis(positions, rng):
    """The L2 norm is computed per cell, which projects the positions onto a sphere."""
    centered = positions - positions.mean(axis=0)
    norms = np.linalg.norm(centered, axis=1, keepdims=True)
    return positions.mean(axis=0) + centered / norms * norms.mean()


@register_in(POSITION_MISTAKES)
def clip_centered_positions_at_zero(positions, rng):
    """The ReLU of the expression output is applied to the centred positions too."""
    return np.maximum(positions - positions.mean(axis=0), 0)
