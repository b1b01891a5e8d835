"""The scoring section of a contract, and the metrics that it can rank."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from vecheck.schemas.base import ElementKey, FrozenModel, PositiveFiniteFloat, Provenance

MetricDirection = Literal["higher", "lower", "nearer-zero"]
SPATIAL_METRICS = {"d2_shape", "occupancy_dice", "scale_log_ratio", "neighborhood_mmd"}
# The fraction of a stage that is sampled, or "auto" for sample sizes like the leaderboard's.
Subsample = float | Literal["auto"]

# The metrics in vecheck.scoring.metrics. They are listed here so that a check need not import the scoring code.
BUILT_IN_METRIC_NAMES = (
    "de_score", "de_direction", "severity_slope", "mmd_u", "variogram", "d2_shape", "occupancy_dice", "scale_log_ratio",
    "neighborhood_mmd", "severity_ratio", "deg_jaccard", "energy_distance", "expression_sliced_wasserstein",
    "frechet_distance", "morans_I_agreement", "sliced_wasserstein", "scale_ratio", "size_fidelity",
    "pseudobulk_pearson", "pseudobulk_pearson_low", "pseudobulk_pearson_high", "pseudobulk_mse", "pseudobulk_mae",
    "pb_rel_err", "library_size_ratio", "variance_ratio", "count_log_ratio", "composition_JSD",
)  # fmt: skip


class RankedMetric(FrozenModel):
    """A metric's weight in the total, and the direction in which it improves."""

    weight: PositiveFiniteFloat
    better: MetricDirection


class Anchors(FrozenModel):
    """The raw values of a metric at the floor and at the ceiling of the skill scale."""

    floor: FiniteFloat
    ceiling: FiniteFloat


class Penalty(FrozenModel):
    """The neighbourhood penalty: the points of `metrics` are multiplied by min(1, 2 × skill of `by`)."""

    by: str
    metrics: tuple[str, ...]


class StageInterval(FrozenModel):
    """Embryonic days that external data may not come from."""

    start: float
    end: float
    includes_start: bool = False
    includes_end: bool = False
    source: Provenance = "own"

    def __contains__(self, day: float) -> bool:
        is_included_endpoint = (self.includes_start and day == self.start) or (self.includes_end and day == self.end)
        return is_included_endpoint or self.start < day < self.end

    def __str__(self) -> str:
        return f"{'[' if self.includes_start else '('}E{self.start}, E{self.end}{']' if self.includes_end else ')'}"


class Scoring(FrozenModel):
    """How a board is scored: the ranked metrics, their anchors, the penalty and the groups."""

    metrics: dict[str, RankedMetric] = {}
    anchors: dict[str, Anchors] = {}
    gate: Penalty | None = None
    group_by: Annotated[tuple[ElementKey, ...], Field(max_length=5)] | None = Field(
        default=None,
        exclude_if=lambda columns: columns is None,  # so that a contract without it is stored as it was before
        description="The columns of obs whose groups are scored separately. By default, cells.per.by.",
    )
    excluded_stages: tuple[StageInterval, ...] = ()

    @model_validator(mode="after")
    def _validate_metrics(self) -> Self:
        weight_sum = sum(metric.weight for metric in self.metrics.values())
        if self.metrics and not math.isclose(weight_sum, 1, abs_tol=1e-6):
            raise ValueError(f"the weights add up to {weight_sum:g}; make them add up to 1")
        referenced_names = [*self.anchors, *((self.gate.by, *self.gate.metrics) if self.gate else ())]
        if unranked_names := [name for name in referenced_names if name not in self.metrics]:
            raise ValueError(
                f"{unranked_names[0]!r} is named under [scoring.anchors] or [scoring.gate] but has no weight; "
                "add it to [scoring.metrics]"
            )
        return self
