"""The metric registry. A metric is a function of a `MetricInput`, decorated with `register_metric`."""

import inspect
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecheck.arrays import IndexArray
from vecheck.schemas.contract import Contract, TaskName
from vecheck.schemas.scoring import BUILT_IN_METRIC_NAMES
from vecheck.scoring.dataset import MAX_COVARIANCE_GENE_COUNT, CellDataset, is_small_matrix, is_sparse
from vecheck.threads import import_module_with_lock, limit_blas_threads, map_in_parallel

ALL_TASKS: tuple[TaskName, ...] = ("T1", "T2", "T3")
SPATIAL_TASKS: tuple[TaskName, ...] = ("T2", "T3")


class MetricInput(NamedTuple):
    """The datasets that a metric compares, and the seed for its random sampling."""

    prediction: CellDataset
    target: CellDataset
    reference: CellDataset
    seed: int = 0


class UndefinedMetricError(Exception):
    """The metric has no value for this input. The message is reported to the participant as the reason."""


type MetricFunction = Callable[[MetricInput], float]


@dataclass(frozen=True)
class MetricDefinition[InputT = MetricInput]:
    """A registered metric. `register_metric` describes the fields."""

    compute: Callable[[InputT], float]
    description: str
    decimals: int | None
    veckit_tasks: tuple[TaskName, ...] = ()
    is_on_task_page: bool = False
    priority: int = 0
    is_light: bool = False


METRIC_REGISTRY: dict[str, MetricDefinition] = {}
# By `Contract.challenge`. A challenge's metrics have an input type of their own, and are not rounded.
CHALLENGE_METRIC_REGISTRIES: dict[str, dict[str, MetricDefinition[Any]]] = {}


def register_metric(
    decimals: int,
    veckit_tasks: tuple[TaskName, ...] = ALL_TASKS,
    *,
    is_on_task_page: bool = False,
    priority: int = 0,
    is_light: bool = False,
    name: str = "",
) -> Callable[[MetricFunction], MetricFunction]:
    """Return a decorator that adds a function to `METRIC_REGISTRY`. Its docstring is the user's description.

    Args:
        decimals: The number of decimals to which the value is rounded.
        veckit_tasks: The tasks for which veckit 0.1.2 reports the metric.
        is_on_task_page: Whether the challenge's task page lists the metric.
        priority: Of concurrent metrics, the highest starts first. It is raised for slow ones, so that none ends alone.
        is_light: Whether it makes no large copy and never reads `CellDataset.x`. That converts the matrix, which would
            make the rounding of a concurrent metric depend on timing.
        name: The public id. It defaults to the function's name without `compute_`, so a rename changes the id.
    """

    def register_function(compute: MetricFunction) -> MetricFunction:
        metric_name = name or compute.__name__.removeprefix("compute_")
        if metric_name in METRIC_REGISTRY:
            raise ValueError(f"The metric {metric_name!r} is already registered.")
        if metric_name not in BUILT_IN_METRIC_NAMES:
            raise ValueError(f"The metric {metric_name!r} is not in BUILT_IN_METRIC_NAMES.")
        if not (description := parse_metric_description(compute.__doc__ or "")):
            raise ValueError(f"The metric {metric_name!r} must have a docstring.")
        METRIC_REGISTRY[metric_name] = MetricDefinition(
            compute, description, decimals, veckit_tasks, is_on_task_page, priority, is_light
        )
        return compute

    return register_function


def register_challenge_metric[FunctionT: Callable[..., float]](
    challenge: str, name: str
) -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that registers the metric `name` of `challenge`. Its docstring is the user's description."""

    def register_function(compute: FunctionT) -> FunctionT:
        definition = MetricDefinition[Any](compute, parse_metric_description(compute.__doc__ or ""), decimals=None)
        CHALLENGE_METRIC_REGISTRIES.setdefault(challenge, {})[name] = definition
        return compute

    return register_function


def load_challenge_metrics(contract: Contract) -> dict[str, MetricDefinition[Any]]:
    """Return the metrics of the challenge that `contract` selects. Like a plug-in, it is imported only on demand."""
    if not contract.challenge:
        return {}
    import_module_with_lock(f"vecheck.challenges.{contract.challenge}.metrics")
    return CHALLENGE_METRIC_REGISTRIES[contract.challenge]


def list_scored_metric_names(contract: Contract) -> list[str]:
    """Return the names of the metrics that make up a total under `contract`."""
    return list(load_challenge_metrics(contract) or contract.scoring.metrics)


def parse_metric_description(docstring: str) -> str:
    """Return the text of `docstring` before its first section, such as "Note:" or "Args:", as one line."""
    return " ".join(re.split(r"^[A-Z]\w*:$", inspect.cleandoc(docstring), flags=re.MULTILINE)[0].split())


def load_plugin_metrics(contract: Contract | None) -> dict[str, MetricDefinition]:
    """Return the metrics of the plug-ins that `contract` lists, by name."""
    if not (contract and contract.plugins):
        return {}
    from vecheck.plugin_loader import load_plugin_definitions  # deferred: most contracts have no plug-ins

    return load_plugin_definitions(contract, MetricDefinition)


class MetricResults(NamedTuple):
    """Metric values by name. An undefined metric has the value None and an entry in `undefined_reasons`."""

    values: dict[str, float | None]
    undefined_reasons: dict[str, str]


def _evaluate_metric(definition: MetricDefinition, inputs: MetricInput) -> float | str:
    """Return the rounded value, or the reason why it is undefined."""
    try:
        value = float(definition.compute(inputs))
    except (UndefinedMetricError, np.linalg.LinAlgError) as error:
        return str(error)
    if not math.isfinite(value):
        return "its formula gives no finite number on these cells"
    rounded_value = value if definition.decimals is None else round(value, definition.decimals)
    return rounded_value + 0.0  # the addition converts -0.0 to 0.0


def _allows_concurrency(datasets: Iterable[CellDataset], contract: Contract | None) -> bool:
    """Return whether all `datasets` are small, and `contract` has no plug-in metrics.

    On large datasets, each metric fills the cores by itself, and concurrency would only add memory.
    """
    return not load_plugin_metrics(contract) and all(is_small_matrix(cells.values.shape) for cells in datasets)


def map_scorings[T, R](
    function: Callable[[T], R], items: Iterable[T], datasets: Iterable[CellDataset], contract: Contract | None
) -> list[R]:
    """Apply `function`, which computes metrics on `datasets`, to `items`, concurrently if that is allowed."""
    if not _allows_concurrency(datasets, contract):
        return map_in_parallel(function, items, 1)
    with limit_blas_threads():
        return map_in_parallel(function, items)


def _select_concurrent_metrics(
    definitions: dict[str, MetricDefinition], inputs: MetricInput, contract: Contract | None
) -> list[str]:
    """Return the names that may overlap. Of large datasets, those are the light ones if the target is wide and sparse.

    The PCA of any other large target needs all BLAS threads, or converts the matrix.
    """
    if _allows_concurrency((inputs.prediction, inputs.target, inputs.reference), contract):
        return list(definitions)
    target = inputs.target.values
    if load_plugin_metrics(contract) or not is_sparse(target) or target.shape[1] <= MAX_COVARIANCE_GENE_COUNT:
        return []
    return [name for name, definition in definitions.items() if definition.is_light]


def evaluate_metrics(
    inputs: MetricInput, metric_names: Iterable[str], contract: Contract | None = None
) -> MetricResults:
    """Compute and round each metric, and record the reason for each that is undefined.

    Raises:
        PluginMetricError: A metric of one of the plug-ins of `contract` raised an exception.
    """
    definitions = METRIC_REGISTRY | load_plugin_metrics(contract)
    outcome_by_name: dict[str, float | str | None] = dict.fromkeys(metric_names)

    def evaluate_metric(name: str) -> None:
        outcome_by_name[name] = _evaluate_metric(definitions[name], inputs)

    concurrent_names = _select_concurrent_metrics(
        {name: definitions[name] for name in outcome_by_name}, inputs, contract
    )
    if concurrent_names:
        with limit_blas_threads():
            map_in_parallel(evaluate_metric, sorted(concurrent_names, key=lambda name: -definitions[name].priority))
    map_in_parallel(evaluate_metric, [name for name in outcome_by_name if name not in concurrent_names], 1)
    return MetricResults(
        {name: outcome if isinstance(outcome, float) else None for name, outcome in outcome_by_name.items()},
        {name: outcome for name, outcome in outcome_by_name.items() if isinstance(outcome, str)},
    )


def sample_without_replacement(rng: np.random.Generator, population_size: int, max_sample_size: int) -> IndexArray:
    """Sample indices as veckit does: it shuffles even when it selects every cell, which advances `rng`."""
    return rng.choice(population_size, min(max_sample_size, population_size), replace=False)
