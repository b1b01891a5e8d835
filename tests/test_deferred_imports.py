"""Deferred imports."""

import sys
from importlib import import_module

import pytest

from vecheck.deferred_imports import defer_functions, defer_imports


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "deferral").mkdir()
    (tmp_path / "deferral/__init__.py").write_text("import_count = 0")
    (tmp_path / "deferral/child.py").write_text("import deferral; deferral.import_count += 1; value = 7; add = sum")
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("deferral")
    del sys.modules["deferral"], sys.modules["deferral.child"]


def test_defer_imports_runs_module_once_at_first_attribute_access(package):
    defer_imports(("deferral.child",))
    import deferral.child as child

    assert package.import_count == 0
    assert (child.value, child.value, package.child.value, package.import_count) == (7, 7, 7, 1)
    assert package.child is sys.modules["deferral.child"] is not child


def test_defer_imports_keeps_imported_module(package):
    child = import_module("deferral.child")
    defer_imports(("deferral.child",))
    assert package.child is sys.modules["deferral.child"] is child


def test_defer_functions_runs_module_at_first_call(package):
    defer_functions("deferral.child", ("add",))
    from deferral.child import add

    assert package.import_count == 0
    assert (add([1, 2], start=4), add([1]), package.import_count) == (7, 1, 1)


def test_defer_functions_runs_module_when_another_name_is_imported(package):
    defer_functions("deferral.child", ("add",))
    from deferral.child import value

    assert (value, package.import_count) == (7, 1)


@pytest.mark.parametrize(
    ("source", "expected_names"),
    [("value = other = _private = 7", {"value", "other"}), ("value = other = 7; __all__ = ['value']", {"value"})],
)
def test_defer_imports_supports_wildcard_import(package, tmp_path, source, expected_names):
    (tmp_path / "deferral/child.py").write_text(source)
    defer_imports(("deferral.child",))
    namespace = {}
    exec("from deferral.child import *", namespace)
    assert set(namespace) - {"__builtins__"} == expected_names
