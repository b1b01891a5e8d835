"""Agreement with cell-eval2 0.20.0. One test holds all cases, so that only one process imports the oracle."""

import math

import anndata
import numpy as np
import pytest

import vecheck
from tests.challenges.screens import CONTROL_LABEL, simulate_screen, write_matching_contract
from tests.oracle import call_arc_oracle
from tests.support import SHARED_DATA_DIRECTORY, requires_shared_data
from vecheck.fixtures import save

pytestmark = [pytest.mark.slow, pytest.mark.threaded]


def make_pair(effect_size=0.5, **options):
    return simulate_screen(1, effect_size=effect_size, **options), simulate_screen(2, control_count=81, **options)


def make_pair_with_identical_cells():
    """Each predicted group repeats one cell, so its variance is 0 and many p-values tie."""
    prediction, target = make_pair()
    for rows in prediction.obs.groupby("target_gene").indices.values():
        prediction.X[rows] = prediction.X[rows[0]]
    return prediction, target


def make_pair_that_repeats_controls():
    """Every predicted effect is exactly 0, so all cosine distances tie, and the spread caps the deduction at 0."""
    prediction, target = simulate_screen(1), simulate_screen(2, control_count=40)
    for rows in prediction.obs.groupby("target_gene").indices.values():
        prediction.X[rows] = target.X[target.obs["target_gene"] == CONTROL_LABEL]
    return prediction, target


def make_pair_with_extreme_cells():
    prediction, target = make_pair()
    prediction.X[:3] = target.X[:3] = 0
    prediction.X[0, 5] = 1_000_000
    target.X[0, 7] = 70_000
    return prediction, target


RAW_CASES = {
    "ties": lambda: make_pair(library_size=300),
    "several gene blocks": lambda: make_pair(gene_count=530, cell_count=15, perturbations=["G2", "G500"]),
    "no predicted effect": lambda: make_pair(effect_size=0),
    "opposite effect": lambda: make_pair(effect_size=-1),
    "identical cells": make_pair_with_identical_cells,
    "repeated controls": make_pair_that_repeats_controls,
    "empty and huge cells": make_pair_with_extreme_cells,
    "one perturbation": lambda: make_pair(perturbations=["G2"]),
    "one predicted cell": lambda: (simulate_screen(1, cell_count=1), simulate_screen(2, control_count=81)),
}


def save_pair(prediction, target):
    return save(prediction, "prediction.h5ad", "csr"), save(target, "target.h5ad"), write_matching_contract(prediction)


def approximate(value):
    return None if value is None or math.isnan(value) else pytest.approx(value, rel=1e-9, abs=1e-9)


def assert_metrics_match_oracle(prediction, target, case):
    prediction_path, target_path, contract = save_pair(prediction, target)
    result = vecheck.metrics(prediction_path, target_path, contract=contract)
    overall_values, group_values = call_arc_oracle("compute_metrics", prediction_path, target_path, "A")
    assert result.metrics == {name: approximate(overall_values.get(name)) for name in result.metrics}, case
    assert len(result.groups) == prediction.obs["target_gene"].nunique()
    for group in result.groups:
        label = group.group.removeprefix("A / ")
        values = {name: value for name, value in group.metrics.items() if name != "expr_mse_unbiased_capped_norm"}
        assert values == {name: approximate(group_values.get((label, name))) for name in values}, (case, label)


def assert_score_matches_oracle(prediction, target):
    prediction_path, target_path, contract = save_pair(prediction, target)
    [result] = vecheck.score(prediction_path, target_path, contract=contract).files
    scores = call_arc_oracle("compute_scaled_scores", prediction_path, target_path, "A")
    assert result.total == pytest.approx(100 * scores.pop("avg_score"), abs=1e-4)
    assert {name: metric.skill for name, metric in result.metrics.items()} == pytest.approx(scores, abs=1e-6)


def assert_archive_matches_oracle(prediction, run_cli):
    contract = write_matching_contract(prediction)
    for layout in ("csr", "csc", "dense+gzip"):
        path = save(prediction, "prediction.h5ad", layout)
        assert run_cli("pack -o actual.vcc -c", contract, path).exit_status == 0
        assert call_arc_oracle("prepare_archive", str(path), "expected.vcc", "AB", 40) is None
        metadata = [
            call_arc_oracle("extract_archive", f"{name}.vcc", f"{name}.h5ad") for name in ("actual", "expected")
        ]
        assert metadata[0] | {"cli_version": "0.3.0"} == metadata[1]
        actual, expected = anndata.read_h5ad("actual.h5ad"), anndata.read_h5ad("expected.h5ad")
        assert (actual.X.format, actual.X.dtype, (actual.X != expected.X).nnz) == (expected.X.format, np.float32, 0)
        assert actual.obs.astype(str).to_dict() == expected.obs.astype(str).to_dict()
        assert list(actual.var_names) == list(expected.var_names)
    assert call_arc_oracle("prepare_archive", "actual.h5ad", "again.vcc", "AB", 40) is None


def test_arc_results_match_oracle_on_simulated_screens(run_cli):
    for case, make_case in RAW_CASES.items():
        assert_metrics_match_oracle(*make_case(), case)
    assert_score_matches_oracle(*make_pair(gene_count=50))
    assert_archive_matches_oracle(simulate_screen(1, contexts="AB"), run_cli)


def load_thp1_halves():
    """Return a random half of the perturbed cells as the prediction, and the rest with the controls as the target."""
    adata = anndata.read_h5ad(SHARED_DATA_DIRECTORY / "real/thp1_knockouts.h5ad")
    values = adata.X.toarray() if hasattr(adata.X, "toarray") else adata.X
    counts = np.rint(np.expm1(values) * adata.obs[["n_counts"]].to_numpy() / 1e4).astype(np.float32)
    adata = anndata.AnnData(counts, adata.obs.assign(context="A", target_gene=adata.obs["target"]), adata.var)
    is_predicted = (np.random.default_rng(0).random(adata.n_obs) < 0.5) & (adata.obs["target"] != CONTROL_LABEL)
    return adata[is_predicted].copy(), adata[~is_predicted].copy()


@requires_shared_data
def test_arc_metrics_match_oracle_on_measured_cells():
    prediction, target = load_thp1_halves()
    # The oracle is interpreted, so the test uses three strong and two weak knockouts, and a quarter of the controls.
    labels = ["IFNGR1", "JAK2", "STAT1", "CD86", "ETV7"]
    is_control = (target.obs["target_gene"] == CONTROL_LABEL) & (np.arange(target.n_obs) % 4 == 0)
    prediction = prediction[prediction.obs["target_gene"].isin(labels)].copy()
    assert_metrics_match_oracle(prediction, target[target.obs["target_gene"].isin(labels) | is_control].copy(), "THP-1")
