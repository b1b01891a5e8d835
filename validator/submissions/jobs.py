"""The configuration, jobs and results exchanged between the caller, the supervisor and the workers."""

import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from pydantic import ConfigDict

from vecheck.defaults import DEFAULT_SUBSAMPLE, __version__
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import FileSignature
from vecheck.pipeline.arguments import validate_sampling_options
from vecheck.pipeline.validate import build_read_error_report
from vecheck.profiling.stage_comparison.summary import StageSummary
from vecheck.schemas import Contract, FileScore, VecheckError
from vecheck.schemas.base import FrozenModel
from vecheck.schemas.plot_data import PlotData
from vecheck.schemas.scores import GroupRawValues
from vecheck.schemas.scoring import Anchors, Subsample

_MAX_TIMEOUT_SECONDS = 1_000_000


@dataclass(frozen=True)
class RemoteObject:
    """An upload in an inbox at an fsspec URL. `key` is relative to `inbox_url`, and is untrusted text."""

    inbox_url: str
    key: str


@dataclass(frozen=True)
class SubmissionJob:
    """One file to validate, reported as `display_path`. It is skipped if its checksum equals `cached_sha256`."""

    location: Path | RemoteObject
    display_path: str
    cached_sha256: str | None = None


@dataclass(frozen=True)
class GroundTruthConfig:
    """The files and sampling options that accepted uploads are scored with. A cluster needs `checksums` of both."""

    target_path: Path
    reference_path: Path | None
    subsample: Subsample
    seed_count: int
    checksums: dict[Path, str] = field(default_factory=dict)

    def replace_paths(self, convert_path: Callable[[Path], Path]) -> GroundTruthConfig:
        """Return a copy in which `convert_path` has been applied to every path."""
        paths = {name: convert_path(value) for name, value in vars(self).items() if isinstance(value, Path)}
        checksums = {convert_path(path): sha256 for path, sha256 in self.checksums.items()}
        return replace(self, checksums=checksums, **paths)  # type: ignore[arg-type]


@dataclass(frozen=True)
class WorkerLimits:
    """Concurrency and per-file resource limits.

    A truncated file counts as an upload in progress for `upload_wait_seconds` after its last write.
    """

    max_workers: int
    timeout_seconds: float
    memory_megabytes: int
    upload_wait_seconds: float = 0


@dataclass(frozen=True)
class WorkerConfig:
    """Configuration shared by all jobs of a run. `tool_version` is the caller's."""

    contract: Contract
    temp_directory: Path
    worker_limits: WorkerLimits
    ground_truth: GroundTruthConfig | None
    anchors: dict[str, Anchors]
    stage_summaries: tuple[StageSummary, ...]
    compute_sketches: bool = False
    detect_target_leaks: bool = False
    tool_version: str = field(default_factory=lambda: __version__)


@dataclass(frozen=True)
class SupervisorRequest:
    """The first input of a supervisor. With `accepts_more_jobs`, further dicts of jobs by index may follow it."""

    worker_config: WorkerConfig
    jobs: dict[int, SubmissionJob]
    accepts_more_jobs: bool = False


class JobResult(FrozenModel):
    """The result of one job. `report` is None if the file is unchanged.

    `file_signature` is the signature that the file had while it was read. `sketches` and `raw_values` are stored
    outside the receipt. The other fields are copied into the receipt by name.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    sha256: str | None = None
    file_signature: FileSignature | None = None
    content_fingerprint: str | None = None
    report: FileScore | None = None
    evidence: PlotData | None = None
    target_cells: float | None = None
    sketches: bytes | None = None
    raw_values: tuple[GroupRawValues, ...] = ()


class SupervisorMessage(FrozenModel):
    """One line of supervisor output: a job's result, notes about the target, or an error that aborts the run."""

    model_config = JobResult.model_config

    job_index: int | None = None
    notes: tuple[str, ...] = ()
    result: JobResult = JobResult.model_construct()
    error_message: str | None = None


class JobExecutor(Protocol):
    """Runs each job in a worker process that a supervisor forks: on this machine, or on a cluster."""

    def run_jobs(
        self, jobs: Sequence[SubmissionJob], worker_config: WorkerConfig, notes: list[str]
    ) -> Generator[tuple[SubmissionJob, JobResult]]:
        """Yield each job with its result, in completion order, and append new notes about the target to `notes`.

        Raises:
            VecheckError: The ground truth or the executor cannot be used. The results so far are valid.
        """


def validate_worker_options(worker_limits: WorkerLimits, seeds: int | None, subsample: Subsample | None) -> None:
    """Raise VecheckError if the system lacks fork, or an option of `intake` or `check_isolated` is invalid."""
    if not hasattr(os, "fork"):
        raise VecheckError("intake and check_isolated need Linux or macOS. On Windows, run them under WSL.")
    _validate_worker_limits(worker_limits)
    validate_sampling_options(1 if seeds is None else seeds, DEFAULT_SUBSAMPLE if subsample is None else subsample)


def _validate_worker_limits(limits: WorkerLimits) -> None:
    # The comparisons are negated so that NaN is rejected.
    if not limits.max_workers >= 1:
        raise VecheckError(f"`jobs` must be at least 1, got {limits.max_workers}")
    if not 0 < limits.timeout_seconds < _MAX_TIMEOUT_SECONDS:
        raise VecheckError(f"`timeout` must be in (0, {_MAX_TIMEOUT_SECONDS}) seconds, got {limits.timeout_seconds}")
    if not limits.memory_megabytes >= 1:
        raise VecheckError(f"`memory` must be at least 1 MB, got {limits.memory_megabytes}")
    if not limits.upload_wait_seconds >= 0:
        raise VecheckError(f"`wait` must be at least 0 seconds, got {limits.upload_wait_seconds}")


def build_error_result(job: SubmissionJob, contract: Contract, read_error: ReadError) -> JobResult:
    """Build the result of a job whose file could not be read."""
    return JobResult(report=FileScore.from_report(build_read_error_report(read_error, contract, job.display_path)))


def build_unchecked_result(job: SubmissionJob, contract: Contract, reason: str) -> JobResult:
    """Build a result with the verdict `unchecked`. `reason` is displayed to the participant."""
    return build_error_result(job, contract, ReadError("unchecked", "", f"was not checked: {reason}"))
