"""The checks that compare a prediction with the target or the reference, which may both be secret.

`Scorer` and the workers of `intake` share them, so that a contract's severities have the same effect in both.
"""

import numpy as np

from vecheck.arrays import IndexArray, sample_stratified_rows
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.groups import GroupRows, read_group_rows
from vecheck.pipeline.sources import GroundTruth, ValidatedSource
from vecheck.pipeline.stage_summaries import get_source_summary, get_unusable_reason, open_panel_reader
from vecheck.pipeline.validate import ValidationResult, revalidate_against_stages
from vecheck.profiling import thresholds
from vecheck.profiling.stage_comparison.summary import StageSummary
from vecheck.schemas import Report
from vecheck.scoring.dataset import CellDataset, extract_dense_submatrix
from vecheck.scoring.metrics.summaries import compute_gene_variances
from vecheck.scoring.near_duplicates import NearDuplicateDetector

# Gene and cell counts of the leak detector's samples.
_FAST_SAMPLE_SHAPE = (250, 60)  # distinguishes a leaked fraction of 0.2 from 0, in a few milliseconds
_PRECISE_SAMPLE_SHAPE = (500, 400)  # accurate to about 0.05
# Each group is scored by itself, so one leaked group wins its points while the pooled fraction stays low. Even if 15%
# of a valid group's cells matched, half of a sample of 20 would do so with a probability under 0.0003.
_GROUP_SAMPLE_SIZE = 30
_MIN_GROUP_SIZE = 20
_MIN_LEAKED_GROUP_FRACTION = 0.5


class TargetLeakDetector:
    """Finds near-duplicates of the target's cells, over the most variable genes of `target_sample`."""

    def __init__(self, target: ValidatedSource, target_sample: CellDataset, *, is_precise: bool) -> None:
        gene_count, self._sample_size = _PRECISE_SAMPLE_SHAPE if is_precise else _FAST_SAMPLE_SHAPE
        self._gene_indices = np.sort(np.argsort(-compute_gene_variances(target_sample), kind="stable")[:gene_count])
        with open_panel_reader(target, ReadOptions(thread_count=1)) as reader:
            self._detector = NearDuplicateDetector(reader.read_genes(self._gene_indices))

    def estimate_leaked_fraction(self, cells: CellDataset, group_rows: GroupRows) -> float:
        """Return the fraction of near-duplicates among all `cells`, or within a group if it is high and higher."""
        fraction = self._estimate_fraction(cells, np.arange(len(cells)), self._sample_size)
        group_fractions = [
            self._estimate_fraction(cells, rows, _GROUP_SAMPLE_SIZE)
            for rows in group_rows.values()
            if _MIN_GROUP_SIZE <= len(rows) < len(cells)
        ]
        return max([fraction, *(value for value in group_fractions if value >= _MIN_LEAKED_GROUP_FRACTION)])

    def _estimate_fraction(self, cells: CellDataset, rows: IndexArray, sample_size: int) -> float:
        sampled_rows = rows[sample_stratified_rows(len(rows), sample_size)]
        values = extract_dense_submatrix(cells.values, sampled_rows, self._gene_indices)
        return float(self._detector.find_duplicates(values).mean())


def summarize_reference(reference: ValidatedSource) -> list[StageSummary]:
    """Return the summary of `reference` in a list, which is empty if it is unsuitable for a comparison."""
    return [] if get_unusable_reason(reference) else [get_source_summary(reference)]


def add_target_leak_finding(validation_result: ValidationResult, leaked_fraction: float | None) -> ValidationResult:
    """Record `leaked_fraction` in the profile and run the rules again, unless it is None or below the threshold."""
    if leaked_fraction is None or leaked_fraction < thresholds.MAX_TARGET_CELL_FRACTION:
        return validation_result
    profile = validation_result.file_profile
    profile = profile._replace(overlap=profile.overlap._replace(target_cell_fraction=leaked_fraction))
    return validation_result.replace_profile(profile)


def compare_with_ground_truth(
    validation_result: ValidationResult, ground_truth: GroundTruth, prediction: CellDataset, target: CellDataset
) -> Report:
    """Run all private checks on one prediction. `prediction` and `target` are the loaded cells."""
    leak_detector = TargetLeakDetector(ground_truth.target, target, is_precise=True)
    compared_result = revalidate_against_stages(validation_result, summarize_reference(ground_truth.reference))
    leaked_fraction = leak_detector.estimate_leaked_fraction(prediction, read_group_rows(validation_result) or {})
    return add_target_leak_finding(compared_result, leaked_fraction).report
