"""The sentences and tallies that the formats share, so that they cannot disagree."""

from dataclasses import dataclass
from typing import Literal

from s1rt.engines.reports.parts.text import counted, number
from s1rt.engines.verify.results import Check, Evidence, Measure, Target, Verification

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Outcome:
    """How one target fared."""

    target: Target
    checks: tuple[Check, ...]

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def status(self) -> Status:
        if not self.checks:
            return "skipped"
        return "failed" if self.failures else "passed"

    @property
    def summary(self) -> str:
        if not self.checks:
            return self.target.skipped or "No check of it finished."
        cached = sum(check.cached for check in self.checks)
        return _tally(self.checks) + (f", {cached} on cached outputs" if cached else "")


def outcomes(verification: Verification) -> list[Outcome]:
    return [
        Outcome(target, tuple(check for check in verification.checks if check.target == target.name))
        for target in verification.targets
    ]


def verdict(verification: Verification) -> str:
    if not verification.checks:
        return "No check ran, so nothing is verified."
    cases = counted(len(verification.cases), "case")
    return f"{_tally(verification.checks)}, on {cases} in {verification.mode} mode."


def standing(verification: Verification) -> str:
    """Say in a few words how far a verification that passed goes."""
    return "qualified on a GPU" if verification.qualified else Evidence.CPU.value


def headline(verification: Verification) -> str:
    return f"Passed, {standing(verification)}" if verification.passed else "Failed"


def gpu_evidence(verification: Verification) -> str:
    """What is known of the engines on a GPU. Only the record counts: other targets run there too."""
    ran = any(each.checks for each in outcomes(verification) if each.target.evidence is Evidence.GPU)
    sentences = [] if ran else ["Nothing ran on a GPU in this verification."]
    if record := verification.qualification:
        lead = "These engines" if ran and verification.passed else "Earlier, these engines"
        sentences.append(f"{lead} {record.summary}.")
    elif verification.build:
        sentences.append("The engines are built, and have no record of passing on a GPU.")
    else:
        sentences.append("The bundle has no engines.")
    return " ".join(sentences)


def measurements(check: Check) -> str:
    named = (("largest", check.worst), ("bulk", check.bulk), ("mean", check.mean), ("scale", check.slope))
    return "; ".join(f"{name} error {_against_gate(measure)}" for name, measure in named if measure)


def _tally(checks: tuple[Check, ...]) -> str:
    total = counted(len(checks), "check")
    failed = sum(not check.passed for check in checks)
    return f"{failed:,} of {total} failed" if failed else f"{total} passed"


def _against_gate(measure: Measure) -> str:
    return f"{number(measure.error)} against a gate of {number(measure.limit)}"
