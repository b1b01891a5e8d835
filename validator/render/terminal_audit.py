"""The audit of a board as text."""

from vecheck.render import audit_messages
from vecheck.render.terminal import TerminalConsole
from vecheck.render.terminal_tables import print_notes, print_table
from vecheck.schemas.audit import Audit


def print_audit(console: TerminalConsole, audit: Audit) -> None:
    """Print the controls, the metrics, the resolution, the notes and the findings."""
    console.print_line(f"Audit of {audit.contract}", style="bold")
    console.print_line()
    if audit.controls:
        print_table(console, *audit_messages.build_control_table(audit))
        console.print_line()
    print_table(console, *audit_messages.build_metric_table(audit))
    if audit.resolution is not None:
        totals = ", ".join(f"{total:.1f}" for total in audit.ladder_totals)
        console.print_line(f"Totals along the ladder from the reference to the target: {totals}")
        console.print_line()
        print_table(console, *audit_messages.build_resolution_table(audit))
        console.print_line(audit_messages.format_resolution(audit))
        console.print_line(audit_messages.format_sampling_advice(audit))
    console.print_line()
    print_notes(console, audit.notes)
    print_audit_findings(console, audit)


def print_audit_findings(console: TerminalConsole, audit: Audit) -> None:
    """Print each finding with its hint, and then the summary."""
    for finding in audit.findings:
        console.print_line((f"[{finding.code}] ", "bold yellow"), finding.message)
        console.print_line(f"  {finding.hint}")
    console.print_line(audit_messages.format_audit_summary(audit), style="bold")
