import numpy as np
import pytest
from scipy import sparse, stats

from vecheck.fixtures import Embryo
from vecheck.scoring import differential_expression
from vecheck.scoring.dataset import CellDataset
from vecheck.scoring.differential_expression import compute_mann_whitney_p_values, find_differential_genes


def sample_target_and_reference():
    embryo = Embryo(300, density=0.25, seed=0)
    return [embryo.sample(200, day).X for day in (10.5, 9.5)]


def test_find_differential_genes_ignores_explicit_zeros(monkeypatch):
    monkeypatch.setattr("vecheck.scoring.dataset.MAX_ALWAYS_DENSE_SIZE", 0)
    target, reference = sample_target_and_reference()
    padded = sparse.csr_matrix(np.ones(target.shape, np.float32))
    padded.data[:] = target.toarray().ravel()
    actual, expected = (
        find_differential_genes(CellDataset(x), CellDataset(reference)).gene_indices for x in (padded, target.toarray())
    )
    assert list(actual) == list(expected)
    assert len(actual) > 20
    assert padded.nnz == 60_000


@pytest.mark.slow
def test_find_differential_genes_matches_exhaustive_testing(monkeypatch):
    tested_gene_counts = []

    def count_tested_genes(cells, reference, gene_indices):
        tested_gene_counts[-1] += len(gene_indices)
        return compute_mann_whitney_p_values(cells, reference, gene_indices)

    monkeypatch.setattr(differential_expression, "_INITIAL_GENE_BATCH_SIZE", 10)
    monkeypatch.setattr(differential_expression, "compute_mann_whitney_p_values", count_tested_genes)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        scales = rng.uniform(0.02, 1.2, 300) ** 3
        shifts = rng.normal(0, 0.1, 300) * (rng.random(300) < seed / 40)
        first, second = (np.abs(rng.normal(2 + shift, scales, (200, 300))).astype("f4") for shift in (2 * shifts, 0))
        is_significant = stats.false_discovery_control(stats.mannwhitneyu(first.astype(float), second).pvalue) <= 0.05
        expected = np.flatnonzero(is_significant & (np.abs(first.mean(axis=0) - second.mean(axis=0)) >= 0.25))
        tested_gene_counts.append(0)
        assert sorted(find_differential_genes(CellDataset(first), CellDataset(second)).gene_indices) == list(expected)
    assert min(tested_gene_counts) < 100 < max(tested_gene_counts) == 300


def test_mann_whitney_p_values_match_scipy():
    rng = np.random.default_rng(0)
    first, second = (rng.poisson(rng.random(50) * 2, (cell_count, 50)).astype(np.float32) for cell_count in (40, 60))
    first[:, :2] = second[:, :2] = [0, 3]
    expected = np.nan_to_num(stats.mannwhitneyu(first.astype(float), second.astype(float)).pvalue, nan=1)
    actual = compute_mann_whitney_p_values(CellDataset(first), CellDataset(second), np.arange(50))
    assert actual == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_mann_whitney_p_values_match_scipy_with_explicit_zeros(monkeypatch, layout):
    monkeypatch.setattr("vecheck.scoring.dataset.MAX_ALWAYS_DENSE_SIZE", 0)
    first, second = (x.asformat(layout, copy=True) for x in sample_target_and_reference())
    first.data[::3] = second.data[::4] = 0
    expected = stats.mannwhitneyu(first.toarray().astype(float), second.toarray().astype(float)).pvalue
    cells = CellDataset(first)
    actual = compute_mann_whitney_p_values(cells, CellDataset(second), np.arange(300))
    assert sparse.issparse(cells.x)
    assert actual == pytest.approx(np.nan_to_num(expected, nan=1), rel=1e-9)
