"""Strict JSON in ASCII, so that text from a user's file cannot inject terminal control sequences."""

import json

from pydantic import BaseModel


def render_json(result: BaseModel | object) -> str:
    """Render a pydantic model or any JSON-serializable value."""
    data = result.model_dump(mode="json") if isinstance(result, BaseModel) else result
    return json.dumps(data, indent=2, allow_nan=False) + "\n"
