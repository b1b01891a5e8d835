"""The client's side of a cluster run. Only this module imports Dask, and `dask_session` is the workers' side."""

import logging
import pkgutil
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.utils import silence_logging_cmgr

from vecheck.defaults import __version__
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import read_file_signature
from vecheck.schemas import Contract, VecheckError
from vecheck.submissions import dask_session
from vecheck.submissions.inbox import Inbox
from vecheck.submissions.jobs import (
    JobResult,
    SubmissionJob,
    SupervisorMessage,
    WorkerConfig,
    build_error_result,
    build_unchecked_result,
)

_POLL_INTERVAL_SECONDS = 1.0
_NO_WORKER_TIMEOUT_SECONDS = 60.0
_RESULT_TIMEOUT_SECONDS = 120.0  # for fetching a finished result, which may have been lost with its worker
_TRANSFER_CHUNK_BYTES = 16 << 20
_TASKS_PER_THREAD = 2  # one runs and one is queued. The bound limits the results that the cluster holds.
_MAX_SETUPS_WITHOUT_RESULT = 3
_VERSION_HINT = f"Install vecheck {__version__} on the scheduler and on every worker, and restart them."


@dataclass(frozen=True)
class DaskExecutor:
    """A `JobExecutor` on the cluster at `address`. Each Dask worker runs `max_jobs` at a time, or one per thread."""

    address: str
    inbox: Inbox
    max_jobs: int | None

    def run_jobs(
        self, jobs: Sequence[SubmissionJob], worker_config: WorkerConfig, notes: list[str]
    ) -> Generator[tuple[SubmissionJob, JobResult]]:
        """Run `jobs` as `JobExecutor` specifies. Workers may join and leave at any time."""
        with self._connect_client() as client:
            cluster = _Cluster(client, self, worker_config)
            try:
                for job, message in cluster.run_jobs(jobs):
                    if message.error_message:
                        raise VecheckError(message.error_message)
                    notes += [note for note in message.notes if note not in notes]
                    yield job, _verify_shared_file(job, message.result, worker_config.contract)
            except VecheckError:
                raise
            except Exception as error:
                raise VecheckError(
                    f"The connection to the scheduler {self.address} failed ({type(error).__name__}). "
                    "The finished receipts are kept. Check the scheduler, and run again."
                ) from None
            finally:
                cluster.close_sessions()

    @contextmanager
    def _connect_client(self) -> Iterator[Any]:
        with silence_logging_cmgr(logging.CRITICAL + 1):  # Dask logs a traceback for each failed connection
            try:
                client = Client(self.address, set_as_default=False, name="vecheck")
            except Exception as error:
                raise VecheckError(
                    f"Cannot connect to the scheduler {self.address} ({type(error).__name__}). "
                    "Check that it is running, and that `scheduler` is its address, such as tcp://HOST:8786."
                ) from None
            with client:
                yield client


def _verify_shared_file(job: SubmissionJob, result: JobResult, contract: Contract) -> JobResult:
    """Require that the file that a worker read from a directory is the one that this machine has at that path."""
    if not (isinstance(job.location, Path) and result.file_signature):
        return result
    try:
        signature = read_file_signature(job.location)
        if signature != result.file_signature._replace(inode=signature.inode):  # inodes may differ between mounts
            raise ReadError("changed", "", "changed while it was being checked, or differs on the worker")
    except ReadError as error:
        return build_error_result(job, contract, error)
    return result.model_copy(update={"file_signature": signature})


class _Cluster:
    """The sessions and the tasks of one run."""

    def __init__(self, client: Any, executor: DaskExecutor, worker_config: WorkerConfig) -> None:
        ground_truth = worker_config.ground_truth and worker_config.ground_truth.replace_paths(Path.absolute)
        self._client = client
        self._executor = executor
        self._worker_config = replace(worker_config, ground_truth=ground_truth)
        self._checksums = ground_truth.checksums if ground_truth else {}
        self._run_id = uuid.uuid4().hex
        self._ready_addresses: set[str] = set()
        self._setup_counts: Counter[str] = Counter()  # by worker address, since the last result
        self._worker_seen_at = time.monotonic()

    def run_jobs(self, jobs: Sequence[SubmissionJob]) -> Iterator[tuple[SubmissionJob, SupervisorMessage]]:
        """Yield each job with its message. Dask moves the tasks of a lost worker to another one."""
        queued_jobs = deque(jobs)
        submitted_jobs: dict[Future[Any], SubmissionJob] = {}
        finished_futures: SimpleQueue[Future[Any]] = SimpleQueue()
        while queued_jobs or submitted_jobs:
            max_task_count = _TASKS_PER_THREAD * max(1, self._refresh_workers())
            while queued_jobs and len(submitted_jobs) < max_task_count:
                job = queued_jobs.popleft()
                future = self._client.submit(dask_session.check_upload, self._run_id, job, pure=False)
                submitted_jobs[future] = job
                future.add_done_callback(finished_futures.put)
            try:
                future = finished_futures.get(timeout=_POLL_INTERVAL_SECONDS)
            except Empty:
                continue
            job = submitted_jobs.pop(future)
            if message := self._fetch_message(future, job):
                self._setup_counts.clear()
                yield job, message
            else:
                self._ready_addresses.clear()
                queued_jobs.appendleft(job)

    def close_sessions(self) -> None:
        """Delete the ground truth from the workers. A session that cannot be reached expires by itself."""
        if self._client.status == "running":
            with suppress(Exception):
                self._client.run(dask_session.close_session, self._run_id, on_error="ignore")

    def _fetch_message(self, future: Future[Any], job: SubmissionJob) -> SupervisorMessage | None:
        """Return the message of a finished task, or None if its job must be submitted again."""
        try:
            message: SupervisorMessage | None = future.result(_RESULT_TIMEOUT_SECONDS)
        except TimeoutError:
            return None
        except KilledWorker:
            reason = "each cluster worker that started it was lost"
            return SupervisorMessage(result=build_unchecked_result(job, self._worker_config.contract, reason))
        except Exception as error:
            if future.status != "error":
                raise
            self._refresh_workers()  # names a new worker that has another version
            raise VecheckError(f"The cluster cannot run a task ({type(error).__name__}). {_VERSION_HINT}") from None
        finally:
            future.release()
        return message

    def _refresh_workers(self) -> int:
        """Start a session on each worker that has none, and return the number of threads in the cluster."""
        thread_counts: dict[str, int] = self._client.nthreads()
        if new_addresses := sorted(thread_counts.keys() - self._ready_addresses):
            self._start_sessions(self._verify_versions(new_addresses))
        if thread_counts.keys() & self._ready_addresses:
            self._worker_seen_at = time.monotonic()
        elif time.monotonic() - self._worker_seen_at > _NO_WORKER_TIMEOUT_SECONDS:
            raise VecheckError(
                f"The scheduler {self._executor.address} has had no usable worker for {_NO_WORKER_TIMEOUT_SECONDS:g} "
                "s. The finished receipts are kept. Start a worker, and run again."
            )
        return sum(thread_counts.values())

    def _verify_versions(self, addresses: list[str]) -> list[str]:
        """Return the workers that answer. The call needs only the standard library, so any environment can run it."""
        versions = self._call_workers(addresses, pkgutil.resolve_name, "vecheck:__version__")
        for address, version in versions.items():
            if version != __version__:
                raise VecheckError(f"The worker {address} has vecheck {version}, not {__version__}. {_VERSION_HINT}")
        return list(versions)

    def _start_sessions(self, addresses: list[str]) -> None:
        replies = self._call_workers(
            addresses, dask_session.open_session, self._run_id, self._executor.inbox, self._checksums
        )
        missing_paths = {address: paths for address, paths in replies.items() if paths is not None}
        self._ready_addresses |= replies.keys() - missing_paths.keys()
        self._count_setups(list(missing_paths))
        for path in self._checksums:
            for address in self._send_file(
                path, [address for address in missing_paths if path in missing_paths[address]]
            ):
                del missing_paths[address]
        arguments = (self._run_id, self._worker_config, self._executor.max_jobs)
        self._ready_addresses.update(self._call_workers(list(missing_paths), dask_session.start_supervisor, *arguments))

    def _count_setups(self, addresses: list[str]) -> None:
        for address in addresses:
            self._setup_counts[address] += 1
            if self._setup_counts[address] > _MAX_SETUPS_WITHOUT_RESULT:
                raise VecheckError(
                    f"On the worker {address}, the process that prepares the target keeps failing. "
                    "Check that worker's log and its free memory, and run again."
                )

    def _send_file(self, path: Path, addresses: list[str]) -> set[str]:
        """Stream `path` to the workers, and return the addresses of those that were lost."""
        receivers = addresses
        try:
            with path.open("rb") as file:
                while receivers:
                    chunk = file.read(_TRANSFER_CHUNK_BYTES)
                    receivers = list(
                        self._call_workers(receivers, dask_session.append_chunk, self._run_id, path, chunk)
                    )
                    if len(chunk) < _TRANSFER_CHUNK_BYTES:
                        break
        except (FileNotFoundError, PermissionError) as error:
            raise VecheckError(f"Cannot read {path}: {error.strerror}. Restore it, and run again.") from None
        return set(addresses) - set(receivers)

    def _call_workers(
        self, addresses: list[str], function: Callable[..., object], *arguments: object
    ) -> dict[str, Any]:
        """Return the result of `function` by worker address, without the workers that were lost."""
        replies = self._client.run(function, *arguments, workers=addresses, on_error="return") if addresses else {}
        for address, reply in replies.items():
            if isinstance(reply, VecheckError):
                raise VecheckError(f"The worker {address} cannot be used. {reply}")
            if isinstance(reply, ImportError):
                raise VecheckError(f"The worker {address} cannot import {reply.name}. {_VERSION_HINT}")
        return {address: reply for address, reply in replies.items() if not isinstance(reply, Exception)}
