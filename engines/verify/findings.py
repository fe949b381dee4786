"""Gathers the results of a verification as they come."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from s1rt.engines.verify.comparing import Limits, Output, Pair, compare
from s1rt.engines.verify.results import Change, Check, Subject, Target
from s1rt.runtime.progress import Timeline
from s1rt.scoring.arrays import Array

_FAULTS_SHOWN = 3


@dataclass(eq=False)
class Findings:
    timeline: Timeline
    listener: Callable[[Check], None]
    targets: list[Target] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outputs: dict[str, list[Output]] = field(default_factory=lambda: defaultdict(list))
    """What Polygraphy compared, by target."""
    inputs: dict[str, Mapping[str, Array]] = field(default_factory=dict)
    """What each FP32 twin was fed for the first case."""
    hardware: dict[str, str] = field(default_factory=dict)
    """What each target ran on."""
    first_result: float | None = None
    """When, on the timeline, the first computed values were judged."""

    def add(self, check: Check) -> None:
        self.checks.append(check)
        self.listener(check)

    def require_none(
        self, target: str, subject: Subject, place: str, faults: Iterable[str], cached: bool = False
    ) -> bool:
        found = list(faults)
        more = [f"There are {len(found) - _FAULTS_SHOWN} more."] if len(found) > _FAULTS_SHOWN else []
        self.add(
            Check(target, subject, place, not found, " ".join([*found[:_FAULTS_SHOWN], *more]), cached=cached)
        )
        return not found

    def compare(
        self,
        target: str,
        subject: Subject,
        place: str,
        pairs: Mapping[str, Pair],
        limits: Limits,
        cached: bool,
    ) -> None:
        check, outputs = compare(target, subject, place, pairs, limits, cached)
        self.outputs[target] += outputs
        if self.first_result is None:
            self.first_result = self.timeline.now()
        self.add(check)
