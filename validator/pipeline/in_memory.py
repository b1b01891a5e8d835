"""Profile an in-memory prediction or stage in place, without modifying it, or write it to a temporary file."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from vecheck.arrays import Float32Array, to_float32
from vecheck.h5ad.elements import STRING_DTYPE, EncodedColumn
from vecheck.h5ad.in_memory import wrap_in_memory_matrix
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.hdf5.errors import ReadError
from vecheck.profiling.collect import profile_obs_columns
from vecheck.profiling.expression import (
    add_x_profile,
    has_expected_scale,
    profile_raw_layer,
    select_candidate_layers,
)
from vecheck.profiling.profile import FileProfile, ObsProfile, StorageProfile, VarProfile
from vecheck.profiling.stage_comparison.summary import StageSummary
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.text import format_examples, quote_value
from vecheck.threads import suppress_library_warnings


@dataclass
class InMemoryDocument:
    """The in-memory counterpart of `H5adDocument`."""

    values: Any
    gene_names: list[str] | None = None  # None for an unlabeled matrix, whose columns are assumed to be the panel
    obs: Any = None
    obsm: Mapping[str, Any] = field(default_factory=dict)
    layers: Mapping[str, Any] = field(default_factory=dict)

    def get_x_matrix(self) -> MatrixReader:
        """Return a reader of X. This converts `values` to an ndarray, CSR or CSC, or raises `ReadError`."""
        self.values = _coerce_matrix(self.values, "/X")
        return wrap_in_memory_matrix(self.values, "/X")

    def get_layer(self, name: str) -> MatrixReader:
        """Return a reader of the layer `name`, or raise `ReadError` if it is not a real matrix."""
        hdf5_path = f"/layers/{name}"
        return wrap_in_memory_matrix(_coerce_matrix(self.layers[name], hdf5_path), hdf5_path)

    def read_obs_column(self, name: str) -> EncodedColumn | None:
        """Return the obs column `name` with string levels, or None if it is absent."""
        if self.obs is None or name not in self.obs:
            return None
        codes, levels = self.obs[name].factorize()
        return EncodedColumn(np.array([str(level) for level in levels], STRING_DTYPE), codes)


def _coerce_matrix(data: Any, hdf5_path: str) -> Any:
    if data is None:
        raise ReadError("no-matrix", hdf5_path, "is absent")
    try:
        matrix: Any = data if sparse.issparse(data) else np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ReadError("not-matrix", hdf5_path, f"cannot be read as an array: {error}") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        reason = f"is a {matrix.dtype.name} array of shape {matrix.shape}, not a 2-D matrix of real numbers"
        raise ReadError("not-matrix", hdf5_path, reason)
    return matrix.tocsr() if sparse.issparse(matrix) and matrix.format not in ("csr", "csc") else matrix


def to_in_memory_document(data: Any, contract: Contract, coordinates: Any = None) -> InMemoryDocument:
    """Wrap an AnnData, a data frame whose columns are genes, or a matrix. `coordinates` overrides the obsm entry."""
    if isinstance(data, InMemoryDocument):
        return data
    obsm = {} if coordinates is None else {contract.coordinates.key: coordinates}
    if hasattr(data, "var_names"):
        with suppress_library_warnings():
            adata = data.to_memory() if data.isbacked else data
            layers = {name: adata.layers[name] for name in adata.layers if name is not None}
            gene_names = list(map(str, adata.var_names.tolist()))  # iteration over an index is ten times slower
            return InMemoryDocument(adata.X, gene_names, adata.obs, {**adata.obsm, **obsm}, layers)
    if not (hasattr(data, "shape") or isinstance(data, list)):
        raise VecheckError(f"Expected a path, an AnnData or a matrix, got {type(data).__name__}.")
    return InMemoryDocument(data, list(map(str, data.columns)) if hasattr(data, "columns") else None, obsm=obsm)


def profile_in_memory(
    document: InMemoryDocument, contract: Contract, read_options: ReadOptions, stage_summaries: list[StageSummary]
) -> FileProfile:
    """Measure `document` as `profile_file` measures a file. A `ReadError` is recorded in the profile, not raised."""
    read_errors: list[ReadError] = []
    profile = _profile_obs(document, contract)
    with _collect_errors(read_errors):
        matrix = document.get_x_matrix()
        profile = profile._replace(var=_profile_var(document, matrix.shape, contract))
        if document.obs is None:
            cell_names = np.arange(matrix.shape[0]).astype(STRING_DTYPE)
            profile = profile._replace(obs=ObsProfile(names=cell_names, column_names=[]))
        if contract.coordinates.required:
            with _collect_errors(read_errors):
                coordinates = _read_coordinates(document, contract.coordinates.key, matrix.shape[0])
                profile = profile._replace(coordinates=coordinates)
        profile = add_x_profile(profile, matrix, contract, read_options._replace(keep_copy=False), stage_summaries)
        if contract.raw.is_enabled and contract.raw.layer in document.layers:
            raw_matrix = document.get_layer(contract.raw.layer)
            profile = profile._replace(layers=profile_raw_layer(raw_matrix, profile.x, contract, read_options))
        correctly_scaled = [
            name
            for name in select_candidate_layers(profile.x, list(document.layers))
            if has_expected_scale(document.get_layer(name), contract, read_options)
        ]
        profile = profile._replace(layers=profile.layers._replace(correctly_scaled=correctly_scaled))
    return profile._replace(storage=_profile_storage(document, read_errors))


@contextmanager
def _collect_errors(read_errors: list[ReadError]) -> Iterator[None]:
    try:
        yield
    except ReadError as error:
        read_errors.append(error)


def _profile_obs(document: InMemoryDocument, contract: Contract) -> FileProfile:
    if document.obs is None:
        return FileProfile()
    cell_names = document.obs.index.to_numpy()
    column_names = list(map(str, document.obs.columns))
    obs, scoring_columns = profile_obs_columns(cell_names, column_names, document.read_obs_column, contract)
    return FileProfile(obs=obs, scoring_columns=scoring_columns)


def _profile_storage(document: InMemoryDocument, read_errors: list[ReadError]) -> StorageProfile:
    gene_count = len(document.gene_names or ())
    obsm_column_counts = {
        key: entry.shape[1] for key, entry in document.obsm.items() if np.ndim(entry) == 2 and hasattr(entry, "shape")
    }
    return StorageProfile(
        read_errors=read_errors,
        is_opened=True,
        layer_names=list(document.layers),
        obsm_column_counts=obsm_column_counts,
        unscored_arrays=[
            *(f"adata.layers[{name!r}]" for name in document.layers),
            *(f"adata.obsm[{key!r}]" for key, count in obsm_column_counts.items() if count == gene_count),
        ],
    )


def _profile_var(document: InMemoryDocument, shape: tuple[int, int], contract: Contract) -> VarProfile:
    row_count, column_count = shape
    if document.gene_names is not None:
        return VarProfile(document.gene_names, contract.genes.is_same_panel(document.gene_names))
    if column_count == contract.genes.count:
        return VarProfile(list(contract.genes.names or map(str, range(column_count))), matches_panel=True)
    remedy = "Give a matrix of cells × the panel's genes, in its order, or an AnnData that names its genes."
    if row_count == contract.genes.count:
        remedy = "The matrix is probably transposed. Give cells × genes, as with X.T."
    reason = f"has {column_count:,} columns, not the panel's {contract.genes.count:,}"
    raise ReadError("not-matrix", "/X", reason, remedy)


def _read_coordinates(document: InMemoryDocument, key: str, cell_count: int) -> Float32Array:
    hdf5_path = f"/obsm/{key}"
    if key not in document.obsm:
        available_keys = format_examples(map(quote_value, document.obsm), len(document.obsm)) or "nothing"
        remedy = "Give each cell's position with coordinates=." if document.obs is None else None
        raise ReadError("no-coordinates", hdf5_path, f"is absent; obsm has {available_keys}", remedy)
    try:
        coordinates = to_float32(np.asarray(document.obsm[key], np.float64))
    except ValueError, TypeError:
        raise ReadError("not-coordinates", hdf5_path, "is not a dense array of numbers") from None
    if coordinates.ndim != 2 or len(coordinates) != cell_count or coordinates.shape[1] < 3:
        reason = f"has the shape {coordinates.shape}, not {cell_count:,} cells × 3 or more"
        raise ReadError("not-coordinates", hdf5_path, reason)
    return coordinates[:, :3]


@contextmanager
def write_temporary_h5ad(adata: Any) -> Iterator[Path]:
    """Yield a temporary file with `adata` as anndata writes it, for operations that depend on the stored encoding."""
    # Deferred: a matrix input needs neither anndata nor pandas.
    import anndata

    from vecheck.fileio.portable import ANNDATA_MAPPING_KEYS

    if not isinstance(adata, anndata.AnnData):
        raise VecheckError(f"Expected a path, a list of paths or an AnnData, got {type(adata).__name__}.")
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory) / "prediction.h5ad"
        with suppress_library_warnings():
            source = adata.to_memory() if adata.isbacked else adata.copy() if adata.is_view else adata
            mappings = {name: dict(getattr(source, name)) for name in ANNDATA_MAPPING_KEYS}
            mappings["layers"].pop(None, None)  # anndata lists X among the layers
            raw = source.raw and {"X": source.raw.X, "var": source.raw.var.copy(), "varm": dict(source.raw.varm)}
            try:
                shallow_copy = anndata.AnnData(source.X, source.obs.copy(), source.var.copy(), raw=raw, **mappings)
                shallow_copy.write_h5ad(path)
            except Exception as error:
                raise VecheckError(f"anndata cannot write this object, so it cannot be submitted: {error}") from error
        yield path
