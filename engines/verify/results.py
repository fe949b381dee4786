"""What a verification found. The reports are made from this alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from s1rt.engines.qualification import Qualification
from s1rt.runtime.bundle.manifest import Build, Source
from s1rt.runtime.plan import MarkedSpan
from s1rt.runtime.progress import Activity
from s1rt.scoring.arrays import Array

_FAULTS_SHOWN = 3

Subject = Literal["files", "structure", "states", "logits", "answers"]
"""What a check looks at. "states" are the outputs of the graphs before the heads, in running order."""


class Evidence(StrEnum):
    """How far a target's checks go, weakest first."""

    BUILT = "built"
    CPU = "checked on the CPU"
    GPU = "run on a GPU"


@dataclass(frozen=True)
class Target:
    """One thing that is compared with the frozen tensors, such as the BF16 engine graphs on the CPU."""

    name: str
    title: str
    evidence: Evidence
    skipped: str | None = None
    """Why it was not checked."""


@dataclass(frozen=True)
class Measure:
    error: float
    """Always finite: NaN or an infinity fails a check before anything is measured."""
    limit: float
    drift: float | None = None
    """The reference's own BF16 drift, where the limit follows from it."""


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

    @classmethod
    def from_faults(
        cls, target: str, subject: Subject, place: str, faults: Iterable[str], cached: bool = False
    ) -> "Check":
        """Make a check that passes if there are no `faults`. Each is a sentence; the first few are shown."""
        found = list(faults)
        more = [f"There are {len(found) - _FAULTS_SHOWN} more."] if len(found) > _FAULTS_SHOWN else []
        return cls(
            target, subject, place, not found, " ".join([*found[:_FAULTS_SHOWN], *more]), cached=cached
        )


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
class Note:
    """Something that the verdict does not cover."""

    text: str


@dataclass(frozen=True)
class Scope:
    """The model that was verified, and the names of the cases that were used."""

    model: str
    cases: tuple[str, ...]


@dataclass(frozen=True)
class Hardware:
    """What a target ran on."""

    target: str
    name: str


@dataclass(frozen=True, eq=False)
class ComparedArrays:
    """Two flat arrays that Polygraphy compared, and the limit on their largest difference."""

    target: str
    name: str
    expected: Array
    actual: Array
    limit: float


@dataclass(frozen=True, eq=False)
class GraphInputs:
    graph: str
    feed: Mapping[str, Array]


Finding = Target | Check | Change | Note | Scope | Hardware | ComparedArrays | GraphInputs
"""What checks yield as they run. `verify` sorts these into a `Verification`."""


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
    compared: tuple[ComparedArrays, ...] = ()
    """With these, Polygraphy can repeat the comparison."""
    twin_inputs: tuple[GraphInputs, ...] = ()
    """What each FP32 twin was fed for the first case."""

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def first_failure(self) -> Check | None:
        """The earliest failure in what was computed, which locates the fault; else any failed check."""
        failed = [check for check in self.checks if not check.passed]
        computed = (check for check in failed if check.subject not in ("files", "structure"))
        return next(computed, failed[0] if failed else None)
