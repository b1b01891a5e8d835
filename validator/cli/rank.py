"""`vecheck rank`: rank teams from the receipts of one or more intake directories."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from vecheck.cli.options import add_format_options, expand_globs


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck rank` to `parser`."""
    parser.add_argument(
        "intake_directories", nargs="+", type=Path, metavar="INTAKE_DIRECTORY", help="an output directory of intake"
    )
    parser.add_argument(
        "--teams",
        type=Path,
        metavar="FILE",
        help="a table with the columns path and team (default: a team is the first directory of an upload's path)",
    )
    parser.add_argument(
        "--select",
        choices=["best", "last"],
        default="best",
        help="which of a team's uploads counts on each board (default: %(default)s)",
    )
    parser.add_argument(
        "--deadline",
        metavar="TIME",
        help="exclude later uploads; in ISO 8601, such as 2027-03-01T23:59:59-05:00, and in UTC if it has no offset",
    )
    parser.add_argument(
        "--decisions",
        type=Path,
        metavar="FILE",
        help="a table with the columns path, decision (admit or exclude) and reason",
    )
    add_format_options(parser, command="rank", include_output=True)


def run_command(options: Namespace) -> int:
    """Write the ranking, and return 0. Exclusions and notes go to stderr too, unless the terminal shows them."""
    from vecheck.api.rank import rank_teams
    from vecheck.cli.output import write_result
    from vecheck.fileio.outputs import require_safe_output_path
    from vecheck.render.terminal import TerminalConsole
    from vecheck.render.terminal_ranking import print_ranking, print_ranking_remarks

    if options.output:
        require_safe_output_path(options.output, "rank", [options.teams, options.decisions], force=options.force)
    result = rank_teams(
        expand_globs(options.intake_directories),
        teams=options.teams,
        select=options.select,
        deadline=options.deadline,
        decisions=options.decisions,
    )
    write_result(result, options.format, print_ranking, options.output)
    if options.output or options.format in ("csv", "html"):
        print_ranking_remarks(TerminalConsole(sys.stderr), result)
    return 0
