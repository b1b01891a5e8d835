"""Alternatives that a participant would run without vecheck: `python peers.py METHOD FILE GENES`."""

import sys
from pathlib import Path


def check_with_veckit(path, gene_names):
    """Run veckit's loader."""
    from score_h5ad import _prediction

    _prediction(Path(path), gene_names, need_coords=False, allow_reorder=False)


def check_with_anndata(path, gene_names):
    """Run the most common community method, which loads the entire file into memory."""
    import anndata
    import numpy as np

    adata = anndata.read_h5ad(path)
    values = adata.X.reshape(-1) if isinstance(adata.X, np.ndarray) else adata.X.data
    finite = values[np.isfinite(values)]
    print(adata.var_names.tolist() == gene_names, len(values) - len(finite))
    if len(finite):
        print(finite.min(), finite.max(), np.count_nonzero(finite), np.allclose(finite, finite[0]))


def check_with_h5py(path, gene_names):
    """Run the only community method that streams: one block at a time, on one thread."""
    import h5py
    import numpy as np

    def iter_blocks(dataset):
        step = 1024 if dataset.ndim == 2 else 10**6
        return (dataset[start : start + step] for start in range(0, len(dataset), step))

    with h5py.File(path) as file:
        print(file["var/_index"].asstr()[()].tolist() == gene_names)
        x = file["X"]
        if isinstance(x, h5py.Group):
            print(np.diff(x["indptr"][()]).min())
            print([((block < 0).any(), (block >= max(x.attrs["shape"])).any()) for block in iter_blocks(x["indices"])])
            x = x["data"]
        for block in iter_blocks(x):
            finite = block[np.isfinite(block)]
            nonfinite_count = block.size - finite.size
            print(nonfinite_count, (finite < 0).any(), finite.min(), finite.max(), np.count_nonzero(finite == 0))


def fit_sklearn_pca(path, _gene_names):
    """Run the usual first step of exploring a stage."""
    import anndata
    from sklearn.decomposition import PCA

    PCA(10, svd_solver="arpack").fit(anndata.read_h5ad(path).X)


METHODS = {"official": check_with_veckit, "load": check_with_anndata, "stream": check_with_h5py, "pca": fit_sklearn_pca}

if __name__ == "__main__":
    method, input_path, genes_path = sys.argv[1:]
    METHODS[method](input_path, Path(genes_path).read_text().split())
