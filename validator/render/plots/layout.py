"""Selection of the figures of a page, and their assignment to findings."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from vecheck.render.plots import cells, genes, matrix, spatial
from vecheck.render.plots.canvas import FigureSpec, render_svg
from vecheck.render.plots.change import build_change_figure
from vecheck.schemas import Finding, Report
from vecheck.schemas.plot_data import ComparisonPlotData, PlotData

MAX_FILES_WITH_ALL_FIGURES = 6  # a page with more files has only the figures that illustrate a finding
MAX_FIGURES_PER_PAGE = 80

# Figure builder -> the rule codes that its figure illustrates. A builder returns None if there is nothing to plot.
FILE_FIGURE_BUILDERS: dict[Callable[[PlotData], FigureSpec | None], tuple[str, ...]] = {
    genes.build_gene_order_figure: (
        "genes-order", "genes-missing", "genes-extra", "genes-repeated", "genes-spelling", "genes-identifiers",
        "genes-unnamed",
    ),
    matrix.build_cell_totals_figure: (
        "population-empty", "population-empty-run", "values-total", "scale-total", "scale-mixed", "scale-counts",
        "scale-unlogged", "scale-log-base", "scale-double-log", "scale-square-root", "scale-unnormalised",
        "scale-unit-variance", "scale-rescaled-log",
    ),
    matrix.build_value_histogram_figure: (
        "values-nonfinite", "values-negative", "values-extreme", "scale-centred", "scale-binary",
    ),
    spatial.build_coordinates_figure: ("coords-nonfinite", "coords-degenerate"),
    cells.build_label_counts_figure: ("labels-missing", "labels-spelling", "labels-unknown"),
}  # fmt: skip
COMPARISON_FIGURE_BUILDERS: dict[Callable[[ComparisonPlotData], FigureSpec | None], tuple[str, ...]] = {
    genes.build_gene_means_figure: ("released-genes-moved", "released-copy"),
    genes.build_zero_fractions_figure: (
        "released-genes-silent",
        "released-zeros",
        "released-depth",
        "population-constant",
    ),
    cells.build_embedding_figure: (
        "released-co-expression",
        "released-spread",
        "released-cells",
        "released-repeats",
        "population-collapsed",
        "population-variance",
    ),
    spatial.build_coordinate_comparison_figure: ("released-size", "released-geometry", "released-coverage"),
    spatial.build_spatial_expression_figure: ("released-positions",),
    cells.build_cluster_fractions_figure: ("released-types",),
    cells.build_label_fractions_figure: (),
}


class FindingGroup(NamedTuple):
    """Findings and the figures, if any, that illustrate them."""

    findings: list[Finding]
    figures: list[FigureSpec]


class ReportLayout(NamedTuple):
    """The figures of one report by section. `omitted_count` is the number dropped by the page's limits."""

    finding_groups: list[FindingGroup]
    change_figures: list[FigureSpec]
    target_figures: list[FigureSpec]
    other_figures: list[FigureSpec]
    omitted_count: int


class _BuilderOutput(NamedTuple):
    """The figures of one builder, and the rule codes that they illustrate."""

    figures: list[FigureSpec]
    codes: tuple[str, ...]


class PageFigureRenderer:
    """Lays out and renders the figures of one page of `file_count` files.

    The figure quota is allocated in call order, so lay out the most important report first.
    """

    def __init__(self, file_count: int = 1) -> None:
        self._include_all_figures = file_count <= MAX_FILES_WITH_ALL_FIGURES
        self._remaining_quota = MAX_FIGURES_PER_PAGE
        self._rendered_count = 0

    def render_figure(self, figure_spec: FigureSpec) -> str:
        """Render an inline <svg> whose element ids are unique within the page."""
        self._rendered_count += 1
        return render_svg(figure_spec, self._rendered_count)

    def build_layout(self, report: Report, target_comparison: ComparisonPlotData | None = None) -> ReportLayout:
        """Select the figures of `report` that fit within the page's limits.

        Target data is plotted only if `target_comparison` is provided. In that case, a comparison with a released
        stage is included only if it illustrates a finding.
        """
        candidates = _build_unlimited_layout(report, target_comparison)
        finding_groups = [
            FindingGroup(findings, self._allocate_figures(figures)) for findings, figures in candidates.finding_groups
        ]
        change_figures = self._allocate_figures(candidates.change_figures) if self._include_all_figures else []
        target_figures = self._allocate_figures(candidates.target_figures) if self._include_all_figures else []
        other_figures = self._allocate_figures(candidates.other_figures) if self._include_all_figures else []
        layout = ReportLayout(finding_groups, change_figures, target_figures, other_figures, omitted_count=0)
        return layout._replace(omitted_count=_count_figures(candidates) - _count_figures(layout))

    def _allocate_figures(self, figures: list[FigureSpec]) -> list[FigureSpec]:
        allocated_figures = figures[: self._remaining_quota]
        self._remaining_quota -= len(allocated_figures)
        return allocated_figures


def _count_figures(layout: ReportLayout) -> int:
    finding_figure_count = sum(len(group.figures) for group in layout.finding_groups)
    return finding_figure_count + len(layout.change_figures) + len(layout.target_figures) + len(layout.other_figures)


def _build_unlimited_layout(report: Report, target_comparison: ComparisonPlotData | None) -> ReportLayout:
    file_outputs = _run_builders(FILE_FIGURE_BUILDERS, [report.evidence] if report.evidence else [])
    stage_outputs = _run_builders(COMPARISON_FIGURE_BUILDERS, report.evidence.stages if report.evidence else [])
    target_outputs = _run_builders(COMPARISON_FIGURE_BUILDERS, [target_comparison] if target_comparison else [])
    other_outputs = file_outputs if target_comparison else stage_outputs + file_outputs
    return ReportLayout(
        finding_groups=_group_findings(report.findings, file_outputs + stage_outputs),
        change_figures=[figure] if report.change and (figure := build_change_figure(report.change)) else [],
        target_figures=_collect_figures(target_outputs),
        other_figures=_collect_figures(output for output in other_outputs if report.codes.isdisjoint(output.codes)),
        omitted_count=0,
    )


def _run_builders[DataT](
    builders: dict[Callable[[DataT], FigureSpec | None], tuple[str, ...]], inputs: Sequence[DataT]
) -> list[_BuilderOutput]:
    return [
        _BuilderOutput([figure for figure in map(build_figure, inputs) if figure], codes)
        for build_figure, codes in builders.items()
    ]


def _collect_figures(outputs: Iterable[_BuilderOutput]) -> list[FigureSpec]:
    return [figure for output in outputs for figure in output.figures]


def _group_findings(findings: Sequence[Finding], outputs: Sequence[_BuilderOutput]) -> list[FindingGroup]:
    """Group the findings that have the same figures, at the position of the first (most severe) of them."""
    groups: dict[object, FindingGroup] = {}
    for index, finding in enumerate(findings):
        matches = ((figures, codes) for figures, codes in outputs if figures and finding.code in codes)
        figures, group_key = next(matches, ([], index))
        groups.setdefault(group_key, FindingGroup([], figures)).findings.append(finding)
    return list(groups.values())
