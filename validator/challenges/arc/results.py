"""The results of a prediction over all contexts. Each context is scored by itself, and the results are averaged."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

from vecheck.challenges.arc.anchors import MetricScale
from vecheck.challenges.arc.metrics import (
    METRIC_NAMES,
    UNDEFINED_REASONS,
    aggregate_group_metrics,
    average_defined_values,
)
from vecheck.challenges.arc.screen import Screen
from vecheck.challenges.arc.target import SCALED_PASS_COUNT, ContextResult, ContextTarget, GroupProgress
from vecheck.schemas import MetricSkill, VecheckError
from vecheck.schemas.metrics import GroupMetrics
from vecheck.schemas.scores import GroupScore
from vecheck.schemas.text import format_examples, quote_value


def list_group_keys(screen: Screen) -> set[tuple[str, str]]:
    """Return the (context, perturbation) pairs of `screen`, without the controls."""
    perturbations = set(screen.perturbations)
    return {(context, label) for context, groups in screen.groups.items() for label in groups.keys() & perturbations}


def format_group_keys(keys: set[tuple[str, str]]) -> str:
    """Format a few of the (context, perturbation) pairs `keys` for a message."""
    examples = (f"{quote_value(label)} in context {quote_value(context)}" for context, label in sorted(keys))
    return format_examples(examples, len(keys))


def _to_optional(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


class Evaluation:
    """The metrics of one prediction, from its `results` in each context."""

    def __init__(self, results: list[ContextResult]) -> None:
        self._results = results
        self._context_metrics = [aggregate_group_metrics(result.metric_columns) for result in results]

    @property
    def raw_values(self) -> dict[str, float | None]:
        """Each metric's mean over the contexts in which it is defined."""
        return {
            name: _to_optional(average_defined_values(np.array([values[name] for values in self._context_metrics])))
            for name in METRIC_NAMES
        }

    @property
    def undefined_reasons(self) -> dict[str, str]:
        """The reason for each of `raw_values` that is None."""
        return {name: UNDEFINED_REASONS[name] for name, value in self.raw_values.items() if value is None}

    def build_group_metrics(self) -> tuple[GroupMetrics, ...]:
        """Return the raw values of each perturbation in each context."""
        return tuple(group for result in self._results for group in _iter_group_metrics(result))

    def build_group_scores(self) -> tuple[GroupScore, ...]:
        """Return the values of each perturbation on the scales of its context. These do not average to the total."""
        return tuple(group for result in self._results for group in _iter_group_scores(result))

    def build_skills(self) -> dict[str, MetricSkill]:
        """Scale each metric in each context, and average. The targets must have been prepared with scales."""
        return {
            name: _build_skill(
                [result.scales[name] for result in self._results],
                [values[name] for values in self._context_metrics],
                1 / len(METRIC_NAMES),
            )
            for name in METRIC_NAMES
        }


def _build_skill(scales: list[MetricScale], values: list[float], weight: float) -> MetricSkill:
    """Average one metric over `scales` and their `values`. A NaN value has no skill."""
    raw_value = _to_optional(statistics.fmean(values))
    skill = 0 if raw_value is None else statistics.fmean(map(MetricScale.compute_skill, scales, values, strict=True))
    return MetricSkill(
        raw=raw_value,
        floor=statistics.fmean(scale.baseline for scale in scales),
        ceiling=statistics.fmean(scale.replicate for scale in scales),
        skill=skill,
        points=100 * weight * skill,
        weight=weight,
        better=scales[0].better,
        floor_skill=0,
    )


def _iter_group_metrics(result: ContextResult) -> Iterator[GroupMetrics]:
    for index, label in enumerate(result.perturbations):
        values = {name: _to_optional(column[index]) for name, column in result.metric_columns.items()}
        undefined = {name: UNDEFINED_REASONS[name] for name, value in values.items() if value is None}
        yield GroupMetrics(group=f"{result.context} / {label}", metrics=values, undefined=undefined)


def _iter_group_scores(result: ContextResult) -> Iterator[GroupScore]:
    """Yield each perturbation's score, in which the defined metrics share the weight of the others."""
    for index, group in enumerate(_iter_group_metrics(result)):
        weight = 1 / (len(METRIC_NAMES) - len(group.undefined))
        skills = {
            name: _build_skill([scale], [result.metric_columns[name][index]], 0 if name in group.undefined else weight)
            for name, scale in result.scales.items()
        }
        prediction_cell_count, target_cell_count = result.cell_counts[index]
        yield GroupScore(
            group=group.group,
            metrics=skills,
            total=math.fsum(skill.points for skill in skills.values()),
            prediction_cells=prediction_cell_count,
            target_cells=target_cell_count,
            undefined=group.undefined,
        )


def _require_same_groups(prediction: Screen, target_keys: set[tuple[str, str]]) -> None:
    prediction_keys = list_group_keys(prediction)
    for role, missing_keys in (
        ("target", prediction_keys - target_keys),
        ("prediction", target_keys - prediction_keys),
    ):
        if missing_keys:
            raise VecheckError(
                f"The {role} has no cells of {format_group_keys(missing_keys)}. "
                "List only the contexts and perturbations that both files have in the contract."
            )


def evaluate_once(prediction: Screen, target: Screen) -> Evaluation:
    """Compute the raw metrics, without scales. Only one context is in memory at a time."""
    keys = list_group_keys(target)
    _require_same_groups(prediction, keys)
    progress = GroupProgress(2 * len(keys))
    return Evaluation(
        [
            ContextTarget(target, context, progress, include_scales=False).compare_prediction(prediction, progress)
            for context in sorted(target.groups)
        ]
    )


class PreparedTarget:
    """Every context of a target with its scales, for any number of predictions. It is thread-safe and picklable."""

    def __init__(self, target: Screen) -> None:
        self._keys = list_group_keys(target)
        progress = GroupProgress(SCALED_PASS_COUNT * len(self._keys))
        self._targets = [ContextTarget(target, name, progress, include_scales=True) for name in sorted(target.groups)]

    def evaluate_prediction(self, prediction: Screen) -> Evaluation:
        """Compare `prediction`, which must have the same groups, with the target."""
        _require_same_groups(prediction, self._keys)
        progress = GroupProgress(len(self._keys))
        return Evaluation([target.compare_prediction(prediction, progress) for target in self._targets])
