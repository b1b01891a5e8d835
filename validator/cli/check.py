"""`vecheck check`: validate files against a contract."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from vecheck.cli import print_error
from vecheck.cli.options import add_against_option, add_contract_options, add_format_options, expand_globs


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck check` to `parser`."""
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="the .h5ad files to check")
    parser.add_argument(
        "--configured", action="store_true", help="also check every file that [tool.vecheck.paths] matches"
    )
    parser.add_argument(
        "-q",
        "--quiet",
        action="store_true",
        help="leave valid files out of the text report, except copies of a released stage",
    )
    add_against_option(parser)
    add_contract_options(parser)
    add_format_options(parser, command="check", include_output=True)


def _find_configured_files() -> list[Path]:
    """Return the files that [tool.vecheck.paths] matches, and warn of each pattern that matches none."""
    from vecheck.config.settings import find_project_settings
    from vecheck.schemas import VecheckError
    from vecheck.schemas.text import quote_value

    settings = find_project_settings(Path())
    if not settings.paths:
        raise VecheckError(
            'No paths are configured. Under [tool.vecheck.paths] in pyproject.toml, add "out/*.h5ad" = "T1:val".'
        )
    for pattern, paths in settings.glob_matches.items():
        if not paths:
            print_error(f"{quote_value(pattern)} in [tool.vecheck.paths] matches no file.")
    return [path for paths in settings.glob_matches.values() for path in paths]


def _collect_input_paths(options: Namespace) -> list[Path]:
    """Return the files from the command line and from --configured, in order and without duplicates."""
    from vecheck.schemas import VecheckError

    if not (options.files or options.configured):
        output_hint = f" {options.output} was taken for the name of the report." if options.output else ""
        raise VecheckError(f"Name a file to check, as in `vecheck check prediction.h5ad -c T1:val`.{output_hint}")
    return list(dict.fromkeys(expand_globs(options.files) + (_find_configured_files() if options.configured else [])))


def run_command(options: Namespace) -> int:
    """Check the files, and return the exit status of the worst verdict."""
    from vecheck.cli.output import resolve_output_format, show_progress_bar, write_result
    from vecheck.config.resolver import ContractResolver
    from vecheck.fileio.outputs import require_safe_output_path
    from vecheck.pipeline.batch import BatchValidator
    from vecheck.render.terminal import print_reports
    from vecheck.schemas import Reports
    from vecheck.schemas.report import get_exit_status

    paths = _collect_input_paths(options)
    output_format = resolve_output_format(options.format, options.output)
    with show_progress_bar("Reading") as progress:
        validator = BatchValidator(ContractResolver(options.contract, options.genes), options.against, progress)
        protected_paths = [*paths, *validator.list_dependency_paths(paths)]
        if options.output:
            require_safe_output_path(options.output, "check", protected_paths, force=options.force)
        file_reports = validator.validate_files(paths, include_plot_data=output_format == "html")
    reports = Reports.model_construct(files=tuple(file_reports))  # building the pydantic validator is slow
    write_result(reports, output_format, partial(print_reports, quiet=options.quiet), options.output)
    return get_exit_status(report.verdict for report in reports.files)
