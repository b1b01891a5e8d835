"""Evaluation of an upload into participant feedback. Errors leave this module only in their redacted, public form."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from vecheck.api.intake import check_isolated
from vecheck.platforms.archive import find_prediction
from vecheck.platforms.board import BoardConfig, extract_ground_truth, read_board_config
from vecheck.schemas import FileScore, Report
from vecheck.schemas.errors import redact_error
from vecheck.schemas.text import escape_unprintable, truncate_text
from vecheck.submissions.messages import format_participant_message, open_private_log, to_public_report

TOTAL_SCORE_KEY = "total"
_MIN_MESSAGE_LENGTH = 40  # characters; a shorter excerpt of a finding's message is uninformative


@dataclass(frozen=True)
class ParticipantFeedback:
    """Everything that a participant may learn about an upload, and the only result that platform modules receive.

    Either `report` or `error_message` is set. `scores` has only points, as raw values and anchors describe the target.
    """

    report: Report | None = None
    scores: dict[str, float] = field(default_factory=dict)
    error_message: str = ""

    @classmethod
    def from_file_score(cls, result: FileScore) -> Self:
        """Reduce `result` to its public report and its points, rounded because each digit leaks target data."""
        points = {name: metric.points for name, metric in result.metrics.items()}
        points |= dict.fromkeys(result.unusable_anchors, 0.0)  # a leaderboard requires a value for every column
        scores = {} if result.total is None else {TOTAL_SCORE_KEY: result.total} | points
        return cls(to_public_report(result), {name: round(value, 2) for name, value in scores.items()})

    @property
    def is_accepted(self) -> bool:
        """Whether the verdict is valid or suspect."""
        return self.report is not None and self.report.accepted

    def format_message(self) -> str:
        """Format the complete feedback as text: the error message, or the findings and the points."""
        if self.report is None:
            return f"{self.error_message}\n"
        score_lines = "".join(f"{name}: {points:.2f}\n" for name, points in self.scores.items())
        message = format_participant_message(self.report)
        return f"{message}\nPoints, of 100 in total:\n{score_lines}" if score_lines else message

    def format_summary(self, max_length: int) -> str:
        """Explain a rejected or suspect upload in at most `max_length` characters. Return "" for a valid one."""
        if self.report is None:
            return truncate_text(self.error_message, max_length - len("..."))
        return _summarize_findings(self.report, max_length)


def _summarize_findings(report: Report, max_length: int) -> str:
    """List each code that determines the verdict, with as much of its first message as fits."""
    severity = "warning" if report.accepted else "error"
    messages = {finding.code: finding.message for finding in reversed(report.findings) if finding.severity == severity}
    if not messages:
        return ""
    prefix = f"Your file is {report.verdict}."
    suffix = "Tell the organisers." if report.verdict == "unchecked" else "`vecheck check` shows how to fix it."
    codes = list(reversed(messages))
    length_per_code = (max_length - len(prefix) - len(suffix) - 1) // len(codes)
    if any(length_per_code - len(code) < _MIN_MESSAGE_LENGTH for code in codes):
        return truncate_text(f"{prefix} {' '.join(codes)}. {suffix}", max_length - len("..."))
    excerpts = (truncate_text(f"[{code}] {messages[code]}", length_per_code - len("... ")) for code in codes)
    return " ".join([prefix, *excerpts, suffix])


def check_upload(upload_path: Path, load_board_config: Callable[[], BoardConfig]) -> ParticipantFeedback:
    """Validate an upload without scoring it. Errors from `load_board_config` are redacted too."""
    return _collect_feedback(
        upload_path, lambda temp_directory: _evaluate_upload(upload_path, load_board_config(), temp_directory)
    )


def score_upload(upload_path: Path, find_ground_truth: Callable[[], Path]) -> ParticipantFeedback:
    """Validate and score an upload. `find_ground_truth` is a callback so that its errors are redacted too."""

    def compute_score(temp_directory: Path) -> FileScore:
        ground_truth_path = find_ground_truth()
        return _evaluate_upload(upload_path, read_board_config(ground_truth_path), temp_directory, ground_truth_path)

    return _collect_feedback(upload_path, compute_score)


def _evaluate_upload(
    upload_path: Path, board_config: BoardConfig, temp_directory: Path, ground_truth_path: Path | None = None
) -> FileScore:
    contract = board_config.restore_contract()
    prediction = find_prediction(upload_path, temp_directory, contract.limits.file_bytes)
    target, reference = extract_ground_truth(ground_truth_path, temp_directory) if ground_truth_path else (None, None)
    return check_isolated(
        prediction.path,
        contract,
        name=prediction.display_name,
        target=target,
        reference=reference,
        seeds=board_config.seeds,
        subsample=board_config.subsample,
    )


def _collect_feedback(upload_path: Path, evaluate_in_directory: Callable[[Path], FileScore]) -> ParticipantFeedback:
    """Call `evaluate_in_directory` with a temporary directory, and convert its result or error to feedback."""
    try:
        with tempfile.TemporaryDirectory(prefix="vecheck-") as temp_directory:
            return ParticipantFeedback.from_file_score(evaluate_in_directory(Path(temp_directory)))
    except Exception as error:
        redacted_error = redact_error(error)
        _log_private_error(f"{upload_path}: {redacted_error.private}")
        return ParticipantFeedback(error_message=redacted_error.public)


def _log_private_error(message: str) -> None:
    # An OSError raised here would print a traceback with the private error in its exception chain.
    with suppress(OSError), open_private_log() as log:
        log.write(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {escape_unprintable(message)}\n")
