"""Readers for the small text files that configure vecheck: TOML, gene lists and value lists."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vecheck.schemas.errors import ContractError
from vecheck.schemas.panel import find_spreadsheet_dates, normalize_spelling, strip_quotes
from vecheck.schemas.text import quote_value

MAX_TEXT_FILE_BYTES = 20_000_000
_MAX_CANDIDATE_COLUMNS = 20
_SEPARATOR_PATTERN = re.compile(r"[,;\t|]")
_HEADER_PATTERN = re.compile(
    r"(gene|feature|var)s?([ _.-]?(name|symbol|id)s?)?|symbols?|names?|_?index|x|0", re.IGNORECASE
)
_TOTALS_ROW_PATTERN = re.compile(r"(grand )?totals?\b[\d\s:(),.]*", re.IGNORECASE)


def read_text_file(path: Path) -> str:
    """Read a UTF-8 file of at most `MAX_TEXT_FILE_BYTES`, dropping any byte order mark."""
    try:
        if path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise ContractError(
                f"{path} is over {MAX_TEXT_FILE_BYTES:,} bytes, too large to be the text file meant here."
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ContractError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    except OSError as error:
        raise ContractError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, raising `ContractError` if it is unreadable or malformed."""
    try:
        return tomllib.loads(read_text_file(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ContractError(f"{path} is not valid TOML: {error}. Correct that line.") from None


def can_serialize_as_list(names: Sequence[str]) -> bool:
    """Return whether `names` survive a round trip through a file with one name per line."""
    are_serializable = all(name.isprintable() and name == strip_quotes(name) and not _is_blank(name) for name in names)
    return are_serializable and 0 < len(names) == len(set(names))


def _is_blank(line: str) -> bool:
    return not _SEPARATOR_PATTERN.sub("", line).strip()


def iter_candidate_lists(path: Path) -> Iterator[list[str]]:
    """Yield every interpretation of a text file as a list: by line, by column, then as a single row.

    The caller selects one by its fingerprint.
    """
    lines = [line for line in read_text_file(path).splitlines() if not _is_blank(line)]
    yield [strip_quotes(line) for line in lines]
    rows = [[strip_quotes(field) for field in _SEPARATOR_PATTERN.split(line)] for line in lines]
    for column_index in range(min(max(map(len, rows), default=0), _MAX_CANDIDATE_COLUMNS)):
        yield _select_column(rows, column_index)
    yield [name for row in rows for field in row for name in field.split()]


def _select_column(rows: list[list[str]], column_index: int) -> list[str]:
    return [row[column_index] for row in rows if column_index < len(row) and row[column_index]]


def read_panel_list(path: Path) -> list[str]:
    """Read a gene list that defines a panel. With no fingerprint to verify it, any ambiguous entry is an error."""
    names = next(iter_candidate_lists(path))
    if names[:1] == ["gene_name"]:  # the header of Arc's gene_names.csv
        del names[0]
    if not names:
        raise ContractError(f"{path} lists no genes. Write one gene name on each line.")
    has_header = bool(_HEADER_PATTERN.fullmatch(names[0])) or " " in names[0]
    if invalid_names := names[:1] if has_header else _find_invalid_entries(names):
        raise ContractError(
            f"{path}: {quote_value(invalid_names[0])} looks like a header, a table row or a date, not a gene name. "
            "Write one gene name on each line and nothing else, or give the list's `count` and `sha256` beside `file`."
        )
    name, occurrence_count = Counter(names).most_common(1)[0]
    if occurrence_count > 1:
        raise ContractError(f"{path} lists {quote_value(name)} {occurrence_count} times. A panel names each gene once.")
    return names


def _find_invalid_entries(entries: list[str]) -> list[str]:
    """Return the table rows, comments, code fences and unprintable entries or, if there are none, the dates."""
    malformed_entries = [
        entry
        for entry in entries
        if _SEPARATOR_PATTERN.search(entry) or entry.startswith(("#", "```")) or not entry.isprintable()
    ]
    return malformed_entries or find_spreadsheet_dates(entries)


def read_value_list(path: Path, column: str) -> list[str]:
    """Read the allowed values of the obs column `column`, from a list or from a table with that header."""
    values = _read_named_column(path, column)
    has_unknown_header = False
    if values is None:
        values = [strip_quotes(line.rstrip(",;")) for line in next(iter_candidate_lists(path))]
        has_unknown_header = bool(values) and _starts_with_header(values)
    if not values:
        raise ContractError(f"{path} lists no values. Write one value on each line.")
    invalid_values = values[:1] if has_unknown_header else _find_invalid_entries(values)
    if invalid_values or _TOTALS_ROW_PATTERN.fullmatch(values[-1]):
        invalid_value = invalid_values[0] if invalid_values else values[-1]
        raise ContractError(
            f"{path}: {quote_value(invalid_value)} looks like a title, a table row, a total or a date, not a value. "
            f"Write one value on each line, under the header {column!r} or none. "
            "A value of that form can go under `values`."
        )
    return list(dict.fromkeys(values))


def _starts_with_header(values: list[str]) -> bool:
    is_title = " " in values[0] and not any(" " in value for value in values[1:])
    return is_title or bool(_HEADER_PATTERN.fullmatch(values[0]))


def _read_named_column(path: Path, column: str) -> list[str] | None:
    """Return the entries below the header `column`, or None if there is no such header. Title rows are skipped."""
    lines = read_text_file(path).splitlines(keepends=True)
    expected_header = _normalize_header(column)
    for delimiter in ",;\t":
        rows = _parse_rows(lines, delimiter, path)
        for row_index, row in enumerate(rows):
            headers = [_normalize_header(field) for field in row]
            if expected_header not in headers:
                continue
            data_rows = rows[row_index + 1 :]
            if len(headers) > 1:
                return _select_column(data_rows, headers.index(expected_header))
            # In a single-column list, extra fields are joined again so that the caller reports them.
            entries = (strip_quotes(delimiter.join(fields).rstrip(",;\t")) for fields in data_rows)
            return [entry for entry in entries if entry]
    return None


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], optional_columns: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the location and the fields of each row of a delimited table. Title rows and blank rows are skipped.

    `columns` gives the accepted headers of each required column, in order of preference.
    """
    rows, header_index = _find_table(path, columns)
    header_row = rows[header_index]
    indices = _index_columns(header_row, {**columns, **{name: (name,) for name in optional_columns}})
    for row_number, row in enumerate(rows[header_index + 1 :], header_index + 2):
        if not any(row) or row == header_row:
            continue
        location = f"{path}, row {row_number}"
        if any(row[len(header_row) :]):
            raise ContractError(f"{location} has more fields than the header. Quote values that contain the delimiter.")
        fields = {name: row[index] for name, index in indices.items() if index < len(row)}
        if empty_names := [name for name in columns if not fields.get(name)]:
            raise ContractError(f"{location} has no {empty_names[0]}. Fill it in, or delete the row.")
        yield location, dict.fromkeys(optional_columns, "") | fields


def _find_table(path: Path, columns: Mapping[str, Sequence[str]]) -> tuple[list[list[str]], int]:
    """Return the rows under the first delimiter that gives a header with all `columns`, and that header's index."""
    text = read_text_file(path)
    for delimiter in ",;\t":
        rows = _parse_rows(text.splitlines(keepends=True), delimiter, path)
        for row_index, row in enumerate(rows):
            if len(_index_columns(row, columns)) < len(columns):
                continue
            if text.count('"') % 2 and any("\n" in field for field in rows[-1]):
                raise ContractError(f"{path}, row {len(rows)} opens a quotation mark that is never closed. Close it.")
            return rows, row_index
    raise ContractError(f"{path} has no header with the required columns. Add the row {','.join(columns)}.")


def _index_columns(header_row: list[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    headers = [_normalize_header(field) for field in header_row]
    return {
        name: headers.index(header)
        for name, aliases in columns.items()
        for header in map(_normalize_header, reversed(aliases))
        if header in headers
    }


def _normalize_header(header: str) -> str:
    return normalize_spelling(header.replace(" ", "_"))


def _parse_rows(lines: list[str], delimiter: str, path: Path) -> list[list[str]]:
    import csv

    try:
        return [list(map(strip_quotes, row)) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error as error:
        raise ContractError(f"{path} is not a list or a table: {error}. Write one value on each line.") from None
