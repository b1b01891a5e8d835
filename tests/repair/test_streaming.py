"""`fix` on matrices of many blocks: the same values as in memory, bounded memory, and a disk that fills up."""

import tracemalloc
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
from scipy import sparse

import vecheck
from tests.support import limit_file_bytes
from vecheck.fileio.portable import write_portable_h5ad
from vecheck.fixtures import save
from vecheck.fixtures.recipes import replace_dataset
from vecheck.fixtures.small import make_small_contract, make_valid_prediction
from vecheck.profiling.normalization.matcher import ScaleMatch
from vecheck.profiling.normalization.scales import LOG1P_SCALE
from vecheck.repair import lazy_matrix
from vecheck.repair.lazy_file import open_lazy_adata
from vecheck.schemas import Limits
from vecheck.scoring.dataset import log_normalize, to_dense

LAYOUTS = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": np.asarray}


def write_matrix(x, **dataset_options):
    """Write a.h5ad with `x` exactly as it is stored in memory."""
    write_portable_h5ad(anndata.AnnData(x), Path("a.h5ad"))
    if dataset_options:
        with h5py.File("a.h5ad", "r+") as file:
            replace_dataset(file, "X", x, **dataset_options)


def transform_file(transform_matrix, *, compress=False):
    """Write the result of `transform_matrix` on X of a.h5ad, and return it as anndata reads it."""
    with open_lazy_adata(Path("a.h5ad"), Limits(), Path()) as (_, matrices):
        matrix = transform_matrix(matrices["X"])
        adata = anndata.AnnData(sparse.csr_matrix(matrix.shape))
        write_portable_h5ad(adata, Path("b.h5ad"), compress=compress, block_matrices={"X": matrix})
    return anndata.read_h5ad("b.h5ad").X


def make_values():
    """Return a 23 × 17 matrix with negative values, and with empty rows and columns at both ends and inside."""
    rng = np.random.default_rng(0)
    values = (rng.random((23, 17)) * 3 - 0.3) * (rng.random((23, 17)) < 0.6)
    values[[0, 7, 8, 22]] = values[:, [0, 5, 16]] = 0
    return values


@pytest.mark.slow
@pytest.mark.parametrize("values_per_block", [7, 60, 10_000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lazy_matrix_equals_in_memory_operations(monkeypatch, layout, values_per_block):
    monkeypatch.setattr(lazy_matrix, "VALUES_PER_BLOCK", values_per_block)
    values = make_values()
    write_matrix(LAYOUTS[layout](values.T))
    genes = np.random.default_rng(1).permutation(17)[:15]
    cells = np.flatnonzero(np.arange(23) % 5 != 2)
    match = ScaleMatch(LOG1P_SCALE, np.arange(0, 23, 2), "one-total")

    def transform_matrix(matrix):
        matrix = lazy_matrix.select_genes(lazy_matrix.transpose_matrix(matrix, Path()), genes, Path())
        matrix = lazy_matrix.normalize_cells(lazy_matrix.clip_at_zero(matrix), [match], 100, Path())
        return lazy_matrix.select_cells(matrix, cells)

    expected = np.maximum(values[:, genes], 0).astype(np.float32)
    log_normalize(expected, 100, rows=match.cell_indices)
    x = transform_file(transform_matrix, compress=values_per_block == 60)
    assert (x.dtype, getattr(x, "format", "dense")) == (np.float32, "dense" if layout == "dense" else "csr")
    assert np.array_equal(to_dense(x), expected[cells])


@pytest.mark.parametrize("chunks", [(23, 1), (5, 4), (1, 17), (23, 17)])
def test_lazy_matrix_reads_any_chunk_shape(monkeypatch, chunks):
    monkeypatch.setattr(lazy_matrix, "VALUES_PER_BLOCK", 60)
    values = make_values().astype(">f8")
    write_matrix(values, chunks=chunks, compression="gzip")
    x = transform_file(lambda matrix: matrix)
    assert (x.dtype, np.array_equal(x, values)) == (values.dtype, True)


@pytest.mark.parametrize("entry_count", [0, 200])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_lazy_matrix_selection_preserves_stored_entries(monkeypatch, layout, entry_count):
    monkeypatch.setattr(lazy_matrix, "VALUES_PER_BLOCK", 30)
    rng = np.random.default_rng(0)
    indptr = [0, *np.sort(rng.integers(entry_count + 1, size=11)), entry_count]
    data = rng.integers(3, size=entry_count, dtype=np.int16)  # with explicit zeros, duplicates and unsorted indices
    stored = LAYOUTS[layout]((data, rng.integers(12, size=entry_count), indptr), (12, 12))
    write_matrix(stored)
    genes, cells = rng.permutation(12), np.arange(1, 12, 2)
    x = transform_file(lambda matrix: lazy_matrix.select_cells(lazy_matrix.select_genes(matrix, genes, Path()), cells))
    expected = stored[:, genes][cells]
    assert (x.format, x.dtype) == (layout, np.int16)
    assert all(np.array_equal(getattr(x, name), getattr(expected, name)) for name in ("data", "indices", "indptr"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lazy_matrix_memory_is_small_fraction_of_matrix(monkeypatch, layout):
    monkeypatch.setattr(lazy_matrix, "VALUES_PER_BLOCK", 1 << 15)
    values = np.ones((2000, 1000), np.float32)
    write_matrix(LAYOUTS[layout](values))
    tracemalloc.start()
    try:
        with open_lazy_adata(Path("a.h5ad"), Limits(), Path()) as (adata, matrices):
            matrix = lazy_matrix.select_genes(matrices["X"], np.arange(1000)[::-1], Path())
            write_portable_h5ad(adata, Path("b.h5ad"), block_matrices={"X": matrix})
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < values.nbytes / 3


def test_fix_fills_raw_without_matrix_from_x():
    adata = make_valid_prediction()[:, ::-1].copy()
    adata.raw = adata
    with h5py.File(save(adata, Path("a.h5ad")), "r+") as file:
        del file["raw/X"]
    vecheck.fix("a.h5ad", "b.h5ad", make_small_contract())
    assert np.array_equal(anndata.read_h5ad("b.h5ad").raw.X, adata.X)


def test_fix_reorders_layer_of_strings():
    adata = make_valid_prediction()
    adata.layers["names"] = np.tile(adata.var_names.to_numpy(object), (adata.n_obs, 1))
    vecheck.fix(save(adata[:, ::-1], Path("a.h5ad")), "b.h5ad", make_small_contract())
    assert list(anndata.read_h5ad("b.h5ad").layers["names"][0]) == list(adata.var_names)


@pytest.mark.slow
@pytest.mark.parametrize("written_fraction", [0.01, 0.5, 0.99])
@pytest.mark.parametrize("layout", ["csc", "dense+gzip"])
def test_fix_keeps_earlier_output_if_disk_fills_during_write(monkeypatch, layout, written_fraction):
    monkeypatch.setattr(lazy_matrix, "VALUES_PER_BLOCK", 2000)
    save(make_valid_prediction()[:, ::-1], Path("a.h5ad"), layout)
    vecheck.fix("a.h5ad", "b.h5ad", make_small_contract())
    contents = {path: path.read_bytes() for path in Path().iterdir()}
    max_bytes = int(written_fraction * len(contents[Path("b.h5ad")]))
    with (
        pytest.raises(vecheck.VecheckError, match=r"Cannot write b\.h5ad: File too large"),
        limit_file_bytes(max_bytes),
    ):
        vecheck.fix("a.h5ad", "b.h5ad", make_small_contract())
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents
