"""The records that `intake` stores and returns."""

from typing import Literal

from vecheck.schemas.base import RenderableResult, StoredModel
from vecheck.schemas.plot_data import PlotData
from vecheck.schemas.report import Verdict
from vecheck.schemas.scores import FileScore, build_group_columns

INTAKE_SUMMARY_COLUMNS = (
    "path", "verdict", "rank", "total", "repeat_of", "codes", "sha256", "content_fingerprint", "checked_at", "receipt",
    "received_at", "tool_version", "contract_version", "similar_to", "shared_cells", "target_cells", "within_noise_of",
)  # fmt: skip


class UploadMetadata(StoredModel):
    """Metadata of one upload. Timestamps are ISO 8601, in UTC.

    `sha256` is the hash of the validated bytes, or null if they were unreadable. `target_cells`, for the organiser
    only, is the fraction of the upload's cells that are copies of target cells, or null if it was not scored.
    """

    sha256: str | None
    content_fingerprint: str | None
    checked_at: str
    target_cells: float | None = None


class Receipt(UploadMetadata):
    """The record of one check. `received_at` is when `intake` first saw this content under this file name."""

    schema_version: Literal[1] = 1
    tool_version: str
    received_at: str
    contract_sha256: str
    scoring_sha256: str | None
    against_sha256: str | None = None
    report: FileScore
    evidence: PlotData | None


class Submission(UploadMetadata, FileScore):
    """One file of an inbox. `receipt` is a path relative to the output directory.

    `shared_cells` is the fraction of its cells that also occur in the earlier upload `similar_to`. Both are null if
    there is no such upload, and both are for the organiser only. A result saved by version 0.1 lacks `tool_version`
    and `received_at`.
    """

    tool_version: str | None = None
    received_at: str | None = None
    receipt: str
    repeat_of: str | None = None
    similar_to: str | None = None
    shared_cells: float | None = None

    def to_summary_row(self) -> dict[str, object]:
        """Return this file's row of summary.csv, with the points of every metric and the total of every group."""
        row = {column: getattr(self, column) for column in INTAKE_SUMMARY_COLUMNS}
        row["codes"] = " ".join(sorted(self.codes))
        return row | {name: metric.points for name, metric in self.metrics.items()} | build_group_columns(self.groups)


class SubmissionRevision(StoredModel):
    """A file whose verdict or rank differs from the stored one. `old_verdict` is null for a new file."""

    path: str
    old_verdict: Verdict | None
    new_verdict: Verdict
    old_rank: int | None
    new_rank: int | None


class Intake(RenderableResult):
    """The result of `intake`. `waiting` names incomplete uploads, which are unchecked. A dry run fills `changes`."""

    schema_version: Literal[1] = 1
    files: tuple[Submission, ...]
    newly_checked: int
    waiting: tuple[str, ...] = ()
    dry_run: bool = False
    changes: tuple[SubmissionRevision, ...] = ()
    notes: tuple[str, ...] = ()

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per file, as in summary.csv."""
        return [file.to_summary_row() for file in self.files]
