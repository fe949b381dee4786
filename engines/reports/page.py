"""A verification as one HTML page that needs no script and no other file."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from s1rt.engines.reports import findings
from s1rt.engines.reports.data import FORMAT
from s1rt.engines.verification.results import Verification


def as_page(verification: Verification, polygraphy_commands: Sequence[str]) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("page.html.jinja").render(
        format=FORMAT, run=verification, verdict=findings.verdict(verification), commands=polygraphy_commands
    )
    return findings.printable(page)
