"""`vecheck skill`: convert raw metrics to skills, points and a total."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from vecheck.cli.options import add_contract_options, add_format_options, parse_key_value


def _parse_metric_value(text: str) -> tuple[str, float]:
    """Parse `METRIC=VALUE`. Read null and none as NaN, and accept the Unicode minus sign."""
    name, value = parse_key_value(text)
    try:
        return name, float("nan" if value.strip().lower() in ("null", "none") else value.replace("−", "-"))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} has no number; write it like {name}=0.25, or {name}=nan") from None


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck skill` to `parser`."""
    parser.add_argument(
        "values",
        nargs="*",
        type=_parse_metric_value,
        metavar="METRIC=VALUE",
        help="a raw metric; write nan for one that is undefined",
    )
    for anchor in ("floor", "ceiling"):
        parser.add_argument(
            f"--{anchor}",
            action="append",
            default=[],
            type=_parse_metric_value,
            metavar="METRIC=VALUE",
            help=f"use this {anchor} instead of the published one",
        )
    add_contract_options(parser, include_genes=False)
    add_format_options(parser)


def run_command(options: Namespace) -> int:
    """Write the skill table of the metric values."""
    from vecheck.api.skills import skill
    from vecheck.cli.output import write_result
    from vecheck.render.terminal_scores import print_skill_result
    from vecheck.schemas import VecheckError

    if any(len(dict(pairs)) < len(pairs) for pairs in (options.values, options.floor, options.ceiling)):
        raise VecheckError("A metric is given twice. Give each once.")
    result = skill(dict(options.values), options.contract, floor=dict(options.floor), ceiling=dict(options.ceiling))
    write_result(result, options.format, print_skill_result)
    return 0
