"""Malformed and resource-exhausting files, which must be rejected with bounded memory and time."""

import ctypes
import json
import os
import re
import resource
import subprocess
import sys
import zlib
from pathlib import Path

import anndata
import h5py
import imagecodecs
import numpy as np
import pytest

import vecheck
from tests.h5ad.file_edits import UTF8_DTYPE, create_compact_dataset, find_object_header, update_header_checksum
from tests.hdf5.fuzzer import ADDRESS_SPACE_LIMIT
from tests.support import VECHECK_COMMAND, get_finding, run_subprocess, write_contract
from vecheck.fixtures import save
from vecheck.fixtures.recipes import replace_dataset
from vecheck.fixtures.small import SMALL_CELL_COUNT, SMALL_EMBRYO, make_small_contract, make_valid_prediction
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.validate import validate_input

FIFO_NAME = "external.fifo"


def add_external_link(file):
    file["obs/hidden"] = h5py.ExternalLink(FIFO_NAME, "/X")
    del file["X"]
    file["X"] = h5py.SoftLink("/obs/hidden")


def add_external_storage(file):
    replace_dataset(
        file, "X", shape=(SMALL_CELL_COUNT, 200), dtype="f4", external=[(FIFO_NAME, 0, SMALL_CELL_COUNT * 800)]
    )


def add_virtual_dataset(file):
    layout = h5py.VirtualLayout((SMALL_CELL_COUNT, 200), "f4")
    layout[:] = h5py.VirtualSource(FIFO_NAME, "X", (SMALL_CELL_COUNT, 200))
    del file["X"]
    file.create_virtual_dataset("X", layout)


def add_many_huge_arrays(file):
    for index in range(100):
        file.create_dataset(f"uns/{index}", (10**8,), "f4", chunks=True)


def add_many_objects(file):
    for index in range(11_000):
        file[f"uns/{index}"] = file["X"]


def add_exponential_links(file):
    for level in range(30):
        group = file.create_group(f"uns/{level}")
        group["a"] = group["b"] = file[f"uns/{level - 1}" if level else "varm"]


def add_repeated_string_descriptors(file):
    dataset = file.create_dataset("uns/text", (5000,), h5py.string_dtype(), chunks=(5000,))
    dataset[0] = "x" * 1_000_000
    file.flush()
    dataset.id.write_direct_chunk((0,), dataset.id.read_direct_chunk((0,))[1][:16] * 5000)


def set_wide_coordinates(file):
    shape = (SMALL_CELL_COUNT, 15_000_000)
    chunks = (1, 15_000_000)
    dataset = replace_dataset(file, "obsm/spatial_3D", shape=shape, dtype="f4", chunks=chunks, compression="gzip")
    compressed_zeros = zlib.compress(bytes(60_000_000))
    for row in range(SMALL_CELL_COUNT):
        dataset.id.write_direct_chunk((row, 0), compressed_zeros)


def set_index_from_fill_value(file):
    replace_dataset(file, "obs/_index", shape=(SMALL_CELL_COUNT,), dtype=UTF8_DTYPE, fillvalue="x" * 9_000_000)


def add_huge_chunk(file):
    dataset = file.create_dataset("uns/few", (8,), "f4", chunks=(10**9,), maxshape=(None,), compression="gzip")
    dataset.id.write_direct_chunk((0,), zlib.compress(bytes(32)))


def set_raw_x_chunk(compression, make_chunk):
    def edit(file):
        x = replace_dataset(
            file,
            "X",
            shape=(SMALL_CELL_COUNT, 200),
            dtype="f4",
            chunks=(SMALL_CELL_COUNT, 200),
            compression=compression,
        )
        x.id.write_direct_chunk((0, 0), make_chunk())

    return edit


def compress_2_gb_of_zeros():
    compressor = zlib.compressobj(1)
    first_block, next_block = (
        compressor.compress(bytes(1 << 24)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first_block + next_block * 127


REJECTED_FILE_CASES = {
    "external link behind a soft link": (add_external_link, "file-external"),
    "external storage": (add_external_storage, "file-external"),
    "virtual dataset": (add_virtual_dataset, "file-external"),
    "many huge arrays": (add_many_huge_arrays, "file-limit"),
    "many objects": (add_many_objects, "file-limit"),
    "exponentially many link paths": (add_exponential_links, "file-limit"),
    "deep nesting": (lambda file: file.create_group("uns" + "/a" * 500), "file-limit"),
    "a long string": (lambda file: file.create_dataset("uns/text", data="x" * 11_000_000), "file-limit"),
    "wide strings": (lambda file: file.create_dataset("uns/text", (3,), "S1000000000"), "file-limit"),
    "one string many times": (add_repeated_string_descriptors, "file-limit"),
    "a billion names": (
        lambda file: replace_dataset(file, "obs/_index", shape=(10**9,), dtype="S1", chunks=True),
        "file-limit",
    ),
    "wide coordinates": (set_wide_coordinates, "file-limit"),
    "a chunk far larger than its bytes": (add_huge_chunk, "file-damaged"),
    "names from a long fill value": (set_index_from_fill_value, "file-unwritten"),
    "a gzip bomb": (set_raw_x_chunk("gzip", compress_2_gb_of_zeros), "file-damaged"),
    "an lzf bomb": (set_raw_x_chunk("lzf", lambda: imagecodecs.lzf_encode(bytes(10**7))), "file-damaged"),
    "a short chunk": (set_raw_x_chunk("gzip", lambda: zlib.compress(bytes(100))), "file-damaged"),
}


def run_check_with_memory_limit():
    """Return the exit status and the finding codes of a check with 500 MB of address space."""
    contract = write_contract(SMALL_EMBRYO.genes, "T2:heart:val_extrap")
    result = run_subprocess(
        *VECHECK_COMMAND,
        *["check", "a.h5ad", "--format", "json", "-c", contract],
        timeout=60,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # OpenBLAS reserves memory for each CPU
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_LIMIT, ADDRESS_SPACE_LIMIT)),
    )
    return result.exit_status, [finding["code"] for finding in json.loads(result.stdout)["files"][0]["findings"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", REJECTED_FILE_CASES)
def test_check_rejects_file_within_memory_limit_without_opening_another_file(name):
    edit, expected_code = REJECTED_FILE_CASES[name]
    with h5py.File(save(make_valid_prediction(), Path("a.h5ad")), "r+") as file:
        edit(file)
    os.mkfifo(FIFO_NAME)  # opening it would block indefinitely
    assert run_check_with_memory_limit() == (1, [expected_code])


# 3,000 strings: one long, and 2,999 whose distinctive length identifies their descriptors.
LONG_STRING_LENGTH = 1_000_003
SHORT_STRING_LENGTH = 7
STRINGS = np.array(["x" * LONG_STRING_LENGTH] + ["y" * SHORT_STRING_LENGTH] * 2999, UTF8_DTYPE)


def store_in_attribute(file):
    file["obs"].attrs["column-order"] = STRINGS


def store_in_dense_attribute(file):
    group = file.create_group("uns/table", track_order=True)  # version 2 header: dense storage from 9 attributes
    group.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.2.0"} | dict.fromkeys("abcdefgh", 1))
    group.attrs["column-order"] = STRINGS


def store_in_records(field_shape=(), **options):
    def edit(file):
        records = np.zeros(
            3000 // int(np.prod(field_shape)),
            [("a", "i1"), ("b", UTF8_DTYPE), ("c", "f8"), ("d", UTF8_DTYPE, field_shape)],
        )
        records["b"] = ""
        records["d"] = STRINGS.reshape(-1, *field_shape)
        file.create_dataset("uns/records", data=records, **options)

    return edit


STRING_CONTAINERS = {
    "an attribute": store_in_attribute,
    "an attribute outside the header": store_in_dense_attribute,
    "a compact dataset": lambda file: create_compact_dataset(file, "uns/text", STRINGS),
    "records": store_in_records(),
    "chunked records": store_in_records(chunks=(700,)),
    "an array in records": store_in_records((3,)),
}


def rewrite_descriptors(edit, rewrite):
    """Replace the descriptor of each short string with `rewrite(descriptor of the long string)`."""
    with h5py.File(save(make_valid_prediction(), Path("a.h5ad")), "r+") as file:
        edit(file)
    data = Path("a.h5ad").read_bytes()
    heap_addresses = b"|".join(re.escape(match.start().to_bytes(8, "little")) for match in re.finditer(b"GCOL", data))
    long_pattern, short_pattern = (
        re.escape(size.to_bytes(4, "little")) + b"(?s:(?:%b).{4})" % heap_addresses
        for size in (LONG_STRING_LENGTH, SHORT_STRING_LENGTH)
    )
    long_match = re.search(long_pattern, data)
    replacement = rewrite(long_match[0])
    start = long_match.start()
    Path("a.h5ad").write_bytes(data[:start] + re.sub(short_pattern, lambda _: replacement, data[start:]))


@pytest.mark.slow
@pytest.mark.parametrize("container", STRING_CONTAINERS)
def test_check_rejects_many_descriptors_of_one_string(container):
    rewrite_descriptors(STRING_CONTAINERS[container], lambda descriptor: descriptor)
    assert run_check_with_memory_limit() == (1, ["file-limit"])


@pytest.mark.slow
@pytest.mark.parametrize("container", STRING_CONTAINERS)
def test_check_rejects_string_length_above_file_size(container):
    rewrite_descriptors(STRING_CONTAINERS[container], lambda descriptor: b"\xff" * 4 + descriptor[4:])
    assert run_check_with_memory_limit() == (1, ["file-damaged"])


def test_check_measures_dense_attribute_that_shadows_compact_attribute():
    rewrite_descriptors(store_in_dense_attribute, lambda descriptor: descriptor)
    with h5py.File("a.h5ad") as file:
        header = find_object_header(file["uns/table"])
    data = bytearray(Path("a.h5ad").read_bytes())
    free_offset = header.start + re.search(rb"\x00[^\x00]\x00{100}", data[header]).start()  # freed by the attributes
    attribute_message = data[data.index(b"column-order") - 8 :][:96]  # the attribute message of obs, truncated
    data[free_offset] = 0x0C  # message type: attribute
    data[free_offset + 6 : free_offset + 6 + len(attribute_message)] = attribute_message
    update_header_checksum(data, header)
    Path("a.h5ad").write_bytes(data)
    assert run_check_with_memory_limit() == (1, ["file-limit"])


@pytest.mark.parametrize("min_message_bytes", [1, 90])
def test_check_measures_strings_in_shared_attributes(min_message_bytes):
    """`h5repack --ssize` writes shared attributes. h5py has no API for them, so this calls its HDF5 library."""
    creation_properties = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    hdf5 = ctypes.CDLL(h5py.h5p.__file__)
    hdf5.H5Pset_shared_mesg_nindexes(ctypes.c_int64(creation_properties.id), 1)
    hdf5.H5Pset_shared_mesg_index(ctypes.c_int64(creation_properties.id), 0, 1 << 0x0C, min_message_bytes)
    adata = make_valid_prediction()
    adata.obs["x" * 100] = 1
    adata.obs["y"] = 2
    with h5py.File(h5py.h5f.create(b"a.h5ad", fcpl=creation_properties)) as file:
        anndata.io.write_elem(file, "/", adata)
    assert b"SMTB" in Path("a.h5ad").read_bytes()  # the table of shared messages
    assert vecheck.check("a.h5ad", make_small_contract()).verdict == "valid"
    report = vecheck.check("a.h5ad", make_small_contract(limits={"string_bytes": 99}))
    assert "a string of 100 bytes" in get_finding(report, "file-limit").message


def test_check_rejects_fill_value_length_above_file_size():
    with h5py.File(save(make_valid_prediction(), Path("a.h5ad")), "r+") as file:
        file.create_dataset("uns/text", data=["a"], dtype=UTF8_DTYPE, fillvalue="x" * LONG_STRING_LENGTH)
    size_prefix = (16).to_bytes(4, "little")  # the size of the descriptor
    data = (
        Path("a.h5ad")
        .read_bytes()
        .replace(size_prefix + LONG_STRING_LENGTH.to_bytes(4, "little"), size_prefix + b"\xff" * 4)
    )
    Path("a.h5ad").write_bytes(data)
    assert run_check_with_memory_limit() == (1, ["file-damaged"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signature", "offset", "replacement"),
    [
        (b"GCOL", 16, bytes(64)),  # HDF5 would loop forever
        (b"encoding-type\0\0\0\x19", 17, b"\x07"),  # HDF5 would crash
        (b"encoding-type\0\0\0\x19", 18, b"\x09"),  # a character set that h5py does not know
        (b"deflate\0", 8, b"\x20"),  # the chunks decompress, but HDF5 rejects the level
        (b"HEAP", 11, b"\xf0"),  # HDF5 would allocate 4 GB
        (b"GCOL", 11, b"\xf0"),  # HeapValidatingFile would allocate 4 GB
    ],
)
def test_check_reports_corruption_that_hdf5_mishandles(signature, offset, replacement):
    data = bytearray(save(make_valid_prediction(), Path("a.h5ad"), "dense+gzip").read_bytes())
    start = data.index(signature) + offset
    data[start : start + len(replacement)] = replacement
    Path("a.h5ad").write_bytes(data)
    exit_status, codes = run_check_with_memory_limit()
    assert (exit_status, "file-damaged" in codes) == (1, True)


def test_check_applies_contract_limits():
    report = vecheck.check(save(make_valid_prediction(), Path("a.h5ad")), make_small_contract(limits={"objects": 5}))
    assert "limits.objects" in get_finding(report, "file-limit").message


@pytest.mark.slow
def test_check_reports_locked_file_as_unchecked():
    path = save(make_valid_prediction(), Path("a.h5ad"))
    writer_script = "import h5py; file = h5py.File('a.h5ad', 'r+'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", writer_script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        reports = vecheck.check(path, make_small_contract()), vecheck.check_isolated(path, make_small_contract())
        writer.communicate(b"\n")
    assert [(report.verdict, report.codes) for report in reports] == [("unchecked", {"file-locked"})] * 2


def test_validate_input_reports_modified_file_as_unchecked():
    path = save(make_valid_prediction(), Path("a.h5ad"))
    report = validate_input(path, make_small_contract(), ReadOptions(progress=lambda *_: os.utime(path, (1, 1)))).report
    assert (report.verdict, report.codes) == ("unchecked", {"file-changed"})


def test_validate_input_reports_internal_error_as_unchecked():
    report = validate_input(
        save(make_valid_prediction(), Path("a.h5ad")),
        make_small_contract(),
        ReadOptions(progress=lambda *_: np.ones(2)[5]),
    ).report
    assert (report.verdict, report.codes) == ("unchecked", {"file-unchecked"})


def test_check_does_not_open_named_pipe():
    os.mkfifo("a.h5ad")
    assert vecheck.check("a.h5ad").verdict == "unchecked"


def test_check_reports_corrupt_root_group_as_damaged():
    path = save(make_valid_prediction(), Path("a.h5ad"))
    data = bytearray(path.read_bytes())
    data[56:96] = bytes(40)  # the superblock's entry for the root group
    path.write_bytes(data)
    report = vecheck.check(path, make_small_contract())
    assert (report.verdict, report.codes) == ("invalid", {"file-damaged"})
