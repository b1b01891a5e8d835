"""Skills, scores, rankings and back-tests as text."""

from collections.abc import Sequence

from vecheck.render import messages
from vecheck.render.terminal import STATUS_STYLES, TerminalConsole, TextSpan, print_report
from vecheck.render.terminal_groups import print_group_scores
from vecheck.render.terminal_tables import print_notes, print_table, print_wide_table
from vecheck.schemas import Backtest, FileScore, MetricSkill, Score, Skill
from vecheck.schemas.scores import ScoreLead
from vecheck.schemas.stages import format_time


def print_skill_result(console: TerminalConsole, skill: Skill) -> None:
    """Print the skill and points of each metric, and the total."""
    _print_skill_table(console, skill.metrics)
    console.print_line(f"Total on {messages.format_contract_name(skill)}: {skill.total:.2f} of 100", style="bold")
    print_notes(console, [messages.FLOOR_NOTE])


def _print_skill_table(console: TerminalConsole, metrics: dict[str, MetricSkill]) -> None:
    rows = (
        [
            name,
            *("null" if value is None else f"{value:.4g}" for value in (metric.raw, metric.floor, metric.ceiling)),
            f"{metric.skill:.3f}",
            _build_skill_bar(console, metric.skill, metric.floor_skill),
            f"{metric.points:.2f}/{100 * metric.weight:.3g}",
        ]
        for name, metric in metrics.items()
    )
    print_table(console, ["metric", ">raw", ">floor", ">ceiling", ">skill", "", ">points"], rows)
    if penalty_note := messages.format_penalty_note(metrics):
        console.print_line(penalty_note, style="yellow")


def _build_skill_bar(console: TerminalConsole, skill: float, floor_skill: float) -> TextSpan:
    """Build a bar of ten segments for `skill`, clipped to [0, 1], with a marker at `floor_skill`."""
    filled_character, empty_character = "█·" if console.is_unicode else "#."
    segments = (filled_character * round(10 * min(skill, 1))).ljust(10, empty_character)
    floor_index = round(10 * floor_skill)
    style = "green" if skill > floor_skill else "red" if skill < floor_skill else ""
    return f"{segments[:floor_index]}|{segments[floor_index:]}", style


def print_score(console: TerminalConsole, score: Score, *, include_attribution: bool = False) -> None:
    """Print the ranking if there are several files, then the report and score of each file."""
    if len(score.files) > 1:
        _print_ranking_table(console, score)
        _print_leads(console, score)
    for file in score.ranked_files:
        _print_file_score(console, file, include_attribution=include_attribution)
    if score.notes:
        print_notes(console, [messages.format_floor_note(score.files), *score.notes])


def _print_ranking_table(console: TerminalConsole, score: Score) -> None:
    metric_names = list(dict.fromkeys(name for file in score.files for name in file.metrics))
    rows = (
        [
            file.rank or "",
            _format_points(file.total),
            (file.verdict, STATUS_STYLES[file.verdict]),
            file.path,
            *_format_metric_points(file.metrics, metric_names),
        ]
        for file in score.ranked_files
    )
    headers = [">rank", ">total", "verdict", "file", *(f">{name}" for name in metric_names)]
    print_wide_table(console, headers, rows, "file")


def _print_leads(console: TerminalConsole, score: Score) -> None:
    for file in score.ranked_files:
        if file.lead:
            _print_lead(console, file, file.lead)
    if any(file.lead for file in score.files):
        console.print_line("The brackets give 95% intervals, in points.", style="dim")
        console.print_line()


def _print_lead(console: TerminalConsole, file: FileScore, lead: ScoreLead) -> None:
    significance = (messages.format_lead_significance(file), "bold")
    total_lead = messages.format_confidence_interval(lead)
    console.print_line(f"{lead.of} leads {file.path} by {total_lead}, which is ", significance, ".")
    metric_leads = (
        f"{name} {messages.format_confidence_interval(difference)}" for name, difference in lead.metrics.items()
    )
    console.print_line("; ".join(metric_leads), indent=2)


def _print_file_score(console: TerminalConsole, file: FileScore, *, include_attribution: bool) -> None:
    print_report(console, file)
    console.print_line()
    if file.total is None:
        return
    if file.groups:
        print_group_scores(console, file)
        print_notes(console, file.format_group_warnings())
        console.print_line("All groups" if messages.has_arc_scale(file) else "The mean over the groups", style="bold")
    _print_skill_table(console, file.metrics)
    print_notes(console, (f"{name} is null, so its skill is 0: {reason}." for name, reason in file.undefined.items()))
    console.print_line(f"Total: {messages.format_total_score(file)}", style="bold")
    if file.unchanged is not None:
        console.print_line(f"Unchanged: {file.unchanged:.2f} (the reference's own cells)")
    if include_attribution:
        _print_attribution(console, file)
    console.print_line()


def _print_attribution(console: TerminalConsole, file: FileScore) -> None:
    console.print_line(messages.format_points_left(file.metrics))
    console.print_line()
    console.print_line("Points won back when one aspect is put right", style="bold")
    if not file.why:
        console.print_line("None: no aspect that differs from the target's wins any points back.", indent=2)
    for attribution in file.why:
        is_significant = attribution.points >= messages.MIN_SIGNIFICANT_GAIN or attribution.script
        console.print_line((f"{attribution.points:5.1f}  {attribution.cause}", "bold" if is_significant else "dim"))
        if is_significant:
            console.print_line(attribution.evidence, indent=7)
            console.print_line(f"> {messages.format_advice(attribution)}", indent=7, style="green")
    print_notes(console, [messages.ATTRIBUTION_NOTE])
    for script in dict.fromkeys(attribution.script for attribution in file.why if attribution.script):
        causes = " and ".join(attribution.cause for attribution in file.why if attribution.script == script)
        console.print_line()
        console.print_code(f"# The advice for {causes}\n{script}", 0)  # not indented, so that it can be pasted


def print_backtest(console: TerminalConsole, backtest: Backtest) -> None:
    """Print one table row per fold, then the findings, errors and notes of each fold."""
    console.print_line(f"Back-test on {messages.format_contract_name(backtest)}", style="bold")
    _print_fold_table(console, backtest)
    if backtest.ranking:
        console.print_line(messages.METHOD_RANKING_TITLE, style="bold")
        for method_score in backtest.ranking:
            console.print_line(messages.format_method_score(method_score), indent=2)
        console.print_line()
    for fold in backtest.folds:
        fold_name = messages.format_fold_name(backtest, fold)
        if fold.groups:
            console.print_line(f"The groups of {fold_name}", style="bold")
            print_group_scores(console, fold)
        if fold.report and fold.report.verdict != "valid":
            print_report(console, fold.report)
            console.print_line()
        elif fold.error:
            console.print_line(f"{fold_name} failed. {fold.error}", style="red")
    print_notes(
        console, dict.fromkeys(f"{note} ({format_time(fold.time)})" for fold in backtest.folds for note in fold.notes)
    )
    print_notes(console, backtest.notes)


def _print_fold_table(console: TerminalConsole, backtest: Backtest) -> None:
    baseline_names = list(dict.fromkeys(name for fold in backtest.folds for name in fold.baselines))
    metric_names = list(dict.fromkeys(name for fold in backtest.folds for name in fold.metrics))
    rows = (
        [
            messages.format_fold_name(backtest, fold),
            messages.format_given_times(fold, " "),
            ("failed", "red") if fold.total is None else (_format_points(fold.total), "bold"),
            *(_format_points(fold.baselines.get(name)) for name in baseline_names),
            *_format_metric_points(fold.metrics, metric_names),
        ]
        for fold in backtest.folds
    )
    headers = ["held out", "given", ">total", *(f">{name}" for name in baseline_names + metric_names)]
    print_wide_table(console, headers, rows, "held out")


def _format_points(points: float | None) -> str:
    return "" if points is None else f"{points:.2f}"


def _format_metric_points(metrics: dict[str, MetricSkill], metric_names: Sequence[str]) -> list[str]:
    return [_format_points(metrics[name].points) if name in metrics else "" for name in metric_names]
