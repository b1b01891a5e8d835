"""Base classes and field types of the models."""

import operator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from vecheck.schemas.errors import VecheckError

if TYPE_CHECKING:
    import pandas

type DataFrame = pandas.DataFrame  # evaluated lazily, so inspect.signature needs no import
PositiveFiniteFloat = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Provenance = Literal["official", "reported", "own"]


def _reject_slash(name: str) -> str:
    if "/" in name:
        raise ValueError("a name cannot contain a slash; give the column, layer or key alone")
    return name


ElementKey = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200), AfterValidator(_reject_slash)
]


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys."""

    # Validators are built on first use: most commands need few models, and start-up is half of a check's run time.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class StoredModel(FrozenModel):
    """A model that users save. It preserves the keys that a later version added."""

    model_config = ConfigDict(extra="allow")


class ContractBoundModel(StoredModel):
    """A result that identifies its contract. `contract_file` is the contract's path, or null if it is built in.

    `contract_plugins` has the version of each of its plug-ins, and is omitted if there are none.
    """

    contract: str
    contract_version: str | None = None
    contract_sha256: str | None = None
    contract_file: str | None = None
    contract_plugins: dict[str, str] = Field(default={}, exclude_if=operator.not_)


class TabularModel(StoredModel):
    """A model that converts to a table."""

    def to_rows(self) -> list[dict[str, object]]:
        """Return the rows of `to_dataframe` as dictionaries."""
        raise NotImplementedError

    def list_columns(self) -> list[str]:
        """Return the keys of `to_rows`, in order of first occurrence. A model that can have no rows overrides this."""
        return list(dict.fromkeys(column for row in self.to_rows() for column in row))

    def to_dataframe(self) -> DataFrame:
        """Return the rows of `to_rows` as a pandas DataFrame."""
        from pandas import DataFrame

        return DataFrame(self.to_rows(), columns=self.list_columns())


class RenderableResult(TabularModel):
    """A result that a notebook displays as HTML."""

    def _repr_html_(self) -> str:
        """Render through an entry point: vecheck.render imports this package, so an import would be a cycle."""
        from importlib.metadata import entry_points

        for entry_point in entry_points(group="vecheck.renderers", name="notebook"):
            return str(entry_point.load()(self))
        raise VecheckError("The entry point 'notebook' of the group 'vecheck.renderers' is missing. Reinstall vecheck.")
