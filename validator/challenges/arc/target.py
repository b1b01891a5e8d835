"""One context of a target, prepared once, and the passes over cells that compare a prediction with it."""

import statistics
import threading
from collections.abc import Sequence
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float64Array, IndexArray
from vecheck.challenges.arc import anchors
from vecheck.challenges.arc.comparison import GeneAxis, IndexedSummaries, TrueContext
from vecheck.challenges.arc.metrics import (
    FOLD_CHANGE_ERROR,
    METRIC_NAMES,
    MetricColumns,
    aggregate_group_metrics,
    average_defined_values,
    compute_group_metrics,
)
from vecheck.challenges.arc.screen import CONTROL_LABEL, MAX_BATCH_GROUPS, RowsByLabel, Screen
from vecheck.challenges.arc.summaries import Controls, CountMatrix, GroupSummary, Pseudobulk
from vecheck.schemas import AnchorError
from vecheck.schemas.text import format_examples, quote_value
from vecheck.threads import PROGRESS_LISTENER, map_in_parallel

# The passes over a context's cells with `include_scales`: two halves per split, the target and the baseline.
SCALED_PASS_COUNT = 2 * anchors.SPLIT_COUNT + 2


class GroupProgress:
    """Counts summarized groups on any thread, and reports the count to the caller's `PROGRESS_LISTENER`."""

    def __init__(self, group_count: int) -> None:
        self._listener = PROGRESS_LISTENER.get()
        self._lock = threading.Lock()
        self._group_count = group_count
        self._completed_count = 0

    def summarize_group(self, controls: Controls, counts: CountMatrix) -> GroupSummary:
        """Return `controls.summarize_group(counts)`, and count the group."""
        summary = controls.summarize_group(counts)
        with self._lock:
            self._completed_count += 1
            if self._listener:
                self._listener(self._completed_count, self._group_count)
        return summary


class ContextResult(NamedTuple):
    """The metrics of a prediction in one context, in the order of `perturbations`, and the context's scales."""

    context: str
    perturbations: list[str]
    cell_counts: list[tuple[int, int]]  # predicted and true
    metric_columns: MetricColumns
    scales: dict[str, anchors.MetricScale]


class ContextTarget:
    """All that depends only on one context of the target. It is read-only and has no open file.

    Attributes:
        perturbations: The sorted labels, without the controls.
        scales: The scale of each metric by name. It is empty without `include_scales`.

    Raises:
        AnchorError: With `include_scales`, a metric has no usable scale.
    """

    def __init__(self, screen: Screen, context: str, progress: GroupProgress, *, include_scales: bool) -> None:
        self.context = context
        rows_by_label = screen.groups[context]
        self.perturbations = sorted(rows_by_label.keys() - {CONTROL_LABEL})
        self._genes = GeneAxis.from_names(screen.gene_names, self.perturbations)
        if include_scales:
            self._require_splittable_groups(rows_by_label)
        self._controls = Controls(screen.read_rows(rows_by_label[CONTROL_LABEL]))
        summaries = self._summarize_rows(screen, rows_by_label, self._controls, progress)
        self._truth = TrueContext(self._controls.pseudobulk, summaries, self._genes)
        self.scales = self._compute_scales(screen, progress) if include_scales else {}

    def compare_prediction(self, prediction: Screen, progress: GroupProgress) -> ContextResult:
        """Return the metrics of each of `perturbations`, all of which `prediction` must have in this context."""
        summaries = self._summarize_rows(prediction, prediction.groups[self.context], self._controls, progress)
        comparisons = self._truth.compare_summaries(self._controls.pseudobulk, summaries)
        cell_counts = [(comparison.predicted_cell_count, comparison.true_cell_count) for comparison in comparisons]
        metric_columns = compute_group_metrics(comparisons)
        return ContextResult(self.context, self.perturbations, cell_counts, metric_columns, self.scales)

    def _summarize_rows(
        self, screen: Screen, rows_by_label: RowsByLabel, controls: Controls, progress: GroupProgress
    ) -> IndexedSummaries:
        row_groups = [rows_by_label[label] for label in self.perturbations]
        yield from screen.map_groups(lambda counts: progress.summarize_group(controls, counts), row_groups)

    def _require_splittable_groups(self, rows_by_label: RowsByLabel) -> None:
        if labels := [label for label, rows in rows_by_label.items() if len(rows) < 2]:
            examples = format_examples(map(quote_value, labels), len(labels))
            raise self._make_anchor_error(f"the replicate needs 2 cells of each group, but there is 1 of {examples}")

    def _make_anchor_error(self, reason: str) -> AnchorError:
        return AnchorError(
            f"Context {quote_value(self.context)} of the target gives no total: {reason}. "
            "Use a target with more cells or stronger perturbations, or use `vecheck metrics` for the raw values."
        )

    def _compute_scales(self, screen: Screen, progress: GroupProgress) -> dict[str, anchors.MetricScale]:
        baseline = self._evaluate_baseline(screen, progress)
        splits = anchors.sample_split_halves(screen.groups[self.context])
        replicates = [self._evaluate_split(screen, halves, progress) for halves in splits]
        scales = [
            anchors.MetricScale(name, baseline[name], statistics.fmean(values[name] for values in replicates))
            for name in METRIC_NAMES
        ]
        if reasons := [scale.unusable_reason for scale in scales if scale.unusable_reason]:
            raise self._make_anchor_error("; ".join(reasons))
        return {scale.name: scale for scale in scales}

    def _evaluate_baseline(self, screen: Screen, progress: GroupProgress) -> dict[str, float]:
        """Score control cells that are resampled for each perturbation and scaled to the mean response."""
        control_counts = screen.read_rows(screen.groups[self.context][CONTROL_LABEL])
        controls = self._controls.pseudobulk
        gene_scales = anchors.compute_baseline_scales(self._truth, controls)

        def summarize_sample(rows: IndexArray) -> GroupSummary:
            return progress.summarize_group(self._controls, (control_counts[rows] * gene_scales).astype(np.float32))

        batches = batched(anchors.sample_baseline_rows(self._truth, controls), MAX_BATCH_GROUPS, strict=False)
        summaries = chain.from_iterable(map_in_parallel(summarize_sample, batch) for batch in batches)
        return aggregate_group_metrics(
            compute_group_metrics(self._truth.compare_summaries(controls, enumerate(summaries)))
        )

    def _evaluate_split(
        self, screen: Screen, halves: Sequence[RowsByLabel], progress: GroupProgress
    ) -> dict[str, float]:
        """Score the second half against the first. Each half is tested against its own controls."""
        # The fold changes are compared on the calls of the complete target, as those of a prediction are.
        fold_changes: dict[int, list[Float64Array]] = {index: [] for index in sorted(self._truth.groups)}

        def record_fold_changes(summaries: IndexedSummaries) -> IndexedSummaries:
            for index, summary in summaries:
                fold_changes[index].append(summary.log_fold_changes[self._truth.groups[index].call_indices])
                yield index, summary

        def summarize_half(rows: RowsByLabel) -> tuple[Pseudobulk, IndexedSummaries]:
            controls = Controls(screen.read_rows(rows[CONTROL_LABEL]))
            return controls.pseudobulk, record_fold_changes(self._summarize_rows(screen, rows, controls, progress))

        first_half = TrueContext(*summarize_half(halves[0]), self._genes)
        comparisons = first_half.compare_summaries(*summarize_half(halves[1]))
        errors = [
            self._truth.groups[index].measure_fold_change_error(first - second)
            for index, (first, second) in fold_changes.items()
        ]
        values = aggregate_group_metrics(compute_group_metrics(comparisons))
        return values | {FOLD_CHANGE_ERROR: average_defined_values(np.array(errors))}
