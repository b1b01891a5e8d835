"""Helpers shared by several test modules."""

import json
import re
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
SHARED_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
VECHECK_COMMAND = [sys.executable, "-m", "vecheck"]
requires_shared_data = pytest.mark.skipif(
    not SHARED_DATA_DIRECTORY.is_dir(), reason="../shared, which contains third-party data, is missing"
)


class CommandResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def run_subprocess(*command, **options):
    process = subprocess.run(
        [str(argument) for argument in command], capture_output=True, text=True, check=False, **options
    )
    return CommandResult(process.returncode, process.stdout, process.stderr)


def write_contract(genes, extends="T1:val", extra_toml="", name="contract"):
    """Write a contract with the panel `genes` and 1 to 100,000 cells to the working directory, and return its path."""
    Path(f"{name}.txt").write_text("\n".join(genes))
    path = Path(f"{name}.toml")
    path.write_text(
        f'extends = "{extends}"\nname = "{name}"\n[genes]\nfile = "{name}.txt"\n'
        f"[cells]\nmin = 1\nmax = 100000\n{extra_toml}"
    )
    return path


def get_finding(report, code):
    [finding] = [finding for finding in report.findings if finding.code == code]
    return finding


def read_code_blocks(page_path, language):
    """Return the fenced code blocks in `language` of a documentation page."""
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page_path).read_text(), re.DOTALL)


def get_codes_except_portability(report):
    """Return the report's codes without `file-portability`, which depends on the pandas version for an AnnData."""
    return report.codes - {"file-portability"}


@contextmanager
def limit_file_bytes(max_bytes):
    """Make every write of this process beyond `max_bytes` in a file fail, as on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
