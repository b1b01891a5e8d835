"""Mann-Whitney statistics of many groups against one set of control cells, which is sorted only once.

A sort key packs a gene's index within its block (8 bits) and a float64 value (56 bits). The value is log1p of CPM,
so its exponent needs only 4 bits and no bit of the mantissa is lost. Ties are therefore exactly cell-eval2's.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import BoolArray, Float64Array, IndexArray, find_run_boundaries

_VALUE_BITS = 56
GENES_PER_BLOCK = 1 << (64 - _VALUE_BITS)
_MIN_VALUE = np.float64(2.0**-12)  # the 16 exponents cover [2 ** -12, 16), and log1p(1,000,000) is 13.8
_GENE_PREFIXES = np.arange(GENES_PER_BLOCK, dtype=np.uint64) << _VALUE_BITS
_GENES_PER_SEGMENT = 16  # fewer genes make a sort and a search cheaper per key, but need more calls

type _SortKeyArray = NDArray[np.uint64]


class SortedKeys(NamedTuple):
    """The sorted keys of a block's non-zero values. Gene `i` has `keys[boundaries[i]:boundaries[i + 1]]`."""

    keys: _SortKeyArray
    boundaries: IndexArray
    zero_counts: IndexArray

    def list_segments(self) -> list[slice]:
        """Return the range of `keys` of each `_GENES_PER_SEGMENT` consecutive genes."""
        offsets = [*self.boundaries[:-1:_GENES_PER_SEGMENT].tolist(), len(self.keys)]
        return [slice(start, stop) for start, stop in pairwise(offsets)]


def _encode_values(cpm: Float64Array) -> _SortKeyArray:
    values = np.maximum(np.log1p(cpm), _MIN_VALUE)
    keys: _SortKeyArray = values.view(np.uint64) - _MIN_VALUE.view(np.uint64)
    return keys


class KeyEncoder:
    """Converts the counts of one group of cells to sort keys. A count over its cell's size factor is its CPM.

    log1p costs more than the sort, so the keys of the whole counts below `table_size` are computed once for each cell.
    """

    def __init__(self, size_factors: Float64Array, table_size: int) -> None:
        self._size_factors = size_factors
        self._table = _encode_values(np.arange(table_size)[:, None] / size_factors)

    def build_sorted_keys(self, counts: NDArray[Any]) -> SortedKeys:
        """Encode and sort `counts`, whose shape is (at most `GENES_PER_BLOCK` genes, cells)."""
        gene_count, cell_count = counts.shape
        flat_indices = np.flatnonzero(counts != 0)
        boundaries = flat_indices.searchsorted(np.arange(gene_count + 1) * cell_count)
        if counts.dtype.kind == "u" and counts.max(initial=0) < len(self._table):
            table_indices = np.multiply(counts, cell_count, dtype=np.uint32)
            table_indices += np.arange(cell_count, dtype=np.uint32)
            keys = self._table.take(table_indices.take(flat_indices))
        else:
            keys = _encode_values((counts / self._size_factors).take(flat_indices))
        nonzero_counts = np.diff(boundaries)
        keys += np.repeat(_GENE_PREFIXES[:gene_count], nonzero_counts)
        block = SortedKeys(keys, boundaries, cell_count - nonzero_counts)
        for segment in block.list_segments():
            keys[segment].sort()
        return block


def _compute_tie_terms(run_lengths: IndexArray) -> Float64Array:
    lengths = run_lengths.astype(np.float64)
    return lengths * (lengths * lengths - 1)


def _sum_segments(values: NDArray[np.int64], boundaries: IndexArray) -> NDArray[np.int64]:
    """Sum `values` between consecutive `boundaries`. Unlike `np.add.reduceat`, this allows empty segments."""
    sums = np.zeros(len(boundaries) - 1, np.int64)
    is_nonempty = boundaries[:-1] < boundaries[1:]
    sums[is_nonempty] = np.add.reduceat(values, boundaries[:-1][is_nonempty])
    return sums


def _count_ties(
    block: SortedKeys, is_tied: BoolArray, count_matches: Callable[[IndexArray], NDArray[Any]]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each gene's number of tied pairs with another sample, and the increase of that sample's tie term.

    Args:
        block: The keys that are added to the other sample.
        is_tied: Whether each key occurs in the other sample.
        count_matches: Returns how often the keys at some indices occur in the other sample, if they do.
    """
    is_repeated = block.keys[1:] == block.keys[:-1]
    is_selected = is_tied.copy()
    is_selected[1:] |= is_repeated
    is_selected[:-1] |= is_repeated
    indices = np.flatnonzero(is_selected)
    boundaries = indices.searchsorted(block.boundaries)
    match_counts = count_matches(indices).astype(np.int64) * is_tied.take(indices)
    runs = find_run_boundaries(block.keys.take(indices))
    earlier_counts = match_counts + np.arange(len(indices)) - np.repeat(runs[:-1], np.diff(runs))
    added_terms = 3 * earlier_counts * (earlier_counts + 1)  # what one more value adds to the term of its run
    return _sum_segments(match_counts, boundaries), _sum_segments(added_terms, boundaries)


class ControlRanks:
    """The sorted control values of one block of genes."""

    def __init__(self, block: SortedKeys) -> None:
        # The sentinel makes every search result a valid index.
        self._block = block._replace(keys=np.append(block.keys, np.uint64(np.iinfo(np.uint64).max)))
        self._segments = block.list_segments()
        runs = find_run_boundaries(self._block.keys)
        run_lengths = np.diff(runs)
        self._run_lengths = np.zeros(len(self._block.keys), np.min_scalar_type(run_lengths.max()))
        self._run_lengths[runs[:-1]] = run_lengths
        _, self._nonzero_tie_terms = _count_ties(block, np.zeros(len(block.keys), bool), np.zeros_like)

    def compute_statistics(self, group: SortedKeys) -> tuple[Float64Array, Float64Array]:
        """Return each gene's U statistic, and the tie term of `group` and the controls together."""
        controls = self._block
        insertion_indices = np.empty(len(group.keys), np.int64)
        for segment, control_segment in zip(group.list_segments(), self._segments, strict=True):
            control_keys = controls.keys[control_segment]
            control_keys.max(initial=0)  # a sequential read fills the CPU cache, which saves a third of the search
            offsets = control_keys.searchsorted(group.keys[segment])
            segment_indices = insertion_indices[segment]
            np.add(offsets, control_segment.start, out=segment_indices)
        is_tied = controls.keys.take(insertion_indices) == group.keys
        tied_pair_counts, added_terms = _count_ties(
            group, is_tied, lambda indices: self._run_lengths.take(insertion_indices.take(indices))
        )
        lower_counts = _sum_segments(insertion_indices, group.boundaries)
        lower_counts += np.diff(group.boundaries) * (controls.zero_counts - controls.boundaries[:-1])
        u_statistics = lower_counts + (tied_pair_counts + group.zero_counts * controls.zero_counts) / 2
        nonzero_tie_terms = self._nonzero_tie_terms + added_terms
        return u_statistics, nonzero_tie_terms + _compute_tie_terms(group.zero_counts + controls.zero_counts)
