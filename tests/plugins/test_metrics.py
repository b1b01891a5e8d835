"""The metrics of plug-ins, in `metrics`, `score` and `Scorer`."""

import os
import pickle
import sys
from pathlib import Path

import anndata
import pytest

import vecheck
from tests.plugins.packages import format_metric_source, make_prediction, write_plugin_contract
from tests.support import get_finding, run_subprocess
from vecheck.scoring import dataset

ERROR_EXPRESSION = "abs(inputs.prediction.gene_means - inputs.target.gene_means).mean()"


@pytest.fixture
def documented_contract(documented_plugin):
    return write_plugin_contract("mylab", metric="mean_absolute_error")


@pytest.fixture
def make_scorer(install_plugin, ground_truth):
    def make_scorer(body):
        install_plugin(format_metric_source(body))
        return vecheck.Scorer(**ground_truth, contract=write_plugin_contract("lab", metric="custom"), subsample=0.8)

    return make_scorer


def test_metrics_computes_documented_metric(documented_contract, ground_truth):
    prediction = make_prediction(donor="D1")
    means = [adata.X.toarray().mean(axis=0) for adata in (prediction, anndata.read_h5ad(ground_truth["target"]))]
    expected_metrics = {"mean_absolute_error": pytest.approx(abs(means[0] - means[1]).mean(), rel=1e-4)}
    assert vecheck.metrics(prediction, **ground_truth, contract=documented_contract).metrics == expected_metrics


def test_metrics_all_includes_unranked_plugin_metric(install_plugin, ground_truth):
    install_plugin(format_metric_source("return inputs.seed"))
    contract = write_plugin_contract("lab", metric="pseudobulk_mae")
    assert (
        vecheck.metrics(make_prediction(), **ground_truth, contract=contract, all=True, seed=7).metrics["custom"] == 7
    )


def test_score_equals_score_with_equivalent_built_in_metric(documented_contract, ground_truth):
    built_in_contract = write_plugin_contract(metric="pseudobulk_mae", name="plain")
    actual, expected = (
        vecheck.score(make_prediction(donor="D1"), **ground_truth, contract=contract, subsample=1).files[0].total
        for contract in (documented_contract, built_in_contract)
    )
    assert actual == pytest.approx(expected, abs=0.01)


def test_scorer_remeasures_unusable_ceiling_of_plugin_metric(install_plugin, ground_truth):
    install_plugin(format_metric_source("return 1"))
    with pytest.raises(vecheck.VecheckError, match=r"The anchors of custom .* are equal"):
        vecheck.Scorer(**ground_truth, contract=write_plugin_contract("lab", metric="custom"))


def test_scorer_applies_plugin_rules_to_memory_input(documented_contract, ground_truth):
    scorer = vecheck.Scorer(**ground_truth, contract=documented_contract, subsample=1)
    adata = make_prediction()
    rejected_score = scorer.score(adata)
    assert (rejected_score.total, "mylab-donor" in rejected_score.codes) == (None, True)
    matrix_score = scorer.score(adata.X, coordinates=adata.obsm["spatial_3D"])
    assert matrix_score.total == scorer.score(make_prediction(donor="D1")).total > scorer.unchanged
    assert (("mylab-donor",), "a matrix has no obs") in [(group.codes, group.reason) for group in matrix_score.skipped]


@pytest.mark.slow
def test_pickled_scorer_loads_plugin_in_new_process(documented_contract, documented_site_directory, ground_truth):
    scorer = vecheck.Scorer(**ground_truth, contract=documented_contract, subsample=1)
    predictions = [make_prediction(donor="D1"), make_prediction()]
    Path("state.pickle").write_bytes(pickle.dumps((scorer, predictions)))
    code = (
        "import pickle; scorer, (valid, invalid) = pickle.load(open('state.pickle', 'rb'));"
        "print(scorer.score(invalid).verdict, scorer.score(valid).total)"
    )
    result = run_subprocess(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(documented_site_directory)})
    assert result.stdout == f"invalid {scorer.score(predictions[0]).total}\n"
    assert "The plug-in 'mylab' is not installed" in run_subprocess(sys.executable, "-c", code).stderr


@pytest.mark.slow
@pytest.mark.parametrize("max_dense_size", [10**9, 0])
def test_metric_input_aligns_obs_with_sampled_rows(max_dense_size, make_scorer, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_ALWAYS_DENSE_SIZE", max_dense_size)
    monkeypatch.setattr(dataset, "_MAX_SPARSE_DENSITY", 1)
    scorer = make_scorer(
        "for cells in inputs[:3]:\n"
        f"        assert hasattr(cells.X, 'indptr') == {not max_dense_size}\n"
        "        assert (cells.X[:, [0]].sum(axis=1) == cells.obs['first_gene']).all()\n"
        "        assert cells.X.shape == (len(cells.obs), len(cells.var_names))\n"
        f"    return {ERROR_EXPRESSION}"
    )
    adata = make_prediction()
    adata.obs["first_gene"] = adata.X[:, 0].toarray().ravel()
    assert [file.accepted for file in scorer.compare([adata, adata[:150]]).files] == [True, True]


@pytest.mark.slow
def test_attribution_passes_obs_of_corrected_cells(make_scorer):
    scorer = make_scorer(f"assert len(inputs.prediction.obs) == len(inputs.prediction.X); return {ERROR_EXPRESSION}")
    adata = make_prediction(600)
    is_common_type = adata.obs["cell_type"] == adata.obs["cell_type"].mode()[0]
    assert "cell-types" in [entry.cause for entry in scorer.score(adata[is_common_type], why=True).why]
    assert "gene-means" in [entry.cause for entry in scorer.score(adata, why=True).why]
    matrix_score = scorer.score(adata.X, coordinates=adata.obsm["spatial_3D"])
    assert (matrix_score.total, matrix_score.undefined) == (0, {"custom": "it reads obs, which a matrix does not have"})


def test_score_gives_zero_skill_for_nan(make_scorer):
    scorer = make_scorer(f"return float('nan') if len(inputs.prediction.X) == 200 else {ERROR_EXPRESSION}")
    file_score = scorer.score(make_prediction())
    assert (file_score.accepted, file_score.total, list(file_score.undefined)) == (True, 0, ["custom"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "exception_name"),
    [
        ("raise KeyError('SECRET')", "KeyError"),
        ("raise SystemExit", "SystemExit"),
        ("inputs.target.X[:] = 0", "ValueError"),
        ("inputs.target.gene_means[:] = 0", "ValueError"),
        ("return None", "TypeError"),
        ("return '1'", "TypeError"),
    ],
)
def test_score_is_unchecked_if_metric_fails(statement, exception_name, make_scorer, ground_truth):
    scorer = make_scorer(f"if len(inputs.prediction.X) == 200: {statement}\n    return {ERROR_EXPRESSION}")
    failed_score, other_score = scorer.compare([make_prediction(), make_prediction(150)]).files
    assert (failed_score.verdict, failed_score.total, other_score.rank) == ("unchecked", None, 1)
    assert f"the plug-in metric custom raised {exception_name}." in get_finding(failed_score, "file-unchecked").message
    assert ("SECRET" in failed_score.notes[0]) == ("SECRET" in statement)
    assert "SECRET" not in vecheck.participant_message(failed_score)
    with pytest.raises(vecheck.NotScoredError, match="is unchecked"):
        vecheck.metrics(make_prediction(), **ground_truth, contract="contract.toml")


def test_scorer_raises_if_metric_fails_on_ground_truth(make_scorer):
    with pytest.raises(vecheck.VecheckError, match="The plug-in metric custom raised KeyError: 'SECRET'") as error:
        make_scorer("raise KeyError('SECRET')")
    assert "SECRET" not in error.value.public
