"""The content and order of the HTML result pages."""

import pickle
from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.render.dom import parse_html, render_dom
from vecheck.fixtures.small import make_small_contract, make_valid_prediction
from vecheck.render import html, messages
from vecheck.render.plots import layout, scores
from vecheck.schemas import Finding, Report, Reports, Score, read_contract
from vecheck.schemas.base import RenderableResult

T2_BOARD = "T2:heart:val_extrap"
SCORING_INPUTS = ("target.h5ad", "reference.h5ad", "contract.toml")


@pytest.fixture
def stub_svg_rendering(monkeypatch):
    """Skip matplotlib, which takes most of the rendering time, in tests that assert only on text."""
    monkeypatch.setattr(layout, "render_svg", lambda figure_spec, figure_index: "")


def test_result_templates_cover_every_result_type():
    result_types = {model for model in RenderableResult.__subclasses__() if model.__module__.startswith("vecheck.")}
    assert result_types - set(html._RESULT_TEMPLATES) == set()


def test_reports_page_lists_counts_and_files_by_verdict():
    verdicts = ("valid", "suspect", "valid", "unchecked", "invalid")
    files = tuple(
        Report(path=f"{index}.h5ad", contract="T1", verdict=verdict) for index, verdict in enumerate(verdicts)
    )
    page = render_dom(Reports(files=files))
    assert page.find_all("main")[0].text.startswith(
        "vecheck 5 files: 1 unchecked, 1 invalid, 1 suspect, 2 valid. invalid"
    )
    links = page.find_all("a")
    sections = page.find_all("section")
    assert [link.text for link in links] == [f"{index}.h5ad" for index in (4, 3, 1, 0, 2)]
    assert [link.attributes["href"] for link in links] == ["#" + section.attributes["id"] for section in sections]
    assert all(link.text in section.find_all("h2")[0].text for link, section in zip(links, sections, strict=True))


def test_report_page_formats_backticks_in_hint_only():
    finding = Finding(code="x", severity="error", location="", message="'`a`'", hint="Use `X < 0`.\n  b = '`c`'")
    page = render_dom(Report(path="a", contract="T1", verdict="invalid", findings=(finding,)))
    assert [element.text for element in page.find_all("code")] == ["X < 0"]
    assert "'`a`' Use X < 0 . b = '`c`'" in page.text


def test_skill_page_colors_penalized_metric_by_points():
    anchors = read_contract(T2_BOARD).scoring.anchors
    raw = {name: anchor.ceiling for name, anchor in anchors.items()}
    for floor_multiple, status_class in ((1.2, "suspect"), (10, "invalid")):
        skill = vecheck.skill(raw | {"neighborhood_mmd": floor_multiple * anchors["neighborhood_mmd"].floor}, T2_BOARD)
        cards = {card.text.split()[0]: card for card in render_dom(skill).find_all(css_class="metric")}
        metric = skill.metrics["d2_shape"]
        card = cards["d2_shape"]
        assert (card.attributes["class"], cards["mmd_u"].attributes["class"]) == (
            f"metric {status_class}",
            "metric valid",
        )
        assert card.find_all("i")[-1].attributes["style"] == f"width: {100 * metric.gate:.1f}%"
        assert f"{metric.points_left:.2f} of them to the penalty" in card.text


@pytest.mark.slow
@pytest.mark.usefixtures("heart_embryo")
def test_score_page_shows_leads_attribution_baseline_and_target(monkeypatch):
    score = vecheck.score(["idle.h5ad", "absent.h5ad", "good.h5ad"], *SCORING_INPUTS, subsample=0.5, why=True)
    score = score.model_copy(update={"notes": ("Warning: 1 of 3 seeds (2) were left out.",)})
    baseline_file, _, best_file = score.files
    page = render_dom(score)
    assert "Scored on the target target.h5ad , with the reference reference.h5ad and" in page.text
    first, second, third = (element.text for element in page.find_all("li"))
    assert first.startswith(f"1. {best_file.total:.2f} points valid good.h5ad")
    assert f"leads by {messages.format_confidence_interval(baseline_file.lead)}, which is beyond the noise" in second
    assert third == "unchecked absent.h5ad file-missing"
    assert page.find_all("p", "warning")[0].text == score.notes[0]
    assert all(
        f"{name} {messages.format_confidence_interval(difference)}" in page.text
        for name, difference in baseline_file.lead.metrics.items()
    )
    assert {"1. good.h5ad", f"{baseline_file.total:.2f}"} <= set(page.get_figure("Models").svg_texts)
    section = page.find_all("section")[1]
    assert f"the reference's own cells, which score {score.unchanged:.2f}" in section.text
    assert baseline_file.why[0].evidence in section.text
    assert baseline_file.why[0].cause in section.get_figure("Points that each cause would win back").svg_texts
    assert {"Both populations", "Shares of types", "Positions at one scale", "Share of zeros"} <= set(
        section.figure_titles
    )
    assert section.figure_titles.count("Gene means") == 1 + ("released-copy" in baseline_file.codes)

    monkeypatch.setattr(layout, "render_svg", lambda figure_spec, figure_index: "")
    assert render_dom(pickle.loads(pickle.dumps(score))).figure_titles == page.figure_titles
    reloaded_page = render_dom(Score.model_validate_json(score.model_dump_json()))
    assert set(reloaded_page.figure_titles) == {
        "Models",
        "Leads",
        "Points that each cause would win back",
        "Genes that change most",
    }


@pytest.mark.slow
@pytest.mark.usefixtures("heart_embryo")
def test_target_plot_data_is_independent_of_prediction():
    target = anndata.read_h5ad("target.h5ad")
    target.obsm["spatial_3D"] = target.obsm["spatial_3D"] * 3
    scorer = vecheck.Scorer(target, *SCORING_INPUTS[1:], subsample=1)
    accurate, baseline = (scorer.score(name).target_plot_data for name in ("good.h5ad", "idle.h5ad"))
    assert accurate.other == baseline.other
    assert accurate.other.sampled == 450
    assert np.ptp(accurate.other.points) > 2 * np.ptp(accurate.own.points)
    fraction_errors = [
        np.abs(np.subtract(comparison.own.shares, comparison.other.shares)).sum() for comparison in (accurate, baseline)
    ]
    assert fraction_errors[0] < fraction_errors[1]


@pytest.mark.slow
@pytest.mark.usefixtures("heart_embryo", "stub_svg_rendering")
def test_target_plot_data_is_absent_from_json_and_report():
    file_score = vecheck.Scorer(*SCORING_INPUTS, subsample=0.5).score("good.h5ad")
    assert "Beside the target" in file_score._repr_html_()
    assert "target_plot_data" not in file_score.model_dump_json() + repr(file_score)
    assert "target" not in file_score.evidence.model_dump_json().replace("target_sum", "")
    report = Report(**{key: getattr(file_score, key) for key in Report.model_fields})
    assert "target" not in parse_html(report._repr_html_()).text


@pytest.mark.slow
@pytest.mark.usefixtures("stub_svg_rendering")
def test_backtest_page_shows_baselines_or_error_per_fold(heart_embryo):
    def predict_stage(stages, time):
        if time > 11:
            raise ValueError("no <b>model</b>")
        return anndata.read_h5ad("good.h5ad")

    stages = {9.5: "reference.h5ad", 10.5: "target.h5ad", 11.5: heart_embryo.sample(900, 12.5)}
    result = vecheck.backtest(predict_stage, stages, "contract.toml", subsample=0.5)
    page = parse_html(result._repr_html_())
    fold = result.folds[0]
    first, second = (element.text for element in page.find_all("li"))
    assert first == f"{fold.total:.2f} points E10.5 from E9.5 carry-forward {fold.baselines['carry-forward']:.2f}"
    assert second.startswith("failed E11.5 from E9.5, E10.5")
    scored_section, failed_section = page.find_all("section")
    assert "Both populations" in scored_section.figure_titles
    assert len(scored_section.find_all(css_class="metric")) == len(fold.metrics)
    assert "ValueError: no <b>model</b>" in failed_section.text
    assert f"E10.5 your model {fold.total:.2f}" in scores.build_folds_figure(result).alt_text


@pytest.mark.usefixtures("stub_svg_rendering")
def test_repair_fragment_is_embeddable_in_notebook():
    make_valid_prediction()[:, ::-1].copy().write_h5ad("a.h5ad")
    fragment = parse_html(vecheck.fix(Path("a.h5ad"), Path("b.h5ad"), make_small_contract())._repr_html_())
    assert fragment.text.startswith("Wrote b.h5ad:")
    assert fragment.find_all("div", "tex2jax_ignore")
    assert fragment.find_all("html") == []


@pytest.mark.usefixtures("stub_svg_rendering")
def test_score_page_omits_intervals_for_version_0_1_score():
    files = [
        {"path": "a", "contract": "T1", "verdict": "valid", "total": 60.2, "rank": 1},
        {"path": "b", "contract": "T1", "verdict": "valid", "total": 60.1, "rank": 2, "within_noise_of": "a"},
    ]
    page = render_dom(Score.model_validate({"files": files, "seeds": 1, "subsample": 0.1}))
    assert page.find_all("li")[1].text == "2. 60.10 points valid b within the noise of a"
    assert page.figure_titles == ["Models"]
    assert "interval" not in page.text


def test_score_page_distinguishes_paths_that_differ_in_the_middle():
    files = [
        {
            "path": f"runs/lr_{rate}_seed1/prediction.h5ad",
            "contract": "T1",
            "verdict": "valid",
            "total": 60,
            "rank": rank,
        }
        for rank, rate in enumerate(("0.001", "0.01"), 1)
    ]
    page = render_dom(Score.model_validate({"files": files, "seeds": 1, "subsample": 0.1}))
    assert [header.text for header in page.find_all("tbody")[0].find_all("th")] == [
        "…lr_0.001_seed1…",
        "…lr_0.01_seed1…",
    ]
    first, second = (text for text in page.get_figure("Models").svg_texts if "seed1" in text)
    assert ("_0.001_" in first, "_0.01_" in second) == (True, True)


@pytest.mark.usefixtures("heart_embryo")
def test_plot_data_of_score_equals_that_of_check_against_reference():
    _, reference, contract = SCORING_INPUTS
    plot_data = vecheck.Scorer(*SCORING_INPUTS, subsample=0.5).score("good.h5ad").evidence
    assert plot_data.stages
    assert plot_data == vecheck.check("good.h5ad", contract, against=reference).evidence
