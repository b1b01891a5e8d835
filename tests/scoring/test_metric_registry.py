"""The names and the descriptions of the built-in metrics."""

import sys

import pytest

from tests.support import run_subprocess
from vecheck.schemas import read_contract
from vecheck.schemas.scoring import BUILT_IN_METRIC_NAMES
from vecheck.scoring.metrics import get_metric_descriptions


def test_built_in_metric_names_match_registry():
    assert sorted(BUILT_IN_METRIC_NAMES) == sorted(get_metric_descriptions(read_contract("T1")))


def test_metric_description_joins_paragraphs_before_first_section():
    assert get_metric_descriptions(read_contract("T1"))["de_direction"] == (
        "The rank correlation between the predicted and the true change in each gene's mean. "
        "The reference's level is held fixed. A prediction of no change gets 0."
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "module_name", ["scoring.protocol", "scoring.raw_metrics", "scoring.ladder", "pipeline.audit_scoring"]
)
def test_module_that_evaluates_metrics_registers_them(module_name):
    code = f"import vecheck.{module_name}, vecheck.scoring.registry as r; print('de_score' in r.METRIC_REGISTRY)"
    assert run_subprocess(sys.executable, "-c", code)[:2] == (0, "True\n")
