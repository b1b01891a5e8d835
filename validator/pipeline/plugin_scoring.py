"""Load the annotations that the metrics of plug-ins need, and report a metric's failure."""

from vecheck.pipeline.plugin_checks import add_plugin_failure
from vecheck.pipeline.plugin_data import read_obs_dataframe
from vecheck.pipeline.sources import ValidatedSource
from vecheck.pipeline.validate import ValidationResult
from vecheck.plugin_loader import PluginMetricError
from vecheck.schemas import Report
from vecheck.scoring.annotations import CellAnnotations
from vecheck.scoring.registry import load_plugin_metrics


def load_annotations(source: ValidatedSource) -> CellAnnotations | None:
    """Read obs and the gene names of `source`, or return None if no plug-in of its contract has a metric."""
    if not load_plugin_metrics(source.validation_result.contract):
        return None
    with source.validation_result.reopen_document() as document:
        return CellAnnotations(read_obs_dataframe(document), source.gene_names)


def build_metric_failure_report(result: ValidationResult, error: PluginMetricError) -> Report:
    """Build the `unchecked` report of a prediction. Only its notes, which participants never get, quote `error`."""
    profile = add_plugin_failure(result.file_profile, error.summary)
    report = result.replace_profile(profile).report
    return report.model_copy(update={"notes": (str(error),)})
