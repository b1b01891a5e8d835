"""Processing of untrusted uploads: `vecheck.intake`, `vecheck.check_isolated` and `vecheck.participant_message`."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from vecheck.config.resolver import ContractLike, ContractResolver, StrPath, load_contract
from vecheck.defaults import (
    DEFAULT_SUBSAMPLE,
    DEFAULT_UPLOAD_TIMEOUT_SECONDS,
    DEFAULT_WORKER_MEMORY_MB,
    DEFAULT_WORKER_TIMEOUT_SECONDS,
)
from vecheck.pipeline.arguments import (
    AnnDataInput,
    StageInputs,
    format_path,
    to_input_list,
    to_optional_path,
    validate_ground_truth_options,
)
from vecheck.pipeline.batch import materialize_input
from vecheck.pipeline.private_findings import build_inactive_severity_notes
from vecheck.schemas import FileScore, Intake, Report, VecheckError
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.errors import redact_error
from vecheck.schemas.scoring import Subsample
from vecheck.submissions.messages import format_participant_message
from vecheck.threads import ProgressCallback, get_available_cpu_count

if TYPE_CHECKING:
    from vecheck.submissions.inbox import Inbox
    from vecheck.submissions.jobs import JobExecutor
    from vecheck.submissions.settings import StageFile


@validate_arguments
def intake(
    inbox: StrPath,
    output: StrPath,
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    target: AnnDataInput | None = None,
    reference: AnnDataInput | None = None,
    against: StageInputs = None,
    seeds: int | None = None,
    subsample: Subsample | None = None,
    show_score: bool | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
    timeout: float = DEFAULT_WORKER_TIMEOUT_SECONDS,
    memory: int = DEFAULT_WORKER_MEMORY_MB,
    wait: float = DEFAULT_UPLOAD_TIMEOUT_SECONDS,
    copies: bool = True,
    pictures: bool = True,
    dry_run: bool = False,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> Intake:
    """Check the new and changed files of an inbox, each in a separate process, and write receipts and a summary.

    The output directory stores the contract, the target, the reference, the released stages, the seeds, the
    subsample and `show_score`. An argument of None keeps the stored value. An AnnData is not stored, so pass it in
    every run.

    Args:
        inbox: The directory of submissions, or an fsspec URL such as "s3://bucket/inbox". Nothing in it is changed.
        output: The directory for receipts, messages, summary.csv and the log.
        contract: As for `check`.
        genes: As for `check`.
        target: As for `Scorer`. With a target and a reference, accepted files are scored and ranked.
        reference: As for `Scorer`.
        against: Released stages, as for `check`. Cells that two teams took from them do not count as copies.
        seeds: As for `Scorer`.
        subsample: As for `Scorer`.
        show_score: Whether a participant's message includes the total. In a new output directory, it does not.
        scheduler: The address of a Dask scheduler, whose workers then check the files. They receive the target.
        jobs: How many files are checked at a time. By default, one for each core. With `scheduler`, it applies to
            each Dask worker, and the worker's number of threads is the default and the maximum.
        timeout: The time limit for each file, in seconds.
        memory: The memory limit for each file, in megabytes.
        wait: The seconds after its last write for which a truncated file counts as an upload in progress.
        copies: Whether to look for uploads that share their cells.
        pictures: Whether the result includes plot data, up to 0.6 MB for each file. Receipts always include it.
        dry_run: Write nothing, and list in `changes` the verdicts and ranks that this run would change.
        force: Use an output directory that has unrelated files under the names that intake writes.
        progress: Called with the number of completed files and the number of all files.

    Returns:
        An `Intake`, whose `files` are all those now in the inbox, the best first.

    Raises:
        VecheckError: The inbox, the output directory, the cluster, the contract, its anchors, the ground truth or a
            released stage cannot be used.

    Example:
        >>> import os, shutil
        >>> os.mkdir("inbox")
        >>> _ = shutil.copy("good.h5ad", "inbox")
        >>> [(file.path, file.verdict) for file in vecheck.intake("inbox", "results", "T3:gata4").files]
        [('good.h5ad', 'valid')]
    """
    from vecheck.submissions.inbox import is_url, open_inbox
    from vecheck.submissions.jobs import WorkerLimits, validate_worker_options
    from vecheck.submissions.runner import RunOptions, run_intake
    from vecheck.submissions.settings import ExplicitOptions
    from vecheck.submissions.store import ReceiptStore

    if is_url(os.fspath(output)):
        raise VecheckError("`output` must be a directory on this machine, not a URL.")
    limits = WorkerLimits(get_available_cpu_count() if jobs is None else jobs, timeout, memory, wait)
    receipt_store = ReceiptStore(Path(output), keep_plot_data=pictures)
    validate_worker_options(limits, seeds, subsample)
    resolver = ContractResolver(contract)
    resolver.resolve_contract()  # populates resolver.dependency_paths
    ground_truth_paths = list(filter(None, map(to_optional_path, (target, reference))))
    upload_source = open_inbox(os.fspath(inbox), receipt_store, resolver.dependency_paths, ground_truth_paths)
    run_options = RunOptions(upload_source, _create_executor(scheduler, upload_source, jobs), limits, copies)
    receipt_store.reject_unmanaged_files(force=force)
    with ExitStack() as stack:
        target_file = None if target is None else _materialize_file(target, stack)
        reference_file = None if reference is None else _materialize_file(reference, stack)
        stage_files = None if against is None else _materialize_stages(against, stack)
        options = ExplicitOptions(
            contract, genes, target_file, reference_file, stage_files, seeds, subsample, show_score
        )
        return run_intake(run_options, receipt_store, options, progress, dry_run=dry_run)


@validate_arguments
def check_isolated(
    file: AnnDataInput,
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    name: str | None = None,
    target: AnnDataInput | None = None,
    reference: AnnDataInput | None = None,
    against: StageInputs = None,
    seeds: int = 1,
    subsample: Subsample = DEFAULT_SUBSAMPLE,
    timeout: float = DEFAULT_WORKER_TIMEOUT_SECONDS,
    memory: int = DEFAULT_WORKER_MEMORY_MB,
) -> FileScore:
    """Check, and optionally score, one untrusted file in a separate process. It is safe in a threaded server.

    Args:
        file: A path or an AnnData.
        contract: As for `check`.
        genes: As for `check`.
        name: The file's name in the report. By default its base name, so that the report contains no server path.
        target: As for `Scorer`. With a target and a reference, an accepted file is scored.
        reference: As for `Scorer`.
        against: Released stages, as for `check`. By default, none. Findings describe them, so the target is refused.
        seeds: As for `Scorer`.
        subsample: As for `Scorer`.
        timeout: The time limit, in seconds.
        memory: The memory limit, in megabytes.

    Returns:
        A `FileScore`. A crash, a hang or a lack of memory gives the verdict `unchecked`, with the cause.

    Raises:
        VecheckError: The contract, its anchors, the ground truth or a released stage cannot be used. With a target,
            the error's text is safe for a participant, and its attribute `private` has the cause.

    Example:
        >>> result = vecheck.check_isolated("broken.h5ad", "T3:gata4", name="upload.h5ad", timeout=60)
        >>> result.path, result.verdict
        ('upload.h5ad', 'invalid')
    """
    from vecheck.submissions.isolation import LocalExecutor, build_worker_config
    from vecheck.submissions.jobs import GroundTruthConfig, SubmissionJob, WorkerLimits, validate_worker_options
    from vecheck.submissions.messages import open_private_log

    limits = WorkerLimits(1, timeout, memory)
    validate_worker_options(limits, seeds, subsample)
    try:
        resolved_contract = load_contract(contract, genes)
        validate_ground_truth_options(resolved_contract, target, reference)
        with ExitStack() as stack:
            path = _materialize_file(file, stack).path
            ground_truth = None
            if target is not None:
                target_path = _materialize_file(target, stack).path
                reference_path = None if reference is None else _materialize_file(reference, stack).path
                ground_truth = GroundTruthConfig(target_path, reference_path, subsample, seeds)
            stage_paths = [] if against is None else [stage.path for stage in _materialize_stages(against, stack)]
            temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vecheck-")))
            private_log = None if ground_truth is None else stack.enter_context(open_private_log())
            worker_config = build_worker_config(resolved_contract, temp_directory, limits, ground_truth, stage_paths)
            job = SubmissionJob(path, format_path(name or path.name))
            [(_, job_result)] = LocalExecutor(private_log).run_jobs([job], worker_config, [])
        assert job_result.report
        has_target = ground_truth is not None
        notes = build_inactive_severity_notes(
            resolved_contract, has_target=has_target, has_stage=has_target or bool(stage_paths)
        )
        notes += job_result.report.notes
        return job_result.report.model_copy(update={"evidence": job_result.evidence, "notes": tuple(notes)})
    except Exception as error:
        if target is None:
            raise
        redacted_error = redact_error(error)
    raise redacted_error  # outside the except block, so that __context__ does not expose the original error


@validate_arguments
def participant_message(report: Report, *, show_score: bool = False) -> str:
    """Format a report for the participant who sent the file.

    Args:
        report: A result of `check_isolated` or `Scorer.score`, or one of the `files` of `intake`.
        show_score: Whether to include the total, to two decimals, if the file was scored.

    Returns:
        Plain text with the verdict and each finding's remedy. It has nothing else of the target, and nothing of
        other teams.

    Example:
        >>> print(vecheck.participant_message(vecheck.check_isolated("good.h5ad", "T3:gata4")), end="")
        Your file good.h5ad is valid under T3:gata4.
        It meets the contract, and was accepted.
    """
    return format_participant_message(report, show_score=show_score)


def _create_executor(scheduler: str | None, inbox: Inbox, max_jobs: int | None) -> JobExecutor:
    from vecheck.submissions.addresses import reject_credentials, require_package
    from vecheck.submissions.isolation import LocalExecutor

    if scheduler is None:
        return LocalExecutor()
    if not scheduler.strip():
        raise VecheckError("`scheduler` is empty. Pass an address, such as tcp://HOST:8786.")
    reject_credentials(scheduler, "`scheduler`")
    require_package("distributed", "`scheduler`")
    from vecheck.submissions.dask_executor import DaskExecutor

    return DaskExecutor(scheduler, inbox, max_jobs)


def _materialize_file(data: AnnDataInput, stack: ExitStack) -> StageFile:
    """Return a file that contains `data`. An AnnData is written to a temporary file, which `stack` removes."""
    from vecheck.submissions.settings import StageFile

    path, _ = stack.enter_context(materialize_input(data))
    return StageFile(path, is_temporary=to_optional_path(data) is None)


def _materialize_stages(stages: StageInputs, stack: ExitStack) -> list[StageFile]:
    return [_materialize_file(stage, stack) for stage in to_input_list(stages)]
