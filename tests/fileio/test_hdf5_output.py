"""Failed writes and signals while HDF5 writes to disk."""

import errno
import io
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.support import limit_file_bytes
from vecheck.fileio import hdf5_output
from vecheck.fileio.hdf5_output import open_hdf5_output

VALUES = np.random.default_rng(0).random(50_000)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("max_bytes", [0, 1000, 200_001])
def test_open_hdf5_output_hides_failed_write_until_exit(max_bytes, compression):
    read_back = []

    def write_and_read():
        with limit_file_bytes(max_bytes), open_hdf5_output(Path("a.h5")) as output:
            output.file.create_dataset("values", data=VALUES, compression=compression)
            output.file.flush()
            read_back.extend(output.file["values"][()])

    with pytest.raises(OSError, match="too large") as error:
        write_and_read()
    assert (error.value.errno, np.array_equal(read_back, VALUES)) == (errno.EFBIG, True)


def test_open_hdf5_output_defers_interrupt_inside_write(monkeypatch):
    def interrupt_and_tell(raw_file):
        if should_interrupt:
            signal.raise_signal(signal.SIGINT)
        return io.FileIO.tell(raw_file)

    def write_values():
        nonlocal should_interrupt, has_written
        with open_hdf5_output(Path("a.h5")) as output:
            should_interrupt = True
            output.file["values"] = VALUES
            should_interrupt, has_written = False, True

    should_interrupt = has_written = False
    monkeypatch.setattr(hdf5_output._ErrorDeferringFile, "tell", interrupt_and_tell, raising=False)
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            write_values()
    finally:
        restored_handler = signal.signal(signal.SIGINT, original_handler)
    assert (has_written, restored_handler) == (True, signal.default_int_handler)


def test_open_hdf5_output_modifies_existing_file():
    for mode in ("w", "r+"):
        with open_hdf5_output(Path("a.h5"), mode) as output:
            output.file[mode] = VALUES
    with h5py.File("a.h5") as file:
        assert [np.array_equal(dataset, VALUES) for dataset in file.values()] == [True, True]
