"""Apply a remedy to each group of a prediction, and assemble the results into an AnnData."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from vecheck.arrays import IndexArray
from vecheck.pipeline.backtest import load_anndata_copy
from vecheck.pipeline.groups import GroupRows, read_group_rows
from vecheck.pipeline.load import load_dataset
from vecheck.pipeline.sources import ValidatedSource
from vecheck.pipeline.validate import InputOrigin, ValidationResult
from vecheck.repair.calibration_step import CalibrationSkippedError, require_valid_expression
from vecheck.repair.matrices import to_csr, to_stored_matrix
from vecheck.repair.released_cells import ReleasedStage
from vecheck.repair.remedies import REMEDIES, RemedyInputs, RemedyName, RemedyResult, transform_cells
from vecheck.schemas import VecheckError
from vecheck.scoring.dataset import CellDataset, is_sparse, to_dense
from vecheck.threads import suppress_library_warnings

type GroupResults = Sequence[tuple[IndexArray, RemedyResult]]  # the rows of each group, and their changes


def to_anndata(origin: InputOrigin, gene_names: Sequence[str] = ()) -> Any:
    """Read a file, or wrap the arrays of an in-memory input without copying them."""
    if isinstance(origin, Path):
        return load_anndata_copy(origin)
    var = pd.DataFrame(index=pd.Index(origin.gene_names or gene_names, dtype=object))
    obs = None if origin.obs is None else origin.obs.copy()
    with suppress_library_warnings():
        obsm = {key: np.asarray(value) for key, value in origin.obsm.items() if not sparse.issparse(value)}
        return anndata.AnnData(origin.values, obs, var, obsm=obsm, layers=dict(origin.layers))


class RemedyApplier:
    """Applies remedies to one accepted prediction, which is read once and never modified."""

    def __init__(self, prediction: ValidationResult, stage: ReleasedStage) -> None:
        self._prediction = prediction
        self._contract = prediction.contract
        self._stage = stage

    @cached_property
    def _adata(self) -> Any:
        return to_anndata(self._prediction.origin, self._prediction.file_profile.var.names or ())

    @cached_property
    def _cells(self) -> CellDataset:
        if self._contract.expression.values == "counts":
            return load_dataset(ValidatedSource(self._prediction))  # log-normalized
        return CellDataset(self._adata.X, self._prediction.file_profile.coordinates)

    @cached_property
    def _group_rows(self) -> GroupRows:
        return read_group_rows(self._prediction) or {}

    def build_adata(self, name: RemedyName) -> anndata.AnnData:
        """Return a copy of the prediction with the remedy `name` applied to each group.

        Raises:
            VecheckError: The remedy does not apply.
        """
        self._require_applicable_remedy(name)
        results = []
        for key, rows in self._group_rows.items():
            cells = self._cells if len(rows) == len(self._cells) else self._cells.select_rows(rows)
            results.append((rows, transform_cells(name, RemedyInputs(cells, self._stage, key))))
        source_rows = np.arange(len(self._cells))
        for rows, result in results:
            source_rows[rows] = rows if result.source_rows is None else rows[result.source_rows]
        raw = self._contract.raw
        layers = {raw.layer: _copy_rows(self._adata.layers[raw.layer], source_rows)} if raw.required else {}
        with suppress_library_warnings():
            return anndata.AnnData(
                to_stored_matrix(self._build_x(results, source_rows)),
                self._build_obs(results, source_rows),
                self._adata.var.copy(),
                obsm=self._build_obsm(results, source_rows),
                layers=layers,
            )

    def _require_applicable_remedy(self, name: RemedyName) -> None:
        if not REMEDIES[name].applies_to(self._contract):
            raise VecheckError(f"`remedy` {name!r} applies to log1p values, but {self._contract.name} takes counts.")
        if REMEDIES[name].changes_values:
            try:
                require_valid_expression(self._prediction)
            except CalibrationSkippedError as error:
                raise VecheckError(f"`remedy` {name!r} does not apply: {error}.") from None

    def _build_x(self, results: GroupResults, source_rows: IndexArray) -> Any:
        """Join the new values of the groups with the unchanged rows."""
        x = self._adata.X
        blocks = [(rows, result.x) for rows, result in results if result.x is not None]
        if not blocks:
            return _copy_rows(x, source_rows)
        if len(blocks[0][0]) == len(source_rows):
            return to_csr(blocks[0][1]) if is_sparse(x) else blocks[0][1]
        unchanged_rows = np.setdiff1d(np.arange(len(source_rows)), np.concatenate([rows for rows, _ in blocks]))
        if len(unchanged_rows):
            blocks.append((unchanged_rows, self._cells.x[source_rows[unchanged_rows]]))
        order = np.argsort(np.concatenate([rows for rows, _ in blocks]))
        stacked = sparse.vstack([to_csr(block) for _, block in blocks], format="csr")[order]
        return stacked if is_sparse(x) else to_dense(stacked)

    def _build_obs(self, results: GroupResults, source_rows: IndexArray) -> pd.DataFrame:
        obs = self._adata.obs.iloc[source_rows].copy()
        obs.index = anndata.utils.make_index_unique(pd.Index(obs.index, dtype=object))
        new_labels = [(rows, result.labels) for rows, result in results if result.labels is not None]
        columns = set(self._contract.candidate_label_columns).intersection(obs) - set(self._contract.group_columns)
        for column in columns if new_labels else ():
            labels = obs[column].to_numpy(object, copy=True)
            for rows, group_labels in new_labels:
                labels[rows] = group_labels
            obs[column] = pd.Categorical(labels)
        return obs

    def _build_obsm(self, results: GroupResults, source_rows: IndexArray) -> dict[str, Any]:
        if self._cells.coordinates is None:
            return {}
        coordinates = self._cells.coordinates[source_rows]
        for rows, result in results:
            if result.coordinates is not None:
                coordinates[rows] = result.coordinates
        return {self._contract.coordinates.key: coordinates}


def _copy_rows(matrix: Any, rows: IndexArray) -> Any:
    return matrix.tocsr()[rows] if is_sparse(matrix) else np.asarray(matrix)[rows]
