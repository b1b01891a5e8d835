"""Make a sample message for each rule.

The samples are stored in the package, so that `vecheck rules` need not write and check a file to show one.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import vecheck
from vecheck.fixtures import save
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.fixtures.small import SMALL_EMBRYO, make_released_stage, make_small_contract, make_valid_prediction
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import make_write_locked_error, read_file_signature, require_file_unchanged
from vecheck.pipeline.validate import build_read_error_report
from vecheck.render.markdown import RULE_SAMPLES_PATH
from vecheck.rules import list_rules
from vecheck.schemas import Report

SAMPLE_PATH = Path("prediction.h5ad")


def _check_changed_file() -> Report:
    signature = read_file_signature(save(make_valid_prediction(), SAMPLE_PATH))
    save(make_valid_prediction()[1:], SAMPLE_PATH)
    try:
        require_file_unchanged(SAMPLE_PATH, signature)
    except ReadError as error:
        return build_read_error_report(error, make_small_contract(), SAMPLE_PATH.name)
    raise AssertionError("The change was not noticed.")


def _check_without_memory() -> Report:
    with patch("vecheck.pipeline.validate.profile_file", side_effect=MemoryError):
        return vecheck.check(SAMPLE_PATH, make_small_contract())


def _check_repeated_file() -> Report:
    return vecheck.check(
        [save(make_valid_prediction(), Path("first.h5ad")), save(make_valid_prediction(), SAMPLE_PATH, "csr")],
        make_small_contract(),
    ).files[1]


def _score_target_cells() -> Report:
    target = SMALL_EMBRYO.sample(600)
    return vecheck.Scorer(target, make_released_stage(), make_small_contract(), subsample=1).score(target[::5])


# No single file gives these findings, so they have no recipe.
_REPORT_FACTORIES: dict[str, Callable[[], Report]] = {
    "file-locked": lambda: build_read_error_report(make_write_locked_error(), make_small_contract(), SAMPLE_PATH.name),
    "file-changed": _check_changed_file,
    "file-unchecked": _check_without_memory,
    "file-repeat": _check_repeated_file,
    "population-target-cells": _score_target_cells,
}


def get_sample_recipe_name(code: str) -> str:
    return (
        code if code in CORRUPTION_RECIPES else next(name for name in CORRUPTION_RECIPES if name.startswith(f"{code}:"))
    )


def _make_report(code: str) -> Report:
    if code in _REPORT_FACTORIES:
        return _REPORT_FACTORIES[code]()
    recipe = CORRUPTION_RECIPES[get_sample_recipe_name(code)]
    recipe.write_file(SAMPLE_PATH)
    return vecheck.check(SAMPLE_PATH, recipe.contract, against=recipe.released_stages)


def make_sample_message(code: str) -> str:
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        return next(finding.message for finding in _make_report(code).findings if finding.code == code)


def write_rule_samples() -> None:
    samples = {rule.code: make_sample_message(rule.code) for rule in list_rules()}
    RULE_SAMPLES_PATH.write_text(json.dumps(samples, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
