"""Coverage of the rank intervals, in seeded simulations of seasons whose true ranks are known."""

import numpy as np
import pytest
from scipy import stats

from vecheck.schemas.scores import SamplingNoise
from vecheck.scoring.rank_intervals import ScoreSample, compute_rank_intervals, resample_best_total

TEAM_COUNT = 10
SEASON_COUNT = 100


def compute_intervals(samples_by_team):
    totals = [max(sample.total for sample in samples) for samples in samples_by_team]
    return compute_rank_intervals(totals, [resample_best_total(samples) for samples in samples_by_team])


def simulate_upload(rng, true_total, seed_effects, season_key):
    """Add a shared effect per seed, and errors with a standard deviation of 1 point per seed and per upload."""
    seed_totals = true_total + rng.normal() + seed_effects + rng.normal(size=len(seed_effects))
    noise = SamplingNoise(draws=8, total=rng.normal(size=8).std(ddof=1), metrics={})
    return ScoreSample(seed_totals.mean(), seed_totals, season_key, noise, str(rng.random()))


def simulate_coverage(gap, seed_count, max_upload_count):
    """Return each team's coverage, and the mean number of ranks in an interval. Worse teams have more uploads."""
    rng = np.random.default_rng(0)
    true_ranks = np.arange(1, TEAM_COUNT + 1)
    upload_counts = np.linspace(1, max_upload_count, TEAM_COUNT).round().astype(int)
    seasons = []
    for season_index in range(SEASON_COUNT):
        seed_effects = rng.normal(scale=3, size=seed_count)
        samples_by_team = [
            [simulate_upload(rng, 80 - gap * rank, seed_effects, str(season_index)) for _ in range(upload_count)]
            for rank, upload_count in zip(true_ranks, upload_counts, strict=True)
        ]
        seasons.append(compute_intervals(samples_by_team))
    low, high, _ = np.moveaxis(seasons, 2, 0)
    return ((low <= true_ranks) & (true_ranks <= high)).mean(axis=0), (high - low + 1).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gap", "seed_count", "max_upload_count", "max_width"),
    [(0.01, 5, 1, 10), (2, 5, 1, 7), (2, 3, 1, 8), (0.01, 5, 4, 10), (8, 5, 1, 2)],
)
def test_compute_rank_intervals_covers_true_rank(gap, seed_count, max_upload_count, max_width):
    coverage, mean_width = simulate_coverage(gap, seed_count, max_upload_count)
    print(f"coverage {coverage.mean():.3f}, lowest {coverage.min():.2f}, mean width {mean_width:.1f}")
    assert coverage.min() >= 0.95
    assert mean_width <= max_width


@pytest.mark.parametrize("lead", [0.3, 0.8, 2])
def test_compute_rank_intervals_matches_paired_t_test(lead):
    worse = np.array([50, 60, 40, 55, 45])
    better = worse + lead + np.array([1, -1, 0.5, -0.5, 0])
    interval = compute_intervals([[ScoreSample(totals.mean(), totals, "", None, "")] for totals in (better, worse)])[0]
    p_value = stats.ttest_rel(better, worse).pvalue
    assert interval.first_probability == pytest.approx(1 - p_value / 2, abs=0.02)
    assert (interval.rank_low, interval.rank_high) == (1, 1 if p_value < 0.05 else 2)
