"""The result of `rank_teams`. It contains no anchor, raw metric or group name, which would describe the target."""

from typing import Literal

from vecheck.schemas.base import RenderableResult, StoredModel

UploadSelection = Literal["best", "last"]
ResamplingUnit = Literal["groups", "seeds", "cells"]


class RankedBoard(StoredModel):
    """One board. `weight` is its factor in a team's total, and `resampled` lists the units that were resampled."""

    board: str
    task: str
    weight: float
    resampled: tuple[ResamplingUnit, ...]


class SelectedUpload(StoredModel):
    """The upload that counts for a team on one board, out of its `upload_count` eligible ones."""

    path: str
    sha256: str | None
    received_at: str
    total: float
    upload_count: int


class RankedTeam(StoredModel):
    """One team, with its selected upload by board.

    `rank_low` and `rank_high` are the best and the worst rank of the 95% interval. They and `first_probability` are
    null if the receipts of a board contain nothing to resample.
    """

    team: str
    rank: int
    rank_low: int | None
    rank_high: int | None
    total: float
    first_probability: float | None
    uploads: dict[str, SelectedUpload]


class UploadDecision(StoredModel):
    """The reason why an upload was excluded or admitted. `overrides` is the exclusion that an admission lifted."""

    path: str
    reason: str
    team: str
    board: str
    sha256: str | None
    overrides: str | None = None


class TeamRanking(RenderableResult):
    """The teams, best first. `private_notes` are for the organiser, and the page omits them."""

    schema_version: Literal[1] = 1
    teams: tuple[RankedTeam, ...]
    excluded: tuple[UploadDecision, ...] = ()
    admitted: tuple[UploadDecision, ...] = ()
    boards: tuple[RankedBoard, ...]
    select: UploadSelection
    deadline: str | None = None
    notes: tuple[str, ...] = ()
    private_notes: tuple[str, ...] = ()

    def list_columns(self) -> list[str]:
        """Return the columns of `to_rows`, even if no team is ranked."""
        team_columns = [name for name in RankedTeam.model_fields if name != "uploads"]
        return team_columns + [f"{key}:{board.board}" for board in self.boards for key in ("total", "path")]

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per team, with the total and the path of its upload on each board."""
        return [
            team.model_dump(exclude={"uploads"})
            | {
                f"{key}:{board.board}": getattr(team.uploads.get(board.board), key, None)
                for board in self.boards
                for key in ("total", "path")
            }
            for team in self.teams
        ]
