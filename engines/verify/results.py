"""What a verification found. The reports are made from this alone."""

from dataclasses import dataclass
from typing import Literal

from s1rt.engines.qualification import Qualification
from s1rt.runtime.bundle.manifest import Build, Source
from s1rt.runtime.plan import MarkedSpan
from s1rt.runtime.progress import Activity

Subject = Literal["files", "structure", "states", "logits", "answers"]
"""What a check looks at. "states" are the outputs of the graphs before the heads, in running order."""


@dataclass(frozen=True)
class Target:
    """One thing that is held to the frozen tensors, such as the BF16 engine graphs on the CPU."""

    name: str
    title: str
    evidence: Literal["built", "checked on the CPU", "run on a GPU"]
    skipped: str | None = None
    """Why it was not checked."""


@dataclass(frozen=True)
class Measure:
    error: float
    """Finite: values that are not fail a check before anything is measured."""
    limit: float
    drift: float | None = None
    """E, the reference's own BF16 drift, where the limit follows from it."""


@dataclass(frozen=True)
class Check:
    target: str
    subject: Subject
    place: str
    """A graph, a question kind, or the name of some other check. Unique within a target."""
    passed: bool
    detail: str = ""
    """Why it failed, and in which case. It may quote a request."""
    worst: Measure | None = None
    """The largest error."""
    mean: Measure | None = None
    """The mean error, which BF16 states are also held to."""
    cached: bool = False
    """Whether the outputs that were compared come from an earlier run."""


@dataclass(frozen=True)
class Change:
    """An answer that differs from the frozen one in more than its numbers."""

    target: str
    case: str
    question: str
    allowed: bool
    """In BF16, a result that lay close enough to its threshold may change."""
    description: str
    text: str = ""
    """For a span question, the text that the spans index by code point."""
    lost: tuple[MarkedSpan, ...] = ()
    gained: tuple[MarkedSpan, ...] = ()


@dataclass(frozen=True)
class Verification:
    bundle: str
    model: str
    source: Source
    build: Build | None
    frozen: str
    mode: str
    cases: tuple[str, ...]
    date: str
    tools: dict[str, str]
    targets: tuple[Target, ...]
    checks: tuple[Check, ...]
    """In the order that they finished."""
    changes: tuple[Change, ...]
    notes: tuple[str, ...]
    """What the verdict does not cover, such as spans when no case has a positive one."""
    qualification: Qualification | None
    """The record that these engines passed on a GPU, in this run or an earlier one."""
    activities: tuple[Activity, ...]
    first_result_seconds: float | None
    """From the start of verifying to the first comparison of computed values."""
    seconds: float

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def first_failure(self) -> Check | None:
        """The earliest failure in what was computed, which locates the fault; else any failed check."""
        failed = [check for check in self.checks if not check.passed]
        computed = (check for check in failed if check.subject not in ("files", "structure"))
        return next(computed, failed[0] if failed else None)
