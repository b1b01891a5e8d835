"""The result of an intake run as text."""

from collections.abc import Sequence

from vecheck.render import messages
from vecheck.render.terminal import STATUS_STYLES, TerminalConsole
from vecheck.render.terminal_tables import print_notes, print_table
from vecheck.schemas import Intake, Submission
from vecheck.schemas.receipt import SubmissionRevision
from vecheck.schemas.text import format_count


def print_intake(console: TerminalConsole, intake: Intake) -> None:
    """Print the submissions or, for a dry run, the verdicts and ranks that would change."""
    if intake.dry_run:
        _print_revisions(console, intake.changes)
    elif intake.files:
        _print_submissions(console, intake.files)
    for file in intake.files:
        if file.verdict == "unchecked":
            console.print_line(f"unchecked {file.path}: {file.findings[0].message}", style=STATUS_STYLES["unchecked"])
    console.print_line(messages.format_intake_summary(intake), style="bold")
    print_notes(console, intake.notes)


def _print_submissions(console: TerminalConsole, files: Sequence[Submission]) -> None:
    headers = ["verdict", "file", ""]
    rows: list[list[object]] = [
        [(file.verdict, STATUS_STYLES[file.verdict]), file.path, _format_details(file)] for file in files
    ]
    if any(file.rank for file in files):
        headers = [">rank", ">total", *headers]
        for row, file in zip(rows, files, strict=True):
            row[:0] = [file.rank or "", "" if file.total is None else f"{file.total:.2f}"]
    print_table(console, headers, rows)


def _format_details(file: Submission) -> str:
    details = [" ".join(sorted(file.codes)), messages.format_rank_note(file)]
    details += [description for flag, description in messages.get_duplicate_flags(file).items() if flag != "repeat"]
    return "; ".join(filter(None, details))


def _print_revisions(console: TerminalConsole, revisions: Sequence[SubmissionRevision]) -> None:
    if revisions:
        rows = (
            [
                revision.path,
                _format_transition(revision.old_verdict, revision.new_verdict),
                _format_transition(revision.old_rank, revision.new_rank),
            ]
            for revision in revisions
        )
        print_table(console, ["file", "verdict", "rank"], rows)
    console.print_line(
        f"Dry run: the verdict or rank of {format_count(len(revisions), 'file')} would change. Nothing was written."
    )


def _format_transition(old_value: object, new_value: object) -> str:
    return str(old_value or "") if old_value == new_value else f"{old_value or 'none'} -> {new_value or 'none'}"
