"""Import the plug-ins that a contract lists, and collect their rules and metrics.

A registration is stored in the module whose import made it, not in a process-wide registry. A contract sees only the
modules of the plug-ins that it lists, so a plug-in that is loaded for one contract has no effect under another.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Iterable
from functools import cache
from importlib import import_module, invalidate_caches
from typing import Literal, NamedTuple

from vecheck.deferred_imports import restore_numpy_docstrings
from vecheck.schemas import Contract, ContractError, VecheckError
from vecheck.schemas.entry_points import find_entry_point, list_entry_points
from vecheck.schemas.errors import print_debug_traceback
from vecheck.schemas.text import truncate_text

PLUGIN_EXCEPTIONS = (Exception, SystemExit)  # a call of sys.exit(0) in a plug-in must not end a check with status 0
_REGISTRATIONS_ATTRIBUTE = "__vecheck_registrations__"
_MAX_EXCEPTION_LENGTH = 500  # characters

type RegistrationKind = Literal["rule", "metric"]


class Registration(NamedTuple):
    """The definition of a rule or a metric, with its code or name."""

    kind: RegistrationKind
    name: str
    definition: object


class _LoadedPlugin(NamedTuple):
    version: str
    registrations: list[Registration]


class PluginMetricError(VecheckError):
    """A plug-in's metric raised an exception.

    Attributes:
        summary: Names the metric and the exception's type. It omits the exception's text, which may quote the target.
    """

    summary = ""


def format_exception(error: BaseException) -> str:
    """Format the type and the truncated text of an exception from a plug-in."""
    return truncate_text(f"{type(error).__name__}: {error}".removesuffix(": ").rstrip("."), _MAX_EXCEPTION_LENGTH)


def add_registration(registration: Registration) -> None:
    """Store `registration` in the innermost module that is being imported, which may have called a shared factory."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None:
        raise ValueError(
            f"The {registration.kind} {registration.name!r} must be registered while a module is imported."
        )
    frame.f_globals.setdefault(_REGISTRATIONS_ATTRIBUTE, []).append(registration)


def _find_owner_module(module_name: str, entry_modules: Iterable[str]) -> str | None:
    """Return the innermost of `entry_modules` that is or contains the module `module_name`."""
    return max((name for name in entry_modules if f"{module_name}.".startswith(f"{name}.")), key=len, default=None)


def _collect_registrations(entry_module: str, new_modules: set[str]) -> list[Registration]:
    """Return the registrations of `entry_module` and its submodules, except those of another entry point.

    Raises:
        ValueError: A module of the same package, or one of `new_modules`, has registrations that belong to no plug-in.
    """
    entry_modules = [entry_point.module for entry_point in list_entry_points()]
    package_name = entry_module.partition(".")[0]
    registrations = []
    for name, module in sorted(sys.modules.copy().items()):
        if name.partition(".")[0] != package_name and name not in new_modules:
            continue
        module_registrations = getattr(module, "__dict__", {}).get(_REGISTRATIONS_ATTRIBUTE, [])
        owner_module = _find_owner_module(name, entry_modules)
        if owner_module == entry_module:
            registrations += module_registrations
        elif module_registrations and owner_module is None:
            raise ValueError(
                f"{name} registers {module_registrations[0].name!r}, but it is outside {entry_module}. "
                "The entry point must name a package that contains it"
            )
    if not registrations:
        raise ValueError(f"{entry_module} registers no rule and no metric. Import the submodules that define them")
    return registrations


@cache
def _load_plugin(name: str) -> _LoadedPlugin:
    entry_point, distribution = find_entry_point(name)
    restore_numpy_docstrings()
    previous_modules = set(sys.modules)
    try:
        if entry_point.attr:
            raise ValueError(f"its entry point must name a module, got {entry_point.value!r}")
        invalidate_caches()  # a notebook can install the package after the interpreter has started
        import_module(entry_point.module)
        registrations = _collect_registrations(entry_point.module, set(sys.modules) - previous_modules)
    except PLUGIN_EXCEPTIONS as error:
        print_debug_traceback()
        raise ContractError(f"The plug-in {name!r} cannot be loaded: {format_exception(error)}.") from error
    return _LoadedPlugin(distribution.version, registrations)


def _load_pinned_plugin(name: str, pinned_version: str | None) -> _LoadedPlugin:
    plugin = _load_plugin(name)
    if pinned_version not in (None, plugin.version):
        raise ContractError(
            f"The contract requires version {pinned_version} of the plug-in {name!r}, but version {plugin.version} is "
            f"loaded. Install version {pinned_version} and restart the program, or specify a contract that does not "
            "pin it under [plugin_versions]."
        )
    return plugin


def load_plugin_definitions[T](contract: Contract, definition_class: type[T]) -> dict[str, T]:
    """Load the plug-ins of `contract`, and return their definitions of `definition_class` by name.

    Raises:
        ContractError: A plug-in is missing, has another version or fails to import, or a name is registered twice.
    """
    plugin_names = sorted(set(contract.plugins))
    try:
        plugins = [_load_pinned_plugin(name, contract.plugin_versions.get(name)) for name in plugin_names]
        registrations = [registration for plugin in plugins for registration in plugin.registrations]
        _reject_duplicate_names(registrations)
    except ContractError as error:
        raise ContractError(f"{contract.load_specifier or contract.name}: plugins: {error}") from error.__cause__
    return {name: definition for _, name, definition in registrations if isinstance(definition, definition_class)}


def _reject_duplicate_names(registrations: list[Registration]) -> None:
    for (kind, name), count in Counter((kind, name) for kind, name, _ in registrations).items():
        if count > 1:
            raise ContractError(f"The plug-ins register the {kind} {name!r} {count} times. Each name must be unique.")
