"""A model of gene correlations: how well the other genes of a cell predict each gene."""

import math
from typing import NamedTuple

import numpy as np

from vecheck.arrays import BoolArray, Float32Array, Float64Array, standardize_columns
from vecheck.profiling.correlations import ExpressionSample

_FACTOR_COUNT = 16
_SUBSPACE_ITERATIONS = 4
_SPLIT_ITERATIONS = 20
_CUT_QUANTILES = np.arange(2, 19) / 20
_MIN_RESIDUAL_VARIANCE = 1e-4  # a hundred times the rounding error of a float32 correlation
_MIN_PREDICTION_VARIANCE = 1e-6
_MIN_PART_SIZE = 10
_MIN_PART_FRACTION = 0.13  # the markers of one cell type can be independent of the other genes


class GeneModel(NamedTuple):
    """Factor loadings of the standardized features, with the shape (features, factors)."""

    loadings: Float32Array  # they include sequencing depth, which all genes of a measured cell share
    residual_loadings: Float32Array  # after regressing out depth, so that they identify a gene


class GeneMeasurements(NamedTuple):
    """The correlation of each feature with its leave-one-out prediction by a `GeneModel`."""

    couplings: Float64Array  # by `loadings`; 0 if the column belongs to other cells
    agreements: Float64Array  # by `residual_loadings`; also 0 if the column belongs to another gene
    factor_correlations: Float32Array  # (features, factors): with the scores of each residual factor


class GeneDependence(NamedTuple):
    """Squared gene correlations in excess of chance. Development changes the pairs, but does not remove them."""

    connectivities: Float64Array  # each feature's mean over all other features
    is_minor_part: BoolArray  # of the tested bipartition whose parts depend least on each other
    between_ratio: float  # an upper confidence bound on the mean between the parts over the mean within them


def fit_gene_model(sample: ExpressionSample) -> tuple[GeneModel, GeneMeasurements]:
    """Fit the model to `sample`, and measure its cells by two-fold cross-validation."""
    even, odd = (ExpressionSample(sample.rows[start::2]) for start in (0, 1))
    folds = (measure_genes(even, _fit_loadings(odd)), measure_genes(odd, _fit_loadings(even)))
    couplings, agreements = np.mean([(fold.couplings, fold.agreements) for fold in folds], axis=0)
    model = _fit_loadings(sample)
    factor_correlations = _correlate_with_factors(_compute_partial_correlations(sample), model.residual_loadings)
    return model, GeneMeasurements(couplings, agreements, factor_correlations)


def measure_genes(sample: ExpressionSample, model: GeneModel) -> GeneMeasurements:
    """Correlate each feature of `sample` with its prediction from the other features."""
    partial_correlations = _compute_partial_correlations(sample)
    return GeneMeasurements(
        _correlate_with_predictions(sample.correlations, model.loadings),
        _correlate_with_predictions(partial_correlations, model.residual_loadings),
        _correlate_with_factors(partial_correlations, model.residual_loadings),
    )


def _standardize_depths(sample: ExpressionSample) -> Float32Array:
    return standardize_columns(sample.rows.sum(axis=1, keepdims=True))


def _compute_partial_correlations(sample: ExpressionSample) -> Float32Array:
    """Return the correlations after a regression on depth. Those of a feature that depth explains entirely are 0."""
    slopes = _standardize_depths(sample).T @ sample.standardized
    covariances: Float32Array = sample.correlations - slopes.T * slopes
    variances = covariances.diagonal()
    scales = np.where(variances > _MIN_RESIDUAL_VARIANCE, variances, np.inf) ** -0.5
    covariances *= scales
    covariances *= scales[:, None]
    return covariances


def _fit_loadings(sample: ExpressionSample) -> GeneModel:
    standardized, depths = sample.standardized, _standardize_depths(sample)
    residuals = standardize_columns(standardized - depths * (depths.T @ standardized))
    return GeneModel(_compute_loadings(standardized), _compute_loadings(residuals))


def _compute_loadings(standardized: Float32Array) -> Float32Array:
    """Return the leading principal axes, scaled by the root of their variance above the Marchenko-Pastur edge."""
    cell_count, feature_count = standardized.shape
    basis = standardized[:: max(1, cell_count // (2 * _FACTOR_COUNT))].T
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(standardized.T @ (standardized @ basis))[0]
    scores = standardized @ basis
    variances, rotation = np.linalg.eigh(scores.T @ scores)
    signal_variances = (variances - (1 + math.sqrt(feature_count / cell_count)) ** 2).clip(0)
    loadings: Float32Array = (basis @ rotation * np.sqrt(signal_variances))[:, -_FACTOR_COUNT:].astype(np.float32)
    return loadings


def _correlate_with_predictions(correlations: Float32Array, loadings: Float32Array) -> Float64Array:
    """Feature j is predicted by the sum, over the other features i, of `weights[i] @ weights[j]` times their values."""
    # The weights saturate, so that the first factor does not dominate every prediction.
    weights = loadings.astype(np.float64) / np.maximum(np.linalg.norm(loadings, axis=0), 1) ** 0.75
    factor_covariances = correlations.astype(np.float64) @ weights
    own_weights = np.einsum("ij,ij->i", weights, weights)
    total_covariances = np.einsum("ij,ij->i", factor_covariances, weights)  # with the sum over all features
    total_variances = np.einsum("ij,ij->i", weights @ (weights.T @ factor_covariances), weights)
    covariances: Float64Array = total_covariances - own_weights * correlations.diagonal()
    variances = total_variances - own_weights * (total_covariances + covariances)
    covariances /= np.sqrt(np.where(variances > _MIN_PREDICTION_VARIANCE, variances, np.inf))
    return covariances


def _correlate_with_factors(correlations: Float32Array, loadings: Float32Array) -> Float32Array:
    covariances = correlations @ loadings
    factor_norms = np.sqrt(np.einsum("ij,ij->j", loadings, covariances).clip(0))
    covariances -= loadings * correlations.diagonal()[:, None]
    factor_correlations: Float32Array = covariances / np.maximum(factor_norms, 1e-20)
    return factor_correlations


def measure_gene_dependence(
    sample: ExpressionSample, model: GeneModel, stage_variances: Float32Array
) -> GeneDependence:
    """Measure the correlations of `sample`, and find the two sets of features that depend least.

    The candidates are cuts of the column order, cuts of the order of `stage_variances`, and a spectral bisection.
    """
    correlations, is_variable = sample.correlations, sample.is_variable
    loadings = model.loadings * is_variable[:, None]
    expected = loadings @ loadings.T
    np.fill_diagonal(expected, 0)
    cuts = _CUT_QUANTILES * len(is_variable)
    ranks = (np.arange(len(is_variable)), np.argsort(np.argsort(stage_variances, kind="stable")))
    bisection = _bisect_features(correlations * expected, np.square(expected, out=expected))
    rank_splits: list[BoolArray] = [np.less.outer(rank, cuts) for rank in ranks]
    candidates = np.column_stack([bisection, *rank_splits])
    chance_level = 1 / max(len(sample.rows) - 1, 1)
    return _select_weakest_split(np.square(correlations, out=expected), candidates, is_variable, chance_level)


def _select_weakest_split(
    squares: Float32Array, candidates: BoolArray, is_variable: BoolArray, chance_level: float
) -> GeneDependence:
    """Select the column of `candidates` (features, splits) with the lowest upper bound on between / within."""
    parts = np.stack([candidates, ~candidates]) & is_variable[:, None]  # (2, features, splits)
    products = squares @ parts.astype(np.float32)
    sizes = parts.sum(axis=1)
    within_sums = (products * parts).sum(axis=1, dtype=np.float64)
    within = np.sqrt(((within_sums - sizes) / np.maximum(sizes * (sizes - 1), 1) - chance_level).clip(0).prod(axis=0))
    pair_counts = np.maximum(sizes.prod(axis=0), 1)
    between = (products[0] * parts[1]).sum(axis=0, dtype=np.float64) / pair_counts - chance_level
    standard_errors = np.sqrt(2 * within_sums.prod(axis=0)) * chance_level / pair_counts
    is_testable = (sizes.min(axis=0) >= max(_MIN_PART_SIZE, _MIN_PART_FRACTION * is_variable.sum())) & (within > 0)
    bounds = np.where(is_testable, (between.clip(0) + 2 * standard_errors) / np.maximum(within, 1e-20), np.inf)
    best = int(bounds.argmin())
    connectivities = (squares.sum(axis=1, dtype=np.float64) - 1) / max(int(is_variable.sum()) - 1, 1) - chance_level
    return GeneDependence(
        connectivities=connectivities * is_variable,
        is_minor_part=parts[int(sizes[:, best].argmin()), :, best],
        between_ratio=float(bounds[best]),
    )


def _bisect_features(products: Float32Array, weights: Float32Array) -> BoolArray:
    """Maximize the modularity of the retained correlations: a power iteration, then a refinement of the signs."""
    degrees = np.maximum(weights.sum(axis=1), 1e-12)
    retained_degrees = products.sum(axis=1)
    modularity = products - weights * (retained_degrees.sum() / degrees.sum())
    vector = modularity.sum(axis=1) / degrees
    for _ in range(_SPLIT_ITERATIONS):
        vector = modularity @ vector / degrees + vector / 4  # the shift selects the largest positive eigenvalue
        vector /= max(float(np.abs(vector).max()), 1e-20)
    for _ in range(3):
        vector = modularity @ np.sign(vector)
    is_positive: BoolArray = vector > 0
    return is_positive
