"""From a model's output to a checked submission: `vecheck.build_submission`."""

import logging
import warnings
from typing import Any, Literal

from anndata import AnnData

from vecheck.config.panels import resolve_gene_names
from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.pipeline.arguments import AnnDataInput, StageInputs, validate_seed
from vecheck.pipeline.batch import BatchValidator
from vecheck.pipeline.sources import validate_released_stage
from vecheck.pipeline.validate import validate_input
from vecheck.repair.build import SubmissionBuilder
from vecheck.repair.calibration import require_calibration_inputs
from vecheck.repair.model_output import parse_model_output
from vecheck.schemas import Contract, Report, VecheckError
from vecheck.schemas.arguments import validate_arguments

_logger = logging.getLogger("vecheck")


@validate_arguments
def build_submission(
    x: Any,
    contract: ContractLike,
    *,
    gene_names: Any = None,
    values: Literal["log1p", "counts"] = "log1p",
    coordinates: Any = None,
    labels: Any = None,
    against: StageInputs = None,
    calibrate: bool = False,
    seed: int = 0,
) -> AnnData:
    """Turn a model's output into a checked submission.

    It orders the genes by name, normalises counts, clips small negative values, and samples or repeats cells until
    their number is allowed. Each change is logged to the logger `vecheck`, and each warning of the check is issued
    as a `UserWarning`.

    Args:
        x: Cells × genes, as a dense or sparse array, a DataFrame, an AnnData, or anything that numpy can convert.
            It is never changed.
        contract: As for `check`.
        gene_names: The name of each column. By default, the names in `x`. Unnamed columns must be the panel, in order.
        values: `"log1p"` for log-normalised values, or `"counts"` for counts and other values on a linear scale.
        coordinates: The position of each cell, cells × 3. By default, those of an AnnData.
        labels: The type of each cell, or a mapping from obs column names to values. By default, those of an AnnData.
        against: As for `check`. Genes that `x` lacks are filled from each cell's nearest cell in the last stage.
        calibrate: Give smooth values the zeros and the spread of the last stage of `against`, and keep each gene's
            mean. Values that already look measured are left alone.
        seed: The seed of the sampling and of the calibration.

    Returns:
        An AnnData that meets the contract, ready for `write_h5ad`. `uns["vecheck"]` has the `changes`, and the
        `verdict` and the `findings` of its check.

    Raises:
        VecheckError: An argument is wrong or ambiguous, or the result would break the contract.

    Example:
        >>> cells = anndata.read_h5ad("good.h5ad")
        >>> adata = vecheck.build_submission(cells[:, :400], "T3:gata4", against="wild_type.h5ad")
        >>> adata.shape, adata.uns["vecheck"]["verdict"]
        ((2000, 500), 'valid')
    """
    validate_seed(seed)
    resolver = ContractResolver(contract)
    resolved_contract = resolve_gene_names(resolver.resolve_contract())
    _validate_values(values, resolved_contract)
    stages = BatchValidator(resolver, against).resolve_stages(None)
    stage = stages[-1] if stages else None
    if calibrate:
        require_calibration_inputs(resolved_contract, stage)
    output = parse_model_output(x, resolved_contract, gene_names, coordinates, labels)
    resolved_contract = _attach_panel_names(resolved_contract, output.gene_names, stage)
    stage_summaries = BatchValidator(ContractResolver(resolved_contract), stages).load_stage_summaries(None)
    builder = SubmissionBuilder(resolved_contract, stage, has_counts=values == "counts", seed=seed)
    adata = builder.build_adata(output, calibrate=calibrate)
    report = validate_input(adata, resolved_contract, stage_summaries=stage_summaries).report
    _report_outcome(adata, builder.changes, report)
    return adata


def _validate_values(values: str, contract: Contract) -> None:
    if values == "log1p" and contract.expression.values == "counts":
        raise VecheckError(
            f"{contract.name} takes counts, which cannot be recovered from log1p values. "
            'Pass counts, with values="counts".'
        )


def _attach_panel_names(contract: Contract, gene_names: list[str] | None, stage: AnnDataInput | None) -> Contract:
    """Take the names of a panel that has only a fingerprint from `gene_names` or from `stage`."""
    if contract.genes.names:
        return contract
    if gene_names and contract.genes.is_same_panel(gene_names):
        return contract.attach_gene_names(gene_names)
    if stage is None:
        raise VecheckError(
            f"The gene names of {contract.name} do not come with vecheck, and `x` does not have them in order. "
            "Pass a released stage as `against`, or store the gene list once with `vecheck genes add FILE`."
        )
    source = validate_released_stage(stage, "released stage", contract, requires_coordinates=False)
    return contract.attach_gene_names(source.gene_names)


def _report_outcome(adata: AnnData, changes: list[str], report: Report) -> None:
    """Raise `VecheckError` unless `report` is accepted. Otherwise store, log and warn about the outcome."""
    findings = [(finding.severity, f"{finding.message} [{finding.code}] {finding.hint}") for finding in report.findings]
    if not report.accepted:
        errors = [text for severity, text in findings if severity == "error"] or [text for _, text in findings]
        raise VecheckError("\n".join([f"The submission would be {report.verdict} on {report.contract}.", *errors]))
    adata.uns["vecheck"] = {"changes": changes, "verdict": report.verdict, "findings": [text for _, text in findings]}
    for change in changes:
        _logger.warning("%s", change)
    for severity, text in findings:
        if severity == "warning":
            warnings.warn(text, stacklevel=4)  # the caller of the wrapper that validates the arguments
