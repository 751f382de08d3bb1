"""Renders the HTML templates in `templates/`."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(template_name: str, **values: Any) -> str:
    """Return the template rendered with `values`, each of which is HTML-escaped unless it is `Markup`."""
    return (
        Environment(
            loader=PackageLoader("dtnd.study"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        .get_template(template_name)
        .render(values)
    )
