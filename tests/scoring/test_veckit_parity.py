"""With the same seed, each metric equals veckit's to within one unit in its last decimal, or 0.1%."""

import math
import warnings
from pathlib import Path

import anndata
import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.decomposition import PCA

import vecheck
from tests.oracle import score_with_veckit
from tests.support import SHARED_DATA_DIRECTORY, requires_shared_data, write_contract
from vecheck.fixtures import Embryo, save
from vecheck.scoring.dataset import CellDataset
from vecheck.scoring.linalg import compute_wasserstein_distance
from vecheck.scoring.pca import fit_pca
from vecheck.scoring.registry import METRIC_REGISTRY

pytestmark = pytest.mark.threaded
BOARDS = {"T1": "T1:val", "T2": "T2:heart:val_extrap", "T3": "T3:gata4"}


def assert_matches_veckit(task, prediction, target, reference, layouts="csr", seed=0, ignored_metrics=()):
    """Return vecheck's metric values. `layouts` is one layout for all three files, or one for each."""
    inputs = zip((prediction, target, reference), layouts.split() * 3, strict=False)
    paths = [save(adata, Path(f"{index}.h5ad"), layout) for index, (adata, layout) in enumerate(inputs)]
    result = vecheck.metrics(*paths, write_contract(target.var_names, BOARDS[task]), all=True, seed=seed)
    expected = {}
    for name, value in score_with_veckit(task, *paths, seed).items():
        tolerance = 0.002 if name == "composition_JSD" else 1.001 * 10 ** -METRIC_REGISTRY[name].decimals
        expected[name] = None if value is None or math.isnan(value) else pytest.approx(value, rel=1e-3, abs=tolerance)
    assert result.metrics == expected | {name: result.metrics[name] for name in ignored_metrics}
    assert set(result.undefined) == {name for name, value in result.metrics.items() if value is None}
    return result.metrics


def sample_stages(gene_count, cell_counts, seed=0):
    """Return a prediction, a target and a reference."""
    embryo = Embryo(gene_count, density=0.25, seed=seed)
    return [embryo.sample(cell_count, day) for cell_count, day in zip(cell_counts, (10.2, 10.5, 9.5), strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "seed"), [("csr", 0), ("csc", 1), ("dense", 2), ("dense+gzip", 7)])
@pytest.mark.parametrize("task", BOARDS)
def test_metrics_match_across_tasks_layouts_and_seeds(task, layout, seed):
    assert_matches_veckit(task, *sample_stages(150, (330, 270, 200), seed), layout, seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gene_count", "cell_counts"),
    [
        (60, (1499, 599, 100)),  # randomized solver, one cell below the covariance solver's threshold
        (60, (1501, 600, 100)),
        (40, (1999, 2001, 100)),
        (40, (4001, 1501, 100)),
        (500, (100, 500, 100)),  # the largest full SVD
        (500, (100, 501, 100)),
        (501, (100, 300, 100)),  # four power iterations
        (501, (100, 301, 100)),  # seven power iterations
        (600, (60, 37, 100)),  # full SVD, because there are few cells
        (600, (60, 38, 100)),
        (20, (100, 100, 9)),  # fewer genes than components; too few cells for the Mann-Whitney test
    ],
)
def test_metrics_match_around_size_thresholds(gene_count, cell_counts):
    # The neighbourhood means of 38 cells have rank below 30; scikit-learn fills the other axes from rounding noise.
    assert_matches_veckit("T2" if cell_counts[1] > 38 else "T1", *sample_stages(gene_count, cell_counts))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["csr", "csc", "dense+gzip"])
def test_metrics_match_with_sparse_storage(monkeypatch, layout):
    for module in ("scoring.dataset", "h5ad.copies"):
        monkeypatch.setattr(f"vecheck.{module}.MAX_ALWAYS_DENSE_SIZE", 0)
    monkeypatch.setattr("vecheck.scoring.differential_expression._MAX_VALUES_PER_COPY", 50_000)
    assert_matches_veckit("T2", *sample_stages(3000, (200, 220, 180)), layout)


@pytest.mark.slow
@pytest.mark.parametrize("is_stored_sparse", [False, True])
@pytest.mark.parametrize("layouts", ["dense csc csc", "csc csr dense", "csr dense csc", "csc csc csc"])
def test_metrics_match_rounding_of_mixed_layouts(monkeypatch, layouts, is_stored_sparse):
    for module in ("scoring.dataset", "h5ad.copies"):
        monkeypatch.setattr(f"vecheck.{module}.MAX_ALWAYS_DENSE_SIZE", 0 if is_stored_sparse else 10**9)
    _, target, reference = sample_stages(150, (1, 400, 700))
    prediction = anndata.AnnData(reference.X.toarray(), reference.obs, reference.var)
    prediction.X[:, :10] += 0.5  # the shift of all other genes is only rounding error
    assert_matches_veckit("T1", prediction, target, reference, layouts)


@pytest.mark.slow
def test_metrics_match_without_predicted_change():
    _, target, reference = sample_stages(100, (1, 200, 200))
    values = assert_matches_veckit("T3", reference, target, reference)
    assert (values["de_score"], values["de_direction"], values["severity_slope"]) == (0, 0, round(math.log(0.001), 4))


@pytest.mark.slow
def test_metrics_match_without_true_change():
    prediction, target, _ = sample_stages(100, (200, 200, 1))
    assert assert_matches_veckit("T3", prediction, target, target)["de_score"] is None


@pytest.mark.slow
def test_metrics_match_for_perfect_prediction():
    _, target, reference = sample_stages(100, (1, 200, 200))
    assert assert_matches_veckit("T2", target, target, reference)["de_direction"] == 1


@pytest.mark.slow
def test_metrics_match_for_single_repeated_cell():
    prediction, target, reference = sample_stages(100, (200, 200, 200))
    repeated = prediction[np.zeros(200, int)]
    # Moran's I of a constant is 0/0, so veckit's value is rounding noise.
    values = assert_matches_veckit("T2", repeated, target, reference, ignored_metrics=["morans_I_agreement"])
    assert values["scale_log_ratio"] is None


@pytest.mark.slow
def test_metrics_match_with_duplicate_cells_and_tied_coordinates():
    prediction, target, reference = sample_stages(100, (300, 300, 200))
    target.obsm["spatial_3D"] = (target.obsm["spatial_3D"] / 60).round()
    rows = np.random.default_rng(0).integers(0, 300, 400)
    assert_matches_veckit("T2", prediction[rows], target[rows], reference)


def test_metrics_are_undefined_where_veckit_crashes():
    prediction, target, reference = sample_stages(100, (1, 12, 50))
    del target.obs["celltype"], target.obs["cell_type"]
    paths = [save(adata, Path(f"{index}.h5ad")) for index, adata in enumerate((prediction, target, reference))]
    result = vecheck.metrics(*paths, write_contract(target.var_names, BOARDS["T2"]), all=True, task_page=True)
    assert {"mmd_u", "neighborhood_mmd", "energy_distance", "composition_JSD"} <= set(result.undefined)


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("task", ["T1", "T3"])
@pytest.mark.parametrize("name", ["public/moscot_temporal", "derived/miloDE_mouse_embryo_E8.5_log2"])
def test_metrics_match_on_real_data(name, task):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source = anndata.read_h5ad(SHARED_DATA_DIRECTORY / f"corpus/{name}.h5ad")
    x = sparse.csr_matrix(source.X, dtype=np.float32)
    adata = anndata.AnnData(x, var=source.var[[]], obsm={"spatial_3D": PCA(3, random_state=0).fit_transform(x)})
    adata.obs["celltype"] = np.digitize(adata.obsm["spatial_3D"][:, 1], [-1, 1])
    order = np.argsort(adata.obsm["spatial_3D"][:, 0] + np.random.default_rng(0).normal(0, 4, len(adata)))
    reference, prediction, target = (adata[rows] for rows in np.array_split(order, 3))
    assert assert_matches_veckit(task, prediction, target, reference)["de_score"] is not None


@pytest.mark.parametrize(("cell_count", "gene_count"), [(400, 900), (900, 400)])
def test_fit_pca_matches_sklearn_randomized_solver(cell_count, gene_count):
    x = Embryo(gene_count).sample(cell_count).X
    expected_axes = PCA(30, random_state=0).fit(x.toarray()).components_
    assert np.abs((expected_axes * fit_pca(CellDataset(x)).axes.T).sum(axis=1)) == pytest.approx(1, abs=1e-3)


def test_fit_pca_keeps_precision_if_variance_is_small_relative_to_mean():
    x = Embryo(400).sample(900).X.toarray() * np.float32(0.02) + np.float32(2)
    expected_axes = PCA(30, random_state=0).fit(x).components_
    axes = fit_pca(CellDataset(x)).axes
    assert np.abs(axes @ axes.T - expected_axes.T @ expected_axes).max() < 1e-4


@pytest.mark.parametrize("sizes", [(1, 1), (1, 9), (7, 3), (49, 49), (49, 98), (1000, 997)])
def test_compute_wasserstein_distance_matches_scipy(sizes):
    first, second = (np.random.default_rng(size + index).poisson(3, size) * 0.5 for index, size in enumerate(sizes))
    first, second = np.sort(first), np.sort(second)
    assert compute_wasserstein_distance(first, second) == pytest.approx(stats.wasserstein_distance(first, second))
