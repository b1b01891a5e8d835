"""Detect inputs with identical content, independently of their layout and compression."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.groups import read_group_rows
from vecheck.pipeline.validate import ValidationResult, validate_input
from vecheck.profiling.matrix_scan import compute_cell_hashes
from vecheck.profiling.profile import OverlapProfile
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.panel import compute_panel_fingerprint


def compute_content_fingerprint(validation_result: ValidationResult) -> str:
    """Hash the scored content: gene names, X as float32, coordinates and groups. Receipts store it: never change it."""
    profile = validation_result.file_profile
    with validation_result.reopen_x_matrix() as matrix:
        hashes = compute_cell_hashes(matrix, ReadOptions(thread_count=1))
    header = f"{matrix.shape} {compute_panel_fingerprint(profile.var.names or [])}"
    digest = hashlib.sha256(header.encode() + hashes.astype("<u8").tobytes())
    if profile.coordinates is not None:
        digest.update((profile.coordinates + 0).astype("<f4").tobytes())  # adding 0 converts -0.0 to 0.0
    if validation_result.contract.group_columns:  # the same cells in other groups get another score
        for key, rows in (read_group_rows(validation_result) or {}).items():
            digest.update(repr((key, len(rows))).encode() + rows.astype("<i8").tobytes())
    return digest.hexdigest()


@dataclass
class _FileRecord:
    label: str
    path: Path
    contract: Contract
    fingerprint: str | None  # computed on demand


class BatchDuplicateTracker:
    """Finds duplicates within a batch. Only files with equal matrix summaries are read again for a fingerprint."""

    def __init__(self) -> None:
        self._records_by_summary: dict[tuple[object, ...], list[_FileRecord]] = {}

    def record_result(self, validation_result: ValidationResult, *, is_temporary: bool = False) -> ValidationResult:
        """Return `validation_result`, with a finding if it duplicates an earlier file.

        With `is_temporary`, the fingerprint is computed immediately, because the file cannot be read later.
        """
        report = validation_result.report
        summary = report.matrix
        if not summary or validation_result.file_profile.storage.read_errors:
            return validation_result
        key = (summary.cells, summary.genes, summary.nonzero, summary.max, f"{summary.mean or 0:.5g}")
        records = self._records_by_summary.setdefault(key, [])
        fingerprint = _try_compute_fingerprint(validation_result) if records or is_temporary else None
        for record in records:
            if not record.fingerprint:
                record.fingerprint = _try_compute_fingerprint(validate_input(record.path, record.contract))
            if fingerprint and fingerprint == record.fingerprint:
                return _add_duplicate_finding(validation_result, record.label)
        records.append(_FileRecord(report.path, validation_result.path, validation_result.contract, fingerprint))
        return validation_result


def _try_compute_fingerprint(result: ValidationResult) -> str | None:
    with suppress(VecheckError):  # a file that was modified or deleted after its validation is not a duplicate
        return compute_content_fingerprint(result) if result.file_profile.x.scan else None
    return None


def _add_duplicate_finding(result: ValidationResult, original_label: str) -> ValidationResult:
    profile = result.file_profile._replace(overlap=OverlapProfile(duplicate_of=original_label))
    return result.replace_profile(profile)
