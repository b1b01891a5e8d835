"""Redaction and formatting of reports for participants, and the log for output that they must not see."""

import os
from pathlib import Path
from textwrap import indent
from typing import TextIO

from vecheck.rules.engine import compute_verdict
from vecheck.schemas import FileScore, Finding, Report, Verdict
from vecheck.schemas.text import escape_unprintable

SYNAPSE_MAX_MESSAGE_LENGTH = 500  # characters of a message that Synapse's emails include
_REDACTED_MESSAGE = "The organisers' comparison with their own data refuses this file."
_REDACTED_HINT = "Ask the organisers."
_VERDICT_DESCRIPTIONS: dict[Verdict, str] = {
    "valid": "It meets the contract, and was accepted.",
    "suspect": "It was accepted, but it is probably a mistake. Read the warnings before you send another file.",
    "invalid": "It breaks the contract, and was not accepted. Fix the errors, and send it again.",
    "unchecked": "There is no verdict on it yet.",
}


def open_private_log() -> TextIO:
    """Open the file named by VECHECK_PRIVATE_LOG for appending, or the null device if it is unset.

    There is no default path, because a platform may expose every stream and output file to the participant.
    """
    return Path(os.environ.get("VECHECK_PRIVATE_LOG") or os.devnull).open("a", encoding="utf-8")


def _redact_findings(report: Report, private_codes: tuple[str, ...]) -> tuple[Finding, ...]:
    findings = []
    for finding in report.findings:
        if finding.code not in private_codes:
            findings.append(finding)
        elif finding.severity == "error":  # a contract can raise a private finding's severity to error
            findings.append(
                Finding(
                    code=finding.code, severity="error", location="/", message=_REDACTED_MESSAGE, hint=_REDACTED_HINT
                )
            )
    return tuple(findings)


def to_public_report(report: Report) -> Report:
    """Copy an allowlist of fields from `report`, so that any field added to a score is private by default."""
    private_codes = report.private_codes if isinstance(report, FileScore) else ()
    findings = _redact_findings(report, private_codes)
    return Report(
        path=report.path,
        contract=report.contract,
        contract_version=report.contract_version,
        contract_sha256=report.contract_sha256,
        verdict=compute_verdict(findings) if private_codes and report.accepted else report.verdict,
        findings=findings,
    )


def _format_header_lines(report: Report) -> list[str]:
    path = escape_unprintable(report.path)
    lines = [f"Your file {path} is {report.verdict} under {escape_unprintable(report.contract)}."]
    if report.verdict == "invalid":
        codes = dict.fromkeys(finding.code for finding in report.findings if finding.severity == "error")
        lines.append(f"Errors: {' '.join(codes)}")
        if len("\n".join(lines)) > SYNAPSE_MAX_MESSAGE_LENGTH:
            lines.reverse()  # the codes must survive truncation, however long the file name is
    return lines


def format_participant_message(report: Report, *, show_score: bool = False) -> str:
    """Format the public part of `report` as text: the verdict, the total if `show_score`, then each finding."""
    total = report.total if show_score and isinstance(report, FileScore) else None
    report = to_public_report(report)
    lines = [*_format_header_lines(report), _VERDICT_DESCRIPTIONS[report.verdict]]
    if total is not None:
        lines.append(f"Its score is {total:.2f}.")
    for finding in report.findings:
        lines += ["", f"{finding.severity} [{finding.code}] {finding.message}", indent(finding.hint, "  ")]
    return "\n".join(lines) + "\n"
