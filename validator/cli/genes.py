"""`vecheck genes`: store the gene list of a panel."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vecheck.cli.options import add_subcommands


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck genes` to `parser`."""
    subparser = add_subcommands(parser, {"add": "check a gene list against the boards, and store it"})["add"]
    subparser.add_argument("file", type=Path, metavar="FILE", help="a text list of genes, or a released .h5ad")
    subparser.add_argument(
        "-c", "--contract", metavar="NAME|PATH", help="the list's contract, if it is not a built-in board"
    )


def run_command(options: Namespace) -> int:
    """Store the gene list, if its fingerprint matches a contract."""
    from vecheck.cli.output import print_message
    from vecheck.config.panels import store_panel
    from vecheck.config.resolver import load_contract
    from vecheck.schemas import built_in_contracts

    contracts = [load_contract(options.contract)] + ([] if options.contract else built_in_contracts())
    genes, stored_path = store_panel(options.file, [contract.genes for contract in contracts])
    print_message(f"Stored {genes.count:,} genes, fingerprint {genes.sha256}, in {stored_path}")
    return 0
