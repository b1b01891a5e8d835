"""Location of the prediction in a zip archive, and in the directory that Codabench extracts it to."""

import shutil
import struct
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.platforms.board import write_zip
from vecheck.platforms.archive import MAX_UPLOAD_ENTRIES, UploadError, find_prediction

CONTENT = b"\x89HDF" + bytes(range(96))


def locate_prediction(upload_path, max_bytes=100):
    Path("temp").mkdir(exist_ok=True)
    return find_prediction(Path(upload_path), Path("temp"), max_bytes)


def get_rejection_message(upload_path, **options):
    with pytest.raises(UploadError) as exc_info:
        locate_prediction(upload_path, **options)
    return exc_info.value.public


def write_patched_zip(content, field_offset, field_format, value):
    """Write an archive with one entry, and overwrite one field of its central directory record."""
    path = write_zip("upload", {"x.h5ad": content})
    archive_bytes = bytearray(path.read_bytes())
    struct.pack_into(field_format, archive_bytes, archive_bytes.index(b"PK\x01\x02") + field_offset, value)
    path.write_bytes(archive_bytes)
    return path


@pytest.fixture(params=["zip", "directory"])
def make_upload(request):
    def write_upload(entries):
        write_zip("upload", entries)
        if request.param == "zip":
            return "upload"
        Path("res").mkdir()
        shutil.unpack_archive("upload", "res", "zip")
        return "res"

    return write_upload


@pytest.mark.parametrize(
    "other_names",
    [
        [],
        ["__MACOSX/", "__MACOSX/a/b/._Model.H5AD", "a/b/._Model.H5AD", ".DS_Store"],
        ["README.md", "metadata", "code.zip", "a/.ipynb_checkpoints/Model-checkpoint.h5ad", "zarr.h5ad/"],
        [f"{index}.txt" for index in range(MAX_UPLOAD_ENTRIES - 1)],
    ],
    ids=["single entry", "macOS", "other files", "at entry limit"],
)
def test_find_prediction_ignores_other_entries(make_upload, other_names):
    prediction = locate_prediction(make_upload(dict.fromkeys(other_names, b"") | {"a/b/Model.H5AD": CONTENT}))
    assert prediction.display_name == "Model.H5AD"
    assert prediction.path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "no .h5ad file, and no other file"),
        (["model.csv", "__MACOSX/._model.h5ad"], "no .h5ad file, only 'model.csv'."),
        (["\x1b[2J.csv"], r"only '\x1b[2J.csv'."),
        (["a/x.h5ad", "b/x.h5ad"], "2 .h5ad files: 'a/x.h5ad', 'b/x.h5ad'."),
        (["x.h5ad", *(f"{index}.txt" for index in range(MAX_UPLOAD_ENTRIES))], "the limit is 1,000"),
    ],
    ids=["empty", "no prediction", "escape sequence", "two predictions", "over entry limit"],
)
def test_find_prediction_requires_exactly_one_prediction(make_upload, names, cause):
    assert cause in get_rejection_message(make_upload(dict.fromkeys(names, b"")))


def test_find_prediction_extracts_archive_inside_directory():
    Path("res").mkdir()
    write_zip("res/model.zip", {"model.h5ad": CONTENT})
    assert locate_prediction("res").path.read_bytes() == CONTENT


@pytest.mark.parametrize("name", ["../../model.h5ad", "/model.h5ad", "out\\model.h5ad"])
def test_find_prediction_never_uses_entry_name_as_path(name):
    prediction = locate_prediction(write_zip("upload", {name: CONTENT, "__MACOSX\\model.h5ad": b""}))
    assert prediction.display_name == "model.h5ad"
    assert prediction.path.parent == Path("temp")


def test_find_prediction_accepts_file_without_suffix():
    Path("submission-1").write_bytes(CONTENT)
    assert locate_prediction("submission-1") == (Path("submission-1").resolve(), "prediction.h5ad")


def test_find_prediction_checks_size_before_extracting():
    upload_path = write_zip("upload", {"x.h5ad": CONTENT})
    assert "100 bytes when unpacked; the limit is 99" in get_rejection_message(upload_path, max_bytes=99)
    assert list(Path("temp").iterdir()) == []


def test_find_prediction_extracts_at_most_declared_size():
    assert "damaged" in get_rejection_message(write_patched_zip(bytes(10**7), 24, "<I", 100))
    assert Path("temp/prediction.h5ad").stat().st_size <= 100


def test_find_prediction_rejects_oversized_central_directory():
    upload_path = write_zip("upload", {f"{index}{'x' * 60_000}": b"" for index in range(20)})
    assert "too many files" in get_rejection_message(upload_path)


def test_find_prediction_reports_encryption_and_unsupported_compression():
    assert "is encrypted" in get_rejection_message(write_patched_zip(CONTENT, 8, "<H", 1))
    assert "with deflate64" in get_rejection_message(write_patched_zip(CONTENT, 10, "<H", 9))
    assert "with bzip2" in get_rejection_message(write_zip("upload", {"x.h5ad": CONTENT}, zipfile.ZIP_BZIP2))


def test_find_prediction_rejects_truncated_archive():
    upload_path = write_zip("upload", {"x.h5ad": CONTENT})
    upload_path.write_bytes(upload_path.read_bytes()[:-30])
    assert "damaged or incomplete" in get_rejection_message(upload_path)


@pytest.mark.parametrize("byte_value", [0, 0x41, 0xFF])
def test_find_prediction_raises_only_upload_error_for_corrupted_byte(byte_value):
    archive_bytes = write_zip("upload", {"é.h5ad": CONTENT}).read_bytes()
    for offset in range(4, len(archive_bytes)):
        Path("upload").write_bytes(archive_bytes[:offset] + bytes([byte_value]) + archive_bytes[offset + 1 :])
        with suppress(UploadError):
            assert locate_prediction("upload").path.read_bytes() == CONTENT
