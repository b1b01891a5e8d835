"""EvalAI: the bundle definition and the evaluation function of the remote worker."""

from pathlib import Path
from typing import Any

from vecheck.config.resolver import StrPath
from vecheck.platforms.evaluate import score_upload
from vecheck.platforms.registry import Platform
from vecheck.schemas import VecheckError

PLATFORM = Platform(
    name="evalai",
    next_steps=(
        "Copy main.py and eval_ai_interface.py into the bundle, from remote_challenge_evaluation/ of EvalAI-Starters.",
        'In main.py, give update_finished stdout=results["submission_result"], so that participants see warnings.',
        "Put the keys of challenge_config.part.yaml in your challenge_config.yaml.",
        "Build the Dockerfile, and run it with the truth mounted at /app/truth.zip.",
    ),
    upload_instructions="EvalAI's website accepts uploads of up to 200 MB. Send a larger one with its command line "
    "client:\n\n```\nevalai challenge CHALLENGE_ID phase PHASE_ID submit --file prediction.zip --large\n```",
)


def evaluate(upload_path: StrPath, ground_truth_path: StrPath, split: str) -> dict[str, Any]:
    """Score an upload and return the result in EvalAI's format.

    Raises:
        VecheckError: The upload is not accepted. The worker sends the text of an `Exception` to the participant,
            whereas a `SystemExit` would terminate the worker.
    """
    feedback = score_upload(Path(upload_path), lambda: Path(ground_truth_path))
    message = feedback.format_message()
    if not feedback.is_accepted:
        raise VecheckError(message, public=message)
    result = {"split": split, "show_to_participant": True, "accuracies": feedback.scores}
    return {"result": [result], "submission_result": message}
