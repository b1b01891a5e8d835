"""The audit of boards that a plug-in's metric breaks."""

import pytest

import vecheck
from tests.plugins.packages import format_metric_source, write_plugin_contract
from vecheck import VecheckError
from vecheck.render import render_result

pytestmark = pytest.mark.slow

TWO_METRICS_TOML = (
    '[scoring.metrics]\ncustom = { weight = 0.5, better = "lower" }\n'
    'pseudobulk_mae = { weight = 0.5, better = "lower" }\n'
)


@pytest.fixture
def audit_metric(install_plugin, ground_truth):
    def audit_metric(body):
        install_plugin(format_metric_source(body))
        return vecheck.audit_contract(
            **ground_truth, contract=write_plugin_contract("lab", extra_toml=TWO_METRICS_TOML)
        )

    return audit_metric


def test_audit_contract_measures_metric_that_reads_obs(audit_metric):
    audit = audit_metric(
        "assert len(inputs.prediction.obs) == len(inputs.prediction.X); "
        "return ((inputs.prediction.gene_means - inputs.target.gene_means) ** 2).mean()"
    )
    assert audit.metrics["custom"].orders_ladder
    assert audit.metrics["custom"].dynamic_range > 0.8


def test_audit_contract_names_metric_that_rewards_mean_cell(audit_metric):
    audit = audit_metric("return ((inputs.prediction.X - inputs.target.gene_means) ** 2).mean()")
    finding = audit.findings[0]
    assert (finding.code, finding.metric) == ("control-beats-unchanged", "custom")
    [control] = [control for control in audit.controls if control.name == "mean-cell"]
    assert (control.total, control.beats_unchanged) == (pytest.approx(75, abs=1), True)


@pytest.mark.parametrize(
    "body",
    [
        "return 1.0",
        "return float('nan')",
        "return __import__('zlib').crc32(inputs.prediction.X.tobytes() + inputs.target.X.tobytes()) / 2**32",
    ],
    ids=["constant", "undefined", "noise"],
)
def test_audit_contract_names_metric_without_order(audit_metric, body):
    audit = audit_metric(body)
    assert [finding.metric for finding in audit.findings if finding.code == "ladder-not-ordered"] == ["custom"]
    assert audit.metrics["pseudobulk_mae"].orders_ladder


def test_audit_contract_warns_if_one_seed_is_usable(audit_metric):
    audit = audit_metric(
        "return 1.0 if inputs.seed else abs(inputs.prediction.gene_means - inputs.target.gene_means).max()"
    )
    assert any("only one seed is usable" in note for note in audit.notes)
    assert "under only 1 of 5 seeds" in audit.findings[-1].message


def test_audit_command_names_only_metric_of_board_without_total(install_plugin, ground_truth, run_cli):
    install_plugin(format_metric_source("return 1.0"))
    contract = write_plugin_contract("lab", metric="custom")
    result = run_cli("audit --target", ground_truth["target"], "--reference", ground_truth["reference"], "-c", contract)
    assert (result.exit_status, "custom cannot order the ladder" in result.stdout) == (3, True)
    audit = vecheck.audit_contract(**ground_truth, contract=contract)
    assert (audit.controls, audit.resolution, audit.metrics["custom"].dynamic_range) == ((), None, 0)
    assert "custom cannot order the ladder" in render_result(audit, "html")
    assert render_result(audit, "csv") == "control,total,gain,margin,points:custom\n"


def test_audit_contract_names_control_on_which_metric_raises(audit_metric):
    with pytest.raises(VecheckError, match=r"control mean-cell .* custom raised ZeroDivisionError"):
        audit_metric(
            "return abs(inputs.prediction.gene_means - inputs.target.gene_means).mean() "
            "+ 0 / int((inputs.prediction.X == 0).mean() > 0.3)"
        )
