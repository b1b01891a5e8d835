"""Ranking of scored files, with confidence intervals for the differences between them."""

import math
import statistics
from collections.abc import Sequence

from vecheck.schemas import FileScore
from vecheck.schemas.scores import ScoreDifference, ScoreLead


def _estimate_difference(
    better_points: Sequence[float],
    worse_points: Sequence[float],
    sampling_noises: list[tuple[float, int]],
) -> ScoreDifference:
    """Return Welch's 95% interval over the sampling noise of each prediction and the variance across seeds.

    The points are paired by seed. A sampling noise is a standard deviation and the number of draws behind it.
    """
    from scipy.special import stdtrit

    differences = [better - worse for better, worse in zip(better_points, worse_points, strict=True)]
    components = [(deviation**2, draw_count - 1) for deviation, draw_count in sampling_noises]
    if len(differences) > 1:
        components.append((statistics.variance(differences) / len(differences), len(differences) - 1))
    total_variance = sum(variance for variance, _ in components)
    margin = 0.0
    if total_variance > 1e-12:
        degrees_of_freedom = total_variance**2 / sum(variance**2 / degrees for variance, degrees in components)
        margin = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(total_variance)
    mean = statistics.fmean(differences)
    return ScoreDifference(difference=mean, low=mean - margin, high=mean + margin)


def compute_total_interval(file_score: FileScore) -> tuple[float, float]:
    """Return a 95% interval for the total that covers only the sampling noise of the prediction's cells."""
    sampling_noises = [(file_score.noise.total, file_score.noise.draws)] if file_score.noise else []
    interval = _estimate_difference([file_score.total or 0], [0], sampling_noises)
    return interval.low, interval.high


def compute_lead(better: FileScore, worse: FileScore) -> ScoreLead:
    """Return the lead of `better` in points. Both scores must have the same target, reference and seeds."""
    noises = [file_score.noise for file_score in (better, worse) if file_score.noise]
    total_noises = [(noise.total, noise.draws) for noise in noises]
    total = _estimate_difference(better.seed_totals, worse.seed_totals, total_noises)
    metrics = {
        name: _estimate_difference(
            points, worse.seed_points[name], [(noise.metrics[name], noise.draws) for noise in noises]
        )
        for name, points in better.seed_points.items()
        if name in worse.seed_points
    }
    return ScoreLead(**dict(total), of=better.path, metrics=metrics)


def rank_file_scores[S: FileScore](file_scores: Sequence[S]) -> list[S]:
    """Return `file_scores` in input order, with `rank` set on those with a total.

    `lead` and `within_noise_of` are set only between scores whose noise was measured, which version 0.1 did not do.
    """
    totals = {index: file_score.total for index, file_score in enumerate(file_scores) if file_score.total is not None}
    ranked_scores = list(file_scores)
    previous_index = None
    for rank, index in enumerate(sorted(totals, key=lambda index: -totals[index]), 1):
        update: dict[str, object] = {"rank": rank}
        if previous_index is not None:
            update["rank"] = rank if totals[previous_index] > totals[index] else ranked_scores[previous_index].rank
            if file_scores[previous_index].noise and file_scores[index].noise:
                lead = compute_lead(file_scores[previous_index], file_scores[index])
                update |= {"lead": lead, "within_noise_of": lead.of if lead.low <= 0 else None}
        ranked_scores[index] = file_scores[index].model_copy(update=update)
        previous_index = index
    return ranked_scores
