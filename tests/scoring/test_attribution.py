import statistics

import numpy as np
import pytest

from tests.detection_benchmark.datasets import make_pair_scorer
from vecheck.fixtures.defects import DEFECTS
from vecheck.fixtures.samples import simulate_stage_pair, split_later_stage
from vecheck.pipeline.score import GroupScorer
from vecheck.schemas import VecheckError
from vecheck.scoring import dataset
from vecheck.scoring.attribution import expression
from vecheck.scoring.attribution.context import AttributionContext
from vecheck.scoring.attribution.evidence import describe_cluster
from vecheck.scoring.dataset import CellDataset

COURSE, HELD_OUT_SAMPLE = split_later_stage(simulate_stage_pair(150, 1600, density=0.25))


@pytest.fixture(scope="module")
def scorer():
    return make_pair_scorer(COURSE)


def apply_defects(*names):
    sample = HELD_OUT_SAMPLE
    for name in names:
        sample = DEFECTS[name][1](sample, np.random.default_rng(0))
    return sample.to_anndata()


@pytest.mark.slow
@pytest.mark.parametrize("name", DEFECTS)
def test_attribution_ranks_injected_defect_first(scorer, name):
    why = scorer.score(apply_defects(name), why=True).why
    assert why[0].cause == DEFECTS[name][0]
    assert [entry.points for entry in why] == sorted((entry.points for entry in why), reverse=True)


def test_attribution_gain_is_negligible_for_held_out_sample(scorer):
    assert sum(entry.points for entry in scorer.score(HELD_OUT_SAMPLE.to_anndata(), why=True).why) < 2


def test_attribution_gain_equals_lost_points(scorer):
    valid_score = scorer.score(HELD_OUT_SAMPLE.to_anndata())
    scaled_score = scorer.score(apply_defects("twice the size"), why=True)
    assert scaled_score.why[0].points == pytest.approx(valid_score.total - scaled_score.total, abs=1)
    assert "radius" in scaled_score.why[0].evidence


@pytest.mark.slow
def test_attribution_uses_at_most_twelve_evaluations(scorer, monkeypatch):
    calls = []
    compute_total = GroupScorer.compute_total
    monkeypatch.setattr(GroupScorer, "compute_total", lambda *args: calls.append(1) or compute_total(*args))
    names = ("one type eightfold", "genes scaled", "genes shuffled", "drawn to the mean", "bent", "twice the size")
    assert len(scorer.score(apply_defects(*names), why=True).why) >= 3
    assert 6 <= len(calls) <= 12


@pytest.mark.slow
def test_score_command_reports_gains_and_largest_deficits(run_cli, heart_embryo):
    command = "score idle.h5ad --target target.h5ad --reference reference.h5ad -c contract.toml --subsample 1"
    output = " ".join(run_cli(f"{command} --why").stdout.split())
    assert all(text in output for text in ("gene-means", "Most points are left in", "need not add up", "Unchanged:"))
    [file_score] = run_cli(f"{command} --why --format json").json["files"]
    assert set(file_score["why"][0]) == {"cause", "points", "evidence", "advice", "reachable_points", "script"}
    assert run_cli(f"{command} --format json").json["files"][0]["why"] == []


def make_context(x, labels=None):
    return AttributionContext(CellDataset(x), CellDataset(COURSE.later.x, labels=labels), COURSE.later.genes)


def test_correct_gene_means_is_independent_of_storage_format(monkeypatch):
    x = HELD_OUT_SAMPLE.x * np.resize(np.float32([0, 0.1, 1, 2]), 150)
    dense = expression.correct_gene_means(make_context(x)).cells.x
    monkeypatch.setattr(dataset, "MAX_ALWAYS_DENSE_SIZE", 0)
    context = make_context(x)
    assert dataset.is_sparse(context.prediction.x)
    np.testing.assert_allclose(dataset.to_dense(expression.correct_gene_means(context).cells.x), dense, rtol=1e-4)
    np.testing.assert_allclose(dense.mean(axis=0), COURSE.later.x.mean(axis=0), atol=1e-3)


def test_correct_variance_preserves_zeros_and_means():
    x = HELD_OUT_SAMPLE.x * 3
    corrected = expression.correct_variance(make_context(x)).cells.x
    assert np.array_equal(corrected == 0, x == 0)
    np.testing.assert_allclose(corrected.mean(axis=0), x.mean(axis=0), rtol=1e-3)


def test_correct_zero_fractions_borrows_no_target_values():
    corrected = expression.correct_zero_fractions(make_context(np.ones_like(HELD_OUT_SAMPLE.x))).cells.x
    np.testing.assert_allclose((corrected == 0).mean(axis=0), (COURSE.later.x == 0).mean(axis=0), atol=0.002)
    assert max(len(np.unique(column)) for column in corrected.T) == 2


def test_correct_zero_fractions_borrows_no_target_means():
    x = HELD_OUT_SAMPLE.x + 0.3
    contexts = [
        make_context(x),
        AttributionContext(CellDataset(x), CellDataset(2 * COURSE.later.x), COURSE.later.genes),
    ]
    original, doubled = map(expression.correct_zero_fractions, contexts)
    np.testing.assert_allclose(original.alternative.x.mean(axis=0), doubled.alternative.x.mean(axis=0), rtol=1e-3)
    assert np.median(original.cells.x.mean(axis=0) / x.mean(axis=0)) == pytest.approx(1)


@pytest.mark.parametrize("labels", [None, COURSE.later.labels])
def test_describe_cluster_names_labels_and_marker_genes(labels):
    context = make_context(HELD_OUT_SAMPLE.x, labels)
    members = COURSE.later.take(context.cluster_assignments[1] == 0)
    marker = COURSE.later.genes[(members.x.mean(axis=0) - COURSE.later.x.mean(axis=0)).argmax()]
    description = describe_cluster(context, 0)
    assert f"high in '{marker}'" in description
    assert (statistics.mode(members.labels) in description) == (labels is not None)


@pytest.mark.slow
def test_gene_dataframe_lists_every_gene_by_error(scorer):
    adata = HELD_OUT_SAMPLE.to_anndata().copy()
    adata.X[:, 7] += 2
    table = scorer.score(adata, why=True).to_gene_dataframe()
    assert (len(table), table["gene"][0], table["predicted_zero_fraction"][0]) == (150, adata.var_names[7], 0)
    assert table["difference"][0] == pytest.approx(2, abs=0.3)
    with pytest.raises(VecheckError, match="why=True"):
        scorer.score(adata).to_gene_dataframe()
