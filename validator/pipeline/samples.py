"""Sample the target and the reference within each group, and load each stage in one pass."""

from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from vecheck.arrays import IndexArray
from vecheck.pipeline.groups import ALL_CELLS, GroundTruthGroups, GroupKey
from vecheck.pipeline.load import load_subsamples
from vecheck.pipeline.sources import GroundTruth, ValidatedSource
from vecheck.schemas import Contract
from vecheck.schemas.scoring import Subsample
from vecheck.scoring.dataset import CellDataset
from vecheck.scoring.sampling import (
    AUTO_REFERENCE_SAMPLE_SIZE,
    compute_sample_size,
    get_auto_target_sample_size,
    sample_row_indices,
)
from vecheck.threads import map_in_parallel

# Limits on the reference sample that is scored unchanged.
_MAX_UNCHANGED_CELLS = 35_000  # the highest cell limit of any board
_MAX_UNCHANGED_VALUES = 10_000_000  # about 2,500 cells of T1
_MAX_ATTRIBUTION_CELLS = 3000  # the target cells that attribution uses to correct a prediction
_MAX_POOLED_CELLS = 2000


class GroupSamples(NamedTuple):
    """The samples of one group. `targets` and `references` have one for each seed."""

    targets: list[CellDataset]
    references: list[CellDataset]
    unchanged_reference: CellDataset
    attribution_target: CellDataset | None


class GroundTruthSamples(NamedTuple):
    """The samples of each group. `pooled_target` is a sample across all groups."""

    by_group: dict[GroupKey, GroupSamples]
    pooled_target: CellDataset


def load_ground_truth_samples(
    ground_truth: GroundTruth,
    groups: GroundTruthGroups,
    contract: Contract,
    seed_count: int,
    subsample: Subsample,
    *,
    enable_attribution: bool,
) -> GroundTruthSamples:
    """Sample each group as if it were a whole stage. Groups with the same reference share its samples."""

    def sample_each_seed(rows: IndexArray, auto_sample_size: int) -> list[IndexArray]:
        sample_size = compute_sample_size(len(rows), subsample, auto_sample_size)
        return [rows[sample_row_indices(len(rows), sample_size, seed)] for seed in range(seed_count)]

    target_rows = {}
    for key, rows in groups.target_rows.items():
        target_rows[key] = sample_each_seed(rows, get_auto_target_sample_size(contract.genes.count))
        if enable_attribution:
            target_rows[key].append(_sample_attribution_rows(rows, target_rows[key][0]))
    if contract.group_columns:
        target_rows[ALL_CELLS] = [_sample_at_most(np.arange(ground_truth.target.cell_count), _MAX_POOLED_CELLS)]
    max_unchanged_count = _get_max_unchanged_count(ground_truth.reference, contract, subsample)
    reference_rows = {
        key: [*sample_each_seed(rows, AUTO_REFERENCE_SAMPLE_SIZE), _sample_at_most(rows, max_unchanged_count)]
        for key, rows in groups.reference_rows.items()
    }
    # The references are scored as predictions, so "auto" sorts them too.
    stages = [(ground_truth.target, target_rows, False), (ground_truth.reference, reference_rows, subsample == "auto")]
    targets, references = map_in_parallel(lambda stage: _load_group_samples(*stage), stages)
    samples_by_group = {}
    for key in groups.target_rows:
        *seed_references, unchanged_reference = references[groups.get_reference_key(key)]
        attribution_target = targets[key].pop() if enable_attribution else None
        samples_by_group[key] = GroupSamples(targets[key], seed_references, unchanged_reference, attribution_target)
    return GroundTruthSamples(samples_by_group, targets[ALL_CELLS][0])


def _load_group_samples(
    source: ValidatedSource, row_samples: dict[GroupKey, list[IndexArray]], should_sort: bool
) -> dict[GroupKey, list[CellDataset]]:
    datasets = iter(load_subsamples(source, list(chain.from_iterable(row_samples.values())), should_sort=should_sort))
    return {key: list(islice(datasets, len(samples))) for key, samples in row_samples.items()}


def _sample_at_most(rows: IndexArray, max_count: int) -> IndexArray:
    return rows[sample_row_indices(len(rows), min(len(rows), max_count), 0)]


def _get_max_unchanged_count(reference: ValidatedSource, contract: Contract, subsample: Subsample) -> int:
    scan = reference.validation_result.file_profile.x.scan
    assert scan
    cell_budget = min(_MAX_UNCHANGED_CELLS, reference.cell_count * _MAX_UNCHANGED_VALUES // max(scan.nonzero_count, 1))
    if subsample == "auto":
        cell_budget = max(cell_budget, AUTO_REFERENCE_SAMPLE_SIZE)
    return min(contract.cells.max or cell_budget, cell_budget)


def _sample_attribution_rows(group_rows: IndexArray, first_seed_rows: IndexArray) -> IndexArray:
    """Sample target rows outside the half that a prediction is scored against, so no correction fits its noise."""
    rng = np.random.default_rng(0)
    scored_rows = first_seed_rows[rng.permutation(len(first_seed_rows))[: len(first_seed_rows) // 2]]
    remaining_rows = np.setdiff1d(group_rows, scored_rows, assume_unique=True)
    return np.sort(rng.choice(remaining_rows, min(len(remaining_rows), _MAX_ATTRIBUTION_CELLS), replace=False))
