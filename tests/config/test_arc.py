"""The contract arc:2026: a file that Arc's challenge rejects is invalid."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import vecheck
from tests.challenges.screens import write_arc_contract
from tests.support import get_codes_except_portability, get_finding
from vecheck.fixtures import Embryo, save

TARGETS = ["ADNP", "TBX5"]
SOURCE_ADATA = Embryo(60, density=0.3).sample(3600, raw=True)


@pytest.fixture(autouse=True)
def write_contract():
    write_arc_contract(SOURCE_ADATA.var_names, TARGETS)


def make_prediction(contexts="ABC", targets=TARGETS):
    pairs = pd.MultiIndex.from_product([list(contexts), targets], names=["context", "target_gene"])
    obs = pairs.repeat(400).to_frame(index=False).rename(index=str).astype("category")
    return anndata.AnnData(SOURCE_ADATA.layers["raw"][: len(obs)].toarray(), obs, SOURCE_ADATA.var)


def make_prediction_with_total(total):
    adata = make_prediction()
    adata.X[7, 0] += total - adata.X[7].sum()
    return adata


def make_prediction_with_value(value):
    adata = make_prediction()
    adata.X[7, 3] = value
    return adata


def make_prediction_with_obs(column, rows, value):
    adata = make_prediction()
    adata.obs.iloc[rows, adata.obs.columns.get_loc(column)] = value
    return adata


def make_log_normalized_prediction():
    adata = make_prediction()
    adata.X = SOURCE_ADATA.X[: adata.n_obs].toarray()
    return adata


def make_prediction_without_context():
    adata = make_prediction()
    del adata.obs["context"]
    return adata


INVALID_CASES = {
    "log-normalised": (make_log_normalized_prediction, "values-fractional", None, None),
    "one half count": (lambda: make_prediction_with_value(0.5), "values-fractional", 1, None),
    "negative": (lambda: make_prediction_with_value(-1), "values-negative", 1, None),
    "NaN": (lambda: make_prediction_with_value(np.nan), "values-nonfinite", 1, None),
    "too many counts": (lambda: make_prediction_with_total(1_000_001), "values-total", 1, ("7",)),
    "controls": (lambda: make_prediction(targets=[*TARGETS, "non-targeting"]), "obs-unknown", 1, ("non-targeting",)),
    "another context": (lambda: make_prediction("ABCD"), "obs-unknown", 1, ("D",)),
    "no perturbation": (lambda: make_prediction(targets=["ADNP"]), "obs-incomplete", 1, ("TBX5",)),
    "no context C": (lambda: make_prediction("AB"), "obs-incomplete", 1, ("C",)),
    "399 cells": (lambda: make_prediction()[1:].copy(), "cells-per-group", 1, ("A, ADNP",)),
    "399 and 401": (
        lambda: make_prediction_with_obs("target_gene", 0, "TBX5"),
        "cells-per-group",
        2,
        ("A, ADNP", "A, TBX5"),
    ),
    "no pair": (lambda: make_prediction()[400:].copy(), "cells-per-group", 1, ("A, ADNP",)),
    "a cell with no context": (lambda: make_prediction_with_obs("context", 7, None), "obs-missing", 1, ("7",)),
    "no column": (make_prediction_without_context, "obs-absent", None, None),
}


@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
def test_arc_contract_accepts_valid_file_at_max_total(layout):
    report = vecheck.check(save(make_prediction_with_total(1_000_000), Path("a.h5ad"), layout), "arc.toml")
    assert (report.verdict, report.findings) == ("valid", ())


@pytest.mark.parametrize("name", INVALID_CASES)
def test_arc_contract_rejects_invalid_file(name):
    make_adata, code, count, examples = INVALID_CASES[name]
    report = vecheck.check(save(make_adata(), Path("a.h5ad"), "csr"), "arc.toml")
    assert (report.verdict, report.codes) == ("invalid", {code})
    assert count in (None, get_finding(report, code).count)
    assert examples is None or examples == tuple(sorted(get_finding(report, code).examples))


def test_arc_contract_keeps_complete_when_values_are_overridden():
    Path("final.toml").write_text('extends = "arc.toml"\nname = "final"\n[obs.context]\nvalues = ["D", "E", "F"]')
    assert get_codes_except_portability(vecheck.check(make_prediction("DEF"), "final.toml")) == set()
    assert get_codes_except_portability(vecheck.check(make_prediction("DE"), "final.toml")) == {"obs-incomplete"}


def test_arc_contract_raises_size_limits():
    Path("tight.toml").write_text('extends = "arc.toml"\nname = "tight"\n[limits]\ndeclared_bytes = 100_000')
    finding = get_finding(vecheck.check(save(make_prediction(), Path("a.h5ad")), "tight.toml"), "file-limit")
    assert "declared_bytes" in finding.message
    assert vecheck.load_contract("arc.toml").limits.declared_bytes > 4_750_000_000 * 16


def test_arc_contract_rejects_group_without_counts():
    adata = make_prediction()
    adata.X[401:800] = 0
    assert vecheck.check(adata, "arc.toml").verdict == "suspect"
    adata.X[400] = 0
    report = vecheck.check(adata, "arc.toml")
    assert (report.verdict, get_finding(report, "cells-empty-group").examples) == ("invalid", ("A, TBX5",))


def test_arc_contract_limits_nonzero_values():
    adata = make_prediction()
    assert vecheck.load_contract("arc.toml").limits.nonzero_values == 4_750_000_000
    for excess, expected_codes in ((0, set()), (1, {"values-too-many"})):
        limit = np.count_nonzero(adata.X) - excess
        Path("tight.toml").write_text(f'extends = "arc.toml"\nname = "tight"\nlimits.nonzero_values = {limit}')
        assert get_codes_except_portability(vecheck.check(adata, "tight.toml")) == expected_codes


def test_arc_contract_reads_perturbation_table_without_its_controls():
    rows = [f"{context},{label},400" for context in "ABC" for label in ("non-targeting", *TARGETS)]
    Path("pert_counts.csv").write_text("\r\n".join(["context,target_gene,n_cells", *rows]))
    assert vecheck.load_contract("arc.toml").obs["target_gene"].values == tuple(TARGETS)


def test_arc_template_error_holds_working_contract():
    with pytest.raises(vecheck.VecheckError, match="needs the organiser's lists") as error:
        vecheck.load_contract("ARC:2026")
    Path("new.toml").write_text(str(error.value).partition("\n")[2])
    assert vecheck.load_contract("new.toml").compute_sha256() == vecheck.load_contract("arc.toml").compute_sha256()


@pytest.mark.parametrize("key", ["genes", "obs.target_gene"])
def test_arc_contract_requires_both_lists(key):
    lines = Path("arc.toml").read_text().splitlines()
    Path("arc.toml").write_text("\n".join(line for line in lines if not line.startswith(key)))
    with pytest.raises(vecheck.VecheckError, match=f"arc.toml: {key}: "):
        vecheck.load_contract("arc.toml")
