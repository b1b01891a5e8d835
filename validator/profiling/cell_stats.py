"""Variation between cells: duplicates, variance and heterogeneity."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, Float64Array, compute_median, find_run_boundaries
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.profiling import thresholds
from vecheck.profiling.matrix_scan import MatrixScan

_MIN_VARIANCE_CELLS = 10


class PopulationStats(NamedTuple):
    """Statistics of the non-empty cells."""

    cell_count: int
    distinct_cell_count: int
    dominant_profile_count: int  # the minimum number of distinct rows that cover COLLAPSED_CELL_FRACTION of the cells
    mean_gene_variance: float
    mean_square: float
    trailing_zero_gene_count: int  # 0 unless there are many and the cell totals differ from the target sum

    @property
    def is_collapsed(self) -> bool:
        """Whether most cells are duplicates of a few profiles."""
        return self.dominant_profile_count <= min(
            thresholds.MAX_COLLAPSED_PROFILES,
            thresholds.COLLAPSED_CELL_FRACTION * self.cell_count / thresholds.MIN_COLLAPSED_COPIES,
        )

    @property
    def has_low_variance(self) -> bool:
        """Whether the variance is low both in absolute terms and relative to the mean square."""
        return self.mean_gene_variance < min(
            thresholds.LOW_GENE_VARIANCE, thresholds.LOW_VARIANCE_RATIO * self.mean_square
        )


@np.errstate(all="ignore")
def compute_population_stats(
    matrix: MatrixReader, scan: MatrixScan, read_options: ReadOptions, target_sum: float
) -> PopulationStats | None:
    """Measure the population in another pass. Return None if the sample is clearly valid or cells are too few."""
    is_nonempty = scan.cell_totals > 0
    has_expected_totals = scan.has_cell_totals(target_sum)
    cell_count = int(is_nonempty.sum())
    if cell_count < _MIN_VARIANCE_CELLS or _is_sample_clearly_valid(scan, has_expected_totals):
        return None
    accumulators = read_options.accumulate_blocks(matrix, lambda: _PopulationAccumulator(matrix.shape))
    projections = np.sum([accumulator.projections for accumulator in accumulators], axis=0)
    squared_norms = np.sum([accumulator.squared_norms for accumulator in accumulators], axis=0)
    gene_sums = np.sum([accumulator.gene_sums for accumulator in accumulators], axis=0)
    copy_counts = _count_copies(projections[is_nonempty], squared_norms[is_nonempty])
    dominant_cell_count = thresholds.COLLAPSED_CELL_FRACTION * cell_count
    mean_square = float(squared_norms.sum()) / cell_count / matrix.shape[1]
    return PopulationStats(
        cell_count=cell_count,
        distinct_cell_count=len(copy_counts),
        dominant_profile_count=int(np.cumsum(copy_counts).searchsorted(dominant_cell_count)) + 1,
        mean_gene_variance=max(0.0, mean_square - float(np.mean((gene_sums / cell_count) ** 2))),
        mean_square=mean_square,
        trailing_zero_gene_count=0 if has_expected_totals else _count_trailing_zero_genes(gene_sums),
    )


def _make_projection_vector(gene_count: int) -> Float64Array:
    """Return a fixed pseudo-random direction, on which only duplicate cells have equal projections."""
    return ((np.arange(1, gene_count + 1) ** 2 * math.pi) % 1 - 0.5) * math.sqrt(12)


class _PopulationAccumulator:
    def __init__(self, shape: tuple[int, int]) -> None:
        cell_count, gene_count = shape
        self._projection_vector = _make_projection_vector(gene_count)
        self.projections = np.zeros(cell_count)
        self.squared_norms = np.zeros(cell_count)
        self.gene_sums = np.zeros(gene_count)

    def add_block(self, block: MatrixBlock) -> None:
        values = block.values.astype(np.float64)
        block.accumulate_cell_sums(self.projections, values * self._projection_vector.take(block.gene_indices))
        block.accumulate_cell_sums(self.squared_norms, values * values)
        block.accumulate_gene_sums(self.gene_sums, values)


def _count_copies(projections: Float64Array, squared_norms: Float64Array) -> NDArray[np.intp]:
    """Return the number of cells with each distinct projection, in descending order."""
    bin_width = thresholds.DUPLICATE_CELL_TOLERANCE * math.sqrt(compute_median(squared_norms))
    bin_indices = np.sort(np.floor(projections / bin_width))
    return np.sort(np.diff(find_run_boundaries(bin_indices)))[::-1]


def _count_trailing_zero_genes(gene_sums: Float64Array) -> int:
    """Return the length of the final run of all-zero genes, or 0 if it is too short to report."""
    run_length = len(gene_sums) - 1 - int(np.flatnonzero(gene_sums).max(initial=-1))
    min_length = max(thresholds.MIN_EMPTY_RUN_LENGTH, thresholds.MIN_TRAILING_ZERO_GENE_FRACTION * len(gene_sums))
    return run_length if run_length >= min_length else 0


def _is_sample_clearly_valid(scan: MatrixScan, has_expected_totals: bool) -> bool:
    """Return whether the sampled rows pass every population threshold by a wide margin."""
    totals = scan.cell_totals[scan.sample.cell_indices]
    rows = scan.sample.rows if totals.all() else scan.sample.rows[totals > 0]
    if len(rows) < _MIN_VARIANCE_CELLS:
        return False
    squared_norms = np.einsum("ij,ij->i", rows, rows).astype(np.float64)
    gene_means = rows.mean(axis=0).astype(np.float64)
    projections = np.einsum("ij,j->i", rows, _make_projection_vector(scan.shape[1]).astype(np.float32))
    copy_counts = _count_copies(projections.astype(np.float64), squared_norms)
    duplicate_pair_fraction = (copy_counts * (copy_counts - 1)).sum() / (len(rows) * (len(rows) - 1))
    total_variance = squared_norms.mean() - (gene_means * gene_means).sum()
    return bool(
        duplicate_pair_fraction < thresholds.COLLAPSED_CELL_FRACTION**2 / thresholds.MAX_COLLAPSED_PROFILES / 4
        and total_variance > 4 * thresholds.LOW_VARIANCE_RATIO * squared_norms.mean()
        and (has_expected_totals or not _count_trailing_zero_genes(gene_means))
    )


def compute_heterogeneity(rows: Float32Array) -> float:
    """Return the variance above noise in principal components 2 to 10, as a fraction of the total variance.

    Component 1 is excluded, because cells of a single type also vary in sequencing depth or in age.
    """
    rows = _deduplicate_rows(rows)
    centered = rows - rows.mean(axis=0)
    variances = _compute_component_variances(centered)
    noise_variances = _compute_component_variances(np.random.default_rng(0).permuted(centered, axis=0))
    return float((variances - noise_variances)[1:10].clip(0).sum() / max(variances.sum(), 1e-30))


def _deduplicate_rows(rows: Float32Array) -> Float32Array:
    """Drop duplicate cells, which would count as a cell type.

    Sparse rows are keyed by their sparsity pattern, which is distinctive and which a noisy copy preserves.
    """
    is_sparse = 2 * np.count_nonzero(rows) < rows.size
    keys = np.packbits(rows != 0, axis=1) if is_sparse else rows
    return rows[list({key.tobytes(): index for index, key in enumerate(keys)}.values())]


def _compute_component_variances(centered: Float32Array) -> NDArray[np.floating]:
    """Use the smaller of the two Gram matrices, which have the same non-zero eigenvalues."""
    gram_matrix = centered @ centered.T if len(centered) < centered.shape[1] else centered.T @ centered
    return np.linalg.eigvalsh(gram_matrix.astype(np.float64))[::-1]
