"""`vecheck platform`: write the bundle that runs a board on a competition platform."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vecheck.cli.options import add_contract_options, add_force_option, add_ground_truth_options, add_seeds_option
from vecheck.platforms.registry import list_platform_names, load_platform


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck platform` to `parser`."""
    parser.add_argument("platform", type=str.lower, choices=list_platform_names(), help="where the board will run")
    add_ground_truth_options(parser, requires_reference=False)
    add_seeds_option(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the directory of the bundle")
    parser.add_argument("--image", metavar="NAME", help="the name under which you will push the Docker image")
    add_contract_options(parser)
    add_force_option(parser)


def run_command(options: Namespace) -> int:
    """Write the bundle, and print the steps that deploy it."""
    from vecheck.cli.output import print_message, show_spinner
    from vecheck.config.resolver import load_contract
    from vecheck.platforms.bundle import write_bundle

    contract = load_contract(options.contract, options.genes)
    with show_spinner("Checking the ground truth"):
        bundle = write_bundle(
            options.platform,
            options.target,
            options.reference,
            contract,
            options.output,
            seeds=options.seeds,
            subsample=options.subsample,
            docker_image=options.image,
            force=options.force,
        )
    unchanged = "" if bundle.unchanged_total is None else f" No change scores {bundle.unchanged_total:.2f} of 100."
    print_message(f"The truth and its anchors can be used for {contract.name}.{unchanged}")
    for note in bundle.notes:
        print_message(note)
    print_message(f"Wrote {len(bundle.files)} files to {options.output}. Keep {bundle.ground_truth_path} secret. Next:")
    image = options.image or "NAME. Give that name to this command with --image, since the bundle must hold it"
    for number, step in enumerate(load_platform(options.platform).next_steps, 1):
        print_message(f"{number}. {step.format(image=image)}")
    return 0
