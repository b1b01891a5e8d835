"""Assign each cell to the scale that explains it, first by exact evidence and then by approximate evidence."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from vecheck.arrays import BoolArray, Float32Array, Float64Array, IndexArray, compute_median
from vecheck.profiling import thresholds
from vecheck.profiling.normalization.model_output import has_constrained_totals
from vecheck.profiling.normalization.patterns import PositiveEntries
from vecheck.profiling.normalization.scales import (
    COUNT_SCALES,
    LINEAR_OR_RESCALED_LOG_SCALE,
    LINEAR_SCALE,
    LOG1P_SCALE,
    MAX_CELL_TOTAL,
    NORMALIZED_SCALES,
    RAW_COUNTS_SCALE,
    ExpressionScale,
    ScaleStats,
)

type ScaleEvidenceKind = Literal[
    "whole-numbers", "one-total", "multiples", "near-whole-numbers", "near-one-total", "ratios-of-logs", "even-values"
]

_EXACT_EVIDENCE_KINDS: tuple[ScaleEvidenceKind, ...] = ("whole-numbers", "one-total", "multiples")
_CPM_TARGET_SUM = 1e6
_MAX_RATIO_TOLERANCE = 1e-3  # with a larger tolerance, a few distinct values are multiples under some scale by chance


class ScaleMatch(NamedTuple):
    """A group of cells that are on one wrong scale."""

    scale: ExpressionScale
    cell_indices: IndexArray
    evidence_kind: ScaleEvidenceKind
    median_total: float = math.nan  # after the inverse transform; set only if a common total is the evidence

    @property
    def is_exact(self) -> bool:
        """Whether the evidence is exact up to the storage precision."""
        return self.evidence_kind in _EXACT_EVIDENCE_KINDS


def compute_log_total_ratios(cell_totals: Float64Array, target_sum: float) -> Float64Array:
    """Return log(`cell_totals` / `target_sum`), clipped so that it is finite."""
    log_ratios: Float64Array = np.log(cell_totals.clip(1e-30, 1e300) / target_sum)
    return log_ratios


def compute_median_and_robust_std(values: Float64Array) -> tuple[float, float]:
    """Return the median, and the standard deviation estimated from the median absolute deviation."""
    median = compute_median(values)
    return median, 1.4826 * compute_median(np.abs(values - median))


def is_total_out_of_range(log_ratio: float) -> bool:
    """Return whether a total with this log ratio differs from the target sum by more than `MAX_TOTAL_FOLD_CHANGE`."""
    return abs(log_ratio) > math.log(thresholds.MAX_TOTAL_FOLD_CHANGE)


class ScaleMatcher:
    """Matches the cells of `scale_stats` to scales. `rows` has the values of the cells at `row_cell_indices`.

    Attributes:
        matches: The groups of cells that are on a wrong scale.
        unexplained_mask: The non-empty cells that are neither matched nor exactly normalized to `target_sum`.
        outlier_mask: The cells whose totals are far from the others, and that match no scale.
    """

    def __init__(
        self, scale_stats: ScaleStats, rows: Float32Array, row_cell_indices: IndexArray, target_sum: float
    ) -> None:
        self._stats = scale_stats
        self._rows = rows
        self._row_cell_indices = row_cell_indices
        self._target_sum = target_sum
        self._log_ratios_by_scale = {
            scale: compute_log_total_ratios(totals, target_sum) for scale, totals in scale_stats.totals_by_scale.items()
        }
        self.log_total_ratios = self._log_ratios_by_scale[LOG1P_SCALE]
        self.out_of_range_mask = np.abs(self.log_total_ratios) > math.log(thresholds.MAX_TOTAL_FOLD_CHANGE)
        self._nonempty_mask = scale_stats.totals_by_scale[LOG1P_SCALE] > 0
        self.unexplained_mask = self._nonempty_mask.copy()
        self._unmatched_mask = self._nonempty_mask.copy()  # the unexplained cells and the correctly normalized cells
        self.matches: list[ScaleMatch] = []
        self.outlier_mask = np.zeros_like(self.unexplained_mask)

    def get_positive_entries(self, cell_mask: BoolArray) -> PositiveEntries | None:
        """Return the entries of the sampled rows in `cell_mask`, or None if it contains no sampled row."""
        rows = self.get_sampled_rows(cell_mask)
        return PositiveEntries(rows) if len(rows) else None

    def get_sampled_rows(self, cell_mask: BoolArray) -> Float32Array:
        """Return the sampled rows of the cells in `cell_mask`."""
        return self._rows[cell_mask[self._row_cell_indices]]

    def _is_majority(self, cell_mask: BoolArray) -> bool:
        return 2 * int(cell_mask.sum()) > int(self._nonempty_mask.sum())

    def _add_match(self, scale: ExpressionScale, cell_mask: BoolArray, evidence_kind: ScaleEvidenceKind) -> None:
        has_common_total = evidence_kind in ("one-total", "near-one-total")
        median_total = compute_median(self._stats.totals_by_scale[scale][cell_mask]) if has_common_total else math.nan
        if scale is LINEAR_SCALE and evidence_kind == "one-total" and not self._has_count_multiples(cell_mask):
            scale, evidence_kind = LINEAR_OR_RESCALED_LOG_SCALE, "near-one-total"
        self.matches.append(ScaleMatch(scale, np.flatnonzero(cell_mask), evidence_kind, median_total))
        self.unexplained_mask &= ~cell_mask
        self._unmatched_mask &= ~cell_mask

    def _has_count_multiples(self, cell_mask: BoolArray) -> bool:
        """Return whether the stored values are scaled counts. A common sum alone also fits logs that were rescaled."""
        entries = self.get_positive_entries(cell_mask)
        return entries is not None and entries.has_integer_multiples(LINEAR_SCALE, self._stats.precision)

    def match_exact_scales(self, *, has_cell_variation: bool) -> None:
        """Match by exact evidence. The largest group goes first, to absorb cells that fit a second scale by chance."""
        while self.unexplained_mask.any():
            correct_mask = self.unexplained_mask & (np.abs(self.log_total_ratios) < self._stats.precision)
            candidates = self._iter_exact_candidates(has_cell_variation=has_cell_variation)
            largest = max(candidates, key=lambda candidate: candidate[1].sum(), default=None)
            if largest and largest[1].sum() > correct_mask.sum():
                self._add_match(*largest)
            elif correct_mask.any():
                self.unexplained_mask &= ~correct_mask
            else:
                return

    def _iter_exact_candidates(
        self, *, has_cell_variation: bool
    ) -> Iterator[tuple[ExpressionScale, BoolArray, ScaleEvidenceKind]]:
        for scale, integer_counts in self._stats.integer_counts.items():
            cell_mask = self._filter_significant(self.unexplained_mask & self._stats.find_integer_cells(scale))
            if integer_counts[cell_mask].sum() >= thresholds.MIN_SIGNIFICANT_COUNT:
                yield scale, cell_mask, "whole-numbers"
        for scale in self._log_ratios_by_scale:
            for log_ratio in self._iter_candidate_log_ratios(scale, has_cell_variation=has_cell_variation):
                cell_mask = self._filter_significant(self._find_cells_with_total(scale, log_ratio))
                if cell_mask.any() and not self._is_contradicted(scale, cell_mask):
                    yield scale, cell_mask, "one-total"

    def _filter_significant(self, cell_mask: BoolArray) -> BoolArray:
        """Return `cell_mask`, or an empty mask if it is a minority whose totals are not separated from the others."""
        other_mask = self._unmatched_mask & ~cell_mask
        if not cell_mask.any() or not other_mask.any() or self._is_majority(cell_mask):
            return cell_mask
        median, robust_std = compute_median_and_robust_std(self.log_total_ratios[other_mask])
        min_distance = max(thresholds.OUTLIER_ROBUST_Z_SCORE * robust_std, thresholds.NOISY_TOTAL_TOLERANCE)
        separated_mask = cell_mask & (np.abs(self.log_total_ratios - median) > min_distance)
        return cell_mask if 2 * separated_mask.sum() > cell_mask.sum() else np.zeros_like(cell_mask)

    def _iter_candidate_log_ratios(self, scale: ExpressionScale, *, has_cell_variation: bool) -> Iterator[float]:
        """Yield the log ratios of the target sum and of the modal total.

        The modal total requires `has_cell_variation`, because duplicate cells have equal totals under every scale.
        """
        if scale is not LOG1P_SCALE:
            yield 0.0
        cell_mask = self.unexplained_mask & (self._stats.totals_by_scale[scale] < MAX_CELL_TOTAL)
        log_ratios = np.sort(self._log_ratios_by_scale[scale][cell_mask])
        if not len(log_ratios):
            return
        window_sizes = log_ratios.searchsorted(log_ratios + 2 * self._stats.precision) - np.arange(len(log_ratios))
        start = int(window_sizes.argmax())
        modal_window = log_ratios[start : start + window_sizes[start]]
        mode = compute_median(modal_window)
        if (
            has_cell_variation
            and abs(mode) > thresholds.TARGET_SUM_TOLERANCE
            and len(set(modal_window.tolist())) >= thresholds.MIN_AGREEING_CELLS
        ):
            yield mode

    def _find_cells_with_total(self, scale: ExpressionScale, log_ratio: float) -> BoolArray:
        """Return the cells at `log_ratio`, or an empty mask if they are only a slice of a wider distribution."""
        distances = np.abs(self._log_ratios_by_scale[scale] - log_ratio)
        exact_mask = self.unexplained_mask & (distances < self._stats.precision)
        approximate_mask = self.unexplained_mask & (distances < thresholds.NOISY_TOTAL_TOLERANCE)
        return exact_mask if 2 * exact_mask.sum() > approximate_mask.sum() else np.zeros_like(exact_mask)

    def _is_contradicted(self, scale: ExpressionScale, cell_mask: BoolArray) -> bool:
        """Return whether the cells are measured, but the inverse of `scale` does not recover their counts.

        Totals are also equal after an offset of every value, or after normalization of log values.
        """
        entries = self.get_positive_entries(cell_mask)
        if entries is None or not entries.has_single_counts():
            return False
        return not entries.has_integer_multiples(scale, self._stats.precision)

    def match_integer_multiples(self) -> None:
        """Match measured cells whose totals differ, as after size-factor normalization or subsetting to the panel."""
        if self.matches or not np.array_equal(self.unexplained_mask, self._nonempty_mask):
            return
        entries = self.get_positive_entries(self.unexplained_mask)
        if entries is None:
            return
        precision = min(self._stats.precision, _MAX_RATIO_TOLERANCE)
        scale = next((scale for scale in NORMALIZED_SCALES if entries.has_integer_multiples(scale, precision)), None)
        is_expected_scale = scale is LOG1P_SCALE and not is_total_out_of_range(
            compute_median(self.log_total_ratios[self.unexplained_mask])
        )
        if scale and not is_expected_scale and not self._find_outlier_groups():
            self._add_match(scale, self.unexplained_mask.copy(), "multiples")

    def match_approximate_scales(self, *, has_cell_variation: bool) -> None:
        """Match by approximate evidence, which can survive model noise that destroys the exact evidence."""
        correct_count = (self._unmatched_mask & ~self.unexplained_mask).sum()
        if correct_count < thresholds.MIN_SIGNIFICANT_COUNT:  # a few cells have the target sum by chance
            self.unexplained_mask = self._unmatched_mask.copy()
        if self._is_majority(self.unexplained_mask) and self._match_noisy_counts(self.unexplained_mask.copy()):
            return
        outlier_groups = self._find_outlier_groups()
        for cell_mask in outlier_groups:
            if not (
                self._match_noisy_counts(cell_mask)
                or self._match_noisy_total(cell_mask, has_cell_variation=False)
                or self.can_be_log_averages(cell_mask)
            ):
                self.outlier_mask |= cell_mask
        if not outlier_groups and self._is_majority(self.unexplained_mask):
            self._match_noisy_total(self.unexplained_mask.copy(), has_cell_variation=has_cell_variation)

    def _find_outlier_groups(self) -> list[BoolArray]:
        """Return the groups above and below the valid range of totals, if a quarter of the cells are within it."""
        in_range_mask = self._unmatched_mask & ~self.out_of_range_mask
        if 4 * in_range_mask.sum() < max(int(self._unmatched_mask.sum()), 1):
            return []
        median, robust_std = compute_median_and_robust_std(self.log_total_ratios[in_range_mask])
        separated_mask = np.abs(self.log_total_ratios - median) > thresholds.OUTLIER_ROBUST_Z_SCORE * robust_std
        outlier_mask = self.unexplained_mask & self.out_of_range_mask & separated_mask
        min_size = max(
            thresholds.MIN_SIGNIFICANT_COUNT, thresholds.MIN_OUTLIER_GROUP_FRACTION * self._nonempty_mask.sum()
        )
        groups = (outlier_mask & (self.log_total_ratios > 0), outlier_mask & (self.log_total_ratios < 0))
        return [cell_mask for cell_mask in groups if cell_mask.sum() >= min_size]

    def can_be_log_averages(self, cell_mask: BoolArray) -> bool:
        """Return whether averaging in log space explains the low totals of the cells in `cell_mask`."""
        entries = self.get_positive_entries(cell_mask)
        if (
            entries is None
            or compute_median(self.log_total_ratios[cell_mask]) > 0
            or entries.has_integer_multiples(LOG1P_SCALE, self._stats.precision)
        ):
            return False
        return (
            compute_median(self.log_total_ratios[self._nonempty_mask]) > math.log(thresholds.MIN_AVERAGED_TOTAL_RATIO)
            and entries.has_averaging_pattern()
        )

    def _match_noisy_counts(self, cell_mask: BoolArray) -> bool:
        """Match the cells to a count scale that gives near-integers, and return whether there is one."""
        log_ratios = self.log_total_ratios[cell_mask]
        median, robust_std = compute_median_and_robust_std(log_ratios)
        entries = self.get_positive_entries(cell_mask)
        if entries is None or not (is_total_out_of_range(median) or robust_std > thresholds.NOISY_TOTAL_TOLERANCE):
            return False
        scale = next(filter(entries.has_near_integer_counts, COUNT_SCALES), None)
        # A single count in one of five averaged cells is also about 1, but no average exceeds the target sum.
        if scale is None or (
            scale is RAW_COUNTS_SCALE and log_ratios.max() < 0 and self.can_be_log_averages(cell_mask)
        ):
            return False
        self._add_match(scale, cell_mask, "near-whole-numbers")
        return True

    def _match_noisy_total(self, cell_mask: BoolArray, *, has_cell_variation: bool) -> bool:
        """Match the cells to a scale that gives nearly equal totals, and return whether there is one."""
        median, robust_std = compute_median_and_robust_std(self.log_total_ratios[cell_mask])
        if not is_total_out_of_range(median):
            return False
        max_std = thresholds.NOISY_TOTAL_TOLERANCE
        if median > 0 or self.can_be_log_averages(cell_mask):
            # An inverse can take shifted or averaged logs to the target sum by chance, but hardly reduces their spread.
            max_std = min(robust_std / thresholds.MIN_TOTAL_SPREAD_REDUCTION, max_std)
        std_by_scale = self._find_scales_with_standard_total(cell_mask)
        scales = [scale for scale, std in std_by_scale.items() if std < max_std and len(std_by_scale) == 1]
        has_common_total = (
            has_cell_variation
            and robust_std < thresholds.MAX_COMMON_TOTAL_SPREAD
            and median < math.log(MAX_CELL_TOTAL / self._target_sum)
            and has_constrained_totals(self.get_sampled_rows(cell_mask))
        )
        if not (scales or has_common_total):
            return False
        matched_mask = cell_mask & (np.abs(self.log_total_ratios) > thresholds.NOISY_TOTAL_TOLERANCE)
        self._add_match(scales[0] if scales else LOG1P_SCALE, matched_mask, "near-one-total")
        return True

    def _find_scales_with_standard_total(self, cell_mask: BoolArray) -> dict[ExpressionScale, float]:
        """Return the scales that give totals near the target sum or 1e6, with the robust std of their log ratios.

        Noise biases the median by less than that std, so the std is added to the tolerance.
        """
        standard_log_ratios = (0, math.log(_CPM_TARGET_SUM / self._target_sum))
        std_by_scale = {}
        for scale, log_ratios in self._log_ratios_by_scale.items():
            median, robust_std = compute_median_and_robust_std(log_ratios[cell_mask])
            tolerance = thresholds.TARGET_SUM_TOLERANCE + robust_std
            is_standard = any(abs(median - log_ratio) < tolerance for log_ratio in standard_log_ratios)
            if scale is not LOG1P_SCALE and is_standard and not is_total_out_of_range(robust_std):
                std_by_scale[scale] = robust_std
        return std_by_scale
