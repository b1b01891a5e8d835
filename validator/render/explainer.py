"""The interactive page that explains a score."""

import tomllib
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vecheck.render.html import get_jinja_environment
from vecheck.schemas import Contract, Score, VecheckError, built_in_contracts
from vecheck.schemas.files import MAX_TEXT_FILE_BYTES, read_text_file
from vecheck.schemas.scoring import Anchors
from vecheck.schemas.stages import STAGE_PATTERN

# Synthetic (floor, ceiling) per metric direction. Round numbers make the arithmetic easy to follow.
_EXAMPLE_ANCHORS = {"higher": (0, 0.8), "lower": (0.1, 0.02), "nearer-zero": (-4, 1)}
_EMBEDDED_FILE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(
        ("path", "contract", "contract_sha256", "total", "metrics", "seed_totals", "notes", "undefined"), True
    ),
    "findings": {"__all__": {"code", "severity", "message"}},
}


def read_saved_score(path: Path) -> Score:
    """Read the JSON output of `vecheck score`.

    Raises:
        VecheckError: `path` does not parse as a `Score`, or none of its files has metrics.
    """
    with suppress(ValidationError):
        score = Score.model_validate_json(read_text_file(path))
        if any(file.metrics for file in score.files):
            return score
    raise VecheckError(f"{path} holds no score. Save one with `vecheck score ... --format json --output {path.name}`.")


def render_explainer_page(contract: Contract, saved_score: Score | None = None) -> str:
    """Render the self-contained page. It initially displays `saved_score` if provided, and otherwise `contract`."""
    page_data = {
        "boards": _serialize_boards(contract),
        "first": _get_board_id(contract),
        "saved": saved_score and _serialize_saved_score(saved_score),
        "largestFile": MAX_TEXT_FILE_BYTES,
        "stagePattern": STAGE_PATTERN,
        "words": _load_translations(),
    }
    return get_jinja_environment().get_template("explainer.html").render(page_data=page_data)


def _serialize_saved_score(score: Score) -> dict[str, Any]:
    """Serialize the fields that the page reads. An absent `gate`, in a score of version 0.2 or older, stays absent."""
    included_fields: dict[str, Any] = dict.fromkeys({"notes", "target", "gate"} & score.model_fields_set, True)
    return score.model_dump(mode="json", include=included_fields | {"files": {"__all__": _EMBEDDED_FILE_FIELDS}})


def _load_translations() -> dict[str, dict[str, str]]:
    path = resources.files("vecheck.render") / "templates/explainer.toml"
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _get_board_id(contract: Contract) -> str:
    """Return a unique id: a custom contract can have the name of a built-in one, so its file name is appended."""
    return f"{contract.name} ({Path(contract.file).name})" if contract.file else contract.name


def _serialize_boards(selected_contract: Contract) -> list[dict[str, Any]]:
    """Serialize every contract that has metrics, then one example board per task."""
    contracts_by_id = {_get_board_id(contract): contract for contract in (*built_in_contracts(), selected_contract)}
    contracts_by_task = {contract.task: contract for contract in built_in_contracts()}
    boards = [_serialize_board(contract) for contract in contracts_by_id.values() if contract.scoring.metrics]
    return boards + [_serialize_board(contract, as_task=True) for contract in contracts_by_task.values()]


def _serialize_board(contract: Contract, *, as_task: bool = False) -> dict[str, Any]:
    scoring = contract.scoring
    anchors = {} if as_task else scoring.anchors
    return {
        "id": f"task:{contract.task}" if as_task else _get_board_id(contract),
        "name": contract.task if as_task else _get_board_id(contract),
        "contract": contract.name,
        "task": contract.task,
        "isTask": as_task,
        "sha256": None if as_task else contract.compute_sha256(),
        "origin": _get_origin_key(contract, anchors),
        "exampleMetrics": ", ".join(name for name in scoring.metrics if name not in anchors),
        "metrics": _serialize_metrics(contract, anchors),
        "gate": scoring.gate and dict(scoring.gate),
        "intervals": [dict(interval) | {"text": str(interval)} for interval in scoring.excluded_stages],
    }


def _get_origin_key(contract: Contract, anchors: dict[str, Anchors]) -> str:
    """Return the translation key of the sentence that states where `anchors` come from."""
    if not anchors:
        return "teaching"
    if anchors.keys() != contract.scoring.metrics.keys():
        return "partial_anchors"
    return "own_anchors" if contract.file else "published"


def _serialize_metrics(contract: Contract, anchors: dict[str, Anchors]) -> dict[str, dict[str, Any]]:
    """Serialize the ranked metrics. One that is not in `anchors` gets example anchors."""
    metrics = {}
    for name, metric in contract.scoring.metrics.items():
        floor, ceiling = dict(anchors[name]).values() if name in anchors else _EXAMPLE_ANCHORS[metric.better]
        metrics[name] = dict(metric) | {"floor": floor, "ceiling": ceiling}
    return metrics
