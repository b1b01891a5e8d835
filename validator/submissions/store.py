"""Storage in the output directory: receipts, their history, messages, the event log and the run lock."""

import errno
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from pydantic import BaseModel

from vecheck.fileio.outputs import (
    make_directory,
    replace_file_atomically,
    require_safe_output_path,
    write_text_atomically,
)
from vecheck.render.csv import format_csv_rows
from vecheck.schemas import Receipt, Submission, VecheckError
from vecheck.schemas.receipt import INTAKE_SUMMARY_COLUMNS
from vecheck.scoring.near_duplicates import BYTES_PER_SKETCH
from vecheck.submissions.messages import format_participant_message

_MAX_STEM_LENGTH = 200
_LOGGED_RECEIPT_FIELDS = {"sha256", "received_at", "contract_sha256", "scoring_sha256", "tool_version"}
_SHA256_PATTERN = "[0-9a-f]{64}"


def format_timestamp(epoch_seconds: float) -> str:
    """Format a time as fixed-width ISO 8601 in UTC, so that lexicographic order is chronological order."""
    return datetime.fromtimestamp(epoch_seconds, UTC).isoformat(timespec="microseconds")


def acquire_file_lock(file: IO[Any], *, shared: bool) -> None:
    """Lock `file` as HDF5 does, honouring HDF5_USE_FILE_LOCKING.

    A shared lock raises BlockingIOError immediately if a writer has locked the file. An exclusive lock blocks.
    """
    import fcntl  # absent on Windows, where this module must import for validate_worker_options to report that

    setting = os.environ.get("HDF5_USE_FILE_LOCKING")
    is_disabled = setting in ("FALSE", "0")
    is_required = setting in ("TRUE", "1")
    if is_disabled and shared:
        return
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB if shared else fcntl.LOCK_EX)
    except OSError as error:
        if not (is_disabled or (error.errno == errno.ENOSYS and not is_required)):
            raise


class ReceiptStore:
    """The layout of an output directory, with the operations that read and write it.

    Plot data accounts for most of a receipt's memory, so it is loaded only if `keep_plot_data` is true.
    """

    def __init__(self, directory: Path, *, keep_plot_data: bool) -> None:
        self.directory = directory
        self.keep_plot_data = keep_plot_data
        self.temp_directory = directory / ".scratch"
        self.receipts_directory = directory / "receipts"
        self.history_directory = directory / "history"
        self.contracts_directory = directory / "contracts"
        self.state_directory = directory / ".state"
        self.sketch_directory = self.state_directory / "sketches"
        self.raw_values_directory = self.state_directory / "metrics"
        self.summary_path = directory / "summary.csv"
        self.settings_path = directory / "intake.json"
        self.event_log_path = directory / "events.jsonl"
        self.arrivals_path = self.state_directory / "arrivals.json"
        self.similarity_cache_path = self.state_directory / "comparisons.json"
        self._lock_path = directory / ".lock"

    @property
    def managed_directories(self) -> tuple[Path, ...]:
        """The subdirectories that a run writes to."""
        return (
            self.temp_directory,
            self.receipts_directory,
            self.history_directory,
            self.contracts_directory,
            self.state_directory,
        )

    @property
    def is_initialized(self) -> bool:
        """Whether a run has already used the directory."""
        return self._lock_path.is_file() and self.receipts_directory.is_dir()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Block until no other run has the directory locked, then provide an empty `temp_directory`.

        The operating system releases the lock of a killed run. Its temporary files are deleted here.
        """
        make_directory(self.receipts_directory)
        with self._lock_path.open("a") as lock_file:
            try:
                acquire_file_lock(lock_file, shared=False)
            except OSError as error:
                raise VecheckError(
                    f"Cannot lock {self.directory}: {error.strerror}. Choose a directory on a local disk, or set "
                    "HDF5_USE_FILE_LOCKING=FALSE and never start concurrent runs."
                ) from None
            shutil.rmtree(self.temp_directory, ignore_errors=True)
            make_directory(self.temp_directory)
            make_directory(self.sketch_directory)
            make_directory(self.raw_values_directory)
            try:
                yield
            finally:
                shutil.rmtree(self.temp_directory, ignore_errors=True)

    def reject_unmanaged_files(self, *, force: bool) -> None:
        """Raise VecheckError if a directory that no run has used contains user files at paths that a run writes."""
        if self.directory.is_dir():
            require_safe_output_path(self.summary_path, "summary", force=force)
        if force or self._lock_path.exists() or any(self._iter_receipts(self.receipts_directory)):
            return
        directories = (self.temp_directory, self.receipts_directory, self.state_directory)
        conflicts = [path for path in directories if path.is_dir() and any(path.iterdir())]
        conflicts += [path for path in (self.settings_path, self.event_log_path) if path.exists()]
        if conflicts:
            raise VecheckError(
                f"{conflicts[0]} was not written by vecheck. Choose another `output`, or pass `force=True`."
            )

    def get_relative_receipt_path(self, upload_path: str) -> Path:
        """Map a path relative to the inbox to a unique receipt path relative to `directory`."""
        stem = quote(os.fsencode(upload_path), safe=" ")
        if len(stem) > _MAX_STEM_LENGTH:
            stem = f"{stem[: _MAX_STEM_LENGTH - 16]}~{hashlib.sha256(stem.encode()).hexdigest()[:16]}"
        return Path(self.receipts_directory.name, f"{stem}.json")

    def read_receipts(self) -> dict[Path, Receipt]:
        """Read all parsable receipts, including superseded ones, keyed by path relative to `directory`."""
        entries = (*self._iter_receipts(self.history_directory), *self._iter_receipts(self.receipts_directory))
        return {path.relative_to(self.directory): receipt for path, receipt in entries}

    def _iter_receipts(self, directory: Path) -> Iterator[tuple[Path, Receipt]]:
        drop_plot_data = directory == self.history_directory or not self.keep_plot_data
        for path in directory.glob("*.json"):
            try:
                yield path, _read_receipt(path, drop_plot_data=drop_plot_data)
            except FileNotFoundError, ValueError, RecursionError:
                continue

    def archive_receipt(self, path: Path) -> Path:
        """Move a receipt file unmodified into the history, and return its new path relative to `directory`."""
        make_directory(self.history_directory)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        return path.replace(self.history_directory / f"{path.stem}.{digest}.json").relative_to(self.directory)

    def read_complete_receipt(self, receipt_path: Path) -> Receipt:
        """Read the receipt at the relative `receipt_path` with its plot data."""
        return _read_receipt(self.directory / receipt_path, drop_plot_data=False)

    def write_receipt(
        self, receipt_path: Path, receipt: Receipt, previous_receipt: Receipt | None, *, show_score: bool
    ) -> Path | None:
        """Write a receipt and its message, and return the relative path of the archived predecessor, if any.

        A previous receipt that is `unchecked` and has no extra keys is deleted instead of archived. If `receipt_path`
        is in the history, the receipt is added there too, without a message.
        """
        path = self.directory / receipt_path
        if path.parent == self.history_directory:
            digest = hashlib.sha256(receipt.model_dump_json().encode()).hexdigest()[:12]
            self.write_model(path.with_name(f"{path.name.rsplit('.', 2)[0]}.{digest}.json"), receipt)
            return receipt_path
        archived_path = None
        # Remove the old receipt first and write the new one last: at any kill point, a receipt matches its message.
        if previous_receipt and previous_receipt.report.verdict == "unchecked" and not previous_receipt.model_extra:
            path.unlink()
        elif path.exists():
            archived_path = self.archive_receipt(path)
        self._write_message(path.with_suffix(".txt"), receipt, show_score=show_score)
        self.write_model(path, receipt)
        return archived_path

    def refresh_message(self, receipt_path: Path, receipt: Receipt, *, show_score: bool) -> None:
        """Rewrite the message of `receipt` if it is missing, or is unedited and follows another `show_score`."""
        path = (self.directory / receipt_path).with_suffix(".txt")
        if not path.exists() or (
            receipt.report.total is not None
            and path.read_bytes() == format_participant_message(receipt.report, show_score=not show_score).encode()
        ):
            self._write_message(path, receipt, show_score=show_score)
            self.log_event("message", path=receipt.report.path)

    def _write_message(self, path: Path, receipt: Receipt, *, show_score: bool) -> None:
        message = format_participant_message(receipt.report, show_score=show_score)
        write_text_atomically(path, message, self.temp_directory)

    def write_model(self, path: Path, model: BaseModel, indent: int | None = 1) -> None:
        """Write `model` to `path` as JSON, atomically."""
        write_text_atomically(path, model.model_dump_json(indent=indent) + "\n", self.temp_directory)

    def write_summary(self, submissions: list[Submission]) -> None:
        """Write summary.csv, with a row for each of `submissions`."""
        rows = [submission.to_summary_row() for submission in submissions]
        columns = dict.fromkeys([*INTAKE_SUMMARY_COLUMNS, *(column for row in rows for column in row)])
        write_text_atomically(self.summary_path, format_csv_rows(list(columns), rows), self.temp_directory)

    def write_sketches(self, fingerprint: str, sketches: bytes) -> None:
        """Store the serialized cell sketches of a content fingerprint, atomically."""
        if re.fullmatch(_SHA256_PATTERN, fingerprint):
            with replace_file_atomically(self.sketch_directory / fingerprint, self.temp_directory) as temp_path:
                temp_path.write_bytes(sketches)

    def has_sketches(self, fingerprint: str) -> bool:
        """Return whether at least one cell sketch is stored for a content fingerprint."""
        path = self.sketch_directory / fingerprint
        is_sha256 = bool(re.fullmatch(_SHA256_PATTERN, fingerprint))
        return is_sha256 and path.exists() and path.stat().st_size >= BYTES_PER_SKETCH

    def log_receipt(self, receipt: Receipt, reason: str | None, superseded_path: Path | None) -> None:
        """Append the event for a new receipt to the event log."""
        self.log_event(
            "checked",
            path=receipt.report.path,
            reason=reason,
            verdict=receipt.report.verdict,
            total=receipt.report.total,
            **receipt.model_dump(include=_LOGGED_RECEIPT_FIELDS),
            supersedes=superseded_path and superseded_path.as_posix(),
        )

    def log_event(self, event: str, **details: object) -> None:
        """Append one timestamped JSON line to the event log."""
        line = json.dumps({"time": format_timestamp(time.time()), "event": event, **details}).encode() + b"\n"
        with self.event_log_path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_terminated = file.read(1) in (b"", b"\n")  # a full disk may have truncated the last line
            file.write(line if is_terminated else b"\n" + line)


def _read_receipt(path: Path, *, drop_plot_data: bool) -> Receipt:
    fields = json.loads(path.read_bytes())
    if isinstance(fields, dict):
        if fields.get("schema_version", 1) != 1:
            raise VecheckError(f"{path} was written by a later vecheck. Upgrade, or choose another `output`.")
        if drop_plot_data:
            fields["evidence"] = None
    return Receipt.model_validate(fields)
