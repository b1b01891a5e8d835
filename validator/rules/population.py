"""Rules on degenerate cell populations, which the portal accepts but which cannot score well."""

from collections.abc import Iterator

import numpy as np

from vecheck.arrays import IndexArray
from vecheck.profiling import thresholds
from vecheck.profiling.profile import FileProfile
from vecheck.rules.messages import FILL_GENES_REMEDY, format_cells, format_genes
from vecheck.rules.registry import Violation, register_rule, require_value, take_examples
from vecheck.schemas import Contract
from vecheck.schemas.text import format_count

POPULATION_CODES = (
    "population-collapsed",
    "population-variance",
    "population-constant",
    "population-empty-run",
    "population-empty",
)
_UNUSABLE_MATRIX_CODES = ("genes-transposed", "values-nonfinite")
LOW_VARIANCE_REMEDY = "Draw cells from the model, or shift real cells. Do not send their mean."


@register_rule(
    "population-collapsed", severity="warning", remedy=LOW_VARIANCE_REMEDY, suppressed_by=_UNUSABLE_MATRIX_CODES
)
def check_population_collapse(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """The file consists of copies of a few cells. Real cells that were drawn with replacement are not reported.

    Up to half of the score compares the spread of the cells, and copies of a few cells have almost no spread.
    """
    require_value(profile.x.scan, "X")
    stats = profile.x.population_stats
    if not (stats and stats.is_collapsed):
        return
    message = f"The {stats.cell_count:,} cells are copies of {format_count(stats.distinct_cell_count, 'distinct cell')}"
    if stats.distinct_cell_count > 2 * stats.dominant_profile_count:
        message += (
            f". Copies of just {stats.dominant_profile_count:,} "
            f"make up {thresholds.COLLAPSED_CELL_FRACTION:.0%} of the file"
        )
    yield Violation("/X", f"{message}.", count=stats.distinct_cell_count)


@register_rule(
    "population-variance",
    severity="warning",
    remedy=LOW_VARIANCE_REMEDY,
    suppressed_by=(*_UNUSABLE_MATRIX_CODES, "population-collapsed"),
)
def check_population_variance(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """Every cell is the same expression profile, with some noise added.

    Up to half of the score compares the spread of the cells, and real cells differ by type.
    """
    require_value(profile.x.scan, "X")
    stats = profile.x.population_stats
    if stats and stats.has_low_variance:
        yield Violation(
            "/X",
            f"The cells hardly differ. A gene's standard deviation is about {stats.mean_gene_variance**0.5:.2g}, "
            f"while its values are about {stats.mean_square**0.5:.2g}.",
        )
    elif profile.x.uniform_noise_std:
        yield Violation(
            "/X",
            f"The cells are probably one profile with noise added. Every gene has a standard deviation of about "
            f"{profile.x.uniform_noise_std:.2g}, and no genes vary together.",
        )


@register_rule(
    "population-constant",
    severity="warning",
    remedy=FILL_GENES_REMEDY,
    suppressed_by=(*_UNUSABLE_MATRIX_CODES, "population-collapsed", "population-variance", "released-genes-silent"),
)
def check_constant_genes(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """Genes that hold much of the expression have the same non-zero value in every cell.

    This happens when genes are filled in with their mean. No measured gene is constant, so `variogram` loses points.
    """
    require_value(profile.x.scan, "X")
    if constant_genes := profile.x.constant_genes:
        columns = constant_genes.gene_indices
        message = (
            f"The file has {format_count(len(columns), 'gene')} with the same value in every cell: "
            f"{format_genes(profile, columns)}. That is {constant_genes.expression_fraction:.0%} of all expression."
        )
        yield Violation("/X", message, count=len(columns), examples=take_examples(map(profile.var.get_name, columns)))


@register_rule(
    "population-empty-run",
    severity="warning",
    remedy="A write or a copy may have stopped there and left zeros. Write the file again, and compare the two.",
    suppressed_by=("genes-transposed",),
)
def check_empty_runs(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """Many cells in a row, or all the last genes, hold only zeros.

    This is the only sign of a file whose end was overwritten with zeros. The scorer reads it without a warning.
    """
    empty_rows = require_value(profile.x.scan, "X").empty_cell_indices
    run = _find_longest_run(empty_rows)
    if run and len(run) >= thresholds.MIN_EMPTY_RUN_LENGTH:
        message = f"{len(run):,} consecutive cells are empty, rows {run[0]} to {run[-1]}."
        if len(empty_rows) > len(run):
            message += f" {len(empty_rows) - len(run):,} other cells are empty too."
        yield Violation("/X", message, count=len(run), examples=take_examples(map(profile.obs.get_name, run)))
    else:
        yield from _iter_trailing_zero_violations(profile, contract)


def _find_longest_run(sorted_indices: IndexArray) -> range:
    """Return the first longest run of consecutive indices, which is empty if `sorted_indices` is."""
    if not len(sorted_indices):
        return range(0)
    boundaries = np.flatnonzero(np.diff(sorted_indices, prepend=-2, append=-2) != 1)
    run_lengths = np.diff(boundaries)
    start = int(sorted_indices[boundaries[run_lengths.argmax()]])
    return range(start, start + int(run_lengths.max()))


def _iter_trailing_zero_violations(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    stats = profile.x.population_stats
    if not stats or not stats.trailing_zero_gene_count or stats.has_low_variance:
        return
    comparisons = profile.stages.comparisons
    has_default_severities = contract.severity.keys().isdisjoint({"population-empty-run", "released-genes-silent"})
    if has_default_severities and comparisons and all(comparison.has_silenced_genes for comparison in comparisons):
        return  # "released-genes-silent" reports the same cause in more detail, at the same severity
    totals_note = "" if contract.expression.values == "counts" else ", and the cells' library sizes are wrong"
    message = f"The last {stats.trailing_zero_gene_count:,} genes are zero in every cell{totals_note}."
    yield Violation("/X", message, count=stats.trailing_zero_gene_count)


@register_rule(
    "population-empty",
    severity="warning",
    remedy="Find what set these cells to zero, or drop them:",
    script="adata = adata[np.ravel(adata.X.sum(axis=1)) > 0].copy()",
    suppressed_by=("genes-transposed", "population-empty-run"),
)
def check_empty_cells(profile: FileProfile, _: Contract) -> Iterator[Violation]:
    """Cells have no expression at all.

    No measured cell is empty, so these lie far from every cell of the target.
    """
    rows = require_value(profile.x.scan, "X").empty_cell_indices
    if len(rows):
        message = f"Every value is zero in {format_count(len(rows), 'cell')}: {format_cells(profile, rows)}."
        yield Violation("/X", message, count=len(rows), examples=take_examples(map(profile.obs.get_name, rows)))


@register_rule(
    "population-target-cells",
    severity="warning",
    remedy="Do not use the target to make the prediction. Until you stop, the score says nothing about your model.",
    scope="submission",
    requires_target=True,
)
def check_target_leakage(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The prediction holds cells of the target that it is scored on. Only `score` and `backtest` can see this.

    Such a score is near 100, and no model could earn it on a hidden target.
    """
    fraction = profile.overlap.target_cell_fraction
    if fraction >= thresholds.MAX_TARGET_CELL_FRACTION:
        scope = ", in one group or in all," if contract.group_columns else ""
        yield Violation("/X", f"About {fraction:.0%} of the cells{scope} are the target's own, or nearly the same.")
