"""Packing of a prediction for Arc's Virtual Cell Challenge."""

from pathlib import Path

from vecheck.challenges.arc.archive import write_archive
from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.fileio.outputs import replace_file_atomically, require_safe_output_path
from vecheck.pipeline.arc import open_screen
from vecheck.pipeline.sources import ValidatedSource
from vecheck.pipeline.validate import validate_input
from vecheck.schemas import Report, VecheckError


def pack_prediction(path: Path, output_path: Path, contract: ContractLike = None, *, force: bool = False) -> Report:
    """Check the file at `path`, write its .vcc archive if it is accepted, and return the report.

    Raises:
        VecheckError: `contract` is not Arc's, or `output_path` may not be written.
    """
    resolver = ContractResolver(contract)
    resolved_contract = resolver.resolve_contract(path)
    if resolved_contract.challenge != "arc":
        raise VecheckError(
            f"{resolved_contract.name} takes the .h5ad file itself, so there is nothing to pack. "
            "For Arc's challenge, pass a `contract` that extends arc:2026."
        )
    if output_path.suffix != ".vcc":
        raise VecheckError(f"`output` must end in .vcc, as `vcc submit` requires of an archive, got {output_path}.")
    require_safe_output_path(output_path, "pack", [path, *resolver.dependency_paths], force=force)
    validation_result = validate_input(path, resolved_contract)
    if validation_result.report.accepted:
        screen = open_screen(ValidatedSource(validation_result))
        with replace_file_atomically(output_path) as temp_path:
            write_archive(screen, temp_path)
    return validation_result.report
