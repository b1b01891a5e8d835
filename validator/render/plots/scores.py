"""Bar charts of scores: attribution, model totals, leads and back-test folds."""

from vecheck.render import messages
from vecheck.render.plots.bar_chart import BarChartRow, build_bar_chart
from vecheck.render.plots.canvas import NEUTRAL_COLOR, PREDICTION_COLOR, FigureSpec
from vecheck.schemas import Backtest, FileScore, Score
from vecheck.schemas.stages import format_time
from vecheck.schemas.text import escape_unprintable
from vecheck.scoring.ranking import compute_total_interval

_MAX_DISPLAYED_MODELS = 25


def build_attribution_figure(file: FileScore) -> FigureSpec | None:
    """Build a bar chart of the points that correcting each cause would recover."""
    if not file.why:
        return None
    rows = [
        BarChartRow(
            attribution.cause,
            f"{attribution.points:.1f}",
            (attribution.points,),
            (PREDICTION_COLOR if attribution.points >= messages.MIN_SIGNIFICANT_GAIN else NEUTRAL_COLOR,),
        )
        for attribution in file.why
    ]
    caption = (
        f"{messages.ATTRIBUTION_NOTE} "
        f"Sampling alone can win up to {messages.MIN_SIGNIFICANT_GAIN:g} points, which the marks show."
    )
    return build_bar_chart(
        "Points that each cause would win back", caption, rows, "points", reference_value=messages.MIN_SIGNIFICANT_GAIN
    )


def _format_omission_note(model_count: int) -> str:
    omitted_count = model_count - _MAX_DISPLAYED_MODELS
    return f" Not drawn: the last {omitted_count:,} of {model_count:,}." if omitted_count > 0 else ""


def build_model_totals_figure(score: Score) -> FigureSpec | None:
    """Build a chart of the total and 95% interval of each scored file, or return None for fewer than two."""
    rows = [
        BarChartRow(
            escape_unprintable(file.path),
            f"{file.total:.2f}",
            (file.total,),
            interval=compute_total_interval(file),
            label_prefix=f"{file.rank}. ",
        )
        for file in score.ranked_files
        if file.total is not None
    ]
    if len(rows) < 2:
        return None
    caption = "Each total."
    if any(file.noise for file in score.files):
        caption = "Each total, with a 95% interval for another draw of the model's cells on the same target."
    if score.unchanged is not None:
        caption += f" The marks show the reference's own cells, at {score.unchanged:.2f}."
    caption += _format_omission_note(len(rows))
    return build_bar_chart("Models", caption, rows[:_MAX_DISPLAYED_MODELS], "points", reference_value=score.unchanged)


def build_leads_figure(score: Score) -> FigureSpec | None:
    """Build a chart of the differences between consecutive ranks, with 95% intervals."""
    rank_by_path = {file.path: file.rank for file in score.files}
    rows = [
        BarChartRow(
            f"{rank_by_path.get(lead.of)} over {file.rank}: {messages.format_lead_significance(file)}",
            f"{lead.difference:+.2f}",
            (lead.difference,),
            (NEUTRAL_COLOR if file.within_noise_of else PREDICTION_COLOR,),
            (lead.low, lead.high),
        )
        for file in score.ranked_files
        if (lead := file.lead)
    ]
    if not rows:
        return None
    caption = (
        "How far each rank is ahead of the next, with a 95% interval. One that reaches the mark at 0 may be noise."
    )
    caption += _format_omission_note(len(rows))
    return build_bar_chart("Leads", caption, rows[:_MAX_DISPLAYED_MODELS], "lead in points", reference_value=0)


def build_folds_figure(backtest: Backtest) -> FigureSpec | None:
    """Build a bar chart of the totals of the model and the baselines in each fold."""
    bars = {  # the methods of one stage share its baselines
        (fold.time, color == NEUTRAL_COLOR, escape_unprintable(name)): (total, color)
        for fold in backtest.folds
        for name, total, color in [
            (fold.method if backtest.ranking else "your model", fold.total, PREDICTION_COLOR),
            *((name, total, NEUTRAL_COLOR) for name, total in fold.baselines.items()),
        ]
    }
    rows = [
        BarChartRow(
            f"{format_time(time)} {name}", "no score" if total is None else f"{total:.2f}", (total or 0,), (color,)
        )
        for (time, _, name), (total, color) in sorted(bars.items(), key=lambda bar: bar[0][:2])
    ]
    if not any(row.values[0] for row in rows):
        return None
    caption = "Your model beside the baselines, for each stage that was held out."
    return build_bar_chart("Folds", caption, rows, "points")
