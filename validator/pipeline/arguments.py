"""Conversion and validation of the arguments that the public functions have in common."""

import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vecheck.defaults import DEFAULT_SUBSAMPLE
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.scoring import Subsample

if TYPE_CHECKING:
    from anndata import AnnData

type AnnDataInput = str | os.PathLike[str] | AnnData
type StageInputs = AnnDataInput | Sequence[AnnDataInput] | None


def to_optional_path(value: object) -> Path | None:
    """Return `value` as a `Path`, or None if it is not path-like."""
    return Path(value) if isinstance(value, str | os.PathLike) else None


def get_backing_path(value: object) -> Path | None:
    """Return the file behind a path or a backed AnnData, or None for an in-memory object."""
    return to_optional_path(value) or to_optional_path(getattr(value, "filename", None))


def to_input_list(value: Any) -> list[Any]:
    """Convert one input or an iterable of inputs to a list. A path, a matrix or an AnnData is one input."""
    is_single = isinstance(value, str | os.PathLike) or hasattr(value, "shape") or not hasattr(value, "__iter__")
    return [value] if is_single else list(value)


def format_path(path: str | os.PathLike[str]) -> str:
    """Return `path` as a JSON-safe string, with escapes for bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def validate_seed(seed: int) -> None:
    """Raise `VecheckError` unless `seed` is a non-negative integer."""
    if not (isinstance(seed, int | np.integer) and seed >= 0):
        raise VecheckError(f"`seed` must be a non-negative integer, got {seed!r}.")


def validate_sampling_options(seeds: int, subsample: Subsample) -> None:
    """Raise `VecheckError` unless `seeds` is a positive integer and `subsample` is "auto" or in (0, 1]."""
    if not (isinstance(seeds, int | np.integer) and seeds >= 1):
        raise VecheckError(f"`seeds` must be a positive integer, got {seeds!r}.")
    is_auto = isinstance(subsample, str) and subsample == "auto"
    if not (is_auto or (isinstance(subsample, Real) and 0 < float(subsample) <= 1)):
        raise VecheckError(f"`subsample` must be 'auto' or a fraction in (0, 1], got {subsample!r}.")


def validate_challenge_options(contract: Contract, reference: object = None, **options: object) -> None:
    """If `contract` selects a challenge's own protocol, reject `reference` and any option that is not its default."""
    defaults = {"seeds": 1, "subsample": DEFAULT_SUBSAMPLE}
    for name, value in ({"reference": reference is not None} | options).items():
        if contract.challenge and value != defaults.get(name, 0):
            raise VecheckError(
                f"`{name}` does not apply to {contract.name}, which is scored by Arc's protocol: on all cells, "
                "with fixed seeds, against the controls in the target. Remove it."
            )


def validate_ground_truth_options(contract: Contract, target: object, reference: object, **options: object) -> None:
    """Raise `VecheckError` unless there is no stage, or the stages and `options` are those that `contract` takes."""
    if not contract.challenge and (target is None) != (reference is None):
        message = "Scoring needs both `target` and `reference`. Pass both, or neither."
        raise VecheckError(message, public=message)
    explicit_options = {name: value for name, value in options.items() if value is not None}
    validate_challenge_options(contract, reference, **explicit_options)
