"""Gene names for a contract that has only a fingerprint, from a file or from the user's panel store."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vecheck.fileio.outputs import make_directory, write_text_atomically
from vecheck.schemas import Contract, ContractError, Genes, Limits, built_in_contracts
from vecheck.schemas.files import iter_candidate_lists
from vecheck.schemas.panel import (
    compute_panel_fingerprint,
    compute_spelling_free_fingerprint,
    find_matching_panel,
    find_spreadsheet_dates,
)
from vecheck.schemas.text import format_count, quote_value


def get_panel_directory() -> Path:
    """Return the directory of the panel store, under VECHECK_HOME or the user's data directory."""
    from platformdirs import user_data_path

    return Path(os.environ.get("VECHECK_HOME") or user_data_path("vecheck")) / "panels"


def read_gene_names(path: Path) -> list[str]:
    """Read the index of var from an .h5ad file, or return an empty list if it has no var."""
    from vecheck.h5ad.reader import open_h5ad_document

    with open_h5ad_document(path, Limits()) as document:
        return list(document.aligned_elements.var.read_row_names().tolist()) if document.aligned_elements.var else []


def iter_gene_list_candidates(source: Any) -> Iterator[list[str]]:
    """Iterate over the possible gene lists of a text file, an .h5ad file or an AnnData."""
    if not isinstance(source, Path):
        return iter([[str(name) for name in source.var_names]])
    return iter([read_gene_names(source)]) if source.suffix.casefold() == ".h5ad" else iter_candidate_lists(source)


def read_verified_gene_names(source: Any, panels: Sequence[Genes]) -> list[str]:
    """Read the gene names of a text list, an .h5ad file or an AnnData. They must match one of `panels`."""
    candidate_lists = []
    for candidate in iter_gene_list_candidates(source):
        candidate_lists.append(candidate)
        for panel in panels:
            if names := find_matching_panel([candidate], panel.count, panel.sha256):
                return names
    nearest_panel = min(panels, key=lambda panel: abs(panel.count - len(candidate_lists[0])))
    source_name = source if isinstance(source, Path) else "The AnnData"
    raise ContractError(
        f"{source_name} is not the panel ({nearest_panel.count:,} genes, fingerprint {nearest_panel.sha256}): "
        f"{_describe_mismatch(candidate_lists, nearest_panel)}. "
        "Give the starter kit's list unedited, or a released stage, and name its board with `contract`."
    )


def _describe_mismatch(candidate_lists: list[list[str]], panel: Genes) -> str:
    if dates := find_spreadsheet_dates(name for names in candidate_lists for name in names):
        return f"a spreadsheet has turned names into dates, such as {quote_value(dates[0])}"
    fingerprints = (compute_spelling_free_fingerprint(names[-panel.count :]) for names in candidate_lists)
    if any(fingerprint == panel.spelling_free_sha256 for fingerprint in fingerprints):
        return "it has the right genes, but in another order, letter case or spelling"
    names = candidate_lists[0]
    return f"it has {format_count(len(names), 'name')} with the fingerprint {compute_panel_fingerprint(names)}"


def _get_stored_panel_path(genes: Genes) -> Path:
    return get_panel_directory() / f"{genes.sha256}.txt"


def store_panel(path: Path, panels: Sequence[Genes]) -> tuple[Genes, Path]:
    """Verify the gene list at `path` against `panels` and store it. Return the panel and its stored path."""
    names = read_verified_gene_names(path, panels)
    genes = Genes.from_names(names)
    stored_path = _get_stored_panel_path(genes)
    make_directory(stored_path.parent)
    write_text_atomically(stored_path, "\n".join(names) + "\n")
    return genes, stored_path


def resolve_gene_names(contract: Contract) -> Contract:
    """Complete the contract's panel from the panel store or from a built-in contract with the same fingerprint.

    This reads files, so call it only when the names are needed.
    """
    genes = contract.genes
    if genes.names:
        return contract
    with suppress(ContractError):
        if names := find_matching_panel(iter_candidate_lists(_get_stored_panel_path(genes)), genes.count, genes.sha256):
            return contract.attach_gene_names(names)
    built_in_panels = (board.genes for board in built_in_contracts())
    matches = (panel for panel in built_in_panels if (panel.count, panel.sha256) == (genes.count, genes.sha256))
    return contract.model_copy(update={"genes": next(matches, genes)})
