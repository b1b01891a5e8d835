import os
import sys

import pytest

from tests.hdf5.fuzzer import EXPECTED_OUTCOMES
from tests.support import REPOSITORY_ROOT, run_subprocess


@pytest.mark.slow
def test_check_returns_safe_verdict_for_mutated_files():
    case_count = os.environ.get("VECHECK_FUZZ_CASES", "120")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "OPENBLAS_NUM_THREADS": "1"}
    cases_by_outcome = run_subprocess(sys.executable, "-m", "tests.hdf5.fuzzer", case_count, env=environment).json
    print({outcome: len(cases) for outcome, cases in cases_by_outcome.items()})
    assert {"valid", "invalid"} <= set(cases_by_outcome)
    assert {outcome: cases for outcome, cases in cases_by_outcome.items() if outcome not in EXPECTED_OUTCOMES} == {}
