"""Checks seeded mutations of generated files, each in a forked child: `python -m tests.hdf5.fuzzer CASE_COUNT`."""

import json
import os
import resource
import signal
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import anndata
import numpy as np

import vecheck
from vecheck.fixtures import save
from vecheck.fixtures.small import make_small_contract, make_valid_prediction

ADDRESS_SPACE_LIMIT = 500_000_000  # bytes, of which the interpreter and its libraries use half
OUTCOMES_BY_EXIT_STATUS = ["valid", "suspect", "invalid", "unchecked", "bug"]
EXPECTED_OUTCOMES = ("valid", "suspect", "invalid")
EXCEPTION_EXIT_STATUS = 100
TIMEOUT_SECONDS = 10
METADATA_SIGNATURES = (b"TREE", b"HEAP", b"SNOD", b"GCOL", b"encoding-")
CASE_PATH = Path("case.h5ad")


def mutate_bytes(data, rng):
    data = bytearray(data)
    metadata_offsets = [offset for signature in METADATA_SIGNATURES for offset in find_offsets(data, signature)]
    for _ in range(rng.integers(1, 4)):
        is_near_metadata = rng.random() < 0.8
        offset = rng.choice(metadata_offsets) + rng.integers(-120, 200) if is_near_metadata else rng.integers(len(data))
        offset %= len(data)
        length = int(rng.choice([1, 1, 1, 2, 8, 300]))
        candidates = [bytes([data[offset] ^ 1 << rng.integers(8)]), bytes(length), b"\xff" * length, rng.bytes(length)]
        replacement = candidates[rng.integers(4)]
        data[offset : offset + len(replacement)] = replacement
    return data


def find_offsets(data, signature):
    offset = -1
    while (offset := data.find(signature, offset + 1)) >= 0:
        yield offset


def run_in_child(function):
    """Return the result of `function` as an exit status, or the negated number of the signal that ended the child."""
    pid = os.fork()
    if not pid:
        exit_status = EXCEPTION_EXIT_STATUS
        try:
            signal.alarm(TIMEOUT_SECONDS)
            resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_LIMIT, ADDRESS_SPACE_LIMIT))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            exit_status = function()
        finally:
            os._exit(exit_status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def make_seed_files():
    adata = make_valid_prediction()[:20].copy()
    adata.uns["notes"] = {"model": "x", "steps": np.arange(5), "names": np.array(["a", "b"], object)}
    return [save(adata, CASE_PATH, layout).read_bytes() for layout in ("csr", "csc+gzip", "dense", "dense+gzip")]


def check_case(contract):
    report = vecheck.check(CASE_PATH, contract)
    has_internal_error = any("vecheck failed" in finding.message for finding in report.findings)
    return OUTCOMES_BY_EXIT_STATUS.index("bug" if has_internal_error else report.verdict)


def classify_case(contract):
    exit_status = run_in_child(lambda: check_case(contract))
    if not 0 <= exit_status < len(OUTCOMES_BY_EXIT_STATUS):
        return {EXCEPTION_EXIT_STATUS: "bug", -signal.SIGALRM: "hang"}.get(exit_status, "crash")
    outcome = OUTCOMES_BY_EXIT_STATUS[exit_status]
    if outcome in ("valid", "suspect") and run_in_child(lambda: anndata.read_h5ad(CASE_PATH) and 0):
        return "wrongly accepted"
    return outcome


def main(case_count):
    warnings.simplefilter("ignore")
    seed_files = make_seed_files()
    contract = make_small_contract(cells={"min": 1})
    assert vecheck.check(CASE_PATH, contract).verdict == "valid"
    cases_by_outcome = defaultdict(list)
    for case_index in range(case_count):
        seed_file = seed_files[case_index % len(seed_files)]
        CASE_PATH.write_bytes(mutate_bytes(seed_file, np.random.default_rng(case_index)))
        outcome = classify_case(contract)
        if outcome not in EXPECTED_OUTCOMES:
            CASE_PATH.rename(f"{outcome}-{case_index}.h5ad")
        cases_by_outcome[outcome].append(case_index)
    print(json.dumps(cases_by_outcome))


if __name__ == "__main__":
    main(int(sys.argv[1]))
