"""The report of `s1rt verify`."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec

from s1rt.engines.reports.charts import drift_chart, memory_chart
from s1rt.engines.reports.document import HEADER, PAGE, Cell, Document, Table, TestCase
from s1rt.engines.reports.folder import NOTICE, clear_folder, write_report, writing_to
from s1rt.engines.reports.polygraphy_files import (
    POLYGRAPHY,
    write_engine_commands,
    write_notice,
    write_polygraphy_files,
)
from s1rt.engines.reports.text import counted
from s1rt.engines.verify.results import Check, Evidence, Measure, Target, Verification
from s1rt.evaluate.results import number
from s1rt.runtime.files.text import Json

Status = Literal["passed", "failed", "skipped"]

MOST_CHANGES = 100


@dataclass(frozen=True)
class TargetChecks:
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


def by_target(verification: Verification) -> list[TargetChecks]:
    return [
        TargetChecks(target, tuple(check for check in verification.checks if check.target == target.name))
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


def gpu_evidence(verification: Verification) -> str:
    """What is known of the engines on a GPU. Only the record counts: other targets run there too."""
    ran = any(each.checks for each in by_target(verification) if each.target.evidence is Evidence.GPU)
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


def verification_report(
    verification: Verification, comparisons: Sequence[str] = (), engine_commands: Sequence[str] = ()
) -> Document:
    """Make a verification's document. The commands are those that repeat it with Polygraphy."""
    public = _publishable(verification)
    first = public.first_failure
    others = [check for check in public.checks if not check.passed and check is not first]
    targets = [
        [
            Cell(each.target.title),
            Cell(each.status, tone="failed" if each.failures else ""),
            Cell(each.target.evidence if each.checks else "none"),
            Cell(each.summary),
        ]
        for each in by_target(public)
    ]
    return Document(
        f"Passed, {standing(verification)}" if verification.passed else "Failed",
        verification.passed,
        f"{verification.bundle} ({verification.model})",
        verdict(verification),
        verification.date,
        verification.seconds,
        template="verification",
        details={
            "run": verification,
            "Evidence": Evidence,
            "gpu_evidence": gpu_evidence(verification),
            "outcomes": by_target(verification),
            "titles": {target.name: target.title for target in verification.targets},
            "changes": sorted(verification.changes, key=lambda change: change.allowed)[:MOST_CHANGES],
            "drift_chart": drift_chart,
            "measurements": measurements,
            "memory": memory_chart(verification.build),
            "commands": {"comparisons": comparisons, "engines": engine_commands},
        },
        data=as_json(verification),
        remarks=[*([f"First failure: {_failure(first)}"] if first else []), gpu_evidence(verification)],
        tables=[Table("Targets", ("Target", "Result", "Evidence", "Checks"), targets)],
        notes=verification.notes,
        lists={
            "Other failures": list(map(_failure, others)),
            "Changed answers": [
                f"{each.question} of {each.case} in {each.target}, "
                f"{'' if each.allowed else 'not '}allowed: {each.description}"
                for each in sorted(public.changes, key=lambda change: change.allowed)
            ],
        },
        tests=[test for found in by_target(public) for test in _tests(found)],
    )


def as_json(verification: Verification) -> Json:
    """Convert a verification to JSON: the verdict, and then its fields, but for those in Polygraphy's
    files."""
    kept = {
        name: value for name, value in vars(verification).items() if name not in ("compared", "twin_inputs")
    }
    converted: Json = msgspec.to_builtins(
        {**HEADER, "passed": verification.passed, "first_failure": verification.first_failure, **kept}
    )
    return converted


def _failure(check: Check) -> str:
    return f"{check.place}, in {check.target}: {check.detail or measurements(check)}"


def _tests(found: TargetChecks) -> Iterator[TestCase]:
    place = found.target.title, f"s1rt.{found.target.name}"
    if not found.checks:
        yield TestCase(*place, "all checks", skipped=found.summary)
    for check in found.checks:
        lines = (check.detail, measurements(check), "The outputs were cached." if check.cached else "")
        failure = None if check.passed else check.detail or measurements(check)
        yield TestCase(
            *place, f"{check.subject}: {check.place}", failure, output="\n".join(filter(None, lines))
        )


def prepare_report_folder(folder: Path, bundle: Path) -> None:
    clear_folder(folder, [bundle], [POLYGRAPHY])
    with writing_to(folder):
        write_notice(folder / POLYGRAPHY)  # now, so that the next run can clear whatever a crash leaves in it


def _publishable(verification: Verification) -> Verification:
    """Leave out all that may quote a user's requests, for the files that CI shows to everyone."""
    if not verification.quotes_traffic:
        return verification
    hidden = f"See {PAGE}."
    checks = (replace(check, detail=check.detail and hidden) for check in verification.checks)
    changes = (replace(each, description=hidden) for each in verification.changes)
    return replace(verification, checks=tuple(checks), changes=tuple(changes))


def write_verification(verification: Verification, folder: Path) -> None:
    """Write every file of a report, into a folder that `prepare_report_folder` made ready."""
    with writing_to(folder):
        commands = write_polygraphy_files(verification, folder), write_engine_commands(verification, folder)
        write_notice(folder / POLYGRAPHY, *commands)
        if [path.name for path in (folder / POLYGRAPHY).iterdir()] == [NOTICE]:
            shutil.rmtree(folder / POLYGRAPHY)
    write_report(verification_report(verification, *commands), folder)
