"""Open an .h5ad file as an AnnData whose cells × genes matrices stay on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anndata
import h5py
from scipy import sparse

from vecheck.fileio.block_matrix import BlockMatrix
from vecheck.fileio.hdf5_output import open_hdf5_output
from vecheck.fileio.outputs import create_temp_file
from vecheck.h5ad.elements import DatasetElement, Element, Group, Null, SparseElement
from vecheck.h5ad.reader import H5adDocument, parse_h5ad_document
from vecheck.hdf5.files import open_hdf5_root
from vecheck.repair.lazy_matrix import wrap_dense_dataset, wrap_sparse_reader
from vecheck.schemas import Limits

RAW_X_PATH = "raw/X"
_ENCODING_ATTRIBUTES = ("encoding-type", "encoding-version")


@contextmanager
def open_lazy_adata(
    path: Path, limits: Limits, temp_directory: Path
) -> Iterator[tuple[anndata.AnnData, dict[str, BlockMatrix]]]:
    """Yield the validated file at `path` with empty placeholders, and the matrices that they stand for.

    The matrices are keyed by their path in a current .h5ad file, and can be read until the block exits.
    """
    with open_hdf5_root(path, limits) as root:
        elements = _list_matrix_elements(parse_h5ad_document(root, limits))
        matrices = {}
        placeholder_shapes = {}
        for matrix_path, element in elements.items():
            if element and (matrix := _wrap_element(element, temp_directory)):
                matrices[matrix_path] = matrix
                placeholder_shapes[element.path] = matrix.shape
        adata = _read_with_placeholders(path, placeholder_shapes, temp_directory)
        if adata.raw is not None and isinstance(elements[RAW_X_PATH], Null | None):
            matrices[RAW_X_PATH] = matrices["X"]  # anndata fills a `.raw` that has no matrix with a copy of X
        yield adata, matrices


def _list_matrix_elements(document: H5adDocument) -> dict[str, Element | None]:
    raw = document.members.get("raw")
    return {
        "X": document.aligned_elements.x,
        **{f"layers/{key}": layer for key, layer in document.aligned_elements.mappings["layers"].items()},
        RAW_X_PATH: raw.members.get("X") if isinstance(raw, Group) else None,
    }


def _wrap_element(element: Element, temp_directory: Path) -> BlockMatrix | None:
    """Return None for anything but a matrix of numbers, such as a layer of strings. anndata then loads it."""
    if isinstance(element, SparseElement):
        return wrap_sparse_reader(element.matrix)
    if isinstance(element, DatasetElement) and len(element.shape or ()) == 2 and element.array.dtype.kind in "biuf":
        return wrap_dense_dataset(element.array, temp_directory)
    return None


def _read_with_placeholders(
    path: Path, placeholder_shapes: dict[str, tuple[int, int]], temp_directory: Path
) -> anndata.AnnData:
    """Read a temporary file that has the placeholders, and external links to all other elements.

    Only `read_h5ad` converts legacy files, and it has no option to skip an element: backed mode loads the layers.
    """
    with create_temp_file(temp_directory) as temp_path:
        with h5py.File(path) as source_file, open_hdf5_output(temp_path) as output:
            _link_members(source_file, output.file, path.resolve(), placeholder_shapes)
        return anndata.read_h5ad(temp_path)


def _link_members(
    source_group: h5py.Group, group: h5py.Group, source_path: Path, placeholder_shapes: dict[str, tuple[int, int]]
) -> None:
    group.attrs.update({name: source_group.attrs[name] for name in _ENCODING_ATTRIBUTES if name in source_group.attrs})
    for name in source_group:
        member_path = f"{group.name.rstrip('/')}/{name}"
        if member_path in placeholder_shapes:
            anndata.io.write_elem(group, name, sparse.csr_matrix(placeholder_shapes[member_path]))
        elif any(path.startswith(f"{member_path}/") for path in placeholder_shapes):
            _link_members(source_group[name], group.create_group(name), source_path, placeholder_shapes)
        else:
            group[name] = h5py.ExternalLink(source_path, member_path)
