"""The settings that an output directory persists between runs: contract, anchors, ground truth and released stages."""

import hashlib
import json
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tomli_w
from pydantic import Field

from vecheck.config.panels import resolve_gene_names
from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.config.tables import write_contract_files
from vecheck.defaults import DEFAULT_SUBSAMPLE
from vecheck.fileio.outputs import make_directory, write_text_atomically
from vecheck.fileio.recognition import compute_file_sha256
from vecheck.pipeline.arguments import validate_ground_truth_options
from vecheck.schemas import AnchorError, Contract, Receipt, VecheckError, built_in_contracts, read_contract
from vecheck.schemas.base import StoredModel
from vecheck.schemas.files import can_serialize_as_list
from vecheck.schemas.loader import select_unpublished_anchors
from vecheck.schemas.scoring import Anchors, Subsample
from vecheck.scoring.skills import compute_anchor_gap
from vecheck.submissions.jobs import GroundTruthConfig
from vecheck.submissions.store import ReceiptStore

_LEGACY_DEFAULT_SUBSAMPLE = 0.1  # of versions 0.1 and 0.2
# Version 0.1 hashed every contract key that it supported. Its receipts are matched to a contract by that hash.
_VERSION_0_1_CONTRACT_KEYS: dict[str, Any] = {
    **dict.fromkeys(("name", "description", "source", "task", "phase", "severity"), True),
    "genes": {"count", "sha256"},
    "cells": {"min", "max"},
    "labels": {"required", "vocabulary", "closed", "lineages"},
    "expression": {"target_sum", "enforce"},
    "raw": {"checked"},
    "coordinates": {"required"},
    "limits": {"file_bytes", "declared_bytes", "objects", "depth", "rows", "string_bytes", "text_bytes"},
    "scoring": {"metrics", "anchors", "gate", "excluded_stages"},
}


class StageFile(NamedTuple):
    """An input file of a run. A temporary one stores an in-memory AnnData, and is deleted after the run."""

    path: Path
    is_temporary: bool = False


class ExplicitOptions(NamedTuple):
    """The options passed to a run. None selects the value stored in the output directory."""

    contract: ContractLike
    genes: Any
    target: StageFile | None
    reference: StageFile | None
    against: Sequence[StageFile] | None
    seeds: int | None
    subsample: Subsample | None
    show_score: bool | None = None


class StageRecord(StoredModel):
    """The stored identity of a stage file. `path` is null for an in-memory AnnData."""

    path: str | None
    sha256: str


class IntakeSettings(StoredModel):
    """The content of intake.json. The contract itself is stored in contracts/, under its hash."""

    schema_version: Literal[1] = 1
    contract: str
    contract_version: str | None
    contract_sha256: str
    contract_file: str | None
    contract_plugins: dict[str, str] = Field(default={}, exclude_if=operator.not_)
    target: StageRecord | None = None
    reference: StageRecord | None = None
    against: tuple[StageRecord, ...] = ()
    seeds: int = 1
    subsample: Subsample = _LEGACY_DEFAULT_SUBSAMPLE
    show_score: bool = Field(default=False, exclude_if=operator.not_)

    def compute_scoring_sha256(self, tool_version: str) -> str | None:
        """Hash all inputs other than the contract that can change a score. Return None without a ground truth."""
        if not self.target:
            return None
        reference_sha256 = self.reference and self.reference.sha256
        return _hash_json([tool_version, self.target.sha256, reference_sha256, self.subsample, self.seeds])

    @property
    def against_sha256(self) -> str | None:
        """An order-independent hash of the `against` stages, or None if there are none."""
        return _hash_json(sorted(stage.sha256 for stage in self.against)) if self.against else None

    @property
    def released_sha256(self) -> tuple[str, ...]:
        """The sorted, distinct checksums of the `against` stages and the reference."""
        return tuple(sorted({stage.sha256 for stage in (*self.against, self.reference) if stage}))


class ResolvedSettings(NamedTuple):
    """The effective settings of a run.

    `is_modified` is true if they differ from the stored ones, and `is_scoring_modified` if more than `show_score` does.
    """

    contract: Contract
    ground_truth: GroundTruthConfig | None
    stage_paths: list[Path]
    settings: IntakeSettings
    is_modified: bool
    is_scoring_modified: bool
    notes: list[str]


class _ResolvedStage(NamedTuple):
    path: Path
    record: StageRecord


def _hash_json(values: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def compute_compatible_hashes(contract: Contract) -> set[str]:
    """Return the current hash of `contract`, plus its version 0.1 hash unless it sets a key that 0.1 lacked."""
    current_hash = contract.compute_sha256()
    if contract.plugins:
        return {current_hash}
    legacy_contract = Contract.model_validate(contract.model_dump(include=_VERSION_0_1_CONTRACT_KEYS))
    if legacy_contract.compute_sha256() != current_hash:
        return {current_hash}
    scoring = contract.scoring.model_copy(update={"anchors": contract.scoring.anchors or contract.dropped_anchors})
    legacy_json = contract.model_copy(update={"scoring": scoring}).model_dump_json(include=_VERSION_0_1_CONTRACT_KEYS)
    return {current_hash, hashlib.sha256(legacy_json.encode()).hexdigest()}


def get_custom_anchors(contract: Contract) -> dict[str, Anchors]:
    """Return the anchors that the organiser set, by metric, or raise AnchorError if any is unusable.

    The challenge's published anchors are excluded, because they apply only to its hidden targets.
    """
    custom_anchors = select_unpublished_anchors(contract)
    for name, anchors in custom_anchors.items():
        try:
            compute_anchor_gap(name, anchors.floor, anchors.ceiling, contract.scoring.metrics[name].better)
        except AnchorError as error:
            raise AnchorError(f"{error} Correct or remove [scoring.anchors.{name}] in {contract.name}.") from None
    return custom_anchors


def build_anchor_notes(contract: Contract) -> list[str]:
    """Describe, for the organiser, which anchors of `contract` are used and which are ignored."""
    custom_anchors = get_custom_anchors(contract)
    notes = []
    if custom_anchors:
        notes.append(f"The contract's own anchors were used for {', '.join(custom_anchors)}.")
    if contract.scoring.anchors.keys() - custom_anchors.keys():
        notes.append(
            "The contract's published anchors were not used: they belong to the challenge's hidden target. "
            "Floors and ceilings were measured on yours."
        )
    return notes


def read_settings(receipt_store: ReceiptStore) -> IntakeSettings | None:
    """Read intake.json, or return None if the directory has none."""
    try:
        return IntakeSettings.model_validate(json.loads(receipt_store.settings_path.read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError:
        raise VecheckError(
            f"{receipt_store.settings_path} is corrupted, or was written by a later vecheck. "
            "Move it elsewhere, and pass `contract`, `target` and `reference` again."
        ) from None


def read_stored_contract(receipt_store: ReceiptStore, stored_settings: IntakeSettings) -> Contract:
    """Read the directory's own copy of its contract, and verify its hash."""
    path = receipt_store.contracts_directory / f"{stored_settings.contract_sha256}.toml"
    contract = read_contract(path) if path.is_file() else None
    if contract is None or contract.compute_sha256() != stored_settings.contract_sha256:
        raise VecheckError(f"The stored contract {path} was modified or removed. Specify a contract with `contract`.")
    is_built_in = any(board.name == contract.name for board in built_in_contracts())
    return contract.model_copy(
        update={"file": stored_settings.contract_file, "load_specifier": contract.name if is_built_in else None}
    )


def _find_receipt_contract(receipt: Receipt, project_contract: Contract, receipt_store: ReceiptStore) -> Contract:
    for contract in (project_contract, *built_in_contracts()):
        if contract.name == receipt.report.contract and receipt.contract_sha256 in compute_compatible_hashes(contract):
            return contract
    raise VecheckError(
        f"The receipts in {receipt_store.directory} were created under the contract {receipt.report.contract!r}, "
        "which is not stored there. Specify it with `contract`. It is then stored for later runs."
    )


def _resolve_contract(
    explicit_options: ExplicitOptions,
    stored_settings: IntakeSettings | None,
    receipts: Sequence[Receipt],
    receipt_store: ReceiptStore,
) -> tuple[Contract, list[str]]:
    """Return the contract of the run, and any notes about it for the organiser."""
    if explicit_options.contract is not None or not (stored_settings or receipts):
        return ContractResolver(explicit_options.contract, explicit_options.genes).resolve_contract(), []
    project_contract = ContractResolver().resolve_contract()
    if stored_settings:
        contract = read_stored_contract(receipt_store, stored_settings)
    else:
        latest_receipt = max(receipts, key=lambda receipt: receipt.checked_at)
        contract = _find_receipt_contract(latest_receipt, project_contract, receipt_store)
    notes = _build_contract_change_notes(project_contract, contract)
    return ContractResolver(contract, explicit_options.genes).resolve_contract(), notes


def _build_contract_change_notes(project_contract: Contract, stored_contract: Contract) -> list[str]:
    if (
        project_contract.file
        and project_contract.name == stored_contract.name
        and project_contract.compute_sha256() != stored_contract.compute_sha256()
    ):
        return [
            f"Warning: {project_contract.file} has changed, and the output directory keeps its stored contract. "
            "To use the file, pass it as `contract`."
        ]
    return []


def _hash_stage(stage: StageFile, role: str) -> _ResolvedStage:
    try:
        sha256 = compute_file_sha256(stage.path)
    except OSError as error:
        raise VecheckError(f"Cannot read the {role} {stage.path}: {error.strerror}. Check the path.") from None
    stored_path = None if stage.is_temporary else str(stage.path.absolute())
    return _ResolvedStage(stage.path, StageRecord(path=stored_path, sha256=sha256))


def _verify_stored_stage(record: StageRecord, role: str, parameter_names: str) -> _ResolvedStage:
    if record.path is None:
        reason = "was an in-memory AnnData"
    elif not Path(record.path).is_file():
        reason = f"is no longer at {record.path}"
    elif _hash_stage(StageFile(Path(record.path)), role).record.sha256 != record.sha256:
        reason = f"at {record.path} has changed"
    else:
        return _ResolvedStage(Path(record.path), record)
    raise VecheckError(f"The {role} of this output directory {reason}. Specify the one to use with {parameter_names}.")


def _resolve_ground_truth_stages(
    explicit_options: ExplicitOptions, stored_settings: IntakeSettings | None
) -> dict[str, _ResolvedStage]:
    """Return the stages under the keys "target" and, if there is one, "reference". Without a target, return none."""
    if explicit_options.target:
        stages = {"target": explicit_options.target, "reference": explicit_options.reference}
        return {role: _hash_stage(stage, role) for role, stage in stages.items() if stage}
    if stored_settings and stored_settings.target:
        records = {"target": stored_settings.target, "reference": stored_settings.reference}
        parameter_names = "`target` and `reference`" if stored_settings.reference else "`target`"
        return {role: _verify_stored_stage(record, role, parameter_names) for role, record in records.items() if record}
    return {}


def _resolve_released_stages(
    explicit_options: ExplicitOptions, stored_settings: IntakeSettings | None, contract: Contract
) -> list[_ResolvedStage]:
    role = "released stage"
    if explicit_options.against is not None:
        return [_hash_stage(stage, role) for stage in explicit_options.against]
    if stored_settings:
        return [_verify_stored_stage(record, role, "`against`") for record in stored_settings.against]
    return [_hash_stage(StageFile(path), role) for path in ContractResolver(contract).resolve_stage_paths()]


def _build_ground_truth_config(stages: dict[str, _ResolvedStage], settings: IntakeSettings) -> GroundTruthConfig | None:
    if not stages:
        return None
    checksums = {stage.path: stage.record.sha256 for stage in stages.values()}
    reference_path = stages["reference"].path if "reference" in stages else None
    return GroundTruthConfig(stages["target"].path, reference_path, settings.subsample, settings.seeds, checksums)


def _build_initial_settings(receipts: Sequence[Receipt]) -> dict[str, Any]:
    """Return the defaults of a directory without intake.json. One that has scores is from version 0.1."""
    has_scores = any(receipt.report.total is not None for receipt in receipts)
    return {"subsample": _LEGACY_DEFAULT_SUBSAMPLE if has_scores else DEFAULT_SUBSAMPLE}


def resolve_intake_settings(
    explicit_options: ExplicitOptions, receipts: Sequence[Receipt], receipt_store: ReceiptStore
) -> ResolvedSettings:
    """Resolve each setting by precedence: explicit option, stored setting, project configuration, default."""
    stored_settings = read_settings(receipt_store)
    contract, notes = _resolve_contract(explicit_options, stored_settings, receipts, receipt_store)
    contract = resolve_gene_names(contract)
    sampling_options = {"seeds": explicit_options.seeds, "subsample": explicit_options.subsample}
    validate_ground_truth_options(contract, explicit_options.target, explicit_options.reference, **sampling_options)
    ground_truth_stages = _resolve_ground_truth_stages(explicit_options, stored_settings)
    released_stages = _resolve_released_stages(explicit_options, stored_settings, contract)
    settings = IntakeSettings.model_validate(
        dict(stored_settings or _build_initial_settings(receipts))
        | contract.get_identity_fields()
        | {name: value for name, value in sampling_options.items() if value is not None}
        | {"reference": None}
        | {role: stage.record for role, stage in ground_truth_stages.items()}
        | {"against": [stage.record for stage in released_stages]}
        | ({} if explicit_options.show_score is None else {"show_score": explicit_options.show_score})
    )
    return ResolvedSettings(
        contract=contract,
        ground_truth=_build_ground_truth_config(ground_truth_stages, settings),
        stage_paths=[stage.path for stage in released_stages],
        settings=settings,
        is_modified=settings != stored_settings,
        is_scoring_modified=(
            stored_settings is None
            or settings != stored_settings.model_copy(update={"show_score": settings.show_score})
        ),
        notes=notes,
    )


def _write_standalone_contract(contract: Contract, path: Path) -> None:
    """Write every key, so that the stored contract depends on neither the organiser's files nor a built-in board."""
    table = contract.model_dump(exclude_none=True)
    gene_names = list(contract.genes.names or ())
    make_directory(path.parent)
    if can_serialize_as_list(gene_names):
        write_contract_files(table, gene_names, path)
    else:
        write_text_atomically(path, tomli_w.dumps(table))


def save_intake_settings(resolved_settings: ResolvedSettings, receipt_store: ReceiptStore) -> None:
    """Store the contract, and log and store the settings if they were modified."""
    settings = resolved_settings.settings
    contract_path = receipt_store.contracts_directory / f"{settings.contract_sha256}.toml"
    _write_standalone_contract(resolved_settings.contract, contract_path)
    if resolved_settings.is_modified:
        receipt_store.log_event("settings", **settings.model_dump(exclude={"schema_version"}))
        receipt_store.write_model(receipt_store.settings_path, settings)
