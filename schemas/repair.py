"""The result models of `fix`."""

from vecheck.schemas.base import StoredModel
from vecheck.schemas.report import Report, Reports


class Change(StoredModel):
    """One applied repair step. `script` is the equivalent Python code for the user's pipeline."""

    step: str
    description: str
    script: str


class Repair(Reports):
    """The result of `fix`. `files` has the report on the copy, or on the original if `output` is null (no copy)."""

    output: str | None
    changes: tuple[Change, ...] = ()

    @property
    def report(self) -> Report:
        """The only entry of `files`."""
        return self.files[0]
