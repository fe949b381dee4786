"""A verification as a short Markdown summary, for a CI job's page or a pull request."""

import re
from collections.abc import Sequence

from s1rt.engines.reports.data import FORMAT
from s1rt.engines.reports.wording import (
    gpu_evidence,
    headline,
    measurements,
    outcomes,
    printable,
    split_commands,
    verdict,
)
from s1rt.engines.verify.results import Change, Check, Verification
from s1rt.runtime.plan import MarkedSpan

# GitHub drops a summary of more than 1 MiB.
_MOST_ITEMS, _MOST_SPANS, _MOST_CHARACTERS = 10, 5, 500

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#]|:(?=\S)|(?<=www)\.|^[-+]|(?<=\d)[.)](?= |$)", re.IGNORECASE)


def as_markdown(verification: Verification) -> str:
    first = verification.first_failure
    others = [check for check in verification.checks if not check.passed and check is not first]
    changes = sorted(verification.changes, key=lambda change: change.allowed)
    blocks = [
        f'<!-- "{FORMAT}" -->',
        f"## {headline(verification)}: {_code(verification.model)}",
        f"Bundle {_code(verification.bundle)}: {_prose(verdict(verification))}",
        f"**First failure:** {_failure(first)}" if first else "",
        _prose(gpu_evidence(verification)),
        _targets(verification),
        _section("Notes on the verdict", [_prose(note) for note in verification.notes]),
        _section("Other failures", [_failure(check) for check in others]),
        _section("Changed answers", [_change(change) for change in changes]),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _targets(verification: Verification) -> str:
    rows = [("Target", "Result", "Evidence", "Checks"), ("---",) * 4]
    for outcome in outcomes(verification):
        status = "**failed**" if outcome.status == "failed" else outcome.status
        evidence = outcome.target.evidence if outcome.checks else "none"
        rows.append((_prose(outcome.target.title), status, evidence, _prose(outcome.summary)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _section(title: str, items: Sequence[str]) -> str:
    lines = [f"- {item}" for item in items[:_MOST_ITEMS]]
    if len(items) > _MOST_ITEMS:
        lines.append(f"- and {len(items) - _MOST_ITEMS:,} more, in report.html")
    return "\n".join([f"### {title}", "", *lines]) if items else ""


def _failure(check: Check) -> str:
    return f"{_code(check.place)} in {_code(check.target)}: {_code(check.detail or measurements(check))}"


def _change(change: Change) -> str:
    lines = [
        f"{_code(change.question)} of {_code(change.case)} in {_code(change.target)}, "
        f"{'allowed' if change.allowed else '**not allowed**'}: {_code(change.description)}",
        _spans("lost", change.lost, change.text),
        _spans("gained", change.gained, change.text),
    ]
    return "\n  - ".join(filter(None, lines))


def _spans(verb: str, spans: Sequence[MarkedSpan], text: str) -> str:
    shown = [f"{_code(text[span.start : span.end])} as {_code(span.label)}" for span in spans[:_MOST_SPANS]]
    if len(spans) > _MOST_SPANS:
        shown.append(f"and {len(spans) - _MOST_SPANS:,} more")
    return f"{verb} {', '.join(shown)}" if spans else ""


def _code(text: str) -> str:
    """Text from a request. Outside tables, nothing in a code span is markup."""
    line = _one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " if "`" in line else ""
    return f"{fence}{padding}{line}{padding}{fence}" if line else ""


def _prose(text: str) -> str:
    """Our own sentences, which may name a path or a question."""
    parts = split_commands(_one_line(text))
    return "".join(f"`{part}`" if index % 2 else _escaped(part) for index, part in enumerate(parts))


def _escaped(text: str) -> str:
    # No backslash keeps GitHub from linking an address or a user's name, but a comment inside it does.
    return _MARKUP.sub(r"\\\g<0>", text).replace("@", "@<!---->")


def _one_line(text: str) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= _MOST_CHARACTERS else line[:_MOST_CHARACTERS] + "…"
