"""Per-gene moments, and the signs of imputed values: constant genes, and uniform noise around one mean profile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vecheck.arrays import BoolArray, Float32Array, Float64Array, IndexArray, compute_median
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import BlockSum, ReadOptions
from vecheck.profiling import thresholds
from vecheck.profiling.correlations import ExpressionSample, compute_coexpression
from vecheck.profiling.matrix_scan import HashArray, MatrixScan, hash_entries

_MIN_SAMPLE_CELLS = 30
_MAX_CORRELATED_GENES = 4000


@dataclass(frozen=True, eq=False, repr=False)
class GeneMoments:
    """The mean, variance and detection rate of each gene. Every array has the shape (genes,)."""

    means: Float64Array
    variances: Float64Array
    detection_rates: Float64Array  # the fraction of cells in which the gene is non-zero

    @classmethod
    def from_sums(cls, sums: Float64Array, cell_count: int) -> Self:
        """Create the moments from the (3, genes) array of `accumulate_moments`."""
        means, mean_squares, detection_rates = sums / cell_count
        return cls(means, np.maximum(mean_squares - means**2, 0), detection_rates)

    @property
    def is_constant(self) -> BoolArray:
        """The mask of genes whose variance is zero up to rounding error."""
        return self.variances <= 1e-10 * self.means**2


def accumulate_moments(sums: Float64Array, block: MatrixBlock, values: Float32Array) -> None:
    """Add each gene's sum, sum of squares and non-zero count to the rows of `sums`. `values` replace `block.values`."""
    float64_values = values.astype(np.float64)
    terms = (float64_values, float64_values * float64_values, values != 0)
    for gene_sums, term in zip(sums, terms, strict=True):
        block.accumulate_gene_sums(gene_sums, term)


def compute_gene_moments(matrix: MatrixReader, read_options: ReadOptions) -> GeneMoments:
    """Compute the moments over all cells, in one pass over `matrix`."""
    cell_count, gene_count = matrix.shape
    moments = BlockSum((3, gene_count), np.float64, lambda sums, block: accumulate_moments(sums, block, block.values))
    return GeneMoments.from_sums(read_options.sum_blocks(matrix, moments), cell_count)


def find_repeated_columns(matrix: MatrixReader, read_options: ReadOptions) -> BoolArray:
    """Return the mask of the genes that equal another gene in every cell, in one pass over `matrix`."""

    def add_hashes(hashes: HashArray, block: MatrixBlock) -> None:
        block.accumulate_gene_sums(hashes, hash_entries(block.cell_indices, block.values))

    hashes = read_options.sum_blocks(matrix, BlockSum(matrix.shape[1], np.uint64, add_hashes))
    _, hash_indices, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    is_repeated: BoolArray = counts.take(hash_indices) > 1
    return is_repeated


class ConstantGenes(NamedTuple):
    """The genes that have the same value, above the matrix minimum, in every cell."""

    gene_indices: IndexArray  # by descending value
    expression_fraction: float  # of the total expression


def find_constant_genes(scan: MatrixScan, get_gene_moments: Callable[[], GeneMoments]) -> ConstantGenes | None:
    """Return the constant genes, or None unless they account for a large fraction of the expression.

    An additive offset makes unexpressed genes constant too, but low, so expression is measured from the minimum.
    """

    def compute_expression_fraction(gene_mask: BoolArray, means: Float64Array) -> float:
        return float((means[gene_mask] - scan.min_value).sum() / max((means - scan.min_value).sum(), 1e-30))

    rows = scan.sample.rows
    if len(rows) < _MIN_SAMPLE_CELLS:
        return None
    is_constant = (rows[0] == rows[-1]) & (rows[0] > scan.min_value)
    is_constant[is_constant] = np.ptp(rows[:, is_constant], axis=0) == 0
    if not is_constant.any():
        return None
    sample_fraction = compute_expression_fraction(is_constant, rows.mean(axis=0, dtype=np.float64))
    if sample_fraction < thresholds.MAX_CONSTANT_EXPRESSION_FRACTION:
        return None
    moments = get_gene_moments()
    is_constant &= moments.is_constant
    fraction = compute_expression_fraction(is_constant, moments.means)
    if fraction < thresholds.MAX_CONSTANT_EXPRESSION_FRACTION:
        return None
    gene_indices = np.flatnonzero(is_constant)
    return ConstantGenes(gene_indices[np.argsort(-rows[0, gene_indices], kind="stable")], fraction)


def estimate_uniform_noise_std(scan: MatrixScan) -> float | None:
    """Return the standard deviation of the noise if the cells are one mean profile plus homoscedastic noise.

    Counts are noisy too, but their variance differs between genes.
    """
    rows = scan.sample.rows[:, :: 1 + scan.shape[1] // _MAX_CORRELATED_GENES]
    if len(rows) < _MIN_SAMPLE_CELLS or scan.nonzero_count < thresholds.MIN_AVERAGED_DENSITY * scan.size:
        return None
    gene_stds = np.sort(rows.std(axis=0, dtype=np.float64))
    lower_decile = gene_stds[len(gene_stds) // 10]
    upper_decile = gene_stds[-1 - len(gene_stds) // 10]
    if (
        upper_decile >= thresholds.MAX_UNIFORM_NOISE_STD_RATIO * lower_decile
        or upper_decile > thresholds.MAX_UNIFORM_NOISE_STD
    ):
        return None
    has_mean_profile = rows.mean(axis=0).var() > thresholds.SIGNIFICANCE_Z_SCORE * upper_decile**2 / len(rows)
    coexpression = compute_coexpression(ExpressionSample(rows))
    is_uncorrelated = (
        coexpression
        and coexpression.excess_squared_correlation < thresholds.SIGNIFICANCE_Z_SCORE * coexpression.standard_error
    )
    return compute_median(gene_stds) if has_mean_profile and is_uncorrelated else None
