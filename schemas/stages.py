"""Parsing of embryonic stages, and the result models of `vecheck stage`."""

import math
import re
from typing import Literal

from vecheck.schemas.base import ContractBoundModel, FrozenModel, Provenance, TabularModel
from vecheck.schemas.errors import VecheckError
from vecheck.schemas.text import quote_value

STAGE_PATTERN = r"[Ee]?\s*([0-9]{1,2}(?:[.,][0-9]+)?)"
_NUMBER_PATTERN = r"[-+]?[0-9]+(?:\.[0-9]+)?(?:[Ee][-+]?[0-9]+)?"
_AMBIGUOUS_COMMA_PATTERN = r"[0-9]+,[0-9]{3}"  # a decimal comma, or a thousands separator


class StageVerdict(FrozenModel):
    """Whether external data from `stage` is forbidden and, if so, by which `interval`."""

    stage: str
    excluded: bool
    interval: str | None = None
    source: Provenance | None = None


class StageVerdicts(TabularModel, ContractBoundModel):
    """The verdicts on several stages, with the contract's excluded intervals."""

    schema_version: Literal[1] = 1
    intervals: tuple[str, ...]
    stages: tuple[StageVerdict, ...]
    notes: tuple[str, ...]

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per stage."""
        return [stage.model_dump() for stage in self.stages]


def parse_stage(stage: str | float) -> float:
    """Convert a stage such as "E9.5", "9,5" or 9.5 to its embryonic day."""
    if match := re.fullmatch(STAGE_PATTERN, str(stage).strip()):
        return float(match[1].replace(",", "."))
    raise VecheckError(f"{quote_value(stage)} is not a stage. Write the embryonic day, below 100, such as E9.5 or 9.5.")


def format_time(time: float) -> str:
    """Format a time that can be an embryonic day as "E9.5", and any other as a plain number."""
    return f"E{time}" if 0 <= time < 100 else f"{time:.12g}"


def parse_time(time: str | float) -> float:
    """Convert an embryonic day, or a finite number in any unit such as minutes, to a float."""
    text = str(time).strip()
    if re.fullmatch(_NUMBER_PATTERN, text) and math.isfinite(float(text)):
        return float(text)
    if re.fullmatch(STAGE_PATTERN, text) and not re.fullmatch(_AMBIGUOUS_COMMA_PATTERN, text):
        return parse_stage(text)
    raise VecheckError(
        f"{quote_value(time)} is not a stage. Write the embryonic day, such as E9.5, "
        "or a number without a unit or a thousands separator, such as 1200."
    )
