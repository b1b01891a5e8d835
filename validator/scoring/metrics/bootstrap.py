"""Bootstrap intervals for the pseudobulk Pearson correlation, overall and per cell type.

The prediction is fixed and the target is resampled: by embryo if obs identifies embryos, otherwise by cell.
"""

import numpy as np

from vecheck.arrays import MISSING_LABEL, Float64Array
from vecheck.schemas.metrics import CellTypeMetrics
from vecheck.scoring.dataset import CellDataset, compute_pseudobulk, memoize_per_dataset
from vecheck.scoring.metrics.summaries import compute_pseudobulk_pearson
from vecheck.scoring.registry import MetricInput, UndefinedMetricError, evaluate_metrics, register_metric

_RESAMPLE_COUNT = 200
_CELL_TYPE_METRIC_NAMES = ("pseudobulk_pearson", "pseudobulk_pearson_low", "pseudobulk_pearson_high")


def has_multiple_embryos(target: CellDataset) -> bool:
    """Return whether `target` has at least two distinct embryo ids."""
    return target.embryo_ids is not None and len(set(target.embryo_ids.tolist())) > 1


def _resample_gene_sums(target: CellDataset, seed: int) -> Float64Array:
    """Return the gene sums of each bootstrap sample, resamples × genes."""
    embryo_ids = target.embryo_ids
    unit_indices = np.arange(len(target)) if embryo_ids is None else np.unique(embryo_ids, return_inverse=True)[1]
    unit_count = int(unit_indices.max()) + 1
    if unit_count < 2:
        raise UndefinedMetricError("the target has one cell or embryo to resample")
    weights = np.random.default_rng(seed).multinomial(unit_count, np.full(unit_count, 1 / unit_count), _RESAMPLE_COUNT)
    sums: Float64Array = (weights[:, unit_indices].astype(np.float32) @ target.x).astype(np.float64)
    return sums


@memoize_per_dataset
def _compute_pearson_interval(prediction: CellDataset, target: CellDataset, seed: int) -> tuple[float, float]:
    estimate = compute_pseudobulk_pearson(MetricInput(prediction, target, target))
    sums = _resample_gene_sums(target, seed)
    sums -= sums.mean(axis=1, keepdims=True)
    predicted_means = compute_pseudobulk(prediction).astype(np.float64)
    predicted_means -= predicted_means.mean()
    correlations = sums @ predicted_means / (np.linalg.norm(sums, axis=1) * np.linalg.norm(predicted_means))
    correlations = correlations[np.isfinite(correlations)]
    if not len(correlations):
        raise UndefinedMetricError("no resample gives a correlation")
    # Resampling adds noise, which biases every correlation downwards, so the percentiles are centered on the estimate.
    low, median, high = np.percentile(correlations, [2.5, 50, 97.5])
    return max(-1.0, estimate + low - median), min(1.0, estimate + high - median)


@register_metric(4, (), is_on_task_page=True)
def compute_pseudobulk_pearson_low(inputs: MetricInput) -> float:
    """The lower end of a 95% interval for `pseudobulk_pearson`."""
    return _compute_pearson_interval(inputs.prediction, inputs.target, inputs.seed)[0]


@register_metric(4, (), is_on_task_page=True)
def compute_pseudobulk_pearson_high(inputs: MetricInput) -> float:
    """The upper end of a 95% interval for `pseudobulk_pearson`."""
    return _compute_pearson_interval(inputs.prediction, inputs.target, inputs.seed)[1]


def _compute_cell_type_row(inputs: MetricInput, label: str) -> CellTypeMetrics:
    prediction, target = (
        cells.select_rows(np.flatnonzero(cells.labels == label)) for cells in (inputs.prediction, inputs.target)
    )
    values = dict.fromkeys(_CELL_TYPE_METRIC_NAMES)
    if len(prediction):
        values = evaluate_metrics(inputs._replace(prediction=prediction, target=target), _CELL_TYPE_METRIC_NAMES).values
    counts = {"cell_type": label, "prediction_cells": len(prediction), "target_cells": len(target)}
    return CellTypeMetrics.model_validate(counts | values)


@np.errstate(all="ignore")
def compute_cell_type_rows(inputs: MetricInput) -> list[CellTypeMetrics]:
    """Return one row per target label. Its metrics are None if the prediction has no cell with that label."""
    if inputs.prediction.labels is None or inputs.target.labels is None:
        return []
    labels = sorted(set(inputs.target.labels.tolist()) - {MISSING_LABEL})
    return [_compute_cell_type_row(inputs, label) for label in labels]
