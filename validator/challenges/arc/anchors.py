"""The scale of the total: 0 at a baseline that ignores the perturbation, and 1 at a replicate of the experiment.

The random samples are those of cell-eval2 with its default seeds, so the totals agree beyond sampling noise.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float64Array, IndexArray
from vecheck.challenges.arc.comparison import TrueContext
from vecheck.challenges.arc.metrics import EXPRESSION_ERROR, FOLD_CHANGE_ERROR, UNDEFINED_REASONS
from vecheck.challenges.arc.screen import RowsByLabel
from vecheck.challenges.arc.summaries import Pseudobulk
from vecheck.schemas.scoring import MetricDirection

SPLIT_COUNT = 5
_SKILL_BOUNDS = {EXPRESSION_ERROR: (0.0, 1.0), FOLD_CHANGE_ERROR: (-6.0, math.inf)}


class MetricScale(NamedTuple):
    """The raw values of the metric `name` at which its skill is 0 and 1."""

    name: str
    baseline: float
    replicate: float

    @property
    def better(self) -> MetricDirection:
        """The direction in which the metric improves."""
        return "lower" if self.name in (EXPRESSION_ERROR, FOLD_CHANGE_ERROR) else "higher"

    @property
    def unusable_reason(self) -> str | None:
        """Why the metric has no scale, or None if it has one."""
        if math.isnan(self.baseline) or math.isnan(self.replicate):
            return f"{self.name} is undefined on all or half of the cells, because {UNDEFINED_REASONS[self.name]}"
        if self.better == "lower" and self.baseline <= 0:
            return f"the baseline's {self.name} ({self.baseline:.4g}) is already 0 or less"
        if (self.replicate - self.baseline) * (1 if self.better == "higher" else -1) <= 0:
            values = f"{self.replicate:.4g} against {self.baseline:.4g}"
            return f"the replicate is no better than the baseline on {self.name} ({values})"
        return None

    def compute_skill(self, value: float) -> float:
        """Scale the raw `value`. Only the two errors are clamped."""
        minimum, maximum = _SKILL_BOUNDS.get(self.name, (-math.inf, math.inf))
        return min(max((value - self.baseline) / (self.replicate - self.baseline), minimum), maximum)


def compute_baseline_scales(target: TrueContext, controls: Pseudobulk) -> Float64Array:
    """Return each gene's mean response, divided by its mean in the controls."""
    scales: Float64Array = target.mean_response / np.where(controls.mean_counts > 0, controls.mean_counts, np.inf)
    return scales


def sample_baseline_rows(target: TrueContext, controls: Pseudobulk) -> Iterator[IndexArray]:
    """Sample indices into the control cells with replacement, as many for each perturbation as it has true cells."""
    rng = np.random.default_rng(0)
    return (rng.integers(0, controls.cell_count, target.groups[index].cell_count) for index in sorted(target.groups))


def sample_split_halves(rows_by_label: RowsByLabel) -> list[Sequence[RowsByLabel]]:
    """Split every group, including the controls, into two disjoint halves of equal size, `SPLIT_COUNT` times."""
    splits: list[Sequence[RowsByLabel]] = []
    for seed in np.random.SeedSequence(0).generate_state(SPLIT_COUNT).tolist():
        rng = np.random.default_rng(seed)
        halves = {
            label: rng.permutation(rows)[: len(rows) // 2 * 2].reshape(2, -1) for label, rows in rows_by_label.items()
        }
        splits.append([{label: rows[half] for label, rows in halves.items()} for half in range(2)])
    return splits
