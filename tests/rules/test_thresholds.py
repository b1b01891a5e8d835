"""Each threshold has a positive and a negative case, close enough that halving or doubling it fails one of them."""

from functools import cache

import numpy as np
import pytest

import vecheck
from tests.rules import model_threshold_cases  # noqa: F401 - importing it registers its cases
from tests.rules.threshold_cases import THRESHOLD_CASES, create_rng, register_case
from vecheck.fixtures.expression import normalize_counts
from vecheck.fixtures.samples import Sample, make_contract_for_sample, simulate_stage_pair
from vecheck.profiling import thresholds
from vecheck.schemas.contract import Raw

SAMPLE = simulate_stage_pair(200, 400, density=0.25).later
X = SAMPLE.x.astype(np.float64)
COUNTS = SAMPLE.counts.astype(np.float64)
ROW_INDICES = np.arange(400)[:, None]
THRESHOLD_NAMES = [name for name in vars(thresholds) if name.isupper()]


def check_arrays(x=X, points=None, raw=None):
    cell_count, gene_count = x.shape
    gene_names = tuple(f"g{index}" for index in range(gene_count))
    sample = Sample(x.astype(np.float32), x, np.full(cell_count, "a"), gene_names, points)
    adata = sample.to_anndata()
    contract = make_contract_for_sample(sample)
    if raw is not None:
        adata.layers["raw"] = raw
        contract = contract.model_copy(update={"raw": Raw(checked=True)})
    return vecheck.check(adata, contract)


def has_finding(text, *args, **kwargs):
    findings = check_arrays(*args, **kwargs).findings
    return any(text in f"{finding.severity} {finding.code} {finding.message} {finding.hint}" for finding in findings)


@cache
def make_cell_noise():
    """Return one uniformly distributed value per cell, with a robust standard deviation of 1."""
    return create_rng().permutation(np.linspace(-1, 1, 400))[:, None] / (0.5 * 1.4826)


@cache
def simulate_model_output():
    """Return linear values with the expected library sizes, and with enough noise that no integer structure remains."""
    return normalize_counts(COUNTS * create_rng().lognormal(0, 0.2, X.shape))


def scale_and_log(factors, linear_values=None):
    return np.log1p((simulate_model_output() if linear_values is None else linear_values) * factors)


def replace_first_entry(value, x=X):
    x = x.copy()
    x[0, 0] = value
    return x


@register_case("EXACT_TOTAL_TOLERANCE", 1.5e-5, 3e-5)
def probe_log2_total_error(relative_error):
    signs = np.where(ROW_INDICES % 3 == 0, 0, np.where(ROW_INDICES % 3 == 1, 1, -1))
    return has_finding("--allow renormalise", scale_and_log(np.exp(relative_error * signs)) / np.log(2))


@register_case("TARGET_SUM_TOLERANCE", 1.015, 1.007)
def probe_exact_total(total_ratio):
    return has_finding("scale-total", scale_and_log(total_ratio))


@register_case("MIN_SIGNIFICANT_COUNT", 9, 6)
def probe_single_raw_cell(gene_count):
    x = X.copy()
    x[0] = 0
    x[0, :gene_count] = 2
    return has_finding("scale-mixed", x)


@register_case("MIN_AGREEING_CELLS", 3, 2)
def probe_cpm_cells(cell_count):
    return has_finding("scale-mixed", scale_and_log(np.where(cell_count > ROW_INDICES, 100, 1)))


@register_case("MIN_INTEGER_MULTIPLE_FRACTION", 0.98, 0.9)
def probe_log2_with_size_factors(integer_fraction):
    counts = COUNTS + 0.3 * (COUNTS > 1) * (create_rng().random(X.shape) > integer_fraction)
    x = scale_and_log(np.exp(0.5 * make_cell_noise()), normalize_counts(counts)) / np.log(2)
    return has_finding("whole multiples", x)


@register_case("MIN_SINGLE_COUNT_FRACTION", 0.35, 0.18)
def probe_noisy_counts(single_count_fraction):
    quantiles = create_rng().random(X.shape)
    counts = np.select([quantiles < single_count_fraction, quantiles < single_count_fraction + 0.1], [1, 2], 9)
    return has_finding("scale-counts", (X > 0) * counts * create_rng().normal(1, 0.01, X.shape))


@register_case("OUTLIER_ROBUST_Z_SCORE", 8, 4.5)
def probe_outlier_distance(z_score):
    log_factors = np.where(ROW_INDICES < 40, 0.2 * z_score, 0.2 * make_cell_noise())
    return has_finding("scale-mixed", scale_and_log(np.exp(log_factors)))


@register_case("NOISY_TOTAL_TOLERANCE", 0.11, 0.2)
def probe_square_root_total_noise(noise_std):
    return has_finding("scale-square-root", np.sqrt(simulate_model_output() * np.exp(noise_std * make_cell_noise())))


@register_case("MIN_TOTAL_SPREAD_REDUCTION", 0.04, 0.12)
def probe_log2_total_noise(noise_std):
    return has_finding("scale-log-base", scale_and_log(np.exp(noise_std * make_cell_noise())) / np.log(2))


@register_case("MAX_CONSTRAINED_TOTAL_STD_RATIO", 0.45, 0.8)
def probe_total_std_ratio(std_ratio):
    linear_values = normalize_counts(create_rng().lognormal(0, 0.3, X.shape))
    noise_std = std_ratio * np.sqrt(linear_values.var(axis=0).sum()) / 1e4
    factors = 100 * np.exp(noise_std * make_cell_noise() / make_cell_noise().std())
    return has_finding("probably normalised to another library size", scale_and_log(factors, linear_values))


def make_normalized_values(moment_ratio):
    """Gamma values with the shape k have the moment ratio (k + 2) / (k + 1)."""
    return normalize_counts(create_rng().gamma(1 / (moment_ratio - 1) - 1, size=X.shape))


@register_case("MAX_LOG_MOMENT_RATIO", 1.1, 1.25)
def probe_log_moment_ratio(moment_ratio):
    return has_finding("scale-rescaled-log", make_normalized_values(moment_ratio))


@register_case("MAX_SIZE_FACTOR_ERROR_RATIO", 0.27, 0.16)
def probe_size_factors(factor_std):
    """Use two cell types of different depth, so that the factors are not random."""
    is_deep = ROW_INDICES < 200
    profiles = np.where(is_deep, np.geomspace(1, 1000, 200), np.geomspace(1000, 1, 200))
    linear_values = normalize_counts(profiles * create_rng().lognormal(0, 0.3, X.shape), 1000)
    factors = np.exp(factor_std * make_cell_noise() + 0.6 * is_deep - 0.3)
    return has_finding("expected counts", scale_and_log(factors, linear_values))


@register_case("MIN_EXPECTED_COUNT_DENSITY", 0.95, 0.8)
def probe_expected_count_density(density):
    linear_values = create_rng().lognormal(0, 1, X.shape) * (create_rng(1).random(X.shape) < density)
    return has_finding("expected counts", np.log1p(normalize_counts(linear_values, 3000)))


@register_case("MAX_COMMON_TOTAL_SPREAD", 0.03, 0.06)
def probe_cpm_total_noise(noise_std):
    x = scale_and_log(100 * np.exp(noise_std * make_cell_noise()))
    return has_finding("probably normalised to another library size", x)


@register_case("NEAR_INTEGER_TOLERANCE", 0.15, 0.3)
def probe_count_error(error):
    return has_finding("scale-counts", COUNTS + (COUNTS > 0) * error * create_rng().choice([-1, 1], X.shape))


@register_case("MIN_NEAR_INTEGER_FRACTION", 0.9, 0.65)
def probe_near_integer_values(near_integer_fraction):
    is_fractional = (create_rng().random(X.shape) > near_integer_fraction) & (COUNTS > 0)
    return has_finding("scale-counts", np.where(is_fractional, 1.45, COUNTS * 1.01))


@register_case("UNIT_STD_TOLERANCE", 1.035, 1.075)
def probe_gene_std(gene_std):
    return has_finding("scale-unit-variance", gene_std * X / X.std(axis=0).clip(1e-6))


@register_case("MIN_CENTERED_SUM_RATIO", 0.7, 0.35)
def probe_negative_sum(sum_ratio):
    centered = X - X.mean(axis=0)
    return has_finding("scale-centred", np.where(centered < 0, sum_ratio * centered, centered))


@register_case("MAX_TOTAL_FOLD_CHANGE", 2.3, 1.7)
def probe_noisy_total(fold_change):
    return has_finding("scale-total", scale_and_log(fold_change * np.exp(0.2 * make_cell_noise())))


def has_low_total_finding(dispersion, density, total_ratio=0.2):
    is_nonzero = create_rng().random((400, 1000)) < density
    linear_values = create_rng().lognormal(0, (2 * dispersion) ** 0.5, (400, 1000)) * is_nonzero
    x = scale_and_log(total_ratio * np.exp(0.2 * make_cell_noise()), normalize_counts(linear_values))
    return has_finding("do not show why", x)


@register_case("MIN_AVERAGED_DISPERSION", 0.45, 0.8)
def probe_averaged_dispersion(dispersion):
    return has_low_total_finding(dispersion, density=0.1)


@register_case("MIN_AVERAGED_DENSITY", 0.25, 0.45)
def probe_averaged_density(density):
    return has_low_total_finding(dispersion=0.2, density=density)


@register_case("MIN_AVERAGED_TOTAL_RATIO", 0.015, 0.026)
def probe_averaged_total(total_ratio):
    return has_low_total_finding(dispersion=1, density=0.9, total_ratio=total_ratio)


@register_case("MIN_OUTLIER_GROUP_FRACTION", 0.07, 0.035)
def probe_outlier_group_size(cell_fraction):
    log_factors = 0.1 * make_cell_noise() + 2 * (cell_fraction * 400 > ROW_INDICES)
    return has_finding("scale-mixed", scale_and_log(np.exp(log_factors)))


@register_case("EXTREME_VALUE_TOTAL_RATIO", 14, 7)
def probe_extreme_value(total_ratio):
    return has_finding("values-extreme", replace_first_entry(np.log1p(total_ratio * 1e4)))


@register_case("MIN_DIVERGENCE_EXCESS_SUM", 1400, 700)
def probe_diverged_value(value):
    return has_finding("warning values-extreme", replace_first_entry(value))


@register_case("MIN_DIVERGENCE_MEAN_SHIFT", 1.4, 0.7)
def probe_diverged_mean(mean_shift):
    return has_finding("warning values-extreme", replace_first_entry(2000 * mean_shift, np.tile(X, (5, 1))))


@register_case("COLLAPSED_CELL_FRACTION", 0.85, 0.6)
def probe_duplicated_cell(cell_fraction):
    return has_finding("population-collapsed", np.where(cell_fraction * 400 > ROW_INDICES, X[0], X))


@register_case("MAX_COLLAPSED_PROFILES", 40, 70)
def probe_distinct_cells(distinct_count):
    return has_finding("population-collapsed", X[np.arange(distinct_count * 25) % distinct_count])


@register_case("MIN_COLLAPSED_COPIES", 6, 4)
def probe_copies_per_cell(copy_count):
    return has_finding("population-collapsed", X[np.arange(20 * copy_count) % 20])


@register_case("DUPLICATE_CELL_TOLERANCE", 5.5e-4, 1.1e-3)
def probe_near_duplicate_cells(relative_noise):
    x = np.tile(X[0], (400, 1))
    x[:, 0] += 4 * relative_noise * make_cell_noise()[:, 0] * np.linalg.norm(X[0]) + 1
    return has_finding("population-collapsed", x)


def has_low_variance_finding(variance, mean):
    return has_finding("population-variance", mean + variance**0.5 * create_rng().choice([-1, 1], X.shape))


@register_case("LOW_VARIANCE_RATIO", 0.015, 0.03)
def probe_relative_variance(variance_ratio):
    return has_low_variance_finding(variance_ratio * 0.09, mean=0.3)


@register_case("LOW_GENE_VARIANCE", 0.007, 0.015)
def probe_absolute_variance(variance):
    return has_low_variance_finding(variance, mean=3.9)


@register_case("MIN_EMPTY_RUN_LENGTH", 8, 7)
def probe_empty_run(run_length):
    return has_finding("population-empty-run", X * (run_length <= ROW_INDICES))


@register_case("MIN_TRAILING_ZERO_GENE_FRACTION", 0.07, 0.04)
def probe_trailing_zero_genes(gene_fraction):
    return has_finding("population-empty-run", X * (np.arange(200) < 200 * (1 - gene_fraction)))


@register_case("MIN_RAW_CORRELATION", 0.07, 0.15)
def probe_shuffled_raw_layer(unshuffled_fraction):
    shuffled_counts = create_rng().permuted(COUNTS, axis=0)
    return has_finding("raw-unrelated", raw=np.where(unshuffled_fraction * 400 > ROW_INDICES, COUNTS, shuffled_counts))


@register_case("MIN_EXTENT_RATIO", 7e-5, 1.5e-4)
def probe_planar_coordinates(extent_ratio):
    return has_finding("coords-degenerate", points=create_rng().normal(size=(400, 3)) * [1, 1, extent_ratio])


@register_case("MIN_CLIPPABLE_VALUE", -0.35, -0.7)
def probe_negative_value(value):
    return has_finding("--allow clip", replace_first_entry(value))


@pytest.mark.slow
@pytest.mark.parametrize("threshold_name", THRESHOLD_NAMES)
def test_threshold_separates_positive_and_negative_case(threshold_name, monkeypatch):
    probe, positive_input, negative_input = THRESHOLD_CASES[threshold_name]
    assert (probe(positive_input), probe(negative_input)) == (True, False)
    value = getattr(thresholds, threshold_name)
    for factor in (0.5, 2):
        monkeypatch.setattr(thresholds, threshold_name, type(value)(value * factor))
        assert not probe(positive_input) or probe(negative_input), f"no case detects a factor of {factor}"
