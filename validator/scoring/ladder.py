"""The ladder of an audit: predictions of known order, from the reference to a replicate of the target."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float64Array
from vecheck.schemas import Skill
from vecheck.scoring.dataset import CellDataset, is_sparse
from vecheck.scoring.point_matching import match_tissues
from vecheck.scoring.protocol import SeedEvaluator
from vecheck.scoring.registry import MetricInput, evaluate_metrics
from vecheck.scoring.skills import compute_skill_table
from vecheck.threads import import_module_with_lock

LADDER_FRACTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
# These metrics read only the coordinates. A mixture of two tissues has no intermediate shape, so they are evaluated
# on an interpolation.
SHAPE_METRIC_NAMES = frozenset(
    {"d2_shape", "occupancy_dice", "scale_log_ratio", "scale_ratio", "size_fidelity", "sliced_wasserstein"}
)
COORDINATE_METRIC_NAMES = SHAPE_METRIC_NAMES | {"neighborhood_mmd", "morans_I_agreement"}


class LadderStep(NamedTuple):
    """A mixture of the cells of two stages, and the same matrix with coordinates that are interpolated."""

    mixture: CellDataset
    interpolated: CellDataset


def _concatenate_optional(first: NDArray[Any] | None, second: NDArray[Any] | None) -> NDArray[Any] | None:
    return None if first is None or second is None else np.concatenate([first, second])


def _concatenate_cells(first: CellDataset, second: CellDataset) -> CellDataset:
    if is_sparse(first.x) or is_sparse(second.x):
        sparse = import_module_with_lock("scipy.sparse")
        x = sparse.vstack([sparse.csr_array(first.x), sparse.csr_array(second.x)], format="csr")
    else:
        x = np.concatenate([first.x, second.x])
    return CellDataset(
        x,
        _concatenate_optional(first.coordinates, second.coordinates),
        _concatenate_optional(first.labels, second.labels),
        _concatenate_optional(first.embryo_ids, second.embryo_ids),
        annotations=first.annotations and second.annotations and first.annotations.append_rows(second.annotations),
    )


def _separate_tissues(reference: CellDataset, replicate: CellDataset) -> CellDataset:
    """Translate `replicate` away from `reference`, so that no neighbourhood has cells of both."""
    if reference.coordinates is None or replicate.coordinates is None:
        return replicate
    extent = np.ptp(np.concatenate([reference.coordinates, replicate.coordinates]), axis=0).max()
    return replace(replicate, coordinates=replicate.coordinates + 2 * extent)


def iter_ladder_steps(
    reference: CellDataset, replicate: CellDataset, rng: np.random.Generator, *, interpolate_shape: bool
) -> Iterator[LadderStep]:
    """Yield equally many cells for each of `LADDER_FRACTIONS`, of which that fraction is from `replicate`."""
    cell_count = min(len(reference), len(replicate))
    reference, replicate = (
        cells.select_rows(rng.permutation(len(cells))[:cell_count]) for cells in (reference, replicate)
    )
    interpolation = None
    if interpolate_shape and reference.coordinates is not None and replicate.coordinates is not None:
        interpolation = match_tissues(reference.coordinates, replicate.coordinates)
    pooled_cells = _concatenate_cells(reference, _separate_tissues(reference, replicate))
    for fraction in LADDER_FRACTIONS:
        rows = np.arange(cell_count)
        rows[: round(fraction * cell_count)] += cell_count
        mixture = pooled_cells.select_rows(rows)
        coordinates = interpolation.compute_coordinates(fraction) if interpolation else None
        yield LadderStep(mixture, mixture if coordinates is None else replace(mixture, coordinates=coordinates))


def score_ladder(
    evaluator: SeedEvaluator, reference: CellDataset, replicate: CellDataset, rng: np.random.Generator
) -> list[Skill]:
    """Score one random ladder. `replicate` must share no cell with the ground truth of `evaluator`."""
    contract = evaluator.contract
    shape_names = [name for name in contract.scoring.metrics if name in SHAPE_METRIC_NAMES]
    other_names = [name for name in contract.scoring.metrics if name not in SHAPE_METRIC_NAMES]
    tables = []
    for step in iter_ladder_steps(reference, replicate, rng, interpolate_shape=bool(shape_names)):
        values: dict[str, float | None] = {}
        for cells, names in ((step.mixture, other_names), (step.interpolated, shape_names)):
            inputs = MetricInput(cells, evaluator.ground_truth, evaluator.reference, evaluator.seed)
            values |= evaluate_metrics(inputs, names, contract).values
        tables.append(compute_skill_table(values, evaluator.floors, evaluator.ceilings, contract))
    return tables


def compute_concordance(skills: Float64Array) -> float:
    """Return the fraction of step pairs that rise, over `skills` of shape (ladders, steps). A tie counts as half."""
    lower_steps, upper_steps = np.triu_indices(skills.shape[1], 1)
    gains = skills.take(upper_steps, axis=1) - skills.take(lower_steps, axis=1)
    return float(np.sign(gains).mean() + 1) / 2
