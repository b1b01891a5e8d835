"""Conversion of receipts to ranked submissions, and comparison of two rankings."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vecheck.schemas import Receipt, Submission
from vecheck.schemas.receipt import SubmissionRevision, UploadMetadata
from vecheck.scoring.ranking import rank_file_scores
from vecheck.submissions.duplicates import DuplicateIndex, SimilarityMatch, UploadKey

type _ScoringKey = tuple[str, str | None]  # scores are comparable only if their keys are equal

_RECEIPT_METADATA_FIELDS = (*UploadMetadata.model_fields, "tool_version", "received_at", "evidence")


def _get_scoring_key(receipt: Receipt) -> _ScoringKey:
    return receipt.contract_sha256, receipt.scoring_sha256


def _find_latest_scoring_key(receipts: Iterable[Receipt]) -> _ScoringKey | None:
    scored_receipts = [receipt for receipt in receipts if receipt.report.total is not None]
    if not scored_receipts:
        return None
    return _get_scoring_key(max(scored_receipts, key=lambda receipt: receipt.checked_at))


def rank_submissions(
    receipts: Mapping[Path, Receipt], duplicate_index: DuplicateIndex, similarities: Mapping[UploadKey, SimilarityMatch]
) -> list[Submission]:
    """Convert `receipts`, keyed by relative receipt path, to submissions sorted by rank.

    A score is included and ranked only if its contract and scoring hashes equal those of the most recent score.
    """
    latest_key = _find_latest_scoring_key(receipts.values())
    submissions = []
    for receipt_path, receipt in receipts.items():
        report = receipt.report if _get_scoring_key(receipt) == latest_key else receipt.report.remove_score()
        upload = UploadKey(receipt.report.path, receipt.content_fingerprint or "")
        fields = (
            dict(report)
            | {name: getattr(receipt, name) for name in _RECEIPT_METADATA_FIELDS}
            | {"receipt": receipt_path.as_posix(), "repeat_of": duplicate_index.find_original_path(receipt)}
            | similarities.get(upload, SimilarityMatch())._asdict()
        )
        submissions.append(Submission.model_validate(fields))
    return sorted(rank_file_scores(submissions), key=lambda submission: (submission.rank or math.inf, submission.path))


def find_revisions(before: Sequence[Submission], after: Sequence[Submission]) -> tuple[SubmissionRevision, ...]:
    """List the submissions in `after` that are new, or whose verdict or rank differs from `before`."""
    previous_states = {submission.receipt: (submission.verdict, submission.rank) for submission in before}
    revisions = []
    for submission in after:
        old_verdict, old_rank = previous_states.get(submission.receipt, (None, None))
        if (old_verdict, old_rank) != (submission.verdict, submission.rank):
            revisions.append(
                SubmissionRevision(
                    path=submission.path,
                    old_verdict=old_verdict,
                    new_verdict=submission.verdict,
                    old_rank=old_rank,
                    new_rank=submission.rank,
                )
            )
    return tuple(revisions)
