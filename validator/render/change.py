"""The text of a report's `change`, which is common to all output formats."""

from collections.abc import Sequence

from vecheck.schemas.report import ChangeSummary, GeneChange, KnockoutChange, Report
from vecheck.schemas.text import MAX_EXAMPLES, escape_unprintable, quote_value


def format_change_lines(report: Report) -> list[str]:
    """Format a heading, then one line per measurement, with escaped names. A report without `change` has no lines."""
    change = report.change
    if change is None or report.matrix is None:
        return []
    cell_count = report.matrix.cells
    sample_note = f", in {change.sampled_cell_count:,} sampled cells" if change.sampled_cell_count < cell_count else ""
    ratio = change.detected_gene_ratio
    lines = [
        f"Change from {change.stage}, in mean log expression{sample_note}:",
        change.copied_stage and f"Copy: the cells are those of {change.copied_stage}, with the same values.",
        f"Up: {_format_gene_changes(change.genes_up)}",
        f"Down: {_format_gene_changes(change.genes_down)}",
        change.knockout and _format_knockout(change.knockout),
        change.previous_stage and _format_trend(change),
        f"Distinct cells: {change.distinct_cell_count:,} of {cell_count:,}",
        ratio is not None and f"Detected genes in a cell: {ratio:.2f} times the stage's",
    ]
    return [escape_unprintable(line) for line in lines if line]


def _format_gene_changes(changes: Sequence[GeneChange]) -> str:
    return ", ".join(f"{quote_value(item.gene)} {item.difference:+.2f}" for item in changes[:MAX_EXAMPLES]) or "none"


def _format_knockout(knockout: KnockoutChange) -> str:
    prefix = f"Knocked-out gene: {quote_value(knockout.gene)}"
    if knockout.difference is None or knockout.stage_mean is None:
        return f"{prefix} is not in the panel"
    mean = round(knockout.stage_mean + knockout.difference, 2) + 0.0
    return f"{prefix} {knockout.difference:+.2f}, from {knockout.stage_mean:.2f} to {mean:.2f}"


def _format_trend(change: ChangeSummary) -> str:
    prefix = f"Trend from {change.previous_stage}:"
    if change.trend_correlation is None:
        return f"{prefix} no correlation, because the gene means do not change"
    return f"{prefix} correlation {change.trend_correlation:+.2f} (+1 continues it, and -1 goes back)"
