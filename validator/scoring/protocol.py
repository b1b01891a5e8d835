"""The leaderboard's protocol: subsample, split-half ceiling, floor, then raw value → skill → points."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np

import vecheck.scoring.metrics  # noqa: F401 - importing it registers the built-in metrics
from vecheck.schemas import AnchorError, Contract, FileScore, MetricSkill, Report, Skill
from vecheck.schemas.scores import SamplingNoise
from vecheck.schemas.scoring import Anchors, Subsample
from vecheck.schemas.text import format_examples
from vecheck.scoring.dataset import CellDataset
from vecheck.scoring.registry import (
    MetricInput,
    MetricResults,
    evaluate_metrics,
    map_scorings,
)
from vecheck.scoring.skills import compute_anchor_gap, compute_skill_table, exclude_metrics

_HALF_SAMPLE_COUNT = 8  # random halves of a prediction that estimate its sampling noise
_CEILING_SPLIT_COUNT = 9


class SeedEvaluator:
    """The ground truth and anchors of one seed, which all predictions share.

    `target` and `reference` are the samples of the two stages. Half of `target` is the ground truth, the other half
    gives the ceilings, and `reference` gives the floors. `anchors` override the measured values. The constructor raises
    `AnchorError` if a sample is too small to split.

    Attributes:
        anchor_errors: The reason for each metric whose anchors are unusable. Such a metric must be removed with
            `exclude_metrics` before a prediction is scored.
    """

    def __init__(
        self,
        target: CellDataset,
        reference: CellDataset,
        contract: Contract,
        seed: int,
        anchors: Mapping[str, Anchors] | None = None,
    ) -> None:
        self.contract = contract
        self.seed = seed
        self.reference = reference
        metric_names = contract.get_ranked_metric_names()
        if len(target) < 2 or not len(reference):
            raise AnchorError("There are too few cells.")
        self.ground_truth, ceiling_half = split_in_half(target, np.random.default_rng(seed))
        overrides = anchors or {}
        measured_names = [name for name in metric_names if name not in overrides]
        floors = self._evaluate_metrics(reference, measured_names)
        ceilings = self._evaluate_metrics(ceiling_half, measured_names)
        self.floors = floors.values | {name: pair.floor for name, pair in overrides.items()}
        self.ceilings = ceilings.values | {name: pair.ceiling for name, pair in overrides.items()}
        undefined_reasons = floors.undefined_reasons | ceilings.undefined_reasons
        self.anchor_errors = {
            name: f"The anchors of {name} are undefined: {reason}." for name, reason in undefined_reasons.items()
        }
        for name in metric_names:
            if name not in undefined_reasons and (error := self._find_anchor_error(name, self.ceilings[name])):
                self.anchor_errors[name] = error

    def remeasure_unusable_ceilings(self, target: CellDataset) -> None:
        """Replace each ceiling that is no better than its floor with the median over more splits of `target`.

        One split is a noisy estimate, so it can fall behind a floor that the typical split exceeds.
        """
        metric_names = [name for name in self.anchor_errors if None not in (self.floors[name], self.ceilings[name])]
        if not metric_names:
            return
        rng = np.random.default_rng([self.seed, 1])
        splits = (split_in_half(target, rng) for _ in range(_CEILING_SPLIT_COUNT))
        results = [
            evaluate_metrics(MetricInput(*halves, self.reference, self.seed), metric_names, self.contract)
            for halves in splits
        ]
        for name in metric_names:
            values = [value for result in results if (value := result.values[name]) is not None]
            if self.contract.scoring.metrics[name].better == "nearer-zero":
                values = list(map(abs, values))
            if values and not self._find_anchor_error(name, ceiling := statistics.median_low(values)):
                self.ceilings[name] = ceiling
                del self.anchor_errors[name]

    def exclude_metrics(self, errors_by_metric: Mapping[str, str]) -> None:
        """Stop scoring the metrics of `errors_by_metric`, and distribute their weight over the other metrics."""
        self.contract = exclude_metrics(self.contract, errors_by_metric)
        self.anchor_errors = dict(errors_by_metric)
        for name in errors_by_metric:
            del self.floors[name], self.ceilings[name]

    def score_prediction(self, prediction: CellDataset | None) -> tuple[Skill, dict[str, str]]:
        """Return the skill table, and the reason for each undefined metric. None is a missing group."""
        names = self.contract.get_ranked_metric_names()
        if prediction is None:
            results = MetricResults(dict.fromkeys(names), dict.fromkeys(names, "the prediction lacks this group"))
        else:
            results = self._evaluate_metrics(prediction, names)
        return compute_skill_table(results.values, self.floors, self.ceilings, self.contract), results.undefined_reasons

    def _find_anchor_error(self, metric_name: str, ceiling: float | None) -> str | None:
        direction = self.contract.scoring.metrics[metric_name].better
        try:
            compute_anchor_gap(metric_name, self.floors[metric_name], ceiling, direction)
        except AnchorError as error:
            return str(error)
        return None

    def _evaluate_metrics(self, prediction: CellDataset, metric_names: list[str]) -> MetricResults:
        inputs = MetricInput(prediction, self.ground_truth, self.reference, self.seed)
        return evaluate_metrics(inputs, metric_names, self.contract)


def split_in_half(cells: CellDataset, rng: np.random.Generator) -> tuple[CellDataset, CellDataset]:
    """Split `cells` into two random halves. Of a target's sample, the first is the ground truth."""
    first_rows, second_rows = np.split(rng.permutation(len(cells)), [len(cells) // 2])
    return cells.select_rows(first_rows), cells.select_rows(second_rows)


def _format_subsample_hint(target: CellDataset, reference: CellDataset, subsample: Subsample) -> str:
    value = subsample if subsample == "auto" else f"{subsample:g}"
    sizes = f"`subsample` {value} leaves {len(target) // 2:,} target and {len(reference):,} reference cells."
    subsample_option = "more of the cells with `subsample`, up to 1, or " if subsample not in (1, "auto") else ""
    return f"{sizes} Use {subsample_option}a larger target, or one that differs more from the reference."


def create_seed_evaluators(
    targets: Sequence[CellDataset],
    references: Sequence[CellDataset],
    contract: Contract,
    subsample: Subsample,
    anchors: Mapping[str, Anchors] | None = None,
) -> tuple[list[SeedEvaluator], list[str]]:
    """Return the evaluators of the usable seeds, given one sample of each stage per seed, and warnings about the rest.

    All evaluators score the same metrics: those that are usable under the seed with the lowest unusable-anchor count.

    Raises:
        AnchorError: The samples are too small, or every seed has unusable anchors for more than half of the metrics.
    """
    hint = _format_subsample_hint(targets[0], references[0], subsample)
    try:
        evaluators = [
            SeedEvaluator(target, reference, contract, seed, anchors)
            for seed, (target, reference) in enumerate(zip(targets, references, strict=True))
        ]
    except AnchorError:
        raise AnchorError(hint) from None
    # A numeric `subsample` is the leaderboard's protocol, which is followed exactly if any seed permits it.
    if subsample == "auto" or all(evaluator.anchor_errors for evaluator in evaluators):
        for evaluator, target in zip(evaluators, targets, strict=True):
            evaluator.remeasure_unusable_ceilings(target)
    excluded_metrics = min((evaluator.anchor_errors for evaluator in evaluators), key=len)
    if 2 * len(excluded_metrics) > len(contract.scoring.metrics):
        raise AnchorError(f"{next(iter(excluded_metrics.values()))} {hint}")
    notes = [
        f"Warning: {name} was left out, and the other metrics share its weight. {error}"
        for name, error in excluded_metrics.items()
    ]
    errors_by_seed = {
        evaluator.seed: error
        for evaluator in evaluators
        for name, error in reversed(evaluator.anchor_errors.items())
        if name not in excluded_metrics
    }
    if errors_by_seed:
        seeds = format_examples(map(str, errors_by_seed), len(errors_by_seed))
        first_error = next(iter(errors_by_seed.values()))
        notes.append(
            f"Warning: {len(errors_by_seed)} of {len(evaluators)} seeds ({seeds}) were left out. {first_error} {hint}"
        )
    evaluators = [evaluator for evaluator in evaluators if evaluator.seed not in errors_by_seed]
    for evaluator in evaluators:
        evaluator.exclude_metrics(excluded_metrics)
    return evaluators, notes


def _average_rows(rows: list[MetricSkill]) -> MetricSkill:
    means = {}
    for field_name in ("raw", "floor", "ceiling", "skill", "points", "gate"):
        values = [getattr(row, field_name) for row in rows if getattr(row, field_name) is not None]
        means[field_name] = statistics.fmean(values) if values else None
    return rows[0].model_copy(update=means)


def aggregate_seed_scores(report: Report, seed_results: Sequence[tuple[Skill, dict[str, str]]]) -> FileScore:
    """Average the results of `SeedEvaluator.score_prediction` across seeds, and keep the points of each seed."""
    tables = [table for table, _ in seed_results]
    totals = [table.total for table in tables]
    rows_by_metric = {name: [table.metrics[name] for table in tables] for name in tables[0].metrics}
    return FileScore(
        **dict(report),
        total=statistics.fmean(totals),
        metrics={name: _average_rows(rows) for name, rows in rows_by_metric.items()},
        undefined={name: reason for _, reasons in seed_results for name, reason in reasons.items()},
        seed_totals=tuple(totals),
        seed_points={name: tuple(row.points for row in rows) for name, rows in rows_by_metric.items()},
        spread=statistics.stdev(totals) if len(totals) > 1 else None,
    )


def score_half_samples(prediction: CellDataset, evaluators: Sequence[SeedEvaluator]) -> list[Skill]:
    """Score random halves of `prediction`, cycling through `evaluators`."""
    rng = np.random.default_rng(0)
    draws = [rng.permutation(len(prediction))[: (len(prediction) + 1) // 2] for _ in range(_HALF_SAMPLE_COUNT)]

    def score_draw(index: int) -> Skill:
        return evaluators[index % len(evaluators)].score_prediction(prediction.select_rows(draws[index]))[0]

    return map_scorings(score_draw, range(len(draws)), [prediction, evaluators[0].ground_truth], evaluators[0].contract)


def estimate_sampling_noise(half_sample_tables: Sequence[Skill], file_score: FileScore) -> SamplingNoise:
    """Estimate the standard deviation of the points from the result of `score_half_samples`.

    A random half of the cells varies around the full sample as much as the full sample varies around its model.
    """
    differences = []
    for draw_index, table in enumerate(half_sample_tables):
        seed_index = draw_index % len(file_score.seed_totals)
        metrics = table.metrics
        differences.append([row.points - file_score.seed_points[name][seed_index] for name, row in metrics.items()])
    return SamplingNoise(
        draws=len(half_sample_tables),
        total=float(np.sum(differences, axis=1).std(ddof=1)),
        metrics=dict(zip(file_score.metrics, np.std(differences, axis=0, ddof=1).tolist(), strict=True)),
    )
