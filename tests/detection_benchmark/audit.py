"""The false alarms of an audit on simulated boards, and its resolution against independent predictions."""

from collections import Counter
from itertools import combinations

import numpy as np

import vecheck
from tests.benchmarks.timing import print_row, print_table_header
from vecheck.fixtures import Embryo
from vecheck.fixtures.samples import convert_to_sample, make_contract_for_sample

GENE_COUNT = 100
REPEAT_COUNT = 10
PREDICTION_COUNT = 12
BOARDS = {"T1": "T1:val", "T2": "T2:heart:val_extrap", "T3": "T3:gata4"}


def sample_stage(embryo, task, cell_count, progress, seed):
    """Sample cells that are `progress` of the way from the reference to the target."""
    if task == "T3":
        return embryo.sample(cell_count, knockout=progress, seed=seed)
    day_count = 2 if task == "T2" else 1  # in one day, the shape changes by less than the noise of d2_shape
    return embryo.sample(cell_count, 9.5 + day_count * progress, seed=seed)


def make_board(embryo, task, cell_count, seed):
    """Return a target, a reference and a contract with the metrics of `task`."""
    target, reference = (sample_stage(embryo, task, cell_count, progress, seed) for progress in (1, 0))
    return target, reference, make_contract_for_sample(convert_to_sample(target), BOARDS[task])


def print_false_alarm_table(tasks=BOARDS):
    print_table_header(f"Audits of {REPEAT_COUNT} samples of 600 cells", "Task", "With a finding", "Findings")
    for task in tasks:
        embryo = Embryo(GENE_COUNT, density=0.3)
        audits = [vecheck.audit_contract(*make_board(embryo, task, 600, seed)) for seed in range(REPEAT_COUNT)]
        causes = Counter(
            f"{finding.metric} ({finding.control or 'ladder'})" for audit in audits for finding in audit.findings
        )
        failed_count = sum(bool(audit.findings) for audit in audits)
        print_row(task, f"{failed_count} of {REPEAT_COUNT}", ", ".join(f"{cause} {n}" for cause, n in causes.items()))


def print_resolution_table(tasks=("T1",)):
    """Audit with one seed and a quarter of the cells, follow the advice, and score equal predictions under both."""
    title = f"The resolution, and the gaps between {PREDICTION_COUNT} samples of one model"
    print_table_header(title, "Task", "Options", "Predicted", "Resolution", "95% of the gaps", "Gaps within it")
    for task in tasks:
        embryo = Embryo(GENE_COUNT, density=0.3)
        board = make_board(embryo, task, 800, 0)
        predictions = [sample_stage(embryo, task, 800, 0.5, 1 + seed) for seed in range(PREDICTION_COUNT)]
        first_audit = vecheck.audit_contract(*board, seeds=1, subsample=0.25)
        audits = [first_audit]
        if advice := first_audit.recommended:
            audits.append(vecheck.audit_contract(*board, seeds=advice.seeds, subsample=advice.subsample))
        for audit in audits:
            scorer = vecheck.Scorer(*board, seeds=audit.seeds, subsample=audit.subsample)
            totals = [scorer.score(prediction).total for prediction in predictions]
            gaps = np.array([abs(first - second) for first, second in combinations(totals, 2)])
            print_row(
                task,
                f"seeds {audit.seeds}, subsample {audit.subsample}",
                "" if audit is first_audit else f"{advice.resolution:.2f}",
                f"{audit.resolution:.2f}",
                f"{np.quantile(gaps, 0.95):.2f}",
                f"{np.mean(gaps < audit.resolution):.0%}",
            )
