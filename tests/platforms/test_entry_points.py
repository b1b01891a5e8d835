"""The scripts of each bundle, run by a simulator of its platform."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

import vecheck
from tests.platforms.board import SENTINEL_VALUE, build_ground_truth_arguments, find_sentinels, make_target, write_zip
from tests.platforms.simulators import (
    SIMULATORS,
    prepare_codabench_run,
    run_codabench,
    run_evalai,
    run_in_codabench_image,
    run_script,
    run_synapse_cwl,
    run_synapse_orca,
    run_synapse_step,
)
from vecheck.cli import main
from vecheck.fixtures import save


@pytest.fixture(params=SIMULATORS)
def simulator_name(request):
    return request.param


@pytest.fixture
def bundle_directory(board_directory, simulator_name):
    return Path(shutil.copytree(board_directory / simulator_name.partition("-")[0], "bundle")).resolve()


@pytest.fixture
def submit_upload(bundle_directory, simulator_name, capfd):
    def run_simulator(upload_path):
        if simulator_name == "synapse-orca" and upload_path.suffix != ".zip":  # ORCA accepts only one suffix
            upload_path = write_zip("upload.zip", {upload_path.name: upload_path.read_bytes()})
        view = SIMULATORS[simulator_name](bundle_directory, upload_path, capfd)
        assert find_sentinels(view.all_output) == []
        assert view.public_output == ""
        return view

    return run_simulator


@pytest.fixture(scope="module")
def expected_score(board_directory):
    stage_paths = [board_directory / f"SECRET/{name}.h5ad" for name in ("target", "reference")]
    scorer = vecheck.Scorer(*stage_paths, board_directory / "SECRET/contract.toml", seeds=2, subsample=1)
    return scorer.score(board_directory / "valid.h5ad")


@pytest.mark.slow
@pytest.mark.parametrize("upload_name", ["valid.h5ad", "valid.zip"])
def test_bundle_reports_only_points_for_valid_upload(board_directory, submit_upload, expected_score, upload_name):
    view = submit_upload(board_directory / upload_name)
    points = {name: metric.points for name, metric in expected_score.metrics.items()}
    assert view.scores == {name: round(value, 2) for name, value in ({"total": expected_score.total} | points).items()}
    metric_values = [value for metric in expected_score.metrics.values() for value in (metric.raw, metric.ceiling)]
    private_prefixes = [repr(value)[:7] for value in (expected_score.unchanged, *metric_values)]
    assert [prefix for prefix in private_prefixes if len(prefix) > 5 and prefix in view.all_output] == []
    assert "warning [" not in view.message


@pytest.mark.slow
def test_bundle_scores_suspect_upload_with_warning(board_directory, submit_upload):
    view = submit_upload(board_directory / "counts.h5ad")
    assert view.scores["total"] > 0
    assert "suspect" in view.message
    assert "[scale-counts]" in view.message


@pytest.mark.slow
def test_bundle_rejects_invalid_upload_with_error_code(board_directory, submit_upload):
    view = submit_upload(board_directory / "reversed.h5ad")
    assert view.scores is None
    assert "genes-order" in view.message[:500]


def test_bundle_rejects_archive_with_two_predictions(submit_upload):
    view = submit_upload(write_zip("two.zip", {"a.h5ad": b"", "b/a.H5AD": b""}))
    assert view.scores is None
    assert "2 .h5ad files: 'a.h5ad', 'b/a.H5AD'" in view.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corruption", "cause"),
    [("negative value", "SECRET-cell-3"), ("bit flip", "Bad CRC"), ("missing file", "truth.zip")],
)
def test_bundle_reports_corrupted_ground_truth_only_in_private_log(
    board_directory, bundle_directory, submit_upload, monkeypatch, corruption, cause
):
    [archive_path] = bundle_directory.rglob("truth.zip")
    if corruption == "negative value":
        with zipfile.ZipFile(archive_path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        write_zip(archive_path, entries | {"target.h5ad": (board_directory / "SECRET/invalid.h5ad").read_bytes()})
    elif corruption == "bit flip":
        content = bytearray(archive_path.read_bytes())
        content[len(content) // 2] ^= 1
        archive_path.write_bytes(content)
    else:
        archive_path.unlink()
    log_path = Path("private.log").resolve()
    monkeypatch.setenv("VECHECK_PRIVATE_LOG", str(log_path))
    monkeypatch.setenv("VECHECK_DEBUG", "1")
    view = submit_upload(board_directory / "valid.h5ad")
    assert view.scores is None
    assert "fault on the organisers' side" in view.message
    assert cause in log_path.read_text()
    assert cause not in view.all_output


@pytest.mark.slow
def test_bundle_uses_custom_anchors_without_exposing_them_or_notes(board_directory, capfd):
    shutil.copytree(board_directory / "SECRET", "SECRET")
    with Path("SECRET/contract.toml").open("a") as contract_file:
        contract_file.write(f"[scoring.anchors]\nde_direction = {{ floor = {SENTINEL_VALUE}, ceiling = -7 }}\n")
    target = make_target()
    target.X.data *= 1.4427  # converts to log2, which causes only a warning
    save(target, Path("SECRET/target.h5ad"))
    assert main(["platform", "synapse", "-o", "bundle", *build_ground_truth_arguments(Path())]) == 0
    stdout = capfd.readouterr().out
    assert "1,234 cells" in stdout
    assert "own anchors were used for de_direction" in stdout
    public_paths = [path for path in Path("bundle").rglob("*.*") if path.suffix not in (".zip", ".whl", ".h5ad")]
    assert find_sentinels("".join(path.read_text() for path in public_paths)) == []
    view = run_synapse_cwl(Path("bundle"), board_directory / "valid.h5ad", capfd)
    assert view.scores["de_direction"] == 25
    assert find_sentinels(view.all_output) == []


def test_bundle_rejects_version_mismatch(board_directory, capfd, monkeypatch):
    monkeypatch.setattr("vecheck.platforms.board.__version__", "99.0")
    view = run_evalai(board_directory / "evalai", board_directory / "valid.h5ad", capfd)
    assert f"made with vecheck {vecheck.__version__}, but the platform runs 99.0" in view.message


@pytest.mark.parametrize("name", ["metadata.yaml", "metadata"])
def test_codabench_explains_metadata_file_and_does_not_run_its_command(board_directory, capfd, name):
    upload_path = write_zip("model.zip", {"model.h5ad": b"", name: "command: touch executed"})
    view = run_codabench(board_directory / "codabench", upload_path, capfd)
    assert view.scores is None
    assert "metadata.yaml or metadata at its top level" in view.message
    assert list(Path().rglob("executed")) == []


def test_codabench_entry_point_runs_command_only_in_scoring_step(board_directory):
    bundle_directory = board_directory / "codabench"
    app_directory, _ = prepare_codabench_run(bundle_directory, write_zip("empty.zip", {}))
    assert run_in_codabench_image(bundle_directory, app_directory, ["echo", "a  b"]).stdout == "a  b\n"
    shutil.rmtree(app_directory / "input")
    result = run_in_codabench_image(bundle_directory, app_directory, ["echo", "a  b"])
    assert (result.exit_status, result.stdout) == (1, "")
    assert "Remove metadata.yaml" in result.stderr


@pytest.mark.slow
def test_evalai_scores_first_phase_of_starter(board_directory, capfd):
    assert run_evalai(board_directory / "evalai", board_directory / "valid.zip", capfd, phase="dev").scores


@pytest.mark.slow
def test_evalai_guide_command_submits_upload_above_website_limit(board_directory, capfd, monkeypatch):
    monkeypatch.setattr("tests.platforms.simulators.EVALAI_WEBSITE_MAX_BYTES", 1000)
    guide = (board_directory / "evalai/starting_kit/README.md").read_text()
    [command] = re.findall(r"^evalai .*", guide, re.M)
    arguments = (board_directory / "evalai", board_directory / "valid.zip", capfd)
    assert "200 MB" in guide
    assert run_evalai(*arguments).message == "HTTP 413"
    assert run_evalai(*arguments, cli_arguments=command.split()).scores


@pytest.mark.slow
def test_synapse_cwl_validates_against_board_of_swapped_ground_truth(board_directory, capfd):
    bundle_directory = Path(shutil.copytree(board_directory / "synapse", "bundle")).resolve()
    previous_board = json.loads((bundle_directory / "board.json").read_text())
    previous_board["contract"]["cells"]["min"] = 1000
    (bundle_directory / "board.json").write_text(json.dumps(previous_board))
    arguments = (bundle_directory, board_directory / "valid.h5ad", capfd)
    assert "[cells-" in run_synapse_cwl(*arguments, is_edited=False).message
    assert run_synapse_cwl(*arguments).scores


@pytest.mark.parametrize("text", ["[]", "null", "1", '"VALIDATED"', "{"])
def test_synapse_score_ignores_validation_results_that_are_not_an_object(board_directory, capfd, text):
    Path("results.json").write_text(text)
    Path("ground_truth").mkdir()
    argv = [board_directory / "synapse/score.py", "-g", "ground_truth"]
    annotations, _, _ = run_synapse_step(argv, Path("results.json"), capfd)
    assert set(annotations) == {"score_status", "score_errors"}


@pytest.mark.slow
def test_codabench_does_not_follow_symlink_in_upload(board_directory, capfd):
    app_directory, argv = prepare_codabench_run(board_directory / "codabench", write_zip("empty.zip", {}))
    (app_directory / "input/res/model.h5ad").symlink_to(app_directory / "input/ref/truth.zip")
    exit_status, _, stderr = run_script(argv, capfd)
    assert exit_status == 1
    assert "symbolic link" in stderr


def test_synapse_rejects_non_file_submission(board_directory, capfd):
    view = run_synapse_cwl(board_directory / "synapse", None, capfd, "org.sagebionetworks.repo.model.Project")
    assert view.message.startswith("You submitted a 'Project'.")


def test_synapse_orca_relays_rejection_of_other_suffix(board_directory, capfd):
    view = run_synapse_orca(board_directory / "synapse", board_directory / "valid.h5ad", capfd)
    assert (view.scores, view.message) == (None, "Expected the file type ZIP")
