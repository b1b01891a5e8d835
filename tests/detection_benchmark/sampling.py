"""The total of an unchanged reference, and the effect of a prediction's row order, under each `subsample`."""

import math
from itertools import combinations, permutations

import numpy as np

import vecheck
from tests.benchmarks.timing import print_row, print_table_header
from tests.detection_benchmark.datasets import load_seqfish_embryos
from vecheck.fixtures import Embryo
from vecheck.fixtures.samples import make_contract_for_sample
from vecheck.scoring.ranking import compute_lead

SUBSAMPLES = ("auto", 0.1)
ROW_ORDER_COUNT = 8


def iter_stage_cases():
    """Yield a name, a target, a reference, a prediction and a contract."""
    embryos = load_seqfish_embryos()
    for indices in permutations(range(3)):
        stages = [embryos[index].to_anndata() for index in indices]
        yield f"seqFISH, embryo {indices[1] + 1} to {indices[0] + 1}", *stages, make_contract_for_sample(embryos[0])
    board = "T2:heart:val_extrap"
    embryo = Embryo.for_board(board)
    for cell_count in (5000, 20_000):
        stages = embryo.sample(cell_count, 10.5), embryo.sample(cell_count, 9.5), embryo.sample(3000, 10.0)
        yield f"simulated, {cell_count:,} cells", *stages, board


def print_sampling_tables():
    title = f"The unchanged reference, and {ROW_ORDER_COUNT} row orders of a prediction"
    print_table_header(title, "Data", "subsample", "Unchanged", "Span of the totals", "Orders told apart", "Left out")
    for name, target, reference, prediction, contract in iter_stage_cases():
        rng = np.random.default_rng(0)
        row_orders = [prediction[rng.permutation(len(prediction))].copy() for _ in range(ROW_ORDER_COUNT)]
        for subsample in SUBSAMPLES:
            scorer = vecheck.Scorer(target, reference, contract, subsample=subsample)
            files = list(map(scorer.score, row_orders))
            has_spread = len({file.total for file in files}) > 1  # `compare` is nine times as expensive
            leads = (
                [compute_lead(*pair) for pair in combinations(scorer.compare(row_orders).files, 2)]
                if has_spread
                else []
            )
            print_row(
                name,
                str(subsample),
                f"{scorer.unchanged:.1f}",
                f"{np.ptp([file.total for file in files]):.2f}",
                f"{sum(lead.low > 0 or lead.high < 0 for lead in leads)} of {math.comb(ROW_ORDER_COUNT, 2)}",
                " ".join(files[0].unusable_anchors),
            )
