"""Identify files by content: checksums, the HDF5 signature, and earlier outputs of vecheck."""

import hashlib
import re
from pathlib import Path
from typing import Literal

OutputKind = Literal[
    "check", "metrics", "score", "backtest", "explainer", "summary", "editable", "fix", "baseline", "demo", "rank",
    "pack", "audit",
]  # fmt: skip
# An attribute of the root group of an .h5ad file. anndata drops it, so it is absent once a user has rewritten the file.
WRITER_ATTRIBUTE = "written-by"

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_INSPECTED_CHARACTERS = 20_000_000
_JSON_PREFIX = r'\{\n  "schema_version": 1,\n'
_HTML_PREFIX = r"<!doctype html>\n.{0,500}<title>vecheck "
_TEXT_PREFIX = r"(VALID|INVALID|SUSPECT|UNCHECKED)  [^\n]*  \([^\n]*\)\n"
# The first match wins. Results are recognized by their format, which is also what other programs parse.
_OUTPUT_PATTERNS: tuple[tuple[OutputKind, str], ...] = (
    (
        "rank",
        rf'{_JSON_PREFIX}  "teams": |{_HTML_PREFIX}ranking<|rank +team +total |team,rank,rank_low,rank_high,',
    ),
    (
        "audit",
        rf'\{{\n  "contract": .*\n  "controls": |{_HTML_PREFIX}audit<|Audit of [^\n]*\n\n(control|metric) '
        r"|control,total,gain,margin,",
    ),
    (
        "score",
        rf'{_JSON_PREFIX}.*\n  "seeds": |{_HTML_PREFIX}score<|{_TEXT_PREFIX}.*\nmetric +raw '
        r"|rank +total +verdict +file|path,verdict,rank,total,unchanged,",
    ),
    (
        "backtest",
        rf'\{{\n  "contract": .*\n  "folds": |{_HTML_PREFIX}backtest<|Back-test on .*\nheld out |time,given,total,',
    ),
    ("metrics", rf'{_JSON_PREFIX}  "metrics": |{_HTML_PREFIX}metrics<|{_TEXT_PREFIX}.*\nmetric +value'),
    (
        "check",
        rf'{_JSON_PREFIX}  "files": \[(?!.*\n  ")|{_HTML_PREFIX}reports<|{_TEXT_PREFIX}'
        r"|[\d,]+ files?: [\d,]+ valid\.\n\Z",
    ),
    (
        "check",
        r'<\?xml [^\n]*\n<testsuites name="vecheck"|::(error|warning|notice) (file|title)=|valid: [^\n]*\.h5ad',
    ),
    ("pack", r'meta\.json\0.{502}\{"cli_version": "vecheck '),
    ("explainer", rf"{_HTML_PREFIX}explainer<"),
    ("check", r"path,verdict,codes\n"),
    ("metrics", r"metric,value,undefined\n"),
    ("summary", r"path,verdict,rank,total,repeat_of,"),
)
_CHECKSUM_HEADER_TEMPLATE = "# Written by vecheck ({}). Once you edit this file, vecheck will not replace it.\n"


def compute_file_sha256(path: Path) -> str:
    """Compute the hexadecimal SHA-256 digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_hdf5_file(path: Path) -> bool:
    """Return whether the HDF5 signature is at offset 0 or, after a user block, at 512 times a power of two."""
    with path.open("rb") as file:
        for offset in (0, *(512 << power for power in range(30))):
            file.seek(offset)
            if file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE:
                return True
    return False


def add_checksum_header(text: str) -> str:
    """Prepend a `#` comment with the checksum of `text`, so that a later edit can be detected."""
    return _CHECKSUM_HEADER_TEMPLATE.format(hashlib.sha256(text.encode()).hexdigest()[:12]) + text


def is_replaceable_output(path: Path, kind: OutputKind) -> bool:
    """Return whether `path` is empty or an earlier output of this `kind`."""
    if not path.stat().st_size:
        return True  # as created by mktemp
    if is_hdf5_file(path):
        return read_root_attribute(path, WRITER_ATTRIBUTE) == f"vecheck {kind}".encode()
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_MAX_INSPECTED_CHARACTERS)
    if kind == "editable":
        return text == add_checksum_header(text.partition("\n")[2])
    detected_kind = _detect_output_kind(text)
    # `metrics` and `score` write a check report for a rejected file.
    return detected_kind == kind or (detected_kind == "check" and kind in ("metrics", "score"))


def _detect_output_kind(text: str) -> OutputKind | None:
    return next((kind for kind, pattern in _OUTPUT_PATTERNS if re.match(pattern, text, re.DOTALL)), None)


def read_root_attribute(path: Path, name: str) -> bytes | None:
    """Return a fixed-length string attribute of an HDF5 file's root group, or None if it cannot be read."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            value = file.attrs.get(name)
            return value if isinstance(value, bytes) else None
    except OSError, RuntimeError:
        return None
