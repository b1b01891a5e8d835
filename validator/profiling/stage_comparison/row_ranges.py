"""Find a range of rows that lacks genes, as a batch does that was masked or was joined on fewer genes."""

from typing import NamedTuple

import numpy as np

from vecheck.arrays import BoolArray, Float32Array

_MAX_RANGES = 12
_MIN_RANGE_LENGTH = 25
_MIN_EXPECTED_DETECTIONS = 5
_MIN_TESTED_GENES = 20


class SilentRange(NamedTuple):
    """The range of sampled rows that lacks the most genes."""

    rows: slice
    silent_count: int  # the genes that no row of the range detects
    tested_count: int
    excess_fraction: float  # of the tested genes, after subtracting those that are only reduced


def find_silent_range(is_detected: BoolArray, stage_rates: Float32Array) -> SilentRange:
    """Test equal row ranges of `is_detected` (cells, features) for genes that the other rows and the stage have.

    Cells that are sorted by type lack the markers of other types, but they have as many genes that are only reduced.
    """
    cell_count = len(is_detected)
    range_count = int(np.clip(cell_count // _MIN_RANGE_LENGTH, 2, _MAX_RANGES))
    edges = np.arange(range_count + 1) * cell_count // range_count
    counts = np.stack([np.count_nonzero(rows, axis=0) for rows in np.split(is_detected, edges[1:-1])])
    lengths = np.diff(edges)[:, None]
    other_rates = (counts.sum(axis=0) - counts) / (cell_count - lengths)
    expected_counts = np.minimum(other_rates, stage_rates) * lengths
    is_tested = expected_counts >= _MIN_EXPECTED_DETECTIONS
    tested_counts = np.count_nonzero(is_tested, axis=1)
    silent_counts = np.count_nonzero(is_tested & (counts == 0), axis=1)
    reduced_counts = np.count_nonzero(is_tested & (counts > 0) & (2 * counts < expected_counts), axis=1)
    excess_fractions = (silent_counts - 2 * reduced_counts) / np.maximum(tested_counts, _MIN_TESTED_GENES)
    index = int(excess_fractions.argmax())
    rows = slice(int(edges[index]), int(edges[index + 1]))
    return SilentRange(rows, int(silent_counts[index]), int(tested_counts[index]), float(excess_fractions[index]))
