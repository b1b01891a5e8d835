"""Draft a contract from the profile of a released stage, with a note for the user on every choice."""

from dataclasses import dataclass, field
from typing import Any

from vecheck.profiling.normalization.scales import LOG1P_SCALE, RAW_COUNTS_SCALE
from vecheck.profiling.profile import FileProfile
from vecheck.rules.coords import find_misnamed_coordinates_key
from vecheck.rules.labels import find_column_alias
from vecheck.schemas import Contract, ContractError, Genes, Report
from vecheck.schemas.contract import LINEAGE_COLUMN, Expression
from vecheck.schemas.scoring import SPATIAL_METRICS
from vecheck.schemas.text import format_count, format_examples, quote_value
from vecheck.scoring.skills import exclude_metrics


@dataclass
class ContractDraft:
    """TOML tables that override the base contract, and the notes that explain them."""

    tables: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    def update_table(self, table_name: str, note: str = "", **entries: object) -> None:
        """Set `entries` in the table `table_name`, and record `note` unless it is empty."""
        self.tables.setdefault(table_name, {}).update(entries)
        if note:
            self.notes.append(note)


def choose_label_column(file_profile: FileProfile, base_contract: Contract, requested_column: str | None) -> str | None:
    """Return `requested_column`, which must exist in obs, or else detect the stage's label column."""
    columns = file_profile.obs.column_names or []
    if requested_column is None:
        return file_profile.obs.label_column or find_column_alias(base_contract.labels.column, columns)
    if requested_column not in columns:
        raise ContractError(f"obs has no column {quote_value(requested_column)}. It has {_format_names(columns)}.")
    return requested_column


def _format_names(names: list[str]) -> str:
    return format_examples(map(quote_value, names), len(names)) or "none"


def build_contract_draft(
    file_profile: FileProfile, base_contract: Contract, name: str, label_column: str | None, coordinates_key: str | None
) -> ContractDraft:
    """Draft a contract that requires the stage's gene order, exact cell count and label vocabulary."""
    cell_count = file_profile.x.scan.shape[0] if file_profile.x.scan else 0
    genes = Genes.from_names(file_profile.var.names or [""]).model_dump(include={"count", "sha256"})
    draft = ContractDraft({"name": name, "genes": genes})
    note = f"A file must have exactly {format_count(cell_count, 'cell')}, like the stage. "
    note += "To allow a range, edit [cells]."
    draft.update_table("cells", note, min=cell_count, max=cell_count)
    _set_labels(draft, file_profile, label_column)
    _set_coordinates(draft, file_profile, base_contract, coordinates_key)
    _set_scale(draft, file_profile, base_contract)
    _set_file_size_limit(draft, file_profile, base_contract)
    _drop_board_specific_scoring(draft, base_contract)
    if base_contract.knockout and base_contract.knockout not in (file_profile.var.names or ()):
        draft.tables["knockout"] = None
        draft.notes.append(f"The stage has no gene {quote_value(base_contract.knockout)}, so `knockout` was left out.")
    return draft


def _drop_board_specific_scoring(draft: ContractDraft, base_contract: Contract) -> None:
    """Drop the anchors, which describe the base's target, and with another panel also its excluded stages."""
    if base_contract.scoring.anchors:
        note = f"The anchors of {base_contract.name} describe its own target, so they were left out."
        draft.update_table("scoring", note, anchors={})
    if base_contract.scoring.excluded_stages and draft.tables["genes"]["sha256"] != base_contract.genes.sha256:
        note = f"The genes are not those of {base_contract.name}, so its excluded stages were left out."
        draft.update_table("scoring", note, excluded_stages=[])


def _set_labels(draft: ContractDraft, file_profile: FileProfile, column: str | None) -> None:
    labels = file_profile.obs.value_counts.get(column or "")
    lineages = file_profile.obs.value_counts.get(LINEAGE_COLUMN)
    draft.update_table("labels", closed=True, lineages=sorted(lineages.counts) if lineages else [])
    if not (labels and labels.counts):
        note = "No column of cell types was found, so none is required. Name one with --labels."
        draft.update_table("labels", note, required=False, vocabulary=[])
        return
    note = f"The vocabulary is the {format_count(len(labels.counts), 'label')} of obs[{quote_value(column)}]."
    if len(labels.missing_rows):
        note += " Some cells have no label, so labels are not required."
    draft.update_table(
        "labels", note, column=column, required=not len(labels.missing_rows), vocabulary=sorted(labels.counts)
    )


def _set_coordinates(
    draft: ContractDraft, file_profile: FileProfile, base_contract: Contract, requested_key: str | None
) -> None:
    usable_keys = [key for key, column_count in file_profile.storage.obsm_column_counts.items() if column_count >= 3]
    if requested_key is not None and requested_key not in usable_keys:
        raise ContractError(
            f"obsm has no array {quote_value(requested_key)} of three or more columns. "
            f"It has {_format_names(usable_keys)}."
        )
    if requested_key is None and not base_contract.coordinates.required:
        draft.notes.append(f"Coordinates are not required, as in {base_contract.name}. Name a key with --coordinates.")
        return
    base_key = base_contract.coordinates.key
    key = requested_key or (base_key if base_key in usable_keys else find_misnamed_coordinates_key(file_profile))
    if key:
        draft.update_table("coordinates", f"The coordinates are obsm[{quote_value(key)}].", key=key, required=True)
    else:
        _disable_coordinates(draft, base_contract)


def _disable_coordinates(draft: ContractDraft, base_contract: Contract) -> None:
    note = "No coordinates of three or more columns were found, so none are required. Name a key with --coordinates."
    draft.update_table("coordinates", note, required=False)
    if spatial_names := [name for name in base_contract.scoring.metrics if name in SPATIAL_METRICS]:
        note = f"These metrics need positions, so the others share their weight: {', '.join(spatial_names)}."
        scoring = exclude_metrics(base_contract, spatial_names).scoring
        draft.update_table("scoring", note, **scoring.model_dump(include={"metrics", "gate"}))


def _set_scale(draft: ContractDraft, file_profile: FileProfile, base_contract: Contract) -> None:
    diagnosis = file_profile.x.scale_diagnosis
    if diagnosis and diagnosis.has_expected_scale:  # relative to the default total; the base may differ
        if (base_contract.expression.values, base_contract.expression.target_sum) != ("log1p", Expression().target_sum):
            _set_target_sum(draft, Expression().target_sum)
        return
    if not (diagnosis and diagnosis.is_invertible) or diagnosis.is_mixed:
        return
    [scale_match] = diagnosis.scale_matches
    if scale_match.scale is RAW_COUNTS_SCALE:
        draft.update_table("expression", "X holds counts, so the contract asks for counts.", values="counts")
    elif scale_match.scale is LOG1P_SCALE and scale_match.evidence_kind == "one-total":
        _set_target_sum(draft, float(f"{scale_match.median_total:.6g}"))


def _set_target_sum(draft: ContractDraft, target_sum: float) -> None:
    note = f"X is log-normalised, and the expected library size is the stage's own, {target_sum:,.7g}."
    draft.update_table("expression", note, values="log1p", target_sum=target_sum, max_total=None)


def _set_file_size_limit(draft: ContractDraft, file_profile: FileProfile, base_contract: Contract) -> None:
    signature = file_profile.storage.file_signature
    if signature and signature.size > base_contract.limits.file_bytes:
        draft.update_table("limits", "The size cap was raised to the stage's own size.", file_bytes=signature.size)


def downgrade_stage_errors(draft: ContractDraft, report: Report) -> None:
    """Downgrade the errors in `report` to warnings, so that the contract accepts its source stage."""
    for finding in report.findings:
        if finding.severity == "error" and finding.code not in draft.tables.get("severity", {}):
            note = f"The stage itself breaks {finding.code}, so that is only a warning. {finding.message}"
            draft.update_table("severity", note, **{finding.code: "warning"})
