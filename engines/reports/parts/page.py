"""Renders one HTML page that needs no script and no other file."""

from collections.abc import Callable, Mapping
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from s1rt.engines.reports.parts.excerpts import excerpt
from s1rt.engines.reports.parts.files import FORMAT
from s1rt.engines.reports.parts.text import counted, duration, number, printable, split_commands


def render(template: str, filters: Mapping[str, Callable[..., object]], **values: object) -> str:
    """Render a template, which is named by its path in the reports' package. Every value is escaped."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        filters,
        counted=counted,
        duration=duration,
        excerpt=excerpt,
        number=number,
        split_commands=split_commands,
    )
    return printable(templates.get_template(template).render(format=FORMAT, **values))
