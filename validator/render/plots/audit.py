"""The plots of an audit: the controls, the dynamic ranges, the resolutions and the ladder."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from vecheck.render.audit_messages import format_gain, format_sampling_option
from vecheck.render.plots.bar_chart import BarChartRow, build_bar_chart
from vecheck.render.plots.canvas import (
    COMPARISON_COLOR,
    ERROR_COLOR,
    NEUTRAL_COLOR,
    PREDICTION_COLOR,
    FigureSpec,
    add_axes,
    format_percent_tick,
    set_ticks,
)
from vecheck.schemas.audit import Audit
from vecheck.schemas.text import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LADDER_FIGURE_HEIGHT = 150


def build_control_figure(audit: Audit) -> FigureSpec:
    """Plot each control's gain over no change, with its noise."""
    rows = [
        BarChartRow(
            control.name,
            format_gain(control.gain),
            (control.gain,),
            (ERROR_COLOR if control.beats_unchanged else PREDICTION_COLOR,),
            (control.gain - control.margin, control.gain + control.margin),
        )
        for control in sorted(audit.controls[1:], key=lambda control: -control.gain)
    ]
    caption = "A point is a control's gain, and a line is its noise. A line that is wholly right of 0 is a finding."
    return build_bar_chart("Controls against no change", caption, rows, "points gained", reference_value=0)


def build_dynamic_range_figure(audit: Audit) -> FigureSpec | None:
    """Plot the dynamic range of each metric that has one."""
    rows = [
        BarChartRow(escape_unprintable(name), f"{metric.dynamic_range:z.2f}", (metric.dynamic_range,))
        for name, metric in audit.metrics.items()
        if metric.dynamic_range is not None
    ]
    caption = "0 is the reference, and 1 is a perfect score. A bar shows how far a replicate of the target gets."
    return build_bar_chart("Dynamic range", caption, rows, "dynamic range", reference_value=1) if rows else None


def build_resolution_figure(audit: Audit) -> FigureSpec:
    """Plot the resolution under each sampling option."""
    rows = [
        BarChartRow(
            format_sampling_option(option),
            f"{option.resolution:.2f}",
            (option.resolution,),
            (
                PREDICTION_COLOR
                if (option.seeds, option.subsample) == (audit.seeds, audit.subsample)
                else COMPARISON_COLOR,
            ),
        )
        for option in audit.sampling_options
    ]
    caption = "Two equally good predictions differ by less than this in 95% of cases."
    legend = (("series-prediction", "as audited"), ("series-comparison", "other options"))
    return build_bar_chart("Resolution", caption, rows, "points", legend=legend)


def build_ladder_figures(audit: Audit) -> list[FigureSpec]:
    """Plot the skill of each scored metric along the ladder."""
    return [
        FigureSpec(
            escape_unprintable(name),
            f"{metric.concordance:.0%} of the pairs of steps are in the right order.",
            _LADDER_FIGURE_HEIGHT,
            partial(
                _draw_ladder,
                fractions=audit.ladder_fractions,
                skills=metric.ladder,
                color=PREDICTION_COLOR if metric.orders_ladder else ERROR_COLOR,
            ),
            alt_text=", ".join(f"{skill:.2f}" for skill in metric.ladder),
        )
        for name, metric in audit.metrics.items()
        if metric.ladder
    ]


def _draw_ladder(figure: Figure, fractions: Sequence[float], skills: Sequence[float], color: str) -> None:
    axes = add_axes(figure, top=8, xlabel="way from reference to target", ylabel="skill", ylim=(0, 1.06))
    axes.axhline(0.5, color=NEUTRAL_COLOR, linewidth=0.8, linestyle="dashed")
    axes.plot(fractions, skills, "o-", color=color, markersize=5)
    axes.set_xticks(fractions, [format_percent_tick(fraction) for fraction in fractions])
    set_ticks(axes.yaxis, 3)
