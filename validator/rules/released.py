"""Rules that compare a prediction's expression with the released stages.

A true later stage differs substantially from them, and must pass. With several stages, a warning must hold for every
stage, and it reports the statistics of the most similar one.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from vecheck.profiling import thresholds
from vecheck.profiling.profile import FileProfile
from vecheck.rules.file import suggest_unscored_arrays
from vecheck.rules.messages import FILL_GENES_REMEDY, format_gene
from vecheck.rules.registry import (
    Violation,
)
from vecheck.rules.scale import IDENTIFIED_SCALE_CODES
from vecheck.rules.stage_registry import StageDeviation, build_gene_violation, check_gene_selection, register_stage_rule
from vecheck.schemas import Contract
from vecheck.schemas.text import format_count, quote_value

if TYPE_CHECKING:  # only a check with a released stage may load this module
    from vecheck.profiling.stage_comparison.comparison import StageComparison

_WRONG_VALUE_CODES = (*IDENTIFIED_SCALE_CODES, "population-collapsed", "population-variance")
_WRONG_COLUMN_CODES = (*_WRONG_VALUE_CODES, "released-genes-moved", "released-genes-silent", "population-constant")
_WRONG_GENE_CODES = (*_WRONG_COLUMN_CODES, "scale-total")
WRONG_EXPRESSION_CODES = (*_WRONG_GENE_CODES, "released-co-expression", "released-types", "released-spread")
_MIN_TYPE_HETEROGENEITY = 0.022  # a cell line has less, whatever its labels are
_MIN_TIED_FRACTION = 0.12  # of the non-zero values that equal their cell's minimum, in sampled counts

CALIBRATION_REMEDY = (
    "Calibrate smooth values, which keeps each gene's mean: run `vecheck fix` with `--allow calibrate` and this "
    "released stage, or pass calibrate=True to vecheck.build_submission."
)


@register_stage_rule(
    "released-genes-moved",
    remedy="Find the step that moves the columns but not their names. It is often a sort or a join. "
    "Select the columns by name there, as in adata[:, panel].",
    suppressed_by=_WRONG_VALUE_CODES,
)
def check_gene_permutation(comparison: StageComparison, profile: FileProfile, _: Contract) -> StageDeviation | None:
    """The names are right, but the columns do not hold the genes that they are named for.

    Development changes the genes' means, but the same genes still vary together. The scorer trusts the names, so
    the points of those genes are lost.
    """
    permutation = comparison.gene_permutation
    if permutation is None:
        return _check_exchanged_genes(comparison, profile)
    is_affected = np.zeros(len(comparison.stage.gene_means), bool)
    is_affected[permutation.column_indices] = True
    retention = comparison.genes.correlations.compute_retention(is_affected[comparison.stage.feature_indices])
    if not permutation.description and retention >= thresholds.MIN_CORRELATION_RETENTION:
        return _check_exchanged_genes(comparison, profile)
    columns = permutation.column_indices
    if 10 * len(columns) > 9 * len(comparison.stage.gene_means):
        subject = "The genes' means"
    else:
        subject = f"In {len(columns):,} columns from {format_gene(profile, int(columns[0]))} on, the means"
    message = f"{subject} correlate at {permutation.observed_correlation:.2f} with those in {comparison.stage.name}."
    if permutation.description:
        message += (
            f" {permutation.description}. Read that way, they correlate at {permutation.corrected_correlation:.2f}."
        )
    else:
        if not math.isnan(retention):
            message += f" These genes keep {max(retention, 0):.0%} of their correlations with other genes."
        message += " The columns are probably in another order than their names."
    return StageDeviation(-permutation.observed_correlation, build_gene_violation(message, columns, profile))


def _check_exchanged_genes(comparison: StageComparison, profile: FileProfile) -> StageDeviation | None:
    genes = comparison.genes
    is_detached = genes.detached.excess_fraction > max(
        genes.exchanged.fraction, genes.demoted.fraction, genes.inverted.excess_fraction
    )
    is_detached &= genes.detached.excess_fraction >= thresholds.MAX_DETACHED_GENE_FRACTION
    is_edited = max(genes.flattened.excess_fraction, genes.rescaled.excess_fraction) > genes.exchanged.fraction > 0
    tests = [(genes.duplicated, "have the same values as another column")]
    if not (comparison.has_silenced_genes or is_detached or is_edited):  # otherwise another rule explains the genes
        tests += [
            (genes.exchanged, "have the mean and the correlations of another gene"),
            (genes.demoted, "fell from the highest fifth to the lower half while many genes keep their rank"),
            (genes.inverted, "correlate with other genes with the opposite sign"),
        ]
    conclusion = "Some of the columns are probably in another order than their names."
    deviations = (check_gene_selection(selection, comparison, profile, text, conclusion) for selection, text in tests)
    return next(filter(None, deviations), None)


@register_stage_rule(
    "released-genes-silent",
    remedy=FILL_GENES_REMEDY,
    suppressed_by=(*_WRONG_VALUE_CODES, "released-genes-moved"),
)
def check_silenced_genes(comparison: StageComparison, profile: FileProfile, _: Contract) -> StageDeviation | None:
    """Many genes that the released stage often has are zero, or one value, in every cell.

    This comes from filling in genes that a model does not predict. Each such gene counts as a large change.
    """
    selection = comparison.silenced_genes
    are_all_zero = not comparison.gene_moments.means[selection.gene_indices].any()
    predicate = f"are {'zero' if are_all_zero else 'constant'} in every cell"
    return check_gene_selection(
        selection, comparison, profile, predicate, "They were probably filled in, not predicted."
    )


def _compute_coexpression_ratio(comparison: StageComparison) -> float:
    """Divide the prediction's co-expression by the stage's, or return NaN if the stage's is not significant."""
    stats = comparison.sample_stats
    stage_stats = comparison.stage.sample_stats
    standard_error = stage_stats.coexpression_standard_error + stats.coexpression_standard_error
    is_significant = stage_stats.coexpression > thresholds.SIGNIFICANCE_Z_SCORE * standard_error
    return stats.coexpression / stage_stats.coexpression if is_significant else math.nan


@register_stage_rule(
    "released-co-expression",
    remedy="Draw whole cells, or draw all genes from one latent state for each cell. Do not draw each gene by itself.",
    suppressed_by=_WRONG_GENE_CODES,
)
def check_coexpression(comparison: StageComparison, profile: FileProfile, _: Contract) -> StageDeviation | None:
    """Genes no longer vary together, as if each had been drawn or shuffled by itself.

    Cell types are sets of genes that are on together. Without them, no cell resembles a cell of the target.
    """
    ratio = _compute_coexpression_ratio(comparison)
    if comparison.is_single_cluster and not _has_diverse_labels(profile):
        return None
    if not ratio < thresholds.MIN_COEXPRESSION_RATIO:
        return _check_correlation_retention(comparison)
    correlation = math.sqrt(max(comparison.sample_stats.coexpression, 0))
    stage_correlation = math.sqrt(max(comparison.stage.sample_stats.coexpression, 0))
    message = (
        f"Two genes typically correlate at {correlation:.3f} beyond chance, "
        f"against {stage_correlation:.3f} in {comparison.stage.name}. "
        "Each gene was probably drawn by itself, or all cells come from one profile."
    )
    return StageDeviation(-ratio, Violation("/X", message))


def _check_correlation_retention(comparison: StageComparison) -> StageDeviation | None:
    """Report genes that share only sequencing depth, if the stage has several cell types and they are not lost."""
    retention = comparison.genes.correlations.compute_retention()
    stage = comparison.stage
    has_structure = stage.heterogeneity.values[-1] > _MIN_TYPE_HETEROGENEITY
    has_cell_types = len(stage.label_names) > 1 and has_structure and not comparison.has_cell_type_loss
    if not (has_cell_types and retention < thresholds.MIN_CORRELATION_RETENTION):
        return None
    message = (
        f"Apart from sequencing depth, the genes keep {max(retention, 0):.0%} of their correlations in "
        f"{comparison.stage.name}. The cells probably come from one profile."
    )
    return StageDeviation(-retention, Violation("/X", message))


def _has_diverse_labels(profile: FileProfile) -> bool:
    """Return whether the two most frequent labels cover at most 80% of the labelled cells."""
    counts = list(profile.obs.label_counts.counts.values()) if profile.obs.label_counts else []
    return len(counts) > 2 and 5 * sum(counts[:2]) <= 4 * sum(counts)


@register_stage_rule(
    "released-types",
    remedy="See that the cells are drawn at random from all types, and not from the first rows or one batch.",
    suppressed_by=(*_WRONG_GENE_CODES, "released-co-expression", "released-spread"),
)
def check_cell_type_loss(comparison: StageComparison, profile: FileProfile, _: Contract) -> StageDeviation | None:
    """Nearly all the cell types of the released stage are gone, and little has taken their place.

    The distance between the populations is then larger than if the released stage were sent unchanged. An earlier
    stage has less variety too, so this is only a note unless the cells all have one label.
    """
    if not comparison.has_cell_type_loss:
        return None
    depleted_count = int(comparison.depleted_cluster_mask.sum())
    message = (
        f"Of the {len(comparison.depleted_cluster_mask)} clusters of cells in {comparison.stage.name}, "
        f"{depleted_count} have shrunk {thresholds.CLUSTER_DEPLETION_FACTOR}-fold or more; "
        f"they hold {comparison.depleted_cell_fraction:.0%} of its cells. The cells that are left"
    )
    stage_heterogeneity = comparison.stage.heterogeneity.interpolate(comparison.cells.distinct_count)
    ratio = comparison.heterogeneity / max(stage_heterogeneity, 1e-12)
    labels = list(profile.obs.label_counts.counts) if profile.obs.label_counts else []
    stage_labels = comparison.stage.label_names
    if len(labels) == 1 < len(stage_labels) and labels[0] in stage_labels:
        message += f" are all labelled {quote_value(labels[0])}, so they are probably one cell type."
    elif ratio < thresholds.MIN_HETEROGENEITY_RATIO and not _has_diverse_labels(profile):
        message += f" have {ratio:.0%} of its variety, as a few cell types or an earlier stage would."
        return StageDeviation(-ratio, Violation("/X", message, count=depleted_count, severity="note"))
    else:
        return None
    return StageDeviation(comparison.depleted_cell_fraction, Violation("/X", message, count=depleted_count))


@register_stage_rule(
    "released-spread", remedy=CALIBRATION_REMEDY, suppressed_by=(*_WRONG_COLUMN_CODES, "released-co-expression")
)
def check_within_cluster_variance(
    comparison: StageComparison, profile: FileProfile, _: Contract
) -> StageDeviation | None:
    """Cells of one type differ much less than they do in the released stage, in all genes or in some.

    Means and smoothed cells lie where no measured cell does. `mmd_u` and `variogram` both see that.
    """
    diagnosis = profile.x.scale_diagnosis
    if diagnosis and not diagnosis.has_expected_scale and not comparison.has_filled_zeros:
        return None  # a wrong library size changes the variance too, but only smoothing fills the zeros
    stats = comparison.sample_stats
    stage_stats = comparison.stage.sample_stats
    variance = stats.within_cluster_variance
    stage_variance = stage_stats.within_cluster_variance
    variance_ratio = variance / stage_variance if stage_variance > 0 else math.inf
    # Downregulated genes have less variance, so lower expression lowers the threshold.
    expression_ratio = min(1, max(stats.mean_expression_sum / max(stage_stats.mean_expression_sum, 1e-30), 1e-30))
    # Sampled counts are not smoothed, although progenitors vary little more than half as much as mature cells.
    has_counts = comparison.cells.single_count_fraction > _MIN_TIED_FRACTION
    min_ratio = thresholds.MIN_WITHIN_CLUSTER_VARIANCE_RATIO / (2 if has_counts else 1)
    if variance_ratio / expression_ratio >= min_ratio:
        predicate = "have under a quarter of the variance that their means predict"
        return check_gene_selection(
            comparison.genes.flattened, comparison, profile, predicate, "They are probably means, or smoothed."
        )
    message = (
        f"The variance within a cluster of cells is {variance:.3g}, "
        f"against {stage_variance:.3g} in {comparison.stage.name} ({variance_ratio:.0%} of it). "
        "The cells are probably means, or smoothed."
    )
    return StageDeviation(-variance_ratio, Violation("/X", message))


@register_stage_rule(
    "released-zeros",
    severity="note",
    remedy=f"If one constant was added to every value, subtract it. {CALIBRATION_REMEDY}",
    suppressed_by=WRONG_EXPRESSION_CODES,
)
def check_zero_fraction(comparison: StageComparison, _: FileProfile, __: Contract) -> StageDeviation | None:
    """Far fewer values are zero than in the released stage.

    `variogram` mostly follows each gene's share of zeros, so a shift of every value loses most of its points.
    """
    fraction = comparison.sample_stats.zero_fraction
    stage_fraction = comparison.stage.sample_stats.zero_fraction
    if not comparison.has_filled_zeros:
        return None
    message = (
        f"Among the compared genes, {fraction:.0%} of the values are zero, "
        f"against {stage_fraction:.0%} in {comparison.stage.name}."
    )
    return StageDeviation(-fraction / stage_fraction, Violation("/X", message))


@register_stage_rule(
    "released-copy",
    severity="note",
    remedy="That is allowed. A prediction of no change scores about the floor, which is 50 points.",
    suppressed_by=WRONG_EXPRESSION_CODES,
    match_any_stage=True,
)
def check_stage_copy(comparison: StageComparison, profile: FileProfile, contract: Contract) -> StageDeviation | None:
    """The prediction is the released cells themselves, or other cells with the same means and shares of types.

    The floor of the score is defined by this very prediction, so it wins nothing.
    """
    mean_square = float(comparison.squared_z_scores.mean())
    has_changed_gene = comparison.squared_z_scores.max() > thresholds.SIGNIFICANCE_Z_SCORE**2
    has_same_means = mean_square < thresholds.MAX_UNCHANGED_MEAN_SQUARED_Z_SCORE and not has_changed_gene
    has_copied_cells = comparison.copied_cell_fraction >= thresholds.MAX_COPIED_CELL_FRACTION
    # The means are pooled, so they cannot show that no group has changed.
    if not (has_copied_cells or (has_same_means and not contract.group_columns)):
        return None
    stats = comparison.sample_stats
    total_variation = float(np.abs(stats.cluster_fractions - comparison.stage.sample_stats.cluster_fractions).sum()) / 2
    message = ""
    remedy = None
    if has_copied_cells:
        message += (
            f"{comparison.copied_cell_fraction:.0%} of {format_count(stats.cell_count, 'sampled cell')} "
            f"are cells in {comparison.stage.name}. "
        )
    if has_same_means:
        message += (
            f"The genes' means are those in {comparison.stage.name} to within sampling, "
            f"and the shares of types differ by {total_variation:.0%}."
        )
    else:
        message += f"The shares of types differ by {total_variation:.0%}."
        remedy = (
            "That is allowed. With the same shares, they would score the floor of 50; "
            "only the new shares can add to it."
        )
    if contract.severity.get("released-copy") == "error":
        remedy = "This board refuses a prediction of no change. Send cells that your model has changed."
    violation = suggest_unscored_arrays(Violation("/X", message, remedy), profile, contract)
    return StageDeviation(mean_square, violation)
