import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import run_subprocess, write_contract
from vecheck.fixtures import save
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.fixtures.small import SMALL_EMBRYO, make_valid_prediction

UNTRUSTED_TEXT = "[red]<script>x</script>\x1b[2J\u202e\n::error::%0A"


@pytest.fixture
def sample_files():
    write_contract(SMALL_EMBRYO.genes, "T1")
    save(make_valid_prediction(), Path("valid.h5ad"))
    CORRUPTION_RECIPES["labels-unknown"].write_file(Path("suspect.h5ad"))
    CORRUPTION_RECIPES["genes-order"].write_file(Path("invalid.h5ad"))


@pytest.mark.slow
@pytest.mark.usefixtures("sample_files")
@pytest.mark.parametrize(
    ("verdicts", "expected_status"),
    [("valid", 0), ("valid suspect", 3), ("suspect invalid valid", 1), ("invalid unchecked suspect", 2)],
)
def test_check_exit_status_and_json_match_verdicts(run_cli, verdicts, expected_status):
    result = run_cli("check -c contract.toml --format json", *(f"{verdict}.h5ad" for verdict in verdicts.split()))
    assert (result.exit_status, result.json["schema_version"]) == (expected_status, 1)
    assert [file["verdict"] for file in result.json["files"]] == verdicts.split()


@pytest.mark.usefixtures("sample_files")
def test_check_writes_junit_and_github_formats(run_cli):
    command_line = "check valid.h5ad invalid.h5ad suspect.h5ad absent.h5ad -c contract.toml --format"
    suite = ElementTree.fromstring(run_cli(command_line, "junit").stdout)[0]
    assert [[child.tag for child in case] for case in suite] == [[], ["failure"], ["failure"], ["error"]]
    assert (
        "::warning file=suspect.h5ad,title=labels-unknown::The vocabulary lacks 1 label"
        in run_cli(command_line, "github").stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["text", "json", "github", "junit", "html"])
@pytest.mark.parametrize("force_color", ["", "1"])
def test_check_escapes_untrusted_text(run_cli, monkeypatch, output_format, force_color):
    adata = make_valid_prediction()
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"Blood": UNTRUSTED_TEXT})
    adata.var_names = [UNTRUSTED_TEXT, *adata.var_names[1:]]
    path = save(adata, Path(UNTRUSTED_TEXT.replace("/", "") + ".h5ad"))
    monkeypatch.setenv("FORCE_COLOR", force_color)
    result = run_cli(f"check -c {write_contract(SMALL_EMBRYO.genes, 'T1')} --format {output_format}", path)
    assert (result.exit_status, "[red]" in result.stdout) == (1, True)
    assert [sequence for sequence in ("\x1b[2J", "\u202e", "\n::error::") if sequence in result.stdout] == []
    assert output_format not in ("html", "junit") or "<script>" not in result.stdout


@pytest.mark.usefixtures("sample_files")
@pytest.mark.parametrize("output", ["valid.h5ad", "contract.toml", "contract.txt", "absent/report.txt", "."])
def test_check_output_never_overwrites_input(run_cli, output):
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert run_cli(f"check valid.h5ad -c contract.toml --output {output}").exit_status == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


@pytest.mark.usefixtures("sample_files")
def test_check_writes_report_to_output_file(run_cli):
    assert run_cli("check invalid.h5ad -c contract.toml --output report.txt") == (1, "", "")
    assert Path("report.txt").read_text().startswith("INVALID  invalid.h5ad")


@pytest.mark.usefixtures("sample_files")
def test_check_selects_contract_by_settings_glob(run_cli, monkeypatch):
    Path("pyproject.toml").write_text(
        '[tool.vecheck]\ncontract = "T3:gata4"\n[tool.vecheck.paths]\n"out/**/v*.h5ad" = "contract.toml"'
    )
    Path("out/nested").mkdir(parents=True)
    Path("out/pyproject.toml").write_text("[project]")
    os.link("valid.h5ad", "out/nested/valid.h5ad")
    monkeypatch.chdir("out")
    reports = run_cli("check nested/valid.h5ad ../valid.h5ad --format json").json["files"]
    assert [file["contract"] for file in reports] == ["contract", "T3:gata4"]
    assert run_cli("check nested/valid.h5ad -c T1:val --format json").json["files"][0]["contract"] == "T1:val"
    Path("pyproject.toml").write_text('[tool.vecheck]\ncontrat = "T1"')
    assert "tool.vecheck.contrat: unknown key; you may mean 'contract'" in run_cli("check nested/valid.h5ad").stderr


@pytest.mark.slow
@pytest.mark.usefixtures("sample_files")
def test_check_draws_figures_in_fresh_process():
    result = run_subprocess(
        sys.executable, "-m", "vecheck", "check", "valid.h5ad", "-c", "contract.toml", "-o", "a.html"
    )
    assert (result.exit_status, result.stderr) == (0, "")
    assert "<figure" in Path("a.html").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("sample_files")
@pytest.mark.parametrize(
    ("command_line", "forbidden_modules"),
    [
        ("check valid.h5ad -c contract.toml", "anndata scipy sklearn pandas rich _colorize shutil subprocess"),
        ("check --help", "numpy pydantic rich"),
        ("score --help", "numpy pydantic rich"),
        ("--help", "numpy pydantic rich vecheck.cli.options"),
    ],
)
def test_startup_skips_heavy_imports(command_line, forbidden_modules):
    import_log = run_subprocess(sys.executable, "-X", "importtime", "-m", "vecheck", *command_line.split()).stderr
    imported_modules = {entry.split("|")[-1].strip() for entry in import_log.splitlines()}
    assert imported_modules & {"argparse", *forbidden_modules.split()} == {"argparse"}


@pytest.mark.parametrize(
    "command_line",
    ["", "check", "check a.h5ad -c T9", "rules nothing", "stage late", "skill mmd_u", "explainer -o a --from b"],
)
def test_usage_error_exits_2_with_message(run_cli, command_line):
    result = run_cli(command_line)
    assert (result.exit_status, result.stdout, bool(result.stderr)) == (2, "", True)


def test_rules_and_contract_commands_list_entries(run_cli):
    assert "--allow renormalise" in run_cli("rules scale-counts").stdout
    assert len(run_cli("rules scale --format json").json["rules"]) == 12
    assert "T2:heart:test_extrap" in run_cli("contract list").stdout
    assert "1,000 to 5,118" in run_cli("contract show T1").stdout


@pytest.mark.parametrize(
    ("board", "excluded", "outside"),
    [
        ("T1:val", "E9.75 e13.5 10", "E9.5 13.51 E8.5"),
        ("T2:heart:val_interp", "E8.5 E13.5", "E8.25 E8.75 E9.5"),
        ("T2:embryo:val_interp", "E7.5", "E7.25 E8.0 E10"),
        ("T3:gata4", "", "E10.5"),
    ],
)
def test_stage_respects_interval_bounds(run_cli, board, excluded, outside):
    assert all(run_cli(f"stage {outside} {stage} -c {board}").exit_status == 1 for stage in excluded.split())
    result = run_cli(f"stage {outside} -c {board}")
    assert (result.exit_status, "licence" in result.stdout, "permitted" in result.stdout) == (0, True, False)
    assert ("no interval" in result.stdout) == (board == "T3:gata4")
