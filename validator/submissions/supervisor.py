"""A process that imports and precomputes everything once, then forks a resource-limited worker for each job.

The caller does not fork the workers itself, because forking is unsafe in a multithreaded process such as a web server.
The supervisor reads a request and any further jobs from stdin, and terminates with its workers when that pipe closes.
"""

import gc
import math
import os
import resource
import signal
import sys
import time
from collections import deque
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

from pydantic import ValidationError

from vecheck.defaults import __version__
from vecheck.pipeline.arguments import format_path
from vecheck.pipeline.private_findings import (
    build_inactive_severity_notes,
    list_configured_stage_codes,
    list_configured_target_codes,
    merge_private_findings,
)
from vecheck.pipeline.validate import ValidationResult, revalidate_against_stages
from vecheck.plugin_loader import PluginMetricError
from vecheck.rules import list_rules
from vecheck.schemas import FileScore, VecheckError
from vecheck.schemas.base import FrozenModel
from vecheck.submissions.jobs import (
    JobResult,
    RemoteObject,
    SubmissionJob,
    SupervisorMessage,
    SupervisorRequest,
    WorkerConfig,
    WorkerLimits,
    build_unchecked_result,
)
from vecheck.submissions.worker import UploadScorer, process_submission

_STDIN_FD = 0
_PIPE_READ_BYTES = 1 << 20
_MAX_JOBS_WITHOUT_PRELOAD = 4  # for so few jobs, preloading costs more than it saves


@dataclass
class _WorkerProcess:
    job_index: int
    job: SubmissionJob
    pid: int
    copy_path: Path
    deadline: float
    output: bytearray = field(default_factory=bytearray)


def _send_message(message: SupervisorMessage) -> None:
    assert sys.__stdout__
    sys.__stdout__.buffer.write(message.model_dump_json().encode() + b"\n")
    sys.__stdout__.buffer.flush()


def _build_scorer(worker_config: WorkerConfig) -> UploadScorer | None:
    config = worker_config.ground_truth
    if config is None:
        return None

    # A run that only validates must not load the scoring code.
    from vecheck.pipeline.hosting import prepare_hosted_ground_truth
    from vecheck.pipeline.plugin_scoring import build_metric_failure_report
    from vecheck.pipeline.private_checks import add_target_leak_finding, summarize_reference

    contract = worker_config.contract
    ground_truth, _, reference = prepare_hosted_ground_truth(
        config.target_path,
        config.reference_path,
        contract,
        config.seed_count,
        config.subsample,
        anchors=worker_config.anchors,
        leak_detection="precise" if worker_config.detect_target_leaks else None,
    )
    # An upload gets findings from the reference and the target only if the contract sets their severity.
    reference_summaries = summarize_reference(reference) if reference and list_configured_stage_codes(contract) else []
    reference_summaries = [  # the directory differs between the machines of a cluster
        replace(summary, name=format_path(Path(summary.name).name)) for summary in reference_summaries
    ]
    has_stage = bool(reference_summaries or worker_config.stage_summaries)
    severity_notes = build_inactive_severity_notes(contract, has_target=True, has_stage=has_stage)
    _send_message(SupervisorMessage(notes=(*ground_truth.notes, *severity_notes)))

    def score_upload(validation_result: ValidationResult) -> tuple[FileScore, float | None]:
        prediction = ground_truth.load_prediction(validation_result)
        try:
            file_score = ground_truth.score_prediction(validation_result, prediction, include_noise=True)
        except PluginMetricError as error:
            return FileScore.from_report(build_metric_failure_report(validation_result, error)), None
        leaked_fraction = ground_truth.estimate_leaked_fraction(prediction)
        compared_result = revalidate_against_stages(validation_result, reference_summaries)
        if list_configured_target_codes(contract):
            compared_result = add_target_leak_finding(compared_result, leaked_fraction)
        return merge_private_findings(file_score, validation_result.report, compared_result.report), leaked_fraction

    return score_upload


def _preload_worker_state(worker_config: WorkerConfig) -> None:
    """Run the lazy imports and model builds before forking. Per worker, they are a third of a small file's check."""
    if worker_config.stage_summaries:
        import_module("vecheck.profiling.change")
        import_module("vecheck.profiling.comparison_plot_data")
    if worker_config.ground_truth:
        import_module("scipy.sparse")
    if worker_config.contract.plugins:
        import_module("pandas")
    pending_models = [FrozenModel]
    while pending_models:
        model = pending_models.pop()
        model.model_rebuild()
        pending_models += model.__subclasses__()
    gc.freeze()  # garbage collection in a worker would trigger copy-on-write of every shared page


def _apply_resource_limits(limits: WorkerLimits) -> None:
    """Apply all limits except that on memory, which `process_submission` applies once it has copied the upload."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(math.ceil(limits.timeout_seconds) + 5)  # in case the supervisor is killed before the deadline


def _redirect_streams_to_null() -> None:
    null_fd = os.open(os.devnull, os.O_RDWR)
    for stream_fd in (0, 1, 2):
        os.dup2(null_fd, stream_fd)


def _run_worker(
    job: SubmissionJob, worker_config: WorkerConfig, copy_path: Path, scorer: UploadScorer | None, write_fd: int
) -> NoReturn:
    """Process `job` in a forked child, write the result to `write_fd` as JSON, and exit."""
    try:
        _redirect_streams_to_null()
        try:
            _apply_resource_limits(worker_config.worker_limits)
            result = process_submission(job, worker_config, copy_path, scorer)
        except MemoryError:
            reason = f"it needed more than {worker_config.worker_limits.memory_megabytes:,} MB of memory"
            result = build_unchecked_result(job, worker_config.contract, reason)
        except Exception as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            result = build_unchecked_result(job, worker_config.contract, reason)
        with os.fdopen(write_fd, "w", encoding="utf-8") as pipe:
            # HDF5's error messages may contain the server path of the copy.
            pipe.write(result.model_dump_json().replace(str(copy_path), "the file"))
    finally:
        os._exit(0)


def _start_worker(
    job_index: int, job: SubmissionJob, worker_config: WorkerConfig, scorer: UploadScorer | None
) -> tuple[int, _WorkerProcess]:
    """Fork a worker, and return it with the read end of its result pipe."""
    if isinstance(job.location, RemoteObject):
        from vecheck.submissions.remote_inbox import import_filesystem

        import_filesystem(job.location.inbox_url)
    read_fd, write_fd = os.pipe()
    copy_path = worker_config.temp_directory / f"{os.getpid()}-{job_index}.h5ad"
    pid = os.fork()
    if pid == 0:
        _run_worker(job, worker_config, copy_path, scorer, write_fd)
    os.close(write_fd)
    deadline = time.monotonic() + worker_config.worker_limits.timeout_seconds
    return read_fd, _WorkerProcess(job_index, job, pid, copy_path, deadline)


def _reap_worker(worker: _WorkerProcess, worker_config: WorkerConfig, *, timed_out: bool) -> JobResult:
    """Wait for a worker to exit, killing it first if `timed_out`, then delete its copy and return its result."""
    if timed_out:
        os.kill(worker.pid, signal.SIGKILL)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
    worker.copy_path.unlink(missing_ok=True)
    if timed_out:
        reason = f"it ran past the time limit of {worker_config.worker_limits.timeout_seconds:g} s"
    elif exit_code < 0:
        reason = f"its worker crashed or was killed ({signal.strsignal(-exit_code)})"
    else:
        try:
            return JobResult.model_validate_json(worker.output)
        except ValidationError:
            reason = "its worker ended without an answer, perhaps for lack of memory"
    return build_unchecked_result(worker.job, worker_config.contract, reason)


def _poll_workers(
    workers: dict[int, _WorkerProcess], ready_fds: Container[object], worker_config: WorkerConfig
) -> None:
    """Read from the ready pipes, then remove and report each worker that reached end of file or its deadline."""
    for read_fd, worker in list(workers.items()):
        chunk = os.read(read_fd, _PIPE_READ_BYTES) if read_fd in ready_fds else None
        worker.output += chunk or b""
        timed_out = chunk is None and time.monotonic() >= worker.deadline
        if chunk == b"" or timed_out:
            os.close(read_fd)
            del workers[read_fd]
            result = _reap_worker(worker, worker_config, timed_out=timed_out)
            _send_message(SupervisorMessage(job_index=worker.job_index, result=result))


def supervise_jobs(connection: Connection) -> None:
    """Run the jobs from `connection` in forked workers, and write one SupervisorMessage per result to stdout."""
    request: SupervisorRequest = connection.recv()
    worker_config = request.worker_config
    if worker_config.tool_version != __version__:
        raise VecheckError(
            f"vecheck {__version__} was installed while version {worker_config.tool_version} was running. "
            "Restart the program, and any Dask workers."
        )
    list_rules(worker_config.contract)  # loads the plug-ins once, outside the workers' limits
    scorer = _build_scorer(worker_config)
    if request.accepts_more_jobs or len(request.jobs) > _MAX_JOBS_WITHOUT_PRELOAD:
        _preload_worker_state(worker_config)
    pending_jobs = deque(request.jobs.items())
    workers: dict[int, _WorkerProcess] = {}
    try:
        while pending_jobs or workers or request.accepts_more_jobs:
            while pending_jobs and len(workers) < worker_config.worker_limits.max_workers:
                read_fd, worker = _start_worker(*pending_jobs.popleft(), worker_config, scorer)
                workers[read_fd] = worker
            timeout = min((max(0, worker.deadline - time.monotonic()) for worker in workers.values()), default=None)
            ready_fds = wait([_STDIN_FD, *workers], timeout)
            if _STDIN_FD in ready_fds:
                pending_jobs += connection.recv().items()  # raises EOFError if the caller has exited
            _poll_workers(workers, ready_fds, worker_config)
    finally:
        for worker in workers.values():
            _reap_worker(worker, worker_config, timed_out=True)


def main() -> NoReturn:
    """Supervise the jobs from stdin, and exit the process."""
    sys.stdout = sys.stderr  # what a plug-in prints must not mix with the messages
    try:
        supervise_jobs(Connection(os.dup(_STDIN_FD), writable=False))
    except VecheckError as error:
        _send_message(SupervisorMessage(error_message=str(error)))
    except BrokenPipeError, EOFError:
        pass  # the caller has exited
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(0)  # the caller waits for the exit, and finalization would add a quarter to a short run


if __name__ == "__main__":
    main()
