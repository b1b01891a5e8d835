"""The plot of the rank intervals of teams."""

from typing import TYPE_CHECKING

from vecheck.render.plots.bar_chart import BarChartRow, build_bar_chart
from vecheck.render.plots.canvas import FigureSpec, set_ticks
from vecheck.render.ranking_messages import format_rank_interval
from vecheck.schemas.ranking import TeamRanking
from vecheck.schemas.text import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_TEAMS = 30


def build_rank_interval_figure(ranking: TeamRanking) -> FigureSpec | None:
    """Plot the rank and its interval for the best teams, or return None if there are no intervals."""
    rows = [
        BarChartRow(
            escape_unprintable(team.team),
            format_rank_interval(team),
            (team.rank,),
            interval=(team.rank_low, team.rank_high),
            label_prefix=f"{team.rank}. ",
        )
        for team in ranking.teams[:_MAX_PLOTTED_TEAMS]
        if team.rank_low is not None and team.rank_high is not None
    ]
    if not rows:
        return None
    caption = "A point is a team's rank, and a line is its 95% interval."
    if len(rows) < len(ranking.teams):
        caption += f" Only the first {len(rows)} teams are plotted."
    chart = build_bar_chart("How certain each rank is", caption, rows, "rank")

    def draw_with_integer_ticks(figure: Figure) -> None:
        chart.draw(figure)
        set_ticks(figure.axes[0].xaxis, integer=True, min_n_ticks=1)

    return chart._replace(draw=draw_with_integer_ticks)
