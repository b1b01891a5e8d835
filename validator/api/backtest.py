"""Cross-validation of prediction functions over the released stages: `vecheck.backtest`."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vecheck.api.scorer import LOCAL_SCORE_DISCLAIMER, Scorer
from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.defaults import DEFAULT_SUBSAMPLE
from vecheck.pipeline.arguments import AnnDataInput, validate_sampling_options
from vecheck.pipeline.backtest import (
    FoldPlan,
    FoldResult,
    load_anndata_copy,
    plan_folds,
    rank_methods,
    validate_backtest_stages,
)
from vecheck.pipeline.sources import GroundTruth, ValidatedSource
from vecheck.schemas import Backtest, Contract, FileScore, Fold, VecheckError
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.errors import print_debug_traceback
from vecheck.schemas.scoring import Subsample
from vecheck.schemas.stages import format_time
from vecheck.threads import ProgressCallback

if TYPE_CHECKING:
    from anndata import AnnData

type PredictFunction = Callable[[dict[float, AnnData], float], Any]


@validate_arguments
def backtest(
    predict: PredictFunction | Mapping[str, PredictFunction],
    stages: Mapping[float, AnnDataInput] | Mapping[str, AnnDataInput],
    contract: ContractLike = None,
    interpolate: bool = False,
    seeds: int = 1,
    subsample: Subsample = DEFAULT_SUBSAMPLE,
    *,
    genes: AnnDataInput | None = None,
    progress: ProgressCallback | None = None,
) -> Backtest:
    """Hold out each released stage in turn, predict it with your function, and score that and the baselines.

    Args:
        predict: Your function, `predict(stages, time)`. It gets copies of the training stages by their day, never
            the held-out stage, and returns an AnnData. To compare several methods, pass a dictionary of them by name.
        stages: The released stages by their day, as paths or AnnData objects.
        contract: As for `check`.
        genes: As for `check`.
        interpolate: Hold out each inner stage and train on all others. By default, train only on earlier stages.
        seeds: As for `Scorer`.
        subsample: As for `Scorer`.
        progress: Called with the number of completed folds and the number of all folds.

    Returns:
        A `Backtest`, with one of its `folds` for each held-out stage and method. A fold that failed has an `error`.
        With several methods, `ranking` lists them best first, with 95% intervals.

    Raises:
        VecheckError: There is no method, there are too few stages, or a stage is repeated or cannot be used.

    Example:
        >>> def predict(stages, time):
        ...     return stages[max(stages)][::4].copy()
        >>> result = vecheck.backtest(predict, {8.5: "wild_type.h5ad", 9.5: "knockout.h5ad"}, "T3:gata4")
        >>> [(fold.time, fold.given, list(fold.baselines)) for fold in result.folds]
        [(9.5, (8.5,), ['carry-forward'])]
    """
    validate_sampling_options(seeds, subsample)
    methods = dict(predict) if isinstance(predict, Mapping) else {getattr(predict, "__name__", "predict"): predict}
    if not methods:
        raise VecheckError("`predict` is empty. Pass at least one function.")
    resolved_contract = ContractResolver(contract, genes).resolve_contract()
    inputs, sources = validate_backtest_stages(stages, resolved_contract)
    plans = plan_folds(list(sources), interpolate=interpolate)
    results: list[FoldResult] = []
    for plan in plans:
        fold_results = _run_folds(methods, plan, inputs, sources, resolved_contract, seeds, subsample)
        for _ in methods:
            if progress:
                progress(len(results), len(plans) * len(methods))
            results.append(next(fold_results))
    ranking, ranking_notes = rank_methods(results) if len(methods) > 1 else ((), ())
    return Backtest(
        **resolved_contract.get_identity_fields(),
        folds=tuple(result.fold for result in results),
        ranking=ranking,
        seeds=seeds,
        subsample=subsample,
        notes=(*ranking_notes, LOCAL_SCORE_DISCLAIMER),
    )


def _run_folds(
    methods: dict[str, PredictFunction],
    plan: FoldPlan,
    inputs: dict[float, AnnDataInput],
    sources: dict[float, ValidatedSource],
    contract: Contract,
    seeds: int,
    subsample: Subsample,
) -> Iterator[FoldResult]:
    """Yield each method's result on one held-out stage. A `VecheckError` becomes the fold's `error`."""
    fold = Fold(time=plan.target_day, given=plan.training_days)
    ground_truth = GroundTruth(sources[plan.target_day], sources[plan.reference_day])
    try:
        scorer = Scorer._from_ground_truth(ground_truth, contract, seeds, subsample, enable_attribution=False)
        fold = fold.model_copy(update={"baselines": _score_baselines(scorer, plan, sources), "notes": scorer.notes})
    except VecheckError as error:
        yield from (FoldResult(fold.model_copy(update={"method": name, "error": str(error)})) for name in methods)
        return
    training_stages = {day: inputs[day] for day in plan.training_days}
    for name, predict in methods.items():
        method_fold = fold.model_copy(update={"method": name})
        yield _score_method(predict, method_fold, training_stages, scorer, is_compared=len(methods) > 1)


def _score_method(
    predict: PredictFunction,
    fold: Fold,
    training_stages: dict[float, AnnDataInput],
    scorer: Scorer,
    *,
    is_compared: bool,
) -> FoldResult:
    label = f"the prediction of {format_time(fold.time)}" + (f" by {fold.method}" if is_compared else "")
    try:
        validation_result = scorer._validate_prediction(_call_predict(predict, training_stages, fold.time), label)
        file_score = scorer._score_prediction(validation_result, include_attribution=False, include_noise=is_compared)
    except VecheckError as error:
        return FoldResult(fold.model_copy(update={"error": str(error)}))
    return FoldResult(_add_file_score(fold, file_score), file_score)


def _add_file_score(fold: Fold, file_score: FileScore) -> Fold:
    """Copy `fold` with the prediction's score and report, and with an `error` if the prediction was rejected."""
    report = file_score.to_report()
    error_messages = " ".join(finding.message for finding in report.findings if finding.severity == "error")
    return fold.model_copy(
        update={
            "total": file_score.total,
            "metrics": file_score.metrics,
            "groups": file_score.groups,
            "target_plot_data": file_score.target_plot_data,
            "report": report,
            "error": None if report.accepted else f"The prediction is {report.verdict}. {error_messages}",
        }
    )


def _call_predict(predict: PredictFunction, training_stages: dict[float, AnnDataInput], target_day: float) -> Any:
    """Call `predict` on copies of `training_stages`, and convert its exceptions to `VecheckError`."""
    stage_copies = {day: load_anndata_copy(stage) for day, stage in training_stages.items()}
    try:
        return predict(stage_copies, target_day)
    except (Exception, SystemExit) as error:
        print_debug_traceback()
        raise VecheckError(f"predict raised {type(error).__name__}: {error}. VECHECK_DEBUG=1 shows where.") from error


def _score_baselines(scorer: Scorer, plan: FoldPlan, sources: dict[float, ValidatedSource]) -> dict[str, float | None]:
    """Return the total of each baseline method. The linear one needs at least two training stages."""
    from vecheck.pipeline.baselines import build_baseline

    totals: dict[str, float | None] = {"carry-forward": scorer.unchanged}
    if len(plan.training_days) > 1:
        training_sources = {day: sources[day] for day in plan.training_days}
        linear_baseline = build_baseline(training_sources, plan.target_day, scorer.contract, seed=0)
        coordinates = linear_baseline.obsm.get(scorer.contract.coordinates.key)
        if scorer.contract.group_columns:  # a matrix has no groups
            totals["linear"] = scorer.score(linear_baseline).total
        else:
            totals["linear"] = scorer.score(linear_baseline.X, coordinates=coordinates).total
    return totals
