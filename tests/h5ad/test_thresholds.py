"""Boundary tests for each limit, and for each threshold that selects between two read paths."""

import os
import zlib
from contextlib import ExitStack

import h5py
import numpy as np
import pandas as pd
import pytest
from anndata.io import write_elem

from tests.h5ad.file_edits import (
    CELL_NAMES,
    UTF8_DTYPE,
    create_compact_dataset,
    find_read_errors,
    set_categorical,
    set_element,
    set_node,
    write_edited_file,
)
from tests.oracle import load_with_veckit
from vecheck.fixtures.recipes import replace_dataset
from vecheck.fixtures.small import SMALL_CELL_COUNT, make_valid_prediction
from vecheck.h5ad import blocks, coordinates, matrices
from vecheck.h5ad.reader import open_h5ad_document
from vecheck.hdf5 import arrays, filters
from vecheck.hdf5.arrays import Hdf5Array
from vecheck.hdf5.binary_format import RawFile
from vecheck.hdf5.errors import TextBudget
from vecheck.hdf5.nodes import Hdf5Node
from vecheck.schemas import Limits
from vecheck.threads import get_available_cpu_count, map_in_parallel

parametrize_boundary = pytest.mark.parametrize("excess", [0, 1])


def list_error_kinds(path, **limits):
    return [error.kind for error in find_read_errors(path, **limits)]


LABEL_EDITS = {
    "categories": lambda label: set_categorical("obs/celltype", np.array([label, "b"], UTF8_DTYPE)),
    "strings": lambda label: set_node("obs/celltype", np.array([label] + ["b"] * (SMALL_CELL_COUNT - 1), UTF8_DTYPE)),
    "one string": lambda label: set_node("obs/celltype", label, "string 0.2.0"),
}


@parametrize_boundary
@pytest.mark.parametrize("storage_format", LABEL_EDITS)
def test_text_limit_applies_to_row_count_times_max_label_length(storage_format, excess):
    path = write_edited_file(LABEL_EDITS[storage_format]("é" * (1000 + excess)))
    assert list_error_kinds(path, text_bytes=SMALL_CELL_COUNT * 1000) == (["limit"] if excess else [])


def test_default_text_limit_rejects_label_that_expands_to_1_gb():
    [error] = find_read_errors(write_edited_file(LABEL_EDITS["categories"]("x" * 2_100_000)))
    assert (error.kind, error.path, error.remedy) == ("limit", "/obs/celltype", "Give the cell types short names.")


def test_text_limit_ignores_unused_category():
    path = write_edited_file(
        set_categorical("obs/celltype", np.array(["a", "x" * 2_100_000], UTF8_DTYPE), np.zeros(SMALL_CELL_COUNT, "i1"))
    )
    assert list_error_kinds(path) == []
    assert load_with_veckit(path) is not None


@parametrize_boundary
def test_text_limit_applies_to_expanded_categorical_index(excess):
    path = write_edited_file(set_categorical("obs/_index", np.array(["x" * (1000 + excess)], UTF8_DTYPE)))
    assert list_error_kinds(path, text_bytes=SMALL_CELL_COUNT * 1000) == (["limit"] if excess else [])


def rename_obs_column(file, name):
    file["obs"].move("embryo", name)
    file["obs"].attrs["column-order"] = [name]


STRING_CONTAINERS = {
    "an attribute": rename_obs_column,
    "a compact dataset": lambda file, text: create_compact_dataset(file, "uns/text", np.array(["a", text], UTF8_DTYPE)),
    "records": lambda file, text: set_node(
        "uns/text", np.array([("a", 1, text)], [("a", UTF8_DTYPE), ("b", "i2"), ("c", UTF8_DTYPE)])
    )(file),
    "a fill value": lambda file, text: set_node("uns/text", np.array(["a"], UTF8_DTYPE), fillvalue=text)(file),
}


@parametrize_boundary
@pytest.mark.parametrize("container", STRING_CONTAINERS)
def test_string_limit_applies_to_every_container(container, excess):
    path = write_edited_file(lambda file: STRING_CONTAINERS[container](file, "x" * (1000 + excess)))
    assert list_error_kinds(path, string_bytes=1000) == (["limit"] if excess else [])


@parametrize_boundary
@pytest.mark.parametrize("column_count", [1, 5000])  # 5000 names do not fit in a fractal heap block
@pytest.mark.parametrize("address_bytes", [4, 8])
def test_string_limit_applies_to_dense_attributes_after_user_block(address_bytes, column_count, excess):
    creation_properties = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    access_properties = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    creation_properties.set_userblock(512)
    creation_properties.set_sizes(address_bytes, 8)
    access_properties.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_LATEST)
    with h5py.File(h5py.h5f.create(b"b.h5ad", fcpl=creation_properties, fapl=access_properties)) as file:
        write_elem(file, "/", make_valid_prediction())
        name = "x" * (1000 + excess)
        rename_obs_column(file, name)
        file["obs"].attrs.update(dict.fromkeys("abcdefgh", "other") | {"column-order": [name] * column_count})
    assert list_error_kinds("b.h5ad", string_bytes=1000) == (["limit"] if excess else [])


def test_vlen_layout_rejects_nested_vlen_type():
    def edit(file):
        datatype = h5py.h5t.vlen_create(h5py.h5t.py_create(UTF8_DTYPE, logical=True))
        h5py.h5d.create(file.id, b"uns/nested", datatype, h5py.h5s.create_simple((1,)))

    assert list_error_kinds(write_edited_file(edit)) == ["limit"]


@parametrize_boundary
@pytest.mark.parametrize("storage_format", ["array", "dataframe"])
def test_read_coordinates_enforces_byte_limit(monkeypatch, storage_format, excess):
    monkeypatch.setattr(coordinates, "_MAX_COORDINATE_BYTES", SMALL_CELL_COUNT * 4 * 8 - excess)
    values = np.random.default_rng(0).normal(size=(SMALL_CELL_COUNT, 4))
    dataframe = pd.DataFrame(values, pd.Index(CELL_NAMES, dtype=object), list("xyzw"))
    assert list_error_kinds(
        write_edited_file(set_element("obsm/spatial_3D", values if storage_format == "array" else dataframe))
    ) == (["limit"] if excess else [])


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_require_stored_values_accepts_max_compression_ratio(compression):
    level = 9 if compression == "gzip" else None
    edit = set_node(
        "uns/zeros", np.zeros(10**7, "u1"), chunks=(10**7,), compression=compression, compression_opts=level
    )
    assert list_error_kinds(write_edited_file(edit)) == []


def test_require_stored_values_rejects_impossible_compression_ratio():
    def edit(file):
        compressed = zlib.compress(b"")
        size = len(compressed) * filters._MAX_COMPRESSION_RATIO + 1
        file.create_dataset("uns/zeros", (size,), "u1", chunks=(size,), compression="gzip").id.write_direct_chunk(
            (0,), compressed
        )

    [error] = find_read_errors(write_edited_file(edit))
    assert "stored bytes can hold" in error.cause


@pytest.fixture
def make_array():
    with h5py.File("b.h5", "w") as file, ExitStack() as exit_stack:

        def create_array(values, **options):
            dataset = file.create_dataset("values", data=values, compression="gzip", **options)
            file.flush()
            return Hdf5Array(Hdf5Node(dataset.id, "/values", file, RawFile(file, exit_stack), TextBudget(Limits())))

        yield create_array


def test_read_array_reuses_streams_and_closes_them():
    values = np.arange(100_000)
    with h5py.File("b.h5", "w") as file, ExitStack() as exit_stack:
        offset = file.create_dataset("values", data=values).id.get_offset()
        file.flush()
        raw_file = RawFile(file, exit_stack)
        offsets = range(offset, offset + values.nbytes, 1000 * values.itemsize)
        batches = map_in_parallel(lambda start: raw_file.read_array(start, values.dtype, (1000,)), offsets, 3)
    np.testing.assert_array_equal(np.concatenate(batches), values)
    assert [stream.closed for stream in raw_file._idle_array_streams] in ([True], [True] * 2, [True] * 3)


@parametrize_boundary
def test_require_stored_values_runs_trial_read_once_and_only_for_small_chunks(make_array, monkeypatch, excess):
    size = arrays._MAX_TRIAL_READ_BYTES + excess
    trial_regions = []
    array = make_array(np.zeros(size, "u1"), chunks=(size,))
    monkeypatch.setattr(array, "_read_through_hdf5", trial_regions.append)
    array.require_stored_values()
    array.require_stored_values()
    assert len(trial_regions) == 1 - excess


@parametrize_boundary
def test_read_region_returns_same_values_batched_and_unbatched(make_array, excess):
    values = np.arange(100)
    region = slice(5, 10 * (arrays._MAX_UNBATCHED_CHUNKS + excess))
    assert np.array_equal(make_array(values, chunks=(10,)).read_region((region,)), values[region])


@parametrize_boundary
def test_iter_tiles_limits_chunks_per_tile(make_array, excess):
    array = make_array(np.zeros(arrays._MAX_CHUNKS_PER_TILE + excess), chunks=(1,))
    assert len(list(array.iter_tiles(10**6))) == 1 + excess


@parametrize_boundary
def test_iter_batches_limits_bytes_per_batch(make_array, excess):
    array = make_array(np.zeros(arrays._BATCH_BYTES + excess, "u1"), chunks=(1024,))
    assert len(list(array.iter_batches())) == 1 + excess


@parametrize_boundary
def test_string_limit_applies_to_last_descriptor_of_last_batch(excess):
    strings = np.array([""] * (arrays._DESCRIPTORS_PER_READ - 1 + excess) + ["x" * 1001], UTF8_DTYPE)
    assert list_error_kinds(write_edited_file(set_node("uns/text", strings)), string_bytes=1000) == ["limit"]


@parametrize_boundary
def test_decode_chunk_unshuffles_narrow_and_wide_items(make_array, excess):
    values = np.array([str(7**power) for power in range(50)], f"S{filters._MAX_BYTE_PLANES + excess}")
    assert bytes(make_array(values, chunks=(50,), shuffle=True).chunk_reader.decode_chunk((0,))) == values.tobytes()


@pytest.mark.parametrize(
    ("values_per_chunk", "expected"),
    [
        (matrices._MIN_PARALLEL_CHUNK_VALUES - 1, False),
        (matrices._MIN_PARALLEL_CHUNK_VALUES, True),
        (matrices._MAX_PARALLEL_CHUNK_VALUES, True),
        (matrices._MAX_PARALLEL_CHUNK_VALUES + 1, False),
    ],
)
def test_can_read_in_parallel_depends_on_chunk_size(values_per_chunk, expected):
    def edit(file):
        replace_dataset(
            file, "X/data", file["X/data"][()], chunks=(values_per_chunk,), maxshape=(None,), compression="gzip"
        )

    with open_h5ad_document(write_edited_file(edit), Limits()) as document:
        assert document.get_x_matrix().can_read_in_parallel == expected


@parametrize_boundary
def test_from_dense_keeps_zeros_only_above_density_threshold(excess):
    tile = (np.arange(100) < 100 * blocks._DENSE_FRACTION_THRESHOLD + excess).reshape(10, 10)
    block = blocks.MatrixBlock.from_dense(tile)
    sums = np.zeros(10)
    block.accumulate_gene_sums(sums, block.values)
    assert (block.flat_indices is None, sums.tolist()) == (bool(excess), tile.sum(axis=0).tolist())


@parametrize_boundary
def test_accumulate_gene_sums_counts_sparse_and_dense_boolean_weights(excess):
    weights = np.arange(100) < 100 * blocks._SPARSE_WEIGHT_FRACTION_THRESHOLD - 1 + excess
    sums = np.zeros(10, int)
    blocks.MatrixBlock.from_dense(np.ones((10, 10))).accumulate_gene_sums(sums, weights)
    assert sums.tolist() == weights.reshape(10, 10).sum(axis=0).tolist()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the platform has no CPU affinity API")
def test_get_available_cpu_count_respects_affinity():
    allowed_cpus = os.sched_getaffinity(0)
    assert get_available_cpu_count() == len(allowed_cpus)
    try:
        os.sched_setaffinity(0, {min(allowed_cpus)})
        assert get_available_cpu_count() == 1
    finally:
        os.sched_setaffinity(0, allowed_cpus)
