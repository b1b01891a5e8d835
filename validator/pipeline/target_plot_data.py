"""The plot data that compares a scored prediction with the target.

The target is projected with the PCA of the reference. Validation has already projected each prediction with it, so the
figures add almost no time to a score.
"""

from collections import Counter

import numpy as np

from vecheck.arrays import find_nearest_centroids
from vecheck.profiling.comparison_plot_data import ComparisonSample, build_comparison_plot_data, build_sample_plot_data
from vecheck.profiling.profile import FileProfile
from vecheck.profiling.stage_comparison.summary import StageSummary
from vecheck.schemas import FileScore
from vecheck.scoring.dataset import CellDataset, compute_detection_rates, compute_pseudobulk, to_dense


def build_target_plot_data(target: CellDataset, reference_summary: StageSummary) -> ComparisonSample:
    """Summarize `target` in the principal components and the clusters of `reference_summary`."""
    pca_model = reference_summary.pca_model
    projections = pca_model.project_rows(to_dense(target.values[:, reference_summary.feature_indices]))
    cluster_indices = find_nearest_centroids(projections, pca_model.cluster_centers)
    cluster_fractions = np.bincount(cluster_indices, minlength=len(pca_model.cluster_centers)) / len(target)
    label_counts = Counter([] if target.labels is None else target.labels.tolist())
    return ComparisonSample(
        name="the target",
        gene_means=compute_pseudobulk(target),
        detection_rates=compute_detection_rates(target),
        label_fractions={label: count / len(target) for label, count in label_counts.items()},
        plot_data=build_sample_plot_data(len(target), projections[:, :2], cluster_fractions, target.coordinates),
    )


def add_target_comparison(
    file_score: FileScore, file_profile: FileProfile, target_plot_data: ComparisonSample | None
) -> FileScore:
    """Attach the comparison with the target to `file_score`, if the prediction was compared with the reference."""
    if target_plot_data is None or not file_profile.stages.comparisons:
        return file_score
    plot_data = build_comparison_plot_data(file_profile, file_profile.stages.comparisons[0], target_plot_data)
    return file_score.model_copy(update={"target_plot_data": plot_data})
