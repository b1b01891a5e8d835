"""The statistics and the decision rules of an audit: scores in, findings out."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.schemas import FileScore
from vecheck.schemas.audit import AuditFinding, ControlScore, MetricAudit, SamplingOption
from vecheck.schemas.scoring import RankedMetric
from vecheck.scoring.controls import Control
from vecheck.scoring.ladder import LADDER_FRACTIONS, compute_concordance

# The upper end of a 95% interval. Each test also requires a minimum effect, so many tests need no correction.
_MARGIN_QUANTILE = 0.975
# A gain must exceed the resolution, clipped to these points. The resolution is that of predictions with independent
# cells, so on a small board it overstates the noise of a control, which has the same cells as no change.
_MIN_REQUIRED_GAIN = 1.0
_MAX_REQUIRED_GAIN = 3.0
# A metric that only tells the reference from all other steps has 0.7, and one that is only noise has 0.5.
_MIN_CONCORDANCE = 2 / 3
_MAX_SKILL_DROP = 0.1  # a fifth of the skill between the floor and the ceiling
_MIN_NOTED_SKILL_GAIN = 0.1
_MAX_RECOMMENDED_RATIO = 0.75  # a smaller improvement is within the error of an estimated resolution
_REPLACE_METRIC_HINT = "Remove it from [scoring.metrics], replace it, or use a target in which it varies more."


class RawAnchors(NamedTuple):
    """The raw values of a metric for the reference, for a replicate of the target, and for the ground truth itself."""

    seed: int
    floor: float | None
    ceiling: float | None
    perfect: float | None


def _compute_mean_margin(values: Sequence[float]) -> float:
    """Return how far the mean of `values` may exceed its expectation by chance, by Student's t."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return 0.0
    return float(stdtrit(len(values) - 1, _MARGIN_QUANTILE)) * statistics.stdev(values) / math.sqrt(len(values))


def summarize_control(control: Control, score: FileScore, unchanged: FileScore, resolution: float) -> ControlScore:
    """Compare `score` with `unchanged`. The margin covers the gain's variation over the seeds."""
    seed_gains = np.subtract(score.seed_totals, unchanged.seed_totals).tolist()
    return ControlScore(
        name=control.name,
        description=control.description,
        total=statistics.fmean(score.seed_totals),
        gain=statistics.fmean(seed_gains),
        margin=max(_MIN_REQUIRED_GAIN, min(resolution, _MAX_REQUIRED_GAIN), _compute_mean_margin(seed_gains)),
        max_total=max(score.seed_totals),
        points={name: metric.points for name, metric in score.metrics.items()},
        metric_gains={name: metric.points - unchanged.metrics[name].points for name, metric in score.metrics.items()},
    )


def iter_control_findings(controls: Sequence[ControlScore]) -> Iterator[AuditFinding]:
    """Yield a finding for each control that beats no change, which names the metric that it gains most on."""
    max_total = max(control.total for control in controls)
    for control in sorted(controls, key=lambda control: -control.gain):
        if control.beats_unchanged:
            name, gain = max(control.metric_gains.items(), key=lambda item: item[1])
            yield AuditFinding(
                code="control-beats-unchanged",
                metric=name,
                control=control.name,
                message=f"The control {control.name} ({control.description}) scores {control.total:.2f}. It beats no "
                f"change by {control.gain:.2f} points, where the noise is {control.margin:.2f}. "
                f"It gains most on {name}: {gain:.2f} points.",
                hint=f"Lower the weight of {name} or replace it, and audit again. "
                f"Otherwise, publish {max_total:.2f} as the total to beat.",
            )


def iter_metric_gain_notes(
    controls: Sequence[ControlScore], metrics: Mapping[str, MetricAudit], findings: Sequence[AuditFinding]
) -> Iterator[str]:
    """Describe each metric without a finding on which a control gains, even though its total does not."""
    for name, metric in metrics.items():
        if metric.noise is None or any(finding.metric == name for finding in findings):
            continue
        control = max(controls, key=lambda control: control.metric_gains[name])
        gain = control.metric_gains[name]
        if gain > max(100 * metric.weight * _MIN_NOTED_SKILL_GAIN, 3 * metric.noise):
            yield f"On {name} alone, the control {control.name} gains {gain:.2f} of {100 * metric.weight:.3g} points."


def _average_anchors(metric: RankedMetric, samples: Iterable[RawAnchors]) -> list[float]:
    """Return the mean floor, ceiling and perfect value of the samples that have all three, or [] if none has."""
    values = np.array([sample[1:] for sample in samples if None not in sample], np.float64)
    values = np.abs(values) if metric.better == "nearer-zero" else values
    return list(map(float, values.mean(axis=0))) if len(values) else []


def _is_better(metric: RankedMetric, value: float, other_value: float) -> bool:
    return value > other_value if metric.better == "higher" else value < other_value


def summarize_anchors(metric: RankedMetric, samples: Sequence[RawAnchors]) -> MetricAudit:
    """Average the raw values over the seeds and the groups, and derive the dynamic range."""
    if not (means := _average_anchors(metric, samples)):
        return MetricAudit(dynamic_range=None, floor=None, ceiling=None, perfect=None, **dict(metric))
    floor, ceiling, perfect = means
    # If even the ground truth is no better than the reference, the metric has no range.
    dynamic_range = (ceiling - floor) / (perfect - floor) + 0.0 if _is_better(metric, perfect, floor) else 0.0
    return MetricAudit(dynamic_range=dynamic_range, floor=floor, ceiling=ceiling, perfect=perfect, **dict(metric))


def build_anchor_finding(metric_name: str, anchor_error: str) -> AuditFinding:
    """Build the finding of a metric that cannot be scored, because it does not order the two ends of the ladder."""
    return AuditFinding(
        code="ladder-not-ordered",
        metric=metric_name,
        message=f"{metric_name} cannot order the ladder, and is not scored. {anchor_error}",
        hint=f"Check the metric's direction, `better`. {_REPLACE_METRIC_HINT}",
    )


def find_ladder_defect(
    metric_name: str, metric: RankedMetric, anchor_samples: Sequence[RawAnchors], skills: Float64Array
) -> AuditFinding | None:
    """Return a finding if `skills`, of shape (ladders, steps), do not rise or fall between two steps.

    A skill exists only under a seed with usable anchors, so the order of the two ends is tested on `anchor_samples`.
    """
    seeds = {sample.seed for sample in anchor_samples}
    seed_anchors = [
        _average_anchors(metric, (sample for sample in anchor_samples if sample.seed == seed)) for seed in seeds
    ]
    ordered_seed_count = sum(_is_better(metric, anchors[1], anchors[0]) for anchors in seed_anchors if anchors)
    concordance = compute_concordance(skills)
    if 2 * ordered_seed_count <= len(seeds):
        reason = f"A replicate of the target beats the reference under only {ordered_seed_count} of {len(seeds)} seeds."
    elif concordance < _MIN_CONCORDANCE:
        reason = f"It puts {concordance:.0%} of the pairs of steps in the right order, and chance gives 50%."
    else:
        reason = next(_iter_significant_drops(skills), "")
    if not reason:
        return None
    return AuditFinding(
        code="ladder-not-ordered",
        metric=metric_name,
        message=f"{metric_name} cannot order the ladder from the reference to the target. {reason}",
        hint=_REPLACE_METRIC_HINT,
    )


def _iter_significant_drops(skills: Float64Array) -> Iterator[str]:
    means = skills.mean(axis=0)
    for lower, upper in combinations(range(len(LADDER_FRACTIONS)), 2):
        drops = (skills[:, lower] - skills[:, upper]).tolist()
        if statistics.fmean(drops) > _MAX_SKILL_DROP + _compute_mean_margin(drops):
            yield (
                f"Its skill falls from {means[lower]:.2f} at {LADDER_FRACTIONS[lower]:.0%} of the way to "
                f"{means[upper]:.2f} at {LADDER_FRACTIONS[upper]:.0%}."
            )


def select_recommended_option(options: Sequence[SamplingOption], resolution: float) -> SamplingOption | None:
    """Among the options near the narrowest, return that of minimum seed count, if it clearly improves `resolution`."""
    narrowest = min(option.resolution for option in options)
    if narrowest >= _MAX_RECOMMENDED_RATIO * resolution:
        return None
    near_narrowest = (option for option in options if option.resolution <= 1.1 * narrowest)
    return min(near_narrowest, key=lambda option: (option.seeds, option.resolution))
