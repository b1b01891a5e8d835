"""Diagnose the scale of a matrix: select candidate scales on a sample, then test them on all cells."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vecheck.arrays import Float32Array, Float64Array, IndexArray, compute_median
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.profiling import thresholds
from vecheck.profiling.gene_stats import GeneMoments
from vecheck.profiling.matrix_scan import DenseRowCollector, MatrixScan, zero_invalid_values
from vecheck.profiling.normalization.matcher import (
    ScaleMatch,
    ScaleMatcher,
    compute_log_total_ratios,
    compute_median_and_robust_std,
    is_total_out_of_range,
)
from vecheck.profiling.normalization.model_output import has_log_shift, has_size_factors
from vecheck.profiling.normalization.patterns import estimate_storage_precision, has_log_ratios
from vecheck.profiling.normalization.rescaled_logs import match_rescaled_logs
from vecheck.profiling.normalization.scales import (
    COUNT_SCALES,
    DOUBLE_LOG_SCALE,
    LINEAR_OR_RESCALED_LOG_SCALE,
    LINEAR_SCALE,
    LOG1P_SCALE,
    MAX_CELL_TOTAL,
    NORMALIZED_SCALES,
    RAW_COUNTS_SCALE,
    ExpressionScale,
    ScaleStats,
    compute_scale_stats,
)

type ModelOutputKind = Literal["log-shift", "expected-counts", "log-averages"]

_ALL_SCALES = (*COUNT_SCALES, *NORMALIZED_SCALES)
_MIN_DETECTION_RATE = 0.2  # the std of a rarer gene is imprecise, or is reduced by the usual clipping at 10


@dataclass(frozen=True, eq=False, repr=False)
class ScaleDiagnosis:
    """The scale of the non-empty cells of a matrix."""

    nonempty_cell_count: int
    median_total: float
    scale_matches: tuple[ScaleMatch, ...] = ()  # by descending cell count
    outlier_cell_indices: IndexArray | None = None  # cells far from the others that match no scale
    is_mixed: bool = False
    is_total_out_of_range: bool = False  # of the median total, unless averaging explains it
    model_output: ModelOutputKind | None = None  # the kind of model that explains a median total out of range
    is_binary: bool = False
    gene_std_quartiles: tuple[float, float] | None = None  # set only if the common genes have a std near 1
    is_invertible: bool = False

    @property
    def has_expected_scale(self) -> bool:
        """Whether nothing indicates a scale other than the contract's."""
        return not (
            self.scale_matches
            or self.is_mixed
            or self.is_total_out_of_range
            or self.is_binary
            or self.gene_std_quartiles
        )


@np.errstate(all="ignore")
def diagnose_scale(
    matrix: MatrixReader,
    scan: MatrixScan,
    read_options: ReadOptions,
    target_sum: float,
    get_gene_moments: Callable[[], GeneMoments],
    *,
    has_cell_variation: bool,
) -> ScaleDiagnosis | None:
    """Identify the scale of `matrix`. Return None if it is empty, centered or mostly non-finite.

    Equal totals are evidence only with `has_cell_variation`, because duplicate cells always have them.
    """
    totals = scan.cell_totals[scan.cell_totals > 0]
    if not len(totals) or scan.is_centered or 2 * scan.nonfinite.count > scan.nonzero_count:
        return None
    diagnosis = ScaleDiagnosis(len(totals), compute_median(totals))
    if scan.has_cell_totals(target_sum):
        if has_log_ratios(scan.sanitized_sample, LOG1P_SCALE):
            match = ScaleMatch(DOUBLE_LOG_SCALE, np.flatnonzero(scan.cell_totals), "ratios-of-logs")
            return replace(diagnosis, scale_matches=(match,))
        return diagnosis
    if scan.max_value == 1:  # binary values, or genes scaled to [0, 1]
        positive_count = scan.nonzero_count - scan.negative.count - scan.nonfinite.count
        return replace(diagnosis, is_total_out_of_range=True, is_binary=scan.positive_sum == positive_count)
    if has_cell_variation and (rescaled_match := match_rescaled_logs(matrix, scan, read_options, target_sum)):
        return replace(diagnosis, scale_matches=(rescaled_match,))
    matcher = _match_all_cells(matrix, scan, read_options, target_sum, has_cell_variation=has_cell_variation)
    has_exact_match = any(match.is_exact for match in matcher.matches)
    log_ratio = math.log(diagnosis.median_total / target_sum)
    if not has_exact_match and (quartiles := _detect_unit_variance(scan, get_gene_moments)):
        return replace(diagnosis, gene_std_quartiles=quartiles, is_total_out_of_range=is_total_out_of_range(log_ratio))
    diagnosis = _add_scale_matches(diagnosis, matcher, scan, target_sum, get_gene_moments)
    if not (has_exact_match or diagnosis.has_expected_scale) and has_log_shift(scan.sanitized_sample):
        return _diagnose_log_shift(diagnosis, log_ratio)
    if is_total_out_of_range(log_ratio) and not diagnosis.is_mixed:
        return _explain_low_total(diagnosis, matcher, scan)
    return diagnosis


def _diagnose_log_shift(diagnosis: ScaleDiagnosis, log_ratio: float) -> ScaleDiagnosis:
    """Drop the approximate matches and the outliers, which a proven shift refutes. Only a high total is a defect."""
    is_out_of_range = is_total_out_of_range(log_ratio)
    return ScaleDiagnosis(
        diagnosis.nonempty_cell_count,
        diagnosis.median_total,
        is_total_out_of_range=is_out_of_range and log_ratio > 0,
        model_output="log-shift" if is_out_of_range else None,
    )


def _explain_low_total(diagnosis: ScaleDiagnosis, matcher: ScaleMatcher, scan: MatrixScan) -> ScaleDiagnosis:
    """Distinguish the two kinds of smooth output with a low total: a count model's means, and averages of logs."""
    nonempty_mask = scan.cell_totals > 0
    scales = {match.scale for match in diagnosis.scale_matches}
    if scales - {LOG1P_SCALE} or not matcher.can_be_log_averages(nonempty_mask):
        return diagnosis
    is_dense = scan.nonzero_count > thresholds.MIN_EXPECTED_COUNT_DENSITY * scan.size
    if (scales and is_dense) or has_size_factors(matcher.get_sampled_rows(nonempty_mask)):
        return replace(diagnosis, model_output="expected-counts")
    return diagnosis if scales else replace(diagnosis, model_output="log-averages", is_total_out_of_range=False)


def _match_all_cells(
    matrix: MatrixReader, scan: MatrixScan, read_options: ReadOptions, target_sum: float, *, has_cell_variation: bool
) -> ScaleMatcher:
    outliers = DenseRowCollector(matrix.shape, _sample_outlier_cells(scan, target_sum))
    rows = scan.sanitized_sample
    cell_indices = np.concatenate([scan.sample.cell_indices, outliers.cell_indices])
    if len(outliers.cell_indices):
        read_options.accumulate_blocks(matrix, lambda: outliers, outliers.cell_mask)
        rows = np.concatenate([rows, zero_invalid_values(outliers.rows)])
    precision = estimate_storage_precision(rows)
    sample_stats = ScaleStats.from_rows(rows, scan.cell_totals[cell_indices], _ALL_SCALES, precision)
    scales = _select_candidate_scales(
        sample_stats, rows, len(scan.sample.cell_indices), target_sum, has_cell_variation=has_cell_variation
    )
    stats = compute_scale_stats(matrix, scan, read_options, scales, precision)
    return _run_matcher(stats, rows, cell_indices, target_sum, has_cell_variation=has_cell_variation)


def _sample_outlier_cells(scan: MatrixScan, target_sum: float) -> IndexArray:
    """Sample the cells with outlying totals evenly by rank, so that a small group on a wrong scale is represented."""
    nonempty_indices = np.flatnonzero(scan.cell_totals > 0)
    log_ratios = compute_log_total_ratios(scan.cell_totals[nonempty_indices], target_sum)
    median, robust_std = compute_median_and_robust_std(log_ratios)
    min_distance = max(thresholds.OUTLIER_ROBUST_Z_SCORE * robust_std, thresholds.TARGET_SUM_TOLERANCE)
    outliers = np.flatnonzero(np.abs(log_ratios - median) > min_distance)
    sorted_outliers = nonempty_indices[outliers[np.argsort(log_ratios[outliers].astype(np.float32), kind="stable")]]
    sample_size = min(len(outliers), len(scan.sample.cell_indices))
    selected = sorted_outliers[np.linspace(0, len(outliers) - 1, sample_size).round().astype(np.intp)]
    return np.array(sorted(set(selected.tolist()).difference(scan.sample.cell_indices.tolist())), np.intp)


def _select_candidate_scales(
    sample_stats: ScaleStats, rows: Float32Array, outlier_start: int, target_sum: float, *, has_cell_variation: bool
) -> list[ExpressionScale]:
    """Return the scales that justify a second pass.

    `rows[outlier_start:]` are outliers. They may be too few for a match, so one row that fits a scale selects it.
    """
    matcher = _run_matcher(sample_stats, rows, np.arange(len(rows)), target_sum, has_cell_variation=has_cell_variation)
    scales = {
        LINEAR_SCALE if match.scale is LINEAR_OR_RESCALED_LOG_SCALE else match.scale
        for match in matcher.matches
        if match.evidence_kind not in ("multiples", "near-whole-numbers")
    }
    if RAW_COUNTS_SCALE not in scales:
        scales |= {scale for scale in COUNT_SCALES if sample_stats.find_integer_cells(scale)[outlier_start:].any()}
    for scale, totals in sample_stats.totals_by_scale.items():
        log_ratios = compute_log_total_ratios(totals[outlier_start:], target_sum)
        if (np.abs(log_ratios) < thresholds.NOISY_TOTAL_TOLERANCE).any():
            scales.add(scale)
    return [scale for scale in _ALL_SCALES if scale in scales and scale is not LOG1P_SCALE]


def _run_matcher(
    stats: ScaleStats, rows: Float32Array, cell_indices: IndexArray, target_sum: float, *, has_cell_variation: bool
) -> ScaleMatcher:
    matcher = ScaleMatcher(stats, rows, cell_indices, target_sum)
    matcher.match_exact_scales(has_cell_variation=has_cell_variation)
    matcher.match_integer_multiples()
    matcher.match_approximate_scales(has_cell_variation=has_cell_variation)
    return matcher


def _detect_unit_variance(scan: MatrixScan, get_gene_moments: Callable[[], GeneMoments]) -> tuple[float, float] | None:
    """Return the lower and upper quartiles of the std of the common genes, or None unless it is near 1."""
    rows = scan.sanitized_sample
    is_common = np.count_nonzero(rows, axis=0) >= _MIN_DETECTION_RATE * len(rows)
    sample_variances = rows[:, is_common].var(axis=0, dtype=np.float64)
    sample_tolerance = thresholds.UNIT_STD_TOLERANCE + 1.5 * len(rows) ** -0.5
    if not (scan.is_finite_nonnegative and _has_unit_std(sample_variances, sample_tolerance)):
        return None
    moments = get_gene_moments()
    variances = np.sort(moments.variances[moments.detection_rates >= _MIN_DETECTION_RATE])
    if not _has_unit_std(variances, thresholds.UNIT_STD_TOLERANCE):
        return None
    return math.sqrt(variances[len(variances) // 4]), math.sqrt(variances[3 * len(variances) // 4])


def _has_unit_std(variances: Float64Array, tolerance: float) -> bool:
    has_enough_genes = len(variances) >= thresholds.MIN_SIGNIFICANT_COUNT
    return has_enough_genes and compute_median(np.abs(np.log(variances))) / 2 < tolerance


def _add_scale_matches(
    diagnosis: ScaleDiagnosis,
    matcher: ScaleMatcher,
    scan: MatrixScan,
    target_sum: float,
    get_gene_moments: Callable[[], GeneMoments],
) -> ScaleDiagnosis:
    matches = [_downgrade_ambiguous_counts(match, scan, target_sum) for match in matcher.matches]
    matches.sort(key=lambda match: -len(match.cell_indices))
    outliers = np.flatnonzero(matcher.outlier_mask)
    has_extreme_total = scan.cell_totals > MAX_CELL_TOTAL
    if scan.extreme.count <= 2 * has_extreme_total.sum():  # one or two values per cell are divergence, not a scale
        outliers = outliers[~has_extreme_total[outliers]]
        matches = [match for match in matches if match.is_exact or not has_extreme_total[match.cell_indices].all()]
    unmatched_count = diagnosis.nonempty_cell_count - sum(len(match.cell_indices) for match in matches)
    unexplained_count = int((matcher.unexplained_mask & matcher.out_of_range_mask).sum())
    is_out_of_range = is_total_out_of_range(math.log(diagnosis.median_total / target_sum))
    is_single_scale = len(matches) == 1 and unmatched_count == unexplained_count < len(matches[0].cell_indices)
    is_fully_explained = bool(matches) and not unexplained_count
    return replace(
        diagnosis,
        scale_matches=tuple(matches),
        outlier_cell_indices=outliers if len(outliers) else None,
        is_mixed=bool(len(outliers) or (matches and not is_single_scale)),
        is_total_out_of_range=is_out_of_range,
        is_invertible=is_fully_explained and all(_is_invertible(match, scan, get_gene_moments) for match in matches),
    )


def _downgrade_ambiguous_counts(match: ScaleMatch, scan: MatrixScan, target_sum: float) -> ScaleMatch:
    """Make a match of raw counts approximate if the integers could have another origin.

    Correct log values cast to an integer dtype are integers too. So are ranks and bins, whose row maxima are equal.
    """
    if match.scale is not RAW_COUNTS_SCALE:
        return match
    log_ratio = math.log(compute_median(scan.cell_totals[match.cell_indices]) / target_sum)
    can_be_logs = not is_total_out_of_range(log_ratio) and scan.max_value <= math.log1p(target_sum) + 1
    can_be_bins = (
        scan.max_value > thresholds.MIN_SIGNIFICANT_COUNT
        and np.mean(scan.sample.rows.max(axis=1) == scan.max_value) > 0.5
    )
    return match._replace(evidence_kind="near-whole-numbers") if can_be_logs or can_be_bins else match


def _is_invertible(match: ScaleMatch, scan: MatrixScan, get_gene_moments: Callable[[], GeneMoments]) -> bool:
    """Return whether the evidence is sufficient to renormalize the cells of `match`.

    Integer multiples identify the transform but not the total, which zeroed genes lower just as panel subsetting does.
    """
    if match.evidence_kind == "multiples":
        return scan.is_finite_nonnegative and bool(get_gene_moments().detection_rates.all())
    return match.is_exact
