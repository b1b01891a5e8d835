"""Simulators of how each platform runs a bundle, based on its source code."""

import json
import re
import runpy
import shlex
import shutil
import sys
import tempfile
import traceback
import zipfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import yaml

from tests.support import run_subprocess

EVALAI_WEBSITE_MAX_BYTES = 200 * 2**20  # client_max_body_size of its nginx
EVALAI_STARTER_PHASE_IDS = {"dev": 1, "test": 2}


class ParticipantView(NamedTuple):
    scores: dict | None
    message: str  # the field in which the platform displays the rejection reason or the warnings
    all_output: str  # all text that the platform could expose to the participant
    public_output: str = ""  # text, other than scores, that the platform serves to anyone


def run_script(argv, capfd):
    """Emulate `python3 SCRIPT ARGUMENTS` in this process, to avoid start-up time. Child output is captured too."""
    capfd.readouterr()
    exit_status = 0
    with mock.patch.object(sys, "argv", [str(argument) for argument in argv]):
        try:
            runpy.run_path(str(argv[0]), run_name="__main__")
        except SystemExit as system_exit:
            exit_status = system_exit.code
    return exit_status, *capfd.readouterr()


def make_temp_directory():
    return Path(tempfile.mkdtemp(dir=".")).resolve()


def run_in_codabench_image(bundle_directory, app_directory, argv):
    """Run `argv` through the ENTRYPOINT of the Dockerfile, with `app_directory` as /app."""
    entry_point = re.search(r"^ENTRYPOINT (.*)", (bundle_directory / "Dockerfile").read_text(), re.M)
    prefix = json.loads(entry_point[1].replace("/app", str(app_directory))) if entry_point else []
    return run_subprocess(*prefix, *argv, cwd=app_directory / "program")


def run_codabench_prediction_step(bundle_directory, upload_path):
    """Return the output directory. An upload with a metadata file is a program: it is run, and it is not copied."""
    app_directory = make_temp_directory()
    program_directory = app_directory / "program"
    output_directory = app_directory / "output"
    program_directory.mkdir()
    output_directory.mkdir()
    if zipfile.is_zipfile(upload_path):
        shutil.unpack_archive(upload_path, program_directory, "zip")
    else:
        shutil.copy(upload_path, program_directory)
    metadata_paths = [path for name in ("metadata.yaml", "metadata") if (path := program_directory / name).exists()]
    if not metadata_paths:
        shutil.copytree(program_directory, output_directory, dirs_exist_ok=True)
    elif isinstance(metadata := yaml.safe_load(metadata_paths[0].read_text()), dict) and metadata.get("command"):
        run_in_codabench_image(bundle_directory, app_directory, shlex.split(metadata["command"]))
    (output_directory / "metadata").write_text("exitCode: null\n")
    return output_directory


def prepare_codabench_run(bundle_directory, upload_path):
    """Return the directory that represents /app in the scoring step, and the scoring program's argv."""
    app_directory = make_temp_directory()
    [task] = yaml.safe_load((bundle_directory / "competition.yaml").read_text())["tasks"]
    shutil.copytree(bundle_directory / task["scoring_program"], app_directory / "program")
    shutil.copytree(bundle_directory / task["reference_data"], app_directory / "input/ref")
    run_codabench_prediction_step(bundle_directory, upload_path).rename(app_directory / "input/res")
    (app_directory / "output").mkdir()
    interpreter, *argv = shlex.split(yaml.safe_load((app_directory / "program/metadata.yaml").read_text())["command"])
    assert interpreter == "python3"
    return app_directory, [argument.replace("/app", str(app_directory), 1) for argument in argv]


def run_codabench(bundle_directory, upload_path, capfd):
    app_directory, argv = prepare_codabench_run(bundle_directory, upload_path)
    exit_status, stdout, stderr = run_script(argv, capfd)
    outputs = {path.name: path.read_text() for path in (app_directory / "output").iterdir()}
    scores = None if exit_status else json.loads(outputs["scores.json"])
    if scores:
        [leaderboard] = yaml.safe_load((bundle_directory / "competition.yaml").read_text())["leaderboards"]
        assert list(scores) == [column["key"] for column in leaderboard["columns"]]
        assert all(len(key) <= 36 and type(value) is float for key, value in scores.items())
    all_output = "\n".join([stdout, stderr, *outputs.values()])
    public_output = outputs.get("detailed_results.html", "")  # get_detail_result ignores the leaderboard's settings
    return ParticipantView(scores, stderr if exit_status else stdout, all_output, public_output)


def run_evalai(bundle_directory, upload_path, capfd, phase="test", cli_arguments=()):
    """Follow the loop of EvalAI-Starters, with the documented edit. The server rejects metrics that are not labels."""
    if upload_path.stat().st_size > EVALAI_WEBSITE_MAX_BYTES and "--large" not in cli_arguments:
        return ParticipantView(None, "HTTP 413", "")
    evaluate = runpy.run_path(str(bundle_directory / "evaluate.py"))["evaluate"]
    config = yaml.safe_load((bundle_directory / "challenge_config.part.yaml").read_text())
    download_path = shutil.copy(upload_path, make_temp_directory() / f"{upload_path.name}?Expires=1&Signature=2")
    capfd.readouterr()
    try:
        results = evaluate(str(download_path), phase)
    except Exception as error:
        all_output = "\n".join([*traceback.format_exception(error), repr(error), *capfd.readouterr()])
        return ParticipantView(None, str(error), all_output)
    [result] = json.loads(json.dumps(results["result"]))
    split_ids = {split["codename"]: split["id"] for split in config["dataset_splits"]}
    phase_splits = {(row["challenge_phase_id"], row["dataset_split_id"]) for row in config["challenge_phase_splits"]}
    if (EVALAI_STARTER_PHASE_IDS[phase], split_ids[result["split"]]) not in phase_splits:
        return ParticipantView(None, "HTTP 400", "")
    assert result["show_to_participant"] is True
    assert list(result["accuracies"]) == config["leaderboard"][0]["schema"]["labels"]
    all_output = "\n".join([repr(results), *capfd.readouterr()])
    return ParticipantView(result["accuracies"], results["submission_result"], all_output)


def link_input(path, name):
    """Create a symbolic link to `path` in a new directory, as a workflow engine does for each input of a step."""
    link = make_temp_directory() / name
    link.symlink_to(path.resolve())
    return link


def run_synapse_step(argv, results_path, capfd):
    exit_status, stdout, stderr = run_script([*argv, "-o", results_path], capfd)
    annotations = json.loads(results_path.read_text())
    assert exit_status == 0
    assert all(type(value) is float or len(value) <= 500 for value in annotations.values())
    return annotations, stdout, f"{stdout}\n{stderr}\n{annotations}"


def extract_scores(annotations):
    return {key: value for key, value in annotations.items() if isinstance(value, float)} or None


def build_cwl_argv(bundle_directory, step_name, inputs):
    """Build the command of a step from its input bindings. Only an optional input may be absent."""
    step = yaml.safe_load((bundle_directory / f"steps/{step_name}.cwl").read_text())
    assert inputs.keys() <= step["inputs"].keys()
    argv = [bundle_directory / Path(step["baseCommand"][1]).name]
    for name, definition in step["inputs"].items():
        if inputs.get(name) is None:
            assert definition["type"].endswith("?")
        else:
            argv += [definition["inputBinding"]["prefix"], inputs[name]]
    return argv


def run_synapse_cwl(
    bundle_directory, upload_path, capfd, entity_type="org.sagebionetworks.repo.model.FileEntity", is_edited=True
):
    """Follow workflow.cwl. Its validation step gets the ground truth only if `is_edited` adds workflow.part.cwl."""
    upload_inputs = {"pred_file": upload_path and link_input(upload_path, "submission-9712345")}
    ground_truth_path = link_input(bundle_directory / "truth.zip", "truth.zip")
    sources = {"#01_download_groundtruth/filepath": ground_truth_path}
    edits = yaml.safe_load((bundle_directory / "workflow.part.cwl").read_text())["in"] if is_edited else []
    added_inputs = {edit["id"]: sources[edit["source"]] for edit in edits}
    argv = build_cwl_argv(bundle_directory, "validate", upload_inputs | {"entity_type": entity_type} | added_inputs)
    validation, _, validation_output = run_synapse_step(argv, make_temp_directory() / "r.json", capfd)
    assert set(validation) == {"submission_status", "submission_errors"}
    if validation["submission_status"] != "VALIDATED":
        assert validation["submission_status"] == "INVALID"
        return ParticipantView(None, validation["submission_errors"], validation_output)

    argv = build_cwl_argv(bundle_directory, "score", upload_inputs | {"groundtruth_file": ground_truth_path})
    scoring, _, scoring_output = run_synapse_step(argv, make_temp_directory() / "r.json", capfd)
    errors = scoring.pop("submission_errors")  # the email script fails if this private annotation is absent
    scores = extract_scores(scoring)
    assert scoring["submission_status"] == ("SCORED" if scores else "INVALID")
    return ParticipantView(scores, errors or scoring["submission_warnings"], validation_output + scoring_output)


def download_orca_submission(upload_path, file_type):
    """Return the file that ORCA passes on: the upload, or a text file if the upload's suffix is not `file_type`."""
    if upload_path.name.lower().endswith(file_type.lower()):
        return link_input(upload_path, "submission-9712345")
    rejection_path = make_temp_directory() / f"INVALID_predictions.{file_type}"
    rejection_path.write_text(f"Expected the file type {file_type.upper()}\n")
    return rejection_path


def run_synapse_orca(bundle_directory, upload_path, capfd):
    config_text = (bundle_directory / "orca.config").read_text()
    parameters = {"file_type": "csv"} | dict(re.findall(r'^params\.(\w+) = "(.*)"$', config_text, re.M))
    validate_script, score_script = (
        bundle_directory / parameters[name].removeprefix("python3 /app/")
        for name in ("execute_validation", "execute_scoring")
    )
    ground_truth_directory = link_input(bundle_directory / "truth.zip", "truth.zip").parent
    (ground_truth_directory / "SYNAPSE_METADATA_MANIFEST.tsv").write_text("path\tparent\n")
    results_path = make_temp_directory() / "results.json"
    arguments = ["-p", download_orca_submission(upload_path, parameters["file_type"]), "-g", ground_truth_directory]
    argv = [validate_script, *arguments]
    validation, stdout, validation_output = run_synapse_step(argv, results_path, capfd)
    assert stdout == validation["validation_status"] + "\n"

    argv = [score_script, *arguments]
    scoring, stdout, scoring_output = run_synapse_step(argv, link_input(results_path, "results.json"), capfd)
    scores = extract_scores(scoring)
    assert stdout == scoring["score_status"] + "\n" == ("SCORED\n" if scores else "INVALID\n")
    assert validation.items() <= scoring.items()
    message = scoring["validation_errors"] or scoring["score_errors"] or scoring["score_warnings"]
    return ParticipantView(scores, message, validation_output + scoring_output)


# A key is a platform name, optionally followed by a hyphen and a workflow name.
SIMULATORS = {
    "codabench": run_codabench,
    "evalai": run_evalai,
    "synapse-cwl": run_synapse_cwl,
    "synapse-orca": run_synapse_orca,
}
