"""The repair loop: apply steps, write the copy and validate it, until no step applies."""

import stat
from pathlib import Path
from typing import NamedTuple

from vecheck.defaults import LOSSY_REPAIR_STEPS, RepairStepName
from vecheck.fileio.outputs import create_temp_file, replace_file_atomically
from vecheck.fileio.portable import write_portable_h5ad
from vecheck.fileio.provenance import InputRecord
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import require_file_unchanged
from vecheck.pipeline.arguments import AnnDataInput, format_path
from vecheck.pipeline.validate import ValidationResult, build_report_with_stage_hint, validate_input
from vecheck.profiling.stage_comparison.summary import StageSummary
from vecheck.repair.calibration_step import CalibrationSkippedError, calibrate_adata
from vecheck.repair.lazy_file import open_lazy_adata
from vecheck.repair.steps import STEP_REGISTRY, RepairContext, StepResult, cast_x_to_float32, drop_misaligned_graphs
from vecheck.repair.storage import repair_hdf5_storage
from vecheck.rules.strip_policy import get_blocking_errors
from vecheck.schemas import Change, Contract, Repair, VecheckError
from vecheck.threads import suppress_library_warnings


class RepairOptions(NamedTuple):
    """The settings of one repair."""

    contract: Contract
    stage_summaries: list[StageSummary]
    allowed_steps: set[str]  # the lossy steps that may run
    seed: int
    input_record: InputRecord | None = None
    calibration_stage: AnnDataInput | None = None  # set if the step "calibrate" is allowed


def write_fixed_copy(original_result: ValidationResult, output_path: Path, options: RepairOptions) -> Repair:
    """Write a repaired copy of the validated file to `output_path`, atomically.

    Returns:
        The changes and the report on the copy. If the file cannot be made loadable, the original report and no output.

    Raises:
        VecheckError: The file changed or became unreadable after validation, or a step lacks an input that it needs.
    """
    storage = original_result.file_profile.storage
    if not (storage.is_opened and storage.file_signature):
        return Repair(files=(original_result.report,), output=None)
    mode = stat.S_IMODE(original_result.path.stat().st_mode) & 0o666  # the copy of a private file is private
    output_label = format_path(output_path)
    try:
        with (
            replace_file_atomically(output_path, mode=mode) as copy_path,
            create_temp_file(copy_path.parent) as temp_path,
        ):
            runner = _RepairRunner(original_result, options, output_label)
            runner.repair_storage(temp_path)
            with suppress_library_warnings():
                runner.apply_steps(copy_path)
            require_file_unchanged(original_result.path, storage.file_signature)
    except ReadError as error:
        if original_result.report.accepted or error.kind in ("changed", "missing", "unchecked"):
            raise VecheckError(f"{original_result.report.path} {error.cause}. Run fix again.") from None
        return Repair(files=(original_result.report,), output=None)
    report = build_report_with_stage_hint(runner.latest_result)
    report = report.model_copy(update={"notes": (*report.notes, *runner.notes)})
    return Repair(files=(report,), output=output_label, changes=tuple(runner.changes))


class _RepairRunner:
    """The state of one repair: the changes so far, and the validation result of the last file written."""

    def __init__(self, original_result: ValidationResult, options: RepairOptions, output_label: str) -> None:
        self.latest_result = original_result
        self.changes: list[Change] = []
        self.notes: list[str] = []
        self._options = options
        self._pending_calibration_stage = options.calibration_stage
        self._output_label = output_label
        self._should_compress = original_result.file_profile.storage.is_compressed
        self._attempts: set[tuple[RepairStepName, tuple[str, ...]]] = set()  # a step, and the codes of its findings

    def repair_storage(self, temp_path: Path) -> None:
        """Repair the HDF5 storage into `temp_path` until anndata can load it.

        Raises:
            ReadError: The first error that cannot be repaired. scipy must never receive an unvalidated sparse matrix.
        """
        allow_strip = "strip" in self._options.allowed_steps
        while errors := get_blocking_errors(self.latest_result.file_profile):
            changes = repair_hdf5_storage(self.latest_result, temp_path, allow_strip=allow_strip)
            if not changes:
                raise errors[0]
            self.changes += changes
            self._should_compress |= any(error.kind == "compression" for error in errors)
            self._validate_file(temp_path)

    def apply_steps(self, copy_path: Path) -> None:
        """Open the file, then apply steps and rewrite `copy_path` until a pass changes nothing."""
        options = self._options
        temp_directory = copy_path.parent  # the system's temporary directory can be in memory
        with open_lazy_adata(self.latest_result.path, options.contract.limits, temp_directory) as (adata, matrices):
            context = RepairContext(
                adata, matrices, temp_directory, self.latest_result, options.seed, options.allowed_steps
            )
            self._write_until_unchanged(context, copy_path)

    def _write_until_unchanged(self, context: RepairContext, copy_path: Path) -> None:
        self._apply_format_steps(context)
        self._apply_pending_steps(context)
        while True:
            write_portable_h5ad(
                context.adata,
                copy_path,
                compress=self._should_compress,
                kind="fix",
                input_record=self._options.input_record,
                block_matrices=context.matrices,
            )
            self._validate_file(copy_path)
            context.validation_result = self.latest_result
            if not (self._apply_pending_steps(context) or self._enable_compression()):
                return

    def _validate_file(self, path: Path) -> None:
        self.latest_result = validate_input(
            path, self._options.contract, label=self._output_label, stage_summaries=self._options.stage_summaries
        )

    def _apply_format_steps(self, context: RepairContext) -> None:
        storage = self.latest_result.file_profile.storage  # write_portable_h5ad makes the next two changes
        if storage.hdf5_2_paths:
            self._record_change("portable", StepResult("Wrote the file in a format that HDF5 1.x reads.", ""))
        if {"null", "nullable-string-array"} & storage.paths_by_encoding.keys():
            description = "Stored strings in their plain form and left out None, for older anndata."
            self._record_change("portable", StepResult(description))
        self._record_change("portable", drop_misaligned_graphs(context))
        self._record_change("float32", cast_x_to_float32(context))

    def _apply_pending_steps(self, context: RepairContext) -> bool:
        """Apply each pending step at most once for the same findings, and return whether any changed the data."""
        initial_change_count = len(self.changes)
        for step_name, step in STEP_REGISTRY.items():
            findings = self.latest_result.fixable_findings.get(step_name, ())
            attempt = (step_name, tuple(finding.code for finding in findings))
            if attempt in self._attempts or not self._is_step_pending(step_name, context):
                continue
            self._attempts.add(attempt)
            result = step.function(context)
            self._record_change(step_name, result)
            if result and step.requires_revalidation:
                break
        if len(self.changes) == initial_change_count:  # the last validation describes the final genes and cells
            self._apply_calibration(context)
        return len(self.changes) > initial_change_count

    def _apply_calibration(self, context: RepairContext) -> None:
        stage, self._pending_calibration_stage = self._pending_calibration_stage, None
        if stage is None:
            return
        try:
            self._record_change("calibrate", calibrate_adata(context, stage))
        except CalibrationSkippedError as error:
            self.notes.append(f"Not calibrated: {error}.")

    def _is_step_pending(self, step_name: RepairStepName, context: RepairContext) -> bool:
        if step_name in LOSSY_REPAIR_STEPS and step_name not in self._options.allowed_steps:
            return False
        return (
            step_name in self.latest_result.fixable_findings
            or step_name == "strip"
            or (step_name == "renormalise" and context.has_dropped_normalized_genes)
        )

    def _enable_compression(self) -> bool:
        """Enable compression if the uncompressed copy exceeds the size limit, and return whether to write it again."""
        report = self.latest_result.report
        if self._should_compress or "file-size" not in report.codes:
            return False
        self._should_compress = True
        script = next(finding.script for finding in report.findings if finding.code == "file-size")
        description = "Compressed the file with gzip, so that it fits the limit on size."
        self._record_change("compress", StepResult(description, script))
        return True

    def _record_change(self, step_name: RepairStepName, result: StepResult | None) -> None:
        if result is None:
            return
        script = result.script
        if script is None:
            findings = self.latest_result.fixable_findings.get(step_name, ())
            script = "\n".join(dict.fromkeys(finding.script for finding in findings))
        self.changes.append(Change(step=step_name, description=result.description, script=script))
