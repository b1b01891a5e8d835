"""Held-out scale cases: predictions on a wrong scale, and outputs of valid methods on the correct scale."""

import numpy as np
from scipy.stats import rankdata
from sklearn.linear_model import Ridge

from tests.detection_benchmark.held_out import operations


def apply_scran_log2(pair, rng):
    later = pair.later
    factors = rng.lognormal(0, 0.12, (len(later.x), 1))
    return later.replace_x(np.log2(1 + operations.scale_rows(later.counts) * factors))


def apply_noisy_log10(pair, rng):
    return pair.later.replace_x(operations.add_noise_to_nonzeros(pair.later.x, 0.3, rng) / np.log(10))


def apply_log2_cpm(pair, rng):
    return pair.later.replace_x(operations.log_normalize(pair.later.counts, 1e6) / np.log(2))


def smooth_in_log2(pair, rng):
    x = pair.later.x
    return pair.later.replace_x(operations.build_smoothing_matrix(x, 4, rng) @ x / np.log(2))


def sample_raw_counts(pair, rng):
    later = pair.later
    return later.replace_x(
        rng.poisson(operations.estimate_gene_fractions(later, rng) * later.counts.sum(axis=1, keepdims=True))
    )


def decode_without_log(pair, rng):
    return pair.later.replace_x(1e4 * operations.estimate_gene_fractions(pair.later, rng))


def decode_without_scaling(pair, rng):
    return pair.later.replace_x(np.log1p(operations.estimate_gene_fractions(pair.later, rng)))


def log_raw_counts_with_noise(pair, rng):
    return pair.later.replace_x(operations.add_noise_to_nonzeros(np.log1p(pair.later.counts), 0.12, rng))


def normalize_to_median_with_fold_changes(pair, rng):
    counts = pair.later.counts
    fold_changes = rng.lognormal(0, 0.25, counts.shape[1])
    return pair.later.replace_x(np.log1p(operations.scale_rows(counts, np.median(counts.sum(axis=1))) * fold_changes))


def normalize_to_100k_with_noise(pair, rng):
    return pair.later.replace_x(
        operations.add_noise_to_nonzeros(operations.log_normalize(pair.later.counts, 1e5), 0.25, rng)
    )


def log_normalize_twice(pair, rng):
    return pair.later.replace_x(operations.log_normalize(pair.later.x))


def log_model_output_twice(pair, rng):
    return pair.later.replace_x(np.log1p(operations.add_noise_to_nonzeros(pair.later.x, 0.3, rng)))


def apply_seurat_clr(pair, rng):
    counts = pair.later.counts
    return pair.later.replace_x(np.log1p(counts / np.exp(np.log1p(counts).mean(axis=1, keepdims=True))))


def apply_arcsinh(pair, rng):
    return pair.later.replace_x(np.arcsinh(pair.later.counts / 5))


def bin_by_quantile(pair, rng):
    x = np.zeros_like(pair.later.x)
    for binned_row, values in zip(x, pair.later.x, strict=True):
        is_nonzero = values > 0
        binned_row[is_nonzero] = np.ceil(50 * rankdata(values[is_nonzero]) / max(is_nonzero.sum(), 1))
    return pair.later.replace_x(x)


def scale_genes_to_unit_range(pair, rng):
    x = operations.add_noise_to_nonzeros(pair.later.x, 0.2, rng)
    return pair.later.replace_x(x / np.maximum(x.max(axis=0), 1e-6))


def clip_z_scores(pair, rng):
    x = pair.later.x
    return operations.replace_x_clipped(pair.later, (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-6))


def undo_log_in_one_batch(pair, rng):
    x = pair.later.x.copy()
    rows = operations.sample_indices(len(x), 0.2, rng)
    x[rows] = np.expm1(x[rows])
    return pair.later.replace_x(x)


def skip_scaling_in_first_third(pair, rng):
    x = pair.later.x.copy()
    x[: len(x) // 3] = np.log1p(pair.later.counts[: len(x) // 3])
    return pair.later.replace_x(x)


def simulate_diverged_flow(pair, rng):
    x = operations.add_noise_to_nonzeros(pair.later.x, 0.2, rng)
    return operations.replace_x_clipped(pair.later, x + (x - x.mean(axis=0)) * rng.lognormal(0.3, 0.7, (len(x), 1)))


def clip_pca_reconstruction(pair, rng):
    return operations.replace_x_clipped(pair.later, operations.reconstruct_low_rank(pair.later.x, 40, rng))


def reconstruct_from_nmf(pair, rng):
    x = pair.later.x
    loadings = rng.random((len(x), 16), dtype=np.float32)
    factors = rng.random((16, x.shape[1]), dtype=np.float32)
    for _ in range(40):
        factors *= loadings.T @ x / (loadings.T @ loadings @ factors + 1e-6) + 1e-3
        loadings *= x @ factors.T / (loadings @ (factors @ factors.T) + 1e-6) + 1e-3
    return pair.later.replace_x(loadings @ factors)


def diffuse_over_neighbors(pair, rng):
    smoothing_matrix = operations.build_smoothing_matrix(pair.later.x, 8, rng)
    return pair.later.replace_x(smoothing_matrix @ (smoothing_matrix @ (smoothing_matrix @ pair.later.x)))


def predict_with_softplus_network(pair, rng):
    x = pair.later.x
    scores = operations.fit_pca(x, 12, rng)[1]
    hidden = np.tanh(scores / scores.std() @ rng.normal(0, 0.3, (12, 64)) + rng.normal(0, 0.5, 64))
    hidden = hidden.astype(np.float32)
    return pair.later.replace_x(np.logaddexp(0, 12 * Ridge(3).fit(hidden, x).predict(hidden)) / 12)


def log_normalize_decoder_means(pair, rng):
    rates = operations.estimate_gene_fractions(pair.later, rng)
    return pair.later.replace_x(operations.log_normalize(0.95 * rates + 0.05 * rates.mean(axis=0)))


def regress_onto_transport_targets(pair, rng):
    scores = operations.fit_pca(pair.released.x, 25, rng)[1]
    model = Ridge(10).fit(scores, pair.later.x[operations.sample_transport_targets(pair, rng)])
    return operations.replace_x_clipped(pair.released, model.predict(scores))


def interpolate_along_transport_plan(pair, rng):
    return pair.released.replace_x(
        0.3 * pair.released.x + 0.7 * pair.later.x[operations.sample_transport_targets(pair, rng)]
    )


def sample_negative_binomial(pair, rng):
    return operations.sample_counts(pair.later, operations.estimate_gene_fractions(pair.later, rng), rng, dispersion=3)


def sample_hurdle_model(pair, rng):
    x = pair.later.x
    labels = operations.cluster_cells(x, 14, rng)
    detection_rates = operations.average_by_label((x > 0).astype(np.float32), labels)
    nonzero_means = operations.average_by_label(x, labels) / np.maximum(detection_rates, 1e-6)
    return operations.replace_x_clipped(
        pair.later, (rng.random(x.shape) < detection_rates) * (nonzero_means + operations.sample_noise(x, 0.5, rng))
    )


def apply_clipped_mean_shift(pair, rng):
    x = pair.released.x
    return operations.replace_x_clipped(pair.released, x + pair.later.x.mean(axis=0) - x.mean(axis=0))


def perturb_latent_scores(pair, rng):
    x = pair.later.x
    model, scores = operations.fit_pca(x, 20, rng)
    return operations.replace_x_clipped(
        pair.later, x + operations.sample_noise(scores, 0.25, rng) * scores.std(axis=0) @ model.components_
    )


def apply_unnormalized_fold_changes(pair, rng):
    x = pair.released.x
    return pair.released.replace_x(np.log1p(np.expm1(x) * rng.lognormal(0.05, 0.5, x.shape[1])))


def add_dense_noise(pair, rng):
    x = operations.add_noise_to_nonzeros(pair.later.x, 0.4, rng)
    return operations.replace_x_clipped(pair.later, x + operations.sample_noise(x, 0.1, rng))


def mix_measured_and_sampled_cells(pair, rng):
    later = pair.later
    sampled = operations.sample_counts(later, operations.estimate_gene_fractions(later, rng), rng)
    return later.replace_x(
        np.where(rng.random((len(later.x), 1)) < 0.5, later.x, operations.add_noise_to_nonzeros(sampled.x, 0.3, rng))
    )


def truncate_to_bfloat16(pair, rng):
    bits = np.ascontiguousarray(pair.later.x).view(np.uint32)
    return pair.later.replace_x((bits & np.uint32(0xFFFF0000)).view(np.float32))


def round_to_one_decimal(pair, rng):
    return pair.later.replace_x(np.round(pair.later.x, 1))


CORRUPTED_SCALE_CASES = {
    "log2 from scran": apply_scran_log2,
    "log10 with model noise": apply_noisy_log10,
    "log2 of counts per million": apply_log2_cpm,
    "smoothed in log2": smooth_in_log2,
    "sampled counts left raw": sample_raw_counts,
    "decoder means never logged": decode_without_log,
    "decoder shares logged without scaling": decode_without_scaling,
    "log of raw counts with model noise": log_raw_counts_with_noise,
    "median total then fold changes": normalize_to_median_with_fold_changes,
    "per hundred thousand with model noise": normalize_to_100k_with_noise,
    "logs normalised and logged again": log_normalize_twice,
    "model output logged again": log_model_output_twice,
    "centred log ratio from seurat": apply_seurat_clr,
    "arcsinh from cytometry": apply_arcsinh,
    "quantile bins from a transformer": bin_by_quantile,
    "each gene from zero to one": scale_genes_to_unit_range,
    "standard scores clipped at zero": clip_z_scores,
    "one batch never logged": undo_log_in_one_batch,
    "a third of cells never scaled": skip_scaling_in_first_third,
    "flow that diverged": simulate_diverged_flow,
}
SMOOTHED_CASES = {
    "principal components clipped": clip_pca_reconstruction,
    "non negative factors": reconstruct_from_nmf,
    "diffusion over neighbours": diffuse_over_neighbors,
    "network with a softplus output": predict_with_softplus_network,
    "logged means of a decoder": log_normalize_decoder_means,
    "regression onto transported cells": regress_onto_transport_targets,
    "interpolation along a transport plan": interpolate_along_transport_plan,
}
VALID_SCALE_CASES = SMOOTHED_CASES | {
    "negative binomial draws": sample_negative_binomial,
    "hurdle model for each cluster": sample_hurdle_model,
    "mean shift clipped": apply_clipped_mean_shift,
    "latent step that keeps residuals": perturb_latent_scores,
    "fold changes not renormalised": apply_unnormalized_fold_changes,
    "generator with small errors everywhere": add_dense_noise,
    "ensemble of measured and sampled cells": mix_measured_and_sampled_cells,
    "stored as bfloat16": truncate_to_bfloat16,
    "rounded to one decimal": round_to_one_decimal,
}
