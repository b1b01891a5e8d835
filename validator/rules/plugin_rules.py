"""Rules that plug-ins define. The pipeline runs their functions once, and the engine reports the stored results."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vecheck.arrays import Float32Array
from vecheck.profiling.profile import FileProfile
from vecheck.rules.registry import Rule, RuleSkippedError, Violation
from vecheck.schemas import Contract
from vecheck.threads import import_module_with_lock

type SubmissionCheck = Callable[[Submission], Iterable[Violation] | None]


class Submission:
    """The prediction that a plug-in's rule inspects. Each rule gets its own copy of the data.

    Attributes:
        shape: The numbers of cells and genes in X.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        gene_names: list[str],
        read_obs: Callable[[], Any],
        read_blocks: Callable[[], Iterator[Float32Array]],
    ) -> None:
        self.shape = shape
        self._gene_names = gene_names
        self._read_obs = read_obs
        self._read_blocks = read_blocks

    @cached_property
    def obs(self) -> Any:
        """The cell annotations, as a pandas DataFrame. Accessing them skips the rule for a bare matrix."""
        obs = self._read_obs()
        if obs is None:
            raise RuleSkippedError("a matrix has no obs")
        return obs.copy()

    @cached_property
    def var_names(self) -> Any:
        """The gene names in the stored order, as a pandas Index."""
        return import_module_with_lock("pandas").Index(self._gene_names, dtype="str")

    def iter_blocks(self) -> Iterator[Float32Array]:
        """Yield the stored values of X as dense float32 arrays of consecutive cells × all genes, in row order."""
        return self._read_blocks()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PluginRule(Rule):
    """A rule whose `check` reports the stored results of the plug-in's function, `check_submission`."""

    check_submission: SubmissionCheck


def iter_stored_violations(code: str, profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """Yield the violations that the plug-in rule `code` produced, or skip the rule if it did not run."""
    result: list[Violation] | str = profile.plugin_results.get(code, "the file could not be read")
    if isinstance(result, str):
        raise RuleSkippedError(result)
    yield from result
