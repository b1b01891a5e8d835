"""The tests of `released-cells` that depend on the row order. They find a defect in one shard or in each batch."""

from typing import TYPE_CHECKING

from vecheck.arrays import IndexArray
from vecheck.profiling import thresholds
from vecheck.profiling.profile import FileProfile
from vecheck.rules.registry import Violation, take_examples
from vecheck.rules.stage_registry import StageDeviation

if TYPE_CHECKING:  # only a check with a released stage may load this module
    from vecheck.profiling.stage_comparison.comparison import StageComparison

_BATCH_REMEDY = (
    "Look for noise, a mask or a statistic that is computed once for each batch and not for each cell. "
    "Shuffling the rows would only hide it."
)


def check_row_order(comparison: StageComparison, profile: FileProfile) -> StageDeviation | None:
    """Return the deviation of the first test that fails."""
    return (
        _check_silent_range(comparison, profile)
        or _check_unstructured_range(comparison, profile)
        or _check_serial_correlation(comparison)
    )


def _build_range_violation(message: str, rows: IndexArray, profile: FileProfile) -> Violation:
    return Violation("/X", message, count=len(rows), examples=take_examples(map(profile.obs.get_name, rows)))


def _check_silent_range(comparison: StageComparison, profile: FileProfile) -> StageDeviation | None:
    silent_range = comparison.silent_range
    if silent_range.excess_fraction < thresholds.MAX_SILENT_RANGE_FRACTION:
        return None
    rows = comparison.sampled_cell_indices[silent_range.rows]
    message = (
        f"Of {silent_range.tested_count:,} genes that are common in the other cells and in {comparison.stage.name}, "
        f"{silent_range.silent_count:,} are zero in every sampled cell from row {rows[0]:,} to row {rows[-1]:,}."
    )
    return StageDeviation(silent_range.excess_fraction, _build_range_violation(message, rows, profile))


def _check_unstructured_range(comparison: StageComparison, profile: FileProfile) -> StageDeviation | None:
    ratio = comparison.unstructured_range.covariance_ratio
    if not (comparison.has_informative_cells and ratio < thresholds.MIN_RANGE_COVARIANCE_RATIO):
        return None
    rows = comparison.sampled_cell_indices[comparison.cells.is_distinct][comparison.unstructured_range.rows]
    message = (
        f"From row {rows[0]:,} to row {rows[-1]:,}, the genes have at most {max(ratio, 0.01):.0%} of the covariance "
        "that they have in a typical range of rows. Those cells resemble the mean of all cells, and no cell type."
    )
    return StageDeviation(-ratio, _build_range_violation(message, rows, profile))


def _check_serial_correlation(comparison: StageComparison) -> StageDeviation | None:
    correlation = comparison.serial_correlation
    stage_correlation = max(comparison.stage.serial_correlation, 0.0)
    if not correlation > thresholds.MAX_SERIAL_CORRELATION + stage_correlation:
        return None
    message = (
        f"Apart from cell type and depth, a typical gene correlates at {correlation:.2f} between nearby rows, "
        f"against {stage_correlation:.2f} in {comparison.stage.name}."
    )
    return StageDeviation(correlation, Violation("/X", message, _BATCH_REMEDY))
