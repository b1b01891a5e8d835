"""JUnit XML: one test case per file, which passes only if the file's exit status is 0."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from vecheck.render.change import format_change_lines
from vecheck.render.messages import format_contract_name, format_verdict_summary
from vecheck.schemas import Intake, Report, Reports
from vecheck.schemas.text import escape_unprintable

_TAG_BY_VERDICT = {"valid": "system-out", "invalid": "failure", "suspect": "failure", "unchecked": "error"}


def render_junit(result: Reports | Intake) -> str:
    """Render the files of `result` as one test suite, in ASCII."""
    attributes = _build_suite_attributes(result.files)
    root = ElementTree.Element("testsuites", attributes)
    ElementTree.SubElement(root, "testsuite", attributes).extend(map(_build_test_case, result.files))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "us-ascii", xml_declaration=True)
    return document.decode() + "\n"


def _build_suite_attributes(reports: Sequence[Report]) -> dict[str, str]:
    tag_counts = Counter(_TAG_BY_VERDICT[report.verdict] for report in reports)
    return {
        "name": "vecheck",
        "tests": str(len(reports)),
        "failures": str(tag_counts["failure"]),
        "errors": str(tag_counts["error"]),
    }


def _build_test_case(report: Report) -> ElementTree.Element:
    test_case = ElementTree.Element(
        "testcase", classname=format_contract_name(report), name=escape_unprintable(report.path)
    )
    if report.findings:
        is_valid = report.verdict == "valid"
        attributes = {} if is_valid else {"type": report.verdict, "message": format_verdict_summary(report)}
        ElementTree.SubElement(test_case, _TAG_BY_VERDICT[report.verdict], attributes).text = "\n\n".join(
            f"{finding.severity} [{finding.code}] {finding.message}\n{finding.hint}" for finding in report.findings
        )
    if change_lines := format_change_lines(report):
        if (output := test_case.find("system-out")) is None:
            output = ElementTree.SubElement(test_case, "system-out")
        output.text = "\n\n".join(filter(None, [output.text, "\n".join(change_lines)]))
    return test_case
