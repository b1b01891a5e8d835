"""Test whether the values of a cell can be normalized counts, whatever genes they belong to.

Equal counts give equal values, and the linear values are multiples of one count. Noise or a change of each gene removes
both properties. A second transform, or a row that joins several cells, retains the ties but not the multiples.
"""

import numpy as np

from vecheck.arrays import MAX_FLOAT32_EXP_INPUT, BoolArray, Float32Array, IndexArray, find_run_boundaries

_MIN_TIE_SIZE = 3
_MIN_MODAL_FRACTION = 0.08  # of a cell's values; rounding alone gives smaller ties
_MIN_UNEXPLAINED_VALUES = 8
_UNEXPLAINED_PER_MULTIPLE = 8  # one fold change for a set of genes gives fewer
_MIN_MULTIPLE_TOLERANCE = 0.025  # float16 and two decimals stay within it
_INTEGER_TOLERANCE = 0.02
_MAX_TESTED_RATIO = 6  # larger counts are rarely tied


def find_distorted_cells(
    cell_indices: IndexArray, values: Float32Array, cell_count: int, step_size: float
) -> BoolArray:
    """Return the mask of cells with many tied values, and almost none at twice their most frequent value.

    `values` are positive log1p values, and `cell_indices` has the row of each. `step_size` is their resolution.
    """
    # Positive floats sort as their bits do, so one integer key orders the values by cell and then by size.
    keys = np.sort(cell_indices.astype(np.int64) << 32 | values.view(np.int32))
    boundaries = find_run_boundaries(keys)
    level_sizes = np.diff(boundaries)
    level_keys = keys[boundaries[:-1]]
    level_cells = level_keys >> 32
    level_values = level_keys.astype(np.int32).view(np.float32)
    linear_values = np.expm1(np.minimum(level_values, MAX_FLOAT32_EXP_INPUT))
    modal_sizes = np.zeros(cell_count, np.intp)
    np.maximum.at(modal_sizes, level_cells, level_sizes)
    modal_values = np.full(cell_count, np.inf, np.float32)
    is_modal = level_sizes == modal_sizes[level_cells]
    np.minimum.at(modal_values, level_cells[is_modal], linear_values[is_modal])
    ratios = linear_values / modal_values[level_cells]

    def count_values(level_mask: BoolArray) -> IndexArray:
        return np.bincount(level_cells[level_mask], level_sizes[level_mask], cell_count).astype(np.intp)

    tolerance = max(_MIN_MULTIPLE_TOLERANCE, 1.2 * step_size)
    is_multiple = (np.abs(ratios / 2 - 1) < tolerance) | (np.abs(2 * ratios - 1) < tolerance)
    # The most frequent value of a high-depth cell can be several counts.
    min_values = np.full(cell_count, np.inf, np.float32)
    np.minimum.at(min_values, level_cells, linear_values)
    is_explained = _is_integer(ratios) | _is_integer(linear_values / min_values[level_cells])
    unexplained_counts = count_values((level_sizes >= _MIN_TIE_SIZE) & ~is_explained & (ratios < _MAX_TESTED_RATIO))
    min_counts = np.maximum(_MIN_UNEXPLAINED_VALUES, _UNEXPLAINED_PER_MULTIPLE * count_values(is_multiple))
    has_ties = modal_sizes >= _MIN_MODAL_FRACTION * np.bincount(cell_indices, minlength=cell_count)
    is_distorted: BoolArray = has_ties & (unexplained_counts >= min_counts)
    return is_distorted


def _is_integer(ratios: Float32Array) -> BoolArray:
    is_integer: BoolArray = np.abs(ratios - np.rint(ratios)) < _INTEGER_TOLERANCE
    return is_integer
