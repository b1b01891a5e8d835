"""`vecheck score`: score predictions by the leaderboard's protocol."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from vecheck.cli.options import (
    add_contract_options,
    add_format_options,
    add_ground_truth_options,
    add_seeds_option,
    expand_globs,
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck score` to `parser`."""
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="the .h5ad files to score")
    add_ground_truth_options(parser, requires_reference=False)
    add_seeds_option(parser)
    parser.add_argument("--why", action="store_true", help="also measure which causes lose points")
    add_contract_options(parser)
    add_format_options(parser, command="score", include_output=True)


def run_command(options: Namespace) -> int:
    """Score and rank the files, and return the exit status of the worst verdict."""
    from vecheck.api.score import score
    from vecheck.cli.output import show_spinner, validate_output_option, write_result
    from vecheck.render.terminal_scores import print_score
    from vecheck.schemas.report import get_exit_status

    files = expand_globs(options.files)
    validate_output_option(options, "score", [*files, options.target, options.reference])
    with show_spinner("Scoring"):
        result = score(
            files,
            options.target,
            options.reference,
            options.contract,
            options.genes,
            seeds=options.seeds,
            subsample=options.subsample,
            why=options.why,
        )
    write_result(result, options.format, partial(print_score, include_attribution=options.why), options.output)
    return get_exit_status(file.verdict for file in result.files)
