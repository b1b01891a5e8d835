"""The table of output formats, and the dispatch to their renderers."""

import sys

import pytest

from tests.support import run_subprocess
from vecheck import render
from vecheck.render import OUTPUT_FORMATS, OutputFormat, infer_format, list_formats, render_result
from vecheck.schemas import Report, Reports

REPORTS = Reports(files=(Report(path="a.h5ad", contract="T1", verdict="valid"),))


@pytest.mark.parametrize(
    ("output_format", "expected_prefix"),
    [
        ("csv", "path,verdict,"),
        ("github", "valid: a.h5ad"),
        ("html", "<!doctype html>"),
        ("json", "{\n"),
        ("junit", "<?xml "),
    ],
)
def test_render_result_dispatches_on_format_name(output_format, expected_prefix):
    assert render_result(REPORTS, output_format).startswith(expected_prefix)


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_load_renderer_resolves_every_row(output_format):
    assert callable(render.load_renderer(output_format))


@pytest.mark.parametrize("output_format", ["text", "markdown"])
def test_render_result_rejects_unknown_format(output_format):
    with pytest.raises(ValueError, match=f"`output_format` must be one of json, .*, got '{output_format}'"):
        render_result(REPORTS, output_format)


@pytest.mark.parametrize(
    ("suffix", "expected"), [(".json", "json"), (".HTML", "html"), (".csv", "csv"), (".xml", None), ("", None)]
)
def test_infer_format_maps_suffix(suffix, expected):
    assert infer_format(suffix) == expected


def test_list_formats_filters_by_command():
    assert list_formats() == list_formats("skill") == ["json"]
    assert list_formats("intake") == ["json", "github", "junit", "html"]
    assert list_formats("score") == ["json", "html", "csv"]


def test_output_formats_new_row_is_available_in_cli(run_cli, monkeypatch, tmp_path):
    (tmp_path / "verdicts_format.py").write_text("def render_verdicts(result):\n    return result.files[0].verdict\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(OUTPUT_FORMATS, "verdicts", OutputFormat("verdicts_format", (".verdicts",), ("check",)))
    assert run_cli("check missing.h5ad --format verdicts").stdout == "unchecked"
    run_cli("check missing.h5ad --output report.verdicts")
    assert (tmp_path / "report.verdicts").read_text() == "unchecked"
    assert "verdicts" not in run_cli("score --help").stdout


def test_render_package_imports_no_renderer_or_library():
    script = (
        "import sys, vecheck; before = set(sys.modules); import vecheck.render; "
        "print(*(name for name in set(sys.modules) - before if name.split('.')[0] not in sys.stdlib_module_names))"
    )
    assert run_subprocess(sys.executable, "-c", script).stdout.split() == ["vecheck.render"]
