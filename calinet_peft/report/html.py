"""Fill the HTML templates, in which users' text stays text."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from calinet_peft.errors import counted
from calinet_peft.report.text import number, percent, printable


def render(template: str, *, notebook: bool = False, **values: Any) -> str:
    """A template that extends base.html, as a whole page or as a fragment for a `notebook`."""
    return _environment().get_template(template).render(notebook=notebook, **values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("calinet_peft.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"counted": counted, "number": number, "percent": percent, "grouped": "{:,}".format}
    return environment


def _visible(value: Any) -> Any:
    """Escaping leaves control characters and bidi overrides at work, so they are spelled out first."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value
