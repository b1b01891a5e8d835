"""The raw metrics of one prediction on all cells, without the leaderboard's sampling and anchors."""

from dataclasses import replace

from vecheck.schemas import Contract, Metrics, Report
from vecheck.scoring.metrics import bootstrap
from vecheck.scoring.registry import (
    ALL_TASKS,
    METRIC_REGISTRY,
    MetricInput,
    evaluate_metrics,
    load_plugin_metrics,
)


def compute_raw_metrics(
    inputs: MetricInput, report: Report, contract: Contract, *, include_all: bool, include_task_page: bool
) -> Metrics:
    """Compute the ranked metrics on all cells and, optionally, veckit's other metrics and the task page's."""
    inferred_task = "T2" if contract.coordinates.required else "T1"
    veckit_task = contract.task if contract.task in ALL_TASKS else inferred_task
    metric_names = contract.get_ranked_metric_names() + [
        name
        for name, metric in METRIC_REGISTRY.items()
        if (include_all and veckit_task in metric.veckit_tasks) or (include_task_page and metric.is_on_task_page)
    ]
    metric_names += load_plugin_metrics(contract) if include_all else ()
    notes = []
    if include_task_page:
        if bootstrap.has_multiple_embryos(inputs.target):
            notes.append("Intervals are 95% bootstraps across the target's embryos.")
        else:
            inputs = inputs._replace(target=replace(inputs.target, embryo_ids=None))
            notes.append("Intervals are 95% bootstraps across the target's cells: no obs column names two embryos.")
        if inputs.prediction.labels is None or inputs.target.labels is None:
            notes.append("There is no table by cell type: both files need obs['cell_type'] or obs['celltype'].")
    results = evaluate_metrics(inputs, dict.fromkeys(metric_names), contract)
    return Metrics.model_construct(  # the values have the declared types, and a pydantic validator is slow to build
        metrics=results.values,
        undefined=results.undefined_reasons,
        by_cell_type=tuple(bootstrap.compute_cell_type_rows(inputs) if include_task_page else ()),
        seed=int(inputs.seed),  # it may be a numpy integer
        notes=tuple(notes),
        report=report,
    )
