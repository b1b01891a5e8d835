"""Fingerprints of gene panels, and normalization of gene names."""

import hashlib
import re
from collections.abc import Iterable

from vecheck.schemas.arguments import validate_arguments

_DATE_PATTERN = re.compile(r"\d{1,2}-[A-Z][a-z]{2}|(Mar|Sep)-\d{2}|\d{4}-\d\d-\d\d|\d{1,2}/\d{1,2}/\d{2,4}")


def compute_panel_fingerprint(names: Iterable[str]) -> str:
    """Compute the challenge's official fingerprint, which depends on both the gene names and their order."""
    return hashlib.sha256("\n".join(names).encode()).hexdigest()[:16]


def compute_order_free_fingerprint(names: Iterable[str]) -> str:
    """Compute a fingerprint that ignores the order of `names`."""
    return compute_panel_fingerprint(sorted(names))


def compute_spelling_free_fingerprint(names: Iterable[str]) -> str:
    """Compute a fingerprint that ignores the order of `names` and the differences that `spelling_free` removes."""
    return compute_order_free_fingerprint(map(normalize_spelling, names))


def find_matching_panel(candidate_lists: Iterable[list[str]], gene_count: int, sha256: str) -> list[str] | None:
    """Return the first candidate with the fingerprint `sha256`, without any leading title or header lines."""
    suffixes = (names[-gene_count:] for names in candidate_lists)
    return next((names for names in suffixes if compute_panel_fingerprint(names) == sha256), None)


@validate_arguments
def spelling_free(name: str) -> str:
    """Remove from a gene's name what tools often change: letter case, separators, spaces and Python's b'' wrapper.

    Args:
        name: A gene's name.

    Returns:
        Text that is the same for all such spellings of the name.

    Example:
        >>> vecheck.schemas.spelling_free("b'SEPT2-1'")
        'sept2.1'
    """
    return normalize_spelling(name)


def normalize_spelling(name: str) -> str:
    """Implement `spelling_free` without argument validation, which is too slow for every gene of a panel."""
    if name.startswith(("b'", 'b"')):
        name = name[1:]
    return strip_quotes(name).casefold().replace("-", ".").replace("_", ".")


def strip_quotes(text: str) -> str:
    """Remove the quotes and whitespace that surround `text`."""
    return text.strip().strip("\"'").strip()


def find_spreadsheet_dates(names: Iterable[str]) -> list[str]:
    """Return the names that look like dates. A spreadsheet converts March1 to `1-Mar`, for example."""
    return [name for name in names if _DATE_PATTERN.fullmatch(name)]
