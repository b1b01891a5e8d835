"""`vecheck explainer`: write the interactive page that explains the score."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vecheck.cli.options import add_contract_options, add_force_option, parse_output_path


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck explainer` to `parser`."""
    parser.add_argument(
        "-o", "--output", type=parse_output_path, required=True, metavar="PAGE", help="the HTML file to write"
    )
    parser.add_argument(
        "--from", dest="score_path", type=Path, metavar="JSON", help="start from the output of `vecheck score` in JSON"
    )
    add_force_option(parser)
    add_contract_options(parser, include_genes=False)


def run_command(options: Namespace) -> int:
    """Write the page to --output."""
    from vecheck.cli.output import print_message
    from vecheck.config.resolver import ContractResolver
    from vecheck.fileio.outputs import require_safe_output_path, write_text_atomically
    from vecheck.render.explainer import read_saved_score, render_explainer_page

    resolver = ContractResolver(options.contract)
    contract = resolver.resolve_contract()
    protected_paths = [options.score_path, *resolver.dependency_paths]
    require_safe_output_path(options.output, "explainer", protected_paths, force=options.force)
    saved_score = read_saved_score(options.score_path) if options.score_path else None
    write_text_atomically(options.output, render_explainer_page(contract, saved_score))
    print_message(f"Wrote {options.output}. Open it in a browser; it needs no network.")
    if not contract.scoring.metrics:
        print_message(f"{contract.name} ranks no metrics, so the page does not list it.")
    return 0
