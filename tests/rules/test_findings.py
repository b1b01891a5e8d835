"""The content of findings, and their severity under each contract."""

from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.support import get_codes_except_portability, get_finding
from vecheck.fixtures import Embryo, save
from vecheck.fixtures.expression import VALID_EXPRESSION_TRANSFORMS, normalize_counts
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.fixtures.small import make_small_contract, make_valid_prediction


def check_recipe(recipe_name):
    recipe = CORRUPTION_RECIPES[recipe_name]
    recipe.write_file(Path("a.h5ad"))
    return vecheck.check("a.h5ad", recipe.contract)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe_name", "expected_text"),
    [
        ("genes-repeated", "'Gene7' at columns 7, 200"),
        ("genes-order", "in column 0, which has 'Gene199' where the panel has 'Gene0'"),
        ("genes-order:fingerprint", "right genes in another order"),
        ("genes-spelling", "upper case"),
        ("genes-spelling:bytes", "bytes saved as text"),
        ("genes-other-board", "T2:heart:val_interp, T3:bcatenin, T3:gata4"),
        ("cells-count", "99 cells, but T1 takes 100 to 150"),
        ("labels-absent", "but it has 'celltype'"),
        ("labels-spelling", "'neural_tube' for 'Neural Tube'"),
        ("labels-lineage", "nearest is 'Paraxial Mesoderm'"),
        ("values-nonfinite", "nan in cell 'cell_3' (row 3), gene 'Gene5'"),
        ("scale-mixed:three cells raw", "raw counts in 3 of 120 cells ('cell_"),
        ("scale-total:normalised to a million", "sum to 1,000,000. They should sum to 10,000"),
        ("population-empty-run:a zeroed tail", "rows 108 to 119"),
        ("coords-degenerate", "in one plane"),
    ],
)
def test_finding_message_contains_details(recipe_name, expected_text):
    assert expected_text in check_recipe(recipe_name).findings[0].message


def test_check_reports_all_violations_at_once():
    adata = make_valid_prediction()[:99, ::-1].copy()
    adata.X = adata.layers["raw"].copy()
    adata.X[0, :2] = np.nan, -1
    del adata.obs["cell_type"], adata.obsm["spatial_3D"]
    expected = {
        "genes-order",
        "cells-count",
        "labels-absent",
        "values-nonfinite",
        "values-negative",
        "scale-counts",
        "coords-absent",
    }
    assert get_codes_except_portability(vecheck.check(adata, make_small_contract())) == expected


def test_other_board_panel_suppresses_dependent_rules():
    report = vecheck.check(Embryo.for_board("T2:embryo:val_interp").sample(600))
    assert get_codes_except_portability(report) == {"genes-other-board"}
    assert "cells-count" in {code for skipped in report.skipped for code in skipped.codes}


@pytest.mark.parametrize(
    ("recipe_name", "t1_verdict", "portal_verdict"),
    [
        ("scale-counts:raw counts", "invalid", "suspect"),
        ("scale-total:normalised to a million", "invalid", "suspect"),
        ("scale-total:scattered totals around 3×", "suspect", "suspect"),
        ("labels-absent", "invalid", "valid"),
        ("labels-spelling", "invalid", "valid"),
        ("labels-unknown", "suspect", "valid"),
        ("raw-values", "invalid", "valid"),
    ],
)
def test_t1_hint_notes_less_strict_portal(recipe_name, t1_verdict, portal_verdict):
    report = check_recipe(recipe_name)
    board = vecheck.load_contract("T1:val").model_copy(
        update={key: getattr(make_small_contract(), key) for key in ("genes", "cells")}
    )
    assert (report.verdict, vecheck.check("a.h5ad", board).verdict) == (t1_verdict, portal_verdict)
    assert ("-c T1:val" in report.findings[0].hint) == (t1_verdict != portal_verdict)


def test_contract_overrides_rule_severity():
    check_recipe("coords-degenerate")
    contract = make_small_contract().model_copy(update={"severity": {"coords-degenerate": "error"}})
    assert vecheck.check("a.h5ad", contract).verdict == "invalid"


@pytest.mark.parametrize(("dimension_count", "expected_text"), [(0, "one point"), (1, "one line"), (2, "one plane")])
def test_coords_degenerate_ignores_rotation_and_offset(dimension_count, expected_text):
    adata = make_valid_prediction()
    rng = np.random.default_rng(0)
    points = rng.normal(size=(120, dimension_count)) @ rng.normal(size=(dimension_count, 3)) + 1e4
    adata.obsm["spatial_3D"] = points.astype(np.float32)
    assert expected_text in get_finding(vecheck.check(adata, make_small_contract()), "coords-degenerate").message


@pytest.mark.slow
@pytest.mark.parametrize("transform_name", VALID_EXPRESSION_TRANSFORMS)
def test_check_accepts_valid_expression_transform(transform_name):
    adata = make_valid_prediction()
    transform = VALID_EXPRESSION_TRANSFORMS[transform_name]
    adata.X = transform(adata.X, adata.layers.pop("raw"), np.random.default_rng(0)).astype(np.float32)
    assert vecheck.check(adata, make_small_contract()).verdict == "valid"


def test_scale_unnormalised_detects_logged_counts_with_expected_median_total():
    adata = make_valid_prediction()
    rng = np.random.default_rng(0)
    counts = rng.poisson(normalize_counts(adata.layers["raw"]) * rng.lognormal(0, 0.3, (120, 1)))
    adata.X = np.log1p(counts).astype(np.float32)
    assert get_codes_except_portability(vecheck.check(adata, make_small_contract())) == {"scale-unnormalised"}


def test_scale_rules_ignore_uns_log1p():
    adata = make_valid_prediction()
    adata.X = adata.layers["raw"]
    adata.uns["log1p"] = {"base": 2.7}
    assert get_codes_except_portability(vecheck.check(adata, make_small_contract())) == {"scale-counts"}


def test_check_validates_anndata_as_written_without_mutation():
    adata = make_valid_prediction()
    adata.obs["cell_type"] = adata.obs["cell_type"].astype(str).astype(object)
    adata.raw = adata
    assert vecheck.check(adata, make_small_contract()).verdict == "valid"
    assert adata.obs["cell_type"].dtype == object
    backed_adata = anndata.read_h5ad(save(make_valid_prediction(), Path("a.h5ad")), backed="r")
    assert vecheck.check(backed_adata, make_small_contract()).verdict == "valid"
    adata.uns["model"] = object()
    with pytest.raises(vecheck.VecheckError, match="cannot write"):
        vecheck.check(adata)


def test_coords_degenerate_ignores_single_outlier():
    adata = make_valid_prediction()
    adata.obsm["spatial_3D"][0] = 1e8
    assert get_codes_except_portability(vecheck.check(adata, make_small_contract())) == set()
    adata.obsm["spatial_3D"][1:] = 0
    assert "at one point" in get_finding(vecheck.check(adata, make_small_contract()), "coords-degenerate").message


def test_scale_unlogged_ignores_tiled_mean():
    adata = make_valid_prediction()
    adata.X = np.tile(adata.X.mean(axis=0), (120, 1))
    assert get_codes_except_portability(vecheck.check(adata, make_small_contract())) == {"population-collapsed"}


@pytest.mark.parametrize(
    ("code", "mild_recipe", "severe_recipe"),
    [
        ("population-empty", "population-empty:three empty cells", "population-empty-run:a zeroed tail"),
        (
            "population-variance",
            "population-variance:one cell and a little noise",
            "population-collapsed:one cell repeated",
        ),
        ("scale-total", "scale-total:scattered totals around 3×", "scale-log-base:log2"),
        ("scale-counts", "scale-counts:raw counts", "scale-mixed:a third of the cells raw"),
        ("values-extreme", "values-extreme", "scale-unlogged:normalised, not logged"),
    ],
)
def test_suppression_retains_more_severe_finding(code, mild_recipe, severe_recipe):
    contract = make_small_contract(expression={"enforce": False}).model_copy(update={"severity": {code: "error"}})
    for recipe_name in (mild_recipe, severe_recipe):
        CORRUPTION_RECIPES[recipe_name].write_file(Path("a.h5ad"))
        assert get_finding(vecheck.check("a.h5ad", contract), code).severity == "error"


def test_finding_has_count_and_examples():
    finding = check_recipe("genes-order").findings[0]
    assert (finding.count, finding.examples) == (200, ("Gene199", "Gene198", "Gene197", "Gene196", "Gene195"))
    assert check_recipe("labels-missing").findings[0].examples == ("cell_0",)


def test_other_board_panel_lists_differing_genes():
    report = vecheck.check(Embryo.for_board("T2:embryo:val_interp").sample(1000), "T3:gata4")
    assert get_finding(report, "genes-other-board").examples == ("Casp4", "Pnliprp1")
