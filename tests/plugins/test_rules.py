"""The rules of plug-ins: what they receive, how they are reported, and how they fail."""

import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

import vecheck
from tests.plugins.packages import format_rule_source, make_prediction, write_plugin_contract
from tests.support import get_finding
from vecheck.fixtures import save
from vecheck.pipeline import plugin_data
from vecheck.pipeline.validate import validate_input

RECORDING_SOURCE = "calls = []\n" + format_rule_source(
    "lab-rule", "calls.append((submission.shape, submission.var_names, submission.obs, [*submission.iter_blocks()]))"
)


def record_submission(data):
    assert validate_input(data, vecheck.load_contract(write_plugin_contract("lab"))).report.accepted
    [call] = sys.modules["lab_lab"].calls
    return call


def test_check_reports_documented_rules(documented_plugin):
    contract = write_plugin_contract("mylab")
    report = vecheck.check(make_prediction(), contract)
    finding = get_finding(report, "mylab-donor")
    assert (report.verdict, report.contract_plugins) == ("invalid", {"mylab": "1.0"})
    assert (finding.location, finding.message, finding.hint) == (
        "/obs",
        "obs has no column 'donor'.",
        "Add obs['donor'].",
    )
    adata = make_prediction(donor="D1")
    assert vecheck.check(adata, contract).verdict == "valid"
    adata.X = adata.X.toarray()
    adata.X[:3] = 0
    assert get_finding(vecheck.check(adata, contract), "mylab-few-genes").count == 3


def test_check_applies_contract_severity_to_plugin_rule(documented_plugin):
    contract = write_plugin_contract("mylab", extra_toml='[severity]\nmylab-donor = "warning"\n')
    assert vecheck.check(make_prediction(), contract).verdict == "suspect"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["csr", "csc+gzip", "dense", "dense+gzip", None])
def test_iter_blocks_yields_rows_in_order(layout, install_plugin, monkeypatch):
    monkeypatch.setattr(plugin_data, "_VALUES_PER_BLOCK", 7 * 120)
    install_plugin(RECORDING_SOURCE)
    adata = make_prediction()
    shape, var_names, _, blocks = record_submission(save(adata, "prediction.h5ad", layout) if layout else adata)
    assert (shape, list(var_names), len(blocks)) == (adata.shape, list(adata.var_names), 29)
    np.testing.assert_array_equal(np.vstack(blocks), adata.X.toarray(), strict=True)


def test_submission_obs_equals_anndata_obs(install_plugin):
    install_plugin(RECORDING_SOURCE)
    adata = make_prediction(
        text=[f"é{index}" for index in range(200)],
        integer=np.arange(200, dtype=np.int16),
        real=[0.5, np.nan] * 100,
        complex_number=[1j, 2] * 100,
        flag=[True, False] * 100,
        category=pd.Categorical(["b", None] * 100, ["c", "b"], ordered=True),
        numeric_category=pd.Categorical([3, 5] * 100),
        nullable_integer=pd.array([1, None] * 100, "Int32"),
        nullable_flag=pd.array([True, None] * 100, "boolean"),
    )
    path = save(adata, "prediction.h5ad")
    pd.testing.assert_frame_equal(record_submission(path)[2], anndata.read_h5ad(path).obs)


def test_rule_cannot_modify_input_or_later_rule(install_plugin):
    modification = "submission.obs.loc[:, 'donor'] = 'D2'; next(submission.iter_blocks())[:] = -1"
    verification = "assert set(submission.obs.donor) == {'D1'} and next(submission.iter_blocks()).min() == 0"
    install_plugin(format_rule_source("lab-a", modification) + format_rule_source("lab-b", verification))
    adata = make_prediction(donor="D1")
    adata.X = adata.X.toarray()
    assert validate_input(adata, vecheck.load_contract(write_plugin_contract("lab"))).report.verdict == "valid"
    assert (set(adata.obs["donor"]), adata.X.min()) == ({"D1"}, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("submission.obs['absent']", "KeyError: 'absent'"),
        ("raise SystemExit(0)", "SystemExit: 0"),
        ("yield Violation('/', 'Found.', severity='note'); 1 / 0", "ZeroDivisionError"),
        ("yield 'Found.'", "must yield Violation objects, got str"),
        ("return False", "TypeError"),
        ("yield Violation('/', 3)", "must be strings"),
        ("yield Violation('/', 'Found.', severity='fatal')", "`severity` must be one of"),
    ],
)
def test_check_is_unchecked_if_rule_fails(body, expected_message, install_plugin, run_cli):
    install_plugin(format_rule_source("lab-rule", body))
    contract = write_plugin_contract("lab", extra_toml='[severity]\nlab-rule = "note"\n')
    result = run_cli("check --format json", save(make_prediction(), "prediction.h5ad"), "-c", contract)
    [report] = result.json["files"]
    assert (result.exit_status, report["verdict"]) == (2, "unchecked")
    assert "the plug-in rule lab-rule raised" in report["findings"][0]["message"]
    assert expected_message in report["findings"][0]["message"]


def test_check_keeps_most_severe_violations(install_plugin):
    body = "yield from (Violation('/', 'Found.', severity='note' if index else None) for index in range(99, -1, -1))"
    install_plugin(format_rule_source("lab-rule", body))
    report = vecheck.check(make_prediction(), write_plugin_contract("lab"))
    messages = [finding.message for finding in report.findings if finding.code == "lab-rule"]
    assert (report.verdict, messages) == ("invalid", ["Found."] * 4 + ["Found. The rule found 95 more violations."])


def test_check_skips_plugin_rules_for_unreadable_file(documented_plugin, tmp_path):
    (tmp_path / "empty.h5ad").touch()
    report = vecheck.check("empty.h5ad", write_plugin_contract("mylab"))
    assert report.verdict == "invalid"
    assert "mylab-donor" in report.skipped[0].codes


def test_check_does_not_blame_plugin_for_corrupted_column(documented_plugin):
    with h5py.File(save(make_prediction(donor=pd.Categorical(["D1"] * 200)), "prediction.h5ad"), "r+") as file:
        file["obs/donor/codes"][0] = 9
    report = vecheck.check("prediction.h5ad", write_plugin_contract("mylab"))
    assert (report.verdict, report.codes) == ("invalid", {"file-encoding"})


def test_fix_repairs_file_that_makes_rule_raise(install_plugin):
    install_plugin(format_rule_source("lab-rule", "assert submission.var_names[0] == 'Gene0'"))
    path, contract = save(make_prediction()[:, ::-1].copy(), "prediction.h5ad"), write_plugin_contract("lab")
    report = vecheck.check(path, contract)
    assert (report.verdict, "vecheck fix" in get_finding(report, "genes-order").hint) == ("unchecked", True)
    assert vecheck.fix(path, "fixed.h5ad", contract).report.verdict == "valid"


def test_check_runs_no_plugin_rule_on_released_stage(install_plugin, ground_truth):
    install_plugin(RECORDING_SOURCE)
    assert vecheck.check(make_prediction(), write_plugin_contract("lab"), against=ground_truth["reference"]).accepted
    assert [shape for shape, *_ in sys.modules["lab_lab"].calls] == [(200, 120)]


def test_fix_reports_plugin_finding_on_copy(documented_plugin):
    result = vecheck.fix(make_prediction()[:, ::-1], "fixed.h5ad", write_plugin_contract("mylab"))
    assert ([change.step for change in result.changes], result.report.codes) == (["reorder"], {"mylab-donor"})


def test_rules_explains_plugin_rules_and_metrics(documented_plugin, run_cli):
    write_plugin_contract("mylab")
    rules = run_cli("rules mylab -c contract.toml --format json").json["rules"]
    assert [(rule["code"], rule["reason"], rule["sample"]) for rule in rules] == [
        ("mylab-donor", "", None),
        ("mylab-few-genes", "The lab removed such cells from the target.", None),
    ]
    assert "The column obs['donor'] is missing." in run_cli("rules mylab-donor -c contract.toml").stdout
    assert "### mylab-donor" in run_cli("rules -c contract.toml --format markdown").stdout
    assert "Mean absolute difference" in run_cli("rules mean_absolute_error -c contract.toml").stdout
    assert "mylab" not in run_cli("rules").stdout
    assert "pass its --contract" in run_cli("rules mylab").stderr


def test_rules_uses_project_contract(documented_plugin, run_cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f'[tool.vecheck]\ncontract = "{write_plugin_contract("mylab")}"\n')
    assert "mylab-donor" in run_cli("rules").stdout
