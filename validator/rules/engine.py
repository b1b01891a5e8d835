"""Run the rules on a file profile, and build the report and its verdict."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, get_args

from vecheck.defaults import RepairStepName
from vecheck.profiling.profile import FileProfile
from vecheck.rules import RULE_REGISTRY, list_rules
from vecheck.rules.messages import HintBuilder
from vecheck.rules.registry import Rule, RuleScope, RuleSkippedError, Violation
from vecheck.schemas import Contract, Finding, Report, Severity, Verdict
from vecheck.schemas.report import SEVERITIES, SkippedRules
from vecheck.schemas.text import escape_unprintable

_PLUGIN_FAILURE_REMEDY = (
    "Correct any other errors, and check again. If the plug-in still fails, report this message to its authors. "
    "VECHECK_DEBUG=1 shows where it fails."
)


class RuleResults(NamedTuple):
    """The report on a file, and the findings that each repair step would remove."""

    report: Report
    findings_by_fix_step: dict[RepairStepName, list[Finding]]


class _RuleRunner:
    """Runs each applicable rule once, after the rules in its `suppressed_by`."""

    def __init__(self, profile: FileProfile, contract: Contract, scopes: Collection[RuleScope]) -> None:
        self._profile = profile
        self._contract = contract
        rules = list_rules(contract)
        self._rules = {rule.code: rule for rule in rules if rule.scope in scopes and self._is_applicable(rule)}
        self._violations_by_code: dict[str, list[Violation]] = {}
        self._skipped_codes_by_reason: dict[str, list[str]] = {}

    def collect_violations(self) -> list[tuple[Rule, Violation]]:
        """Run all rules, and return their violations sorted by severity, then in rule order."""
        violations = [
            (
                RULE_REGISTRY["file-unchecked"],
                Violation("/", f"The file was not checked: {cause}.", _PLUGIN_FAILURE_REMEDY),
            )
            for cause in self._profile.plugin_failures
        ]
        violations += [(rule, violation) for rule in self._rules.values() for violation in self._get_violations(rule)]
        return sorted(violations, key=lambda pair: self._get_severity_rank(*pair))

    def list_skipped_rules(self) -> tuple[SkippedRules, ...]:
        """Group the rules skipped so far by reason."""
        return tuple(
            SkippedRules(codes=tuple(codes), reason=reason) for reason, codes in self._skipped_codes_by_reason.items()
        )

    def resolve_severity(self, rule: Rule, violation: Violation) -> Severity:
        """Return the severity set by the contract, else by the violation, else by the rule."""
        return self._contract.severity.get(rule.code) or violation.severity or rule.severity

    def _is_applicable(self, rule: Rule) -> bool:
        return (self._profile.stages.are_provided or not rule.requires_stage) and rule.is_applicable(self._contract)

    def _get_severity_rank(self, rule: Rule, violation: Violation) -> int:
        """Return the index in `SEVERITIES`, where 0 is the most severe."""
        return SEVERITIES.index(self.resolve_severity(rule, violation))

    def _get_violations(self, rule: Rule) -> list[Violation]:
        if rule.code not in self._violations_by_code:
            self._violations_by_code[rule.code] = []
            try:
                self._violations_by_code[rule.code] = self._run_rule(rule)
            except RuleSkippedError as error:
                self._skipped_codes_by_reason.setdefault(str(error), []).append(rule.code)
        return self._violations_by_code[rule.code]

    def _run_rule(self, rule: Rule) -> list[Violation]:
        """Run `rule`, and drop its suppressed violations.

        A violation suppresses only those of equal or lower severity, so a worse file never gets a better verdict.
        """
        if not self._profile.storage.is_opened and rule.topic != "file":
            raise RuleSkippedError("the file could not be read")
        suppressor = self._find_suppressor(rule)
        if suppressor is None:
            return list(rule.check(self._profile, self._contract))
        suppressor_rank, suppressor_code = suppressor
        if SEVERITIES[suppressor_rank] == "error":
            raise RuleSkippedError(f"{suppressor_code} must be fixed first")
        violations = rule.check(self._profile, self._contract)
        return [violation for violation in violations if self._get_severity_rank(rule, violation) < suppressor_rank]

    def _find_suppressor(self, rule: Rule) -> tuple[int, str] | None:
        """Return the severity rank and the code of the first most severe violation among `rule.suppressed_by`."""
        suppressing_rules = [self._rules[code] for code in rule.suppressed_by if code in self._rules]
        ranked_codes = [
            (self._get_severity_rank(suppressing_rule, violation), suppressing_rule.code)
            for suppressing_rule in suppressing_rules
            for violation in self._get_violations(suppressing_rule)
        ]
        return min(ranked_codes, key=lambda ranked_code: ranked_code[0], default=None)


def run_rules(
    profile: FileProfile, contract: Contract, path: str, scopes: Collection[RuleScope] = get_args(RuleScope)
) -> RuleResults:
    """Run the applicable rules in `scopes`. `path` is the file's display name in the report and in its hints."""
    runner = _RuleRunner(profile, contract, scopes)
    violations = runner.collect_violations()
    hint_builder = HintBuilder(profile, contract, path, violations)
    findings = [
        _build_finding(rule, violation, runner.resolve_severity(rule, violation), hint_builder)
        for rule, violation in violations
    ]
    report = Report.model_construct(  # the fields are already validated, and a pydantic validator is slow to build
        path=path,
        **contract.get_identity_fields(),
        verdict=compute_verdict(findings) if all(rule.allows_verdict for rule, _ in violations) else "unchecked",
        findings=tuple(findings),
        skipped=runner.list_skipped_rules(),
    )
    return RuleResults(report, _group_by_fix_step(violations, findings))


def sort_by_severity(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sort findings from error to note. The sort is stable."""
    return tuple(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)))


def compute_verdict(findings: Collection[Finding]) -> Verdict:
    """Return "invalid" if there is an error, else "suspect" if there is a warning, else "valid"."""
    severities = {finding.severity for finding in findings}
    if "error" in severities:
        return "invalid"
    return "suspect" if "warning" in severities else "valid"


def _build_finding(rule: Rule, violation: Violation, severity: Severity, hint_builder: HintBuilder) -> Finding:
    script = rule.script if violation.script is None else violation.script
    return Finding(
        code=rule.code,
        severity=severity,
        location=escape_unprintable(violation.location),
        message=escape_unprintable(violation.message),
        hint=hint_builder.build_hint(rule, violation, severity, script),
        script=script,
        count=violation.count,
        examples=tuple(map(escape_unprintable, violation.examples)),
    )


def _group_by_fix_step(
    violations: Iterable[tuple[Rule, Violation]], findings: Iterable[Finding]
) -> dict[RepairStepName, list[Finding]]:
    findings_by_step: dict[RepairStepName, list[Finding]] = {}
    for (rule, violation), finding in zip(violations, findings, strict=True):
        if rule.fix and violation.can_fix:
            findings_by_step.setdefault(rule.fix, []).append(finding)
    return findings_by_step
