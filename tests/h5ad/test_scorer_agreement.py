"""A file is invalid exactly when veckit's loader fails on it, with anndata 0.12."""

import ctypes

import h5py
import numpy as np
import pandas as pd
import pytest
from anndata.io import write_elem
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import vecheck
from tests.h5ad.file_edits import (
    ASCII_DTYPE,
    CELL_COORDINATES,
    CELL_NAMES,
    MINIMAL_CONTRACT,
    UTF8_DTYPE,
    add_soft_link,
    cast_dataset,
    combine_edits,
    create_compact_dataset,
    set_attribute,
    set_categorical,
    set_element,
    set_node,
    set_nullable,
    write_edited_file,
)
from tests.oracle import load_with_veckit
from vecheck.fixtures.small import SMALL_CELL_COUNT, SMALL_EMBRYO, make_valid_prediction


def set_legacy_dataframes(file, label=b"Blood"):
    set_node("obs", np.array([(name, 0) for name in CELL_NAMES], [("index", "S9"), ("cell_type", "i1")]))(file)
    set_node("var", np.array([(name,) for name in SMALL_EMBRYO.genes], [("index", UTF8_DTYPE)]))(file)
    set_node("uns/cell_type_categories", np.array([label]))(file)


def add_referenced_categories(file):
    file["obs/__categories/kind"] = np.array(["a", "b"], UTF8_DTYPE)
    file["obs/kind"] = np.arange(SMALL_CELL_COUNT, dtype="i1") % 2
    file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
    file["obs"].attrs.update({"encoding-version": "0.1.0", "column-order": ["kind"]})


def set_coordinates_dataframe(**extra_columns):
    return set_element(
        "obsm/spatial_3D",
        pd.DataFrame(CELL_COORDINATES, pd.Index(CELL_NAMES, dtype=object), ["z", "y", "x"]).assign(**extra_columns),
    )


def make_strings(*values):
    return np.array(values, UTF8_DTYPE)


def set_neighbors(value, tag):
    return set_node("uns/neighbors", value, f"{tag} 0.2.0")


def set_nested_anndata(key):
    parent, _, name = key.rpartition("/")
    return lambda file: write_elem(file[parent or "/"], name, make_valid_prediction()[:3, :2].copy())


ACCEPTED_EDITS = {
    "bytes in uns": set_node("uns/text", np.bytes_(b"\xff"), "bytes 0.2.0"),
    "bytes as a column": set_node("obs/embryo", np.bytes_(b"one"), "bytes 0.2.0"),
    "compact strings": lambda file: create_compact_dataset(file, "uns/text", make_strings("a", "β")),
    "a fill value that is text": set_node("uns/text", make_strings("a", "b"), chunks=(1,), fillvalue="none"),
    "ragged numbers": lambda file: file.create_dataset("uns/ragged", (2,), h5py.vlen_dtype("f8")).__setitem__(0, [1]),
    "neighbors is another string": set_neighbors("near", "string"),
    "neighbors lists other strings": set_neighbors(make_strings("my distances", "b"), "string-array"),
    "neighbors lists bytes": set_neighbors(np.array([b"distances", b"b"]), "array"),
    "neighbors lists numbers": set_neighbors([1, 2], "array"),
    "neighbors has an unused category": set_categorical("uns/neighbors", make_strings("a", "distances"), [0, -1]),
    "neighbors holds a graph": set_element("uns/neighbors", {"distances": sparse.eye(3, format="csr")}),
    "neighbors is a table": set_element(
        "uns/neighbors", pd.DataFrame({"distances": [1]}, pd.Index(["a"], dtype=object))
    ),
    "a legacy multicolumn list": set_node("uns/obs_keys_multicol", make_strings("embryo"), "string-array 0.2.0"),
    "float64 categories": set_categorical("obs/embryo", np.arange(2.0)),
    "a long-double column": set_node("obs/embryo", np.zeros(SMALL_CELL_COUNT, "g")),
    "big-endian nullable integers in uns": set_nullable("uns/numbers", np.arange(3, dtype=">i4")),
    "no root tag": combine_edits(
        set_attribute("/", "encoding-type", None), set_attribute("/", "encoding-version", None)
    ),
    "fixed-length tags": set_attribute("X", "encoding-type", np.bytes_("csr_matrix")),
    "h5sparse": combine_edits(
        set_attribute("X", "encoding-type", None),
        set_attribute("X", "encoding-version", None),
        set_attribute("X", "h5sparse_format", "csr"),
    ),
    "float shape": set_attribute("X", "shape", [120.0, 200.0]),
    "compound tables": set_legacy_dataframes,
    "dataframe 0.1.0": add_referenced_categories,
    "names as fixed ascii": set_node("var/_index", np.array(SMALL_EMBRYO.genes, "S")),
    "names as undecoded bytes": set_node("var/_index", np.array(SMALL_EMBRYO.genes, ASCII_DTYPE), "array 0.2.0"),
    "names as a categorical": set_element(
        "var/_index", pd.Categorical(SMALL_EMBRYO.genes, pd.Index(SMALL_EMBRYO.genes[::-1], dtype=object))
    ),
    "names in an untagged group": combine_edits(
        set_node("var", None), set_node("var/var_names", np.array(SMALL_EMBRYO.genes, UTF8_DTYPE))
    ),
    "unsigned codes": cast_dataset("obs/cell_type/codes", "u4"),
    "ordered as an integer": set_attribute("obs/cell_type", "ordered", np.int32(0)),
    "a scalar column": set_node("obs/embryo", "one", "string 0.2.0"),
    "a nullable column": set_element("obs/embryo", pd.array([1, None] * 60, "Int64")),
    "an unlisted invalid column": set_node("obs/unlisted", [1], "tensor 9"),
    "an unlisted dangling link": add_soft_link("obs/unlisted", "/nowhere"),
    "X behind a soft link": combine_edits(lambda file: file.move("X", "uns/x"), add_soft_link("X", "/uns/x")),
    "no mappings": lambda file: [file.pop(key) for key in ("uns", "layers", "varm", "obsp")],
    "null in uns": set_node("uns/base", h5py.Empty("f"), "null 0.1.0"),
    "null raw": set_node("raw", h5py.Empty("f"), "null 0.1.0"),
    "rankings in uns": set_element("uns/names", np.rec.array([("é", 1.0)], [("a", "U3"), ("b", "f4")])),
    "invalid bytes left undecoded": set_node("uns/text", np.array([b"\xe9"], ASCII_DTYPE)),
    "a nested AnnData": set_element("uns/other", make_valid_prediction()[:3, :2].copy()),
    "a complex layer": set_node("layers/other", np.zeros((SMALL_CELL_COUNT, 200), "c8")),
    "a 1-D obsm entry": set_node("obsm/depth", np.zeros(SMALL_CELL_COUNT)),
    "a sparse graph": set_element("obsp/graph", sparse.eye(SMALL_CELL_COUNT, format="csr")),
    "compound obsm": set_node("obsm", np.array([(row,) for row in CELL_COORDINATES], [("spatial_3D", "f8", 3)])),
    "coordinates as a table": set_coordinates_dataframe(),
    "NaN in a fourth column": set_coordinates_dataframe(w=np.nan),
    "a legacy raw": combine_edits(
        set_node("raw.X", np.zeros((SMALL_CELL_COUNT, 2))),
        set_node("raw.var", np.array([(b"a",), (b"b",)], [("index", "S1")])),
    ),
}
REJECTED_EDITS = {
    "bytes of variable length": set_node("uns/text", "a", "bytes 0.2.0"),
    "several bytes": set_node("uns/text", np.array([b"a", b"b"]), "bytes 0.2.0"),
    "neighbors is a graph": set_element("uns/neighbors", sparse.eye(SMALL_CELL_COUNT, format="csr")),
    "neighbors mentions distances": set_neighbors("cosine distances", "string"),
    "neighbors lists connectivities": set_neighbors(make_strings("a", "connectivities"), "string-array"),
    "neighbors has the category": set_categorical("uns/neighbors", make_strings("a", "distances")),
    "neighbors has the nullable string": set_nullable("uns/neighbors", make_strings("distances", "a"), "string-array"),
    "neighbors is opaque": set_neighbors(np.zeros(2, "V4"), "array"),
    "neighbors is an AnnData": set_nested_anndata("uns/neighbors"),
    "uns is an AnnData": set_nested_anndata("uns"),
    "obs is an AnnData": set_nested_anndata("obs"),
    "a legacy multicolumn list is a number": set_node("uns/obs_keys_multicol", 1, "numeric-scalar 0.2.0"),
    "a legacy multicolumn list overwrites the coordinates": set_node(
        "uns/obs_keys_multicol", make_strings("spatial_3D", "b")
    ),
    "long-double categories": set_categorical("obs/embryo", np.arange(2, dtype="g")),
    "long-double categories in uns": set_categorical("uns/kind", np.arange(2, dtype="g")),
    "big-endian categories": set_categorical("obs/embryo", np.arange(2, dtype=">i4")),
    "big-endian nullable integers": set_nullable("obs/embryo", np.arange(SMALL_CELL_COUNT, dtype=">i4")),
    "big-endian nullable names": set_nullable("obs/_index", np.arange(SMALL_CELL_COUNT, dtype=">u2")),
    "opaque celltype": set_node("obs/celltype", np.full(SMALL_CELL_COUNT, -1).view("V8"), "array 0.2.0"),
    "a future root": set_attribute("/", "encoding-version", "9.0.0"),
    "a tag as an array": set_attribute("X", "encoding-type", ["csr_matrix"]),
    "no shape": set_attribute("X", "shape", None),
    "another top-level key": set_node("notes", None),
    "float indices": cast_dataset("X/indices", "f8"),
    "uint64 indices": cast_dataset("X/indices", "u8"),
    "big-endian data": cast_dataset("X/data", ">f4"),
    "no column order": set_attribute("obs", "column-order", None),
    "a listed column absent": lambda file: file.pop("obs/embryo"),
    "a short column": set_node("obs/embryo", np.zeros(3)),
    "a 2-D column": set_node("obs/embryo", np.zeros((SMALL_CELL_COUNT, 1))),
    "float codes": cast_dataset("obs/cell_type/codes", "f4"),
    "a code of -2": set_node("obs/cell_type/codes", np.full(SMALL_CELL_COUNT, -2)),
    "repeated categories": set_node("obs/cell_type/categories", np.array(["a"] * 8, UTF8_DTYPE)),
    "a NaN category": set_node("obs/cell_type/categories", np.array([np.nan, *range(7)])),
    "no ordered": set_attribute("obs/cell_type", "ordered", None),
    "UTF-8 declared as ASCII": set_node(
        "obs/embryo", np.array(["β".encode()] * SMALL_CELL_COUNT, ASCII_DTYPE), "string-array 0.2.0"
    ),
    "UTF-8 in a legacy dataframe": lambda file: set_legacy_dataframes(file, "β".encode()),
    "undecoded celltype": set_node("obs/celltype", np.array(["β".encode()] * SMALL_CELL_COUNT, ASCII_DTYPE)),
    "numbers tagged as strings": set_node("uns/text", [1], "string-array 0.2.0"),
    "invalid UTF-8 in uns": set_node("uns/text", np.array([b"\xe9"], UTF8_DTYPE)),
    "an array tagged as a scalar": set_node("uns/number", [1, 2], "numeric-scalar 0.2.0"),
    "a dataset tagged as a group": set_node("uns/group", [1], "dict 0.1.0"),
    "a named datatype": lambda file: file.__setitem__("uns/type", np.dtype("f4")),
    "a dangling link": add_soft_link("uns/link", "/nowhere"),
    "a cycle": add_soft_link("uns/link", "/uns"),
    "neighbors is a number": set_node("uns/neighbors", 15, "numeric-scalar 0.2.0"),
    "uns is an array": set_node("uns", [1, 2]),
    "a scalar in obsm": set_node("obsm/one", 1.0),
    "a categorical in obsm": set_element("obsm/kind", pd.Categorical([1] * SMALL_CELL_COUNT)),
    "varm of other rows": set_node("varm/loadings", np.zeros((3, 2))),
    "a nested layer": set_node("layers/a/b", np.zeros((SMALL_CELL_COUNT, 200))),
    "raw of other rows": set_node("raw/X", np.zeros((3, 2))),
    "both forms of raw": combine_edits(
        set_node("raw/X", np.zeros((SMALL_CELL_COUNT, 2))), set_node("raw.X", np.zeros((SMALL_CELL_COUNT, 2)))
    ),
    "sparse coordinates": set_element("obsm/spatial_3D", sparse.csr_matrix(CELL_COORDINATES)),
    "coordinates of other cells": set_element(
        "obsm/spatial_3D", pd.DataFrame(CELL_COORDINATES, pd.Index(CELL_NAMES[::-1], dtype=object), ["x", "y", "z"])
    ),
    "text in a fourth column": set_coordinates_dataframe(
        section=pd.Categorical.from_codes([0] * SMALL_CELL_COUNT, pd.Index(["s1"], dtype=object))
    ),
    "1e39 in float64": combine_edits(cast_dataset("X/data", "f8"), lambda file: file["X/data"].__setitem__(0, 1e39)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCEPTED_EDITS | REJECTED_EDITS)
def test_check_verdict_matches_scorer(name):
    path = write_edited_file((ACCEPTED_EDITS | REJECTED_EDITS)[name])
    report = vecheck.check(path, MINIMAL_CONTRACT)
    assert report.verdict == ("valid" if name in ACCEPTED_EDITS else "invalid"), report.findings
    assert (load_with_veckit(path, SMALL_EMBRYO.genes, coordinates=True) is not None) == (name in ACCEPTED_EDITS)


def test_check_accepts_user_block_and_nullable_gene_names():
    with h5py.File(write_edited_file()) as source, h5py.File("b.h5ad", "w", userblock_size=512) as file:
        for key in source:
            source.copy(key, file)
        set_node("var/_index", None, "nullable-string-array 0.1.0")(file)
        set_node("var/_index/values", np.array(SMALL_EMBRYO.genes, UTF8_DTYPE), "string-array 0.2.0")(file)
        set_node("var/_index/mask", np.zeros(200, bool), "array 0.2.0")(file)
    report = vecheck.check("b.h5ad", MINIMAL_CONTRACT)
    assert (report.verdict, report.codes) == ("valid", {"file-portability"})
    assert load_with_veckit("b.h5ad", SMALL_EMBRYO.genes) is not None


@pytest.mark.slow
@pytest.mark.parametrize("filters", [["shuffle"], ["deflate"], ["shuffle", "deflate", "fletcher32"]], ids=str)
@pytest.mark.parametrize("chunks", [(50, 64), (60, 64), (60, 100), (100, 150)], ids=str)
def test_check_reads_unfiltered_partial_chunks(filters, chunks):
    def write_dataset(file, path, values, chunks):
        creation_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation_properties.set_chunk(chunks)
        for name in filters:
            if values.dtype.kind != "O" or name == "deflate":
                getattr(creation_properties, f"set_{name}")()
        # h5py does not wrap this call. 2 is H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS.
        assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(creation_properties.id), 2) == 0
        del file[path]
        datatype = h5py.h5t.py_create(values.dtype, logical=True)
        dataspace = h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, path.encode(), datatype, dataspace, creation_properties))[...] = values

    expected = vecheck.check(write_edited_file(), MINIMAL_CONTRACT)
    path = write_edited_file(
        lambda file: write_dataset(file, "X", make_valid_prediction().X, chunks),
        lambda file: write_dataset(file, "var/_index", make_strings(*SMALL_EMBRYO.genes), chunks[1:]),
    )
    assert vecheck.check(path, MINIMAL_CONTRACT).model_dump() == expected.model_dump()
    assert np.array_equal(load_with_veckit(path, SMALL_EMBRYO.genes), make_valid_prediction().X)


ELEMENT_PATHS = [
    "uns",
    "uns/new",
    "uns/neighbors",
    "obs/embryo",
    "obs/_index",
    "obs/cell_type/categories",
    "obs/cell_type/codes",
]
ELEMENT_PATHS += [
    "obsm",
    "obsm/new",
    "varm/new",
    "obsp/new",
    "layers",
    "layers/new",
    "raw",
    "raw/X",
    "raw/var",
    "var/_index",
]
ENCODING_TAGS = [
    None,
    "array 0.2.0",
    "string-array 0.2.0",
    "string 0.2.0",
    "numeric-scalar 0.2.0",
    "rec-array 0.2.0",
    "null 0.1.0",
    "bytes 0.2.0",
    "dict 0.1.0",
]
DTYPES = ["f2", "f4", "g", ">f8", ">i4", "i1", "u8", "?", "S4", UTF8_DTYPE, ASCII_DTYPE, [("a", "f4"), ("b", "S2")]]
SHAPES = [
    None,
    (),
    (0,),
    (1,),
    (8,),
    (SMALL_CELL_COUNT,),
    (200,),
    (SMALL_CELL_COUNT, 3),
    (SMALL_CELL_COUNT, SMALL_CELL_COUNT),
    (SMALL_CELL_COUNT, 200),
    (SMALL_CELL_COUNT, 200, 1),
]


@pytest.mark.slow
@settings(max_examples=300)
@given(*map(st.sampled_from, (ELEMENT_PATHS, ENCODING_TAGS, DTYPES, SHAPES)))
def test_check_never_accepts_element_that_scorer_rejects(element_path, tag, dtype, shape):
    data = None if shape is None else (np.arange(int(np.prod(shape))) % 127).reshape(shape)
    if data is not None:
        data = data.astype("S").astype(dtype) if np.dtype(dtype).kind == "O" else data.astype(dtype)
    path = write_edited_file(set_node(element_path, data, tag))
    report = vecheck.check(path, MINIMAL_CONTRACT)
    assert report.verdict != "unchecked"
    assert not report.accepted or load_with_veckit(path, SMALL_EMBRYO.genes, coordinates=True) is not None
