"""Read errors that have a specific kind or remedy."""

import errno
import textwrap
from pathlib import Path

import h5py
import numpy as np
import pytest

import vecheck
from tests.h5ad.file_edits import (
    MINIMAL_CONTRACT,
    UTF8_DTYPE,
    find_object_header,
    find_read_errors,
    set_attribute,
    set_categorical,
    set_node,
    update_header_checksum,
    write_edited_file,
)
from tests.oracle import load_with_veckit
from vecheck.fixtures.recipes import replace_dataset
from vecheck.fixtures.small import SMALL_CELL_COUNT, make_valid_prediction
from vecheck.hdf5 import errors

R_NA_INTEGER = -(2**31)


def test_reader_identifies_h5seurat_file():
    with h5py.File("a.h5ad", "w") as file:
        for name in ("assays/RNA", "meta.data", "reductions"):
            file.create_group(name)
        file["cell.names"] = ["a", "b"]
    [error] = find_read_errors("a.h5ad")
    assert (error.kind, error.cause) == ("h5seurat", "is an h5Seurat file")
    assert load_with_veckit("a.h5ad") is None


def test_r_na_remedy_repairs_all_categoricals_in_one_run():
    codes = np.where(np.arange(SMALL_CELL_COUNT) == 5, R_NA_INTEGER, 0).astype("i4")

    def add_legacy_categorical(file):
        file["obs/__categories/embryo"] = np.array(["a"], UTF8_DTYPE)
        set_node("obs/embryo", codes)(file)
        file["obs/embryo"].attrs["categories"] = file["obs/__categories/embryo"].ref
        file["obs"].attrs["encoding-version"] = "0.1.0"

    path = write_edited_file(
        add_legacy_categorical, set_categorical("uns/it's\n", [7], codes), set_node("uns/other/codes", codes)
    )
    original_bytes = path.rename("prediction.h5ad").read_bytes()
    first_error, second_error = find_read_errors("prediction.h5ad")
    assert load_with_veckit("prediction.h5ad") is None
    assert (first_error.cause, first_error.remedy) == ("holds R's NA (-2147483648) as a code", second_error.remedy)
    exec(textwrap.dedent(first_error.remedy.partition("\n")[2]), {})
    assert vecheck.check("fixed-prediction.h5ad", MINIMAL_CONTRACT).verdict == "valid"
    assert load_with_veckit("fixed-prediction.h5ad") is not None
    assert Path("prediction.h5ad").read_bytes() == original_bytes
    with h5py.File("fixed-prediction.h5ad") as file:
        assert (file["obs/embryo"][5], file["uns/other/codes"][5]) == (-1, R_NA_INTEGER)


@pytest.mark.parametrize("source", ["anndata", "edited tags"])
def test_reader_reports_anndata_0_14_format_once(source):
    if source == "edited tags":
        write_edited_file(
            set_attribute("obs", "encoding-version", "0.3.0"), set_attribute("uns", "encoding-version", "0.2.0")
        )
    else:
        make_valid_prediction().write_h5ad("a.h5ad", compat="0.14")
    [error] = find_read_errors("a.h5ad")
    assert (error.kind, 'without `compat="0.14"`' in error.remedy) == ("encoding", True)


def test_reader_uses_default_remedy_for_other_unknown_encodings():
    [error] = find_read_errors(write_edited_file(set_attribute("uns", "encoding-version", "9.0.0")))
    assert error.remedy is None


@pytest.mark.parametrize("libver", ["latest", "earliest"])
def test_reader_reports_unknown_layout_version_as_damaged(libver):
    with h5py.File(write_edited_file(), "r+", libver=libver) as file:
        dataset = file.create_dataset("uns/numbers", data=np.arange(777))
        header = find_object_header(dataset)
        values_offset = dataset.id.get_offset()
    data = bytearray(Path("a.h5ad").read_bytes())
    data[data.index(b"\x01" + values_offset.to_bytes(8, "little"), header.start) - 1] = 9  # the layout's version
    if libver == "latest":
        update_header_checksum(data, header)
    Path("a.h5ad").write_bytes(data)
    [error] = find_read_errors("a.h5ad")
    assert error.kind == "damaged"


def test_reader_accepts_latest_hdf5_format():
    with h5py.File(write_edited_file()) as source, h5py.File("b.h5ad", "w", libver="latest") as file:
        for key in source:
            source.copy(key, file)
        replace_dataset(file, "X", make_valid_prediction().X, compression="gzip").attrs.clear()
    assert vecheck.check("b.h5ad", MINIMAL_CONTRACT).verdict == "valid"


def test_reader_reports_file_system_without_locks(monkeypatch):
    def raise_lock_error(*_, **__):
        raise OSError(errno.ENOLCK, "Unable to synchronously open file (unable to lock file, errno = 37)")

    path = write_edited_file()
    monkeypatch.setattr(h5py, "File", raise_lock_error)
    [error] = find_read_errors(path)
    assert (error.kind, "HDF5_USE_FILE_LOCKING=FALSE" in error.remedy) == ("locked", True)


@pytest.mark.parametrize(("max_block_bytes", "expected_kind"), [(1 << 20, "damaged"), (1 << 60, "unchecked")])
def test_to_read_error_classifies_allocation_failure_by_available_memory(monkeypatch, max_block_bytes, expected_kind):
    monkeypatch.setattr(errors, "_MAX_METADATA_BLOCK_BYTES", max_block_bytes)
    assert errors.to_read_error(OSError("memory allocation failed for on disk image buffer"), "/").kind == expected_kind
