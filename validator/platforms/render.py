"""Rendering of the bundle templates."""

from collections.abc import Mapping
from functools import cache

import jinja2

_TEMPLATE_SUFFIX = ".jinja"


@cache
def _get_jinja_environment() -> jinja2.Environment:
    """Return the environment of `templates/`. No template is HTML, so nothing is autoescaped."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("vecheck.platforms"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render_template_directory(directory: str, context: Mapping[str, object]) -> dict[str, bytes]:
    """Render each template under templates/`directory`, keyed by its path in the bundle."""
    environment = _get_jinja_environment()
    prefix = f"{directory}/"
    files = {}
    for name in environment.list_templates(filter_func=lambda name: name.startswith(prefix)):
        bundle_path = name.removeprefix(prefix).removesuffix(_TEMPLATE_SUFFIX)
        files[bundle_path] = environment.get_template(name).render(context).encode()
    return files
