"""Storage formats of a float32 ndarray or CSR matrix of log1p values."""

from scipy import sparse

from vecheck.scoring.dataset import ExpressionMatrix, dense_to_csr, is_sparse, iter_row_blocks


def to_csr(x: ExpressionMatrix) -> sparse.csr_array:
    """Return `x` as a CSR array. A dense matrix is converted in blocks, to bound memory."""
    return x if is_sparse(x) else sparse.vstack(list(map(dense_to_csr, iter_row_blocks(x))), format="csr")


def to_stored_matrix(x: ExpressionMatrix) -> ExpressionMatrix:
    """Convert a sparse array to the `csr_matrix` that every version of anndata accepts, without explicit zeros."""
    if not is_sparse(x):
        return x
    x.eliminate_zeros()
    return sparse.csr_matrix(x)
