"""Input validation, invariances, and the task page's metrics against independent implementations."""

import sys
from pathlib import Path

import anndata
import numpy as np
import pytest
from scipy import linalg, stats
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA

import vecheck
from tests.support import run_subprocess, write_contract
from vecheck.fixtures import save

pytestmark = pytest.mark.usefixtures("heart_embryo")
GROUND_TRUTH_OPTIONS = "--target target.h5ad --reference reference.h5ad -c contract.toml"


def compute_metrics(file="good.h5ad", **options):
    return vecheck.metrics(file, "target.h5ad", "reference.h5ad", "contract.toml", **options)


def read_adata(name):
    return anndata.read_h5ad(f"{name}.h5ad")


@pytest.mark.slow
def test_metrics_command_does_not_import_score_models():
    code = (
        "import sys; from vecheck.cli import main;"
        f"status = main('metrics good.h5ad {GROUND_TRUTH_OPTIONS}'.split());"
        "print(status, 'vecheck.schemas.scores' in sys.modules, file=sys.stderr)"
    )
    assert run_subprocess(sys.executable, "-c", code).stderr == "0 False\n"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["metrics", "score"])
def test_invalid_prediction_is_reported_without_scoring_imports(command):
    save(read_adata("good")[:, ::-1], Path("bad.h5ad"))
    code = (
        "import sys; from vecheck.cli import main;"
        f"status = main('{command} bad.h5ad {GROUND_TRUTH_OPTIONS} --format json'.split());"
        "print([name for name in sys.modules if name.startswith(('vecheck.scoring', 'scipy', 'sklearn'))],"
        " file=sys.stderr);"
        "sys.exit(status)"
    )
    result = run_subprocess(sys.executable, "-c", code)
    assert (result.exit_status, result.stderr, result.json["files"][0]["findings"][0]["code"]) == (
        1,
        "[]\n",
        "genes-order",
    )
    assert result.json["files"][0].get("total") is None


@pytest.mark.slow
def test_metrics_on_small_panel_does_not_import_scipy():
    write_contract(list(read_adata("good").var_names), "T3:gata4", name="T3")
    command_line = "metrics good.h5ad --target target.h5ad --reference reference.h5ad -c T3.toml"
    result = run_subprocess(sys.executable, "-X", "importtime", "-m", "vecheck", *command_line.split())
    assert ("severity_slope" in result.stdout, "numpy" in result.stderr, "scipy" in result.stderr) == (
        True,
        True,
        False,
    )


@pytest.mark.slow
@pytest.mark.parametrize("has_ties", [False, True])
def test_metrics_imports_deferred_scipy_modules_only_for_tied_positions(has_ties):
    adata = read_adata("good")
    if has_ties:
        adata.obsm["spatial_3D"] = (adata.obsm["spatial_3D"] / 60).round()
    save(adata, Path("prediction.h5ad"))
    command_line = f"metrics prediction.h5ad {GROUND_TRUTH_OPTIONS} --format json"
    result = run_subprocess(sys.executable, "-X", "importtime", "-m", "vecheck", *command_line.split())
    assert ("scipy.special" in result.stderr) == has_ties
    expected = vecheck.metrics("prediction.h5ad", "target.h5ad", "reference.h5ad", "contract.toml")
    assert result.json["metrics"]["neighborhood_mmd"] == expected.metrics["neighborhood_mmd"]


def test_metrics_scores_suspect_prediction_with_warning(run_cli):
    adata = read_adata("good")
    adata.X /= np.float32(np.log(2))
    save(adata, Path("log2.h5ad"))
    result = run_cli(f"metrics log2.h5ad {GROUND_TRUTH_OPTIONS}")
    assert (result.exit_status, "scale-log-base" in result.stdout, "neighborhood_mmd" in result.stdout) == (
        3,
        True,
        True,
    )


def test_metrics_requires_reference_and_accepts_wt_alias(run_cli):
    assert run_cli("metrics good.h5ad --target target.h5ad -c contract.toml").exit_status == 2
    assert (
        run_cli(f"metrics good.h5ad {GROUND_TRUTH_OPTIONS.replace('--reference', '--wt')} --format json").json[
            "metrics"
        ]
        == compute_metrics().metrics
    )


@pytest.mark.slow
@pytest.mark.parametrize("stays_sparse", [False, True])
@pytest.mark.parametrize("layout", ["csr", "csc", "dense+gzip"])
def test_metrics_selects_and_orders_target_genes(monkeypatch, layout, stays_sparse):
    expected = compute_metrics().metrics
    target = read_adata("target")
    for module in ("scoring.dataset", "h5ad.copies"):
        monkeypatch.setattr(f"vecheck.{module}.MAX_ALWAYS_DENSE_SIZE", 0 if stays_sparse else 10**9)
    extended_target = anndata.AnnData(
        np.hstack([target.X.toarray(), np.zeros((900, 80), "f4")]), target.obs, obsm=dict(target.obsm)
    )
    extended_target.var_names = [*target.var_names, *(f"Other{index}" for index in range(80))]
    save(extended_target[:, ::-1], Path("target.h5ad"), layout)
    assert compute_metrics().metrics == pytest.approx(expected, abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda adata: adata[:, 1:], "lacks 1 gene"),
        (lambda adata: anndata.AnnData(-adata.X, var=adata.var), "negative"),
        (lambda adata: adata[:0], "no cells"),
    ],
)
def test_metrics_rejects_unusable_target(run_cli, corrupt, expected_message):
    save(corrupt(read_adata("target")), Path("target.h5ad"))
    result = run_cli(f"metrics good.h5ad {GROUND_TRUTH_OPTIONS}")
    assert (result.exit_status, result.stdout, expected_message in result.stderr) == (2, "", True)


def test_metrics_exempts_stages_from_submission_limits(heart_embryo):
    Path("contract.toml").write_text(write_contract(heart_embryo.genes, "T1").read_text().replace("100000", "400"))
    target = read_adata("target")
    target.obs.pop("cell_type")
    save(target, Path("target.h5ad"))
    assert compute_metrics().metrics["de_score"] > 0.5


def test_metrics_converts_numpy_seed_to_int():
    assert type(compute_metrics(seed=np.int64(3)).seed) is int


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_metrics_are_invariant_to_rotation_translation_and_layout(seed):
    adata = read_adata("good")
    adata.obsm["spatial_3D"] = Rotation.random(rng=seed).apply(adata.obsm["spatial_3D"]) + 300
    transformed = compute_metrics(save(adata, Path("transformed.h5ad"), ("csc", "dense")[seed % 2]), all=True)
    assert transformed.metrics == pytest.approx(compute_metrics(all=True).metrics, abs=1.1e-4)


def test_task_page_metrics_match_reference_implementations(heart_embryo):
    save(heart_embryo.sample(480, 10.5), Path("target.h5ad"))  # small enough for an exact PCA
    result = compute_metrics(task_page=True, seed=3)
    predicted, observed, reference = (
        read_adata(name).to_df().to_numpy(float) for name in ("good", "target", "reference")
    )
    pca = PCA(30).fit(observed)
    (mean, cov), (true_mean, true_cov) = (
        (scores.mean(axis=0), np.cov(scores.T)) for scores in map(pca.transform, (predicted, observed))
    )
    directions = np.random.default_rng(3).normal(size=(120, 100))

    def find_differential_genes(cells):
        significant = stats.false_discovery_control(stats.mannwhitneyu(cells, reference).pvalue) <= 0.05
        shift = cells.mean(axis=0) - reference.mean(axis=0)
        return {(gene, shift[gene] > 0) for gene in np.flatnonzero(significant & (np.abs(shift) >= 0.25))}

    expected = {
        "pseudobulk_pearson": stats.pearsonr(predicted.mean(axis=0), observed.mean(axis=0))[0],
        "pseudobulk_mse": np.mean((predicted.mean(axis=0) - observed.mean(axis=0)) ** 2),
        "pseudobulk_mae": np.mean(np.abs(predicted.mean(axis=0) - observed.mean(axis=0))),
        "expression_sliced_wasserstein": np.mean(
            [
                stats.wasserstein_distance(predicted @ direction, observed @ direction) / linalg.norm(direction)
                for direction in directions.T
            ]
        ),
        "frechet_distance": linalg.norm(mean - true_mean) ** 2
        + np.trace(cov + true_cov - 2 * linalg.sqrtm(cov @ true_cov).real),
        "deg_jaccard": len(find_differential_genes(predicted) & find_differential_genes(observed))
        / len(find_differential_genes(predicted) | find_differential_genes(observed)),
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    blood_means = [
        adata[adata.obs["cell_type"] == "Blood"].to_df().mean() for adata in map(read_adata, ("good", "target"))
    ]
    assert result.by_cell_type[0].pseudobulk_pearson == pytest.approx(stats.pearsonr(*blood_means)[0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["embryos", "cells"])
def test_metrics_interval_width_matches_scipy_bootstrap(unit):
    target = read_adata("target")
    predicted_means = read_adata("idle").to_df().mean()
    groups = [rows.sum().to_numpy() for _, rows in target.to_df().groupby(target.obs["embryo"], observed=True)]
    units = np.array(groups) if unit == "embryos" else target.X.toarray()
    if unit == "cells":
        del target.obs["embryo"]
        save(target, Path("target.h5ad"))
    low, high = stats.bootstrap(
        [np.arange(len(units))],
        lambda rows: np.corrcoef(units[rows].sum(axis=0), predicted_means)[0, 1],
        n_resamples=999,
        method="percentile",
        rng=0,
    ).confidence_interval
    result = compute_metrics("idle.h5ad", task_page=True)
    interval = [result.metrics[f"pseudobulk_pearson{suffix}"] for suffix in ("_low", "", "_high")]
    assert interval == sorted(interval)
    assert interval[2] - interval[0] == pytest.approx(high - low, rel=0.3)
    assert f"across the target's {unit}" in result.notes[0]


@pytest.mark.parametrize(
    ("layout", "stays_sparse"), [("csc", False), ("dense+gzip", False), ("csr", True), ("csc", True)]
)
def test_metrics_loads_files_in_validation_pass(monkeypatch, layout, stays_sparse):
    for module in ("scoring.dataset", "h5ad.copies"):
        monkeypatch.setattr(f"vecheck.{module}.MAX_ALWAYS_DENSE_SIZE", 0 if stays_sparse else 10**9)
    adata = read_adata("good")
    adata.X.data[::50] = 0  # stored zeros
    save(adata, Path("prediction.h5ad"), layout)
    for stage in ("target", "reference"):
        save(read_adata(stage), Path(f"{stage}.h5ad"), layout)
    with monkeypatch.context() as patch:
        patch.setattr("vecheck.profiling.expression.create_matrix_copy", lambda _: None)
        expected = compute_metrics("prediction.h5ad").metrics
    monkeypatch.delattr("vecheck.pipeline.validate.open_x_matrix")
    assert compute_metrics("prediction.h5ad").metrics == expected


def test_metrics_sums_duplicate_entries_of_large_sparse_file(monkeypatch):
    for module in ("scoring.dataset", "h5ad.copies"):
        monkeypatch.setattr(f"vecheck.{module}.MAX_ALWAYS_DENSE_SIZE", 0)
    adata = read_adata("good")
    x = adata.X.tocsr()
    adata.X = type(x)((np.repeat(x.data / 2, 2), np.repeat(x.indices, 2), 2 * x.indptr), x.shape)
    adata.write_h5ad("duplicates.h5ad")
    assert compute_metrics("duplicates.h5ad").metrics == compute_metrics().metrics
