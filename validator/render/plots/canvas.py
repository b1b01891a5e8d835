"""Rendering of figures to inline SVG for light and dark themes, and the shared axes helpers."""

import io
import re
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type DrawFunction = Callable[[Figure], object]
type TickFormatter = Callable[[float, Any], str]
type Legend = tuple[tuple[str, str], ...]  # (CSS class in results.css, label) per color

FIGURE_WIDTH = 300  # points; one point is one CSS pixel at the minimum size, which fills a narrow phone viewport
# Each has a contrast ratio of at least 3 in both themes, because CSS cannot recolor rasterized scatter plots.
PREDICTION_COLOR = "#3a86d4"
COMPARISON_COLOR = "#c97a12"
ERROR_COLOR = "#e5484d"
NEUTRAL_COLOR = "#7d8896"
TEXT_COLOR = "#010203"  # a sentinel, replaced with currentColor in the SVG

_FONT_FAMILY = "DejaVu Sans"  # bundled with matplotlib and used for text metrics; replaced with the page's font
_RC_PARAMS = {
    "font.family": _FONT_FAMILY,
    "font.size": 11,
    "text.parse_math": False,  # a $ in a label or path is literal
    "svg.fonttype": "none",  # emit <text> elements, because the browser has glyphs for every script
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.labelsize": 10,
    "ytick.labelsize": 10,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), TEXT_COLOR),
}
_POINTS_PER_INCH = 72
_RASTER_DPI = 2 * _POINTS_PER_INCH  # the device pixel ratio of a phone
_RC_PARAMS_LOCK = threading.Lock()  # rcParams are global to the process


class FigureSpec(NamedTuple):
    """A figure that has not been rendered yet.

    Attributes:
        title: The heading above the figure.
        caption: States which data is plotted and which is omitted.
        height: In points.
        draw: Draws on an empty matplotlib figure.
        legend: Rendered in HTML, outside the SVG.
        alt_text: The plotted values for screen readers, if `caption` does not contain them.
    """

    title: str
    caption: str
    height: float
    draw: DrawFunction
    legend: Legend = ()
    alt_text: str = ""


def render_svg(figure_spec: FigureSpec, figure_index: int) -> str:
    """Render an inline <svg>, leaving the caller's rcParams unchanged.

    `figure_index` salts the element ids, so it must be unique within a page.
    """
    from matplotlib import style
    from matplotlib.figure import Figure

    buffer = io.StringIO()
    rc_params = _RC_PARAMS | {"svg.hashsalt": str(figure_index)}
    with _RC_PARAMS_LOCK, style.context(["default", rc_params]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(FIGURE_WIDTH / _POINTS_PER_INCH, figure_spec.height / _POINTS_PER_INCH))
        figure_spec.draw(figure)
        figure.savefig(buffer, format="svg", transparent=True, dpi=_RASTER_DPI)
    return _convert_to_inline_svg(buffer.getvalue())


def _convert_to_inline_svg(document: str) -> str:
    """Remove the header, whose CSS rule would apply to an entire notebook. Only tags are edited, never text nodes."""
    view_box = re.findall(r'viewBox="[^"]*"', document)[0]
    body = document[document.index('<g id="figure_1">') :]
    body = re.sub(r"<[^>]*>", lambda match: _rewrite_tag(match[0]), body)
    return f'<svg {view_box} aria-hidden="true">' + re.sub(r">\s*\n\s*<", "><", body)


def _rewrite_tag(tag: str) -> str:
    """Remove the id of a group or image, and inherit the page's text color and font."""
    tag = re.sub(r'^(<g|<image[^>]*?) id="[^"]*"', r"\1", tag)
    return tag.replace(TEXT_COLOR, "currentColor").replace(f"'{_FONT_FAMILY}'", "system-ui, sans-serif")


def add_axes(
    figure: Figure, left: float = 52, bottom: float = 38, right: float = 14, top: float = 16, **options: Any
) -> Axes:
    """Add axes with fixed margins in points, which takes half the time of matplotlib's automatic layout."""
    height = figure.get_figheight() * _POINTS_PER_INCH
    bounds = (left / FIGURE_WIDTH, bottom / height, 1 - (left + right) / FIGURE_WIDTH, 1 - (bottom + top) / height)
    return figure.add_axes(bounds, **options)


def format_compact_number(value: float, _position: object = None) -> str:
    """Format a tick label, such as 0.25, 1,500, 20k, 3M or 1e+12."""
    for divisor, suffix, min_value in ((1e6, "M", 1e6), (1e3, "k", 1e4)):
        if min_value <= abs(value) < 1e9:
            return f"{value / divisor:.4g}{suffix}".replace("-", "−")
    return re.sub("^-", "−", f"{value + 0.0:,.4g}")


def format_percent_tick(value: float, _position: object = None) -> str:
    """Format a fraction as a tick label in percent."""
    return f"{100 * value:.3g}%"


def set_ticks(
    axis: Any, max_intervals: int = 5, formatter: TickFormatter = format_compact_number, **options: Any
) -> None:
    """Set major ticks with a step of 1, 2 or 5 times a power of ten. `options` are passed to `MaxNLocator`."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(max_intervals, steps=[1, 2, 5, 10], **options))
    axis.set_major_formatter(formatter)


def draw_scatter(axes: Axes, x: Any, y: Any, color: Any, size: Any = 7, alpha: float = 0.65) -> None:
    """Draw a rasterized scatter plot. `size` is the marker area in square points."""
    axes.scatter(x, y, s=size, color=color, alpha=alpha, linewidths=0, rasterized=True)
