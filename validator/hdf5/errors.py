"""`ReadError`, and its two general sources: h5py exceptions and exceeded resource limits."""

import errno
from typing import Literal

import numpy as np

from vecheck.schemas import Limits
from vecheck.schemas.text import truncate_text

type ReadErrorKind = Literal[
    # No verdict is possible.
    "missing",
    "locked",
    "changed",
    "unchecked",
    # Not an .h5ad file.
    "empty",
    "truncated",
    "lfs-pointer",
    "html",
    "gzip",
    "zip",
    "zarr",
    "10x",
    "loom",
    "h5mu",
    "h5seurat",
    "not-hdf5",
    # Rejected before the values are read.
    "external",
    "limit",
    # The scorer fails on it, or reads incorrect values.
    "unfinished",
    "unwritten",
    "damaged",
    "compression",
    "encoding",
    "shape",
    "index",
    "sparse-type",
    "sparse-structure",
    "no-matrix",
    "not-matrix",
    "no-coordinates",
    "not-coordinates",
]

_H5PY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError)
_HOST_ERRNOS = {errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EACCES, errno.EPERM, errno.ESTALE}
_OUT_OF_MEMORY_MESSAGES = ("allocation failed", "can't allocate", "unable to allocate", "no space available")
# A metadata block is a header, a B-tree node or a heap. The largest valid one holds one string, of 10 MB by default.
_MAX_METADATA_BLOCK_BYTES = 1 << 26
MAX_ERROR_DETAIL_LENGTH = 200  # characters of a path or of an HDF5 error message: two terminal lines


class ReadError(Exception):
    """A failure to read a file or one of its objects. `cause` and `remedy` are shown to participants in a finding.

    Attributes:
        kind: The category, which selects the rule that reports the error.
        path: The HDF5 path of the object, or "" for the file itself.
        cause: The predicate of a sentence whose subject is `path`.
        remedy: Complete sentences, with any code indented by four spaces. Overrides the default remedy of `kind`.
        is_convertible: Whether the values are valid, so that `fix` can store them in another format.
    """

    def __init__(
        self, kind: ReadErrorKind, path: str, cause: str, remedy: str | None = None, is_convertible: bool = False
    ) -> None:
        super().__init__(kind, path, cause, remedy, is_convertible)
        self.kind = kind
        self.path = path
        self.cause = cause
        self.remedy = remedy
        self.is_convertible = is_convertible


class translate_h5py_errors:  # noqa: N801 - entered once per chunk, and a class is faster than @contextmanager
    """Convert h5py exceptions to `ReadError`. Wrap only h5py calls, or a vecheck bug is attributed to the file."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        # h5py returns from an iteration with the exception of its callback still set, which Python then wraps.
        if isinstance(error, SystemError) and isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        if error is not None and isinstance(error, _H5PY_ERRORS):
            raise to_read_error(error, self.path) from None


def to_read_error(error: BaseException, path: str) -> ReadError:
    """Classify an h5py exception as file corruption ("damaged") or a host failure ("unchecked")."""
    message = truncate_text(str(error).strip("'\""), MAX_ERROR_DETAIL_LENGTH)
    # HDF5 allocates a block's declared size before it compares that size with the file size.
    if "on disk image buffer" in message and _can_allocate(_MAX_METADATA_BLOCK_BYTES):
        return ReadError("damaged", path, "has a block of HDF5 structure that claims an impossible size")
    is_out_of_memory = any(fragment in message.lower() for fragment in _OUT_OF_MEMORY_MESSAGES)
    if is_out_of_memory or getattr(error, "errno", None) in _HOST_ERRNOS:
        return ReadError("unchecked", path, f"could not be read on this machine: {message}")
    return ReadError("damaged", path, f"cannot be read by HDF5: {message}")


def _can_allocate(byte_count: int) -> bool:
    try:
        np.empty(byte_count, np.uint8)
    except MemoryError:
        return False
    return True


def make_limit_error(
    path: str, description: str, limits: Limits, limit_name: str, remedy: str | None = None
) -> ReadError:
    """Build the error for exceeding the field `limit_name` of `limits`, which protect the reader and the scorer."""
    cause = f"{description}; the limit is {getattr(limits, limit_name):,} (limits.{limit_name})"
    return ReadError("limit", truncate_text(path, MAX_ERROR_DETAIL_LENGTH), cause, remedy)


def require_declared_bytes_within_limit(total_bytes: int, path: str, shape: tuple[int, ...], limits: Limits) -> None:
    """Raise if `total_bytes`, the running total up to the object at `path`, exceeds `limits.declared_bytes`."""
    if total_bytes > limits.declared_bytes:
        description = f"brings the file's declared size to {total_bytes:,} bytes"
        if shape:
            description = f"(shape {shape}) {description}"
        raise make_limit_error(path, description, limits, "declared_bytes")


class TextBudget:
    """Running total of the string bytes in one file, across datasets and attributes."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.used_bytes = 0

    def consume_bytes(self, path: str, max_value_bytes: int, total_bytes: int) -> None:
        """Add `total_bytes` to the total, and raise if `limits.string_bytes` or `limits.text_bytes` is exceeded."""
        self.used_bytes += total_bytes
        if max_value_bytes > self.limits.string_bytes:
            raise make_limit_error(path, f"holds a string of {max_value_bytes:,} bytes", self.limits, "string_bytes")
        if self.used_bytes > self.limits.text_bytes:
            description = f"brings the file's text to {self.used_bytes:,} bytes"
            raise make_limit_error(path, description, self.limits, "text_bytes")
