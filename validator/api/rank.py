"""The final ranking of a challenge: `vecheck.rank_teams`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time
from pathlib import Path

from vecheck.config.resolver import StrPath
from vecheck.schemas import VecheckError
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.ranking import TeamRanking, UploadSelection
from vecheck.schemas.text import quote_value
from vecheck.submissions.boards import read_boards
from vecheck.submissions.team_ranking import build_team_ranking
from vecheck.submissions.team_tables import read_decisions, read_teams


@validate_arguments
def rank_teams(
    intake_directories: StrPath | Iterable[StrPath],
    *,
    teams: StrPath | Mapping[str, str] | None = None,
    select: UploadSelection = "best",
    deadline: str | date | None = None,
    decisions: StrPath | None = None,
) -> TeamRanking:
    """Rank teams from the receipts of `intake`, with a 95% interval for each rank. No upload is read again.

    Args:
        intake_directories: One or more output directories of `intake`. Those with the same contract, target and
            reference are shards of one board. Boards are combined as `standing` combines them.
        teams: A table with the columns `path` and `team`, or a mapping from path to team. A path names an upload or a
            directory of the inbox. By default, a team is the first directory of an upload's path.
        select: Whether a team's `"best"` or `"last"` eligible upload counts on each board.
        deadline: The last moment of arrival that counts, as a `datetime` or in ISO 8601. It is in UTC unless it has
            an offset. A date means the end of that day.
        decisions: A table with the columns `path`, `decision` (`admit` or `exclude`) and `reason`.

    Returns:
        A `TeamRanking`. Its `teams` are in order, the best first, and `excluded` gives the reason for each upload
        that does not count.

    Raises:
        VecheckError: A directory has no scores, two directories of one board are not comparable, `deadline` or a table
            is malformed, or a decision matches no upload.

    Example:
        >>> import pathlib, shutil
        >>> pathlib.Path("uploads/alpha").mkdir(parents=True)
        >>> _ = shutil.copy("good.h5ad", "uploads/alpha")
        >>> _ = vecheck.intake("uploads", "season", "T3:gata4", target="knockout.h5ad", reference="wild_type.h5ad")
        >>> [(team.rank, team.team) for team in vecheck.rank_teams("season").teams]
        [(1, 'alpha')]
    """
    paths = [intake_directories] if isinstance(intake_directories, str | os.PathLike) else list(intake_directories)
    if not paths:
        raise VecheckError("`intake_directories` is empty. Pass at least one output directory of intake.")
    deadline_time = None if deadline is None else _parse_deadline(deadline)
    teams_by_path = {} if teams is None else read_teams(teams if isinstance(teams, Mapping) else Path(teams))
    decision_rows = [] if decisions is None else read_decisions(Path(decisions))
    try:
        boards = read_boards(map(Path, paths))
    except OSError as error:
        raise VecheckError(f"Cannot read {error.filename}: {error.strerror}. Fix the cause, and run again.") from None
    return build_team_ranking(boards, teams_by_path, decision_rows, select, deadline_time)


def _parse_deadline(deadline: str | date) -> datetime:
    """Convert `deadline` to a time with an offset."""
    if isinstance(deadline, str):
        for parse in (date.fromisoformat, datetime.fromisoformat):
            with suppress(ValueError):
                return _parse_deadline(parse(deadline.strip()))
        raise VecheckError(
            f"`deadline` must be in ISO 8601, such as 2027-03-01T23:59:59-05:00, got {quote_value(deadline)}."
        )
    moment = deadline if isinstance(deadline, datetime) else datetime.combine(deadline, time.max)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
