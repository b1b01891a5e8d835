"""Text formatting. Pass text from a user's file through `escape_unprintable` or `quote_value` before display."""

import os
import re
import shlex
from collections.abc import Iterable
from itertools import islice

MAX_EXAMPLES = 5
_MAX_QUOTED_LENGTH = 60


def escape_unprintable(text: str) -> str:
    """Escape control, bidirectional and undecodable characters, so that a terminal cannot interpret them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def truncate_text(text: str, max_length: int) -> str:
    """Cut `text` to `max_length` characters and append "..." if it is longer."""
    return text if len(text) <= max_length else text[:max_length] + "..."


def quote_value(value: object) -> str:
    """Return `value` as a truncated, escaped and quoted string for a message."""
    return repr(truncate_text(str(value), _MAX_QUOTED_LENGTH))


def format_count(count: int, noun: str) -> str:
    """Format `count` with thousands separators, followed by the singular or plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_examples(items: Iterable[str], total_count: int, separator: str = ", ") -> str:
    """Join the first `MAX_EXAMPLES` of `items`, and state how many of `total_count` are omitted."""
    examples = list(islice(items, MAX_EXAMPLES))
    suffix = f" and {total_count - len(examples):,} more" if total_count > len(examples) else ""
    return separator.join(examples) + suffix


def format_cell_total(value: float) -> str:
    """Format a cell's total count, which a wrong scale can make extremely large."""
    return f"{value:,.0f}" if 10 <= value < 1e9 else f"{value:.3g}" if value < 1e30 else "over 1e+30"


def format_command_line(arguments: Iterable[str]) -> str:
    """Quote `arguments` for the platform's shell.

    Both cmd.exe and PowerShell accept double quotes, which a Windows file name cannot contain.
    """
    escaped_arguments = [escape_unprintable(argument) for argument in arguments]
    if os.name != "nt":
        return shlex.join(escaped_arguments)
    return " ".join(text if re.fullmatch(r"[\w./\\:-]+", text) else f'"{text}"' for text in escaped_arguments)
