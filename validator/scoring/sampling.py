"""The rows of a stage that a score uses, and the canonical order of a prediction's rows."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import IndexArray
from vecheck.schemas.scoring import Subsample
from vecheck.scoring.dataset import CellDataset, ExpressionMatrix, is_sparse, make_row_slices
from vecheck.threads import map_in_parallel

# Sample sizes of `subsample="auto"`, from the challenge's index.json. A target sample is twice its `truth_cells`.
AUTO_REFERENCE_SAMPLE_SIZE = 5872  # the largest of any board, T2:heart:val_interp
_AUTO_TARGET_SAMPLE_SIZE = 16_786  # the largest of any board, T2:heart:val_extrap
_AUTO_WIDE_TARGET_SAMPLE_SIZE = 2498  # T1:val, whose 32,285 genes make a larger sample expensive
_MAX_NARROW_PANEL_GENE_COUNT = 2000


def get_auto_target_sample_size(gene_count: int) -> int:
    """Return the number of target cells that `subsample="auto"` samples for a panel of `gene_count` genes."""
    return _AUTO_TARGET_SAMPLE_SIZE if gene_count <= _MAX_NARROW_PANEL_GENE_COUNT else _AUTO_WIDE_TARGET_SAMPLE_SIZE


def compute_sample_size(cell_count: int, subsample: Subsample, auto_sample_size: int) -> int:
    """Return the fraction `subsample` of `cell_count` or, for "auto", at most `auto_sample_size`."""
    return min(cell_count, auto_sample_size) if subsample == "auto" else round(subsample * cell_count)


def sample_row_indices(cell_count: int, sample_size: int, seed: int) -> IndexArray:
    """Sample `sample_size` row indices without replacement, in ascending order."""
    return np.sort(np.random.default_rng(seed).choice(cell_count, sample_size, replace=False))


def sort_rows_canonically(cells: CellDataset) -> CellDataset:
    """Return `cells` in an order that depends only on their values and coordinates, not on their order or layout.

    Several metrics sample cells by row index, so without this, permuting a prediction's rows changes its total.
    """
    return reorder_rows(cells, find_canonical_order(cells)) if len(cells) else cells


def reorder_rows(cells: CellDataset, order: IndexArray) -> CellDataset:
    """Return the rows `order` of `cells` in row-major layout, so that rounding is independent of the stored layout."""
    return replace(cells, values=cells.x, is_column_major=False).select_rows(order)


def find_canonical_order(cells: CellDataset) -> IndexArray:
    """Return the row indices sorted by a hash of each row's values, and then by the coordinates."""
    weights = np.random.default_rng(0).integers(1, 1 << 32, cells.x.shape[1], np.uint64)
    hashes = np.concatenate(map_in_parallel(lambda rows: _hash_rows(cells.x[rows], weights), make_row_slices(cells.x)))
    tie_breakers = () if cells.coordinates is None else cells.coordinates.T
    return np.lexsort([*tie_breakers, hashes])


def _hash_rows(block: ExpressionMatrix, weights: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the weighted sum of each row's float32 bit patterns, modulo 2**64.

    Integer arithmetic is exact for every layout, and a rounding error in the values barely changes the sum.
    """
    values = block.data if is_sparse(block) else block
    bits = (values + np.float32(0)).view(np.uint32)  # adding 0 converts -0.0 to 0.0
    hashes: NDArray[np.uint64] = (
        type(block)((bits.astype(np.uint64), block.indices, block.indptr), block.shape) @ weights
        if is_sparse(block)
        else np.einsum("ij,j->i", bits, weights)
    )
    return hashes
