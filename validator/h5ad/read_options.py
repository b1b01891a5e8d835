"""`ReadOptions`, and the multithreaded pass over a matrix that it configures."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vecheck.arrays import BoolArray
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.matrices import DEFAULT_VALUES_PER_BLOCK, BlockReadTask, MatrixReader
from vecheck.threads import ProgressCallback, get_default_thread_count, map_in_parallel


class BlockAccumulator(Protocol):
    """The partial result of a pass. Only one thread uses an instance at a time."""

    def add_block(self, block: MatrixBlock) -> None:
        """Update the result with the entries of `block`."""


type TermAdder = Callable[[NDArray[Any], MatrixBlock], None]  # adds the terms of a block to an array, in place


class _PartialSum(NamedTuple):
    sums: NDArray[Any]
    add_terms: TermAdder

    def add_block(self, block: MatrixBlock) -> None:
        if len(block.values):
            self.add_terms(self.sums, block)


class BlockSum:
    """An array of `shape` and `dtype` to which `add_terms` adds each block of a pass. Each thread has a partial sum."""

    def __init__(self, shape: int | tuple[int, ...], dtype: DTypeLike, add_terms: TermAdder) -> None:
        self._create_zeros = partial(np.zeros, shape, dtype)
        self._add_terms = add_terms
        self._partial_sums: list[_PartialSum] = []

    def create_accumulator(self) -> BlockAccumulator:
        """Return the accumulator of one thread."""
        self._partial_sums.append(_PartialSum(self._create_zeros(), self._add_terms))
        return self._partial_sums[-1]

    def compute_total(self) -> NDArray[Any]:
        """Return the sum over all threads. Integers wrap around."""
        return reduce(np.add, (partial_sum.sums for partial_sum in self._partial_sums))


class ReadOptions(NamedTuple):
    """Performance and progress settings for reading a matrix. No finding depends on them."""

    thread_count: int = get_default_thread_count()
    values_per_block: int = DEFAULT_VALUES_PER_BLOCK
    progress: ProgressCallback | None = None
    keep_copy: bool = False  # whether the profile of a file keeps a copy of X, for a caller that will load all cells

    def accumulate_blocks[AccumulatorT: BlockAccumulator](
        self,
        matrix: MatrixReader,
        accumulator_factory: Callable[[], AccumulatorT],
        cell_mask: BoolArray | None = None,
        gene_mask: BoolArray | None = None,
        observer_factories: Sequence[Callable[[], BlockAccumulator]] = (),
    ) -> list[AccumulatorT]:
        """Pass each block to one accumulator, in arbitrary order, and return the accumulators, one per thread.

        `cell_mask` and `gene_mask` only allow blocks to be skipped: a block may still contain other cells and genes.
        Each of `observer_factories` creates one more accumulator per thread, which is not returned.
        """
        tasks = self._make_tasks(matrix, cell_mask, gene_mask)
        thread_count = max(1, min(self.thread_count, len(tasks) - 1)) if matrix.can_read_in_parallel else 1
        accumulators = [accumulator_factory() for _ in range(thread_count)]
        idle_groups: SimpleQueue[list[BlockAccumulator]] = SimpleQueue()
        for accumulator in accumulators:
            idle_groups.put([accumulator, *(create_observer() for create_observer in observer_factories)])

        def run_task(task: BlockReadTask) -> None:
            group = idle_groups.get()
            try:
                for block in task.blocks:
                    for accumulator in group:
                        accumulator.add_block(block)
            finally:
                idle_groups.put(group)

        _raise_mmap_threshold()
        map_in_parallel(run_task, tasks, thread_count, self.progress)
        matrix.clear_chunk_cache()
        return accumulators

    def sum_blocks(self, matrix: MatrixReader, block_sum: BlockSum, cell_mask: BoolArray | None = None) -> NDArray[Any]:
        """Return the total of `block_sum` after one pass over `matrix`. `cell_mask` is as for `accumulate_blocks`."""
        self.accumulate_blocks(matrix, block_sum.create_accumulator, cell_mask)
        return block_sum.compute_total()

    def _make_tasks(
        self, matrix: MatrixReader, cell_mask: BoolArray | None, gene_mask: BoolArray | None
    ) -> list[BlockReadTask]:
        tasks = (
            matrix.make_read_tasks(self.values_per_block)
            if gene_mask is None
            else matrix.make_gene_read_tasks(gene_mask, self.values_per_block)
        )
        return [task for task in tasks if cell_mask is None or cell_mask[task.cell_slice].any()]


def _raise_mmap_threshold() -> None:
    """Free one large array, which raises glibc's mmap threshold (mallopt(3)), so that blocks reuse heap pages."""
    np.empty(16 << 20, np.uint8)
