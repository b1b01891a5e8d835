"""Build a submission from a model's output: sample the cells, then clean, order, normalize and complete X."""

from collections.abc import Sequence
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from vecheck.arrays import Float64Array, IndexArray, sample_stratified_rows, to_float32
from vecheck.pipeline.arguments import AnnDataInput
from vecheck.pipeline.validate import validate_input
from vecheck.profiling import thresholds
from vecheck.repair.calibration import calibrate_expression, describe_calibration, partition_rows
from vecheck.repair.matrices import to_stored_matrix
from vecheck.repair.model_output import ModelOutput
from vecheck.repair.released_cells import (
    MAX_DONOR_CELLS,
    fill_missing_genes,
    load_measurement_model,
    load_released_cells,
)
from vecheck.rules.gene_names import are_ensembl_ids, find_duplicate_gene_columns, find_gene_name_corrections
from vecheck.rules.messages import format_corrections, format_values
from vecheck.rules.scale import IDENTIFIED_SCALE_CODES
from vecheck.schemas import Contract, Genes, VecheckError, read_contract
from vecheck.schemas.contract import Expression
from vecheck.schemas.text import format_count
from vecheck.scoring.dataset import ExpressionMatrix, is_sparse, iter_row_blocks, log_normalize
from vecheck.scoring.library_sizes import compute_library_sizes, scale_library_sizes
from vecheck.threads import suppress_library_warnings

# As for a released stage, cells are rescaled if the panel retains less than this fraction of their library size.
_MIN_RETAINED_FRACTION = 0.9
_MAX_SCALE_TEST_CELLS = 500


class SubmissionBuilder:
    """Builds one submission. `changes` describes each step that had an effect."""

    def __init__(self, contract: Contract, stage: AnnDataInput | None, *, has_counts: bool, seed: int) -> None:
        assert contract.genes.names
        self.changes: list[str] = []
        self._contract = contract
        self._panel_names = contract.genes.names
        self._target_sum = contract.expression.target_sum
        self._stage = stage
        self._has_counts = has_counts
        self._seed = seed

    def build_adata(self, output: ModelOutput, *, calibrate: bool) -> anndata.AnnData:
        """Return the submission, which shares no array with `output`.

        Raises:
            VecheckError: A step would have to guess.
        """
        source_columns, panel_columns = self._match_genes(output)
        rows = self._sample_rows(output.obs)
        x = self._clip_negative_values(_select_rows(output.matrix, rows))
        layers = {}
        raw_counts = x if self._has_counts else None if output.raw_counts is None else output.raw_counts[rows]
        if self._contract.raw.required and raw_counts is not None and len(panel_columns) == len(self._panel_names):
            layers[self._contract.raw.layer] = to_stored_matrix(raw_counts[:, source_columns])
        convert = self._convert_counts if self._has_counts else self._convert_log1p_values
        x = convert(x, source_columns, panel_columns)
        obs = output.obs.iloc[rows].set_axis(_make_cell_names(output.obs.index[rows]))
        x = _to_writable(self._calibrate_expression(x, obs) if calibrate else x)
        obsm = {} if output.coordinates is None else {self._contract.coordinates.key: output.coordinates[rows]}
        var = pd.DataFrame(index=pd.Index(self._panel_names, dtype=object))
        with suppress_library_warnings():
            return anndata.AnnData(to_stored_matrix(x), obs, var, obsm=obsm, layers=layers)

    def _match_genes(self, output: ModelOutput) -> tuple[IndexArray, IndexArray]:
        """Return the columns of the matrix that are panel genes, in panel order, and their indices in the panel."""
        names = self._assume_panel(output.matrix.shape) if output.gene_names is None else output.gene_names
        if corrections := find_gene_name_corrections(names, self._panel_names):
            names = [corrections.get(name, name) for name in names]
            self.changes.append(
                f"Respelled {format_count(len(corrections), 'gene')}: {format_corrections(corrections)}."
            )
        panel_indices = pd.Index(self._panel_names).get_indexer(names)
        source_columns = np.flatnonzero(panel_indices >= 0)
        self._require_unambiguous_genes(names, [names[column] for column in source_columns.tolist()], output)
        if extra_names := [names[column] for column in np.flatnonzero(panel_indices < 0).tolist()]:
            count = format_count(len(extra_names), "gene")
            self.changes.append(f"Dropped {count} outside the panel: {format_values(extra_names)}.")
        if (np.diff(panel_indices[source_columns]) < 0).any():
            source_columns = source_columns[np.argsort(panel_indices[source_columns])]
            self.changes.append("Put the genes in the panel's order.")
        return source_columns, panel_indices[source_columns]

    def _assume_panel(self, shape: tuple[int, int]) -> Sequence[str]:
        gene_count = len(self._panel_names)
        if shape[1] != gene_count:
            remedy = "It is probably transposed: pass x.T." if shape[0] == gene_count else "Pass `gene_names`."
            raise VecheckError(
                f"`x` has {shape[1]:,} unnamed columns, but {self._contract.name} has {gene_count:,} genes. {remedy}"
            )
        self.changes.append("Took the unnamed columns to be the panel's genes, in the panel's order.")
        return self._panel_names

    def _require_unambiguous_genes(self, names: Sequence[str], matched_names: list[str], output: ModelOutput) -> None:
        board = self._contract.name
        if not matched_names:
            remedy = "Pass the board's own names as `gene_names`, or name another board with `contract`."
            if are_ensembl_ids(names):
                remedy = "They are Ensembl IDs: pass their symbols as `gene_names`."
            elif output.obs.index.isin(self._panel_names).any():
                remedy = "The rows are genes: pass x.T."
            raise VecheckError(f"No column of `x` is a gene of {board}; they are {format_values(names)}. {remedy}")
        if duplicates := find_duplicate_gene_columns(matched_names):
            raise VecheckError(f"`x` has several columns for {format_values(duplicates)}. Keep one, or sum them.")
        missing_names = sorted(set(self._panel_names).difference(matched_names))
        if missing_names and self._stage is None:
            raise VecheckError(
                f"`x` lacks {format_count(len(missing_names), 'gene')} of {board}: {format_values(missing_names)}. "
                "Pass a released stage as `against`, to fill them from each cell's nearest released cell."
            )

    def _sample_rows(self, obs: pd.DataFrame) -> IndexArray:
        """Select sorted rows whose number, in total or per group, is in range. Too few rows are repeated."""
        rng = np.random.default_rng(self._seed)
        group_range = self._contract.cells.per
        count_range = group_range or self._contract.cells
        groups = partition_rows(obs, group_range.by if group_range else ())
        samples = [np.resize(rng.permutation(group), count_range.clamp_count(len(group))) for group in groups]
        rows = np.sort(np.concatenate(samples))
        distinct_count = len(np.unique(rows))
        reason = f"as {self._contract.name} takes {count_range}{' per group' if group_range else ''}"
        if distinct_count < len(obs):
            self.changes.append(f"Drew {distinct_count:,} of {len(obs):,} cells at random, {reason}.")
        if distinct_count < len(rows):
            self.changes.append(f"Repeated cells to get from {distinct_count:,} to {len(rows):,}, {reason}.")
        return rows

    def _clip_negative_values(self, x: ExpressionMatrix) -> ExpressionMatrix:
        values = x.data if is_sparse(x) else x
        min_value = float(values.min(initial=0))
        if not np.isfinite([min_value, values.max(initial=0)]).all():
            count = format_count(int(np.count_nonzero(~np.isfinite(values))), "value")
            raise VecheckError(f"`x` has {count} of NaN or infinity, as float32. Find the step that produces them.")
        if min_value == 0:
            return x
        x = _to_writable(x)
        values = x.data if is_sparse(x) else x
        negative_count = int(np.count_nonzero(values < 0))
        net_sum = values.sum(dtype=np.float64)
        np.maximum(values, 0, out=values)
        is_centered = net_sum < (1 - thresholds.MIN_CENTERED_SUM_RATIO) * values.sum(dtype=np.float64)
        if min_value < thresholds.MIN_CLIPPABLE_VALUE or is_centered:
            raise VecheckError(
                f"`x` has {format_count(negative_count, 'negative value')}, down to {min_value:.3g}, which is more "
                "than rounding. If they are z-scores or residuals, undo that transform. If they come from a linear "
                "output layer, pass np.maximum(x, 0)."
            )
        count = format_count(negative_count, "negative value")
        self.changes.append(f"Set {count} to zero. The lowest was {min_value:.3g}.")
        return x

    def _convert_counts(self, x: ExpressionMatrix, source_columns: IndexArray, panel_columns: IndexArray) -> Any:
        if self._are_normalized(compute_library_sizes(x)):
            raise VecheckError('`values` is "counts", but `x` is already log-normalised. Pass values="log1p".')
        x = _to_writable(_select_columns(x, source_columns))
        is_complete = len(panel_columns) == len(self._panel_names)
        expects_counts = self._contract.expression.values == "counts"
        if expects_counts and is_complete:
            return x
        count_sums = x.sum(axis=1, dtype=np.float64)
        log_normalize(x, self._target_sum, np.positive)
        x = x if is_complete else self._fill_genes(x, panel_columns, is_relative=True)
        if expects_counts:
            return _restore_counts(x, panel_columns, count_sums, self._seed)
        self.changes.append(f"Normalised the counts to a library size of {self._target_sum:,.0f}, and took log1p.")
        return x

    def _convert_log1p_values(self, x: ExpressionMatrix, source_columns: IndexArray, panel_columns: IndexArray) -> Any:
        is_partial = len(panel_columns) < len(self._panel_names)
        has_other_library_size = _detect_other_library_size(x, self._target_sum, is_partial=is_partial)
        original_sizes = compute_library_sizes(x)
        has_extra_genes = len(source_columns) < x.shape[1]
        x = _select_columns(x, source_columns)
        panel_sizes = compute_library_sizes(x) if has_extra_genes else original_sizes
        has_lost_counts = panel_sizes.sum() < _MIN_RETAINED_FRACTION * original_sizes.sum()
        if is_partial:
            is_relative = has_other_library_size or has_lost_counts or self._are_normalized(original_sizes)
            return self._fill_genes(x, panel_columns, is_relative=bool(is_relative))
        if self._are_normalized(panel_sizes):
            return x
        if has_other_library_size:
            x = _to_writable(x)
            scale_library_sizes(x, np.full(x.shape[0], self._target_sum))
            self.changes.append(
                f"Scaled each cell from a library size of {np.median(original_sizes):,.0f} to {self._target_sum:,.0f}."
            )
        elif has_lost_counts:
            scale_library_sizes(x, original_sizes)
            self.changes.append("Scaled each cell back to the library size that it had with the dropped genes.")
        return x

    def _are_normalized(self, library_sizes: Float64Array) -> bool:
        """Return whether every non-empty cell has the contract's library size."""
        errors = np.abs(library_sizes[library_sizes > 0] / self._target_sum - 1)
        return bool(len(errors) and errors.max() < thresholds.TARGET_SUM_TOLERANCE)

    def _calibrate_expression(self, x: ExpressionMatrix, obs: pd.DataFrame) -> ExpressionMatrix:
        assert self._stage is not None
        model = load_measurement_model(self._stage, self._contract)
        group_rows = partition_rows(obs, self._contract.group_columns)
        calibrated = calibrate_expression(x, model, self._target_sum, self._seed, group_rows)
        if calibrated is None:
            return x
        self.changes.append(describe_calibration(x, calibrated))
        return calibrated

    def _fill_genes(self, x: ExpressionMatrix, panel_columns: IndexArray, *, is_relative: bool) -> Any:
        assert self._stage is not None
        released = load_released_cells(self._stage, self._contract, MAX_DONOR_CELLS)
        description = (
            f"Filled {len(self._panel_names) - len(panel_columns):,} of {len(self._panel_names):,} genes "
            "from each cell's nearest released cell"
        )
        suffix = ", and scaled the predicted genes to their fraction of that cell." if is_relative else "."
        self.changes.append(description + suffix)
        return fill_missing_genes(_to_writable(x), panel_columns, released, is_relative=is_relative)


def _to_writable(x: ExpressionMatrix) -> ExpressionMatrix:
    """Copy `x` if it is a read-only view from `_select_rows`."""
    return x if is_sparse(x) or x.flags.writeable else x.copy()


def _select_rows(matrix: Any, rows: IndexArray) -> ExpressionMatrix:
    """Return `rows` as float32: a read-only view if a dense `matrix` needs no conversion, and otherwise a copy.

    A dense matrix is copied in blocks, so that no float64 copy is made.
    """
    if is_sparse(matrix):
        x = matrix[rows].astype(np.float32, copy=False)
        x.sum_duplicates()
        return x
    if matrix.dtype == np.float32 and matrix.flags.c_contiguous and np.array_equal(rows, np.arange(len(matrix))):
        return np.broadcast_to(matrix, matrix.shape)
    x = np.empty((len(rows), matrix.shape[1]), np.float32)
    start = 0
    for block in iter_row_blocks(matrix, rows):
        x[start : start + len(block)] = to_float32(block)
        start += len(block)
    return x


def _select_columns(x: ExpressionMatrix, columns: IndexArray) -> ExpressionMatrix:
    """Return `columns` of `x`. A permutation of a dense matrix is done in place, to bound memory."""
    if np.array_equal(columns, np.arange(x.shape[1])):
        return x
    if is_sparse(x):
        return x[:, columns].sorted_indices()
    if len(columns) < x.shape[1] or not x.flags.writeable:
        return x.take(columns, axis=1)
    for block in iter_row_blocks(x):
        block[:] = block.take(columns, axis=1)
    return x


def _detect_other_library_size(x: ExpressionMatrix, target_sum: float, *, is_partial: bool) -> bool:
    """Return whether `x` is provably log1p of cells that are normalized to another library size than `target_sum`.

    If `is_partial`, `x` lacks genes. Its library sizes then differ between cell types, which is no mixture of scales.

    Raises:
        VecheckError: `x` is not natural log1p. Later steps would hide that from the final check.
    """
    genes = Genes.from_names([str(column) for column in range(x.shape[1])])
    overrides = {"genes": genes, "expression": Expression(target_sum=target_sum)}
    result = validate_input(
        x[sample_stratified_rows(x.shape[0], _MAX_SCALE_TEST_CELLS)],
        read_contract("T1:val").model_copy(update=overrides),
    )
    is_proved = "renormalise" in result.fixable_findings
    ignored_code = "scale-mixed" if is_partial and not is_proved else None
    for finding in result.report.findings:
        if finding.code in IDENTIFIED_SCALE_CODES and finding.code != ignored_code:
            raise VecheckError(
                f'`values` is "log1p", but a sample of `x` is not natural log1p. {finding.message} [{finding.code}] '
                'Pass counts, or other values on a linear scale, with values="counts".'
            )
    return is_proved


def _restore_counts(x: sparse.csr_array, columns: IndexArray, count_sums: Float64Array, seed: int) -> sparse.csr_array:
    """Convert `x` to counts whose sums over `columns` are `count_sums`. Stochastic rounding preserves the means."""
    factors = count_sums / np.maximum(compute_library_sizes(x[:, columns]), 1e-30)
    expected_counts = np.expm1(x.data, dtype=np.float64) * np.repeat(factors, np.diff(x.indptr))
    is_predicted = np.isin(np.arange(x.shape[1]), columns)[x.indices]
    offsets = np.where(is_predicted, 0.5, np.random.default_rng(seed).random(x.nnz))
    x.data = np.floor(expected_counts + offsets).astype(np.float32)
    return x


def _make_cell_names(names: pd.Index) -> pd.Index:
    """Convert `names` to unique strings. Row indices get the prefix "cell_", and repeated names a suffix."""
    prefix = "cell_" if pd.api.types.is_integer_dtype(names) else ""
    with suppress_library_warnings():
        unique_names = anndata.utils.make_index_unique(pd.Index([f"{prefix}{name}" for name in names]))
    return pd.Index(unique_names, dtype=object)
