"""The points that the advice of `--why` gains on real cells, compared with the points that its cause loses."""

from collections import defaultdict

import numpy as np

from tests.benchmarks.timing import print_row, print_table_header
from tests.detection_benchmark.datasets import make_pair_scorer
from vecheck.fixtures.defects import DEFECTS
from vecheck.fixtures.samples import average_neighbors, reconstruct_from_pca, split_later_stage

DEFECT_NAMES = ("genes scaled", "one type eightfold", "genes shuffled", "twice the size", "positions shuffled")
PREDICTION_FACTORIES = {
    "PCA decoder": lambda sample, rng: sample.replace_x(reconstruct_from_pca(sample.x)),
    "neighbour means": lambda sample, rng: sample.replace_x(average_neighbors(sample.x)),
    "second sample": lambda sample, rng: sample,
} | {name: DEFECTS[name][1] for name in DEFECT_NAMES}


def print_advice_table(pairs):
    results = defaultdict(list)
    for pair, replicate in map(split_later_stage, pairs.values()):
        scorer = make_pair_scorer(pair)
        for name, make_prediction in PREDICTION_FACTORIES.items():
            if sample := make_prediction(replicate, np.random.default_rng(0)):
                results[name].append(scorer.score(sample.to_anndata(), why=True).why)
    print_table_header("Advice", "Prediction", "First cause", "Its points", "Largest reachable points")
    for name, attributions in results.items():
        print_row(
            name,
            ", ".join(why[0].cause if why else "none" for why in attributions),
            ", ".join(f"{why[0].points if why else 0:.1f}" for why in attributions),
            ", ".join(f"{max((entry.reachable_points or 0 for entry in why), default=0):.1f}" for why in attributions),
        )
