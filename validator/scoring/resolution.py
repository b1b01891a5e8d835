"""The resolution of a board: the gap in points that two equally good predictions exceed in 5% of cases.

It has the two components of the interval of a lead (`scoring.ranking`): the sampling of a prediction's cells, and the
sampling of the target and the reference, whose variance falls with the number of seeds.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vecheck.schemas import FileScore
from vecheck.scoring.controls import shift_gene_means
from vecheck.scoring.dataset import CellDataset, compute_pseudobulk
from vecheck.scoring.point_matching import match_tissues

PROBE_COUNT = 4
_NORMAL_QUANTILE = statistics.NormalDist().inv_cdf(0.975)


class NoiseComponents(NamedTuple):
    """The variances, in squared points, of one prediction's score under one seed."""

    cell_variance: float
    seed_variance: float

    def compute_deviation(self, seed_count: int) -> float:
        """Return the standard deviation of a mean over `seed_count` seeds."""
        return math.sqrt(self.cell_variance + self.seed_variance / seed_count)

    def compute_resolution(self, seed_count: int) -> float:
        """Return the half-width of the 95% interval of the difference between two predictions."""
        return _NORMAL_QUANTILE * math.sqrt(2) * self.compute_deviation(seed_count)


def build_probe(reference: CellDataset, target: CellDataset, probe_index: int) -> CellDataset:
    """Build a prediction of medium quality that has no cell of `target`, so that every seed can score it.

    A random half of the genes have the target's means, and the shape is halfway to the target's.
    """
    rng = np.random.default_rng([probe_index, 3])
    shifts = compute_pseudobulk(target).astype(np.float64) - compute_pseudobulk(reference)
    probe = shift_gene_means(reference, shifts * (rng.permutation(len(shifts)) % 2 == 0), probe_index)
    if reference.coordinates is None or target.coordinates is None:
        return probe
    target_rows = np.resize(rng.permutation(len(target)), len(reference))
    interpolation = match_tissues(reference.coordinates, target.coordinates[target_rows])
    return replace(probe, coordinates=interpolation.compute_coordinates(0.5))


def estimate_noise_components(probe_scores: Sequence[FileScore], metric_name: str | None = None) -> NoiseComponents:
    """Estimate the noise of the total, or of the points of `metric_name`, from the scores of the probes."""
    noises = [score.noise for score in probe_scores if score.noise]
    deviations = np.array([noise.metrics[metric_name] if metric_name else noise.total for noise in noises])
    points = np.array([score.seed_points[metric_name] if metric_name else score.seed_totals for score in probe_scores])
    # What a seed adds to all predictions alike cancels in a gap, so only the residuals of a two-way model count.
    residuals = points - points.mean(axis=0) - points.mean(axis=1, keepdims=True) + points.mean()
    degrees_of_freedom = max(1, (points.shape[0] - 1) * (points.shape[1] - 1))
    return NoiseComponents(float(np.square(deviations).mean()), float(np.square(residuals).sum()) / degrees_of_freedom)
