"""Threshold cases for the model of measured cells. Each edits one measurement of a valid comparison."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.rules.threshold_cases import REPLICATE, create_rng, get_released_summary, make_random_mask, register_case
from vecheck.fixtures.samples import make_contract_for_sample
from vecheck.pipeline.validate import validate_input
from vecheck.profiling.correlations import ExpressionSample
from vecheck.profiling.stage_comparison.cell_model import DuplicateStats, measure_cells
from vecheck.profiling.stage_comparison.comparison import find_dissimilar_cells
from vecheck.profiling.stage_comparison.gene_comparison import (
    GeneSelection,
    compare_genes,
    select_genes,
    select_inverted_genes,
    select_silenced_genes,
)
from vecheck.profiling.stage_comparison.gene_permutation import GenePermutation
from vecheck.profiling.stage_comparison.row_order import UnstructuredRange
from vecheck.profiling.stage_comparison.row_ranges import SilentRange
from vecheck.rules import RULE_REGISTRY

CONTRACT = make_contract_for_sample(REPLICATE)
ALL_GENES = np.arange(200)


@cache
def get_valid_profile():
    return validate_input(REPLICATE.to_anndata(), CONTRACT, stage_summaries=[get_released_summary()]).file_profile


def get_comparison():
    return get_valid_profile().stages.comparisons[0]


def has_violation(code, **comparison_fields):
    profile = get_valid_profile()
    stages = profile.stages._replace(comparisons=[replace(get_comparison(), **comparison_fields)])
    return any(RULE_REGISTRY[code].check(profile._replace(stages=stages), CONTRACT))


def has_cell_violation(code, **cell_fields):
    return has_violation(code, cells=get_comparison().cells._replace(**cell_fields))


def has_geometry_violation(**geometry_fields):
    return has_violation("released-geometry", geometry=get_comparison().geometry._replace(**geometry_fields))


def make_selection(fraction):
    return GeneSelection(np.arange(round(200 * fraction)), 200, fraction)


def scale_retention(retention):
    genes = get_comparison().genes
    measured = genes.correlations.measured._replace(agreements=retention * genes.correlations.expected_agreements)
    return genes._replace(correlations=genes.correlations._replace(measured=measured))


@register_case("MIN_CORRELATION_RETENTION", 0.07, 0.14)
def probe_correlation_retention(retention):
    permutation = GenePermutation(None, ALL_GENES, 0.0)
    return has_violation("released-genes-moved", gene_permutation=permutation, genes=scale_retention(retention))


@register_case("MIN_AFFECTED_GENES", 4, 3)
def probe_affected_gene_count(gene_count):
    return select_genes(get_comparison().stage, ALL_GENES, ALL_GENES < 50, gene_count > ALL_GENES).fraction > 0


@register_case("MAX_AFFECTED_GENE_FRACTION", 0.045, 0.02)
def probe_affected_gene_fraction(fraction):
    return has_violation("released-genes-silent", silenced_genes=make_selection(fraction))


@register_case("MAX_SILENCED_RARE_FRACTION", 0.4, 0.2)
def probe_silenced_rare_genes(fraction):
    stage = replace(get_comparison().stage, detection_rates=np.full(200, 0.02))
    selection = select_silenced_genes(get_comparison().gene_moments, make_random_mask(fraction, 200), 600, stage)
    return has_violation("released-genes-silent", silenced_genes=selection)


@register_case("MAX_GENE_LEVEL_CHANGE", 1.6, 0.9)
def probe_gene_level(level_change):
    moments = get_comparison().gene_moments
    means = moments.means + level_change * moments.detection_rates * make_random_mask(0.2, 200)
    genes = compare_genes(
        ExpressionSample(REPLICATE.x), replace(moments, means=means), 600, get_comparison().stage, pytest.fail
    )
    return has_violation("released-values", genes=genes)


@register_case("MIN_CONSERVED_RETENTION", 0.9, 0.55)
def probe_conserved_correlations(retention):
    comparison = get_comparison()
    columns = np.r_[np.roll(ALL_GENES[:30], 7), ALL_GENES[30:]]
    moments = replace(comparison.gene_moments, means=comparison.gene_moments.means[columns])
    stage_genes = comparison.stage.gene_measurements
    stage_genes = stage_genes._replace(agreements=stage_genes.agreements / retention)
    stage = replace(comparison.stage, gene_measurements=stage_genes)
    return (
        compare_genes(ExpressionSample(REPLICATE.x[:, columns]), moments, 600, stage, pytest.fail).exchanged.fraction
        > 0
    )


def has_gene_violation(code, **gene_fields):
    return has_violation(code, genes=get_comparison().genes._replace(drift=0.0, **gene_fields))


@register_case("MAX_DETACHED_GENE_FRACTION", 0.07, 0.035)
def probe_detached_genes(fraction):
    return has_gene_violation("released-genes-detached", detached=make_selection(fraction))


@register_case("MAX_INVERTED_GENE_FRACTION", 0.075, 0.05)
def probe_inverted_genes(fraction):
    comparison = get_comparison()
    stage_genes = comparison.stage.gene_measurements._replace(agreements=np.full(200, 0.5))
    measured = stage_genes._replace(agreements=np.where(make_random_mask(fraction, 200), -0.5, 0.5))
    stage = replace(comparison.stage, gene_measurements=stage_genes)
    selection = select_inverted_genes(comparison.genes.correlations._replace(measured=measured), 600, 0, stage)
    return has_gene_violation("released-genes-moved", inverted=selection)


@register_case("MIN_LEVEL_CORRELATION", -0.95, -0.8)
def probe_level_correlation(correlation):
    return has_gene_violation("released-values", level_correlation=correlation)


@register_case("MAX_TOP_GENE_FRACTION", 0.42, 0.22)
def probe_top_gene(excess_fraction):
    moments = get_comparison().gene_moments
    top_value = 1e4 * excess_fraction + 2 * np.expm1(get_comparison().stage.gene_means.max())
    means = np.where(ALL_GENES == 0, np.log1p(top_value), moments.means)
    return has_violation("released-values", gene_moments=replace(moments, means=means))


@register_case("MAX_OFFSET_RATIO", 1.5, 1.05)
def probe_offset_ratio(ratio):
    return has_gene_violation("released-depth", offset_ratio=ratio)


@register_case("MIN_VALUE_SKEW", -0.8, -0.45)
def probe_value_skew(skew):
    return has_cell_violation("released-values", value_skew=skew)


@register_case("MAX_DISTORTED_CELL_FRACTION", 0.14, 0.07)
def probe_distorted_cells(fraction):
    return has_cell_violation("released-cells", is_distorted=make_random_mask(fraction))


@register_case("MAX_SILENT_RANGE_FRACTION", 0.33, 0.18)
def probe_silent_range(fraction):
    return has_violation("released-cells", silent_range=SilentRange(slice(0, 50), round(200 * fraction), 200, fraction))


@register_case("MIN_RANGE_COVARIANCE_RATIO", 0.08, 0.18)
def probe_range_covariance(ratio):
    return has_violation("released-cells", unstructured_range=UnstructuredRange(slice(0, 120), ratio))


@register_case("MAX_SERIAL_CORRELATION", 0.085, 0.04)
def probe_serial_correlation(correlation):
    stage = replace(get_comparison().stage, serial_correlation=0.01)
    return has_violation("released-cells", stage=stage, serial_correlation=0.01 + correlation)


@register_case("MIN_INFORMATIVE_GENE_COUNT", 28, 14)
def probe_stage_depth(gene_count):
    stage = get_comparison().stage
    stage_cells = stage.cell_measurements._replace(detected_gene_counts=np.full(600, float(gene_count)))
    return replace(get_comparison(), stage=replace(stage, cell_measurements=stage_cells)).has_informative_cells


@register_case("MIN_BETWEEN_PART_RATIO", 0.045, 0.09)
def probe_gene_split(ratio):
    genes = get_comparison().genes
    dependence = genes.dependence._replace(between_ratio=ratio)
    return has_violation("released-genes-detached", genes=genes._replace(dependence=dependence))


@register_case("MIN_SPARSE_ZERO_FRACTION", 0.07, 0.035)
def probe_stage_zeros(zero_fraction):
    stats = get_comparison().sample_stats
    stage = replace(get_comparison().stage, sample_stats=stats._replace(zero_fraction=zero_fraction))
    return has_violation("released-zeros", stage=stage, sample_stats=stats._replace(zero_fraction=0))


@register_case("MIN_CELL_SIMILARITY_RATIO", 0.35, 0.7)
def probe_cell_similarity(ratio):
    stage = get_comparison().stage
    similarities = np.full(600, ratio * stage.cell_model.low_similarity)
    cells = get_comparison().cells._replace(similarities=similarities)
    return find_dissimilar_cells(create_rng().permutation(REPLICATE.x, axis=1), cells, stage).any()


@register_case("CELL_OUTLIER_FACTOR", 2.1, 1.35)
def probe_deep_cells(factor, fraction=0.1):
    depths = get_comparison().stage.cell_measurements.detected_gene_counts
    depths = np.where(make_random_mask(fraction), factor * np.quantile(depths, 0.98), np.median(depths))
    return has_cell_violation("released-cells", detected_gene_counts=depths)


@register_case("MAX_DEPTH_TAIL_FRACTION", 0.11, 0.06)
def probe_deep_cell_fraction(fraction):
    return probe_deep_cells(3, fraction)


@register_case("MAX_OUTLYING_CELL_FRACTION", 0.08, 0.045)
def probe_dissimilar_cell_fraction(fraction):
    return has_violation("released-cells", dissimilar_cell_mask=make_random_mask(fraction))


@register_case("NEAR_DUPLICATE_DISTANCE_RATIO", 0.14, 0.28)
def probe_duplicate_distance(ratio):
    model = get_comparison().stage.cell_model
    rows = np.tile(REPLICATE.x.max(axis=0), (2, 1))
    rows[1, 0] += (ratio * model.neighbor_distance) ** 0.5
    return measure_cells(ExpressionSample(rows), np.full(2, 200.0), model).distinct_count == 1


@register_case("MIN_DISTINCT_CELL_FRACTION", 0.33, 0.6)
def probe_distinct_fraction(fraction, pool_size=250):
    return has_cell_violation("released-repeats", duplicates=DuplicateStats(pool_size, 0, round(400 * fraction), 400))


@register_case("MIN_WEIGHTED_DISTINCT_FRACTION", 0.16, 0.3)
def probe_weighted_distinct_fraction(fraction):
    return probe_distinct_fraction(fraction, pool_size=40)


@register_case("MIN_POOL_SIZE", 220, 420)
def probe_pool_size(pool_size):
    return probe_distinct_fraction(0.3, pool_size)


@register_case("MAX_DETECTED_GENE_FOLD_CHANGE", 2.3, 1.6)
def probe_detected_genes(factor):
    cells = get_comparison().cells
    depths = cells.detected_gene_counts / factor
    return has_cell_violation("released-depth", detected_gene_counts=depths, single_count_value=9.0)


@register_case("MIN_DEPTH_TAIL_RATIO", 0.15, 0.38)
def probe_depth_tail(ratio):
    depths = get_comparison().stage.cell_measurements.detected_gene_counts
    depths = 0.8 * np.median(depths) * (depths / np.median(depths)) ** ratio
    return has_cell_violation("released-depth", detected_gene_counts=depths)


@register_case("MAX_ZERO_EXCESS", 0.2, 0.11)
def probe_zero_excess(rise):
    stage_excess = get_comparison().stage.cell_measurements.zero_excess
    return has_cell_violation("released-depth", zero_excess=stage_excess + rise)


@register_case("MAX_BACKGROUND_RISE", 0.85, 0.42)
def probe_background(rise):
    moments = get_comparison().gene_moments
    means = moments.means + rise * moments.means.mean()
    return has_violation("released-depth", gene_moments=replace(moments, means=means))


@register_case("MIN_VALUE_LEVELS", 11, 22)
def probe_value_levels(level_count):
    return has_cell_violation("released-values", value_level_count=level_count)


@register_case("MAX_SATURATED_FRACTION", 0.022, 0.011)
def probe_saturation(fraction):
    return has_cell_violation("released-values", saturated_fraction=fraction)


@register_case("MAX_NEAR_MAXIMUM_FRACTION", 0.013, 0.006)
def probe_values_near_maximum(fraction):
    return has_cell_violation("released-values", near_maximum_fraction=fraction)


def replace_value_stats(**value_fields):
    cells = get_comparison().cells
    return cells._replace(value_stats=cells.value_stats._replace(**value_fields))


@register_case("MAX_GENE_SATURATION", 0.11, 0.06)
def probe_gene_saturation(fraction):
    cells = replace_value_stats(gene_saturation=fraction)._replace(single_count_fraction=0.02)
    return has_violation("released-values", cells=cells)


@register_case("MAX_MODAL_FRACTION", 0.04, 0.02)
def probe_modal_fraction(fraction):
    return has_violation("released-values", cells=replace_value_stats(modal_fraction=fraction))


def has_residual_violation(spread_ratio, subcount_fraction):
    spread = spread_ratio * get_comparison().stage.cell_measurements.value_stats.residual_spread
    cells = replace_value_stats(residual_spread=spread, subcount_fraction=subcount_fraction)
    return has_violation("released-values", cells=cells)


@register_case("MAX_RESIDUAL_SPREAD_RATIO", 1.5, 1.2)
def probe_residual_spread(ratio):
    return has_residual_violation(ratio, 0.3)


@register_case("MAX_SUBCOUNT_FRACTION", 0.11, 0.06)
def probe_subcount_fraction(fraction):
    return has_residual_violation(2, fraction)


@register_case("MAX_TIED_POSITION_FRACTION", 0.055, 0.03)
def probe_clipped_positions(fraction):
    return has_geometry_violation(clipped_fraction=fraction)


@register_case("MIN_GENE_EFFECT_RATIO", 0.18, 0.35)
def probe_gene_effect(ratio):
    stage_effect = get_comparison().stage.cell_measurements.value_stats.gene_effect
    return has_violation("released-values", cells=replace_value_stats(gene_effect=ratio * stage_effect))


@register_case("MIN_RESIDUAL_SPREAD_RATIO", 0.55, 0.75)
def probe_even_values(ratio):
    return has_residual_violation(ratio, 0)


def has_library_size_violation(fold_change, cell_fraction):
    profile = get_valid_profile()
    totals = profile.x.scan.cell_totals.copy()
    totals[: round(cell_fraction * len(totals))] *= fold_change
    x = profile.x._replace(scan=replace(profile.x.scan, cell_totals=totals))
    return any(RULE_REGISTRY["released-library-size"].check(profile._replace(x=x), CONTRACT))


@register_case("MAX_COUNT_TOTAL_FOLD_CHANGE", 1.7, 1.3)
def probe_library_size_change(fold_change):
    return has_library_size_violation(fold_change, 0.4)


@register_case("MAX_OFF_TARGET_CELL_FRACTION", 0.33, 0.18)
def probe_off_target_cells(fraction):
    return has_library_size_violation(0.5, fraction)


@register_case("MAX_CELL_GENE_FRACTION", 0.95, 0.8)
def probe_dominated_cells(fraction):
    max_values = np.where(make_random_mask(0.2), np.log1p(1e4 * fraction), get_comparison().cells.max_values)
    return has_cell_violation("released-cells", max_values=max_values)


@register_case("MIN_RATE_SPREAD_RATIO", 0.22, 0.42)
def probe_rate_spread(ratio):
    rates = get_comparison().stage.detection_rates
    moments = replace(get_comparison().gene_moments, detection_rates=rates.mean() + ratio * (rates - rates.mean()))
    return has_violation("released-depth", gene_moments=moments)


@register_case("MAX_SINGLE_COUNT_RATE", 0.7, 0.4)
def probe_single_count_rate(rate):
    return has_cell_violation("released-depth", single_count_rates=np.full(200, rate))


@register_case("MIN_SMALL_VALUE_STRUCTURE", 0.01, 0.022)
def probe_noise_structure(structure, level=0.6):
    cells = replace_value_stats(noise_structure=structure, noise_level=level)
    stats = get_comparison().sample_stats._replace(zero_fraction=0.3)
    return has_violation("released-depth", cells=cells, sample_stats=stats)


@register_case("MAX_NOISE_LEVEL", 0.38, 0.2)
def probe_noise_level(level):
    return probe_noise_structure(0, level)


@register_case("MAX_STANDARDIZED_AXIS_INEQUALITY", 0.007, 0.014)
def probe_axis_inequality(inequality):
    return has_geometry_violation(axis_inequality=inequality)


@register_case("MAX_SHAPE_STATISTIC_CHANGE", 2.6, 1.6)
def probe_outlier_distance(factor):
    return has_geometry_violation(outlier_distance=factor * get_comparison().stage.geometry.outlier_distance)


@register_case("MAX_EDGE_FRACTION", 0.16, 0.1)
def probe_edge_fraction(fraction):
    return has_geometry_violation(min_edge_fraction=fraction)


@register_case("MAX_GAP_WIDTH", 1.0, 0.55)
def probe_gap_width(gap_width):
    stage = get_comparison().stage
    stage = replace(stage, geometry=stage.geometry._replace(gap_width=0.1))
    return has_violation("released-geometry", stage=stage, geometry=stage.geometry._replace(gap_width=gap_width))
