"""The text that the terminal output and the page of an audit share."""

from vecheck.schemas.audit import Audit, SamplingOption
from vecheck.schemas.scoring import Subsample
from vecheck.schemas.text import format_count

type TextTable = tuple[list[str], list[list[str]]]  # the headers, where ">" marks a numeric column, and the rows


def _format_optional(value: float | None, format_spec: str) -> str:
    return "n/a" if value is None else format(value, format_spec)


def format_gain(gain: float) -> str:
    """Format a signed difference in points, without a negative zero."""
    return f"{gain:+z.2f}"


def format_subsample(subsample: Subsample) -> str:
    """Format `subsample` as it is written on the command line."""
    return subsample if subsample == "auto" else f"{subsample:g}"


def format_sampling_option(option: SamplingOption | Audit) -> str:
    """Format the seeds and the subsample as options of intake."""
    return f"--seeds {option.seeds} --subsample {format_subsample(option.subsample)}"


def format_audit_summary(audit: Audit) -> str:
    """State whether the board passes, and name the metrics at fault."""
    if not audit.findings:
        return "The board passes: no control beats no change beyond noise, and every metric orders the ladder."
    metric_names = ", ".join(dict.fromkeys(finding.metric for finding in audit.findings))
    return f"The board fails, with {format_count(len(audit.findings), 'finding')} on {metric_names}."


def format_resolution(audit: Audit) -> str:
    """State the resolution, and the conditions under which it was measured."""
    return (
        f"Resolution: {audit.resolution:.2f} points, with {format_sampling_option(audit)}, "
        f"for predictions of {audit.prediction_cells:,} cells. A smaller gap may be chance."
    )


def format_sampling_advice(audit: Audit) -> str:
    """Recommend the options that narrow the resolution, or say that none does by much."""
    if audit.recommended:
        return f"{format_sampling_option(audit.recommended)} would narrow it to {audit.recommended.resolution:.2f}."
    narrowest = min(audit.sampling_options, key=lambda option: option.resolution)
    return (
        f"More seeds or a larger subsample would narrow it little: to {narrowest.resolution:.2f} at best, with "
        f"{format_sampling_option(narrowest)}."
    )


def build_control_table(audit: Audit) -> TextTable:
    """Return a row for each control."""
    rows = [
        [
            control.name,
            f"{control.total:.2f}",
            format_gain(control.gain),
            f"{control.margin:.2f}",
            f"{control.max_total:.2f}",
            "yes" if control.beats_unchanged else "no",
        ]
        for control in audit.controls
    ]
    return ["control", ">total", ">gain", ">noise", ">best seed", ">beats no change"], rows


def build_metric_table(audit: Audit) -> TextTable:
    """Return a row for each ranked metric."""
    failed_names = {finding.metric for finding in audit.findings if finding.code == "ladder-not-ordered"}
    rows = [
        [
            name,
            *(_format_optional(value, "z.4g") for value in (metric.floor, metric.ceiling, metric.perfect)),
            _format_optional(metric.dynamic_range, "z.2f"),
            _format_optional(metric.noise, ".2f"),
            "no" if name in failed_names else "yes" if metric.orders_ladder else "n/a",
        ]
        for name, metric in audit.metrics.items()
    ]
    return ["metric", ">floor", ">ceiling", ">perfect", ">dynamic range", ">noise", ">rises"], rows


def build_resolution_table(audit: Audit) -> TextTable:
    """Return the resolutions, with a row for each subsample and a column for each number of seeds."""
    rows: dict[Subsample, list[str]] = {}
    for option in audit.sampling_options:
        rows.setdefault(option.subsample, [format_subsample(option.subsample)]).append(f"{option.resolution:.2f}")
    seed_counts = dict.fromkeys(option.seeds for option in audit.sampling_options)
    return ["subsample", *(f">{format_count(count, 'seed')}" for count in seed_counts)], list(rows.values())
