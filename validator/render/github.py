"""GitHub Actions workflow commands: one annotation per finding."""

from collections.abc import Iterable, Iterator, Sequence

from vecheck.render.change import format_change_lines
from vecheck.render.messages import format_contract_name
from vecheck.schemas import Finding, Intake, Report, Reports, Severity
from vecheck.schemas.report import SEVERITIES
from vecheck.schemas.text import escape_unprintable, truncate_text

_COMMAND_BY_SEVERITY = {"error": "error", "warning": "warning", "note": "notice"}
_DATA_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _DATA_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})
_MAX_DISPLAYED_ANNOTATIONS = 10  # GitHub's limit per severity and step
_MAX_MESSAGE_LENGTH = 4096  # UTF-16 code units; the runner cuts a longer message
_LONG_HINT_REPLACEMENT = "The remedy is too long for an annotation. `vecheck check` prints it."


def render_github(result: Reports | Intake) -> str:
    """Render the annotations by severity, then one verdict line per file."""
    lines = [line for severity in SEVERITIES for line in _iter_annotations(result.files, severity)]
    lines += map(_format_verdict_line, result.files)
    return "".join(f"{line}\n" for line in lines)


def _iter_annotations(reports: Sequence[Report], severity: Severity) -> Iterator[str]:
    """Yield the first finding of every file before the remaining ones, because GitHub truncates the list.

    If the first findings alone exceed the limit, summaries that name the affected files precede them.
    """
    findings_by_report = [(report, _filter_findings(report, severity)) for report in reports]
    affected_reports = [report for report, findings in findings_by_report if findings]
    if len(affected_reports) > _MAX_DISPLAYED_ANNOTATIONS:
        yield from _format_summaries(severity, affected_reports)
    for selection in (slice(1), slice(1, None)):
        for report, findings in findings_by_report:
            yield from (_format_annotation(report, finding) for finding in findings[selection])


def _filter_findings(report: Report, severity: Severity) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity == severity]


def _format_annotation(report: Report, finding: Finding) -> str:
    path = escape_unprintable(report.path.translate(_PROPERTY_ESCAPES))
    message = f"{finding.message}\n{finding.hint}"
    if _measure_length(message) > _MAX_MESSAGE_LENGTH:  # a script that is cut short could still run
        message = f"{_truncate_line(finding.message)}\n{_LONG_HINT_REPLACEMENT}"
    message = message.translate(_DATA_ESCAPES)
    return f"::{_COMMAND_BY_SEVERITY[finding.severity]} file={path},title={finding.code}::{message}"


def _measure_length(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def _truncate_line(line: str) -> str:
    """Limit `line` to about half of a message, even if each of its characters takes two code units."""
    return truncate_text(line, _MAX_MESSAGE_LENGTH // 4)


def _batch_lines(lines: Iterable[str], max_length: int) -> list[list[str]]:
    """Split `lines` into consecutive batches of at most `max_length` code units, including newlines."""
    batches: list[list[str]] = []
    remaining_length = 0
    for line in lines:
        length = _measure_length(line) + 1
        if length > remaining_length:
            batches.append([])
            remaining_length = max_length
        batches[-1].append(line)
        remaining_length -= length
    return batches


def _format_summaries(severity: Severity, reports: Sequence[Report]) -> list[str]:
    """List `reports` in as many annotations as GitHub displays. The last one counts the files that do not fit."""
    lines = (
        _truncate_line(f"{escape_unprintable(report.path)}: {' '.join(sorted(report.codes))}") for report in reports
    )
    overflow_template = "The log of this step lists {:,} more."
    batches = _batch_lines(lines, _MAX_MESSAGE_LENGTH - len(overflow_template.format(len(reports))))
    displayed_batches = batches[:_MAX_DISPLAYED_ANNOTATIONS]
    if omitted_count := sum(map(len, batches[_MAX_DISPLAYED_ANNOTATIONS:])):
        displayed_batches[-1].append(overflow_template.format(omitted_count))
    command = f"::{_COMMAND_BY_SEVERITY[severity]} title={len(reports)} files with {severity}s"
    return [f"{command}::{'\n'.join(batch).translate(_DATA_ESCAPES)}" for batch in displayed_batches]


def _format_verdict_line(report: Report) -> str:
    contract_suffix = f" ({format_contract_name(report)})" if report.contract_file else ""
    line = f"{report.verdict}: {escape_unprintable(report.path)}{contract_suffix}"
    line = "\n  ".join([line, *format_change_lines(report)])
    return line.replace("##[", "## [")  # "##[" starts a workflow command in the legacy syntax
