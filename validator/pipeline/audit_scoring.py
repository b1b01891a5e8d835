"""Score the synthetic predictions of an audit, in every group and under every seed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.pipeline.groups import format_group_name, match_ground_truth_groups
from vecheck.pipeline.samples import GroupSamples, load_ground_truth_samples
from vecheck.pipeline.score import GroupScorer, PreparedGroundTruth
from vecheck.pipeline.sources import GroundTruth
from vecheck.plugin_loader import PluginMetricError
from vecheck.schemas import AnchorError, Contract, FileScore, Skill, VecheckError
from vecheck.schemas.loader import select_unpublished_anchors
from vecheck.schemas.scoring import Subsample
from vecheck.scoring.audit_findings import RawAnchors
from vecheck.scoring.controls import UNCHANGED_CONTROL, Control, replace_values
from vecheck.scoring.dataset import CellDataset, log_normalize
from vecheck.scoring.groups import ScoredGroup, aggregate_group_scores
from vecheck.scoring.ladder import COORDINATE_METRIC_NAMES, score_ladder
from vecheck.scoring.protocol import SeedEvaluator, aggregate_seed_scores, split_in_half
from vecheck.scoring.registry import MetricInput, evaluate_metrics, map_scorings
from vecheck.scoring.resolution import PROBE_COUNT, build_probe
from vecheck.scoring.sampling import sort_rows_canonically

_MIN_LADDER_COUNT = 8  # a metric that is only noise then passes in about 1% of audits
_HALF_SAMPLED_PROBE_COUNT = 2

type AnchorSamples = dict[str, list[RawAnchors]]  # by metric, with one element per group and seed


class _AuditedGroup(NamedTuple):
    name: str
    scorer: GroupScorer
    samples: GroupSamples


class LadderScores(NamedTuple):
    """The skills of each scored metric, of shape (ladders, steps), and the mean total of each step."""

    skills: dict[str, Float64Array]
    totals: list[float]


class AuditScorer:
    """A board that is prepared as intake prepares it. The constructor raises `AnchorError` if it gives no total."""

    def __init__(self, ground_truth: GroundTruth, contract: Contract, seed_count: int, subsample: Subsample) -> None:
        self._contract = contract
        self._seed_count = seed_count
        self._subsample = subsample
        self._report = ground_truth.reference.validation_result.report  # a `FileScore` needs one
        anchors = select_unpublished_anchors(contract)
        group_contract = _limit_cells_per_group(contract, ground_truth)
        prepared = PreparedGroundTruth(
            ground_truth,
            group_contract,
            seed_count,
            subsample,
            enable_attribution=False,
            anchors=anchors,
            keep_samples=True,
        )
        self._groups = [
            _AuditedGroup(format_group_name(key), scorer, prepared.group_samples[key])
            for key, scorer in prepared.group_scorers.items()
        ]
        self.prediction_cell_count = sum(len(group.samples.unchanged_reference) for group in self._groups)
        self.unchanged_score = self._aggregate_groups(
            aggregate_seed_scores(self._report, [(table, {}) for table in group.scorer.unchanged_tables])
            for group in self._groups
        )
        anchor_errors = self.unchanged_score.unusable_anchors.values()  # the audit reports these as findings
        self.notes = [note for note in prepared.notes if not any(error in note for error in anchor_errors)]
        if len(self.unchanged_score.seed_totals) < 2:
            self.notes.append(
                "Warning: only one seed is usable, so the noise and the resolution omit that of the seeds."
            )
        if anchors:
            self.notes.append(f"The contract's own anchors were used for {', '.join(anchors)}.")

    def score_controls(self, controls: Iterable[Control]) -> list[FileScore]:
        """Score each of `controls`."""
        return self._map_scorings(self._score_control, controls)

    def _score_control(self, control: Control) -> FileScore:
        """Score `control`. Groups with the same reference share its cells, which are built once."""
        reads_coordinates = not COORDINATE_METRIC_NAMES.isdisjoint(self._contract.scoring.metrics)
        if control is UNCHANGED_CONTROL or (control.changes_only_coordinates and not reads_coordinates):
            return self.unchanged_score
        groups_by_reference = defaultdict(list)
        for group in self._groups:
            groups_by_reference[group.samples.unchanged_reference].append(group)
        results: dict[int, list[tuple[Skill, dict[str, str]]]] = defaultdict(list)  # by the id of the group
        try:
            for reference, groups in groups_by_reference.items():
                for seed in range(self._seed_count):
                    if control.is_random or seed == 0:
                        cells = self._prepare_prediction(control.build(reference, seed), reference)
                    for group in groups:
                        evaluators = [evaluator for evaluator in group.scorer.evaluators if evaluator.seed == seed]
                        results[id(group)] += [evaluator.score_prediction(cells) for evaluator in evaluators]
        except PluginMetricError as error:
            raise VecheckError(
                f"The control {control.name} ({control.description}) cannot be scored. {error}"
            ) from error
        return self._aggregate_groups(aggregate_seed_scores(self._report, results[id(group)]) for group in self._groups)

    def score_probes(self) -> list[FileScore]:
        """Score the predictions from which the noise is estimated."""
        return self._map_scorings(
            lambda index: self._aggregate_groups(self._score_probe(group, index) for group in self._groups),
            range(PROBE_COUNT),
        )

    def score_ladders(self) -> LadderScores:
        """Score several random ladders, which take the usable seeds in turn, and average each over the groups."""
        skills_by_metric = defaultdict(list)
        totals = []
        ladder_indices = range(max(self._seed_count, _MIN_LADDER_COUNT))
        for group in self._groups:
            ladders = self._map_scorings(partial(_score_group_ladder, group), ladder_indices)
            totals += [[table.total for table in ladder] for ladder in ladders]
            for name in ladders[0][0].metrics:
                skills_by_metric[name].append([[table.metrics[name].skill for table in ladder] for ladder in ladders])
        skills = {name: np.mean(group_skills, axis=0) for name, group_skills in skills_by_metric.items()}
        return LadderScores(skills, np.mean(totals, axis=0).tolist())

    def measure_anchors(self) -> AnchorSamples:
        """Measure the anchors of every ranked metric under every seed, including those that are not scored."""
        return _measure_anchors([(group.samples, group.scorer.evaluators) for group in self._groups], self._contract)

    def _map_scorings[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Building a prediction uses one core, so several are built and scored concurrently if they are small."""
        samples = [group.samples for group in self._groups]
        datasets = [cells for sample in samples for cells in (sample.unchanged_reference, sample.targets[0])]
        return map_scorings(function, items, datasets, self._contract)

    def _score_probe(self, group: _AuditedGroup, probe_index: int) -> FileScore:
        reference = group.samples.unchanged_reference
        probe = self._prepare_prediction(build_probe(reference, group.samples.targets[0], probe_index), reference)
        include_noise = probe_index < _HALF_SAMPLED_PROBE_COUNT
        return group.scorer.score_cells(self._report, probe, include_noise=include_noise, include_attribution=False)

    def _prepare_prediction(self, cells: CellDataset, reference: CellDataset) -> CellDataset:
        """Normalize and sort `cells` as loading does for an upload. The values of `reference` are normalized."""
        if self._contract.expression.values == "counts" and cells.x is not reference.x:
            x = cells.x.copy()
            log_normalize(x, self._contract.expression.target_sum)
            cells = replace_values(cells, x)
        return sort_rows_canonically(cells) if self._subsample == "auto" else cells

    def _aggregate_groups(self, scores: Iterable[FileScore]) -> FileScore:
        scored_groups = []
        for group, score in zip(self._groups, scores, strict=True):
            evaluators = group.scorer.evaluators
            updated_score = score.model_copy(update={"unusable_anchors": evaluators[0].anchor_errors})
            scored_groups.append(ScoredGroup(group.name, updated_score, [evaluator.seed for evaluator in evaluators]))
        return aggregate_group_scores(scored_groups, self._contract.scoring.metrics)


def _limit_cells_per_group(contract: Contract, ground_truth: GroundTruth) -> Contract:
    """Copy `contract` with the maximum size of one group as `cells.max`, which sizes the audit's predictions."""
    cells = contract.cells
    limits = []
    if cells.max:
        limits.append(max(1, cells.max // len(match_ground_truth_groups(ground_truth).target_rows)))
    if cells.per and cells.per.max and set(cells.per.by) <= set(contract.group_columns):
        limits.append(cells.per.max)
    return contract.model_copy(update={"cells": cells.model_copy(update={"max": min(limits, default=None)})})


def _split_target(samples: GroupSamples, seed: int) -> tuple[CellDataset, CellDataset]:
    """Return the ground truth and the replicate of `seed`, as `SeedEvaluator` splits them."""
    return split_in_half(samples.targets[seed], np.random.default_rng(seed))


def _score_group_ladder(group: _AuditedGroup, ladder_index: int) -> list[Skill]:
    evaluator = group.scorer.evaluators[ladder_index % len(group.scorer.evaluators)]
    replicate = _split_target(group.samples, evaluator.seed)[1]
    rng = np.random.default_rng([ladder_index, 4])
    return score_ladder(evaluator, group.samples.unchanged_reference, replicate, rng)


def _measure_anchors(
    groups: Iterable[tuple[GroupSamples, Sequence[SeedEvaluator]]], contract: Contract
) -> AnchorSamples:
    """Measure the anchors anew: an evaluator exists only if its anchors are usable, and may have replaced them."""
    anchor_samples: AnchorSamples = {name: [] for name in contract.scoring.metrics}
    for samples, evaluators in groups:
        cached_ground_truths = {evaluator.seed: evaluator.ground_truth for evaluator in evaluators}
        for seed, reference in enumerate(samples.references):
            ground_truth, replicate = _split_target(samples, seed)
            ground_truth = cached_ground_truths.get(seed, ground_truth)
            floors, ceilings, perfect_values = (
                evaluate_metrics(MetricInput(cells, ground_truth, reference, seed), anchor_samples, contract).values
                for cells in (reference, replicate, ground_truth)
            )
            for name, metric_samples in anchor_samples.items():
                metric_samples.append(RawAnchors(seed, floors[name], ceilings[name], perfect_values[name]))
    return anchor_samples


def find_anchor_errors(
    ground_truth: GroundTruth, contract: Contract, subsample: Subsample
) -> tuple[AnchorSamples, Mapping[str, str]]:
    """For a board that gives no total, return the anchors under one seed, and a reason for each unusable metric."""
    groups = match_ground_truth_groups(ground_truth)
    all_samples = load_ground_truth_samples(ground_truth, groups, contract, 1, subsample, enable_attribution=False)
    anchors = select_unpublished_anchors(contract)
    evaluated_groups = []
    for samples in all_samples.by_group.values():
        with suppress(AnchorError):  # the group has too few cells
            evaluator = SeedEvaluator(samples.targets[0], samples.references[0], contract, 0, anchors)
            evaluated_groups.append((samples, [evaluator]))
    errors = min((evaluator.anchor_errors for _, [evaluator] in evaluated_groups), key=len, default={})
    return _measure_anchors(evaluated_groups, contract), errors
