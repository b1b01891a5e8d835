"""Ranking of teams: select each team's upload on each board, combine the boards, and resample the ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.schemas.ranking import (
    RankedBoard,
    RankedTeam,
    ResamplingUnit,
    SelectedUpload,
    TeamRanking,
    UploadSelection,
)
from vecheck.scoring.rank_intervals import (
    RESAMPLE_COUNT,
    TOTAL_DECIMALS,
    RankInterval,
    ScoreSample,
    compute_rank_intervals,
    resample_best_total,
)
from vecheck.submissions.boards import Board, Upload
from vecheck.submissions.eligibility import Eligibility, determine_eligibility
from vecheck.submissions.ranking_notes import iter_private_notes, iter_public_notes
from vecheck.submissions.store import format_timestamp
from vecheck.submissions.team_tables import Decision

# With fewer groups, their variance is too uncertain to give a useful interval, so they count as fixed.
_MIN_RESAMPLED_GROUP_COUNT = 5

type _UploadsByTeam = Mapping[str, Sequence[Upload]]


def build_team_ranking(
    boards: Sequence[Board],
    teams: Mapping[str, str],
    decisions: Sequence[Decision],
    select: UploadSelection,
    deadline: datetime | None,
) -> TeamRanking:
    """Rank the teams that have an eligible upload on any of `boards`."""
    eligibility = determine_eligibility(boards, teams, decisions, deadline)
    board_counts = Counter(board.task or board.name for board in boards)
    ranked_boards = [
        RankedBoard(
            board=board.name,
            task=board.task or board.name,
            weight=1 / board_counts[board.task or board.name],
            resampled=_find_resampling_units(eligibility.uploads[board.name], select),
        )
        for board in boards
    ]
    uses_arrival_times = select == "last" or deadline is not None
    return TeamRanking(
        teams=tuple(_rank_teams(ranked_boards, eligibility, select)),
        excluded=tuple(eligibility.excluded),
        admitted=tuple(eligibility.admitted),
        boards=tuple(ranked_boards),
        select=select,
        deadline=deadline.isoformat() if deadline else None,
        notes=tuple(iter_public_notes(ranked_boards, eligibility)),
        private_notes=tuple(
            iter_private_notes(boards, ranked_boards, eligibility, teams, uses_arrival_times=uses_arrival_times)
        ),
    )


def _list_candidates(uploads: Sequence[Upload], select: UploadSelection) -> Sequence[Upload]:
    """Return those of one team's uploads, which are in order of arrival, from which the best one is selected."""
    return uploads if select == "best" else uploads[-1:]


def _get_total(upload: Upload) -> float:
    return upload.receipt.report.total or 0.0


def _get_group_totals(upload: Upload) -> dict[str, float]:
    return {group.group: group.total for group in upload.receipt.report.groups if group.total is not None}


def _find_resampling_units(uploads_by_team: _UploadsByTeam, select: UploadSelection) -> tuple[ResamplingUnit, ...]:
    """Return the units that every candidate can be resampled by. The variance of groups includes that of the others."""
    candidates = [upload for uploads in uploads_by_team.values() for upload in _list_candidates(uploads, select)]
    if not candidates:
        return ()
    if all(len(_get_group_totals(upload)) >= _MIN_RESAMPLED_GROUP_COUNT for upload in candidates):
        return ("groups",)
    units: tuple[ResamplingUnit, ...] = ()
    if all(len(upload.receipt.report.seed_totals) > 1 for upload in candidates):
        units += ("seeds",)
    if all(upload.receipt.report.noise for upload in candidates):
        units += ("cells",)
    return units


def _build_score_sample(upload: Upload, board: RankedBoard) -> ScoreSample:
    receipt = upload.receipt
    content_key = f"{board.board} {receipt.content_fingerprint or receipt.sha256}"
    if "groups" in board.resampled:
        names, totals = zip(*sorted(_get_group_totals(upload).items()), strict=True)
        return ScoreSample(_get_total(upload), totals, f"{board.board} {names}", None, content_key)
    return ScoreSample(_get_total(upload), receipt.report.seed_totals, board.board, receipt.report.noise, content_key)


def _select_upload(uploads: Sequence[Upload], select: UploadSelection) -> SelectedUpload:
    upload = max(_list_candidates(uploads, select), key=_get_total)
    return SelectedUpload(
        path=upload.path,
        sha256=upload.receipt.sha256,
        received_at=format_timestamp(upload.received_at.timestamp()),
        total=_get_total(upload),
        upload_count=len(uploads),
    )


def _resample_team_total(
    team: str, boards: Sequence[RankedBoard], eligibility: Eligibility, select: UploadSelection
) -> Float64Array:
    totals = np.zeros(RESAMPLE_COUNT)
    for board in boards:
        if uploads := eligibility.uploads[board.board].get(team):
            samples = [_build_score_sample(upload, board) for upload in _list_candidates(uploads, select)]
            totals += board.weight * resample_best_total(samples)
    return totals


def _rank_teams(boards: Sequence[RankedBoard], eligibility: Eligibility, select: UploadSelection) -> list[RankedTeam]:
    """Return the teams, best first. Teams with equal totals share a rank, and are in order of name."""
    selections: dict[str, dict[str, SelectedUpload]] = {}
    totals: dict[str, float] = {}
    for board in boards:
        for team, uploads in eligibility.uploads[board.board].items():
            selections.setdefault(team, {})[board.board] = selection = _select_upload(uploads, select)
            totals[team] = totals.get(team, 0) + board.weight * selection.total
    names = sorted(totals, key=lambda team: (-round(totals[team], TOTAL_DECIMALS), team))
    rounded_totals = [round(totals[team], TOTAL_DECIMALS) for team in names]
    intervals: dict[str, RankInterval] = {}
    if names and all(board.resampled for board in boards if eligibility.uploads[board.board]):
        resampled_totals = [_resample_team_total(team, boards, eligibility, select) for team in names]
        intervals = dict(zip(names, compute_rank_intervals(rounded_totals, resampled_totals), strict=True))
    return [
        RankedTeam.model_validate(
            {"team": team, "rank": rounded_totals.index(total) + 1, "total": totals[team], "uploads": selections[team]}
            | (intervals[team]._asdict() if intervals else dict.fromkeys(RankInterval._fields))
        )
        for team, total in zip(names, rounded_totals, strict=True)
    ]
