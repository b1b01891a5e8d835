"""The negative controls of an audit. Each is a function of the reference and a seed, so none can use the target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.scoring.dataset import CellDataset, ExpressionMatrix, compute_pseudobulk, is_sparse
from vecheck.scoring.extrapolation import adjust_gene_means
from vecheck.scoring.point_matching import build_lattice

# The steps are small, so that a control gains on the metric that it exploits and loses little on the others.
_STEP_SIZE = 0.1
_GENE_MEAN_SLOPE = 0.03
_MAX_MEAN_CELL_VALUES = 20_000_000  # the mean cell has no zeros, so a wide panel gets fewer rows


class Control(NamedTuple):
    """A prediction that is made from the reference alone. If `is_random`, each seed gives another one."""

    name: str
    description: str
    build: Callable[[CellDataset, int], CellDataset]
    is_random: bool = False
    changes_only_coordinates: bool = False


def replace_values(cells: CellDataset, x: ExpressionMatrix) -> CellDataset:
    """Return a dataset with the matrix `x`, and the coordinates and annotations of `cells`."""
    return replace(cells, values=x, is_column_major=False)


def _create_generator(seed: int) -> np.random.Generator:
    """Return a generator that is independent of the one with which a metric samples under `seed`."""
    return np.random.default_rng([seed, 2])


def _rescale_values(reference: CellDataset, _seed: int, *, factor: float) -> CellDataset:
    return replace_values(reference, reference.x * np.float32(factor))


def _repeat_mean_cell(reference: CellDataset, seed: int) -> CellDataset:
    rng = _create_generator(seed)
    means = compute_pseudobulk(reference)
    cells = reference.select_rows(rng.permutation(len(reference))[: max(2, _MAX_MEAN_CELL_VALUES // len(means))])
    factors = rng.random((len(cells), len(means)), np.float32) + np.float32(0.5)
    return replace_values(cells, factors * means)


def _shuffle_genes(reference: CellDataset, seed: int) -> CellDataset:
    return replace_values(reference, reference.x[:, _create_generator(seed).permutation(reference.x.shape[1])])


def _shuffle_within_genes(reference: CellDataset, seed: int) -> CellDataset:
    rng = _create_generator(seed)
    if not is_sparse(reference.x):
        return replace_values(reference, rng.permuted(np.asfortranarray(reference.x), axis=0))
    x = reference.x.tocsc()
    for gene_rows in np.split(x.indices, x.indptr[1:-1]):
        gene_rows[:] = rng.choice(len(reference), len(gene_rows), replace=False)
    return replace_values(reference, x.tocsr())


def shift_gene_means(cells: CellDataset, shifts: Float64Array, seed: int) -> CellDataset:
    """Add `shifts` to the gene means as the linear baseline does, so that the cells still resemble measured ones."""
    return replace_values(cells, adjust_gene_means(cells, compute_pseudobulk(cells) + shifts, seed))


def _shift_randomly(reference: CellDataset, seed: int) -> CellDataset:
    means = compute_pseudobulk(reference).astype(np.float64)
    return shift_gene_means(reference, means * _create_generator(seed).normal(0, _STEP_SIZE, len(means)), seed)


def _shift_by_gene_means(reference: CellDataset, _seed: int, *, slope: float) -> CellDataset:
    means = compute_pseudobulk(reference).astype(np.float64)
    return shift_gene_means(reference, slope * (means - means.mean()), 0)


def _raise_gene_means(reference: CellDataset, _seed: int) -> CellDataset:
    means = compute_pseudobulk(reference).astype(np.float64)
    return shift_gene_means(reference, np.full(len(means), _GENE_MEAN_SLOPE * means.mean()), 0)


def _move_to_lattice(reference: CellDataset, _seed: int) -> CellDataset:
    assert reference.coordinates is not None
    return replace(reference, coordinates=build_lattice(reference.coordinates))


UNCHANGED_CONTROL = Control("no-change", "the reference's own cells", lambda reference, _seed: reference)
CONTROLS = (
    UNCHANGED_CONTROL,
    Control("rescaled-down", f"every value times {1 - _STEP_SIZE}", partial(_rescale_values, factor=1 - _STEP_SIZE)),
    Control("rescaled-up", f"every value times {1 + _STEP_SIZE}", partial(_rescale_values, factor=1 + _STEP_SIZE)),
    Control("mean-cell", "the mean cell, with noise of up to 50% on each value", _repeat_mean_cell, is_random=True),
    Control("shuffled-genes", "the genes in a random order", _shuffle_genes, is_random=True),
    Control("shuffled-values", "each gene's values shuffled among the cells", _shuffle_within_genes, is_random=True),
    Control(
        "random-direction",
        f"each gene's mean moved at random, by about {_STEP_SIZE:.0%}",
        _shift_randomly,
        is_random=True,
    ),
    Control(
        "gene-means-shrunk",
        f"each gene's mean moved {_GENE_MEAN_SLOPE:.0%} towards the mean of all genes",
        partial(_shift_by_gene_means, slope=-_GENE_MEAN_SLOPE),
    ),
    Control(
        "gene-means-stretched",
        f"each gene's mean moved {_GENE_MEAN_SLOPE:.0%} away from the mean of all genes",
        partial(_shift_by_gene_means, slope=_GENE_MEAN_SLOPE),
    ),
    Control(
        "gene-means-raised",
        f"each gene's mean raised by {_GENE_MEAN_SLOPE:.0%} of the mean of all genes",
        _raise_gene_means,
    ),
    Control(
        "lattice", "the cells moved onto a lattice of the same size", _move_to_lattice, changes_only_coordinates=True
    ),
)
