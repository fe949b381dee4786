"""A verification as one HTML page that needs no script and no other file."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from s1rt.engines.reports import charts, wording
from s1rt.engines.reports.data import FORMAT
from s1rt.engines.reports.excerpts import excerpt
from s1rt.engines.verify.results import Evidence, Verification

MOST_CHANGES = 100


def as_page(
    verification: Verification, polygraphy_commands: Sequence[str], engine_commands: Sequence[str] = ()
) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        counted=wording.counted,
        drift_chart=charts.drift_chart,
        duration=_duration,
        excerpt=excerpt,
        measurements=wording.measurements,
        number=wording.number,
        split_commands=wording.split_commands,
    )
    page = templates.get_template("page.html.jinja").render(
        format=FORMAT,
        Evidence=Evidence,
        run=verification,
        headline=wording.headline(verification),
        verdict=wording.verdict(verification),
        gpu_evidence=wording.gpu_evidence(verification),
        outcomes=wording.outcomes(verification),
        titles={target.name: target.title for target in verification.targets},
        changes=sorted(verification.changes, key=lambda change: change.allowed)[:MOST_CHANGES],
        memory=charts.memory_chart(verification.build),
        commands={"comparisons": polygraphy_commands, "engines": engine_commands},
    )
    return wording.printable(page)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return "{} min {} s".format(*divmod(round(seconds), 60))
