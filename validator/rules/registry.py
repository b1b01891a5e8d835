"""The rule types and the rule registry. To add a rule, decorate a check function in the module of its topic."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Literal, get_args

from vecheck.defaults import RepairStepName
from vecheck.profiling.profile import FileProfile
from vecheck.schemas import Contract, Severity
from vecheck.schemas.text import MAX_EXAMPLES

# In report order. The prefix of a rule's code is its topic.
RULE_TOPICS = ("file", "genes", "cells", "labels", "obs", "values", "scale", "raw", "coords", "population", "released")
# With the wrong panel or transposed axes, a rule that depends on the board or on the rows adds no information.
WRONG_BOARD_CODES = ("genes-other-board", "genes-transposed")
_MAX_EXAMPLE_LENGTH = 200  # characters

# "submission" rules do not apply to a released stage. "scale" rules do not apply to the source file of a new contract.
RuleScope = Literal["any-file", "scale", "submission"]  # not a `type` alias, because it is passed to get_args
# What the portal's boards report for a file that gets this finding under the task page's contract.
type PortalBehavior = Literal["same", "warning", "nothing"]
type RuleCheck = Callable[[FileProfile, Contract], Iterator[Violation]]


@dataclass(frozen=True)
class Violation:
    """One result of a check. `remedy`, `script` and `severity` override the rule's values unless they are None."""

    location: str
    message: str
    remedy: str | None = None
    script: str | None = None
    severity: Severity | None = None
    count: int | None = None
    examples: tuple[str, ...] = ()
    can_fix: bool = True  # whether the rule's repair step removes this violation
    requires_panel_names: bool = False  # the repair step needs the panel's gene names, which the contract lacks


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RuleOptions:
    """The keyword arguments of `register_rule`. Each becomes an attribute of the `Rule`."""

    remedy: str
    severity: Severity = "error"
    script: str = ""  # Python code that corrects the user's program
    fix: RepairStepName | None = None  # the repair step that corrects the file
    suppressed_by: tuple[str, ...] = ()  # codes that explain this finding, so that one cause gives one finding
    is_applicable: Callable[[Contract], bool] = lambda _: True
    scope: RuleScope = "any-file"
    portal_behavior: PortalBehavior = "same"
    scorer_refuses: bool = False  # if True, a contract cannot lower the severity below "error"
    allows_verdict: bool = True  # if False, a violation makes the verdict "unchecked"
    requires_stage: bool = False  # the rule runs only if a released stage is provided
    requires_target: bool = False  # the rule's measurements are taken only during scoring


@dataclass(frozen=True, kw_only=True, repr=False)
class Rule(RuleOptions):
    """A registered check, with its options and its user documentation."""

    code: str
    check: RuleCheck
    explanation: str  # what the check detects
    reason: str  # why that matters

    @property
    def topic(self) -> str:
        """The prefix of `code`, which for a built-in rule is one of `RULE_TOPICS`."""
        return self.code.partition("-")[0]

    @property
    def standalone_remedy(self) -> str:
        """The remedy for the rule reference, where no violation supplies a script."""
        if self.script or not self.remedy.endswith(":"):
            return self.remedy
        return f"{self.remedy[:-1]}. The report shows how."


RULE_REGISTRY: dict[str, Rule] = {}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class register_rule(RuleOptions):  # noqa: N801 - a decorator; as a class, it inherits its parameters with their types
    """Register the decorated check function under `code`, with the keyword arguments of `RuleOptions`.

    The function's docstring, or `docstring` if set, is user documentation in two paragraphs: what the rule detects,
    and why that matters.

    Raises:
        ValueError: `code` is already registered or has an unknown topic, `fix` is not a repair step, or the docstring
            does not have two paragraphs.
    """

    code: str = field(kw_only=False)
    docstring: str = ""

    def __post_init__(self) -> None:
        if self.code in RULE_REGISTRY:
            raise ValueError(f"`code` {self.code!r} is already registered.")
        if self.code.partition("-")[0] not in RULE_TOPICS:
            raise ValueError(f"`code` must begin with one of the topics {RULE_TOPICS}, got {self.code!r}.")
        if self.fix is not None and self.fix not in get_args(RepairStepName):
            raise ValueError(f"`fix` of rule {self.code!r} must be a repair step, got {self.fix!r}.")

    def __call__(self, check: RuleCheck) -> RuleCheck:
        """Add the rule to `RULE_REGISTRY`, and return `check` unchanged."""
        explanation, reason = _parse_docstring(self.docstring or inspect.getdoc(check) or "", self.code)
        options = {option.name: getattr(self, option.name) for option in fields(RuleOptions)}
        RULE_REGISTRY[self.code] = Rule(code=self.code, check=check, explanation=explanation, reason=reason, **options)
        return check


def split_paragraphs(docstring: str) -> list[str]:
    """Return each paragraph of `docstring` as one line."""
    return [" ".join(paragraph.split()) for paragraph in docstring.split("\n\n")]


def _parse_docstring(docstring: str, code: str) -> list[str]:
    paragraphs = split_paragraphs(docstring)
    if len(paragraphs) != 2:
        raise ValueError(
            f"The docstring of rule {code!r} must have 2 paragraphs (explanation and reason), got {len(paragraphs)}."
        )
    return paragraphs


class RuleSkippedError(Exception):
    """A rule cannot run. The report lists it as skipped, with the exception's message as the reason."""


def require_value[T](value: T | None, description: str) -> T:
    """Return `value`, or skip the calling rule if it is None. `description` names the unreadable element."""
    if value is None:
        raise RuleSkippedError(f"{description} could not be read")
    return value


def take_examples(items: Iterable[object]) -> tuple[str, ...]:
    """Convert the first `MAX_EXAMPLES` items to truncated strings, for `Violation.examples`."""
    return tuple(str(item)[:_MAX_EXAMPLE_LENGTH] for item in islice(items, MAX_EXAMPLES))
