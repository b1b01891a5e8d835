"""Import contracts from a saved copy of the organisers' index.json."""

import json
from itertools import count
from pathlib import Path
from typing import Annotated

import tomli_w
from pydantic import ConfigDict, Field, PositiveInt

from vecheck.config.tables import TomlTable, merge_contract_tables, to_file_stem
from vecheck.fileio.outputs import make_directory, require_safe_output_path, write_text_atomically
from vecheck.schemas import Contract, ContractError, built_in_contracts
from vecheck.schemas.base import FrozenModel
from vecheck.schemas.contract import CellRange, TaskName
from vecheck.schemas.files import read_text_file
from vecheck.schemas.loader import validate_model
from vecheck.schemas.scoring import Anchors
from vecheck.schemas.text import quote_value


class _BoardEntry(FrozenModel):
    """One board of index.json. Missing keys default to the built-in board with the same name or task."""

    model_config = ConfigDict(extra="ignore")

    key: str | None = None
    label: str | None = None
    task: TaskName | None = None
    setting: str | None = None
    n_genes: PositiveInt | None = None
    genes_sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{16,64}$")] | None = None
    min_cells: PositiveInt | None = None
    max_cells: PositiveInt | None = None
    needs_coords: bool | None = None
    obs_required: list[str] | None = None
    obsm_required: list[str] | None = None
    anchors: dict[str, Anchors] | None = None


def _select_base_board(name: str, entry: _BoardEntry, boards: list[Contract], index_path: Path) -> Contract:
    """Return the built-in board with the same name, else with the same task and setting, else with the same task."""
    same_name = [board for board in boards if board.name == name]
    same_task = [board for board in boards if board.task == (entry.task or name[:2])]
    same_setting = [board for board in same_task if f":{entry.setting}:" in board.name]
    if candidates := same_name or same_setting or same_task:
        return candidates[0]
    raise ContractError(f'{index_path}: {quote_value(name)} names no task. Add "task": "T1", "T2" or "T3" to it.')


def _build_genes_table(name: str, entry: _BoardEntry, boards: list[Contract], index_path: Path) -> TomlTable:
    default_sha256 = next((board.genes.sha256 for board in boards if board.name == name), None)
    sha256 = entry.genes_sha256[:16].lower() if entry.genes_sha256 else default_sha256
    for board in boards:
        if board.genes.sha256 == sha256 and entry.n_genes in (None, board.genes.count):
            return board.genes.model_dump(exclude_none=True)
    if entry.genes_sha256 and entry.n_genes:
        return {"count": entry.n_genes, "sha256": sha256}
    raise ContractError(
        f"{index_path}: {quote_value(name)} has a panel that is not built in. Add n_genes and genes_sha256."
    )


def _build_coordinates_table(name: str, entry: _BoardEntry, base_board: Contract, index_path: Path) -> TomlTable:
    key, *extra_keys = entry.obsm_required or [base_board.coordinates.key]
    if extra_keys:
        raise ContractError(
            f"{index_path}: {quote_value(name)} requires obsm[{quote_value(extra_keys[0])}] too, "
            "which vecheck cannot check."
        )
    return {"key": key, "required": bool(entry.needs_coords or entry.obsm_required or base_board.coordinates.required)}


def _build_contract_table(name: str, entry: _BoardEntry, index_path: Path) -> TomlTable:
    boards = [board for board in built_in_contracts() if board.phase]
    base_board = _select_base_board(name, entry, boards, index_path)
    if base_board.name != name:  # another board's cell range does not apply
        base_board = base_board.model_copy(update={"cells": CellRange()})
    required_columns = entry.obs_required or []
    cell_bounds = {"min": entry.min_cells, "max": entry.max_cells}
    anchors = {metric: dict(pair) for metric, pair in (entry.anchors or {}).items()}
    overrides: TomlTable = {
        "name": name,
        "description": entry.label or "",
        "genes": _build_genes_table(name, entry, boards, index_path),
        "cells": {bound: cell_count for bound, cell_count in cell_bounds.items() if cell_count},
        "labels": {"required": base_board.labels.column in required_columns},
        "obs": {column: {} for column in required_columns if column != base_board.labels.column},
        "coordinates": _build_coordinates_table(name, entry, base_board, index_path),
        "scoring": {
            "anchors": {metric: pair for metric, pair in anchors.items() if metric in base_board.scoring.metrics}
        },
    }
    return merge_contract_tables(base_board, overrides, index_path)


def _read_index(index_path: Path) -> dict[str, object]:
    try:
        entries = json.loads(read_text_file(index_path))
    except (ValueError, RecursionError) as error:
        raise ContractError(
            f"{index_path} is not JSON: {error}. If it is an error page, save it again from a browser."
        ) from None
    if not (isinstance(entries, dict) and entries and all(isinstance(entry, dict) for entry in entries.values())):
        raise ContractError(f"{index_path} is not the organisers' index, which maps each board's name to its entry.")
    return entries


def _write_with_backup(path: Path, text: str) -> None:
    """Write `text` to `path`. Different existing content may contain the user's edits, so it is backed up first."""
    if path.exists() and read_text_file(path) != text:
        backup_paths = (path.with_suffix(f".toml.{number}") for number in count(1))
        write_text_atomically(next(backup for backup in backup_paths if not backup.exists()), read_text_file(path))
    write_text_atomically(path, text)


def import_board_index(index_path: Path, output_directory: Path) -> list[Path]:
    """Write one contract per board of a saved index.json, and return the paths. An invalid entry aborts all writes."""
    tables_by_path = {}
    for key, raw_entry in _read_index(index_path).items():
        entry = validate_model(_BoardEntry, raw_entry, index_path, key_prefix=key)
        path = output_directory / f"{to_file_stem(entry.key or key)}.toml"
        if path in tables_by_path:
            raise ContractError(f"{index_path}: two boards would both be written to {path}. Rename one.")
        tables_by_path[path] = _build_contract_table(entry.key or key, entry, index_path)
    make_directory(output_directory)
    for path, table in tables_by_path.items():
        require_safe_output_path(path, "editable", [index_path], force=True)  # the replaced content is backed up
        _write_with_backup(path, tomli_w.dumps(table))
    return list(tables_by_path)
