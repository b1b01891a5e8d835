"""`vecheck audit`: test a board before its launch."""

import sys
from argparse import ArgumentParser, Namespace

from vecheck.cli.options import add_contract_options, add_format_options, add_ground_truth_options, reject_seed_option
from vecheck.defaults import DEFAULT_AUDIT_SEED_COUNT


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck audit` to `parser`."""
    add_ground_truth_options(parser, requires_reference=False)
    parser.add_argument(
        "--seeds",
        type=int,
        default=DEFAULT_AUDIT_SEED_COUNT,
        metavar="N",
        help="the number of seeds with which the board will be scored (default: %(default)s)",
    )
    reject_seed_option(parser)
    add_contract_options(parser)
    add_format_options(parser, command="audit", include_output=True)


def run_command(options: Namespace) -> int:
    """Write the audit, and return 3 if it has findings. They go to stderr too, unless the terminal shows them."""
    from vecheck.api.audit import audit_contract
    from vecheck.cli.output import show_spinner, validate_output_option, write_result
    from vecheck.render.terminal import TerminalConsole
    from vecheck.render.terminal_audit import print_audit, print_audit_findings
    from vecheck.schemas.report import EXIT_STATUS_BY_VERDICT

    validate_output_option(options, "audit", [options.target, options.reference])
    with show_spinner("Auditing"):
        result = audit_contract(
            options.target,
            options.reference,
            options.contract,
            options.genes,
            seeds=options.seeds,
            subsample=options.subsample,
        )
    write_result(result, options.format, print_audit, options.output)
    if options.output or options.format in ("csv", "html"):
        print_audit_findings(TerminalConsole(sys.stderr), result)
    return EXIT_STATUS_BY_VERDICT["suspect" if result.findings else "valid"]
