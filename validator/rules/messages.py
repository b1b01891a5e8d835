"""Build the text of findings: references to cells, genes and matrices, and hints."""

from collections.abc import Collection, Sequence
from pathlib import PurePath
from textwrap import indent

import numpy as np

from vecheck.arrays import IndexArray
from vecheck.defaults import LOSSY_REPAIR_STEPS, RepairStepName
from vecheck.profiling.profile import FileProfile
from vecheck.rules.registry import Rule, Violation
from vecheck.rules.strip_policy import get_steps_required_to_load
from vecheck.schemas import Contract, Severity
from vecheck.schemas.text import escape_unprintable, format_command_line, format_examples, quote_value

FILL_GENES_REMEDY = (
    "If your model leaves out genes, pass only the predicted ones to vecheck.build_submission, with against=STAGE. "
    "It fills the others from each cell's nearest released cell."
)
_PORTAL_NOTE = (
    "This rule comes from the challenge's task page, which the contract T1 follows. "
    "The upload portal is less strict, and accepts this. To check by the portal's rules, use -c T1:val."
)


def format_cell(profile: FileProfile, row: int | np.intp) -> str:
    """Identify a cell by name and by row index, because names may repeat."""
    names = profile.obs.names
    return f"row {row}" if names is None else f"{quote_value(names[row])} (row {row})"


def format_gene(profile: FileProfile, column: int) -> str:
    """Identify a gene by name, or by column index if the names are unreadable."""
    names = profile.var.names
    return f"column {column}" if names is None else quote_value(names[column])


def format_cells(profile: FileProfile, rows: IndexArray) -> str:
    """Identify the first few cells of `rows`, and count the rest."""
    return format_examples((format_cell(profile, row) for row in rows), len(rows))


def format_genes(profile: FileProfile, columns: IndexArray) -> str:
    """Identify the first few genes of `columns`, and count the rest."""
    return format_examples((format_gene(profile, column) for column in columns), len(columns))


def format_values(values: Collection[str]) -> str:
    """Quote the first few values, and count the rest."""
    return format_examples(map(quote_value, values), len(values))


def format_paths(paths: Collection[str]) -> str:
    """Escape the first few HDF5 paths, and count the rest."""
    return format_examples(map(escape_unprintable, paths), len(paths))


def format_corrections(corrections: dict[str, str]) -> str:
    """Format the first few pairs of an actual and an expected spelling, and count the rest."""
    pairs = (f"{quote_value(actual)} for {quote_value(expected)}" for actual, expected in corrections.items())
    return format_examples(pairs, len(corrections))


def list_alternative_matrices(profile: FileProfile) -> list[str]:
    """List the matrices other than X as Python expressions, such as `adata.raw.X`."""
    layers = [f"adata.layers[{quote_value(name)}]" for name in profile.storage.layer_names]
    layers += [array for array in profile.storage.unscored_arrays if array.startswith(("adata.obsm", "adata.uns"))]
    return ["adata.raw.X", *layers] if profile.storage.has_raw_attribute else layers


def prepend_panel_definition(script: str, contract: Contract) -> str:
    """Prepend the assignment of the variable `panel`, which `script` uses."""
    assignment = f"panel = list(vecheck.load_contract({contract.load_specifier or 'CONTRACT'!r}).genes.names)"
    if not contract.genes.names:
        assignment += "  # after `vecheck genes add`"
    return f"{assignment}\n{script}"


class HintBuilder:
    """Builds the hints of one report. A hint suggests `vecheck fix` only if that command removes the finding."""

    def __init__(
        self, profile: FileProfile, contract: Contract, path: str, violations: Sequence[tuple[Rule, Violation]]
    ) -> None:
        self._contract = contract
        self._path = path
        self._stage_paths = profile.stages.paths
        self._requires_panel_names = any(violation.requires_panel_names for _, violation in violations)
        # None if `vecheck fix` cannot load the data.
        self._prerequisite_steps = get_steps_required_to_load(profile, contract) if profile.storage.is_file else None
        is_transposed = any(rule.fix == "transpose" for rule, _ in violations)
        if self._prerequisite_steps is not None and is_transposed and profile.storage.has_raw_attribute:
            self._prerequisite_steps.add("strip")  # anndata cannot transpose .raw

    def build_hint(self, rule: Rule, violation: Violation, severity: Severity, script: str) -> str:
        """Join the remedy, the indented script, and, where they apply, the fix command and the note on the portal."""
        sections = [violation.remedy or rule.remedy, indent(script, "    ")]
        if rule.fix and violation.can_fix and self._prerequisite_steps is not None:
            sections.append(self._format_fix_suggestion({rule.fix, *self._prerequisite_steps}))
        if self._contract.load_specifier == "T1" and _is_portal_less_strict(rule, severity):
            sections.append(_PORTAL_NOTE)
        return "\n".join(escape_unprintable(line) for section in sections for line in section.split("\n") if line)

    def _format_fix_suggestion(self, steps: set[RepairStepName]) -> str:
        panel_note = ". In place of PANEL, give the gene list or a released stage" if self._requires_panel_names else ""
        return f"vecheck can write a fixed copy{panel_note}:\n    {self._format_fix_command(steps)}"

    def _format_fix_command(self, steps: set[RepairStepName]) -> str:
        path = f"./{self._path}" if self._path.startswith("-") else self._path
        arguments = ["vecheck", "fix", path, "-c", self._contract.load_specifier or "CONTRACT"]
        if self._requires_panel_names:
            arguments += ["--genes", "PANEL"]
        for stage_path in self._stage_paths:
            arguments += ["--against", stage_path]
        for step in LOSSY_REPAIR_STEPS:
            if step in steps:
                arguments += ["--allow", step]
        return format_command_line([*arguments, "--output", f"fixed-{PurePath(path).name}"])


def _is_portal_less_strict(rule: Rule, severity: Severity) -> bool:
    return rule.portal_behavior == "nothing" or (rule.portal_behavior == "warning" and severity == "error")
