"""Per-gene statistics of one group of cells. Every metric is a function of these, so no cell stays in memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import BoolArray, Float64Array
from vecheck.challenges.arc.rank_test import GENES_PER_BLOCK, ControlRanks, KeyEncoder
from vecheck.scoring.differential_expression import approximate_p_values
from vecheck.threads import map_in_parallel

_PROFILE_TARGET_SUM = 50_000
_MIN_CONTROL_CPM = 5
_FOLD_CHANGE_PSEUDOCOUNT = 1e-9
_FALSE_DISCOVERY_RATE = 0.05
_MAX_SERIES_ERROR = 1e-9  # relative, for the upper bound of one gene; the actual error is far smaller
_MIN_GENES_PER_TABLE_ROW = 16  # bounds the table of a `KeyEncoder` by a fraction of the count matrix

type CountMatrix = NDArray[Any]  # dense, (cells, genes)


class Pseudobulk(NamedTuple):
    """The summed counts of a group. `variance` is the jackknife variance of `profile`, summed over the genes."""

    cell_count: int
    count_sums: Float64Array
    variance: float

    @property
    def mean_counts(self) -> Float64Array:
        """The mean count of each gene."""
        return self.count_sums / self.cell_count

    @property
    def profile(self) -> Float64Array:
        """The summed counts, scaled to a library size of 50,000, as log1p."""
        profile: Float64Array = np.log1p(self.count_sums * (_PROFILE_TARGET_SUM / (self.count_sums.sum() or 1)))
        return profile


class GroupSummary(NamedTuple):
    """A group's pseudobulk and its test against the controls. An untested gene has a NaN p-value and no change."""

    pseudobulk: Pseudobulk
    log_fold_changes: Float64Array
    p_values: Float64Array
    is_significant: BoolArray


class _BlockStatistics(NamedTuple):
    count_sums: Float64Array
    mean_cpm: Float64Array
    variance: float


class _Jackknife:
    """The variance of a group's profile over its leave-one-out samples, given each cell's `library_sizes`.

    Without cell i, a gene's profile is log1p((S - c) / t), for its count sum S, its count c in that cell, and the
    cell's divisor t. With m as the mean of (S - c) / t, that is log1p(m) + 2 artanh(z), where
    z = (S - c - m t) / (S - c + (m + 2) t). A logarithm costs as much as 15 multiplications, and z is small, so
    artanh is expanded as a power series for each gene where that is accurate.
    """

    def __init__(self, library_sizes: Float64Array) -> None:
        remainders = library_sizes.sum() - library_sizes
        divisors = np.where(remainders > 0, remainders / _PROFILE_TARGET_SUM, 1)  # otherwise S - c is 0
        self._ones = np.ones(len(divisors))
        self._mean_weights = 1 / (divisors * len(divisors))
        self._basis = np.array([self._ones, divisors])

    def sum_variances(self, counts: Float64Array, count_sums: Float64Array) -> float:
        """Return the variance summed over the genes of `counts` (genes, cells), which is overwritten."""
        means = count_sums * self._mean_weights.sum() - counts @ self._mean_weights
        z = np.column_stack([count_sums, -means]) @ self._basis
        z -= counts
        z /= np.subtract(np.column_stack([count_sums, means + 2]) @ self._basis, counts, out=counts)
        squares = np.square(z, out=counts)
        second_moments, fourth_moments = squares @ self._ones, np.vecdot(squares, squares)
        sums = z @ self._ones + np.vecdot(squares, z) / 3
        square_sums = second_moments + 2 / 3 * fourth_moments
        is_inaccurate = fourth_moments**1.5 > _MAX_SERIES_ERROR * second_moments  # bounds the sixth moment
        exact_values = np.arctanh(z[is_inaccurate])
        sums[is_inaccurate] = exact_values @ self._ones
        square_sums[is_inaccurate] = np.vecdot(exact_values, exact_values)
        cell_count = len(self._ones)
        return 4 * float(square_sums.sum() - sums @ sums / cell_count) * (1 - 1 / cell_count)


class _GeneBlockReader:
    """Reads a count matrix in blocks of genes that fit in the CPU cache."""

    def __init__(self, counts: CountMatrix) -> None:
        self._counts = counts
        gene_count = counts.shape[1]
        self.gene_slices = [slice(start, start + GENES_PER_BLOCK) for start in range(0, gene_count, GENES_PER_BLOCK)]
        library_sizes = counts.sum(axis=1, dtype=np.float64)
        # cell-eval2 divides by this quotient. A multiplication would round differently, and change which values tie.
        size_factors = np.where(library_sizes > 0, library_sizes / 1e6, 1)
        self.encoder = KeyEncoder(size_factors, min(int(counts.max()), gene_count // _MIN_GENES_PER_TABLE_ROW) + 1)
        self._cpm_weights = 1 / (size_factors * len(counts))
        self._jackknife = _Jackknife(library_sizes)

    def read_block(self, gene_slice: slice) -> tuple[_BlockStatistics, NDArray[Any]]:
        """Return the statistics of the genes in `gene_slice`, and their counts as (genes, cells)."""
        counts = self._counts[:, gene_slice].copy().T.copy()
        values = counts.astype(np.float64)
        count_sums, mean_cpm = values @ np.ones(len(self._counts)), np.vecdot(values, self._cpm_weights)
        variance = self._jackknife.sum_variances(values, count_sums)
        return _BlockStatistics(count_sums, mean_cpm, variance), counts

    def build_pseudobulk(self, blocks: list[_BlockStatistics]) -> Pseudobulk:
        """Combine the statistics of all `gene_slices`."""
        count_sums = np.concatenate([block.count_sums for block in blocks])
        return Pseudobulk(len(self._counts), count_sums, sum(block.variance for block in blocks))


class Controls:
    """The control cells of a context, prepared for any number of tests. Only genes above 5 CPM are tested."""

    def __init__(self, counts: CountMatrix) -> None:
        reader = _GeneBlockReader(counts)

        def index_block(gene_slice: slice) -> tuple[_BlockStatistics, ControlRanks]:
            statistics, block_counts = reader.read_block(gene_slice)
            tested_counts = block_counts[statistics.mean_cpm > _MIN_CONTROL_CPM]
            return statistics, ControlRanks(reader.encoder.build_sorted_keys(tested_counts))

        blocks, self._ranks = zip(*map_in_parallel(index_block, reader.gene_slices), strict=True)
        self.pseudobulk = reader.build_pseudobulk(list(blocks))
        self._mean_cpm = np.concatenate([block.mean_cpm for block in blocks])
        self._is_tested = self._mean_cpm > _MIN_CONTROL_CPM

    def summarize_group(self, counts: CountMatrix) -> GroupSummary:
        """Compute the pseudobulk of `counts`, and test each gene against the controls."""
        reader = _GeneBlockReader(counts)
        blocks, test_statistics = [], []
        for gene_slice, ranks in zip(reader.gene_slices, self._ranks, strict=True):
            statistics, block_counts = reader.read_block(gene_slice)
            is_tested = self._is_tested[gene_slice]
            keys = reader.encoder.build_sorted_keys(block_counts[is_tested])
            blocks.append(statistics)
            test_statistics.append((statistics.mean_cpm[is_tested], *ranks.compute_statistics(keys)))
        mean_cpm, u_statistics, tie_terms = np.concatenate(test_statistics, axis=1)
        p_values = approximate_p_values(u_statistics, tie_terms, len(counts), self.pseudobulk.cell_count)
        control_cpm = self._mean_cpm[self._is_tested]
        fold_changes = (mean_cpm + _FOLD_CHANGE_PSEUDOCOUNT) / (control_cpm + _FOLD_CHANGE_PSEUDOCOUNT)
        return GroupSummary(
            reader.build_pseudobulk(blocks),
            self._expand_to_all_genes(np.log2(fold_changes), 0),
            self._expand_to_all_genes(p_values, np.nan),
            self._expand_to_all_genes(_select_discoveries(p_values), False),
        )

    def _expand_to_all_genes(self, tested_values: NDArray[Any], fill_value: float) -> NDArray[Any]:
        values = np.full(len(self._is_tested), fill_value, tested_values.dtype)
        values[self._is_tested] = tested_values
        return values


def _select_discoveries(p_values: Float64Array) -> BoolArray:
    """Return whether each Benjamini-Hochberg adjusted p-value is strictly below the false discovery rate."""
    sorted_p_values = np.sort(p_values)
    is_below = sorted_p_values * (len(p_values) / np.arange(1, len(p_values) + 1)) < _FALSE_DISCOVERY_RATE
    is_discovery: BoolArray = p_values <= sorted_p_values[is_below].max(initial=-1)
    return is_discovery
