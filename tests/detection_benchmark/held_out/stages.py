"""Held-out cases to check against a released stage: corrupted ones that pass without it, and valid ones."""

from dataclasses import replace

import numpy as np

from tests.detection_benchmark.held_out import operations, scale


def sort_columns_by_name(pair, rng):
    """Sort in reverse if the panel is already nearly sorted."""
    order = np.argsort(pair.later.genes)
    fixed_point_fraction = np.mean(order == np.arange(len(order)))
    return pair.later.replace_x(pair.later.x[:, order[::-1] if fixed_point_fraction > 0.3 else order])


def sort_columns_by_variance(pair, rng):
    x = pair.later.x
    return pair.later.replace_x(x[:, np.argsort(-x.var(axis=0))])


def drop_gene_and_shift_columns(pair, rng):
    x = pair.later.x
    retained = np.delete(x, int(rng.uniform(0.25, 0.4) * x.shape[1]), axis=1)
    return pair.later.replace_x(np.pad(retained, ((0, 0), (0, 1))))


def permute_half_of_columns(pair, rng):
    x = pair.later.x.copy()
    columns = operations.sample_indices(x.shape[1], 0.5, rng)
    x[:, np.sort(columns)] = x[:, columns]
    return pair.later.replace_x(x)


def keep_variable_genes(pair, rng):
    linear_values = np.expm1(pair.released.x)
    dispersion = linear_values.var(axis=0) / np.maximum(linear_values.mean(axis=0), 1e-6)
    return pair.later.replace_x(operations.apply_fold_changes(pair.later.x, dispersion > np.quantile(dispersion, 0.7)))


def zero_trailing_genes(pair, rng):
    x = pair.later.x.copy()
    x[:, int(0.75 * x.shape[1]) :] = 0
    return pair.later.replace_x(x)


def impute_genes_with_means(pair, rng):
    x = pair.later.x.copy()
    columns = operations.sample_indices(x.shape[1], 0.45, rng)
    x[:, columns] = pair.released.x[:, columns].mean(axis=0)
    return pair.later.replace_x(x)


def simulate_posterior_collapse(pair, rng):
    x = pair.later.x
    mean = np.expm1(x).mean(axis=0)
    return pair.later.replace_x(operations.log_normalize(mean * np.exp(operations.sample_noise(x, 0.1, rng))))


def add_noise_to_cluster_means(pair, rng):
    x = pair.later.x
    return operations.replace_x_clipped(
        pair.later,
        operations.average_by_label(x, operations.cluster_cells(x, 5, rng)) + operations.sample_noise(x, 0.08, rng),
    )


def shrink_cells_to_mean(pair, rng):
    x = pair.later.x
    return pair.later.replace_x(0.08 * x + 0.92 * x.mean(axis=0))


def sample_genes_independently(pair, rng):
    return pair.later.replace_x(operations.log_normalize(np.expm1(rng.permuted(pair.later.x, axis=0))))


def sample_from_mean_profile(pair, rng):
    later = pair.later
    return operations.sample_counts(later, operations.scale_rows(later.counts, 1).mean(axis=0), rng, dispersion=1.5)


def shuffle_rows_per_gene_block(pair, rng):
    blocks = np.array_split(pair.later.x, 16, axis=1)
    return pair.later.replace_x(np.hstack([rng.permutation(block) for block in blocks]))


def sample_largest_cell_type(pair, rng):
    later = pair.later
    return later.take(rng.choice(max(operations.group_rows_by_label(later.labels), key=len), len(later.x)))


def simulate_mode_collapse(pair, rng):
    later = pair.later
    scores = operations.fit_pca(later.x, 10, rng)[1]
    rows = operations.find_nearest_neighbors(scores, scores[[rng.integers(len(scores))]], len(scores) // 12)[0]
    collapsed = later.take(rng.choice(rows, len(scores)))
    return collapsed.replace_x(operations.add_noise_to_nonzeros(collapsed.x, 0.2, rng))


def resample_with_degenerate_weights(pair, rng):
    scores = operations.fit_pca(pair.later.x, 2, rng)[1][:, 0]
    ranks = scores.argsort().argsort() / len(scores)
    return operations.resample_cells(pair.later, rng, np.exp(22 * ranks))


@operations.require_coordinates
def convert_to_millimeters(pair, rng):
    return pair.later.replace_coordinates(pair.later.coordinates / 1000)


@operations.require_coordinates
def convert_to_pixels(pair, rng):
    return pair.later.replace_coordinates(pair.later.coordinates / 0.108)


@operations.require_coordinates
def standardize_coordinates(pair, rng):
    """Scale to [0, 1], or to [0, 100] if the true radius is already near 1."""
    coordinates = pair.later.coordinates
    unit_coordinates = (coordinates - coordinates.min(axis=0)) / np.ptp(coordinates, axis=0).max()
    return pair.later.replace_coordinates(
        unit_coordinates if operations.compute_rms_radius(coordinates) > 10 else 100 * unit_coordinates
    )


@operations.require_coordinates
def select_central_slab(pair, rng):
    order = np.argsort(operations.align_to_principal_axes(pair.later.coordinates)[:, 0])
    return pair.later.take(np.array_split(order, 5)[2])


@operations.require_coordinates
def select_first_sections(pair, rng):
    order = np.argsort(operations.align_to_principal_axes(pair.later.coordinates)[:, 1])
    return pair.later.take(order[: len(order) // 4])


@operations.require_coordinates
def select_field_of_view(pair, rng):
    coordinates = pair.later.coordinates
    return pair.later.take(
        operations.find_nearest_neighbors(
            coordinates, coordinates[[rng.integers(len(coordinates))]], len(coordinates) // 8
        )[0]
    )


@operations.require_coordinates
def resample_coordinates(pair, rng):
    return pair.later.replace_coordinates(operations.resample_cells(pair.later, rng).coordinates)


@operations.require_coordinates
def sort_cells_without_coordinates(pair, rng):
    later = pair.later.take(rng.permutation(len(pair.later.x)))
    return later.take(np.argsort(later.labels, kind="stable")).replace_coordinates(later.coordinates)


@operations.require_coordinates
def sample_gaussian_coordinates(pair, rng):
    coordinates = pair.later.coordinates
    return pair.later.replace_coordinates(
        rng.multivariate_normal(coordinates.mean(axis=0), np.cov(coordinates.T), len(coordinates))
    )


def get_later_stage(pair, rng):
    return pair.later


def subsample_later_stage(pair, rng):
    return pair.later.take(operations.sample_indices(len(pair.later.x), 0.4, rng))


def resample_released_stage(pair, rng):
    return operations.resample_cells(pair.released, rng)


def overshoot_nonzero_shift(pair, rng):
    x = pair.released.x
    return operations.replace_x_clipped(pair.released, x + 1.5 * (x > 0) * (pair.later.x.mean(axis=0) - x.mean(axis=0)))


def apply_true_fold_changes(pair, rng):
    released_means, later_means = (np.expm1(stage.x).mean(axis=0) + 0.2 for stage in (pair.released, pair.later))
    return pair.released.replace_x(operations.apply_fold_changes(pair.released.x, later_means / released_means))


def simulate_knockout(pair, rng):
    x = pair.released.x
    fold_changes = np.ones(x.shape[1], np.float32)
    targets = operations.sample_indices(len(fold_changes), 0.12, rng)
    fold_changes[targets] = rng.lognormal(-0.2, 0.9, len(targets))
    fold_changes[rng.choice(np.argsort(-x.mean(axis=0))[:60], 2, replace=False)] = 0
    return pair.released.replace_x(operations.apply_fold_changes(x, fold_changes))


def reweight_cell_types(pair, rng):
    type_indices = np.unique(pair.released.labels, return_inverse=True)[1]
    return operations.resample_cells(pair.released, rng, rng.lognormal(0, 0.6, type_indices.max() + 1)[type_indices])


def add_two_cell_types(pair, rng):
    later = pair.later
    x = later.x.copy()
    labels = later.labels.astype(object)
    for index, rows in enumerate(sorted(operations.group_rows_by_label(later.labels), key=len)[-2:]):
        rows = rows[: len(rows) // 2]
        counts = later.counts[rows].copy()
        markers = operations.sample_indices(x.shape[1], 0.03, rng)
        counts[:, markers] += rng.poisson(
            0.2 * counts.sum(axis=1, keepdims=True) / len(markers), (len(rows), len(markers))
        )
        x[rows] = operations.log_normalize(counts)
        labels[rows] = f"New type {index + 1}"
    return replace(later.replace_x(x), labels=labels.astype(str))


def downsample_counts(pair, rng):
    counts = pair.later.counts
    retained = rng.binomial(counts.astype(int), 0.6)
    return pair.later.replace_x(
        operations.log_normalize(np.where(retained.any(axis=1, keepdims=True), retained, counts))
    )


@operations.require_coordinates
def scale_and_rotate_tissue(pair, rng):
    return pair.released.replace_coordinates(operations.rotate_randomly(1.95 * pair.released.coordinates, rng))


@operations.require_coordinates
def stretch_and_translate_tissue(pair, rng):
    coordinates = operations.align_to_principal_axes(pair.released.coordinates) * [1.55, 1.35, 1.4]
    return pair.released.replace_coordinates(coordinates + 20 * operations.compute_rms_radius(coordinates))


@operations.require_coordinates
def simulate_cell_division(pair, rng):
    cells = operations.resample_cells(pair.released, rng)
    coordinates = 1.25 * operations.align_to_principal_axes(cells.coordinates)
    return cells.replace_coordinates(coordinates + rng.normal(0, 0.06, coordinates.shape) * coordinates.std(axis=0))


@operations.require_coordinates
def map_released_cells_to_later_coordinates(pair, rng):
    scores = operations.fit_pca(np.vstack([pair.released.x, pair.later.x]), 15, rng)[1]
    released_count = len(pair.released.x)
    matches = operations.find_nearest_neighbors(scores[:released_count], scores[released_count:], 5)
    return pair.released.take(rng.permuted(matches, axis=1)[:, 0]).replace_coordinates(pair.later.coordinates)


CORRUPTED_STAGE_CASES = {
    "columns sorted by name": sort_columns_by_name,
    "columns ranked by variance": sort_columns_by_variance,
    "columns shifted after a dropped gene": drop_gene_and_shift_columns,
    "half of the columns permuted": permute_half_of_columns,
    "only variable genes predicted": keep_variable_genes,
    "last block of genes never written": zero_trailing_genes,
    "unmodelled genes filled with their means": impute_genes_with_means,
    "decoder that ignores its code": simulate_posterior_collapse,
    "a few cluster means with noise": add_noise_to_cluster_means,
    "cells shrunk almost to the mean": shrink_cells_to_mean,
    "genes sampled independently": sample_genes_independently,
    "counts drawn from one profile": sample_from_mean_profile,
    "gene blocks from shuffled loaders": shuffle_rows_per_gene_block,
    "only the commonest type": sample_largest_cell_type,
    "generator stuck near one cell": simulate_mode_collapse,
    "sampling weights that blew up": resample_with_degenerate_weights,
    "millimetres for micrometres": convert_to_millimeters,
    "pixels for micrometres": convert_to_pixels,
    "coordinates left standardised": standardize_coordinates,
    "a slab across the long axis": select_central_slab,
    "the first sections only": select_first_sections,
    "one field of view": select_field_of_view,
    "positions sampled apart from cells": resample_coordinates,
    "cells sorted by type but not positions": sort_cells_without_coordinates,
    "positions drawn from a fitted gaussian": sample_gaussian_coordinates,
}
SMOOTHED_CASES = {
    "principal components clipped": scale.clip_pca_reconstruction,
    "diffusion over neighbours": scale.diffuse_over_neighbors,
    "interpolation along a transport plan": scale.interpolate_along_transport_plan,
}
SMOOTHED_CASE_NAMES = set(SMOOTHED_CASES)
VALID_STAGE_CASES = SMOOTHED_CASES | {
    "the true later stage": get_later_stage,
    "a small draw of the later stage": subsample_later_stage,
    "the released stage resampled": resample_released_stage,
    "mean shift clipped": scale.apply_clipped_mean_shift,
    "shift of detected values overshot": overshoot_nonzero_shift,
    "true fold changes": apply_true_fold_changes,
    "a knockout and its targets": simulate_knockout,
    "new shares of types": reweight_cell_types,
    "two new types": add_two_cell_types,
    "negative binomial draws": scale.sample_negative_binomial,
    "shallower sequencing": downsample_counts,
    "tissue grown twofold and turned": scale_and_rotate_tissue,
    "tissue grown unevenly and moved": stretch_and_translate_tissue,
    "daughters placed beside their mothers": simulate_cell_division,
    "released cells placed on the later shape": map_released_cells_to_later_coordinates,
}
