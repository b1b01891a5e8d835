"""Creation of a contract from a released stage, and export of a contract."""

from pathlib import Path

from vecheck.config.draft import build_contract_draft, choose_label_column, downgrade_stage_errors
from vecheck.config.tables import (
    merge_contract_tables,
    remove_private_anchors,
    require_replaceable_contract_files,
    to_published_file_name,
    write_contract_files,
)
from vecheck.fileio.outputs import make_directory
from vecheck.pipeline.sources import require_usable_stage
from vecheck.pipeline.validate import ValidationResult, validate_input
from vecheck.schemas import Contract, ContractError, Genes
from vecheck.schemas.contract import Coordinates, Expression, Raw
from vecheck.schemas.files import can_serialize_as_list


def create_contract_from_stage(
    stage_path: Path,
    output_path: Path,
    base_contract: Contract,
    *,
    name: str | None = None,
    labels: str | None = None,
    coordinates: str | None = None,
    force: bool = False,
) -> tuple[list[Path], list[str]]:
    """Write a contract that extends `base_contract` and accepts the stage at `stage_path`.

    Returns:
        The paths of the TOML file and the gene list, and a note on each setting that was inferred.
    """
    require_replaceable_contract_files(output_path, [stage_path, *base_contract.files_read], force=force)
    relaxed_contract = _relax_contract(base_contract)
    validation_result = validate_input(stage_path, relaxed_contract)
    require_usable_stage(validation_result, "stage", ("any-file",))
    label_column = choose_label_column(validation_result.file_profile, base_contract, labels)
    gene_names = _require_gene_names(validation_result, stage_path)
    if label_column and label_column != validation_result.file_profile.obs.label_column:
        validation_result = validate_input(stage_path, _replace_label_column(relaxed_contract, label_column))
    draft = build_contract_draft(
        validation_result.file_profile, base_contract, name or stage_path.stem, label_column, coordinates
    )
    draft_tables = merge_contract_tables(base_contract, draft.tables, output_path)
    draft_contract = Contract.model_validate(draft_tables | {"genes": Genes.from_names(gene_names)})
    draft_result = validate_input(stage_path, draft_contract)
    require_usable_stage(draft_result, "stage", ("any-file",), only_scorer_errors=True)
    downgrade_stage_errors(draft, draft_result.report)  # mutates draft.tables, so they are merged again
    final_tables = merge_contract_tables(base_contract, draft.tables, output_path)
    return write_contract_files(final_tables, gene_names, output_path), draft.notes


def _relax_contract(contract: Contract) -> Contract:
    """Copy `contract` with the defaults for raw counts, coordinates, expression and severities."""
    return contract.model_copy(
        update={"raw": Raw(), "coordinates": Coordinates(), "expression": Expression(), "severity": {}}
    )


def _replace_label_column(contract: Contract, label_column: str) -> Contract:
    return contract.model_copy(update={"labels": contract.labels.model_copy(update={"column": label_column})})


def _require_gene_names(validation_result: ValidationResult, stage_path: Path) -> list[str]:
    """Return the stage's var_names, which must be serializable as a text list."""
    gene_names = validation_result.file_profile.var.names or []
    if not can_serialize_as_list(gene_names):
        raise ContractError(
            f"{stage_path} has no genes, or blank, padded, quoted or repeated names. Fix var_names first."
        )
    return gene_names


def export_contract(
    contract: Contract, output_directory: Path, *, with_anchors: bool = False, force: bool = False
) -> list[Path]:
    """Write a self-contained copy of `contract`, and return the TOML and gene list paths.

    Unpublished anchors describe the hidden target, so they are omitted unless `with_anchors` is set.
    """
    if contract.genes.names is None:
        raise ContractError(
            f"The gene names of the panel of {contract.name} are not available. Pass them with `genes`."
        )
    make_directory(output_directory)
    output_path = output_directory / to_published_file_name(contract.name)
    require_replaceable_contract_files(output_path, list(contract.files_read), force=force)
    exported_contract = contract if with_anchors else remove_private_anchors(contract)
    return write_contract_files(
        exported_contract.model_dump(exclude_none=True), list(contract.genes.names), output_path
    )
