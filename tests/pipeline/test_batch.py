"""Batch validation: the resolution of released stages, the stage summary cache, and duplicate files."""

import os
from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.support import REPOSITORY_ROOT, get_finding
from vecheck.fixtures import save
from vecheck.pipeline import stage_summaries
from vecheck.profiling.stage_comparison.cache import get_stage_cache_directory


@pytest.fixture(autouse=True)
def write_shifted_prediction(heart_embryo):
    adata = anndata.read_h5ad("good.h5ad")
    adata.X = adata.X[:, np.roll(np.arange(120), 1)]
    save(adata, Path("shifted.h5ad"))


def check_against_reference(path="shifted.h5ad"):
    return vecheck.check(path, "contract.toml", against=["reference.h5ad"])


def test_check_suggests_against_option_only_without_stages(run_cli):
    without_stages = run_cli("check shifted.h5ad -c contract.toml")
    with_stages = run_cli("check shifted.h5ad -c contract.toml --against reference.h5ad --against idle.h5ad")
    assert without_stages.exit_status == 0
    assert without_stages.stdout.count("--against") == 1
    assert with_stages.exit_status == 3
    assert "--against" not in with_stages.stdout
    assert "released-genes-moved" in with_stages.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "expected_status"),
    [
        ('against = "reference.h5ad"', 3),
        ('against = ["reference.h5ad"]', 3),
        ('against.Contract = ["reference.h5ad"]', 3),
        ('against."contract.toml" = "reference.h5ad"', 3),
        ('against."T1:val" = "reference.h5ad"', 0),
        ('against = "absent.h5ad"', 2),
    ],
)
def test_check_resolves_stages_from_project_settings(run_cli, monkeypatch, setting, expected_status):
    Path("pyproject.toml").write_text(f'[tool.vecheck]\ncontract = "contract.toml"\n{setting}\n')
    Path("subdirectory").mkdir()
    monkeypatch.chdir("subdirectory")
    assert run_cli("check ../shifted.h5ad").exit_status == expected_status


@pytest.mark.slow
def test_score_and_fix_compare_with_stages(run_cli):
    [file_score] = vecheck.score("shifted.h5ad", "target.h5ad", "reference.h5ad", "contract.toml", subsample=1).files
    assert "released-genes-moved" in file_score.codes
    save(anndata.read_h5ad("shifted.h5ad")[:, ::-1], Path("reversed.h5ad"))
    hint = get_finding(check_against_reference("reversed.h5ad"), "genes-order").hint
    fix_result = run_cli(hint.splitlines()[-1].strip().removeprefix("vecheck"))
    assert fix_result.exit_status == 3
    assert "released-genes-moved" in fix_result.stdout


def test_stage_cache_avoids_second_summarization(monkeypatch):
    first_report = check_against_reference()
    monkeypatch.setattr(stage_summaries, "summarize_source", lambda *_: pytest.fail("unexpected cache miss"))
    assert check_against_reference().findings == first_report.findings


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:999] + data[999:][::-1]],
    ids=["empty", "truncated", "reversed"],
)
def test_stage_cache_ignores_corrupted_entry(corrupt_bytes):
    first_report = check_against_reference()
    [entry_path] = get_stage_cache_directory().iterdir()
    entry_path.write_bytes(corrupt_bytes(entry_path.read_bytes()))
    assert check_against_reference().findings == first_report.findings


def test_stage_cache_rebuilds_older_format(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vecheck.profiling.stage_comparison.cache._FORMAT_VERSION", 2)
        expected_findings = check_against_reference().findings
    [entry_path] = get_stage_cache_directory().iterdir()
    older_entry = entry_path.read_bytes()
    assert check_against_reference().findings == expected_findings
    assert entry_path.read_bytes() != older_entry


def test_stage_cache_ignores_unwritable_directory():
    get_stage_cache_directory().parent.mkdir(parents=True)
    get_stage_cache_directory().touch()
    assert check_against_reference().verdict == "suspect"


def test_stage_cache_detects_change_with_same_size_and_mtime():
    assert check_against_reference().verdict == "suspect"
    original_stat = Path("reference.h5ad").stat()
    stage = anndata.read_h5ad("reference.h5ad")
    stage.X = np.roll(stage.X, 1, axis=1)
    Path("reference.h5ad").write_bytes(save(stage, Path("changed.h5ad")).read_bytes())
    os.utime("reference.h5ad", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert check_against_reference().verdict == "valid"


def test_check_reports_duplicate_content_in_different_layout():
    save(anndata.read_h5ad("good.h5ad"), Path("duplicate.h5ad"), "dense+gzip")
    original, distinct, duplicate = vecheck.check(["good.h5ad", "idle.h5ad", "duplicate.h5ad"], "contract.toml").files
    assert "file-repeat" not in original.codes | distinct.codes
    assert duplicate.verdict == "valid"
    assert "good.h5ad" in get_finding(duplicate, "file-repeat").message


def test_check_prints_verdict_counts_and_quiet_omits_valid_files(run_cli):
    Path("empty.h5ad").touch()
    command = "check good.h5ad shifted.h5ad empty.h5ad -c contract.toml --against reference.h5ad"
    default_output = run_cli(command).stdout
    quiet_output = run_cli(f"{command} --quiet").stdout
    assert "1 invalid, 1 suspect, 1 valid" in default_output.splitlines()[-1]
    assert [name in quiet_output for name in ("good.h5ad", "shifted.h5ad", "empty.h5ad")] == [False, True, True]
    assert (REPOSITORY_ROOT / ".pre-commit-hooks.yaml").read_text().count("--quiet") == 2
