"""The explainer page in a headless browser."""

import json
import re
import tomllib
from functools import cache
from pathlib import Path

import pytest
from scipy.spatial.distance import pdist

import vecheck
from tests.support import REPOSITORY_ROOT, write_contract
from vecheck.fixtures import Embryo
from vecheck.schemas import AnchorError, read_contract

expect = pytest.importorskip("playwright.sync_api").expect

EMBRYO = Embryo(120, density=0.3)
CUSTOM_WEIGHTS = """
[scoring.metrics]
de_score = { weight = 0.4, better = "higher" }
scale_log_ratio = { weight = 0.5, better = "nearer-zero" }
neighborhood_mmd = { weight = 0.1, better = "lower" }
"""
XSS_PAYLOAD = "</script><img src=x onerror=alert(1)>"
T2_BOARD = "T2:heart:val_extrap"


@pytest.fixture
def explainer(run_cli, open_page):
    run_cli(f"explainer --output page.html -c {T2_BOARD}")
    return open_page("page.html")


INPUT_CASES = [
    {},
    {"de_score-raw": "0.4", "mmd_u-raw": "1e-5", "variogram-raw": "0.09"},
    {"scale_log_ratio-raw": "-2", "scale_log_ratio-floor": "-4", "scale_log_ratio-ceiling": "1"},
    {"neighborhood_mmd-raw": "0.3", "d2_shape-raw": "0.004"},
    {"neighborhood_mmd-raw": "NaN"},
    {"de_score-raw": "inf"},
    {"mmd_u-floor": "0.00011"},
    {"de_score-ceiling": "-1"},
    {"scale_log_ratio-floor": "-1", "scale_log_ratio-ceiling": "1"},
    {"variogram-ceiling": "nan"},
]


# Typing through Playwright takes 0.1 s for each field, so the tests with many cases send the input events in the page.
ENTER_CASES_SCRIPT = """([cases, outputIds]) => cases.map((inputs) => {
  getElement("reset").click();
  for (const [id, value] of Object.entries(inputs)) {
    const field = Object.assign(getElement(id), { value });
    field.dispatchEvent(new Event(field.tagName === "SELECT" ? "change" : "input", { bubbles: true }));
  }
  return outputIds.map((id) => getElement(id).dataset.value ?? getElement(id).innerText);
})"""


def test_explainer_arithmetic_matches_python(explainer):
    outputs = explainer.evaluate(ENTER_CASES_SCRIPT, [INPUT_CASES, ["total", "status"]])
    for inputs, (total, status) in zip(INPUT_CASES, outputs, strict=True):
        assert_arithmetic_matches_python(inputs, total, status)


def assert_arithmetic_matches_python(inputs, total, status):
    values = {
        "raw": {name: anchors.floor for name, anchors in read_contract(T2_BOARD).scoring.anchors.items()},
        "floor": {},
        "ceiling": {},
    }
    for field, text in inputs.items():
        name, value_kind = field.split("-")
        values[value_kind][name] = float(text)
    if "stopped" in status:
        with pytest.raises(AnchorError):
            vecheck.skill(values.pop("raw"), T2_BOARD, **values)
        assert total == ""
    else:
        expected = vecheck.skill(values.pop("raw"), T2_BOARD, **values)
        assert float(total) == pytest.approx(expected.total)
        assert ("neighbourhood penalty" in status) == (expected.metrics["d2_shape"].gate < 1)


def test_explainer_handles_empty_field_and_keyboard_navigation(explainer):
    for _ in range(5):
        explainer.keyboard.press("Tab")
    explainer.keyboard.press("Enter")
    expect(explainer.locator("#total")).to_have_text("Total: 100.00 of 100")
    for key in ("Tab", "Tab", "Delete"):
        explainer.keyboard.press(key)
    expect(explainer.locator("#status")).to_have_text("de_score: waiting for a value")
    explainer.keyboard.type("NaN")
    expect(explainer.locator("#total")).to_have_text("Total: 87.50 of 100")


def test_explainer_keeps_values_on_language_change_and_labels_example_anchors(explainer):
    explainer.select_option("#board", "T1:test")
    expect(explainer.locator("#origin")).to_contain_text("synthetic teaching numbers")
    explainer.fill("#de_score-raw", "0.8")
    explainer.select_option("#language", "ko")
    expect(explainer.locator("#total")).to_have_text("총점: 62.50 / 100")
    assert explainer.get_attribute("html", "lang") == "ko"


def test_explainer_stage_check_matches_python(explainer):
    cases = [
        {"board": board, "stage": stage}
        for board in ("T1:val", T2_BOARD, "T2:embryo:val_interp", "T3:gata4")
        for stage in ("E7.25", "e7.5", "8", "8.25", "8.5", "E8.75", "E9.5", "9.75", "E13.5", "13.6")
    ]
    for case, [text] in zip(cases, explainer.evaluate(ENTER_CASES_SCRIPT, [cases, ["stage-result"]]), strict=True):
        [expected] = vecheck.stage(case["stage"], case["board"]).stages
        assert ("is excluded" in text) == expected.excluded, case


def get_total(page):
    return float(page.get_attribute("#total", "data-value"))


def load_saved_score(page, path):
    page.set_input_files("#saved", path)


def test_explainer_load_button_opens_file_chooser(explainer):
    explainer.evaluate(
        "getElement('saved').onclick = (event) => { event.preventDefault(); window.wasClicked = true; }; null"
    )
    explainer.click("#load")
    assert explainer.evaluate("window.wasClicked")


@cache
def compute_score_json():
    prediction = EMBRYO.sample(400, 10.3)
    files = {"invalid": prediction[:, ::-1].copy(), XSS_PAYLOAD: prediction, "early": EMBRYO.sample(400, 9.0)}
    target = EMBRYO.sample(900, 10.5)
    reference = EMBRYO.sample(700, 9.5)
    return vecheck.score(files, target, reference, "custom.toml", seeds=3, subsample=0.5).model_dump_json()


@pytest.fixture
def saved_files():
    """The scored files of score.json, with custom weights and three seeds. The last file is penalized."""
    write_contract(EMBRYO.genes, T2_BOARD, CUSTOM_WEIGHTS, "custom")
    Path("score.json").write_text(compute_score_json())
    return json.loads(compute_score_json())["files"][1:]


@pytest.mark.parametrize("options", ["--from score.json", "--from score.json -c custom.toml", ""])
def test_explainer_displays_saved_total_of_each_file(run_cli, open_page, saved_files, options):
    run_cli(f"explainer -o page.html {options}")
    page = open_page("page.html")
    if not options:
        load_saved_score(page, "score.json")
    expect(page.locator("#file option")).to_have_count(2)
    for index, file in enumerate(saved_files):
        page.select_option("#file", str(index))
        expect(page.locator("#origin")).to_contain_text(file["path"])
        assert (get_total(page), page.inner_text("#total")) == (
            pytest.approx(file["total"], abs=1e-9),
            f"Total: {file['total']:.2f} of 100",
        )
    assert "neighbourhood penalty applies: scale_log_ratio" in page.inner_text("#status")
    assert "does not hold the contract" not in page.inner_text("#origin")


def edit_saved_score(edit):
    score = json.loads(Path("score.json").read_text())
    edit(score)
    Path("score.json").write_text(json.dumps(score))


@pytest.mark.parametrize("penalty_source", ["contract", "score", "assumption"])
def test_explainer_edit_recomputes_only_dependent_values_and_resets(run_cli, open_page, saved_files, penalty_source):
    if penalty_source != "score":
        edit_saved_score(lambda score: score.pop("gate"))  # as in version 0.2
    run_cli("explainer -o page.html --from score.json", *["-c", "custom.toml"] * (penalty_source == "contract"))
    page = open_page("page.html")
    assert ("assumes the neighbourhood penalty" in page.inner_text("#origin")) == (penalty_source == "assumption")
    early_file = saved_files[1]
    metrics = early_file["metrics"]
    page.select_option("#file", "1")
    page.fill("#de_score-raw", "1")
    assert get_total(page) == pytest.approx(early_file["total"] - metrics["de_score"]["points"] + 40)
    assert f"Its saved total is {early_file['total']:.2f}" in page.inner_text("#origin")
    page.fill("#neighborhood_mmd-raw", "-1")
    assert get_total(page) == pytest.approx(40 + 10 + 50 * metrics["scale_log_ratio"]["skill"])
    page.fill("#de_score-floor", "")
    assert page.inner_text("#total") == "No total yet"
    page.click("#reset")
    assert get_total(page) == pytest.approx(early_file["total"])


def test_explainer_assumes_no_penalty_that_contradicts_saved_factors(explainer, saved_files):
    def remove_penalty(score):
        del score["gate"]
        score["files"][2]["metrics"]["scale_log_ratio"]["gate"] = 1

    edit_saved_score(remove_penalty)
    load_saved_score(explainer, "score.json")
    explainer.select_option("#file", "1")
    explainer.fill("#neighborhood_mmd-raw", "9")
    assert "stays as it was saved" in explainer.inner_text("#origin")
    assert explainer.inner_text("#status") == ""


@pytest.mark.parametrize("options", ["--from score.json", ""])
def test_explainer_displays_warnings_and_target_of_saved_score(run_cli, open_page, saved_files, options):
    def add_warnings(score):
        score.update(notes=["Warning: the target is suspect."], target="E10.5.h5ad")
        finding = {"code": "scale-counts", "severity": "warning", "location": "/X", "message": XSS_PAYLOAD, "hint": ""}
        score["files"][1]["findings"] = [finding]

    edit_saved_score(add_warnings)
    run_cli(f"explainer -o page.html {options}")
    page = open_page("page.html")
    if not options:
        load_saved_score(page, "score.json")
    warnings = page.locator("#messages .warning")
    expect(warnings).to_have_text([f"Warning: {XSS_PAYLOAD} [scale-counts]", "Warning: the target is suspect."])
    assert "Its target is E10.5.h5ad." in page.inner_text("#origin")
    page.select_option("#board", "T1:val")
    expect(warnings).to_have_count(0)


def test_explainer_keeps_partial_anchors_of_contract(run_cli, open_page):
    write_contract(
        EMBRYO.genes, T2_BOARD, CUSTOM_WEIGHTS + "[scoring.anchors]\nde_score = {floor = 0.2, ceiling = 0.7}"
    )
    run_cli("explainer -o page.html -c contract.toml")
    page = open_page("page.html")
    assert [page.input_value(f"#de_score-{key}") for key in ("floor", "ceiling")] == ["0.2", "0.7"]
    assert "no anchors for scale_log_ratio, neighborhood_mmd, so" in page.inner_text("#origin")


def test_explainer_curve_labels_do_not_overlap(explainer):
    for raw_value in ("0.06", "9"):
        explainer.fill("#mmd_u-raw", raw_value)
        explainer.fill("#variogram-raw", raw_value)
        positions = explainer.locator("#curve circle + text").evaluate_all(
            "labels => labels.map(label => [label.getBBox().x, label.getBBox().y])"
        )
        assert len(positions) == 8
        assert pdist(positions, "chebyshev").min() > 11


def test_explainer_does_not_clip_long_values(explainer):
    for key in ("raw", "floor", "ceiling"):
        explainer.fill(f"#de_score-{key}", "-0.000001234567")
    for width in (320, 360, 720, 960):
        explainer.set_viewport_size({"width": width, "height": 600})
        overflows = explainer.locator("html, #rows input").evaluate_all(
            "elements => elements.map(element => element.scrollWidth - element.clientWidth)"
        )
        assert (width, max(overflows)) == (width, 0)


def test_explainer_opens_version_0_1_score(run_cli, open_page):
    score_path = REPOSITORY_ROOT / "tests/schemas/stored_0_1/score.json"
    run_cli("explainer -o page.html --from", score_path)
    page = open_page("page.html")
    assert page.locator("#file option").all_text_contents() == ["100.00 · good.h5ad", "50.00 · reference.h5ad"]
    assert (get_total(page), page.inner_text("#mmd_u-points")) == (pytest.approx(100), "70.00")


def test_explainer_reloads_same_file_and_rejects_invalid_file(explainer, saved_files):
    load_saved_score(explainer, "score.json")
    expect(explainer.locator("#origin")).to_contain_text("This is the saved score")
    assert explainer.input_value("#saved") == ""
    explainer.select_option("#board", "T1:val")
    load_saved_score(explainer, "score.json")
    expect(explainer.locator("#origin")).to_contain_text("This is the saved score")
    for text in ("<html>", "null", '{"files": [{"total": 1, "metrics": {"a": {}}}]}'):
        explainer.select_option("#board", "saved score")
        Path("invalid.json").write_text(text)
        load_saved_score(explainer, "invalid.json")
        expect(explainer.locator("#refused")).to_contain_text("holds no score")
        assert get_total(explainer) == pytest.approx(saved_files[0]["total"])


def test_explainer_fields_omit_floating_point_error(explainer):
    row = {"raw": 0.1 + 0.2, "floor": -6.907799999999999, "ceiling": 0, "skill": 0.9, "points": 90, "weight": 1}
    metrics = {"severity_slope": row | {"better": "nearer-zero", "gate": 1}}
    Path("a.json").write_text(json.dumps({"files": [{"path": "a", "contract": "b", "total": 90, "metrics": metrics}]}))
    load_saved_score(explainer, "a.json")
    expect(explainer.locator("#severity_slope-floor")).to_have_value("-6.9078")
    assert (explainer.input_value("#severity_slope-raw"), get_total(explainer)) == ("0.3", 90)


@pytest.mark.parametrize("navigation", ["back", "reload"])
def test_explainer_restores_state_after_navigation(run_cli, open_page, navigation):
    run_cli("explainer -o page.html")
    page = open_page("page.html")
    page.select_option("#board", "T2:heart:val_interp")
    page.select_option("#language", "ko")
    page.fill("#de_score-raw", "1")
    page.fill("#stage", "E8.5")
    if navigation == "back":
        page.goto("about:blank")
        page.go_back()
    else:
        page.reload()
    expect(page.locator("#stage-result")).to_contain_text("E8.5: 제외 대상입니다")
    assert [page.input_value(f"#{name}") for name in ("board", "language")] == ["T2:heart:val_interp", "ko"]
    assert (page.title(), page.inner_text("#total")) == ("vecheck: 점수는 어떻게 계산되는가", "총점: 56.25 / 100")


def test_explainer_restores_only_language_after_regeneration(run_cli, explainer):
    explainer.select_option("#language", "ko")
    run_cli("explainer -o page.html -c T3:gata4")
    explainer.reload()
    assert [explainer.input_value(f"#{name}") for name in ("board", "language")] == ["T3:gata4", "ko"]


def test_explainer_labels_only_unedited_built_in_anchors_as_published(run_cli, open_page):
    Path("custom.toml").write_text(f'extends = "{T2_BOARD}"\nname = "{T2_BOARD}"')
    run_cli("explainer -o page.html -c custom.toml")
    page = open_page("page.html")
    assert "come from the contract" in page.inner_text("#origin")
    page.select_option("#board", T2_BOARD)
    for name, text, is_published in (("raw", "0.5", True), ("floor", "0.1", False), ("floor", "0.0", True)):
        page.fill(f"#de_score-{name}", text)
        assert ("published anchors" in page.inner_text("#origin")) == is_published


@pytest.mark.parametrize("locale", ["en-GB", "ko-KR"])
def test_explainer_fits_320_pixel_viewport(run_cli, open_page, saved_files, locale):
    Path("score.json").write_text(Path("score.json").read_text().replace('"early"', f'"{"long_subdir/" * 12}a.h5ad"'))
    run_cli("explainer -o page.html --from score.json")
    page = open_page("page.html", viewport={"width": 320, "height": 600}, locale=locale)
    assert page.get_attribute("html", "lang") == locale[:2]
    for control, choice in (("#file", "1"), ("#board", T2_BOARD), ("#board", "task:T3")):
        page.select_option(control, choice)
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_translations_have_matching_placeholders_and_omit_gate():
    translations = tomllib.loads(
        (REPOSITORY_ROOT / "validator/render/templates/explainer.toml").read_text(encoding="utf-8")
    )
    for key, text in translations.items():
        assert set(re.findall(r"{\w+}", text["en"])) == set(re.findall(r"{\w+}", text["ko"])), key
        assert not re.search(r"(?<!{)\bgate|게이트", text["en"] + text["ko"]), key
    assert "Labels, clusters and embeddings" in translations["stage_learnt"]["en"]
