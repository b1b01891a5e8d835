"""Load cells of a released stage, and fill the genes that a model does not predict from the nearest of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from vecheck.arrays import IndexArray, find_nearest_centroids, sample_stratified_rows
from vecheck.pipeline.arguments import AnnDataInput
from vecheck.pipeline.groups import ALL_CELLS, GroupKey, read_group_rows
from vecheck.pipeline.load import load_dataset, load_subsamples
from vecheck.pipeline.sources import validate_released_stage
from vecheck.repair.matrices import to_csr
from vecheck.repair.measurement_model import MAX_MODEL_CELLS, MeasurementModel
from vecheck.schemas import Contract, VecheckError
from vecheck.scoring.dataset import CellDataset, ExpressionMatrix
from vecheck.scoring.library_sizes import compute_library_sizes, scale_library_sizes
from vecheck.scoring.pca import fit_pca
from vecheck.scoring.registry import UndefinedMetricError

MAX_DONOR_CELLS = 10_000
_MAX_SAMPLE_CELLS = 5000
_MIN_GROUP_SAMPLE_CELLS = 500
_MAX_PCA_CELLS = 2000
_QUERY_BLOCK_SIZE = 500  # cells per block of the distance matrix


def load_released_cells(stage: AnnDataInput, contract: Contract, max_cell_count: int) -> sparse.csr_array:
    """Return the log-normalized panel genes of up to `max_cell_count` cells, sampled evenly from `stage`."""
    source = validate_released_stage(stage, "released stage", contract, requires_coordinates=False)
    return to_csr(load_dataset(source, sample_stratified_rows(source.cell_count, max_cell_count)).x)


def load_measurement_model(stage: AnnDataInput, contract: Contract) -> MeasurementModel:
    """Fit the model of measured cells to a sample of `stage`."""
    return MeasurementModel(load_released_cells(stage, contract, MAX_MODEL_CELLS))


@dataclass
class ReleasedStage:
    """What the remedies need from a released stage. Each part is read on first use, and then kept."""

    stage: AnnDataInput
    contract: Contract

    @cached_property
    def measurement_model(self) -> MeasurementModel:
        """The model that calibration uses."""
        return load_measurement_model(self.stage, self.contract)

    @cached_property
    def _samples(self) -> dict[GroupKey, CellDataset]:
        source = validate_released_stage(self.stage, "released stage", self.contract)
        group_rows = read_group_rows(source.validation_result) or {}
        sample_size = max(_MIN_GROUP_SAMPLE_CELLS, _MAX_SAMPLE_CELLS // max(len(group_rows), 1))
        samples = {key: rows[sample_stratified_rows(len(rows), sample_size)] for key, rows in group_rows.items()}
        samples[ALL_CELLS] = sample_stratified_rows(source.cell_count, _MAX_SAMPLE_CELLS)
        return dict(zip(samples, load_subsamples(source, list(samples.values())), strict=True))

    def get_cells(self, group: GroupKey) -> CellDataset:
        """Return a sample of the stage's cells in `group`, or of all its cells if it lacks that group."""
        return self._samples.get(group, self._samples[ALL_CELLS])


def fill_missing_genes(
    x: ExpressionMatrix, panel_columns: IndexArray, released: sparse.csr_array, *, is_relative: bool
) -> sparse.csr_array:
    """Extend `x` to the whole panel, with the values of each cell's nearest cell in `released`.

    Args:
        x: log1p values, cells × predicted genes. It is modified if `is_relative` is set.
        panel_columns: The panel index of each column of `x`.
        released: Log-normalized cells × panel genes.
        is_relative: Whether `x` was normalized over other genes than the panel. Each cell is then scaled to the
            library size that its nearest released cell has in the predicted genes.

    Raises:
        VecheckError: The predicted genes do not vary among the released cells.
    """
    candidates = released[:, panel_columns]
    if is_relative:
        partial_sizes = compute_library_sizes(candidates)
        mean_size = partial_sizes.mean()
        scale_library_sizes(candidates, np.full(candidates.shape[0], mean_size))
        scale_library_sizes(x, np.full(x.shape[0], mean_size))
    donor_rows = _find_nearest_rows(x, candidates)
    if is_relative:
        scale_library_sizes(x, np.where(partial_sizes > 0, partial_sizes, mean_size)[donor_rows])
    missing_columns = np.setdiff1d(np.arange(released.shape[1]), panel_columns)
    filled = sparse.hstack([to_csr(x), released[donor_rows][:, missing_columns]], format="csr")
    filled.indices = np.concatenate([panel_columns, missing_columns]).astype(filled.indices.dtype)[filled.indices]
    filled.has_sorted_indices = False
    filled.sort_indices()
    return filled


def _find_nearest_rows(x: ExpressionMatrix, candidates: sparse.csr_array) -> IndexArray:
    """Return the nearest row of `candidates` for each row of `x`, in the principal components of `candidates`."""
    try:
        pca = fit_pca(CellDataset(candidates[sample_stratified_rows(candidates.shape[0], _MAX_PCA_CELLS)]))
    except UndefinedMetricError:
        raise VecheckError(
            "The genes of `x` do not vary among the cells of `against`, so the other genes cannot be filled from them."
        ) from None
    points, candidate_points = pca.project_rows(x), pca.project_rows(candidates)
    blocks = np.array_split(points, -(-len(points) // _QUERY_BLOCK_SIZE))
    return np.concatenate([find_nearest_centroids(block, candidate_points) for block in blocks])
