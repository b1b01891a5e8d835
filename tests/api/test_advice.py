import pickle
import statistics
from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.support import write_contract
from vecheck.fixtures import Embryo, save
from vecheck.fixtures.defects import DEFECTS
from vecheck.fixtures.samples import convert_to_sample, reconstruct_from_pca
from vecheck.repair.remedied_prediction import RemedyApplier
from vecheck.repair.remedies import REMEDIES
from vecheck.scoring.attribution import gene_means

EMBRYO = Embryo(120, density=0.3)
STAGES = "--target target.h5ad --reference reference.h5ad -c contract.toml"


def sample_embryo(day, seed=3):
    adata = EMBRYO.sample(500, day, seed=seed)
    return convert_to_sample(adata, adata.obsm["spatial_3D"])


def inject_defect(name):
    return DEFECTS[name][1](sample_embryo(10.5), np.random.default_rng(0))


def smooth_cells():
    sample = sample_embryo(10.5)
    return sample.replace_x(reconstruct_from_pca(sample.x, 10))


def overrepresent_type():
    sample = convert_to_sample(adata := EMBRYO.sample(2500, 10.5, seed=3), adata.obsm["spatial_3D"])
    is_common_type = sample.labels == statistics.mode(sample.labels)
    return sample.take(is_common_type | (np.arange(len(sample.x)) % 5 == 0))


def change_units():
    sample = sample_embryo(10.5)
    return sample.replace_coordinates(sample.coordinates * 1000)


PREDICTION_FACTORIES = {
    "calibrate": smooth_cells,
    "halve-change": lambda: sample_embryo(11.5),
    "double-change": lambda: sample_embryo(10.0),
    "released-proportions": overrepresent_type,
    "released-cells": lambda: inject_defect("genes shuffled"),
    "released-size": change_units,
    "released-positions": lambda: inject_defect("positions shuffled"),
}


@pytest.fixture
def scorer():
    save(EMBRYO.sample(900, 10.5), Path("target.h5ad"), "csc")
    save(EMBRYO.sample(700, 9.5), Path("reference.h5ad"), "dense")
    write_contract(EMBRYO.genes, "T2:heart:val_extrap")
    return vecheck.Scorer("target.h5ad", "reference.h5ad", "contract.toml")


@pytest.mark.slow
@pytest.mark.parametrize("remedy", REMEDIES)
def test_advice_script_gains_reachable_points_without_target(scorer, remedy):
    path = save(PREDICTION_FACTORIES[remedy]().to_anndata(), Path("it's a model.h5ad"))
    result = scorer.score(path, why=True)
    entries = [entry for entry in result.why if entry.advice == REMEDIES[remedy].advice]
    assert entries, result.why
    Path("target.h5ad").unlink()
    exec(entries[0].script, {})
    gain = scorer.score(f"it's a model.{remedy}.h5ad").total - result.total
    assert gain == pytest.approx(entries[0].reachable_points, abs=0.01)
    assert gain >= 2


@pytest.mark.slow
@pytest.mark.usefixtures("scorer")
def test_advice_script_uses_variables_for_in_memory_inputs():
    contract = vecheck.load_contract("contract.toml")
    reference = anndata.read_h5ad("reference.h5ad")
    scorer = vecheck.Scorer("target.h5ad", reference, contract)
    adata = smooth_cells().to_anndata()
    original_x = adata.X.copy()
    result = scorer.score(adata.X, why=True, coordinates=adata.obsm["spatial_3D"])
    entry = next(entry for entry in result.why if entry.cause in ("zeros", "spread"))
    namespace = {"adata": adata, "reference": reference}
    exec(entry.script, namespace)
    assert scorer.score(namespace["adata"]).total - result.total == pytest.approx(entry.reachable_points, abs=0.01)
    assert np.array_equal(adata.X, original_x)


@pytest.mark.slow
def test_advice_is_absent_if_no_remedy_gains(scorer):
    why = scorer.score("reference.h5ad", why=True).why
    assert why[0].points > 10
    assert {(entry.advice, entry.reachable_points, entry.script) for entry in why} == {("", None, None)}


@pytest.mark.slow
def test_score_command_prints_script_that_preserves_existing_files(scorer, run_cli):
    save(smooth_cells().to_anndata(), Path("smooth.h5ad"))
    Path("smooth.calibrate.h5ad").write_text("keep")
    output = run_cli(f"score smooth.h5ad {STAGES} --why").stdout
    for script in (block for block in output.split("\n\n") if block.startswith("# The advice for")):
        exec(script, {})
    assert Path("smooth.calibrate.h5ad").read_text() == "keep"
    gain = scorer.score("smooth.calibrate-2.h5ad").total - scorer.score("smooth.h5ad").total
    assert f"This gains {gain:.1f} points" in output


@pytest.mark.slow
@pytest.mark.usefixtures("scorer")
def test_apply_remedy_rejects_unknown_remedy_and_invalid_prediction():
    adata = anndata.read_h5ad("reference.h5ad")
    with pytest.raises(vecheck.VecheckError, match="`remedy` must be one of"):
        vecheck.apply_remedy(adata, "other", "contract.toml", against="reference.h5ad")
    with pytest.raises(vecheck.NotScoredError):
        vecheck.apply_remedy(adata[:, ::-1], "halve-change", "contract.toml", against="reference.h5ad")


@pytest.mark.slow
def test_advice_does_not_credit_calibration_to_scaled_change(scorer, monkeypatch):
    calibration_only = REMEDIES["double-change"]._replace(transform=REMEDIES["calibrate"].transform)
    monkeypatch.setitem(REMEDIES, "double-change", calibration_only)
    sample = sample_embryo(10.2)
    why = scorer.score(sample.replace_x(reconstruct_from_pca(sample.x, 10)).to_anndata(), why=True).why
    advice_by_cause = {entry.cause: entry.advice for entry in why}
    assert (advice_by_cause["gene-means"], advice_by_cause["zeros"]) == ("", REMEDIES["calibrate"].advice)


@pytest.mark.slow
def test_scorer_reads_reference_once_for_advice(scorer):
    adata = smooth_cells().to_anndata()
    expected = scorer.score(adata, why=True).why
    Path("reference.h5ad").unlink()
    assert pickle.loads(pickle.dumps(scorer)).score(adata, why=True).why == expected
    assert expected[0].script


@pytest.mark.slow
def test_advice_on_large_prediction_applies_only_remedies_that_gain_on_sample(scorer, monkeypatch):
    adata = smooth_cells().to_anndata()
    expected = scorer.score(adata, why=True).why[0]
    for name, value in {"_MAX_UNSAMPLED_SIZE": 0, "_SAMPLE_SIZE": 0, "_MIN_SAMPLE_CELL_COUNT": 250}.items():
        monkeypatch.setattr(gene_means, name, value)
    applied_names = []
    build_adata = RemedyApplier.build_adata
    monkeypatch.setattr(
        RemedyApplier, "build_adata", lambda self, name: applied_names.append(name) or build_adata(self, name)
    )
    actual = scorer.score(adata, why=True).why[0]
    assert (actual.cause, actual.reachable_points) == (expected.cause, expected.reachable_points)
    assert actual.points == pytest.approx(expected.points, rel=0.3)
    assert scorer.score("reference.h5ad", why=True).why
    assert applied_names == ["calibrate"]


def follow_advice(scorer, adata, remedy):
    """Run the script of `remedy`, assert that it gains its reachable points, and return the result."""
    result = scorer.score(adata, why=True)
    entry = next(entry for entry in result.why if entry.advice == REMEDIES[remedy].advice)
    namespace = {"adata": adata}
    exec(entry.script, namespace)
    assert scorer.score(namespace["adata"]).total - result.total == pytest.approx(entry.reachable_points, abs=0.01)
    return namespace["adata"], result.why


def sample_doses(days, seed):
    doses = {f"dose {index}": EMBRYO.sample(300, day, seed=seed + index) for index, day in enumerate(days)}
    adata = anndata.concat(doses, label="dose", index_unique="-")
    return adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()


@pytest.mark.slow
def test_advice_keeps_gene_means_of_each_group():
    save(EMBRYO.sample(500, 9.5), Path("reference.h5ad"))
    contract = write_contract(EMBRYO.genes, extra_toml='[scoring]\ngroup_by = ["dose"]')
    scorer = vecheck.Scorer(sample_doses([10.3, 11.5], 1), "reference.h5ad", contract)
    adata = sample_doses([10.3, 11.5], 5)
    adata.X = reconstruct_from_pca(adata.X.toarray(), 15)
    remedied, _ = follow_advice(scorer, adata, "calibrate")
    built = vecheck.build_submission(adata, contract, against="reference.h5ad", calibrate=True)
    save(adata, Path("smooth.h5ad"))
    vecheck.fix("smooth.h5ad", "fixed.h5ad", contract, against="reference.h5ad", allow=["calibrate"])
    expected_means = adata.to_df().groupby(adata.obs["dose"], observed=True).mean()
    for calibrated in (remedied, built, anndata.read_h5ad("fixed.h5ad")):
        assert (calibrated.to_df() == 0).to_numpy().mean() > 0.6
        means = calibrated.to_df().groupby(calibrated.obs["dose"], observed=True).mean()
        np.testing.assert_allclose(means, expected_means, atol=1e-3)


@pytest.mark.slow
def test_advice_keeps_counts_if_contract_takes_counts():
    def to_counts(sample):
        return sample.replace_x(sample.counts).to_anndata()

    save(to_counts(sample_embryo(9.5)), Path("reference.h5ad"))
    contract = write_contract(EMBRYO.genes, "T2:heart:val_extrap", '[expression]\nvalues = "counts"')
    scorer = vecheck.Scorer(to_counts(sample_embryo(10.5, seed=4)), "reference.h5ad", contract)
    adata = to_counts(inject_defect("positions shuffled"))
    assert np.array_equal(follow_advice(scorer, adata, "released-positions")[0].X, adata.X)
    resampled, _ = follow_advice(scorer, to_counts(overrepresent_type()), "released-proportions")
    assert np.array_equal(resampled.X, resampled.X.round())
    why = scorer.score(to_counts(sample_embryo(11.5)), why=True).why
    assert [entry.reachable_points for entry in why if entry.cause == "gene-means"] == [None]
    with pytest.raises(vecheck.VecheckError, match="takes counts"):
        vecheck.apply_remedy(adata, "calibrate", contract, against="reference.h5ad")


@pytest.mark.usefixtures("scorer")
def test_apply_remedy_does_not_hide_wrong_scale():
    sample = sample_embryo(10.5)
    with pytest.raises(vecheck.VecheckError, match="the scale must be corrected first"):
        vecheck.apply_remedy(
            sample.replace_x(sample.x / np.log(2)).to_anndata(),
            "halve-change",
            "contract.toml",
            against="reference.h5ad",
        )


@pytest.mark.slow
def test_advice_is_absent_if_reference_file_is_deleted(scorer):
    Path("reference.h5ad").unlink()
    why = scorer.score(smooth_cells().to_anndata(), why=True).why
    assert {entry.script for entry in why} == {None}
