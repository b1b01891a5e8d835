"""Run the examples of the docs, and write what they print under them: `python -m docs.examples [PAGE...]`.

CONTRIBUTING.md says how a page marks its examples.
"""

import io
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

from vecheck.cli import main
from vecheck.fixtures.demo import write_demo_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

_EXAMPLE = re.compile(
    r"(?:^<!-- (?P<directive>[^\n]*) -->\n)?^```(?P<language>\w+)\n(?P<code>.*?)^```$"
    r"(?:\n\n```(?:text|json|csv)\n(?P<output>.*?)^```$)?",
    re.DOTALL | re.MULTILINE,
)
_SHELL_SYNTAX = re.compile(r"[|&;<>$]")
# Times and the hashes of files differ from run to run. The last digits of a score differ with the machine's BLAS.
_VOLATILE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.+Z]*|\b[0-9a-f]{12,}\b")
_DECIMAL = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")
_TOLERANCE = 0.02


class ExampleError(Exception):
    """An example did not end as its page says."""


@dataclass(frozen=True)
class Output:
    """The span of an output block in its page, what it holds, and what the example printed."""

    span: tuple[int, int]
    documented: str
    printed: str

    @property
    def is_current(self) -> bool:
        documented, printed = (_DECIMAL.split(_VOLATILE.sub("", text)) for text in (self.documented, self.printed))
        return [tokens.split() for tokens in documented[::2]] == [tokens.split() for tokens in printed[::2]] and all(
            math.isclose(float(old), float(new), rel_tol=_TOLERANCE, abs_tol=1e-3)
            for old, new in zip(documented[1::2], printed[1::2], strict=True)
        )


@cache
def _create_demo_directory() -> tempfile.TemporaryDirectory[str]:
    directory = tempfile.TemporaryDirectory()
    write_demo_files(Path(directory.name))
    return directory


@contextmanager
def enter_workspace() -> Iterator[Path]:
    """A directory with the demo's files, and nothing of this user's stored gene lists, cache or terminal."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = shutil.copytree(_create_demo_directory().name, Path(temporary).resolve() / "project")
        environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "VECHECK_HOME": str(directory.with_name("home")),
            "COLUMNS": "120",
        }
        with chdir(directory), patch.dict(os.environ, environment), patch.object(sys, "path", list(sys.path)):
            os.environ.pop("FORCE_COLOR", None)
            yield directory


def _run_command(line: str) -> int:
    """vecheck runs in this process where it can, since starting Python is most of a command's time."""
    tokens = shlex.split(line, comments=True)
    if tokens[:1] == ["cd"]:
        os.chdir(tokens[1])
    elif tokens[:1] == ["vecheck"] and not _SHELL_SYNTAX.search(" ".join(tokens)):
        try:
            return main(tokens[1:])
        except SystemExit as usage:
            return int(usage.code or 0)
    elif tokens:
        process = subprocess.run(line, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(process.stdout, end="")
        return process.returncode
    return 0


def _run_block(language: str, code: str, namespace: dict[str, object]) -> str:
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        if language == "python":
            exec(code, namespace)
            return printed.getvalue()
        for line in code.replace("\\\n", " ").splitlines():
            expected_status = re.search(r"# exit (\d+)", line)
            if (status := _run_command(line)) != (int(expected_status[1]) if expected_status else 0):
                raise ExampleError(f"`{line}` ended with {status}:\n{printed.getvalue()}")
    return printed.getvalue()


def _format_output(printed: str, directive: str, directory: Path) -> str:
    lines = [line.rstrip() for line in printed.replace(str(directory.parent), "/home/me").strip("\n").splitlines()]
    if (line_limit := re.fullmatch(r"first (\d+) lines", directive)) and len(lines) > int(line_limit[1]):
        lines[int(line_limit[1]) :] = ["..."]
    return "".join(f"{line}\n" for line in lines)


def run_page(text: str) -> list[Output]:
    """Run a page's examples in order, in one directory."""
    outputs, namespace = [], dict[str, object](__name__="example")
    with enter_workspace() as directory:
        for example in _EXAMPLE.finditer(text):
            directive = example["directive"] or ""
            if directive.startswith("file: "):
                Path(name := directive.removeprefix("file: ")).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_text(example["code"], encoding="utf-8")
            elif example["language"] in ("sh", "python") and directive != "not run":
                printed = _format_output(
                    _run_block(example["language"], example["code"], namespace), directive, directory
                )
                if example["output"] is not None:
                    outputs.append(Output(example.span("output"), example["output"], printed))
    return outputs


def refresh_page(text: str) -> str:
    """The page with today's output under each example."""
    for output in reversed(run_page(text)):
        text = text[: output.span[0]] + output.printed + text[output.span[1] :]
    return text


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        print(page.name, flush=True)
        page.write_text(refresh_page(page.read_text(encoding="utf-8")), encoding="utf-8")
