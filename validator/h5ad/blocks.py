"""`MatrixBlock`, the common in-memory representation of a part of a dense, CSR or CSC matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import BoolArray, Float32Array, IndexArray, estimate_density, take_unchecked, to_float32

# Above this fraction of non-zero values, extracting them costs more than processing the zeros.
_DENSE_FRACTION_THRESHOLD = 0.6
# Below this fraction of true weights, extracting them costs less than adding the false ones.
_SPARSE_WEIGHT_FRACTION_THRESHOLD = 0.25


@dataclass(eq=False, repr=False)
class MatrixBlock:
    """The entries of a range of the major axis, without duplicates. Absent entries are zero.

    The major axis is cells if `is_cell_major`, and otherwise genes. Major index `major_start + i` has the entries
    `values[indptr[i]:indptr[i + 1]]`, whose minor indices are `flat_indices - i * stride + minor_offset`.
    `flat_indices` of None means `arange(len(values))`, so a dense tile needs no index array until one is requested.
    """

    values: Float32Array
    indptr: IndexArray
    major_start: int
    is_cell_major: bool
    flat_indices: NDArray[np.integer[Any]] | None
    stride: int = 0
    minor_offset: int = 0

    @classmethod
    def from_dense(cls, tile: NDArray[Any], first_cell: int = 0, first_gene: int = 0) -> Self:
        """Build a block from a (cells, genes) array. Zeros are dropped unless most values are non-zero."""
        values = to_float32(tile).ravel()
        gene_count = tile.shape[1]
        indptr = np.arange(len(tile) + 1) * gene_count
        if estimate_density(values) > _DENSE_FRACTION_THRESHOLD:
            return cls(values, indptr, first_cell, True, None, gene_count, first_gene)
        indices = np.flatnonzero(values != 0)
        return cls(
            take_unchecked(values, indices),
            indices.searchsorted(indptr),
            first_cell,
            True,
            indices,
            gene_count,
            first_gene,
        )

    @property
    def major_slice(self) -> slice:
        """The range of the major axis that the block covers."""
        return slice(self.major_start, self.major_start + len(self.indptr) - 1)

    @cached_property
    def _major_indices(self) -> IndexArray:
        return np.repeat(np.arange(self.major_slice.start, self.major_slice.stop), np.diff(self.indptr))

    @cached_property
    def _intp_minor_indices(self) -> IndexArray:
        flat_indices = np.arange(len(self.values)) if self.flat_indices is None else self.flat_indices
        if not self.stride:
            return flat_indices.astype(np.intp, copy=False)
        offsets = np.arange(len(self.indptr) - 1) * self.stride - self.minor_offset
        minor_indices: IndexArray = flat_indices - np.repeat(offsets, np.diff(self.indptr))
        return minor_indices

    @property
    def minor_indices(self) -> NDArray[np.integer[Any]]:
        """The minor index of each entry, in the stored integer type if that avoids a copy."""
        return self._intp_minor_indices if self.stride or self.flat_indices is None else self.flat_indices

    @property
    def cell_indices(self) -> IndexArray:
        """The matrix row of each entry."""
        return self._major_indices if self.is_cell_major else self._intp_minor_indices

    @property
    def gene_indices(self) -> IndexArray:
        """The matrix column of each entry."""
        return self._intp_minor_indices if self.is_cell_major else self._major_indices

    def locate_entries(self, entry_indices: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return the cell and gene indices of a few entries, without computing those of the entire block."""
        major_offsets = self.indptr.searchsorted(entry_indices, "right") - 1
        flat_indices = entry_indices if self.flat_indices is None else self.flat_indices[entry_indices].astype(np.intp)
        major_indices = major_offsets + self.major_start
        minor_indices = flat_indices - major_offsets * self.stride + self.minor_offset
        return (major_indices, minor_indices) if self.is_cell_major else (minor_indices, major_indices)

    def select_entries(self, entry_indices: IndexArray) -> MatrixBlock:
        """Return a block with only the entries at `entry_indices`, which must be sorted and unique."""
        if len(entry_indices) == len(self.values):
            return self
        return replace(
            self,
            values=take_unchecked(self.values, entry_indices),
            indptr=entry_indices.searchsorted(self.indptr),
            flat_indices=entry_indices
            if self.flat_indices is None
            else take_unchecked(self.flat_indices, entry_indices),
        )

    def select_cells(self, cell_mask: BoolArray) -> MatrixBlock:
        """Return a block with only the entries of the cells in `cell_mask`, which spans the entire matrix."""
        if self.is_cell_major and cell_mask[self.major_slice].all():
            return self
        return self.select_entries(self.find_cell_entries(cell_mask))

    def select_genes(self, gene_mask: BoolArray) -> MatrixBlock:
        """Return a block with only the entries of the genes in `gene_mask`, which spans the entire matrix."""
        if not self.is_cell_major and gene_mask[self.major_slice].all():
            return self
        return self.select_entries(self.find_gene_entries(gene_mask))

    def find_cell_entries(self, cell_mask: BoolArray) -> IndexArray:
        """Return the indices into `values` of the entries of the cells in `cell_mask`."""
        return self._find_entries(cell_mask, is_major_axis=self.is_cell_major)

    def find_gene_entries(self, gene_mask: BoolArray) -> IndexArray:
        """Return the indices into `values` of the entries of the genes in `gene_mask`."""
        return self._find_entries(gene_mask, is_major_axis=not self.is_cell_major)

    def _find_entries(self, mask: BoolArray, *, is_major_axis: bool) -> IndexArray:
        if not is_major_axis:
            return np.flatnonzero(take_unchecked(mask, self._intp_minor_indices))
        major_offsets = mask[self.major_slice].nonzero()[0]
        if not len(major_offsets):
            return major_offsets
        stops = self.indptr[major_offsets + 1]
        lengths = stops - self.indptr[major_offsets]
        entry_indices: IndexArray = np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return entry_indices

    def accumulate_cell_sums(self, sums: NDArray[Any], weights: NDArray[Any]) -> None:
        """Add `weights`, one per entry, to `sums`, shape (cells,), in place."""
        self._accumulate_sums(sums, weights, is_major_axis=self.is_cell_major)

    def accumulate_gene_sums(self, sums: NDArray[Any], weights: NDArray[Any]) -> None:
        """Add `weights`, one per entry, to `sums`, shape (genes,), in place."""
        self._accumulate_sums(sums, weights, is_major_axis=not self.is_cell_major)

    def _accumulate_sums(self, sums: NDArray[Any], weights: NDArray[Any], *, is_major_axis: bool) -> None:
        if is_major_axis:
            # For an empty segment, reduceat returns the next entry.
            nonempty = (self.indptr[1:] - self.indptr[:-1]).nonzero()[0]
            weights = weights.astype(sums.dtype, copy=False)  # reduceat would hold the GIL during this cast
            segment_sums = np.add.reduceat(weights, self.indptr[nonempty], dtype=sums.dtype)
            sums[nonempty + self.major_start] += segment_sums
        elif weights.dtype == bool and np.count_nonzero(weights) < _SPARSE_WEIGHT_FRACTION_THRESHOLD * len(weights):
            np.add.at(sums, self._intp_minor_indices[np.flatnonzero(weights)], sums.dtype.type(1))
        elif sums.dtype == np.float64 and len(sums) < len(weights):  # bincount holds the GIL for less time than add.at
            sums += np.bincount(self._intp_minor_indices, weights, len(sums))
        else:
            np.add.at(sums, self._intp_minor_indices, weights.astype(sums.dtype, copy=False))
