"""An inbox at an fsspec URL, such as s3://bucket/prefix. Only this module imports fsspec.

Each process takes its credentials from its own environment. The text of a storage error may quote a credential, so it
is never used in a message.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import fsspec

from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import FileSignature, make_directory_error
from vecheck.schemas import VecheckError
from vecheck.submissions.inbox import DIRECTORY_UPLOAD_SUFFIXES, is_ignored_name
from vecheck.submissions.jobs import RemoteObject

_DOWNLOAD_CHUNK_BYTES = 32 << 20  # one request each
_ETAG_KEYS = ("ETag", "etag")
_MODIFICATION_TIME_KEYS = ("LastModified", "last_modified", "mtime")
_EMPTY_SIGNATURE = FileSignature(0, 0, 0, 0)
# A client, proxy or server may resolve such a key to another object: an empty, "." or ".." segment, or a version.
_AMBIGUOUS_KEY_PATTERN = re.compile(r"(?:\A|[/\\])\.{0,2}(?:[/\\]|\Z)|\?versionId=")


@dataclass(frozen=True)
class RemoteInbox:
    """The objects under `url`. It implements `Inbox`."""

    url: str

    def list_uploads(self) -> dict[str, FileSignature]:
        """Map the key of each upload, relative to `url`, to its signature."""
        import_filesystem(self.url)
        try:
            filesystem, root = _open_filesystem(self.url)
            entries = filesystem.find(root, detail=True)
            # A prefix without objects is an empty inbox, but some file systems also list a missing bucket as empty.
            if not entries and not filesystem.exists(root.partition("/")[0] or root):
                raise FileNotFoundError
        except Exception as error:
            raise VecheckError(
                f"Cannot list the inbox {self.url}: {_describe_error(error)}. "
                "Check the URL, and the endpoint and the credentials in the environment."
            ) from None
        if list(entries) == [root]:
            raise VecheckError(f"The inbox {self.url} is a file. Pass the prefix that contains the submissions.")
        prefix = f"{root}/"
        return _select_uploads(
            {name.removeprefix(prefix): info for name, info in entries.items() if name.startswith(prefix)}
        )

    def locate_upload(self, name: str) -> RemoteObject:
        """Return the location of the upload with the relative key `name`."""
        return RemoteObject(self.url, name)

    def is_signature_reliable(self, signature: FileSignature, listed_at: float) -> bool:
        """Return whether `signature` includes an ETag. A sender may be able to set the size and the time."""
        return signature.inode != 0


def import_filesystem(url: str) -> None:
    """Import the implementation of the protocol of `url`. This starts no thread, so it is safe before a fork."""
    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise VecheckError(f"The inbox needs an fsspec implementation of {protocol}://. {error}.") from None


def _open_filesystem(url: str) -> tuple[Any, str]:
    filesystem, root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
    return filesystem, root.rstrip("/")


def _describe_error(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return "the storage service denied access"
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    return f"the request to the storage service failed ({type(error).__name__})"


def _select_uploads(entries: Mapping[str, Mapping[str, Any]]) -> dict[str, FileSignature]:
    """Apply the rules of a local inbox to relative keys. An ambiguous key is listed, and gets an unchecked receipt."""
    signatures = {}
    for key in entries:
        if not key or key.endswith("/"):  # a directory marker
            continue
        segments = key.split("/")
        if not _AMBIGUOUS_KEY_PATTERN.search(key):
            suffix_counts = (
                count for count, name in enumerate(segments, 1) if name.endswith(DIRECTORY_UPLOAD_SUFFIXES)
            )
            segments = segments[: next(suffix_counts, None)]
            if any(map(is_ignored_name, segments)):
                continue
        name = "/".join(segments)
        signatures[name] = _build_signature(entries[name]) if name in entries else _EMPTY_SIGNATURE
    return signatures


def _build_signature(info: Mapping[str, Any]) -> FileSignature:
    """Convert fsspec's description of an object. A hash of its ETag replaces the inode, which is 0 without one."""
    etag = next((str(info[key]).strip('"') for key in _ETAG_KEYS if info.get(key)), None)
    modified_at = next((info[key] for key in _MODIFICATION_TIME_KEYS if info.get(key)), 0)
    if isinstance(modified_at, datetime):
        modified_at = modified_at.timestamp()
    # A listing may have fractions of a second that an HTTP header lacks.
    time_ns = int(modified_at) * 10**9 if isinstance(modified_at, int | float) else 0
    etag_hash = int.from_bytes(hashlib.sha256(etag.encode()).digest()[:7]) if etag else 0
    return FileSignature(info.get("size") or 0, time_ns, time_ns, etag_hash)


def open_remote_object(location: RemoteObject) -> tuple[FileSignature, Iterator[bytes]]:
    """Return the signature and the content of an object. Both steps raise ReadError if it is unreadable or changes."""
    if _AMBIGUOUS_KEY_PATTERN.search(location.key):
        cause = "has a key that may resolve to another object, so intake does not download it"
        raise ReadError("missing", "", cause, "Upload it under a name without '..', './', '//' or '?versionId='.")
    try:
        filesystem, root = _open_filesystem(location.inbox_url)
        path = f"{root}/{location.key}"
        info = filesystem.info(path)
    except Exception as error:
        raise _to_read_error(error) from None
    if info["type"] != "file":
        is_zarr = path.endswith(".zarr")
        if is_zarr or info["type"] == "directory":
            raise make_directory_error(is_zarr=is_zarr)
        raise ReadError("missing", "", "is not a regular file")
    signature = _build_signature(info)
    return signature, _download_chunks(filesystem, path, signature)


def _to_read_error(error: Exception) -> ReadError:
    return ReadError("unchecked", "", f"cannot be downloaded: {_describe_error(error)}", "The next run tries it again.")


def _download_chunks(filesystem: Any, path: str, signature: FileSignature) -> Iterator[bytes]:
    remaining_bytes = signature.size
    download_error = None
    try:
        with filesystem.open(path, "rb", cache_type="none") as file:
            while remaining_bytes > 0 and (chunk := file.read(min(remaining_bytes, _DOWNLOAD_CHUNK_BYTES))):
                remaining_bytes -= len(chunk)
                yield chunk
    except Exception as error:  # a change of the object is one possible cause
        download_error = error
    try:
        is_changed = _build_signature(filesystem.info(path)) != signature
    except Exception as error:
        raise _to_read_error(error) from None
    if is_changed:
        raise ReadError("changed", "", "changed while it was being read")
    if download_error or remaining_bytes:
        raise _to_read_error(download_error or EOFError())
