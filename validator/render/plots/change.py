"""The figure of a report's `change`."""

from vecheck.profiling.plot_data import format_plot_label
from vecheck.render.plots.bar_chart import BarChartRow, build_bar_chart
from vecheck.render.plots.canvas import COMPARISON_COLOR, PREDICTION_COLOR, FigureSpec
from vecheck.schemas.report import ChangeSummary
from vecheck.schemas.text import MAX_EXAMPLES, escape_unprintable


def build_change_figure(change: ChangeSummary) -> FigureSpec | None:
    """Build a bar chart of the largest changes and of the knocked-out gene. Return None if no gene changes."""
    genes = (*change.genes_up[:MAX_EXAMPLES], *change.genes_down[:MAX_EXAMPLES])
    if not genes:
        return None
    knockout_gene = change.knockout and change.knockout.gene
    differences = {item.gene: item.difference for item in genes}
    if change.knockout and change.knockout.difference is not None:
        differences[change.knockout.gene] = change.knockout.difference
    rows = [
        BarChartRow(
            format_plot_label(gene) + (" (knocked out)" if gene == knockout_gene else ""),
            f"{difference:+.2f}",
            (difference,),
            (COMPARISON_COLOR if gene == knockout_gene else PREDICTION_COLOR,),
        )
        for gene, difference in sorted(differences.items(), key=lambda item: -item[1])
    ]
    caption = (
        f"Each gene's mean in {change.sampled_cell_count:,} predicted cells, "
        f"minus its mean in {escape_unprintable(change.stage)}."
    )
    return build_bar_chart("Genes that change most", caption, rows, "change in mean log expression", reference_value=0)
