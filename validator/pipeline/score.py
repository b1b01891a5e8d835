"""Score validated predictions against a target and a reference.

`PreparedGroundTruth` is the entry point. Its constructor does all the work that is independent of a prediction:

1. Match the groups of the target and of the reference (`pipeline.groups`). By default, all cells are one.
2. Sample the rows of each group for each seed, and load each stage in one pass (`pipeline.samples`).
3. Create a `GroupScorer` per group, with the anchors of each seed. Unusable seeds, metrics and groups are dropped.
4. Score the unchanged reference, which is the total that a model must exceed.
5. If requested, index the target's cells for leak detection, concurrently with steps 3 and 4.

Its `score_prediction` then takes a result of `pipeline.validate`, with the cells from `load_prediction`:

6. Evaluate each group under each seed. If requested, estimate the sampling noise and attribute the lost points.
7. Average over the seeds, and then over the groups, into one `FileScore`.

`vecheck.Scorer` wraps these steps, and adds the findings of the reference comparison and of the leak detection.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from vecheck.pipeline.groups import (
    ALL_CELLS,
    GroupKey,
    GroupRows,
    format_group_name,
    match_ground_truth_groups,
    read_group_rows,
)
from vecheck.pipeline.load import load_dataset
from vecheck.pipeline.private_checks import TargetLeakDetector
from vecheck.pipeline.private_findings import list_configured_target_codes
from vecheck.pipeline.samples import GroupSamples, load_ground_truth_samples
from vecheck.pipeline.sources import GroundTruth, ValidatedSource
from vecheck.pipeline.validate import ValidationResult
from vecheck.schemas import AnchorError, Contract, FileScore, Report, Skill
from vecheck.schemas.scores import GroupRawValues, GroupScore
from vecheck.schemas.scoring import Anchors, Subsample
from vecheck.schemas.text import format_examples, quote_value
from vecheck.scoring.dataset import CellDataset, compute_pseudobulk
from vecheck.scoring.groups import ScoredGroup, aggregate_group_scores
from vecheck.scoring.protocol import (
    aggregate_seed_scores,
    create_seed_evaluators,
    estimate_sampling_noise,
    score_half_samples,
)
from vecheck.scoring.sampling import find_canonical_order, reorder_rows
from vecheck.threads import create_executor


class LoadedPrediction(NamedTuple):
    """The cells of a prediction in the order in which they are scored, and the rows of each group among them."""

    cells: CellDataset
    group_rows: GroupRows


class GroupScorer:
    """The evaluators of one group of the target. The constructor raises `AnchorError` if the group is unusable."""

    def __init__(
        self,
        samples: GroupSamples,
        gene_names: Sequence[str],
        contract: Contract,
        subsample: Subsample,
        anchors: Mapping[str, Anchors] | None,
    ) -> None:
        self.gene_names = gene_names
        self.attribution_target = samples.attribution_target
        self.evaluators, self.notes = create_seed_evaluators(
            samples.targets, samples.references, contract, subsample, anchors
        )
        self.unchanged_tables = [
            evaluator.score_prediction(samples.unchanged_reference)[0] for evaluator in self.evaluators
        ]
        self.unchanged_total = statistics.fmean(table.total for table in self.unchanged_tables)
        self.reference_means = compute_pseudobulk(samples.unchanged_reference)

    def score_cells(
        self, report: Report, cells: CellDataset | None, *, include_noise: bool, include_attribution: bool
    ) -> FileScore:
        """Score `cells`, and average over the seeds. None is a group that the prediction lacks, which scores 0."""
        seed_results = [evaluator.score_prediction(cells) for evaluator in self.evaluators]
        file_score = aggregate_seed_scores(report, seed_results)
        updates: dict[str, object] = {
            "unchanged": self.unchanged_total,
            "unusable_anchors": self.evaluators[0].anchor_errors,
        }
        if include_noise:
            half_sample_tables = [] if cells is None else score_half_samples(cells, self.evaluators)
            updates["noise"] = estimate_sampling_noise(half_sample_tables, file_score) if half_sample_tables else None
            updates["raw_values"] = (self._build_raw_values([table for table, _ in seed_results], half_sample_tables),)
        if include_attribution and cells is not None and self.attribution_target is not None:
            from vecheck.scoring.attribution import attribute_lost_points  # deferred: most scores do not need it
            from vecheck.scoring.attribution.evidence import build_gene_columns

            updates["gene_columns"] = build_gene_columns(
                cells, self.attribution_target, self.reference_means, self.gene_names
            )
            updates["why"] = attribute_lost_points(
                cells, self.attribution_target, self.gene_names, file_score, self.compute_total
            )
        return file_score.model_copy(update=updates)

    def compute_total(self, cells: CellDataset) -> float:
        """Return the total score of `cells`, averaged over the seeds."""
        return statistics.fmean(evaluator.score_prediction(cells)[0].total for evaluator in self.evaluators)

    def _build_raw_values(self, seed_tables: list[Skill], half_sample_tables: list[Skill]) -> GroupRawValues:
        return GroupRawValues(
            seeds=tuple(evaluator.seed for evaluator in self.evaluators),
            floors=tuple(evaluator.floors for evaluator in self.evaluators),
            ceilings=tuple(evaluator.ceilings for evaluator in self.evaluators),
            prediction=_extract_raw_values(seed_tables),
            unchanged=_extract_raw_values(self.unchanged_tables),
            half_samples=_extract_raw_values(half_sample_tables),
        )


def _extract_raw_values(tables: list[Skill]) -> tuple[dict[str, float | None], ...]:
    return tuple({name: row.raw for name, row in table.metrics.items()} for table in tables)


class PreparedGroundTruth:
    """The scoring state of one target and reference. It is read-only and has no open file: thread-safe and picklable.

    Args:
        ground_truth: The validated target and reference.
        contract: The contract that defines the metrics and the groups.
        seed_count: The number of seeds, which run from 0 to `seed_count` - 1.
        subsample: The fraction of each group that is sampled for a seed, or "auto".
        enable_attribution: Whether to load the extra target sample that attribution needs.
        anchors: Fixed anchors by metric, which replace the computed ones.
        leak_detection: The accuracy of `estimate_leaked_fraction`. None disables it, unless the contract needs it.
        keep_samples: Whether to retain `group_samples`.

    Attributes:
        group_samples: The samples of each group, or nothing without `keep_samples`.
        target_sample: Cells from all groups of the target, for figures.

    Raises:
        AnchorError: No group has usable anchors.
        VecheckError: The target lacks a group column.
    """

    def __init__(
        self,
        ground_truth: GroundTruth,
        contract: Contract,
        seed_count: int,
        subsample: Subsample,
        *,
        enable_attribution: bool,
        anchors: Mapping[str, Anchors] | None = None,
        leak_detection: Literal["fast", "precise"] | None = None,
        keep_samples: bool = False,
    ) -> None:
        self._contract = contract
        self._has_canonical_order = subsample == "auto"
        groups = match_ground_truth_groups(ground_truth)
        samples = load_ground_truth_samples(
            ground_truth, groups, contract, seed_count, subsample, enable_attribution=enable_attribution
        )
        self.group_samples = samples.by_group if keep_samples else {}
        self._target_cell_counts = {key: len(rows) for key, rows in groups.target_rows.items()}
        self._scorers: dict[GroupKey, GroupScorer] = {}
        self._errors: dict[GroupKey, str] = {}
        if list_configured_target_codes(contract):  # a verdict depends on it, so all entry points must agree
            leak_detection = "precise"
        gene_names = ground_truth.target.gene_names
        with create_executor(1) as executor:
            detector_future = leak_detection and executor.submit(
                TargetLeakDetector, ground_truth.target, samples.pooled_target, is_precise=leak_detection == "precise"
            )
            for key, group_samples in samples.by_group.items():
                try:
                    self._scorers[key] = GroupScorer(group_samples, gene_names, contract, subsample, anchors)
                except AnchorError as error:
                    self._errors[key] = str(error)
        if not self._scorers:  # a suspect stage may be the cause
            raise AnchorError(" ".join([*ground_truth.notes, self._format_first_error()]))
        self.notes = [*ground_truth.notes, *groups.notes, *self._build_anchor_notes()]
        self.unchanged_total = statistics.fmean(scorer.unchanged_total for scorer in self._scorers.values())
        self.target_sample = (
            samples.pooled_target if contract.group_columns else self._scorers[ALL_CELLS].evaluators[0].ground_truth
        )
        self._leak_detector = detector_future.result() if detector_future else None

    @property
    def group_scorers(self) -> Mapping[GroupKey, GroupScorer]:
        """The scorer of each group that has usable anchors."""
        return self._scorers

    def load_prediction(self, validation_result: ValidationResult) -> LoadedPrediction:
        """Load the cells and the groups of an accepted prediction."""
        cells = load_dataset(ValidatedSource(validation_result))
        group_rows = read_group_rows(validation_result) or {}
        if not self._has_canonical_order:
            return LoadedPrediction(cells, group_rows)
        order = find_canonical_order(cells)
        new_indices = np.argsort(order)
        return LoadedPrediction(
            reorder_rows(cells, order), {key: np.sort(new_indices[rows]) for key, rows in group_rows.items()}
        )

    def score_prediction(
        self,
        validation_result: ValidationResult,
        prediction: LoadedPrediction,
        *,
        include_noise: bool = False,
        include_attribution: bool = False,
    ) -> FileScore:
        """Score `prediction`, the loaded cells of `validation_result`, and average over the seeds and the groups."""
        scores = {
            key: scorer.score_cells(
                validation_result.report,
                _select_group(prediction, key),
                include_noise=include_noise,
                include_attribution=include_attribution,
            )
            for key, scorer in self._scorers.items()
        }
        return (
            self._combine_groups(scores, prediction.group_rows) if self._contract.group_columns else scores[ALL_CELLS]
        )

    def estimate_leaked_fraction(self, prediction: LoadedPrediction) -> float | None:
        """Estimate the fraction of the cells that are target cells, or return None if leak detection is disabled."""
        return self._leak_detector.estimate_leaked_fraction(*prediction) if self._leak_detector else None

    def _combine_groups(self, scores: dict[GroupKey, FileScore], prediction_rows: GroupRows) -> FileScore:
        scored_groups = [
            ScoredGroup(format_group_name(key), score, [evaluator.seed for evaluator in self._scorers[key].evaluators])
            for key, score in scores.items()
        ]
        file_score = aggregate_group_scores(scored_groups, self._contract.scoring.metrics)
        groups = tuple(
            GroupScore(
                group=format_group_name(key),
                prediction_cells=len(prediction_rows.get(key, ())),
                target_cells=target_cell_count,
                error=self._errors.get(key),
                **{name: value for name, value in scores.get(key, ()) if name in GroupScore.model_fields},
            )
            for key, target_cell_count in self._target_cell_counts.items()
        )
        ignored_names = tuple(format_group_name(key) for key in prediction_rows if key not in self._target_cell_counts)
        raw_values = tuple(values for score in scores.values() for values in score.raw_values)
        updates = {"groups": groups, "ignored_groups": ignored_names, "raw_values": raw_values}
        return file_score.model_copy(update=updates)

    def _format_first_error(self) -> str:
        key, error = next(iter(self._errors.items()))
        return error if key == ALL_CELLS else f"In the group {quote_value(format_group_name(key))}: {error}"

    def _build_anchor_notes(self) -> list[str]:
        """Warn about what was left out. With groups, the warnings are summarized, as there can be hundreds."""
        if not self._contract.group_columns:
            return self._scorers[ALL_CELLS].notes
        notes = []
        if self._errors:
            notes.append(
                f"Warning: {self._format_groups(list(self._errors))} were left out. {self._format_first_error()}"
            )
        if partial_keys := [key for key, scorer in self._scorers.items() if scorer.notes]:
            notes.append(
                f"Warning: {self._format_groups(partial_keys)} were scored without a metric or a seed, "
                "whose anchors are unusable."
            )
        return notes

    def _format_groups(self, keys: list[GroupKey]) -> str:
        names = format_examples((quote_value(format_group_name(key)) for key in keys), len(keys))
        return f"{len(keys):,} of {len(self._target_cell_counts):,} groups ({names})"


def _select_group(prediction: LoadedPrediction, key: GroupKey) -> CellDataset | None:
    if key == ALL_CELLS:
        return prediction.cells
    return prediction.cells.select_rows(prediction.group_rows[key]) if key in prediction.group_rows else None
