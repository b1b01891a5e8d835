"""Rescoring of receipts from their stored raw metric values, after a change of only the weights in the contract."""

import hashlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import cycle
from pathlib import Path

from pydantic import RootModel

from vecheck.config.tables import to_published_file_name
from vecheck.schemas import Contract, FileScore, Receipt, Report, Skill, VecheckError, read_contract
from vecheck.schemas.scores import GroupRawValues
from vecheck.scoring.skills import MetricValues, compute_skill_table, exclude_metrics
from vecheck.submissions.store import ReceiptStore

_WEIGHTED_GROUP_FIELDS = ("total", "metrics", "unchanged")
_WEIGHTED_FILE_FIELDS = (*_WEIGHTED_GROUP_FIELDS, "seed_totals", "seed_points", "spread", "noise")


class StoredRawValues(RootModel[tuple[GroupRawValues, ...]]):
    """The raw values of one upload, for each scored group in order."""


def _compute_unweighted_sha256(contract: Contract) -> str:
    metrics = {name: metric.model_copy(update={"weight": 1.0}) for name, metric in contract.scoring.metrics.items()}
    scoring = contract.scoring.model_copy(update={"metrics": metrics})
    return contract.model_copy(update={"scoring": scoring}).compute_sha256()


class ReceiptReweighter:
    """Stores the raw values of the scores under `contract`, and converts receipts from contracts with other weights."""

    def __init__(self, contract: Contract, receipt_store: ReceiptStore) -> None:
        self._contract = contract
        self._store = receipt_store
        self._identity_fields = contract.get_identity_fields()
        self._unweighted_sha256 = _compute_unweighted_sha256(contract)
        self._convertible_hashes = set(self._iter_convertible_hashes())

    def _iter_convertible_hashes(self) -> Iterator[str]:
        for path in self._store.contracts_directory.glob("*.toml"):
            if path.stem != self._identity_fields["contract_sha256"]:
                with suppress(VecheckError):  # the uploads of an unreadable contract are checked again
                    contract = read_contract(path)
                    if _compute_unweighted_sha256(contract) == self._unweighted_sha256:
                        yield contract.compute_sha256()

    def _get_raw_values_path(self, receipt: Receipt) -> Path:
        key = f"{receipt.sha256} {receipt.scoring_sha256} {self._unweighted_sha256}"
        return self._store.raw_values_directory / f"{hashlib.sha256(key.encode()).hexdigest()}.json"

    def write_raw_values(self, receipt: Receipt, raw_values: tuple[GroupRawValues, ...]) -> None:
        """Store the raw values behind the score of `receipt`."""
        self._store.write_model(self._get_raw_values_path(receipt), StoredRawValues(raw_values), indent=None)

    def select_receipts(self, receipts: Mapping[Path, Receipt]) -> list[Path]:
        """Return the paths of the latest verdict on each version of each upload, if only its weights are stale."""
        latest_paths = {
            (receipt.report.path, receipt.sha256): path
            for path, receipt in sorted(receipts.items(), key=lambda item: item[1].checked_at)
            if receipt.report.verdict != "unchecked"
        }
        return [path for path in latest_paths.values() if receipts[path].contract_sha256 in self._convertible_hashes]

    def convert_receipt(self, receipt: Receipt) -> Receipt | None:
        """Return `receipt` as a check under the new contract would give it, or None if that needs the upload."""
        report = receipt.report
        if self._quotes_former_name(report):
            return None
        if report.total is not None:
            try:
                raw_values = StoredRawValues.model_validate_json(self._get_raw_values_path(receipt).read_bytes()).root
                report = _rescore_file(report, raw_values, self._contract)
            except FileNotFoundError, ValueError:
                return None
        # The receipts of a path are ordered by this time, and the new one must directly follow the one it supersedes.
        checked_at = datetime.fromisoformat(receipt.checked_at) + timedelta(microseconds=1)
        return receipt.model_copy(
            update={
                "report": report.model_copy(update=self._identity_fields),
                "contract_sha256": self._identity_fields["contract_sha256"],
                "checked_at": checked_at.isoformat(timespec="microseconds"),
            }
        )

    def _quotes_former_name(self, report: Report) -> bool:
        """Return whether the contract was renamed, and a finding or a note may contain its former name or file."""
        former_names = {report.contract} - {self._contract.name}
        former_specifier = to_published_file_name(report.contract) if report.contract_file else report.contract
        former_names |= {former_specifier} - {self._contract.load_specifier}
        texts = [*report.notes, *(text for finding in report.findings for text in (finding.message, finding.hint))]
        return any(name in text for name in former_names for text in texts)


def _rescore_file(file_score: FileScore, raw_values: Sequence[GroupRawValues], contract: Contract) -> FileScore:
    from vecheck.scoring.groups import ScoredGroup, aggregate_group_scores  # a run that only validates must not load it

    report = file_score.to_report()
    scores = [_rescore_group(report, group_values, contract) for group_values in raw_values]
    groups = list(file_score.groups)
    if groups:
        indices = [index for index, group in enumerate(groups) if group.total is not None]
        scored_groups = []
        for index, score, group_values in zip(indices, scores, raw_values, strict=True):
            group = groups[index]
            groups[index] = group.model_copy(update={name: getattr(score, name) for name in _WEIGHTED_GROUP_FIELDS})
            score = score.model_copy(update={"unusable_anchors": group.unusable_anchors})
            scored_groups.append(ScoredGroup(group.group, score, group_values.seeds))
        scores = [aggregate_group_scores(scored_groups, contract.scoring.metrics)]
    [new_score] = scores
    updates = {name: getattr(new_score, name) for name in _WEIGHTED_FILE_FIELDS}
    return file_score.model_copy(update=updates | {"groups": tuple(groups)})


def _rescore_group(report: Report, raw_values: GroupRawValues, contract: Contract) -> FileScore:
    from vecheck.scoring.protocol import aggregate_seed_scores, estimate_sampling_noise

    contract = exclude_metrics(contract, contract.scoring.metrics.keys() - raw_values.floors[0].keys())

    def compute_tables(samples: Sequence[MetricValues]) -> list[Skill]:
        anchors = cycle(zip(raw_values.floors, raw_values.ceilings, strict=True))
        return [compute_skill_table(values, *next(anchors), contract) for values in samples]

    score = aggregate_seed_scores(report, [(table, {}) for table in compute_tables(raw_values.prediction)])
    half_sample_tables = compute_tables(raw_values.half_samples)
    return score.model_copy(
        update={
            "unchanged": statistics.fmean(table.total for table in compute_tables(raw_values.unchanged)),
            "noise": estimate_sampling_noise(half_sample_tables, score) if half_sample_tables else None,
        }
    )
