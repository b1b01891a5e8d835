"""Findings and statistics depend only on the matrix values, not on how they are stored or read."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from tests.oracle import load_with_veckit
from vecheck.fixtures import save
from vecheck.fixtures.expression import EXPRESSION_CORRUPTIONS, VALID_EXPRESSION_TRANSFORMS
from vecheck.fixtures.recipes import replace_dataset
from vecheck.fixtures.small import make_small_contract, make_valid_prediction
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.validate import validate_input

TRANSFORMS = {name: transform for name, (_, transform) in EXPRESSION_CORRUPTIONS.items()} | VALID_EXPRESSION_TRANSFORMS
FILTER_OPTIONS = [
    {},
    {"compression": "gzip"},
    {"compression": "lzf"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
]


def rechunk_x(path, layout, chunk_length, filters):
    with h5py.File(path, "r+") as file:
        for name in ["X"] if layout == "dense" else ["X/data", "X/indices"]:
            values = file[name][()]
            if values.size and (chunk_length or filters):
                replace_dataset(
                    file,
                    name,
                    values,
                    chunks=tuple(min(chunk_length or 64, length) for length in values.shape),
                    **filters,
                )


@pytest.mark.slow
@given(
    transform=st.sampled_from(sorted(TRANSFORMS)),
    corrupt_entries=st.lists(
        st.tuples(st.integers(0, 119), st.integers(0, 199), st.sampled_from([np.nan, -np.inf, -1, 50])), max_size=9
    ),
    layout=st.sampled_from(["dense", "csr", "csc"]),
    chunk_length=st.sampled_from([None, 7, 100, 5000]),
    filters=st.sampled_from(FILTER_OPTIONS),
    read_options=st.builds(ReadOptions, st.integers(1, 4), st.sampled_from([29, 500, 4000, 1 << 18])),
)
def test_validate_input_is_independent_of_layout_block_size_and_thread_count(
    transform, corrupt_entries, layout, chunk_length, filters, read_options
):
    adata = make_valid_prediction()
    adata.X = TRANSFORMS[transform](adata.X, adata.layers["raw"], np.random.default_rng(1)).astype(np.float32)
    for cell, gene, value in corrupt_entries:
        adata.X[cell, gene] = value
    expected_report = validate_input(
        save(adata, Path("a.h5ad")), make_small_contract(), ReadOptions(thread_count=1)
    ).report
    rechunk_x(save(adata, Path("a.h5ad"), layout), layout, chunk_length, filters)
    assert (
        validate_input(Path("a.h5ad"), make_small_contract(), read_options).report.model_dump()
        == expected_report.model_dump()
    )
    assert expected_report.verdict != "unchecked"


@pytest.mark.slow
@given(
    seed=st.integers(0, 10**6),
    dtype=st.sampled_from(["f4", "f8", "i1", "u1", "i8", "?"]),
    index_dtype=st.sampled_from(["u1", "i2", "i4", "u4", "i8"]),
    is_cell_major=st.booleans(),
    min_value=st.sampled_from([-1, 0]),
    values_per_block=st.sampled_from([3, 40, 1 << 18]),
)
def test_sparse_reader_sums_duplicate_and_unsorted_entries_like_scorer(
    seed, dtype, index_dtype, is_cell_major, min_value, values_per_block
):
    rng = np.random.default_rng(seed)
    adata = make_valid_prediction()[:12, :9].copy()
    major_length, minor_length = adata.shape if is_cell_major else adata.shape[::-1]
    indptr = np.concatenate([[0], rng.integers(0, 14, major_length).cumsum()])
    data = np.where(rng.random(indptr[-1] + 3) < 0.02, min_value, rng.integers(0, 90, indptr[-1] + 3)).astype(dtype)
    with h5py.File(save(adata, Path("a.h5ad"), "csr" if is_cell_major else "csc"), "r+") as file:
        replace_dataset(file, "X/data", data)
        replace_dataset(file, "X/indices", rng.integers(0, minor_length, len(data)).astype(index_dtype))
        replace_dataset(file, "X/indptr", indptr)
    report = validate_input(Path("a.h5ad"), make_small_contract(), ReadOptions(2, values_per_block)).report
    x = load_with_veckit("a.h5ad")
    assert ("values-negative" in report.codes) == (x is None)
    if x is not None:
        expected = {
            "cells": 12,
            "genes": 9,
            "min": x.min(),
            "max": x.max(),
            "mean": x.mean(),
            "nonzero": np.count_nonzero(x),
        }
        assert report.matrix.model_dump() == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f2", ">f4", ">f8", "f8", "longdouble"])
@pytest.mark.parametrize("filters", [{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}])
def test_dense_reader_accepts_any_float_dtype(dtype, filters):
    adata = make_valid_prediction()
    with h5py.File(save(adata, Path("a.h5ad")), "r+") as file:
        replace_dataset(file, "X", adata.X.astype(dtype), **filters)
    report = validate_input(Path("a.h5ad"), make_small_contract()).report
    assert (report.verdict, report.matrix.max) == ("valid", load_with_veckit("a.h5ad").max())


@pytest.mark.parametrize("filters", [{"scaleoffset": 5, "compression": "gzip"}, {"compression": "szip"}])
def test_dense_reader_delegates_builtin_filters_to_hdf5(filters):
    adata = make_valid_prediction()
    with h5py.File(save(adata, Path("a.h5ad")), "r+") as file:
        replace_dataset(file, "X", adata.X, chunks=(50, 64), **filters)
    assert validate_input(Path("a.h5ad"), make_small_contract()).report.matrix.max == load_with_veckit("a.h5ad").max()


@pytest.mark.parametrize("shape", [(0, 200), (120, 0), (120, 200)])
@pytest.mark.parametrize("make_matrix", [np.zeros, sparse.csr_matrix, sparse.csc_matrix])
def test_validate_input_returns_verdict_for_empty_or_all_zero_matrix(shape, make_matrix):
    adata = make_valid_prediction()[: shape[0], : shape[1]].copy()
    adata.X = None
    adata.X = make_matrix(shape)
    assert validate_input(save(adata, Path("a.h5ad")), make_small_contract()).report.verdict in ("invalid", "suspect")
