"""Comparison of a stream of predicted groups with the true ones. Each predicted group is reduced to scalars at once."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import BoolArray, Float64Array, IndexArray
from vecheck.challenges.arc.summaries import GroupSummary, Pseudobulk

_MIN_REACH_PURITY = 0.9
MIN_FOLD_CHANGE_GENE_COUNT = 10

type IndexedSummaries = Iterable[tuple[int, GroupSummary]]  # by perturbation index, in any order


def divide_or_nan(numerator: float | np.number, denominator: float | np.number) -> float:
    """Return the quotient, or NaN unless `denominator` is positive."""
    return float(numerator / denominator) if denominator > 0 else math.nan


class GeneAxis(NamedTuple):
    """What the metrics need to know of the gene names."""

    perturbed_genes: IndexArray  # the gene of each perturbation, or -1 if it names none
    name_ranks: IndexArray  # the alphabetical rank of each gene

    @classmethod
    def from_names(cls, gene_names: Sequence[str], perturbations: Sequence[str]) -> GeneAxis:
        """Locate each perturbation among `gene_names`."""
        gene_indices = {name: index for index, name in enumerate(gene_names)}
        perturbed_genes = np.array([gene_indices.get(name, -1) for name in perturbations])
        return cls(perturbed_genes, np.array(gene_names).argsort().argsort())

    def build_gene_mask(self, perturbation_indices: int | slice) -> BoolArray:
        """Return a mask that is False for the genes of the perturbations at `perturbation_indices`."""
        return np.isin(np.arange(len(self.name_ranks)), self.perturbed_genes[perturbation_indices], invert=True)


class CallComparison(NamedTuple):
    """The predicted against the true calls of one perturbation. A call is a significant gene."""

    true_count: int
    shared_count: int
    union_count: int
    directed_count: int  # the predicted calls whose true fold change has a sign
    correct_count: int  # those of them that have this sign
    pure_prefix_length: int
    fold_change_error: float


class GroupComparison(NamedTuple):
    """The input of the metrics. The two squares are means over the genes, less their sampling variance."""

    predicted_cell_count: int
    true_cell_count: int
    relative_match_rank: float  # from 0 for the nearest true effect to 1 for the farthest
    squared_error: float
    squared_effect: float
    calls: CallComparison


class TrueGroup(NamedTuple):
    """What the comparison needs of one perturbation of the target, apart from its profile."""

    cell_count: int
    variance: float
    squared_effect: float
    effect_norm: float  # over the genes that no perturbation names
    signs: NDArray[np.int8]  # of each gene's log fold change
    call_indices: IndexArray
    call_fold_changes: Float64Array

    def measure_fold_change_error(self, differences: Float64Array) -> float:
        """Return the size of `differences`, one for each call, relative to that of the true log fold changes."""
        if len(self.call_indices) < MIN_FOLD_CHANGE_GENE_COUNT:
            return math.nan
        return divide_or_nan(np.abs(differences).sum(), np.abs(self.call_fold_changes).sum())

    def compare_calls(self, predicted: GroupSummary, gene_mask: BoolArray, name_ranks: IndexArray) -> CallComparison:
        """Compare the test of `predicted` with the true one, on the genes in `gene_mask`."""
        predicted_calls = predicted.is_significant & gene_mask
        shared_count = int(predicted_calls[self.call_indices].sum())
        # The halves of a replicate have separate controls, so a gene can be tested on only one side.
        has_direction = (self.signs != 0) & ~np.isnan(predicted.p_values)
        is_correct = has_direction & (np.sign(predicted.log_fold_changes) == self.signs)
        ranked_genes = _sort_by_confidence(self.call_indices[has_direction[self.call_indices]], predicted, name_ranks)
        differences = predicted.log_fold_changes[self.call_indices] - self.call_fold_changes
        return CallComparison(
            true_count=len(self.call_indices),
            shared_count=shared_count,
            union_count=int(predicted_calls.sum()) + len(self.call_indices) - shared_count,
            directed_count=int((predicted_calls & has_direction).sum()),
            correct_count=int((predicted_calls & is_correct).sum()),
            pure_prefix_length=_find_longest_pure_prefix(is_correct[ranked_genes]),
            fold_change_error=self.measure_fold_change_error(differences),
        )


def _sort_by_confidence(gene_indices: IndexArray, predicted: GroupSummary, name_ranks: IndexArray) -> IndexArray:
    """Sort by p-value, then by descending absolute fold change, then by name."""
    magnitudes = np.abs(predicted.log_fold_changes[gene_indices])
    return gene_indices[np.lexsort((name_ranks[gene_indices], -magnitudes, predicted.p_values[gene_indices]))]


def _find_longest_pure_prefix(is_correct: BoolArray) -> int:
    lengths = np.arange(1, len(is_correct) + 1)
    return int(lengths[np.cumsum(is_correct) / lengths >= _MIN_REACH_PURITY].max(initial=0))


def _compute_gene_weight(gene_mask: BoolArray) -> float:
    return 1 / max(int(gene_mask.sum()), 1)


class _SpreadAccumulator:
    """The weighted sum of the squared deviations of effects from their weighted mean, by Welford's algorithm."""

    def __init__(self, gene_count: int) -> None:
        self.spread = 0.0
        self._weight_sums, self._means = np.zeros((2, gene_count))

    def add_effect(self, effect: Float64Array, weights: Float64Array) -> None:
        self._weight_sums += weights
        deviations = effect - self._means
        self._means += deviations * (weights / np.where(self._weight_sums > 0, self._weight_sums, 1))
        self.spread += float((weights * deviations) @ (effect - self._means))


class TrueContext:
    """The true effects and calls of one context, from `summaries` that were tested against `controls`.

    Attributes:
        groups: Each perturbation, by its index.
        mean_response: Each gene's mean count over all perturbations but its own.
    """

    def __init__(self, controls: Pseudobulk, summaries: IndexedSummaries, genes: GeneAxis) -> None:
        self._genes = genes
        self._control_profile = controls.profile
        self._is_unperturbed = genes.build_gene_mask(slice(None))
        self._effects = np.empty((len(genes.perturbed_genes), len(genes.name_ranks)))
        self.groups: dict[int, TrueGroup] = {}
        response_sums, response_counts = np.zeros((2, len(genes.name_ranks)))
        for index, summary in summaries:
            gene_mask = genes.build_gene_mask(index)
            self._effects[index] = summary.pseudobulk.profile - self._control_profile
            self.groups[index] = self._reduce_summary(summary, self._effects[index], gene_mask, controls.variance)
            response_sums += summary.pseudobulk.mean_counts * gene_mask
            response_counts += gene_mask
        self.mean_response: Float64Array = response_sums / np.maximum(response_counts, 1)
        self._effect_norms = np.array([self.groups[index].effect_norm or 1 for index in sorted(self.groups)])

    def _reduce_summary(
        self, summary: GroupSummary, effect: Float64Array, gene_mask: BoolArray, control_variance: float
    ) -> TrueGroup:
        squares = np.square(effect)
        squared_effect = float(squares[gene_mask].sum()) - summary.pseudobulk.variance - control_variance
        call_indices = np.flatnonzero(summary.is_significant & gene_mask)
        return TrueGroup(
            cell_count=summary.pseudobulk.cell_count,
            variance=summary.pseudobulk.variance,
            squared_effect=squared_effect * _compute_gene_weight(gene_mask),
            effect_norm=math.sqrt(squares[self._is_unperturbed].sum()),
            signs=np.sign(summary.log_fold_changes).astype(np.int8),
            call_indices=call_indices,
            call_fold_changes=summary.log_fold_changes[call_indices],
        )

    def compare_summaries(self, controls: Pseudobulk, summaries: IndexedSummaries) -> list[GroupComparison]:
        """Compare the predicted `summaries`, which were tested against `controls`, in the order of their indices.

        The predicted variance that is deducted from the error is capped twice, so that added noise earns nothing: per
        perturbation by the true variance, and in sum by the spread of the predicted profiles.
        """
        control_profile = controls.profile
        accumulator = _SpreadAccumulator(len(control_profile))
        comparisons, deductions = {}, {}
        for index, summary in summaries:
            true, gene_mask = self.groups[index], self._genes.build_gene_mask(index)
            weight = _compute_gene_weight(gene_mask)
            profile = summary.pseudobulk.profile
            errors = profile - self._control_profile - self._effects[index]
            accumulator.add_effect(profile - control_profile, weight * gene_mask)
            deductions[index] = min(summary.pseudobulk.variance, true.variance) * weight
            comparisons[index] = GroupComparison(
                predicted_cell_count=summary.pseudobulk.cell_count,
                true_cell_count=true.cell_count,
                relative_match_rank=self._rank_match(profile - control_profile, index),
                squared_error=(float(np.square(errors)[gene_mask].sum()) - true.variance) * weight,
                squared_effect=true.squared_effect,
                calls=true.compare_calls(summary, gene_mask, self._genes.name_ranks),
            )
        deduction_sum = math.fsum(deductions.values())
        factor = min(1, accumulator.spread / deduction_sum) if deduction_sum > 0 else 1
        return [
            comparison._replace(squared_error=comparison.squared_error - factor * deductions[index])
            for index, comparison in sorted(comparisons.items())
        ]

    def _rank_match(self, effect: Float64Array, index: int) -> float:
        """Return the relative midrank of the true effect `index`, among the cosine distances from `effect`."""
        effect = effect * self._is_unperturbed
        unit_effect = effect / (np.linalg.norm(effect) or 1)
        # A matrix product can round identical rows differently, which would break their tie.
        distances = (1 - np.vecdot(self._effects, unit_effect) / self._effect_norms).clip(0, 2)
        lower_count, tie_count = (distances < distances[index]).sum(), (distances == distances[index]).sum()
        return float(lower_count + (tie_count - 1) / 2) / max(len(distances) - 1, 1)
