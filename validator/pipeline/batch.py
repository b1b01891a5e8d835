"""Validate several inputs in sequence, loading each contract and each released stage once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vecheck.config.panels import read_gene_names
from vecheck.config.resolver import ContractResolver
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.arguments import (
    AnnDataInput,
    StageInputs,
    format_path,
    get_backing_path,
    to_input_list,
    to_optional_path,
)
from vecheck.pipeline.validate import IN_MEMORY_LABEL, build_report_with_stage_hint, validate_input
from vecheck.schemas import Contract, Report, VecheckError
from vecheck.threads import ProgressCallback

if TYPE_CHECKING:
    from vecheck.profiling.stage_comparison.summary import StageSummary


class BatchValidator:
    """Validates inputs against the stages in `against` or, if it is None, those in the project settings of each board.

    In every method, a path of None denotes an in-memory AnnData, which uses the settings of the working directory.
    """

    def __init__(
        self, contract_resolver: ContractResolver, against: StageInputs = None, progress: ProgressCallback | None = None
    ) -> None:
        self.contract_resolver = contract_resolver
        self._progress = progress
        self._explicit_stages = None if against is None else to_input_list(against)
        self._summary_cache: dict[tuple[object, str], StageSummary] = {}

    def validate_files(self, files: Sequence[AnnDataInput], *, include_plot_data: bool = True) -> list[Report]:
        """Return one report for each of `files`, in order. A duplicate of an earlier file gets a finding."""
        reports = []
        duplicate_tracker = None
        if len(files) > 1:
            from vecheck.pipeline.duplicates import BatchDuplicateTracker  # deferred: most checks are of one file

            duplicate_tracker = BatchDuplicateTracker()
        read_options = ReadOptions(progress=self._progress)
        stage_files = tuple(map(format_path, filter(None, map(to_optional_path, self._explicit_stages or ()))))
        for data in files:
            input_path = to_optional_path(data)
            with materialize_input(data) as (file_path, label):
                contract = self.contract_resolver.resolve_contract(input_path)
                stages = self.load_stage_summaries(input_path, file_path)
                result = validate_input(
                    file_path,
                    contract,
                    read_options,
                    label,
                    stages,
                    stage_files=stage_files,
                    include_plot_data=include_plot_data,
                )
                if duplicate_tracker:
                    result = duplicate_tracker.record_result(result, is_temporary=input_path is None)
            reports.append(build_report_with_stage_hint(result))
        return reports

    def resolve_stages(self, path: Path | None) -> list[AnnDataInput]:
        """Return the released stages that apply to the input at `path`."""
        if self._explicit_stages is None:
            return list(self.contract_resolver.resolve_stage_paths(path))
        return self._explicit_stages

    def list_dependency_paths(self, paths: Sequence[Path | None]) -> list[Path]:
        """List the other files that the validation of `paths` reads."""
        stage_paths = [get_backing_path(stage) for path in paths for stage in self.resolve_stages(path)]
        for path in paths:
            self.contract_resolver.resolve_contract(path)
        return [*self.contract_resolver.dependency_paths, *filter(None, stage_paths)]

    def load_stage_summaries(self, path: Path | None, panel_file: Path | None = None) -> list[StageSummary]:
        """Summarize the stages for `path`. `panel_file` can supply the gene names to subset a stage to the panel."""
        contract = self.contract_resolver.resolve_contract(path)
        return [self._get_stage_summary(stage, contract, panel_file) for stage in self.resolve_stages(path)]

    def _get_stage_summary(self, stage: AnnDataInput, contract: Contract, panel_file: Path | None) -> StageSummary:
        from vecheck.pipeline.stage_summaries import load_stage_summary  # deferred: needed only with stages

        key = (to_optional_path(stage) or id(stage), contract.compute_sha256())
        if key not in self._summary_cache:
            self._summary_cache[key] = load_stage_summary(
                stage, contract, lambda: _read_panel_names(panel_file, contract), self._progress
            )
        return self._summary_cache[key]


@contextmanager
def materialize_input(data: AnnDataInput) -> Iterator[tuple[Path, str]]:
    """Yield the path of a file that contains `data`, and its label in a report. An AnnData gets a temporary file."""
    if path := to_optional_path(data):
        yield path, format_path(path)
        return
    from vecheck.pipeline.in_memory import write_temporary_h5ad  # deferred: it imports scipy

    with write_temporary_h5ad(data) as path:
        yield path, IN_MEMORY_LABEL


def _read_panel_names(path: Path | None, contract: Contract) -> Sequence[str] | None:
    """Return the gene names in `path`, or None unless they are exactly the panel of `contract`."""
    with suppress(VecheckError):
        if path and contract.genes.is_same_panel(names := read_gene_names(path)):
            return names
    return None
