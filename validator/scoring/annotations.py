"""The cell and gene annotations that a dataset carries for the metrics of plug-ins."""

from typing import Any, NamedTuple

from vecheck.arrays import IndexArray


class CellAnnotations(NamedTuple):
    """All of obs as a pandas DataFrame, or None for a bare matrix, and the names of the panel's genes."""

    obs: Any
    gene_names: list[str]

    def select_rows(self, rows: IndexArray | None) -> CellAnnotations:
        """Return the annotations of `rows`, in that order. None selects all."""
        return self if self.obs is None or rows is None else self._replace(obs=self.obs.iloc[rows])

    def append_rows(self, other: CellAnnotations) -> CellAnnotations:
        """Return these rows followed by those of `other`. A column that `other` lacks is filled with missing values."""
        if self.obs is None:
            return self
        import pandas

        return self._replace(obs=pandas.concat([self.obs, other.obs])[self.obs.columns])
