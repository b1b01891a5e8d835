"""Give cells other gene means, and reduce a large prediction to a sample that has its gene means."""

import numpy as np
from scipy import sparse

from vecheck.arrays import Float64Array, IndexArray, sample_stratified_rows, to_float32
from vecheck.scoring.dataset import (
    CellDataset,
    ExpressionMatrix,
    compute_detection_rates,
    compute_pseudobulk,
    is_sparse,
    memoize_per_dataset,
)

MAX_SCALE_FACTOR = 4
_MAX_UNSAMPLED_SIZE = 40_000_000  # cells × genes; no file of a 500-gene board reaches it
_SAMPLE_SIZE = 16_000_000  # cells × genes
_MIN_SAMPLE_CELL_COUNT = 500


def sample_balanced_indices(population_size: int, sample_size: int) -> IndexArray:
    """Sample indices whose frequencies differ by at most one. The result is deterministic."""
    return np.resize(np.random.default_rng(0).permutation(population_size), sample_size)


def replace_expression(cells: CellDataset, x: ExpressionMatrix) -> CellDataset:
    """Return a dataset of `x`, with the coordinates and the annotations of `cells`."""
    return CellDataset(x, cells.coordinates, annotations=cells.annotations)


def compute_scale_factors(cells: CellDataset, means: Float64Array) -> Float64Array:
    """Return the factor that gives each gene its entry of `means`, up to `MAX_SCALE_FACTOR`."""
    factors: Float64Array = np.minimum(means / np.maximum(compute_pseudobulk(cells), 1e-12), MAX_SCALE_FACTOR)
    return factors


def scale_genes(cells: CellDataset, factors: Float64Array) -> ExpressionMatrix:
    """Return the matrix of `cells` with each column multiplied by its entry of `factors`."""
    x = cells.x
    if not is_sparse(x):
        return x * to_float32(factors)
    return sparse.csr_array((x.data * to_float32(factors).take(x.indices), x.indices, x.indptr), x.shape)


def match_gene_means(cells: CellDataset, means: Float64Array) -> CellDataset:
    """Scale each gene's non-zero values to `means`. What scaling cannot reach is added to random cells."""
    factors = compute_scale_factors(cells, means)
    remainders = (means - compute_pseudobulk(cells) * factors).clip(0) * (factors == MAX_SCALE_FACTOR)
    x, increments = scale_genes(cells, factors), _distribute_remainders(cells, remainders)
    if is_sparse(x):
        return replace_expression(cells, x + increments)
    x[increments.coords] += increments.data
    return replace_expression(cells, x)


def _distribute_remainders(cells: CellDataset, remainders: Float64Array) -> sparse.coo_array:
    """Return a matrix whose gene means are `remainders`, with as few entries as a typical non-zero value allows."""
    typical_value = compute_pseudobulk(cells).sum() / max(compute_detection_rates(cells).sum(), 1e-12)
    sums = remainders * len(cells)
    entry_counts = np.ceil(sums / max(typical_value, 1e-12)).clip(0, len(cells)).astype(np.intp)
    genes = np.repeat(np.arange(len(sums)), entry_counts)
    rows = sample_balanced_indices(len(cells), len(genes))  # consecutive entries are distinct cells
    values = to_float32(sums[genes] / entry_counts[genes])
    return sparse.coo_array((values, (rows, genes)), cells.x.shape)


def reduce_prediction(cells: CellDataset) -> CellDataset:
    """Return `cells`, or a sample of them if they are large. The sample is scaled to the gene means of all cells.

    The metrics of change read only the gene means, and the others sample cells themselves. So the gain of a
    transformation on the sample estimates its gain on `cells`.
    """
    gene_count = cells.values.shape[1]
    sample_cell_count = max(_MIN_SAMPLE_CELL_COUNT, _SAMPLE_SIZE // gene_count)
    is_small = len(cells) * gene_count <= _MAX_UNSAMPLED_SIZE or len(cells) <= sample_cell_count
    return cells if is_small else _sample_with_gene_means(cells, sample_cell_count)


@memoize_per_dataset
def _sample_with_gene_means(cells: CellDataset, cell_count: int) -> CellDataset:
    sample = cells.select_rows(sample_stratified_rows(len(cells), cell_count))
    return match_gene_means(sample, compute_pseudobulk(cells).astype(np.float64))
