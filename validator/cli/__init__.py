"""The command-line interface.

Each command is a module with `add_arguments` and `run_command`. Only `run_command` imports the library, so that
`--help` stays fast.
"""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from vecheck.cli.startup import CommandParser, configure_process
from vecheck.defaults import __version__

COMMAND_GROUPS: dict[str, dict[str, str]] = {
    "main commands for participants": {
        "check": "find every reason why a file would be refused, or would waste an attempt",
        "fix": "write a fixed copy of a file",
        "score": "score files as the leaderboard does, on a target that you hold",
        "demo": "make, check and score synthetic submissions",
    },
    "other tools for participants": {
        "backtest": "score your own function on each released stage that it has not seen",
        "baseline": "write a simple prediction from the released stages",
        "metrics": "compute the raw metrics on a target that you hold",
        "skill": "convert raw metrics to skill, points and a total",
        "stage": "say whether external data from a stage is forbidden",
        "genes": "store a gene list, so that reports can name the wrong genes",
        "pack": "check a file, and write the .vcc archive that Arc's challenge takes",
    },
    "commands for organisers": {
        "audit": "test a board before launch: can it be gamed, and which gaps can it resolve",
        "intake": "check a directory of uploads, each in its own process, and keep receipts",
        "rank": "rank the teams from the receipts of intake, with an interval for each rank",
        "platform": "write what Codabench, EvalAI or Synapse needs to run a board",
        "contract": "list, show, make, import, export or compare contracts",
    },
    "reference": {
        "rules": "list the rules, or explain a rule or a metric",
        "explainer": "write an interactive page that explains the score",
    },
}
COMMAND_SUMMARIES = {command: summary for group in COMMAND_GROUPS.values() for command, summary in group.items()}
_DESCRIPTION = "Check, fix and score .h5ad predictions for the Virtual Embryo Challenge. Not an official tool."
_EPILOG = (
    "The exit status is 0 for valid, 1 for invalid, 2 for no verdict or a wrong command, and 3 for suspect "
    "(accepted, but probably a mistake). To start, run: vecheck demo"
)
_RECEIVED_SIGNALS: set[int] = set()


def build_parser(command: str) -> argparse.ArgumentParser:
    """Build the fully configured parser of `vecheck COMMAND`, importing only that command's module.

    Raises:
        KeyError: `command` is not in `COMMAND_GROUPS`.
    """
    summary = COMMAND_SUMMARIES[command]
    parser = CommandParser(prog=f"vecheck {command}", description=summary[0].upper() + summary[1:])
    module = import_module(f"vecheck.cli.{command}")
    parser.set_defaults(run_command=module.run_command, parser=parser)
    module.add_arguments(parser)
    return parser


def _build_top_level_parser() -> argparse.ArgumentParser:
    """Build the parser for arguments that do not start with a command: `--help`, `--version` and usage errors."""
    usage = "%(prog)s [-h] [--version] COMMAND ..."
    parser = argparse.ArgumentParser("vecheck", usage, _DESCRIPTION, _EPILOG, add_help=False)
    parser.add_argument("command", choices=COMMAND_SUMMARIES, metavar="COMMAND", help=argparse.SUPPRESS)
    # argparse cannot group subparsers, so each command is listed as an optional positional whose value is never read.
    for heading, summaries in COMMAND_GROUPS.items():
        group = parser.add_argument_group(heading)
        for command, summary in summaries.items():
            group.add_argument(command, nargs="?", help=summary)
    group = parser.add_argument_group("options")  # the default group would precede the commands
    group.add_argument("-h", "--help", action="help", help="show this help message and exit")
    group.add_argument("--version", action="version", version=f"vecheck {__version__}")
    return parser


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    if not arguments or arguments[0] not in COMMAND_SUMMARIES:
        parser = _build_top_level_parser()
        parser.parse_args(arguments)
        parser.error("COMMAND must be the first argument")
    command, *command_arguments = arguments
    parser = build_parser(command)
    if parser.get_default("has_subcommands"):  # parse_intermixed_args does not support subparsers
        return parser.parse_args(command_arguments)
    return parser.parse_intermixed_args(command_arguments)


def name_options(message: str, parser: argparse.ArgumentParser) -> str:
    """Replace each Python parameter in `message`, such as `seeds` or `force=True`, with its option in `parser`."""
    options = set(re.findall(r"--[\w-]+", parser.format_help()))

    def replace_parameter(match: re.Match[str]) -> str:
        option = f"--{match[1].replace('_', '-')}"
        return option if option in options else match[0]

    return re.sub(r"`(\w+)(?:=True)?`", replace_parameter, message)


def print_error(message: str) -> None:
    """Print `message` to stderr, with the program name before each line and unprintable characters escaped."""
    from vecheck.schemas.text import escape_unprintable

    text = "\n".join(f"vecheck: {escape_unprintable(line)}" for line in message.split("\n"))
    with suppress(OSError):  # the exit status must not depend on whether stderr is writable
        print(text, file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None, *, owns_process: bool = False) -> int:
    """Run the command in `arguments` (default: `sys.argv[1:]`), and return its exit status.

    If `owns_process` is set, process-wide settings are changed so that the command starts sooner.
    """
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    options = _parse_arguments(arguments)
    try:
        if owns_process:
            configure_process(arguments[0])
        exit_status: int = options.run_command(options)
        sys.stdout.flush()
        return exit_status
    except (KeyboardInterrupt, Exception) as error:
        # h5py can discard an interrupt that was raised in one of its callbacks, and fail with an unrelated error.
        if _RECEIVED_SIGNALS or isinstance(error, KeyboardInterrupt):
            print_error("The command was interrupted. No output was left half written.")
            return 130
        if not isinstance(error, BrokenPipeError):
            print_error(name_options(_format_error(error), options.parser))
        return 2


def _format_error(error: Exception) -> str:
    """Return the message for `error`. With VECHECK_DEBUG set, also print the traceback of an unexpected one."""
    from vecheck.schemas.errors import VecheckError, print_debug_traceback

    if isinstance(error, VecheckError):
        return str(error)
    print_debug_traceback()
    if isinstance(error, OSError | MemoryError):
        return f"{str(error) or 'Out of memory'}. Resolve this system error, and run the command again."
    return f"internal error ({type(error).__name__}: {error}). Please report this bug; VECHECK_DEBUG=1 shows where."


def _redirect_closed_streams() -> None:
    """Open the null device for each closed standard stream, so that no other file is assigned its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115, PTH123 - open until the exit


def _raise_interrupt(signal_number: int, _frame: object) -> NoReturn:
    _RECEIVED_SIGNALS.add(signal_number)
    raise KeyboardInterrupt


def _resend_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Resend a KeyboardInterrupt that Python discarded because it was raised in a finalizer. h5py runs many."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        from threading import Timer

        Timer(0.001, signal.raise_signal, [signal.SIGTERM]).start()  # a background job ignores SIGINT
    else:
        sys.__unraisablehook__(unraisable)


def run() -> NoReturn:
    """Run `main` as the process entry point. It skips the interpreter's slow shutdown."""
    signal.signal(signal.SIGTERM, _raise_interrupt)  # so that temporary files are removed
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, _raise_interrupt)
    sys.unraisablehook = _resend_interrupt
    _redirect_closed_streams()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    exit_status = main(owns_process=True)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(exit_status)
