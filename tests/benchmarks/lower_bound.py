"""A lower bound on the time of a correct check: `python lower_bound.py check|score CONTRACT FILE...`.

It loads the contract into its pydantic models, compares the gene names, and reads every small dataset and attribute,
as veckit's loader does. On all cores, it reads the bytes of X without HDF5, and computes the range of the values and
indices, and each cell's total. It has no guards, rules or report, and supports only gzip and uncompressed data.

`score` takes a sparse prediction, target and reference. It keeps the values of that pass, and computes the ranked
metrics with vecheck's own functions.
"""

import math
import os
import sys
from importlib import import_module

from vecheck.cli.startup import configure_process

configure_process(sys.argv[1] if __name__ == "__main__" else "")  # with os._exit, this matches vecheck's start and exit

from concurrent.futures import ThreadPoolExecutor  # noqa: E402

import h5py  # noqa: E402
import imagecodecs  # noqa: E402
import numpy as np  # noqa: E402

from vecheck.schemas import read_contract  # noqa: E402

VALUES_PER_BATCH = 1 << 19


class ChunkReader:
    """Reads batches of raw chunks, each (first row, byte offset, byte count). Contiguous data gets virtual chunks."""

    def __init__(self, dataset, file_descriptor, keep_values=False):
        self.file_descriptor = file_descriptor
        self.dtype = dataset.dtype
        self.is_compressed = dataset.compression == "gzip"
        self.chunk_shape = dataset.chunks or (VALUES_PER_BATCH // math.prod(dataset.shape[1:]), *dataset.shape[1:])
        self.chunk_bytes = math.prod(self.chunk_shape) * dataset.dtype.itemsize
        chunks = self.list_chunks(dataset)
        step = max(1, VALUES_PER_BATCH // math.prod(self.chunk_shape))
        self.batches = [chunks[start : start + step] for start in range(0, len(chunks), step)]
        self.kept_chunks = np.empty((len(chunks), self.chunk_bytes), np.uint8) if keep_values else None
        self.size = dataset.size

    def get_kept_values(self):
        return self.kept_chunks.ravel().view(self.dtype)[: self.size]

    def list_chunks(self, dataset):
        chunks = []
        if dataset.chunks:
            dataset.id.chunk_iter(lambda chunk: chunks.append((chunk.chunk_offset[0], chunk.byte_offset, chunk.size)))
        else:
            for index, offset in enumerate(range(0, dataset.nbytes, self.chunk_bytes)):
                byte_count = min(self.chunk_bytes, dataset.nbytes - offset)
                chunks.append((index * self.chunk_shape[0], dataset.id.get_offset() + offset, byte_count))
        return chunks

    def read_batch(self, batch):
        if self.kept_chunks is None:
            buffers = np.empty((len(batch), self.chunk_bytes), np.uint8)
        else:
            buffers = self.kept_chunks[batch[0][0] // self.chunk_shape[0] :][: len(batch)]
        for (_, offset, byte_count), buffer in zip(batch, buffers, strict=True):
            if self.is_compressed:
                imagecodecs.deflate_decode(os.pread(self.file_descriptor, byte_count, offset), out=buffer)
            else:
                buffer[os.preadv(self.file_descriptor, [buffer[:byte_count]], offset) :] = 0
        return buffers.ravel().view(self.dtype)


class MemoryReader:
    """A `ChunkReader` of a 1-D array in memory, which copies nothing."""

    def __init__(self, values):
        self.values = values
        self.batches = [[(start,)] for start in range(0, len(values), VALUES_PER_BATCH)]

    def read_batch(self, batch):
        return self.values[batch[0][0] :][:VALUES_PER_BATCH]


def to_linear_values(values):
    values.min(initial=0), values.max(initial=0)  # the cost of a range check
    return np.exp(values) - 1


def sum_segments(values, indptr):
    sums = np.zeros(len(indptr) - 1)
    nonempty = np.flatnonzero(np.diff(indptr))
    sums[nonempty] = np.add.reduceat(values[: indptr[-1]], indptr[nonempty])
    return sums


def compute_dense_totals(x, file_descriptor, pool):
    reader = ChunkReader(x, file_descriptor)
    cell_count = len(x)
    chunk_height, chunk_width = reader.chunk_shape

    def sum_batch(batch):
        values = reader.read_batch(batch)
        flat_indices = np.flatnonzero(values != 0)
        indptr = flat_indices.searchsorted(np.arange(len(batch) * chunk_height + 1) * chunk_width)
        sums = sum_segments(to_linear_values(values.take(flat_indices)), indptr)
        rows = np.add.outer([first_row for first_row, _, _ in batch], np.arange(chunk_height)).ravel()
        return np.bincount(rows, sums, cell_count)[:cell_count]

    return sum(pool.map(sum_batch, reader.batches))


def compute_sparse_totals(data_reader, index_reader, indptr, cell_count, is_csr, pool):
    def sum_batch(data_batch, index_batch):
        linear_values = to_linear_values(data_reader.read_batch(data_batch))
        indices = index_reader.read_batch(index_batch)
        indices.view(np.uint32).max(), (indices[1:] <= indices[:-1]).any()  # the cost of range and order checks
        if is_csr:
            return sum_segments(linear_values, (indptr - data_batch[0][0]).clip(0, len(linear_values)))
        return np.bincount(indices, linear_values, cell_count)

    return sum(pool.map(sum_batch, data_reader.batches, index_reader.batches))


def check_file(path, contract, keep_values=False):
    """Return the arguments of `build_dataset` if `keep_values` is set."""
    arrays = {}

    def read_object(name, hdf5_object):
        dict(hdf5_object.attrs)
        if isinstance(hdf5_object, h5py.Dataset) and name.partition("/")[0] != "X":
            arrays[name] = hdf5_object[()]

    with h5py.File(path) as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        file.visititems(read_object)
        assert contract.genes.is_same_panel(list(map(bytes.decode, arrays["var/_index"].tolist())))
        x, file_descriptor = file["X"], file.id.get_vfd_handle()
        if isinstance(x, h5py.Group):
            readers = [ChunkReader(x[name], file_descriptor, keep_values) for name in ("data", "indices")]
            indptr, shape = x["indptr"][()], tuple(x.attrs["shape"].tolist())
            is_csr = x.attrs["encoding-type"] == "csr_matrix"
            totals = compute_sparse_totals(*readers, indptr, shape[0], is_csr, pool)
        else:
            totals = compute_dense_totals(x, file_descriptor, pool)
    assert np.allclose(totals, contract.expression.target_sum, rtol=0.01)
    if not keep_values:
        return None
    return (*(reader.get_kept_values() for reader in readers), indptr), shape, is_csr, arrays["obsm/spatial_3D"]


def check_in_memory_csr(x):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return compute_sparse_totals(MemoryReader(x.data), MemoryReader(x.indices), x.indptr, x.shape[0], True, pool)


def build_dataset(components, shape, is_csr, coordinates):
    from vecheck.scoring.dataset import CellDataset, is_small_matrix

    if is_small_matrix(shape):  # without scipy, which T3 does not need
        data, indices, indptr = components
        x = np.zeros(shape, np.float32)
        major_stride, minor_stride = (shape[1], 1) if is_csr else (1, shape[1])
        x.ravel()[np.repeat(np.arange(len(indptr) - 1) * major_stride, np.diff(indptr)) + indices * minor_stride] = data
    else:
        from scipy import sparse

        x = (sparse.csr_array if is_csr else sparse.csc_array)(components, shape)
    return CellDataset(x, coordinates, is_column_major=not is_csr)


def score_files(paths, contract):
    import_module("vecheck.scoring.metrics")  # registers the metrics
    from vecheck.scoring.registry import MetricInput, evaluate_metrics

    datasets = [build_dataset(*check_file(path, contract, keep_values=True)) for path in paths]
    print(evaluate_metrics(MetricInput(*datasets), contract.get_ranked_metric_names()).values, flush=True)


if __name__ == "__main__":
    np.empty(16 << 20, np.uint8)  # raises glibc's mmap threshold, so that freed buffers keep their pages
    mode, contract_path, *paths = sys.argv[1:]
    contract = read_contract(contract_path)
    if mode == "score":
        score_files(paths, contract)
    else:
        for path in paths:
            check_file(path, contract)
    os._exit(0)
