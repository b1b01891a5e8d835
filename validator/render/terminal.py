"""The terminal console, and validation reports as text: the verdict, then each finding with its hint."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, TextIO

from vecheck.render import messages
from vecheck.render.change import format_change_lines
from vecheck.schemas import Finding, Report, Reports
from vecheck.schemas.text import escape_unprintable

if TYPE_CHECKING:
    from rich.console import Console

    from vecheck.schemas import Repair

type TextSpan = str | tuple[str, str]  # text, or (text, rich style)

STATUS_STYLES = {
    "valid": "green",
    "invalid": "red",
    "suspect": "yellow",
    "unchecked": "magenta",
    "error": "red",
    "warning": "yellow",
    "note": "blue",
}
_UNWRAPPED_WIDTH = 10_000  # columns


class TerminalConsole:
    """Writes styled, wrapped lines to a TTY, and unstyled, unwrapped lines elsewhere. Never parses text as markup."""

    def __init__(self, file: TextIO, *, unstyled: bool = False) -> None:
        self.file = file
        self.is_styled = not unstyled and (file.isatty() or bool(os.environ.get("FORCE_COLOR")))

    @cached_property
    def rich_console(self) -> Console:
        """The rich console, created on first use so that unstyled output does not import it."""
        from rich.console import Console

        return Console(file=self.file, force_terminal=True, highlight=False)

    @property
    def width(self) -> int:
        """The number of columns at which lines wrap."""
        return self.rich_console.width if self.is_styled else _UNWRAPPED_WIDTH

    @property
    def is_unicode(self) -> bool:
        """Whether the file's encoding has every character."""
        return (self.file.encoding or "utf-8").lower().startswith("utf")

    def print_line(self, *spans: TextSpan, indent: int = 0, style: str = "", wrap: bool = True) -> None:
        """Print `spans` as one line. Pass `wrap=False` for commands and paths, so that they can be copied."""
        styled_spans = [(span, style) if isinstance(span, str) else span for span in spans]
        escaped_spans = [(escape_unprintable(text), span_style) for text, span_style in styled_spans]
        if self.is_styled:
            self._print_styled(escaped_spans, indent, wrap=wrap)
        else:
            self.file.write(" " * indent + "".join(text for text, _ in escaped_spans) + "\n")

    def print_code(self, source_code: str, indent: int) -> None:
        """Print `source_code` without wrapping its lines."""
        for line in source_code.splitlines():
            self.print_line(line, indent=indent, style="cyan", wrap=False)

    def _print_styled(self, spans: list[tuple[str, str]], indent: int, *, wrap: bool) -> None:
        from rich.padding import Padding
        from rich.text import Text

        if wrap and spans:
            self.rich_console.print(Padding(Text.assemble(*spans), (0, 0, 0, indent), expand=False))
        else:
            self.rich_console.print(Text.assemble(" " * indent, *spans), soft_wrap=True)


def print_report(console: TerminalConsole, report: Report) -> None:
    """Print the verdict, findings, change, notes and skipped rules of one file."""
    _print_header(console, report)
    for finding in report.findings:
        _print_finding(console, finding)
    _print_change(console, report)
    if report.skipped or (report.notes and (report.findings or report.change)):
        console.print_line()
    for note in report.notes:
        console.print_line(note, indent=2, style="dim")
    for skipped_rules in report.skipped:
        console.print_line(f"skipped  {messages.format_skipped_rules(skipped_rules)}", indent=2, style="dim")


def _print_header(console: TerminalConsole, report: Report) -> None:
    verdict = f" {report.verdict.upper()} " if console.is_styled else report.verdict.upper()
    badge = (verdict, f"bold reverse {STATUS_STYLES[report.verdict]}")
    console.print_line(badge, "  ", (report.path, "bold"), f"  ({messages.format_contract_name(report)})", wrap=False)
    console.print_line(messages.format_verdict_summary(report), indent=2)
    if report.matrix:
        console.print_line(messages.format_matrix_summary(report.matrix), indent=2, style="dim")


def _print_finding(console: TerminalConsole, finding: Finding) -> None:
    severity = (finding.severity, f"bold {STATUS_STYLES[finding.severity]}")
    console.print_line()
    console.print_line(severity, "  ", (finding.code, "bold"), indent=2)
    console.print_line(finding.message, indent=4)
    for line in finding.hint.splitlines():
        if line.startswith(" "):
            console.print_code(line, 4)
        else:
            console.print_line(f"> {line}", indent=4, style="green")


def _print_change(console: TerminalConsole, report: Report) -> None:
    if lines := format_change_lines(report):
        console.print_line()
        console.print_line(lines[0], indent=2, style="bold")
        for line in lines[1:]:
            console.print_line(line, indent=4)


def _needs_attention(report: Report) -> bool:
    return report.verdict != "valid" or bool(report.change and report.change.copied_stage)


def print_reports(console: TerminalConsole, reports: Reports, *, quiet: bool = False) -> None:
    """Print each report and the verdict counts. A note is printed only once.

    `quiet` omits valid files, except for copies of a released stage.
    """
    displayed_reports = [report for report in reports.files if not quiet or _needs_attention(report)]
    printed_notes: set[str] = set()
    for index, report in enumerate(displayed_reports):
        if index:
            console.print_line()
        new_notes = [note for note in report.notes if note not in printed_notes]
        print_report(console, report.model_copy(update={"notes": new_notes}))
        printed_notes.update(report.notes)
    if len(reports.files) > 1:
        if displayed_reports:
            console.print_line()
        console.print_line(messages.format_verdict_counts(reports.files), style="bold")


def print_repair(console: TerminalConsole, repair: Repair) -> None:
    """Print the changes of a repair, the Python code that reproduces them, and the resulting report."""
    console.print_line(messages.format_repair_summary(repair), style="bold")
    for change in repair.changes:
        console.print_line(f"- {change.description}", indent=2)
    unique_scripts = dict.fromkeys(change.script for change in repair.changes if change.script)
    if unique_scripts:
        console.print_line()
        console.print_line("Some tracks forbid edited files. To fix your own script, add these lines before it writes:")
        console.print_code("\n".join(unique_scripts), 4)
    console.print_line()
    print_report(console, repair.report)
