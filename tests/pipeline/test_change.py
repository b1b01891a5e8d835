"""The `change` key of a report: its values, its rendering in each format, and its privacy."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import sparse

import vecheck
from tests.support import write_contract
from vecheck.fixtures import save
from vecheck.fixtures.samples import make_contract_for_sample, simulate_stage_pair
from vecheck.profiling import change as change_module
from vecheck.render.change import format_change_lines
from vecheck.render.html import render_html
from vecheck.submissions.messages import to_public_report

STAGE_PAIR = simulate_stage_pair(120, 1200, density=0.25)
RELEASED = STAGE_PAIR.released.replace_coordinates(None)
LATER = STAGE_PAIR.later.replace_coordinates(None)
CONTRACT = make_contract_for_sample(LATER)


def check_sample(sample, *stages, contract=CONTRACT):
    return vecheck.check(sample.to_anndata(), contract, against=[stage.to_anndata() for stage in stages])


@pytest.fixture
def check_arguments():
    for name, sample in {"stage": RELEASED, "copy": RELEASED.take(np.arange(900)), "later": LATER}.items():
        save(sample.to_anndata(), Path(f"{name}.h5ad"))
    return ["-c", str(write_contract(LATER.genes)), "--against", "stage.h5ad"]


def test_change_matches_direct_computation():
    change = check_sample(LATER, RELEASED).change
    differences = LATER.x.mean(axis=0, dtype=float) - RELEASED.x.mean(axis=0, dtype=float)
    for genes, columns in ((change.genes_up, np.argsort(-differences)), (change.genes_down, np.argsort(differences))):
        assert [item.gene for item in genes] == [LATER.genes[column] for column in columns[:10]]
        assert [item.difference for item in genes] == pytest.approx(differences[columns[:10]], abs=1e-4)
    assert change.detected_gene_ratio == pytest.approx((LATER.x > 0).mean() / (RELEASED.x > 0).mean(), abs=1e-4)
    assert (change.trend_correlation, change.knockout, change.copied_stage) == (None, None, None)


def test_change_is_null_without_comparison():
    assert (check_sample(LATER).change, check_sample(LATER.take(np.arange(20)), RELEASED).change) == (None, None)


def test_change_reports_sample_size_of_large_matrix(monkeypatch):
    monkeypatch.setattr(change_module, "_MAX_FULL_PASS_ENTRIES", 0)
    assert "in 1,000 sampled cells" in format_change_lines(check_sample(LATER, RELEASED))[0]


@pytest.mark.parametrize("direction", [1, -1])
def test_trend_correlation_has_sign_of_change(direction):
    trend = LATER.x.mean(axis=0) - RELEASED.x.mean(axis=0)
    prediction = LATER.replace_x((LATER.x + direction * trend).clip(0))
    expected = np.corrcoef(prediction.x.mean(axis=0) - LATER.x.mean(axis=0), trend)[0, 1]
    correlation = check_sample(prediction, RELEASED, LATER).change.trend_correlation
    assert (correlation, np.sign(correlation)) == (pytest.approx(expected, abs=1e-3), direction)


def test_change_of_last_stage_copy_is_empty():
    report = check_sample(LATER, RELEASED, LATER)
    assert (report.change.genes_up, report.change.genes_down, report.change.trend_correlation) == ((), (), None)
    assert "no correlation" in "".join(format_change_lines(report))


@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
def test_distinct_cell_count_covers_all_cells(layout):
    x = LATER.x[np.random.default_rng(0).integers(0, 900, 1200)]
    x[0] = np.roll(x[1], 1)  # the same total in other genes
    path = save(LATER.replace_x(x).to_anndata(), Path("a.h5ad"), layout)
    report = vecheck.check(path, CONTRACT, against=RELEASED.to_anndata())
    assert report.change.distinct_cell_count == len(np.unique(x, axis=0))


def test_distinct_cell_count_ignores_stored_negative_zero():
    adata = LATER.to_anndata()
    adata.X = sparse.csr_matrix(np.tile(LATER.x[:100], (12, 1)) + 1)
    adata.X.data -= 1
    adata.X.data[np.flatnonzero(adata.X.data == 0)[0]] = -0.0
    assert vecheck.check(adata, CONTRACT, against=RELEASED.to_anndata()).change.distinct_cell_count == 100


def test_knockout_gives_change_of_contract_gene():
    contract = CONTRACT.model_copy(update={"knockout": LATER.genes[7]})
    report = check_sample(RELEASED.replace_x(RELEASED.x * (np.arange(120) != 7)), RELEASED, contract=contract)
    mean = RELEASED.x[:, 7].mean()
    assert report.change.knockout.difference == pytest.approx(-mean, abs=1e-4)
    assert f"Knocked-out gene: {LATER.genes[7]!r} {-mean:+.2f}, from {mean:.2f} to 0.00" in format_change_lines(report)
    assert contract.compute_sha256() == CONTRACT.compute_sha256()


@pytest.mark.parametrize(("board", "gene"), [("T3:gata4", "Gata4"), ("T3:bcatenin", "Ctnnb1")])
def test_knockout_outside_panel_is_stated(board, gene):
    report = check_sample(STAGE_PAIR.later, STAGE_PAIR.released, contract=make_contract_for_sample(LATER, board))
    assert f"Knocked-out gene: '{gene}' is not in the panel" in format_change_lines(report)


def test_check_quiet_shows_only_valid_copy(run_cli, check_arguments):
    result = run_cli("check", "copy.h5ad", "later.h5ad", "--quiet", *check_arguments)
    assert result.exit_status == 0
    assert "Copy: the cells are those of stage.h5ad" in result.stdout
    assert "later.h5ad" not in result.stdout


def test_check_prints_change_in_every_format(run_cli, check_arguments):
    outputs = {
        name: run_cli("check", "later.h5ad", "--format", name, *check_arguments)
        for name in ("text", "github", "junit", "json")
    }
    report = vecheck.Report.model_validate(outputs["json"].json["files"][0])
    junit_text = ElementTree.fromstring(outputs["junit"].stdout).findtext(".//system-out")
    lines = format_change_lines(report)
    assert len(lines) == 5
    for text in (outputs["text"].stdout, outputs["github"].stdout, junit_text):
        assert [line for line in lines if line not in text] == []


@pytest.mark.slow
def test_render_html_shows_change_figure_and_escapes_names():
    report = check_sample(LATER, RELEASED)
    gene = report.change.genes_up[0].model_copy(update={"gene": "<i>\x1b"})
    change = report.change.model_copy(update={"stage": "<u>\x1b", "genes_up": (gene,)})
    page = render_html(report.model_copy(update={"change": change, "evidence": None}))
    assert all(text in page for text in ("Genes that change most", "<svg", "Distinct cells: 1,200 of 1,200"))
    assert not any(text in page for text in ("<i>", "<u>", "\x1b"))


def test_to_public_report_omits_change_from_reference():
    result = vecheck.Scorer(LATER.to_anndata(), RELEASED.to_anndata(), CONTRACT, seeds=1).score(LATER.x[:200] * 0.99)
    assert result.change.stage == "the reference"
    assert to_public_report(result).change is None
    assert result.change.genes_up[0].gene not in vecheck.participant_message(result)
