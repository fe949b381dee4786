"""A report before it has a format. Its strings are plain text, and may be a user's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from s1rt.runtime.files.text import Json

FORMAT = "s1rt-report"
"""Stands near the start of each file of a report, which tells it from another tool's of the same name."""
HEADER = {"format": FORMAT, "version": 1}
PAGE = "report.html"


@dataclass(frozen=True)
class Cell:
    text: str
    aside: str = ""
    tone: Literal["", "passed", "failed"] = ""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class TestCase:
    suite: str
    classname: str
    name: str
    failure: str | None = None
    skipped: str | None = None
    output: str = ""


@dataclass(frozen=True)
class Document:
    """CI publishes the summary and the XML, so only `private`, `details` and `data` may quote a request."""

    headline: str
    passed: bool
    subject: str
    verdict: str
    date: str
    """In ISO 8601."""
    seconds: float
    template: str
    """The body of the HTML page."""
    details: Mapping[str, object]
    """The values that the template shows."""
    data: Json
    remarks: Sequence[str] = ()
    """Sentences that follow the verdict."""
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    """What the verdict does not cover."""
    private: Sequence[str] = ()
    """Further notes, for the page and the terminal."""
    lists: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For the summary, by title: what to look up on the page."""
    tests: Sequence[TestCase] = ()

    @property
    def readable_date(self) -> str:
        return self.date.replace("T", " ").replace("+00:00", " UTC")
