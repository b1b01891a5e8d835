"""Validation and repair of predictions: `vecheck.check` and `vecheck.fix`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

from vecheck import schemas
from vecheck.config.resolver import ContractLike, ContractResolver, StrPath
from vecheck.defaults import LOSSY_REPAIR_STEPS
from vecheck.fileio.outputs import require_safe_output_path
from vecheck.fileio.provenance import InputRecord, require_same_inputs
from vecheck.fileio.recognition import compute_file_sha256
from vecheck.pipeline.arguments import (
    AnnDataInput,
    StageInputs,
    get_backing_path,
    to_input_list,
    to_optional_path,
    validate_seed,
)
from vecheck.pipeline.batch import BatchValidator, materialize_input
from vecheck.pipeline.validate import validate_input
from vecheck.schemas import Report, Reports, VecheckError
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.text import quote_value

if TYPE_CHECKING:
    from anndata import AnnData


@overload
def check(  # type: ignore[overload-overlap]
    file: StrPath, contract: ContractLike = None, genes: AnnDataInput | None = None, *, against: StageInputs = None
) -> Report: ...
@overload
def check(
    file: Sequence[AnnDataInput],
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    against: StageInputs = None,
) -> Reports: ...
@overload
def check(
    file: AnnData, contract: ContractLike = None, genes: AnnDataInput | None = None, *, against: StageInputs = None
) -> Report: ...
@validate_arguments
def check(
    file: AnnDataInput | Sequence[AnnDataInput],
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    against: StageInputs = None,
) -> Report | Reports:
    """Find everything that violates the contract, or would waste a scored attempt.

    Args:
        file: A path or an AnnData, or a list of them. An AnnData is checked as anndata would write it.
        contract: A board's name, the path of a TOML file, or a `Contract`. By default, the project's setting, or `T1`.
        genes: The panel's names, as a text list or a released stage, for a contract that has only their fingerprint.
        against: One or more released stages to compare with. By default, the project's setting for that board.

    Returns:
        A `Report` for one file, or `Reports` for a list. An invalid submission gets a report too.

    Raises:
        VecheckError: The contract, the gene list or a released stage cannot be used.

    Example:
        >>> report = vecheck.check("broken.h5ad", "T3:gata4", against=["wild_type.h5ad"])
        >>> report.verdict, sorted(report.codes)
        ('invalid', ['genes-order', 'scale-log-base'])
    """
    validator = BatchValidator(ContractResolver(contract, genes), against)
    inputs = to_input_list(file)
    reports = validator.validate_files(inputs)
    is_single_input = isinstance(file, str | os.PathLike) or (len(inputs) == 1 and inputs[0] is file)
    return reports[0] if is_single_input else Reports(files=tuple(reports))


@validate_arguments
def fix(
    file: AnnDataInput,
    output: StrPath,
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    allow: str | Iterable[str] = (),
    seed: int = 0,
    against: StageInputs = None,
    force: bool = False,
) -> schemas.Repair:  # resolved lazily, so that a check does not build this model
    """Write a fixed copy, and check it.

    Args:
        file: A path or an AnnData. It is never changed.
        output: The path of the copy.
        contract: As for `check`.
        genes: As for `check`.
        allow: The steps that may change or drop values: drop-genes, subsample, renormalise, clip, strip and
            calibrate. The last one needs a released stage, and uses the last of `against`.
        seed: The random seed of the steps `subsample` and `calibrate`.
        against: As for `check`.
        force: Replace `output` even if it is not an earlier fixed copy of `file`.

    Returns:
        A `Repair`, with the `changes` and the `report` on the copy. A file that cannot be read reliably gets a
        report and no copy, and `output` is then None.

    Raises:
        VecheckError: The output may not be replaced or cannot be written, or a step needs the panel's names or a
            released stage.

    Example:
        >>> result = vecheck.fix("broken.h5ad", "fixed.h5ad", "T3:gata4", allow=["renormalise"])
        >>> [change.step for change in result.changes], result.report.verdict
        (['reorder', 'renormalise'], 'valid')
    """
    allowed_steps = _parse_allowed_steps(allow)
    validate_seed(seed)
    validator = BatchValidator(ContractResolver(contract, genes), against)
    input_path = to_optional_path(file)
    protected_paths = [*map(get_backing_path, [file, genes]), *validator.list_dependency_paths([input_path])]
    require_safe_output_path(Path(output), "fix", protected_paths, force=force)

    from vecheck.repair.calibration import require_calibration_inputs
    from vecheck.repair.fix import RepairOptions, write_fixed_copy

    with materialize_input(file) as (source_path, label):
        resolved_contract = validator.contract_resolver.resolve_contract(input_path)
        calibration_stage = None
        if "calibrate" in allowed_steps:
            calibration_stage = next(reversed(validator.resolve_stages(input_path)), None)
            require_calibration_inputs(resolved_contract, calibration_stage)
        stage_summaries = validator.load_stage_summaries(input_path, source_path)
        validation_result = validate_input(source_path, resolved_contract, label=label, stage_summaries=stage_summaries)
        input_record = None
        if validation_result.file_profile.storage.is_opened:  # otherwise nothing is written
            input_record = InputRecord.from_inputs([compute_file_sha256(source_path)], [input_path])
            if not force:
                require_same_inputs(Path(output), input_record)
        options = RepairOptions(
            resolved_contract, stage_summaries, allowed_steps, seed, input_record, calibration_stage
        )
        return write_fixed_copy(validation_result, Path(output), options)


def _parse_allowed_steps(allow: str | Iterable[str]) -> set[str]:
    """Convert `allow` to a set, and reject any name that is not a lossy repair step."""
    allowed_steps = {allow} if isinstance(allow, str) else set(allow)
    if unknown_steps := allowed_steps.difference(LOSSY_REPAIR_STEPS):
        raise VecheckError(
            f"`allow` names no step {quote_value(unknown_steps.pop())}. Choose from: {', '.join(LOSSY_REPAIR_STEPS)}."
        )
    return allowed_steps
