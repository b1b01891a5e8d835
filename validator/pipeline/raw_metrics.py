"""Compute the raw metrics of a validated prediction on the full target and reference, for `vecheck.metrics`."""

from functools import partial

from vecheck.pipeline.groups import ALL_CELLS, format_group_name, match_ground_truth_groups, read_group_rows
from vecheck.pipeline.load import load_dataset
from vecheck.pipeline.private_findings import list_configured_stage_codes, list_configured_target_codes
from vecheck.pipeline.sources import GroundTruth, ValidatedSource
from vecheck.pipeline.validate import ValidationResult
from vecheck.schemas import Metrics, VecheckError
from vecheck.schemas.report import NotScoredError
from vecheck.schemas.text import format_count, format_examples, quote_value
from vecheck.scoring.raw_metrics import compute_raw_metrics
from vecheck.scoring.registry import MetricInput
from vecheck.threads import map_in_parallel


def evaluate_prediction(
    validation_result: ValidationResult,
    ground_truth: GroundTruth,
    seed: int,
    *,
    include_all: bool,
    include_task_page: bool,
) -> Metrics:
    """Return the raw metrics of an accepted prediction. With group columns, they are the means over the groups.

    Raises:
        NotScoredError: The contract rejects the prediction once it is compared with `ground_truth`.
        VecheckError: The prediction and the target have no group in common.
    """
    contract = validation_result.contract
    report = validation_result.report
    prediction, target, reference = map_in_parallel(load_dataset, (ValidatedSource(validation_result), *ground_truth))
    if list_configured_stage_codes(contract) or list_configured_target_codes(contract):
        from vecheck.pipeline.private_checks import compare_with_ground_truth  # deferred: few contracts need it

        report = compare_with_ground_truth(validation_result, ground_truth, prediction, target)
        if not report.accepted:
            raise NotScoredError(report)
    compute_metrics = partial(
        compute_raw_metrics,
        report=report,
        contract=contract,
        include_all=include_all,
        include_task_page=include_task_page,
    )
    pooled_inputs = MetricInput(prediction, target, reference, seed)
    if not contract.group_columns:
        return compute_metrics(pooled_inputs)

    from vecheck.scoring.groups import aggregate_group_metrics  # deferred: it defines the models of scores

    groups = match_ground_truth_groups(ground_truth)
    prediction_rows = read_group_rows(validation_result) or {}
    references = {
        key: reference if key == ALL_CELLS else reference.select_rows(rows)
        for key, rows in groups.reference_rows.items()
    }
    group_metrics = []
    for key, rows in groups.target_rows.items():
        if key in prediction_rows:
            cells = prediction.select_rows(prediction_rows[key]), target.select_rows(rows)
            inputs = MetricInput(*cells, references[groups.get_reference_key(key)], seed)
            group_metrics.append((format_group_name(key), compute_metrics(inputs)))
    notes = list(groups.notes)
    if missing_names := [format_group_name(key) for key in groups.target_rows if key not in prediction_rows]:
        examples = format_examples(map(quote_value, missing_names), len(missing_names))
        message = f"lacks {format_count(len(missing_names), 'group')} of the target: {examples}."
        if not group_metrics:
            raise VecheckError(f"The prediction {message} Label its cells with the target's values.")
        notes.append(f"Warning: the prediction {message} The means are over the other groups.")
    by_cell_type = compute_metrics(pooled_inputs).by_cell_type if include_task_page else ()
    return aggregate_group_metrics(group_metrics, notes).model_copy(update={"by_cell_type": by_cell_type})
