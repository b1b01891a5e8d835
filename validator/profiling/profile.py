"""The immutable profile of a file. A measurement is None if it could not be taken."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vecheck.h5ad.copies import DenseCopy, SparseCopy
from vecheck.h5ad.elements import EncodedColumn
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import FileSignature
from vecheck.profiling.cell_stats import PopulationStats
from vecheck.profiling.gene_stats import ConstantGenes
from vecheck.profiling.matrix_scan import MatrixScan
from vecheck.profiling.normalization.detect import ScaleDiagnosis
from vecheck.profiling.obs_stats import CellGroups, ValueCounts
from vecheck.schemas.report import ChangeSummary

if TYPE_CHECKING:
    from vecheck.profiling.stage_comparison.comparison import StageComparison

type StageComparisons = Sequence[StageComparison]  # lazily evaluated, so a check without stages skips the import


class StorageProfile(NamedTuple):
    """How the data is stored, and what could not be read."""

    file_signature: FileSignature | None = None
    read_errors: Sequence[ReadError] = ()
    is_opened: bool = False
    paths_by_encoding: Mapping[str, list[str]] = {}  # HDF5 paths by encoding-type
    layer_names: Sequence[str] = ()
    has_raw_attribute: bool = False
    obsm_column_counts: Mapping[str, int] = {}  # of each dense numeric entry
    is_compressed: bool = False
    x_uncompressed_bytes: int = 0
    unscored_arrays: Sequence[str] = ()  # Python expressions of the arrays of X's shape, such as "adata.raw.X"
    hdf5_2_paths: Sequence[str] = ()  # the objects that HDF5 1.x cannot read

    @property
    def is_file(self) -> bool:
        """Whether the data comes from a file on disk."""
        return self.file_signature is not None


class VarProfile(NamedTuple):
    """The gene names, and their relation to the contract's panel."""

    names: list[str] | None = None
    matches_panel: bool = False
    text_columns: Mapping[str, list[str]] = {}  # read only if the names do not match

    def get_name(self, column: int) -> str:
        """Return the name of the gene at `column`, or the index if the names are unreadable."""
        return str(column) if self.names is None else self.names[column]


class ObsProfile(NamedTuple):
    """The cell names, and the obs columns that the contract refers to."""

    names: NDArray[Any] | None = None
    column_names: list[str] | None = None
    value_counts: Mapping[str, ValueCounts] = {}
    label_column: str | None = None  # the key of value_counts that holds the cell types
    groups: CellGroups | None = None

    @property
    def label_counts(self) -> ValueCounts | None:
        """The cell count of each cell type."""
        return self.value_counts.get(self.label_column or "")

    def get_name(self, row: int | np.intp) -> str:
        """Return the name of the cell at `row`, or the index if the names are unreadable."""
        return str(row if self.names is None else self.names[row])


class ScoringColumns(NamedTuple):
    """The obs columns that scoring needs, retained so that obs is parsed only once."""

    labels: EncodedColumn | None = None
    embryo_ids: EncodedColumn | None = None


class ExpressionProfile(NamedTuple):
    """The measurements of X."""

    scan: MatrixScan | None = None
    scale_diagnosis: ScaleDiagnosis | None = None
    population_stats: PopulationStats | None = None
    constant_genes: ConstantGenes | None = None
    uniform_noise_std: float | None = None  # set if the cells are one mean profile plus homoscedastic noise
    conflicting_duplicate_genes: frozenset[str] = frozenset()  # duplicate gene names whose columns differ
    matrix_copy: DenseCopy | SparseCopy | None = None  # see `ReadOptions.keep_copy`


class LayerProfile(NamedTuple):
    """The measurements of the layers."""

    raw_scan: MatrixScan | None = None
    raw_correlation: float | None = None
    correctly_scaled: Sequence[str] = ()  # the layers on the contract's scale, if X is not


class StageProfile(NamedTuple):
    """The comparison with the released stages."""

    are_provided: bool = False
    comparisons: StageComparisons = ()  # one for each stage, or none
    change: ChangeSummary | None = None  # set if there are comparisons
    paths: tuple[str, ...] = ()  # as the user typed them, for the commands in a hint


class OverlapProfile(NamedTuple):
    """The content that the file has in common with the target or with another file."""

    target_cell_fraction: float = 0.0  # measured only during scoring
    duplicate_of: str | None = None  # an earlier file of the batch


class FileProfile(NamedTuple):
    """All measurements of one file. This is the only input of the rules besides the contract."""

    storage: StorageProfile = StorageProfile()
    var: VarProfile = VarProfile()
    obs: ObsProfile = ObsProfile()
    coordinates: NDArray[np.float32] | None = None
    x: ExpressionProfile = ExpressionProfile()
    layers: LayerProfile = LayerProfile()
    stages: StageProfile = StageProfile()
    overlap: OverlapProfile = OverlapProfile()
    scoring_columns: ScoringColumns = ScoringColumns()
    plugin_results: Mapping[str, list[Any] | str] = {}  # by rule code: its violations, or why it was skipped
    plugin_failures: tuple[str, ...] = ()  # one clause for each rule or metric that raised an exception

    @classmethod
    def from_read_error(cls, error: ReadError, file_signature: FileSignature | None = None) -> Self:
        """Create the profile of a file that could not be read."""
        return cls(storage=StorageProfile(file_signature=file_signature, read_errors=[error]))
