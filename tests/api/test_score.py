"""Scoring by the leaderboard's protocol."""

from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from vecheck.fixtures import Embryo, save
from vecheck.fixtures.expression import normalize_counts

pytestmark = pytest.mark.usefixtures("heart_embryo")
GROUND_TRUTH_OPTIONS = "--target target.h5ad --reference reference.h5ad -c contract.toml"


def score_files(files, **options):
    return vecheck.score(files, "target.h5ad", "reference.h5ad", "contract.toml", **{"subsample": 0.5} | options)


def read_random_half(path):
    adata = anndata.read_h5ad(path)
    return adata[np.sort(np.random.default_rng(0).choice(len(adata), len(adata) // 2, replace=False))]


@pytest.mark.slow
@pytest.mark.parametrize("stays_sparse", [False, True])
def test_score_anchors_follow_published_protocol(monkeypatch, stays_sparse):
    target = read_random_half("target.h5ad")
    order = np.random.default_rng(0).permutation(450)
    truth_path = save(target[order[:225]], Path("truth.h5ad"))
    ceiling_path = save(target[order[225:]], Path("ceiling.h5ad"))
    floor_path = save(read_random_half("reference.h5ad"), Path("floor.h5ad"))
    raw_metrics, floor, ceiling = (
        vecheck.metrics(path, truth_path, floor_path, "contract.toml").metrics
        for path in ("good.h5ad", floor_path, ceiling_path)
    )
    monkeypatch.setattr("vecheck.scoring.dataset.MAX_ALWAYS_DENSE_SIZE", 0 if stays_sparse else 10**9)
    [file_score] = score_files("good.h5ad").files
    expected = vecheck.skill(raw_metrics, "contract.toml", floor=floor, ceiling=ceiling)
    assert (file_score.total, file_score.metrics) == (expected.total, expected.metrics)
    assert score_files(floor_path).files[0].total == pytest.approx(50)


@pytest.mark.slow
def test_score_marks_leads_within_noise():
    save(anndata.read_h5ad("good.h5ad")[::-1], Path("reversed.h5ad"))
    Path("empty.h5ad").touch()
    idle, good, reordered, empty = score_files(["idle.h5ad", "good.h5ad", "reversed.h5ad", "empty.h5ad"], seeds=3).files
    assert (idle.rank, {good.rank, reordered.rank}, empty.rank, empty.total) == (3, {1, 2}, None, None)
    assert (idle.within_noise_of, bool(good.within_noise_of or reordered.within_noise_of)) == (None, True)
    assert (good.total, good.spread) == pytest.approx((np.mean(good.seed_totals), np.std(good.seed_totals, ddof=1)))
    assert good.seed_totals[0] == score_files("good.h5ad").files[0].total


@pytest.mark.slow
def test_score_decomposes_target_once(monkeypatch):
    input_shapes = []
    original_svd = np.linalg.svd

    def record_svd(matrix, **options):
        input_shapes.append(matrix.shape)
        return original_svd(matrix, **options)

    monkeypatch.setattr(np.linalg, "svd", record_svd)
    score_files(["good.h5ad", "idle.h5ad"])
    assert input_shapes.count((225, 120)) == 2  # once for the expression, once for the neighbourhoods


@pytest.mark.slow
def test_score_suggests_subsample_for_small_target(run_cli):
    result = run_cli(f"score good.h5ad {GROUND_TRUTH_OPTIONS} --subsample 0.02")
    assert (result.exit_status, "--subsample" in result.stderr) == (2, True)
    assert (
        "not a forecast of the leaderboard" in run_cli(f"score good.h5ad {GROUND_TRUTH_OPTIONS} --subsample 1").stdout
    )


@pytest.mark.slow
def test_score_renormalizes_target_after_gene_selection():
    full_target = Embryo(600, density=0.3).sample(900, 10.5, raw=True)
    save(full_target, Path("target.h5ad"), "csc")
    result = score_files("good.h5ad")
    panel_target = full_target[:, :120].copy()
    panel_target.X = np.log1p(normalize_counts(panel_target.layers["raw"].toarray())).astype(np.float32)
    save(panel_target, Path("target.h5ad"), "csc")
    assert result.files[0].total == pytest.approx(score_files("good.h5ad").files[0].total, abs=0.01)
    assert "normalised again" in result.notes[0]
