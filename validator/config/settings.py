"""Project settings: `[tool.vecheck]` in the nearest pyproject.toml that has this table."""

import glob
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydantic import field_validator

from vecheck.schemas import Contract, ContractError, read_contract
from vecheck.schemas.base import FrozenModel
from vecheck.schemas.files import read_toml
from vecheck.schemas.loader import validate_model
from vecheck.schemas.text import quote_value

# Matches a table header, a dotted key or an inline table under [tool], but not a dependency on vecheck.
_SETTINGS_TABLE_PATTERN = re.compile(
    rb"""tool["']?\s*\.\s*["']?vecheck\b|(\[\s*tool\s*\][^[]*|\btool\s*=[^\n]*)\bvecheck["']?\s*[.=]"""
)


class ProjectSettingsTable(FrozenModel):
    """The schema of `[tool.vecheck]`."""

    contract: str | None = None
    genes: str | None = None
    paths: dict[str, str] = {}
    against: dict[str, list[str]] = {}

    @field_validator("against", mode="before")
    @classmethod
    def _normalize_against(cls, value: object) -> object:
        """Wrap a single path in a list, and assign paths without a board to the default contract (the key "")."""
        paths_by_board = value if isinstance(value, dict) else {"": value}
        return {board: [paths] if isinstance(paths, str) else paths for board, paths in paths_by_board.items()}

    @field_validator("paths", "against")
    @classmethod
    def _reject_misplaced_settings(cls, table: dict[str, object]) -> dict[str, object]:
        """Reject a setting that was appended to the file and landed in a subtable, where it would be ignored."""
        if misplaced_keys := [key for key in table if key in cls.model_fields]:
            raise ValueError(
                f"{quote_value(misplaced_keys[0])} is in the wrong table. Move its line up, under [tool.vecheck]"
            )
        return table


@dataclass(eq=False, repr=False)
class ProjectSettings:
    """The settings of one project. Its paths are relative to the directory of `pyproject_path`."""

    pyproject_path: Path | None = None
    contract: str | None = None
    genes: str | None = None
    paths: dict[str, str] = field(default_factory=dict)
    against: dict[str, list[str]] = field(default_factory=dict)

    @cached_property
    def directory(self) -> Path:
        """The directory of `pyproject_path`, relative to the working directory if possible."""
        try:
            return Path(os.path.relpath(self.pyproject_path.parent)) if self.pyproject_path else Path()
        except ValueError:  # the file is on another Windows drive
            return Path(self.pyproject_path or "").parent

    @cached_property
    def glob_matches(self) -> dict[str, list[Path]]:
        """The files that match each pattern in `paths`, as of the first access."""
        return {
            pattern: sorted(
                self.directory / name
                for name in glob.glob(pattern, root_dir=self.directory, recursive=True)  # noqa: PTH207 - Path.glob refuses absolute patterns
            )
            for pattern in self.paths
        }

    @cached_property
    def _contract_by_file(self) -> dict[Path, str]:
        pairs = [
            (_resolve_parent(path), self.paths[pattern])
            for pattern, paths in self.glob_matches.items()
            for path in paths
        ]
        return dict(reversed(pairs))  # the first glob wins

    def get_contract_name(self, path: Path | None) -> str | None:
        """Return the contract of the first pattern that matches `path`, or else the default `contract`."""
        return (self._contract_by_file.get(_resolve_parent(path)) if path else None) or self.contract

    def get_stage_paths(self, contract: Contract) -> list[Path]:
        """Return the released stages that `against` lists for `contract`.

        A key of `against` is the contract's name, in any letter case, or its path as in `contract` or `paths`.
        """
        for board, stages in self.against.items():
            key = (board or self.contract or contract.name).strip()
            is_same_file = contract.file and (self.directory / key).resolve() == Path(contract.file).resolve()
            if is_same_file or _normalize_board_name(key) == _normalize_board_name(contract.name):
                return [self.directory / Path(stage).expanduser() for stage in stages]
        for board in filter(None, self.against):
            self._require_known_board(board)
        return []

    def _require_known_board(self, board: str) -> None:
        """Reject a misspelled `board`, which would silently disable the comparison in a pre-commit hook."""
        try:
            read_contract(board.strip(), self.directory)
        except ContractError as error:
            specifiers = filter(None, {self.contract, *self.paths.values()})
            configured_names = [read_contract(specifier, self.directory).name for specifier in specifiers]
            if _normalize_board_name(board) not in map(_normalize_board_name, configured_names):
                raise ContractError(f"{self.pyproject_path}: tool.vecheck.against: {error}") from None


def _normalize_board_name(board: str) -> str:
    return board.strip().casefold().replace(":", "_")


def _resolve_parent(path: Path) -> Path:
    return path.parent.resolve() / path.name  # the file itself may be a symbolic link into a data store


def _may_contain_settings(path: Path) -> bool:
    """Test without parsing, so that invalid or newer TOML in an unrelated project cannot fail a check."""
    try:
        # Without its NUL bytes a UTF-16 file matches too, so that its encoding error is reported.
        content = path.read_bytes().replace(b"\0", b"") if path.is_file() else b""
    except OSError:
        return False
    return bool(_SETTINGS_TABLE_PATTERN.search(content))


def find_project_settings(directory: Path) -> ProjectSettings:
    """Search upward for settings from the working directory, and only then from `directory`, which is untrusted."""
    for start_directory in dict.fromkeys([Path.cwd(), directory.resolve()]):
        for ancestor in (start_directory, *start_directory.parents):
            if settings := _read_project_settings(ancestor / "pyproject.toml"):
                return settings
    return ProjectSettings()


def _read_project_settings(path: Path) -> ProjectSettings | None:
    tool_table = read_toml(path).get("tool") if _may_contain_settings(path) else None
    if not (isinstance(tool_table, dict) and "vecheck" in tool_table):
        return None
    table = validate_model(ProjectSettingsTable, tool_table["vecheck"], path, key_prefix="tool.vecheck")
    return ProjectSettings(path, **dict(table))
