"""CSV output, escaped against spreadsheet formula injection."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from vecheck.schemas.base import RenderableResult
from vecheck.schemas.text import escape_unprintable

# A spreadsheet may split on a different delimiter, so a formula after any comma or semicolon is escaped too.
_FORMULA_START_PATTERN = re.compile(r"(^|[,;])(?=[\s\"]*[=+\-@])")
_DECIMAL_PLACES = 6  # the highest precision of any metric


def render_csv(result: RenderableResult) -> str:
    """Render `result.to_rows()` under a header, which is written even if there are no rows."""
    return format_csv_rows(result.list_columns(), result.to_rows())


def format_csv_rows(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Format a header and `rows` as CSV. None and missing keys become empty fields."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_format_field, columns))
    writer.writerows([_format_field(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue()


def _format_field(value: object) -> str:
    if isinstance(value, float):
        return str(round(value, _DECIMAL_PLACES))
    return "" if value is None else _FORMULA_START_PATTERN.sub(r"\1'", escape_unprintable(str(value)))
