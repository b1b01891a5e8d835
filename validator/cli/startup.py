"""Settings that shorten the start of a command. Imports take over half of a check."""

import gc
import os
from argparse import Action, ArgumentParser
from importlib import import_module
from typing import Any

from vecheck.deferred_imports import NUMPY_DOCSTRING_MODULES, defer_functions, defer_imports

# Modules that h5py, numpy, pydantic or scipy import, and that these commands do not use.
_UNUSED_BY_CHECK = (
    *NUMPY_DOCSTRING_MODULES,
    "h5py._hl.filters",
    "numpy._core._internal",
    "pickle",
    "secrets",
    "tokenize",
    "traceback",
    "zipfile",
)
_UNUSED_BY_SCORING = (
    "numpy.f2py",
    "numpy.ma",
    "numpy.polynomial",
    "numpy.testing",
    "pydoc",
    "scipy.spatial.transform",
    "shutil",
    "subprocess",
)


def configure_process(command: str) -> None:
    """Change process-wide settings so that `command` starts sooner. Call it before numpy is imported."""
    gc.set_threshold(500_000)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # Idle BLAS threads busy-wait on cores that other work needs, so shorten their timeout. A check needs none.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    if command == "check":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if command in ("check", "metrics", "score"):
        # h5py indexes this tuple, which would run `uname -p` to fill in the processor. "" means that it is unknown.
        vars(import_module("platform").uname())["processor"] = ""
        defer_imports(_UNUSED_BY_CHECK)
        defer_functions("importlib.metadata", ("entry_points",))  # for pydantic's plug-ins, which are disabled
    if command in ("metrics", "score"):
        import_module("numpy")
        defer_imports(_UNUSED_BY_SCORING)
        defer_functions("scipy.spatial.distance", ("euclidean", "minkowski"))  # it would import scipy.special


class CommandParser(ArgumentParser):
    """A parser that adds its arguments to groups, which look like the default ones.

    `ArgumentParser.add_argument` creates a help formatter, whose imports add 2% to a check. That of a group does not.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(add_help=False, **options)
        self._positional_group = self.add_argument_group("positional arguments")
        self._option_group = self.add_argument_group("options")
        self.add_argument("-h", "--help", action="help", help="show this help message and exit")

    def add_argument(self, *names: str, **options: Any) -> Action:
        """Add an option or a positional argument."""
        group = self._option_group if names[0].startswith("-") else self._positional_group
        return group.add_argument(*names, **options)
