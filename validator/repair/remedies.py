"""Transformations of a prediction that need only a released stage. `--why` measures which of them gain points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, Float64Array, IndexArray, to_float32
from vecheck.pipeline.groups import ALL_CELLS, GroupKey
from vecheck.repair.calibration import calibrate_expression
from vecheck.repair.released_cells import ReleasedStage
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.scores import AttributionCause
from vecheck.scoring.attribution.context import AttributionContext
from vecheck.scoring.attribution.expression import sample_cluster_rows
from vecheck.scoring.attribution.gene_means import sample_balanced_indices
from vecheck.scoring.dataset import CellDataset, ExpressionMatrix, compute_pseudobulk, extract_dense_rows
from vecheck.scoring.metrics.shape import center_points, require_coordinates
from vecheck.scoring.registry import UndefinedMetricError

type RemedyName = Literal[
    "calibrate",
    "halve-change",
    "double-change",
    "released-proportions",
    "released-cells",
    "released-size",
    "released-positions",
]

_DETECTION_OFFSET = 0.01  # calibration detects a gene only in cells where it is not zero
_POSITION_JITTER = 1e-3  # in units of the radius; separates cells that get the same position


@dataclass
class RemedyInputs:
    """The predicted cells of one group, and a released stage. There is no target, and neither input is modified."""

    cells: CellDataset
    stage: ReleasedStage
    group: GroupKey = ALL_CELLS

    @property
    def released(self) -> CellDataset:
        """A sample of the released cells that the group is compared with."""
        return self.stage.get_cells(self.group)

    @cached_property
    def comparison(self) -> AttributionContext:
        """The clusters and the matching cells, with the released stage in the role of the target."""
        return AttributionContext(self.cells, self.released, ())

    def calibrate_values(self, x: ExpressionMatrix) -> ExpressionMatrix:
        """Return the calibration of `x`, or `x` itself if it already looks measured."""
        target_sum = self.stage.contract.expression.target_sum
        calibrated = calibrate_expression(x, self.stage.measurement_model, target_sum, seed=0)
        return x if calibrated is None else calibrated


class RemedyResult(NamedTuple):
    """The changes to the cells of one group. None keeps what the source rows have. The number of cells is kept."""

    source_rows: IndexArray | None = None  # the input cell that each output cell derives from
    x: ExpressionMatrix | None = None
    coordinates: Float32Array | None = None
    labels: NDArray[Any] | None = None

    def to_dataset(self, cells: CellDataset) -> CellDataset:
        """Return the result of these changes to `cells`."""
        cells = cells if self.source_rows is None else cells.select_rows(self.source_rows)
        coordinates = cells.coordinates if self.coordinates is None else self.coordinates
        return CellDataset(cells.x if self.x is None else self.x, coordinates, annotations=cells.annotations)


def _calibrate_cells(inputs: RemedyInputs) -> RemedyResult:
    x = inputs.calibrate_values(inputs.cells.x)
    return RemedyResult(x=None if x is inputs.cells.x else x)


def _fit_gene_means(inputs: RemedyInputs, x: ExpressionMatrix, rows: IndexArray, means: Float64Array) -> Any:
    """Give `rows` of `x` the gene `means`, with the zeros that measured cells have at those means.

    Scaling alone distorts either the means or the library sizes, because a gene's detection rate changes with its mean.
    """
    values = extract_dense_rows(x, rows)
    values += _DETECTION_OFFSET
    values *= to_float32(means / values.mean(axis=0, dtype=np.float64))
    return inputs.calibrate_values(values)


def _scale_change(inputs: RemedyInputs, factor: float) -> RemedyResult:
    means, released_means = (compute_pseudobulk(cells).astype(np.float64) for cells in (inputs.cells, inputs.released))
    scaled_means = (released_means + factor * (means - released_means)).clip(0)
    return RemedyResult(x=_fit_gene_means(inputs, inputs.cells.x, np.arange(len(inputs.cells)), scaled_means))


def _resample_proportions(inputs: RemedyInputs) -> RemedyResult:
    """Resample the predicted cells in the released proportions of the clusters that the prediction has."""
    clusters, released_clusters = inputs.comparison.cluster_assignments
    weights = np.bincount(released_clusters, minlength=inputs.comparison.cluster_count)
    weights *= np.bincount(clusters, minlength=len(weights)) > 0
    cumulative_counts = np.rint(np.cumsum(weights) * len(clusters) / max(int(weights.sum()), 1)).astype(np.intp)
    rows = sample_cluster_rows(clusters, np.diff(cumulative_counts, prepend=0))
    if not len(rows):
        return RemedyResult()
    has_positions = inputs.stage.contract.coordinates.required
    positions = _jitter_positions(require_coordinates(inputs.cells)[rows]) if has_positions else None
    return RemedyResult(rows, coordinates=positions)


def _jitter_positions(points: Float64Array) -> Float32Array:
    scale = _POSITION_JITTER * center_points(points)[1]
    return to_float32(points + np.random.default_rng(0).normal(0, scale, points.shape))


def _get_released_positions(inputs: RemedyInputs, rows: IndexArray) -> Float32Array:
    """Return the positions of the released cells `rows`, at the prediction's centroid and radius."""
    points = require_coordinates(inputs.cells)
    offsets, released_radius = center_points(require_coordinates(inputs.released)[rows])
    return _jitter_positions(points.mean(axis=0) + offsets * center_points(points)[1] / max(released_radius, 1e-12))


def _substitute_released_cells(inputs: RemedyInputs) -> RemedyResult:
    released = inputs.released
    rows = sample_balanced_indices(len(released), len(inputs.cells))
    return RemedyResult(
        x=_fit_gene_means(inputs, released.x, rows, compute_pseudobulk(inputs.cells).astype(np.float64)),
        coordinates=_get_released_positions(inputs, rows) if inputs.stage.contract.coordinates.required else None,
        labels=None if released.labels is None else released.labels[rows],
    )


def _scale_to_released_size(inputs: RemedyInputs) -> RemedyResult:
    points = require_coordinates(inputs.cells)
    offsets, radius = center_points(points)
    factor = center_points(require_coordinates(inputs.released))[1] / max(radius, 1e-12)
    return RemedyResult(coordinates=to_float32(points.mean(axis=0) + offsets * factor))


def _assign_released_positions(inputs: RemedyInputs) -> RemedyResult:
    return RemedyResult(coordinates=_get_released_positions(inputs, inputs.comparison.matched_target_rows))


class Remedy(NamedTuple):
    """A transformation, the causes that it addresses, and its description for the participant."""

    transform: Callable[[RemedyInputs], RemedyResult]
    causes: tuple[AttributionCause, ...]
    advice: str
    changes_values: bool = False  # the new values are log1p values, so a contract that takes counts is excluded
    includes_calibration: bool = False  # it must then gain more than calibration alone

    def applies_to(self, contract: Contract) -> bool:
        """Return whether the result can be on the scale that `contract` takes."""
        return contract.expression.values == "log1p" or not self.changes_values


REMEDIES: dict[RemedyName, Remedy] = {
    "calibrate": Remedy(
        _calibrate_cells,
        ("zeros", "spread"),
        "Calibrate the values: keep your gene means, and take the zeros and the spread from the reference.",
        changes_values=True,
    ),
    "halve-change": Remedy(
        partial(_scale_change, factor=0.5),
        ("gene-means",),
        "Halve each gene's predicted change from the reference, and calibrate the values.",
        changes_values=True,
        includes_calibration=True,
    ),
    "double-change": Remedy(
        partial(_scale_change, factor=2),
        ("gene-means",),
        "Double each gene's predicted change from the reference, and calibrate the values.",
        changes_values=True,
        includes_calibration=True,
    ),
    "released-proportions": Remedy(
        _resample_proportions, ("cell-types",), "Resample your cells in the proportions of the reference's clusters."
    ),
    "released-cells": Remedy(
        _substitute_released_cells,
        ("co-expression",),
        "Start from whole cells of the reference, and give them your predicted gene means.",
        changes_values=True,
    ),
    "released-size": Remedy(_scale_to_released_size, ("size",), "Scale the positions to the reference's radius."),
    "released-positions": Remedy(
        _assign_released_positions,
        ("shape", "positions"),
        "Give each cell the position of a similar cell of the reference, and keep your radius.",
    ),
}


def list_remedies(cause: AttributionCause, contract: Contract) -> list[RemedyName]:
    """Return the remedies that address `cause` and apply to the values of `contract`."""
    return [name for name, remedy in REMEDIES.items() if cause in remedy.causes and remedy.applies_to(contract)]


def transform_cells(name: RemedyName, inputs: RemedyInputs) -> RemedyResult:
    """Apply a remedy to one group, or raise `VecheckError` if it does not apply to these cells."""
    try:
        return REMEDIES[name].transform(inputs)
    except UndefinedMetricError as error:
        raise VecheckError(f"`remedy` {name!r} does not apply to these cells: {error}.") from None
