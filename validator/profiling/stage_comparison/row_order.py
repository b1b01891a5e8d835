"""Statistics of the row order. Sorting by type or depth changes neither, but a defect in one batch or shard does."""

import math
from typing import NamedTuple

import numpy as np

from vecheck.arrays import (
    MAX_FLOAT32_EXP_INPUT,
    Float32Array,
    Float64Array,
    compute_fast_expm1,
    compute_quantile,
    standardize_columns,
    take_unchecked,
)
from vecheck.profiling import thresholds
from vecheck.profiling.correlations import ExpressionSample

_MIN_CELL_COUNT = 120
_MAX_SERIAL_GENES = 128
_MIN_SERIAL_GENES = 20
_MIN_DETECTIONS = 10
_MIN_LAG = 5  # closer rows can be samples of one source cell
_MAX_LAG = 12
_SEED_VECTOR_COUNT = 6  # from the stage's components, and as many from the cells
_SUBSPACE_ITERATIONS = 2
_RANGE_FRACTION = 0.2
_RANGE_COUNT = 17
_TYPICAL_RANGE_QUANTILE = 0.6


class UnstructuredRange(NamedTuple):
    """The range of rows whose genes covary least."""

    rows: slice
    covariance_ratio: float  # an upper confidence bound, relative to a typical range; NaN if it is unmeasurable


def compute_serial_correlation(
    sample: ExpressionSample, projections: Float32Array, detected_gene_counts: Float64Array
) -> float:
    """Return the median gene's autocorrelation along the rows, after a regression on cell type and depth.

    Args:
        sample: Distinct cells in file order.
        projections: Their scores on the stage's principal components.
        detected_gene_counts: Their non-zero values over the panel.

    Returns:
        The mean over the lags from `_MIN_LAG` to `_MAX_LAG`, or 0 if the cells or the detected genes are too few.
    """
    rows, detection_counts = sample.rows, sample.nonzero_counts
    genes = np.argsort(-detection_counts, kind="stable")[:_MAX_SERIAL_GENES]
    genes = genes.compress(detection_counts.take(genes) >= _MIN_DETECTIONS)
    if len(rows) < _MIN_CELL_COUNT or len(genes) < _MIN_SERIAL_GENES:
        return 0.0
    covariates = np.column_stack([projections, rows.sum(axis=1), np.log1p(detected_gene_counts)]).astype(np.float32)
    basis = np.linalg.qr(standardize_columns(covariates))[0]
    standardized = take_unchecked(sample.standardized, genes, axis=1)
    residuals = standardize_columns(standardized - basis @ (basis.T @ standardized))
    prefix_sums = np.cumsum(residuals, axis=0)
    lagged_sums = prefix_sums[_MAX_LAG:] - prefix_sums[_MIN_LAG - 1 : _MIN_LAG - 1 - _MAX_LAG]
    products = np.einsum("ij,ij->j", residuals[:-_MAX_LAG], lagged_sums)
    return compute_quantile(products, 0.5) / (_MAX_LAG - _MIN_LAG + 1)


def find_unstructured_range(rows: Float32Array, components: Float32Array) -> UnstructuredRange:
    """Find the range of `rows` (distinct cells, features) whose genes covary least about the mean of all rows.

    A range of one cell type differs from that mean in many genes at once, so it has a high covariance.
    `components` (features, components) are the stage's principal axes.
    """
    unmeasurable = UnstructuredRange(slice(0), math.nan)
    if len(rows) < _MIN_CELL_COUNT:
        return unmeasurable
    covariances = _compute_cell_covariances(rows, components)
    mean = float(covariances.mean())
    length = int(_RANGE_FRACTION * len(rows))
    starts = np.linspace(0, len(rows) - length, _RANGE_COUNT).astype(np.intp)
    ranges = covariances[starts[:, None] + np.arange(length)]
    range_means = ranges.mean(axis=1)
    typical_mean = min(mean, compute_quantile(range_means, _TYPICAL_RANGE_QUANTILE))
    if not typical_mean * math.sqrt(len(rows)) > thresholds.SIGNIFICANCE_Z_SCORE * covariances.std():
        return unmeasurable
    upper_bounds = range_means + 2 * ranges.std(axis=1) / math.sqrt(length)
    start = int(starts[upper_bounds.argmin()])
    return UnstructuredRange(slice(start, start + length), float(upper_bounds.min()) / typical_mean)


def _compute_cell_covariances(rows: Float32Array, components: Float32Array) -> Float64Array:
    """Sum each cell's products of different genes along the principal axes of the other half of the cells.

    On the linear scale, neither sampling noise nor depth changes the expectation of such a product.
    """
    standardized = standardize_columns(compute_fast_expm1(rows.clip(0, MAX_FLOAT32_EXP_INPUT / 4)))
    covariances = np.empty(len(rows))
    for fold in (0, 1):
        training_rows, test_rows = standardized[fold::2], standardized[1 - fold :: 2]
        seed_rows = training_rows[:: len(training_rows) // _SEED_VECTOR_COUNT][:_SEED_VECTOR_COUNT]
        axes = np.hstack([components[:, :_SEED_VECTOR_COUNT], seed_rows.T])
        for _ in range(_SUBSPACE_ITERATIONS):
            scores = training_rows @ axes
            axes = np.linalg.qr(training_rows.T @ scores)[0]
        squared_scores = np.square(test_rows @ axes)
        own_terms = np.square(test_rows) @ np.square(axes).sum(axis=1)
        covariances[1 - fold :: 2] = squared_scores.sum(axis=1) - own_terms
    return covariances
