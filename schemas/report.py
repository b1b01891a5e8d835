"""The result models of `check`."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from vecheck.schemas.base import ContractBoundModel, RenderableResult, StoredModel
from vecheck.schemas.contract import Severity
from vecheck.schemas.errors import VecheckError
from vecheck.schemas.plot_data import PlotData

Verdict = Literal["valid", "invalid", "unchecked", "suspect"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
EXIT_STATUS_BY_VERDICT: dict[Verdict, int] = {"unchecked": 2, "invalid": 1, "suspect": 3, "valid": 0}


def get_exit_status(verdicts: Iterable[Verdict]) -> int:
    """Return the exit status of the most severe verdict, or 0 if `verdicts` is empty."""
    distinct_verdicts = set(verdicts)
    return next((status for verdict, status in EXIT_STATUS_BY_VERDICT.items() if verdict in distinct_verdicts), 0)


class Finding(StoredModel):
    """One rule violation. In `hint`, indented lines are code or commands; `script` is the Python code among them.

    `count` is the number of affected cells, genes, values or labels, and `examples` names the first few.
    """

    code: str
    severity: Severity
    location: str
    message: str
    hint: str
    script: str = ""
    count: int | None = None
    examples: tuple[str, ...] = ()


class SkippedRules(StoredModel):
    """Rules that apply under the contract but could not run."""

    codes: tuple[str, ...]
    reason: str


class MatrixSummary(StoredModel):
    """Statistics of X as the scorer reads it. `min`, `max` and `mean` are null if any value is not finite."""

    cells: int
    genes: int
    min: float | None
    max: float | None
    mean: float | None
    nonzero: int


class GeneChange(StoredModel):
    """A gene's mean log expression in the prediction, minus that in a released stage."""

    gene: str
    difference: float


class KnockoutChange(StoredModel):
    """The change of the contract's knocked-out gene. Both numbers are null if the gene is not in the panel."""

    gene: str
    difference: float | None
    stage_mean: float | None


class ChangeSummary(StoredModel):
    """How a prediction differs from `stage`, the last released stage. In a score, that is the reference.

    `trend_correlation` correlates the genes' changes with those from `previous_stage` to `stage`.
    `detected_gene_ratio` divides the mean number of non-zero genes in a cell by the stage's.
    `copied_stage` names the stage whose cells the prediction consists of, if there is one.
    """

    stage: str
    sampled_cell_count: int
    genes_up: tuple[GeneChange, ...]
    genes_down: tuple[GeneChange, ...]
    previous_stage: str | None = None
    trend_correlation: float | None = None
    distinct_cell_count: int
    detected_gene_ratio: float | None
    knockout: KnockoutChange | None = None
    copied_stage: str | None = None


class Report(RenderableResult, ContractBoundModel):
    """The verdict and the findings for one file."""

    path: str
    verdict: Verdict
    matrix: MatrixSummary | None = None
    change: ChangeSummary | None = None
    findings: tuple[Finding, ...] = ()
    skipped: tuple[SkippedRules, ...] = ()
    notes: tuple[str, ...] = ()
    evidence: PlotData | None = Field(default=None, exclude=True, repr=False)

    @property
    def accepted(self) -> bool:
        """True for `valid` and `suspect`: the file meets the contract."""
        return self.verdict in ("valid", "suspect")

    @property
    def codes(self) -> set[str]:
        """The rule codes of the findings."""
        return {finding.code for finding in self.findings}

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per finding."""
        return [finding.model_dump() for finding in self.findings]

    def to_summary_row(self) -> dict[str, object]:
        """Return this file's row in a table of several files."""
        return {"path": self.path, "verdict": self.verdict, "codes": " ".join(sorted(self.codes))}


class Reports(RenderableResult):
    """The reports on several files."""

    schema_version: Literal[1] = 1
    files: tuple[Report, ...]

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per file."""
        return [file.to_summary_row() for file in self.files]


class NotScoredError(VecheckError):
    """The prediction failed validation; `report` has the findings."""

    def __init__(self, report: Report) -> None:
        messages = [finding.message for finding in report.findings]
        super().__init__(" ".join([f"{report.path} is {report.verdict}.", *messages]))
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[Report]]:
        return type(self), (self.report,)
