"""`vecheck intake`: check, score and rank a directory of uploads."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from vecheck.cli.options import (
    add_against_option,
    add_contract_options,
    add_force_option,
    add_format_options,
    add_ground_truth_options,
    add_subsample_option,
    reject_seed_option,
)
from vecheck.defaults import (
    DEFAULT_UPLOAD_TIMEOUT_SECONDS,
    DEFAULT_WORKER_MEMORY_MB,
    DEFAULT_WORKER_TIMEOUT_SECONDS,
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck intake` to `parser`."""
    parser.add_argument("inbox", metavar="INBOX", help="the directory of uploads, or a URL such as s3://BUCKET/PREFIX")
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="the directory for receipts and summary.csv"
    )
    add_ground_truth_options(parser, required=False, include_subsample=False)
    add_subsample_option(parser, is_stored=True)
    parser.add_argument(
        "--seeds", type=int, metavar="N", help="the number of seeds to average over (default: the stored value, or 1)"
    )
    reject_seed_option(parser)
    add_against_option(parser)
    parser.add_argument(
        "--show-score",
        action=BooleanOptionalAction,
        help="include the total in each participant's message (default: the stored value, or no)",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="write nothing, and list the verdicts and ranks that would change"
    )
    parser.add_argument(
        "--no-copies", dest="copies", action="store_false", help="do not look for uploads that share their cells"
    )
    parser.add_argument(
        "--wait",
        type=float,
        default=DEFAULT_UPLOAD_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="how long after its last write a truncated file counts as an upload in progress (default: %(default)g)",
    )
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="check the files on the workers of this private Dask scheduler (default: on this machine)",
    )
    parser.add_argument(
        "-j",
        "--jobs",
        type=int,
        metavar="N",
        help="the number of files to check concurrently, here or on each Dask worker (default: one for each core)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_WORKER_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="the time limit for each file (default: %(default)g)",
    )
    parser.add_argument(
        "--memory",
        type=int,
        default=DEFAULT_WORKER_MEMORY_MB,
        metavar="MB",
        help="the memory limit for each file (default: %(default)s)",
    )
    add_force_option(parser)
    add_contract_options(parser)
    add_format_options(parser, command="intake")


def run_command(options: Namespace) -> int:
    """Process the inbox. Return 2 if a file is unchecked, and otherwise 0, even if files are invalid."""
    from vecheck.api.intake import intake
    from vecheck.cli import name_options
    from vecheck.cli.output import show_progress_bar, write_result
    from vecheck.render.terminal_intake import print_intake

    with show_progress_bar("Checking", show_immediately=True) as progress:
        result = intake(
            options.inbox,
            options.output,
            options.contract,
            options.genes,
            target=options.target,
            reference=options.reference,
            against=options.against,
            seeds=options.seeds,
            subsample=options.subsample,
            show_score=options.show_score,
            scheduler=options.scheduler,
            jobs=options.jobs,
            timeout=options.timeout,
            memory=options.memory,
            wait=options.wait,
            copies=options.copies,
            pictures=options.format == "html",
            dry_run=options.dry_run,
            force=options.force,
            progress=progress,
        )
    notes = tuple(name_options(note, options.parser) for note in result.notes)
    write_result(result.model_copy(update={"notes": notes}), options.format, print_intake)
    return 2 if any(file.verdict == "unchecked" for file in result.files) else 0
