"""The groups of a score as text."""

from collections.abc import Sequence

from vecheck.render import messages
from vecheck.render.terminal import TerminalConsole
from vecheck.render.terminal_tables import print_notes, print_wide_table
from vecheck.schemas import FileScore, Fold
from vecheck.schemas.scores import GroupScore


def print_group_scores(console: TerminalConsole, result: FileScore | Fold) -> None:
    """Print one row per scored group, with its points in each metric and, if attributed, its largest cause."""
    groups = [group for group in result.groups if group.total is not None]
    has_attribution = any(group.why for group in groups)
    headers = ["group", ">cells", ">total", *(f">{name}" for name in result.metrics)]
    rows = (
        [
            group.group,
            f"{group.prediction_cells:,}",
            f"{group.total:.2f}",
            *_format_group_points(group, list(result.metrics)),
            *([_format_largest_cause(group)] if has_attribution else ()),
        ]
        for group in groups
    )
    print_wide_table(console, [*headers, *(["largest cause"] if has_attribution else ())], rows, "group")
    if any(group.unusable_anchors for group in groups):
        print_notes(console, ["A dash is a metric with unusable anchors. The group's other metrics share its weight."])


def _format_group_points(group: GroupScore, metric_names: Sequence[str]) -> list[str]:
    points = {name: f"{metric.points:.2f}" for name, metric in group.metrics.items() if metric.weight}
    return [points.get(name, "-") for name in metric_names]


def _format_largest_cause(group: GroupScore) -> str:
    if not group.why or group.why[0].points < messages.MIN_SIGNIFICANT_GAIN:
        return ""
    return f"{group.why[0].cause} ({group.why[0].points:.1f})"
