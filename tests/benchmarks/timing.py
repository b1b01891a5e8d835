"""Wall time and peak memory of subprocesses.

The benchmark process must not import large libraries or load data: a child's peak RSS starts at its parent's.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.oracle import ORACLE_BIN

BIN_DIRECTORY = Path(__file__).parents[2] / ".venv-bench/bin"
PYTHON = BIN_DIRECTORY / "python"
DATA_DIRECTORY = Path(os.environ.get("VECHECK_BENCH", ".bench")).resolve()
LOWER_BOUND_SCRIPT = Path(__file__).with_name("lower_bound.py")
T1_PREDICTION = "T1-5118-pred"
VERDICT_EXIT_STATUSES = (0, 1, 3)
_SLOWDOWN_VARIABLES = ("PYTHONDONTWRITEBYTECODE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in _SLOWDOWN_VARIABLES} | {
    "VECHECK_HOME": str(DATA_DIRECTORY / "home")
}


class Measurement(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def measure_command(command, allowed_statuses=(0,)):
    start_time = time.perf_counter()
    process = subprocess.Popen(
        map(str, command), cwd=DATA_DIRECTORY, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode not in allowed_statuses:
        raise RuntimeError(f"{command} exited with status {process.returncode}, expected one of {allowed_statuses}")
    megabytes = usage.ru_maxrss * (1e-6 if sys.platform == "darwin" else 1024e-6)
    return Measurement(time.perf_counter() - start_time, megabytes)


def measure_interleaved(commands, repeat_count=5, allowed_statuses=(0,), setup=lambda: None):
    """Return each command's minimum time and maximum memory. Interleaving spreads background load evenly.

    The order alternates, because on a virtual machine, page faults are slower after a process has freed gigabytes.
    """
    runs_per_command = [[] for _ in commands]
    for round_index in range(repeat_count):
        for command, runs in list(zip(commands, runs_per_command, strict=True))[:: -1 if round_index % 2 else 1]:
            setup()
            runs.append(measure_command(command, allowed_statuses))
    return [
        Measurement(min(run.seconds for run in runs), max(run.megabytes for run in runs)) for runs in runs_per_command
    ]


def time_expression(expression, repeat_count=2, setup="", python=PYTHON):
    """Return the minimum time of `expression` in seconds, excluding start-up and `setup`."""
    imports = "timeit, vecheck" if python == PYTHON else "timeit"
    code = (
        f"import {imports}\n{setup}\nprint(min(timeit.repeat(lambda: {expression}, number=1, repeat={repeat_count})))"
    )
    output = subprocess.check_output([python, "-Wignore", "-c", code], cwd=DATA_DIRECTORY, env=ENVIRONMENT)
    return float(output.split()[-1])


def build_vecheck_command(arguments):
    return [BIN_DIRECTORY / "vecheck", *arguments.split()]


def build_peer_command(method, path, panel):
    python = ORACLE_BIN / "python" if method == "official" else PYTHON
    return [python, Path(__file__).with_name("peers.py"), method, path, f"{panel}.txt"]


def build_lower_bound_command(mode, task, *paths):
    return [PYTHON, LOWER_BOUND_SCRIPT, mode, f"{task}.toml", *paths]


def ensure_inputs(*names):
    """Return the paths of the inputs, relative to `DATA_DIRECTORY`. A subprocess generates the missing ones."""
    DATA_DIRECTORY.mkdir(exist_ok=True)
    if missing_names := [name for name in names if not (DATA_DIRECTORY / f"{name}.h5ad").exists()]:
        subprocess.run([sys.executable, "-m", "tests.benchmarks.inputs", *missing_names], check=True, env=ENVIRONMENT)
    return [f"{name}.h5ad" for name in names]


def format_time_ratio(numerator, denominator):
    return f"{numerator.seconds / denominator.seconds:.1f}x"


def print_table_header(title, *headers):
    print(f"\n## {title}\n")
    print_row(*headers)
    print_row(*["---"] * len(headers))


def print_row(*values):
    print(f"| {' | '.join(map(str, values))} |", flush=True)
