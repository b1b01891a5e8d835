"""The summary of a released stage: everything that a comparison needs, in under a megabyte."""

from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import Float32Array, Float64Array, IndexArray, fit_k_means, sample_stratified_rows
from vecheck.profiling.cell_stats import compute_heterogeneity
from vecheck.profiling.correlations import ExpressionSample
from vecheck.profiling.gene_stats import GeneMoments
from vecheck.profiling.matrix_scan import HashArray
from vecheck.profiling.obs_stats import ValueCounts
from vecheck.profiling.stage_comparison.cell_model import CellMeasurements, CellModel, fit_cell_model, measure_cells
from vecheck.profiling.stage_comparison.gene_model import (
    GeneMeasurements,
    GeneModel,
    fit_gene_model,
    measure_gene_dependence,
)
from vecheck.profiling.stage_comparison.geometry import GeometryStats, compute_morans_i, measure_geometry
from vecheck.profiling.stage_comparison.panel_reader import PanelReader
from vecheck.profiling.stage_comparison.row_order import compute_serial_correlation
from vecheck.profiling.stage_comparison.sample_stats import (
    SampleSizeCurve,
    SampleStats,
    StagePcaModel,
    compute_sample_stats,
)

COMPARISON_SAMPLE_SIZE = 1000  # for both the stage and the prediction, because some statistics depend on it
_FIT_SAMPLE_SIZE = 2000
_VARIABLE_GENE_COUNT = 500
_BACKGROUND_GENE_COUNT = 200
_MIN_BACKGROUND_DETECTION_RATE = 0.03
_COMPONENT_COUNT = 10
_MAX_CLUSTERS = 12
_CELLS_PER_CLUSTER = 25
_MAX_DISPLAYED_CELLS = 600
_MAX_LABELS = 200
_MAX_LABEL_LENGTH = 200


@dataclass(frozen=True)
class StageSummary:
    """Statistics of one released stage. The gene arrays cover the panel, over `sampled_cell_count` cells."""

    name: str = field(compare=False)
    sampled_cell_count: int
    gene_means: Float32Array
    gene_variances: Float32Array
    detection_rates: Float32Array
    feature_indices: IndexArray  # the most variable genes, and a sample of the others
    pca_model: StagePcaModel
    sample_stats: SampleStats
    cell_model: CellModel
    cell_measurements: CellMeasurements
    gene_model: GeneModel
    gene_measurements: GeneMeasurements
    gene_connectivities: Float64Array
    serial_correlation: float  # see `compute_serial_correlation`
    geometry: GeometryStats | None  # None without usable coordinates
    spatial_autocorrelation: SampleSizeCurve | None  # Moran's I
    heterogeneity: SampleSizeCurve
    label_names: NDArray[np.str_]  # the most frequent labels; empty if the stage has none
    label_fractions: Float64Array
    cell_hashes: HashArray  # of every cell, over the features; sorted
    projections: Float32Array  # the displayed cells on the first two principal components
    coordinates: Float32Array  # of the displayed cells; empty if the stage has none


def build_stage_summary(
    reader: PanelReader, coordinates: Float32Array | None, label_counts: ValueCounts | None, stage_name: str
) -> StageSummary:
    """Summarize a stage in two passes: one selects the features, and one reads and hashes them."""
    cell_indices, moments, _, detected_gene_counts = reader.sample_cells(_FIT_SAMPLE_SIZE, np.empty(0, np.intp))
    feature_indices = _select_features(moments)
    rows, hashes = reader.read_rows_and_hashes(feature_indices, cell_indices)
    pca_model = _fit_pca_model(rows)
    compared_rows = np.linspace(0, len(rows) - 1, min(len(rows), COMPARISON_SAMPLE_SIZE)).astype(np.intp)
    displayed_rows = compared_rows[:: 1 + len(compared_rows) // _MAX_DISPLAYED_CELLS]
    projections = pca_model.project_rows(rows)
    all_cells, compared_cells = ExpressionSample(rows), ExpressionSample(rows[compared_rows])
    cell_model = fit_cell_model(compared_cells.rows, projections[compared_rows])
    cell_measurements = measure_cells(compared_cells, detected_gene_counts[compared_rows], cell_model)
    gene_model, gene_measurements = fit_gene_model(all_cells)
    geometry = measure_geometry(coordinates)
    distinct_rows = compared_rows[cell_measurements.is_distinct]
    distinct_cells = compared_cells.select_cells(cell_measurements.is_distinct)
    variable_rows = distinct_cells.rows[:, feature_indices.searchsorted(select_variable_genes(moments))]
    variances = moments.variances.astype(np.float32)
    autocorrelation = None
    if geometry and coordinates is not None:
        autocorrelation = _fit_autocorrelation(projections[distinct_rows], coordinates[cell_indices[distinct_rows]])
    top_label_counts = dict(islice(label_counts.counts.items(), _MAX_LABELS)) if label_counts else {}
    return StageSummary(
        name=stage_name,
        sampled_cell_count=len(cell_indices),
        # float32 drops the last digits of the sums, which depend on the thread count.
        gene_means=moments.means.astype(np.float32),
        gene_variances=variances,
        detection_rates=moments.detection_rates.astype(np.float32),
        feature_indices=feature_indices,
        pca_model=pca_model,
        sample_stats=compute_sample_stats(compared_cells, projections[compared_rows], pca_model),
        cell_model=cell_model,
        cell_measurements=cell_measurements,
        gene_model=gene_model,
        gene_measurements=gene_measurements,
        gene_connectivities=measure_gene_dependence(all_cells, gene_model, variances[feature_indices]).connectivities,
        serial_correlation=compute_serial_correlation(
            distinct_cells, projections[distinct_rows], detected_gene_counts[distinct_rows]
        ),
        geometry=geometry,
        spatial_autocorrelation=autocorrelation,
        heterogeneity=SampleSizeCurve.fit(
            lambda subset: compute_heterogeneity(variable_rows[subset]), len(variable_rows)
        ),
        label_names=np.array([label[:_MAX_LABEL_LENGTH] for label in top_label_counts], np.str_),
        label_fractions=np.array(list(top_label_counts.values())) / reader.cell_count,
        cell_hashes=np.sort(hashes),
        projections=projections[displayed_rows, :2],
        coordinates=np.empty((0, 3), np.float32) if coordinates is None else coordinates[cell_indices[displayed_rows]],
    )


def select_variable_genes(moments: GeneMoments) -> IndexArray:
    """Return the sorted indices of the genes with the highest variance."""
    return np.sort(np.argsort(-moments.variances.astype(np.float32), kind="stable")[:_VARIABLE_GENE_COUNT])


def _select_features(moments: GeneMoments) -> IndexArray:
    """Return the sorted indices of the most variable genes, and of other detected genes from the entire panel."""
    variable_genes = select_variable_genes(moments)
    is_candidate = moments.detection_rates >= _MIN_BACKGROUND_DETECTION_RATE
    is_candidate[variable_genes] = False
    candidates = np.flatnonzero(is_candidate)
    background_genes = candidates[sample_stratified_rows(len(candidates), _BACKGROUND_GENE_COUNT)]
    return np.sort(np.concatenate([variable_genes, background_genes]))


def _fit_autocorrelation(projections: Float32Array, coordinates: Float32Array) -> SampleSizeCurve:
    return SampleSizeCurve.fit(lambda rows: compute_morans_i(projections[rows], coordinates[rows]), len(projections))


def _fit_pca_model(rows: Float32Array) -> StagePcaModel:
    mean = rows.mean(axis=0)
    centered = rows - mean
    scatter_matrix: Float64Array = (centered.T @ centered).astype(np.float64)
    del centered  # the eigendecomposition sets the peak memory of a check
    eigenvectors: Float64Array = np.linalg.eigh(scatter_matrix).eigenvectors
    components = eigenvectors[:, : -_COMPONENT_COUNT - 1 : -1].astype(np.float32, order="C")
    cluster_count = min(_MAX_CLUSTERS, 1 + len(rows) // _CELLS_PER_CLUSTER)
    return StagePcaModel(mean, components, fit_k_means(rows @ components - mean @ components, cluster_count))
