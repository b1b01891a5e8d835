"""The correlations between the genes of a sample of cells."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from vecheck.arrays import BoolArray, Float32Array, IndexArray, standardize_columns

_MIN_GENE_DETECTIONS = 5  # the correlations of a rarer gene depend on one or two cells
_MAX_GENES_PER_CELL = 2  # in a wider sample, the Gram matrix of the cells is much cheaper than that of the genes


class ExpressionSample:
    """The `rows` (cells, genes) of a sample, and the arrays that several statistics derive from them. Read-only."""

    def __init__(self, rows: Float32Array) -> None:
        self.rows = rows

    def select_cells(self, cell_mask: BoolArray) -> ExpressionSample:
        """Return the cells in `cell_mask`. A selection of all cells shares the derived arrays."""
        return self if cell_mask.all() else ExpressionSample(self.rows[cell_mask])

    @cached_property
    def nonzero_counts(self) -> IndexArray:
        """The number of cells in which each gene is non-zero."""
        counts: IndexArray = np.count_nonzero(self.rows, axis=0)
        return counts

    @cached_property
    def standardized(self) -> Float32Array:
        """`rows`, with each gene centered and scaled to unit norm. A constant gene is 0."""
        return standardize_columns(self.rows)

    @cached_property
    def is_variable(self) -> BoolArray:
        """The mask of the genes that are not constant."""
        return self.standardized.any(axis=0)

    @cached_property
    def correlations(self) -> Float32Array:
        """The Pearson correlations, with the shape (genes, genes). Those of a constant gene are 0."""
        correlations: Float32Array = self.standardized.T @ self.standardized
        return correlations


class CoexpressionStats(NamedTuple):
    """The mean squared correlation of gene pairs minus its expectation for independent genes, with its error."""

    excess_squared_correlation: float
    standard_error: float


def compute_coexpression(sample: ExpressionSample) -> CoexpressionStats | None:
    """Measure the gene correlations in `sample`. Return None if cells or variable genes are too few."""
    is_tested = (sample.nonzero_counts >= _MIN_GENE_DETECTIONS) & sample.is_variable
    cell_count, gene_count = len(sample.rows), int(np.count_nonzero(is_tested))
    if min(cell_count, gene_count) < 2 * _MIN_GENE_DETECTIONS:
        return None
    if len(is_tested) > _MAX_GENES_PER_CELL * cell_count:  # both Gram matrices have the same sum of squares
        standardized = sample.standardized[:, is_tested]
        gram_matrix = standardized @ standardized.T
    else:
        gram_matrix = sample.correlations[is_tested] * is_tested
    sum_of_squares = float(np.square(gram_matrix, dtype=np.float64).sum())
    mean_square = (sum_of_squares - gene_count) / (gene_count * (gene_count - 1))
    return CoexpressionStats(mean_square - 1 / (cell_count - 1), 2 / (gene_count * (cell_count - 1)))
