"""Placeholders that postpone the import of a module which a library imports and a command does not use."""

import sys
import threading
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# Importing these attaches docstrings and signatures to numpy's C functions. Nothing reads an attribute of them.
NUMPY_DOCSTRING_MODULES = ("numpy._core._add_newdocs", "numpy._core._add_newdocs_scalars")
_PLACEHOLDER_LOCK = threading.Lock()


class _DeferredModule(ModuleType):
    """A placeholder in `sys.modules` that imports the real module when one of its attributes is read.

    `importlib.util.LazyLoader` does not suffice: in Python 3.14, an import statement triggers it by reading `__spec__`.
    """

    def __getattr__(self, name: str) -> Any:
        module = self.import_real_module()
        if name == "__all__" and not hasattr(module, name):  # `from ... import *` would read this empty namespace
            return [key for key in vars(module) if not key.startswith("_")]
        return getattr(module, name)

    def import_real_module(self) -> ModuleType:
        """Replace this placeholder in `sys.modules` with the real module, and return that."""
        with _PLACEHOLDER_LOCK:
            if sys.modules.get(self.__name__) is self:
                del sys.modules[self.__name__]
        return import_module(self.__name__)

    def call_function(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Import the real module, and call its function `name`."""
        return self.__getattr__(name)(*args, **kwargs)


def defer_imports(module_names: Iterable[str]) -> None:
    """Postpone the import of each of `module_names` until its first use.

    The parent of a submodule must either be imported already, or bind the submodule with `from . import`.
    """
    for module_name in module_names:
        module = sys.modules.setdefault(module_name, _DeferredModule(module_name))
        parent_name, _, child_name = module_name.rpartition(".")
        if parent_name in sys.modules:
            setattr(sys.modules[parent_name], child_name, module)


def defer_functions(module_name: str, function_names: Iterable[str]) -> None:
    """Defer `module_name`, even if another module imports one of `function_names` from it.

    Until then, its submodules cannot be imported.
    """
    defer_imports([module_name])
    if isinstance(module := sys.modules[module_name], _DeferredModule):
        module.__path__ = []  # `from ... import` reads it
        vars(module).update({name: partial(module.call_function, name) for name in function_names})


def restore_numpy_docstrings() -> None:
    """Import those of `NUMPY_DOCSTRING_MODULES` that are deferred, for a library that inspects numpy's functions."""
    for module_name in NUMPY_DOCSTRING_MODULES:
        if isinstance(module := sys.modules.get(module_name), _DeferredModule):
            import_module("numpy")
            module.import_real_module()
