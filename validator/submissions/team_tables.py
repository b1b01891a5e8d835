"""The organiser's tables for a ranking: the team of each upload, and decisions to admit or exclude uploads."""

import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vecheck.schemas import VecheckError
from vecheck.schemas.files import read_table
from vecheck.schemas.text import quote_value

_PATH_HEADERS = ("path", "file", "upload", "directory", "folder")
_IS_ADMITTED_BY_DECISION = {"admit": True, "admitted": True, "exclude": False, "excluded": False}


class Decision(NamedTuple):
    """A row of the decisions table. An empty `board` or `sha256`, which is a prefix, matches any upload."""

    location: str
    path: str
    is_admitted: bool
    reason: str
    board: str
    sha256: str


def normalize_path(path: str) -> str:
    """Normalize the separators and the Unicode form of a path, which differ between operating systems."""
    return PurePosixPath(unicodedata.normalize("NFC", path).replace("\\", "/")).as_posix()


def list_path_prefixes(path: str) -> list[str]:
    """Return the normalized `path` followed by its parent directories, the longest first."""
    normalized_path = PurePosixPath(normalize_path(path))
    return [prefix.as_posix() for prefix in (normalized_path, *normalized_path.parents[:-1])]


def read_teams(source: Path | Mapping[str, str]) -> dict[str, str]:
    """Return the team of each normalized path, from a table with the columns `path` and `team` or from a mapping."""
    if isinstance(source, Path):
        rows = read_table(source, {"path": _PATH_HEADERS, "team": ("team", "team name")})
        entries = [(location, row["path"], row["team"]) for location, row in rows]
    else:
        entries = [("`teams`", path, team) for path, team in source.items()]
    teams: dict[str, str] = {}
    for location, path, team in entries:
        name = " ".join(unicodedata.normalize("NFC", team).split())
        if not name:
            raise VecheckError(f"{location}: the team of {quote_value(path)} is empty. Give it a name.")
        if (previous_name := teams.setdefault(normalize_path(path), name)) != name:
            raise VecheckError(
                f"{location}: {quote_value(path)} is assigned to both {quote_value(previous_name)} and "
                f"{quote_value(name)}. Keep one of them."
            )
    return teams


def find_team(path: str, teams: Mapping[str, str]) -> str:
    """Return the team of the longest prefix of `path` in `teams`, or else its first directory or its file stem."""
    prefixes = list_path_prefixes(path)
    first_part, *other_parts = PurePosixPath(unicodedata.normalize("NFC", path)).parts
    default_team = first_part if other_parts else PurePosixPath(first_part).stem
    return next((teams[prefix] for prefix in prefixes if prefix in teams), default_team)


def read_decisions(path: Path) -> list[Decision]:
    """Read a table with the columns `path`, `decision` and `reason`, and optionally `board` and `sha256`."""
    columns = {"path": _PATH_HEADERS, "decision": ("decision", "action"), "reason": ("reason",)}
    decisions = []
    for location, row in read_table(path, columns, optional_columns=("board", "sha256")):
        is_admitted = _IS_ADMITTED_BY_DECISION.get(row["decision"].casefold())
        if is_admitted is None:
            raise VecheckError(
                f"{location}: the decision must be admit or exclude, got {quote_value(row['decision'])}."
            )
        reason = " ".join(row["reason"].split())
        decisions.append(
            Decision(location, normalize_path(row["path"]), is_admitted, reason, row["board"], row["sha256"].lower())
        )
    return decisions


def match_decisions(decisions: Iterable[Decision], path: str, board: str, sha256: str | None) -> list[Decision]:
    """Return the decisions that match an upload, the most specific first.

    Raises:
        VecheckError: The most specific decisions contradict each other.
    """
    prefixes = list_path_prefixes(path)
    matches = [
        decision
        for decision in decisions
        if decision.path in prefixes and decision.board in ("", board) and (sha256 or "").startswith(decision.sha256)
    ]
    matches.sort(key=_get_specificity, reverse=True)
    for other in matches[1:]:
        if _get_specificity(other) == _get_specificity(matches[0]) and other.is_admitted != matches[0].is_admitted:
            raise VecheckError(f"{other.location}: {quote_value(path)} is both admitted and excluded. Keep one row.")
    return matches


def _get_specificity(decision: Decision) -> tuple[bool, int, bool]:
    return bool(decision.sha256), len(decision.path), bool(decision.board)
