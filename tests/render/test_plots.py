"""Figures plot the invalid data, and their captions count the omitted data."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata
import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure

import vecheck
from tests.render.dom import parse_html, render_dom
from tests.support import REPOSITORY_ROOT, run_subprocess, write_contract
from vecheck.fixtures import Embryo, save
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.fixtures.small import SMALL_EMBRYO, make_small_contract, make_valid_prediction
from vecheck.profiling.plot_data import OUTLIER_RELATIVE_DISTANCE
from vecheck.render.plots import canvas, genes, layout, matrix, spatial
from vecheck.rules import list_rules
from vecheck.schemas import Receipt, Reports
from vecheck.schemas.contract import CellRange
from vecheck.schemas.plot_data import SCATTER_GRID_SIZE

CONTRACT = make_small_contract().model_copy(update={"cells": CellRange()})


def check_adata(adata, contract=CONTRACT, **options):
    return vecheck.check(adata, contract, **options)


def get_finding_group(report, code):
    """Return the element that contains the finding `code` and its figures."""
    [match] = [
        group for group in render_dom(report).find_all(css_class="columns") if code in group.find_all("div")[0].text
    ]
    return match


def draw_and_get_axes(figure_spec):
    figure = Figure((canvas.FIGURE_WIDTH / 72, figure_spec.height / 72))
    figure_spec.draw(figure)
    return figure.axes


def test_cell_totals_figure_has_separate_bar_for_empty_cells():
    adata = make_valid_prediction()
    adata.X[::3] = 0
    report = check_adata(adata)
    figure = get_finding_group(report, "population-empty").get_figure("Implied library sizes")
    assert "The library size is 0 in 40 of 120 cells." in figure.text
    assert [
        bar.get_height() for bar in draw_and_get_axes(matrix.build_cell_totals_figure(report.evidence))[1].patches
    ] == [40]
    assert sum(report.evidence.log10_totals.counts) == 80


def test_cell_totals_figure_has_one_bar_and_labelled_axes_for_valid_file():
    plot_data = check_adata(make_valid_prediction()).evidence
    assert plot_data.log10_totals.counts == (120,)
    svg_texts = parse_html(canvas.render_svg(matrix.build_cell_totals_figure(plot_data), 1)).svg_texts
    assert svg_texts[:3] == ["1,000", "10k", "100k"]
    assert {"cells (log scale)", "1", "100", "expected 10,000"} <= set(svg_texts)


def test_value_histogram_includes_unsampled_extremes():
    adata = SMALL_EMBRYO.sample(1500)
    adata.X = adata.X.toarray()
    adata.X[1:21, 4] = -2
    adata.X[30, :3] = np.nan
    adata.X[31, 9] = 11
    report = check_adata(adata)
    plot_data = report.evidence
    figure_spec = matrix.build_value_histogram_figure(plot_data)
    value_axes, nonfinite_axes = draw_and_get_axes(figure_spec)
    assert value_axes.get_xlim()[0] < -2 < 11 < value_axes.get_xlim()[1]
    assert (
        value_axes.patches[-1].get_x(),
        value_axes.patches[-1].get_height(),
        nonfinite_axes.patches[0].get_height(),
    ) == (-2, 20, 3)
    assert plot_data.values.counts[-1] >= 1
    assert sum(plot_data.values.counts) == pytest.approx((adata.X > 0).sum(), rel=0.001)
    assert f"Not drawn: {(adata.X == 0).sum():,} zeros." in figure_spec.caption
    assert "values-nonfinite" in get_finding_group(report, "values-negative").text


def test_label_counts_figure_includes_missing_and_rare_unknown_labels():
    adata = make_valid_prediction()
    vocabulary = [f"type {index}" for index in range(20)]
    adata.obs["cell_type"] = [None] * 4 + ["Somitee"] + [vocabulary[index % 20] for index in range(115)]
    contract = make_small_contract(labels={"vocabulary": tuple(vocabulary)})
    report = check_adata(adata, contract)
    figure = get_finding_group(report, "labels-missing").get_figure("Labels")
    assert {"(no label)", "Somitee", "6 other labels"} <= set(figure.svg_texts)
    assert report.evidence.doubted_labels == ("Somitee",)
    assert sum(count for _, count in report.evidence.composition) + report.evidence.unlabelled == 120


def test_coordinates_figure_samples_interleaved_layers_and_keeps_units():
    adata = SMALL_EMBRYO.sample(3600)
    adata.obsm["spatial_3D"] = np.column_stack([np.random.default_rng(0).random((3600, 2)), np.arange(3600) % 3]) / 100
    plot_data = check_adata(adata).evidence
    assert np.unique(np.array(plot_data.points)[:, 2], return_counts=True)[1].min() > 300
    figure_spec = spatial.build_coordinates_figure(plot_data)
    assert "1,200 of the 3,600 cells" in figure_spec.caption
    assert figure_spec.caption.endswith(" × 0.02.")
    spans = [np.ptp(limits) for axes in draw_and_get_axes(figure_spec) for limits in (axes.get_xlim(), axes.get_ylim())]
    assert spans == pytest.approx([0.022] * 6)
    assert "0.007" in parse_html(canvas.render_svg(figure_spec, 1)).svg_texts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distance", "outlier_count"),
    [(0.9 * OUTLIER_RELATIVE_DISTANCE, 0), (1.1 * OUTLIER_RELATIVE_DISTANCE, 1), (1e30, 1)],
)
def test_coordinates_figure_counts_outliers_without_rescaling(distance, outlier_count):
    adata = make_valid_prediction()
    points = np.tile([[1.0, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]], (20, 1))
    points[0, 0] = distance
    points[1:3] = np.nan
    adata.obsm["spatial_3D"] = points
    report = check_adata(adata)
    plot_data = report.evidence
    assert (plot_data.strays, plot_data.unplaced, len(plot_data.points)) == (outlier_count, 2, 118 - outlier_count)
    assert np.ptp(draw_and_get_axes(spatial.build_coordinates_figure(plot_data))[0].get_xlim()) < 7
    text = get_finding_group(report, "coords-nonfinite").text
    assert "Not drawn: 2 cells whose position is NaN or infinite." in text
    assert ("Far outside the views: 1 cell" in text) == bool(outlier_count)


def test_gene_order_figure_is_displayed_and_other_figures_are_collapsed():
    report = check_adata(make_valid_prediction()[:, [1, 0, *range(2, 197)]].copy())
    page = render_dom(report)
    assert page.find_all(css_class="columns")[0].figure_titles == ["Order of the genes"]
    assert "In the panel's order: 195 genes. Out of place: 2. Missing from the file" in page.text
    assert sum(report.evidence.gene_order.missing.counts) == 3
    assert len(page.find_all("details", "other-figures")[0].figure_titles) == len(page.figure_titles) - 1


def test_figures_use_contract_keys_and_scale():
    adata = make_valid_prediction()
    adata.X = adata.layers["raw"]
    adata.obs["kind"] = adata.obs["cell_type"]
    adata.obsm["xyz"] = adata.obsm["spatial_3D"]
    tables = {"labels": {"column": "kind"}, "coordinates": {"key": "xyz"}}
    contract = make_small_contract(expression={"values": "counts", "max_total": 70_000}, **tables)
    text = render_dom(check_adata(adata, contract)).text
    assert all(expected in text for expected in ("obs['kind']", "obsm['xyz']", "sum of the counts", "at most 70,000"))
    assert not re.search("expm1|normalised|cell_type|spatial_3D|10,000", text)
    plot_data = check_adata(make_valid_prediction(), make_small_contract(expression={"target_sum": 1e6})).evidence
    assert "expected 1,000,000" in canvas.render_svg(matrix.build_cell_totals_figure(plot_data), 1)


@pytest.mark.slow
def test_comparison_figures_plot_every_gene_for_each_stage():
    embryo = Embryo(200, density=0.3)
    stages = [save(embryo.sample(300, day), Path(f"E{day}.h5ad")) for day in (8.5, 9.5)]
    adata = embryo.sample(300, 9.5, seed=1)
    adata.X = adata.X.toarray()
    adata.X[:, 17] = 7
    adata.obsm["spatial_3D"] /= 1000
    report = check_adata(adata, write_contract(embryo.genes, "T2:heart:val_extrap"), against=stages)
    assert get_finding_group(report, "released-size").figure_titles == ["Positions at one scale"] * 2
    last_stage = report.evidence.stages[1]
    assert (last_stage.name, last_stage.furthest[0], sum(last_stage.gene_means.counts)) == (
        "E9.5.h5ad",
        embryo.genes[17],
        200,
    )
    stage = anndata.read_h5ad(stages[1]).X.toarray()
    plotted_points = np.asarray(
        draw_and_get_axes(genes.build_gene_means_figure(last_stage))[0].collections[0].get_offsets()
    )
    assert plotted_points[plotted_points[:, 1].argmax()] == pytest.approx(
        [stage[:, 17].mean(), 7], abs=7 / SCATTER_GRID_SIZE
    )
    plotted_points = np.asarray(
        draw_and_get_axes(genes.build_zero_fractions_figure(last_stage))[0].collections[0].get_offsets()
    )
    assert np.abs(plotted_points - [(stage[:, 17] == 0).mean(), 0]).max(axis=1).min() < 1 / SCATTER_GRID_SIZE
    assert np.ptp(last_stage.other.points) / np.ptp(last_stage.own.points) == pytest.approx(1000, rel=0.3)
    assert [sum(row[column] for row in last_stage.labels) for column in (1, 2)] == pytest.approx([1, 1])


@pytest.mark.filterwarnings("error")
def test_label_counts_figure_escapes_labels():
    labels = ["$x^2$ and $\\frac{", "</text><script>1</script>", "심장", canvas.TEXT_COLOR, "a\x1b[31m\u202e"]
    adata = make_valid_prediction()
    adata.obs["cell_type"] = labels * 24
    page = render_dom(check_adata(adata))
    assert {*labels[:4], "a\\x1b[31m\\u202e"} <= set(page.get_figure("Labels").svg_texts)
    assert page.find_all("script") == []


def get_illustrated_codes():
    return {
        code
        for table in (layout.FILE_FIGURE_BUILDERS, layout.COMPARISON_FIGURE_BUILDERS)
        for codes in table.values()
        for code in codes
    }


def test_figure_builders_reference_registered_rules():
    assert get_illustrated_codes() - {rule.code for rule in list_rules()} == set()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning:matplotlib")
def test_file_figure_builders_illustrate_each_corruption_recipe(monkeypatch):
    monkeypatch.setattr(layout, "MAX_FILES_WITH_ALL_FIGURES", 0)
    remaining_codes = {code for codes in layout.FILE_FIGURE_BUILDERS.values() for code in codes}
    for name, recipe in CORRUPTION_RECIPES.items():
        code = name.partition(":")[0]
        if code in remaining_codes:
            path = Path(f"{code}.h5ad")
            recipe.write_file(path)
            assert get_finding_group(vecheck.check(path, recipe.contract), code).find_all("svg"), name
            remaining_codes.remove(code)
    assert remaining_codes == set()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("value", [0, np.nan, -3e38, 3e38, 1e-40])
def test_figures_render_constant_extreme_values(value):
    adata = make_valid_prediction()[:3].copy()
    adata.X[:] = value
    adata.obsm["spatial_3D"] = np.full((3, 3), value)
    report = check_adata(adata)
    assert report.verdict != "unchecked"
    assert {"Implied library sizes", "Positions"} <= set(render_dom(report).figure_titles)


def test_build_layout_prioritizes_invalid_files_and_counts_omitted_figures(monkeypatch):
    monkeypatch.setattr(layout, "MAX_FIGURES_PER_PAGE", 2)
    adata = make_valid_prediction()
    adata.X[0, 0] = -1
    valid = check_adata(make_valid_prediction())
    invalid = check_adata(adata)
    page = render_dom(Reports(files=(valid,) * 4 + (invalid,) * 3))
    assert [section.figure_titles for section in page.find_all("section")] == [["Values of X"]] * 2 + [[]] * 5
    assert re.findall(r"keep this page small: (\d) pictures", page.text) == ["3", "3"] + ["4"] * 5


@pytest.mark.parametrize(("extra_file_count", "expected_count"), [(0, 4), (1, 0)])
def test_build_layout_omits_other_figures_above_file_limit(extra_file_count, expected_count):
    renderer = layout.PageFigureRenderer(layout.MAX_FILES_WITH_ALL_FIGURES + extra_file_count)
    assert len(renderer.build_layout(check_adata(make_valid_prediction())).other_figures) == expected_count


def test_report_page_renders_version_0_1_receipt_with_note():
    receipt = Receipt.model_validate_json((REPOSITORY_ROOT / "tests/submissions/receipt_1.json").read_text())
    page = render_dom(receipt.report.model_copy(update={"evidence": receipt.evidence}))
    assert "Implied library sizes" in page.figure_titles
    assert "An earlier version of vecheck checked this file." in page.text


def test_render_svg_is_isolated_from_caller_rc_params():
    figure_spec = matrix.build_cell_totals_figure(check_adata(make_valid_prediction()).evidence)
    expected_svg = canvas.render_svg(figure_spec, 1)
    with mpl.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight"}), ThreadPoolExecutor(2) as pool:
        before = mpl.rcParams.copy()
        assert list(pool.map(canvas.render_svg, [figure_spec] * 2, [1] * 2)) == [expected_svg] * 2
        assert dict.__eq__(mpl.rcParams, before)
    assert "<style" not in expected_svg
    assert canvas.TEXT_COLOR not in expected_svg


@pytest.mark.slow
def test_html_rendering_imports_matplotlib_lazily_without_pyplot():
    save(make_valid_prediction(), Path("a.h5ad"))
    script = (
        "import sys, vecheck\nreport = vecheck.check('a.h5ad')\nprint('matplotlib' in sys.modules)\n"
        "report._repr_html_()\nprint('matplotlib' in sys.modules, 'matplotlib.pyplot' in sys.modules)"
    )
    assert run_subprocess(sys.executable, "-c", script).stdout.split() == ["False", "True", "False"]


@pytest.mark.slow
def test_legend_css_colors_match_figure_colors():
    style = (REPOSITORY_ROOT / "validator/render/templates/results.css").read_text()
    assert dict(re.findall(r"\.legend \.([\w-]+) { --dot: (#\w+)", style)) == {
        "series-prediction": canvas.PREDICTION_COLOR,
        "series-comparison": canvas.COMPARISON_COLOR,
        "series-error": canvas.ERROR_COLOR,
    }
