"""Synapse: the bundle definition, and the validation and scoring steps of the CWL and ORCA workflows."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from vecheck.platforms.board import BOARD_CONFIG_FILENAME, BoardConfig, read_board_config
from vecheck.platforms.evaluate import ParticipantFeedback, check_upload, score_upload
from vecheck.platforms.registry import Platform
from vecheck.schemas import VecheckError
from vecheck.schemas.text import escape_unprintable, quote_value
from vecheck.submissions.messages import SYNAPSE_MAX_MESSAGE_LENGTH

_MANIFEST_FILENAME = "SYNAPSE_METADATA_MANIFEST.tsv"
_FILE_ENTITY_TYPE = "FileEntity"
_SUBMISSION_HINT = "Submit one .h5ad file, or a zip of it."

PLATFORM = Platform(
    name="synapse",
    next_steps=(
        "Build the Dockerfile and push it as {image}.",
        "Upload the truth to Synapse as a private File, and note the ID of that File.",
        "For CWL, put steps/ in your workflow and add workflow.part.cwl to it. For ORCA, fill in orca.config.",
    ),
    upload_instructions="Submit the zip as a Synapse File whose name ends in `.zip`.",
    build_extra_files=lambda board_config: {BOARD_CONFIG_FILENAME: board_config.model_dump_json(indent=2).encode()},
)


def validate(board_config_path: Path) -> None:
    """Run the validation step. `board_config_path` is read only if the workflow passes no ground truth."""
    options = _parse_options(requires_ground_truth=False)

    def load_board_config() -> BoardConfig:
        if options.ground_truth:
            return read_board_config(_find_ground_truth_archive(options.ground_truth))
        return BoardConfig.from_json(board_config_path.read_bytes())

    feedback = _reject_non_file_submission(options) or check_upload(options.upload, load_board_config)
    # The scoring step reports warnings, because the email for this step omits them.
    errors = "" if feedback.is_accepted else feedback.format_summary(SYNAPSE_MAX_MESSAGE_LENGTH)
    status = "VALIDATED" if feedback.is_accepted else "INVALID"
    _write_results(options, "validation", status, {"errors": errors}, {})


def score() -> None:
    """Run the scoring step. It validates the upload again, so that no order of steps can score an invalid one."""
    options = _parse_options(requires_ground_truth=True)
    feedback = _reject_non_file_submission(options) or score_upload(
        options.upload, lambda: _find_ground_truth_archive(options.ground_truth)
    )
    summary = feedback.format_summary(SYNAPSE_MAX_MESSAGE_LENGTH)
    # The CWL workflow requires the "errors" key even if it is empty.
    messages = {"errors": "", "warnings": summary} if feedback.is_accepted else {"errors": summary}
    validation_results = _read_validation_results(options.output) if _is_orca(options) else {}
    status = "SCORED" if feedback.is_accepted else "INVALID"
    _write_results(options, "score", status, messages, validation_results | feedback.scores)


def _parse_options(*, requires_ground_truth: bool) -> Namespace:
    parser = ArgumentParser()
    parser.add_argument("-p", "--predictions_file", dest="upload", type=Path)
    parser.add_argument(
        "-g",
        "--groundtruth_file",
        "--groundtruth_folder",
        dest="ground_truth",
        type=Path,
        required=requires_ground_truth,
    )
    parser.add_argument("-e", "--entity_type", default=_FILE_ENTITY_TYPE)
    parser.add_argument("-t", "--task_number", help="ignored: the ground truth archive specifies the board")
    parser.add_argument("-o", "--output_file", dest="output", type=Path, default=Path("results.json"))
    return parser.parse_args()


def _is_orca(options: Namespace) -> bool:
    """Detect ORCA, the only workflow that passes the ground truth as a directory."""
    return options.ground_truth is not None and options.ground_truth.is_dir()


def _find_ground_truth_archive(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = [file for file in path.iterdir() if file.name != _MANIFEST_FILENAME and not file.name.startswith(".")]
    if len(files) != 1:
        raise VecheckError(f"The directory {path} must contain only the ground truth archive, got {len(files)} files.")
    return files[0]


def _reject_non_file_submission(options: Namespace) -> ParticipantFeedback | None:
    entity_type = options.entity_type.rpartition(".")[2]
    if entity_type != _FILE_ENTITY_TYPE:
        return ParticipantFeedback(error_message=f"You submitted a {quote_value(entity_type)}. {_SUBMISSION_HINT}")
    if options.upload is None:
        return ParticipantFeedback(error_message=f"Your submission holds no file. {_SUBMISSION_HINT}")
    if _is_orca(options) and "INVALID" in options.upload.name:
        return _read_orca_rejection(options.upload)
    return None


def _read_orca_rejection(path: Path) -> ParticipantFeedback | None:
    """Read the text file that ORCA substitutes for a submission that it cannot provide."""
    with path.open("rb") as file:
        content = file.read(SYNAPSE_MAX_MESSAGE_LENGTH)
    if b"\0" in content:  # a binary file is a prediction whose name happens to contain "INVALID"
        return None
    reason = escape_unprintable(content.decode(errors="replace").strip())
    return ParticipantFeedback(error_message=reason or "Your submission is empty.")


def _read_validation_results(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return {}
    if not isinstance(results, dict):
        return {}
    return {key: value for key, value in results.items() if key.startswith("validation_")}


def _write_results(
    options: Namespace, step: str, status: str, messages: dict[str, str], extra_annotations: dict[str, Any]
) -> None:
    prefix = step if _is_orca(options) else "submission"
    annotations = {f"{prefix}_{key}": text for key, text in ({"status": status} | messages).items()}
    # Written in place, not by an atomic rename: ORCA passes a symbolic link to the previous step's file.
    options.output.write_text(json.dumps(extra_annotations | annotations))
    print(status)  # noqa: T201 - ORCA reads all of stdout as the status
