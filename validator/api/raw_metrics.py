"""`vecheck.metrics`: the raw metrics of one prediction.

Validation runs first. The scoring modules are imported inside the function, so a rejected prediction never loads them.
"""

from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.arguments import (
    AnnDataInput,
    to_optional_path,
    validate_challenge_options,
    validate_seed,
)
from vecheck.pipeline.sources import validate_ground_truth
from vecheck.pipeline.validate import validate_input
from vecheck.plugin_loader import PluginMetricError
from vecheck.schemas import Metrics
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.report import NotScoredError


@validate_arguments
def metrics(
    file: AnnDataInput,
    target: AnnDataInput,
    reference: AnnDataInput | None = None,
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    all: bool = False,
    task_page: bool = False,
    seed: int = 0,
) -> Metrics:
    """Compute the raw metrics on the full target and reference, as veckit does.

    Args:
        file: The prediction, as a path or an AnnData.
        target: As for `Scorer`.
        reference: As for `Scorer`.
        contract: As for `check`.
        genes: As for `check`.
        all: Add every other metric that veckit reports.
        task_page: Add the metrics that the task page names.
        seed: The seed of the metrics' random sampling.

    Returns:
        `Metrics`. A metric that is undefined is None, and its reason is in `undefined`.

    Raises:
        NotScoredError: The prediction is not accepted. The error holds its `report`.
        VecheckError: The target or the reference cannot be used.

    Example:
        >>> list(vecheck.metrics("good.h5ad", "knockout.h5ad", "wild_type.h5ad", "T3:gata4").metrics)
        ['de_score', 'de_direction', 'severity_slope', 'mmd_u', 'variogram']
    """
    validate_seed(seed)
    resolved_contract = ContractResolver(contract, genes).resolve_contract(to_optional_path(file))
    validate_challenge_options(resolved_contract, reference, all=all, task_page=task_page, seed=seed)
    read_options = ReadOptions(keep_copy=True)
    validation_result = validate_input(file, resolved_contract, read_options)
    report = validation_result.report
    if not report.accepted:
        raise NotScoredError(report)
    if resolved_contract.challenge:
        from vecheck.pipeline.arc import compute_arc_metrics

        return compute_arc_metrics(validation_result, target, resolved_contract)
    gene_names = validation_result.file_profile.var.names
    ground_truth = validate_ground_truth(target, reference, resolved_contract, gene_names, read_options)

    from vecheck.pipeline.plugin_scoring import build_metric_failure_report
    from vecheck.pipeline.raw_metrics import evaluate_prediction

    try:
        result = evaluate_prediction(
            validation_result, ground_truth, seed, include_all=all, include_task_page=task_page
        )
    except PluginMetricError as error:
        raise NotScoredError(build_metric_failure_report(validation_result, error)) from error
    return result.model_copy(update={"notes": ground_truth.notes + result.notes})
