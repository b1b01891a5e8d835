"""Draw the README's picture of a report: `python docs/picture.py OUTPUT.svg`."""

import io
import os
import re
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

import vecheck
from vecheck.fixtures.demo import DEMO_BOARD, write_demo_files
from vecheck.render.terminal import TerminalConsole, print_report

with tempfile.TemporaryDirectory() as directory, chdir(directory):
    os.environ["VECHECK_HOME"] = directory  # for the cached summary of the stage
    write_demo_files(Path())
    report = vecheck.check("broken.h5ad", DEMO_BOARD, against="wild_type.h5ad")

screen = TerminalConsole(io.StringIO())
screen.is_styled, screen.rich_console = True, Console(file=screen.file, record=True, width=96, force_terminal=True)
print_report(screen, report)
title = f"vecheck check broken.h5ad -c {DEMO_BOARD} --against wild_type.h5ad"
svg = screen.rich_console.export_svg(title=title, theme=MONOKAI, unique_id="report")
Path(sys.argv[1]).write_text(re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL), encoding="utf-8")  # no web fonts
