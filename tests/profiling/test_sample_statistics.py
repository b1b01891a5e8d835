"""The statistics of a stage comparison, against their definitions on the cells themselves."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from vecheck.profiling.correlations import ExpressionSample, compute_coexpression
from vecheck.profiling.stage_comparison.cell_model import fit_cell_model, measure_cells
from vecheck.profiling.stage_comparison.gene_model import GeneModel, measure_genes
from vecheck.profiling.stage_comparison.geometry import compute_morans_i


def make_rows(cell_count, gene_count):
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(size=(cell_count, 3)) @ rng.normal(0, 0.4, (3, gene_count)))
    return np.log1p(rng.poisson(rates)).astype(np.float32)


def make_gene_model(gene_count):
    return GeneModel(*np.random.default_rng(1).normal(0, 0.3, (2, gene_count, 4)).astype(np.float32))


def standardize(values):
    centered = values - values.mean(axis=0, dtype=np.float64)
    return centered / np.linalg.norm(centered, axis=0)


def correlate_with_other_genes(standardized, loadings):
    weights = loadings / np.maximum(np.linalg.norm(loadings, axis=0), 1) ** 0.75
    coefficients = weights @ weights.T
    np.fill_diagonal(coefficients, 0)
    return (standardized * standardize(standardized @ coefficients)).sum(axis=0)


def test_measure_genes_equals_leave_one_out_predictions():
    rows, model = make_rows(200, 40), make_gene_model(40)
    standardized, depths = standardize(rows), standardize(rows.sum(axis=1, keepdims=True))
    residuals = standardize(standardized - depths * (depths.T @ standardized))
    scores = residuals @ model.residual_loadings
    factor_correlations = (residuals.T @ scores - model.residual_loadings) / np.linalg.norm(scores, axis=0)
    measured = measure_genes(ExpressionSample(rows), model)
    assert measured.couplings == pytest.approx(correlate_with_other_genes(standardized, model.loadings), abs=1e-5)
    assert measured.agreements == pytest.approx(
        correlate_with_other_genes(residuals, model.residual_loadings), abs=1e-5
    )
    assert measured.factor_correlations == pytest.approx(factor_correlations, abs=1e-5)


def test_measure_genes_returns_zero_for_constant_gene():
    rows = make_rows(200, 40)
    rows[:, 7] = 1.3
    assert not any(values[7].any() for values in measure_genes(ExpressionSample(rows), make_gene_model(40)))


def test_measure_genes_returns_zero_agreements_if_depth_explains_every_gene():
    rows = np.outer(np.linspace(0.5, 2, 1000), np.linspace(0.1, 3, 40)).astype(np.float32)
    measured = measure_genes(ExpressionSample(rows), make_gene_model(40))
    assert not measured.agreements.any()
    assert not measured.factor_correlations.any()


@pytest.mark.parametrize("shape", [(100, 30), (40, 70), (40, 200)])
def test_compute_coexpression_omits_rare_and_constant_genes(shape):
    rows = make_rows(*shape)
    rows[4:, 0] = 0
    rows[:, 1] = 2
    correlations = np.corrcoef(rows[:, 2:].T)
    expected = np.mean(correlations[np.triu_indices_from(correlations, 1)] ** 2) - 1 / (len(rows) - 1)
    assert compute_coexpression(ExpressionSample(rows)).excess_squared_correlation == pytest.approx(expected, rel=1e-4)


def test_measure_cells_scores_longest_zero_run():
    rows = make_rows(60, 80)
    rows[0, :30] = rows[1, 50:] = rows[2, 20:60] = rows[3] = rows[-1] = 0
    rows[4] = 1
    scores = measure_cells(ExpressionSample(rows), np.ones(60), fit_cell_model(rows, rows[:, :5])).zero_run_scores
    weights = np.count_nonzero(rows, axis=0) / np.count_nonzero(rows)
    for row, score in zip(rows, scores, strict=True):
        detections = np.flatnonzero(row)
        gap = max(run.sum() for run in np.split(weights * (row == 0), detections))
        count = len(detections)
        expected = -count * np.log1p(-gap) - np.log(count) if count else np.nan
        assert score == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_compute_morans_i_selects_first_of_equidistant_neighbors():
    rng = np.random.default_rng(0)
    grid = rng.permutation(np.indices((5, 5, 5)).reshape(3, -1).T).astype(np.float32)  # its distances are exact
    projections = rng.normal(size=(len(grid), 4)).astype(np.float32)
    neighbors = np.argsort(cdist(grid, grid), axis=1, kind="stable")[:, 1:9]
    centered = projections - projections.mean(axis=0)
    expected = (centered * centered[neighbors].mean(axis=1)).sum() / (centered**2).sum()
    assert compute_morans_i(projections, grid) == pytest.approx(expected, abs=1e-6)
