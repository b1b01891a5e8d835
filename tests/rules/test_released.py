"""The rules that compare with a released stage: each defect gets one specific finding, and valid files get none."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import vecheck
from tests.detection_benchmark import handling
from tests.detection_benchmark.datasets import (
    check_saved_sample,
    get_error_and_warning_codes,
    load_real_stage_pairs,
    load_small_panel_pairs,
)
from tests.detection_benchmark.fifth_family import datasets as fifth_datasets
from tests.detection_benchmark.fifth_family import mistakes as fifth_mistakes
from tests.detection_benchmark.fifth_family import models as fifth_models
from tests.detection_benchmark.fourth_family import datasets as family_datasets
from tests.detection_benchmark.fourth_family.mistakes import EXPRESSION_MISTAKES
from tests.detection_benchmark.sixth_family import mistakes as sixth_mistakes
from tests.support import get_finding, requires_shared_data
from vecheck.fixtures.cases import (
    CORRUPTED_STAGE_CASES,
    EXPECTED_STAGE_CODES,
    SMOOTHED_CASE_NAMES,
    VALID_STAGE_CASES,
    renormalize_log_values,
)
from vecheck.fixtures.expression import normalize_counts
from vecheck.fixtures.samples import Sample, make_contract_for_sample, simulate_stage_pair
from vecheck.pipeline.stage_summaries import load_stage_summary
from vecheck.pipeline.validate import validate_input

STAGE_PAIR = simulate_stage_pair(300, 900, density=0.2)
LAYOUTS = ("csr", "csc", "dense", "csc+gzip")


def create_rng():
    return np.random.default_rng(0)


@cache
def get_summary():
    return summarize_stage(STAGE_PAIR.released)


def summarize_stage(stage):
    return load_stage_summary(stage.to_anndata(), make_contract_for_sample(stage), lambda: stage.genes)


def check_sample(sample, summary=None):
    """Compare with a cached summary, by default that of `STAGE_PAIR.released`."""
    summaries = [summary or get_summary()]
    return validate_input(sample.to_anndata(), make_contract_for_sample(sample), stage_summaries=summaries).report


def check_with_summary(x):
    return check_sample(STAGE_PAIR.later.replace_x(x))


def check_against(sample, *stages):
    return vecheck.check(
        sample.to_anndata(), make_contract_for_sample(sample), against=[stage.to_anndata() for stage in stages]
    )


@pytest.mark.slow
@pytest.mark.parametrize("case_name", CORRUPTED_STAGE_CASES)
def test_released_rules_report_one_warning_per_defect(case_name):
    sample = CORRUPTED_STAGE_CASES[case_name](STAGE_PAIR, create_rng())
    assert get_error_and_warning_codes(check_sample(sample)) == {EXPECTED_STAGE_CODES[case_name]}


@pytest.mark.slow
@pytest.mark.parametrize("case_name", VALID_STAGE_CASES)
def test_released_rules_accept_valid_prediction(case_name):
    allowed_codes = {"released-spread"} if case_name in SMOOTHED_CASE_NAMES else set()
    sample = VALID_STAGE_CASES[case_name](STAGE_PAIR, create_rng())
    assert get_error_and_warning_codes(check_sample(sample)) <= allowed_codes


@pytest.mark.parametrize("has_copies", [False, True])
def test_released_genes_moved_distinguishes_copies_from_equal_moments_at_one_library_size(has_copies):
    counts = STAGE_PAIR.later.counts[:150].astype(np.int64)
    counts = create_rng().multinomial(int(np.median(counts.sum(axis=1))), normalize_counts(counts, 1) * (1 - 1e-9))
    x = np.log1p(normalize_counts(counts))
    if has_copies:
        x[:, ::10] = x[:, 1::10]
    findings = check_sample(STAGE_PAIR.later.take(np.arange(150)).replace_x(x)).findings
    messages = [finding.message for finding in findings if finding.code == "released-genes-moved"]
    assert ["the same values as another column" in message for message in messages] == [True] * has_copies


def test_released_geometry_attributes_gap_in_partial_tissue_to_missing_cells():
    later = STAGE_PAIR.later
    axis_values = later.coordinates[:, later.coordinates.std(axis=0).argmax()]
    lower, upper = np.quantile(axis_values, [0.2, 0.8])
    partial_tissue = later.take(np.flatnonzero((axis_values < lower) | (axis_values > upper)))
    finding = get_finding(check_sample(partial_tissue), "released-geometry")
    assert ("only parts of the tissue" in finding.message, "more than one frame" in finding.message) == (True, False)
    assert "from the whole tissue" in finding.hint
    whole_tissue = later.take(create_rng().permutation(len(axis_values))[: len(partial_tissue.x)])
    assert not get_error_and_warning_codes(check_sample(whole_tissue))


@pytest.mark.parametrize("shift", [3, -7, 40])
def test_released_genes_moved_names_any_column_shift(shift):
    report = check_sample(STAGE_PAIR.later.replace_x(np.roll(STAGE_PAIR.later.x, shift, axis=1)))
    direction = "before" if shift > 0 else "after"
    assert f"the gene {abs(shift)} {direction} its name" in get_finding(report, "released-genes-moved").message


@pytest.mark.parametrize("shifted_fraction", [0.1, 1])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_released_values_accepts_clipped_shift_of_each_cell_type(shifted_fraction, is_normalized):
    sample, rng = STAGE_PAIR.later, create_rng()
    labels, type_indices = np.unique(sample.labels, return_inverse=True)
    shifts = rng.normal(0, 0.5, (len(labels), len(sample.genes))) * (rng.random(len(sample.genes)) < shifted_fraction)
    x = (sample.x + shifts[type_indices]).clip(0)
    x = np.log1p(normalize_counts(np.expm1(x))) if is_normalized else x
    findings = check_sample(sample.replace_x(x)).findings
    assert [finding.message for finding in findings if finding.code == "released-values"] == []


@pytest.mark.slow
@requires_shared_data
def test_released_rules_accept_real_later_stage():
    codes_by_dataset = {
        name: get_error_and_warning_codes(check_against(pair.later, pair.released))
        for name, pair in load_real_stage_pairs().items()
    }
    assert codes_by_dataset == {name: set() for name in load_real_stage_pairs()}


@pytest.mark.slow
@requires_shared_data
def test_released_rules_accept_real_later_stage_on_variable_genes():
    for index, (name, pair) in enumerate(load_small_panel_pairs().items()):
        cell_count = 100 if index % 3 == 2 else 1000
        later = pair.later.take(create_rng().permutation(len(pair.later.x))[:cell_count])
        assert get_error_and_warning_codes(check_against(later, pair.released)) == set(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case_name", "expected_code", "expected_text"),
    [
        ("a tenth of the cells with permuted columns", "released-cells", "resemble no cell"),
        ("a fifth of the cells truncated", "released-cells", "range of columns"),
        ("a fifth of the cells thinned", "released-cells", "far fewer genes"),
        ("a fifth of the cells binarised", "released-cells", "closer to equal"),
        ("128 cells in every batch", "released-repeats", "near-copies of 128 cells"),
        ("padded with the last cell", "released-repeats", "15% of the sampled cells"),
        ("a tenth of the columns shuffled", "released-genes-moved", "of another gene"),
        ("a tenth of the genes copies of others", "released-genes-moved", "as another column"),
        ("a fifth of the genes drawn independently", "released-genes-detached", "no longer correlate"),
        ("less variable genes from unrelated cells", "released-genes-detached", "but not with the rest"),
        ("a tenth of the genes in log2", "released-values", "another scale"),
        ("a fifth of the genes a mean with noise", "released-spread", "quarter of the variance"),
        ("rare genes zero", "released-genes-silent", "zero in every cell"),
        ("counts thinned to a quarter", "released-depth", "The median cell detects"),
        ("a fifth of the values masked", "released-depth", "whatever their size"),
        ("background counts", "released-depth", "background"),
        ("values clipped", "released-values", "clipped"),
        ("axes standardised", "released-geometry", "standardised"),
        ("two embryos, not centred", "released-geometry", "more than one frame"),
        ("a few distant positions", "released-geometry", "farthest cells"),
        ("positions on a sphere", "released-geometry", "surface"),
        ("half of the positions shuffled", "released-positions", "side by side"),
    ],
)
def test_released_rules_describe_handling_mistake(case_name, expected_code, expected_text):
    sample = handling.CORRUPTED_STAGE_CASES[case_name](STAGE_PAIR, create_rng())
    report = check_sample(sample)
    assert get_error_and_warning_codes(report) - {"coords-degenerate"} == {expected_code}
    assert expected_text in get_finding(report, expected_code).message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake_name", "expected_code", "expected_text"),
    [
        ("normalize_along_gene_axis", "released-values", "The rarer a gene is"),
        ("omit_inverse_standardization", "released-values", "The rarer a gene is"),
        ("invert_log2_with_exp", "released-cells", "not multiples of one count"),
        ("keep_training_mask_in_one_batch", "released-cells", "from row 675 to row 749"),
        ("scatter_variable_genes_with_sorted_indices", "released-genes-moved", "another order"),
    ],
)
def test_released_rules_describe_departure_from_measured_cells(mistake_name, expected_code, expected_text):
    x = EXPRESSION_MISTAKES[mistake_name](STAGE_PAIR.later.x.astype(np.float64), create_rng())
    assert expected_text in get_finding(check_with_summary(x), expected_code).message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake_name", "expected_code", "expected_text"),
    [
        ("sort_sparse_indices_without_data", "released-values", "under the wrong genes"),
        ("misalign_size_factors", "released-library-size", "differs from 10,000"),
        ("stop_denoising_early", "released-depth", "probably noise"),
    ],
)
def test_released_rules_describe_departure_from_sampled_counts(mistake_name, expected_code, expected_text):
    x = fifth_mistakes.EXPRESSION_MISTAKES[mistake_name](STAGE_PAIR.later.x.astype(np.float64), create_rng())
    assert expected_text in get_finding(check_with_summary(x), expected_code).message


@pytest.mark.parametrize(
    ("expected_text", "limit_values"),
    [
        ("just below the largest", lambda x: x * (x < np.quantile(x[x > 0], 0.92))),
        ("is 3 times the lowest", lambda x: family_datasets.normalize_counts(STAGE_PAIR.later.counts.clip(max=3))),
        ("Each gene was probably clipped", lambda x: x.clip(max=np.linspace(4.5, 5.5, x.shape[1]))),
    ],
)
def test_released_values_describes_ceiling(expected_text, limit_values):
    x = limit_values(STAGE_PAIR.later.x)
    assert expected_text in get_finding(check_with_summary(x), "released-values").message


def test_released_depth_describes_underdispersed_counts():
    counts = STAGE_PAIR.later.counts.copy()
    columns = np.argsort(np.abs((counts > 0).mean(axis=0) - 0.7))[:5]
    counts[:, columns] = counts[:, columns] > 0
    x = family_datasets.normalize_counts(counts)
    assert "Poisson sampling gives at most" in get_finding(check_with_summary(x), "released-depth").message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load_pair", "model_name"),
    [
        (fifth_datasets.simulate_embryo_pair, "interpolate_neighbor_counts"),
        pytest.param(fifth_datasets.load_sparse_worm_pair, "thin_later_counts", marks=requires_shared_data),
        pytest.param(fifth_datasets.load_chimera_pair, "select_matching_released_cells", marks=requires_shared_data),
    ],
)
def test_released_rules_accept_low_depth_and_weighted_resampling(load_pair, model_name):
    pair = load_pair()
    predicted = fifth_models.MODELS[model_name](pair, family_datasets.create_rng(pair.name, model_name))
    prediction, released = (
        family_datasets.build_anndata(family_datasets.normalize_counts(stage.counts), None, pair.genes)
        for stage in (predicted, pair.released)
    )
    contract = make_contract_for_sample(Sample(None, None, None, tuple(pair.genes), None))
    assert get_error_and_warning_codes(vecheck.check(prediction, contract, against=released)) == set()


@pytest.mark.parametrize(
    ("mistake_name", "expected_text"),
    [("decode_shard_without_latent", "resemble the mean"), ("share_gamma_noise_within_batch", "between nearby rows")],
)
def test_released_cells_describes_row_order(mistake_name, expected_text):
    x = sixth_mistakes.EXPRESSION_MISTAKES[mistake_name](STAGE_PAIR.later.x.astype(np.float64), create_rng())
    assert expected_text in get_finding(check_with_summary(x), "released-cells").message


def test_released_cells_accepts_rows_sorted_by_type_and_depth():
    later = STAGE_PAIR.later
    assert check_sample(later.take(np.lexsort((later.counts.sum(axis=1), later.labels)))).verdict == "valid"


def test_released_geometry_describes_compressed_positions():
    positions = sixth_mistakes.saturate_positions_with_tanh(STAGE_PAIR.later.coordinates, create_rng())
    report = check_sample(STAGE_PAIR.later.replace_coordinates(positions))
    assert "compressed into a box" in get_finding(report, "released-geometry").message


@pytest.mark.parametrize("decimals", [1, 2])
def test_released_cells_accepts_rounded_counts(decimals):
    assert "released-cells" not in check_with_summary(STAGE_PAIR.later.x.round(decimals)).codes


def test_released_cells_accepts_shared_fold_change():
    fold_changes = np.where(np.arange(300) % 6, 1, 0.35)
    x = renormalize_log_values(np.log1p(np.expm1(STAGE_PAIR.later.x) * fold_changes))
    assert get_error_and_warning_codes(check_with_summary(x)) == set()


@pytest.mark.slow
@requires_shared_data
def test_released_types_gives_only_note_for_earlier_stage():
    pair = load_small_panel_pairs()["worm, early to late, 500 genes"]
    earlier = pair.released.to_anndata()
    del earlier.obs["celltype"]
    report = vecheck.check(earlier, make_contract_for_sample(pair.later), against=pair.later.to_anndata())
    assert (report.verdict, get_finding(report, "released-types").severity) == ("valid", "note")


@pytest.mark.slow
@pytest.mark.parametrize(
    "x", [np.zeros((60, 300)), np.ones((60, 300)), np.eye(60, 300), -STAGE_PAIR.later.x[:60], 1e12 * np.eye(60, 300)]
)
def test_released_rules_give_verdict_for_degenerate_matrix(x):
    sample = STAGE_PAIR.later.take(np.arange(60)).replace_x(x).replace_coordinates(np.eye(60, 3))
    assert check_sample(sample).verdict in {"suspect", "invalid"}


@cache
def make_randomly_named_stages():
    """Use unsorted, mixed-case gene names, so that case-sensitive and case-insensitive sorting differ."""
    prefixes = ["".join(letters) for letters in create_rng().choice(list("abcdefgh"), (300, 8))]
    names = tuple(f"{prefix.capitalize() if index % 2 else prefix}{index}" for index, prefix in enumerate(prefixes))
    return summarize_stage(replace(STAGE_PAIR.released, genes=names)), replace(STAGE_PAIR.later, genes=names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expected_text", "get_column_order"),
    [
        ("sorted by name, and", lambda names: np.argsort(names)),
        ("without regard to case", lambda names: np.argsort([name.lower() for name in names])),
        ("reverse order", lambda names: np.arange(300)[::-1]),
        ("off by one, so that each holds the gene one before", lambda names: np.roll(np.arange(300), 1)),
        ("off by one, so that each holds the gene one after", lambda names: np.roll(np.arange(300), -1)),
        ("probably in another order", lambda names: create_rng().permutation(300)),
        ("another order than their names", lambda names: np.r_[:200, 200 + create_rng().permutation(100)]),
        (
            "another order than their names",
            lambda names: np.where(np.arange(300) % 2, np.arange(300), np.roll(np.arange(300), 100)),
        ),
    ],
)
def test_genes_moved_describes_permutation(expected_text, get_column_order):
    summary, later = make_randomly_named_stages()
    report = check_sample(later.replace_x(later.x[:, get_column_order(later.genes)]), summary)
    assert expected_text in get_finding(report, "released-genes-moved").message


@pytest.mark.slow
def test_released_message_is_independent_of_layout():
    corrupted = CORRUPTED_STAGE_CASES["positions shuffled"](STAGE_PAIR, create_rng())
    messages = {
        check_saved_sample(corrupted, layout, against=STAGE_PAIR.released.to_anndata()).findings[-1].message
        for layout in LAYOUTS
    }
    assert len(messages) == 1


@pytest.mark.slow
def test_released_warning_requires_deviation_from_every_stage():
    prediction = STAGE_PAIR.later.replace_coordinates(STAGE_PAIR.later.coordinates / 10)
    small_stage = STAGE_PAIR.released.replace_coordinates(STAGE_PAIR.released.coordinates / 9)
    assert get_error_and_warning_codes(check_against(prediction, STAGE_PAIR.released)) == {"released-size"}
    assert get_error_and_warning_codes(check_against(prediction, STAGE_PAIR.released, small_stage)) == set()


@pytest.mark.parametrize(("factor", "is_reported"), [(1, True), (3, False)])
def test_released_copy_requires_every_gene_to_be_unchanged(factor, is_reported):
    stage, replicate = (STAGE_PAIR.released.take(np.arange(start, 900, 2)) for start in (0, 1))
    adata = replicate.to_anndata()
    adata.X[:, adata.X.mean(axis=0).argmax()] /= factor
    report = vecheck.check(adata, make_contract_for_sample(replicate), against=stage.to_anndata())
    assert ("released-copy" in report.codes) == is_reported


def test_released_copy_matches_any_stage():
    report = check_against(STAGE_PAIR.released.take(np.arange(0, 900, 2)), STAGE_PAIR.later, STAGE_PAIR.released)
    assert (report.verdict, get_finding(report, "released-copy").severity) == ("valid", "note")


@pytest.mark.slow
def test_against_accepts_unlabeled_stage_with_reordered_extra_genes():
    wide_pair = simulate_stage_pair(600, 900, density=0.2)
    later = wide_pair.later.to_anndata()[:, :300].copy()
    later.X = np.log1p(1e4 * np.expm1(later.X) / np.expm1(later.X).sum(axis=1, keepdims=True))
    stage = wide_pair.released.to_anndata()[:, ::-1].copy()
    del stage.obs["celltype"]
    assert (
        get_error_and_warning_codes(vecheck.check(later, make_contract_for_sample(STAGE_PAIR.later), against=stage))
        == set()
    )
    later.X = np.roll(later.X, 1, axis=1)
    assert get_error_and_warning_codes(
        vecheck.check(later, make_contract_for_sample(STAGE_PAIR.later), against=stage)
    ) == {"released-genes-moved"}


def test_released_rules_are_skipped_without_comparable_data():
    small_sample_report = check_against(STAGE_PAIR.later.take(np.arange(0, 900, 30)), STAGE_PAIR.released)
    skipped_codes = {code for skipped in small_sample_report.skipped for code in skipped.codes}
    assert skipped_codes >= {"released-genes-moved", "released-size"}
    nonspatial_report = check_against(STAGE_PAIR.later, STAGE_PAIR.released.replace_coordinates(None))
    assert set(nonspatial_report.skipped[0].codes) == {
        "released-size",
        "released-geometry",
        "released-coverage",
        "released-positions",
    }


def test_against_rejects_stage_on_wrong_scale():
    with pytest.raises(vecheck.VecheckError, match=r"cannot be compared with.*raw counts"):
        check_against(STAGE_PAIR.later, STAGE_PAIR.released.replace_x(STAGE_PAIR.released.counts))


def test_population_variance_detects_noisy_mean_without_stage():
    x = (STAGE_PAIR.later.x.mean(axis=0) + create_rng().normal(0, 0.3, STAGE_PAIR.later.x.shape)).clip(0)
    assert get_error_and_warning_codes(check_against(STAGE_PAIR.later.replace_x(x))) == {"population-variance"}
