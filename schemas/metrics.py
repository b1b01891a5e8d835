"""The result models of raw metrics. An undefined value is None, and `undefined` gives the reason."""

from typing import Literal

from vecheck.schemas.base import RenderableResult, StoredModel
from vecheck.schemas.report import Report


class CellTypeMetrics(StoredModel):
    """The cell counts and the pseudobulk correlation, with its 95% interval, of one cell type."""

    cell_type: str
    prediction_cells: int
    target_cells: int
    pseudobulk_pearson: float | None
    pseudobulk_pearson_low: float | None
    pseudobulk_pearson_high: float | None


class GroupMetrics(StoredModel):
    """The raw metric values of one group."""

    group: str
    metrics: dict[str, float | None]
    undefined: dict[str, str] = {}
    by_cell_type: tuple[CellTypeMetrics, ...] = ()


class Metrics(RenderableResult):
    """The raw metric values of one prediction, with its validation report. With `groups`, they are the means."""

    schema_version: Literal[1] = 1
    metrics: dict[str, float | None]
    undefined: dict[str, str] = {}
    by_cell_type: tuple[CellTypeMetrics, ...] = ()
    groups: tuple[GroupMetrics, ...] = ()
    seed: int
    notes: tuple[str, ...] = ()
    report: Report

    def to_rows(self) -> list[dict[str, object]]:
        """Return one row per metric, followed by one per group and metric."""
        return _build_value_rows(self) + [
            row | {"group": group.group} for group in self.groups for row in _build_value_rows(group)
        ]


def _build_value_rows(result: Metrics | GroupMetrics) -> list[dict[str, object]]:
    return [
        {"metric": name, "value": value, "undefined": result.undefined.get(name)}
        for name, value in result.metrics.items()
    ]
