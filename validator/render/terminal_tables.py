"""Tables, notes and contract differences as text."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len

from vecheck.render.terminal import TerminalConsole
from vecheck.schemas.text import escape_unprintable, format_examples, quote_value, truncate_text

if TYPE_CHECKING:
    from vecheck.config.tables import ContractDifference

_COLUMN_GAP = 2

type _StyledCell = tuple[str, str]  # text and rich style


def print_table(console: TerminalConsole, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. The prefix ">" on a header marks a right-aligned column. A cell may be a (text, style) tuple."""
    styled_rows = [list(map(_to_styled_cell, row)) for row in rows]
    (_print_wrapped_table if console.is_styled else _print_padded_table)(console, headers, styled_rows)


def _to_styled_cell(cell: object) -> _StyledCell:
    value, style = cell if isinstance(cell, tuple) else (cell, "")
    return escape_unprintable(str(value)), style


def _measure_column_widths(headers: Sequence[str], rows: list[list[_StyledCell]]) -> list[int]:
    columns = zip((header.lstrip(">") for header in headers), *([text for text, _ in row] for row in rows), strict=True)
    return [max(map(cell_len, column)) for column in columns]


def _print_wrapped_table(console: TerminalConsole, headers: Sequence[str], rows: list[list[_StyledCell]]) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headers), collapse_padding=True)
    for header in headers:
        table.add_column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(*cell) for cell in row))
    console.rich_console.print(table)


def _print_padded_table(console: TerminalConsole, headers: Sequence[str], rows: list[list[_StyledCell]]) -> None:
    """Print the same layout where nothing wraps, without rich's console, whose import would add 6% to a scoring."""
    widths = _measure_column_widths(headers, rows)

    def format_line(texts: list[str]) -> str:
        cells = (
            (text.rjust if header.startswith(">") else text.ljust)(width + len(text) - cell_len(text))
            for text, header, width in zip(texts, headers, widths, strict=True)
        )
        return (" " * _COLUMN_GAP).join(cells).rstrip()

    if any(headers):
        console.print_line(format_line([header.lstrip(">") for header in headers]))
        console.print_line(("─" if console.is_unicode else "-") * (sum(widths) + _COLUMN_GAP * (len(widths) - 1)))
    for row in rows:
        console.print_line(format_line([text for text, _ in row]))


def print_wide_table(
    console: TerminalConsole, headers: Sequence[str], rows: Iterable[Sequence[object]], key_column: str
) -> None:
    """Print a table. Columns beyond the console width continue in further tables, which repeat `key_column`."""
    body_rows = list(rows)
    styled_rows = [list(map(_to_styled_cell, row)) for row in body_rows]
    widths = [width + _COLUMN_GAP for width in _measure_column_widths(headers, styled_rows)]
    for indices in _partition_columns(widths, headers.index(key_column), console.width + _COLUMN_GAP):
        selected_rows = ([row[index] for index in indices] for row in body_rows)
        print_table(console, [headers[index] for index in indices], selected_rows)
        console.print_line()


def _partition_columns(widths: Sequence[int], key_index: int, max_width: int) -> list[list[int]]:
    """Return the column indices of each table. The first table has at least the columns up to `key_index`."""
    partitions: list[list[int]] = [[]]
    for column_index, width in enumerate(widths):
        used_width = sum(widths[index] for index in partitions[-1])
        if column_index > key_index and used_width + width > max_width:
            partitions.append([key_index])
        partitions[-1].append(column_index)
    return partitions


def print_notes(console: TerminalConsole, notes: Iterable[str]) -> None:
    """Print one note per line, highlighting those that start with "Warning"."""
    for note in notes:
        console.print_line(note, style="bold yellow" if note.startswith("Warning") else "dim")


def print_contract_differences(
    console: TerminalConsole, differences: Sequence[ContractDifference], *, is_equivalent: bool
) -> None:
    """Print one line per differing key, then whether the two contracts are equivalent."""
    for key, old_value, new_value in differences:
        console.print_line((key, "bold"), f": {_format_difference(old_value, new_value)}")
    console.print_line(
        "The contracts agree: they give the same verdicts and scores." if is_equivalent else "The contracts differ."
    )


def _format_difference(old_value: object, new_value: object) -> str:
    if isinstance(old_value, list) and isinstance(new_value, list):
        return "; ".join(
            f"{action} {format_examples(map(quote_value, items), len(items))}"
            for action, items in (("removed", old_value), ("added", new_value))
            if items
        )
    values = (old_value, new_value)
    return " -> ".join("not set" if value is None else truncate_text(repr(value), 100) for value in values)
