"""`vecheck demo`: generate synthetic files, and run example commands on them."""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING

from vecheck.cli import main
from vecheck.cli.options import add_force_option

if TYPE_CHECKING:
    from vecheck.render.terminal import TerminalConsole


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck demo` to `parser`."""
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="keep the synthetic files in this directory")
    add_force_option(parser)


def run_command(options: Namespace) -> int:
    """Run the demo in --output or in a temporary directory."""
    from tempfile import TemporaryDirectory

    from vecheck.fileio.outputs import make_directory, require_safe_output_path
    from vecheck.fixtures.demo import DEMO_OUTPUT_KINDS, DEMO_STEPS, write_demo_files
    from vecheck.render.terminal import TerminalConsole

    if options.output and options.output.is_dir():
        for file_name, output_kind in DEMO_OUTPUT_KINDS.items():
            require_safe_output_path(options.output / file_name, output_kind, force=options.force)
    console = TerminalConsole(sys.stdout)
    with TemporaryDirectory() as temp_directory:
        output_directory = options.output or Path(temp_directory)
        make_directory(output_directory)
        write_demo_files(output_directory)
        with chdir(output_directory):
            for comment, command, expected_status in DEMO_STEPS:
                _run_step(console, comment, command, expected_status, force=options.force)
    if options.output:
        console.print_line(f"The files are in the directory {options.output}")
    else:
        console.print_line("To keep these files: vecheck demo --output DIR")
    return 0


def _run_step(console: TerminalConsole, comment: str, command: str, expected_status: int, *, force: bool) -> None:
    """Echo and run one command, and raise `VecheckError` unless it exits with `expected_status`."""
    from vecheck.schemas import VecheckError

    console.print_line(f"# {comment}", style="dim")
    console.print_line(f"$ vecheck {command}", style="bold cyan")
    extra_arguments = ["--force"] if force and "--output" in command else []
    exit_status = main([*shlex.split(command), *extra_arguments])
    if exit_status != expected_status:
        raise VecheckError(f"The demo stopped: that step exited with status {exit_status}, expected {expected_status}.")
    console.print_line()
