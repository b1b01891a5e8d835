"""A ranking of teams as text."""

from vecheck.render.ranking_messages import build_team_table, format_decision_reason, format_ranking_summary
from vecheck.render.terminal import TerminalConsole
from vecheck.render.terminal_tables import print_notes, print_table, print_wide_table
from vecheck.schemas.ranking import TeamRanking


def print_ranking(console: TerminalConsole, ranking: TeamRanking) -> None:
    """Print the teams, the excluded and the admitted uploads, and all notes."""
    headers, rows = build_team_table(ranking)
    if len(ranking.boards) > 1:
        print_wide_table(console, headers, rows, "team")
    else:
        paths = [team.uploads[ranking.boards[0].board].path for team in ranking.teams]
        print_table(console, [*headers, "upload"], ([*row, path] for row, path in zip(rows, paths, strict=True)))
    console.print_line(format_ranking_summary(ranking), style="bold")
    print_ranking_remarks(console, ranking)


def print_ranking_remarks(console: TerminalConsole, ranking: TeamRanking) -> None:
    """Print the excluded and the admitted uploads, and all notes. A CSV file has none of these."""
    for label, decisions in (("excluded", ranking.excluded), ("admitted", ranking.admitted)):
        for decision in decisions:
            board = f" on {decision.board}" if len(ranking.boards) > 1 else ""
            console.print_line(f"{label} {decision.path}{board}: {format_decision_reason(decision)}")
    print_notes(console, [*ranking.notes, *ranking.private_notes])
