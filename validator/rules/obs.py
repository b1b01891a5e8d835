"""Rules on the obs columns that a contract requires under `[obs]` or `[cells.per]`."""

from collections.abc import Callable, Iterator
from functools import wraps

from vecheck.profiling.obs_stats import ValueCounts
from vecheck.profiling.profile import FileProfile
from vecheck.rules.labels import build_missing_values_violation, format_unknown_values, iter_absent_column_violations
from vecheck.rules.messages import format_values
from vecheck.rules.registry import WRONG_BOARD_CODES, RuleCheck, Violation, register_rule, require_value, take_examples
from vecheck.schemas import Contract
from vecheck.schemas.contract import ObsColumn
from vecheck.schemas.text import format_count

type ColumnCheck = Callable[[str, ObsColumn, ValueCounts, FileProfile], Iterator[Violation]]


def _requires_obs_columns(contract: Contract) -> bool:
    return bool(contract.required_obs_columns)


def register_column_rule(code: str, remedy: str) -> Callable[[ColumnCheck], RuleCheck]:
    """Register a check that runs on each required column that is readable. "obs-absent" reports the other columns."""
    register = register_rule(
        code, remedy=remedy, suppressed_by=WRONG_BOARD_CODES, is_applicable=_requires_obs_columns, scope="submission"
    )

    def register_check(check: ColumnCheck) -> RuleCheck:
        @wraps(check)
        def check_columns(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
            require_value(profile.obs.column_names, "obs")
            for column_name, column_spec in contract.required_obs_columns.items():
                if column_name in profile.obs.value_counts:
                    yield from check(column_name, column_spec, profile.obs.value_counts[column_name], profile)

        return register(check_columns)

    return register_check


@register_rule(
    "obs-absent",
    remedy="Add the column. `vecheck contract show CONTRACT` lists its values.",
    suppressed_by=WRONG_BOARD_CODES,
    is_applicable=_requires_obs_columns,
    scope="submission",
)
def check_obs_columns_present(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """`obs` lacks a column that the contract names under `[obs]` or `[cells.per]`.

    The organisers use it to tell which prediction each cell belongs to.
    """
    for column_name in contract.required_obs_columns:
        yield from iter_absent_column_violations(column_name, profile)


@register_column_rule("obs-missing", "Give every cell a value, or drop the cells that have none.")
def check_obs_missing_values(
    column_name: str, _: ObsColumn, value_counts: ValueCounts, profile: FileProfile
) -> Iterator[Violation]:
    """Cells have no value in a column that the contract names.

    Such a cell belongs to no group, so it cannot be scored.
    """
    if len(value_counts.missing_rows):
        yield build_missing_values_violation(column_name, value_counts, profile, f"The value of obs[{column_name!r}]")


@register_column_rule("obs-unknown", "Use only the values that the contract lists. Drop cells that fit none of them.")
def check_obs_unknown_values(
    column_name: str, column_spec: ObsColumn, value_counts: ValueCounts, _: FileProfile
) -> Iterator[Violation]:
    """A column that the contract names holds a value that the contract does not list.

    The organisers have no cells of that kind to compare with.
    """
    allowed_values = set(column_spec.values)
    if not allowed_values:
        return
    unknown_counts = {value: count for value, count in value_counts.counts.items() if value not in allowed_values}
    if unknown_counts:
        yield Violation(
            f"/obs/{column_name}",
            f"obs[{column_name!r}] has {format_count(len(unknown_counts), 'unlisted value')}: "
            f"{format_unknown_values(unknown_counts, column_spec.values)}.",
            count=len(unknown_counts),
            examples=take_examples(unknown_counts),
        )


@register_column_rule("obs-incomplete", "Predict cells for every value that the contract lists.")
def check_obs_completeness(
    column_name: str, column_spec: ObsColumn, value_counts: ValueCounts, _: FileProfile
) -> Iterator[Violation]:
    """A column that the contract marks `complete` lacks one of the listed values.

    The organisers score a prediction for each listed value.
    """
    if not column_spec.complete:
        return
    missing_values = [value for value in column_spec.values if value not in value_counts.counts]
    if missing_values:
        yield Violation(
            f"/obs/{column_name}",
            f"obs[{column_name!r}] lacks {len(missing_values):,} of its {len(column_spec.values):,} values: "
            f"{format_values(missing_values)}.",
            count=len(missing_values),
            examples=take_examples(missing_values),
        )
