"""Use of the library while the caller also uses h5py."""

import sys

import pytest

from tests.support import run_subprocess

PROGRAM = """
import h5py, vecheck
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.validate import validate_input

with h5py.File("idle.h5ad") as file:
    for _ in file.items():  # h5py holds its lock until this loop ends
        contract = vecheck.load_contract("contract.toml")
        read_options = ReadOptions(thread_count=2, values_per_block=500)
        print(validate_input("target.h5ad", contract, read_options).report.verdict)
        print(vecheck.score("good.h5ad", "target.h5ad", "reference.h5ad", contract, subsample=0.5).files[0].rank)
        break
"""


@pytest.mark.slow
def test_library_does_not_deadlock_on_h5py_lock(heart_embryo):
    assert run_subprocess(sys.executable, "-c", PROGRAM, timeout=60).stdout.split() == ["valid", "1"]
