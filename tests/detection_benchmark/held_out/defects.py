"""Held-out defects to inject into a replicate of the target, each with its expected cause."""

import numpy as np

from tests.detection_benchmark.held_out import operations


def perturb_half_of_genes(sample, rng):
    fold_changes = np.ones(sample.x.shape[1], np.float32)
    genes = operations.sample_indices(len(fold_changes), 0.5, rng)
    fold_changes[genes] = rng.lognormal(0, 1.2, len(genes))
    return sample.replace_x(operations.apply_fold_changes(sample.x, fold_changes))


def rescale_abundant_genes(sample, rng):
    x = sample.x.copy()
    genes = np.argsort(-x.mean(axis=0))[: x.shape[1] // 5]
    x[:, genes] *= rng.choice([0.65, 1.3], len(genes))
    return sample.replace_x(x)


def replace_x_preserving_means(sample, x):
    return sample.replace_x(x * sample.x.mean(axis=0) / np.maximum(x.mean(axis=0), 1e-9))


def fill_zeros_with_background(sample, rng):
    background = 0.3 * sample.x.mean(axis=0) * rng.exponential(1, sample.x.shape)
    return replace_x_preserving_means(sample, np.where(sample.x > 0, sample.x, background))


def add_dropout(sample, rng):
    return replace_x_preserving_means(sample, sample.x * (rng.random(sample.x.shape) > 0.3))


def shrink_to_type_means(sample, rng):
    return sample.replace_x(0.5 * sample.x + 0.5 * operations.average_by_label(sample.x, sample.labels))


def inflate_nonzero_variance(sample, rng):
    return replace_x_preserving_means(sample, sample.x * rng.gamma(5, 1 / 5, sample.x.shape))


def shuffle_genes_within_types(sample, rng):
    return sample.replace_x(operations.shuffle_genes_by_label(sample.x, sample.labels, rng))


def shuffle_half_of_genes(sample, rng):
    x = sample.x.copy()
    genes = operations.sample_indices(x.shape[1], 0.5, rng)
    x[:, genes] = rng.permuted(x[:, genes], axis=0)
    return sample.replace_x(x)


def drop_largest_types(sample, rng):
    """Drop cell types, largest first, until at least 20% of the cells are removed."""
    is_retained = np.ones(len(sample.x), bool)
    for rows in sorted(operations.group_rows_by_label(sample.labels), key=len, reverse=True)[:-1]:
        if is_retained.mean() > 0.8:
            is_retained[rows] = False
    return sample.take(np.flatnonzero(is_retained))


def oversample_one_type(sample, rng):
    rows = sorted(operations.group_rows_by_label(sample.labels), key=len)[-2:][0]
    weights = np.ones(len(sample.x))
    weights[rows] = 6
    return sample.take(rng.choice(len(weights), len(weights), p=weights / weights.sum()))


def scale_coordinates(sample, factor):
    centroid = sample.coordinates.mean(axis=0)
    return sample.replace_coordinates(centroid + factor * (sample.coordinates - centroid))


@operations.require_coordinates
def shrink_tissue(sample, rng):
    return scale_coordinates(sample, 0.62)


@operations.require_coordinates
def enlarge_tissue(sample, rng):
    return scale_coordinates(sample, 1.5)


def replace_coordinates_preserving_radius(sample, coordinates):
    return sample.replace_coordinates(
        coordinates * operations.compute_rms_radius(sample.coordinates) / operations.compute_rms_radius(coordinates)
    )


@operations.require_coordinates
def stretch_tissue(sample, rng):
    return replace_coordinates_preserving_radius(
        sample, operations.align_to_principal_axes(sample.coordinates) * [1.9, 0.9, 1]
    )


@operations.require_coordinates
def bend_tissue(sample, rng):
    major, minor, depth = operations.align_to_principal_axes(sample.coordinates).T
    bend_radius = 0.9 * major.std()
    angle = major / bend_radius
    radius = bend_radius * np.exp(0.25 * minor / minor.std())
    return replace_coordinates_preserving_radius(
        sample, np.column_stack([radius * np.sin(angle), radius * np.cos(angle), depth])
    )


@operations.require_coordinates
def permute_majority_of_coordinates(sample, rng):
    coordinates = sample.coordinates.copy()
    rows = operations.sample_indices(len(coordinates), 0.65, rng)
    coordinates[np.sort(rows)] = coordinates[rows]
    return sample.replace_coordinates(coordinates)


@operations.require_coordinates
def permute_coordinates_within_bands(sample, rng):
    coordinates = sample.coordinates.copy()
    for rows in np.array_split(np.argsort(operations.align_to_principal_axes(coordinates)[:, 0]), 3):
        coordinates[rows] = coordinates[rng.permutation(rows)]
    return sample.replace_coordinates(coordinates)


# Defect name -> (the cause that attribution must rank first, injector).
DEFECTS = {
    "fold changes on many genes": ("gene-means", perturb_half_of_genes),
    "abundant genes too high or low": ("gene-means", rescale_abundant_genes),
    "zeros filled with a background": ("zeros", fill_zeros_with_background),
    "extra dropout": ("zeros", add_dropout),
    "cells pulled towards their type": ("spread", shrink_to_type_means),
    "detected values spread too widely": ("spread", inflate_nonzero_variance),
    "genes shuffled within types": ("co-expression", shuffle_genes_within_types),
    "half of the genes decoupled": ("co-expression", shuffle_half_of_genes),
    "the commonest type missing": ("cell-types", drop_largest_types),
    "one type far too common": ("cell-types", oversample_one_type),
    "tissue too small": ("size", shrink_tissue),
    "tissue too large": ("size", enlarge_tissue),
    "tissue stretched": ("shape", stretch_tissue),
    "tissue curled": ("shape", bend_tissue),
    "most cells swap places": ("positions", permute_majority_of_coordinates),
    "cells mixed within bands": ("positions", permute_coordinates_within_bands),
}
