"""The stages and the folds of a back-test, and the ranking of its methods."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from vecheck.pipeline.arguments import AnnDataInput, to_optional_path
from vecheck.pipeline.duplicates import compute_content_fingerprint
from vecheck.pipeline.sources import ValidatedSource, validate_released_stage
from vecheck.pipeline.validate import ValidationResult
from vecheck.schemas import Contract, FileScore, Fold, VecheckError
from vecheck.schemas.scores import MethodScore
from vecheck.schemas.stages import format_time, parse_time
from vecheck.threads import suppress_library_warnings


class FoldPlan(NamedTuple):
    """The held-out stage of one fold, and the stages that the model receives."""

    target_day: float
    training_days: tuple[float, ...]
    reference_day: float  # the last stage before target_day


class FoldResult(NamedTuple):
    """One method's fold, and its full score if it returned a prediction."""

    fold: Fold
    file_score: FileScore | None = None


def validate_backtest_stages(
    stages: Mapping[Any, AnnDataInput], contract: Contract
) -> tuple[dict[float, AnnDataInput], dict[float, ValidatedSource]]:
    """Validate every stage, and return the inputs and the validated sources, both keyed by ascending day."""
    inputs = _index_by_day(stages)
    names = {day: format_time(day) for day in inputs}
    sources = {day: validate_released_stage(stage, f"stage {names[day]}", contract) for day, stage in inputs.items()}
    for first_day, second_day in combinations(sources, 2):
        if _has_same_content(sources[first_day].validation_result, sources[second_day].validation_result):
            raise VecheckError(
                f"Stages {names[first_day]} and {names[second_day]} contain the same cells, "
                "so one would leak the other."
            )
    return inputs, sources


def _index_by_day(stages: Mapping[Any, AnnDataInput]) -> dict[float, AnnDataInput]:
    stages_by_day = {parse_time(key): stage for key, stage in stages.items()}
    if len(stages_by_day) < len(stages):
        raise VecheckError(f"Two keys of `stages` denote the same day, got {list(stages)}.")
    return {day: stages_by_day[day] for day in sorted(stages_by_day)}


def _has_same_content(first: ValidationResult, second: ValidationResult) -> bool:
    has_same_summary = first.report.matrix == second.report.matrix
    return has_same_summary and compute_content_fingerprint(first) == compute_content_fingerprint(second)


def plan_folds(days: list[float], *, interpolate: bool) -> list[FoldPlan]:
    """Hold out each of the sorted `days` but the first, and train on the earlier ones.

    With `interpolate`, hold out each inner day, and train on all the others.
    """
    if len(days) < 2 + interpolate:
        raise VecheckError(f"A back-test needs at least two stages, or three with `interpolate=True`, got {len(days)}.")
    if interpolate:
        return [
            FoldPlan(days[index], (*days[:index], *days[index + 1 :]), days[index - 1])
            for index in range(1, len(days) - 1)
        ]
    return [FoldPlan(days[index], tuple(days[:index]), days[index - 1]) for index in range(1, len(days))]


def load_anndata_copy(stage: Any) -> Any:
    """Return an in-memory copy that the model may mutate. Unlike a view, it has no reference to other stages."""
    import anndata  # deferred: slow to import

    with suppress_library_warnings():
        if path := to_optional_path(stage):
            return anndata.read_h5ad(path)
        return stage.to_memory(copy=True) if stage.isbacked else stage.copy()


def rank_methods(results: Sequence[FoldResult]) -> tuple[tuple[MethodScore, ...], tuple[str, ...]]:
    """Rank the methods by their mean total, best first, and return notes on the stages that were left out.

    Stages differ in difficulty, so only those that all methods completed count. A method without any score is unranked.
    """
    from vecheck.scoring.ranking import rank_file_scores

    scores: dict[str, dict[float, FileScore]] = {fold.method: {} for fold, _ in results}
    for fold, file_score in results:
        if file_score and file_score.total is not None:
            scores[fold.method][fold.time] = file_score
    all_times = sorted({fold.time for fold, _ in results})
    scored_methods = [method for method in scores if scores[method]]
    times = tuple(time for time in all_times if all(time in scores[method] for method in scored_methods))
    mean_scores = [_average_folds(method, scores[method], times) for method in scored_methods if times]
    ranked_scores = sorted(rank_file_scores(mean_scores), key=lambda score: score.rank or 0)
    ranking = {score.path: _to_method_score(score, times) for score in ranked_scores}
    unranked = [MethodScore(method=method) for method in scores if method not in ranking]
    notes = tuple(
        f"The ranking leaves out {format_time(time)}, because not every method has a score for it."
        for time in all_times
        if time not in times
    )
    return (*ranking.values(), *unranked), notes


def _average_folds(method: str, scores: dict[float, FileScore], times: Sequence[float]) -> FileScore:
    """Average the `scores` of `times` as equally weighted groups. The result's `path` is `method`."""
    from vecheck.scoring.groups import ScoredGroup, aggregate_group_scores

    groups = [ScoredGroup(format_time(time), scores[time], range(len(scores[time].seed_totals))) for time in times]
    metric_names = dict.fromkeys(name for group in groups for name in group.score.metrics)
    return aggregate_group_scores(groups, metric_names).model_copy(update={"path": method})


def _to_method_score(score: FileScore, times: tuple[float, ...]) -> MethodScore:
    from vecheck.scoring.ranking import compute_total_interval

    low, high = compute_total_interval(score)
    return MethodScore(
        method=score.path,
        rank=score.rank,
        total=score.total,
        low=low,
        high=high,
        times=times,
        lead=score.lead,
        within_noise_of=score.within_noise_of,
    )
