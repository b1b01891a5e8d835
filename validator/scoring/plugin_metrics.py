"""The input of a plug-in's metric, and the adapter that calls such a metric like a built-in one."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array
from vecheck.plugin_loader import PLUGIN_EXCEPTIONS, PluginMetricError, format_exception
from vecheck.schemas.errors import print_debug_traceback
from vecheck.scoring import registry
from vecheck.scoring.dataset import CellDataset, compute_pseudobulk, is_sparse
from vecheck.threads import import_module_with_lock

type PluginMetricFunction = Callable[[MetricInput], float]


def _to_read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


class CellView:
    """A read-only view of the cells of a prediction, a target or a reference, which later scores reuse."""

    def __init__(self, cells: CellDataset, gene_names: list[str]) -> None:
        self._cells = cells
        self._gene_names = gene_names

    @cached_property
    def X(self) -> Any:  # noqa: N802 - anndata's name
        """The log-normalized values, cells × genes, in float32: an ndarray, or a csr_array if large and sparse."""
        x = self._cells.x
        if not is_sparse(x):
            return _to_read_only(x)
        x = x if x.has_sorted_indices else x.sorted_indices()  # scipy would sort them in place
        return type(x)(tuple(map(_to_read_only, (x.data, x.indices, x.indptr))), x.shape)

    @property
    def gene_means(self) -> Float32Array:
        """The mean of each column of `X`."""
        return _to_read_only(compute_pseudobulk(self._cells))

    @cached_property
    def obs(self) -> Any:
        """The annotations of the rows of `X`, as a pandas DataFrame. For a bare matrix, the metric is undefined."""
        annotations = self._cells.annotations
        if annotations is None or annotations.obs is None:
            raise registry.UndefinedMetricError("it reads obs, which a matrix does not have")
        return annotations.obs.copy()

    @cached_property
    def var_names(self) -> Any:
        """The names of the columns of `X`, as a pandas Index."""
        return import_module_with_lock("pandas").Index(self._gene_names, dtype="str")


class MetricInput(NamedTuple):
    """The cells that a plug-in's metric compares, and the seed for any random sampling."""

    prediction: CellView
    target: CellView
    reference: CellView
    seed: int


def call_plugin_metric(name: str, compute: PluginMetricFunction, inputs: registry.MetricInput) -> float:
    """Call `compute` with read-only views of `inputs`, and convert an exception to `PluginMetricError`."""
    assert inputs.target.annotations
    gene_names = inputs.target.annotations.gene_names
    prediction, target, reference = (
        CellView(cells, gene_names) for cells in (inputs.prediction, inputs.target, inputs.reference)
    )
    try:
        value = compute(MetricInput(prediction, target, reference, inputs.seed))
        if isinstance(value, str) or np.iscomplexobj(value):  # float() accepts "1" and numpy's complex numbers
            raise TypeError(f"a metric must return a real number, got {type(value).__name__}")
        return float(value)
    except registry.UndefinedMetricError:
        raise
    except PLUGIN_EXCEPTIONS as error:
        print_debug_traceback()
        metric_error = PluginMetricError(f"The plug-in metric {name} raised {format_exception(error)}.")
        metric_error.summary = f"the plug-in metric {name} raised {type(error).__name__}"
        raise metric_error from error
