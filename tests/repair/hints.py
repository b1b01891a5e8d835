"""Run the commands and the scripts that hints and repairs print."""

import shlex

import anndata
import numpy as np
import pandas as pd

import vecheck
from tests.support import get_codes_except_portability
from vecheck.defaults import LOSSY_REPAIR_STEPS
from vecheck.schemas import Repair
from vecheck.scoring.dataset import to_dense

ALL_STEPS = set(LOSSY_REPAIR_STEPS) - {"calibrate"}  # calibration needs a released stage


def parse_fix_arguments(finding):
    """Return the arguments of the `vecheck fix` command in the finding's hint, or None if it has none."""
    commands = [shlex.split(line) for line in finding.hint.splitlines() if line.strip().startswith("vecheck fix")]
    return tuple(commands[0][1:]) if commands else None


def run_fix_command(run_cli, arguments):
    """Run the command, and return its `Repair`."""
    arguments = ["genes.txt" if argument == "PANEL" else argument for argument in arguments]
    repair = Repair.model_validate_json(run_cli("", *arguments, "--format", "json").stdout)
    assert repair.output, arguments
    return repair


def run_scripts(scripts, adata, **variables):
    namespace = {"adata": adata, "np": np, "pd": pd, "anndata": anndata, "vecheck": vecheck, **variables}
    for script in scripts:
        exec(script, namespace)
    return namespace["adata"]


def assert_scripts_match_fix(path, report, repair, contract):
    """Assert that the scripts of `repair` turn the file at `path`, which has `report`, into the repaired copy.

    Returns the result of the scripts, or None if they do not reproduce every change.
    """
    file_codes = {code for code in report.codes if code.startswith(("file-", "raw-shape"))}
    if not repair.output or file_codes - {"file-portability", "file-size"}:
        return None  # scripts run on the AnnData in the user's program, which cannot be loaded from such a file
    expected = anndata.read_h5ad(repair.output)
    actual = run_scripts([change.script for change in repair.changes], anndata.read_h5ad(path))
    assert list(map(str, [*actual.var_names, *actual.obs_names])) == [*expected.var_names, *expected.obs_names]
    for mapping_name in ("obsm", "layers", "uns"):
        assert set(getattr(actual, mapping_name)) == set(getattr(expected, mapping_name))
    if not all(change.script for change in repair.changes):
        return None
    np.testing.assert_allclose(to_dense(actual.X), to_dense(expected.X), atol=1e-4)
    actual_codes = get_codes_except_portability(vecheck.check(actual, contract)) - {"file-size"}
    assert actual_codes == get_codes_except_portability(repair.report)
    return actual
