"""Message text that is common to several output formats."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from vecheck.profiling import thresholds
from vecheck.schemas import Contract, MatrixSummary, Report
from vecheck.schemas.base import ContractBoundModel
from vecheck.schemas.contract import Expression, ObsColumn
from vecheck.schemas.report import EXIT_STATUS_BY_VERDICT, SkippedRules
from vecheck.schemas.stages import format_time
from vecheck.schemas.text import escape_unprintable, format_count

if TYPE_CHECKING:
    from vecheck.schemas import FileScore, Intake, MetricSkill, Repair, Submission
    from vecheck.schemas.scores import Backtest, Fold, MethodScore, ScoreDifference, Why

FLOOR_NOTE = (
    "50 points is the floor, a prediction of no change, and 100 is a second sample of the target. "
    "Another draw of the reference can land several points from 50, so compare a model with the unchanged cells."
)
METHOD_RANKING_TITLE = "Mean total over the held-out stages, with 95% intervals"
ATTRIBUTION_NOTE = "Each gain was measured by scoring again, with the target's help. The gains need not add up."
# In points. A second sample of the target gains less than this, so smaller gains get no advice.
MIN_SIGNIFICANT_GAIN = 2.0
_MAX_LISTED_METRICS = 3
_VERDICT_DESCRIPTIONS = {
    "valid": "It meets the contract.",
    "invalid": "It breaks the contract: do not submit it.",
    "suspect": "It would be accepted, but is probably a mistake: look before you spend an attempt.",
    "unchecked": "There is no verdict on this file.",
}


def format_verdict_summary(report: Report) -> str:
    """Format the number of findings per severity, followed by a description of the verdict."""
    severity_counts = Counter(finding.severity for finding in report.findings if report.verdict != "unchecked")
    counts_text = ", ".join(format_count(count, severity) for severity, count in severity_counts.items())
    description = _VERDICT_DESCRIPTIONS[report.verdict]
    return f"{counts_text}. {description}" if counts_text else description


def format_contract_name(result: ContractBoundModel) -> str:
    """Format the contract name, with the path of a custom contract because it can reuse a built-in name."""
    return escape_unprintable(
        f"{result.contract}, from {result.contract_file}" if result.contract_file else result.contract
    )


def format_matrix_summary(matrix: MatrixSummary) -> str:
    """Format the shape, density and value range of X."""
    density = matrix.nonzero / max(1, matrix.cells * matrix.genes)
    value_range = "" if matrix.min is None else f", values from {matrix.min:.3g} to {matrix.max:.3g}"
    shape = f"{format_count(matrix.cells, 'cell')} × {format_count(matrix.genes, 'gene')}"
    return f"{shape}, {density:.0%} non-zero{value_range}"


def format_skipped_rules(skipped: SkippedRules) -> str:
    """Format the skipped rule codes and the reason. Three or more codes of one topic collapse to `topic-*`."""
    topics = [code.partition("-")[0] for code in skipped.codes]
    topic_counts = Counter(topics)
    patterns = (
        f"{topic}-*" if topic_counts[topic] > 2 else code for code, topic in zip(skipped.codes, topics, strict=True)
    )
    return f"{', '.join(dict.fromkeys(patterns))}: {skipped.reason}"


def format_metric_value(value: float | None) -> str:
    """Format `value` with six significant digits, or as "null" if the metric is undefined."""
    return "null" if value is None else f"{value:.6g}"


def has_arc_scale(file: FileScore) -> bool:
    """Return whether `file` was scored by Arc's protocol, whose floor is 0 and whose total is no mean of groups."""
    return any(metric.floor_skill == 0 for metric in file.metrics.values())


def format_floor_note(files: Iterable[FileScore]) -> str:
    """Explain the scale of the totals of `files`."""
    if any(map(has_arc_scale, files)):
        return "0 points is the floor, the mean response for every perturbation, and 100 is a replicate of the target."
    return FLOOR_NOTE


def format_total_score(file: FileScore) -> str:
    """Format the total of a scored file, with its standard deviation if several seeds were used."""
    spread = (
        "" if file.spread is None else f" ± {file.spread:.2f} (standard deviation over {len(file.seed_totals)} seeds)"
    )
    return f"{file.total:.2f} of 100{spread}"


def format_rank_note(file: FileScore) -> str:
    """Name the file that `file` repeats or is statistically tied with, or return ""."""
    if repeat_of := getattr(file, "repeat_of", None):
        return f"repeat of {escape_unprintable(repeat_of)}"
    return f"within the noise of {escape_unprintable(file.within_noise_of)}" if file.within_noise_of else ""


def format_baseline_comparison(total: float, unchanged_total: float) -> str:
    """Compare `total` with `unchanged_total`, the score of the unmodified reference."""
    direction = "above" if total >= unchanged_total else "below"
    difference = abs(total - unchanged_total)
    return f"That is {difference:.2f} {direction} the reference's own cells, which score {unchanged_total:.2f}."


def format_confidence_interval(difference: ScoreDifference) -> str:
    """Format a difference in points with its 95% interval, as in "+1.50 (+0.20 to +2.80)"."""
    return f"{difference.difference:+.2f} ({difference.low:+.2f} to {difference.high:+.2f})"


def format_advice(attribution: Why) -> str:
    """Give the advice for a cause with its measured gain, or state that there is none."""
    if attribution.reachable_points is not None:
        return f"{attribution.advice} This gains {attribution.reachable_points:.1f} points without the target."
    return attribution.advice or "No remedy that vecheck tried gains these points without the target."


def format_given_times(fold: Fold, separator: str) -> str:
    """List the stages that the method of `fold` received."""
    return separator.join(map(format_time, fold.given))


def format_fold_name(backtest: Backtest, fold: Fold) -> str:
    """Name the held-out stage of `fold` and, if `backtest` has several methods, its method."""
    return f"{format_time(fold.time)} ({fold.method})" if backtest.ranking else format_time(fold.time)


def format_method_score(score: MethodScore) -> str:
    """Describe a method's rank, its mean total and the lead of the method above it."""
    if score.total is None:
        return f"{score.method} is not ranked."
    text = f"{score.rank}. {score.method}: {score.total:.2f} ({score.low:.2f} to {score.high:.2f})."
    if score.lead:
        lead = format_confidence_interval(score.lead)
        text += f" {score.lead.of} leads it by {lead}, which is {format_lead_significance(score)}."
    return text


def format_lead_significance(file: FileScore | MethodScore) -> str:
    """State whether the lead of the next higher rank over `file` exceeds the sampling noise."""
    return "within the noise" if file.within_noise_of else "beyond the noise"


def format_points_left(metrics: dict[str, MetricSkill]) -> str:
    """List the metrics that lose the most points."""
    largest_losses = sorted(metrics.items(), key=lambda item: -item[1].points_left)[:_MAX_LISTED_METRICS]
    losses_text = ", ".join(f"{name} ({metric.points_left:.1f})" for name, metric in largest_losses)
    return f"Most points are left in {losses_text}."


def format_repair_summary(repair: Repair) -> str:
    """State whether a repaired copy was written, and to which path."""
    if repair.output is None:
        return "No copy was written, because the file cannot be read as it is."
    return f"Wrote {repair.output}{':' if repair.changes else ', but changed nothing in it.'}"


def get_duplicate_flags(file: Submission) -> dict[str, str]:
    """Map each flag that applies to `file` ("repeat", "copy" or "leak") to its description."""
    flags = {}
    if file.repeat_of:
        flags["repeat"] = f"the same content as {escape_unprintable(file.repeat_of)}"
    elif file.similar_to:
        flags["copy"] = f"{file.shared_cells:.0%} of its cells are in {escape_unprintable(file.similar_to)}"
    if file.target_cells is not None and file.target_cells >= thresholds.MAX_TARGET_CELL_FRACTION:
        scope = ", in one group or in all," if file.groups else ""
        flags["leak"] = f"{file.target_cells:.0%} of its cells{scope} match the target's"
    return flags


def format_duplicate_summary(files: Sequence[Submission]) -> str:
    """Format the numbers of repeats, copies and leaks among `files`."""
    flag_counts = Counter(flag for file in files for flag in get_duplicate_flags(file))
    copies = f"{flag_counts['copy']:,} {'copy' if flag_counts['copy'] == 1 else 'copies'}"
    repeats = format_count(flag_counts["repeat"], "repeat")
    line = f"{repeats} of an earlier upload, {copies} of another upload's cells"
    if all(file.target_cells is None for file in files):
        return f"{line}. No file was compared with a target, so leaks were not looked for."
    return f"{line}, and {format_count(flag_counts['leak'], 'leak')} of the target's cells."


def format_penalty_note(metrics: dict[str, MetricSkill]) -> str:
    """Format the factor and cost of the neighbourhood penalty, or return "" if it does not apply."""
    penalized_metrics = {name: metric for name, metric in metrics.items() if metric.gate < 1}
    if not penalized_metrics:
        return ""
    penalty_factor = next(iter(penalized_metrics.values())).gate
    lost_points = sum(100 * metric.weight * metric.skill - metric.points for metric in penalized_metrics.values())
    return (
        f"The neighbourhood penalty applies: neighbourhoods score below the floor, "
        f"so {', '.join(penalized_metrics)} count × {penalty_factor:.3f}, which costs {lost_points:.2f} points."
    )


def format_verdict_counts(files: Sequence[Report]) -> str:
    """Format the number of files per verdict, as in "3 files: 1 invalid, 2 valid."."""
    verdict_counts = Counter(file.verdict for file in files)
    counts_text = ", ".join(
        f"{verdict_counts[verdict]:,} {verdict}" for verdict in EXIT_STATUS_BY_VERDICT if verdict_counts[verdict]
    )
    return f"{format_count(len(files), 'file')}: {counts_text}." if files else "0 files."


def format_intake_summary(intake: Intake) -> str:
    """Format the number of files per verdict, and the number checked in this run."""
    verdict_counts = Counter(file.verdict for file in intake.files)
    counts_text = "".join(f", {count:,} {verdict}" for verdict, count in verdict_counts.items())
    return f"{format_count(len(intake.files), 'file')}{counts_text}; {intake.newly_checked:,} checked in this run."


def _format_expression_requirement(expression: Expression) -> str:
    if expression.values == "counts":
        return f"whole counts, at most {expression.max_total:,} a cell" if expression.max_total else "whole counts"
    severity = "an error" if expression.enforce else "a warning"
    return f"log1p of counts per {expression.target_sum:,.0f}; another scale is {severity}"


def _format_column_requirement(column: ObsColumn) -> str:
    if not column.values:
        return "required"
    return f"required; {'all' if column.complete else 'any'} of: {', '.join(column.values)}"


def _format_cell_requirement(contract: Contract) -> str:
    per_group = contract.cells.per
    if not per_group:
        return str(contract.cells)
    return f"{contract.cells}; {per_group} for each {' and '.join(per_group.by)}"


def _format_label_requirement(contract: Contract) -> str:
    labels = contract.labels
    requirement = "required" if labels.required else "not required"
    if not labels.vocabulary:
        return requirement
    return f"{requirement}; {'closed' if labels.closed else 'open'} vocabulary: {', '.join(labels.vocabulary)}"


def _format_raw_layer_requirement(contract: Contract) -> str:
    if contract.raw.required:
        return "required; must hold counts"
    return "optional; must hold counts" if contract.raw.checked else "not read"


def format_contract_fields(contract: Contract) -> dict[str, str]:
    """Map the row labels of `vecheck contract show` to their escaped values, omitting empty values."""
    labels = contract.labels
    scoring = contract.scoring
    fields = {
        "version": contract.version or "none",
        "hash": contract.compute_sha256(),
        "file": contract.file or "",
        "source": f"{contract.source}, as of {contract.as_of}" if contract.as_of else contract.source,
        "task": contract.task,
        "plug-ins": ", ".join(f"{name} {version}" for name, version in contract.plugin_versions.items()),
        "genes": f"{contract.genes.count:,}, in order, fingerprint {contract.genes.sha256}",
        "cells": _format_cell_requirement(contract),
        "X": _format_expression_requirement(contract.expression),
        f"obs[{labels.column!r}]": _format_label_requirement(contract),
        "obs['lineage']": ", ".join(labels.lineages),
        **{
            f"obs[{name!r}] ": _format_column_requirement(column)
            for name, column in contract.required_obs_columns.items()
        },
        f"layers[{contract.raw.layer!r}]": _format_raw_layer_requirement(contract),
        f"obsm[{contract.coordinates.key!r}]": "required" if contract.coordinates.required else "not read",
        "file size": f"at most {contract.limits.file_bytes:,} bytes",
        "severity": ", ".join(f"{code}: {severity}" for code, severity in contract.severity.items()),
        "metrics": ", ".join(f"{name} {metric.weight:.3g}" for name, metric in scoring.metrics.items()),
        "scored by group": ", ".join(contract.group_columns),
        "anchors": "published" if scoring.anchors else "none",
        "excluded stages": ", ".join(map(str, scoring.excluded_stages)),
    }
    return {name: escape_unprintable(value) for name, value in fields.items() if value}
