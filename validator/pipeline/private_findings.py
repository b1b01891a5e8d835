"""Findings that need more than the prediction: the target, the reference or another upload. They are private."""

from typing import TYPE_CHECKING

from vecheck.profiling.profile import FileProfile, OverlapProfile
from vecheck.rules import RULE_REGISTRY
from vecheck.rules.engine import compute_verdict, sort_by_severity
from vecheck.schemas import Contract, Finding, Report
from vecheck.schemas.text import escape_unprintable

if TYPE_CHECKING:  # `vecheck metrics` does not need the models of scores
    from vecheck.schemas import FileScore

REPEAT_CODE = "file-repeat"


def list_configured_stage_codes(contract: Contract) -> list[str]:
    """List the rules that need a released stage or a reference, and whose severity `contract` sets."""
    return [code for code, rule in RULE_REGISTRY.items() if rule.requires_stage and code in contract.severity]


def list_configured_target_codes(contract: Contract) -> list[str]:
    """List the rules that need the target, and whose severity `contract` sets."""
    return [code for code, rule in RULE_REGISTRY.items() if rule.requires_target and code in contract.severity]


def build_inactive_severity_notes(contract: Contract, *, has_target: bool, has_stage: bool) -> list[str]:
    """Warn about each severity of `contract` whose rule cannot run, for lack of a target or of a released stage."""
    inactive_codes_by_input = {
        "a target": [] if has_target else list_configured_target_codes(contract),
        "a reference or a released stage": [] if has_stage else list_configured_stage_codes(contract),
    }
    return [
        f"Warning: the contract sets the severity of {', '.join(codes)}, which cannot be checked without {input_name}."
        for input_name, codes in inactive_codes_by_input.items()
        if codes
    ]


def merge_private_findings(file_score: FileScore, public_report: Report, private_report: Report) -> FileScore:
    """Give `file_score` the findings of both reports, and list in `private_codes` those that only the second has.

    `private_report` is from the same file, compared with the target and the reference. A private finding can suppress a
    public one there, so the public findings are all retained. The score is dropped if the file is no longer accepted.
    """
    private_findings = [finding for finding in private_report.findings if finding.code not in public_report.codes]
    report_fields = dict(private_report) | {"findings": public_report.findings, "verdict": public_report.verdict}
    return _add_private_findings(file_score.model_copy(update=report_fields), private_findings)


def add_repeat_finding(file_score: FileScore, contract: Contract, original_path: str) -> FileScore:
    """Add the finding that the file repeats `original_path`, at the severity that `contract` must set for it."""
    rule = RULE_REGISTRY[REPEAT_CODE]
    [violation] = rule.check(FileProfile(overlap=OverlapProfile(duplicate_of=original_path)), contract)
    finding = Finding(
        code=rule.code,
        severity=contract.severity[rule.code],
        location=violation.location,
        message=escape_unprintable(violation.message),
        hint=rule.remedy,
    )
    return _add_private_findings(file_score, [finding])


def _add_private_findings(file_score: FileScore, private_findings: list[Finding]) -> FileScore:
    if not private_findings:
        return file_score
    findings = sort_by_severity([*file_score.findings, *private_findings])
    private_codes = {*file_score.private_codes, *(finding.code for finding in private_findings)}
    verdict = "unchecked" if file_score.verdict == "unchecked" else compute_verdict(findings)
    result = file_score.model_copy(
        update={"findings": findings, "verdict": verdict, "private_codes": tuple(sorted(private_codes))}
    )
    return result if result.accepted else result.remove_score()
