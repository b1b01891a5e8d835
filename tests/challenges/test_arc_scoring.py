"""`metrics`, `score` and `Scorer` under a contract that extends arc:2026."""

import pickle
import sys
import tracemalloc
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

import vecheck
from tests.challenges.screens import (
    CONTROL_LABEL,
    PERTURBATIONS,
    simulate_screen,
    write_arc_contract,
    write_matching_contract,
)
from vecheck.challenges.arc import screen
from vecheck.challenges.arc.anchors import MetricScale
from vecheck.challenges.arc.comparison import GeneAxis, TrueContext
from vecheck.challenges.arc.metrics import METRIC_NAMES
from vecheck.challenges.arc.rank_test import GENES_PER_BLOCK, ControlRanks, KeyEncoder
from vecheck.challenges.arc.summaries import Controls
from vecheck.fixtures import save
from vecheck.schemas import AnchorError
from vecheck.scoring.differential_expression import approximate_p_values
from vecheck.threads import PROGRESS_LISTENER

PREDICTION = simulate_screen(1, effect_size=0.5, contexts="AB")
TARGET = simulate_screen(2, contexts="AB", control_count=80)


@pytest.fixture
def contract():
    return write_matching_contract(PREDICTION)


def select_cells(adata, query):
    return adata[adata.obs.eval(query).to_numpy()].copy()


SMALL_PREDICTION = select_cells(PREDICTION, "context == 'A' and target_gene in ['G2', 'G10', 'G31']")


@pytest.mark.parametrize("table_size", [0, 100])
def test_control_ranks_match_scipy(table_size):
    rng = np.random.default_rng(0)
    rates = np.geomspace(0.001, 5, GENES_PER_BLOCK)[:, None]
    blocks, samples = [], []
    for size in (9, 300):  # the controls have runs of over 255 ties
        counts = rng.poisson(rates, (GENES_PER_BLOCK, size)).astype(np.uint8)
        counts[-1] = 1
        size_factors = rng.choice([1, 0.5, 2**-15], size, p=[0.92, 0.04, 0.04])
        blocks.append(KeyEncoder(size_factors, table_size).build_sorted_keys(counts))
        samples.append(counts / size_factors)
    u_statistics, tie_terms = ControlRanks(blocks[1]).compute_statistics(blocks[0])
    expected = mannwhitneyu(*samples, axis=1, method="asymptotic")
    assert u_statistics.tolist() == expected.statistic.tolist()
    assert approximate_p_values(u_statistics, tie_terms, 9, 300) == pytest.approx(np.nan_to_num(expected.pvalue, nan=1))


@pytest.mark.parametrize("gene_count", [3, 3000])  # outside and inside the range of the power series
def test_controls_variance_matches_jackknife_definition(gene_count):
    counts = np.random.default_rng(0).poisson(np.geomspace(0.05, 20, gene_count), (60, gene_count)).astype(np.uint8)
    remainders = counts.sum(axis=0) - counts
    profiles = np.log1p(50_000 * remainders / remainders.sum(axis=1, keepdims=True))
    assert Controls(counts).pseudobulk.variance == pytest.approx(59 * profiles.var(axis=0).sum(), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["csr", "csc", "dense", "csr+gzip", "csc+gzip", "dense+gzip"])
def test_metrics_are_independent_of_layout_row_order_and_batch_size(contract, layout, monkeypatch):
    expected = vecheck.metrics(PREDICTION[np.argsort(PREDICTION.obs["target_gene"])], TARGET, contract=contract)
    monkeypatch.setattr(screen, "_MAX_BATCH_BYTES", 7000)
    actual = vecheck.metrics(save(PREDICTION, "p.h5ad", layout), save(TARGET, "t.h5ad", layout), contract=contract)
    assert list(actual.metrics) == list(METRIC_NAMES)
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-12)


def test_true_context_memory_grows_by_one_effect_per_perturbation():
    gene_count = 5000
    counts = np.random.default_rng(0).poisson(1, (20, gene_count)).astype(np.uint8)
    controls = Controls(counts[:10])
    summary = controls.summarize_group(counts[10:])

    def measure_peak_bytes(perturbation_count):
        genes = GeneAxis(np.arange(perturbation_count), np.arange(gene_count))
        true, predicted = (((index, deepcopy(summary)) for index in range(perturbation_count)) for _ in range(2))
        tracemalloc.start()
        try:
            TrueContext(controls.pseudobulk, true, genes).compare_summaries(controls.pseudobulk, predicted)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 8 < (measure_peak_bytes(40) - measure_peak_bytes(10)) / (30 * gene_count) < 10


def test_score_averages_separately_scored_contexts(contract):
    [combined] = vecheck.score(PREDICTION, TARGET, contract=contract).files
    results = []
    for context in "AB":
        prediction = select_cells(PREDICTION, f"context == '{context}'")
        results.append(vecheck.Scorer(TARGET, contract=write_matching_contract(prediction)).score(prediction))
    assert combined.total == pytest.approx(np.mean([result.total for result in results]))
    assert combined.groups == results[0].groups + results[1].groups
    assert combined.groups[0].group == "A / G10"


def test_score_groups_hold_raw_values_of_metrics(contract):
    [result] = vecheck.score(PREDICTION, TARGET, contract=contract).files
    expected_groups = vecheck.metrics(PREDICTION, TARGET, contract=contract).groups
    assert any(group.undefined for group in expected_groups)
    for group, expected in zip(result.groups, expected_groups, strict=True):
        assert [metric.raw for metric in group.metrics.values()] == [expected.metrics[name] for name in METRIC_NAMES]
        assert sum(metric.weight for metric in group.metrics.values()) == pytest.approx(1)


def test_scorer_needs_no_target_file_after_construction_and_ranks_predictions(contract):
    scorer = pickle.loads(pickle.dumps(vecheck.Scorer(save(TARGET, "t.h5ad"), contract=contract)))
    Path("t.h5ad").unlink()
    swapped = PREDICTION.copy()
    swapped.obs["context"] = swapped.obs["context"].map({"A": "B", "B": "A"})
    result = scorer.compare({"swapped": swapped, "good": PREDICTION, "invalid": TARGET})
    assert [(file.rank, file.total is None) for file in result.files] == [(2, False), (1, False), (None, True)]
    assert result.files[0].total < 10 < 50 < result.files[1].total


def test_metrics_select_contract_genes_and_groups_from_larger_target():
    prediction = select_cells(PREDICTION, "context == 'A' and target_gene != 'G2'")[:, 5:].copy()
    contract = write_matching_contract(prediction)
    subset = select_cells(TARGET, "context == 'A' and target_gene != 'G2'")[:, 5:].copy()
    del subset.obs["context"]
    actual = vecheck.metrics(prediction, TARGET[:, ::-1].copy(), contract=contract)
    assert actual.metrics == vecheck.metrics(prediction, subset, contract=contract).metrics
    assert "Ignored: 320 cells of the target" in " ".join(actual.notes)


def test_metrics_give_reasons_and_score_refuses_for_target_without_effects():
    prediction, target = simulate_screen(1, effect_size=0), simulate_screen(2, control_count=80)
    for rows in target.obs.groupby("target_gene").indices.values():
        target.X[rows] = np.resize(prediction.X[:40], (len(rows), target.n_vars))
    contract = write_matching_contract(prediction)
    result = vecheck.metrics(prediction, target, contract=contract)
    assert set(result.undefined) == {name for name, value in result.metrics.items() if value is None}
    assert result.undefined["de_wilcoxon_lfc_nmae"] == "the target has under 10 significant genes per perturbation"
    with pytest.raises(AnchorError, match=r"Context 'A' of the target gives no total: .*lfc_nmae is undefined"):
        vecheck.Scorer(target, contract=contract)


@pytest.mark.parametrize(
    ("make_target", "expected_message"),
    [
        (lambda: select_cells(TARGET, f"target_gene != '{CONTROL_LABEL}'"), "no cells of 'non-targeting' in context"),
        (lambda: select_cells(TARGET, "target_gene != 'G2' or context == 'A'"), "no cells of 'G2' in context 'B'"),
        (lambda: type(TARGET)(TARGET.X, TARGET.obs[["context"]], TARGET.var), r"has no obs\['target_gene'\]"),
        (lambda: type(TARGET)(np.log1p(TARGET.X), TARGET.obs, TARGET.var), "values-fractional"),
        (lambda: TARGET[~TARGET.obs.duplicated() | (TARGET.obs["target_gene"] != "G2")], "there is 1 of 'G2'"),
    ],
)
def test_scorer_rejects_unusable_target(contract, make_target, expected_message):
    with pytest.raises(vecheck.VecheckError, match=expected_message):
        vecheck.Scorer(make_target(), contract=contract)


def test_scorer_rejects_matrix_without_labels(contract):
    with pytest.raises(vecheck.VecheckError, match="must be a path or an AnnData"):
        vecheck.Scorer(TARGET, contract=contract).score(PREDICTION.X)


@pytest.mark.parametrize(
    "arguments",
    ["score --why", "score --seeds 2", "score --subsample 0.5", "score --reference t.h5ad", "metrics --all"],
)
def test_cli_rejects_option_that_does_not_apply(contract, run_cli, arguments):
    result = run_cli(arguments, save(PREDICTION, "p.h5ad"), "--target", save(TARGET, "t.h5ad"), "-c", contract)
    assert result.exit_status == 2
    assert f"{arguments.split()[1]} does not apply to Arc" in result.stderr


@pytest.mark.parametrize("command", ["metrics", "score"])
@pytest.mark.parametrize("output_format", ["text", "json", "csv", pytest.param("html", marks=pytest.mark.slow)])
def test_cli_renders_every_metric(run_cli, command, output_format):
    contract = write_matching_contract(SMALL_PREDICTION)
    paths = [save(SMALL_PREDICTION, "p.h5ad"), "--target", save(TARGET, "t.h5ad")]
    result = run_cli(f"{command} --format {output_format} -c {contract}", *paths)
    assert result.exit_status == 0
    assert all(name in result.stdout for name in METRIC_NAMES)


def test_scorer_reports_progress_up_to_its_total(contract):
    updates = []
    with PROGRESS_LISTENER.set(lambda *update: updates.append(update)):
        vecheck.Scorer(TARGET, contract=contract)
    group_count = 12 * 2 * len(PERTURBATIONS)
    assert updates == [(count, group_count) for count in range(1, group_count + 1)]


def test_cli_shows_progress_bar_in_terminal(contract, run_cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    result = run_cli(f"metrics -c {contract}", save(PREDICTION, "p.h5ad"), "--target", save(TARGET, "t.h5ad"))
    assert "100%" in result.stderr


@pytest.mark.parametrize(
    ("name", "value", "expected_skill"),
    [
        ("expr_mse_unbiased_capped_norm", 3, 0),
        ("expr_mse_unbiased_capped_norm", 0, 1),
        ("de_wilcoxon_lfc_nmae", 9, -6),
        ("de_wilcoxon_lfc_nmae", 0, 2),
    ],
)
def test_metric_scale_clamps_errors(name, value, expected_skill):
    assert MetricScale(name, baseline=1, replicate=0.5).compute_skill(value) == expected_skill


@pytest.mark.parametrize(
    ("name", "baseline", "replicate", "expected_reason"),
    [("expr_mse_unbiased_capped_norm", -3, -4, "already 0 or less"), ("pds_cosine", 0.5, 0.5, "no better than")],
)
def test_metric_scale_is_unusable_without_headroom(name, baseline, replicate, expected_reason):
    assert expected_reason in MetricScale(name, baseline, replicate).unusable_reason


def test_metrics_warn_if_no_perturbation_names_a_gene():
    prediction, target = (simulate_screen(seed, perturbations="xy", control_count=80 * seed) for seed in (0, 1))
    contract = write_arc_contract(prediction.var_names, "xy", "A", (40, 40))
    assert "no perturbation is named after a gene" in " ".join(
        vecheck.metrics(prediction, target, None, contract).notes
    )
