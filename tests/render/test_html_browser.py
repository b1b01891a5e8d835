"""Result pages in a headless browser."""

from functools import cache
from pathlib import Path

import anndata
import pytest

import vecheck
from vecheck.render.html import render_html
from vecheck.schemas import Intake, Submission

expect = pytest.importorskip("playwright.sync_api").expect

XSS_PAYLOAD = "</script><img src=x onerror=alert(1)>"
PHONE_VIEWPORT = {"width": 320, "height": 640}
FIND_CLIPPED_TEXTS_SCRIPT = """texts => texts.filter(text => {
  const textBox = text.getBoundingClientRect();
  const svgBox = text.closest("svg").getBoundingClientRect();
  return textBox.width && (textBox.left < svgBox.left - 2 || textBox.right > svgBox.right + 2);
}).map(text => text.textContent)"""


@cache
def render_score_page():
    adata = anndata.read_h5ad("good.h5ad")
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"Blood": XSS_PAYLOAD})
    files = {"a_long_prefix" * 12 + XSS_PAYLOAD: adata, "idle": "idle.h5ad"}
    return render_html(vecheck.score(files, "target.h5ad", "reference.h5ad", "contract.toml", subsample=0.5))


@pytest.mark.usefixtures("heart_embryo")
def test_score_page_fits_phone_viewport_in_both_color_schemes(open_page):
    Path("page.html").write_text(render_score_page())
    text_colors = set()
    for scheme in ("light", "dark"):
        page = open_page("page.html", viewport=PHONE_VIEWPORT, color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
        expect(page.locator(".score-label").first).to_be_in_viewport(ratio=1)
        texts = page.locator("svg text")
        assert texts.evaluate_all(FIND_CLIPPED_TEXTS_SCRIPT) == []
        text_color = page.evaluate("getComputedStyle(document.body).color")
        assert set(texts.evaluate_all("texts => texts.map(text => getComputedStyle(text).fill)")) == {text_color}
        text_colors.add(text_color)
    assert len(text_colors) == 2


def make_submission(path, verdict, hour, **fields):
    timestamps = {"received_at": f"2027-01-04T{hour:02}:00:00Z", "checked_at": ""}
    defaults = {"sha256": None, "content_fingerprint": None, "tool_version": "", "receipt": "", "contract": "T1"}
    return Submission(path=path, verdict=verdict, **timestamps, **defaults, **fields)


def test_intake_page_counts_filters_and_sorts(open_page):
    files = (
        make_submission("team10", "valid", 4, rank=1, total=99, target_cells=0.2),
        make_submission("team2", "valid", 1, rank=2, total=60, target_cells=0.19),
        make_submission("team3", "suspect", 3, rank=10, total=55, similar_to="team2", shared_cells=0.9),
        make_submission(
            XSS_PAYLOAD, "valid", 5, rank=2, total=60, repeat_of="team2", similar_to="team2", shared_cells=1
        ),
        make_submission("team1", "invalid", 2),
    )
    Path("page.html").write_text(render_html(Intake(files=files, newly_checked=5, waiting=("half.h5ad",))))
    page = open_page("page.html", viewport=PHONE_VIEWPORT)

    def get_visible_paths():
        return page.locator(".uploads > details:visible").evaluate_all("rows => rows.map(row => row.dataset.path)")

    expect(page.locator("main")).to_contain_text(
        "1 repeat of an earlier upload, 1 copy of another upload's cells, and 1 leak"
    )
    expect(page.locator("main")).to_contain_text("half.h5ad")
    assert get_visible_paths() == ["team1", "team3", "team10", XSS_PAYLOAD, "team2"]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    for sort_key, expected in {
        "rank": ["team10", XSS_PAYLOAD, "team2", "team3", "team1"],
        "received": ["team2", "team1", "team3", "team10", XSS_PAYLOAD],
        "path": [XSS_PAYLOAD, "team1", "team2", "team3", "team10"],
    }.items():
        page.select_option("[name=sort]", sort_key)
        assert get_visible_paths() == expected
    for flag, expected in {"leak": "team10", "copy": "team3", "repeat": XSS_PAYLOAD, "invalid": "team1"}.items():
        page.select_option("[name=show]", flag)
        assert get_visible_paths() == [expected]
    page.select_option("[name=show]", "valid")
    page.fill("[name=search]", "TEAM1")
    page.keyboard.press("Enter")
    assert get_visible_paths() == ["team10"]
    expect(page.locator("output")).to_have_text("1 of 5 shown")
    page.select_option("[name=show]", "")
    for query, expected in {
        "valid": [XSS_PAYLOAD, "team2", "team10"],
        "vali team1": ["team10"],
        "inv": ["team1"],
    }.items():
        page.fill("[name=search]", query)
        assert get_visible_paths() == expected


@pytest.mark.slow
@pytest.mark.usefixtures("heart_embryo")
def test_intake_page_does_not_list_short_text_file_as_incomplete():
    Path("inbox").mkdir()
    Path("inbox/notes.h5ad").write_text("Our model is not ready.\n")
    result = vecheck.intake("inbox", "output", "contract.toml")
    assert result.files[0].verdict == "invalid"
    assert "next run" not in render_html(result)
