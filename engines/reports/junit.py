"""A verification as JUnit XML: a suite for each target, and a test for each check."""

from xml.etree.ElementTree import Element

from s1rt.engines.reports.parts.junit import add, finish, start
from s1rt.engines.reports.wording import Outcome, gpu_evidence, measurements, outcomes, verdict
from s1rt.engines.verify.results import Verification


def as_junit(verification: Verification) -> str:
    first = verification.first_failure
    where = f" The first failure is {first.place}, in {first.target}." if first else ""
    lines = [
        f"{verification.model} in {verification.bundle}",
        gpu_evidence(verification),
        *verification.notes,
    ]
    failure = None if verification.passed else verdict(verification) + where
    root = start(verification.seconds, failure, "\n".join(lines))
    for outcome in outcomes(verification):
        _add_target(root, outcome)
    return finish(root)


def _add_target(root: Element, outcome: Outcome) -> None:
    suite = add(root, "testsuite", name=outcome.target.title)
    classname = f"s1rt.{outcome.target.name}"
    if outcome.status == "skipped":
        add(
            add(suite, "testcase", classname=classname, name="all checks"),
            "skipped",
            message=outcome.summary,
        )
    for check in outcome.checks:
        test = add(suite, "testcase", classname=classname, name=f"{check.subject}: {check.place}")
        lines = (check.detail, measurements(check), "The outputs were cached." if check.cached else "")
        output = "\n".join(filter(None, lines))
        if not check.passed:
            add(test, "failure", output, message=check.detail or measurements(check))
        elif output:
            add(test, "system-out", output)
