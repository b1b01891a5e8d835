"""Results do not depend on a matrix's storage format or on block sizes."""

import threading

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist, pdist

from vecheck.arrays import standardize_rows
from vecheck.fixtures import Embryo
from vecheck.scoring import distances, linalg, near_duplicates
from vecheck.scoring.dataset import (
    CellDataset,
    compute_detection_rates,
    compute_pseudobulk,
    extract_dense_submatrix,
    memoize_per_dataset,
    slice_columns,
)
from vecheck.scoring.differential_expression import compute_mann_whitney_p_values
from vecheck.scoring.gene_pairs import compute_mean_root_differences
from vecheck.scoring.metrics.distribution import compute_energy_distance
from vecheck.scoring.metrics.summaries import compute_gene_variances
from vecheck.scoring.pca import fit_pca
from vecheck.scoring.registry import METRIC_REGISTRY, MetricInput, UndefinedMetricError, evaluate_metrics
from vecheck.threads import map_in_parallel

pytestmark = pytest.mark.threaded


def make_matrix(cell_count, gene_count, seed=0, max_density=0.5):
    rng = np.random.default_rng(seed)
    shape = (cell_count, gene_count)
    return (rng.random(shape) * (rng.random(shape) < np.linspace(0, max_density, gene_count))).astype("f4")


@pytest.fixture
def sparse_storage(monkeypatch):
    monkeypatch.setattr("vecheck.scoring.dataset.MAX_ALWAYS_DENSE_SIZE", 0)


@pytest.mark.parametrize("to_format", [np.asarray, sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("values_over_limit", [0, 1])
@pytest.mark.parametrize("max_density", [0.05, 0.5])
def test_partitioned_matrix_products_match_numpy(monkeypatch, to_format, values_over_limit, max_density):
    x = make_matrix(60, 41, max_density=max_density)
    monkeypatch.setattr(linalg, "_MAX_COPIED_VALUES", np.count_nonzero(x) - values_over_limit)
    gene_vectors, cell_vectors = (np.random.default_rng(1).random((length, 5), "f4") for length in (41, 60))
    with linalg.partition_matrix(to_format(x)) as matrix:
        assert matrix.multiply_vectors(gene_vectors) == pytest.approx(x @ gene_vectors, rel=1e-5)
        assert matrix.multiply_transposed(cell_vectors) == pytest.approx(x.T @ cell_vectors, rel=1e-5)


@pytest.mark.parametrize(
    ("nonzero_count", "values_over_limit", "is_dense"), [(20, 0, False), (21, 0, True), (21, 1, False)]
)
def test_partition_columns_densifies_only_frequent_genes_of_small_matrix(
    monkeypatch, nonzero_count, values_over_limit, is_dense
):
    monkeypatch.setattr(linalg, "_MAX_COPIED_VALUES", nonzero_count - values_over_limit)
    partitions = linalg._partition_columns(sparse.csr_array((np.arange(100) < nonzero_count)[:, None].astype("f4")))
    assert [isinstance(columns, np.ndarray) for _, columns in partitions if columns.shape[1]] == [is_dense]


def test_slice_columns_returns_view():
    x = make_matrix(60, 400)
    csc = sparse.csc_array(x)
    view = slice_columns(csc, slice(300, 310))
    assert np.array_equal(view.toarray(), x[:, 300:310])
    assert all(np.shares_memory(matrix.data, csc.data) for matrix in (view, view.T))
    assert slice_columns(csc, slice(0, 1)).nnz == 0


@pytest.mark.usefixtures("sparse_storage")
def test_dataset_statistics_are_identical_after_csr_conversion():
    def compute_statistics(convert_to_csr):
        first, second = (CellDataset(sparse.csc_array(make_matrix(120, 700, seed))) for seed in (0, 1))
        if convert_to_csr:
            assert (first.x.format, second.x.format) == ("csr", "csr")
        results = [
            compute_pseudobulk(first),
            compute_mann_whitney_p_values(first, second, np.arange(0, 700, 3)),
            fit_pca(first).axes,
        ]
        assert first.values.format == ("csr" if convert_to_csr else "csc")
        return results

    assert all(map(np.array_equal, compute_statistics(False), compute_statistics(True), strict=True))


@pytest.mark.usefixtures("sparse_storage")
@pytest.mark.parametrize("sample_size", [120, 60, 59])
def test_csc_dataset_statistics_match_numpy_without_conversion(monkeypatch, sample_size):
    monkeypatch.setattr("vecheck.scoring.metrics.summaries.VALUES_PER_PARALLEL_BLOCK", 5000)
    x = make_matrix(120, 700)
    cells = CellDataset(sparse.csc_array(x))
    rng = np.random.default_rng(0)
    rows = rng.permutation(120)[:sample_size]
    pairs = rng.integers(0, 700, (2, 1200))
    pca = fit_pca(cells)
    roots = np.sqrt(np.abs(x[rows][:, pairs[0]] - x[rows][:, pairs[1]]))
    assert pca.project_rows(cells.values, rows) == pytest.approx((x[rows] - pca.mean) @ pca.axes, abs=1e-5)
    assert compute_mean_root_differences(cells.values, rows, pairs) == pytest.approx(roots.mean(axis=0), abs=1e-6)
    assert compute_gene_variances(cells) == pytest.approx(x.var(axis=0, dtype="f8"))
    assert np.array_equal(compute_detection_rates(cells), (x != 0).mean(axis=0))
    assert np.array_equal(extract_dense_submatrix(cells.values, rows, pairs[0]), x[rows][:, pairs[0]])
    assert cells.values.format == "csc"


@pytest.mark.usefixtures("sparse_storage")
def test_fit_pca_rejects_target_only_if_all_rows_are_identical():
    x = np.tile(make_matrix(1, 700), (600, 1))
    with pytest.raises(UndefinedMetricError, match="alike"):
        fit_pca(CellDataset(sparse.csc_array(x)))
    x[-1, 0] = 5
    assert abs(fit_pca(CellDataset(sparse.csc_array(x))).axes[0, 0]) == pytest.approx(1, abs=1e-3)


@pytest.mark.usefixtures("sparse_storage")
@pytest.mark.parametrize("max_densities", [(0.02, 0.02), (0.2, 0.3), (1, 0.2), (1, 1)])
def test_energy_distance_matches_scipy_for_any_split_of_rare_genes(monkeypatch, max_densities):
    monkeypatch.setattr(distances, "_VALUES_PER_DENSE_BLOCK", 20_000)
    monkeypatch.setattr(distances, "_PAIRS_PER_PARTITION", 3000)
    prediction = 2 * make_matrix(40, 2000, 0, max_densities[0])
    target = make_matrix(250, 2000, 1, max_densities[1])
    expected = 2 * cdist(prediction, target).mean() - pdist(prediction).mean() - pdist(target).mean()
    inputs = MetricInput(CellDataset(prediction), CellDataset(target), CellDataset(target))
    assert compute_energy_distance(inputs) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("rows_per_block", [1, 48, 65, 200])
def test_map_squared_distances_visits_each_pair_once(monkeypatch, rows_per_block):
    monkeypatch.setattr(distances, "_ROWS_PER_BLOCK", rows_per_block)
    points, other_points = (np.random.default_rng(length).normal(size=(length, 4)) for length in (130, 50))
    for arguments, expected in (((points,), pdist(points)), ((points, other_points), cdist(points, other_points))):
        actual = np.concatenate(distances.map_squared_distances(np.sqrt, *arguments))
        np.testing.assert_allclose(np.sort(actual), np.sort(expected, axis=None))


def test_evaluate_metrics_is_independent_of_thread_count(monkeypatch):
    def evaluate_all_metrics(cpu_count):
        monkeypatch.setattr("vecheck.threads.get_available_cpu_count", lambda: cpu_count)
        stages = (Embryo(60).sample(120, day) for day in (10.3, 10.5, 9.5))
        inputs = MetricInput(*(CellDataset(stage.X, stage.obsm["spatial_3D"]) for stage in stages))
        values, reasons = evaluate_metrics(inputs, metric_names)
        return list(values.items()), reasons

    metric_names = [name for name, metric in METRIC_REGISTRY.items() if metric.veckit_tasks]
    values, reasons = evaluate_all_metrics(4)
    assert (values, reasons) == evaluate_all_metrics(1)
    assert [name for name, _ in values] == metric_names
    assert list(reasons) == ["composition_JSD", "severity_slope", "severity_ratio"]


def test_memoize_per_dataset_computes_once_for_concurrent_callers():
    barrier = threading.Barrier(3, timeout=30)
    cells = CellDataset(make_matrix(3, 3))

    @memoize_per_dataset
    def create_result(_):
        threading.Event().wait(0.02)
        return object()

    def get_result(_):
        barrier.wait()
        return create_result(cells)

    assert len(set(map_in_parallel(get_result, range(3), 3))) == 1


@pytest.mark.parametrize(("reference_count", "block_size"), [(50, 1), (50, 7), (50, 50), (50, 51), (3, 2)])
def test_top_correlations_are_independent_of_block_size(monkeypatch, reference_count, block_size):
    monkeypatch.setattr(near_duplicates, "_CORRELATIONS_PER_BLOCK", 10 * block_size)
    rows, reference_rows = (
        standardize_rows(make_matrix(row_count, 60, row_count)) for row_count in (10, reference_count)
    )
    expected = np.sort(np.corrcoef(rows, reference_rows)[:10, 10:], axis=1)[:, -8:]
    assert near_duplicates.compute_top_correlations(rows, reference_rows, 8) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("to_storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("max_density", [0, 0.1, 0.5, 9])
@pytest.mark.parametrize(("sample_size", "block_size"), [(30, 375), (800, 375), (64, 40), (70, 5)])
def test_compute_mean_root_differences_matches_numpy_at_any_density(
    monkeypatch, sample_size, block_size, max_density, to_storage
):
    monkeypatch.setattr("vecheck.scoring.gene_pairs._MAX_TRANSPOSED_ROWS", block_size)
    x = make_matrix(900, 60, max_density=max_density)
    rng = np.random.default_rng(0)
    rows = rng.permutation(900)[:sample_size]
    pairs = rng.integers(0, 60, (2, 500))
    expected = np.sqrt(np.abs(x[rows][:, pairs[0]] - x[rows][:, pairs[1]])).mean(axis=0, dtype="f8")
    assert compute_mean_root_differences(to_storage(x), rows, pairs) == pytest.approx(expected, abs=1e-6)


@pytest.mark.usefixtures("sparse_storage")
def test_light_metrics_keep_layout_and_match_serial_values():
    def create_inputs():
        matrices = [make_matrix(60, 1100, seed) * (1 + seed) for seed in range(3)]
        matrices[1][1] = matrices[1][0]  # equal first rows make the PCA compare all rows
        return MetricInput(*(CellDataset(sparse.csc_array(x)) for x in matrices))

    names = [name for name, metric in METRIC_REGISTRY.items() if metric.is_light]
    inputs = create_inputs()
    values = evaluate_metrics(inputs, names).values
    assert [cells.values.format for cells in inputs[:3]] == ["csc"] * 3
    assert values == {name: evaluate_metrics(create_inputs(), [name]).values[name] for name in names}
