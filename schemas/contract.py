"""The contract model: the requirements that a submission must meet."""

import hashlib
import json
import operator
import re
from collections.abc import Collection, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from vecheck.schemas.base import ElementKey, FrozenModel, PositiveFiniteFloat, Provenance
from vecheck.schemas.errors import VecheckError
from vecheck.schemas.panel import (
    compute_order_free_fingerprint,
    compute_panel_fingerprint,
    compute_spelling_free_fingerprint,
)
from vecheck.schemas.scoring import BUILT_IN_METRIC_NAMES, SPATIAL_METRICS, Anchors, Scoring

Severity = Literal["error", "warning", "note"]
TaskName = Literal["T1", "T2", "T3"]
PanelFingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
PositiveCount = Annotated[int, Field(gt=0, strict=True)]
VocabularyEntry = Annotated[str, StringConstraints(strip_whitespace=True), Field(coerce_numbers_to_str=True)]


def _validate_plugin_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name) or name.endswith(".py"):
        raise ValueError(f"{name!r} is not an entry point name; a plug-in is an installed package, never a path")
    return name


PluginName = Annotated[str, AfterValidator(_validate_plugin_name)]

DEFAULT_LABEL_COLUMN = "cell_type"
RELEASED_LABEL_COLUMN = "celltype"  # the name in the released stages and in the official scorer
LINEAGE_COLUMN = "lineage"
# Only the loader sets these keys; they are rejected in a contract file.
LOADER_RESERVED_KEYS = ("names", "load_specifier", "file", "files_read", "dropped_anchors")
_UNHASHED_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("name", "description", "version", "source", "as_of", "task", "phase", "knockout"), True),
    "genes": {"order_free_sha256", "spelling_free_sha256"},
    "scoring": {"excluded_stages"},
}


def _make_toml_schema_config(*, extra_properties: dict[str, Any], required_keys: Sequence[str] = ()) -> ConfigDict:
    """Adapt the JSON Schema to a TOML file, which may inherit keys and has keys that the loader resolves."""

    def update_schema(schema: dict[str, Any]) -> None:
        schema["properties"] = {
            key: value for key, value in schema["properties"].items() if key not in LOADER_RESERVED_KEYS
        }
        schema["properties"] |= extra_properties
        schema["required"] = list(required_keys)

    return ConfigDict(json_schema_extra=update_schema)


def _make_optional_field(default: object, *, description: str) -> Any:
    """Create a field that is serialized only if it is set, so that other contracts are stored as they were before."""
    return Field(default=default, description=description, exclude_if=lambda value: value == default)


_LIST_FILE_PROPERTY = {"file": {"type": "string", "description": "One name a line; the path is relative to this file."}}


class Genes(FrozenModel):
    """The gene panel. The fingerprint decides; the rest only explains a mismatch."""

    model_config = _make_toml_schema_config(extra_properties=_LIST_FILE_PROPERTY)

    count: PositiveCount
    sha256: PanelFingerprint
    order_free_sha256: PanelFingerprint | None = None
    spelling_free_sha256: PanelFingerprint | None = None
    names: tuple[str, ...] | None = Field(default=None, exclude=True, repr=False)

    @classmethod
    def from_names(cls, names: Sequence[str]) -> Self:
        """Build a panel with all three fingerprints from its ordered gene names."""
        return cls(
            count=len(names),
            sha256=compute_panel_fingerprint(names),
            order_free_sha256=compute_order_free_fingerprint(names),
            spelling_free_sha256=compute_spelling_free_fingerprint(names),
            names=tuple(names),
        )

    def is_same_panel(self, names: Sequence[str]) -> bool:
        """Return whether `names` are this panel's genes, in the same order."""
        return len(names) == self.count and compute_panel_fingerprint(names) == self.sha256


class Range(FrozenModel):
    """A number of cells, both ends included."""

    min: PositiveCount = 1
    max: PositiveCount | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:,}) is above max ({self.max:,}); one may be inherited, so set both")
        return self

    def is_in_range(self, cell_count: int) -> bool:
        """Return whether `cell_count` is between `min` and `max`, inclusive."""
        return self.clamp_count(cell_count) == cell_count

    def clamp_count(self, cell_count: int) -> int:
        """Return the count in this range that is nearest to `cell_count`."""
        return max(self.min, min(cell_count, self.max or cell_count))

    def __str__(self) -> str:
        if self.max is None:
            return f"at least {self.min:,}"
        return f"exactly {self.min:,}" if self.min == self.max else f"{self.min:,} to {self.max:,}"


class GroupRange(Range):
    """The number of cells in each group: those that share their values in the columns `by`."""

    model_config = _make_toml_schema_config(extra_properties={}, required_keys=["by"])

    by: Annotated[tuple[ElementKey, ...], Field(min_length=1, max_length=5)]
    allow_empty: bool = _make_optional_field(True, description="Whether all cells of a group may hold only zeros.")


class CellRange(Range):
    """The number of cells in the file and, with `per`, in each group."""

    per: GroupRange | None = None


class Labels(FrozenModel):
    """The column of cell types in obs, and the optional `obs['lineage']`."""

    model_config = _make_toml_schema_config(extra_properties={"add": {"type": "array", "items": {"type": "string"}}})

    column: ElementKey = DEFAULT_LABEL_COLUMN
    required: bool = False
    vocabulary: tuple[VocabularyEntry, ...] = ()
    closed: bool = True
    lineages: tuple[VocabularyEntry, ...] = ()


class ObsColumn(FrozenModel):
    """A further column of obs. It is required. With `values` it holds no others, and with `complete` all of them."""

    model_config = _make_toml_schema_config(extra_properties=_LIST_FILE_PROPERTY)

    values: tuple[VocabularyEntry, ...] = ()
    complete: bool = False
    exclude: tuple[VocabularyEntry, ...] = _make_optional_field(
        (), description="Entries to drop from `values` or `file`."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_excluded_values(cls, table: Any) -> Any:
        match table:
            case {"values": [*values], "exclude": [*excluded_values]}:
                return table | {"values": [value for value in values if value not in excluded_values]}
        return table

    @model_validator(mode="after")
    def _validate_complete(self) -> Self:
        if self.complete and not self.values:
            raise ValueError("complete needs a list; give `values` or `file`")
        return self


class Expression(FrozenModel):
    """X is counts, or log1p of counts scaled to `target_sum`. With `enforce`, a named mistake of scale is an error."""

    values: Literal["log1p", "counts"] = "log1p"
    target_sum: PositiveFiniteFloat = 10_000.0
    enforce: bool = False
    max_total: PositiveCount | None = None

    @model_validator(mode="after")
    def _validate_max_total(self) -> Self:
        if self.max_total and self.values != "counts":
            raise ValueError('max_total limits the counts of a cell; set values = "counts" beside it')
        return self


class Raw(FrozenModel):
    """The layer of raw counts. If `checked`, it must hold counts where it is present; if `required`, also be there."""

    layer: ElementKey = "raw"
    checked: bool = False
    required: bool = False

    @property
    def is_enabled(self) -> bool:
        """Whether the layer is validated."""
        return self.checked or self.required


class Coordinates(FrozenModel):
    """The cells' positions, in obsm."""

    key: ElementKey = "spatial_3D"
    required: bool = False


class Limits(FrozenModel):
    """The upload cap, and guards against files that would exhaust the reader."""

    file_bytes: PositiveCount = 1_200_000_000
    declared_bytes: PositiveCount = 8_000_000_000
    objects: PositiveCount = 10_000
    depth: Annotated[int, Field(gt=0, le=100, strict=True)] = 50
    rows: PositiveCount = 2_000_000
    string_bytes: PositiveCount = 10_000_000
    text_bytes: PositiveCount = 250_000_000
    nonzero_values: PositiveCount | None = _make_optional_field(None, description="The most that X may hold.")


class Contract(FrozenModel):
    """What one board accepts."""

    model_config = _make_toml_schema_config(
        extra_properties={
            "extends": {"type": "string", "description": "A built-in name, or a path relative to this file."}
        },
        required_keys=["name"],
    )

    name: Annotated[str, Field(min_length=1, max_length=200)]
    description: str = ""
    version: Annotated[str, Field(max_length=100)] | None = None
    source: Provenance = "own"
    as_of: date | None = Field(default=None, description="The day on which reported facts were true.")
    task: Annotated[str, Field(min_length=1, max_length=200)] = "T1"
    phase: Literal["validation", "test"] | None = Field(default=None, description="Set on the portal's own boards.")
    # Both are omitted when empty, so that a contract without plug-ins is stored as it was before they existed.
    plugins: tuple[PluginName, ...] = Field(
        default=(), exclude_if=operator.not_, description="Entry point names in the group vecheck.plugins."
    )
    plugin_versions: dict[str, Annotated[str, Field(min_length=1)]] = Field(
        default={}, exclude_if=operator.not_, description="The version of each plug-in. By default, the installed one."
    )
    knockout: ElementKey | None = Field(default=None, description="The knocked-out gene, whose change a report shows.")
    challenge: Literal["arc"] | None = _make_optional_field(None, description="Score by this challenge's own protocol.")
    genes: Genes
    # model_construct avoids building a separate validator for every nested model.
    cells: CellRange = Field(default_factory=CellRange.model_construct)
    labels: Labels = Field(default_factory=Labels.model_construct)
    obs: dict[ElementKey, ObsColumn] = {}
    expression: Expression = Field(default_factory=Expression.model_construct)
    raw: Raw = Field(default_factory=Raw.model_construct)
    coordinates: Coordinates = Field(default_factory=Coordinates.model_construct)
    limits: Limits = Field(default_factory=Limits.model_construct)
    severity: dict[str, Severity] = {}
    scoring: Scoring = Field(default_factory=Scoring.model_construct)
    load_specifier: str | None = Field(
        default=None, exclude=True, repr=False, description="The name or path that loads it again."
    )
    file: str | None = Field(default=None, exclude=True, repr=False, description="Set unless it is built in.")
    files_read: tuple[Path, ...] = Field(default=(), exclude=True, repr=False)
    dropped_anchors: dict[str, Anchors] = Field(
        default={},
        exclude=True,
        repr=False,
        description="Anchors inherited from another panel. The hashes of version 0.1 include them.",
    )

    @field_validator("scoring")
    @classmethod
    def _validate_metric_names(cls, scoring: Scoring, info: ValidationInfo) -> Scoring:
        """Reject unknown metrics. With plug-ins, the resolver does this after it has loaded them."""
        if info.data.get("challenge") and (scoring.metrics or scoring.group_by is not None):
            raise ValueError(
                "Arc's protocol fixes its six metrics and its groups, so remove [scoring]; "
                "a plug-in can still add rules"
            )
        if info.data.get("plugins") == ():
            require_known_metrics(scoring, BUILT_IN_METRIC_NAMES)
        return scoring

    @model_validator(mode="after")
    def _validate_coordinates(self) -> Self:
        # The default task is exempt, because stored contracts of that task may rank these metrics and must still load.
        if self.task != "T1" and not self.coordinates.required and SPATIAL_METRICS & self.scoring.metrics.keys():
            raise ValueError("the ranked metrics are scored on positions; set required = true under [coordinates]")
        return self

    @property
    def group_columns(self) -> tuple[str, ...]:
        """The columns of obs whose groups are scored separately."""
        default_columns = self.cells.per.by if self.cells.per else ()
        return default_columns if self.scoring.group_by is None else self.scoring.group_by

    @property
    def required_obs_columns(self) -> dict[str, ObsColumn]:
        """The required columns of obs, other than the label column."""
        group_columns = (*(self.cells.per.by if self.cells.per else ()), *self.group_columns)
        label_column = self.labels.column if self.labels.required else None
        return {name: ObsColumn() for name in group_columns if name != label_column} | self.obs

    @property
    def candidate_label_columns(self) -> tuple[str, ...]:
        """The columns of obs that may contain cell types, in order of preference."""
        return tuple(dict.fromkeys([self.labels.column, RELEASED_LABEL_COLUMN, DEFAULT_LABEL_COLUMN]))

    def compute_sha256(self) -> str:
        """Hash the fields that can change a verdict or a score, ignoring order and default values."""
        content = _canonicalize(self.model_dump(mode="json", exclude=_UNHASHED_FIELDS, exclude_defaults=True))
        tables = {key: table for key, table in content.items() if table}
        return hashlib.sha256(json.dumps(tables, sort_keys=True).encode()).hexdigest()

    def get_identity_fields(self) -> dict[str, Any]:
        """Return the fields of `ContractBoundModel` that identify this contract in a result."""
        return {
            "contract": self.name,
            "contract_version": self.version,
            "contract_sha256": self.compute_sha256(),
            "contract_file": self.file,
            "contract_plugins": dict(self.plugin_versions),
        }

    def get_ranked_metric_names(self) -> list[str]:
        """Return the names of the metrics that this contract ranks, or raise `VecheckError` if there are none."""
        if self.challenge:
            raise VecheckError(f"{self.name} has Arc's metrics, whose anchors come from a target. Use `vecheck score`.")
        if not self.scoring.metrics:
            raise VecheckError(f"{self.name} ranks no metrics. Add [scoring.metrics] to it, or extend a board.")
        return list(self.scoring.metrics)

    def attach_gene_names(self, names: Sequence[str]) -> Self:
        """Return this contract with `genes.names` set. The caller must verify that `names` match the panel."""
        genes = self.genes
        if genes.names:
            return self
        has_fingerprints = genes.order_free_sha256 and genes.spelling_free_sha256
        # Reuse the fingerprints if possible, as they are slow to compute.
        genes = genes.model_copy(update={"names": tuple(names)}) if has_fingerprints else Genes.from_names(names)
        return self.model_copy(update={"genes": genes})


def require_known_metrics(scoring: Scoring, known_names: Collection[str]) -> None:
    """Raise `ValueError` if `scoring` ranks a metric that is not in `known_names`."""
    if unknown_names := [name for name in scoring.metrics if name not in known_names]:
        raise ValueError(
            f"there is no metric {unknown_names[0]!r}; use one of {', '.join(known_names)}, "
            "or list its plug-in under plugins"
        )


def _canonicalize(value: Any) -> Any:
    """Sort and deduplicate every list in a JSON value."""
    if isinstance(value, dict):
        return {key: _canonicalize(item) for key, item in value.items()}
    return sorted(set(value)) if isinstance(value, list) else value
