"""Collect the `FileProfile` of an .h5ad file: var, obs, coordinates, X, layers and storage, in that order."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from vecheck.h5ad.coordinates import read_coordinates
from vecheck.h5ad.elements import (
    ColumnElement,
    DataFrame,
    DatasetElement,
    Element,
    EncodedColumn,
    Group,
    InvalidElement,
    SparseElement,
)
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import ReadOptions
from vecheck.h5ad.reader import H5adDocument, parse_h5ad_document, to_matrix_reader
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import FileSignature, open_hdf5_root, read_file_signature, require_file_unchanged
from vecheck.hdf5.nodes import iter_hdf5_2_paths
from vecheck.profiling.expression import (
    add_x_profile,
    has_expected_scale,
    profile_raw_layer,
    select_candidate_layers,
)
from vecheck.profiling.obs_stats import CellGroups, count_groups, count_values
from vecheck.profiling.profile import (
    ExpressionProfile,
    FileProfile,
    LayerProfile,
    ObsProfile,
    ScoringColumns,
    StorageProfile,
    VarProfile,
)
from vecheck.schemas import Contract
from vecheck.schemas.contract import DEFAULT_LABEL_COLUMN, LINEAGE_COLUMN, RELEASED_LABEL_COLUMN

if TYPE_CHECKING:
    from vecheck.profiling.stage_comparison.summary import StageSummary

MAX_VAR_TEXT_COLUMNS = 20  # text columns of var that are searched for the panel's gene names
_EMBRYO_COLUMN_PATTERN = re.compile(r"embryo[_. ]?(id|name)?", re.IGNORECASE)


def profile_file(path: Path, contract: Contract, read_options: ReadOptions, stages: list[StageSummary]) -> FileProfile:
    """Measure the file at `path` and compare it with `stages`. A `ReadError` is recorded in the profile, not raised."""
    signature = None
    try:
        signature = read_file_signature(path)
        with open_hdf5_root(path, contract.limits) as root:
            document = parse_h5ad_document(root, contract.limits)
            profile = _profile_document(document, signature, contract, read_options, stages)
            profile = profile._replace(storage=profile.storage._replace(hdf5_2_paths=list(iter_hdf5_2_paths(root))))
    except ReadError as error:
        profile = FileProfile.from_read_error(error, signature)
    try:
        if signature:
            require_file_unchanged(path, signature)
    except ReadError as error:
        return FileProfile.from_read_error(error)  # the measurements may describe a partial write
    return profile


def _profile_document(
    document: H5adDocument,
    signature: FileSignature,
    contract: Contract,
    read_options: ReadOptions,
    stages: list[StageSummary],
) -> FileProfile:
    var = _profile_var(document, contract)
    obs, scoring_columns = _profile_obs(document, contract)
    profile = FileProfile(var=var, obs=obs, scoring_columns=scoring_columns)
    if contract.coordinates.required:
        with document.parser.collect_errors():
            profile = profile._replace(coordinates=read_coordinates(document, contract.coordinates.key))
    matrix = None
    with document.parser.collect_errors():
        if x_matrix := document.get_x_matrix():
            document.parser.require_rows_within_limit("/X", x_matrix.shape)
            matrix = x_matrix
            profile = add_x_profile(profile, matrix, contract, read_options, stages)
    layers, scanned_layer = _profile_layers(document, profile.x, contract, read_options)
    document.verify_elements(excluded_elements=[document.aligned_elements.x, scanned_layer])
    return profile._replace(layers=layers, storage=_profile_storage(document, signature, matrix))


def _profile_storage(document: H5adDocument, signature: FileSignature, matrix: MatrixReader | None) -> StorageProfile:
    mappings = document.aligned_elements.mappings
    raw = document.members.get("raw")
    arrays = matrix.arrays if matrix else ()
    return StorageProfile(
        file_signature=signature,
        read_errors=list({error.args: error for error in document.parser.errors}.values()),
        is_opened=True,
        paths_by_encoding=document.parser.paths_by_encoding,
        layer_names=list(mappings.get("layers", {})),
        has_raw_attribute=bool(raw and raw.list_children()),
        obsm_column_counts={
            key: element.shape[1]
            for key, element in mappings.get("obsm", {}).items()
            if _is_numeric(element) and element.shape and len(element.shape) == 2
        },
        is_compressed=bool(arrays and arrays[0].filter_pipeline),
        x_uncompressed_bytes=sum(array.size * array.dtype.itemsize for array in arrays),
        unscored_arrays=list(_iter_unscored_arrays(document)),
    )


def _iter_unscored_arrays(document: H5adDocument) -> Iterator[str]:
    """Yield a Python expression for each numeric array, other than X, whose shape is cells × genes."""
    obs, var = document.aligned_elements.obs, document.aligned_elements.var
    if not (obs and var):
        return
    elements = {f"adata.{name}": document.members.get(name) for name in ("layers", "obsm", "uns")}
    if isinstance(raw := document.members.get("raw"), Group):
        elements["adata.raw.X"] = raw.members.get("X")
    for expression, element in elements.items():
        yield from _find_arrays_of_shape(element, expression, (obs.row_count, var.row_count))


def _find_arrays_of_shape(element: Element | None, expression: str, shape: tuple[int, int]) -> Iterator[str]:
    if type(element) is Group:
        for key, member in element.members.items():
            yield from _find_arrays_of_shape(member, f"{expression}[{key!r}]", shape)
    elif element and element.shape == shape and (isinstance(element, SparseElement) or _is_numeric(element)):
        yield expression


def _is_numeric(element: Element) -> bool:
    return isinstance(element, DataFrame) or (isinstance(element, DatasetElement) and element.dtype.kind in "biuf")


def _profile_var(document: H5adDocument, contract: Contract) -> VarProfile:
    if var := document.aligned_elements.var:
        with document.parser.collect_errors():
            names = var.read_row_names().tolist()
            matches_panel = contract.genes.is_same_panel(names)
            if matches_panel or not names or var.row_count < contract.genes.count:
                return VarProfile(names, matches_panel)
            columns = ((key, _read_text_column(column, var.row_count)) for key, column in var.columns.items())
            text_columns = dict(islice(((key, values) for key, values in columns if values), MAX_VAR_TEXT_COLUMNS))
            return VarProfile(names, matches_panel, text_columns)
    return VarProfile()


def _read_text_column(element: Element, row_count: int) -> list[str]:
    """Return the column's strings, or an empty list if it is not a readable text column of length `row_count`."""
    with suppress(ReadError):  # verify_elements reports it
        if (
            isinstance(element, ColumnElement)
            and element.shape == (row_count,)
            and element.column.levels.dtype.kind == "T"
        ):
            return list(element.column.to_strings().tolist())
    return []


def _profile_obs(document: H5adDocument, contract: Contract) -> tuple[ObsProfile, ScoringColumns]:
    def read_column(name: str) -> EncodedColumn | None:
        with suppress(ReadError):  # verify_elements reports it, if the scorer would fail on it
            return document.read_obs_column(name)
        return None

    if not (obs := document.aligned_elements.obs):
        return ObsProfile(), ScoringColumns()
    cell_names = None
    with document.parser.collect_errors():
        cell_names = obs.read_row_names()
    return profile_obs_columns(cell_names, list(obs.columns), read_column, contract)


def profile_obs_columns(
    cell_names: NDArray[Any] | None,
    column_names: list[str],
    read_column: Callable[[str], EncodedColumn | None],
    contract: Contract,
) -> tuple[ObsProfile, ScoringColumns]:
    """Measure the obs columns that `contract` refers to. `read_column` returns None for an unavailable column."""
    names = dict.fromkeys([*contract.candidate_label_columns, LINEAGE_COLUMN, *contract.required_obs_columns])
    columns = {name: column for name in names if (column := read_column(name))}
    label_column = next((name for name in contract.candidate_label_columns if name in columns), None)
    names_to_count = {label_column, LINEAGE_COLUMN, *contract.required_obs_columns}
    obs = ObsProfile(
        names=cell_names,
        column_names=column_names,
        value_counts={name: count_values(column) for name, column in columns.items() if name in names_to_count},
        label_column=label_column,
        groups=_count_contract_groups(columns, contract),
    )
    embryo_columns = filter(_EMBRYO_COLUMN_PATTERN.fullmatch, column_names)
    return obs, ScoringColumns(
        labels=next((columns[name] for name in _list_scoring_label_columns(contract) if name in columns), None),
        embryo_ids=next(filter(None, map(read_column, embryo_columns)), None),
    )


def _count_contract_groups(columns: dict[str, EncodedColumn], contract: Contract) -> CellGroups | None:
    grouping = contract.cells.per
    if not (grouping and all(name in columns for name in grouping.by)):
        return None
    are_complete = all(name in contract.obs and contract.obs[name].complete for name in grouping.by)
    return count_groups([columns[name] for name in grouping.by], require_all_combinations=are_complete)


def _list_scoring_label_columns(contract: Contract) -> tuple[str, ...]:
    """List the label columns by priority. The scorer reads the released name, so only a custom column precedes it."""
    is_custom = contract.labels.column != DEFAULT_LABEL_COLUMN
    return contract.candidate_label_columns if is_custom else (RELEASED_LABEL_COLUMN, DEFAULT_LABEL_COLUMN)


def _profile_layers(
    document: H5adDocument, x: ExpressionProfile, contract: Contract, read_options: ReadOptions
) -> tuple[LayerProfile, Element | None]:
    """Measure the layers. Also return the layer that was read completely, if any."""
    layers = document.aligned_elements.mappings.get("layers", {})
    profile = LayerProfile()
    scanned_layer = None
    raw_layer = layers.get(contract.raw.layer)
    if contract.raw.is_enabled and x.scan and raw_layer and not isinstance(raw_layer, InvalidElement):
        with document.parser.collect_errors():
            raw_matrix = to_matrix_reader(raw_layer)
            scanned_layer = raw_layer
            profile = profile_raw_layer(raw_matrix, x, contract, read_options)
    correctly_scaled = []
    for name in select_candidate_layers(x, list(layers)):
        with suppress(ReadError):  # verify_elements reports it, if the scorer would fail on it
            if has_expected_scale(document.get_layer(name), contract, read_options):
                correctly_scaled.append(name)
    return profile._replace(correctly_scaled=correctly_scaled), scanned_layer
