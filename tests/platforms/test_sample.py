"""The sample submission of a starting kit."""

from pathlib import Path

import pytest

import vecheck
from tests.platforms.board import EMBRYO
from tests.support import write_contract
from vecheck.platforms.sample import build_sample_submission
from vecheck.schemas import Contract, Genes, built_in_contracts

GROUP_COLUMNS = """
[obs.gene]
values = ["a", "b", "c"]
complete = true
[obs.donor]
values = ["x", "y"]
complete = true
"""
CONTRACT_UPDATES = {
    "counts": {"expression": {"values": "counts", "max_total": 40}},
    "target sum": {"expression": {"target_sum": 1e6, "enforce": True}},
    "custom keys": {
        "labels": {"column": "kind", "required": True, "vocabulary": ["only"]},
        "raw": {"layer": "counts", "required": True},
        "coordinates": {"key": "xyz", "required": True},
        "obs": {"batch": {}},
    },
    "every combination": {"cells": {"per": {"by": ["gene", "donor"], "min": 70, "max": 70}}},
    "partly listed groups": {"cells": {"min": 400, "per": {"by": ["batch", "gene"], "max": 50}}},
    "generated groups": {"cells": {"min": 500, "per": {"by": ["batch"], "max": 60}}},
    "groups of labels": {"cells": {"per": {"by": ["cell_type"], "min": 100}}},
}


def make_contract(updates):
    contract = vecheck.load_contract(write_contract(EMBRYO.genes, "T1:val", GROUP_COLUMNS))
    return Contract.model_validate(contract.model_dump() | {"genes": contract.genes} | updates)


def assert_sample_is_valid(contract):
    sample = build_sample_submission(contract)
    assert sample.notes == []
    Path("sample.h5ad").write_bytes(sample.content)
    assert vecheck.check("sample.h5ad", contract).verdict == "valid"


@pytest.mark.slow
@pytest.mark.parametrize("contract", built_in_contracts(), ids=lambda contract: contract.name)
def test_build_sample_submission_meets_built_in_contract(contract):
    if contract.genes.names is None:  # the panel is not distributed
        contract = contract.model_copy(update={"genes": Genes.from_names([f"Gene{index}" for index in range(3000)])})
    assert_sample_is_valid(contract)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTRACT_UPDATES)
def test_build_sample_submission_meets_custom_contract(name):
    assert_sample_is_valid(make_contract(CONTRACT_UPDATES[name]))


def test_build_sample_submission_omits_invalid_sample_with_note():
    sample = build_sample_submission(make_contract({"limits": {"file_bytes": 1000}}))
    assert sample.content is None
    assert "has no sample submission, because the generated one is invalid" in sample.notes[0]
