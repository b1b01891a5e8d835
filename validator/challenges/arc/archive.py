"""Writing a .vcc archive: a tar of `meta.json` and `pred.h5ad.zst`.

HDF5 needs a seekable file, but the uncompressed .h5ad can take 50 GB. It is therefore written as a skeleton, a sparse
file in which the arrays of X are allocated but unwritten. The compressor reads X's values from the input instead.
"""

import hashlib
import io
import json
import tarfile
from collections import deque
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from vecheck.challenges.arc.screen import CONTEXT_COLUMN, PERTURBATION_COLUMN, Screen
from vecheck.defaults import __version__
from vecheck.fileio.outputs import create_temp_file
from vecheck.h5ad.blocks import MatrixBlock
from vecheck.h5ad.matrices import DEFAULT_VALUES_PER_BLOCK, SparseMatrixReader
from vecheck.threads import PROGRESS_LISTENER, get_default_thread_count

_COMPRESSION_LEVEL = 3  # as in vcc-cli
_BYTES_PER_COMPRESSION_JOB = 1 << 22  # bounds the buffers of zstd's threads
_DENSE_VALUES_PER_READ = 1 << 23


class _Placeholder(NamedTuple):
    """An unwritten array of the skeleton. `offset` and `size` are in bytes."""

    offset: int
    size: int
    name: str


class _MatrixStream:
    """The arrays of X as a canonical sparse matrix of float32. A CSC matrix stays CSC, as in vcc-cli."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        with screen.open_matrix() as matrix:
            self.shape = matrix.shape
            self._is_sparse = isinstance(matrix, SparseMatrixReader)
            self.is_cell_major = not isinstance(matrix, SparseMatrixReader) or matrix.is_cell_major
        index_dtype = np.dtype("<i4" if screen.nonzero_count < 2**31 else "<i8")
        self.dtypes = {"data": np.dtype("<f4"), "indices": index_dtype}
        self.indptr = np.zeros(self.shape[0 if self.is_cell_major else 1] + 1, index_dtype)
        self._listener = PROGRESS_LISTENER.get()
        self._completed_count = 0

    def iter_values(self, name: str) -> Iterator[NDArray[Any]]:
        """Yield the array `name`, "data" or "indices", in order. `indptr` is complete after either."""
        self.indptr[:] = 0
        for block in self._iter_blocks():
            if not block.values.all():
                block = block.select_entries(np.flatnonzero(block.values != 0))
            self.indptr[1:][block.major_slice] += np.diff(block.indptr)
            yield np.ascontiguousarray(block.values if name == "data" else block.minor_indices, self.dtypes[name])
            self._completed_count += len(block.values)
            if self._listener:
                self._listener(self._completed_count, len(self.dtypes) * self._screen.nonzero_count)
        np.cumsum(self.indptr, out=self.indptr)

    def _iter_blocks(self) -> Iterator[MatrixBlock]:
        if self._is_sparse:
            with self._screen.open_matrix() as matrix:
                for task in matrix.make_read_tasks(DEFAULT_VALUES_PER_BLOCK):
                    yield from task.blocks
            return
        # The blocks of a chunked dense matrix are not complete rows, so the rows are assembled first.
        cell_count, gene_count = self.shape
        rows_per_read = max(1, _DENSE_VALUES_PER_READ // gene_count)
        rows_per_block = max(1, DEFAULT_VALUES_PER_BLOCK // gene_count)
        for start in range(0, cell_count, rows_per_read):
            counts = self._screen.read_rows(np.arange(start, min(start + rows_per_read, cell_count)))
            for offset in range(0, len(counts), rows_per_block):
                yield MatrixBlock.from_dense(counts[offset : offset + rows_per_block], start + offset)


def write_archive(screen: Screen, path: Path) -> None:
    """Write `screen`, an accepted prediction, to `path`. Only X, the gene names and the two labels are kept."""
    metadata = json.dumps(_build_metadata(screen), sort_keys=True).encode()
    with path.open("wb") as file, create_temp_file(path.parent) as skeleton_path:
        _write_tar_member(file, "meta.json", iter([metadata]))
        _write_tar_member(file, "pred.h5ad.zst", _compress_chunks(_iter_h5ad_chunks(screen, skeleton_path)))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _build_metadata(screen: Screen) -> dict[str, object]:
    return {
        "schema": 1,
        "nnz": screen.nonzero_count,
        "n_obs": screen.cell_count,
        "n_vars": len(screen.gene_names),
        "cli_version": f"vecheck {__version__}",
        "contexts": sorted(screen.groups),
        "perts_fingerprint": f"sha256:{hashlib.sha256('\n'.join(screen.perturbations).encode()).hexdigest()}",
    }


def _write_tar_member(file: BinaryIO, name: str, chunks: Iterator[bytes]) -> None:
    """Write the content first, because the header holds its size. A GNU header has one block for any size."""
    header_offset = file.tell()
    content_offset = file.seek(tarfile.BLOCKSIZE, io.SEEK_CUR)
    file.writelines(chunks)
    member = tarfile.TarInfo(name)
    member.size = file.tell() - content_offset
    file.write(bytes(-member.size % tarfile.BLOCKSIZE))
    file.seek(header_offset)
    file.write(member.tobuf(tarfile.GNU_FORMAT))
    file.seek(0, io.SEEK_END)


def _compress_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.compression_level: _COMPRESSION_LEVEL, parameter.checksum_flag: 1}
    if parameter.nb_workers.bounds()[1]:  # 0 if libzstd was built without threads
        options |= {parameter.nb_workers: get_default_thread_count(), parameter.job_size: _BYTES_PER_COMPRESSION_JOB}
    compressor = zstd.ZstdCompressor(options=options)
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


def _iter_h5ad_chunks(screen: Screen, skeleton_path: Path) -> Iterator[bytes]:
    """Yield the bytes of the skeleton, with each placeholder replaced by its array."""
    stream = _MatrixStream(screen)
    placeholders = _write_skeleton(screen, stream, skeleton_path)
    if placeholders[0].name == "indptr":  # HDF5 can allocate a small array in a gap before the others
        deque(stream.iter_values("data"), maxlen=0)
    with skeleton_path.open("rb") as skeleton:
        for offset, size, name in placeholders:
            yield skeleton.read(offset - skeleton.tell())
            for values in [stream.indptr] if name == "indptr" else stream.iter_values(name):
                yield values.tobytes()
            skeleton.seek(size, io.SEEK_CUR)
        assert stream.indptr[-1] == screen.nonzero_count
        yield skeleton.read()


def _write_skeleton(screen: Screen, stream: _MatrixStream, path: Path) -> list[_Placeholder]:
    """Write everything but the values of X's arrays, and return their locations in file order."""
    cell_count = stream.shape[0]
    with h5py.File(path, "w") as file:
        _set_encoding(file, "anndata", "0.1.0")
        obs = _create_dataframe(file, "obs", list(map(str, range(cell_count))), [PERTURBATION_COLUMN, CONTEXT_COLUMN])
        for name, (categories, codes) in _encode_labels(screen, cell_count).items():
            column = _set_encoding(obs.create_group(name), "categorical", "0.2.0")
            column.attrs["ordered"] = False
            _create_strings(column, "categories", categories)
            _set_encoding(column.create_dataset("codes", data=codes), "array", "0.2.0")
        _create_dataframe(file, "var", list(screen.gene_names), [])
        x = _set_encoding(file.create_group("X"), "csr_matrix" if stream.is_cell_major else "csc_matrix", "0.1.0")
        x.attrs["shape"] = stream.shape
        placeholders = [_allocate_array(x, name, screen.nonzero_count, dtype) for name, dtype in stream.dtypes.items()]
        placeholders.append(_allocate_array(x, "indptr", len(stream.indptr), stream.indptr.dtype))
    return sorted(placeholder for placeholder in placeholders if placeholder.size)


def _encode_labels(screen: Screen, cell_count: int) -> dict[str, tuple[list[str], NDArray[np.int32]]]:
    """Return the categories and the codes of both columns of obs."""
    contexts = sorted(screen.groups)
    perturbations = screen.perturbations
    context_codes, perturbation_codes = np.empty((2, cell_count), np.int32)
    for context, rows_by_label in screen.groups.items():
        for label, rows in rows_by_label.items():
            context_codes[rows] = contexts.index(context)
            perturbation_codes[rows] = perturbations.index(label)
    return {PERTURBATION_COLUMN: (perturbations, perturbation_codes), CONTEXT_COLUMN: (contexts, context_codes)}


def _set_encoding(node: Any, encoding_type: str, version: str) -> Any:
    node.attrs.update({"encoding-type": encoding_type, "encoding-version": version})
    return node


def _create_strings(group: Any, name: str, strings: list[str]) -> None:
    _set_encoding(group.create_dataset(name, data=strings, dtype=h5py.string_dtype()), "string-array", "0.2.0")


def _create_dataframe(file: Any, name: str, index: list[str], column_names: list[str]) -> Any:
    group = _set_encoding(file.create_group(name), "dataframe", "0.2.0")
    group.attrs.update({"_index": "_index", "column-order": column_names})
    _create_strings(group, "_index", index)
    return group


def _allocate_array(group: Any, name: str, length: int, dtype: np.dtype[Any]) -> _Placeholder:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = group.create_dataset(name, (length,), dtype, dcpl=properties, fill_time="never")
    return _Placeholder(dataset.id.get_offset(), length * dtype.itemsize, name)
