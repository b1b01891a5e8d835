"""Listing of the uploads in an inbox, and tracking of their arrival times.

An arrival time is when intake first observed a file's current version. The mtime is not used, as a sender can set it.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pydantic import RootModel

from vecheck.hdf5.files import FileSignature
from vecheck.schemas import VecheckError
from vecheck.schemas.base import FrozenModel
from vecheck.submissions.addresses import reject_credentials, require_package
from vecheck.submissions.jobs import RemoteObject
from vecheck.submissions.store import ReceiptStore, format_timestamp

DIRECTORY_UPLOAD_SUFFIXES = (".h5ad", ".zarr")  # a directory with such a name is one upload
# Suffixes that browsers, FTP clients and download tools use until a transfer completes.
_PARTIAL_UPLOAD_SUFFIXES = (
    ".part", ".partial", ".filepart", ".crdownload", ".download", ".opdownload", ".aria2", ".tmp", ".temp",
    ".uploading", "~",
)  # fmt: skip
_URL_PATTERN = re.compile(r"(?P<protocol>[\w+.:-]+)://")
_DESKTOP_METADATA_NAMES = ("thumbs.db", "desktop.ini", "__macosx")
# Within one tick of the file system's clock, a write may leave the file signature unchanged.
_TIMESTAMP_GRANULARITY_SECONDS = 2.0


class Inbox(Protocol):
    """A source of uploads. It is picklable, and contains no credentials."""

    def list_uploads(self) -> dict[str, FileSignature]:
        """Map the name of each upload, which is its path relative to the inbox, to its signature."""

    def locate_upload(self, name: str) -> Path | RemoteObject:
        """Return the location from which a worker reads the upload `name`."""

    def is_signature_reliable(self, signature: FileSignature, listed_at: float) -> bool:
        """Return whether any write after the time `listed_at` must change `signature`."""


@dataclass(frozen=True)
class LocalInbox:
    """An `Inbox` in the absolute `directory`, without the resolved `output_directory`."""

    directory: Path
    output_directory: Path

    def list_uploads(self) -> dict[str, FileSignature]:
        """Map the relative path of each upload to its signature."""
        return {str(path): signature for path, signature in _iter_files(self.directory, self.output_directory)}

    def locate_upload(self, name: str) -> Path:
        """Return the absolute path of the upload `name`."""
        return self.directory / name

    def is_signature_reliable(self, signature: FileSignature, listed_at: float) -> bool:
        """Return whether the file system's clock had advanced since the last write."""
        return signature.ctime_ns / 1e9 < listed_at - _TIMESTAMP_GRANULARITY_SECONDS


def open_inbox(
    location: str, receipt_store: ReceiptStore, config_paths: list[Path], ground_truth_paths: list[Path]
) -> Inbox:
    """Return the inbox at `location`, which is a directory or an fsspec URL. A URL is not contacted yet."""
    url_match = _URL_PATTERN.match(location)
    if url_match and url_match["protocol"] not in ("file", "local"):
        reject_credentials(location, "The URL of the inbox")
        if "::" in url_match["protocol"] or location.count("://") > 1:
            raise VecheckError("The inbox is a chained URL, whose cache could hide a change. Pass the storage's URL.")
        require_package("fsspec", "An inbox at a URL")
        from vecheck.submissions.remote_inbox import RemoteInbox

        return RemoteInbox(location)
    directory = Path(location[url_match.end() :] if url_match else location)
    _validate_local_paths(directory, receipt_store, config_paths, ground_truth_paths)
    return LocalInbox(directory.absolute(), receipt_store.directory.resolve())


def is_url(location: str) -> bool:
    """Return whether `location` begins with a protocol."""
    return bool(_URL_PATTERN.match(location))


def _validate_local_paths(
    inbox: Path, receipt_store: ReceiptStore, config_paths: list[Path], ground_truth_paths: list[Path]
) -> None:
    """Raise VecheckError if the run would write into `inbox`, or read its configuration or ground truth from it."""
    if not inbox.is_dir():
        raise VecheckError(f"The inbox {inbox} is not a directory. Pass the directory that contains the submissions.")
    _validate_output_directory(inbox, receipt_store)
    resolved_inbox = inbox.resolve()
    for path in config_paths:
        if path.name == "pyproject.toml" and path.resolve().is_relative_to(resolved_inbox):
            raise VecheckError(
                f"{path} is inside the inbox, so a sender may have written it. Run from another directory."
            )
    for path in ground_truth_paths:
        if path.resolve().is_relative_to(resolved_inbox):
            raise VecheckError(f"{path} is inside the inbox, where it would be ranked as an upload. Move it elsewhere.")


def _validate_output_directory(inbox: Path, receipt_store: ReceiptStore) -> None:
    resolved_inbox = inbox.resolve()
    if resolved_inbox == receipt_store.directory.resolve() or any(
        resolved_inbox.is_relative_to(directory.resolve()) for directory in receipt_store.managed_directories
    ):
        raise VecheckError(f"`output` {receipt_store.directory} would write into the inbox. Choose another directory.")
    # Checked only before the first run, so that a sender cannot block later runs by uploading files with these names.
    if not receipt_store.is_initialized and ReceiptStore(inbox, keep_plot_data=False).is_initialized:
        raise VecheckError(f"{inbox} is the output directory of an earlier run, not an inbox. Pass it as `output`.")


def is_ignored_name(name: str) -> bool:
    """Match partial uploads and desktop metadata. rsync uploads to a hidden name, which does not end in .h5ad."""
    name = name.casefold()
    is_hidden = name.startswith("._") or (name.startswith(".") and not name.endswith(".h5ad"))
    return is_hidden or name.endswith(_PARTIAL_UPLOAD_SUFFIXES) or name in _DESKTOP_METADATA_NAMES


def _is_traversable(entry: os.DirEntry[str]) -> bool:
    path = Path(entry.path)
    is_directory = entry.is_dir(follow_symlinks=False)
    return is_directory and path.suffix not in DIRECTORY_UPLOAD_SUFFIXES and os.access(path, os.R_OK)


def _iter_files(inbox: Path, output_directory: Path) -> Iterator[tuple[Path, FileSignature]]:
    """Yield each upload's path relative to `inbox` and its signature, skipping the resolved `output_directory`."""
    pending_directories = [inbox]
    while pending_directories:
        for entry in list(os.scandir(pending_directories.pop())):
            path = Path(entry.path)
            if is_ignored_name(entry.name):
                continue
            if not _is_traversable(entry):
                with suppress(FileNotFoundError):
                    yield path.relative_to(inbox), FileSignature.from_stat(entry.stat(follow_symlinks=False))
            elif path.resolve() != output_directory:
                pending_directories.append(path)


class ArrivalRecord(FrozenModel):
    """The arrival time of one version of a file. The field names are keys of arrivals.json.

    While the file's signature equals `stamp`, its checksum is `sha256`, which is null until that is guaranteed.
    """

    stamp: FileSignature
    time: str
    sha256: str | None = None


class ArrivalIndex(RootModel[dict[str, ArrivalRecord]]):
    """Arrival records, keyed by the relative path of each file's receipt."""


def read_arrivals(path: Path) -> dict[str, ArrivalRecord]:
    """Read the arrival index. A missing or corrupted one counts as empty, since receipts also store the times."""
    with suppress(FileNotFoundError, ValueError):
        return ArrivalIndex.model_validate_json(path.read_bytes()).root
    return {}


def update_arrivals(
    file_signatures: Mapping[str, FileSignature], previous_arrivals: Mapping[str, ArrivalRecord]
) -> dict[str, ArrivalRecord]:
    """Return a record for each file, in arrival order. Files that are new in the same run are ordered by ctime."""
    arrivals = {
        key: previous_arrivals[key]
        for key, signature in file_signatures.items()
        if key in previous_arrivals and previous_arrivals[key].stamp == signature
    }
    new_keys = sorted(file_signatures.keys() - arrivals.keys(), key=lambda key: (file_signatures[key].ctime_ns, key))
    for microseconds, key in enumerate(new_keys, time.time_ns() // 1000):
        arrivals[key] = ArrivalRecord(stamp=file_signatures[key], time=format_timestamp(microseconds / 1e6))
    return dict(sorted(arrivals.items(), key=lambda item: item[1].time))
