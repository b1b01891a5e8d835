"""Register a rule that runs once per released stage, and build its violations."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import TYPE_CHECKING, NamedTuple

from vecheck.arrays import IndexArray
from vecheck.profiling import thresholds
from vecheck.profiling.profile import FileProfile
from vecheck.rules.messages import format_genes
from vecheck.rules.registry import (
    WRONG_BOARD_CODES,
    RuleCheck,
    RuleSkippedError,
    Violation,
    register_rule,
    take_examples,
)
from vecheck.schemas import Contract, Severity

if TYPE_CHECKING:  # only a check with a released stage may load this module
    from vecheck.profiling.stage_comparison.comparison import StageComparison
    from vecheck.profiling.stage_comparison.gene_comparison import GeneSelection

type StageCheck = Callable[[StageComparison, FileProfile, Contract], StageDeviation | None]


class StageDeviation(NamedTuple):
    """The violation that a check detects against one stage."""

    magnitude: float  # the sort key of the stages; the smallest is the most similar
    violation: Violation


def register_stage_rule(
    code: str,
    *,
    remedy: str,
    suppressed_by: tuple[str, ...],
    severity: Severity = "warning",
    requires_coordinates: bool = False,
    match_any_stage: bool = False,
) -> Callable[[StageCheck], RuleCheck]:
    """Register a check that runs once per released stage.

    The rule reports the smallest deviation, and only if every stage has one, or with `match_any_stage` at least one.
    """
    register = register_rule(
        code,
        severity=severity,
        remedy=remedy,
        suppressed_by=(*WRONG_BOARD_CODES, *suppressed_by),
        is_applicable=lambda contract: contract.coordinates.required or not requires_coordinates,
        scope="submission",
        requires_stage=True,
    )

    def register_check(check: StageCheck) -> RuleCheck:
        @wraps(check)
        def check_stages(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
            comparisons = _require_comparisons(profile, requires_coordinates=requires_coordinates)
            results = [check(comparison, profile, contract) for comparison in comparisons]
            deviations = [result for result in results if result]
            if deviations and (match_any_stage or len(deviations) == len(comparisons)):
                yield min(deviations, key=lambda deviation: deviation.magnitude).violation

        return register(check_stages)

    return register_check


def _require_comparisons(profile: FileProfile, *, requires_coordinates: bool) -> Sequence[StageComparison]:
    comparisons = profile.stages.comparisons
    if not comparisons:
        raise RuleSkippedError("a comparison needs the panel's genes in order, finite values, and 50 cells or more")
    if not requires_coordinates:
        return comparisons
    comparisons = [comparison for comparison in comparisons if comparison.stage.geometry]
    if not comparisons:
        raise RuleSkippedError("the released stage has no coordinates")
    return comparisons


def build_gene_violation(message: str, columns: IndexArray, profile: FileProfile) -> Violation:
    """Build a violation that counts and names the genes at `columns`."""
    return Violation("/X", message, count=len(columns), examples=take_examples(map(profile.var.get_name, columns)))


def check_gene_selection(
    selection: GeneSelection, comparison: StageComparison, profile: FileProfile, predicate: str, conclusion: str
) -> StageDeviation | None:
    """Report `selection` if it has more genes than development explains. `predicate` says what was measured."""
    if selection.excess_fraction < thresholds.MAX_AFFECTED_GENE_FRACTION:
        return None
    columns = selection.gene_indices
    message = (
        f"Of {selection.tested_count:,} genes compared with {comparison.stage.name}, {len(columns):,} "
        f"({selection.fraction:.0%}) {predicate}, such as {format_genes(profile, columns)}. {conclusion}"
    )
    return StageDeviation(selection.fraction - 1, build_gene_violation(message, columns, profile))
