"""`vecheck metrics`: compute the raw metrics of a prediction."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vecheck.cli.options import add_contract_options, add_format_options, add_ground_truth_options, add_seed_option


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck metrics` to `parser`."""
    parser.add_argument("file", type=Path, metavar="FILE", help="the .h5ad of the prediction")
    add_ground_truth_options(parser, requires_reference=False, include_subsample=False)
    parser.add_argument("--all", action="store_true", help="add every other metric that veckit reports")
    parser.add_argument("--task-page", action="store_true", help="add the metrics that the challenge's task page names")
    add_seed_option(parser)
    add_contract_options(parser)
    add_format_options(parser, command="metrics", include_output=True)


def run_command(options: Namespace) -> int:
    """Write the metrics, or the report of a rejected prediction, and return the exit status of its verdict."""
    from vecheck.api.raw_metrics import metrics
    from vecheck.cli.output import show_spinner, validate_output_option, write_result
    from vecheck.render.terminal import print_reports
    from vecheck.render.terminal_metrics import print_metrics
    from vecheck.schemas import Reports
    from vecheck.schemas.report import EXIT_STATUS_BY_VERDICT, NotScoredError

    validate_output_option(options, "metrics", [options.file, options.target, options.reference])
    try:
        with show_spinner("Scoring"):
            result = metrics(
                options.file,
                options.target,
                options.reference,
                options.contract,
                options.genes,
                all=options.all,
                task_page=options.task_page,
                seed=options.seed,
            )
    except NotScoredError as error:
        write_result(Reports(files=(error.report,)), options.format, print_reports, options.output)
        return EXIT_STATUS_BY_VERDICT[error.report.verdict]
    write_result(result, options.format, print_metrics, options.output)
    return EXIT_STATUS_BY_VERDICT[result.report.verdict]
