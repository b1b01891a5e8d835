"""Regions that are read without HDF5 equal what HDF5 reads."""

import struct
from contextlib import contextmanager

import h5py
import numpy as np
import pytest

from vecheck.hdf5.arrays import Hdf5Array
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import open_hdf5_root
from vecheck.schemas import Limits

SUPERBLOCK_END_ADDRESS_OFFSET = 40  # in version 0, with 8-byte addresses


@contextmanager
def open_array(path):
    with open_hdf5_root(path, Limits()) as root:
        yield Hdf5Array(root.open_member("x"))


@pytest.mark.parametrize("userblock_size", [0, 512])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2", ">u2", "bool"])
@pytest.mark.parametrize("shape", [(40,), (40, 7), (40, 3, 2)])
def test_read_region_of_contiguous_array_matches_values(tmp_path, shape, dtype, userblock_size):
    values = np.random.default_rng(0).integers(0, 5, shape).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock_size) as file:
        file["x"] = values
    with open_array(tmp_path / "a.h5") as array:
        for rows in (slice(0, 9), slice(9, 40), slice(39, 45), slice(5, 5)):
            region = (rows, *(slice(0, length) for length in shape[1:]))
            assert np.array_equal(array.read_region(region), values[region])


def test_read_region_converts_type_without_numpy_layout(tmp_path):
    datatype = h5py.h5t.STD_I32LE.copy()
    datatype.set_precision(12)
    datatype.set_offset(4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", datatype, h5py.h5s.create_simple((40,)))
        file["x"][:] = np.arange(-20, 20)
    with open_array(tmp_path / "a.h5") as array:
        assert array.read_region((slice(18, 22),)).tolist() == [-2, -1, 0, 1]


def test_read_region_rejects_values_beyond_allocated_space(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver="earliest") as file:
        file["x"] = np.ones(50_000, "f4")
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, SUPERBLOCK_END_ADDRESS_OFFSET, len(data) - 100)
    path.write_bytes(data)
    with pytest.raises((OSError, KeyError)), h5py.File(path) as file:
        file["x"][:]
    with pytest.raises(ReadError), open_array(path) as array:
        array.read_region((slice(0, 10),))
