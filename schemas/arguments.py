"""Run-time validation of the arguments of public functions, derived from their type annotations."""

import inspect
import os
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, wraps
from numbers import Integral, Real
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

from vecheck.schemas.errors import ContractError, VecheckError

_CONTRACT_PARAMETERS = ("contract", "genes", "name_or_path")  # documented to raise ContractError


class _TypeCheck(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _is_path_string(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_two_dimensional(value: object) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and len(shape) == 2


_ANY_CHECK = _TypeCheck("any value", lambda _: True)
_PATH_CHECK = _TypeCheck("a path", lambda value: isinstance(value, os.PathLike) and _is_path_string(os.fspath(value)))
_PATH_STRING_CHECK = _TypeCheck("a string", _is_path_string)
# Keyed by type, or by name for AnnData, which is not imported at start-up. numpy scalars count as Python's.
_SCALAR_CHECKS: dict[object, _TypeCheck] = {
    Any: _ANY_CHECK,
    NoneType: _TypeCheck("None", lambda value: value is None),
    str: _TypeCheck("a string", lambda value: isinstance(value, str)),
    bool: _TypeCheck("True or False", lambda value: type(value).__name__ in ("bool", "int") and value in (0, 1)),
    int: _TypeCheck("an integer", lambda value: isinstance(value, Integral) and not isinstance(value, bool)),
    float: _TypeCheck("a number", lambda value: isinstance(value, Real) and not isinstance(value, bool)),
    os.PathLike: _PATH_CHECK,
    Path: _PATH_CHECK,
    Callable: _TypeCheck("a function", callable),
    # Some functions also take a matrix in place of an AnnData, and the others reject it with a specific message.
    "AnnData": _TypeCheck("an AnnData", _is_two_dimensional),
}


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise `VecheckError`, naming the parameter, for an argument that does not match its annotation.

    Only types are validated. A message never contains a value, which could describe a hidden target.
    """

    @cache  # evaluated at the first call, when the module that defines `function` is complete
    def get_signature() -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        parameters = get_signature().parameters
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            if name in parameters and value is not parameters[name].default:
                _validate_argument(parameters[name], value)
        return function(*args, **kwargs)

    return call_function


def _validate_argument(parameter: inspect.Parameter, value: object) -> None:
    check = _ANY_CHECK if parameter.annotation is parameter.empty else _build_check(parameter.annotation)
    if not check.accepts(value):
        error_class = ContractError if parameter.name in _CONTRACT_PARAMETERS else VecheckError
        raise error_class(f"`{parameter.name}` must be {check.description}, got {_describe_type(value)}.")


def _describe_type(value: object) -> str:
    name = type(value).__name__
    if isinstance(value, str | Path) and "\0" in str(value):
        return f"{name} with a NUL character"
    if isinstance(value, list | tuple | set | dict) and value:
        items = value.items() if isinstance(value, dict) else zip(value)
        item_types = {" to ".join(type(part).__name__ for part in item) for item in items}
        return f"{name} of {', '.join(sorted(item_types))}"
    return name


def _list_alternatives(annotation: Any) -> list[Any]:
    """Expand aliases and flatten unions."""
    if isinstance(annotation, TypeAliasType):
        return _list_alternatives(call_evaluate_function(annotation.evaluate_value, Format.FORWARDREF))
    if get_origin(annotation) is Union:
        return [alternative for member in get_args(annotation) for alternative in _list_alternatives(member)]
    return [annotation]


@cache
def _build_check(annotation: Any) -> _TypeCheck:
    alternatives = _list_alternatives(annotation)
    # A union of mappings is validated as one mapping, so that its key types may be mixed.
    mapping_types = [get_args(item) for item in alternatives if get_origin(item) in (Mapping, dict)]
    checks = [_build_single_check(item) for item in alternatives if get_origin(item) not in (Mapping, dict)]
    if _PATH_CHECK in checks:  # a string is then a path too
        checks = [_PATH_STRING_CHECK if check is _SCALAR_CHECKS[str] else check for check in checks]
    if mapping_types:
        key_check, value_check = (
            _combine_checks(map(_build_check, types)) for types in zip(*mapping_types, strict=True)
        )
        checks.append(_build_mapping_check(key_check, value_check))
    return _combine_checks(checks)


def _combine_checks(checks: Iterable[_TypeCheck]) -> _TypeCheck:
    alternatives = list(checks)
    *others, last = dict.fromkeys(check.description for check in alternatives)
    description = f"{', '.join(others)} or {last}" if others else last
    return _TypeCheck(description, lambda value: any(check.accepts(value) for check in alternatives))


def _build_single_check(annotation: Any) -> _TypeCheck:
    if isinstance(annotation, ForwardRef):
        return _SCALAR_CHECKS.get(annotation.__forward_arg__, _ANY_CHECK)
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if origin in _SCALAR_CHECKS:
        return _SCALAR_CHECKS[origin]
    if origin is Literal:
        description = f"one of {', '.join(map(repr, arguments))}"
        return _TypeCheck(description, lambda value: isinstance(value, str | int) and value in arguments)
    if origin in (Iterable, Collection, Sequence, list):
        return _build_iterable_check(_build_check(arguments[0]))
    if isinstance(origin, type):
        return _SCALAR_CHECKS.get(origin.__name__) or _TypeCheck(
            f"a {origin.__name__}", lambda value: isinstance(value, origin)
        )
    return _ANY_CHECK


def _build_iterable_check(item_check: _TypeCheck) -> _TypeCheck:
    def accepts_iterable(value: Any) -> bool:
        if isinstance(value, bytes | bytearray) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
            return False
        return not isinstance(value, Collection) or all(map(item_check.accepts, value))  # an iterator is not consumed

    return _TypeCheck(f"a list (each {item_check.description})", accepts_iterable)


def _build_mapping_check(key_check: _TypeCheck, value_check: _TypeCheck) -> _TypeCheck:
    def accepts_mapping(value: Any) -> bool:
        return isinstance(value, Mapping) and all(
            key_check.accepts(key) and value_check.accepts(item) for key, item in value.items()
        )

    return _TypeCheck(f"a mapping (from {key_check.description} to {value_check.description})", accepts_mapping)
