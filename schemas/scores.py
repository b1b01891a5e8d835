"""The result models of scoring. An undefined value is None, and `undefined` gives the reason."""

from typing import Any, Literal, Self

from pydantic import Field

from vecheck.schemas.base import ContractBoundModel, DataFrame, FrozenModel, RenderableResult, StoredModel, TabularModel
from vecheck.schemas.errors import VecheckError
from vecheck.schemas.plot_data import ComparisonPlotData
from vecheck.schemas.report import Report
from vecheck.schemas.scoring import MetricDirection, Penalty, Subsample
from vecheck.schemas.text import format_examples, quote_value


class MetricSkill(StoredModel):
    """The score of one metric. `points` is 100 × weight × skill × gate."""

    raw: float | None
    floor: float
    ceiling: float
    skill: float
    points: float
    weight: float
    better: MetricDirection
    gate: float = 1.0
    floor_skill: float = Field(default=0.5, exclude_if=lambda skill: skill == 0.5)  # the skill at `floor`

    @property
    def points_left(self) -> float:
        """The metric's maximum points minus `points`."""
        return 100 * self.weight - self.points


def _build_skill_rows(metrics: dict[str, MetricSkill]) -> list[dict[str, object]]:
    return [{"metric": name, **metric.model_dump()} for name, metric in metrics.items()]


class Skill(RenderableResult, ContractBoundModel):
    """Raw metric values converted to skills, points and a total."""

    schema_version: Literal[1] = 1
    total: float
    metrics: dict[str, MetricSkill]

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per metric."""
        return _build_skill_rows(self.metrics)


AttributionCause = Literal["cell-types", "co-expression", "spread", "zeros", "gene-means", "size", "shape", "positions"]


class Why(StoredModel):
    """One cause of lost points. `points` is the gain in the total when only `cause` is corrected from the target.

    `reachable_points` is the measured gain of `advice`, which `script` applies without the target. If no remedy gains,
    both are None and `advice` is empty.
    """

    cause: AttributionCause
    points: float
    evidence: str
    advice: str = ""
    reachable_points: float | None = None
    script: str | None = None


class ScoreDifference(StoredModel):
    """A difference in points, with its 95% interval."""

    difference: float
    low: float
    high: float


class ScoreLead(ScoreDifference):
    """The lead of the file `of`, which ranks directly above this one, in the total and per metric."""

    of: str
    metrics: dict[str, ScoreDifference]


class SamplingNoise(StoredModel):
    """Standard deviations under resampling of the prediction's cells, estimated from `draws` half-samples."""

    draws: int
    total: float
    metrics: dict[str, float]


class GroupRawValues(FrozenModel):
    """The raw metric values behind the score of one group. They do not depend on the weights of the metrics.

    `half_samples` has an entry for each draw of the sampling noise, and every other field has one for each seed.
    """

    seeds: tuple[int, ...]
    floors: tuple[dict[str, float | None], ...]
    ceilings: tuple[dict[str, float | None], ...]
    prediction: tuple[dict[str, float | None], ...]
    unchanged: tuple[dict[str, float | None], ...]
    half_samples: tuple[dict[str, float | None], ...]


class GroupScore(StoredModel):
    """The score of one group of the target. If the group was left out, `total` is None and `error` gives the reason."""

    group: str
    metrics: dict[str, MetricSkill] = {}
    total: float | None = None
    unchanged: float | None = None
    prediction_cells: int = 0
    target_cells: int = 0
    undefined: dict[str, str] = {}
    unusable_anchors: dict[str, str] = {}
    why: tuple[Why, ...] = ()
    gene_columns: dict[str, Any] = Field(default={}, exclude=True, repr=False)  # never stored
    error: str | None = None


def build_group_columns(groups: tuple[GroupScore, ...]) -> dict[str, object]:
    """Return the total of each group, under its column name in a table that has one row per file or fold."""
    return {f"group:{group.group}": group.total for group in groups}


class FileScore(Report):
    """A report and, if the file was accepted, its score. With several seeds, every value is the mean over them.

    `unusable_anchors` gives the reason for each ranked metric that was left out of `metrics`. `private_codes` are the
    codes of the findings that describe the target, the reference or another upload. `groups` are the target's, and
    `ignored_groups` are those that only the prediction has.
    """

    total: float | None = None
    metrics: dict[str, MetricSkill] = {}
    undefined: dict[str, str] = {}
    unusable_anchors: dict[str, str] = {}
    seed_totals: tuple[float, ...] = ()
    seed_points: dict[str, tuple[float, ...]] = {}
    spread: float | None = None
    unchanged: float | None = None
    noise: SamplingNoise | None = None
    rank: int | None = None
    lead: ScoreLead | None = None
    within_noise_of: str | None = None
    why: tuple[Why, ...] = ()
    gene_columns: dict[str, Any] = Field(default={}, exclude=True, repr=False)  # never stored
    groups: tuple[GroupScore, ...] = ()
    ignored_groups: tuple[str, ...] = ()
    target_plot_data: ComparisonPlotData | None = Field(default=None, exclude=True, repr=False)  # never stored
    raw_values: tuple[GroupRawValues, ...] = Field(default=(), exclude=True, repr=False)  # one for each scored group
    private_codes: tuple[str, ...] = ()

    @classmethod
    def from_report(cls, report: Report) -> Self:
        """Create an unscored result with the fields of `report`."""
        return cls(**dict(report))

    def remove_score(self) -> FileScore:
        """Return an unscored copy, which retains `private_codes`."""
        return FileScore(**dict(self.to_report()), private_codes=self.private_codes)

    def to_report(self) -> Report:
        """Return the validation report without the score fields."""
        return Report(**{key: getattr(self, key) for key in Report.model_fields})

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per metric, followed by one per group and metric."""
        return _build_skill_rows(self.metrics) + [
            row | {"group": group.group} for group in self.groups for row in _build_skill_rows(group.metrics)
        ]

    def to_gene_dataframe(self) -> DataFrame:
        """Return one row per gene, or per group and gene, with the largest error of a mean first.

        Raises:
            VecheckError: The result was not scored with `why=True`, or was loaded from JSON.
        """
        import pandas as pd

        tables = [{"group": group.group, **group.gene_columns} for group in self.groups if group.gene_columns]
        if not (tables or self.gene_columns):
            raise VecheckError("This result has no table of genes. Score an accepted prediction with `why=True`.")
        frame = pd.concat(map(pd.DataFrame, tables or [self.gene_columns]))
        return frame.sort_values("difference", key=abs, ascending=False, kind="stable", ignore_index=True)

    def format_group_warnings(self) -> list[str]:
        """Describe the groups that only the target has, and those that only the prediction has."""
        missing_names = [group.group for group in self.groups if group.total is not None and not group.prediction_cells]
        names_by_description = {
            "these groups score 0, because the prediction lacks them": missing_names,
            "these groups were ignored, because the target lacks them": list(self.ignored_groups),
        }
        return [
            f"Warning: {description}: {format_examples(map(quote_value, names), len(names))}."
            for description, names in names_by_description.items()
            if names
        ]

    def summary_row(self) -> dict[str, object]:
        """Return the result as one flat dictionary, for a logger. This is the public name of `to_summary_row`."""
        return self.to_summary_row()

    def to_summary_row(self) -> dict[str, object]:
        """Return this file's row of the ranking, with the points per metric, per cause and per group."""
        return {
            "path": self.path,
            "verdict": self.verdict,
            "rank": self.rank,
            "total": self.total,
            "unchanged": self.unchanged,
            "lead": self.lead and self.lead.difference,
            "lead_low": self.lead and self.lead.low,
            "lead_high": self.lead and self.lead.high,
            "within_noise_of": self.within_noise_of,
            "codes": " ".join(sorted(self.codes)),
            **{name: metric.points for name, metric in self.metrics.items()},
            **{f"why_{attribution.cause}": attribution.points for attribution in self.why},
            **build_group_columns(self.groups),
        }


class Score(RenderableResult):
    """The result of `score`. `unchanged` is the total obtained by submitting the reference cells.

    `target` and `reference` name the stages, and `gate` is the contract's penalty rule.
    """

    schema_version: Literal[1] = 1
    files: tuple[FileScore, ...]
    seeds: int
    subsample: Subsample
    target: str | None = None
    reference: str | None = None
    gate: Penalty | None = None
    unchanged: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def ranked_files(self) -> list[FileScore]:
        """The files in rank order, followed by the unranked ones."""
        return sorted(self.files, key=lambda file: file.rank or len(self.files) + 1)

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per file in rank order, with the points of every metric."""
        return [file.to_summary_row() for file in self.ranked_files]


class Fold(StoredModel):
    """One held-out stage, predicted by `method` from the stages `given`. On failure, `error` is set, not `total`."""

    time: float
    given: tuple[float, ...]
    method: str = "predict"
    total: float | None = None
    metrics: dict[str, MetricSkill] = {}
    groups: tuple[GroupScore, ...] = ()
    baselines: dict[str, float | None] = {}
    error: str | None = None
    report: Report | None = None
    target_plot_data: ComparisonPlotData | None = Field(default=None, exclude=True, repr=False)
    notes: tuple[str, ...] = ()


class MethodScore(StoredModel):
    """A method's mean total over the held-out stages `times`, with its 95% interval. It is unranked without any."""

    method: str
    rank: int | None = None
    total: float | None = None
    low: float | None = None
    high: float | None = None
    times: tuple[float, ...] = ()
    lead: ScoreLead | None = None
    within_noise_of: str | None = None


class Backtest(RenderableResult, ContractBoundModel):
    """The result of `backtest`, with one fold per held-out stage and method. `ranking` compares several methods."""

    schema_version: Literal[1] = 1
    folds: tuple[Fold, ...]
    ranking: tuple[MethodScore, ...] = ()
    seeds: int
    subsample: Subsample
    notes: tuple[str, ...] = ()

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per fold, with the totals of the baselines and the points of every metric."""
        return [
            {"time": fold.time, "given": " ".join(map(str, fold.given)), "total": fold.total, "error": fold.error}
            | fold.baselines
            | {name: metric.points for name, metric in fold.metrics.items()}
            | build_group_columns(fold.groups)
            | {"method": fold.method}
            for fold in self.folds
        ]


class Standing(TabularModel):
    """A team's score on each task, and their sum."""

    tasks: dict[str, float]
    overall: float

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per task."""
        return [{"task": task, "score": score} for task, score in self.tasks.items()]
