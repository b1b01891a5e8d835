"""Conversion of raw metric values to skills, points and a total. This module must not import numpy."""

import math
from collections.abc import Collection, Mapping

from vecheck.schemas import AnchorError, Contract, MetricSkill, Skill, VecheckError
from vecheck.schemas.scoring import MetricDirection
from vecheck.schemas.text import quote_value

type MetricValues = Mapping[str, float | None]


def _to_loss(value: float, direction: MetricDirection) -> float:
    """Map `value` to a scale on which lower is better."""
    return {"higher": -value, "lower": value, "nearer-zero": abs(value)}[direction]


def compute_anchor_gap(
    metric_name: str, floor: float | None, ceiling: float | None, direction: MetricDirection
) -> float:
    """Return the distance from `floor` to `ceiling`, or raise `AnchorError` unless it is finite and positive."""
    subject = f"The anchors of {metric_name} (floor {floor}, ceiling {ceiling})"
    if floor is None or ceiling is None or not math.isfinite(floor - ceiling):
        raise AnchorError(f"{subject} are not both finite numbers.")
    gap = _to_loss(floor, direction) - _to_loss(ceiling, direction)
    if abs(gap) < 1e-12:
        relation = "equal" if floor == ceiling else "equal in absolute value"
        raise AnchorError(f"{subject} are {relation}, so nothing lies between.")
    if gap < 0:
        raise AnchorError(f"{subject} are in the wrong order: {direction.replace('-', ' ')} is better.")
    return gap


def _compute_skill(
    metric_name: str, value: float | None, floor: float | None, ceiling: float | None, direction: MetricDirection
) -> float:
    """Return 1 at or beyond `ceiling`, 1/2 at `floor`, and 0 if `value` is None."""
    gap = compute_anchor_gap(metric_name, floor, ceiling, direction)
    excess_loss = math.inf if value is None else _to_loss(value, direction) - _to_loss(ceiling or 0.0, direction)
    return gap / (gap + max(0.0, excess_loss))


def _compute_penalty_factor(metric_name: str, skills: Mapping[str, float], contract: Contract) -> float:
    penalty = contract.scoring.gate
    return min(1.0, 2 * skills[penalty.by]) if penalty and metric_name in penalty.metrics else 1.0


def convert_skills_to_points(skills: Mapping[str, float], contract: Contract) -> dict[str, float]:
    """Apply the contract's weights and penalty to `skills` in [0, 1]. The points sum to the total."""
    _validate_metric_names(skills, contract, "a skill", "")
    return {
        name: 100 * metric.weight * skills[name] * _compute_penalty_factor(name, skills, contract)
        for name, metric in contract.scoring.metrics.items()
    }


def _validate_metric_names(values: MetricValues, contract: Contract, description: str, hint_template: str) -> None:
    """Require exactly the ranked metrics in `values`. `hint_template` is formatted with the first missing name."""
    ranked_names = contract.get_ranked_metric_names()
    messages = []
    if unknown_names := [name for name in values if name not in ranked_names]:
        unknown_name = quote_value(unknown_names[0])
        messages.append(
            f"{contract.name} does not rank {unknown_name}. Leave it out, or name its board with `contract`."
        )
    if missing_names := [name for name in ranked_names if name not in values]:
        hint = hint_template.format(missing_names[0])
        messages.append(f"{contract.name} needs {description} for {', '.join(missing_names)}. {hint}".strip())
    if messages:
        raise VecheckError("\n".join(messages))


def exclude_metrics(contract: Contract, metric_names: Collection[str]) -> Contract:
    """Copy `contract` without ranking `metric_names`. The remaining weights are rescaled to sum to 1."""
    if not metric_names:
        return contract
    scoring = contract.scoring
    retained_metrics = {name: metric for name, metric in scoring.metrics.items() if name not in metric_names}
    weight_sum = math.fsum(metric.weight for metric in retained_metrics.values())
    metrics = {
        name: metric.model_copy(update={"weight": metric.weight / weight_sum})
        for name, metric in retained_metrics.items()
    }
    penalty = scoring.gate if scoring.gate and scoring.gate.by in metrics else None
    return contract.model_copy(update={"scoring": scoring.model_copy(update={"metrics": metrics, "gate": penalty})})


def compute_skill_table(
    raw_values: MetricValues, floors: MetricValues, ceilings: MetricValues, contract: Contract
) -> Skill:
    """Compute the skill and points of each ranked metric, and the total. A None or non-finite value has skill 0."""
    _validate_metric_names(raw_values, contract, "a value", "Give {0}=VALUE, or {0}=nan if it was undefined (skill 0).")
    _validate_metric_names(floors, contract, "a floor", "None is published; give `floor` {0}=VALUE.")
    _validate_metric_names(ceilings, contract, "a ceiling", "None is published; give `ceiling` {0}=VALUE.")
    finite_values = {name: value for name, value in raw_values.items() if value is not None and math.isfinite(value)}
    skills = {
        name: _compute_skill(name, finite_values.get(name), floors[name], ceilings[name], metric.better)
        for name, metric in contract.scoring.metrics.items()
    }
    points = convert_skills_to_points(skills, contract)
    rows = {
        name: MetricSkill.model_validate(
            dict(metric)
            | {"raw": finite_values.get(name), "floor": floors[name], "ceiling": ceilings[name]}
            | {"skill": skills[name], "points": points[name], "gate": _compute_penalty_factor(name, skills, contract)}
        )
        for name, metric in contract.scoring.metrics.items()
    }
    return Skill(**contract.get_identity_fields(), total=min(100.0, math.fsum(points.values())), metrics=rows)
