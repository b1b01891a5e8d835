"""The text that the table, the page and the plot of a ranking of teams share."""

from vecheck.schemas.ranking import RankedTeam, TeamRanking, UploadDecision
from vecheck.schemas.text import format_count


def format_rank_interval(team: RankedTeam) -> str:
    """Format the 95% interval of the rank, such as "2 to 4"."""
    if team.rank_low is None:
        return "n/a"
    return str(team.rank_low) if team.rank_low == team.rank_high else f"{team.rank_low} to {team.rank_high}"


def format_first_probability(team: RankedTeam) -> str:
    """Format the probability in percent. A resampled estimate is never displayed as certain."""
    probability = team.first_probability
    if probability is None:
        return "n/a"
    return "<1%" if probability < 0.01 else ">99%" if probability > 0.99 else f"{probability:.0%}"


def format_ranking_summary(ranking: TeamRanking) -> str:
    """State the number of teams, the boards and the rule of selection."""
    boards = ", ".join(board.board for board in ranking.boards)
    deadline = f" up to {ranking.deadline}" if ranking.deadline else ""
    return f"{format_count(len(ranking.teams), 'team')} on {boards}, each by its {ranking.select} upload{deadline}."


def format_decision_reason(decision: UploadDecision) -> str:
    """Return the reason, followed by the exclusion that it overrides, if any."""
    return decision.reason + (f" (Overrides: {decision.overrides})" if decision.overrides else "")


def build_team_table(ranking: TeamRanking) -> tuple[list[str], list[list[str]]]:
    """Return the headers, where ">" marks a numeric column, and the rows. Several boards get a column each."""
    board_names = [board.board for board in ranking.boards] if len(ranking.boards) > 1 else []
    headers = [">rank", "team", ">total", ">95% interval", ">first", *(f">{name}" for name in board_names)]
    rows = [
        [str(team.rank), team.team, f"{team.total:.2f}", format_rank_interval(team), format_first_probability(team)]
        + [f"{team.uploads[name].total:.2f}" if name in team.uploads else "none" for name in board_names]
        for team in ranking.teams
    ]
    return headers, rows
