"""The sample submission of a starting kit. It is a function of the contract alone, so it reveals nothing of a stage."""

import math
import tempfile
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas as pd

from vecheck.fileio.portable import write_portable_h5ad
from vecheck.fixtures.embryo import CELL_TYPES, Embryo
from vecheck.pipeline.validate import validate_input
from vecheck.schemas import Contract
from vecheck.schemas.contract import Expression, GroupRange, ObsColumn
from vecheck.threads import suppress_library_warnings

SAMPLE_FILENAME = "sample_submission.h5ad"
_EMBRYO_SEED = 7919  # not the default, which would reproduce the stages of a board made from vecheck.fixtures
_PREFERRED_CELL_COUNT = 300
_MAX_DENSITY = 0.3
_MAX_NONZERO_COUNT = 1_000_000  # about 3 MB compressed
_MAX_SIMULATED_VALUES = 50_000_000  # cells × genes; the simulation is dense, and a file for Arc has 6.7 billion
_MIN_DETECTED_GENE_COUNT = 50  # per cell; takes precedence over _MAX_NONZERO_COUNT


class SampleSubmission(NamedTuple):
    """The bytes of a valid .h5ad file, or None with a note for the organiser if the generated file is not valid."""

    content: bytes | None
    notes: list[str]


def build_sample_submission(contract: Contract) -> SampleSubmission:
    """Generate random cells that meet `contract`, which must have gene names, and validate the written file."""
    with tempfile.TemporaryDirectory(prefix="vecheck-") as temp_directory:
        path = Path(temp_directory, SAMPLE_FILENAME)
        write_portable_h5ad(_generate_cells(contract), path, compress=True)
        report = validate_input(path, contract).report
        if report.verdict == "valid":
            return SampleSubmission(path.read_bytes(), [])
    finding = report.findings[0]
    note = f"Warning: the starting kit has no sample submission, because the generated one is {report.verdict}."
    return SampleSubmission(None, [f"{note} {finding.message} [{finding.code}]"])


def _generate_cells(contract: Contract) -> anndata.AnnData:
    gene_names = contract.genes.names
    assert gene_names
    obs = _generate_obs(contract)
    detected_gene_count = max(_MIN_DETECTED_GENE_COUNT, _MAX_NONZERO_COUNT / len(obs))
    embryo = Embryo(gene_names, density=min(_MAX_DENSITY, detected_gene_count / len(gene_names)), seed=_EMBRYO_SEED)
    cells = embryo.sample(min(len(obs), math.ceil(_MAX_SIMULATED_VALUES / len(gene_names))), raw=True)
    counts = _extend_rows(cells.layers["raw"], len(obs))
    coordinates = np.resize(cells.obsm["spatial_3D"], (len(obs), 3))
    obsm = {contract.coordinates.key: coordinates} if contract.coordinates.required else {}
    layers = {contract.raw.layer: counts} if contract.raw.required else {}
    with suppress_library_warnings():
        return anndata.AnnData(_scale_counts(counts, contract.expression), obs, cells.var, obsm=obsm, layers=layers)


def _extend_rows(counts: Any, row_count: int) -> Any:
    """Repeat the CSR matrix `counts` up to `row_count` rows. Each copy rotates the genes, so no cell is a duplicate."""
    copy_indices, source_rows = np.divmod(np.arange(row_count), counts.shape[0])
    extended = counts[source_rows]
    indices = (extended.indices + np.repeat(copy_indices, np.diff(extended.indptr))) % counts.shape[1]
    return type(counts)((extended.data, indices, extended.indptr), extended.shape).sorted_indices()


def _scale_counts(counts: Any, expression: Expression) -> Any:
    """Convert a CSR count matrix to the scale of `expression`."""
    x = counts.copy()
    library_sizes = np.repeat(counts.sum(axis=1).A1, np.diff(counts.indptr))
    if expression.values == "log1p":
        x.data = np.log1p(x.data * expression.target_sum / library_sizes).astype(np.float32)
    elif expression.max_total:
        # Flooring the running sum caps each library size without rounding every count of 1 down to 0.
        scaled_counts = x.data * np.minimum(1, (expression.max_total - 1) / library_sizes.astype(np.float64))
        x.data = np.diff(np.floor(scaled_counts.cumsum()), prepend=0).astype(np.float32)
        x.eliminate_zeros()
    return x


def _get_column_specs(contract: Contract) -> dict[str, ObsColumn]:
    """Return the required columns of obs, including the label column."""
    specs = contract.required_obs_columns
    labels = contract.labels
    if (labels.required or labels.column in specs) and not specs.get(labels.column, ObsColumn()).values:
        specs[labels.column] = ObsColumn(values=labels.vocabulary or CELL_TYPES)
    return specs


def _generate_obs(contract: Contract) -> pd.DataFrame:
    """Cycle through the groups of `cells.per`, and through the allowed values of every other required column."""
    specs = _get_column_specs(contract)
    required_value_counts = (len(spec.values) for spec in specs.values() if spec.complete)
    cell_count = contract.cells.clamp_count(max([_PREFERRED_CELL_COUNT, *required_value_counts]))
    columns = {name: spec.values or ("sample",) for name, spec in specs.items()}
    if group_range := contract.cells.per:
        groups = _choose_groups(contract, group_range, specs)
        cell_count = max(cell_count, len(groups) * group_range.min)
        cell_count = min(cell_count, len(groups) * (group_range.max or cell_count))
        columns |= dict(zip(group_range.by, zip(*groups, strict=True), strict=True))
    return pd.DataFrame(
        {name: pd.Categorical(np.resize(values, cell_count)) for name, values in columns.items()},
        index=[f"cell_{index}" for index in range(cell_count)],
    )


def _choose_groups(contract: Contract, group_range: GroupRange, specs: dict[str, ObsColumn]) -> list[tuple[str, ...]]:
    """Return every combination of the complete columns, with the minimum of other values to reach `cells.min`."""
    min_group_count = math.ceil(contract.cells.min / (group_range.max or contract.cells.min))
    values_by_column = {name: specs[name].values for name in group_range.by if specs[name].complete}
    for name in group_range.by:
        value_count = math.ceil(min_group_count / math.prod(map(len, values_by_column.values())))
        generated_values = tuple(f"group_{index}" for index in range(value_count))
        values_by_column.setdefault(name, specs[name].values[:value_count] or generated_values)
    return list(product(*(values_by_column[name] for name in group_range.by)))
