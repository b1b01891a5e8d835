"""Thread pools that are safe to use with h5py, and locks around process-wide state."""

import atexit
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

type ProgressCallback = Callable[[int, int], None]  # (completed_count, total_count)

# Receives the progress of long scoring work, from any thread. The CLI sets it if stderr is a terminal.
PROGRESS_LISTENER: ContextVar[ProgressCallback | None] = ContextVar("progress_listener", default=None)

_MAX_THREADS = 4  # every thread buffers separate blocks, and all contend for h5py's global lock
_MAX_PENDING_PROBES = 8  # bounds the threads that stay blocked while a caller holds h5py's lock
_WARNINGS_LOCK = threading.RLock()
_IMPORT_LOCK = threading.Lock()
# Together they give the number of busy threads, so that nested pools do not start more threads than there are cores.
_UNFINISHED_TASKS: set[Future[Any]] = set()
_WAITING_CALLS: set[object] = set()
_RUNNING_MAPS: dict[_ParallelMap[Any, Any], None] = {}  # an ordered set, so that an outer map gets an idle core first
_WORKER_START_LOCK = threading.RLock()


def get_available_cpu_count() -> int:
    """Return the number of CPUs that this process may use, which a batch system or `taskset` can restrict."""
    return os.process_cpu_count() or 1


def get_default_thread_count() -> int:
    """Return the number of available CPUs, capped at `_MAX_THREADS`."""
    return min(_MAX_THREADS, get_available_cpu_count())


class _LockProbe(threading.Thread):
    """A thread that completes the future `passed` once it has acquired and released h5py's global lock.

    h5py has no public way to query the lock, so the probe makes a call that needs it. That call may block forever.
    """

    def __init__(self) -> None:
        super().__init__(name="vecheck-lock-probe", daemon=True)
        self.passed: Future[None] = Future()
        self.lock_holder: object = None  # see _keep_probes_blocked

    def run(self) -> None:
        if "h5py" in sys.modules:
            h5z = import_module("h5py").h5z
            h5z.filter_avail(h5z.FILTER_DEFLATE)
        self.passed.set_result(None)


def _list_pending_probes() -> list[_LockProbe]:
    return [thread for thread in threading.enumerate() if isinstance(thread, _LockProbe) and not thread.passed.done()]


@atexit.register
def _keep_probes_blocked() -> None:
    """Hold h5py's lock until the process ends, if a probe is still waiting for it at exit.

    Finalization would otherwise release the lock to the probe and then freeze that daemon thread, and the next h5py
    destructor would deadlock. A suspended `items()` iterator holds the lock, and the probe's frame keeps it alive.
    """
    if "h5py" not in sys.modules or not (probes := _list_pending_probes()):
        return
    file = import_module("h5py").File("vecheck-lock-holder", "w", driver="core", backing_store=False)
    file.create_group("item")
    iterator = iter(file.items())
    next(iterator)
    for probe in probes:
        probe.lock_holder = iterator


def _fill_idle_cores() -> None:
    """Let each running `map_in_parallel` start workers. Call this whenever the number of busy threads has fallen."""
    with _WORKER_START_LOCK:
        for parallel_map in _RUNNING_MAPS.copy():
            parallel_map.start_workers()


def _release_core(task: Future[Any]) -> None:
    _UNFINISHED_TASKS.discard(task)
    _fill_idle_cores()


@contextmanager
def _count_as_waiting(tasks: Iterable[Future[Any]]) -> Iterator[None]:
    """Leave the calling thread out of the busy threads, while it waits for `tasks` or runs one, which is counted."""
    call = object()
    try:
        if not all(task.done() for task in tasks):
            _WAITING_CALLS.add(call)
            _fill_idle_cores()
        yield
    finally:
        _WAITING_CALLS.discard(call)


class _Task[R](Future[R]):
    """A future that is computed by the first thread to call `run` or `result`."""

    def __init__(self, function: Callable[[], R]) -> None:
        super().__init__()
        self._function = function
        self._claim = threading.Lock()

    def run(self) -> None:
        if not (self._claim.acquire(blocking=False) and self.set_running_or_notify_cancel()):
            return
        try:
            self.set_result(self._function())
        except BaseException as error:
            self.set_exception(error)
            if not isinstance(error, Exception):  # an interrupt must stop the calling thread at once
                raise

    def cancel(self) -> bool:
        # A claimed task is still pending until its thread marks it as running, and must not be cancelled meanwhile.
        return super().cancel() if self._claim.acquire(blocking=False) else self.cancelled()

    def result(self, timeout: float | None = None) -> R:
        with _count_as_waiting([self]):
            self.run()
            return super().result(timeout)


class _ProbingExecutor(Executor):
    """A thread pool that starts no worker until a `_LockProbe` has passed. The caller runs any unclaimed task."""

    def __init__(self, thread_count: int) -> None:
        self._pool = ThreadPoolExecutor(thread_count)
        self._probe = _LockProbe()
        self._tasks: list[_Task[Any]] = []

    def submit[R](self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        if not self._tasks and len(_list_pending_probes()) < _MAX_PENDING_PROBES:
            self._probe.start()
        task = _Task(partial(function, *args, **kwargs))
        self._tasks.append(task)
        _UNFINISHED_TASKS.add(task)
        task.add_done_callback(_release_core)
        self._probe.passed.add_done_callback(self._start_worker)
        return task

    def _start_worker(self, _passed: Future[None]) -> None:
        with suppress(RuntimeError):  # the pool was shut down before the probe passed
            self._pool.submit(self._run_unclaimed_tasks)

    def _run_unclaimed_tasks(self) -> None:
        for task in self._tasks:
            task.run()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with _count_as_waiting(self._tasks):
            try:
                if not cancel_futures:
                    self._run_unclaimed_tasks()
            finally:
                while self._tasks:  # a blocked probe references this executor and must not keep the results alive
                    self._tasks.pop().cancel()
                self._pool.shutdown(wait)
        if wait and self._probe.passed.done():
            self._probe.join()  # the caller may fork next

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=error_type is not None)


def create_executor(thread_count: int) -> Executor:
    """Create an executor that cannot deadlock when the calling thread holds h5py's global lock.

    h5py holds the lock throughout a loop over a group's items, and the traceback of a failed read keeps such a loop
    alive. No other thread can read HDF5 then. A task that no worker has started therefore runs in the calling thread,
    in `result()` or at the end of the `with` block. Do not wait for one with `wait` or `as_completed`.
    """
    return _ProbingExecutor(thread_count)


class _ParallelMap[T, R]:
    """The state of one call of `map_in_parallel`."""

    def __init__(self, function: Callable[[T], R], items: Iterable[T], thread_count: int) -> None:
        self._function = function
        self._queue = deque(enumerate(items))
        self._item_count = len(self._queue)
        self._thread_count = thread_count
        self._executor = create_executor(thread_count)
        self._futures: list[Future[None]] = []
        self._results: dict[int, R] = {}
        self._errors: dict[int, Exception] = {}

    def start_workers(self) -> None:
        """Start a worker for each idle core. The caller must hold `_WORKER_START_LOCK`."""
        max_worker_count = min(self._thread_count, self._item_count) - 1  # excluding the calling thread
        while self._queue and len(self._futures) < max_worker_count and _count_busy_threads() < self._thread_count:
            self._futures.append(self._executor.submit(self._process_queue))

    def _process_queue(self, progress: ProgressCallback | None = None) -> None:
        for index, item in _drain_queue(self._queue):
            if _count_busy_threads() < self._thread_count:
                _fill_idle_cores()
            try:
                with np.errstate(all="ignore"):  # a new thread does not inherit the error state
                    self._results[index] = self._function(item)
            except Exception as error:
                self._errors[index] = error
                self._queue.clear()
            if progress:
                progress(len(self._results), self._item_count)

    def compute_results(self, progress: ProgressCallback | None) -> list[R]:
        """Process the items, with the calling thread as one of the workers."""
        with self._executor:
            try:
                _RUNNING_MAPS[self] = None
                self._process_queue(progress)
            finally:
                with _WORKER_START_LOCK:
                    self._queue.clear()  # stops the other workers after an interrupt
                    _RUNNING_MAPS.pop(self, None)
        while self._futures:  # they reference this object, and the cycle would keep the results alive
            self._futures.pop().result()
        if self._errors:
            raise self._errors[min(self._errors)]  # the error that a serial run would raise
        return [self._results[index] for index in range(self._item_count)]


def map_in_parallel[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    thread_count: int | None = None,
    progress: ProgressCallback | None = None,
) -> list[R]:
    """Apply `function` to `items` on up to `thread_count` threads, and return the results in order.

    Threads suffice because numpy and scipy release the GIL. The calling thread is one of the workers, and the only one
    that calls `progress`. If it only waited, every result would wake it and it would take the GIL from a worker.
    Busy threads of other pools count towards `thread_count`, so items must not wait for each other. When such a
    thread finishes or waits, a worker replaces it.
    """
    return _ParallelMap(function, items, thread_count or get_default_thread_count()).compute_results(progress)


def _count_busy_threads() -> int:
    return 1 + len(_UNFINISHED_TASKS) - len(_WAITING_CALLS)


def _drain_queue[T](queue: deque[T]) -> Iterator[T]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()


class _BlasThreadLimiter:
    """A reference-counted context manager that limits BLAS to one thread, as the limit is process-wide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._exit_stack = ExitStack()

    @cached_property
    def _controller(self) -> Any:
        return import_module("threadpoolctl").ThreadpoolController()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._exit_stack.enter_context(self._controller.limit(limits=1, user_api="blas"))
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._exit_stack.close()


# Use it around many small matrix products: between them, idle BLAS threads spin on the cores that the workers need.
limit_blas_threads = _BlasThreadLimiter()


def import_module_with_lock(module_name: str) -> ModuleType:
    """Import a module under a lock, as concurrent imports from one package can see it partially initialized."""
    with _IMPORT_LOCK:
        return import_module(module_name)


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Suppress the warnings of anndata, pandas and scikit-learn about data that vecheck validates itself.

    Warning filters are process-wide. Without the lock, two threads could restore them out of order and leak this one.
    """
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", module=r"(vecheck|anndata|legacy_api_wrap|pandas|sklearn|functools|contextlib)\b"
        )
        yield
