"""A public function rejects an argument of the wrong type with an error that names the parameter."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import vecheck
from tests.test_docstrings import iterate_public_callables


def list_typed_parameters():
    for function in iterate_public_callables():
        for name, parameter in inspect.signature(function).parameters.items():
            if name != "self" and parameter.annotation is not Any:
                yield pytest.param(function, name, id=f"{function.__qualname__}-{name}")


@pytest.mark.parametrize(("function", "name"), list(list_typed_parameters()))
def test_public_function_rejects_wrong_argument_type(function, name):
    for value in (object(), b"a.h5ad"):
        with pytest.raises(vecheck.VecheckError, match=f"`{name}` must be .*, got {type(value).__name__}"):
            function(**{name: value})


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: vecheck.check("x.h5ad", 5), "`contract` must be a Contract, a string, a path or None, got int."),
        (lambda: vecheck.check(["x.h5ad", b"y.h5ad"]), "`file` must be .*, got list of bytes, str."),
        (lambda: vecheck.fix("x.h5ad", "y\0.h5ad"), "`output` must be .*, got str with a NUL character."),
        (lambda: vecheck.fix("x.h5ad", "y.h5ad", force="no"), "`force` must be True or False, got str."),
        (lambda: vecheck.standing({"T1:val": "60"}), "`totals` must be .*, got dict of str to str."),
    ],
)
def test_argument_error_describes_expected_and_actual_type(call, expected_message):
    with pytest.raises(vecheck.VecheckError, match=expected_message):
        call()


def test_validate_arguments_accepts_numpy_scalars_and_preserves_iterators():
    assert vecheck.fix("x.h5ad", "y.h5ad", seed=np.int64(1), force=np.True_).output is None
    assert len(vecheck.check(map(Path, ["x.h5ad", "y.h5ad"])).files) == 2
