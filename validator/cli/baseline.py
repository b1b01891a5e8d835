"""`vecheck baseline`: write a baseline prediction from released stages."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from vecheck.cli.options import (
    add_contract_options,
    add_force_option,
    add_format_options,
    add_seed_option,
    parse_key_value,
    parse_output_path,
)
from vecheck.defaults import BASELINE_METHODS


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck baseline` to `parser`."""
    parser.add_argument(
        "method", choices=BASELINE_METHODS, help="copy a stage's cells, or extrapolate each gene's trend (linear)"
    )
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="FILE",
        help="one released stage; for linear, two or more, each as E8.5=FILE or 330=FILE",
    )
    parser.add_argument("--to", metavar="STAGE", help="the stage that linear predicts, such as E10.5 or 450")
    parser.add_argument(
        "-o", "--output", type=parse_output_path, required=True, metavar="NEW", help="where to write the prediction"
    )
    add_force_option(parser)
    add_seed_option(parser)
    add_contract_options(parser)
    add_format_options(parser)


def _parse_sources(method: str, arguments: list[str]) -> str | dict[str, str]:
    """Return the paths by stage for the linear method, and the single path for the others."""
    from vecheck.schemas import VecheckError

    try:
        source = dict(map(parse_key_value, arguments)) if method == "linear" else arguments[0]
    except ArgumentTypeError as error:
        raise VecheckError(f"{error}, such as E8.5=stage.h5ad.") from None
    if len(arguments) != (len(source) if isinstance(source, dict) else 1):
        raise VecheckError("Give one file, or for linear one file for each stage.")
    return source


def run_command(options: Namespace) -> int:
    """Write and check the baseline, and return the exit status of its verdict."""
    from vecheck.api.baseline import baseline
    from vecheck.cli.output import show_spinner, write_result
    from vecheck.render.terminal import print_reports
    from vecheck.schemas import Reports
    from vecheck.schemas.report import EXIT_STATUS_BY_VERDICT

    source = _parse_sources(options.method, options.sources)
    with show_spinner("Writing"):
        report = baseline(
            options.method,
            source,
            options.output,
            options.contract,
            options.genes,
            to=options.to,
            seed=options.seed,
            force=options.force,
        )
    write_result(Reports(files=(report,)), options.format, print_reports)
    return EXIT_STATUS_BY_VERDICT[report.verdict]
