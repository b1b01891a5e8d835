"""Match the gene names of a file to the panel. The gene rules and the repair steps share these functions."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from vecheck.profiling.profile import FileProfile
from vecheck.schemas import Genes
from vecheck.schemas.panel import compute_order_free_fingerprint, normalize_spelling
from vecheck.schemas.text import quote_value

ENSEMBL_ID_PATTERN = re.compile(r"ENS[A-Z]*G\d{6,}")


def find_gene_name_corrections(gene_names: Sequence[str], panel_names: Sequence[str]) -> dict[str, str]:
    """Map each name outside the panel to the missing panel gene that it misspells, if the match is one-to-one."""
    return _compute_corrections(tuple(gene_names), tuple(panel_names))


@lru_cache(maxsize=1)  # four rules call it with the same arguments
def _compute_corrections(gene_names: tuple[str, ...], panel_names: tuple[str, ...]) -> dict[str, str]:
    missing_names = set(panel_names).difference(gene_names)
    extra_names = set(gene_names).difference(panel_names)
    missing_by_key = _index_by_unique_key(missing_names)
    extra_by_key = _index_by_unique_key(extra_names)
    corrections = {name: missing_by_key[key] for key, name in extra_by_key.items() if key in missing_by_key}
    return {name: corrections[name] for name in gene_names if name in corrections}  # in column order


def _index_by_unique_key(names: set[str]) -> dict[str, str]:
    """Index `names` by their normalized spelling, omitting keys that collide."""
    keys = list(map(normalize_spelling, names))
    key_counts = Counter(keys)
    return {key: name for key, name in zip(keys, names, strict=True) if key_counts[key] == 1}


def correct_gene_names(gene_names: Sequence[str], panel_names: Sequence[str]) -> list[str]:
    """Return `gene_names` with each unambiguous misspelling replaced by the panel's name."""
    corrections = find_gene_name_corrections(gene_names, panel_names)
    return [corrections.get(name, name) for name in gene_names]


def describe_spelling_difference(gene_names: Sequence[str]) -> str:
    """Return a clause that states the most likely way in which `gene_names` differ from the panel's spelling."""
    if any(name.startswith(("b'", 'b"')) for name in gene_names):
        return "they are bytes saved as text, in the form b'...'"
    if any(name != name.strip().strip("\"'") for name in gene_names):
        return "they have spaces or quotes around them"
    joined_names = "".join(gene_names)
    if joined_names.isupper() or joined_names.islower():
        return f"they are in {'upper' if joined_names.isupper() else 'lower'} case"
    distinct_names = set(gene_names)
    suffixed_names = [name for name in gene_names if re.fullmatch(r"[^-]+-\d", name) and name[:-2] in distinct_names]
    example = f", as in {quote_value(suffixed_names[0])}" if suffixed_names else ""
    return f"they differ in letter case or in a separator, such as the suffix -1 where the panel has .1{example}"


def are_ensembl_ids(names: Sequence[str]) -> bool:
    """Return whether more than half of `names` are Ensembl gene IDs."""
    return 2 * sum(1 for name in names if ENSEMBL_ID_PATTERN.match(name)) > len(names)


def is_panel_in_any_order(names: Sequence[str], panel: Genes) -> bool:
    """Return whether `names` is a permutation of the panel. The panel's fingerprints are sufficient for this."""
    return len(names) == panel.count and (
        panel.is_same_panel(names) or compute_order_free_fingerprint(names) == panel.order_free_sha256
    )


def find_panel_column(profile: FileProfile, panel: Genes) -> str | None:
    """Find the var column that contains the panel's names.

    Returns:
        None if the index already contains them, or if the index or another such column contradicts the column.
    """
    index_names = profile.var.names or []
    columns = {key: names for key, names in profile.var.text_columns.items() if _contains_panel(names, panel)}
    if not columns or _contains_panel(index_names, panel):
        return None
    key, names = next(iter(columns.items()))
    is_ambiguous = any(other_names != names for other_names in columns.values())
    return None if _contradicts_index(names, index_names) or is_ambiguous else key


def _contains_panel(names: list[str], panel: Genes) -> bool:
    return set(panel.names) <= set(names) if panel.names else is_panel_in_any_order(names, panel)


def _contradicts_index(column_values: list[str], index_names: list[str]) -> bool:
    """Return whether a gene is at different positions in the column and in the index, so the column is stale."""
    column_keys = list(map(normalize_spelling, column_values))
    distinct_keys = set(column_keys)
    key_pairs = zip(map(normalize_spelling, index_names), column_keys, strict=True)
    return any(index_key != column_key and index_key in distinct_keys for index_key, column_key in key_pairs)


def find_duplicate_gene_columns(gene_names: Sequence[str]) -> dict[str, list[int]]:
    """Map each name that occurs more than once to its column indices."""
    columns_by_name: dict[str, list[int]] = {name: [] for name, count in Counter(gene_names).items() if count > 1}
    for column, name in enumerate(gene_names):
        if name in columns_by_name:
            columns_by_name[name].append(column)
    return columns_by_name


def can_drop_to_panel(gene_names: Sequence[str], profile: FileProfile, panel: Genes) -> bool:
    """Return whether dropping columns yields the panel, with no choice between duplicates whose values differ."""
    conflicting_names = profile.x.conflicting_duplicate_genes
    if panel.names is None:
        return not conflicting_names and is_panel_in_any_order(list(dict.fromkeys(gene_names)), panel)
    return set(panel.names) <= set(correct_gene_names(gene_names, panel.names)).difference(conflicting_names)
