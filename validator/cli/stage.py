"""`vecheck stage`: test stages against the intervals that exclude external data."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from vecheck.cli.options import add_contract_options, add_format_options

if TYPE_CHECKING:
    from vecheck.render.terminal import TerminalConsole
    from vecheck.schemas.stages import StageVerdicts


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck stage` to `parser`."""
    parser.add_argument("stages", nargs="+", metavar="STAGE", help="an embryonic day, such as E9.75")
    parser.epilog = "exit status: 1 if any stage is excluded, else 0"
    add_contract_options(parser, include_genes=False)
    add_format_options(parser)


def _print_verdicts(console: TerminalConsole, result: StageVerdicts) -> None:
    for verdict in result.stages:
        if verdict.excluded:
            console.print_line(
                f"{verdict.stage} is excluded on {result.contract}: it lies in {verdict.interval} ({verdict.source}).",
                style="red",
            )
        elif result.intervals:
            console.print_line(f"{verdict.stage} lies outside {' and '.join(result.intervals)} on {result.contract}.")
    for note in result.notes:
        console.print_line(note)


def run_command(options: Namespace) -> int:
    """Write the verdict on each stage. Return 1 if any is excluded, and otherwise 0."""
    from vecheck.api.stages import stage
    from vecheck.cli.output import write_result

    result = stage(options.stages, options.contract)
    write_result(result, options.format, _print_verdicts)
    return int(any(verdict.excluded for verdict in result.stages))
