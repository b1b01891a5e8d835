"""Pipeline bugs. Each function corrupts, and may modify, a log-normalised matrix `x` or an array of 3D `positions`."""

import numpy as np
from scipy import special, stats
from scipy.spatial.distance import cdist

from tests.detection_benchmark.eighth_family.models import compute_transport_plan
from tests.detection_benchmark.family_runner import FunctionRegistry
from tests.detection_benchmark.fifth_family.mistakes import select_shard, standardize_columns
from tests.detection_benchmark.fourth_family.datasets import TARGET_SUM, normalize_counts, scale_rows
from tests.detection_benchmark.seventh_family.mistakes import get_counts
from tests.detection_benchmark.seventh_family.models import embed_cells, estimate_local_means

EXPRESSION_MISTAKES = FunctionRegistry()
POSITION_MISTAKES = FunctionRegistry()


@EXPRESSION_MISTAKES.register
def concatenate_variable_gene_subsets(x, rng):
    """One sample, 35% of the cells, was cut to its own top 20% of variable genes before an outer join with zeros."""
    block = x[select_shard(len(x), 0.35, rng)]
    block[:, np.argsort(-block.var(axis=0))[x.shape[1] // 5 :]] = 0
    return x


@EXPRESSION_MISTAKES.register
def filter_genes_per_chunk(x, _rng):
    """Each of 6 chunks drops its genes with under 3 cells, and is padded on the right instead of being reindexed."""
    for chunk in np.array_split(x, 6):
        filtered = chunk[:, (chunk > 0).sum(axis=0) >= 3]
        chunk[:] = np.pad(filtered, ((0, 0), (0, x.shape[1] - filtered.shape[1])))
    return x


@EXPRESSION_MISTAKES.register
def sum_colliding_cell_names(x, rng):
    """Two shards reuse cell names, so that groupby().sum() adds an unrelated cell's log values to 30% of the rows."""
    rows = select_shard(len(x), 0.3, rng)
    x[rows] += rng.permutation(x)[rows]
    return x


@EXPRESSION_MISTAKES.register
def fill_missing_genes_with_cell_mean(x, rng):
    """The imputer is fitted to the transposed table, so that 25% of the genes all hold each cell's mean value."""
    is_missing = rng.random(x.shape[1]) < 0.25
    x[:, is_missing] = x[:, ~is_missing].mean(axis=1, keepdims=True)
    return x


@EXPRESSION_MISTAKES.register
def keep_housekeeping_gene_filter(x, _rng):
    """A filter for ribosomal and mitochondrial genes removes the top 4% of genes, which are restored as zeros."""
    x[:, np.argsort(-x.mean(axis=0))[: x.shape[1] // 25]] = 0
    return normalize_counts(np.expm1(x))


@EXPRESSION_MISTAKES.register
def normalize_before_panel_selection(x, rng):
    """Library sizes include features that are dropped afterwards and that hold about 80% of each cell's molecules."""
    return np.log1p(np.expm1(x) * rng.beta(4, 16, (len(x), 1)))


@EXPRESSION_MISTAKES.register
def swap_normalization_and_logarithm(x, _rng):
    """log1p is called before normalize_total, so that the log counts of each cell sum to 10,000."""
    return scale_rows(np.log1p(get_counts(x)))


@EXPRESSION_MISTAKES.register
def omit_target_sum(x, _rng):
    """normalize_total is called without target_sum, so that cells are scaled to the median library size."""
    counts = get_counts(x)
    return np.log1p(scale_rows(counts, np.median(counts.sum(axis=1))))


@EXPRESSION_MISTAKES.register
def multiply_by_size_factors(x, _rng):
    """Counts are multiplied by their size factors instead of being divided by them."""
    counts = get_counts(x)
    totals = counts.sum(axis=1, keepdims=True)
    return np.log1p(counts * (totals / totals.mean()) * TARGET_SUM / totals.mean())


@EXPRESSION_MISTAKES.register
def keep_regression_residuals(x, _rng):
    """regress_out replaces X by its residuals on the library size, which are saved after clipping at zero."""
    design = np.column_stack([np.ones(len(x)), get_counts(x).sum(axis=1)])
    return np.maximum(x - design @ np.linalg.lstsq(design, x)[0], 0)


@EXPRESSION_MISTAKES.register
def truncate_recovered_counts(x, _rng):
    """Counts are recovered from float32 with astype(int) instead of rounding, so that 0.99999 becomes 0."""
    size_factors = (get_counts(x).sum(axis=1, keepdims=True) / TARGET_SUM).astype(np.float32)
    return normalize_counts((np.expm1(x.astype(np.float32)) * size_factors).astype(np.int64))


@EXPRESSION_MISTAKES.register
def apply_inverse_scaler_twice(x, _rng):
    """The model wrapper and the export script both call StandardScaler.inverse_transform."""
    return x * x.std(axis=0) + x.mean(axis=0)


@EXPRESSION_MISTAKES.register
def invert_with_count_scaler(x, _rng):
    """Standardised log values are inverted with a scaler that was fitted to the raw count layer."""
    counts = get_counts(x)
    return np.maximum(standardize_columns(x)[0] * counts.std(axis=0) + counts.mean(axis=0), 0)


@EXPRESSION_MISTAKES.register
def exponentiate_counts_in_shard(x, rng):
    """One shard, 20% of the cells, holds raw counts but passes through a clipped expm1 like the others."""
    rows = select_shard(len(x), 0.2, rng)
    x[rows] = normalize_counts(np.expm1(np.minimum(get_counts(x[rows]), 50)))
    return x


@EXPRESSION_MISTAKES.register
def keep_sigmoid_output_layer(x, rng):
    """An autoencoder copied from an image example ends in a sigmoid, so that its fit saturates at 1."""
    return special.expit(special.logit(np.clip(x, 0.002, 0.998)) + rng.normal(0, 0.3, x.shape))


@EXPRESSION_MISTAKES.register
def sample_latent_with_log_variance(x, rng):
    """The reparameterisation multiplies the noise by the log variance, about -4, instead of the standard deviation."""
    counts, scores = get_counts(x), standardize_columns(embed_cells(x))[0]
    log_rates = np.log(scale_rows(estimate_local_means(counts)) + 0.5)
    weights = np.linalg.lstsq(scores, log_rates - log_rates.mean(axis=0))[0]
    logits = (scores - 4 * rng.normal(size=scores.shape)) @ weights + log_rates.mean(axis=0)
    return normalize_counts(rng.multinomial(counts.sum(axis=1), special.softmax(logits, axis=1)))


@EXPRESSION_MISTAKES.register
def keep_contrastive_temperature(x, rng):
    """The decoder's softmax reuses the contrastive loss's temperature of 0.5, which squares the gene fractions."""
    counts = get_counts(x)
    fractions = scale_rows((counts + estimate_local_means(counts)) ** 2, 1)
    return normalize_counts(rng.multinomial(counts.sum(axis=1), fractions))


@EXPRESSION_MISTAKES.register
def save_zero_probabilities(x, _rng):
    """The decoder's output tuple is unpacked in the wrong order, and its zero probabilities are saved as means."""
    return normalize_counts(np.exp(-estimate_local_means(get_counts(x))) + 1e-6)


@EXPRESSION_MISTAKES.register
def save_predicted_noise(x, rng):
    """A diffusion model that predicts the noise is read as predicting the sample, then unscaled and clipped at zero."""
    return np.maximum(rng.normal(x.mean(axis=0), x.std(axis=0), x.shape), 0)


@EXPRESSION_MISTAKES.register
def regularize_transport_excessively(x, _rng):
    """Sinkhorn's epsilon is on the wrong scale, twice the mean cost, so that all barycentres are near the mean."""
    scores = embed_cells(x)
    return compute_transport_plan(scores, scores, 2) @ x


@EXPRESSION_MISTAKES.register
def query_neighbors_with_linear_values(x, _rng):
    """Queries are projected from linear values onto a PCA of log values, so that retrieval repeats extreme cells."""
    scores = embed_cells(x)
    loadings = np.linalg.lstsq(scores, x - x.mean(axis=0))[0]
    return x[cdist(np.expm1(x) @ loadings.T, scores).argmin(axis=1)]


@EXPRESSION_MISTAKES.register
def reverse_gene_ranks(x, _rng):
    """A rank decoder sorts in ascending order, so that each cell's top gene receives its smallest positive value."""
    for row in x:
        columns = np.flatnonzero(row)
        columns = columns[np.argsort(row[columns], kind="stable")]
        row[columns] = row[columns[::-1]]
    return x


@EXPRESSION_MISTAKES.register
def sample_from_incomplete_probabilities(x, rng):
    """Probabilities sum to 0.3 after gene selection, and NumPy's multinomial gives the remainder to the last gene."""
    counts = get_counts(x)
    return normalize_counts(rng.multinomial(counts.sum(axis=1), scale_rows(counts, 0.3)))


@EXPRESSION_MISTAKES.register
def assign_instead_of_adding_deltas(x, rng):
    """The 15% most variable genes are updated with = instead of +=, and hold only their clipped log fold changes."""
    columns = np.argsort(-x.var(axis=0))[: round(0.15 * x.shape[1])]
    x[:, columns] = np.maximum(rng.normal(0, 0.5, len(columns)), 0)
    return x


@EXPRESSION_MISTAKES.register
def divide_by_ensemble_size(x, rng):
    """Each gene is predicted by 1 to 5 ensemble members, but every sum of log values is divided by 5."""
    return x * (1 + rng.binomial(4, 0.5, x.shape[1])) / 5


@EXPRESSION_MISTAKES.register
def select_top_values_per_gene(x, rng):
    """Sparsification calls topk along the cell axis, so that every gene is positive in equally many cells."""
    dense = np.log1p(scale_rows(estimate_local_means(get_counts(x)) + get_counts(x)))
    dense += np.abs(rng.normal(0, 0.1, x.shape))
    return np.where(dense >= np.quantile(dense, (x == 0).mean(), axis=0), dense, 0)


@EXPRESSION_MISTAKES.register
def resize_output_to_panel(x, _rng):
    """An output that lacks 10% of the genes is brought to the panel's shape with np.resize, which reflows the rows."""
    return np.resize(x[:, : round(0.9 * x.shape[1])], x.shape)


@EXPRESSION_MISTAKES.register
def view_bfloat16_as_float16(x, _rng):
    """A bfloat16 tensor is exported as raw bytes and read as float16, which maps 1 to 1.875 and 8 to 2.5."""
    return (x.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.float16).astype(np.float64)


@POSITION_MISTAKES.register
def sort_positions_by_cell_name(positions, _rng):
    """A merge sorts the position table by cell name, "10" before "2", and its values are assigned without the index."""
    return positions[np.argsort(np.arange(len(positions)).astype(str))]


@POSITION_MISTAKES.register
def resample_axes_independently(positions, rng):
    """Positions are resampled with one call to rng.choice per axis, which breaks the dependence between the axes."""
    return np.column_stack([rng.choice(axis, len(axis)) for axis in positions.T])


@POSITION_MISTAKES.register
def center_positions_per_cell(positions, _rng):
    """Centring uses axis=1, which projects all cells onto the plane x + y + z = 0."""
    return positions - positions.mean(axis=1, keepdims=True)


@POSITION_MISTAKES.register
def apply_expm1_to_positions(positions, _rng):
    """expm1 is applied to the whole output, including the standardised positions, before they are unscaled."""
    scores, means, deviations = standardize_columns(positions)
    return np.expm1(scores) * deviations + means


@POSITION_MISTAKES.register
def mix_position_units(positions, rng):
    """One shard, 30% of the cells, has positions in millimetres, and the others in micrometres."""
    positions[select_shard(len(positions), 0.3, rng)] /= 1000
    return positions


@POSITION_MISTAKES.register
def keep_coordinate_dropout(positions, rng):
    """Dropout of 0.3 stays on for the centred coordinates, which moves most cells onto the coordinate planes."""
    center = positions.mean(axis=0)
    return center + (positions - center) * (rng.random(positions.shape) >= 0.3) / 0.7


@POSITION_MISTAKES.register
def invert_quantiles_with_min_max(positions, _rng):
    """A uniform quantile transform of each axis is inverted with a MinMaxScaler, which fills the bounding box."""
    quantiles = stats.rankdata(positions, axis=0) / len(positions)
    return positions.min(axis=0) + quantiles * np.ptp(positions, axis=0)


@POSITION_MISTAKES.register
def align_with_covariance_matrix(positions, _rng):
    """The Kabsch alignment multiplies by the cross-covariance matrix instead of the rotation from its SVD."""
    centered = positions - positions.mean(axis=0)
    return centered @ np.cov(centered.T)
