"""Compare a sample of a prediction's cells with the summary of each released stage."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from vecheck.arrays import BoolArray, Float32Array, Float64Array, IndexArray, compute_quantile, take_unchecked
from vecheck.profiling import thresholds
from vecheck.profiling.cell_stats import compute_heterogeneity
from vecheck.profiling.correlations import ExpressionSample
from vecheck.profiling.gene_stats import GeneMoments, find_repeated_columns
from vecheck.profiling.matrix_scan import hash_entries
from vecheck.profiling.stage_comparison.cell_model import CellMeasurements, measure_cells
from vecheck.profiling.stage_comparison.gene_comparison import (
    GeneComparison,
    GeneSelection,
    compare_correlations,
    compare_genes,
    select_silenced_genes,
)
from vecheck.profiling.stage_comparison.gene_permutation import (
    GenePermutation,
    detect_gene_permutation,
)
from vecheck.profiling.stage_comparison.geometry import GeometryStats, compute_morans_i, measure_geometry
from vecheck.profiling.stage_comparison.panel_reader import CellSampler, PanelReader, PanelSample
from vecheck.profiling.stage_comparison.row_order import (
    UnstructuredRange,
    compute_serial_correlation,
    find_unstructured_range,
)
from vecheck.profiling.stage_comparison.row_ranges import SilentRange, find_silent_range
from vecheck.profiling.stage_comparison.sample_stats import SampleStats, compute_sample_stats
from vecheck.profiling.stage_comparison.summary import COMPARISON_SAMPLE_SIZE, StageSummary, select_variable_genes
from vecheck.profiling.stage_comparison.value_stats import MAX_DETECTION_GAIN

MIN_COMPARISON_CELLS = 50  # in both the prediction and the stage; the statistics of fewer are unreliable
# A cell of a large panel is more informative and slower to process, so the sample has at most this many values.
_SAMPLE_VALUE_BUDGET = 15_000_000
_MIN_SAMPLE_SIZE = 400
_MAX_ATYPICAL_RATIO = 0.25
_LOW_DEPTH_RATIO = 0.7
_MIN_SIMILARITY_FEATURES = 150  # a smaller panel can lack every marker of a new cell type
_MIN_SINGLE_COUNT_RATIO = 0.85
_MIN_COMPARED_DETECTION_RATE = 0.05  # the mean of a rarer gene is not normally distributed


@dataclass(frozen=True)
class StageComparison:
    """The statistics of a sample of the prediction, relative to one released stage."""

    stage: StageSummary
    sample_stats: SampleStats
    gene_moments: GeneMoments
    sampled_cell_indices: IndexArray
    projections: Float32Array  # the sampled cells on the stage's first two principal components
    gene_permutation: GenePermutation | None
    genes: GeneComparison
    silenced_genes: GeneSelection  # detected in the stage, and constant in all cells of the prediction
    cells: CellMeasurements
    dissimilar_cell_mask: BoolArray  # over the sampled cells
    silent_range: SilentRange
    unstructured_range: UnstructuredRange  # of the distinct cells
    serial_correlation: float  # see `compute_serial_correlation`
    geometry: GeometryStats | None
    spatial_autocorrelation: float  # Moran's I of the distinct cells; NaN without `geometry`
    copied_cell_fraction: float  # the fraction of the sampled cells that equal a cell of the stage
    squared_z_scores: Float64Array  # of the differences in gene means; sampling error alone gives a mean of 1
    depleted_cluster_mask: BoolArray  # over the stage's clusters
    heterogeneity: float  # over the prediction's most variable genes; NaN unless `has_cell_type_loss`

    @property
    def depleted_cell_fraction(self) -> float:
        """The fraction of the stage's cells that belong to depleted clusters."""
        return float(self.stage.sample_stats.cluster_fractions[self.depleted_cluster_mask].sum())

    @property
    def has_cell_type_loss(self) -> bool:
        """Whether the depleted clusters contain most of the stage's cells."""
        return self.depleted_cell_fraction >= thresholds.MAX_DEPLETED_CELL_FRACTION

    @property
    def has_silenced_genes(self) -> bool:
        """Whether more genes are constant than development explains."""
        return self.silenced_genes.excess_fraction >= thresholds.MAX_AFFECTED_GENE_FRACTION

    @property
    def has_filled_zeros(self) -> bool:
        """Whether the features have far fewer zeros than in the stage, which must not be dense itself."""
        stage_fraction = self.stage.sample_stats.zero_fraction
        is_stage_sparse = stage_fraction >= thresholds.MIN_SPARSE_ZERO_FRACTION
        return is_stage_sparse and self.sample_stats.zero_fraction < thresholds.MIN_ZERO_FRACTION_RATIO * stage_fraction

    @property
    def has_unfilled_zeros(self) -> bool:
        """Whether the features have at most a few more non-zero values than in the stage, so no cell is an average."""
        return (
            1 - self.sample_stats.zero_fraction < MAX_DETECTION_GAIN * (1 - self.stage.sample_stats.zero_fraction) < 1
        )

    @property
    def has_single_counts(self) -> bool:
        """Whether about as many values as in the stage equal their cell's minimum, as the counts of 1 do."""
        stage_fraction = self.stage.cell_measurements.single_count_fraction
        return self.cells.single_count_fraction > _MIN_SINGLE_COUNT_RATIO * stage_fraction

    @property
    def has_informative_cells(self) -> bool:
        """Whether the stage's cells detect enough genes for statistics of the values within a cell."""
        depth = compute_quantile(self.stage.cell_measurements.detected_gene_counts, 0.5)
        return depth >= thresholds.MIN_INFORMATIVE_GENE_COUNT

    @property
    def is_single_cluster(self) -> bool:
        """Whether the cells are centered on one of the stage's clusters, and not on the stage's mean."""
        centroid = self.sample_stats.centroid
        cluster_distances = np.linalg.norm(self.stage.pca_model.cluster_centers - centroid, axis=1)
        return self.has_cell_type_loss and bool(2 * cluster_distances.min() < np.linalg.norm(centroid))


class _LazyStats(NamedTuple):
    """Statistics that each cost a pass over the matrix, so they are computed only when a test needs them."""

    get_gene_moments: Callable[[], GeneMoments]
    get_heterogeneity: Callable[[], float]
    get_repeated_columns: Callable[[], BoolArray]


def create_comparison_sampler(reader: PanelReader, stages: Sequence[StageSummary]) -> CellSampler:
    """Create the sampler of a prediction, over the union of the features of `stages`."""
    feature_indices = np.flatnonzero(np.bincount(np.concatenate([stage.feature_indices for stage in stages])))
    sample_size = min(COMPARISON_SAMPLE_SIZE, max(_MIN_SAMPLE_SIZE, _SAMPLE_VALUE_BUDGET // reader.gene_count))
    return CellSampler(reader, sample_size, feature_indices)


def compare_with_stages(
    sampler: CellSampler,
    gene_names: Sequence[str],
    coordinates: Float32Array | None,
    stages: Sequence[StageSummary],
    get_gene_moments: Callable[[], GeneMoments],
) -> list[StageComparison]:
    """Compare the sample of `sampler`, which is from `create_comparison_sampler`, with each stage."""
    sample = sampler.read_sample()
    geometry = measure_geometry(coordinates)

    @cache
    def get_heterogeneity() -> float:
        variable_genes = select_variable_genes(sample.gene_moments)
        return compute_heterogeneity(sampler.reader.sample_cells(len(sample.cell_indices), variable_genes).rows)

    @cache
    def get_repeated_columns() -> BoolArray:
        return find_repeated_columns(sampler.reader.matrix, sampler.reader.read_options)

    def select_stage_features(stage: StageSummary) -> PanelSample:
        if len(stage.feature_indices) == len(sampler.feature_indices):
            return sample
        columns = sampler.feature_indices.searchsorted(stage.feature_indices)
        return sample._replace(rows=take_unchecked(sample.rows, columns, axis=1))

    lazy_stats = _LazyStats(get_gene_moments, get_heterogeneity, get_repeated_columns)
    return [
        _compare_sample(select_stage_features(stage), gene_names, coordinates, geometry, stage, lazy_stats)
        for stage in stages
    ]


def _compare_sample(
    sample: PanelSample,
    gene_names: Sequence[str],
    coordinates: Float32Array | None,
    geometry: GeometryStats | None,
    stage: StageSummary,
    lazy_stats: _LazyStats,
) -> StageComparison:
    moments = sample.gene_moments
    cell_count = len(sample.cell_indices)
    means = moments.means.astype(np.float32).astype(np.float64)  # drops the digits that depend on the thread count
    all_cells = ExpressionSample(sample.rows)
    projections = stage.pca_model.project_rows(sample.rows)
    stats = compute_sample_stats(all_cells, projections, stage.pca_model)
    cells = measure_cells(all_cells, sample.detected_gene_counts, stage.cell_model)
    distinct_cells = all_cells.select_cells(cells.is_distinct)
    autocorrelation = math.nan
    if geometry and coordinates is not None:
        autocorrelation = compute_morans_i(
            projections[cells.is_distinct], coordinates[sample.cell_indices[cells.is_distinct]]
        )
    stage_fractions = stage.sample_stats.cluster_fractions
    is_depleted = stats.cluster_fractions < stage_fractions / thresholds.CLUSTER_DEPLETION_FACTOR
    has_cell_type_loss = stage_fractions[is_depleted].sum() >= thresholds.MAX_DEPLETED_CELL_FRACTION
    return StageComparison(
        stage=stage,
        sample_stats=stats,
        gene_moments=moments,
        sampled_cell_indices=sample.cell_indices,
        projections=projections[:, :2],
        gene_permutation=detect_gene_permutation(
            means, stage.gene_means.astype(np.float64), ~moments.is_constant, gene_names
        ),
        genes=compare_genes(distinct_cells, moments, cell_count, stage, lazy_stats.get_repeated_columns),
        silenced_genes=_find_silenced_genes(moments, cells.distinct_count, stage, lazy_stats.get_gene_moments),
        cells=cells,
        dissimilar_cell_mask=find_dissimilar_cells(sample.rows, cells, stage),
        silent_range=find_silent_range(sample.rows != 0, stage.detection_rates[stage.feature_indices]),
        unstructured_range=find_unstructured_range(distinct_cells.rows, stage.pca_model.components),
        serial_correlation=compute_serial_correlation(
            distinct_cells, projections[cells.is_distinct], sample.detected_gene_counts[cells.is_distinct]
        ),
        geometry=geometry,
        spatial_autocorrelation=autocorrelation,
        copied_cell_fraction=_compute_copied_fraction(sample.rows, stage),
        squared_z_scores=_compute_squared_z_scores(moments, cell_count, stage),
        depleted_cluster_mask=is_depleted,
        heterogeneity=lazy_stats.get_heterogeneity() if has_cell_type_loss else np.nan,
    )


def _find_silenced_genes(
    moments: GeneMoments, cell_count: int, stage: StageSummary, get_gene_moments: Callable[[], GeneMoments]
) -> GeneSelection:
    selection = select_silenced_genes(moments, moments.is_constant, cell_count, stage)
    if selection.excess_fraction < thresholds.MAX_AFFECTED_GENE_FRACTION:
        return selection
    # The finding is a statement about all cells, not the sample.
    return select_silenced_genes(moments, moments.is_constant & get_gene_moments().is_constant, cell_count, stage)


@np.errstate(all="ignore")
def find_dissimilar_cells(rows: Float32Array, cells: CellMeasurements, stage: StageSummary) -> BoolArray:
    """Return the mask of cells that resemble no cell of the stage, unless they have the signs of a new cell type.

    If most cells are new, those that also resemble none of the others are tested by themselves.
    """
    if rows.shape[1] < _MIN_SIMILARITY_FEATURES:
        return np.zeros(len(rows), bool)
    # Sampling noise attenuates a correlation by about the square root of the loss in depth.
    depth, stage_depth = (compute_quantile(each.detected_gene_counts, 0.5) for each in (cells, stage.cell_measurements))
    attenuation = math.sqrt(min(depth / max(stage_depth, 1), 1))
    lower_limit = attenuation * stage.cell_model.low_similarity
    is_dissimilar = cells.similarities < thresholds.MIN_CELL_SIMILARITY_RATIO * lower_limit
    is_atypical = cells.typicalities < _MAX_ATYPICAL_RATIO * compute_quantile(cells.typicalities, 0.5)
    min_count = max(thresholds.MIN_SIGNIFICANT_COUNT, thresholds.MAX_OUTLYING_CELL_FRACTION * cells.distinct_count)
    for mask in (is_dissimilar, is_atypical & (cells.similarities < lower_limit)):
        if np.count_nonzero(mask & cells.is_distinct) >= min_count and not _can_be_new_type(rows, mask, cells, stage):
            return mask
    return np.zeros_like(is_dissimilar)


def _can_be_new_type(rows: Float32Array, mask: BoolArray, cells: CellMeasurements, stage: StageSummary) -> bool:
    """A new type has some of the stage's gene correlations, or it has little of the panel and a low depth."""
    depths = cells.detected_gene_counts
    max_low_depth = min(compute_quantile(depths[~mask], 0.2), _LOW_DEPTH_RATIO * compute_quantile(depths[~mask], 0.5))
    if compute_quantile(depths[mask], 0.5) < max_low_depth:
        return True
    retention = compare_correlations(ExpressionSample(rows[mask & cells.is_distinct]), stage).compute_retention()
    return not retention < thresholds.MIN_CORRELATION_RETENTION


def _compute_copied_fraction(rows: Float32Array, stage: StageSummary) -> float:
    entry_indices = np.flatnonzero(rows != 0)
    cell_indices, feature_indices = np.divmod(entry_indices, rows.shape[1])
    hashes = np.zeros(len(rows), np.uint64)
    np.add.at(hashes, cell_indices, hash_entries(feature_indices, rows.take(entry_indices)))
    is_in_stage = stage.cell_hashes.take(stage.cell_hashes.searchsorted(hashes), mode="clip") == hashes
    return float((is_in_stage & (hashes != 0)).mean())


def _compute_squared_z_scores(moments: GeneMoments, cell_count: int, stage: StageSummary) -> Float64Array:
    """Return one value for each gene that is common in the stage, or [inf] if there is none."""
    min_detection_rate = max(_MIN_COMPARED_DETECTION_RATE, thresholds.MIN_SIGNIFICANT_COUNT / cell_count)
    gene_mask = stage.detection_rates >= min_detection_rate
    sampling_variances = (moments.variances / cell_count + stage.gene_variances / stage.sampled_cell_count)[gene_mask]
    squared_differences = (moments.means - stage.gene_means)[gene_mask] ** 2
    squared_z_scores: Float64Array = squared_differences / np.maximum(sampling_variances, 1e-12)
    return squared_z_scores if gene_mask.any() else np.array([np.inf])
