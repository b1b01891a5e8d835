"""The result of `audit_contract`. It describes the target, so it is for the organiser only."""

from typing import Literal

from vecheck.schemas.base import ContractBoundModel, RenderableResult, StoredModel
from vecheck.schemas.scoring import MetricDirection, Subsample

AuditFindingCode = Literal["control-beats-unchanged", "ladder-not-ordered"]


class ControlScore(StoredModel):
    """The score of one control, as a mean over the seeds.

    `gain` is `total` minus the total of no change, and `margin` is the largest gain that counts as noise. `points` and
    `metric_gains` split `total` and `gain` by metric. `max_total` is the total under the best seed.
    """

    name: str
    total: float
    description: str
    gain: float
    margin: float
    max_total: float
    points: dict[str, float]
    metric_gains: dict[str, float]

    @property
    def beats_unchanged(self) -> bool:
        """Whether the gain over no change exceeds the noise."""
        return self.gain > self.margin


class MetricAudit(StoredModel):
    """The measurements of one ranked metric. With groups, each is a mean over them.

    Attributes:
        dynamic_range: The fraction of the distance from `floor` to `perfect` that `ceiling` covers.
        floor: The raw value of the reference, the negative control. For "nearer-zero", raw values are absolute.
        ceiling: The raw value of a replicate of the target.
        perfect: The raw value of the very cells that a prediction is compared with.
        noise: The standard deviation of a prediction's points on this metric, or None if it is not scored.
        ladder: The mean skill at each of `Audit.ladder_fractions`. It is empty if the metric is not scored.
        concordance: The fraction of pairs of ladder steps that are in the right order. A tie counts as half.
        orders_ladder: Whether the skill rises along the ladder.
    """

    dynamic_range: float | None
    floor: float | None
    ceiling: float | None
    perfect: float | None
    weight: float
    better: MetricDirection
    noise: float | None = None
    ladder: tuple[float, ...] = ()
    concordance: float | None = None
    orders_ladder: bool = False


class SamplingOption(StoredModel):
    """The resolution, in points, of a board that is scored with `seeds` and `subsample`."""

    seeds: int
    subsample: Subsample
    resolution: float


class AuditFinding(StoredModel):
    """One defect of a board, and the metric that causes it."""

    code: AuditFindingCode
    metric: str
    control: str | None = None
    message: str
    hint: str


class Audit(RenderableResult, ContractBoundModel):
    """The result of `audit_contract`. The board passes if there are no `findings`.

    `resolution` is the smallest gap in points that is beyond noise, between predictions of `prediction_cells` cells.
    `sampling_options` has it for several settings, and `recommended` is the best of them, if it is clearly narrower.
    If the board has too few usable metrics to give any total, only `metrics` and `findings` are filled.
    """

    schema_version: Literal[1] = 1
    controls: tuple[ControlScore, ...] = ()
    unchanged: float | None = None
    metrics: dict[str, MetricAudit]
    resolution: float | None = None
    findings: tuple[AuditFinding, ...]
    ladder_fractions: tuple[float, ...] = ()
    ladder_totals: tuple[float, ...] = ()
    prediction_cells: int | None = None
    sampling_options: tuple[SamplingOption, ...] = ()
    recommended: SamplingOption | None = None
    seeds: int
    subsample: Subsample
    notes: tuple[str, ...] = ()

    def list_columns(self) -> list[str]:
        """Return the columns of `to_rows`, even if there is no control."""
        return ["control", "total", "gain", "margin", *(f"points:{name}" for name in self.metrics)]

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per control, with the points of every metric."""
        return [
            {"control": control.name, "total": control.total, "gain": control.gain, "margin": control.margin}
            | {f"points:{name}": control.points.get(name) for name in self.metrics}
            for control in self.controls
        ]
