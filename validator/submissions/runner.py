"""One intake run: validation of the new and stale uploads in an inbox, and the update of the output directory."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vecheck.defaults import __version__
from vecheck.pipeline.arguments import format_path
from vecheck.pipeline.private_findings import REPEAT_CODE, add_repeat_finding, build_inactive_severity_notes
from vecheck.schemas import Intake, Receipt, Submission, VecheckError
from vecheck.schemas.text import format_count
from vecheck.submissions.duplicates import (
    DuplicateIndex,
    SimilarityMatch,
    UploadKey,
    find_similar_uploads,
    sort_by_arrival,
)
from vecheck.submissions.inbox import ArrivalIndex, ArrivalRecord, Inbox, read_arrivals, update_arrivals
from vecheck.submissions.isolation import LocalExecutor, build_worker_config
from vecheck.submissions.jobs import JobExecutor, JobResult, SubmissionJob, WorkerLimits
from vecheck.submissions.ranking import find_revisions, rank_submissions
from vecheck.submissions.reweighting import ReceiptReweighter
from vecheck.submissions.settings import (
    ExplicitOptions,
    build_anchor_notes,
    compute_compatible_hashes,
    resolve_intake_settings,
    save_intake_settings,
)
from vecheck.submissions.store import ReceiptStore, format_timestamp
from vecheck.threads import ProgressCallback

type _JobResults = Iterator[tuple[SubmissionJob, JobResult]]

_INCOMPLETE_UPLOAD_CODES = {"file-changed", "file-locked"}


class RunOptions(NamedTuple):
    """The inputs of a run that the output directory does not store."""

    inbox: Inbox
    executor: JobExecutor
    worker_limits: WorkerLimits
    detect_copies: bool


class _IntakeRun:
    """The state of one run. With a `dry_run_directory`, workers write there and the store is not modified.

    Attributes:
        upload_names: The path of each upload relative to the inbox, keyed by its relative receipt path.
        current_receipts: The receipts of the uploads now in the inbox, with the same keys.
        all_receipts: Every receipt, including those of superseded and removed uploads.
        first_arrival_times: The earliest `received_at` of each (upload path, checksum) pair.
    """

    def __init__(
        self,
        run_options: RunOptions,
        receipt_store: ReceiptStore,
        explicit_options: ExplicitOptions,
        dry_run_directory: Path | None,
    ) -> None:
        self.inbox, self.executor, worker_limits, detect_copies = run_options
        self.store = receipt_store
        self.is_dry_run = dry_run_directory is not None
        self.checked_count = 0
        self.are_settings_saved = False

        self.stored_receipts = receipt_store.read_receipts()
        self.all_receipts = list(self.stored_receipts.values())
        self.first_arrival_times = {
            (receipt.report.path, receipt.sha256): receipt.received_at
            for receipt in reversed(sort_by_arrival(self.all_receipts))
        }

        resolved = resolve_intake_settings(explicit_options, self.all_receipts, receipt_store)
        temp_directory = dry_run_directory or receipt_store.temp_directory
        self.resolved_settings = resolved
        self.worker_config = replace(
            build_worker_config(
                resolved.contract, temp_directory, worker_limits, resolved.ground_truth, resolved.stage_paths
            ),
            compute_sketches=detect_copies and not self.is_dry_run,
            detect_target_leaks=True,
        )
        self.notes = [*resolved.notes, *(build_anchor_notes(resolved.contract) if resolved.ground_truth else ())]
        if not resolved.ground_truth:
            has_stage = bool(resolved.stage_paths)
            self.notes += build_inactive_severity_notes(resolved.contract, has_target=False, has_stage=has_stage)
        self.contract_hashes = compute_compatible_hashes(resolved.contract)
        self.scoring_sha256 = resolved.settings.compute_scoring_sha256(__version__)
        self.reweighter = ReceiptReweighter(self.worker_config.contract, receipt_store)

        self.listed_at = time.time()
        signatures = self.inbox.list_uploads()
        self.upload_names = {receipt_store.get_relative_receipt_path(name): name for name in signatures}
        self.arrivals = update_arrivals(
            {str(receipt_path): signatures[name] for receipt_path, name in self.upload_names.items()},
            read_arrivals(receipt_store.arrivals_path),
        )
        self.current_receipts = {
            path: self.stored_receipts[path] for path in self.upload_names if path in self.stored_receipts
        }

    def _has_irreproducible_score(self, receipt: Receipt) -> bool:
        """Return whether `receipt` has a score that must be preserved, because no target is configured to redo it."""
        return receipt.report.total is not None and self.scoring_sha256 is None

    def _find_recheck_reason(self, receipt: Receipt | None) -> str | None:
        """Return the event log's reason for checking a file even if its content is unchanged, or None."""
        if receipt is None:
            return "new"
        if receipt.report.verdict == "unchecked":
            return "unchecked"
        if receipt.contract_sha256 not in self.contract_hashes:
            return "contract"
        if self._has_irreproducible_score(receipt):
            return None
        fingerprint = receipt.content_fingerprint
        uses_ground_truth = receipt.report.accepted or receipt.scoring_sha256
        conditions = {
            "version": receipt.tool_version != __version__,
            "against": receipt.against_sha256 != self.resolved_settings.settings.against_sha256,
            "scoring": uses_ground_truth and receipt.scoring_sha256 != self.scoring_sha256,
            "copies": self.worker_config.compute_sketches and fingerprint and not self.store.has_sketches(fingerprint),
        }
        return next((reason for reason, applies in conditions.items() if applies), None)

    def _build_jobs(self) -> dict[SubmissionJob, Path]:
        """Map each required job to its relative receipt path, in arrival order."""
        jobs = {}
        for key, arrival in self.arrivals.items():
            receipt_path = Path(key)
            name = self.upload_names[receipt_path]
            receipt = self.current_receipts.get(receipt_path)
            cached_sha256 = receipt.sha256 if receipt and not self._find_recheck_reason(receipt) else None
            if cached_sha256 is None or cached_sha256 != arrival.sha256:
                jobs[SubmissionJob(self.inbox.locate_upload(name), format_path(name), cached_sha256)] = receipt_path
        return jobs

    def check_uploads(self, progress: ProgressCallback | None) -> None:
        """Run the required jobs and record their results. Settings are saved once the ground truth proves usable."""
        self._save_arrivals()
        self._reweight_receipts()
        if jobs := self._build_jobs():
            self._run_jobs(jobs, progress)
        else:
            self._save_settings(is_ground_truth_usable=False)
        self._save_arrivals()

    def _reweight_receipts(self) -> None:
        """Rescore each receipt that is stale only in its weights, also if its upload was replaced or removed."""
        reweighted_count = 0
        for receipt_path in self.reweighter.select_receipts(self.stored_receipts):
            receipt = self.reweighter.convert_receipt(self.store.read_complete_receipt(receipt_path))
            if receipt and self._find_recheck_reason(receipt) in (None, "copies"):
                has_current_score = receipt.report.total is not None and receipt.scoring_sha256 == self.scoring_sha256
                self._save_settings(is_ground_truth_usable=has_current_score)
                self._add_receipt(receipt_path, receipt, "weights")
                reweighted_count += 1
        if reweighted_count:
            receipts = format_count(reweighted_count, "receipt")
            self.notes.append(f"Only the weights changed, so the stored metrics were used for {receipts}.")

    def _run_jobs(self, jobs: dict[SubmissionJob, Path], progress: ProgressCallback | None) -> None:
        with closing(self.executor.run_jobs(list(jobs), self.worker_config, self.notes)) as job_results:
            results = self._store_sketches(job_results)
            if REPEAT_CODE in self.worker_config.contract.severity:  # an original must be recorded before its repeats
                results = _restore_job_order(results, jobs)
            for completed_count, (job, result) in enumerate(results, 1):
                self._save_settings(is_ground_truth_usable=True)  # a supervisor validates it before it starts any job
                self._record_result(jobs[job], job, result)
                if progress:
                    progress(completed_count, len(jobs))

    def _store_sketches(self, results: _JobResults) -> _JobResults:
        """Write the sketches of each result at once, and drop them from it, as they take 64 bytes for each cell."""
        for job, result in results:
            if result.sketches is not None and result.content_fingerprint:
                self.store.write_sketches(result.content_fingerprint, result.sketches)
            yield job, result.model_copy(update={"sketches": None})

    def _save_settings(self, *, is_ground_truth_usable: bool) -> None:
        """Save the settings once. Unless `is_ground_truth_usable`, first validate a ground truth that may be new."""
        if self.are_settings_saved:
            return
        if (
            not is_ground_truth_usable
            and self.resolved_settings.is_scoring_modified
            and self.worker_config.ground_truth
        ):
            list(LocalExecutor().run_jobs([], self.worker_config, self.notes))  # raises if it is unusable
        if not self.is_dry_run:
            save_intake_settings(self.resolved_settings, self.store)
        self.are_settings_saved = True

    def _save_arrivals(self) -> None:
        if not self.is_dry_run:
            self.store.write_model(self.store.arrivals_path, ArrivalIndex(self.arrivals))

    def _record_result(self, receipt_path: Path, job: SubmissionJob, result: JobResult) -> None:
        checked_at = format_timestamp(time.time())
        received_at = self._update_arrival(receipt_path, job, result, checked_at)
        if result.report is None:
            return
        previous_receipt = self.current_receipts.get(receipt_path)
        receipt = self._apply_repeat_severity(self._build_receipt(result, previous_receipt, received_at, checked_at))
        if result.raw_values and not self.is_dry_run:
            self.reweighter.write_raw_values(receipt, result.raw_values)
        is_replaced = previous_receipt and previous_receipt.sha256 and previous_receipt.sha256 != receipt.sha256
        self._add_receipt(
            receipt_path, receipt, "bytes" if is_replaced else self._find_recheck_reason(previous_receipt)
        )
        self.checked_count += 1

    def _add_receipt(self, receipt_path: Path, receipt: Receipt, reason: str | None) -> None:
        if not self.is_dry_run:
            self._save_receipt(receipt_path, receipt, reason)
        if not self.store.keep_plot_data:
            receipt = receipt.model_copy(update={"evidence": None})
        if receipt_path in self.upload_names:
            self.current_receipts[receipt_path] = receipt
        self.all_receipts.append(receipt)

    def _apply_repeat_severity(self, receipt: Receipt) -> Receipt:
        """Add a finding to an accepted upload that repeats an earlier one, if the contract sets its severity."""
        contract = self.worker_config.contract
        if REPEAT_CODE not in contract.severity or not receipt.report.accepted:
            return receipt
        original_path = DuplicateIndex([*self.all_receipts, receipt]).find_original_path(receipt)
        if original_path is None:
            return receipt
        return receipt.model_copy(update={"report": add_repeat_finding(receipt.report, contract, original_path)})

    def _update_arrival(self, receipt_path: Path, job: SubmissionJob, result: JobResult, checked_at: str) -> str:
        """Cache the checksum in the arrival record, and return the arrival time of the bytes that the worker read."""
        arrival = self.arrivals[str(receipt_path)]
        matches_listing = result.file_signature in (None, arrival.stamp)
        received_at = arrival.time if matches_listing else checked_at
        if result.sha256:
            received_at = self.first_arrival_times.get((job.display_path, result.sha256), received_at)
        if matches_listing:
            sha256 = result.sha256 if self.inbox.is_signature_reliable(arrival.stamp, self.listed_at) else None
            self.arrivals[str(receipt_path)] = ArrivalRecord(stamp=arrival.stamp, time=received_at, sha256=sha256)
        return received_at

    def _build_receipt(
        self, result: JobResult, previous_receipt: Receipt | None, received_at: str, checked_at: str
    ) -> Receipt:
        """Build a receipt, preserving any extra keys of `previous_receipt` if it is for the same bytes."""
        extra_fields = None
        if previous_receipt and previous_receipt.sha256 == result.sha256:
            extra_fields = previous_receipt.model_extra
        uses_ground_truth = result.report and (result.report.total is not None or result.report.private_codes)
        return Receipt.model_validate(
            (extra_fields or {})
            | {name: value for name, value in result if name in Receipt.model_fields}
            | {
                "contract_sha256": self.resolved_settings.settings.contract_sha256,
                "scoring_sha256": self.scoring_sha256 if uses_ground_truth else None,
                "against_sha256": self.resolved_settings.settings.against_sha256,
                "tool_version": __version__,
                "received_at": received_at,
                "checked_at": checked_at,
            }
        )

    def _save_receipt(self, receipt_path: Path, receipt: Receipt, reason: str | None) -> None:
        previous_receipt = self.current_receipts.get(receipt_path) or self.stored_receipts.get(receipt_path)
        show_score = self.resolved_settings.settings.show_score
        archived_path = self.store.write_receipt(receipt_path, receipt, previous_receipt, show_score=show_score)
        if archived_path and not previous_receipt:
            reason = "unreadable"
            self.notes.append(
                f"Warning: {receipt_path} could not be read. "
                f"It is kept as {archived_path}, and the file was checked again."
            )
        self.store.log_receipt(receipt, reason, archived_path)

    def rank_uploads(self, similarities: dict[UploadKey, SimilarityMatch] | None = None) -> list[Submission]:
        """Rank the uploads now in the inbox, without writing anything."""
        return rank_submissions(self.current_receipts, DuplicateIndex(self.all_receipts), similarities or {})

    def publish_results(self, progress: ProgressCallback | None) -> list[Submission]:
        """Detect copies, refresh the messages and write the summary. Return the ranked submissions."""
        similarities = self._find_similarities(progress) if self.worker_config.compute_sketches else None
        for receipt_path, receipt in self.current_receipts.items():
            self.store.refresh_message(receipt_path, receipt, show_score=self.resolved_settings.settings.show_score)
        submissions = self.rank_uploads(similarities)
        self.store.write_summary(submissions)
        return submissions

    def _find_similarities(self, progress: ProgressCallback | None) -> dict[UploadKey, SimilarityMatch]:
        stage_paths = self.resolved_settings.stage_paths
        released_sha256 = self.resolved_settings.settings.released_sha256
        return find_similar_uploads(
            self.all_receipts, self.store, self.worker_config, stage_paths, released_sha256, progress
        )

    def build_result(self, submissions: list[Submission]) -> Intake:
        """Combine `submissions` with the notes and counts of the run."""
        notes = list(self.notes)
        if preserved_count := sum(map(self._has_irreproducible_score, self.current_receipts.values())):
            notes.append(
                f"Warning: the output directory has {format_count(preserved_count, 'score')} from an earlier run, "
                "but does not know the target. "
                "Pass `target` and `reference`, and all files are checked and scored by this version."
            )
        if not submissions:
            notes.append("The inbox is empty.")
        return Intake(
            files=tuple(submissions),
            newly_checked=self.checked_count,
            waiting=tuple(submission.path for submission in submissions if submission.codes & _INCOMPLETE_UPLOAD_CODES),
            notes=tuple(notes),
        )


def _restore_job_order(results: _JobResults, jobs: Iterable[SubmissionJob]) -> _JobResults:
    """Yield `results` in the order of `jobs`, each as soon as all earlier ones have arrived."""
    buffered_results: dict[SubmissionJob, JobResult] = {}
    for job in jobs:
        while job not in buffered_results:
            buffered_results.update([next(results)])
        yield job, buffered_results.pop(job)


def _preview_changes(run: _IntakeRun, progress: ProgressCallback | None) -> Intake:
    before = run.rank_uploads()
    run.check_uploads(progress)
    after = run.rank_uploads()
    return run.build_result(after).model_copy(update={"dry_run": True, "changes": find_revisions(before, after)})


def run_intake(
    run_options: RunOptions,
    receipt_store: ReceiptStore,
    explicit_options: ExplicitOptions,
    progress: ProgressCallback | None,
    *,
    dry_run: bool,
) -> Intake:
    """Check the new and stale uploads of an inbox under the store's lock. A dry run neither locks nor writes it."""
    try:
        if dry_run:
            with tempfile.TemporaryDirectory(prefix="vecheck-") as temp_directory:
                run = _IntakeRun(run_options, receipt_store, explicit_options, Path(temp_directory))
                return _preview_changes(run, progress)
        with receipt_store.acquire_lock():
            run = _IntakeRun(run_options, receipt_store, explicit_options, None)
            run.check_uploads(progress)
            return run.build_result(run.publish_results(progress))
    except OSError as error:
        raise VecheckError(
            f"Cannot use {error.filename or receipt_store.directory}: {error.strerror}. Fix the cause, and run again."
        ) from None
