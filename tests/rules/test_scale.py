"""A scale is reported as certain and inverted only on exact evidence. Valid averages get no finding."""

from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.detection_benchmark.datasets import (
    check_saved_sample,
    get_error_and_warning_codes,
    load_real_stage_pairs,
    read_real_dataset,
)
from tests.support import get_finding, requires_shared_data
from vecheck.fixtures import save
from vecheck.fixtures.cases import CORRUPTED_SCALE_CASES, VALID_SCALE_CASES, make_expression_case, zero_random_genes
from vecheck.fixtures.expression import add_multiplicative_noise, normalize_counts
from vecheck.fixtures.samples import (
    average_neighbors,
    convert_to_sample,
    make_contract_for_sample,
    reconstruct_from_pca,
    simulate_stage_pair,
)

STAGE_PAIR = simulate_stage_pair(300, 400, density=0.2)
SAMPLE = STAGE_PAIR.later
AVERAGING_CASES = ["decoded from 30 components", "means of 15 neighbours", "means of 5 neighbours"]


def make_case(case_name, stage_pair=STAGE_PAIR):
    return (CORRUPTED_SCALE_CASES | VALID_SCALE_CASES)[case_name](stage_pair, np.random.default_rng(0))


def renormalize_sample(sample, layout="csr", **uns):
    adata = sample.to_anndata()
    adata.uns.update(uns)
    repair = vecheck.fix(
        save(adata, Path("a.h5ad"), layout), "b.h5ad", make_contract_for_sample(sample), allow="renormalise"
    )
    return repair.report.verdict, anndata.read_h5ad("b.h5ad")


@pytest.mark.slow
@pytest.mark.parametrize("case_name", AVERAGING_CASES)
def test_scale_rules_accept_averages_with_low_totals(case_name):
    sample = make_case(case_name)
    assert np.median(np.expm1(sample.x).sum(axis=1)) < 7000
    assert (
        check_saved_sample(sample).findings,
        np.array_equal(renormalize_sample(sample, "dense")[1].X, sample.x),
    ) == ((), True)


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("case_name", AVERAGING_CASES)
@pytest.mark.parametrize(
    "dataset_name", ["worm, middle to late", "seqFISH, embryo 1 to 2", "heart, odd to even sections"]
)
def test_scale_rules_accept_averages_of_real_cells(dataset_name, case_name):
    assert (
        get_error_and_warning_codes(check_saved_sample(make_case(case_name, load_real_stage_pairs()[dataset_name])))
        == set()
    )


@requires_shared_data
def test_scale_total_reports_denoised_data_only_at_very_low_totals():
    adata = read_real_dataset("saver")
    adata.obs["celltype"] = "neuron"
    sample = convert_to_sample(adata)
    low_total_x = np.log1p(np.expm1(sample.x) * np.random.default_rng(0).lognormal(np.log(0.015), 0.2, (200, 1)))
    assert (
        get_error_and_warning_codes(check_saved_sample(sample)),
        get_error_and_warning_codes(check_saved_sample(sample.replace_x(low_total_x))),
    ) == (set(), {"scale-total"})


UNIDENTIFIED_TRANSFORMS = {
    "smoothed log2": lambda x, counts, rng: average_neighbors(x / np.log(2)) * 1.2,
    "each gene from 0 to 1": lambda x, counts, rng: x / x.max(axis=0).clip(1e-6),
    "80% of the genes zeroed": lambda x, counts, rng: zero_random_genes(x, 0.8, rng),
    "cube roots": lambda x, counts, rng: np.cbrt(normalize_counts(counts)) * 2,
    "shifted by 1": lambda x, counts, rng: x + 1,
}
PROBABLE_SCALE_CODES = {
    "log2, 3% noise": "scale-log-base",
    "raw counts, 3% noise": "scale-counts",
    "square roots, 3% noise": "scale-square-root",
    "each gene over its deviation": "scale-unit-variance",
    "logs normalised and logged again": "scale-double-log",
}


@pytest.mark.slow
@pytest.mark.parametrize("case_name", UNIDENTIFIED_TRANSFORMS)
def test_unidentified_scale_is_reported_without_fix(case_name):
    sample = make_expression_case(UNIDENTIFIED_TRANSFORMS[case_name])(STAGE_PAIR, np.random.default_rng(0))
    finding = get_finding(check_saved_sample(sample), "scale-total")
    assert "ossible causes" in finding.message + finding.hint or "probably" in finding.message
    assert (finding.script, "vecheck fix" in finding.hint) == ("", False)
    verdict, fixed_adata = renormalize_sample(sample, "dense")
    assert (verdict, np.array_equal(fixed_adata.X, sample.x)) == ("suspect", True)


@pytest.mark.slow
@pytest.mark.parametrize(("case_name", "code"), PROBABLE_SCALE_CODES.items())
def test_probable_scale_is_reported_without_fix(case_name, code):
    sample = make_case(case_name)
    finding = get_finding(check_saved_sample(sample), code)
    assert "probably" in finding.message
    assert "vecheck fix" not in finding.hint
    assert renormalize_sample(sample)[0] == "suspect"


@pytest.mark.parametrize(
    "transform",
    [np.floor, lambda x: np.where(x > 0, np.rint(50 * x / x.max(axis=1, keepdims=True)), 0)],
    ids=["cast", "bins"],
)
def test_fix_does_not_renormalize_non_count_integers(transform):
    assert renormalize_sample(SAMPLE.replace_x(transform(SAMPLE.x)))[0] == "suspect"


IRREVERSIBLE_CASES = {"raw counts with halves", "three cells raw among noisy ones"}


@pytest.mark.slow
@pytest.mark.parametrize("case_name", sorted(set(CORRUPTED_SCALE_CASES) - IRREVERSIBLE_CASES))
def test_fix_restores_original_values_or_is_not_valid(case_name):
    verdict, fixed_adata = renormalize_sample(make_case(case_name))
    assert verdict != "valid" or np.abs(fixed_adata.X.toarray() - SAMPLE.x).max() <= 5e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "reduce_precision", [lambda x: x.astype(np.float16), lambda x: x.round(3)], ids=["float16", "decimals"]
)
def test_fix_tolerates_storage_precision(reduce_precision):
    verdict, fixed_adata = renormalize_sample(SAMPLE.replace_x(reduce_precision(SAMPLE.x / np.log(2))))
    assert verdict == "valid"
    np.testing.assert_allclose(fixed_adata.X.toarray(), SAMPLE.x, rtol=0, atol=1e-2)


def test_scale_rules_ignore_multiples_of_rounding_error():
    """Standardizing and restoring a zero leaves a multiple of the machine epsilon."""
    residues = 2.0**-53 * np.random.default_rng(0).integers(1, 5, SAMPLE.x.shape)
    x = np.where(SAMPLE.x > 0, 0.95 * SAMPLE.x, residues)
    assert get_error_and_warning_codes(check_saved_sample(SAMPLE.replace_x(x))) == set()


def test_fix_resets_uns_log1p_base():
    assert dict(renormalize_sample(make_case("log2"), log1p={"base": 2})[1].uns["log1p"]) == {}


def test_fix_renormalizes_after_dropping_genes():
    panel_subset = SAMPLE.to_anndata()[:, :40].copy()
    contract = make_contract_for_sample(convert_to_sample(panel_subset))
    save(SAMPLE.to_anndata(), Path("a.h5ad"))
    vecheck.fix("a.h5ad", "b.h5ad", contract, allow=["drop-genes", "renormalise"])
    assert pytest.approx(np.log1p(normalize_counts(SAMPLE.counts[:, :40])), abs=1e-5) == anndata.read_h5ad("b.h5ad").X


def test_scale_counts_suggests_log_normalized_layer():
    adata = SAMPLE.replace_x(SAMPLE.counts).to_anndata()
    adata.layers["other"] = SAMPLE.counts
    adata.layers["logcounts"] = SAMPLE.x
    finding = get_finding(vecheck.check(adata, make_contract_for_sample(SAMPLE)), "scale-counts")
    assert (finding.script, "vecheck fix" in finding.hint) == ("adata.X = adata.layers['logcounts']", False)


def test_values_extreme_distinguishes_divergence_from_single_outlier():
    x = add_multiplicative_noise(reconstruct_from_pca(SAMPLE.x), np.random.default_rng(0))
    x[7, 3] = 679
    outlier_report = check_saved_sample(SAMPLE.replace_x(x))
    diverged_report = check_saved_sample(make_case("28 values of a million"))
    assert (outlier_report.verdict, outlier_report.codes) == ("valid", {"values-extreme"})
    assert (diverged_report.verdict, get_finding(diverged_report, "values-extreme").count) == ("suspect", 28)


@pytest.mark.slow
@pytest.mark.parametrize("target_sum", [500.0, 1e6])
def test_scale_rules_use_contract_target_sum(target_sum):
    contract = make_contract_for_sample(SAMPLE)
    contract = contract.model_copy(
        update={"expression": contract.expression.model_copy(update={"target_sum": target_sum})}
    )
    expected_x = np.log1p(normalize_counts(SAMPLE.counts, target_sum))
    assert vecheck.check(SAMPLE.replace_x(expected_x).to_anndata(), contract).verdict == "valid"
    repair = vecheck.fix(save(SAMPLE.to_anndata(), Path("a.h5ad")), "b.h5ad", contract, allow="renormalise")
    assert (repair.report.verdict, anndata.read_h5ad("b.h5ad").X) == ("valid", pytest.approx(expected_x, abs=1e-5))
