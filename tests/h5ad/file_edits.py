"""Edits to a valid .h5ad file. An edit is a function that modifies an open `h5py.File`."""

from functools import cache
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
from anndata.io import write_elem

from vecheck.fixtures import save
from vecheck.fixtures.recipes import replace_dataset
from vecheck.fixtures.small import SMALL_CELL_COUNT, make_small_contract, make_valid_prediction
from vecheck.pipeline.validate import validate_input

MINIMAL_CONTRACT = make_small_contract(labels={"required": False, "vocabulary": ()}, raw={"checked": False})
UTF8_DTYPE = h5py.string_dtype()
ASCII_DTYPE = h5py.string_dtype("ascii")
CELL_NAMES = [f"cell_{row}" for row in range(SMALL_CELL_COUNT)]
CELL_COORDINATES = np.random.default_rng(0).normal(size=(SMALL_CELL_COUNT, 3))


def set_node(path, data, encoding=None, **options):
    def edit(file):
        file.pop(path, None)
        node = file.create_group(path) if data is None else file.create_dataset(path, data=data, **options)
        if encoding:
            node.attrs["encoding-type"], node.attrs["encoding-version"] = encoding.split()

    return edit


def set_element(path, value):
    return lambda file: write_elem(file[path.rpartition("/")[0]], path.rpartition("/")[2], value)


def set_attribute(path, name, value):
    return lambda file: file[path].attrs.pop(name) if value is None else file[path].attrs.create(name, value)


def add_soft_link(path, target):
    return lambda file: file.__setitem__(path, h5py.SoftLink(target))


def cast_dataset(path, dtype):
    return lambda file: replace_dataset(file, path, file[path][()].astype(dtype))


def combine_edits(*edits):
    return lambda file: [edit(file) for edit in edits]


@cache
def serialize_valid_prediction():
    return save(make_valid_prediction(), Path("a.h5ad"), "csr").read_bytes()


def write_edited_file(*edits):
    Path("a.h5ad").write_bytes(serialize_valid_prediction())
    with h5py.File("a.h5ad", "r+") as file:
        for edit in edits:
            edit(file)
    return Path("a.h5ad")


def find_read_errors(path, **limits):
    contract = MINIMAL_CONTRACT.model_copy(update={"limits": MINIMAL_CONTRACT.limits.model_copy(update=limits)})
    return validate_input(Path(path), contract).file_profile.storage.read_errors


def set_categorical(path, categories, codes=None):
    codes = np.arange(SMALL_CELL_COUNT) % len(categories) if codes is None else codes
    return combine_edits(
        set_node(path, None, "categorical 0.2.0"),
        set_attribute(path, "ordered", False),
        set_node(f"{path}/codes", codes),
        set_node(f"{path}/categories", categories),
    )


def set_nullable(path, values, value_type="integer"):
    return combine_edits(
        set_node(path, None, f"nullable-{value_type} 0.1.0"),
        set_node(f"{path}/values", values),
        set_node(f"{path}/mask", np.arange(len(values)) == 1),
    )


def create_compact_dataset(file, path, values):
    """Create a dataset with the compact layout, which `h5py.Group.create_dataset` does not support."""
    creation_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation_properties.set_layout(h5py.h5d.COMPACT)
    datatype = h5py.h5t.py_create(values.dtype, logical=True)
    dataspace = h5py.h5s.create_simple(values.shape)
    h5py.Dataset(h5py.h5d.create(file.id, path.encode(), datatype, dataspace, creation_properties))[...] = values


def find_object_header(node):
    """Return the byte range of the object header of `node`, which must be a single block."""
    object_info = h5py.h5o.get_info(node.id)
    return slice(object_info.addr, object_info.addr + object_info.hdr.space.total)


def update_header_checksum(data, header_slice):
    """Recompute the checksum of a modified version 2 object header, so that HDF5 accepts it."""
    checksum_offset = header_slice.stop - 4
    data[checksum_offset : header_slice.stop] = imagecodecs.h5checksum_lookup3(
        data[header_slice.start : checksum_offset]
    ).to_bytes(4, "little")
