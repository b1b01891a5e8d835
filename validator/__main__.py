"""Entry point of `python -m vecheck`."""

from vecheck.cli import run

run()
