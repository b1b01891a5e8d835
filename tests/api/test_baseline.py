from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.support import SHARED_DATA_DIRECTORY, requires_shared_data, write_contract
from vecheck.fixtures import Embryo, save
from vecheck.pipeline.load import load_dataset
from vecheck.scoring.dataset import to_dense

pytestmark = pytest.mark.usefixtures("heart_embryo")


@pytest.mark.slow
def test_baseline_carry_forward_samples_cells_and_selects_panel(run_cli):
    stage = Embryo.for_board("T3:gata4").sample(6000)
    save(stage, Path("stage.h5ad"), "csc")
    assert run_cli("baseline carry-forward stage.h5ad -o out.h5ad -c T2:embryo:val_interp").exit_status == 0
    baseline = anndata.read_h5ad("out.h5ad")
    assert baseline.shape == (5000, 498)
    assert baseline.obsm["spatial_3D"][:, 2].mean() == pytest.approx(stage.obsm["spatial_3D"][:, 2].mean(), abs=3)


def test_baseline_upsamples_small_stage_and_adds_cell_type(run_cli, heart_embryo):
    stage = heart_embryo.sample(300)
    stage.obs.pop("cell_type")
    save(stage, Path("stage.h5ad"))
    Path("contract.toml").write_text(
        write_contract(heart_embryo.genes[:50], "T1").read_text().replace("min = 1", "min = 500")
    )
    report = vecheck.baseline("wild-type", "stage.h5ad", "out.h5ad", "contract.toml")
    assert (report.verdict, report.matrix.cells, report.matrix.genes) == ("valid", 500, 50)


@pytest.mark.slow
def test_baseline_linear_extrapolates_gene_means(run_cli, heart_embryo):
    save(heart_embryo.sample(700, 8.5), Path("early.h5ad"))
    assert (
        run_cli(
            "baseline linear E8.5=early.h5ad e9.5=reference.h5ad --to 10.5 -o out.h5ad -c contract.toml"
        ).exit_status
        == 0
    )
    early_means, late_means, baseline_means = (
        anndata.read_h5ad(f"{name}.h5ad").to_df().mean().to_numpy() for name in ("early", "reference", "out")
    )
    assert np.corrcoef(baseline_means - late_means, late_means - early_means)[0, 1] > 0.95
    assert np.std(baseline_means - late_means) == pytest.approx(np.std(late_means - early_means), rel=0.15)
    result = vecheck.score("out.h5ad", "target.h5ad", "reference.h5ad", "contract.toml", subsample=0.5)
    assert (result.files[0].verdict, result.files[0].total > result.unchanged + 5) == ("valid", True)
    baseline_density, source_density = (
        np.mean(anndata.read_h5ad(f"{name}.h5ad").to_df() > 0) for name in ("out", "reference")
    )
    assert baseline_density == pytest.approx(source_density, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "linear E8.5=idle.h5ad --to E9 -o out.h5ad",
        "linear idle.h5ad good.h5ad --to E9 -o out.h5ad",
        "wild-type idle.h5ad -o idle.h5ad",
    ],
)
def test_baseline_command_rejects_invalid_arguments(run_cli, arguments):
    assert (run_cli(f"baseline {arguments} -c contract.toml").exit_status, Path("out.h5ad").exists()) == (2, False)


@pytest.mark.slow
@pytest.mark.parametrize("gene_count", [120, 600])
def test_baseline_reports_source_warnings(gene_count):
    stage = Embryo(gene_count, density=0.3).sample(300)
    stage.X /= np.float32(np.log(2))
    report = vecheck.baseline("carry-forward", save(stage, Path("log2.h5ad")), "out.h5ad", "contract.toml")
    assert report.verdict == "suspect"
    assert any(finding.message.startswith("In the source log2.h5ad: X is in log base 2") for finding in report.findings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "source", "to", "expected_message"),
    [
        ("mean", "idle.h5ad", None, "`method` must be one of .*, got 'mean'"),
        ("linear", "idle.h5ad", 10.5, "`source` must be a mapping .*, got str"),
        ("wild-type", {8.5: "idle.h5ad"}, None, "`source` must be one path .*, got dict"),
        ("linear", {8.5: "idle.h5ad", 9.5: "good.h5ad"}, None, "needs `to`"),
        ("linear", {8.5: "idle.h5ad", "E8.5": "good.h5ad"}, 10.5, r"`source`, got \[8.5, 'E8.5'\]"),
    ],
)
def test_baseline_error_names_parameter(method, source, to, expected_message):
    with pytest.raises(vecheck.VecheckError, match=expected_message):
        vecheck.baseline(method, source, "out.h5ad", "contract.toml", to=to)


def read_library_sizes(path):
    return np.expm1(to_dense(anndata.read_h5ad(path).X)).sum(axis=1)


@pytest.mark.slow
def test_baseline_linear_accepts_any_time_unit_and_preserves_library_sizes(run_cli, heart_embryo):
    save(heart_embryo.sample(700, 8.5), Path("early.h5ad"))
    vecheck.baseline("linear", {8.5: "early.h5ad", 9.5: "reference.h5ad"}, "days.h5ad", "contract.toml", to=11.5)
    run_cli("baseline linear 510=early.h5ad 570=reference.h5ad --to 690 -o minutes.h5ad -c contract.toml")
    assert read_library_sizes("minutes.h5ad") == pytest.approx(10_000, rel=1e-4)
    np.testing.assert_allclose(*(anndata.read_h5ad(f"{name}.h5ad").to_df() for name in ("days", "minutes")), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("time", ["1,200", "330 min", "nan", "1e999", "E330"])
def test_baseline_linear_rejects_ambiguous_time(time):
    with pytest.raises(vecheck.VecheckError, match="is not a stage"):
        vecheck.baseline("linear", {1: "idle.h5ad", 2: "good.h5ad"}, "out.h5ad", "contract.toml", to=time)


@pytest.mark.slow
@requires_shared_data
def test_baseline_linear_is_valid_on_worm_stages():
    worm = anndata.read_h5ad(SHARED_DATA_DIRECTORY / "real/worm.h5ad")
    stages = {end - 60: worm[worm.obs["stage"].between(end - 120, end - 1)].copy() for end in (330, 450)}
    assert vecheck.baseline("linear", stages, "out.h5ad", write_contract(worm.var_names), to=630).verdict == "valid"
    assert read_library_sizes("out.h5ad") == pytest.approx(10_000, rel=1e-3)


def test_baseline_linear_loads_only_sampled_cells(monkeypatch, heart_embryo):
    row_counts = []

    def record_row_count(source, rows=None):
        dataset = load_dataset(source, rows)
        row_counts.append(len(dataset))
        return dataset

    monkeypatch.setattr("vecheck.pipeline.baselines.load_dataset", record_row_count)
    contract = vecheck.load_contract("contract.toml")
    contract = contract.model_copy(update={"cells": contract.cells.model_copy(update={"min": 1, "max": 100})})
    stages = {8.5: heart_embryo.sample(300, 8.5), 9.5: "reference.h5ad"}
    report = vecheck.baseline("linear", stages, "out.h5ad", contract, to=10.5)
    assert (report.matrix.cells, row_counts) == (100, [100])
