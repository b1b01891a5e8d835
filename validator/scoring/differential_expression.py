"""Differential expression: a Mann-Whitney test per gene, Benjamini-Hochberg correction and a minimum fold change."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, Float64Array, IndexArray, take_unchecked
from vecheck.scoring.dataset import (
    CellDataset,
    ExpressionMatrix,
    compute_pseudobulk,
    is_csc,
    is_sparse,
    memoize_per_dataset,
)
from vecheck.threads import map_in_parallel

_FALSE_DISCOVERY_RATE = 0.05
_MIN_MEAN_SHIFT = 0.25
_MIN_CELL_COUNT = 10
_INITIAL_GENE_BATCH_SIZE = 1000
_MAX_VALUES_PER_COPY = 25_000_000  # bounds memory
_VALUES_PER_SORT = 200_000  # fits in the CPU cache

# A sort key packs the gene index (bits 33 and up), the float32 value (bits 1 to 32) and a first-sample flag (bit 0).
type _SortKeyArray = NDArray[np.int64]


class DifferentialGenes(NamedTuple):
    """Column indices of the differentially expressed genes, by direction."""

    upregulated: IndexArray
    downregulated: IndexArray

    @property
    def gene_indices(self) -> IndexArray:
        """The upregulated genes, followed by the downregulated ones."""
        return np.concatenate([self.upregulated, self.downregulated])


def compute_mean_shift(cells: CellDataset, reference: CellDataset) -> Float32Array:
    """Return each gene's mean in `cells` minus its mean in `reference`."""
    return compute_pseudobulk(cells) - compute_pseudobulk(reference)


def _build_sort_keys(x: ExpressionMatrix) -> _SortKeyArray:
    if is_sparse(x):
        values = x.data
        nonzero_counts = np.diff(x.indptr)
    else:
        transposed = np.ascontiguousarray(x.T)
        is_nonzero = transposed != 0
        values = take_unchecked(transposed, np.flatnonzero(is_nonzero))
        nonzero_counts = np.count_nonzero(is_nonzero, axis=1)
    keys: _SortKeyArray = np.repeat(np.arange(x.shape[1]) << 33, nonzero_counts)
    keys |= values.view(np.uint32) << 1
    return keys


def _compute_ordinal_rank_sums(
    keys: _SortKeyArray, gene_starts: IndexArray, zero_counts: Float64Array, first_count: int
) -> Float64Array:
    """Return the first sample's rank sum per gene. Zeros get their average rank, and other values their ordinal one."""
    first_indices = np.flatnonzero((keys & 1) != 0)  # several times faster on booleans
    first_starts = first_indices.searchsorted(gene_starts)
    nonzero_counts = np.diff(first_starts)
    index_sums = np.diff(np.concatenate([[0], np.cumsum(first_indices)])[first_starts])
    nonzero_rank_sums = index_sums + nonzero_counts * (zero_counts + 1 - gene_starts[:-1])
    rank_sums: Float64Array = nonzero_rank_sums + (first_count - nonzero_counts) * (zero_counts + 1) / 2
    return rank_sums


def _compute_tie_corrections(keys: _SortKeyArray, gene_count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return, per gene, the excess of ordinal over average rank sums, and the sum of t³ − t over runs of t ties.

    Within a run of ties, the values of the first sample sort last.
    """
    value_keys = keys >> 1
    is_tie = np.concatenate([[False], value_keys[1:] == value_keys[:-1], [False]])
    run_starts, run_ends = np.flatnonzero(is_tie[1:] != is_tie[:-1]).reshape(-1, 2).T  # inclusive
    run_lengths = (run_ends + 1 - run_starts).astype(np.float64)
    run_genes = keys[run_starts] >> 33
    first_counts = run_ends + 1 - keys.searchsorted(keys[run_starts] | 1)
    rank_excess = np.bincount(run_genes, first_counts * (run_lengths - first_counts) / 2, gene_count)
    return rank_excess, np.bincount(run_genes, run_lengths**3 - run_lengths, gene_count)


def _compute_two_sided_p_values(first: ExpressionMatrix, second: ExpressionMatrix) -> Float64Array:
    """Test each column. Zeros form one tie and are never sorted."""
    # Non-negative float32 values sort like their bit patterns, so a single sort ranks every gene.
    keys = np.concatenate([_build_sort_keys(second), _build_sort_keys(first) | 1])
    keys.sort()
    first_count, gene_count = first.shape
    second_count = second.shape[0]
    cell_count = first_count + second_count
    gene_starts = keys.searchsorted(np.arange(gene_count + 1) << 33)
    zero_counts = (cell_count - np.diff(gene_starts)).astype(np.float64)
    rank_excess, nonzero_tie_terms = _compute_tie_corrections(keys, gene_count)
    rank_sums = _compute_ordinal_rank_sums(keys, gene_starts, zero_counts, first_count) - rank_excess
    u_statistics = rank_sums - first_count * (first_count + 1) / 2
    tie_terms = nonzero_tie_terms + zero_counts**3 - zero_counts
    return approximate_p_values(u_statistics, tie_terms, first_count, second_count)


def approximate_p_values(
    u_statistics: Float64Array, tie_terms: Float64Array, first_count: int, second_count: int
) -> Float64Array:
    """Return two-sided Mann-Whitney p-values, by the normal approximation with tie and continuity corrections.

    `tie_terms` is the sum of t³ − t over the runs of t tied values in both samples together.
    """
    cell_count = first_count + second_count
    deviations = np.abs(u_statistics - first_count * second_count / 2) - 0.5
    variances = first_count * second_count / 12 * (cell_count + 1 - tie_terms / (cell_count * (cell_count - 1)))
    z_scores = np.where(variances > 1e-9, deviations / np.sqrt(np.maximum(variances, 1e-9)), 0)
    return np.fromiter(map(math.erfc, (np.maximum(z_scores, 0) / math.sqrt(2)).tolist()), np.float64)


def _prepare_column_access(x: ExpressionMatrix, genes: IndexArray) -> tuple[ExpressionMatrix, IndexArray]:
    """Return a matrix with fast column access that contains `genes`, and their column indices in it."""
    if is_csc(x):
        return x, genes
    return (x[:, genes].tocsc() if is_sparse(x) else x[:, genes]), np.arange(len(genes))


def compute_mann_whitney_p_values(cells: CellDataset, reference: CellDataset, gene_indices: IndexArray) -> Float64Array:
    """Return the two-sided p-value of each gene in `gene_indices`. Expression values must be non-negative."""
    matrices = (cells.values, reference.values)
    values_per_gene = sum(x.size for x in matrices) / matrices[0].shape[1]  # a sparse matrix's size is its nnz

    def make_batches(gene_count: int, values_per_batch: int) -> list[slice]:
        step = max(1, int(values_per_batch / max(values_per_gene, 1)))
        return [slice(start, start + step) for start in range(0, gene_count, step)]

    def compute_batch_p_values(genes: IndexArray) -> list[Float64Array]:
        samples = map_in_parallel(lambda x: _prepare_column_access(x, genes), matrices)
        return map_in_parallel(
            lambda batch: _compute_two_sided_p_values(*(x[:, columns[batch]] for x, columns in samples)),
            make_batches(len(genes), _VALUES_PER_SORT),
        )

    p_values = [np.empty(0)]
    for batch in make_batches(len(gene_indices), _MAX_VALUES_PER_COPY):
        p_values += compute_batch_p_values(gene_indices[batch])
    return np.concatenate(p_values)


def _compute_fdr_threshold(tested_p_values: Float64Array, untested_p_value: float, gene_count: int) -> float:
    """Return the largest significant p-value, assuming `untested_p_value` for every gene that is not yet tested."""
    p_values = np.sort(np.append(tested_p_values, np.full(gene_count - len(tested_p_values), untested_p_value)))
    is_significant = p_values <= _FALSE_DISCOVERY_RATE * np.arange(1, gene_count + 1) / gene_count
    return float(p_values[is_significant].max(initial=-1))


def _iter_remaining_genes(cells: CellDataset, reference: CellDataset, candidates: IndexArray) -> Iterator[IndexArray]:
    """Yield the non-candidate genes in growing batches, the most likely to be significant first."""
    # A gene's variance grows with its mean.
    variance_proxy = np.maximum(compute_pseudobulk(cells) + compute_pseudobulk(reference), 1e-12)
    order = np.argsort(-np.abs(compute_mean_shift(cells, reference)) / np.sqrt(variance_proxy))
    remaining = order[~np.isin(order, candidates, kind="table")]
    batch_size = _INITIAL_GENE_BATCH_SIZE
    while len(remaining):
        yield np.sort(remaining[:batch_size])
        remaining = remaining[batch_size:]
        batch_size *= 2


@memoize_per_dataset
def find_differential_genes(cells: CellDataset, reference: CellDataset) -> DifferentialGenes:
    """Return the genes whose mean shift from `reference` is both large enough and significant.

    A gene with a small shift matters only through the FDR threshold. Such genes are tested in batches until no
    candidate's p-value lies between the threshold's lower and upper bounds.
    """
    shifts = compute_mean_shift(cells, reference)
    has_enough_cells = min(len(cells), len(reference)) >= _MIN_CELL_COUNT
    candidates = np.flatnonzero(has_enough_cells & (np.abs(shifts) >= _MIN_MEAN_SHIFT))
    tested_p_values = candidate_p_values = compute_mann_whitney_p_values(cells, reference, candidates)
    batches = _iter_remaining_genes(cells, reference, candidates)
    while True:
        lower_bound = _compute_fdr_threshold(tested_p_values, 1, len(shifts))
        upper_bound = _compute_fdr_threshold(tested_p_values, 0, len(shifts))
        if not ((candidate_p_values > lower_bound) & (candidate_p_values <= upper_bound)).any():
            significant = candidates[candidate_p_values <= lower_bound]
            return DifferentialGenes(significant[shifts[significant] > 0], significant[shifts[significant] < 0])
        tested_p_values = np.append(tested_p_values, compute_mann_whitney_p_values(cells, reference, next(batches)))
