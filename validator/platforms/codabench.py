"""Codabench: the bundle definition and the scoring program."""

import io
import json
import sys
from pathlib import Path

from vecheck.platforms.board import GROUND_TRUTH_FILENAME
from vecheck.platforms.evaluate import ParticipantFeedback, score_upload
from vecheck.platforms.registry import Platform

_LOGO_SIZE = (64, 64)
_LOGO_RGB = (37, 99, 176)
_MAX_COLUMN_KEY_LENGTH = 36  # Codabench's limit, which competition.yaml applies too
_RUN_METADATA_FILENAME = "metadata"  # Codabench adds this file to the output of the prediction step
_EMPTY_UPLOAD_MESSAGE = (
    "Codabench passed no file of your upload to the scorer. Either the zip is empty, or it has a file called "
    "metadata.yaml or metadata at its top level, which makes Codabench treat it as code. Zip one .h5ad file by itself."
)


def _render_placeholder_logo() -> bytes:
    """Encode a single-colour PNG, since Codabench rejects a bundle without an image."""
    from PIL import Image  # the scoring program, which starts for each upload, does not need Pillow

    buffer = io.BytesIO()
    Image.new("RGB", _LOGO_SIZE, _LOGO_RGB).save(buffer, "PNG")
    return buffer.getvalue()


PLATFORM = Platform(
    name="codabench",
    next_steps=(
        "Write your terms in pages/terms.md, and your dates and limits in competition.yaml.",
        "Build the Dockerfile and push it as {image}.",
        "Zip all that the directory holds, and upload the zip to Codabench.",
    ),
    ground_truth_directory="reference_data",
    build_extra_files=lambda board_config: {"logo.png": _render_placeholder_logo()},
    upload_instructions="Put no file called `metadata.yaml` or `metadata` at the top level of the zip. "
    "Codabench would treat the upload as code, and it would not be scored.\n\n"
    "Your verdict, warnings and points are in the submission's scoring logs.",
)


def _reject_empty_upload(upload_directory: Path) -> ParticipantFeedback | None:
    if upload_directory.is_dir() and all(path.name == _RUN_METADATA_FILENAME for path in upload_directory.iterdir()):
        return ParticipantFeedback(error_message=_EMPTY_UPLOAD_MESSAGE)
    return None


def score(input_directory: str, output_directory: str) -> int:
    """Score an upload and return the exit status.

    Feedback goes only to stdout or stderr, which are private. Codabench serves a detailed_results.html to anyone.
    """
    input_path = Path(input_directory)
    feedback = _reject_empty_upload(input_path / "res") or score_upload(
        input_path / "res", lambda: input_path / "ref" / GROUND_TRUTH_FILENAME
    )
    stream = sys.stdout if feedback.is_accepted else sys.stderr
    stream.buffer.write(feedback.format_message().encode(errors="replace"))  # UTF-8 in any container locale
    if not feedback.is_accepted:
        return 1
    output_path = Path(output_directory)
    output_path.mkdir(parents=True, exist_ok=True)
    scores = {name[:_MAX_COLUMN_KEY_LENGTH]: points for name, points in feedback.scores.items()}
    (output_path / "scores.json").write_text(json.dumps(scores))
    return 0
