"""Build a baseline prediction from released stages, with every element that the contract requires."""

from collections.abc import Mapping
from typing import Any

import anndata
import numpy as np
import pandas as pd

from vecheck.arrays import Float64Array, IndexArray, to_float32
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.load import load_dataset, load_panel_matrix
from vecheck.pipeline.sources import ValidatedSource
from vecheck.pipeline.stage_summaries import open_panel_reader
from vecheck.profiling.obs_stats import factorize_column
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.contract import LINEAGE_COLUMN, RELEASED_LABEL_COLUMN, Range
from vecheck.scoring.dataset import ExpressionMatrix, dense_to_csr, is_sparse
from vecheck.scoring.extrapolation import adjust_gene_means, extrapolate_gene_means
from vecheck.scoring.library_sizes import compute_library_sizes, scale_library_sizes
from vecheck.threads import import_module_with_lock, suppress_library_warnings

_MAX_SPARSE_DENSITY = 0.3  # below this density, CSR gives the smaller file


def build_baseline(
    stages: Mapping[float, ValidatedSource], target_day: float, contract: Contract, seed: int
) -> anndata.AnnData:
    """Sample the stage nearest to `target_day`. With several stages, shift each gene's mean along its linear trend."""
    source = stages[min(stages, key=lambda day: abs(day - target_day))]
    obs = _read_obs(source, contract)
    sampled_rows = _sample_rows(obs, contract, np.random.default_rng(seed))
    unique_rows, inverse_indices = np.unique(sampled_rows, return_inverse=True)
    if len(stages) > 1:
        stage_means = np.array([_compute_gene_means(stage) for stage in stages.values()])
        target_means = extrapolate_gene_means(list(stages), stage_means, target_day)
        x = _load_adjusted_cells(source, unique_rows, target_means, contract, seed)
    elif contract.expression.values == "counts":
        x = load_panel_matrix(source, unique_rows)
    else:
        x = load_dataset(source, unique_rows).x
    x = _to_output_matrix(x, inverse_indices)
    profile = source.validation_result.file_profile
    layers = {}
    if contract.raw.required and (layer := contract.raw.layer) in profile.storage.layer_names:
        layers[layer] = _to_output_matrix(load_panel_matrix(source, unique_rows, layer), inverse_indices)
    obsm = {}
    if profile.coordinates is not None:
        obsm[contract.coordinates.key] = to_float32(profile.coordinates[sampled_rows, :3])
    obs = obs.iloc[sampled_rows].set_axis([f"cell_{row}" for row in range(len(sampled_rows))])
    with suppress_library_warnings():
        return anndata.AnnData(x, obs, pd.DataFrame(index=source.gene_names), obsm=obsm, layers=layers)


def _compute_gene_means(stage: ValidatedSource) -> Float64Array:
    """Stream the log-normalized mean of each panel gene. One thread keeps the order of summation reproducible."""
    with open_panel_reader(stage, ReadOptions(thread_count=1)) as reader:
        return reader.sample_cells(reader.cell_count, np.empty(0, np.intp)).gene_moments.means


def _load_adjusted_cells(
    source: ValidatedSource, rows: IndexArray, target_means: Float64Array, contract: Contract, seed: int
) -> ExpressionMatrix:
    """Load `rows` of `source`, and move their gene means to `target_means` while each keeps its library size."""
    dataset = load_dataset(source, rows)
    x = adjust_gene_means(dataset, target_means, seed)
    scale_library_sizes(x, compute_library_sizes(dataset.x))  # extrapolation on the log scale changes them
    x.eliminate_zeros()
    if contract.expression.values != "counts":
        return x
    del dataset
    return _convert_to_counts(x, load_panel_matrix(source, rows).sum(axis=1) / contract.expression.target_sum, seed)


def _read_obs(stage: ValidatedSource, contract: Contract) -> pd.DataFrame:
    label_column = stage.validation_result.file_profile.obs.label_column or ""
    source_names = {contract.labels.column: label_column, RELEASED_LABEL_COLUMN: label_column}
    source_names |= {name: name for name in (LINEAGE_COLUMN, *contract.required_obs_columns)}
    obs = pd.DataFrame(index=range(stage.cell_count))
    with stage.validation_result.reopen_document() as document:
        for name, source_name in source_names.items():
            if column := document.read_obs_column(source_name):
                values, codes = factorize_column(column)
                obs[name] = pd.Categorical.from_codes(codes, pd.Index(values, dtype=object))
    return obs


def _sample_rows(obs: pd.DataFrame, contract: Contract, rng: np.random.Generator) -> IndexArray:
    """Sample the rows whose obs values `contract` allows. It is random, because stages are stored by section."""
    for name, column in contract.obs.items():
        if column.values and name in obs:
            obs = obs[obs[name].isin(column.values)]
    if not len(obs):
        raise VecheckError(f"No cell of the stage has the values that {contract.name} lists under [obs].")
    rows = obs.index.to_numpy()
    grouping = contract.cells.per
    if grouping is None or not set(grouping.by) <= set(obs):
        return _resample_to_range(contract.cells, rows, rng)
    groups = obs.groupby(list(grouping.by), observed=True).indices.values()
    return np.concatenate([_resample_to_range(grouping, rows[group_indices], rng) for group_indices in groups])


def _resample_to_range(count_range: Range, rows: IndexArray, rng: np.random.Generator) -> IndexArray:
    """Subsample or repeat `rows`, so that their number is within `count_range`."""
    sample_size = count_range.clamp_count(len(rows))
    if sample_size <= len(rows):
        return np.sort(rng.choice(rows, sample_size, replace=False))
    return np.sort(np.resize(rng.permutation(rows), sample_size))


def _convert_to_counts(x: Any, size_factors: Any, seed: int) -> Any:
    """Restore each cell's sequencing depth in the CSR matrix `x`, in place. Stochastic rounding preserves the means."""
    expected_counts = np.expm1(x.data) * np.repeat(np.ravel(size_factors), np.diff(x.indptr))
    offsets = np.random.default_rng(seed).uniform(1e-3, 1 - 1e-3, len(expected_counts))
    x.data = np.floor(expected_counts + offsets).astype(np.float32)
    x.eliminate_zeros()
    return x


def _to_output_matrix(x: ExpressionMatrix, rows: IndexArray) -> ExpressionMatrix:
    """Return `rows` of `x` in the format that gives the smaller file. All rows in order share the arrays of `x`."""
    if not is_sparse(x) and np.count_nonzero(x) < _MAX_SPARSE_DENSITY * x.size:
        x = dense_to_csr(x)
    if is_sparse(x):
        x = import_module_with_lock("scipy.sparse").csr_matrix(x)
    return x if np.array_equal(rows, np.arange(x.shape[0])) else x[rows]
