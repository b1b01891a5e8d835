"""Run the examples of the docs, and verify the links and the generated pages."""

import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from nbclient import NotebookClient

import vecheck
from docs.examples import PAGES, ExampleError, Output, refresh_page, run_page
from docs.reference import generate_pages
from tests.support import REPOSITORY_ROOT, read_code_blocks
from vecheck import load_contract, schemas
from vecheck.config.settings import find_project_settings
from vecheck.fixtures.demo import write_demo_files


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_print_documented_output(page):
    for output in run_page(page.read_text(encoding="utf-8")):
        if not output.is_current:
            assert output.documented == output.printed, "run `make docs`"


def test_refresh_page_fills_output_and_follows_directives():
    page = (
        "<!-- file: a/b.txt -->\n```toml\none\ntwo\n```\n\n<!-- not run -->\n```sh\nfalse\n```\n\n"
        "<!-- first 1 lines -->\n```sh\ncat a/b.txt\nfalse  # exit 1\n```\n\n```text\n{}```\n\n"
        "```python\nx = 2\n```\n\n```python\nprint(x)\n```\n\n```json\n{}```\n"
    )
    assert refresh_page(page.format("", "old\n")) == page.format("one\n...\n", "2\n")


@pytest.mark.parametrize("command", ["vecheck check broken.h5ad -c T3:gata4", "vecheck check --no", "true  # exit 1"])
def test_run_page_rejects_unexpected_exit_status(command):
    with pytest.raises(ExampleError):
        run_page(f"```sh\n{command}\n```\n")


@pytest.mark.parametrize(
    ("printed", "is_current"),
    [
        ("valid 20 72.2 at 2027-01-05T08:00:00Z", True),
        ("invalid 20 72.1 at 2027-01-04T12:30:00Z", False),
        ("valid 21 72.1 at 2027-01-04T12:30:00Z", False),
        ("valid 20 75.0 at 2027-01-04T12:30:00Z", False),
    ],
)
def test_output_ignores_only_times_and_last_digits(printed, is_current):
    assert Output((0, 0), "valid 20 72.1 at 2027-01-04T12:30:00Z", printed).is_current == is_current


@pytest.mark.slow
def test_upload_handler_example_hides_temporary_name():
    write_demo_files(Path())
    exec(read_code_blocks("docs/organisers.md", "python")[-1], names := {})
    with Path("broken.h5ad").open("rb") as upload:
        status, message = names["handle_upload"](upload, "mine.h5ad")
    assert (status, "vecheck fix mine.h5ad" in message, "upload.h5ad" in message) == (422, True, False)


def test_toml_examples_load():
    Path("own.toml").write_text(read_code_blocks("docs/contracts.md", "toml")[0])
    Path("pyproject.toml").write_text(read_code_blocks("docs/pre-commit.md", "toml")[0])
    assert "Somite" in load_contract("own.toml").labels.vocabulary
    assert find_project_settings(Path()).paths["out/t1_*.h5ad"] == "T1:val"


def is_link_valid(page, link):
    path, _, anchor = link.partition("#")
    if not (file := page.parent / (path or page.name)).exists():
        return False
    headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
    return not anchor or anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    links = re.findall(r"\]\(([\w/.#-]+)\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not is_link_valid(page, link)] == []


def test_readme_lists_every_page():
    readme = (REPOSITORY_ROOT / "README.md").read_text(encoding="utf-8")
    assert [
        page.name for page in (REPOSITORY_ROOT / "docs").glob("*.md") if f"](docs/{page.name}) |" not in readme
    ] == []


def test_python_reference_names_every_function_and_key():
    documented_names = set(
        re.findall(r"`(?:vecheck\.)?(\w+)`", (REPOSITORY_ROOT / "docs/python-reference.md").read_text(encoding="utf-8"))
    )
    models = (schemas.FileScore, schemas.Finding, schemas.MatrixSummary, schemas.MetricSkill, schemas.Why, schemas.Fold)
    keys = {key for model in models for key, field in model.model_fields.items() if not field.exclude}
    assert {*dir(vecheck), *keys} - documented_names == set()


def test_readme_screenshot_is_current():
    write_demo_files(Path())
    svg_text = "".join(ElementTree.parse(REPOSITORY_ROOT / "docs/report.svg").getroot().itertext())
    for finding in vecheck.check("broken.h5ad", "T3:gata4").findings:
        assert "".join(finding.message.split()) in "".join(svg_text.split()), "run `make docs`"


@pytest.mark.slow
def test_tutorial_runs_and_is_stored_without_outputs(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(REPOSITORY_ROOT / "docs/tutorial.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=300).execute()
    html = "".join(
        out.get("data", {}).get("text/html", "") for cell in notebook.cells for out in cell.get("outputs", [])
    )
    assert "Implied library sizes" in html
    assert "neighborhood_mmd" in html


def test_generated_reference_is_current():
    stale_pages = [path.name for path, text in generate_pages().items() if path.read_text(encoding="utf-8") != text]
    assert stale_pages == [], "run `make docs`"
