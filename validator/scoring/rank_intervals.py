"""Rank intervals and first-place probabilities, from a bootstrap of stored scores.

The plain bootstrap of challengeR undercovers here for two reasons, and each has a standard correction:

- There are few seeds. Their residuals get Gaussian multipliers and a chi-square scale, so that the difference between
  two uploads has the distribution of a paired t-test.
- Percentiles of resampled ranks miss the true rank among near ties. An interval is instead derived from simultaneous
  intervals for the team's differences from all other teams (the marginal confidence set of Mogstad et al., 2024).
"""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float64Array
from vecheck.schemas.scores import SamplingNoise

RESAMPLE_COUNT = 2000
_CONFIDENCE_LEVEL = 0.95
TOTAL_DECIMALS = 9  # totals that differ only by rounding error are tied


class ScoreSample(NamedTuple):
    """The total of one upload, and the measurements of its variance.

    Attributes:
        total: The observed total.
        unit_totals: The total for each seed, or for each group. Fewer than 2 contribute no variance.
        unit_key: Samples with the same key and number of units are paired by unit.
        noise: The sampling noise of the upload's cells, if it was measured.
        content_key: Samples with the same key have the same cells, and so the same noise.
    """

    total: float
    unit_totals: Sequence[float]
    unit_key: str
    noise: SamplingNoise | None
    content_key: str


class RankInterval(NamedTuple):
    """The best and the worst rank of a 95% interval, and the fraction of resamples in which the team is first."""

    rank_low: int
    rank_high: int
    first_probability: float


def _create_generator(key: str) -> np.random.Generator:
    """Seed a generator with `key`, so that results do not depend on the order of uploads or directories."""
    return np.random.default_rng(zlib.crc32(key.encode(errors="backslashreplace")))


@lru_cache(maxsize=8)
def _sample_unit_weights(unit_key: str, unit_count: int) -> Float64Array:
    """Return the multipliers of the residuals, resamples × units."""
    rng = _create_generator(f"{unit_count} {unit_key}")
    scales = np.sqrt(unit_count * rng.chisquare(unit_count - 1, (RESAMPLE_COUNT, 1)))
    weights: Float64Array = rng.standard_normal((RESAMPLE_COUNT, unit_count)) / scales
    return weights


def _resample_total(sample: ScoreSample) -> Float64Array:
    totals = np.full(RESAMPLE_COUNT, sample.total, dtype=np.float64)
    if len(sample.unit_totals) > 1:
        residuals = np.asarray(sample.unit_totals) - np.mean(sample.unit_totals)
        totals += _sample_unit_weights(sample.unit_key, len(residuals)) @ residuals
    if sample.noise:
        rng = _create_generator(sample.content_key)
        totals += sample.noise.total * rng.standard_t(sample.noise.draws - 1, RESAMPLE_COUNT)
    return totals


def resample_best_total(samples: Sequence[ScoreSample]) -> Float64Array:
    """Return the highest total among `samples` in each resample, which repeats the selection of the best upload."""
    best_totals: Float64Array = np.max([_resample_total(sample) for sample in samples], axis=0)
    return best_totals


def compute_rank_intervals(totals: Sequence[float], resampled_totals: Sequence[Float64Array]) -> list[RankInterval]:
    """Return the interval of each team, given its observed total and its total in each resample."""
    observed = np.round(totals, TOTAL_DECIMALS)
    resampled = np.round(resampled_totals, TOTAL_DECIMALS)
    is_first = resampled == resampled.max(axis=0)
    first_probabilities = (is_first / is_first.sum(axis=0)).mean(axis=1)
    errors = resampled - observed[:, None]
    intervals = []
    for index, probability in enumerate(first_probabilities):
        margins = _compute_simultaneous_margins(np.abs(errors - errors[index]))
        leads = observed - observed[index]
        rank_low = 1 + int(np.count_nonzero(leads > margins))
        rank_high = len(observed) - int(np.count_nonzero(-leads > margins))
        intervals.append(RankInterval(rank_low, rank_high, float(probability)))
    return intervals


def _compute_simultaneous_margins(absolute_errors: Float64Array) -> Float64Array:
    """Return a margin per row of teams × resamples, such that 95% of the resamples exceed none of them."""
    scales = np.maximum(absolute_errors.mean(axis=1), 10.0**-TOTAL_DECIMALS)
    margins: Float64Array = scales * np.quantile((absolute_errors / scales[:, None]).max(axis=0), _CONFIDENCE_LEVEL)
    return margins
