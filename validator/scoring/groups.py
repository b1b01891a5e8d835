"""Aggregation of the results of groups into the result of a file. Every group has the same weight."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vecheck.schemas import FileScore, Metrics, MetricSkill, Why
from vecheck.schemas.metrics import GroupMetrics
from vecheck.schemas.scores import SamplingNoise
from vecheck.schemas.text import quote_value


class ScoredGroup(NamedTuple):
    """The score of one group, and the seeds that its `seed_totals` and `seed_points` belong to."""

    name: str
    score: FileScore
    seeds: Sequence[int]


def aggregate_group_scores(groups: Sequence[ScoredGroup], metric_names: Iterable[str]) -> FileScore:
    """Average the scores of `groups`. A metric that a group left out has 0 points and 0 weight in that group."""
    scores = [group.score for group in groups]
    metric_names = list(metric_names)
    metrics = {name: row for name in metric_names if (row := _average_metric(name, scores))}
    seed_totals = _average_by_seed(groups, [score.seed_totals for score in scores])
    return scores[0].model_copy(
        update={
            "total": statistics.fmean(seed_totals),
            "metrics": metrics,
            "undefined": {
                name: reason
                for score in scores
                for name, reason in score.undefined.items()
                if metrics[name].raw is None
            },
            "unusable_anchors": {
                name: scores[0].unusable_anchors[name] for name in metric_names if name not in metrics
            },
            "seed_totals": seed_totals,
            "seed_points": {
                name: _average_by_seed(groups, [score.seed_points.get(name, ()) for score in scores])
                for name in metrics
            },
            "spread": statistics.stdev(seed_totals) if len(seed_totals) > 1 else None,
            "unchanged": statistics.fmean(score.unchanged or 0 for score in scores),
            "noise": _combine_noises(scores, list(metrics)),
            "why": _combine_attributions(groups),
        }
    )


def _average_metric(name: str, scores: Sequence[FileScore]) -> MetricSkill | None:
    """Average one metric such that `points` is still 100 × weight × skill × gate. Return None if no group has it."""
    rows = [score.metrics[name] for score in scores if name in score.metrics]
    if not rows:
        return None
    weight = math.fsum(row.weight for row in rows) / len(scores)
    points = math.fsum(row.points for row in rows) / len(scores)
    skill = statistics.fmean([row.skill for row in rows], [row.weight for row in rows])
    is_penalized = skill > 0 and any(row.gate < 1 for row in rows)
    return MetricSkill(
        raw=_average_defined_values(row.raw for row in rows),
        floor=statistics.fmean(row.floor for row in rows),
        ceiling=statistics.fmean(row.ceiling for row in rows),
        skill=skill,
        points=points,
        weight=weight,
        better=rows[0].better,
        gate=points / (100 * weight * skill) if is_penalized else 1.0,
    )


def _average_defined_values(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return statistics.fmean(defined_values) if defined_values else None


def _average_by_seed(groups: Sequence[ScoredGroup], seed_values: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """Average over the groups for each seed. A group that left out a seed contributes its own mean to that seed."""
    seeds = sorted({seed for group in groups for seed in group.seeds})
    sums = dict.fromkeys(seeds, 0.0)
    for group, values in zip(groups, seed_values, strict=True):
        if values:
            values_by_seed = dict(zip(group.seeds, values, strict=True))
            for seed in seeds:
                sums[seed] += values_by_seed.get(seed, statistics.fmean(values))
    return tuple(total / len(groups) for total in sums.values())


def _combine_noises(scores: Sequence[FileScore], metric_names: list[str]) -> SamplingNoise | None:
    """Return the noise of the mean. Groups have no cell in common, so their variances add."""
    noises = [score.noise for score in scores if score.noise]
    if not noises:
        return None
    return SamplingNoise(
        draws=noises[0].draws,
        total=math.hypot(*(noise.total for noise in noises)) / len(scores),
        metrics={
            name: math.hypot(*(noise.metrics.get(name, 0) for noise in noises)) / len(scores) for name in metric_names
        },
    )


def _combine_attributions(groups: Sequence[ScoredGroup]) -> tuple[Why, ...]:
    """Return each cause's gain in the file's total, with the evidence of the group that gains the most."""
    entries_by_cause: dict[str, list[tuple[str, Why]]] = {}
    for group in groups:
        for attribution in group.score.why:
            entries_by_cause.setdefault(attribution.cause, []).append((group.name, attribution))
    attributions = []
    for entries in entries_by_cause.values():
        group_name, largest = max(entries, key=lambda entry: entry[1].points)
        points = round(math.fsum(attribution.points for _, attribution in entries) / len(groups), 2)
        evidence = f"In {len(entries)} of {len(groups)} groups, most in {quote_value(group_name)}: {largest.evidence}"
        attributions.append(largest.model_copy(update={"points": points, "evidence": evidence}))
    return tuple(sorted(attributions, key=lambda attribution: -attribution.points))


def aggregate_group_metrics(named_results: Sequence[tuple[str, Metrics]], notes: Sequence[str]) -> Metrics:
    """Average each raw metric over the groups in which it is defined, and list the groups."""
    results = [result for _, result in named_results]
    means = {name: _average_defined_values(result.metrics[name] for result in results) for name in results[0].metrics}
    return Metrics(
        metrics=means,
        undefined={name: results[0].undefined[name] for name, mean in means.items() if mean is None},
        groups=tuple(
            GroupMetrics(
                group=name, metrics=result.metrics, undefined=result.undefined, by_cell_type=result.by_cell_type
            )
            for name, result in named_results
        ),
        seed=results[0].seed,
        notes=tuple(dict.fromkeys([*notes, *(note for result in results for note in result.notes)])),
        report=results[0].report,
    )
