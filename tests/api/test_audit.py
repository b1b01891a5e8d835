"""`audit_contract` and `vecheck audit`. Boards that a plug-in breaks are in tests/plugins/test_audit.py."""

import csv
import io
from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.challenges.screens import write_arc_contract
from tests.support import write_contract
from vecheck import VecheckError
from vecheck.fixtures import Embryo, save
from vecheck.render import render_result
from vecheck.schemas import Audit
from vecheck.scoring.controls import CONTROLS
from vecheck.scoring.dataset import CellDataset

pytestmark = pytest.mark.slow

EMBRYO = Embryo(60, density=0.3)
TARGET, REFERENCE = EMBRYO.sample(400, 10.5), EMBRYO.sample(300, 9.5)
AUDIT_COMMAND = "audit --target target.h5ad --reference reference.h5ad -c contract.toml"


def write_fast_contract(extra_toml="", direction="higher", extends="T1:val"):
    """Write a contract that ranks only metrics of the gene means, which are cheap."""
    metrics_toml = (
        '[scoring.metrics]\npseudobulk_mae = { weight = 0.5, better = "lower" }\n'
        f'de_direction = {{ weight = 0.5, better = "{direction}" }}\n'
    )
    return write_contract(EMBRYO.genes, extends, extra_toml + metrics_toml)


@pytest.fixture
def stage_files():
    save(TARGET, "target.h5ad")
    save(REFERENCE, "reference.h5ad", "csc")


def test_audit_contract_passes_sound_spatial_board():
    audit = vecheck.audit_contract(TARGET, REFERENCE, write_contract(EMBRYO.genes, "T2:heart:val_extrap"))
    assert audit.findings == ()
    assert [control.name for control in audit.controls] == [control.name for control in CONTROLS]
    assert audit.controls[-1].total != audit.unchanged == pytest.approx(50)
    assert list(audit.ladder_totals) == sorted(audit.ladder_totals)
    assert audit.ladder_totals[-1] > 95
    assert len(audit.metrics) == 8
    assert all(0 < metric.dynamic_range < 1 and metric.orders_ladder for metric in audit.metrics.values())


def test_audit_contract_agrees_with_scorer():
    contract = write_fast_contract()
    audit = vecheck.audit_contract(TARGET, REFERENCE, contract, subsample=0.5)
    scorer = vecheck.Scorer(TARGET, REFERENCE, contract, seeds=5, subsample=0.5)
    score = scorer.score(CONTROLS[1].build(CellDataset(REFERENCE.X), 0).x)
    assert (audit.unchanged, audit.controls[1].total) == pytest.approx((scorer.unchanged, score.total), abs=0.01)
    anchors = score.metrics["pseudobulk_mae"]
    assert audit.metrics["pseudobulk_mae"].dynamic_range == pytest.approx(1 - anchors.ceiling / anchors.floor)
    assert "lattice" not in [control.name for control in audit.controls]


def test_audit_contract_recommendation_narrows_resolution_when_followed():
    board = EMBRYO.sample(1500, 10.5), EMBRYO.sample(1500, 9.5), write_fast_contract()
    audit = vecheck.audit_contract(*board, seeds=1, subsample=0.1)
    assert {option.subsample for option in audit.sampling_options} == {0.1, "auto"}
    followed = vecheck.audit_contract(*board, seeds=audit.recommended.seeds, subsample=audit.recommended.subsample)
    assert followed.resolution == pytest.approx(audit.recommended.resolution, rel=0.3)
    assert followed.resolution < 0.8 * audit.resolution


def test_audit_contract_averages_groups_and_omits_unusable_group():
    contract = write_fast_contract('[scoring]\ngroup_by = ["day"]\n')
    parts = {"late": TARGET, "early": EMBRYO.sample(300, 10), "single": TARGET[:1]}
    target = anndata.concat(parts, label="day", index_unique="-")
    audit = vecheck.audit_contract(target, REFERENCE, contract)
    assert audit.findings == ()
    assert "1 of 3 groups ('single') were left out" in audit.notes[0]
    contract = write_fast_contract()
    group_totals = [
        vecheck.audit_contract(parts[day], REFERENCE, contract).controls[1].total for day in list(parts)[:2]
    ]
    assert audit.controls[1].total == pytest.approx(np.mean(group_totals))


def test_audit_contract_uses_fixed_anchors_but_measures_dynamic_range():
    expected = vecheck.audit_contract(TARGET, REFERENCE, write_fast_contract())
    contract = write_fast_contract("[scoring.anchors]\nde_direction = { floor = 0.5, ceiling = 1.0 }\n")
    audit = vecheck.audit_contract(TARGET, REFERENCE, contract)
    assert audit.unchanged == pytest.approx(25 + 50 / 3)
    assert audit.metrics["de_direction"].dynamic_range == expected.metrics["de_direction"].dynamic_range


def test_audit_command_names_inverted_metric(run_cli, stage_files):
    write_fast_contract(direction="lower")
    result = run_cli(AUDIT_COMMAND, "--format", "json")
    audit = Audit.model_validate(result.json)
    assert result.exit_status == 3
    assert ("ladder-not-ordered", "de_direction") in [(finding.code, finding.metric) for finding in audit.findings]
    assert audit.metrics["de_direction"].dynamic_range == 0
    assert next(csv.DictReader(io.StringIO(render_result(audit, "csv"))))["points:pseudobulk_mae"] == "50.0"
    page = render_result(audit, "html")
    assert (page.count("<svg"), "de_direction cannot order the ladder" in page) == (4, True)


@pytest.mark.parametrize("name", ["audit.txt", "audit.json", "audit.csv", "audit.html"])
def test_audit_command_writes_replaceable_output(run_cli, stage_files, name):
    write_fast_contract()
    result = run_cli(AUDIT_COMMAND, "-o", name)
    assert (result.exit_status, "The board passes" in result.stderr) == (0, True)
    assert "gene-means-shrunk" in Path(name).read_text(encoding="utf-8")
    assert "--seeds must be a positive integer" in run_cli(AUDIT_COMMAND, "-o", name, "--seeds", 0).stderr


def test_audit_command_never_replaces_target(run_cli, stage_files):
    write_fast_contract()
    assert run_cli(AUDIT_COMMAND, "--force", "-o", "target.h5ad").exit_status == 2


def test_audit_contract_rejects_unusable_input():
    contract = write_fast_contract()
    with pytest.raises(VecheckError, match="needs `reference`"):
        vecheck.audit_contract(TARGET, None, contract)
    with pytest.raises(VecheckError, match="leaves 0 target"):
        vecheck.audit_contract(TARGET, REFERENCE, contract, subsample=0.001)


def test_audit_command_rejects_arc_contract(run_cli, stage_files):
    result = run_cli("audit --target target.h5ad -c", write_arc_contract(EMBRYO.genes, ["non-targeting", "Gene1"]))
    assert (result.exit_status, "Arc cannot be audited" in result.stderr) == (2, True)
