"""Rules on the cell type column and the optional `obs['lineage']`, and helpers that the obs rules share."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from vecheck.profiling.obs_stats import ValueCounts
from vecheck.profiling.profile import FileProfile
from vecheck.rules.messages import format_cells, format_corrections, format_values
from vecheck.rules.registry import WRONG_BOARD_CODES, Violation, register_rule, require_value, take_examples
from vecheck.schemas import Contract
from vecheck.schemas.contract import LINEAGE_COLUMN, RELEASED_LABEL_COLUMN
from vecheck.schemas.text import format_count, format_examples, quote_value

_ABSENT_COLUMN_CODES = (*WRONG_BOARD_CODES, "labels-absent")
_PLACEHOLDER_LABELS = {"", "nan", "none", "na", "null"}  # missing values, as astype(str) and R convert them to text
_MAX_SCRIPT_CORRECTIONS = 100
_MAX_SCRIPT_LABEL_LENGTH = 200


def _normalize_label(label: str) -> str:
    """Remove case, whitespace and punctuation. A plus sign is retained, because it is significant, as in CD4+."""
    return re.sub(r"[^\w+]|_", "", label).casefold()


def find_label_corrections(labels: Iterable[str], vocabulary: Sequence[str]) -> dict[str, str]:
    """Map each label outside `vocabulary` to the only vocabulary label with the same normalized spelling."""
    allowed_labels = set(vocabulary)
    labels_by_key: dict[str, set[str]] = {}
    for label in allowed_labels:
        labels_by_key.setdefault(_normalize_label(label), set()).add(label)
    unknown_labels = (label for label in labels if label not in allowed_labels)
    candidates = ((label, labels_by_key.get(_normalize_label(label), ())) for label in unknown_labels)
    return {label: next(iter(matches)) for label, matches in candidates if len(matches) == 1}


def find_column_alias(expected_name: str, column_names: Sequence[str]) -> str | None:
    """Find a column with the normalized spelling of `expected_name`, preferring the released stages' label column."""
    matches = [name for name in column_names if _normalize_label(name) == _normalize_label(expected_name)]
    return RELEASED_LABEL_COLUMN if RELEASED_LABEL_COLUMN in matches else next(iter(matches), None)


def format_unknown_values(value_counts: dict[str, int], allowed_values: Sequence[str]) -> str:
    """Format the first few values, each with its cell count and the closest of `allowed_values`."""
    from difflib import get_close_matches  # a check of a valid file must not load it

    allowed_by_key = {_normalize_label(value): value for value in allowed_values}

    def format_value(value: str) -> str:
        matches = get_close_matches(_normalize_label(value[:100]), allowed_by_key, n=1, cutoff=0.5)
        suggestion = f"; the nearest is {quote_value(allowed_by_key[matches[0]])}" if matches else ""
        return f"{quote_value(value)} ({format_count(value_counts[value], 'cell')}{suggestion})"

    return format_examples(map(format_value, value_counts), len(value_counts))


def _check_column_type(column_name: str, profile: FileProfile) -> list[Violation]:
    """Report a column that is neither text nor real numbers.

    anndata loads such a column, so it causes no read error, but every rule on its values would be skipped.
    """
    is_present = column_name in require_value(profile.obs.column_names, "obs")
    if not is_present or column_name in profile.obs.value_counts:
        return []
    if any(error.path.split("/")[1:2] == ["obs"] for error in profile.storage.read_errors):
        return []
    message = f"obs[{column_name!r}] holds neither text nor real numbers."
    return [Violation(f"/obs/{column_name}", message, "Store the values of that column as text.", can_fix=False)]


def iter_absent_column_violations(column_name: str, profile: FileProfile) -> Iterator[Violation]:
    """Yield a violation if `obs[column_name]` is absent or has an unsupported type."""
    column_names = require_value(profile.obs.column_names, "obs")
    location = f"/obs/{column_name}"
    if column_name in column_names:
        yield from _check_column_type(column_name, profile)
    elif alias := find_column_alias(column_name, column_names):
        message = f"obs has no column {column_name!r}, but it has {quote_value(alias)}."
        script = f"adata.obs[{column_name!r}] = adata.obs[{alias!r}]"
        yield Violation(location, message, "Copy that column to the right name:", script)
    else:
        yield Violation(location, f"obs has no column {column_name!r}.", can_fix=False)


def build_missing_values_violation(
    column_name: str, value_counts: ValueCounts, profile: FileProfile, description: str
) -> Violation:
    """Report the cells that have no value in `obs[column_name]`. `description` is the subject of the message."""
    rows = value_counts.missing_rows
    return Violation(
        f"/obs/{column_name}",
        f"{description} is missing in {format_count(len(rows), 'cell')}: {format_cells(profile, rows)}.",
        count=len(rows),
        examples=take_examples(map(profile.obs.get_name, rows)),
    )


def _require_label_counts(profile: FileProfile, contract: Contract) -> ValueCounts:
    """Return the value counts of the label column, which are empty if the column is optional and absent."""
    column_name = contract.labels.column
    if column_name not in require_value(profile.obs.column_names, "obs") and not contract.labels.required:
        return ValueCounts({}, np.empty(0, np.intp))
    return require_value(profile.obs.value_counts.get(column_name), f"obs[{column_name!r}]")


def _count_placeholders(label_counts: ValueCounts, contract: Contract) -> dict[str, int]:
    return {
        label: count
        for label, count in label_counts.counts.items()
        if len(label) < 8 and label not in contract.labels.vocabulary and _normalize_label(label) in _PLACEHOLDER_LABELS
    }


@register_rule(
    "labels-absent",
    remedy="Give each cell a label from the vocabulary. `vecheck contract show CONTRACT` lists the labels.",
    fix="relabel",
    is_applicable=lambda contract: contract.labels.required,
    suppressed_by=WRONG_BOARD_CODES,
    scope="submission",
    portal_behavior="nothing",
)
def check_label_column_present(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """`obs` lacks the column of cell types, which is `cell_type` unless the contract names another.

    The task page requires it. The released stages call it `celltype`, so a copy of a stage lacks it.
    """
    return iter_absent_column_violations(contract.labels.column, profile)


@register_rule(
    "labels-missing",
    remedy="Give every cell a label, or drop the cells that have none.",
    is_applicable=lambda contract: contract.labels.required,
    suppressed_by=_ABSENT_COLUMN_CODES,
    scope="submission",
    portal_behavior="nothing",
)
def check_missing_labels(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """Cells have no label, or a placeholder such as `nan`.

    Metrics for each cell type leave such cells out.
    """
    column_name = contract.labels.column
    label_counts = _require_label_counts(profile, contract)
    if len(label_counts.missing_rows):
        yield build_missing_values_violation(column_name, label_counts, profile, "The label")
    elif placeholder_counts := _count_placeholders(label_counts, contract):
        cell_count = sum(placeholder_counts.values())
        yield Violation(
            f"/obs/{column_name}",
            f"In {format_count(cell_count, 'cell')}, the label is a missing value that was saved as text: "
            f"{format_values(placeholder_counts)}.",
            count=cell_count,
            examples=take_examples(placeholder_counts),
        )


@register_rule(
    "labels-spelling",
    remedy="Use the vocabulary's spelling:",
    fix="relabel",
    is_applicable=lambda contract: bool(contract.labels.vocabulary),
    suppressed_by=_ABSENT_COLUMN_CODES,
    scope="submission",
    portal_behavior="nothing",
)
def check_label_spelling(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """A known label is written with other letter case, spacing or punctuation.

    Labels are compared letter by letter, so these cells would count as another type.
    """
    column_name = contract.labels.column
    corrections = find_label_corrections(_require_label_counts(profile, contract).counts, contract.labels.vocabulary)
    if not corrections:
        return
    script = f"adata.obs[{column_name!r}] = adata.obs[{column_name!r}].astype(object).replace({corrections!r})"
    is_script_short = (
        len(corrections) <= _MAX_SCRIPT_CORRECTIONS and max(map(len, corrections)) <= _MAX_SCRIPT_LABEL_LENGTH
    )
    yield Violation(
        f"/obs/{column_name}",
        f"The file spells {format_count(len(corrections), 'label')} differently from the vocabulary: "
        f"{format_corrections(corrections)}.",
        remedy=None if is_script_short else "Use the vocabulary's spelling.",
        script=script if is_script_short else "",
        count=len(corrections),
        examples=take_examples(corrections),
    )


@register_rule(
    "labels-unknown",
    remedy="Replace each with a label from the vocabulary. `vecheck contract show CONTRACT` lists the labels.",
    is_applicable=lambda contract: bool(contract.labels.vocabulary),
    suppressed_by=_ABSENT_COLUMN_CODES,
    scope="submission",
    portal_behavior="nothing",
)
def check_unknown_labels(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """A label is not in the vocabulary. If the contract allows new labels, as `T1` does, this is a warning.

    Metrics for each cell type can compare only the types that the target has.
    """
    if type_violations := _check_column_type(contract.labels.column, profile):
        yield from type_violations
    elif unknown_counts := _count_unknown_labels(_require_label_counts(profile, contract), contract):
        added_labels = ", ".join(map(quote_value, islice(unknown_counts, _MAX_SCRIPT_CORRECTIONS)))
        toml_example = f"[labels] add = [{added_labels}]"
        remedy = f"If the type is really new, allow it in a contract of your own that extends this one: {toml_example}."
        yield Violation(
            f"/obs/{contract.labels.column}",
            f"The vocabulary lacks {format_count(len(unknown_counts), 'label')} of this file: "
            f"{format_unknown_values(unknown_counts, contract.labels.vocabulary)}.",
            remedy=None if contract.labels.closed else remedy,
            severity=None if contract.labels.closed else "warning",
            count=len(unknown_counts),
            examples=take_examples(unknown_counts),
        )


def _count_unknown_labels(label_counts: ValueCounts, contract: Contract) -> dict[str, int]:
    """Count the labels outside the vocabulary, except those that "labels-spelling" and "labels-missing" report."""
    vocabulary = contract.labels.vocabulary
    excluded_labels = {*vocabulary, *find_label_corrections(label_counts.counts, vocabulary)}
    if contract.labels.required:
        excluded_labels.update(_count_placeholders(label_counts, contract))
    return {label: count for label, count in label_counts.counts.items() if label not in excluded_labels}


@register_rule(
    "labels-lineage",
    remedy="Use the contract's lineages, or remove the column. It is optional.",
    is_applicable=lambda contract: bool(contract.labels.lineages),
    suppressed_by=WRONG_BOARD_CODES,
    scope="submission",
    portal_behavior="nothing",
)
def check_lineage_values(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """`obs['lineage']` holds a value that the contract does not list. Missing values are allowed.

    The organisers can group cells only by the lineages that they know.
    """
    if type_violations := _check_column_type(LINEAGE_COLUMN, profile):
        yield from type_violations
    elif LINEAGE_COLUMN in require_value(profile.obs.column_names, "obs"):
        allowed_lineages = contract.labels.lineages
        counts = require_value(profile.obs.value_counts.get(LINEAGE_COLUMN), "obs['lineage']").counts
        unknown_counts = {lineage: count for lineage, count in counts.items() if lineage not in allowed_lineages}
        if unknown_counts:
            yield Violation(
                f"/obs/{LINEAGE_COLUMN}",
                f"The contract lacks {format_count(len(unknown_counts), 'lineage')} of this file: "
                f"{format_unknown_values(unknown_counts, allowed_lineages)}.",
                count=len(unknown_counts),
                examples=take_examples(unknown_counts),
            )
