"""The record of its inputs that a written prediction carries, so that one from other inputs cannot replace it."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from vecheck.fileio.recognition import read_root_attribute
from vecheck.schemas import VecheckError

INPUT_RECORD_ATTRIBUTE = "written-from"


class InputRecord(NamedTuple):
    """Digests that identify a set of inputs. They reveal neither a path nor a value."""

    content_digest: str
    path_digest: str  # empty if an input is in memory

    @classmethod
    def from_inputs(cls, content_hashes: Iterable[str], paths: Iterable[Path | None]) -> Self:
        """Build the record of inputs in any order. A path of None denotes an in-memory input."""
        resolved_paths = [str(path.resolve()) if path else "" for path in paths]
        return cls(_hash_strings(content_hashes), _hash_strings(resolved_paths) if all(resolved_paths) else "")

    def encode(self) -> bytes:
        """Return the value of `INPUT_RECORD_ATTRIBUTE`."""
        return " ".join(self).encode()


def _hash_strings(strings: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(sorted(strings)))).hexdigest()[:32]


def require_same_inputs(output_path: Path, input_record: InputRecord) -> None:
    """Raise `VecheckError` if `output_path` has a prediction whose inputs had other paths and other content."""
    if not (output_path.exists() and output_path.stat().st_size):
        return
    stored_digests = set((read_root_attribute(output_path, INPUT_RECORD_ATTRIBUTE) or b"").split())
    if stored_digests.isdisjoint(input_record.encode().split()):
        origin = "came from another input" if stored_digests else "has no record of its input"
        raise VecheckError(
            f"{output_path} holds a prediction that {origin}. Choose another name, or add `force=True` to replace it."
        )
