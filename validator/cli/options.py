"""Options and argument types that several commands share."""

import glob
import os
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import NoReturn

from vecheck.defaults import DEFAULT_SUBSAMPLE
from vecheck.render import list_formats

_BINARY_SUFFIXES = {".h5ad", ".h5", ".xlsx", ".xls", ".docx", ".pdf", ".png", ".zip"}


def parse_output_path(text: str) -> Path:
    """Parse a file path. Reject a trailing slash, which `Path` would drop, so that `out/` became the file `out`."""
    if text.endswith(("/", os.sep)):
        raise ArgumentTypeError(f"{text!r} names a directory. Append a file name")
    return Path(text)


def parse_report_path(text: str) -> Path:
    """Parse a report path. Reject a binary suffix: the file would not open, or could be mistaken for a prediction."""
    path = parse_output_path(text)
    if path.suffix.lower() in _BINARY_SUFFIXES and not os.path.lexists(path):  # an existing file is checked later
        raise ArgumentTypeError(
            f"this command writes a report, not a {path.suffix} file. End the name in .txt, .html, .csv or .json"
        )
    return path


def add_contract_options(parser: ArgumentParser, *, include_genes: bool = True) -> None:
    """Add --contract and, with `include_genes`, --genes."""
    parser.add_argument(
        "-c",
        "--contract",
        metavar="NAME|PATH",
        help="the board to check for (see `vecheck contract list`), or a contract's TOML file "
        "(default: the one under [tool.vecheck] in pyproject.toml, or else T1)",
    )
    if include_genes:
        parser.add_argument(
            "--genes", type=Path, metavar="FILE", help="the board's gene names, as a text list or a released .h5ad"
        )


def add_format_options(
    parser: ArgumentParser, *extra_formats: str, command: str | None = None, include_output: bool = False
) -> None:
    """Add --format with the formats of `command` and `extra_formats`. `include_output` adds --output and --force."""
    default_description = "from the suffix of --output, or else text" if include_output else "text"
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=["text", *list_formats(command), *extra_formats],
        default=None if include_output else "text",
        help=f"the format of the result (default: {default_description})",
    )
    if include_output:
        parser.add_argument(
            "-o",
            "--output",
            type=parse_report_path,
            metavar="PATH",
            help="write the result to this file, not to the terminal",
        )
        add_force_option(parser)


def add_against_option(parser: ArgumentParser) -> None:
    """Add the repeatable --against."""
    parser.add_argument(
        "--against",
        action="append",
        type=Path,
        metavar="STAGE",
        help="the .h5ad of a released stage to compare with; you can give this option several times",
    )


def add_force_option(parser: ArgumentParser) -> None:
    """Add --force, which permits replacing a file that the command did not write."""
    parser.add_argument("--force", action="store_true", help="replace the output even if this command did not write it")


def add_ground_truth_options(
    parser: ArgumentParser, *, required: bool = True, requires_reference: bool = True, include_subsample: bool = True
) -> None:
    """Add --target, --reference and, with `include_subsample`, --subsample."""
    parser.add_argument(
        "--target", type=Path, required=required, metavar="T", help="the .h5ad of the true cells that are predicted"
    )
    parser.add_argument(
        "--reference",
        "--wt",
        type=Path,
        required=required and requires_reference,
        metavar="R",
        help="the .h5ad of the last observed stage, or of the wild type",
    )
    if include_subsample:
        add_subsample_option(parser)


def add_subsample_option(parser: ArgumentParser, *, is_stored: bool = False) -> None:
    """Add --subsample. With `is_stored`, its default is None, which selects the stored value."""
    parser.add_argument(
        "--subsample",
        type=_parse_subsample,
        default=None if is_stored else DEFAULT_SUBSAMPLE,
        metavar="FRACTION",
        help="the fraction of the target and reference cells to use, or auto for samples as large as the leaderboard's "
        f"(default: {'the stored value, or ' if is_stored else ''}{DEFAULT_SUBSAMPLE})",
    )


def _parse_subsample(text: str) -> float | str:
    """Convert a number. Other text is returned unchanged, for `validate_sampling_options` to accept or reject."""
    try:
        return float(text)
    except ValueError:
        return text


def add_seeds_option(parser: ArgumentParser) -> None:
    """Add --seeds, the number of seeds, and reject --seed."""
    parser.add_argument(
        "--seeds", type=int, default=1, metavar="N", help="score N times, with seeds 0 to N-1, for a mean and a spread"
    )
    reject_seed_option(parser)


def reject_seed_option(parser: ArgumentParser) -> None:
    """Add a hidden --seed that always fails. argparse would otherwise expand `--seed 42` to `--seeds 42`."""

    def raise_usage_error(_: str) -> NoReturn:
        raise ArgumentTypeError("this command takes no single seed. --seeds N scores N times, with the seeds 0 to N-1")

    parser.add_argument("--seed", type=raise_usage_error, help=SUPPRESS)


def add_seed_option(parser: ArgumentParser) -> None:
    """Add --seed, for a command that samples once."""
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the seed of the random sampling (default: 0)")


def parse_key_value(text: str) -> tuple[str, str]:
    """Split `NAME=VALUE` at the first equals sign."""
    name, separator, value = text.partition("=")
    if not (name and separator and value):
        raise ArgumentTypeError(f"{text!r} needs a name, = and a value, with no spaces")
    return name.strip(), value


def expand_globs(paths: list[Path]) -> list[Path]:
    """Expand * and ?, which Windows shells do not. A pattern without matches is kept, to be reported as missing."""
    expanded_paths = []
    for path in paths:
        is_pattern = any(wildcard in str(path) for wildcard in "*?") and not os.path.lexists(path)
        matches = sorted(glob.glob(str(path), recursive=True)) if is_pattern else []  # noqa: PTH207 - may be absolute
        expanded_paths += [Path(match) for match in matches] or [path]
    return expanded_paths


def add_subcommands(parser: ArgumentParser, summaries: dict[str, str]) -> dict[str, ArgumentParser]:
    """Add a required subcommand for each name in `summaries`, and return their parsers by name."""
    parser.set_defaults(has_subcommands=True)
    subparsers_action = parser.add_subparsers(
        metavar="ACTION", required=True, help="the subcommand to run", parser_class=ArgumentParser
    )
    subparsers = {}
    for name, summary in summaries.items():
        subparser = subparsers_action.add_parser(name, help=summary, description=summary[0].upper() + summary[1:])
        subparser.set_defaults(parser=subparser)  # error messages name the options of the innermost parser
        subparsers[name] = subparser
    return subparsers
