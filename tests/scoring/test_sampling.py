import json
from pathlib import Path

import anndata
import numpy as np
import pytest
from scipy import sparse

import vecheck
from vecheck.fixtures import Embryo
from vecheck.platforms.evaluate import ParticipantFeedback
from vecheck.scoring import dataset
from vecheck.scoring.dataset import CellDataset, to_dense
from vecheck.scoring.sampling import compute_sample_size, get_auto_target_sample_size, sort_rows_canonically

SCORING_INPUTS = ("target.h5ad", "reference.h5ad", "contract.toml")


def shuffle_rows(path, seed):
    adata = anndata.read_h5ad(path)
    return adata[np.random.default_rng(seed).permutation(len(adata))].copy()


@pytest.mark.parametrize(
    ("cell_count", "subsample", "gene_count", "expected_size"),
    [(5000, "auto", 500, 5000), (168_000, "auto", 500, 16_786), (25_000, "auto", 32_285, 2498), (5000, 0.1, 500, 500)],
)
def test_compute_sample_size_caps_auto_at_leaderboard_size(cell_count, subsample, gene_count, expected_size):
    assert compute_sample_size(cell_count, subsample, get_auto_target_sample_size(gene_count)) == expected_size


@pytest.mark.parametrize("to_layout", [np.asarray, sparse.csr_array, sparse.csc_array])
def test_sort_rows_canonically_ignores_order_and_layout(to_layout, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_ALWAYS_DENSE_SIZE", 0)
    rng = np.random.default_rng(0)
    x = np.tile(rng.poisson(0.1, (40, 30)).astype(np.float32), (2, 1))  # duplicate rows differ only in coordinates
    coordinates = rng.normal(size=(80, 3))
    order = rng.permutation(80)
    expected = sort_rows_canonically(CellDataset(x, coordinates))
    actual = sort_rows_canonically(CellDataset(to_layout(x[order]), coordinates[order]))
    np.testing.assert_array_equal(to_dense(actual.x), to_dense(expected.x))
    np.testing.assert_array_equal(actual.coordinates, expected.coordinates)


@pytest.mark.slow
def test_scorer_default_scores_reference_50_in_any_row_order(heart_embryo):
    scorer = vecheck.Scorer(*SCORING_INPUTS)
    assert scorer.unchanged == pytest.approx(50)
    assert scorer.score(shuffle_rows("reference.h5ad", 0)).total == pytest.approx(50)
    assert len({scorer.score(shuffle_rows("good.h5ad", seed)).total for seed in range(3)}) == 1


@pytest.mark.slow
def test_intake_default_ties_row_orders_and_retains_stored_subsample(heart_embryo, run_cli):
    Path("inbox").mkdir()
    for seed in range(2):
        shuffle_rows("good.h5ad", seed).write_h5ad(f"inbox/{seed}.h5ad")
    expected_total = vecheck.score("good.h5ad", *SCORING_INPUTS).files[0].total
    command = "intake inbox -o results --format json"
    files = run_cli(f"{command} --target target.h5ad --reference reference.h5ad -c contract.toml").json["files"]
    assert [(file["rank"], file["total"]) for file in files] == [(1, pytest.approx(expected_total))] * 2
    Path("inbox/1.h5ad").unlink()
    run_cli(f"{command} --subsample 0.5")
    assert run_cli(command).json["newly_checked"] == 0
    assert json.loads(Path("results/intake.json").read_text())["subsample"] == 0.5


@pytest.mark.slow
def test_scorer_remeasures_noisy_ceiling():
    embryo = Embryo.for_board("T2:heart:val_extrap")
    stages = embryo.sample(5000, 10.5), embryo.sample(5000, 9.5)
    for subsample in ("auto", 0.1):
        file_score = vecheck.Scorer(*stages, "T2:heart:val_extrap", subsample=subsample).score(embryo.sample(1000, 10))
        assert len(file_score.metrics) + len(file_score.unusable_anchors) == 8
        assert subsample != "auto" or not file_score.unusable_anchors


def test_scorer_leaves_out_metric_with_unusable_anchors(heart_embryo):
    reference = anndata.read_h5ad("reference.h5ad")
    reference.obsm["spatial_3D"][:] = 0  # a radius of 0 makes scale_log_ratio undefined
    scorer = vecheck.Scorer("target.h5ad", reference, "contract.toml")
    file_score = scorer.score("good.h5ad")
    assert (list(file_score.unusable_anchors), len(file_score.metrics)) == (["scale_log_ratio"], 7)
    assert sum(metric.weight for metric in file_score.metrics.values()) == pytest.approx(1)
    assert scorer.unchanged == pytest.approx(50)
    assert any("scale_log_ratio was left out" in note for note in scorer.notes)
    assert ParticipantFeedback.from_file_score(file_score).scores["scale_log_ratio"] == 0


def test_score_command_rejects_unknown_subsample(heart_embryo, run_cli):
    result = run_cli("score good.h5ad --target target.h5ad --reference reference.h5ad --subsample all")
    assert (result.exit_status, "--subsample must be" in result.stderr, "'auto'" in result.stderr) == (2, True, True)
