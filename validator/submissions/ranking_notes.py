"""Notes on a ranking of teams: the limits of its intervals, and what the organiser should review."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from vecheck.schemas.ranking import RankedBoard, ResamplingUnit
from vecheck.schemas.text import format_count, format_examples, quote_value
from vecheck.submissions.boards import Board, Upload
from vecheck.submissions.duplicates import DuplicateIndex
from vecheck.submissions.eligibility import STALE_REASON, UNSCORED_REASON, Eligibility
from vecheck.submissions.team_tables import find_team, list_path_prefixes

_INTERVAL_WARNINGS: dict[tuple[ResamplingUnit, ...], str] = {
    (): "have one seed and no measured sampling noise, so no team has an interval or a probability",
    ("cells",): "have one seed, so the intervals omit the sampling of the target and may be too narrow",
    ("seeds",): "have no measured sampling noise, so the intervals omit that of the uploads and may be too narrow",
}


def iter_public_notes(boards: Sequence[RankedBoard], eligibility: Eligibility) -> Iterator[str]:
    """Yield the limits of the ranking that its readers need. They name no upload and no directory."""
    for board in boards:
        uploads = _list_eligible_uploads(eligibility, board.board)
        if uploads and (warning := _INTERVAL_WARNINGS.get(board.resampled)):
            yield f"Warning: scores on {board.board} {warning}."
        if len({(upload.receipt.tool_version, len(upload.receipt.report.seed_totals)) for upload in uploads}) > 1:
            yield f"Warning: scores on {board.board} differ in their number of seeds or their version of vecheck."
        if unchecked_count := sum(upload.receipt.target_cells is None for upload in uploads):
            yield (
                f"Warning: on {board.board}, the comparison with the target's cells is missing for "
                f"{format_count(unchecked_count, 'upload')}."
            )


def iter_private_notes(
    boards: Sequence[Board],
    ranked_boards: Sequence[RankedBoard],
    eligibility: Eligibility,
    teams: Mapping[str, str],
    *,
    uses_arrival_times: bool,
) -> Iterator[str]:
    """Yield what the organiser should review before publishing."""
    for board, ranked_board in zip(boards, ranked_boards, strict=True):
        uploads = _list_eligible_uploads(eligibility, board.name)
        yield from board.private_notes
        if uploads and board.is_sampled and ranked_board.resampled in _INTERVAL_WARNINGS:
            yield f"For complete intervals, run intake on {board.directory} with --target, --reference and --seeds 5."
        if board.task is None and len(boards) > 1:
            yield f"Warning: {board.directory} does not store its contract, so {board.name} counts as its own task."
        if uses_arrival_times and any(upload.receipt.tool_version.startswith("0.1.") for upload in board.uploads):
            yield f"Warning: {board.directory} has arrival times from version 0.1, which a sender could set."
        yield from _iter_copy_notes(board, uploads, teams)
    unscored_paths = {entry.path for entry in eligibility.excluded if entry.reason in (STALE_REASON, UNSCORED_REASON)}
    yield from _format_list_note("to rank these uploads, put them in the inbox and run intake", unscored_paths)
    yield from _iter_team_notes({upload.path for board in boards for upload in board.uploads}, eligibility, teams)


def _iter_team_notes(paths: Collection[str], eligibility: Eligibility, teams: Mapping[str, str]) -> Iterator[str]:
    prefixes = {prefix for path in paths for prefix in list_path_prefixes(path)}
    yield from _format_list_note("these paths in the table of teams match no upload", teams.keys() - prefixes)
    unlisted_paths = [path for path in paths if teams.keys().isdisjoint(list_path_prefixes(path))]
    if teams:
        unlisted_teams = {find_team(path, teams) for path in unlisted_paths} - set(teams.values())
        yield from _format_list_note("these teams are not in the table, and are named by their paths", unlisted_teams)
    else:
        top_level_paths = [path for path in unlisted_paths if "/" not in path]
        yield from _format_list_note("these uploads are in no directory, so each is its own team", top_level_paths)
    all_teams = {find_team(path, teams) for path in paths}
    spellings: dict[str, list[str]] = {}
    for team in all_teams:
        spellings.setdefault(team.casefold(), []).append(team)
    similar_names = [team for names in spellings.values() if len(names) > 1 for team in names]
    yield from _format_list_note("these teams differ only in case, and are ranked separately", similar_names)
    unranked_teams = all_teams.difference(*eligibility.uploads.values())
    yield from _format_list_note("these teams have no eligible upload, and are not ranked", unranked_teams)


def _list_eligible_uploads(eligibility: Eligibility, board_name: str) -> list[Upload]:
    return [upload for uploads in eligibility.uploads[board_name].values() for upload in uploads]


def _iter_copy_notes(board: Board, uploads: Sequence[Upload], teams: Mapping[str, str]) -> Iterator[str]:
    """Name every one of `uploads` that repeats or resembles another team's, as each may need a decision."""
    duplicate_index = DuplicateIndex(upload.receipt for upload in board.uploads)
    for upload in uploads:
        originals = {
            "repeats": duplicate_index.find_original_path(upload.receipt),
            "shares cells with": upload.similar_to,
        }
        for relation, path in originals.items():
            if path and (other_team := find_team(path, teams)) != find_team(upload.path, teams):
                yield (
                    f"Warning: {quote_value(upload.path)} {relation} {quote_value(path)}, of the team "
                    f"{quote_value(other_team)}. It counts on {board.name} unless a decision excludes it."
                )
                break


def _format_list_note(description: str, names: Collection[str]) -> Iterator[str]:
    if names:
        yield f"Warning: {description}: {format_examples(map(quote_value, sorted(names)), len(names))}."
