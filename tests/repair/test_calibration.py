from functools import cache

import anndata
import numpy as np
import pytest
from scipy import sparse

import vecheck
from tests.support import get_finding, write_contract
from vecheck import VecheckError, build_submission
from vecheck.fixtures import save
from vecheck.fixtures.expression import normalize_counts
from vecheck.fixtures.samples import (
    average_by_cell_type,
    average_neighbors,
    make_contract_for_sample,
    reconstruct_from_pca,
    simulate_stage_pair,
    split_later_stage,
)
from vecheck.repair import calibration
from vecheck.repair.calibration import calibrate_expression
from vecheck.repair.measurement_model import MeasurementModel

PAIR, REPLICATE = split_later_stage(simulate_stage_pair(200, 600, density=0.2))
CONTRACT = make_contract_for_sample(REPLICATE)
RELEASED = PAIR.released.to_anndata()
SMOOTHING_FUNCTIONS = {
    "PCA decoder": lambda x: reconstruct_from_pca(x, 10),
    "neighbor means": average_neighbors,
    "cell type means": lambda x: average_by_cell_type(x, REPLICATE.labels),
    "midpoints": lambda x: (x + average_neighbors(x, 2)) / 2,
    "clipped shift": lambda x: (x + np.random.default_rng(0).normal(0, 0.2, x.shape[1])).clip(0),
}


@cache
def get_scorer():
    return vecheck.Scorer(PAIR.later.to_anndata(), RELEASED, CONTRACT, subsample=1)


@cache
def make_smooth_sample(name="PCA decoder"):
    return REPLICATE.replace_x(SMOOTHING_FUNCTIONS[name](REPLICATE.x))


def calibrate_matrix(x, seed=0):
    calibrated = calibrate_expression(x, MeasurementModel(sparse.csr_array(PAIR.released.x)), 1e4, seed)
    return None if calibrated is None else calibrated.toarray()


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOOTHING_FUNCTIONS)
def test_calibrate_gains_points_and_keeps_means_and_annotations(name):
    smooth = make_smooth_sample(name).to_anndata()
    adata = build_submission(smooth, CONTRACT, against=RELEASED, calibrate=True)
    assert get_scorer().score(adata).total > get_scorer().score(smooth).total + 3
    assert adata.uns["vecheck"]["findings"] == []
    np.testing.assert_allclose(adata.X.toarray().mean(axis=0), smooth.X.mean(axis=0), rtol=1e-4)
    np.testing.assert_array_equal(adata.obsm["spatial_3D"], smooth.obsm["spatial_3D"])
    assert list(adata.obs["celltype"]) == list(smooth.obs["celltype"])


def test_calibrate_expression_detects_genes_in_highest_ranked_cells():
    x = make_smooth_sample("clipped shift").x
    is_detected = calibrate_matrix(x) > 0
    lowest_detected = x.min(axis=0, where=is_detected, initial=np.inf)
    assert (lowest_detected >= 0.998 * x.max(axis=0, where=~is_detected, initial=0)).all()


def test_select_top_indices_matches_argsort_for_every_count():
    values = np.random.default_rng(0).random((70, 70), np.float32)
    counts = np.random.default_rng(1).permutation(70) + 1
    expected = np.concatenate([np.argsort(-row)[:count] for row, count in zip(values, counts, strict=True)])
    np.testing.assert_array_equal(calibration._select_top_indices(values, counts), expected)


def test_calibrate_expression_reaches_target_sum_from_low_means():
    library_sizes = np.expm1(calibrate_matrix(0.8 * make_smooth_sample("neighbor means").x)).sum(axis=1)
    np.testing.assert_allclose(np.percentile(library_sizes, [10, 90]), 1e4, rtol=0.03)


@pytest.mark.parametrize(
    "x",
    [
        REPLICATE.x,
        REPLICATE.x + 0.3,
        np.log1p(np.expm1(REPLICATE.x) * np.random.default_rng(0).lognormal(0, 0.5, 200)).astype(np.float32),
        np.log1p(normalize_counts(average_neighbors(REPLICATE.counts, 2, REPLICATE.x))).astype(np.float32),
        np.zeros_like(REPLICATE.x),
    ],
    ids=["measured", "constant offset", "fold changes", "deep counts", "zeros"],
)
def test_calibrate_expression_leaves_measured_values_alone(x):
    assert calibrate_matrix(x) is None


def test_calibrate_expression_thins_sums_of_counts():
    x = np.log1p(normalize_counts(average_neighbors(PAIR.later.counts, 15, PAIR.later.x))).astype(np.float32)
    calibrated = calibrate_expression(x, MeasurementModel(sparse.csr_array(PAIR.released.x)), 1e4, 0).toarray()
    assert (calibrated > 0).mean() < 0.8 * (x > 0).mean()
    np.testing.assert_allclose(calibrated.mean(axis=0), x.mean(axis=0), atol=1e-3)


def test_calibrate_expression_detects_few_smooth_genes():
    x = REPLICATE.x.copy()
    x[:, ::15] = make_smooth_sample("neighbor means").x[:, ::15]
    np.testing.assert_allclose(np.mean(calibrate_matrix(x)[:, ::15] > 0), np.mean(REPLICATE.x[:, ::15] > 0), rtol=0.1)


def test_calibrate_expression_is_idempotent():
    assert calibrate_matrix(calibrate_matrix(make_smooth_sample().x)) is None


@pytest.mark.parametrize("convert", [np.asfortranarray, sparse.csr_array, sparse.csc_array])
def test_calibrate_expression_depends_on_seed_but_not_on_layout(convert, monkeypatch):
    x = make_smooth_sample("cell type means").x
    expected = calibrate_matrix(x)
    monkeypatch.setattr(calibration, "_VALUES_PER_BLOCK", 5000)
    monkeypatch.setattr(calibration, "_VALUES_PER_SPARSE_COPY", 20_000)
    converted = convert(x)
    np.testing.assert_allclose(calibrate_matrix(converted), expected, rtol=1e-4)
    np.testing.assert_array_equal(sparse.csr_array(converted).toarray(), x)
    assert not np.allclose(calibrate_matrix(converted, seed=1), expected)


def test_calibrate_expression_handles_extreme_genes_and_cells():
    x = make_smooth_sample().x.copy()
    x[:, 0], x[:, 1], x[:, 2] = -0.0, 1e-12, 6
    x[0], x[1] = 0, 1e-3 * x[1]
    released = PAIR.released.x * (np.arange(200) > 5)  # genes that the released stage never detects
    calibrated = calibrate_expression(x, MeasurementModel(sparse.csr_array(released)), 1e4, 0).toarray()
    np.testing.assert_allclose(calibrated.mean(axis=0), x.mean(axis=0), rtol=1e-4)
    np.testing.assert_array_equal(calibrated.any(axis=1), x.any(axis=1))
    assert not calibrated[x == 0].any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_calibrate_applies_after_filling_genes():
    subset = make_smooth_sample().to_anndata()[:, :120]
    plain, calibrated = (build_submission(subset, CONTRACT, against=RELEASED, calibrate=flag) for flag in (False, True))
    assert get_scorer().score(calibrated).total > get_scorer().score(plain).total + 3


def test_calibrate_requires_stage_and_log1p_contract():
    with pytest.raises(VecheckError, match="`against`"):
        build_submission(REPLICATE.to_anndata(), CONTRACT, calibrate=True)
    contract = CONTRACT.model_copy(update={"expression": CONTRACT.expression.model_copy(update={"values": "counts"})})
    with pytest.raises(VecheckError, match="takes counts"):
        build_submission(anndata.AnnData(REPLICATE.counts), contract, values="counts", against=RELEASED, calibrate=True)


@pytest.fixture
def fix_with_calibration(run_cli):
    """Write contract.toml and stage.h5ad, and return a function that runs `fix` on an AnnData."""
    write_contract(REPLICATE.genes, "T2:heart:val_extrap")
    save(RELEASED, "stage.h5ad")

    def run_fix(adata, layout=None, options="--against stage.h5ad"):
        save(adata, "model.h5ad", layout)
        return run_cli(f"fix model.h5ad -c contract.toml --allow calibrate {options} -o fixed.h5ad --format json")

    return run_fix


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "csr", "csc"])
def test_fix_calibrates_after_other_steps_and_script_reproduces_it(layout, fix_with_calibration):
    smooth = make_smooth_sample().to_anndata()
    result = fix_with_calibration(smooth[:, ::-1].copy(), layout)
    assert [change["step"] for change in result.json["changes"]] == ["reorder", "calibrate"]
    assert (result.exit_status, result.json["files"][0]["findings"]) == (0, [])
    exec(result.json["changes"][-1]["script"], namespace := {"vecheck": vecheck, "adata": smooth})
    np.testing.assert_allclose(anndata.read_h5ad("fixed.h5ad").X.toarray(), namespace["adata"].X.toarray(), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "expected_reason"),
    [
        (REPLICATE.x, "already look measured"),
        (REPLICATE.x - 0.1, "not negative"),
        (REPLICATE.x / np.log(2), "scale must be corrected"),
    ],
)
def test_fix_explains_skipped_calibration(x, expected_reason, fix_with_calibration):
    adata = REPLICATE.replace_x(x).to_anndata()
    result = fix_with_calibration(adata).json
    assert result["changes"] == []
    assert expected_reason in result["files"][0]["notes"][-1]
    np.testing.assert_array_equal(anndata.read_h5ad("fixed.h5ad").X, adata.X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "x"), [("released-spread", make_smooth_sample("neighbor means").x), ("released-zeros", REPLICATE.x + 0.05)]
)
def test_smoothness_remedy_removes_finding_without_losing_points(code, x, fix_with_calibration):
    adata = REPLICATE.replace_x(x).to_anndata()
    assert "--allow calibrate" in get_finding(vecheck.check(adata, CONTRACT, against=RELEASED), code).hint
    assert fix_with_calibration(adata).json["files"][0]["findings"] == []
    assert get_scorer().score("fixed.h5ad").total > get_scorer().score(adata).total - 1


def test_fix_requires_stage_for_calibration(fix_with_calibration):
    result = fix_with_calibration(REPLICATE.to_anndata(), options="")
    assert (result.exit_status, "--against" in result.stderr) == (2, True)
