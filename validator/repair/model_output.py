"""Convert the arguments of `build_submission` to one matrix with its gene names, obs table and coordinates."""

import os
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from vecheck.arrays import Float64Array
from vecheck.rules.labels import find_column_alias
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.contract import LINEAGE_COLUMN
from vecheck.schemas.text import quote_value


class ModelOutput(NamedTuple):
    """A model's output. `matrix` may be the caller's array, so it must not be modified."""

    matrix: Any  # cells × genes: an ndarray or a csr_array
    gene_names: list[str] | None
    obs: pd.DataFrame  # indexed by cell name; its columns are categorical
    coordinates: Float64Array | None
    raw_counts: Any  # the layer that the contract requires, if the input has it


def parse_model_output(x: Any, contract: Contract, gene_names: Any, coordinates: Any, labels: Any) -> ModelOutput:
    """Combine `x` with the other arguments, which override what `x` contains.

    Raises:
        VecheckError: An argument has a wrong type or shape, or contradicts `x`.
    """
    is_anndata = hasattr(x, "var_names")
    if is_anndata and x.isbacked:
        x = x.to_memory()
    matrix = _to_matrix(x.X if is_anndata else x)
    cell_names = _get_cell_names(x, matrix.shape[0])
    if coordinates is None and is_anndata:
        coordinates = x.obsm.get(contract.coordinates.key)
    raw_counts = x.layers.get(contract.raw.layer) if is_anndata and contract.raw.required else None
    return ModelOutput(
        matrix,
        _resolve_gene_names(x.var_names if is_anndata else getattr(x, "columns", None), gene_names, matrix.shape),
        _build_obs(x.obs if is_anndata else pd.DataFrame(), labels, cell_names, contract),
        _parse_coordinates(coordinates, cell_names, contract),
        None if raw_counts is None else _to_matrix(raw_counts),
    )


def _to_matrix(x: Any) -> Any:
    if x is None or isinstance(x, str | os.PathLike):
        raise VecheckError(
            f"`x` must be a matrix, a DataFrame or an AnnData that has X, got {quote_value(x)}. "
            "Read a file with anndata.read_h5ad first."
        )
    if np.ma.is_masked(x):
        raise VecheckError("`x` has masked values. Replace them first, as with x.filled(0).")
    try:
        matrix = sparse.csr_array(x) if sparse.issparse(x) else np.asarray(x)
        if matrix.dtype.kind in "OV":  # nullable pandas columns, or an extension dtype such as bfloat16
            matrix = matrix.astype(np.float32)
    except (ValueError, TypeError, RuntimeError) as error:
        raise VecheckError(f"`x` cannot be converted to an array of numbers: {error}") from None
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.dtype.kind not in "biuf":
        raise VecheckError(
            f"`x` must be a non-empty matrix of real numbers, cells × genes, "
            f"got dtype {matrix.dtype.name} and shape {matrix.shape}."
        )
    return matrix


def _to_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _get_cell_names(x: Any, cell_count: int) -> pd.Index:
    """Return the row names of an AnnData or a DataFrame, or else the row indices."""
    if hasattr(x, "obs_names"):
        return x.obs_names
    return x.index.to_flat_index() if isinstance(x, pd.DataFrame) else pd.RangeIndex(cell_count)


def _resolve_gene_names(column_names: Any, gene_names: Any, shape: tuple[int, int]) -> list[str] | None:
    """Return `gene_names`, or else `column_names` unless those are the default column indices."""
    existing_names = [] if column_names is None else list(map(_to_text, column_names))
    if gene_names is None:
        return None if all(name == str(index) for index, name in enumerate(existing_names)) else existing_names
    if isinstance(gene_names, Set) or np.ndim(gene_names) != 1:
        raise VecheckError(
            f"`gene_names` must be a sequence of names in column order, got {type(gene_names).__name__}."
        )
    names = list(map(_to_text, gene_names))
    if len(names) != shape[1]:
        remedy = " `x` is probably transposed: pass x.T." if len(names) == shape[0] else ""
        raise VecheckError(f"`gene_names` has {len(names):,} names, but `x` has {shape[1]:,} columns.{remedy}")
    distinct_names = set(names)
    for column, name in enumerate(existing_names):
        if name != names[column] and name in distinct_names:
            raise VecheckError(
                f"Column {column} is {quote_value(name)} in `x`, but {quote_value(names[column])} in `gene_names`. "
                "Omit `gene_names` to use the names in `x`."
            )
    return names


def _align_to_cells(values: Any, cell_names: pd.Index, parameter: str) -> Any:
    """Require one entry per cell. A pandas object that is indexed by `cell_names` is put in their order."""
    if len(values) != len(cell_names):
        raise VecheckError(
            f"`{parameter}` has {len(values):,} entries, but `x` has {len(cell_names):,} cells. "
            "Each row of `x` must be a cell, and each column a gene."
        )
    has_index = isinstance(values, pd.Series | pd.DataFrame) and not isinstance(values.index, pd.RangeIndex)
    is_named = has_index and not isinstance(cell_names, pd.RangeIndex) and cell_names.is_unique
    return values.loc[cell_names] if is_named and cell_names.isin(values.index).all() else values


def _parse_coordinates(coordinates: Any, cell_names: pd.Index, contract: Contract) -> Float64Array | None:
    if coordinates is None:
        if contract.coordinates.required:
            raise VecheckError(f"{contract.name} needs each cell's position. Pass `coordinates`, cells × 3.")
        return None
    try:
        positions = np.array(_align_to_cells(coordinates, cell_names, "coordinates"), np.float64)
    except (ValueError, TypeError, RuntimeError) as error:
        raise VecheckError(f"`coordinates` cannot be converted to an array of numbers: {error}") from None
    if positions.ndim != 2 or (contract.coordinates.required and positions.shape[1] < 3):
        raise VecheckError(f"`coordinates` must have the shape ({len(cell_names)}, 3), got {positions.shape}.")
    return positions


def _build_obs(existing_obs: pd.DataFrame, labels: Any, cell_names: pd.Index, contract: Contract) -> pd.DataFrame:
    """Collect the columns of `existing_obs` that the contract or the scorer reads, and those of `labels`."""
    label_column = contract.labels.column
    retained_names = (*contract.candidate_label_columns, LINEAGE_COLUMN, *contract.required_obs_columns)
    columns = {name: existing_obs[name] for name in retained_names if name in existing_obs}
    if labels is not None:
        is_table = isinstance(labels, Mapping | pd.DataFrame)
        columns |= dict(labels.items()) if is_table else dict.fromkeys(contract.candidate_label_columns, labels)
    columns = {str(name): column for name, column in columns.items()}
    if label_column not in columns and (alias := find_column_alias(label_column, list(columns))):
        columns[label_column] = columns[alias]
    if contract.labels.required and label_column not in columns:
        raise VecheckError(f"{contract.name} needs each cell's type. Pass `labels`, with one label per cell.")
    if missing_names := [name for name in contract.required_obs_columns if name not in columns]:
        raise VecheckError(
            f"{contract.name} needs obs[{missing_names[0]!r}]. Pass `labels` as {{{missing_names[0]!r}: values}}."
        )
    return pd.DataFrame({name: _to_categorical(column, cell_names) for name, column in columns.items()}, cell_names)


def _to_categorical(labels: Any, cell_names: pd.Index) -> pd.Categorical:
    """Convert `labels` to text categories of dtype object, which every version of anndata reads."""
    if np.asarray(labels, object).ndim != 1:
        raise VecheckError(f"`labels` must have one label per cell, got the shape {np.asarray(labels, object).shape}.")
    values = pd.Series(np.asarray(_align_to_cells(labels, cell_names, "labels"), object), dtype=object)
    codes, categories = pd.factorize(values.map(_to_text, na_action="ignore"), sort=True)
    return pd.Categorical.from_codes(codes, pd.Index(categories, dtype=object))
