"""Follow the remedy of every rule, and measure the outcome: the finding is gone, none is new, and no point is lost."""

import importlib
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

import h5py
import pytest
import tomli_w

import vecheck
from tests.repair.hints import ALL_STEPS, assert_scripts_match_fix, parse_fix_arguments, run_fix_command, run_scripts
from tests.repair.remedy_cases import (
    CONTRACT_PATH,
    CONVERTER_MODULES,
    INPUT_PATH,
    OUTPUT_PATH,
    PANEL,
    REMEDY_ACTIONS,
    REMEDY_RECIPES,
    add_gene_list,
    read_input,
)
from tests.support import get_codes_except_portability, get_finding
from vecheck.fixtures import save
from vecheck.fixtures.expression import EXPRESSION_CORRUPTIONS
from vecheck.fixtures.small import SMALL_EMBRYO, make_released_stage, make_small_contract, make_valid_prediction
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.validate import validate_input
from vecheck.rules import RULE_REGISTRY
from vecheck.schemas import Genes, read_contract
from vecheck.schemas.contract import CellRange

pytestmark = pytest.mark.filterwarnings("ignore")

SCORED_CODES = ("values-extreme", "scale-", "coords-", "population-", "released-")  # prefixes
SPATIAL_CODES = ("coords-", "released-size", "released-coverage", "released-positions", "released-geometry")
# Every scale is repaired by the same step, so the first variant of each rule shows that its `--allow` is needed.
REPEATED_SCALE_VARIANTS = set(EXPRESSION_CORRUPTIONS) - set(
    {code: name for name, (code, _) in reversed(EXPRESSION_CORRUPTIONS.items())}.values()
)
SCORE_TOLERANCE = 1.5  # points; dropping or replacing three of 120 cells changes a total by up to 1.2
LOADABLE_FILE_CODES = ("file-portability", "file-size")
# These remedies are followed by the test of the same name, because their findings do not depend on one file's content.
CODES_WITH_SEPARATE_TEST = {"file-locked", "file-changed", "file-unchecked", "file-repeat", "population-target-cells"}


@cache
def get_scorer(board="T1:val"):
    """Return a scorer on a portal board, which accepts a wrong scale, for any number of cells."""
    contract = read_contract(board).model_copy(update={"genes": Genes.from_names(PANEL), "cells": CellRange()})
    return vecheck.Scorer(SMALL_EMBRYO.sample(600, seed=2), make_released_stage(), contract)


def write_recipe_files(recipe):
    recipe.write_file(INPUT_PATH)
    contract = recipe.contract
    Path("genes.txt").write_text("\n".join(contract.genes.names or PANEL))
    contract_data = contract.model_dump(mode="json", exclude_none=True)
    if contract.genes.names:
        contract_data["genes"] = {"file": "genes.txt"}
    CONTRACT_PATH.write_text(tomli_w.dumps(contract_data))


def run_printed_script(finding, recipe_name):
    """Run the script on the file's AnnData, or on that of the user's program if the file cannot be loaded."""
    valid = make_valid_prediction()
    variables = {"path": INPUT_PATH, "predicted": valid.X, "xyz": valid.obsm["spatial_3D"]}
    if module_name := CONVERTER_MODULES.get(recipe_name):
        variables["sc" if module_name == "scanpy" else module_name] = importlib.import_module(module_name)
    if finding.code == "file-external":
        with h5py.File("other.h5", "w") as file:
            file["X"] = [1]
    is_loadable = finding.code in LOADABLE_FILE_CODES or not finding.code.startswith(("file-", "raw-shape"))
    adata = run_scripts([finding.script], read_input() if is_loadable else valid, **variables)
    return None if OUTPUT_PATH.exists() else adata


class RemedyVerifier:
    """Compares the result of each way to follow a hint with the original file."""

    def __init__(self, recipe_name):
        self.code = recipe_name.partition(":")[0]
        self.contract = vecheck.load_contract(CONTRACT_PATH)
        self._stages = REMEDY_RECIPES[recipe_name].released_stages
        self.report = vecheck.check(INPUT_PATH, self.contract, against=self._stages)
        self.finding = get_finding(self.report, self.code)
        self.verified_count = 0

    @cached_property
    def _scorer(self):
        return get_scorer("T2:heart:val_extrap" if self.code.startswith(SPATIAL_CODES) else "T1:val")

    @cached_property
    def _original_total(self):
        return self._scorer.score(INPUT_PATH).total

    def verify_output(self, adata, min_gain=None, remaining_codes=frozenset()):
        """Check `adata`, or `OUTPUT_PATH` if it is None. Only a finding about the file needs `adata` to be written."""
        if adata is not None and self.code.startswith("file-"):
            adata = save(adata, OUTPUT_PATH)
        output, contract = (OUTPUT_PATH, CONTRACT_PATH) if adata is None else (adata, self.contract)
        self.verify_codes(vecheck.check(output, contract, against=self._stages).codes, remaining_codes)
        self.verify_score(output, min_gain)
        OUTPUT_PATH.unlink(missing_ok=True)

    def verify_score(self, output, min_gain=None):
        """Compare the totals, if the portal would score the original file and the finding is about its content."""
        is_scored = self.code.startswith(SCORED_CODES) and self.finding.severity != "note"
        if min_gain or (is_scored and self._original_total is not None):
            assert self._scorer.score(output).total - self._original_total >= (min_gain or -SCORE_TOLERANCE)

    def verify_codes(self, codes, remaining_codes=frozenset()):
        assert self.code not in codes
        assert codes - {"file-portability"} == remaining_codes
        self.verified_count += 1


def verify_fix_command(verifier, run_cli, recipe_name):
    """A printed command removes the finding, as its scripts do. Without a command, no step removes the finding.

    Returns the scripts that were verified.
    """
    arguments = parse_fix_arguments(verifier.finding)
    if not arguments:
        assert verifier.code in vecheck.fix(INPUT_PATH, "copy.h5ad", verifier.contract, allow=ALL_STEPS).report.codes
        return []
    repair = run_fix_command(run_cli, arguments)
    verifier.verify_codes(repair.report.codes)
    if "--allow" in arguments and recipe_name.partition(":")[2] not in REPEATED_SCALE_VARIANTS:
        assert verifier.code in vecheck.fix(INPUT_PATH, "copy.h5ad", verifier.contract).report.codes
    if not verifier.contract.genes.names:
        add_gene_list()
    scripted = assert_scripts_match_fix(INPUT_PATH, verifier.report, repair, verifier.contract)
    if scripted is None:
        return []
    verifier.verify_score(scripted)
    return [change.script for change in repair.changes]


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", [name for name in REMEDY_RECIPES if name != "released-copy"])
def test_remedy_removes_finding_without_losing_points(run_cli, recipe_name):
    if recipe_name in CONVERTER_MODULES:
        pytest.importorskip(CONVERTER_MODULES[recipe_name])
    write_recipe_files(REMEDY_RECIPES[recipe_name])
    verifier = RemedyVerifier(recipe_name)
    finding = verifier.finding
    assert "None" not in finding.hint.splitlines()
    needs_stage = REMEDY_RECIPES[recipe_name].needs_stage
    verified_scripts = [] if needs_stage else verify_fix_command(verifier, run_cli, recipe_name)
    is_correction = finding.script and verifier.code != "file-sparse-structure"  # that script only tests the matrix
    if is_correction and (finding.script not in verified_scripts or verifier.code.startswith("file-")):
        verifier.verify_output(run_printed_script(finding, recipe_name))
    for action in REMEDY_ACTIONS.get(recipe_name) or REMEDY_ACTIONS.get(verifier.code, ()):
        if action.quote in finding.hint:
            verifier.verify_output(action.apply(), action.min_gain, action.remaining_codes)
    assert verifier.verified_count, f"No entry of REMEDY_ACTIONS follows this hint: {finding.hint}"


def test_remedy_cases_cover_every_rule():
    recipe_codes = {name.partition(":")[0] for name in REMEDY_RECIPES}
    assert recipe_codes | CODES_WITH_SEPARATE_TEST == set(RULE_REGISTRY)
    assert set(REMEDY_ACTIONS) <= recipe_codes | set(REMEDY_RECIPES)


def test_remedy_of_released_copy_predicts_score_of_floor():
    result = get_scorer().score(make_released_stage()[::2].copy())
    assert "about the floor, which is 50 points" in get_finding(result, "released-copy").hint
    assert result.total == pytest.approx(50, abs=5)


@contextmanager
def open_in_other_process(path):
    code = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        yield
        writer.communicate(b"\n")


def test_remedy_of_file_locked_is_to_close_file():
    path = save(make_valid_prediction(), INPUT_PATH)
    with open_in_other_process(path):
        assert "close it" in get_finding(vecheck.check(path, make_small_contract()), "file-locked").hint
    assert not vecheck.check(path, make_small_contract()).codes


@pytest.mark.parametrize(
    ("code", "interrupt_read"),
    [("file-changed", lambda *_: os.utime(INPUT_PATH, (1, 1))), ("file-unchecked", lambda *_: bytearray(1 << 62))],
)
def test_remedy_of_interrupted_check_is_to_check_again(code, interrupt_read):
    path = save(make_valid_prediction(), INPUT_PATH)
    report = validate_input(path, make_small_contract(), ReadOptions(progress=interrupt_read)).report
    assert "check again" in get_finding(report, code).hint.lower()
    assert not vecheck.check(path, make_small_contract()).codes


def test_remedy_of_file_repeat_is_to_keep_one_file():
    paths = [save(make_valid_prediction(), path) for path in (INPUT_PATH, OUTPUT_PATH)]
    assert "only one" in get_finding(vecheck.check(paths, make_small_contract()).files[1], "file-repeat").hint
    assert not vecheck.check(paths[1], make_small_contract()).codes


def test_remedy_of_population_target_cells_is_to_predict_without_target():
    leaked_result = get_scorer().score(SMALL_EMBRYO.sample(600, seed=2))
    assert "Do not use the target" in get_finding(leaked_result, "population-target-cells").hint
    assert not get_codes_except_portability(get_scorer().score(SMALL_EMBRYO.sample(600, seed=3)))
