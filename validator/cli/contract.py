"""`vecheck contract`: list, show, create, export, compare and import contracts."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from vecheck.cli.options import (
    add_contract_options,
    add_force_option,
    add_format_options,
    add_subcommands,
    parse_output_path,
)

if TYPE_CHECKING:
    from vecheck.schemas import Contract

_SUBCOMMAND_SUMMARIES = {
    "list": "list the built-in contracts",
    "show": "show one contract, or the JSON Schema of contract files",
    "init": "write a contract that fits a released stage and extends -c",
    "export": "write a contract and its gene list to a directory, to publish them",
    "diff": "list what changed; exit with 1 unless only names and descriptions did",
    "import": "write contracts from a saved copy of the organisers' index.json",
}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the subcommands of `vecheck contract` to `parser`."""
    subparsers = add_subcommands(parser, _SUBCOMMAND_SUMMARIES)
    _add_list_arguments(subparsers["list"])
    _add_show_arguments(subparsers["show"])
    _add_init_arguments(subparsers["init"])
    _add_export_arguments(subparsers["export"])
    _add_diff_arguments(subparsers["diff"])
    _add_import_arguments(subparsers["import"])


def run_command(options: Namespace) -> int:
    """Run the selected subcommand, and return its exit status."""
    exit_status: int | None = options.run_subcommand(options)
    return exit_status or 0


def _add_contract_argument(parser: ArgumentParser, help_text: str, *, required: bool) -> None:
    """Accept a contract either as a positional argument or as --contract."""
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("name", nargs="?", metavar="NAME|PATH", help=help_text)
    group.add_argument(
        "-c", "--contract", metavar="NAME|PATH", help="the contract, as an option like in other commands"
    )


def _add_output_directory_option(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the directory to write to")


def _serialize_contract(contract: Contract) -> dict[str, object]:
    return contract.model_dump(mode="json") | {"sha256": contract.compute_sha256()}


def _add_list_arguments(parser: ArgumentParser) -> None:
    add_format_options(parser)
    parser.set_defaults(run_subcommand=_run_list)


def _run_list(options: Namespace) -> None:
    from vecheck.cli.output import write_result
    from vecheck.render.terminal_tables import print_table
    from vecheck.schemas import built_in_contracts

    contracts = built_in_contracts()
    headers = ["name", ">genes", "cells", "source", ""]
    rows = [
        [contract.name, f"{contract.genes.count:,}", str(contract.cells), contract.source, contract.description]
        for contract in contracts
    ]
    result = {"schema_version": 1, "contracts": [_serialize_contract(contract) for contract in contracts]}
    write_result(result, options.format, lambda console, _: print_table(console, headers, rows))


def _add_show_arguments(parser: ArgumentParser) -> None:
    _add_contract_argument(parser, "the contract (default: the project's, or T1)", required=False)
    add_format_options(parser, "toml", "schema")
    parser.set_defaults(run_subcommand=_run_show)


def _run_show(options: Namespace) -> None:
    from vecheck.cli.output import write_result
    from vecheck.config.resolver import load_contract
    from vecheck.config.tables import render_contract_template
    from vecheck.render.json import render_json
    from vecheck.render.messages import format_contract_fields
    from vecheck.render.terminal_tables import print_table

    contract = load_contract(options.contract or options.name)
    if options.format == "toml":
        print(render_contract_template(contract), end="")
    elif options.format == "schema":
        print(render_json(contract.model_json_schema()), end="")
    else:
        rows = [("name", contract.name), *format_contract_fields(contract).items()]
        write_result(
            _serialize_contract(contract), options.format, lambda console, _: print_table(console, ["", ""], rows)
        )


def _add_init_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--from", dest="stage", type=Path, required=True, metavar="FILE", help="the released stage")
    parser.add_argument(
        "-o", "--output", type=parse_output_path, required=True, metavar="TOML", help="where to write the contract"
    )
    parser.add_argument("--name", help="the contract's name (default: the stage's file name)")
    parser.add_argument("--labels", metavar="COLUMN", help="the column of obs that contains the cell types")
    parser.add_argument("--coordinates", metavar="KEY", help="the key of obsm that contains the spatial coordinates")
    add_contract_options(parser, include_genes=False)
    add_force_option(parser)
    parser.set_defaults(run_subcommand=_run_init)


def _run_init(options: Namespace) -> None:
    from vecheck.api.contracts import create_contract_from_stage
    from vecheck.cli.output import print_message
    from vecheck.config.resolver import load_contract

    base_contract = load_contract(options.contract)
    (toml_path, genes_path), notes = create_contract_from_stage(
        options.stage,
        options.output,
        base_contract,
        name=options.name,
        labels=options.labels,
        coordinates=options.coordinates,
        force=options.force,
    )
    print_message(f"Wrote {toml_path} and {genes_path}.")
    for note in notes:
        print_message(note)
    print_message(f"The rest is as in {base_contract.name}; -c names another base.")
    print_message(f"Use it with: vecheck check FILE -c {toml_path}")


def _add_export_arguments(parser: ArgumentParser) -> None:
    _add_contract_argument(parser, "the contract", required=True)
    _add_output_directory_option(parser)
    parser.add_argument("--genes", type=Path, metavar="FILE", help="the panel's names, if the contract has none")
    parser.add_argument(
        "--with-anchors", action="store_true", help="also write your own anchors, which describe the hidden target"
    )
    add_force_option(parser)
    parser.set_defaults(run_subcommand=_run_export)


def _run_export(options: Namespace) -> None:
    from vecheck.api.contracts import export_contract
    from vecheck.cli.output import print_message
    from vecheck.config.resolver import load_contract

    contract = load_contract(options.contract or options.name, options.genes)
    toml_path, genes_path = export_contract(
        contract, options.output, with_anchors=options.with_anchors, force=options.force
    )
    exported_contract = load_contract(toml_path)
    print_message(f"Wrote {toml_path} and {genes_path}. The contract's hash is {exported_contract.compute_sha256()}.")
    if exported_contract.scoring.anchors != contract.scoring.anchors:
        print_message(
            "Your own anchors describe the hidden target, so they were left out, and the hash differs from that of "
            "your contract. To publish them, add --with-anchors."
        )


def _add_diff_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the earlier contract")
    parser.add_argument("new", metavar="NEW", help="the later contract")
    add_format_options(parser)
    parser.set_defaults(run_subcommand=_run_diff)


def _run_diff(options: Namespace) -> int:
    from vecheck.cli.output import write_result
    from vecheck.config.resolver import load_contract
    from vecheck.config.tables import diff_contracts
    from vecheck.render.terminal_tables import print_contract_differences

    old_contract = load_contract(options.old)
    new_contract = load_contract(options.new)
    differences = diff_contracts(old_contract, new_contract)
    is_equivalent = not any(difference.is_functional for difference in differences)
    result = {
        "schema_version": 1,
        "agree": is_equivalent,
        "old": old_contract.get_identity_fields(),
        "new": new_contract.get_identity_fields(),
        "changes": [difference._asdict() for difference in differences],
    }
    write_result(
        result,
        options.format,
        lambda console, _: print_contract_differences(console, differences, is_equivalent=is_equivalent),
    )
    return 0 if is_equivalent else 1


def _add_import_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("index", type=Path, metavar="INDEX", help="your copy of index.json")
    _add_output_directory_option(parser)
    parser.set_defaults(run_subcommand=_run_import)


def _run_import(options: Namespace) -> None:
    from vecheck.cli.output import print_message
    from vecheck.config.index import import_board_index

    for path in import_board_index(options.index, options.output):
        print_message(f"Wrote {path}")
