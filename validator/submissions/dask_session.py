"""The part of a cluster run that executes on a Dask worker: one session for each run, around one supervisor.

A Dask worker has threads, so it must not fork, and it shares its memory among its tasks. Each task therefore passes its
job to the session's supervisor, which has prepared the ground truth once and enforces the limits as in a local run.

The functions that the client calls return an expected error instead of raising it, because Dask logs the arguments of
a failed call, and those may be bytes of the target.
"""

import asyncio
import itertools
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vecheck.fileio.recognition import compute_file_sha256
from vecheck.schemas import VecheckError
from vecheck.submissions.inbox import Inbox
from vecheck.submissions.isolation import SupervisorProcess
from vecheck.submissions.jobs import SubmissionJob, SupervisorMessage, SupervisorRequest, WorkerConfig

# A killed client cannot close its session. A live client reopens one that has expired.
_IDLE_TIMEOUT_SECONDS = 600.0
_IDLE_CHECK_INTERVAL_SECONDS = 30.0

_sessions: dict[str, WorkerSession] = {}  # by run ID


class WorkerSession:
    """The files and the supervisor of one run on one Dask worker. It is thread-safe."""

    def __init__(self, run_id: str, parent_directory: str) -> None:
        self._run_id = run_id
        self._directory = Path(tempfile.mkdtemp(prefix="vecheck-", dir=parent_directory))
        self._copy_paths: dict[Path, Path] = {}  # by the client's path
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._supervisor: SupervisorProcess | None = None
        self._job_indices = itertools.count()
        self._pending_results: dict[int, Future[SupervisorMessage | None]] = {}
        self._notes: tuple[str, ...] = ()
        self._error: SupervisorMessage | None = None
        self._last_used_at = time.monotonic()
        threading.Thread(target=self._close_when_idle, daemon=True).start()

    @property
    def is_started(self) -> bool:
        """Whether `start_supervisor` has succeeded."""
        return self._supervisor is not None

    def append_chunk(self, client_path: Path, chunk: bytes) -> None:
        """Append `chunk` to this worker's copy of `client_path`. The copy has the same base name."""
        self._last_used_at = time.monotonic()
        path = self._copy_paths.setdefault(client_path, self._directory / str(len(self._copy_paths)) / client_path.name)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)

    def start_supervisor(self, worker_config: WorkerConfig) -> None:
        """Start the supervisor on this worker's files. It prepares the ground truth in the background."""
        if ground_truth := worker_config.ground_truth:
            for client_path, path in self._copy_paths.items():
                if compute_file_sha256(path) != ground_truth.checksums[client_path]:
                    raise VecheckError(f"{client_path} has changed since the run began. Run again.")
            ground_truth = ground_truth.replace_paths(lambda path: self._copy_paths.get(path, path))
        worker_config = replace(worker_config, temp_directory=self._directory, ground_truth=ground_truth)
        with self._lock:
            if not self._closed.is_set():
                self._supervisor = SupervisorProcess(SupervisorRequest(worker_config, {}, accepts_more_jobs=True))
                threading.Thread(target=self._dispatch_messages, args=[self._supervisor], daemon=True).start()

    def run_job(self, job: SubmissionJob) -> SupervisorMessage | None:
        """Block until `job` has a result or the run an error. Return None if the supervisor is not running."""
        future: Future[SupervisorMessage | None] = Future()
        with self._lock:
            if self._error or self._supervisor is None or self._closed.is_set():
                return self._error
            job_index = next(self._job_indices)
            self._pending_results[job_index] = future
            self._supervisor.send_jobs({job_index: job})
        return future.result()

    def close(self) -> None:
        """Kill the supervisor, delete the session's files, and release the tasks that wait for a result."""
        with self._lock:
            self._closed.set()
            if _sessions.get(self._run_id) is self:
                del _sessions[self._run_id]
            if self._supervisor:
                self._supervisor.close()
            shutil.rmtree(self._directory, ignore_errors=True)
            self._release_pending_jobs()

    def _release_pending_jobs(self) -> None:
        while self._pending_results:
            self._pending_results.popitem()[1].set_result(self._error)

    def _dispatch_messages(self, supervisor: SupervisorProcess) -> None:
        try:
            for message in supervisor.iter_messages():
                with self._lock:
                    self._handle_message(message)
        finally:
            if not self._error:  # a session with an error stays open, so that later tasks report it
                self.close()

    def _handle_message(self, message: SupervisorMessage) -> None:
        self._last_used_at = time.monotonic()
        self._notes += message.notes
        if error_message := message.error_message:
            for client_path, path in self._copy_paths.items():
                error_message = error_message.replace(str(path), str(client_path))
            self._error = SupervisorMessage(error_message=error_message)
            self._release_pending_jobs()
        elif message.job_index in self._pending_results:
            self._pending_results.pop(message.job_index).set_result(message.model_copy(update={"notes": self._notes}))

    def _close_when_idle(self) -> None:
        while not self._closed.wait(_IDLE_CHECK_INTERVAL_SECONDS):
            with self._lock:
                if not self._pending_results and time.monotonic() - self._last_used_at > _IDLE_TIMEOUT_SECONDS:
                    self.close()


async def _call_in_thread[T](function: Callable[[], T]) -> T | VecheckError:
    """Call `function` outside the Dask worker's event loop, which must keep sending heartbeats."""
    try:
        return await asyncio.to_thread(function)
    except VecheckError as error:
        return VecheckError(str(error))
    except OSError as error:
        return VecheckError(f"Cannot use {error.filename or 'its local directory'}: {error.strerror}.")


def _has_checksum(path: Path, sha256: str) -> bool:
    with suppress(OSError):
        return path.is_file() and compute_file_sha256(path) == sha256
    return False


async def open_session(
    run_id: str, inbox: Inbox, checksums: dict[Path, str], dask_worker: Any
) -> list[Path] | VecheckError | None:
    """Create a session, and return the paths in `checksums` that this worker lacks. Return None if one is running."""

    def create_session() -> list[Path] | None:
        if session := _sessions.get(run_id):
            if session.is_started:
                return None
            session.close()
        if not inbox.list_uploads():
            raise VecheckError("The inbox is empty there. Every worker must see the same inbox as this machine.")
        missing_paths = [path for path, sha256 in checksums.items() if not _has_checksum(path, sha256)]
        _sessions[run_id] = WorkerSession(run_id, dask_worker.local_directory)
        return missing_paths

    return await _call_in_thread(create_session)


async def append_chunk(run_id: str, client_path: Path, chunk: bytes) -> VecheckError | None:
    """Call `WorkerSession.append_chunk`."""
    return await _call_in_thread(lambda: _sessions[run_id].append_chunk(client_path, chunk))


async def start_supervisor(
    run_id: str, worker_config: WorkerConfig, max_jobs: int | None, dask_worker: Any
) -> VecheckError | None:
    """Start the session's supervisor. It runs `max_jobs` jobs at a time, or by default one for each worker thread."""
    limits = replace(worker_config.worker_limits, max_workers=max_jobs or dask_worker.state.nthreads)
    worker_config = replace(worker_config, worker_limits=limits)
    return await _call_in_thread(lambda: _sessions[run_id].start_supervisor(worker_config))


async def close_session(run_id: str) -> None:
    """Close the session of a run, if this worker has one."""
    if session := _sessions.get(run_id):
        await asyncio.to_thread(session.close)


def check_upload(run_id: str, job: SubmissionJob) -> SupervisorMessage | None:
    """Run `job` as a Dask task. Return None if this worker has no running session, so that the client opens one."""
    session = _sessions.get(run_id)
    return session.run_job(job) if session else None
