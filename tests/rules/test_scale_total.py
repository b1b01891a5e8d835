"""A library size gets a cause only on evidence, and the script of its hint removes the finding."""

import numpy as np
import pytest

from tests.detection_benchmark.datasets import (
    check_saved_sample,
    get_error_and_warning_codes,
    load_real_stage_pairs,
    make_pair_scorer,
)
from tests.detection_benchmark.scale_hints import (
    check_against_stage_file,
    measure_hint_gain,
    run_hint_script,
    subset_pair,
)
from tests.support import get_finding, requires_shared_data
from vecheck.fixtures.expression import add_multiplicative_noise, normalize_counts
from vecheck.fixtures.model_outputs import (
    predict_expected_counts,
    shift_genes_randomly,
    shift_in_log_space,
    shrink_variance,
)
from vecheck.fixtures.samples import StagePair, average_neighbors, reconstruct_from_pca, simulate_stage_pair

STAGE_PAIR = simulate_stage_pair(300, 400, density=0.2)
SAMPLE = STAGE_PAIR.later


def shift_to_log2_total(sample):
    """Shift the genes until the inverse of log2 gives a median total of 10,000, by coincidence."""
    candidates = (shift_genes_randomly(sample, np.random.default_rng(0), std) for std in np.arange(1, 4, 0.02))
    return next(shifted for shifted in candidates if np.median((2**shifted.x - 1).sum(axis=1)) > 9900)


def test_scale_total_names_log_shift_that_resembles_log2():
    sample = shift_to_log2_total(SAMPLE)
    report = check_saved_sample(sample)
    finding = get_finding(report, "scale-total")
    assert report.codes == {"scale-total"}
    assert "a shift added to each gene" in finding.message
    assert check_saved_sample(run_hint_script(sample, finding.script)).findings == ()


def test_scale_total_names_no_cause_for_noisy_log_shift():
    sample = shift_to_log2_total(SAMPLE)
    report = check_saved_sample(sample.replace_x(add_multiplicative_noise(sample.x, np.random.default_rng(0), 0.01)))
    assert report.codes == {"scale-total"}
    assert "do not show why" in report.findings[0].hint


def test_scale_total_does_not_advise_normalizing_shifted_log2():
    sample = shift_genes_randomly(SAMPLE.replace_x(SAMPLE.x / np.log(2)), np.random.default_rng(0), 0.5)
    report = check_saved_sample(sample)
    assert (report.verdict, [finding.script for finding in report.findings]) == ("suspect", [""])


@pytest.mark.parametrize("noise_std", [0, 0.03])
def test_scale_rescaled_log_names_logs_normalized_again(noise_std):
    x = normalize_counts(add_multiplicative_noise(SAMPLE.x, np.random.default_rng(0), noise_std))
    report = check_saved_sample(SAMPLE.replace_x(x))
    assert get_error_and_warning_codes(report) == {"scale-rescaled-log"}
    assert "vecheck fix" not in get_finding(report, "scale-rescaled-log").hint


def test_scale_total_offers_both_causes_for_smooth_logs_normalized_again():
    finding = get_finding(
        check_saved_sample(SAMPLE.replace_x(normalize_counts(reconstruct_from_pca(SAMPLE.x)))), "scale-total"
    )
    assert "do not show whether they were logs" in finding.hint
    assert "vecheck fix" not in finding.hint


@pytest.mark.parametrize("cell_sum", [1, 1e4, 1e6])
@pytest.mark.parametrize("cell_fraction", [1, 0.3])
def test_scale_rules_offer_no_fix_for_uneven_logs_normalized_again(cell_sum, cell_fraction):
    logs = predict_expected_counts(SAMPLE, 100).x
    is_rescaled = np.arange(len(logs))[:, None] < cell_fraction * len(logs)
    report = check_saved_sample(SAMPLE.replace_x(np.where(is_rescaled, normalize_counts(logs, cell_sum), SAMPLE.x)))
    [finding] = [finding for finding in report.findings if finding.code.startswith("scale-")]
    assert finding.code == ("scale-total" if cell_fraction == 1 else "scale-mixed")
    assert ("not logged" in finding.message, "vecheck fix" in finding.hint, finding.script) == (False, False, "")


@pytest.mark.parametrize("variance_fraction", [0.15, 0.15**2])
def test_scale_total_does_not_hide_low_variance(variance_fraction):
    report = check_saved_sample(shrink_variance(SAMPLE, variance_fraction), against=STAGE_PAIR.released.to_anndata())
    assert (report.verdict, "scale-total" in report.codes) == ("suspect", False)


def test_scale_total_does_not_suppress_released_spread():
    x = 0.1 * shrink_variance(SAMPLE, 0.15).x
    report = check_saved_sample(SAMPLE.replace_x(x), against=STAGE_PAIR.released.to_anndata())
    assert get_error_and_warning_codes(report) == {"scale-total", "released-spread"}


def test_released_spread_ignores_variance_of_wrong_library_size():
    x = np.log1p(normalize_counts(SAMPLE.counts, 30))
    report = check_saved_sample(SAMPLE.replace_x(x), against=STAGE_PAIR.released.to_anndata())
    assert get_error_and_warning_codes(report) == {"scale-total"}


@pytest.mark.slow
@pytest.mark.parametrize("median_total", [300, 1000, 3000])
def test_scale_total_reports_expected_counts(median_total):
    sample = predict_expected_counts(SAMPLE, median_total)
    finding = get_finding(check_against_stage_file(sample, STAGE_PAIR.released), "scale-total")
    assert f"expected counts: the median cell has a library size of {median_total:,}, and" in finding.message
    sampled = run_hint_script(sample, finding.script)
    assert check_saved_sample(sampled).findings == ()
    assert (sampled.x > 0).mean() == pytest.approx((STAGE_PAIR.released.x > 0).mean(), rel=0.03)


@pytest.mark.parametrize("median_total", [300, 1000, 3000])
def test_scale_total_reports_expected_counts_with_similar_size_factors(median_total):
    fractions = normalize_counts(np.expm1(predict_expected_counts(SAMPLE, 300).x), 1)
    totals = median_total * np.random.default_rng(0).lognormal(0, 0.07, (len(fractions), 1))
    report = check_saved_sample(SAMPLE.replace_x(np.log1p(fractions * totals)))
    assert "expected counts" in get_finding(report, "scale-total").message


def test_scale_total_discloses_no_depth_of_reference():
    sample = predict_expected_counts(SAMPLE, 300).replace_coordinates(None)
    scorer = make_pair_scorer(StagePair(STAGE_PAIR.released, SAMPLE.replace_coordinates(None)), seeds=1)
    assert get_finding(scorer.score(sample.x), "scale-total") == get_finding(check_saved_sample(sample), "scale-total")


def test_scale_total_offers_no_fix_for_expected_counts_with_one_total():
    x = np.log1p(normalize_counts(np.expm1(predict_expected_counts(SAMPLE, 300).x), 3000))
    finding = get_finding(check_saved_sample(SAMPLE.replace_x(x)), "scale-total")
    assert ("Draw counts" in finding.hint, "vecheck fix" in finding.hint) == (True, False)


def test_scale_notes_give_library_size_of_log_averages():
    x = average_neighbors(SAMPLE.x)
    report = check_saved_sample(SAMPLE.replace_x(x))
    assert (report.findings, len(report.notes)) == ((), 2)
    assert f"library size of {np.median(np.expm1(x).sum(axis=1)):,.0f}, against 10,000" in report.notes[0]


@pytest.mark.slow
@requires_shared_data
def test_scale_total_hints_gain_points_on_real_cells():
    pair = subset_pair(load_real_stage_pairs()["worm, middle to late"], gene_count=500)
    scorer = make_pair_scorer(pair, seeds=1)
    samples = [shift_in_log_space(pair, 2.5), predict_expected_counts(pair.later, 300)]
    assert min(measure_hint_gain(sample, pair, scorer) for sample in samples) > 2
