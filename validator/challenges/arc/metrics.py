"""The six metrics of one perturbation, from its `GroupComparison`. NaN marks an undefined value."""

import math
from collections.abc import Sequence

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.challenges.arc.comparison import MIN_FOLD_CHANGE_GENE_COUNT, GroupComparison, divide_or_nan
from vecheck.scoring.registry import CHALLENGE_METRIC_REGISTRIES, register_challenge_metric

EXPRESSION_ERROR = "expr_mse_unbiased_capped_norm"
DIRECTION_FIDELITY = "de_wilcoxon_direction_fidelity_yield_raw"
DIRECTION_REACH = "de_wilcoxon_direction_reach_raw"
FOLD_CHANGE_ERROR = "de_wilcoxon_lfc_nmae"
# The numerator and the denominator of EXPRESSION_ERROR, which is a ratio of sums and not a mean over perturbations.
ERROR_NUMERATOR = "expr_mse_unbiased_capped"
ERROR_DENOMINATOR = "expr_distance_unbiased"

UNDEFINED_REASONS = {
    EXPRESSION_ERROR: "the true effect is no larger than its sampling noise",
    DIRECTION_FIDELITY: "neither the prediction nor the target has a significant gene",
    DIRECTION_REACH: "the target has no significant gene",
    FOLD_CHANGE_ERROR: f"the target has under {MIN_FOLD_CHANGE_GENE_COUNT} significant genes per perturbation",
}

type MetricColumns = dict[str, Float64Array]  # by metric name, one value per perturbation


@register_challenge_metric("arc", "pds_cosine")
def compute_discrimination(comparison: GroupComparison) -> float:
    """How near the true effect ranks among all true effects, by cosine distance from the predicted one.

    The nearest gives 1, and chance gives 0.5. Higher is better.
    """
    return 1 - comparison.relative_match_rank


@register_challenge_metric("arc", EXPRESSION_ERROR)
def compute_expression_error(comparison: GroupComparison) -> float:
    """The squared error of the predicted profile over the squared size of the true effect.

    Their sampling variance is deducted from both. Lower is better.
    """
    return divide_or_nan(comparison.squared_error, comparison.squared_effect)


@register_challenge_metric("arc", DIRECTION_FIDELITY)
def compute_direction_fidelity(comparison: GroupComparison) -> float:
    """The predicted significant genes that change in the right direction, as a share of the larger set of genes.

    The two sets are the predicted and the true significant genes. Higher is better.
    """
    calls = comparison.calls
    return divide_or_nan(calls.correct_count, max(calls.directed_count, calls.true_count))


@register_challenge_metric("arc", DIRECTION_REACH)
def compute_direction_reach(comparison: GroupComparison) -> float:
    """The share of the true significant genes, in order of predicted confidence, over which 90% of signs are right.

    Higher is better.
    """
    return divide_or_nan(comparison.calls.pure_prefix_length, comparison.calls.true_count)


@register_challenge_metric("arc", "de_wilcoxon_sig_jaccard")
def compute_jaccard_index(comparison: GroupComparison) -> float:
    """The Jaccard index of the predicted and the true significant genes, or 1 if there are none. Higher is better."""
    calls = comparison.calls
    return calls.shared_count / calls.union_count if calls.union_count else 1.0


@register_challenge_metric("arc", FOLD_CHANGE_ERROR)
def compute_fold_change_error(comparison: GroupComparison) -> float:
    """The absolute error of the log fold changes over their absolute size, on the true significant genes.

    It needs 10 such genes. Lower is better.
    """
    return comparison.calls.fold_change_error


_DEFINITIONS = CHALLENGE_METRIC_REGISTRIES["arc"]
METRIC_NAMES = tuple(_DEFINITIONS)


def compute_group_metrics(comparisons: Sequence[GroupComparison]) -> MetricColumns:
    """Return `METRIC_NAMES`, `ERROR_NUMERATOR` and `ERROR_DENOMINATOR` for each perturbation."""
    return {
        **{name: np.array(list(map(metric.compute, comparisons))) for name, metric in _DEFINITIONS.items()},
        ERROR_NUMERATOR: np.array([comparison.squared_error for comparison in comparisons]),
        ERROR_DENOMINATOR: np.array([comparison.squared_effect for comparison in comparisons]),
    }


def aggregate_group_metrics(metric_columns: MetricColumns) -> dict[str, float]:
    """Return each of `METRIC_NAMES` for the whole context."""
    values = {name: average_defined_values(metric_columns[name]) for name in METRIC_NAMES}
    error = divide_or_nan(metric_columns[ERROR_NUMERATOR].sum(), metric_columns[ERROR_DENOMINATOR].sum())
    return values | {EXPRESSION_ERROR: error}


def average_defined_values(values: Float64Array) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))
