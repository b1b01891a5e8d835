"""In-memory cell datasets, and operations on their dense or sparse expression matrices.

scipy.sparse is imported inside functions: a small panel is stored dense, and the import would add a sixth to its
scoring time. A function that receives a sparse matrix uses a plain import, because the module is already loaded. One
that can trigger the first import uses `import_module_with_lock`, because another thread may be importing scipy too.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from threading import Lock
from typing import Any, Concatenate
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import (
    MAX_ALWAYS_DENSE_SIZE,
    Float32Array,
    Float64Array,
    IndexArray,
    make_even_slices,
    take_unchecked,
    to_float32,
)
from vecheck.scoring.annotations import CellAnnotations
from vecheck.threads import import_module_with_lock, map_in_parallel

# cells × genes, float32: an ndarray or a csr_array. `CellDataset.values` can also be a csc_array.
type ExpressionMatrix = Any

MAX_COVARIANCE_GENE_COUNT = 1000  # up to this, scikit-learn's PCA may use the covariance matrix
_MAX_SPARSE_DENSITY = 0.3
_MAX_CACHED_RESULTS = 16
VALUES_PER_PARALLEL_BLOCK = 1 << 19
_VALUES_PER_NORMALIZATION_BLOCK = 1 << 20


@dataclass(frozen=True, eq=False)
class CellDataset:
    """An expression matrix with per-cell annotations. The input arrays are never modified.

    Equal input values always produce the same `x`: float32, dense or CSR depending on size and density, with no
    explicit zeros or duplicate entries.

    Attributes:
        values: The same matrix as `x`, except that CSC input stays CSC until `x` is first accessed, because most
            operations are faster in column-major order.
        coordinates: Spatial coordinates, cells × 3.
        labels: The cell type of each cell.
        embryo_ids: The embryo of each cell.
        is_column_major: Whether the source was stored as CSC, which changes how veckit rounds the gene means. CSC
            `values` set it automatically.
        annotations: obs and the gene names. They are loaded only for the metrics of plug-ins.
        cache: Memoized results that derive from this dataset.
    """

    values: ExpressionMatrix
    coordinates: Float32Array | None = None
    labels: NDArray[Any] | None = None
    embryo_ids: NDArray[Any] | None = None
    is_column_major: bool = False
    annotations: CellAnnotations | None = field(default=None, kw_only=True)
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        x: Any = _canonicalize_sparse(self.values) if is_sparse(self.values) else to_float32(np.asarray(self.values))
        if is_csc(x):
            object.__setattr__(self, "is_column_major", True)
        object.__setattr__(self, "values", _to_preferred_format(x))
        if self.coordinates is not None:
            coordinates = to_float32(np.asarray(self.coordinates))[:, :3]
            object.__setattr__(self, "coordinates", np.ascontiguousarray(coordinates))

    @property
    def x(self) -> ExpressionMatrix:
        """The matrix in row-major order. The first access converts CSC `values` to CSR."""
        values = self.values
        if is_csc(values):
            values = values.tocsr()
            object.__setattr__(self, "values", values)
        return values

    def __len__(self) -> int:
        return int(self.values.shape[0])

    def select_rows(self, rows: IndexArray) -> CellDataset:
        """Return a new dataset of `rows`, in that order, that preserves `is_column_major`."""
        coordinates, labels, embryo_ids = (
            None if array is None else array[rows] for array in (self.coordinates, self.labels, self.embryo_ids)
        )
        x = self.x[rows]
        if self.is_column_major and is_sparse(x):
            x = x.tocsc()
        annotations = self.annotations and self.annotations.select_rows(rows)
        return CellDataset(x, coordinates, labels, embryo_ids, self.is_column_major, annotations=annotations)


def memoize_per_dataset[**P, R](
    function: Callable[Concatenate[CellDataset, P], R],
) -> Callable[Concatenate[CellDataset, P], R]:
    """Cache the results of `function` on its first argument, so that all predictions reuse a target's statistics.

    A thread waits for a result that another is computing. The cache is bounded because some keys depend on the
    prediction's size.
    """
    locks: WeakValueDictionary[Hashable, Lock] = WeakValueDictionary()  # not in the dataset, which must be picklable

    @wraps(function)
    def call_with_cache(cells: CellDataset, /, *args: P.args, **kwargs: P.kwargs) -> R:
        results = cells.cache.setdefault(function.__qualname__, {})
        key = (args, tuple(kwargs.items()))
        with locks.setdefault((id(cells), key), Lock()):
            result: R | None = results.get(key)
            if result is None:
                if len(results) >= _MAX_CACHED_RESULTS:
                    results.clear()
                result = results[key] = function(cells, *args, **kwargs)
        return result

    return call_with_cache


def is_sparse(x: object) -> bool:
    """Return whether `x` is a scipy sparse matrix, without importing scipy for an ndarray."""
    return not isinstance(x, np.ndarray) and bool(import_module_with_lock("scipy.sparse").issparse(x))


def is_csc(x: Any) -> bool:
    """Return whether `x` is a sparse matrix in CSC format."""
    return bool(is_sparse(x) and x.format == "csc")


def is_small_matrix(shape: tuple[int, int]) -> bool:
    """Return whether a matrix of `shape` is stored as an ndarray whatever its density."""
    return shape[0] * shape[1] <= MAX_ALWAYS_DENSE_SIZE


def is_dense_preferred(shape: tuple[int, int], density: float) -> bool:
    """Return whether to store a matrix as an ndarray. `density` is its fraction of non-zero values."""
    return is_small_matrix(shape) or density > _MAX_SPARSE_DENSITY


def _canonicalize_sparse(matrix: Any) -> Any:
    from scipy import sparse

    x = sparse.csc_array(matrix) if matrix.format == "csc" else sparse.csr_array(matrix)
    if not (x.has_canonical_format and x.dtype == np.float32 and x.data.all()):
        x = x.copy()
        x.sum_duplicates()  # in the stored dtype, as veckit does
        x.data = to_float32(x.data)
        x.eliminate_zeros()
    return x


def _to_preferred_format(x: Any) -> ExpressionMatrix:
    size = max(x.shape[0] * x.shape[1], 1)
    if is_sparse(x):
        return x.toarray(order="C") if is_dense_preferred(x.shape, x.nnz / size) else x
    if is_small_matrix(x.shape):
        return np.ascontiguousarray(x)
    blocks = list(iter_row_blocks(x, values_per_block=1 << 20))
    if sum(map_in_parallel(lambda block: np.count_nonzero(block != 0), blocks)) / size > _MAX_SPARSE_DENSITY:
        return np.ascontiguousarray(x)
    return import_module_with_lock("scipy.sparse").vstack(map_in_parallel(dense_to_csr, blocks), format="csr")


def dense_to_csr(block: Float32Array) -> Any:
    """Convert `block` to CSR, several times faster than scipy's conversion through COO."""
    sparse = import_module_with_lock("scipy.sparse")
    flat_indices = np.flatnonzero(block != 0).astype(np.int32)
    indptr = flat_indices.searchsorted(np.arange(len(block) + 1) * block.shape[1]).astype(np.int32)
    return sparse.csr_array((take_unchecked(block, flat_indices), flat_indices % block.shape[1], indptr), block.shape)


def to_dense(x: ExpressionMatrix) -> Float32Array:
    """Return `x` as an ndarray. Dense input is not copied."""
    result: Float32Array = x.toarray() if is_sparse(x) else x
    return result


def slice_columns(x: Any, column_slice: slice) -> Any:
    """Return a view of consecutive columns of a dense or CSC matrix. scipy's slicing scans and copies the entries."""
    if not is_sparse(x):
        return x[:, column_slice]
    from scipy import sparse

    indptr = x.indptr[column_slice.start : column_slice.stop + 1]
    # The memoryview hides the base array: scipy copies any view that is much smaller than its base.
    data, indices = (np.asarray(array[indptr[0] : indptr[-1]].data) for array in (x.data, x.indices))
    return sparse.csc_array((data, indices, indptr - indptr[0]), (x.shape[0], len(indptr) - 1))


def select_columns(x: ExpressionMatrix, columns: IndexArray) -> ExpressionMatrix:
    """Return a copy of `columns` of `x`. A dense result is row-major, unlike that of numpy's slower indexing."""
    return x[:, columns] if is_sparse(x) else take_unchecked(x, columns, axis=1)


def extract_dense_submatrix(x: ExpressionMatrix, rows: IndexArray, columns: IndexArray) -> Float32Array:
    """Return `rows` × `columns` of `x`. Indexing the major axis first avoids a pass over all entries."""
    return to_dense(x[:, columns][rows] if is_csc(x) else select_columns(x[rows], columns))


def extract_dense_rows(x: ExpressionMatrix, rows: IndexArray) -> Float32Array:
    """Return `rows` of `x` as an ndarray, converted block by block to avoid a full sparse copy."""
    result = np.empty((len(rows), x.shape[1]), np.float32)
    start = 0
    for block in iter_row_blocks(x, rows, values_per_block=1 << 20):
        result[start : start + block.shape[0]] = to_dense(block)
        start += block.shape[0]
    return result


def iter_row_blocks(
    x: ExpressionMatrix, rows: IndexArray | None = None, values_per_block: int = 1 << 22
) -> Iterator[ExpressionMatrix]:
    """Yield `rows` of `x` (default: all) in blocks of about `values_per_block` values, counting zeros."""
    step = max(1, values_per_block // x.shape[1])
    for start in range(0, x.shape[0] if rows is None else len(rows), step):
        yield x[start : start + step] if rows is None else x[rows[start : start + step]]


def make_row_slices(x: ExpressionMatrix) -> list[slice]:
    """Split the rows of `x` into slices of about `VALUES_PER_PARALLEL_BLOCK` stored values."""
    return make_even_slices(x.shape[0], 1 + x.size // VALUES_PER_PARALLEL_BLOCK)  # a sparse matrix's size is its nnz


def _compute_column_major_means(x: Any) -> Float32Array:
    step = max(2, (1 << 19) // max(x.shape[0], 1))
    gene_slices = [slice(start, start + step) for start in range(0, x.shape[1], step)]
    sums = map_in_parallel(lambda genes: np.asfortranarray(to_dense(slice_columns(x, genes))).sum(axis=0), gene_slices)
    means: Float32Array = np.concatenate([np.empty(0, np.float32), *sums]) / np.float32(max(x.shape[0], 1))
    return means


def compute_pseudobulk(cells: CellDataset) -> Float32Array:
    """Return the mean of each gene with veckit's rounding, so that near-ties between genes break the same way.

    veckit densifies X and takes numpy's mean in float32. That sums row by row, or pairwise if X was CSC.
    """
    if "means" not in cells.cache:
        x = cells.values
        if cells.is_column_major:
            cells.cache["means"] = _compute_column_major_means(x.tocsc() if is_sparse(x) else x)
        else:
            sums = np.ones(len(cells), np.float32) @ x if is_sparse(x) else x.sum(axis=0)
            cells.cache["means"] = sums / np.float32(len(cells))
    means: Float32Array = cells.cache["means"]
    return means


@memoize_per_dataset
def compute_detection_rates(cells: CellDataset) -> Float64Array:
    """Return the fraction of cells in which each gene is non-zero."""
    x = cells.values

    def count_nonzero_values(rows: slice) -> Any:
        if is_sparse(x):  # it stores no zeros
            return np.bincount(x.indices[x.indptr[rows.start] : x.indptr[rows.stop]], minlength=x.shape[1])
        return np.count_nonzero(x[rows], axis=0)

    block_counts = [np.diff(x.indptr)] if is_csc(x) else map_in_parallel(count_nonzero_values, make_row_slices(x))
    rates: Float64Array = np.sum(block_counts, axis=0) / len(cells)
    return rates


def log_normalize(
    x: Any,
    target_sum: float,
    to_linear: Callable[[NDArray[Any]], NDArray[Any]] = np.expm1,
    rows: IndexArray | None = None,
) -> None:
    """Scale each cell's total to `target_sum` and apply log1p, in place.

    Args:
        x: A float32 ndarray or CSR matrix, cells × genes.
        target_sum: The total of each cell on the linear scale.
        to_linear: Converts the stored values to the linear scale.
        rows: The rows to normalize, or None for all.
    """
    row_mask = np.ones(x.shape[0], bool) if rows is None else np.isin(np.arange(x.shape[0]), rows)
    step = max(1, _VALUES_PER_NORMALIZATION_BLOCK * x.shape[0] // max(x.size, 1))  # a sparse matrix's size is its nnz
    for start in range(0, x.shape[0], step):
        block_mask = row_mask[start : start + step]
        if is_sparse(x):
            indptr = x.indptr[start : start + step + 1]
            values = x.data[indptr[0] : indptr[-1]]
            entry_rows = np.repeat(np.arange(len(block_mask)), np.diff(indptr))
            linear_values = to_linear(values.astype(np.float64))
            totals = np.bincount(entry_rows, linear_values, len(block_mask))[entry_rows]
            entry_mask = block_mask[entry_rows]
        else:
            values = x[start : start + step]
            linear_values = to_linear(values.astype(np.float64))
            totals = linear_values.sum(axis=1, keepdims=True)
            entry_mask = block_mask[:, None]
        np.copyto(values, np.log1p(linear_values / np.maximum(totals, 1e-30) * target_sum), "same_kind", entry_mask)
