"""Backward compatibility with the files in stored_0_1, written by version 0.1. NAME.json is how it read NAME.toml."""

import json
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import vecheck
from tests.support import REPOSITORY_ROOT
from vecheck.fixtures import save
from vecheck.pipeline.duplicates import compute_content_fingerprint
from vecheck.pipeline.validate import validate_input
from vecheck.schemas import Intake, Score, built_in_contracts, read_contract

GENES = [f"Gene{number}" for number in range(60)]
BASE_TOML = 'extends = "T2:heart:val_extrap"\nname = "x"\n'


@pytest.fixture(autouse=True)
def copy_stored_files(monkeypatch):
    shutil.copytree(REPOSITORY_ROOT / "tests/schemas/stored_0_1", ".", dirs_exist_ok=True)
    monkeypatch.setenv("VECHECK_HOME", str(Path("home").resolve()))


def find_changed_keys(old, new, key=""):
    """Return the keys of `old` that are missing from `new` or have another value there."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            changed_key
            for name in old
            for changed_key in find_changed_keys(old[name], new.get(name, "absent"), f"{key}/{name}")
        ]
    return [] if old == new else [key]


def compute_contract_hash(text):
    Path("custom.toml").write_text(text)
    return read_contract("custom.toml").compute_sha256()


@pytest.mark.parametrize("name", ["initialised", "T3_gata4", "fingerprint"])
def test_load_contract_preserves_stored_values(name):
    expected = json.loads(Path(f"{name}.json").read_text())
    actual = vecheck.load_contract(f"{name}.toml").model_dump(mode="json")
    if name == "fingerprint":  # it had the anchors of another panel
        assert (len(expected["scoring"].pop("anchors")), actual["scoring"]["anchors"]) == (4, {})
    assert find_changed_keys(expected, actual) == []


def test_load_contract_finds_stored_gene_list():
    assert list(vecheck.load_contract("fingerprint.toml").genes.names) == GENES


def test_score_model_preserves_stored_values_and_unknown_keys():
    saved_score = json.loads(Path("score.json").read_text())
    scored_file = saved_score["files"][1]
    for table in (
        saved_score,
        scored_file,
        scored_file["matrix"],
        scored_file["metrics"]["mmd_u"],
        saved_score["files"][0]["findings"][0],
    ):
        table["from_a_later_version"] = {"a": [1]}
    assert (
        find_changed_keys(saved_score, json.loads(Score.model_validate_json(json.dumps(saved_score)).model_dump_json()))
        == []
    )


def test_intake_model_preserves_stored_values():
    text = Path("intake.json").read_text()
    assert find_changed_keys(json.loads(text), Intake.model_validate_json(text).model_dump(mode="json")) == []


def test_contract_hash_matches_pinned_values():
    assert (
        read_contract("T3:bcatenin").compute_sha256()
        == "6c6da1092698653c3ea37bdebfd2764bea2d8c2543bf085e6d021dff297cf421"
    )
    assert read_contract("T1").compute_sha256() == "87f7d068e7cdea2cd56fc08bf5b1aae8a858e23169c5b001210f4f913428a797"
    assert len({contract.compute_sha256() for contract in built_in_contracts()}) == 10


@pytest.mark.parametrize("layout", ["dense", "csr", "csc+gzip"])
def test_content_fingerprint_matches_version_0_1(layout):
    x = (np.arange(20 * 60).reshape(20, 60) % 7 / 4).astype(np.float32)
    path = save(
        anndata.AnnData(x, var=pd.DataFrame(index=GENES), obsm={"spatial_3D": x[:, :3]}), Path("a.h5ad"), layout
    )
    fingerprint = compute_content_fingerprint(validate_input(path, read_contract("initialised.toml")))
    assert fingerprint == "695804092d11d653b135712a6bbb93dd5312e225d55c2a70003d983115755e97"


@pytest.mark.parametrize(
    "text",
    [
        'description = "Other words"\nversion = "9"\nsource = "reported"\nas_of = 2027-01-01',
        '[expression]\nvalues = "log1p"\ntarget_sum = 10000\n[raw]\nlayer = "raw"\nrequired = false',
        '[labels]\ncolumn = "cell_type"\n[coordinates]\nkey = "spatial_3D"\n[obs]\n[limits]\nrows = 2_000_000',
        '[scoring.gate]\nby = "neighborhood_mmd"\nmetrics = ["scale_log_ratio", "occupancy_dice", "d2_shape"]',
    ],
)
def test_contract_hash_ignores_descriptions_defaults_and_order(text):
    assert compute_contract_hash(BASE_TOML + text) == read_contract("T2:heart:val_extrap").compute_sha256()


def test_contract_hash_changes_with_every_functional_key():
    changes = [
        "",
        *(f"[cells]\n{key}" for key in ("min = 7", "max = 2000", "per.by = ['a']", "per = { by = ['a'], max = 2 }")),
        *(f"[labels]\n{key}" for key in ("column = 'a'", "required = true", "vocabulary = ['a']", "lineages = ['a']")),
        *(f"[obs.a]\n{key}" for key in ("", "values = ['a']", "values = ['a']\ncomplete = true")),
        *(f"[expression]\n{key}" for key in ("target_sum = 100", "enforce = true", "values = 'counts'")),
        "[expression]\nvalues = 'counts'\nmax_total = 9",
        *(f"[raw]\n{key}" for key in ("checked = true", "required = true", "required = true\nlayer = 'a'")),
        "[coordinates]\nkey = 'a'",
        "[limits]\nrows = 9",
        "[severity]\nscale-total = 'note'",
        "[scoring]\nanchors = {}",
        "[scoring.gate]\nby = 'mmd_u'\nmetrics = ['d2_shape']",
        "[genes]\nfile = 'initialised.genes.txt'",
    ]
    assert len({compute_contract_hash(BASE_TOML + text) for text in changes}) == len(changes)
