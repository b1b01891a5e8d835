"""`vecheck pack`: check a prediction, and write the archive that Arc's Virtual Cell Challenge takes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vecheck.cli import print_error
from vecheck.cli.options import add_contract_options, add_force_option, add_format_options, parse_output_path


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck pack` to `parser`."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the .h5ad to pack; it is never changed")
    parser.add_argument(
        "-o", "--output", type=parse_output_path, required=True, metavar="OUT.vcc", help="where to write the archive"
    )
    add_force_option(parser)
    add_contract_options(parser, include_genes=False)
    add_format_options(parser)


def run_command(options: Namespace) -> int:
    """Write the archive if the file is accepted, print the report, and return the exit status of its verdict."""
    from vecheck.api.pack import pack_prediction
    from vecheck.cli.output import print_message, show_spinner, write_result
    from vecheck.render.terminal import print_reports
    from vecheck.schemas import Reports
    from vecheck.schemas.report import EXIT_STATUS_BY_VERDICT

    with show_spinner("Packing"):
        report = pack_prediction(options.file, options.output, options.contract, force=options.force)
    write_result(Reports(files=(report,)), options.format, print_reports)
    if not report.accepted:
        print_error(f"{options.output} was not written.")
    elif options.format == "text":
        print_message(f"Wrote {options.output}.")
    return EXIT_STATUS_BY_VERDICT[report.verdict]
