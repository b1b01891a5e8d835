"""Validate a released stage as a target, a reference or a baseline source. The limits of a submission do not apply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vecheck.arrays import MAX_FLOAT32_EXP_INPUT, IndexArray, compute_median
from vecheck.config.panels import resolve_gene_names
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.arguments import AnnDataInput, to_optional_path
from vecheck.pipeline.validate import ValidationResult, validate_input
from vecheck.profiling.profile import FileProfile
from vecheck.rules.engine import run_rules
from vecheck.rules.registry import RULE_REGISTRY, RuleScope
from vecheck.rules.strip_policy import get_blocking_errors
from vecheck.schemas import Contract, Finding, VecheckError
from vecheck.schemas.contract import Raw
from vecheck.schemas.text import format_count, format_examples, quote_value

# A stage is renormalized if the panel retains less of a cell's counts. The boards' 497 and 498 genes retain over 99%.
_MIN_RETAINED_COUNT_FRACTION = 0.9


@dataclass(frozen=True)
class ValidatedSource:
    """A validated input, with what is needed to load its panel genes."""

    validation_result: ValidationResult
    role: str = "prediction"  # its name in messages
    panel_columns: IndexArray | None = None  # None if the columns are exactly the panel
    warnings: tuple[Finding, ...] = ()  # of a released stage
    retained_count_fraction: float = 1.0  # the median fraction of a cell's counts that is in the panel

    @property
    def cell_count(self) -> int:
        """The number of rows of X."""
        assert self.validation_result.file_profile.x.scan
        return self.validation_result.file_profile.x.scan.shape[0]

    @property
    def gene_names(self) -> list[str]:
        """The gene names in panel order."""
        names = self.validation_result.file_profile.var.names or []
        return names if self.panel_columns is None else [names[column] for column in self.panel_columns]

    @property
    def needs_normalization(self) -> bool:
        """Whether subsetting to the panel drops so many counts that the cells must be renormalized."""
        return self.retained_count_fraction < _MIN_RETAINED_COUNT_FRACTION

    @property
    def notes(self) -> tuple[str, ...]:
        """The caveats to display with any score that uses this stage."""
        notes = [
            f"Warning: the {self.role} is suspect, and so is any score on it. {warning.message} [{warning.code}]"
            for warning in self.warnings
        ]
        return (*notes, self.normalization_note) if self.needs_normalization else tuple(notes)

    @property
    def normalization_note(self) -> str:
        """The note that the stage was renormalized."""
        return (
            f"The {self.role} has more genes than the panel, which holds {self.retained_count_fraction:.0%} of a "
            "cell's counts. Its cells were normalised again after the cut to the panel."
        )


class GroundTruth(NamedTuple):
    """The validated target and reference of a score."""

    target: ValidatedSource
    reference: ValidatedSource

    @property
    def notes(self) -> tuple[str, ...]:
        """The caveats of both stages."""
        return (*self.target.notes, *self.reference.notes)


def validate_ground_truth(
    target: AnnDataInput,
    reference: AnnDataInput | None,
    contract: Contract,
    panel: Sequence[str] | None = None,
    read_options: ReadOptions | None = None,
) -> GroundTruth:
    """Validate both stages. Without `panel`, the target supplies it.

    They are validated in turn, because two threads that parse HDF5 contend for its lock and take twice as long.
    """
    if reference is None:
        raise VecheckError(f"{contract.name} needs `reference`: the last observed stage, or the wild type.")
    target_source = validate_released_stage(target, "target", contract, panel, read_options=read_options)
    reference_source = validate_released_stage(
        reference, "reference", contract, target_source.gene_names, read_options=read_options
    )
    return GroundTruth(target_source, reference_source)


def validate_released_stage(
    stage: AnnDataInput,
    role: str,
    contract: Contract,
    panel: Sequence[str] | None = None,
    *,
    requires_coordinates: bool = True,
    read_options: ReadOptions | None = None,
) -> ValidatedSource:
    """Validate `stage`, and locate the genes of `panel`, or of the contract's panel, among its columns.

    Raises:
        VecheckError: The stage has an error or no cells, or a panel gene is missing or duplicated.
    """
    stage_contract = contract.model_copy(update={"raw": Raw(layer=contract.raw.layer)})
    label = None if to_optional_path(stage) else "(in memory)"
    result = validate_input(stage, stage_contract, read_options, label, is_submission=False)
    if not requires_coordinates:
        result = result._replace(file_profile=_drop_invalid_coordinates(result.file_profile))
    warnings = require_usable_stage(result, role, ("any-file", "scale"))
    profile = result.file_profile
    if profile.var.matches_panel:
        return ValidatedSource(result, role, None, warnings)
    panel_columns = _find_panel_columns(profile.var.names or [], f"{role} {result.report.path}", contract, panel)
    return ValidatedSource(result, role, panel_columns, warnings, _estimate_retained_fraction(profile, panel_columns))


def _drop_invalid_coordinates(profile: FileProfile) -> FileProfile:
    """Remove non-finite coordinates and non-blocking read errors from `profile`."""
    is_finite = profile.coordinates is not None and np.isfinite(profile.coordinates).all()
    return profile._replace(
        storage=profile.storage._replace(read_errors=get_blocking_errors(profile)),
        coordinates=profile.coordinates if is_finite else None,
    )


def require_usable_stage(
    validation_result: ValidationResult, role: str, scopes: Sequence[RuleScope], *, only_scorer_errors: bool = False
) -> tuple[Finding, ...]:
    """Run the rules in `scopes` and return the warnings. Raise `VecheckError` for an error or an empty stage."""
    path = validation_result.report.path
    profile = validation_result.file_profile
    findings = run_rules(profile, validation_result.contract, path, scopes).report.findings
    errors = [
        f"{finding.message} [{finding.code}]"
        for finding in findings
        if finding.severity == "error" and (RULE_REGISTRY[finding.code].scorer_refuses or not only_scorer_errors)
    ]
    if errors:
        raise VecheckError(f"The {role} {path} cannot be used. {' '.join(errors)} Give a released stage, unedited.")
    if not (profile.x.scan and profile.x.scan.shape[0]):
        raise VecheckError(f"The {role} {path} has no cells. Give a released stage.")
    return tuple(finding for finding in findings if finding.severity == "warning")


def _estimate_retained_fraction(profile: FileProfile, panel_columns: IndexArray) -> float:
    """Return the median fraction of a cell's counts in `panel_columns`.

    A stage on a wrong scale gives 1, because renormalization would hide that defect.
    """
    scan = profile.x.scan
    if not (scan and profile.x.scale_diagnosis and profile.x.scale_diagnosis.has_expected_scale):
        return 1.0
    totals = scan.cell_totals[scan.sample.cell_indices]
    panel_values = scan.sample.rows[:, panel_columns].clip(max=MAX_FLOAT32_EXP_INPUT)
    panel_totals = np.expm1(panel_values, dtype=np.float64).sum(axis=1)
    return compute_median(panel_totals[totals > 0] / totals[totals > 0]) if totals.any() else 1.0


def _find_panel_columns(
    gene_names: list[str], stage_description: str, contract: Contract, panel: Sequence[str] | None
) -> IndexArray:
    panel = panel or resolve_gene_names(contract).genes.names
    if panel is None:
        raise VecheckError(
            f"The {stage_description} does not have exactly the {contract.genes.count:,} genes of {contract.name}. "
            "Name its board with `contract`, or pass the panel with `genes` so that its genes can be selected."
        )
    columns_by_name: dict[str, list[int]] = {name: [] for name in panel}
    for column, name in enumerate(gene_names):
        columns_by_name.get(name, []).append(column)
    missing_names = [name for name, columns in columns_by_name.items() if not columns]
    duplicate_names = [name for name, columns in columns_by_name.items() if len(columns) > 1]
    if names := missing_names or duplicate_names:
        raise VecheckError(
            f"The {stage_description} {'lacks' if missing_names else 'repeats'} {format_count(len(names), 'gene')} "
            f"of {contract.name}: {format_examples(map(quote_value, names), len(names))}. "
            "Pass a stage of this board, or name another board with `contract`."
        )
    return np.array([columns_by_name[name][0] for name in panel])
