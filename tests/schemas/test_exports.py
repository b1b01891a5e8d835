"""The lazy exports of `vecheck` and `vecheck.schemas`, and the entry point of the notebook renderer."""

import sys

import pytest

import vecheck
import vecheck.schemas
from tests.support import run_subprocess


@pytest.mark.parametrize("package", [vecheck, vecheck.schemas])
def test_package_resolves_every_exported_name(package):
    assert [name for name in package.__all__ if hasattr(package, name)] == dir(package)


@pytest.mark.slow
def test_check_imports_no_models_of_other_commands():
    modules = {f"vecheck.schemas.{name}" for name in ("receipt", "repair", "scores")}
    code = f"import sys, vecheck; vecheck.check('missing.h5ad'); print({modules} & set(sys.modules))"
    assert run_subprocess(sys.executable, "-c", code).stdout == "set()\n"


def test_repr_html_names_missing_entry_point(monkeypatch):
    report = vecheck.Report(path="a.h5ad", verdict="valid", contract="T1")
    monkeypatch.setattr("importlib.metadata.entry_points", lambda **_: ())
    with pytest.raises(vecheck.VecheckError, match=r"vecheck\.renderers"):
        report._repr_html_()
