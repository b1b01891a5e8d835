"""Fork each supervisor from a server that has imported it, because a new interpreter takes longer than most intakes.

Tests that use `spawn_supervisors`, or that run vecheck in a subprocess, start the supervisor as the product does.
"""

import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from types import ModuleType
from unittest.mock import patch

import pytest

_PRELOADED_MODULES = [
    "scipy.spatial",
    "vecheck.pipeline.hosting",
    "vecheck.pipeline.private_checks",
    "vecheck.submissions.supervisor",
    __name__,
]


def _run_supervisor(streams, environment):
    from vecheck.submissions.supervisor import main

    os.setsid()
    for stream_fd, stream in enumerate(streams):
        os.dup2(stream.fileno(), stream_fd)
        stream.close()
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = environment["PYTHONPATH"].split(os.pathsep)
    os.write(1, b"\n")  # the process group exists, so the caller can kill it
    main()


class ForkedSupervisor:
    """The part of `subprocess.Popen` that `SupervisorProcess` uses."""

    def __init__(self, _command, *, stdin, stderr, env, **_options):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED_MODULES)
        read_fd, write_fd = os.pipe()
        streams = [Connection(fd) for fd in (os.dup(stdin), write_fd, os.dup(stderr.fileno() if stderr else 2))]
        self._process = context.Process(target=_run_supervisor, args=(streams, env))
        # The server reads the thread limits from the environment, and the child would run a bundle's main script again.
        with patch.dict(os.environ, env), pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
            self._process.start()
        for stream in streams:
            stream.close()
        self.pid = self._process.pid
        self.returncode = None
        self.stdout = os.fdopen(read_fd, "rb")
        assert self.stdout.readline() == b"\n"

    def wait(self):
        self._process.join()
        self.returncode = self._process.exitcode
