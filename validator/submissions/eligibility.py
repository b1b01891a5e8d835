"""Which uploads count for a ranking: the automatic exclusions, and the organiser's decisions that override them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from vecheck.profiling.thresholds import MAX_TARGET_CELL_FRACTION
from vecheck.schemas import VecheckError
from vecheck.schemas.ranking import UploadDecision
from vecheck.schemas.text import quote_value
from vecheck.submissions.boards import Board, Upload
from vecheck.submissions.team_tables import Decision, find_team, match_decisions, normalize_path

# Reasons are published, so they contain no measurement of the target.
LEAK_REASON = "It is marked as holding the target's cells."
LATE_REASON = "It arrived after the deadline."
UNSCORED_REASON = "It has no score."
STALE_REASON = "It was scored under an earlier contract, target or subsample."


@dataclass
class Eligibility:
    """The outcome for all uploads. `uploads` has the eligible ones by board name and team, in order of arrival."""

    uploads: dict[str, dict[str, list[Upload]]] = field(default_factory=dict)
    excluded: list[UploadDecision] = field(default_factory=list)
    admitted: list[UploadDecision] = field(default_factory=list)


def _is_leak(upload: Upload) -> bool:
    leaked_fraction = upload.receipt.target_cells or 0
    return leaked_fraction >= MAX_TARGET_CELL_FRACTION or "population-target-cells" in upload.receipt.report.codes


def _is_applicable(decision: Decision, upload: Upload) -> bool:
    """Admission needs a score. A leak must be named by its own path, so that admitting a late team admits no leak."""
    is_admissible = not _is_leak(upload) or decision.path == normalize_path(upload.path)
    return not decision.is_admitted or (is_admissible and upload.receipt.report.total is not None)


def _find_exclusion_reason(upload: Upload, deadline: datetime | None) -> str | None:
    conditions = {
        LEAK_REASON: _is_leak(upload),
        LATE_REASON: deadline is not None and upload.received_at > deadline,
        UNSCORED_REASON: upload.receipt.report.total is None,
        STALE_REASON: not upload.is_comparable,
    }
    return next((reason for reason, applies in conditions.items() if applies), None)


def determine_eligibility(
    boards: Sequence[Board], teams: Mapping[str, str], decisions: Sequence[Decision], deadline: datetime | None
) -> Eligibility:
    """Assign each upload to its team, or record why it is excluded. An invalid upload is listed only if it is a leak.

    Raises:
        VecheckError: A decision matches no upload, or none that it can admit.
    """
    eligibility = Eligibility({board.name: {} for board in boards})
    used_decisions: set[Decision] = set()
    for board in boards:
        for upload in sorted(board.uploads, key=lambda upload: (upload.received_at, upload.path)):
            matches = match_decisions(decisions, upload.path, board.name, upload.receipt.sha256)
            matches = [decision for decision in matches if _is_applicable(decision, upload)]
            used_decisions.update(matches)
            team = find_team(upload.path, teams)
            _record_upload(eligibility, upload, board.name, team, next(iter(matches), None), deadline)
    for decision in decisions:
        if decision not in used_decisions:
            subject = "scored upload that it can admit" if decision.is_admitted else "upload"
            hint = ", and check the board and the sha256" if decision.board or decision.sha256 else ""
            raise VecheckError(
                f"{decision.location}: {quote_value(decision.path)} matches no {subject}. "
                f"Give the path as in summary.csv{hint}."
            )
    return eligibility


def _record_upload(
    eligibility: Eligibility,
    upload: Upload,
    board_name: str,
    team: str,
    decision: Decision | None,
    deadline: datetime | None,
) -> None:
    def build_entry(reason: str, overrides: str | None = None) -> UploadDecision:
        sha256 = upload.receipt.sha256
        return UploadDecision(
            path=upload.path, reason=reason, team=team, board=board_name, sha256=sha256, overrides=overrides
        )

    reason = _find_exclusion_reason(upload, deadline)
    if decision and decision.is_admitted:
        eligibility.admitted.append(build_entry(decision.reason, reason))
        reason = None
    elif decision:
        reason = decision.reason
    if reason is None:
        eligibility.uploads[board_name].setdefault(team, []).append(upload)
    elif decision or reason == LEAK_REASON or upload.receipt.report.verdict != "invalid":
        eligibility.excluded.append(build_entry(reason))
