"""The repair step "calibrate". It runs once, after every other step, and needs no finding."""

from vecheck.pipeline.arguments import AnnDataInput, format_path, to_optional_path
from vecheck.pipeline.validate import ValidationResult
from vecheck.repair.calibration import calibrate_expression, describe_calibration, partition_rows
from vecheck.repair.lazy_matrix import load_matrix, wrap_matrix
from vecheck.repair.matrices import to_stored_matrix
from vecheck.repair.released_cells import load_measurement_model
from vecheck.repair.steps import RepairContext, StepResult
from vecheck.rules.scale import IDENTIFIED_SCALE_CODES


class CalibrationSkippedError(Exception):
    """Calibration does not apply to the file. The message is the reason, for a note in the report."""


def calibrate_adata(context: RepairContext, stage: AnnDataInput) -> StepResult:
    """Replace X with its calibration to `stage`. `context.validation_result` must describe the current X.

    Raises:
        CalibrationSkippedError: X has another defect, or already looks measured.
    """
    require_valid_expression(context.validation_result)
    contract = context.contract.attach_gene_names(context.gene_names)
    x = load_matrix(context.x)
    model = load_measurement_model(stage, contract)
    group_rows = partition_rows(context.adata.obs, contract.group_columns)
    calibrated = calibrate_expression(x, model, contract.expression.target_sum, context.seed, group_rows)
    if calibrated is None:
        raise CalibrationSkippedError("the values already look measured")
    context.x = wrap_matrix(to_stored_matrix(calibrated))
    stage_path = to_optional_path(stage)
    script = (
        f"adata = vecheck.build_submission(adata, {contract.load_specifier or 'CONTRACT'!r}, "
        f"against={format_path(stage_path) if stage_path else 'STAGE'!r}, calibrate=True, seed={context.seed})"
    )
    return StepResult(describe_calibration(x, calibrated), script)


def require_valid_expression(result: ValidationResult) -> None:
    """Calibration keeps the gene means, so it would hide a wrong scale without correcting it."""
    scan = result.file_profile.x.scan
    if not result.file_profile.var.matches_panel:
        raise CalibrationSkippedError("the genes must first be the panel's, in its order")
    if not (scan and scan.is_finite_nonnegative):
        raise CalibrationSkippedError("the values must first be finite and not negative")
    if "renormalise" in result.fixable_findings or result.report.codes.intersection(IDENTIFIED_SCALE_CODES):
        raise CalibrationSkippedError("the scale must be corrected first")
