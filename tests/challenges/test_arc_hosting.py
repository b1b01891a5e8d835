"""`intake`, `rank`, the bundles, `rules` and plug-ins under a contract that extends arc:2026."""

from pathlib import Path

import pytest

import vecheck
from tests.challenges.screens import PERTURBATIONS, simulate_screen, write_arc_contract
from tests.platforms.simulators import run_codabench
from vecheck.challenges.arc.metrics import METRIC_NAMES
from vecheck.cli import main
from vecheck.fixtures import save
from vecheck.platforms import sample
from vecheck.schemas import ContractError

PREDICTION = simulate_screen(1, effect_size=0.5)


@pytest.fixture
def contract():
    return write_arc_contract(PREDICTION.var_names, PERTURBATIONS, "A", (40, 40))


@pytest.fixture
def target():
    return save(simulate_screen(2, control_count=80), "target.h5ad")


@pytest.mark.slow
def test_intake_scores_and_ranks_without_reference(contract, target):
    predictions = {"a": simulate_screen(3), "b": PREDICTION, "c": PREDICTION[1:].copy()}
    for team, prediction in predictions.items():
        Path("inbox", team).mkdir(parents=True)
        save(prediction, f"inbox/{team}/p.h5ad")
    files = vecheck.intake("inbox", "results", contract, target=target).files
    expected = vecheck.Scorer(target, contract=contract).compare(predictions).files
    assert [file.total for file in files] == pytest.approx([file.total for file in expected])
    assert vecheck.participant_message(files[0]).splitlines()[1:] == ["It meets the contract, and was accepted."]
    repeated_run = vecheck.intake("inbox", "results")
    assert (repeated_run.newly_checked, repeated_run.files[0].total) == (0, files[0].total)
    assert [(team.team, team.total) for team in vecheck.rank_teams("results").teams] == [
        (team, pytest.approx(file.total)) for team, file in zip("ab", files[:2], strict=True)
    ]


@pytest.mark.parametrize("options", [{"reference": "target.h5ad"}, {"seeds": 2}, {"subsample": 0.5}])
def test_intake_rejects_option_that_does_not_apply(contract, target, options):
    Path("inbox").mkdir()
    with pytest.raises(vecheck.VecheckError, match=f"`{next(iter(options))}` does not apply to Arc"):
        vecheck.intake("inbox", "results", contract, target=target, **options)


@pytest.mark.slow
def test_bundle_scores_its_sample_submission(contract, target, capfd):
    assert main(["platform", "codabench", "--output=bundle", f"--contract={contract}", f"--target={target}"]) == 0
    sample_path = Path("bundle/starting_kit/sample_submission.h5ad").resolve()
    expected = vecheck.Scorer(target, contract="bundle/starting_kit/Arc.toml").score(sample_path)
    capfd.readouterr()
    view = run_codabench(Path("bundle").resolve(), sample_path, capfd)
    expected_points = [expected.total, *(metric.points for metric in expected.metrics.values())]
    assert list(view.scores.values()) == pytest.approx(expected_points, abs=0.01)
    assert not any(text in view.all_output for text in ("target.h5ad", *PERTURBATIONS))


def test_sample_submission_is_valid_if_it_extends_simulated_cells(contract, monkeypatch):
    monkeypatch.setattr(sample, "_MAX_SIMULATED_VALUES", 30 * PREDICTION.n_vars)
    assert sample.build_sample_submission(vecheck.load_contract(contract)).notes == []


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_rules_explains_metric_only_under_arc_contract(contract, run_cli, name):
    assert "is better." in " ".join(run_cli(f"rules {name} -c {contract}").stdout.split())
    assert run_cli(f"rules {name}").exit_status == 2


@pytest.mark.parametrize("setting", ['metrics.custom = { weight = 1, better = "lower" }', "group_by = []"])
def test_contract_rejects_scoring_table(contract, setting):
    contract.write_text(f"{contract.read_text()}scoring.{setting}\n")
    with pytest.raises(ContractError, match=r"fixes its six metrics and its groups, so remove \[scoring\]"):
        vecheck.load_contract(contract)


def test_metrics_warn_that_leak_severity_has_no_effect(contract, target):
    contract.write_text(f'{contract.read_text()}severity.population-target-cells = "error"\n')
    notes = vecheck.metrics(PREDICTION, target, contract=contract).notes
    assert "severity.population-target-cells has no effect" in " ".join(notes)
