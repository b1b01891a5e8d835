"""Obtain the summary of a released stage, from the cache or by reading the stage."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.arguments import AnnDataInput, format_path, to_optional_path
from vecheck.pipeline.sources import ValidatedSource, validate_released_stage
from vecheck.profiling.stage_comparison.cache import StageSummaryCache
from vecheck.profiling.stage_comparison.comparison import MIN_COMPARISON_CELLS
from vecheck.profiling.stage_comparison.panel_reader import PanelReader
from vecheck.profiling.stage_comparison.summary import StageSummary, build_stage_summary
from vecheck.rules import RULE_REGISTRY
from vecheck.schemas import Contract, VecheckError
from vecheck.threads import ProgressCallback


def load_stage_summary(
    stage: AnnDataInput,
    contract: Contract,
    get_panel: Callable[[], Sequence[str] | None],
    progress: ProgressCallback | None = None,
) -> StageSummary:
    """Return the cached summary of `stage`, or validate, summarize and cache it. Only a miss calls `get_panel`.

    Raises:
        VecheckError: The stage is invalid, has too few cells, or is on a wrong scale.
    """
    path = to_optional_path(stage)
    cache = StageSummaryCache(path, contract) if path else None
    if path and cache and (cached_summary := cache.read_summary()):
        return replace(cached_summary, name=format_path(path))
    read_options = ReadOptions(progress=progress)
    source = validate_released_stage(
        stage, "released stage", contract, get_panel(), requires_coordinates=False, read_options=read_options
    )
    if reason := get_unusable_reason(source):
        name = source.validation_result.report.path
        raise VecheckError(
            f"The released stage {name} cannot be compared with. {reason} Give a released stage, unedited."
        )
    summary = summarize_source(source, read_options)
    if cache:
        cache.write_summary(summary)
    return summary


def get_source_summary(stage: ValidatedSource) -> StageSummary:
    """Return the summary of a validated stage. The cache is read but not written.

    It uses one thread, because it runs concurrently with the preparation of a score.
    """
    result = stage.validation_result
    if isinstance(result.origin, Path) and (cached := StageSummaryCache(result.origin, result.contract).read_summary()):
        return replace(cached, name=result.report.path)
    return summarize_source(stage, ReadOptions(thread_count=1))


def summarize_source(stage: ValidatedSource, read_options: ReadOptions) -> StageSummary:
    """Read and summarize a validated stage, without the cache."""
    profile = stage.validation_result.file_profile
    name = stage.validation_result.report.path if profile.storage.is_file else f"the {stage.role}"
    with open_panel_reader(stage, read_options) as reader:
        return build_stage_summary(reader, profile.coordinates, profile.obs.label_counts, name)


def get_unusable_reason(stage: ValidatedSource) -> str | None:
    """Return the reason that `stage` is unsuitable for a comparison, or None if it is suitable."""
    if stage.cell_count < MIN_COMPARISON_CELLS:
        return f"It has {stage.cell_count:,} cells, and a comparison needs {MIN_COMPARISON_CELLS}."
    scale_warnings = (warning for warning in stage.warnings if RULE_REGISTRY[warning.code].scope == "scale")
    return next((f"{warning.message} [{warning.code}]" for warning in scale_warnings), None)


@contextmanager
def open_panel_reader(source: ValidatedSource, read_options: ReadOptions) -> Iterator[PanelReader]:
    """Reopen X of `source` as log-normalized panel genes."""
    expression = source.validation_result.contract.expression
    with source.validation_result.reopen_x_matrix() as matrix:
        reader = PanelReader(matrix, read_options, source.panel_columns, expression.values == "counts")
        if reader.has_counts or source.needs_normalization:
            reader.set_normalization(expression.target_sum)
        yield reader
