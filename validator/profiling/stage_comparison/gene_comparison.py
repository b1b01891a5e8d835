"""Compare each gene of a prediction with the same gene of a stage, and select those that development cannot explain.

Development changes many genes by a little and fewer by a lot. A mistake changes some genes entirely and the others not
at all. Most selections therefore count the extreme changes in excess of the intermediate ones.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vecheck.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    IndexArray,
    compute_average_ranks,
    compute_quantile,
    compute_squared_distances,
)
from vecheck.profiling import thresholds
from vecheck.profiling.correlations import ExpressionSample
from vecheck.profiling.gene_stats import GeneMoments
from vecheck.profiling.stage_comparison.gene_model import (
    GeneDependence,
    GeneMeasurements,
    measure_gene_dependence,
    measure_genes,
)
from vecheck.profiling.stage_comparison.summary import StageSummary
from vecheck.profiling.stage_comparison.value_stats import MAX_DETECTION_GAIN

_MIN_TESTED_GENES = 20
_MIN_TESTED_Z_SCORE = 4  # of a gene's expected correlation
_MIN_SIGNED_Z_SCORE = 3  # of a measured correlation, for its sign to count
_MAX_SPARSE_DETECTION_RATE = 0.5
_MAX_FILLED_DETECTION_RATE = 0.9
_MIN_RANKED_GENES = 150  # with fewer, a few marker genes would dominate the ranks
_MIN_SHUFFLE_DRIFT = 0.1
_MIN_EXCHANGED_LEVEL_CHANGE = 0.85  # in standard deviations; a random permutation gives 1.4, and chance matches 0.7
_MAX_EXCHANGED_LEVEL_CORRELATION = 0.25
_CHANCE_MATCH_FRACTION = 0.12  # at the highest drift; a match needs two changed genes, so it grows with the square
_MIN_DETECTIONS = 10
_MAX_DRIFT_GENES = 4000
_FREQUENT_GENE_DETECTIONS = 50  # expected in the sample
_COMMON_GENE_DETECTIONS = 20
_RARE_GENE_DETECTIONS = 5


class GeneSelection(NamedTuple):
    """The genes that fail one test."""

    gene_indices: IndexArray  # into the panel, by descending mean in the stage
    tested_count: int
    excess_fraction: float  # of the tested genes, after subtracting the intermediate changes

    @property
    def fraction(self) -> float:
        """The fraction of the tested genes that fail."""
        return len(self.gene_indices) / max(self.tested_count, 1)


def select_genes(
    stage: StageSummary,
    gene_indices: IndexArray,
    is_tested: BoolArray,
    is_extreme: BoolArray,
    is_intermediate: BoolArray | None = None,
    intermediate_weight: float = 1,
) -> GeneSelection:
    """Build a selection from masks over `gene_indices`. It is empty if too few genes are tested or extreme."""
    selected = gene_indices[is_tested & is_extreme]
    tested_count = int(is_tested.sum())
    if tested_count < _MIN_TESTED_GENES or len(selected) < thresholds.MIN_AFFECTED_GENES:
        return GeneSelection(selected[:0], tested_count, 0.0)
    intermediate_count = 0 if is_intermediate is None else int((is_tested & is_intermediate & ~is_extreme).sum())
    order = np.argsort(-stage.gene_means[selected], kind="stable")
    excess_count = len(selected) - intermediate_weight * intermediate_count
    is_bimodal = 4 * excess_count > len(selected)
    return GeneSelection(selected[order], tested_count, excess_count / tested_count if is_bimodal else 0.0)


class CorrelationComparison(NamedTuple):
    """The measured correlations of the features, and those expected from the stage."""

    measured: GeneMeasurements
    expected_couplings: Float64Array
    expected_agreements: Float64Array
    cell_count: int  # the smaller of the two samples

    def compute_retention(self, feature_mask: BoolArray | slice = slice(None), min_z_score: float = 6) -> float:
        """Regress the agreements on their expectation. Return NaN if that is not significant for `feature_mask`."""
        expected = self.expected_agreements[feature_mask]
        sum_of_squares = float(expected @ expected)
        if sum_of_squares * self.cell_count < min_z_score**2:
            return math.nan
        return float(self.measured.agreements[feature_mask] @ expected) / sum_of_squares


def compare_correlations(sample: ExpressionSample, stage: StageSummary) -> CorrelationComparison:
    """Measure `sample`, whose cells are distinct. A change of detection rate attenuates the expectation."""
    rows = sample.rows
    rates = np.count_nonzero(rows > stage.cell_model.detection_limit, axis=0) / len(rows)
    stage_rates = stage.detection_rates[stage.feature_indices]
    lower_rates = np.minimum(rates, stage_rates)
    higher_rates = np.maximum(rates, stage_rates)
    rate_ratios = lower_rates / higher_rates.clip(1e-20)
    attenuations = np.sqrt(rate_ratios)
    return CorrelationComparison(
        measured=measure_genes(sample, stage.gene_model),
        expected_couplings=stage.gene_measurements.couplings.clip(0) * attenuations,
        expected_agreements=stage.gene_measurements.agreements.clip(0) * attenuations,
        cell_count=min(len(rows), stage.sampled_cell_count),
    )


class GeneComparison(NamedTuple):
    """The results of the per-gene tests against one stage."""

    drift: float  # see `compute_drift`
    level_correlation: float  # over the genes, of the mean non-zero value with the log of the detection rate
    offset_ratio: float  # see `_compute_offset_ratio`
    correlations: CorrelationComparison
    dependence: GeneDependence
    detached: GeneSelection  # they correlate with no other gene
    exchanged: GeneSelection  # they match another gene of the stage, whose own column does not
    demoted: GeneSelection  # they fell from the top quintile to the lower half, as many rose, and the rest are stable
    inverted: GeneSelection  # they correlate with the stage's factors, but with the opposite sign
    duplicated: GeneSelection  # they equal another column
    rescaled: GeneSelection  # their non-zero values have another level
    flattened: GeneSelection  # they have lost their variance


@np.errstate(all="ignore")
def compare_genes(
    sample: ExpressionSample,
    moments: GeneMoments,
    cell_count: int,
    stage: StageSummary,
    get_repeated_columns: Callable[[], BoolArray],
) -> GeneComparison:
    """Test the genes. `moments` covers `cell_count` cells, and `sample` has the distinct ones.

    `get_repeated_columns` costs a pass over the matrix, so it is called only if many genes have equal moments.
    """
    correlations = compare_correlations(sample, stage)
    dependence = measure_gene_dependence(sample, stage.gene_model, stage.gene_variances[stage.feature_indices])
    is_detected = (moments.detection_rates * cell_count >= _MIN_DETECTIONS) & ~moments.is_constant
    is_tested = is_detected & (stage.detection_rates * stage.sampled_cell_count >= _MIN_DETECTIONS)
    drift = compute_drift(moments, stage)
    return GeneComparison(
        drift=drift,
        level_correlation=_correlate_levels(moments, is_detected & (moments.detection_rates < 1)),
        offset_ratio=_compute_offset_ratio(moments, is_tested, stage),
        correlations=correlations,
        dependence=dependence,
        detached=_select_detached_genes(correlations, dependence, moments, stage),
        exchanged=_select_exchanged_genes(correlations, moments, drift, stage),
        demoted=_select_demoted_genes(correlations, moments, drift, stage),
        inverted=select_inverted_genes(correlations, len(sample.rows), drift, stage),
        duplicated=_select_duplicated_genes(moments, is_detected, is_tested, stage, get_repeated_columns),
        rescaled=_select_rescaled_genes(moments, is_tested, stage),
        flattened=_select_flattened_genes(moments, is_tested, stage),
    )


def compute_drift(moments: GeneMoments, stage: StageSummary) -> float:
    """Return 1 minus the correlation of the roots of the gene means, from 0 for a replicate to at most 1.

    Development changes the statistics of measurement in proportion to it, so their limits increase with it.
    """
    genes = np.flatnonzero(~moments.is_constant)
    genes = genes[:: 1 + len(genes) // _MAX_DRIFT_GENES]
    if len(genes) < _MIN_TESTED_GENES:
        return 0.0
    roots = np.sqrt(np.stack([moments.means[genes], stage.gene_means[genes]]).clip(0))
    correlation = np.corrcoef(roots)[0, 1]
    return float(np.clip(1 - np.nan_to_num(correlation), 0, 1))


def _correlate_levels(moments: GeneMoments, is_detected: BoolArray) -> float:
    """A rare measured gene has single counts, so the correlation is positive. It is NaN if the genes are too few."""
    rates = moments.detection_rates[is_detected]
    if len(rates) < _MIN_TESTED_GENES:
        return math.nan
    return float(np.corrcoef(np.log(rates), moments.means[is_detected] / rates)[0, 1])


def _compute_offset_ratio(moments: GeneMoments, is_tested: BoolArray, stage: StageSummary) -> float:
    """Return the median fold change of the stage's sparse genes if none of them has a zero, and otherwise NaN.

    A shift toward other means fills the zeros of only those genes that rise.
    """
    is_sparse = is_tested & (stage.detection_rates < _MAX_SPARSE_DETECTION_RATE)
    if np.count_nonzero(is_sparse) < _MIN_TESTED_GENES or moments.detection_rates[is_sparse].min() < 1:
        return math.nan
    return compute_quantile(moments.means[is_sparse] / stage.gene_means[is_sparse], 0.5)


def _select_detached_genes(
    correlations: CorrelationComparison, dependence: GeneDependence, moments: GeneMoments, stage: StageSummary
) -> GeneSelection:
    """Test all features, and then only those that have lost their zeros, whose correlations a shift would retain."""
    expected = correlations.expected_couplings
    expected_connectivities = stage.gene_connectivities * (expected / stage.gene_measurements.couplings) ** 2
    retentions = correlations.measured.couplings / expected
    is_detached = (retentions < 0.3) & (dependence.connectivities < 0.15 * expected_connectivities)
    is_tested = expected * math.sqrt(correlations.cell_count) > _MIN_TESTED_Z_SCORE
    features = stage.feature_indices
    is_filled = (moments.detection_rates[features] == 1) & (
        stage.detection_rates[features] < _MAX_FILLED_DETECTION_RATE
    )
    is_filled &= is_tested & ~moments.is_constant[features]
    is_noise = 2 * np.count_nonzero(is_filled & is_detached) > np.count_nonzero(is_filled)
    if is_noise and np.count_nonzero(is_filled) >= thresholds.MIN_SIGNIFICANT_COUNT:
        selection = select_genes(stage, features, is_tested, is_filled & is_detached)
        if selection.excess_fraction >= thresholds.MAX_DETACHED_GENE_FRACTION:
            return selection
    return select_genes(stage, features, is_tested, is_detached, retentions < 0.6)


def _select_exchanged_genes(
    correlations: CorrelationComparison, moments: GeneMoments, drift: float, stage: StageSummary
) -> GeneSelection:
    """Match signatures: a gene's mean and its correlation with each factor, in units of their typical change."""
    features = stage.feature_indices
    means = moments.means[features].clip(0)
    stage_means = stage.gene_means[features]
    levels = np.sqrt(means * (stage_means.sum() / max(means.sum(), 1e-20)))
    signatures = np.column_stack([levels, correlations.measured.factor_correlations])
    stage_levels = np.sqrt(stage_means)
    stage_signatures = np.column_stack([stage_levels, stage.gene_measurements.factor_correlations])
    scales = np.array([compute_quantile(np.abs(changes), 0.68) for changes in (signatures - stage_signatures).T])
    scales[0] /= 2  # the mean has the weight of four factors
    scales = np.maximum(scales, 0.3 / math.sqrt(correlations.cell_count))
    distances = compute_squared_distances(signatures / scales, stage_signatures / scales)
    own_distances = distances.diagonal()
    typical_distance = max(compute_quantile(own_distances, 0.5), 1)
    changed = np.flatnonzero(own_distances > 3 * typical_distance)
    changed_distances = distances[np.ix_(changed, changed)]
    # In a permutation, the column holds another changed gene, and the gene is in another changed column.
    match_distances = np.maximum(*(changed_distances.min(axis=axis, initial=np.inf) for axis in (0, 1)))
    is_exchanged = np.zeros(len(features), bool)
    max_distances: Float64Array = (own_distances.take(changed) / 4).clip(max=2 * typical_distance)
    is_exchanged[changed] = match_distances < max_distances
    # Development that changes a gene's mean retains its correlations.
    other_retention = correlations.compute_retention(own_distances <= typical_distance)
    is_exchanged &= (
        other_retention >= thresholds.MIN_CONSERVED_RETENTION
        and bool(np.corrcoef(means, stage_means)[0, 1] > thresholds.MIN_GENE_MEAN_CORRELATION)
        and _has_unrelated_levels(levels, stage_levels, is_exchanged)
        and correlations.compute_retention(is_exchanged, _MIN_TESTED_Z_SCORE) < min(other_retention, 1) / 5
    )
    selection = select_genes(stage, features, ~moments.is_constant[features], is_exchanged)
    return selection._replace(excess_fraction=selection.excess_fraction - _CHANCE_MATCH_FRACTION * drift**2)


def _has_unrelated_levels(levels: Float64Array, stage_levels: Float32Array, gene_mask: BoolArray) -> bool:
    """Return whether the genes in `gene_mask` changed as much as two arbitrary genes differ, or lost their order."""
    if np.count_nonzero(gene_mask) < thresholds.MIN_AFFECTED_GENES:
        return False
    changes = (levels - stage_levels)[gene_mask]
    has_large_changes = changes @ changes > len(changes) * _MIN_EXCHANGED_LEVEL_CHANGE**2 * stage_levels.var()
    correlation = np.corrcoef(levels[gene_mask], stage_levels[gene_mask])[0, 1]
    return bool(has_large_changes or correlation < _MAX_EXCHANGED_LEVEL_CORRELATION)


def _select_demoted_genes(
    correlations: CorrelationComparison, moments: GeneMoments, drift: float, stage: StageSummary
) -> GeneSelection:
    """Find a large shuffle. Development also changes the other ranks, and a fold change retains the correlations."""
    genes = np.flatnonzero(~moments.is_constant)
    if len(genes) < _MIN_RANKED_GENES or drift < _MIN_SHUFFLE_DRIFT:
        return GeneSelection(genes[:0], 0, 0.0)
    ranks, stage_ranks = (
        compute_average_ranks(means[genes].astype(np.float32)) / len(genes)
        for means in (moments.means, stage.gene_means)
    )
    is_demoted = (stage_ranks > 0.8) & (ranks < 0.5)
    swapped_count = min(np.sum(is_demoted), np.sum((ranks > 0.8) & (stage_ranks < 0.5)))
    retention = correlations.compute_retention(np.isin(stage.feature_indices, genes[is_demoted]), _MIN_TESTED_Z_SCORE)
    is_swap = (
        swapped_count >= thresholds.MIN_SWAPPED_GENE_FRACTION * len(genes) / 5
        and np.mean(np.abs(ranks - stage_ranks) < 0.1) >= thresholds.MIN_STABLE_RANK_FRACTION
        and not retention > thresholds.MIN_CONSERVED_RETENTION / 2
    )
    return select_genes(stage, genes, stage_ranks > 0.8, is_demoted & is_swap)


def select_inverted_genes(
    correlations: CorrelationComparison, cell_count: int, drift: float, stage: StageSummary
) -> GeneSelection:
    """Development weakens a gene's correlations, but rarely inverts them. Half of the misplaced genes are inverted."""
    z_scores = correlations.measured.agreements * math.sqrt(cell_count)
    stage_z_scores = stage.gene_measurements.agreements * math.sqrt(stage.sampled_cell_count)
    is_tested = (stage_z_scores > _MIN_TESTED_Z_SCORE) & (np.abs(z_scores) > _MIN_SIGNED_Z_SCORE)
    selection = select_genes(stage, stage.feature_indices, is_tested, z_scores < 0)
    explained_count = (thresholds.MAX_INVERTED_GENE_FRACTION * (1 + 4 * drift)) * selection.tested_count
    excess_count = len(selection.gene_indices) - explained_count - 2 * math.sqrt(explained_count)
    return selection._replace(excess_fraction=selection.fraction if excess_count > 0 else 0.0)


def _select_duplicated_genes(
    moments: GeneMoments,
    is_detected: BoolArray,
    is_tested: BoolArray,
    stage: StageSummary,
    get_repeated_columns: Callable[[], BoolArray],
) -> GeneSelection:
    """Select the columns that equal another column, although they differ in the stage."""
    detected_genes = np.flatnonzero(is_detected)
    order = detected_genes[np.argsort(moments.means[detected_genes], kind="stable")]
    is_copy = np.zeros(len(is_tested), bool)
    is_copy[order[1:]] = np.diff(stage.gene_means.take(order)) != 0
    for moment in (moments.means, moments.variances):
        sorted_values: Float64Array = moment.take(order)
        gaps: Float64Array = np.abs(np.diff(sorted_values))
        is_copy[order[1:]] &= gaps <= 1e-9 * sorted_values[1:]
    # At one library size, two genes have the same moments whenever they have the same counts in any cells.
    if np.count_nonzero(is_copy & is_tested) >= thresholds.MAX_AFFECTED_GENE_FRACTION * max(int(is_tested.sum()), 1):
        is_copy &= get_repeated_columns()
    return select_genes(stage, np.arange(len(is_tested)), is_tested, is_copy)


def _select_rescaled_genes(moments: GeneMoments, is_tested: BoolArray, stage: StageSummary) -> GeneSelection:
    level_changes = moments.means / moments.detection_rates - stage.gene_means / stage.detection_rates
    # An offset fills the zeros of all cells or of a cell type, which hides the level.
    is_filled = (moments.detection_rates > MAX_DETECTION_GAIN * stage.detection_rates) & (level_changes < 0)
    is_tested = is_tested & (moments.detection_rates < 1)
    deviations = np.abs(level_changes - compute_quantile(level_changes[is_tested], 0.5))
    limit = max(thresholds.MAX_GENE_LEVEL_CHANGE, 4 * compute_quantile(deviations[is_tested], 0.5))
    is_rescaled = (deviations > limit) & ~is_filled
    return select_genes(stage, np.arange(len(is_tested)), is_tested, is_rescaled, deviations > limit / 2)


def _select_flattened_genes(moments: GeneMoments, is_tested: BoolArray, stage: StageSummary) -> GeneSelection:
    """Select the genes below both their variance in the stage and the variance that their mean predicts."""
    own_variances = stage.gene_variances * np.minimum(moments.means / stage.gene_means, 1)
    trend_variances = moments.means * compute_quantile((stage.gene_variances / stage.gene_means)[is_tested], 0.5)
    # The log of a high count varies little even in measured cells: by about 1 / count.
    poisson_variances = np.expm1(stage.cell_measurements.single_count_value) / np.expm1(moments.means)
    expected_variances: Float64Array = np.min([own_variances, trend_variances, 4 * poisson_variances], axis=0)
    ratios = moments.variances / expected_variances
    return select_genes(stage, np.arange(len(is_tested)), is_tested, ratios < 0.25, ratios < 0.5)


@np.errstate(all="ignore")
def select_silenced_genes(
    moments: GeneMoments, is_constant: BoolArray, cell_count: int, stage: StageSummary
) -> GeneSelection:
    """Select the constant genes among the stage's common genes, or else among its frequent or its rare ones."""
    depth_ratio = min(1, moments.detection_rates.sum() / stage.detection_rates.sum())
    expected_counts = stage.detection_rates * depth_ratio * min(cell_count, stage.sampled_cell_count)
    is_reduced = moments.detection_rates < stage.detection_rates * depth_ratio / 3
    is_common = expected_counts >= _COMMON_GENE_DETECTIONS
    all_genes = np.arange(len(is_common))
    common = select_genes(stage, all_genes, is_common, is_constant, is_reduced, 1 + compute_drift(moments, stage))
    if common.excess_fraction >= thresholds.MAX_AFFECTED_GENE_FRACTION:
        return common
    # Where most genes change, development still reduces about as many frequent genes tenfold as it silences.
    is_nearly_silent = moments.detection_rates < stage.detection_rates * depth_ratio / 10
    is_frequent = expected_counts >= _FREQUENT_GENE_DETECTIONS
    frequent = select_genes(stage, all_genes, is_frequent, is_constant, is_nearly_silent, 3)
    if frequent.excess_fraction >= thresholds.MAX_AFFECTED_GENE_FRACTION:
        return frequent
    is_rare = ~is_common & (expected_counts >= _RARE_GENE_DETECTIONS)
    rare = select_genes(stage, all_genes, is_rare, is_constant, is_reduced)
    # A change that reduces a common gene can silence a rare one.
    reduced_fraction = int(np.count_nonzero(is_reduced & is_common)) / max(common.tested_count, 1)
    return rare if rare.excess_fraction >= thresholds.MAX_SILENCED_RARE_FRACTION + 2 * reduced_fraction else common
