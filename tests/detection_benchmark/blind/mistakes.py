"""Pipeline bugs. Each function corrupts, and may modify, a log-normalised matrix `x` or an array of 3D `positions`."""

import numpy as np
from scipy import stats
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from tests.detection_benchmark.family_runner import FunctionRegistry
from tests.detection_benchmark.fifth_family.mistakes import estimate_count_means, select_shard
from tests.detection_benchmark.fourth_family.datasets import normalize_counts, scale_rows
from tests.detection_benchmark.seventh_family.mistakes import get_counts, sample_counts
from tests.detection_benchmark.seventh_family.models import (
    assign_clusters,
    embed_cells,
    estimate_local_means,
    find_neighbor_rows,
)

EXPRESSION_MISTAKES = FunctionRegistry()
POSITION_MISTAKES = FunctionRegistry()


@EXPRESSION_MISTAKES.register
def wrap_gene_indices(x, _rng):
    """The sparse column indices are cast to the counts' uint8 dtype, so that all counts add to the first 256 genes."""
    counts = np.zeros(x.shape)
    np.add.at(counts.T, np.arange(x.shape[1]) % 256, get_counts(x).T)
    return normalize_counts(counts)


@EXPRESSION_MISTAKES.register
def leak_covariate_columns(x, rng):
    """The export slices the joint table from the wrong end, so that 3 genes hold coordinates and the others shift."""
    return np.column_stack([rng.uniform(0, 400, (len(x), 3)), x[:, :-3]])


@EXPRESSION_MISTAKES.register
def save_embedding_as_expression(x, _rng):
    """The inverse PCA is skipped, and the 20 scores are clipped at zero and padded to the panel's width."""
    return np.pad(np.maximum(embed_cells(x), 0), ((0, 0), (0, x.shape[1] - 20)))


@EXPRESSION_MISTAKES.register
def keep_uncentered_scaling(x, _rng):
    """scale(zero_center=False, max_value=10) modifies X in place, and is never inverted."""
    return np.minimum(x / np.maximum(x.std(axis=0), 1e-12), 10)


@EXPRESSION_MISTAKES.register
def keep_quantile_transform(x, _rng):
    """A uniform QuantileTransformer is never inverted, so that positive values become their quantile in the gene."""
    return np.where(x > 0, stats.rankdata(x, axis=0) / len(x), 0)


@EXPRESSION_MISTAKES.register
def shift_epsilon_logarithm(x, _rng):
    """The model uses log(x + 1e-6) instead of log1p, and the export removes negatives by subtracting the minimum."""
    return np.log(np.expm1(x) + 1e-6) - np.log(1e-6)


@EXPRESSION_MISTAKES.register
def break_quantile_ties_by_index(x, _rng):
    """Quantile normalisation ranks with argsort, so that tied zeros of the last genes receive positive values."""
    return np.sort(x, axis=1).mean(axis=0)[stats.rankdata(x, "ordinal", axis=1).astype(int) - 1]


@EXPRESSION_MISTAKES.register
def winsorize_including_zeros(x, _rng):
    """Each gene is capped at its 90th percentile including zeros, which erases genes detected in under 10% of cells."""
    return np.minimum(x, np.quantile(x, 0.9, axis=0))


@EXPRESSION_MISTAKES.register
def clip_to_stored_value_range(x, rng):
    """30% of the genes are clipped to the range of their sparse column's stored values, which excludes zero."""
    minima = np.where(x > 0, x, x.max(axis=0)).min(axis=0)
    return np.maximum(x, minima * (rng.random(x.shape[1]) < 0.3))


@EXPRESSION_MISTAKES.register
def broadcast_loss_targets(x, _rng):
    """The loss broadcasts shapes (genes, 1) and (genes,), so that every output converges to the cell's mean value."""
    return np.repeat(x.mean(axis=1, keepdims=True), x.shape[1], axis=1)


@EXPRESSION_MISTAKES.register
def collapse_generator_modes(x, rng):
    """A generator collapses to 4 cells, which it repeats with 3% multiplicative noise."""
    return rng.choice(rng.choice(x, 4, replace=False), len(x)) * rng.lognormal(0, 0.03, x.shape)


@EXPRESSION_MISTAKES.register
def keep_image_guidance_scale(x, _rng):
    """Classifier-free guidance keeps an image model's scale of 7.5, which multiplies each cell type's offset."""
    clusters = assign_clusters(x, 6)
    offsets = np.array([x[clusters == cluster].mean(axis=0) for cluster in range(6)]) - x.mean(axis=0)
    return np.maximum(x + 6.5 * offsets[clusters], 0)


@EXPRESSION_MISTAKES.register
def keep_diverged_trajectories(x, rng):
    """The ODE solver diverges for 6% of the cells, and clipping to the range from 0 to log1p(10,000) hides it."""
    rows = rng.choice(len(x), round(0.06 * len(x)), replace=False)
    x[rows] = np.clip(x[rows] + 50 * (x[rows] - x.mean(axis=0)), 0, np.log1p(1e4))
    return x


@EXPRESSION_MISTAKES.register
def add_linear_deltas_to_logs(x, rng):
    """Mean differences on the linear scale, of about 25% of each gene's mean, are added to the log values."""
    return np.maximum(x + np.expm1(x).mean(axis=0) * rng.normal(0, 0.25, x.shape[1]), 0)


@EXPRESSION_MISTAKES.register
def multiply_by_log_fold_changes(x, rng):
    """Counts are multiplied by log2 fold changes instead of fold changes, so that all decreasing genes clip to zero."""
    return normalize_counts(np.expm1(x) * np.maximum(rng.normal(0, 0.6, x.shape[1]), 0))


@EXPRESSION_MISTAKES.register
def extrapolate_from_unmatched_cells(x, rng):
    """Velocities subtract the rows of two stages as if they were the same cells, and are added to the later rows."""
    return np.maximum(2 * x - rng.permutation(x), 0)


@EXPRESSION_MISTAKES.register
def average_stored_values_only(x, _rng):
    """Smoothing averages a long table without zeros, so that any detection among 15 neighbours has its full value."""
    neighbors = find_neighbor_rows(get_counts(x), 15).T
    return sum(x[rows] for rows in neighbors) / np.maximum(sum(x[rows] > 0 for rows in neighbors), 1)


@EXPRESSION_MISTAKES.register
def impute_transposed_matrix(x, _rng):
    """The kNN imputer receives genes as rows, so that each gene becomes the mean of its 15 nearest other genes."""
    scores = embed_cells(x.T)
    return sum(x[:, columns] for columns in KDTree(scores).query(scores, k=16)[1].T[1:]) / 15


@EXPRESSION_MISTAKES.register
def apply_mask_of_other_cells(x, rng):
    """Sparsity is restored with the zero pattern of unrelated cells, applied to an output that is already sparse."""
    return x * (rng.permutation(x) > 0)


@EXPRESSION_MISTAKES.register
def apply_softmax_over_cells(x, rng):
    """The decoder's softmax uses dim=0, so that every gene has the same total rate before counts are sampled."""
    rates = scale_rows(estimate_local_means(get_counts(x))) + 0.1
    return sample_counts(rates / rates.sum(axis=0), x, rng)


@EXPRESSION_MISTAKES.register
def pass_gamma_rate_as_scale(x, rng):
    """NumPy's gamma sampler receives the rate theta / mean as its scale, so that silent genes have the most counts."""
    return normalize_counts(rng.poisson(rng.gamma(2, 2 / (estimate_count_means(x) + 0.01))))


@EXPRESSION_MISTAKES.register
def clamp_gene_probabilities(x, rng):
    """A stability clamp raises the gene fractions to at least 0.01 before sampling, which adds uniform background."""
    return sample_counts(np.maximum(scale_rows(estimate_count_means(x), 1), 0.01), x, rng)


@EXPRESSION_MISTAKES.register
def omit_copula_normal_cdf(x, rng):
    """A Gaussian copula's normal scores are clipped to [0, 1] and used as quantiles, without the normal CDF."""
    ranks = np.lexsort((rng.random(x.shape), x), axis=0).argsort(axis=0)
    quantiles = np.clip(stats.norm.ppf((np.arange(len(x)) + 0.5) / len(x)), 0, 1)[ranks]
    return np.take_along_axis(np.sort(x, axis=0), np.rint(quantiles * (len(x) - 1)).astype(int), axis=0)


@EXPRESSION_MISTAKES.register
def omit_cholesky_factorization(x, rng):
    """Gaussian samples are multiplied by the gene covariance matrix instead of its Cholesky factor, then clipped."""
    centered = x - x.mean(axis=0)
    return np.maximum(x.mean(axis=0) + (rng.normal(size=x.shape) @ centered.T) @ centered / len(x), 0)


@EXPRESSION_MISTAKES.register
def share_detection_draw_within_cell(x, rng):
    """A hurdle model draws one uniform number per cell instead of per entry, so that cells are nearly empty or full."""
    means = estimate_local_means(get_counts(x))
    is_detected = rng.random((len(x), 1)) < -np.expm1(-means)
    return normalize_counts(is_detected * np.maximum(rng.poisson(means), 1))


@EXPRESSION_MISTAKES.register
def broadcast_noise_over_genes(x, rng):
    """Residual noise has shape (cells, 1), so that one offset of deviation 1 is added to all genes of a cell."""
    return np.maximum(x + rng.normal(size=(len(x), 1)), 0)


@EXPRESSION_MISTAKES.register
def repeat_token_until_limit(x, rng):
    """In 25% of the cells, a molecule-by-molecule decoder repeats one gene token after the first tenth of its steps."""
    counts = get_counts(x)
    for row in rng.choice(np.flatnonzero(counts.any(axis=1)), len(x) // 4, replace=False):
        total, prefix = counts[row].sum(), rng.binomial(counts[row], 0.1)
        prefix[rng.choice(x.shape[1], p=counts[row] / total)] += total - prefix.sum()
        counts[row] = prefix
    return normalize_counts(counts)


@EXPRESSION_MISTAKES.register
def keep_dequantization_noise(x, rng):
    """A normalising flow's uniform dequantisation noise is not floored from the counts of one shard, 40% of cells."""
    rows = select_shard(len(x), 0.4, rng)
    x[rows] = normalize_counts(get_counts(x[rows]) + rng.random(x[rows].shape))
    return x


@EXPRESSION_MISTAKES.register
def round_expected_counts_up(x, _rng):
    """Expected counts are converted to integers with ceil, so that every positive rate gives at least one molecule."""
    return normalize_counts(np.ceil(estimate_local_means(get_counts(x))))


@EXPRESSION_MISTAKES.register
def decode_upper_bin_edges(x, _rng):
    """np.digitize's one-based result indexes the edges of 10 bins, so that zeros decode to the first upper edge."""
    edges = np.linspace(0, x.max(), 11)
    return edges[np.minimum(np.digitize(x, edges), 10)]


@POSITION_MISTAKES.register
def collapse_to_region_centroids(positions, rng):
    """The position head receives only the cell type, and returns one of 8 centroids with negligible noise."""
    regions = cdist(positions, rng.choice(np.unique(positions, axis=0), 8, replace=False)).argmin(axis=1)
    centroids = np.array([positions[regions == region].mean(axis=0) for region in range(8)])
    return centroids[regions] + rng.normal(0, 0.005 * positions.std(axis=0), positions.shape)


@POSITION_MISTAKES.register
def wrap_negative_coordinates(positions, _rng):
    """Centred positions are stored as uint16 voxel indices, so that negative coordinates wrap to about 65,535."""
    voxel_size = np.ptp(positions, axis=0).max() / 2048
    return np.rint((positions - positions.mean(axis=0)) / voxel_size) % 65536 * voxel_size


@POSITION_MISTAKES.register
def pass_degrees_as_radians(positions, _rng):
    """Cylindrical coordinates are converted back with their angle in degrees, which scatters cells around the axis."""
    center = positions.mean(axis=0)
    x, y, z = (positions - center).T
    angles, radii = np.degrees(np.arctan2(y, x)), np.hypot(x, y)
    return center + np.column_stack([radii * np.cos(angles), radii * np.sin(angles), z])


@POSITION_MISTAKES.register
def transpose_homogeneous_transform(positions, rng):
    """A 4 by 4 registration matrix is applied transposed, so that its translation becomes a perspective divisor."""
    centered = positions - positions.mean(axis=0)
    return centered / (1 + centered @ (rng.choice([-1, 1], 3) * positions.std(axis=0)))[:, None]


@POSITION_MISTAKES.register
def forward_fill_missing_positions(positions, rng):
    """Only 15% of the cells match the position table, and ffill gives each other cell its preceding row's position."""
    return positions[np.maximum.accumulate(np.arange(len(positions)) * (rng.random(len(positions)) < 0.15))]


@POSITION_MISTAKES.register
def omit_repulsion_softening(positions, _rng):
    """An inverse-square repulsion step has no softening term or step limit, which ejects the closest pairs of cells."""
    distances, rows = KDTree(positions).query(positions, k=2)
    distances = np.maximum(distances[:, 1:], 1e-9)
    return positions + (positions - positions[rows[:, 1]]) * (3 * np.median(distances) / distances) ** 3


@POSITION_MISTAKES.register
def unravel_voxels_in_wrong_order(positions, _rng):
    """Voxel indices are flattened in C order and unravelled in Fortran order, which scrambles the shape."""
    origin, voxel_size = positions.min(axis=0), np.ptp(positions, axis=0).max() / 100
    voxels = ((positions - origin) / voxel_size).astype(int)
    shape = voxels.max(axis=0) + 1
    indices = np.ravel_multi_index(voxels.T, shape)
    return origin + voxel_size * np.column_stack(np.unravel_index(indices, shape, order="F"))


@POSITION_MISTAKES.register
def smooth_positions_instead_of_displacements(positions, _rng):
    """40 steps of neighbour averaging are applied to positions instead of displacements, which contracts the tissue."""
    neighbors = KDTree(positions).query(positions, k=12)[1]
    for _ in range(40):
        positions = positions[neighbors].mean(axis=1)
    return positions
