"""`map_in_parallel` and `create_executor`, with and without h5py's lock held by the caller."""

import gc
import sys
import threading
import time
import weakref
from concurrent.futures import Future

import pytest

from tests.support import run_subprocess
from vecheck.threads import create_executor, map_in_parallel

# These programs run in a subprocess, so that a deadlock is a timeout.
LOCKED_PROGRAM = """
import threading, h5py
from vecheck.threads import create_executor, map_in_parallel

file = h5py.File("data.h5", "w")
datasets = [file.create_dataset(str(index), data=[index]) for index in range(20)]

def read_value(index):
    return int(datasets[index][0])

def read_all_values():
    for _ in range(50):
        assert map_in_parallel(read_value, range(20), 4) == list(range(20))
    with create_executor(1) as executor:
        assert executor.submit(read_value, 1).result() == 1
        future = executor.submit(read_value, 2)
    assert future.done() and future.result() == 2
    assert threading.active_count() < 10
"""
ITEMS_LOOP_PROGRAM = """
for _ in file.items():
    read_all_values()
    break
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
barrier = threading.Barrier(2, timeout=30)
map_in_parallel(lambda _: barrier.wait(), range(2), 2)  # parallel again once the lock is released
"""
RETAINED_TRACEBACK_PROGRAM = """
def fail_in_loop():
    items = iter(file.items())
    next(items)
    raise ValueError

try:
    fail_in_loop()
except ValueError as error:
    retained_error = error  # holds the lock until the interpreter exits
read_all_values()
"""


@pytest.mark.parametrize("thread_count", [1, 2, 4])
@pytest.mark.parametrize("item_count", [0, 1, 50])
def test_map_in_parallel_preserves_item_order(thread_count, item_count):
    assert map_in_parallel(str, range(item_count), thread_count) == [str(index) for index in range(item_count)]


def test_map_in_parallel_uses_calling_thread_and_reports_progress_only_from_it():
    barrier = threading.Barrier(2, timeout=30)
    progress_calls = []

    def process_item(_):
        barrier.wait()
        return threading.current_thread()

    workers = map_in_parallel(
        process_item, range(6), 2, lambda _, item_count: progress_calls.append((threading.current_thread(), item_count))
    )
    assert (len(set(workers)), progress_calls) == (2, [(threading.current_thread(), 6)] * 3)


def test_map_in_parallel_nested_calls_start_no_thread_while_all_are_busy():
    barrier = threading.Barrier(2, timeout=30)

    def list_inner_threads(_):
        barrier.wait()
        threads = map_in_parallel(lambda _: (threading.Event().wait(0.002), threading.get_ident())[1], range(10), 2)
        barrier.wait()
        return set(threads)

    assert list(map(len, map_in_parallel(list_inner_threads, range(2), 2))) == [1, 1]


def test_map_in_parallel_starts_worker_when_other_task_ends_during_item():
    has_started, has_second_item_run = threading.Event(), threading.Event()

    def process_item(index):
        (has_second_item_run if index else has_started).set()
        return has_second_item_run.wait(10)

    with create_executor(1) as executor:
        executor.submit(has_started.wait, 10)
        assert map_in_parallel(process_item, range(2), 2) == [True, True]


@pytest.mark.parametrize("awaits_result", [False, True])
def test_map_in_parallel_in_task_uses_core_of_waiting_caller(awaits_result):
    threads = set()

    def record_thread(_):
        threads.add(threading.current_thread())
        if len(threads) < 2:
            threading.Event().wait(0.01)

    with create_executor(1) as executor:
        future = executor.submit(map_in_parallel, record_thread, range(1000), 2)
        if awaits_result:
            future.result()
    assert len(threads) == 2


@pytest.mark.parametrize("thread_count", [1, 2])
def test_map_in_parallel_frees_results_without_garbage_collection(thread_count):
    gc.disable()
    try:
        references = list(map(weakref.ref, map_in_parallel(lambda _: set(), range(4), thread_count)))
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_map_in_parallel_raises_lowest_index_error_and_starts_no_more_items():
    second_failed = threading.Event()
    started_indices = []

    def process_item(index):
        started_indices.append(index)
        if index:
            second_failed.set()
        second_failed.wait(30)
        raise ValueError(f"item {index}")

    with pytest.raises(ValueError, match="item 0"):
        map_in_parallel(process_item, range(50), 2)
    assert sorted(started_indices) == [0, 1]


def test_map_in_parallel_stops_workers_on_interrupt():
    caller = threading.current_thread()
    barrier = threading.Barrier(2, timeout=30)
    started_indices = []

    def process_item(index):
        started_indices.append(index)
        if index < 2:
            barrier.wait()
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        threading.Event().wait(0.01)

    with pytest.raises(KeyboardInterrupt):
        map_in_parallel(process_item, range(5000), 2)
    assert len(started_indices) < 5000


@pytest.mark.slow
@pytest.mark.parametrize("program", [ITEMS_LOOP_PROGRAM, RETAINED_TRACEBACK_PROGRAM], ids=["loop", "traceback"])
def test_create_executor_finishes_and_exits_while_caller_holds_h5py_lock(program):
    assert run_subprocess(sys.executable, "-c", LOCKED_PROGRAM + program, timeout=60) == (0, "", "")


def test_create_executor_runs_task_in_background():
    started = threading.Event()
    with create_executor(1) as executor:
        executor.submit(started.set)
        assert started.wait(30)


def test_create_executor_finishes_task_that_worker_claimed_just_before_exit(monkeypatch):
    is_claimed = threading.Event()
    set_running = Future.set_running_or_notify_cancel

    def set_running_late(future):
        if type(future) is not Future:
            is_claimed.set()
            time.sleep(0.05)
        return set_running(future)

    monkeypatch.setattr(Future, "set_running_or_notify_cancel", set_running_late)
    with create_executor(1) as executor:
        future = executor.submit(abs, -1)
        assert is_claimed.wait(10)
    assert future.result() == 1


def test_create_executor_raises_task_error_from_result():
    with create_executor(1) as executor:
        future = executor.submit(int, "text")
    with pytest.raises(ValueError, match="text"):
        future.result()
