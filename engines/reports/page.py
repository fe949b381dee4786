"""A verification as one HTML page that needs no script and no other file."""

from collections.abc import Sequence

from s1rt.engines.reports import charts, wording
from s1rt.engines.reports.parts.page import render
from s1rt.engines.verify.results import Evidence, Verification

MOST_CHANGES = 100


def as_page(
    verification: Verification, polygraphy_commands: Sequence[str], engine_commands: Sequence[str] = ()
) -> str:
    return render(
        "page.html.jinja",
        {"drift_chart": charts.drift_chart, "measurements": wording.measurements},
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
