"""Validation and scoring of one submission, inside its worker process."""

import hashlib
import os
import resource
import stat
import sys
import time
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path

from vecheck.fileio.recognition import HDF5_SIGNATURE
from vecheck.h5ad.read_options import ReadOptions
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import (
    FileSignature,
    make_lock_unsupported_error,
    make_write_locked_error,
    read_file_signature,
    require_file_unchanged,
)
from vecheck.pipeline.duplicates import compute_content_fingerprint
from vecheck.pipeline.sources import ValidatedSource
from vecheck.pipeline.validate import ValidationResult, validate_input
from vecheck.profiling.profile import FileProfile, StorageProfile
from vecheck.rules.engine import run_rules
from vecheck.schemas import Contract, FileScore, Report
from vecheck.scoring.near_duplicates import serialize_sketches
from vecheck.submissions.duplicates import compute_cell_sketches
from vecheck.submissions.jobs import JobResult, RemoteObject, SubmissionJob, WorkerConfig, build_error_result
from vecheck.submissions.store import acquire_file_lock

# Returns the score, and the fraction of the upload's cells that match the target's.
type UploadScorer = Callable[[ValidationResult], tuple[FileScore, float | None]]

_READ_OPTIONS = ReadOptions(thread_count=1)  # concurrent workers already occupy the cores
_TRUNCATION_CODES = {"file-empty", "file-truncated", "file-unfinished"}
_MIN_HDF5_BYTES = 100  # a shorter file ends before the superblock field that declares its length
_COPY_BUFFER_BYTES = 1 << 20


def process_submission(
    job: SubmissionJob, worker_config: WorkerConfig, copy_path: Path, scorer: UploadScorer | None
) -> JobResult:
    """Copy an upload to `copy_path` while hashing it, then validate and score the copy: all read the same bytes."""
    contract = worker_config.contract
    try:
        signature, chunks = _open_upload(job.location)
        # An oversized file is rejected regardless of its content, so a copy would only waste disk space.
        is_oversized = _is_oversized(signature, contract)
        sha256 = _write_and_hash(chunks, Path(os.devnull) if is_oversized else copy_path)
        if sha256 == job.cached_sha256:
            return JobResult(sha256=sha256, file_signature=signature)
        if is_oversized:
            report = run_rules(FileProfile(StorageProfile(signature)), contract, job.display_path).report
            return JobResult(sha256=sha256, file_signature=signature, report=FileScore.from_report(report))
        _limit_memory(worker_config.worker_limits.memory_megabytes)
        return _check_copy(job, worker_config, copy_path, sha256, signature, scorer)
    except ReadError as error:
        return build_error_result(job, contract, error)


def _is_oversized(signature: FileSignature, contract: Contract) -> bool:
    return signature.size > contract.limits.file_bytes and contract.severity.get("file-size", "error") == "error"


def _limit_memory(megabytes: int) -> None:
    """Limit further growth of the address space. The memory of a storage client therefore does not count."""
    if sys.platform == "linux":  # other systems do not enforce RLIMIT_AS
        inherited_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        soft_limit = inherited_bytes + megabytes * 1_000_000
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        if hard_limit >= 0:
            soft_limit = min(soft_limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


def _open_upload(location: Path | RemoteObject) -> tuple[FileSignature, Iterator[bytes]]:
    """Return the signature and the content of an upload. The iterator raises ReadError if the upload changes."""
    if isinstance(location, RemoteObject):
        from vecheck.submissions.remote_inbox import open_remote_object

        return open_remote_object(location)
    file = _open_regular_file(location)
    signature = read_file_signature(location)
    return signature, _read_chunks(file, location, signature)


def _read_chunks(file: BufferedReader, path: Path, signature: FileSignature) -> Iterator[bytes]:
    with file:
        while chunk := file.read(_COPY_BUFFER_BYTES):
            yield chunk
        require_file_unchanged(path, signature)


def _write_and_hash(chunks: Iterator[bytes], path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def _open_regular_file(path: Path) -> BufferedReader:
    try:
        if stat.S_ISLNK(path.lstat().st_mode):
            raise ReadError("missing", "", "is a symbolic link, which intake does not follow")
        inode = read_file_signature(path).inode
        # The flags guard against a symbolic link or a FIFO that replaces the file after the checks above.
        file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
        if os.fstat(file.fileno()).st_ino != inode:
            raise ReadError("changed", "", "changed while it was being opened")
    except OSError as error:
        raise ReadError("missing", "", f"cannot be opened: {error.strerror}") from None
    _acquire_read_lock(file)
    return file


def _acquire_read_lock(file: BufferedReader) -> None:
    try:
        acquire_file_lock(file, shared=True)  # HDF5 writers take this lock exclusively
    except BlockingIOError:
        raise make_write_locked_error() from None
    except OSError:
        raise make_lock_unsupported_error() from None


def _require_upload_complete(report: Report, path: Path, signature: FileSignature, wait_seconds: float) -> None:
    """Raise ReadError if a truncated file was written less than `wait_seconds` ago.

    Tools that preserve the sender's mtime set it last, so an upload in progress has a recent one.
    """
    is_partial_header = signature.size < _MIN_HDF5_BYTES and HDF5_SIGNATURE.startswith(path.read_bytes()[:8])
    is_truncated = report.codes & _TRUNCATION_CODES or is_partial_header
    if is_truncated and time.time() - min(signature.mtime_ns, signature.ctime_ns) / 1e9 < wait_seconds:
        remedy = f"Let the upload finish. If nothing is added for {wait_seconds:g} s, the file is judged as it is."
        raise ReadError("changed", "", "is not whole, and may still be arriving", remedy)


def _check_copy(
    job: SubmissionJob,
    worker_config: WorkerConfig,
    copy_path: Path,
    sha256: str,
    signature: FileSignature,
    scorer: UploadScorer | None,
) -> JobResult:
    validation_result = validate_input(
        copy_path, worker_config.contract, _READ_OPTIONS, job.display_path, worker_config.stage_summaries
    )
    report = validation_result.report
    if not report.accepted:
        _require_upload_complete(report, copy_path, signature, worker_config.worker_limits.upload_wait_seconds)
        return JobResult(
            sha256=sha256, file_signature=signature, report=FileScore.from_report(report), evidence=report.evidence
        )
    fingerprint = compute_content_fingerprint(validation_result)
    sketches = None
    if worker_config.compute_sketches:
        sketches = serialize_sketches(compute_cell_sketches(ValidatedSource(validation_result)))
    file_score, leaked_fraction = scorer(validation_result) if scorer else (FileScore.from_report(report), None)
    return JobResult(
        sha256=sha256,
        file_signature=signature,
        content_fingerprint=fingerprint,
        report=file_score,
        evidence=report.evidence,
        target_cells=leaked_fraction,
        sketches=sketches,
        raw_values=file_score.raw_values,
    )
