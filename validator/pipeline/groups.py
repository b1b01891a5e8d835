"""The groups that `Contract.group_columns` defines in a prediction, a target and a reference."""

from typing import NamedTuple

import numpy as np

from vecheck.arrays import IndexArray
from vecheck.pipeline.sources import GroundTruth, ValidatedSource
from vecheck.pipeline.validate import ValidationResult
from vecheck.profiling.obs_stats import count_groups
from vecheck.schemas import VecheckError
from vecheck.schemas.text import format_count, quote_value

type GroupKey = tuple[str, ...]  # one value for each group column
type GroupRows = dict[GroupKey, IndexArray]  # the rows of each group, in ascending order

ALL_CELLS: GroupKey = ()  # the only group of a contract without group columns, and the key of a whole reference


class GroundTruthGroups(NamedTuple):
    """The target's groups, and the reference groups that they are compared with."""

    target_rows: GroupRows
    reference_rows: GroupRows
    notes: list[str]

    def get_reference_key(self, target_key: GroupKey) -> GroupKey:
        """Return `target_key` if the reference has that group, and otherwise the key of the whole reference."""
        return target_key if target_key in self.reference_rows else ALL_CELLS


def format_group_name(key: GroupKey) -> str:
    """Return the name of a group in results."""
    return " / ".join(key)


def read_group_rows(validation_result: ValidationResult) -> GroupRows | None:
    """Return the rows of each group, sorted by key, or None if obs lacks a group column.

    A cell with a missing value is in no group.
    """
    column_names = validation_result.contract.group_columns
    if not column_names:
        return {ALL_CELLS: np.arange(ValidatedSource(validation_result).cell_count)}
    with validation_result.reopen_document() as document:
        columns = [column for name in column_names if (column := document.read_obs_column(name))]
    if len(columns) < len(column_names):
        return None
    groups = count_groups(columns, require_all_combinations=False)
    grouped_rows = np.argsort(groups.group_indices, kind="stable")[np.count_nonzero(groups.group_indices < 0) :]
    rows_by_key = dict(
        zip(groups.sizes, np.split(grouped_rows, np.cumsum([*groups.sizes.values()], dtype=np.intp)), strict=False)
    )
    return {key: rows_by_key[key] for key in sorted(rows_by_key)}


def match_ground_truth_groups(ground_truth: GroundTruth) -> GroundTruthGroups:
    """Pair each group of the target with the same group of the reference, or else with the whole reference.

    Raises:
        VecheckError: No cell of the target has a value in every group column.
    """
    target_result = ground_truth.target.validation_result
    contract = target_result.contract
    target_rows = read_group_rows(target_result)
    columns = " and ".join(f"obs[{quote_value(name)}]" for name in contract.group_columns)
    if not target_rows:
        raise VecheckError(
            f"{contract.name} scores by group, but the target {target_result.report.path} has no cell with a value in "
            f"{columns}. Label its cells, or set group_by = [] under [scoring] to score all cells together."
        )
    notes = []
    if unlabelled_count := ground_truth.target.cell_count - sum(map(len, target_rows.values())):
        notes.append(f"Not used, for lack of a value in {columns}: {format_count(unlabelled_count, 'target cell')}.")
    all_reference_rows = read_group_rows(ground_truth.reference.validation_result) or {}
    reference_rows = {key: rows for key, rows in all_reference_rows.items() if key in target_rows}
    if len(reference_rows) < len(target_rows):
        reference_rows[ALL_CELLS] = np.arange(ground_truth.reference.cell_count)
    return GroundTruthGroups(target_rows, reference_rows, notes)
