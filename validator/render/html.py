"""Self-contained HTML: complete pages, and fragments for notebooks."""

import re
import zlib
from collections.abc import Sequence
from functools import cache

import jinja2
from markupsafe import Markup, escape

from vecheck.render import audit_messages, messages, ranking_messages
from vecheck.render.change import format_change_lines
from vecheck.render.plots import audit, scores
from vecheck.render.plots.labels import shorten_labels
from vecheck.render.plots.layout import PageFigureRenderer
from vecheck.render.plots.ranking import build_rank_interval_figure
from vecheck.schemas import Backtest, Intake, Metrics, Repair, Report, Reports, Score, Skill, Submission
from vecheck.schemas.audit import Audit
from vecheck.schemas.base import RenderableResult
from vecheck.schemas.ranking import TeamRanking
from vecheck.schemas.text import escape_unprintable, format_count

# Result type -> (template, page name). The template defines the macro `render_<page name>`. The page name is also in
# the <title>, by which vecheck recognizes its earlier output.
_RESULT_TEMPLATES = {
    Repair: ("reports.html", "repair"),
    Reports: ("reports.html", "reports"),
    Report: ("reports.html", "report"),
    Score: ("scores.html", "score"),
    Backtest: ("scores.html", "backtest"),
    Skill: ("scores.html", "skill"),
    Metrics: ("scores.html", "metrics"),
    Intake: ("intake.html", "intake"),
    TeamRanking: ("ranking.html", "ranking"),
    Audit: ("audit.html", "audit"),
}
_VERDICT_SORT_ORDER = ("invalid", "unchecked", "suspect", "valid")


def render_html(result: RenderableResult) -> str:
    """Render a complete page, in ASCII so that it is independent of the output stream's encoding."""
    return _render_template("page.html", result).encode("ascii", "xmlcharrefreplace").decode()


def render_html_fragment(result: RenderableResult) -> str:
    """Render a <div> with scoped styles, for a notebook cell."""
    return _render_template("fragment.html", result)


def _render_template(template_name: str, result: RenderableResult) -> str:
    result_template, page_name = next(
        names for result_type, names in _RESULT_TEMPLATES.items() if isinstance(result, result_type)
    )
    template = get_jinja_environment().get_template(template_name)
    return template.render(result=result, result_template=result_template, page_name=page_name)


@cache
def get_jinja_environment() -> jinja2.Environment:
    """Return the cached, autoescaping environment of `templates/`, with the globals and filters that they use."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vecheck.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        messages=messages, format_count=format_count, score_plots=scores, PageFigureRenderer=PageFigureRenderer
    )
    environment.globals.update(format_change_lines=format_change_lines)
    environment.globals.update(ranking_messages=ranking_messages, build_rank_interval_figure=build_rank_interval_figure)
    environment.globals.update(audit_messages=audit_messages, audit_plots=audit)
    environment.policies["json.dumps_kwargs"] = {}  # the default, sort_keys=True, would reorder the metrics
    environment.filters.update(
        escape_unprintable=escape_unprintable,
        format_inline_code=_format_inline_code,
        sort_by_verdict=_sort_by_verdict,
        sort_flagged_first=_sort_flagged_first,
        compute_id_prefix=_compute_id_prefix,
        shorten_labels=shorten_labels,
    )
    return environment


def _format_inline_code(text: str) -> Markup:
    """Escape `text` and convert its backtick spans to <code>. Only for messages that vecheck wrote."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _sort_by_verdict(files: Sequence[Report]) -> list[Report]:
    return sorted(files, key=lambda file: _VERDICT_SORT_ORDER.index(file.verdict))


def _sort_flagged_first(files: Sequence[Submission]) -> list[Submission]:
    return sorted(files, key=lambda file: not messages.get_duplicate_flags(file))


def _compute_id_prefix(files: Sequence[Report]) -> str:
    """Hash `files` into a prefix for their section ids, so that the links of two results in one notebook differ."""
    return f"files-{zlib.crc32(ascii(list(files)).encode()):x}"
