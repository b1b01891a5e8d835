"""Calibration: give a smooth prediction the zeros and the spread of measured cells, and keep its gene means.

1. Each gene is detected in the cells that the prediction ranks highest, in as many as its mean implies, and takes the
   quantiles of the released stage's non-zero values in that order.
2. The ranks of a low-rank prediction would make genes far more correlated than measured ones are. They then get the
   least noise that prevents this.
3. Iterative proportional fitting scales each gene to its predicted mean, and all cells to one library size. The means
   determine that size. If it is below the target, the lowest-ranked detections are dropped until it is reached. If it
   is above, as after clipping, it stays there: adding detections to lower it cost up to 8 points on the tuning sets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import sparse

from vecheck.arrays import Float32Array, Float64Array, IndexArray, make_even_slices, sample_stratified_rows
from vecheck.repair.measurement_model import MeasurementModel
from vecheck.schemas import Contract, VecheckError
from vecheck.scoring.dataset import ExpressionMatrix, extract_dense_submatrix, is_sparse, slice_columns, to_dense
from vecheck.scoring.library_sizes import compute_library_sizes
from vecheck.threads import map_in_parallel

_VALUES_PER_BLOCK = 1 << 19
_VALUES_PER_SPARSE_COPY = 1 << 23
_MAX_NOISE_POOL_SIZE = 1 << 21
_NOISE_EXPONENTS = (1e-4, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)  # the first one only breaks ties
_PROBE_GENE_COUNT = 300
_PROBE_CELL_COUNT = 1000
_DESCRIBED_CELL_COUNT = 200
# On the tuning sets, scores fell steeply above this multiple of the released stage's gene correlation.
_MAX_CORRELATION_RATIO = 2.5
_MAX_ITERATION_COUNT = 8
_MAX_LOG_STEP = 2.0
_DEPTH_DAMPING = 0.8  # dropped detections are not restored, so a step must not overshoot
_LIBRARY_SIZE_TOLERANCE = 0.005


def require_calibration_inputs(contract: Contract, stage: object) -> None:
    """Raise `VecheckError` unless `contract` takes log1p values and `stage` is set."""
    if contract.expression.values != "log1p":
        raise VecheckError(f"Calibration applies to log1p values, but {contract.name} takes counts.")
    if stage is None:
        raise VecheckError("Calibration needs a released stage. Pass one as `against`.")


def calibrate_expression(
    x: ExpressionMatrix, model: MeasurementModel, target_sum: float, seed: int, group_rows: Sequence[IndexArray] = ()
) -> sparse.csr_array | None:
    """Return a calibrated copy of `x`, or None if `x` already looks measured.

    Args:
        x: Finite, non-negative log1p values, cells × genes, as a float32 ndarray, CSR or CSC. It is not modified.
        model: The model of a released stage with the same genes.
        target_sum: The library size of a cell.
        seed: The seed of the noise in the ranks.
        group_rows: A partition of the rows into groups that each keep their own gene means. By default, one group.
    """
    if model.is_measured(x):
        return None
    rng = np.random.default_rng(seed)

    def calibrate_group(group_x: ExpressionMatrix) -> sparse.csr_array:
        blocks = _CellRanker(group_x, model, rng).rank_cells()
        _fit_margins(blocks, group_x.shape[0], target_sum)
        return _assemble_matrix(blocks, group_x)

    if len(group_rows) < 2:
        return calibrate_group(x)
    calibrated = sparse.vstack([calibrate_group(x[rows]) for rows in group_rows], format="csr")
    return calibrated[np.argsort(np.concatenate(group_rows))]


def partition_rows(obs: pd.DataFrame, columns: Sequence[str]) -> list[IndexArray]:
    """Return the rows of each combination of values in `columns`. If `obs` has none of them, all rows are one group."""
    if present_columns := [column for column in columns if column in obs]:
        group_indices = obs.groupby(present_columns, observed=True, dropna=False).ngroup().to_numpy()
        return np.split(np.argsort(group_indices, kind="stable"), np.cumsum(np.bincount(group_indices))[:-1])
    return [np.arange(len(obs))]


def describe_calibration(x: ExpressionMatrix, calibrated: sparse.csr_array) -> str:
    """Describe the change from `x` to `calibrated`, for the list of changes."""
    rows = sample_stratified_rows(x.shape[0], _DESCRIBED_CELL_COUNT)
    density_before, density_after = (np.mean(to_dense(matrix[rows]) != 0) for matrix in (x, calibrated))
    return (
        "Calibrated the zeros and the spread to the released stage, and kept each gene's mean. "
        f"About {density_after:.0%} of the values are non-zero, against {density_before:.0%} before, "
        f"and a cell's library size is about {round(np.median(compute_library_sizes(calibrated[rows])), -2):,.0f}."
    )


@dataclass
class _GeneBlock:
    """The detections of consecutive genes, in CSC order. Each gene's entries are in descending order of rank."""

    cell_indices: NDArray[np.unsignedinteger]
    linear_values: Float32Array
    entry_counts: IndexArray  # per gene, at least 1
    target_sums: Float64Array  # per gene, the predicted sum of log1p values

    def retain_top_entries(self, fraction: float) -> None:
        """Keep the first `fraction` of each gene's entries."""
        # Rounding the cumulative sums drops entries even if each gene's own count would round to no change.
        cumulative_counts = np.rint(fraction * np.cumsum(self.entry_counts)).astype(np.intp)
        counts = np.diff(cumulative_counts, prepend=0).clip(1, self.entry_counts)
        run_lengths = np.column_stack([counts, self.entry_counts - counts]).ravel()
        is_retained = np.repeat(np.tile([True, False], len(counts)), run_lengths)
        self.cell_indices = self.cell_indices[is_retained]
        self.linear_values = self.linear_values[is_retained]
        self.entry_counts = counts

    def scale_genes(self) -> None:
        """Scale each gene's linear values by one Newton step towards its entry of `target_sums`."""
        starts = np.cumsum(self.entry_counts) - self.entry_counts
        shifted_values = self.linear_values + 1
        errors = self.target_sums - np.add.reduceat(np.log(shifted_values), starts)
        slopes = np.maximum(np.add.reduceat(self.linear_values / shifted_values, starts), 1e-6)
        factors = np.exp((errors / slopes).clip(-_MAX_LOG_STEP, _MAX_LOG_STEP)).astype(np.float32)
        self.linear_values *= np.repeat(factors, self.entry_counts)

    def to_csc(self, cell_count: int) -> sparse.csc_array:
        """Return the log1p values, cells × genes."""
        indptr = np.concatenate([[0], np.cumsum(self.entry_counts)]).astype(np.int32)
        arrays = (np.log1p(self.linear_values), self.cell_indices.astype(np.int32), indptr)
        matrix = sparse.csc_array(arrays, (cell_count, len(self.entry_counts)))
        matrix.eliminate_zeros()
        return matrix


class _CellRanker:
    """Ranks the cells of each gene, and assigns them the values of the released stage."""

    def __init__(self, x: ExpressionMatrix, model: MeasurementModel, rng: np.random.Generator) -> None:
        self._x = x
        self._model = model
        self._rng = rng
        # scipy would sum in float64 by copying all values.
        sums = np.ones(x.shape[0], np.float32) @ x if is_sparse(x) else x.sum(axis=0, dtype=np.float64)
        self._gene_sums: Float64Array = sums.astype(np.float64)
        self._means = self._gene_sums / x.shape[0]
        self._detection_rates = model.predict_detection_rates(self._means)
        self._template_genes = model.select_template_genes(self._means)
        self._window_count = min(_MAX_NOISE_POOL_SIZE, x.shape[0] * x.shape[1])
        self._uniform_pool = 1 - rng.random(self._window_count + x.shape[0], np.float32)

    def rank_cells(self) -> list[_GeneBlock]:
        """Return the blocks of all genes, in order. CSR is converted to CSC in parts."""
        x = self._x
        noise_pool = self._uniform_pool ** np.float32(-self._select_noise_exponent())
        window_starts = self._rng.integers(self._window_count, size=x.shape[1])
        step = max(1, _VALUES_PER_BLOCK // x.shape[0])

        def rank_columns(columns: ExpressionMatrix, part_genes: IndexArray, start: int) -> _GeneBlock:
            block = to_dense(slice_columns(columns, slice(start, start + step)))
            values = np.ascontiguousarray(block.copy("K").T)  # the first copy saves cache misses
            genes = part_genes[start : start + step]
            return self._rank_block(values, genes, noise_pool, window_starts[genes])

        def rank_part(part: slice) -> list[_GeneBlock]:
            columns = x[:, part].tocsc() if is_sparse(x) else x
            genes = np.arange(part.start, part.stop)
            return map_in_parallel(partial(rank_columns, columns, genes), range(0, len(genes), step))

        part_count = min(x.shape[1], 1 + x.nnz // _VALUES_PER_SPARSE_COPY) if is_sparse(x) else 1
        return [block for part in make_even_slices(x.shape[1], part_count) for block in rank_part(part)]

    def _rank_block(
        self, values: Float32Array, genes: IndexArray, noise_pool: Float32Array, window_starts: IndexArray
    ) -> _GeneBlock:
        """Rank `values`, genes × cells. A gene is never detected in a cell for which zero is predicted."""
        cell_count = values.shape[1]
        # Windows of one pool replace fresh random numbers, which would take longer than the sort.
        priorities = sliding_window_view(noise_pool, cell_count)[window_starts]
        priorities *= values
        expected_counts = np.rint(self._detection_rates[genes] * cell_count).astype(np.intp)
        nonzero_counts = np.count_nonzero(values, axis=1)
        entry_counts = np.minimum(expected_counts, nonzero_counts).clip(1)  # `reduceat` needs non-empty runs
        quantiles = self._model.compute_quantiles(self._template_genes[genes], entry_counts)
        return _GeneBlock(
            _select_top_indices(priorities, entry_counts).astype(np.min_scalar_type(cell_count)),
            np.expm1(quantiles) * np.repeat(nonzero_counts > 0, entry_counts),
            entry_counts,
            self._gene_sums[genes],
        )

    def _select_noise_exponent(self) -> float:
        """Return the smallest exponent that limits the correlation of variable genes in a sample of the cells.

        At an exponent of 1, the probability of detection would be proportional to the predicted value.
        """
        model = self._model
        retained_variances = model.variances * np.minimum(1, self._means / np.maximum(model.means, 1e-30))
        genes = np.argsort(-retained_variances)[:_PROBE_GENE_COUNT]
        rows = sample_stratified_rows(self._x.shape[0], _PROBE_CELL_COUNT)
        values = extract_dense_submatrix(self._x, rows, genes).T
        max_correlation = _MAX_CORRELATION_RATIO * _compute_rms_correlation(model.cells[:, genes].toarray())
        for exponent in _NOISE_EXPONENTS:
            window_starts = self._rng.integers(self._window_count, size=len(genes))
            block = self._rank_block(values, genes, self._uniform_pool ** np.float32(-exponent), window_starts)
            if _compute_rms_correlation(block.to_csc(len(rows)).toarray()) <= max_correlation:
                break
        return exponent


def _select_top_indices(values: Float32Array, counts: IndexArray) -> NDArray[np.int64]:
    """Concatenate the indices of the `counts` highest values of each row, highest first. `values` is non-negative."""
    top_keys = np.empty((len(values), counts.max()), np.int64)
    count_classes = np.frexp(counts)[1]  # rows whose counts are within a factor of 2 share one partition and sort
    for count_class in np.unique(count_classes):
        rows = np.flatnonzero(count_classes == count_class)
        max_count = counts[rows].max()
        # Such floats sort like their bit patterns. Packing them with their indices is faster than `np.argpartition`.
        keys = np.empty((len(rows), values.shape[1]), "<i8")
        keys[:] = np.arange(values.shape[1])
        keys.view("<f4")[:, 1::2] = values[rows]
        keys.partition(-max_count)
        top_keys[rows, :max_count] = np.sort(keys[:, -max_count:])[:, ::-1]
    indices: NDArray[np.int64] = top_keys[np.arange(top_keys.shape[1]) < counts[:, None]] & 0xFFFFFFFF
    return indices


def _compute_rms_correlation(x: Float32Array) -> float:
    """Return the variance-weighted root mean square correlation between the columns of `x`, less that of chance."""
    centered = x - x.mean(axis=0)
    scatter = (centered.T @ centered).astype(np.float64)
    variance_products = np.outer(scatter.diagonal(), scatter.diagonal())
    is_pair = ~np.eye(len(scatter), dtype=bool)
    mean_square = np.square(scatter[is_pair]).sum() / max(variance_products[is_pair].sum(), 1e-30)
    return float(np.sqrt(max(mean_square - 1 / len(x), 0)))


def _fit_margins(blocks: list[_GeneBlock], cell_count: int, target_sum: float) -> None:
    """Alternately scale the genes and the cells of `blocks`, in place. The last step scales the genes."""
    library_sizes = _scale_all_genes(blocks, cell_count)
    for iteration in range(_MAX_ITERATION_COUNT):
        is_nonempty = library_sizes > 0
        common_size = np.median(library_sizes[is_nonempty]) if is_nonempty.any() else target_sum
        log_deficit = np.log(target_sum / common_size)
        log_errors = np.log(np.where(is_nonempty, library_sizes / max(common_size, target_sum), 1))
        if np.abs(log_errors).mean() < _LIBRARY_SIZE_TOLERANCE:
            return
        cell_factors = np.exp(-log_errors).astype(np.float32)
        # The sum of all log values is fixed, so fewer detections raise each of them, and with it the library sizes.
        mean_value = sum(block.target_sums.sum() for block in blocks) / sum(len(block.cell_indices) for block in blocks)
        for block in blocks:
            if iteration and log_deficit > _LIBRARY_SIZE_TOLERANCE / 2:  # the first sizes vary too much to show it
                block.retain_top_entries(mean_value / (mean_value + _DEPTH_DAMPING * log_deficit))
            block.linear_values *= cell_factors.take(block.cell_indices)
        library_sizes = _scale_all_genes(blocks, cell_count)


def _scale_all_genes(blocks: list[_GeneBlock], cell_count: int) -> Float64Array:
    """Scale the genes of `blocks`, and return the resulting library sizes."""
    map_in_parallel(_GeneBlock.scale_genes, blocks)
    library_sizes = np.zeros(cell_count)
    for block in blocks:
        library_sizes += np.bincount(block.cell_indices, block.linear_values, cell_count)
    return library_sizes


def _assemble_matrix(blocks: list[_GeneBlock], x: ExpressionMatrix) -> sparse.csr_array:
    """Join and release `blocks`, and make the gene sums exact. A cell with no detected gene keeps its row of `x`.

    The blocks are written straight into the result, because joining and converting them would need two more copies.
    """
    cell_count = x.shape[0]
    detection_counts = np.zeros(cell_count, np.intp)
    for block in blocks:
        detection_counts += np.bincount(block.cell_indices[block.linear_values > 0], minlength=cell_count)
    empty_rows = np.flatnonzero(detection_counts == 0)
    selector = sparse.eye_array(cell_count, dtype=np.float32, format="csc")[:, empty_rows]
    retained = (selector @ sparse.csc_array(x[empty_rows])).tocsc()
    indptr = np.concatenate([[0], np.cumsum(detection_counts + np.bincount(retained.indices, minlength=cell_count))])
    values, genes = np.zeros(indptr[-1], np.float32), np.zeros(indptr[-1], np.int32)
    next_positions = indptr[:-1].copy()
    first_gene = 0
    while blocks:
        block = blocks.pop(0)
        columns = block.to_csc(cell_count)
        if retained.nnz:
            columns += retained[:, first_gene : first_gene + columns.shape[1]]
        rows = _scale_columns(columns, block.target_sums).tocsr()
        entry_counts = np.diff(rows.indptr)
        positions = np.repeat(next_positions - rows.indptr[:-1], entry_counts) + np.arange(rows.nnz)
        values[positions], genes[positions] = rows.data, rows.indices + first_gene
        next_positions += entry_counts
        first_gene += columns.shape[1]
    result = sparse.csr_array((values, genes, indptr.astype(np.int32 if len(values) < 2**31 else np.int64)), x.shape)
    result.eliminate_zeros()
    return result


def _scale_columns(columns: sparse.csc_array, target_sums: Float64Array) -> sparse.csc_array:
    """Scale each non-empty column to its entry of `target_sums`, in place."""
    sums = columns.sum(axis=0)
    factors = np.divide(target_sums, sums, out=np.ones(len(sums)), where=sums > 0)
    columns.data *= np.repeat(factors.astype(np.float32), np.diff(columns.indptr))
    return columns
