"""Baseline predictions from released stages: `vecheck.baseline`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vecheck.config.resolver import ContractLike, ContractResolver, StrPath
from vecheck.defaults import BASELINE_METHODS
from vecheck.fileio.outputs import replace_file_atomically, require_safe_output_path
from vecheck.fileio.provenance import InputRecord, require_same_inputs
from vecheck.pipeline.arguments import AnnDataInput, get_backing_path, to_optional_path, validate_seed
from vecheck.pipeline.duplicates import compute_content_fingerprint
from vecheck.pipeline.sources import ValidatedSource, validate_released_stage
from vecheck.pipeline.validate import validate_input
from vecheck.rules.engine import compute_verdict, sort_by_severity
from vecheck.schemas import Finding, Report, VecheckError
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.stages import parse_time
from vecheck.schemas.text import escape_unprintable, quote_value


@validate_arguments
def baseline(
    method: str,
    source: AnnDataInput | Mapping[str, AnnDataInput] | Mapping[float, AnnDataInput],
    output: StrPath,
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    to: str | float | None = None,
    seed: int = 0,
    force: bool = False,
) -> Report:
    """Write a prediction made from released stages alone, and check it.

    Args:
        method: `carry-forward` or `wild-type` to copy a stage's cells, or `linear` to extrapolate each gene's trend.
        source: A stage, as a path or an AnnData. For `linear`, two or more by their time: `{"E8.5": a, "E9.5": b}`.
            A time is an embryonic day, or a number in any other unit.
        output: The path of the prediction.
        contract: As for `check`.
        genes: As for `check`.
        to: For `linear`, the time to predict.
        seed: The seed of the random sampling.
        force: Replace `output` even if it is not an earlier baseline from `source`.

    Returns:
        The `Report` on the output. It includes the warnings of the sources.

    Raises:
        VecheckError: A source cannot be used, or the output may not be replaced or cannot be written.

    Example:
        >>> vecheck.baseline("wild-type", "wild_type.h5ad", "baseline.h5ad", "T3:gata4").verdict
        'valid'
    """
    validate_seed(seed)
    _validate_method(method, source)
    inputs = _parse_linear_sources(source, to) if isinstance(source, Mapping) else {0.0: source}
    target_day = parse_time(to or 0)
    output_path = Path(output)
    resolver = ContractResolver(contract, genes)
    resolved_contract = resolver.resolve_contract(output_path)
    protected_paths = [*map(get_backing_path, [*inputs.values(), genes]), *resolver.dependency_paths]
    require_safe_output_path(output_path, "baseline", protected_paths, force=force)
    stages = {day: validate_released_stage(stage, "stage", resolved_contract) for day, stage in inputs.items()}
    content_hashes = [str(compute_content_fingerprint(stage.validation_result)) for stage in stages.values()]
    input_record = InputRecord.from_inputs(content_hashes, map(to_optional_path, inputs.values()))
    if not force:
        require_same_inputs(output_path, input_record)

    from vecheck.pipeline.baselines import build_baseline

    adata = build_baseline(stages, target_day, resolved_contract, seed)
    _write_baseline(adata, output_path, resolved_contract.limits.file_bytes, input_record)
    return _add_source_warnings(validate_input(output_path, resolved_contract).report, list(stages.values()))


def _validate_method(method: str, source: object) -> None:
    """Require a known `method`, and a `source` that is a mapping if and only if the method is linear."""
    if method not in BASELINE_METHODS:
        raise VecheckError(f"`method` must be one of {', '.join(BASELINE_METHODS)}, got {quote_value(method)}.")
    if isinstance(source, Mapping) != (method == "linear"):
        expected = "a mapping from day to stage" if method == "linear" else "one path or AnnData"
        raise VecheckError(f"`source` must be {expected} for the method {method}, got {type(source).__name__}.")


def _parse_linear_sources(source: Mapping[Any, AnnDataInput], to: str | float | None) -> dict[float, AnnDataInput]:
    """Key the stages of a linear baseline by their numeric day, and require `to` and two or more distinct days."""
    inputs = {parse_time(day): stage for day, stage in source.items()}
    if to is None:
        raise VecheckError("A linear baseline needs `to`, the stage to predict, such as E10.5.")
    if len(inputs) < max(2, len(source)):
        raise VecheckError(f"A linear baseline needs two or more different stages as its `source`, got {list(source)}.")
    return inputs


def _write_baseline(adata: Any, output_path: Path, max_file_bytes: int, input_record: InputRecord) -> None:
    """Write `adata` atomically, with compression only if the file would otherwise exceed `max_file_bytes`."""
    from vecheck.fileio.portable import write_portable_h5ad

    with replace_file_atomically(output_path) as temp_path:
        write_portable_h5ad(adata, temp_path, kind="baseline", input_record=input_record)
        if temp_path.stat().st_size > max_file_bytes:
            write_portable_h5ad(adata, temp_path, compress=True, kind="baseline", input_record=input_record)


def _add_source_warnings(report: Report, stages: list[ValidatedSource]) -> Report:
    """Add the warnings of `stages` to `report`. A baseline inherits their defects, even undetectably."""
    findings = [*report.findings, *(warning for stage in stages for warning in _reword_source_warnings(stage))]
    verdict = compute_verdict(findings) if report.accepted else report.verdict
    notes = tuple(stage.normalization_note for stage in stages if stage.needs_normalization)
    return report.model_copy(update={"findings": sort_by_severity(findings), "verdict": verdict, "notes": notes})


def _reword_source_warnings(stage: ValidatedSource) -> list[Finding]:
    """Copy the warnings of `stage`, with its path in each message and a hint that applies to the baseline."""
    prefix = f"In the source {escape_unprintable(stage.validation_result.report.path)}: "
    hint = "The baseline carries this over. Make it from a released stage, unedited."
    return [
        warning.model_copy(update={"message": prefix + warning.message, "hint": hint, "script": ""})
        for warning in stage.warnings
    ]
