"""Common mistakes on the command line and in the project settings."""

import sys
from pathlib import Path

import pytest

import vecheck

GROUND_TRUTH_OPTIONS = "--target target.h5ad --reference reference.h5ad -c contract.toml"


def write_settings(text):
    Path("pyproject.toml").write_text(f'[tool.vecheck]\ncontract = "contract.toml"\n{text}')


@pytest.mark.usefixtures("heart_embryo")
@pytest.mark.parametrize("board", ["contrat.toml", "T3:gata", "E9.5", "*.h5ad"])
def test_settings_reject_against_key_that_is_no_board(run_cli, board):
    write_settings(f'[tool.vecheck.against]\n"{board}" = "reference.h5ad"')
    result = run_cli("check good.h5ad --quiet")
    assert result.exit_status == 2
    assert f"tool.vecheck.against: '{board}' is neither a contract file nor a built-in" in result.stderr


@pytest.mark.usefixtures("heart_embryo")
@pytest.mark.parametrize("board", ["t3:GATA4", "other.toml", "My other"])
def test_settings_ignore_stages_of_other_board(run_cli, board):
    Path("other.toml").write_text('extends = "T1"\nname = "my other"')
    write_settings(f'paths."t1/*" = "other.toml"\nagainst."{board}" = "absent.h5ad"')
    assert run_cli("check good.h5ad").exit_status == 0


@pytest.mark.parametrize(("table", "key"), [("paths", "against"), ("paths", "genes"), ("against", "contract")])
def test_settings_reject_key_in_wrong_table(run_cli, table, key):
    write_settings(f'[tool.vecheck.{table}]\n{key} = "x"')
    assert f"'{key}' is in the wrong table. Move its line up" in run_cli("check good.h5ad").stderr


@pytest.mark.usefixtures("heart_embryo")
def test_check_rejects_h5ad_as_contract():
    with pytest.raises(vecheck.VecheckError, match=r"reference\.h5ad is an \.h5ad file, not a contract"):
        vecheck.check("good.h5ad", "reference.h5ad")


@pytest.mark.parametrize("command", ["score a.h5ad", "intake in -o out", "platform synapse -o out"])
def test_seed_option_is_not_expanded_to_seeds(run_cli, command):
    result = run_cli(f"{command} {GROUND_TRUTH_OPTIONS} --seed 42")
    assert (result.exit_status, "takes no single seed" in result.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.usefixtures("heart_embryo")
@pytest.mark.parametrize(
    ("command", "output", "expected_message"),
    [
        ("check good.h5ad", "new.h5ad", "not a .h5ad file"),
        ("check good.h5ad", "new.XLSX", "not a .XLSX file"),
        ("check good.h5ad", "out/", "names a directory"),
        ("fix good.h5ad", "out/", "names a directory"),
        ("baseline carry-forward good.h5ad", "out/", "names a directory"),
        ("contract init --from good.h5ad", "out/", "names a directory"),
    ],
)
def test_output_option_rejects_misleading_name(run_cli, command, output, expected_message):
    result = run_cli(f"{command} -c contract.toml -o {output}")
    assert (result.exit_status, expected_message in result.stderr, Path(output).exists()) == (2, True, False)


@pytest.mark.usefixtures("heart_embryo")
def test_backtest_never_overwrites_model_file(run_cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    source_code = "def predict(stages, time): return stages[9.5]"
    Path("user_model.py").write_text(source_code)
    line = "backtest user_model:predict 9.5=reference.h5ad 10.5=target.h5ad -c contract.toml -o user_model.py --force"
    assert "inputs are never changed" in run_cli(line).stderr
    assert Path("user_model.py").read_text() == source_code


def test_contract_show_and_export_accept_contract_option(run_cli):
    assert (
        run_cli("contract show -c T3:gata4").stdout
        == run_cli("contract show T3:gata4").stdout
        != run_cli("contract show").stdout
    )
    assert "out/T3_gata4.toml" in run_cli("contract export -c T3:gata4 -o out").stdout
    assert [run_cli(line).exit_status for line in ("contract show T1 -c T1:val", "contract export -o out")] == [2, 2]


@pytest.mark.usefixtures("heart_embryo")
def test_contract_init_reports_fixed_cell_count(run_cli):
    assert "exactly 400 cells" in run_cli("contract init --from good.h5ad -o custom.toml").stdout
