"""Validate one input: a path, an AnnData or a matrix.

`validate_input` runs these steps:

1. Profile the input, with `profiling.collect` for a file and `pipeline.in_memory` for an object. This reads the data
   and compares it with the released stages, if there are any.
2. If the genes do not match the panel, resolve the panel's gene names, so that findings can list the differences.
3. Run the rules on the profile and the contract (`rules.engine`). This produces the findings and the verdict.
4. Add the matrix summary, the change from the stages, the notes and the plot data to the report.

`ValidationResult.replace_profile` repeats steps 3 and 4, for callers that extend a profile. `pipeline.batch` validates
several inputs, and `pipeline.score` continues from a `ValidationResult`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vecheck.config.panels import resolve_gene_names
from vecheck.defaults import RepairStepName
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.h5ad.reader import H5adDocument, open_h5ad_document, open_x_matrix
from vecheck.hdf5.errors import ReadError
from vecheck.pipeline.arguments import format_path, to_optional_path
from vecheck.profiling.collect import profile_file
from vecheck.profiling.expression import add_stage_comparisons
from vecheck.profiling.plot_data import build_label_fields, build_matrix_summary, build_plot_data
from vecheck.profiling.profile import FileProfile
from vecheck.rules.engine import run_rules
from vecheck.rules.scale_total import list_scale_notes
from vecheck.schemas import Contract, Finding, Report
from vecheck.schemas.errors import print_debug_traceback
from vecheck.schemas.plot_data import PlotData

if TYPE_CHECKING:
    from vecheck.pipeline.in_memory import InMemoryDocument
    from vecheck.profiling.stage_comparison.summary import StageSummary

type InputOrigin = Path | InMemoryDocument

IN_MEMORY_LABEL = "prediction.h5ad"  # the path in the report of an in-memory input
_SAMPLING_READ_OPTIONS = ReadOptions(values_per_block=600_000)  # a pass that samples cells drops most of each block
_NO_STAGE_NOTE = (
    "Not checked: columns under wrong names, lost cell types, other units and the like. "
    "To check those too, add --against STAGE with a released stage."
)


def validate_input(
    data: Any,
    contract: Contract,
    read_options: ReadOptions | None = None,
    label: str | None = None,
    stage_summaries: Sequence[StageSummary] = (),
    coordinates: Any = None,
    stage_files: tuple[str, ...] = (),
    *,
    is_submission: bool = True,
    include_plot_data: bool = True,
) -> ValidationResult:
    """Validate `data` against `contract`. Invalid or unreadable data produces findings, not an exception.

    Args:
        data: A path, an AnnData, a data frame whose columns are genes, or a matrix.
        contract: The contract of the board.
        read_options: The thread count, block size and progress callback.
        label: The path in the report. The default is the path of `data`, or `IN_MEMORY_LABEL`.
        stage_summaries: The released stages to compare with.
        coordinates: The coordinates of in-memory `data`, with the shape (cells, 3).
        stage_files: The paths of the stages as the user typed them, for the commands in hints.
        is_submission: False for a released stage, whose report has no findings, because the caller selects the rules.
        include_plot_data: False if no figure will be drawn from the report.

    Raises:
        VecheckError: `data` has an unsupported type.
    """
    origin = _resolve_origin(data, contract, coordinates)
    label = label or (format_path(origin) if isinstance(origin, Path) else IN_MEMORY_LABEL)
    try:
        profile = _profile_origin(origin, contract, read_options or ReadOptions(), list(stage_summaries))
        profile = profile._replace(stages=profile.stages._replace(paths=stage_files))
        if not is_submission:
            return ValidationResult(origin, run_rules(profile, contract, label, ()).report, profile, contract, {})
        if contract.plugins:
            from vecheck.pipeline.plugin_checks import run_plugin_rules  # deferred: most contracts have no plug-ins

            profile = run_plugin_rules(origin, profile, contract)
        return _build_validation_result(origin, profile, contract, label, include_plot_data=include_plot_data)
    except Exception as error:  # a bug in vecheck or a failure of the host does not make the file invalid
        print_debug_traceback()
        return _build_validation_result(origin, _build_unchecked_profile(error), contract, label)


def _build_validation_result(
    origin: InputOrigin,
    file_profile: FileProfile,
    contract: Contract,
    label: str,
    plot_data: PlotData | None = None,
    *,
    include_plot_data: bool = True,
) -> ValidationResult:
    """Run the rules on `file_profile`, and build the report. `plot_data` is that of an earlier report on `origin`."""
    if file_profile.var.names is not None and not file_profile.var.matches_panel:
        contract = resolve_gene_names(contract)
    report, fixable_findings = run_rules(file_profile, contract, label)
    matrix_summary = build_matrix_summary(file_profile.x.scan) if file_profile.x.scan else None
    if include_plot_data and file_profile.storage.is_opened:
        plot_data = plot_data or build_plot_data(file_profile, contract)
        plot_data = _complete_plot_data(plot_data, file_profile, contract, report.findings)
    change = file_profile.stages.change
    notes = list_scale_notes(file_profile, contract)
    report = report.model_copy(
        update={"matrix": matrix_summary, "change": change, "notes": notes, "evidence": plot_data}
    )
    return ValidationResult(origin, report, file_profile, contract, fixable_findings)


class ValidationResult(NamedTuple):
    """A report, with the input, the profile and the contract that produced it."""

    origin: InputOrigin
    report: Report
    file_profile: FileProfile
    contract: Contract  # includes the panel's gene names if the rules needed them and they are available
    fixable_findings: dict[RepairStepName, list[Finding]]

    @property
    def path(self) -> Path:
        """The path of the input, which must be a file."""
        assert isinstance(self.origin, Path)
        return self.origin

    def replace_profile(self, file_profile: FileProfile) -> ValidationResult:
        """Run the rules again on `file_profile`, which adds comparisons or failures to the profile of this result."""
        return _build_validation_result(
            self.origin, file_profile, self.contract, self.report.path, self.report.evidence
        )

    @contextmanager
    def reopen_document(self) -> Iterator[H5adDocument | InMemoryDocument]:
        """Open the input again. A file that has changed since its validation is rejected."""
        if isinstance(self.origin, Path):
            signature = self.file_profile.storage.file_signature
            with open_h5ad_document(self.origin, self.contract.limits, signature) as document:
                yield document
        else:
            yield self.origin

    @contextmanager
    def reopen_x_matrix(self) -> Iterator[MatrixReader]:
        """Open only X again, as `reopen_document` does. X must have been scanned."""
        if isinstance(self.origin, Path):
            with open_x_matrix(self.origin, self.contract.limits, self.file_profile.storage.file_signature) as matrix:
                yield matrix
        else:
            yield self.origin.get_x_matrix()


def revalidate_against_stages(
    validation_result: ValidationResult, stage_summaries: list[StageSummary]
) -> ValidationResult:
    """Add stage comparisons to a result that has none, and run the rules again. The scan of X is reused."""
    profile = validation_result.file_profile
    if not (stage_summaries and profile.x.scan):
        return validation_result
    contract = validation_result.contract
    with validation_result.reopen_x_matrix() as matrix:
        profile = add_stage_comparisons(profile, matrix, contract, _SAMPLING_READ_OPTIONS, stage_summaries)
    return validation_result.replace_profile(profile)


def build_report_with_stage_hint(validation_result: ValidationResult) -> Report:
    """Return the report, with a note on the skipped checks if no released stage was provided."""
    if validation_result.file_profile.x.scan is None or validation_result.file_profile.stages.are_provided:
        return validation_result.report
    return validation_result.report.model_copy(update={"notes": (*validation_result.report.notes, _NO_STAGE_NOTE)})


def build_read_error_report(read_error: ReadError, contract: Contract, label: str) -> Report:
    """Build the report of a file that could not be read at all."""
    return run_rules(FileProfile.from_read_error(read_error), contract, label).report


def _resolve_origin(data: Any, contract: Contract, coordinates: Any) -> InputOrigin:
    if path := to_optional_path(data):
        return path
    from vecheck.pipeline.in_memory import to_in_memory_document  # deferred: it imports scipy

    return to_in_memory_document(data, contract, coordinates)


def _profile_origin(
    origin: InputOrigin, contract: Contract, read_options: ReadOptions, stage_summaries: list[StageSummary]
) -> FileProfile:
    if isinstance(origin, Path):
        return profile_file(origin, contract, read_options, stage_summaries)
    from vecheck.pipeline.in_memory import profile_in_memory  # deferred: it imports scipy

    return profile_in_memory(origin, contract, read_options, stage_summaries)


def _build_unchecked_profile(error: Exception) -> FileProfile:
    cause = "ran out of memory" if isinstance(error, MemoryError) else f"failed ({type(error).__name__}: {error})"
    return FileProfile.from_read_error(ReadError("unchecked", "", f"was not checked: vecheck {cause}"))


def _complete_plot_data(
    plot_data: PlotData, profile: FileProfile, contract: Contract, findings: Sequence[Finding]
) -> PlotData:
    """Return `plot_data` with the fields that depend on `findings` and on the released stages."""
    fields = build_label_fields(profile.obs, contract.labels.vocabulary, findings)
    if profile.stages.comparisons:
        from vecheck.profiling.comparison_plot_data import build_stage_plot_data  # deferred: needed only with stages

        fields["stages"] = build_stage_plot_data(profile)
    return plot_data.model_copy(update=fields)
