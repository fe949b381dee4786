"""What a verification found. The reports are made from this alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import numpy as np

from s1rt.runtime.bundle.manifest import Build, Graph, Source
from s1rt.runtime.plan import MarkedSpan
from s1rt.runtime.progress import Activity
from s1rt.scoring.arrays import Array
from s1rt.store.coverage import Coverage
from s1rt.store.qualification import Qualification

_FAULTS_SHOWN = 3

Subject = Literal["files", "structure", "alone", "states", "logits", "answers"]
"""What a check looks at. "alone" is one engine, kernel or product on given inputs. "states" are the chained
outputs of the graphs before the heads, in running order."""

FROZEN_TENSORS = "frozen tensors"
"""The place of the check whose failure explains all the others."""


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

    @property
    def share(self) -> float:
        """The share of the limit that the error takes."""
        return self.error / self.limit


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
    """The largest error, with no value left out."""
    mean: Measure | None = None
    """The mean error, which BF16 states are also held to."""
    cached: bool = False
    """Whether the outputs that were compared come from an earlier run."""
    bulk: Measure | None = None
    """The largest error without the worst token in each twenty, which has a tighter gate."""
    slope: Measure | None = None
    """For an engine alone, the fitted error in the scale of what it computed."""

    @property
    def is_numeric(self) -> bool:
        return self.subject not in ("files", "structure")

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
    """In BF16 or INT8, a result that lay close enough to its threshold may change."""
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
class EnginesRun:
    """What the real engines were checked on, and how that went."""

    gpu: str
    coverage: Coverage
    wrong_numbers: bool


@dataclass(frozen=True, eq=False)
class ComparedArrays:
    """Two flat arrays that Polygraphy compared, and the limit on their largest difference."""

    target: str
    name: str
    expected: Array
    actual: Array
    limit: float

    @classmethod
    def failing(cls, target: str, name: str) -> "ComparedArrays":
        """Stand in for what could not be compared, so that a repeat with Polygraphy fails too."""
        return cls(target, name, np.zeros(1), np.full(1, np.nan), 0.0)


@dataclass(frozen=True, eq=False)
class GraphInputs:
    graph: str
    feed: Mapping[str, Array]
    twin: str
    """The FP32 twin's path in the bundle."""
    bf16: tuple[str, ...]
    """The inputs that the engine takes in BF16."""

    @classmethod
    def of(cls, graph: Graph, feed: Mapping[str, Array]) -> "GraphInputs":
        bf16 = (
            spec.name for file in graph.variants.values() for spec in file.inputs if spec.dtype == "bfloat16"
        )
        twin = graph.variants.get("fp32")
        return cls(graph.name, feed, twin.path if twin else "", tuple(bf16))


Finding = Target | Check | Change | Note | Scope | EnginesRun | ComparedArrays | GraphInputs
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
    """What each FP32 twin was fed, for the first case that reaches it."""
    qualified: bool = False
    """Whether the record covers all that this mode asks for."""
    quotes_traffic: bool = False
    """Whether the cases may be a user's own requests, which failures and changes quote."""

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def first_failure(self) -> Check | None:
        """The cause: wrong frozen tensors, or else the earliest wrong numbers, or else any failed check."""
        failed = [check for check in self.checks if not check.passed]
        return min(failed, key=lambda c: (c.place != FROZEN_TENSORS, not c.is_numeric), default=None)
