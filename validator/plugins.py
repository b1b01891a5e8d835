"""The interface for plug-ins: installed packages that add rules and metrics to the contracts that list them."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial

from vecheck.plugin_loader import Registration, add_registration
from vecheck.rules import RULE_REGISTRY
from vecheck.rules.plugin_rules import PluginRule, Submission, SubmissionCheck, iter_stored_violations
from vecheck.rules.registry import Violation, split_paragraphs
from vecheck.schemas import Severity
from vecheck.schemas.receipt import INTAKE_SUMMARY_COLUMNS
from vecheck.schemas.report import SEVERITIES
from vecheck.schemas.scoring import BUILT_IN_METRIC_NAMES
from vecheck.scoring.plugin_metrics import MetricInput, PluginMetricFunction, call_plugin_metric
from vecheck.scoring.registry import MetricDefinition, parse_metric_description

__all__ = ["MetricInput", "Submission", "Violation", "register_metric", "register_rule"]

_RULE_CODE_PATTERN = "[a-z][a-z0-9_-]*"
_METRIC_NAME_PATTERN = "[A-Za-z][A-Za-z0-9_-]{0,35}"  # a column of a Codabench leaderboard has at most 36 characters
_METRIC_DECIMALS = 12


def register_rule[F: SubmissionCheck](code: str, *, severity: Severity = "error", remedy: str) -> Callable[[F], F]:
    """Register a function that takes a `Submission` and yields a `Violation` for each defect.

    The first paragraph of the function's docstring says what the rule detects. Any others say why that matters.

    Args:
        code: The code of the rule's findings, in lower case. Begin it with the plug-in's name and a hyphen.
        severity: "error" makes a file invalid, "warning" makes it suspect, and "note" changes no verdict.
        remedy: What the participant should do.

    Returns:
        A decorator that returns the function unchanged.

    Raises:
        ValueError: An argument is invalid, `code` is built in, or the function has no docstring.
    """
    _validate_name("code", code, _RULE_CODE_PATTERN, RULE_REGISTRY)
    if severity not in SEVERITIES:
        raise ValueError(f"`severity` of rule {code!r} must be one of {', '.join(SEVERITIES)}, got {severity!r}.")
    if not (isinstance(remedy, str) and remedy.strip()):
        raise ValueError(f"`remedy` of rule {code!r} must be a non-empty string, got {remedy!r}.")

    def register_function(check: F) -> F:
        explanation, *reasons = split_paragraphs(_require_docstring(check, code))
        rule = PluginRule(
            code=code,
            check=partial(iter_stored_violations, code),
            check_submission=check,
            explanation=explanation,
            reason=" ".join(reasons),
            remedy=remedy,
            severity=severity,
            scope="submission",
        )
        add_registration(Registration("rule", code, rule))
        return check

    return register_function


def register_metric[F: PluginMetricFunction](name: str) -> Callable[[F], F]:
    """Register a function that takes a `MetricInput` and returns a number, or NaN if the metric is undefined.

    The function's docstring describes the metric to participants. The contract sets its weight and its direction.

    Args:
        name: The metric's key under [scoring.metrics] and in results, of at most 36 characters.

    Returns:
        A decorator that returns the function unchanged.

    Raises:
        ValueError: `name` is invalid, or is that of a built-in metric or result column, or there is no docstring.
    """
    _validate_name("name", name, _METRIC_NAME_PATTERN, [*BUILT_IN_METRIC_NAMES, *INTAKE_SUMMARY_COLUMNS])

    def register_function(compute: F) -> F:
        description = parse_metric_description(_require_docstring(compute, name))
        definition = MetricDefinition(partial(call_plugin_metric, name, compute), description, _METRIC_DECIMALS)
        add_registration(Registration("metric", name, definition))
        return compute

    return register_function


def _validate_name(parameter: str, name: object, pattern: str, reserved_names: Iterable[str]) -> None:
    if not (isinstance(name, str) and re.fullmatch(pattern, name)):
        raise ValueError(f"`{parameter}` must be a string that matches {pattern}, got {name!r}.")
    if name.lower() in map(str.lower, reserved_names):
        raise ValueError(f"`{parameter}` {name!r} is already used by vecheck. Prefix it with the plug-in's name.")


def _require_docstring(function: object, name: str) -> str:
    if not (docstring := inspect.getdoc(function)):
        raise ValueError(f"The function of {name!r} must have a docstring, which `vecheck rules` displays.")
    return docstring
