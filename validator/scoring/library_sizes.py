"""The library sizes of a float32 ndarray or CSR matrix of log1p values."""

from typing import Any

import numpy as np

from vecheck.arrays import Float64Array, compute_fast_expm1
from vecheck.scoring.dataset import ExpressionMatrix, is_sparse, make_row_slices
from vecheck.threads import map_in_parallel

_MAX_LOG_VALUE = 50  # as in veckit; the sum of a row then fits float32


def _sum_linear_values(block: ExpressionMatrix) -> Any:
    if not is_sparse(block):
        return compute_fast_expm1(np.minimum(block, _MAX_LOG_VALUE)).sum(axis=1)
    from scipy import sparse

    linear_values = compute_fast_expm1(np.minimum(block.data, _MAX_LOG_VALUE))
    return sparse.csr_array((linear_values, block.indices, block.indptr), block.shape).sum(axis=1)


def compute_library_sizes(x: ExpressionMatrix) -> Float64Array:
    """Return the sum of expm1 of each row of `x`."""
    sizes = map_in_parallel(lambda rows: _sum_linear_values(x[rows]), make_row_slices(x))
    return np.concatenate(sizes, dtype=np.float64)


def scale_library_sizes(x: ExpressionMatrix, library_sizes: Float64Array) -> None:
    """Scale each row of `x` to its entry of `library_sizes`, in place.

    An empty row stays empty, and a value that is too large to be a log is not changed.
    """
    current_sizes = compute_library_sizes(x)
    factors = np.divide(library_sizes, current_sizes, out=np.ones(len(current_sizes)), where=current_sizes > 0)
    values = x.data if is_sparse(x) else x
    is_log = values <= _MAX_LOG_VALUE
    value_factors = np.repeat(factors.astype(np.float32), np.diff(x.indptr)) if is_sparse(x) else factors[:, None]
    np.expm1(values, out=values, where=is_log)
    np.multiply(values, value_factors, out=values, where=is_log)
    np.log1p(values, out=values, where=is_log)
