"""Read-only access to an HDF5 file: opening it, diagnosing a failure to open it, and detecting modification."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import h5py

from vecheck.hdf5.binary_format import HeapValidatingFile, RawFile
from vecheck.hdf5.errors import ReadError, ReadErrorKind, TextBudget, to_read_error, translate_h5py_errors
from vecheck.hdf5.nodes import Hdf5Node
from vecheck.schemas import Limits

# The magic-byte pattern and the `cause` of each format that is commonly submitted by mistake.
_NON_HDF5_FORMATS: dict[ReadErrorKind, tuple[bytes, str]] = {
    "lfs-pointer": (rb"version https://git-lfs", "is a Git LFS pointer, not the data it stands for"),
    "html": (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", "is an HTML or XML page"),
    "gzip": (rb"\x1f\x8b", "is a gzip archive"),
    "zip": (rb"PK(\x03\x04|\x05\x06)", "is a zip archive"),
}
_FORMAT_DETECTION_BYTES = 512  # allows for whitespace before the first tag of an HTML page
_ZARR_METADATA_FILES = (".zgroup", ".zattrs", "zarr.json")


class FileSignature(NamedTuple):
    """The `stat` fields that change whenever a file is modified or replaced."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def from_stat(cls, stat_result: os.stat_result) -> FileSignature:
        """Build a signature from the result of `os.stat`."""
        return cls(stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns, stat_result.st_ino)


def read_file_signature(path: Path) -> FileSignature:
    """Return the signature of `path` without opening it. Raise `ReadError` unless it is a regular file."""
    try:
        stat_result = path.stat()
    except OSError as error:
        raise ReadError("missing", "", f"cannot be opened: {error.strerror}") from None
    if stat.S_ISDIR(stat_result.st_mode):
        raise make_directory_error(is_zarr=any((path / name).exists() for name in _ZARR_METADATA_FILES))
    if not stat.S_ISREG(stat_result.st_mode):
        raise ReadError("missing", "", "is a pipe, socket or device")
    return FileSignature.from_stat(stat_result)


def make_directory_error(*, is_zarr: bool) -> ReadError:
    """Build the error for a directory that was given in place of a file."""
    return ReadError("zarr", "", "is a zarr directory") if is_zarr else ReadError("missing", "", "is a directory")


def make_write_locked_error() -> ReadError:
    """Build the error for a file on which another process holds an exclusive lock."""
    return ReadError("locked", "", "is held open for writing by another process")


def make_lock_unsupported_error() -> ReadError:
    """Build the error for a file system without `flock`. HDF5 ignores ENOSYS, but some network ones use other codes."""
    remedy = "See that nothing is writing the file. Then set HDF5_USE_FILE_LOCKING=FALSE, or copy it to a local disk."
    return ReadError("locked", "", "cannot be locked for reading on this file system", remedy)


def require_file_unchanged(path: Path, file_signature: FileSignature) -> None:
    """Raise `ReadError` if the current signature of `path` differs from `file_signature`."""
    if read_file_signature(path) != file_signature:
        raise ReadError("changed", "", "changed while it was being read")


@contextmanager
def open_hdf5_root(path: Path, limits: Limits) -> Iterator[Hdf5Node]:
    """Yield the root group. HDF5 opens the file through `HeapValidatingFile`, and directly for large arrays."""
    with (
        _open_unguarded_file(path) as unguarded_file,
        HeapValidatingFile(path) as validating_file,
        ExitStack() as exit_stack,
    ):
        with translate_h5py_errors("/"):
            _cap_metadata_cache(unguarded_file)
            guarded_file = h5py.File(validating_file, "r", rdcc_nbytes=0)
        with guarded_file:
            with translate_h5py_errors("/"):
                raw_file = RawFile(unguarded_file, exit_stack)
                root = Hdf5Node(guarded_file["/"].id, "/", unguarded_file, raw_file, TextBudget(limits))
            yield root


def _open_unguarded_file(path: Path) -> h5py.File:
    try:
        # No chunk cache: reads are chunk-aligned, so HDF5 writes directly into the output arrays.
        return h5py.File(path, "r", rdcc_nbytes=0)
    except BlockingIOError:
        raise make_write_locked_error() from None
    except (OSError, RuntimeError) as error:
        raise _diagnose_open_error(path, error) from None


def _cap_metadata_cache(file: h5py.File) -> None:
    """Keep the cache at its initial size. The index of many small chunks would otherwise grow it to 100 MB."""
    cache_config = file.id.get_mdc_config()
    cache_config.max_size = cache_config.initial_size
    file.id.set_mdc_config(cache_config)


def _diagnose_open_error(path: Path, error: Exception) -> ReadError:
    try:
        with path.open("rb") as file:
            leading_bytes = file.read(_FORMAT_DETECTION_BYTES)
    except OSError as os_error:
        return ReadError("missing", "", f"cannot be opened: {os_error.strerror}")
    if not leading_bytes:
        return ReadError("empty", "", "is empty (0 bytes)")
    message = str(error)
    if match := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", message):
        return ReadError("truncated", "", f"is truncated: it has {int(match[1]):,} of its {int(match[2]):,} bytes")
    if "already open for write" in message:
        return ReadError("unfinished", "", "was copied, or its writer was killed, while it was still open for writing")
    if "lock" in message.partition("(")[2].replace("block", ""):
        return make_lock_unsupported_error()
    return _make_format_error(leading_bytes) if "signature not found" in message else to_read_error(error, "")


def _make_format_error(leading_bytes: bytes) -> ReadError:
    """Identify the format of a file that HDF5 rejected. A valid file may begin with any bytes, in a user block."""
    for kind, (pattern, cause) in _NON_HDF5_FORMATS.items():
        if re.match(pattern, leading_bytes):
            return ReadError(kind, "", cause)
    return ReadError("not-hdf5", "", f"is not an HDF5 file: it begins with {leading_bytes[:16]!r}")
