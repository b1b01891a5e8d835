"""The validation and the output of `vecheck platform`."""

import os
import re
import shutil
import sys
import sysconfig
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

import vecheck
from tests.platforms.board import build_ground_truth_arguments, find_sentinels
from tests.platforms.simulators import prepare_codabench_run
from tests.support import run_subprocess
from vecheck.platforms.board import BoardConfig, read_board_config
from vecheck.platforms.registry import list_platform_names
from vecheck.platforms.sample import build_sample_submission
from vecheck.schemas import built_in_contracts


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "extra_arguments", "cause"),
    [("invalid", "", "SECRET-cell-3"), ("target", "--subsample 0.002", "leaves 1 target"), ("absent", "", "absent")],
)
def test_platform_rejects_unusable_ground_truth_without_writing(
    run_cli, board_directory, target, extra_arguments, cause
):
    result = run_cli(
        "platform codabench -o out", *build_ground_truth_arguments(board_directory, target), *extra_arguments.split()
    )
    assert result.exit_status == 2
    assert cause in result.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize("platform", list_platform_names())
def test_bundle_confines_target_to_archive_outside_docker_image(board_directory, platform):
    files = read_files(board_directory / platform)
    [secret_name] = [
        name
        for name, content in files.items()
        if find_sentinels(content.decode("latin-1")) and not name.endswith(".whl")
    ]
    assert Path(secret_name).name == "truth.zip"
    assert (board_directory / platform / secret_name).stat().st_mode & 0o077 == 0
    copy_sources = re.findall(r"^COPY (.*) \S+$", files["Dockerfile"].decode(), re.M)
    copied_names = {name for sources in copy_sources for name in sources.split()}
    assert secret_name not in copied_names
    assert copied_names - set(files) == ({"main.py", "eval_ai_interface.py"} if platform == "evalai" else set())
    assert all(content.count(b"\n") < 10 for name, content in files.items() if name.endswith(".py"))


def test_codabench_bundle_has_required_fields_and_files(board_directory):
    bundle_directory = board_directory / "codabench"
    competition = yaml.safe_load((bundle_directory / "competition.yaml").read_text())
    [phase] = competition["phases"]
    [task] = competition["tasks"]
    [page] = competition["pages"]
    assert competition["version"] == 2
    assert competition["title"] == "Heart: 2027"
    assert phase["tasks"] == [task["index"]]
    assert competition["enable_detailed_results"] is False
    assert (phase["max_submissions_per_day"], phase["max_submissions"]) == (2, 100)
    assert "accepts_only_result_submissions" not in phase  # documented by Codabench, but not implemented
    assert phase["start"].year >= 2026
    required_names = (competition["terms"], page["file"], phase["starting_kit"])
    assert all((bundle_directory / name).stat().st_size for name in required_names)
    assert (bundle_directory / competition["image"]).read_bytes().startswith(b"\x89PNG")


def test_synapse_cwl_steps_match_workflow_template(board_directory):
    validate_step = yaml.safe_load((board_directory / "synapse/steps/validate.cwl").read_text())
    score_step = yaml.safe_load((board_directory / "synapse/steps/score.cwl").read_text())
    assert set(validate_step["inputs"]) == {"pred_file", "entity_type", "groundtruth_file"}
    assert set(validate_step["outputs"]) == {"results", "status", "invalid_reasons"}
    assert set(score_step["inputs"]) == {"pred_file", "groundtruth_file", "check_validation_finished"}
    assert set(score_step["outputs"]) == {"results", "status"}


def test_starting_kit_command_uses_board_contract(board_directory, run_cli):
    shutil.copytree(board_directory / "evalai/starting_kit", ".", dirs_exist_ok=True)
    shutil.copy("sample_submission.h5ad", "prediction.h5ad")
    [command] = re.findall(r"^vecheck (.*)", Path("README.md").read_text(), re.M)
    [report] = run_cli(f"{command} --format json").json["files"]
    assert report["verdict"] == "valid"
    assert report["contract_sha256"] == vecheck.load_contract(board_directory / "SECRET/contract.toml").compute_sha256()


def test_starting_kit_sample_is_reproducible_from_public_contract(board_directory):
    kit_directory = board_directory / "codabench/starting_kit"
    [contract_path] = kit_directory.glob("*.toml")
    sample = build_sample_submission(vecheck.load_contract(contract_path))
    assert sample.content == (kit_directory / "sample_submission.h5ad").read_bytes()


@pytest.mark.parametrize("contract", built_in_contracts(), ids=lambda contract: contract.name)
def test_board_config_round_trips_contract(contract):
    text = BoardConfig(contract=contract, contract_file=None, genes=(), seeds=1, subsample=1).model_dump_json()
    assert BoardConfig.from_json(text.encode()).contract.compute_sha256() == contract.compute_sha256()


@pytest.mark.slow
def test_wheel_runs_scoring_program_without_checkout(board_directory):
    bundle_directory = board_directory / "codabench"
    [wheel_path] = bundle_directory.rglob("*.whl")
    assert f"/opt/vecheck/{wheel_path.name}" in (bundle_directory / "Dockerfile").read_text()
    constraints = (bundle_directory / "constraints.txt").read_text()
    assert f"numpy=={version('numpy')}\n" in constraints
    assert "pydantic-core==" in constraints
    assert "pytest" not in constraints
    pip_result = run_subprocess(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "-t", "site", wheel_path
    )
    assert pip_result.exit_status == 0, pip_result
    assert Path("site/bin/vecheck").exists()
    # With -S, PYTHONPATH provides the dependencies, but the editable install of the checkout is not activated.
    python_path = os.pathsep.join([str(Path("site").resolve()), sysconfig.get_path("purelib")])
    app_directory, argv = prepare_codabench_run(bundle_directory, board_directory / "valid.zip")
    environment = os.environ | {"PYTHONPATH": python_path}
    result = run_subprocess(sys.executable, "-S", *argv, env=environment, cwd=app_directory / "program")
    assert (result.exit_status, result.stderr) == (0, "")
    assert "total: " in result.stdout


@pytest.mark.slow
def test_platform_replaces_only_unmodified_bundle_files(run_cli, board_directory):
    shutil.copytree(board_directory / "codabench", "out")
    arguments = ["-o", "out", *build_ground_truth_arguments(board_directory)]
    Path("out/notes.txt").write_text("user file")
    Path("out/Dockerfile").write_text("edited")
    Path("out/pages/terms.md").write_text("edited terms")
    before = read_files(Path("out"))
    result = run_cli("platform evalai", *arguments)
    assert result.exit_status == 2
    assert "Dockerfile exists" in result.stderr
    assert read_files(Path("out")) == before

    assert run_cli("platform evalai --force", *arguments).exit_status == 0
    assert set(read_files(Path("out"))) == {*read_files(board_directory / "evalai"), "notes.txt", "pages/terms.md"}
    assert run_cli("platform evalai --seeds 3", *arguments).exit_status == 0
    assert read_board_config(Path("out/truth.zip")).seeds == 3


def test_platform_rejects_non_empty_directory_and_overwriting_input(run_cli, board_directory):
    Path("out").mkdir()
    shutil.copy(board_directory / "SECRET/target.h5ad", "out/truth.zip")
    arguments = ["-o", "out", *build_ground_truth_arguments(board_directory), "--target", "out/truth.zip"]
    assert "contains other files" in run_cli("platform evalai", *arguments).stderr
    assert "is the input" in run_cli("platform evalai --force", *arguments).stderr
    assert not zipfile.is_zipfile("out/truth.zip")
