"""Reading of intake directories as boards: every upload that they ever recorded, with shards merged."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from vecheck.schemas import Contract, Receipt, VecheckError, built_in_contracts
from vecheck.schemas.text import format_count, quote_value
from vecheck.submissions.duplicates import SimilarityCache, UploadKey
from vecheck.submissions.settings import (
    IntakeSettings,
    compute_compatible_hashes,
    read_settings,
    read_stored_contract,
)
from vecheck.submissions.store import ReceiptStore


class Upload(NamedTuple):
    """One arrival of a file.

    `is_comparable` is true if it was scored under the board's contract and ground truth. `similar_to` is the earlier
    upload of the same directory with which intake found it to share cells.
    """

    receipt: Receipt
    received_at: datetime
    is_comparable: bool
    similar_to: str | None

    @property
    def path(self) -> str:
        """The path relative to the inbox."""
        return self.receipt.report.path


@dataclass
class Board:
    """The uploads of one contract and ground truth.

    Attributes:
        name: The contract's name, made unique among the boards.
        task: The contract's task, or None for a custom contract that version 0.1 did not store.
        directory: The first of the board's intake directories.
        ground_truth: The checksums of the target and the reference, or None if the directory does not store them.
        scoring_key: Directories with equal keys are shards of one board.
        uploads: All uploads, including those that were replaced or have left the inbox.
        private_notes: Warnings about the directories.
    """

    name: str
    task: str | None
    directory: Path
    ground_truth: tuple[str, ...] | None
    scoring_key: tuple[object, ...]
    uploads: list[Upload]
    private_notes: list[str] = field(default_factory=list)

    @property
    def is_sampled(self) -> bool:
        """Whether the number of seeds can be set. A protocol without a reference uses all cells."""
        return self.ground_truth is None or len(self.ground_truth) > 1


def read_boards(directories: Iterable[Path]) -> list[Board]:
    """Read `directories` without writing to them, and return their boards sorted by name."""
    boards: dict[tuple[object, ...], Board] = {}
    for directory in {path.resolve(): path for path in directories}.values():
        shard = _read_shard(directory)
        board = boards.setdefault(shard.scoring_key, shard)
        if board is not shard:
            board.uploads += shard.uploads
            board.private_notes += shard.private_notes
    sorted_boards = sorted(boards.values(), key=lambda board: (board.name, board.ground_truth or ()))
    for _, namesakes in groupby(sorted_boards, key=lambda board: board.name):
        _disambiguate_boards(list(namesakes))
    return sorted_boards


def _disambiguate_boards(boards: Sequence[Board]) -> None:
    """Number the boards of one contract name. Raise VecheckError unless their ground truths are known to differ."""
    if len(boards) == 1:
        return
    ground_truths = Counter(board.ground_truth for board in boards)
    if None in ground_truths or len(ground_truths) < len(boards):
        raise VecheckError(
            f"The scores in {' and '.join(str(board.directory) for board in boards)} are not comparable: all are of "
            f"{quote_value(boards[0].name)}, but under different contracts or scoring settings. "
            "Run intake on each with the same --contract, --target, --reference and --subsample."
        )
    for number, board in enumerate(boards, 1):
        board.name = f"{board.name} ({number})"
        board.private_notes.append(
            f"Warning: {board.directory} has its own target or reference, so it is the separate board {board.name}."
        )


def _read_shard(directory: Path) -> Board:
    store = ReceiptStore(directory, keep_plot_data=False)
    if not store.receipts_directory.is_dir():
        raise VecheckError(f"{directory} is not an intake directory. Pass the output of intake, not its inbox.")
    receipts = store.read_receipts()
    settings = read_settings(store)
    if settings and settings.target:
        contract = read_stored_contract(store, settings)
        ground_truth = tuple(stage.sha256 for stage in (settings.target, settings.reference) if stage)
        scoring_key = (settings.contract_sha256, contract.name, ground_truth, settings.subsample)
        board = Board(contract.name, contract.task, directory, ground_truth, scoring_key, [])
        comparable_receipts = _select_comparable_receipts(receipts.values(), settings, contract)
    else:
        board, comparable_receipts = _infer_legacy_board(directory, receipts.values())
    comparable_ids = {id(receipt) for receipt in comparable_receipts}
    board.uploads = list(_iter_uploads(receipts.values(), comparable_ids, _read_similar_paths(store)))
    receipt_paths = {path.relative_to(directory) for path in store.receipts_directory.glob("*.json")}
    if unreadable_count := len(receipt_paths - receipts.keys()):
        board.private_notes.append(
            f"Warning: {format_count(unreadable_count, 'receipt')} in {directory} could not be read. Run intake again."
        )
    return board


def _select_comparable_receipts(
    receipts: Iterable[Receipt], settings: IntakeSettings, contract: Contract
) -> list[Receipt]:
    """Select the scores that differ from `settings` at most in the number of seeds and the version of vecheck."""
    contract_hashes = compute_compatible_hashes(contract)
    return [
        receipt
        for receipt in receipts
        if receipt.contract_sha256 in contract_hashes
        and any(
            settings.model_copy(update={"seeds": seed_count}).compute_scoring_sha256(receipt.tool_version)
            == receipt.scoring_sha256
            for seed_count in {settings.seeds, len(receipt.report.seed_totals)}
        )
    ]


def _infer_legacy_board(directory: Path, receipts: Iterable[Receipt]) -> tuple[Board, list[Receipt]]:
    """Identify a board of version 0.1, which stored no settings, by the hashes of its latest score."""
    scored_receipts = [receipt for receipt in receipts if receipt.report.total is not None]
    if not scored_receipts:
        raise VecheckError(f"{directory} contains no scores. Run intake on it with --target and --reference.")
    latest_receipt = max(scored_receipts, key=lambda receipt: receipt.checked_at)
    name = latest_receipt.report.contract
    task = next((contract.task for contract in built_in_contracts() if contract.name == name), None)
    scoring_key = (latest_receipt.contract_sha256, latest_receipt.scoring_sha256)
    matches = [
        receipt for receipt in scored_receipts if (receipt.contract_sha256, receipt.scoring_sha256) == scoring_key
    ]
    return Board(name, task, directory, None, scoring_key, []), matches


def _read_similar_paths(store: ReceiptStore) -> dict[UploadKey, str | None]:
    """Return the near copies that intake stored. Version 0.1, and a run with --no-copies, stored none."""
    with suppress(FileNotFoundError, ValueError):
        cache = SimilarityCache.model_validate_json(store.similarity_cache_path.read_bytes())
        return {key: match.similar_to for key, match in cache.found}
    return {}


def _iter_uploads(
    receipts: Iterable[Receipt], comparable_ids: set[int], similar_paths: Mapping[UploadKey, str | None]
) -> Iterator[Upload]:
    """Yield an upload for each change of the bytes under a path, with the latest verdict on those bytes."""
    ordered_receipts = sorted(receipts, key=lambda receipt: (receipt.report.path, receipt.checked_at))
    latest_receipts = {
        _get_content_key(receipt): receipt
        for receipt in sorted(ordered_receipts, key=lambda receipt: receipt.report.verdict != "unchecked")
    }
    seen_keys = set()
    for key, repeated_checks in groupby(ordered_receipts, key=_get_content_key):
        first_check = next(repeated_checks)
        # If a sender restores earlier bytes, `received_at` is still the time of their first arrival.
        timestamp = first_check.checked_at if key in seen_keys else first_check.received_at
        seen_keys.add(key)
        receipt = latest_receipts[key]
        similar_path = similar_paths.get(UploadKey(receipt.report.path, receipt.content_fingerprint or ""))
        yield Upload(receipt, datetime.fromisoformat(timestamp), id(receipt) in comparable_ids, similar_path)


def _get_content_key(receipt: Receipt) -> tuple[str, str | None]:
    return receipt.report.path, receipt.sha256
