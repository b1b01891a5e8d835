"""Shortening of labels to a width in columns."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

# From coarse to fine: path components, words, characters.
_TOKEN_PATTERNS = (r"[/\\]|[^/\\]+", r"[/\\_ -]|[^/\\_ -]+", r"(?s).")


def _measure_widths(text: str) -> list[int]:
    return [2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text]


def truncate_middle(text: str, max_width: int) -> str:
    """Shorten `text` to `max_width` columns by eliding its middle, as paths and labels differ most at their ends."""
    widths = _measure_widths(text)
    if sum(widths) <= max_width:
        return text
    kept_length = max(max_width // max(widths) - 1, 3)
    prefix_length = kept_length // 3
    return f"{text[:prefix_length]}…{text[prefix_length - kept_length :]}"


def shorten_labels(labels: Iterable[str], max_width: int) -> dict[str, str]:
    """Map each of `labels` to a form of at most `max_width` columns. Distinct labels get distinct forms."""
    short_labels = {label: label for label in labels}
    long_labels = [label for label in short_labels if sum(_measure_widths(label)) > max_width]
    short_labels |= _shorten_group(long_labels, max_width)
    label_counts = Counter(short_labels.values())
    for number, label in enumerate(long_labels, 1):
        if label_counts[short_labels[label]] > 1:
            suffix = f" #{number}"
            short_labels[label] = truncate_middle(short_labels[label], max_width - len(suffix)) + suffix
    return short_labels


def _shorten_group(labels: Sequence[str], max_width: int) -> dict[str, str]:
    """Elide what all `labels` have in common, truncate, and repeat for each subset that still collides."""
    if len(labels) < 2:
        return {label: truncate_middle(label, max_width) for label in labels}
    for pattern in _TOKEN_PATTERNS:
        elided_labels = _elide_common_ends(labels, pattern)
        if all(sum(_measure_widths(label)) <= max_width for label in elided_labels):
            break
    groups = defaultdict(list)
    for label, elided_label in zip(labels, elided_labels, strict=True):
        groups[truncate_middle(elided_label, max_width)].append(label)
    short_labels: dict[str, str] = {}
    for short_label, group in groups.items():
        is_divisible = 1 < len(group) < len(labels)
        short_labels |= _shorten_group(group, max_width) if is_divisible else dict.fromkeys(group, short_label)
    return short_labels


def _count_common_tokens(token_lists: Iterable[list[str]]) -> int:
    """Return the length of the common prefix of `token_lists`."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*token_lists, strict=False))))


def _elide_common_ends(labels: Sequence[str], token_pattern: str) -> list[str]:
    """Replace the common leading tokens and the common trailing tokens with an ellipsis, keeping at least one token."""
    token_lists = [re.findall(token_pattern, label) for label in labels]
    start = _count_common_tokens(tokens[:-1] for tokens in token_lists)
    suffix_length = _count_common_tokens(tokens[:start:-1] for tokens in token_lists)
    return [
        "…" * bool(start) + "".join(tokens[start : len(tokens) - suffix_length]) + "…" * bool(suffix_length)
        for tokens in token_lists
    ]
