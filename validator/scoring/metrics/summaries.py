"""Metrics that compare summary statistics of the prediction and the target."""

import math
from collections import Counter

import numpy as np

from vecheck.arrays import Float64Array, make_even_slices
from vecheck.scoring.classifier import LogisticClassifier, fit_logistic_classifier
from vecheck.scoring.dataset import (
    VALUES_PER_PARALLEL_BLOCK,
    CellDataset,
    ExpressionMatrix,
    compute_pseudobulk,
    is_csc,
    is_sparse,
    make_row_slices,
    memoize_per_dataset,
    slice_columns,
)
from vecheck.scoring.library_sizes import compute_library_sizes
from vecheck.scoring.linalg import compute_pearson_correlation, partition_matrix
from vecheck.scoring.registry import SPATIAL_TASKS, MetricInput, UndefinedMetricError, register_metric
from vecheck.threads import map_in_parallel

_MAX_TRAINING_CELL_COUNT = 60_000


def _divide_by_target(value: float, target_value: float, quantity_name: str) -> float:
    if target_value <= 0:
        raise UndefinedMetricError(f"the target's {quantity_name} is 0")
    return value / target_value


def _compute_pseudobulk_errors(inputs: MetricInput) -> Float64Array:
    return compute_pseudobulk(inputs.prediction).astype(np.float64) - compute_pseudobulk(inputs.target)


@register_metric(4, is_on_task_page=True)
def compute_pseudobulk_pearson(inputs: MetricInput) -> float:
    """The correlation between the predicted and the true means of the genes."""
    return compute_pearson_correlation(compute_pseudobulk(inputs.prediction), compute_pseudobulk(inputs.target))


@register_metric(6, (), is_on_task_page=True)
def compute_pseudobulk_mse(inputs: MetricInput) -> float:
    """The mean squared error of the genes' means."""
    return float(np.mean(_compute_pseudobulk_errors(inputs) ** 2))


@register_metric(6, (), is_on_task_page=True)
def compute_pseudobulk_mae(inputs: MetricInput) -> float:
    """The mean absolute error of the genes' means."""
    return float(np.mean(np.abs(_compute_pseudobulk_errors(inputs))))


@register_metric(4)
def compute_pb_rel_err(inputs: MetricInput) -> float:
    """The length of the error in the genes' means, over the length of the true means."""
    error_norm = float(np.linalg.norm(_compute_pseudobulk_errors(inputs)))
    return _divide_by_target(error_norm, float(np.linalg.norm(compute_pseudobulk(inputs.target))), "mean expression")


@memoize_per_dataset
def _compute_median_library_size(cells: CellDataset) -> float:
    return float(np.median(compute_library_sizes(cells.x)))


@register_metric(3)
def compute_library_size_ratio(inputs: MetricInput) -> float:
    """The median library size of a predicted cell over that of a true one."""
    predicted_size = _compute_median_library_size(inputs.prediction)
    return _divide_by_target(predicted_size, _compute_median_library_size(inputs.target), "median total")


def _sum_values_and_squares(block: ExpressionMatrix) -> Float64Array:
    if not is_sparse(block):
        values = block.astype(np.float64)
        return np.array([values.sum(axis=0), np.einsum("ij,ij->j", values, values)])
    values = type(block)((block.data.astype(np.float64), block.indices, block.indptr), block.shape)  # shares indices
    sums = values.sum(axis=0)
    values.data **= 2
    return np.array([sums, values.sum(axis=0)])


@memoize_per_dataset
def compute_gene_variances(cells: CellDataset) -> Float64Array:
    """Return each gene's population variance. A variance within rounding error of 0 is exactly 0."""
    x = cells.values
    if is_csc(x):
        gene_slices = make_even_slices(x.shape[1], 1 + x.nnz // VALUES_PER_PARALLEL_BLOCK)
        block_sums = map_in_parallel(lambda genes: _sum_values_and_squares(slice_columns(x, genes)), gene_slices)
        sums, square_sums = np.hstack(block_sums)
    else:
        block_sums = map_in_parallel(lambda rows: _sum_values_and_squares(x[rows]), make_row_slices(x))
        sums, square_sums = sum(block_sums, np.zeros((2, x.shape[1])))
    variances: Float64Array = square_sums / len(cells) - (sums / len(cells)) ** 2
    return np.where(variances > 1e-12 * square_sums / len(cells), variances, 0)


@register_metric(3)
def compute_variance_ratio(inputs: MetricInput) -> float:
    """The mean variance of a gene in the prediction over that in the target."""
    predicted_variance = float(compute_gene_variances(inputs.prediction).mean())
    return _divide_by_target(predicted_variance, float(compute_gene_variances(inputs.target).mean()), "variance")


@register_metric(4, SPATIAL_TASKS)
def compute_count_log_ratio(inputs: MetricInput) -> float:
    """The log of the number of predicted cells over the number of true ones."""
    return math.log(len(inputs.prediction) / len(inputs.target))


@memoize_per_dataset
def _fit_cell_type_classifier(target: CellDataset) -> tuple[LogisticClassifier, Float64Array]:
    """Return a cell type classifier trained on `target`, and the target's cell count for each of its classes."""
    if target.labels is None or len(set(target.labels.tolist())) < 2:
        raise UndefinedMetricError("the target needs two or more labels in obs['celltype'] or obs['cell_type']")
    sample = target
    if len(target) > _MAX_TRAINING_CELL_COUNT:
        rows = np.random.default_rng(0).choice(len(target), _MAX_TRAINING_CELL_COUNT, replace=False)
        sample = target.select_rows(rows)
    deviations = np.sqrt(compute_gene_variances(sample))
    class_names, class_indices = np.unique(np.asarray(sample.labels).tolist(), return_inverse=True)
    label_counts = Counter(target.labels.tolist())
    with partition_matrix(sample.x) as matrix:
        classifier = fit_logistic_classifier(matrix, class_indices, 1 / np.where(deviations > 0, deviations, 1))
    return classifier, np.array([label_counts[name] for name in class_names.tolist()], np.float64)


@register_metric(4, name="composition_JSD")
def compute_composition_jsd(inputs: MetricInput) -> float:
    """The divergence between the target's shares of cell types and those that a classifier sees in the prediction.

    The classifier is trained on the target.

    Returns:
        The Jensen-Shannon divergence, in bits, between the true and the inferred cell type proportions.
    """
    classifier, target_counts = _fit_cell_type_classifier(inputs.target)
    predicted_counts = np.exp(classifier.predict_log_probabilities(inputs.prediction.x)).sum(axis=0)
    proportions = np.array([target_counts, predicted_counts / len(inputs.prediction)]) + 1e-6
    proportions /= proportions.sum(axis=1, keepdims=True)
    return float((proportions * np.log2(proportions / proportions.mean(axis=0))).sum() / 2)
