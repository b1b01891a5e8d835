"""The caller's side of process isolation: starting the supervisor and collecting its results."""

import filecmp
import os
import signal
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe
from pathlib import Path
from subprocess import PIPE, Popen
from typing import TextIO

from vecheck.config.tables import to_published_file_name
from vecheck.pipeline.arguments import format_path
from vecheck.pipeline.stage_summaries import load_stage_summary
from vecheck.schemas import Contract, VecheckError
from vecheck.submissions.jobs import (
    GroundTruthConfig,
    JobResult,
    SubmissionJob,
    SupervisorMessage,
    SupervisorRequest,
    WorkerConfig,
    WorkerLimits,
    build_unchecked_result,
)
from vecheck.submissions.settings import get_custom_anchors

# Each is set to 1: concurrent workers already occupy the cores, and Accelerate's threads on macOS are not fork-safe.
_THREAD_COUNT_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_MAX_ATTEMPTS_WITHOUT_RESULT = 2


def build_worker_config(
    contract: Contract,
    temp_directory: Path,
    worker_limits: WorkerLimits,
    ground_truth: GroundTruthConfig | None,
    stage_paths: Sequence[Path],
) -> WorkerConfig:
    """Build the configuration of a run, without server paths in the names that findings display to participants."""
    stage_summaries = tuple(
        replace(load_stage_summary(path, contract, lambda: None), name=format_path(path.name)) for path in stage_paths
    )
    if ground_truth:
        _reject_target_as_stage(ground_truth.target_path, stage_paths)
    contract = _strip_contract_directory(contract)
    anchors = get_custom_anchors(contract) if ground_truth else {}
    return WorkerConfig(contract, temp_directory, worker_limits, ground_truth, anchors, stage_summaries)


def _reject_target_as_stage(target_path: Path, stage_paths: Sequence[Path]) -> None:
    if target_path.is_file() and any(filecmp.cmp(path, target_path, shallow=False) for path in stage_paths):
        raise VecheckError(
            "`against` names the target, which participant messages would then describe. Pass only released stages."
        )


def _strip_contract_directory(contract: Contract) -> Contract:
    if contract.load_specifier and not contract.file:  # built in
        return contract
    file_name = contract.file and Path(contract.file).name
    return contract.model_copy(update={"load_specifier": to_published_file_name(contract.name), "file": file_name})


@dataclass(frozen=True)
class LocalExecutor:
    """A `JobExecutor` on this machine. `stderr` receives the supervisor's output, such as what a plug-in prints."""

    stderr: TextIO | None = None

    def run_jobs(
        self, jobs: Sequence[SubmissionJob], worker_config: WorkerConfig, notes: list[str]
    ) -> Generator[tuple[SubmissionJob, JobResult]]:
        """Run `jobs` as `JobExecutor` specifies. If there are none, only validate the ground truth.

        A supervisor that dies is restarted for as long as restarts produce results.
        """
        pending_jobs = dict(enumerate(jobs))
        attempts_without_result = 0
        while attempts_without_result < _MAX_ATTEMPTS_WITHOUT_RESULT:
            attempts_without_result += 1
            with closing(SupervisorProcess(SupervisorRequest(worker_config, pending_jobs), self.stderr)) as supervisor:
                for message in supervisor.iter_messages():
                    if message.error_message:
                        raise VecheckError(message.error_message)
                    notes += [note for note in message.notes if note not in notes]
                    if message.job_index is not None:
                        attempts_without_result = 0
                        yield pending_jobs.pop(message.job_index), message.result
            if not pending_jobs:
                return
        reason = "the process that runs the workers keeps failing"
        for job in pending_jobs.values():
            yield job, build_unchecked_result(job, worker_config.contract, reason)


def _build_python_path() -> str:
    """Join sys.path, omitting the working directory, which may contain uploads, unless vecheck is imported from it."""
    excluded_paths = {Path.cwd()} - {Path(__file__).parents[2].resolve()}
    paths = (Path(entry).resolve() for entry in sys.path)
    return os.pathsep.join(str(path) for path in paths if path not in excluded_paths)


class SupervisorProcess:
    """A running supervisor. One thread may read its messages while another sends jobs or closes it."""

    def __init__(self, request: SupervisorRequest, stderr: TextIO | None = None) -> None:
        command = [sys.executable, "-P", "-m", "vecheck.submissions.supervisor"]
        environment = os.environ | dict.fromkeys(_THREAD_COUNT_VARIABLES, "1") | {"PYTHONPATH": _build_python_path()}
        environment["PYDANTIC_DISABLE_PLUGINS"] = "1"  # their discovery reads the metadata of every installed package
        reader, self._writer = Pipe(duplex=False)
        with reader:
            self._process = Popen(
                command,
                stdin=reader.fileno(),
                stdout=PIPE,
                stderr=stderr,
                env=environment,
                start_new_session=True,
            )
        try:
            self._send_input(request)
        except BaseException:
            self.close()
            raise

    def send_jobs(self, jobs: dict[int, SubmissionJob]) -> None:
        """Queue more jobs, keyed by job index. The request must have set `accepts_more_jobs`."""
        self._send_input(jobs)

    def iter_messages(self) -> Iterator[SupervisorMessage]:
        """Yield the supervisor's messages until it exits."""
        assert self._process.stdout
        with self._process.stdout as lines:
            yield from (SupervisorMessage.model_validate_json(line) for line in lines if line.endswith(b"\n"))

    def close(self) -> None:
        """Kill the supervisor and its workers, unless that was already done."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._writer.close()

    def _send_input(self, value: object) -> None:
        with suppress(BrokenPipeError):  # the end of `iter_messages` reports a supervisor that has exited
            self._writer.send(value)
