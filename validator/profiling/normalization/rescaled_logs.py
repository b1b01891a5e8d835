"""Recognize logs that were scaled to a common sum. That sum alone would identify them as linear values."""

import numpy as np

from vecheck.arrays import Float32Array, Float64Array, compute_median
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.profiling import thresholds
from vecheck.profiling.matrix_scan import MatrixScan
from vecheck.profiling.normalization.matcher import ScaleEvidenceKind, ScaleMatch
from vecheck.profiling.normalization.patterns import PositiveEntries, estimate_storage_precision, has_log_ratios
from vecheck.profiling.normalization.scales import (
    LINEAR_OR_RESCALED_LOG_SCALE,
    LINEAR_SCALE,
    RESCALED_LOG_SCALE,
    ExpressionScale,
    compute_scale_stats,
)


def match_rescaled_logs(
    matrix: MatrixReader, scan: MatrixScan, read_options: ReadOptions, target_sum: float
) -> ScaleMatch | None:
    """Match all non-empty cells if their stored values have one sum and can be logs. Otherwise return None."""
    rows = scan.sanitized_sample
    sample_sums = rows.sum(axis=1, dtype=np.float64)
    sample_sums = sample_sums[sample_sums > 0]
    if not (len(sample_sums) and _are_close(sample_sums, common_sum := compute_median(sample_sums))):
        return None
    classification = _classify_values(rows, has_target_sum=_are_close(common_sum, target_sum))
    if classification is None:
        return None
    cell_indices = np.flatnonzero(scan.cell_totals)
    stats = compute_scale_stats(matrix, scan, read_options, [LINEAR_SCALE], thresholds.EXACT_TOTAL_TOLERANCE)
    if not _are_close(stats.totals_by_scale[LINEAR_SCALE][cell_indices], common_sum):
        return None
    scale, evidence_kind = classification
    return ScaleMatch(scale, cell_indices, evidence_kind, common_sum)


def _are_close(sums: Float64Array | float, expected_sum: float) -> bool:
    return bool(np.all(np.abs(sums / expected_sum - 1) < thresholds.TARGET_SUM_TOLERANCE))


def _classify_values(rows: Float32Array, *, has_target_sum: bool) -> tuple[ExpressionScale, ScaleEvidenceKind] | None:
    """Return the scale of `rows` and its evidence, or None if they are measured counts or have an unusual sum."""
    if has_log_ratios(rows, LINEAR_SCALE):
        return RESCALED_LOG_SCALE, "ratios-of-logs"
    entries = PositiveEntries(rows)
    if not (has_target_sum and len(entries.values)):
        return None
    if entries.has_integer_multiples(LINEAR_SCALE, estimate_storage_precision(rows)):
        return None
    if entries.compute_moment_ratio() < thresholds.MAX_LOG_MOMENT_RATIO:
        return RESCALED_LOG_SCALE, "even-values"
    return LINEAR_OR_RESCALED_LOG_SCALE, "near-one-total"
