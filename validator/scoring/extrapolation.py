"""Extrapolation of gene means, applied to cells so that they keep the sparsity and structure of measured data."""

import numpy as np

from vecheck.arrays import Float64Array, IndexArray, find_nearest_centroids, fit_k_means, make_even_slices
from vecheck.scoring.dataset import (
    VALUES_PER_PARALLEL_BLOCK,
    CellDataset,
    ExpressionMatrix,
    make_row_slices,
    memoize_per_dataset,
)
from vecheck.scoring.pca import fit_pca
from vecheck.scoring.registry import UndefinedMetricError
from vecheck.threads import import_module_with_lock, map_in_parallel

_FILL_ITERATION_COUNT = 4  # one iteration can double a gene's detection rate
_MAX_VALUE_SHIFT = 1.5  # of a non-zero value: a larger shift would move a cell's total far from the target sum
_MIN_RETAINED_FRACTION = 0.02  # of a decreasing gene's mean, because a linear fit can cross zero
_MAX_CLUSTER_COUNT = 16
_CELLS_PER_CLUSTER = 25
_MAX_CLUSTERING_SAMPLE_SIZE = 2000


def extrapolate_gene_means(days: list[float], means: Float64Array, target_day: float) -> Float64Array:
    """Evaluate each gene's least-squares line at `target_day`. `means` is stages × genes."""
    target_means: Float64Array = np.polyfit(np.array(days) - target_day, means, 1)[1]
    return target_means


def adjust_gene_means(cells: CellDataset, target_means: Float64Array, seed: int) -> ExpressionMatrix:
    """Return a CSR copy of the matrix whose gene means are moved towards `target_means`.

    As in measured data, a mean changes first through the detection rate, and only then through the non-zero values.
    """
    rng = np.random.default_rng(seed)
    x = import_module_with_lock("scipy.sparse").csr_array(cells.x)
    means, detection_rates = _compute_gene_means(x), _compute_gene_means(x, count_entries=True)
    target_means = np.maximum(target_means, _MIN_RETAINED_FRACTION * means)
    # The means to reach through the detection rates alone. The cap ensures that values are at most halved afterwards.
    interim_means = means + (target_means - means) * (1 - detection_rates)
    interim_means = np.where(target_means < means, np.minimum(interim_means, 2 * target_means), interim_means)
    x = _drop_nonzero_values(x, interim_means / np.maximum(means, 1e-30), rng)
    clusters = _cluster_cells(cells)
    for _ in range(_FILL_ITERATION_COUNT):
        x = _fill_zeros(x, np.where(target_means > means, interim_means, 0), _sample_donor_rows(clusters, rng), rng)
    _rescale_nonzero_values(x, target_means)
    return x


def _make_entry_slices(x: ExpressionMatrix) -> list[slice]:
    """Split the stored values into blocks, so that their float64 temporaries stay small."""
    return make_even_slices(x.nnz, 1 + x.nnz // VALUES_PER_PARALLEL_BLOCK)


def _compute_gene_means(x: ExpressionMatrix, *, count_entries: bool = False) -> Float64Array:
    """Return the mean of each column of the CSR matrix `x` or, with `count_entries`, its detection rate."""
    sums = map_in_parallel(
        lambda entries: np.bincount(x.indices[entries], None if count_entries else x.data[entries], x.shape[1]),
        _make_entry_slices(x),
    )
    means: Float64Array = np.sum(sums, axis=0) / x.shape[0]
    return means


def _drop_nonzero_values(
    x: ExpressionMatrix, retained_fractions: Float64Array, rng: np.random.Generator
) -> ExpressionMatrix:
    """Keep a random `retained_fractions` of each gene's non-zero values, rounded up."""
    csc = x.tocsc()
    nonzero_counts = np.diff(csc.indptr)
    drop_counts = nonzero_counts - np.ceil(nonzero_counts * retained_fractions).astype(np.intp)
    for gene in np.flatnonzero(drop_counts > 0):
        csc.data[csc.indptr[gene] + rng.choice(nonzero_counts[gene], drop_counts[gene], replace=False)] = 0
    csc.eliminate_zeros()
    return csc.tocsr()


@memoize_per_dataset
def _cluster_cells(cells: CellDataset) -> IndexArray:
    """Assign each cell to a k-means cluster in PCA space, which needs no labels."""
    sample = cells
    if len(cells) > _MAX_CLUSTERING_SAMPLE_SIZE:
        sample = cells.select_rows(np.linspace(0, len(cells) - 1, _MAX_CLUSTERING_SAMPLE_SIZE).astype(np.intp))
    try:
        pca = fit_pca(sample)
    except UndefinedMetricError:
        return np.zeros(len(cells), np.intp)
    centroids = fit_k_means(pca.project_rows(sample.x), min(_MAX_CLUSTER_COUNT, 1 + len(sample) // _CELLS_PER_CLUSTER))
    return find_nearest_centroids(pca.project_rows(cells.x), centroids)


def _sample_donor_rows(clusters: IndexArray, rng: np.random.Generator) -> IndexArray:
    """Return a random permutation of the rows that maps each cell into its own cluster."""
    donor_rows = np.empty(len(clusters), np.intp)
    donor_rows[np.argsort(clusters, kind="stable")] = np.lexsort((rng.random(len(clusters)), clusters))
    return donor_rows


def _fill_zeros(
    x: ExpressionMatrix, target_means: Float64Array, donor_rows: IndexArray, rng: np.random.Generator
) -> ExpressionMatrix:
    """Replace random zeros with the value of a similar donor cell, so that marker genes stay in their cell type."""

    def select_donor_values(rows: slice) -> ExpressionMatrix:
        block = x[donor_rows[rows]]
        return block - block.multiply(x[rows].astype(bool))

    sparse = import_module_with_lock("scipy.sparse")
    donor_values = sparse.vstack(map_in_parallel(select_donor_values, make_row_slices(x)), format="csr")
    deficits = target_means - _compute_gene_means(x)
    probabilities = deficits / np.maximum(_compute_gene_means(donor_values), 1e-30)
    for entries in _make_entry_slices(donor_values):
        genes = donor_values.indices[entries]
        donor_values.data[entries] *= rng.random(len(genes), np.float32) < probabilities[genes]
    donor_values.eliminate_zeros()  # the sum allocates space for the entries of both terms
    return x + donor_values


def _rescale_nonzero_values(x: ExpressionMatrix, target_means: Float64Array) -> None:
    """Scale down the genes that are above `target_means` and shift up those below, in place."""
    means, detection_rates = _compute_gene_means(x), _compute_gene_means(x, count_entries=True)
    factors = np.where(target_means < means, target_means / np.maximum(means, 1e-30), 1)
    shifts = ((target_means - means) / np.maximum(detection_rates, 1e-30)).clip(0, _MAX_VALUE_SHIFT)
    for entries in _make_entry_slices(x):
        genes = x.indices[entries]
        x.data[entries] = x.data[entries] * factors[genes] + shifts[genes]
