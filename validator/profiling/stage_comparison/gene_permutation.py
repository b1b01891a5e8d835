"""Detect columns whose values belong to another gene than their name, and identify the permutation."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from vecheck.arrays import BoolArray, Float64Array, IndexArray, compute_average_ranks
from vecheck.profiling import thresholds

_NEAR_SHIFTS = (1, -1, 2, -2)  # always tested, because a short shifted range gives no peak in the cross-correlation
_PEAK_COUNT = 2
_SMOOTHING_RADIUS = 7  # columns


class GenePermutation(NamedTuple):
    """Permuted columns, and the correlation of their means with the stage's before and after the correction."""

    description: str | None  # None if the permutation is not identified
    column_indices: IndexArray
    observed_correlation: float
    corrected_correlation: float = math.nan


class _PermutationCandidate(NamedTuple):
    description: str
    column_indices: IndexArray  # the affected columns
    source_genes: IndexArray  # for every column, the gene whose values it would contain


class _PairedMeans:
    """The gene means of a prediction and of a stage, with their ranks scaled to (0, 1]."""

    def __init__(self, predicted_means: Float64Array, stage_means: Float64Array, is_variable: BoolArray) -> None:
        self.is_variable = is_variable
        self._predicted_means = predicted_means
        self._stage_means = stage_means

    @cached_property
    def predicted_ranks(self) -> Float64Array:
        return _compute_relative_ranks(self._predicted_means)

    @cached_property
    def stage_ranks(self) -> Float64Array:
        return _compute_relative_ranks(self._stage_means)

    def correlate_ranks(self, columns: IndexArray, genes: IndexArray) -> float:
        """Correlate the prediction's `columns` with the stage's `genes` by rank, so that no few high genes dominate.

        Constant genes are excluded, because a separate rule reports them.
        """
        is_used = self.is_variable[columns]
        if is_used.sum() < thresholds.MIN_PERMUTED_COLUMNS:
            return math.nan
        return float(np.corrcoef(self.predicted_ranks[columns[is_used]], self.stage_ranks[genes[is_used]])[0, 1])

    def correlate_values(self, columns: IndexArray) -> float:
        return float(np.corrcoef(self._predicted_means[columns], self._stage_means[columns])[0, 1])

    def compute_max_correlation(self, columns: IndexArray) -> float:
        """Return the highest of three correlations. Only columns unrelated to their names are low in all three."""
        rank_correlation = self.correlate_ranks(columns, columns)
        if math.isnan(rank_correlation):
            return rank_correlation
        variable_columns = columns[self.is_variable[columns]]
        return max(rank_correlation, self.correlate_values(columns), self.correlate_values(variable_columns))

    def compute_gains(self, source_genes: IndexArray) -> Float64Array:
        """Return each column's decrease in squared rank error if it is paired with `source_genes`, not its name."""
        observed_errors = (self.predicted_ranks - self.stage_ranks) ** 2
        corrected_errors = (self.predicted_ranks - self.stage_ranks[source_genes]) ** 2
        return (observed_errors - corrected_errors) * self.is_variable


def _compute_relative_ranks(values: Float64Array) -> Float64Array:
    return compute_average_ranks(values) / len(values)


@np.errstate(all="ignore")
def detect_gene_permutation(
    predicted_means: Float64Array, stage_means: Float64Array, is_variable: BoolArray, gene_names: Sequence[str]
) -> GenePermutation | None:
    """Return the best-fitting sort, reversal or shift, or else all columns if they do not correlate with the stage."""
    means = _PairedMeans(predicted_means, stage_means, is_variable)
    # In a panel sorted by expression, any adjacent gene fits well. Only the residuals from the local mean discriminate.
    residuals = _PairedMeans(_detrend_means(predicted_means), _detrend_means(stage_means), is_variable)
    if candidate := _select_best_candidate(residuals, gene_names):
        description, columns, source_genes = candidate
        observed = means.correlate_ranks(columns, columns)
        return GenePermutation(description, columns, observed, means.correlate_ranks(columns, source_genes[columns]))
    all_columns = np.arange(len(gene_names))
    if means.correlate_values(all_columns) >= thresholds.MIN_GENE_MEAN_CORRELATION:
        return None  # avoids the ranks, which are slow on a wide panel
    correlation = means.compute_max_correlation(all_columns)
    return (
        GenePermutation(None, all_columns, correlation) if correlation < thresholds.MIN_GENE_MEAN_CORRELATION else None
    )


def _detrend_means(means: Float64Array) -> Float64Array:
    """Return the square roots of `means` minus their moving average."""
    roots = np.sqrt(means.clip(0))
    window_length = 2 * _SMOOTHING_RADIUS + 1
    padded_roots = np.pad(roots, _SMOOTHING_RADIUS, "reflect")
    residuals: Float64Array = roots - np.convolve(padded_roots, np.ones(window_length) / window_length, "valid")
    return residuals


def _select_best_candidate(residuals: _PairedMeans, gene_names: Sequence[str]) -> _PermutationCandidate | None:
    """Return the significant candidate with the largest gain, if there is one."""
    best_candidate = None
    best_gain = 0.0
    for candidate in (*_list_order_candidates(tuple(gene_names)), *_iter_shift_candidates(residuals)):
        gain = residuals.compute_gains(candidate.source_genes)[candidate.column_indices].sum()
        if gain > best_gain and _is_significant(candidate, residuals):
            best_candidate = candidate
            best_gain = gain
    return best_candidate


def _is_significant(candidate: _PermutationCandidate, residuals: _PairedMeans) -> bool:
    """Test the increase in correlation (Fisher z). The best of many windows fits a shift by several standard errors."""
    columns = candidate.column_indices
    corrected = residuals.correlate_ranks(columns, candidate.source_genes[columns])
    observed = residuals.correlate_ranks(columns, columns)
    degrees_of_freedom = max(int(residuals.is_variable[columns].sum()) - 3, 0)
    # A window is selected for its low observed correlation, so a negative one is no evidence.
    fisher_gain = np.arctanh(min(corrected, 0.999)) - np.arctanh(np.clip(observed, 0, 0.999))
    z_score = fisher_gain * math.sqrt(degrees_of_freedom / 2)
    return bool(corrected > thresholds.MIN_GENE_MEAN_CORRELATION and z_score > thresholds.PERMUTATION_Z_SCORE)


@lru_cache(1)
def _list_order_candidates(gene_names: tuple[str, ...]) -> list[_PermutationCandidate]:
    """List the sorts by name, their inverses, and the reversal."""
    all_columns = np.arange(len(gene_names))
    sort_keys = {
        "sorted by name": gene_names,
        "sorted by name without regard to case": tuple(name.lower() for name in gene_names),
    }
    candidates = []
    for order_name, keys in sort_keys.items():
        order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
        columns = np.flatnonzero(order != all_columns)
        description = f"The columns are {order_name}, and the names are not"
        inverse_description = f"The columns were moved as if they had been {order_name}, which they were not"
        candidates.append(_PermutationCandidate(description, columns, order))
        candidates.append(_PermutationCandidate(inverse_description, columns, np.argsort(order)))
    description = "The columns are in reverse order, and the names are not"
    return [*candidates, _PermutationCandidate(description, all_columns, all_columns[::-1])]


def _find_peak_shifts(means: _PairedMeans) -> list[int]:
    """Return the shifts with the highest cross-correlation of the ranks, each in its shorter direction."""
    gene_count = len(means.is_variable)
    length = 1 << (2 * gene_count).bit_length()  # a length with a large prime factor is slow
    predicted_spectrum = np.fft.rfft((means.predicted_ranks - 0.5) * means.is_variable, length)
    products = np.fft.irfft(predicted_spectrum * np.fft.rfft(means.stage_ranks - 0.5, length).conj())
    circular_products = products[1:gene_count] + products[length - gene_count + 1 :]
    shifts = np.argsort(circular_products)[-_PEAK_COUNT:] + 1
    return [shift if 2 * shift <= gene_count else shift - gene_count for shift in shifts.tolist()]


def _iter_shift_candidates(means: _PairedMeans) -> Iterator[_PermutationCandidate]:
    for shift in dict.fromkeys([*_NEAR_SHIFTS, *_find_peak_shifts(means)]):
        source_genes = np.roll(np.arange(len(means.is_variable)), shift)
        direction = "before" if shift > 0 else "after"
        distance = {1: "one", 2: "two"}.get(abs(shift), f"{abs(shift):,}")
        description = f"The columns are off by {distance}, so that each holds the gene {distance} {direction} its name"
        yield _PermutationCandidate(description, _find_max_subarray(means.compute_gains(source_genes)), source_genes)


def _find_max_subarray(values: Float64Array) -> IndexArray:
    """Return the indices of the contiguous range of `values` with the largest sum."""
    prefix_sums = np.concatenate([[0], np.cumsum(values)])
    stop = int((prefix_sums - np.minimum.accumulate(prefix_sums)).argmax())
    return np.arange(int(prefix_sums[: stop + 1].argmin()), stop)
