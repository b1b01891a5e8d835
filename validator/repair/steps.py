"""Repair steps that modify an AnnData. Each addresses findings of the last validation, and describes its change."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import h5py
import numpy as np
import pandas as pd

from vecheck.arrays import IndexArray
from vecheck.defaults import RepairStepName
from vecheck.fileio.block_matrix import BlockMatrix
from vecheck.fileio.portable import ANNDATA_MAPPING_KEYS, find_unused_column_name
from vecheck.pipeline.validate import ValidationResult
from vecheck.profiling.normalization.matcher import ScaleMatch
from vecheck.profiling.normalization.scales import LOG1P_SCALE
from vecheck.profiling.profile import FileProfile
from vecheck.repair import lazy_matrix
from vecheck.repair.lazy_file import RAW_X_PATH
from vecheck.rules.cells import build_group_sampling_script, build_sampling_script
from vecheck.rules.coords import find_misnamed_coordinates_key
from vecheck.rules.file import CAST_FLOAT32_SCRIPT
from vecheck.rules.gene_names import find_gene_name_corrections, find_panel_column
from vecheck.rules.labels import find_column_alias, find_label_corrections
from vecheck.rules.messages import format_values
from vecheck.rules.scale import build_normalization_script
from vecheck.rules.strip_policy import get_retained_keys
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.text import format_count, format_examples, quote_value

_FULL_SLICE = slice(None)

type StepFunction = Callable[[RepairContext], StepResult | None]


@dataclass
class RepairContext:
    """The mutable state that the steps share. `validation_result` describes the last file written, or the input.

    X, the layers and raw.X are in `matrices`, by their HDF5 path. `adata` has empty placeholders for them.
    """

    adata: anndata.AnnData
    matrices: dict[str, BlockMatrix]
    temp_directory: Path
    validation_result: ValidationResult
    seed: int
    allowed_steps: set[str]
    has_dropped_normalized_genes: bool = False  # genes were dropped from cells that had the expected library size

    @property
    def x(self) -> BlockMatrix:
        """The current X."""
        return self.matrices["X"]

    @x.setter
    def x(self, matrix: BlockMatrix) -> None:
        self.matrices["X"] = matrix

    @property
    def file_profile(self) -> FileProfile:
        """The profile from the last validation."""
        return self.validation_result.file_profile

    @property
    def contract(self) -> Contract:
        """The contract that the copy must satisfy."""
        return self.validation_result.contract

    @property
    def gene_names(self) -> list[str]:
        """The current `adata.var_names`, as strings."""
        return [str(name) for name in self.adata.var_names]

    def require_panel_names(self) -> tuple[str, ...]:
        """Return the panel's gene names, or raise VecheckError if the contract has only their fingerprint."""
        if self.contract.genes.names is None:
            raise VecheckError(
                f"Fixing the genes needs the names of the panel of {self.contract.name}. Pass the starter kit's list "
                "or a released stage as `genes`, or store it once with `vecheck genes add FILE`."
            )
        return self.contract.genes.names

    def select_cells(self, cell_indices: IndexArray) -> None:
        """Retain the cells at the increasing `cell_indices`."""
        self._subset_adata(cell_indices, _FULL_SLICE)
        for path, matrix in self.matrices.items():
            self.matrices[path] = lazy_matrix.select_cells(matrix, cell_indices)

    def select_genes(self, gene_indices: IndexArray) -> None:
        """Retain the genes at the unique `gene_indices`, in that order. `.raw` keeps its own genes."""
        self._subset_adata(_FULL_SLICE, gene_indices)
        for path, matrix in self.matrices.items():
            if path != RAW_X_PATH:
                self.matrices[path] = lazy_matrix.select_genes(matrix, gene_indices, self.temp_directory)

    def _subset_adata(self, cell_indices: IndexArray | slice, gene_indices: IndexArray | slice) -> None:
        """Replace `adata` with a subset, retaining the unused categories and their colors, which anndata would drop."""
        original = self.adata
        self.adata = original[cell_indices, gene_indices].copy()
        self.adata.obs = original.obs.iloc[cell_indices].copy()
        self.adata.var = original.var.iloc[gene_indices].copy()
        self.adata.uns = original.uns


class StepResult(NamedTuple):
    """The change that a step made."""

    description: str
    script: str | None = None  # None if the scripts of the step's findings have the same effect


class StepDefinition(NamedTuple):
    """A registered step. `function` returns None if it changed nothing."""

    function: StepFunction
    requires_revalidation: bool  # later steps need a new profile of the modified data


STEP_REGISTRY: dict[RepairStepName, StepDefinition] = {}


def register_step(
    name: RepairStepName, *, requires_revalidation: bool = False
) -> Callable[[StepFunction], StepFunction]:
    """Register a step for the rules whose `fix` is `name`. Steps run in order of registration."""

    def register_function(function: StepFunction) -> StepFunction:
        STEP_REGISTRY[name] = StepDefinition(function, requires_revalidation)
        return function

    return register_function


@register_step("transpose", requires_revalidation=True)
def transpose_adata(context: RepairContext) -> StepResult:
    """Swap the cell and gene axes. This drops `.raw`, so a file that has it also needs the step "strip"."""
    has_raw = context.adata.raw is not None
    if has_raw and "strip" not in context.allowed_steps:
        raise VecheckError(
            "The file is transposed, and its .raw cannot be transposed with it. To remove .raw, add 'strip' to `allow`."
        )
    context.adata = context.adata.T.copy()
    context.matrices.pop(RAW_X_PATH, None)
    for path, matrix in context.matrices.items():
        context.matrices[path] = lazy_matrix.transpose_matrix(matrix, context.temp_directory)
    return StepResult("Transposed the matrix and its tables" + (", and dropped .raw." if has_raw else "."))


@register_step("coordinates", requires_revalidation=True)
def rename_coordinates(context: RepairContext) -> StepResult:
    """Move the only candidate for the coordinates to the contract's obsm key."""
    expected_key = context.contract.coordinates.key
    actual_key = find_misnamed_coordinates_key(context.file_profile)
    context.adata.obsm[expected_key] = context.adata.obsm.pop(actual_key)
    return StepResult(f"Renamed obsm[{quote_value(actual_key)}] to obsm[{expected_key!r}].")


@register_step("strip")
def strip_unscored_elements(context: RepairContext) -> StepResult | None:
    """Remove everything except X, obs, var and the entries that `get_retained_keys` lists."""
    adata = context.adata
    retained_keys = get_retained_keys(context.file_profile, context.contract)
    removed_elements = _list_removed_elements(adata, retained_keys)
    mappings = _select_mapping_entries(adata, retained_keys)
    context.adata = anndata.AnnData(adata.X, adata.obs, adata.var, **mappings)
    retained_paths = {"X", *(f"layers/{key}" for key in retained_keys["layers"])}
    context.matrices = {path: matrix for path, matrix in context.matrices.items() if path in retained_paths}
    if not removed_elements:
        return None
    arguments = "".join(
        f", {name}={{key: adata.{name}[key] for key in {list(entries)!r}}}" for name, entries in mappings.items()
    )
    return StepResult(
        f"Removed what the scorer does not read: {format_examples(removed_elements, len(removed_elements))}.",
        f"adata = anndata.AnnData(adata.X, adata.obs, adata.var{arguments})",
    )


def _list_removed_elements(adata: anndata.AnnData, retained_keys: dict[str, list[str]]) -> list[str]:
    elements = [
        f"{name}[{quote_value(key)}]"
        for name in ANNDATA_MAPPING_KEYS
        for key in getattr(adata, name)
        if key is not None and key not in retained_keys.get(name, ())
    ]
    return elements if adata.raw is None else [*elements, ".raw"]


def _select_mapping_entries(adata: anndata.AnnData, keys_by_mapping: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    """Select the listed keys that exist in each mapping of `adata`, omitting mappings that have none."""
    mappings = {
        name: {key: getattr(adata, name)[key] for key in keys if key in getattr(adata, name)}
        for name, keys in keys_by_mapping.items()
    }
    return {name: entries for name, entries in mappings.items() if entries}


def _set_gene_names(adata: anndata.AnnData, gene_names: list[str]) -> None:
    index_name = adata.var.index.name
    adata.var_names = pd.Index(gene_names, name=None if index_name in adata.var else index_name)


@register_step("respell")
def correct_gene_spelling(context: RepairContext) -> StepResult | None:
    """Replace each unambiguously misspelled gene name with the panel's name."""
    corrections = find_gene_name_corrections(context.gene_names, context.require_panel_names())
    _set_gene_names(context.adata, [corrections.get(name, name) for name in context.gene_names])
    if not corrections:
        return None
    return StepResult(f"Restored the panel's spelling of {format_count(len(corrections), 'gene')}.")


@register_step("rename", requires_revalidation=True)
def set_gene_names_from_column(context: RepairContext) -> StepResult:
    """Index var by the column that contains the panel's names, and move the old index to a new column."""
    var = context.adata.var
    column_name = find_panel_column(context.file_profile, context.contract.genes) or ""
    description = f"Took the gene names from var[{quote_value(column_name)}]"
    if column_name == "_index":  # the old index is only row numbers, and anndata cannot write a column of this name
        del var[column_name]
    else:
        backup_column_name = find_unused_column_name("former_index", var)
        var[backup_column_name] = context.gene_names
        description += f"; the old names are now in var[{backup_column_name!r}]"
    _set_gene_names(context.adata, context.file_profile.var.text_columns[column_name])
    return StepResult(f"{description}.")


@register_step("drop-genes", requires_revalidation=True)
def drop_extra_genes(context: RepairContext) -> StepResult:
    """Retain only the first column of each panel gene."""
    gene_names = context.gene_names
    panel_names = set(context.require_panel_names())
    first_columns = {name: column for column, name in reversed(list(enumerate(gene_names))) if name in panel_names}
    dropped_names = [name for column, name in enumerate(gene_names) if first_columns.get(name) != column]
    scan = context.file_profile.x.scan
    context.has_dropped_normalized_genes = bool(scan and scan.has_cell_totals(context.contract.expression.target_sum))
    context.select_genes(np.array(sorted(first_columns.values())))
    return StepResult(f"Dropped {format_count(len(dropped_names), 'gene')}: {format_values(dropped_names)}.")


@register_step("reorder")
def reorder_genes(context: RepairContext) -> StepResult:
    """Sort the columns into panel order, with genes outside the panel last."""
    panel_indices = {name: index for index, name in enumerate(context.require_panel_names())}
    sort_keys = [panel_indices.get(name, len(panel_indices)) for name in context.gene_names]
    context.select_genes(np.argsort(sort_keys, kind="stable"))
    return StepResult("Put the genes in the panel's order, in X, layers, var, varm and varp.")


@register_step("relabel")
def correct_labels(context: RepairContext) -> StepResult | None:
    """Copy the label column from its alias if it is absent, or else correct the spelling of its labels."""
    obs = context.adata.obs
    column_name = context.contract.labels.column
    if column_name not in obs:
        alias = find_column_alias(column_name, list(obs.columns))
        obs[column_name] = obs[alias]
        return StepResult(f"Copied obs[{quote_value(alias)}] to obs[{column_name!r}].")
    labels = obs[column_name].astype("category")
    names = [label.decode() if isinstance(label, bytes) else str(label) for label in labels.cat.categories]
    corrections = find_label_corrections(names, context.contract.labels.vocabulary)
    obs[column_name] = _rename_categories(labels, [corrections.get(name, name) for name in names])
    return StepResult(f"Restored the spelling of {format_values(corrections.values())}.")


def _rename_categories(labels: pd.Series, new_names: list[str]) -> pd.Categorical:
    """Rename the categories by position, merging those with the same new name."""
    codes_by_name = {name: code for code, name in enumerate(dict.fromkeys(new_names))}
    new_codes = np.array([*map(codes_by_name.get, new_names), -1])  # code -1, a missing value, indexes the last element
    return pd.Categorical.from_codes(new_codes[labels.cat.codes], list(codes_by_name), labels.cat.ordered)


def drop_misaligned_graphs(context: RepairContext) -> StepResult | None:
    """Drop legacy neighbor graphs of the wrong shape.

    On reading, anndata moves them from uns to obsp without validation, and every later write then fails.
    """
    adata = context.adata
    if all(graph.shape[:2] == (adata.n_obs, adata.n_obs) for graph in adata.obsp.values()):
        return None
    with h5py.File(context.validation_result.path) as file:
        adata.obsp = anndata.io.read_elem(file["obsp"]) if "obsp" in file else {}
    return StepResult("Left out the graphs in uns['neighbors'], which do not fit the cells.", "del adata.obsp")


def cast_x_to_float32(context: RepairContext) -> StepResult | None:
    """Cast X to float32, unless a value would then be NaN or infinite."""
    scan = context.file_profile.x.scan
    dtype = context.x.dtype
    if dtype == np.dtype(np.float32) or scan is None or scan.nonfinite.count:
        return None
    context.x = lazy_matrix.cast_to_float32(context.x)
    return StepResult(f"Stored X as float32, as the scorer reads it; it was {dtype.name}.", CAST_FLOAT32_SCRIPT)


@register_step("clip", requires_revalidation=True)
def clip_negative_values(context: RepairContext) -> StepResult:
    """Set the negative values of X to zero."""
    scan = context.file_profile.x.scan
    assert scan
    context.x = lazy_matrix.clip_at_zero(context.x)
    negative_values = format_count(scan.negative.count, "negative value")
    return StepResult(f"Set {negative_values} to zero. The lowest was {scan.min_value:.3g}.")


@register_step("renormalise", requires_revalidation=True)
def renormalize_expression(context: RepairContext) -> StepResult | None:
    """Log-normalize the cells that are on a wrong scale, or all cells if dropping genes has changed their totals."""
    scan = context.file_profile.x.scan
    diagnosis = context.file_profile.x.scale_diagnosis
    target_sum = context.contract.expression.target_sum
    if not (scan and diagnosis and scan.is_finite_nonnegative) or scan.has_cell_totals(target_sum):
        return None
    scale_matches = diagnosis.scale_matches
    if context.has_dropped_normalized_genes:
        scale_matches = (ScaleMatch(LOG1P_SCALE, np.flatnonzero(scan.cell_totals), "one-total"),)
    context.x = lazy_matrix.normalize_cells(context.x, scale_matches, target_sum, context.temp_directory)
    context.adata.uns["log1p"] = {}  # scanpy's marker for the natural log; an existing "base" entry would now be wrong
    cell_groups = ", and ".join(
        f"{format_count(len(match.cell_indices), 'cell')} that were {match.scale.description}"
        for match in scale_matches
    )
    all_cells = context.has_dropped_normalized_genes or not diagnosis.is_mixed
    script = build_normalization_script(scale_matches, target_sum, all_cells=all_cells)
    return StepResult(f"Log-normalised {cell_groups}. Each now has a library size of {target_sum:,.0f}.", script)


@register_step("subsample", requires_revalidation=True)
def subsample_cells(context: RepairContext) -> StepResult:
    """Sample cells without replacement, down to the contract's maximum per group or in total."""
    cell_count = context.adata.n_obs
    rng = np.random.default_rng(context.seed)
    group_range = context.contract.cells.per
    groups = context.file_profile.obs.groups
    if group_range and groups:
        shuffled_rows = rng.permutation(cell_count)
        group_indices = groups.group_indices[shuffled_rows]
        rank_in_group = pd.Series(group_indices).groupby(group_indices).cumcount().to_numpy()
        rows = shuffled_rows[rank_in_group < group_range.max]
        script = build_group_sampling_script(group_range, context.seed)
    else:
        rows = rng.choice(cell_count, context.contract.cells.clamp_count(cell_count), replace=False)
        script = build_sampling_script(len(rows), context.seed)
    context.select_cells(np.sort(rows))
    return StepResult(f"Drew {len(rows):,} of {cell_count:,} cells at random, with the seed {context.seed}.", script)
