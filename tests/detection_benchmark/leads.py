"""The false positive rate and the power of the significance test for a lead between two scores."""

from itertools import combinations, product

import numpy as np

from tests.benchmarks.timing import print_row, print_table_header
from tests.detection_benchmark.datasets import make_pair_scorer
from vecheck.fixtures.samples import split_later_stage
from vecheck.scoring.ranking import compute_lead

PREDICTION_COUNT = 10
CELL_COUNT = 2000
TRUE_LEAD_POINTS = 5
BASELINE_ERROR_STD = 0.2


def sample_predictions(replicate, error_std, seeds):
    """Simulate a model that resamples the later stage, with a fixed log-normal error per gene."""
    biased = replicate.replace_x(replicate.x * np.random.default_rng(0).lognormal(0, error_std, len(replicate.genes)))
    return [biased.take(np.random.default_rng(seed).choice(len(biased.x), CELL_COUNT)).to_anndata() for seed in seeds]


def find_error_std(lost_points, replicate, scorer):
    """Bisect for the `error_std` that scores `lost_points` below BASELINE_ERROR_STD."""

    def compute_mean_total(error_std):
        predictions = sample_predictions(replicate, error_std, range(100, 103))
        return np.mean([scorer.score(prediction).total for prediction in predictions])

    target_total = compute_mean_total(BASELINE_ERROR_STD) - lost_points
    low = BASELINE_ERROR_STD
    high = 1.0
    for _ in range(7):
        middle = (low + high) / 2
        low, high = (middle, high) if compute_mean_total(middle) > target_total else (low, middle)
    return high


def score_two_models(full_pair):
    pair, replicate = split_later_stage(full_pair)
    scorer = make_pair_scorer(pair)
    worse_error_std = find_error_std(TRUE_LEAD_POINTS, replicate, scorer)
    return [
        scorer.compare(sample_predictions(replicate, error_std, range(first_seed, first_seed + PREDICTION_COUNT))).files
        for error_std, first_seed in ((BASELINE_ERROR_STD, 0), (worse_error_std, PREDICTION_COUNT))
    ]


def print_lead_table(pairs):
    title = f"Pairs of draws of {CELL_COUNT:,} cells"
    print_table_header(title, "Data", "One model: told apart", "True lead", "Lead found")
    for name, pair in pairs.items():
        better, worse = score_two_models(pair)
        null_leads = [compute_lead(*scores) for model in (better, worse) for scores in combinations(model, 2)]
        true_leads = [compute_lead(*scores) for scores in product(better, worse)]
        print_row(
            name,
            f"{sum(lead.low > 0 or lead.high < 0 for lead in null_leads)} of {len(null_leads)}",
            f"{np.mean([lead.difference for lead in true_leads]):.1f}",
            f"{sum(lead.low > 0 for lead in true_leads)} of {len(true_leads)}",
        )
