"""Output formats, one module per format. Every renderer escapes the text that comes from a user's file.

`vecheck COMMAND --help` imports this module, so it imports only the standard library.
"""

from importlib import import_module
from typing import Any, NamedTuple, Protocol


class Renderer[ResultT](Protocol):
    """The function `render_<format name>` that the module of each output format defines."""

    def __call__(self, result: ResultT, /) -> str:
        """Return the complete document for `result`, without writing it anywhere."""


class OutputFormat(NamedTuple):
    """A row of `OUTPUT_FORMATS`.

    Attributes:
        module_name: The module that defines the format's `Renderer`. It is imported on first use.
        suffixes: The lower-case file suffixes from which the format is inferred.
        commands: The commands whose results the format renders, or None for any command.
    """

    module_name: str
    suffixes: tuple[str, ...] = ()
    commands: tuple[str, ...] | None = None


# `text` has no row: each command prints it to a TerminalConsole, with options such as `quiet`.
OUTPUT_FORMATS = {
    "json": OutputFormat("vecheck.render.json", (".json",)),
    "github": OutputFormat("vecheck.render.github", (), ("check", "intake")),
    "junit": OutputFormat("vecheck.render.junit", (), ("check", "intake")),
    "html": OutputFormat(
        "vecheck.render.html", (".html",), ("check", "intake", "metrics", "score", "backtest", "rank", "audit")
    ),
    "csv": OutputFormat("vecheck.render.csv", (".csv",), ("check", "metrics", "score", "backtest", "rank", "audit")),
}


def list_formats(command: str | None = None) -> list[str]:
    """List the formats that `command` offers. With None, list those that render the result of any command."""
    return [name for name, row in OUTPUT_FORMATS.items() if row.commands is None or command in row.commands]


def infer_format(suffix: str) -> str | None:
    """Return the format that a file suffix such as ".CSV" selects, or None if it selects none."""
    return next((name for name, row in OUTPUT_FORMATS.items() if suffix.lower() in row.suffixes), None)


def load_renderer(output_format: str) -> Renderer[Any]:
    """Import the module of `output_format` and return its renderer.

    Raises:
        ValueError: `output_format` is not a key of `OUTPUT_FORMATS`.
    """
    if output_format not in OUTPUT_FORMATS:
        raise ValueError(f"`output_format` must be one of {', '.join(OUTPUT_FORMATS)}, got {output_format!r}")
    module = import_module(OUTPUT_FORMATS[output_format].module_name)
    renderer: Renderer[Any] = getattr(module, f"render_{output_format}")
    return renderer


def render_result(result: object, output_format: str) -> str:
    """Render `result` in `output_format`, without importing the other formats."""
    return load_renderer(output_format)(result)
