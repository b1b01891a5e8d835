"""Attribution of lost points: correct one aspect of a prediction using the target, then score it again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vecheck.schemas import FileScore, Why
from vecheck.schemas.scores import AttributionCause
from vecheck.scoring.attribution import expression, spatial
from vecheck.scoring.attribution.context import AttributionContext, CorrectionFunction
from vecheck.scoring.attribution.gene_means import reduce_prediction
from vecheck.scoring.dataset import CellDataset
from vecheck.scoring.registry import UndefinedMetricError

# Most specific first. An earlier cause also produces the later ones: wrong cell type proportions shift the gene means.
_EXPRESSION_CORRECTIONS: dict[AttributionCause, CorrectionFunction] = {
    "co-expression": expression.correct_coexpression,
    "cell-types": expression.correct_cell_type_proportions,
    "spread": expression.correct_variance,
    "zeros": expression.correct_zero_fractions,
    "gene-means": expression.correct_gene_means,
}
_SPATIAL_CORRECTIONS: dict[AttributionCause, CorrectionFunction] = {
    "size": spatial.correct_tissue_size,
    "shape": spatial.correct_tissue_shape,
    "positions": spatial.correct_cell_positions,
}
_MAX_CORRECTION_COUNT = 10
_MIN_ROOT_CAUSE_FRACTION = 0.6  # of the largest gain: a more specific cause that gains this much is its root cause
_MIN_REPORTED_POINTS = 0.05


class _ScoredCorrection(NamedTuple):
    cells: CellDataset
    evidence: str
    total: float


@np.errstate(all="ignore")
def attribute_lost_points(
    prediction: CellDataset,
    target: CellDataset,
    gene_names: Sequence[str],
    file_score: FileScore,
    compute_total: Callable[[CellDataset], float],
) -> tuple[Why, ...]:
    """Return the causes whose correction gains points, largest gain first.

    An aspect is corrected only if it differs from the target by more than sampling noise. A secondary cause
    gets only its marginal gain after the root cause is corrected. The entries have no advice yet:
    `api.advice` adds that, because remedies belong to a higher layer.
    """
    sample = reduce_prediction(prediction)
    context = AttributionContext(sample, target, gene_names, prediction)
    original_total = (file_score.total or 0.0) if sample is prediction else compute_total(sample)
    is_spatial = prediction.coordinates is not None and not spatial.SPATIAL_METRIC_NAMES.isdisjoint(file_score.metrics)
    corrections = _EXPRESSION_CORRECTIONS | _SPATIAL_CORRECTIONS if is_spatial else _EXPRESSION_CORRECTIONS
    results = {
        cause: result
        for cause, correct in corrections.items()
        if (result := _score_correction(correct, context, compute_total))
    }
    attributions = {
        cause: _build_attribution(cause, result.total - original_total, result.evidence)
        for cause, result in results.items()
    }
    gains = {cause: attributions[cause].points for cause in attributions if cause in _EXPRESSION_CORRECTIONS}
    if causes := _find_major_causes(gains, context):
        root_cause, root_result = causes[0], results[causes[0]]
        corrected_context = AttributionContext(root_result.cells, target, gene_names)
        remaining_count = _MAX_CORRECTION_COUNT - len(results)
        for cause in sorted(causes[1:], key=lambda cause: -gains[cause])[:remaining_count]:
            result = _score_correction(_EXPRESSION_CORRECTIONS[cause], corrected_context, compute_total)
            evidence = f"{results[cause].evidence} This is the gain once {root_cause} is put right."
            attributions[cause] = _build_attribution(cause, result.total - root_result.total if result else 0, evidence)
    reported = [attribution for attribution in attributions.values() if attribution.points >= _MIN_REPORTED_POINTS]
    return tuple(sorted(reported, key=lambda attribution: -attribution.points))


def _score_correction(
    correct: CorrectionFunction, context: AttributionContext, compute_total: Callable[[CellDataset], float]
) -> _ScoredCorrection | None:
    try:
        corrected = correct(context)
    except UndefinedMetricError:  # too few cells, or identical cells
        return None
    if corrected is None:
        return None
    candidates = [cells for cells in (corrected.cells, corrected.alternative) if cells is not None]
    results = (_ScoredCorrection(cells, corrected.evidence, compute_total(cells)) for cells in candidates)
    return max(results, key=lambda result: result.total)


def _build_attribution(cause: AttributionCause, points: float, evidence: str) -> Why:
    return Why(cause=cause, points=round(points, 2), evidence=evidence)


def _find_major_causes(gains: dict[AttributionCause, float], context: AttributionContext) -> list[AttributionCause]:
    """Return the causes whose gain is comparable to the largest, with the root cause first."""
    max_gain = max(gains.values(), default=0)
    if max_gain <= 0:
        return []
    causes = [cause for cause, gain in gains.items() if gain >= _MIN_ROOT_CAUSE_FRACTION * max_gain]
    if "zeros" in causes and expression.has_density_mismatch(context):
        causes.sort(key=lambda cause: cause == "cell-types")  # a density mismatch assigns cells to the wrong clusters
    return causes
