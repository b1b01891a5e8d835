"""GitHub annotations stay within the limits of the runner."""

import re
from urllib.parse import unquote

import pytest

from vecheck.render.github import render_github
from vecheck.schemas import Finding, Report, Reports


def make_report(path, hint=""):
    finding = Finding(code="genes-order", severity="error", location="/var", message="Wrong order.", hint=hint)
    return Report(path=path, contract="T1", verdict="invalid", findings=(finding,))


def get_displayed_messages(reports):
    """Emulate the runner, which keeps 10 errors and cuts each at 4,096 UTF-16 code units."""
    messages = re.findall(r"^::error .*?::(.*)", render_github(Reports(files=reports)), re.M)[:10]
    return [unquote(message).encode("utf-16-le")[: 2 * 4096].decode("utf-16-le") for message in messages]


@pytest.mark.parametrize("directory", ["predictions/learning_rate_0.001", "😀" * 30])
def test_render_github_lists_every_one_of_100_files(directory):
    paths = [f"{directory}/{index}.h5ad" for index in range(100)]
    lines = "\n".join(get_displayed_messages(tuple(map(make_report, paths)))).splitlines()
    assert lines[:100] == [f"{path}: genes-order" for path in paths]


def test_render_github_counts_files_that_exceed_all_annotations():
    messages = get_displayed_messages(tuple(make_report(f"{index:0100}.h5ad") for index in range(500)))
    *file_lines, last_line = "\n".join(messages).splitlines()
    assert last_line == f"The log of this step lists {500 - len(file_lines)} more."


def test_render_github_omits_hint_that_would_be_cut():
    [message] = get_displayed_messages((make_report("a.h5ad", hint="del adata.uns['key']\n" * 300),))
    assert message == "Wrong order.\nThe remedy is too long for an annotation. `vecheck check` prints it."
