"""Output that depends on the terminal: color, progress bars and table width."""

import io
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from tests.support import VECHECK_COMMAND, run_subprocess, write_contract
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.fixtures.small import SMALL_EMBRYO
from vecheck.render.terminal import TerminalConsole
from vecheck.render.terminal_tables import print_table, print_wide_table


def create_styled_console(width):
    console = TerminalConsole(io.StringIO())
    console.is_styled = True
    console.rich_console = Console(file=console.file, width=width, color_system=None)
    return console


def run_in_terminal(command, **environment):
    parent_fd, child_fd = pty.openpty()
    with subprocess.Popen(command, stdout=child_fd, stderr=child_fd, env=os.environ | {"TERM": "xterm"} | environment):
        os.close(child_fd)
        output = b""
        try:
            while data := os.read(parent_fd, 4096):
                output += data
        except OSError:  # Linux raises EIO once the child's descriptor is closed
            pass
    os.close(parent_fd)
    return output


@pytest.mark.slow
def test_check_uses_color_only_on_terminal_without_no_color():
    write_contract(SMALL_EMBRYO.genes, "T1")
    CORRUPTION_RECIPES["genes-order"].write_file(Path("invalid.h5ad"))
    command = [*VECHECK_COMMAND, "check", "invalid.h5ad", "-c", "contract.toml"]
    assert b"31m" in run_in_terminal(command, NO_COLOR="")
    assert b"31m" not in run_in_terminal(command, NO_COLOR="1")
    assert "\x1b" not in run_subprocess(*command).stdout


@pytest.mark.slow
def test_show_progress_bar_renders_only_on_terminal():
    code = "import time; from vecheck.cli.output import show_progress_bar\n"
    code += "with show_progress_bar('Reading') as update:\n time.sleep(0.8); update and update(1, 2)"
    assert b"Reading" in run_in_terminal([sys.executable, "-c", code])
    assert run_subprocess(sys.executable, "-c", code) == (0, "", "")


def test_show_progress_bar_renders_before_first_step():
    code = "from vecheck.cli.output import show_progress_bar\n"
    code += "with show_progress_bar('Checking', show_immediately=True): pass"
    assert b"Checking" in run_in_terminal([sys.executable, "-c", code])


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        (40, ["rank file de_score neighborhood_mmd", "1 a.h5ad 6.25 11.10"]),
        (39, ["rank file de_score", "1 a.h5ad 6.25", "file neighborhood_mmd", "a.h5ad 11.10"]),
    ],
)
def test_print_wide_table_splits_columns_without_wrapping(width, expected):
    console = create_styled_console(width)
    headers = [">rank", "file", ">de_score", ">neighborhood_mmd"]
    print_wide_table(console, headers, [[1, "a.h5ad", "6.25", "11.10"]], "file")
    assert [" ".join(line.split()) for line in console.file.getvalue().splitlines() if line.strip("─ ")] == expected


@pytest.mark.parametrize("headers", [["name", ">value", "note"], ["", "", ""]])
@pytest.mark.parametrize("rows", [[["心筋", 1.5, "a\tb"], [("[bold]x", "red"), 1000, ""]], [["a", 1, "b"]]])
def test_print_table_has_same_layout_with_and_without_style(headers, rows):
    consoles = [TerminalConsole(io.StringIO()), create_styled_console(100)]
    for console in consoles:
        print_table(console, headers, rows)
    unstyled, styled = (console.file.getvalue().splitlines() for console in consoles)
    assert unstyled == [line.rstrip() for line in styled]
