"""Rules on the values of X as the scorer reads them: cast to float32, with duplicate sparse entries summed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vecheck.profiling import thresholds
from vecheck.profiling.matrix_scan import FlaggedEntries
from vecheck.profiling.profile import FileProfile
from vecheck.rules.file import register_read_error_rule
from vecheck.rules.messages import format_cell, format_gene
from vecheck.rules.registry import Violation, register_rule, require_value, take_examples
from vecheck.rules.scale import SCALE_CODES, suggest_alternative_matrices
from vecheck.schemas import Contract
from vecheck.schemas.text import format_count, format_examples


def build_flagged_values_violation(
    location: str, description: str, flagged_entries: FlaggedEntries, profile: FileProfile
) -> Violation:
    """Report flagged matrix entries, with the value, cell and gene of the first few after `description`."""
    examples = [
        f"{value:.4g} in cell {format_cell(profile, row)}, gene {format_gene(profile, column)}"
        for row, column, value in flagged_entries.first_entries
    ]
    message = f"{description}: {format_examples(examples[:3], flagged_entries.count, separator='; ')}."
    return Violation(location, message, count=flagged_entries.count, examples=take_examples(examples))


def _requires_counts(contract: Contract) -> bool:
    return contract.expression.values == "counts"


register_read_error_rule(
    "no-matrix",
    "The file has no X.",
    "The scorer reads only X, and none of the layers.",
    "Put the predicted expression in X:",
    "adata.X = predicted  # cells × genes",
    code="values-absent",
)
register_read_error_rule(
    "not-matrix",
    "X is not a two-dimensional array of real numbers.",
    "The scorer casts X to a matrix of float32, and would fail or lose a part of each value.",
    "Store a cells × genes array, or a CSR or CSC matrix:",
    "adata.X = np.asarray(predicted, dtype=np.float32)",
    code="values-type",
)


@register_rule(
    "values-nonfinite",
    remedy=(
        "Find where these values come from. Usual causes are a division by an empty cell's library size, "
        "the log of a negative number, and a model that has diverged."
    ),
    scorer_refuses=True,
)
def check_nonfinite_values(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """X holds NaN or infinity. The scorer casts X to float32, so a float64 above 3.4e38 is infinite too.

    The scorer refuses a file with even one such value.
    """
    entries = require_value(profile.x.scan, "X").nonfinite
    if entries.count:
        description = f"As float32, X has {format_count(entries.count, 'NaN or infinite value')}"
        yield build_flagged_values_violation("/X", description, entries, profile)


@register_rule(
    "values-negative",
    remedy="Clip the model's output at zero:",
    script="adata.X[adata.X < 0] = 0",
    fix="clip",
    scorer_refuses=True,
)
def check_negative_values(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """X holds a negative value.

    The scorer refuses a file with even one such value.
    """
    scan = require_value(profile.x.scan, "X")
    if not scan.negative.count:
        return
    minimum_note = "" if scan.nonfinite.count else f", down to {scan.min_value:.4g}"
    description = f"X has {format_count(scan.negative.count, 'negative value')}{minimum_note}"
    violation = build_flagged_values_violation("/X", description, scan.negative, profile)
    if scan.is_centered:
        remedy = "These values come from centring the genes, so setting them to zero would not help."
        yield replace(violation, remedy=remedy, script="", can_fix=False)
    elif scan.min_value < thresholds.MIN_CLIPPABLE_VALUE:
        remedy = (
            f"Values below {thresholds.MIN_CLIPPABLE_VALUE} are too low to be rounding errors, "
            "so check the scale first. If your model really gives them, clip at zero:"
        )
        yield replace(violation, remedy=remedy, can_fix=False)
    else:
        yield replace(violation, can_fix=not scan.nonfinite.count)


@register_rule(
    "values-fractional",
    remedy="Submit counts. If your model gives expected values, draw counts from them with np.random.poisson.",
    is_applicable=_requires_counts,
    suppressed_by=("genes-transposed",),
)
def check_fractional_values(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """X holds a value that is not a whole number, under a contract that asks for counts.

    The organisers normalise the counts themselves, so values that are normalised already would be changed twice.
    """
    entries = require_value(profile.x.scan, "X").fractional
    if not entries.count:
        return
    description = f"X must hold counts, but has {format_count(entries.count, 'fraction')}"
    violation = build_flagged_values_violation("/X", description, entries, profile)
    yield suggest_alternative_matrices(violation, profile, "counts") if profile.layers.correctly_scaled else violation


@register_rule(
    "values-too-many",
    remedy="Predict fewer counts in each cell, so that more values are zero.",
    is_applicable=lambda contract: contract.limits.nonzero_values is not None,
    scope="submission",
)
def check_nonzero_count(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """X has more non-zero values than the contract's `limits.nonzero_values`.

    The organisers refuse such a file, because their scorer could not load it.
    """
    nonzero_count = require_value(profile.x.scan, "X").nonzero_count
    limit = require_value(contract.limits.nonzero_values, "nonzero_values")
    if nonzero_count > limit:
        yield Violation("/X", f"X has {nonzero_count:,} non-zero values, and the limit is {limit:,}.")


@register_rule(
    "values-total",
    remedy="Scale those cells down before you draw their counts, or find why the model gives so many.",
    is_applicable=lambda contract: contract.expression.max_total is not None,
    suppressed_by=("genes-transposed",),
    scope="submission",
)
def check_max_cell_total(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """A cell's counts add up to more than the contract's `max_total`.

    The organisers refuse such a file.
    """
    cell_totals = require_value(profile.x.scan, "X").cell_totals
    max_total = require_value(contract.expression.max_total, "max_total")
    rows = np.flatnonzero(cell_totals > max_total)
    if len(rows):
        descriptions = (f"{cell_totals[row]:,.0f} in {format_cell(profile, row)}" for row in rows)
        message = (
            f"The counts add up to more than {max_total:,} in {format_count(len(rows), 'cell')}: "
            f"{format_examples(descriptions, len(rows))}."
        )
        yield Violation("/X", message, count=len(rows), examples=take_examples(map(profile.obs.get_name, rows)))


@register_rule(
    "values-extreme",
    severity="note",
    remedy="These values are allowed. Look at what the model does in those cells.",
    is_applicable=lambda contract: not _requires_counts(contract),
    suppressed_by=SCALE_CODES,
    scope="submission",
)
def check_extreme_values(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """One value stands for more counts than ten whole cells have. It is a warning if such values move the genes' means.

    The metrics compare means and distances, and a few huge values can outweigh all the others.
    """
    scan = require_value(profile.x.scan, "X")
    if not scan.extreme.count:
        return
    description = f"X has {format_count(scan.extreme.count, 'value')} above {scan.extreme_threshold:.1f}"
    violation = build_flagged_values_violation("/X", description, scan.extreme, profile)
    excess_sum = scan.extreme_excess_sum
    mean_shift = excess_sum / scan.shape[0]
    if excess_sum > thresholds.MIN_DIVERGENCE_EXCESS_SUM and mean_shift > thresholds.MIN_DIVERGENCE_MEAN_SHIFT:
        yield replace(
            violation,
            message=f"{violation.message} Together they raise the genes' means by {mean_shift:.3g}.",
            remedy="A model that has diverged gives such values. Find the cause, or leave those cells out.",
            severity="warning",
        )
    else:
        yield violation
