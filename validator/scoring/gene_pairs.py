"""The mean root difference between two genes within a cell, for many pairs of genes."""

import numpy as np

from vecheck.arrays import Float32Array, Float64Array, IndexArray, make_even_slices, take_unchecked
from vecheck.scoring.dataset import ExpressionMatrix, is_csc, is_sparse, to_dense
from vecheck.threads import map_in_parallel

_PAIRS_PER_CSC_BLOCK = 500
_MAX_TRANSPOSED_VALUES = 1_500_000  # random access to more would miss the CPU cache
_MAX_TRANSPOSED_ROWS = 375  # a quarter of a sample, so that every thread has work
_MIN_RARE_GENE_ROWS = 200  # with fewer cells, the overhead of a pair exceeds what skipping its zeros saves
_MAX_RARE_GENE_DENSITY = 0.15  # above this, visiting all cells is faster than visiting the non-zero ones
_DIFFERENCES_PER_BLOCK = 250_000
_MASK_BITS = 32  # of a uint32


def compute_mean_root_differences(x: ExpressionMatrix, rows: IndexArray, gene_pairs: IndexArray) -> Float64Array:
    """Return the mean of sqrt(|x[a] − x[b]|) over `rows`, for each column (a, b) of `gene_pairs`."""
    return (_sum_roots_column_major if is_csc(x) else _sum_roots_row_major)(x, rows, gene_pairs) / len(rows)


def _compute_roots(differences: Float32Array) -> Float32Array:
    """Return the square roots of the absolute `differences`, overwriting them."""
    roots: Float32Array = np.sqrt(np.abs(differences, out=differences), out=differences)
    return roots


def _sum_roots_column_major(x: ExpressionMatrix, rows: IndexArray, gene_pairs: IndexArray) -> Float64Array:
    sample = x if len(rows) == x.shape[0] else x[np.sort(rows)]

    def sum_pair_block(pairs: IndexArray) -> Float32Array:
        first, second = (sample[:, genes].toarray(order="F").T for genes in pairs)
        sums: Float32Array = np.einsum("ij->i", _compute_roots(np.subtract(first, second, out=first)))
        return sums

    pair_blocks = np.array_split(gene_pairs, -(-gene_pairs.shape[1] // _PAIRS_PER_CSC_BLOCK), axis=1)
    return np.concatenate(map_in_parallel(sum_pair_block, pair_blocks), dtype=np.float64)


def _sum_roots_row_major(x: ExpressionMatrix, rows: IndexArray, gene_pairs: IndexArray) -> Float64Array:
    max_row_count = min(1 + _MAX_TRANSPOSED_VALUES // x.shape[1], _MAX_TRANSPOSED_ROWS)
    is_wide_and_sparse = max_row_count < _MIN_RARE_GENE_ROWS and is_sparse(x)
    if is_wide_and_sparse:
        max_row_count = min(max_row_count, _MASK_BITS)

    def sum_row_block(block_rows: IndexArray) -> Float64Array:
        if is_wide_and_sparse:
            return _sum_roots_of_sparse_block(x[block_rows], gene_pairs)
        sum_roots = _sum_roots_of_all_cells if len(block_rows) < _MIN_RARE_GENE_ROWS else _sum_roots_by_density
        return sum_roots(np.ascontiguousarray(to_dense(x[block_rows]).T), gene_pairs)

    row_blocks = np.array_split(rows, -(-len(rows) // max_row_count))
    sums: Float64Array = np.sum(map_in_parallel(sum_row_block, row_blocks), axis=0)
    return sums


def _sum_roots_of_sparse_block(block: ExpressionMatrix, gene_pairs: IndexArray) -> Float64Array:
    """Sum the root differences of each pair over the at most `_MASK_BITS` cells of the CSR `block`, overwriting it.

    If either value is zero, the root difference is the sum of the two roots. So only the few cells that express both
    genes need a correction, and the intersection of the genes' bit masks finds them.
    """
    cell_count, gene_count = block.shape
    values = block.toarray()
    _compute_roots(block.data)
    sums: Float64Array = take_unchecked(np.ones(cell_count, np.float32) @ block, gene_pairs).sum(0, np.float64)
    block.data = np.ones(block.nnz, np.uint32)
    gene_masks = (1 << np.arange(cell_count, dtype=np.uint32)) @ block  # bit i is set if cell i expresses the gene
    pair_masks = np.bitwise_and(*take_unchecked(gene_masks, gene_pairs))
    pairs = np.flatnonzero(pair_masks != 0)
    bits = np.unpackbits(pair_masks[pairs].astype("<u4").view(np.uint8), bitorder="little")
    bit_indices = np.flatnonzero(bits.view(bool))
    pairs = take_unchecked(pairs, bit_indices // _MASK_BITS)
    row_offsets = (bit_indices & (_MASK_BITS - 1)) * gene_count
    first, second = take_unchecked(values, take_unchecked(gene_pairs, pairs, axis=1) + row_offsets)
    corrections = _compute_roots(first - second) - _compute_roots(first) - _compute_roots(second)
    sums += np.bincount(pairs, corrections, len(sums))
    return sums


def _sum_roots_of_all_cells(transposed: Float32Array, gene_pairs: IndexArray) -> Float64Array:
    """Sum the root differences of each pair over the cells of `transposed`, which is genes × cells."""
    sums = np.empty(gene_pairs.shape[1])
    for pair_slice in make_even_slices(len(sums), 1 + len(sums) * transposed.shape[1] // _DIFFERENCES_PER_BLOCK):
        first_genes, second_genes = gene_pairs[:, pair_slice]
        differences = take_unchecked(transposed, first_genes, axis=0)
        differences -= take_unchecked(transposed, second_genes, axis=0)
        sums[pair_slice] = np.einsum("ij->i", _compute_roots(differences))
    return sums


def _sum_roots_by_density(transposed: Float32Array, gene_pairs: IndexArray) -> Float64Array:
    """Equal `_sum_roots_of_all_cells`. For a pair with a rare gene, only the cells that express it are visited.

    In every other cell, the root difference is the root of the other gene, whose sum is shared by all its pairs.
    """
    gene_count, cell_count = transposed.shape
    flat_indices = np.flatnonzero(transposed != 0)
    indptr = flat_indices.searchsorted(np.arange(gene_count + 1) * cell_count)
    counts = np.diff(indptr)
    first_counts, second_counts = counts[gene_pairs]
    rarer_genes, other_genes = np.where(first_counts <= second_counts, gene_pairs, gene_pairs[::-1])
    rarer_counts: IndexArray = counts[rarer_genes]
    sums: Float64Array = _compute_roots(transposed.copy()).sum(axis=1, dtype=np.float64)[other_genes]
    is_frequent = rarer_counts > _MAX_RARE_GENE_DENSITY * cell_count
    sums[is_frequent] = _sum_roots_of_all_cells(transposed, gene_pairs[:, is_frequent])
    rare_pairs = np.flatnonzero(~is_frequent & (rarer_counts > 0))
    entry_count = int(rarer_counts[rare_pairs].sum())
    for pairs in np.array_split(rare_pairs, 1 + entry_count // _DIFFERENCES_PER_BLOCK):
        lengths = rarer_counts[pairs]
        offsets = np.cumsum(lengths) - lengths
        entries = np.repeat(indptr[rarer_genes[pairs]] - offsets, lengths)
        entries += np.arange(len(entries))
        indices = take_unchecked(flat_indices, entries)
        differences = take_unchecked(transposed, indices)
        indices += np.repeat((other_genes[pairs] - rarer_genes[pairs]) * cell_count, lengths)
        other_values = take_unchecked(transposed, indices)
        differences -= other_values
        sums[pairs] += np.add.reduceat(_compute_roots(differences) - _compute_roots(other_values), offsets)
    return sums
