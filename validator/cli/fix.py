"""`vecheck fix`: write a repaired copy of a file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vecheck.cli.options import (
    add_against_option,
    add_contract_options,
    add_force_option,
    add_format_options,
    add_seed_option,
    parse_output_path,
)
from vecheck.defaults import LOSSY_REPAIR_STEPS


def _normalize_step_name(step: str) -> str:
    """Accept any letter case, and the American spelling of `renormalise`."""
    return step.lower().replace("ize", "ise")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck fix` to `parser`."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the .h5ad to fix; it is never changed")
    parser.add_argument(
        "-o", "--output", type=parse_output_path, required=True, metavar="NEW", help="where to write the fixed copy"
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        choices=LOSSY_REPAIR_STEPS,
        type=_normalize_step_name,
        help="allow a step that changes or drops values; you can give this option several times",
    )
    add_against_option(parser)
    add_force_option(parser)
    add_seed_option(parser)
    add_contract_options(parser)
    add_format_options(parser)


def run_command(options: Namespace) -> int:
    """Write and check the copy, and return the exit status of its verdict."""
    from vecheck.api.validate import fix
    from vecheck.cli.output import show_spinner, write_result
    from vecheck.render.terminal import print_repair
    from vecheck.schemas.report import EXIT_STATUS_BY_VERDICT

    with show_spinner("Fixing"):
        repair = fix(
            options.file,
            options.output,
            options.contract,
            options.genes,
            allow=options.allow,
            seed=options.seed,
            against=options.against,
            force=options.force,
        )
    write_result(repair, options.format, print_repair)
    return EXIT_STATUS_BY_VERDICT[repair.report.verdict]
