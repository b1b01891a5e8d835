"""Call the test oracles, veckit and Arc's tools, each in its own environment, which `make setup` creates."""

import atexit
import pickle
import subprocess
from functools import cache
from pathlib import Path

ORACLE_BIN = Path(__file__).parents[2] / ".venv-oracle/bin"
ARC_BIN = Path(__file__).parents[2] / ".venv-arc/bin"
_BIN_BY_SCRIPT = {"server.py": ORACLE_BIN, "arc_server.py": ARC_BIN}


@cache
def _start_server(script):
    bin_directory = _BIN_BY_SCRIPT[script]
    if not bin_directory.exists():
        raise RuntimeError(f"{bin_directory.parent} does not exist; run `make setup`")
    command = [bin_directory / "python", "-E", "-s", Path(__file__).with_name(script)]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server


def _call_oracle(name, *arguments, script="server.py"):
    server = _start_server(script)
    try:
        pickle.dump((Path.cwd(), name, arguments), server.stdin)
        server.stdin.flush()
        return pickle.load(server.stdout)
    except EOFError:
        _start_server.cache_clear()
        raise RuntimeError(f"the oracle exited with status {server.wait()} in {name}{arguments}") from None


def load_with_veckit(path, genes=None, coordinates=False):
    """Return X as veckit's loader reads it, or None if the loader raises."""
    return _call_oracle("load_matrix", path, None if genes is None else list(genes), coordinates)


def score_with_veckit(task, prediction, target, reference, seed):
    """Return veckit's public metrics by name."""
    return _call_oracle("compute_metrics", task, prediction, target, reference, seed)


def call_arc_oracle(name, *arguments):
    """Return the result of the function `name` of arc_server.py."""
    return _call_oracle(name, *arguments, script="arc_server.py")
