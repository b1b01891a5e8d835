"""Location of the single prediction in an upload: a file, a zip archive, or the directory of an extracted archive."""

import io
import os
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vecheck.schemas import VecheckError
from vecheck.schemas.text import format_count, format_examples, quote_value

MAX_UPLOAD_ENTRIES = 1000
_MAX_CENTRAL_DIRECTORY_BYTES = 1_000_000  # zipfile reads all of it before the entries can be counted
_COPY_BUFFER_BYTES = _MAX_CENTRAL_DIRECTORY_BYTES // 4  # _BoundedReader also limits these reads
# zipfile decompresses other methods without an output limit, or not at all.
_SUPPORTED_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED_FLAG = 0x1
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)
_DEFAULT_FILENAME = "prediction.h5ad"
_SINGLE_FILE_HINT = "Zip one .h5ad file by itself."


class UploadError(VecheckError):
    """An upload does not contain exactly one usable prediction. The message describes only the upload, so is public."""

    def __init__(self, message: str) -> None:
        super().__init__(message, public=message)


class PredictionFile(NamedTuple):
    """The path of a prediction on disk, and the name that messages use for it."""

    path: Path
    display_name: str


def find_prediction(upload_path: Path, temp_directory: Path, max_bytes: int) -> PredictionFile:
    """Locate the prediction in an upload, extracting only that entry into `temp_directory` if it is in an archive.

    Archives are detected by content, since a platform may rename an upload.

    Raises:
        UploadError: There is not exactly one prediction, or it cannot be extracted within `max_bytes`.
    """
    name = upload_path.name
    upload_path = upload_path.resolve()  # workflow engines pass symbolic links
    if upload_path.is_dir():
        upload_path = _find_in_directory(upload_path)
        name = upload_path.name
    if _is_zip(upload_path):
        return _extract_prediction(upload_path, temp_directory / _DEFAULT_FILENAME, max_bytes)
    return PredictionFile(upload_path, name if _has_suffix(name, ".h5ad") else _DEFAULT_FILENAME)


def _has_suffix(name: str, suffix: str) -> bool:
    return name.casefold().endswith(suffix)


def _is_zip(path: Path) -> bool:
    # A symbolic link in an upload could point to the ground truth. It is passed on unread, and the worker rejects it.
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in _ZIP_SIGNATURES


def _to_posix_path(entry_name: str) -> PurePosixPath:
    return PurePosixPath(entry_name.replace("\\", "/"))


def _is_user_file(name: str) -> bool:
    """Exclude directories, the metadata files that macOS adds to an archive, and Jupyter's checkpoints."""
    path = _to_posix_path(name)
    is_generated = not {"__MACOSX", ".ipynb_checkpoints"}.isdisjoint(path.parts)
    return not (is_generated or name.endswith(("/", "\\")) or path.name.startswith("._") or path.name == ".DS_Store")


def _make_entry_limit_error() -> UploadError:
    return UploadError(f"Your upload lists too many files; the limit is {MAX_UPLOAD_ENTRIES:,}. {_SINGLE_FILE_HINT}")


def _list_user_files(names: Sequence[str]) -> list[str]:
    if len(names) > MAX_UPLOAD_ENTRIES:
        raise _make_entry_limit_error()
    return sorted(filter(_is_user_file, names))


def _format_names(names: Sequence[str]) -> str:
    return format_examples(map(quote_value, names), len(names))


def _select_prediction(names: Sequence[str]) -> str:
    matches = [name for name in names if _has_suffix(name, ".h5ad")]
    if len(matches) > 1:
        count = format_count(len(matches), ".h5ad file")
        raise UploadError(f"Your upload holds {count}: {_format_names(matches)}. {_SINGLE_FILE_HINT}")
    if not matches:
        other_files = f"only {_format_names(names)}" if names else "and no other file"
        raise UploadError(f"Your upload holds no .h5ad file, {other_files}. {_SINGLE_FILE_HINT}")
    return matches[0]


def _find_in_directory(directory: Path) -> Path:
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    names = _list_user_files([path.relative_to(directory).as_posix() for path in islice(paths, MAX_UPLOAD_ENTRIES + 1)])
    archive_names = [name for name in names if _has_suffix(name, ".zip")]
    is_nested_archive = len(archive_names) == 1 and not any(_has_suffix(name, ".h5ad") for name in names)
    return directory / (archive_names[0] if is_nested_archive else _select_prediction(names))


class _BoundedReader(io.BufferedReader):
    """A reader that limits the size of a read, so that an oversized central directory cannot exhaust memory."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _MAX_CENTRAL_DIRECTORY_BYTES:
            raise _make_entry_limit_error()
        return super().read(size)


def _require_extractable(entry: zipfile.ZipInfo, archive_bytes: int, max_bytes: int) -> None:
    name = quote_value(entry.filename)
    if not 0 <= entry.header_offset < archive_bytes:
        raise zipfile.BadZipFile
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise UploadError(f"{name} in your zip is encrypted. Zip it again with no password.")
    if entry.compress_type not in _SUPPORTED_COMPRESSION_METHODS:
        method = zipfile.compressor_names.get(entry.compress_type, f"method {entry.compress_type}")  # type: ignore[attr-defined]
        raise UploadError(f"{name} in your zip is compressed with {method}. Zip it again with deflate, the usual way.")
    if entry.file_size > max_bytes:
        raise UploadError(
            f"{name} in your zip has {entry.file_size:,} bytes when unpacked; the limit is {max_bytes:,}. "
            'Write fewer cells, or write with compression="gzip".'
        )


def _extract_prediction(archive_path: Path, output_path: Path, max_bytes: int) -> PredictionFile:
    """Extract to `output_path`, never to the entry's name. zipfile yields at most the entry's declared size."""
    try:
        with _BoundedReader(io.FileIO(archive_path)) as file, zipfile.ZipFile(file) as archive:
            entry = archive.getinfo(_select_prediction(_list_user_files(archive.namelist())))
            _require_extractable(entry, archive_path.stat().st_size, max_bytes)
            with archive.open(entry) as member, output_path.open("wb") as destination:
                shutil.copyfileobj(member, destination, _COPY_BUFFER_BYTES)
    except _CORRUPTION_ERRORS:
        raise UploadError("Your zip is damaged or incomplete. Zip the .h5ad file again, and upload that.") from None
    return PredictionFile(output_path, _to_posix_path(entry.filename).name)
