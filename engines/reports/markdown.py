"""A verification as a short Markdown summary, for a CI job's page or a pull request."""

from s1rt.engines.reports.parts.markdown import code, prose, section, summary, table
from s1rt.engines.reports.wording import gpu_evidence, headline, measurements, outcomes, verdict
from s1rt.engines.verify.results import Change, Check, Verification


def as_markdown(verification: Verification) -> str:
    first = verification.first_failure
    others = [check for check in verification.checks if not check.passed and check is not first]
    changes = sorted(verification.changes, key=lambda change: change.allowed)
    blocks = [
        f"## {headline(verification)}: {code(verification.model)}",
        f"Bundle {code(verification.bundle)}: {prose(verdict(verification))}",
        f"**First failure:** {_failure(first)}" if first else "",
        prose(gpu_evidence(verification)),
        _targets(verification),
        section("Notes on the verdict", [prose(note) for note in verification.notes]),
        section("Other failures", [_failure(check) for check in others]),
        section("Changed answers", [_change(change) for change in changes]),
    ]
    return summary(blocks)


def _targets(verification: Verification) -> str:
    rows = []
    for outcome in outcomes(verification):
        status = "**failed**" if outcome.status == "failed" else outcome.status
        evidence = outcome.target.evidence if outcome.checks else "none"
        rows.append((prose(outcome.target.title), status, evidence, prose(outcome.summary)))
    return table(("Target", "Result", "Evidence", "Checks"), rows)


def _failure(check: Check) -> str:
    return f"{code(check.place)} in {code(check.target)}: {code(check.detail or measurements(check))}"


def _change(change: Change) -> str:
    allowed = "allowed" if change.allowed else "**not allowed**"
    place = f"{code(change.question)} of {code(change.case)} in {code(change.target)}"
    return f"{place}, {allowed}: {code(change.description)}"
