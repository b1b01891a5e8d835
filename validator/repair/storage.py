"""Repairs at the HDF5 level, for files that anndata cannot load."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vecheck.arrays import to_float32
from vecheck.fileio.hdf5_output import Hdf5Output, open_hdf5_output
from vecheck.fileio.outputs import create_temp_file
from vecheck.fileio.portable import ANNDATA_MAPPING_KEYS
from vecheck.h5ad.matrices import DEFAULT_VALUES_PER_BLOCK
from vecheck.h5ad.reader import parse_h5ad_document
from vecheck.hdf5 import filters
from vecheck.hdf5.arrays import Hdf5Array
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import open_hdf5_root
from vecheck.hdf5.nodes import Hdf5Node
from vecheck.pipeline.validate import ValidationResult
from vecheck.repair.tables import reindex_tables
from vecheck.rules.file import CAST_FLOAT32_SCRIPT, WRITE_COMPRESSED_SCRIPT
from vecheck.rules.messages import format_paths
from vecheck.rules.strip_policy import get_blocking_errors, is_removed_by_strip
from vecheck.schemas import Change


def repair_hdf5_storage(validation_result: ValidationResult, output_path: Path, *, allow_strip: bool) -> list[Change]:
    """Write a copy without the repairable read errors. If there are none, write nothing and return no changes.

    `output_path` may be the validated file itself, if an earlier call wrote that.
    """
    profile = validation_result.file_profile
    contract = validation_result.contract
    errors = get_blocking_errors(profile)
    removable_errors = [error for error in errors if allow_strip and is_removed_by_strip(error.path, profile, contract)]
    needs_conversion = any(error.is_convertible and error not in removable_errors for error in errors)
    if not (removable_errors or needs_conversion):
        return []
    with create_temp_file(output_path.parent) as temp_path:
        shutil.copyfile(validation_result.path, temp_path)
        with (
            open_hdf5_root(validation_result.path, contract.limits) as source_root,
            open_hdf5_output(temp_path, "r+") as output,
        ):
            changes = list(_remove_unreadable_elements(output.file, removable_errors))
            if needs_conversion:
                changes += [*_decompress_plugin_datasets(output, source_root), *_convert_sparse_dtypes(output)]
            # anndata reads the tables, so they are repaired last, in a pass with no other error.
            if all(error.kind == "index" and error.is_convertible for error in errors) and not removable_errors:
                document = parse_h5ad_document(source_root, contract.limits)
                changes += reindex_tables(output.file, document, [error.path for error in errors])
        temp_path.replace(output_path)
    return changes


def _list_dataset_paths(file: h5py.File) -> list[str]:
    paths: list[str] = []
    file.visititems(lambda name, node: paths.append(f"/{name}") if isinstance(node, h5py.Dataset) else None)
    return paths


def _replace_dataset(old_dataset: h5py.Dataset, new_dataset: h5py.Dataset) -> None:
    """Link the anonymous `new_dataset` at the path of `old_dataset`, and copy the attributes."""
    for name in old_dataset.attrs:
        new_dataset.attrs.create(name, old_dataset.attrs[name], dtype=old_dataset.attrs.get_id(name).dtype)
    file = old_dataset.file
    path = old_dataset.name
    del file[path]
    file[path] = new_dataset


def _decompress_plugin_datasets(output: Hdf5Output, source_root: Hdf5Node) -> Iterator[Change]:
    arrays = [Hdf5Array(source_root.open_member(path[1:])) for path in _list_dataset_paths(output.file)]
    compressed_arrays = list(filter(_has_plugin_filter, arrays))
    for array in compressed_arrays:
        _decompress_dataset(output, array)
    if compressed_arrays:
        description = f"Replaced the plugin compression of {format_paths([array.path for array in compressed_arrays])}."
        yield Change(step="portable", description=description, script=WRITE_COMPRESSED_SCRIPT)


def _has_plugin_filter(array: Hdf5Array) -> bool:
    return any(entry.filter_id in filters.PLUGIN_FILTER_DECODERS for entry in array.filter_pipeline)


def _decompress_dataset(output: Hdf5Output, source_array: Hdf5Array) -> None:
    """Replace the dataset at the path of `source_array` with its decoded chunks.

    The chunks are copied as raw bytes, so variable-length string descriptors still point into the same global heap.
    """
    source_array.require_stored_values()
    decoders = filters.FILTER_DECODERS | filters.PLUGIN_FILTER_DECODERS
    dataset = output.file[source_array.path]
    uncompressed_dataset = output.file.create_dataset(
        None, source_array.shape, source_array.dtype, chunks=source_array.chunk_shape, maxshape=dataset.maxshape
    )
    for origin in source_array.iter_chunk_origins():
        chunk = source_array.chunk_reader.decode_chunk(origin, decoders)
        if chunk is None:
            raise ReadError("compression", source_array.path, "has a filter that vecheck cannot undo")
        uncompressed_dataset.id.write_direct_chunk(origin, bytes(chunk))
        output.raise_deferred_error()
    _replace_dataset(dataset, uncompressed_dataset)


def _convert_sparse_dtypes(output: Hdf5Output) -> Iterator[Change]:
    converted_paths = []
    for path in _list_dataset_paths(output.file):
        dataset = output.file[path]
        dtype = _select_scipy_dtype(path, dataset.dtype) if "indptr" in dataset.parent else None
        if dtype is not None:
            _replace_dataset(dataset, _convert_dataset(output, dataset, dtype))
            converted_paths.append(path)
    if converted_paths:
        description = f"Gave {format_paths(converted_paths)} a type that scipy reads."
        script = CAST_FLOAT32_SCRIPT if "/X/data" in converted_paths else ""
        yield Change(step="portable", description=description, script=script)


def _convert_dataset(output: Hdf5Output, dataset: h5py.Dataset, dtype: np.dtype[Any]) -> h5py.Dataset:
    """Return an anonymous copy of `dataset` with `dtype`, converted in chunk-aligned blocks."""
    converted_dataset = output.file.create_dataset(None, dataset.shape, dtype)
    chunk_length = dataset.chunks[0] if dataset.chunks else 1
    step = math.ceil(DEFAULT_VALUES_PER_BLOCK / chunk_length) * chunk_length
    for region in [slice(start, start + step) for start in range(0, len(dataset), step)] if dataset.shape else [()]:
        values = dataset[region]
        converted_dataset[region] = to_float32(values) if dtype == np.float32 else values.astype(dtype)
        output.raise_deferred_error()
    return converted_dataset


def _select_scipy_dtype(path: str, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the dtype that scipy needs for this array of a sparse matrix, or None if it supports `dtype`."""
    if dtype.kind == "f" and dtype.itemsize == 2:
        return np.dtype(np.float32)
    if dtype.kind == "u" and dtype.itemsize == 8 and not path.endswith("/data"):
        return np.dtype(np.int64)
    return None if dtype.isnative else dtype.newbyteorder("=")


def _remove_unreadable_elements(file: h5py.File, errors: list[ReadError]) -> Iterator[Change]:
    """Remove each element that has one of `errors`, so that anndata can read the rest."""
    element_paths = {_get_element_path(error.path) for error in errors}
    if any(path.startswith("/raw") for path in element_paths):
        element_paths |= {f"/{name}" for name in file if name.startswith("raw.")}
    removed_paths = [path for path in sorted(element_paths) if file.get(path, getlink=True) is not None]
    for path in reversed(removed_paths):
        del file[path]
    if removed_paths:
        description = f"Removed {format_paths(removed_paths)}, which the scorer cannot load."
        yield Change(step="strip", description=description, script="")


def _get_element_path(hdf5_path: str) -> str:
    """Truncate `hdf5_path` to the mapping entry, such as /obsm/key, or the top-level element that contains it."""
    parts = hdf5_path.split("/")[1:]
    return "/" + "/".join(parts[: 2 if parts[0] in ANNDATA_MAPPING_KEYS else 1])
