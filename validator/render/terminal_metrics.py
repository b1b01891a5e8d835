"""Raw metrics as text."""

from collections.abc import Sequence

from vecheck.render import messages
from vecheck.render.terminal import TerminalConsole, print_report
from vecheck.render.terminal_tables import print_notes, print_table, print_wide_table
from vecheck.schemas import Metrics
from vecheck.schemas.metrics import CellTypeMetrics


def print_metrics(console: TerminalConsole, metrics: Metrics) -> None:
    """Print the validation report, the raw metrics and, if present, the metrics per cell type."""
    print_report(console, metrics.report)
    console.print_line()
    rows = (
        [name, messages.format_metric_value(value), metrics.undefined.get(name, "")]
        for name, value in metrics.metrics.items()
    )
    print_table(console, ["metric", ">value", ""], rows)
    if metrics.groups:
        console.print_line()
        _print_group_table(console, metrics)
    if metrics.by_cell_type:
        console.print_line()
        _print_cell_type_table(console, metrics.by_cell_type)
    print_notes(console, metrics.notes)


def _print_cell_type_table(console: TerminalConsole, by_cell_type: Sequence[CellTypeMetrics]) -> None:
    rows = ([row.cell_type, *map(messages.format_metric_value, list(dict(row).values())[1:])] for row in by_cell_type)
    print_table(console, ["cell type", ">predicted", ">target", ">Pearson", ">low", ">high"], rows)


def _print_group_table(console: TerminalConsole, metrics: Metrics) -> None:
    rows = (
        [group.group, *(messages.format_metric_value(group.metrics.get(name)) for name in metrics.metrics)]
        for group in metrics.groups
    )
    print_wide_table(console, ["group", *(f">{name}" for name in metrics.metrics)], rows, "group")
