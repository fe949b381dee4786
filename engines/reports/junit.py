"""A verification as JUnit XML: a suite for each target, and a test for each check."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from s1rt.engines.reports.data import FORMAT
from s1rt.engines.reports.wording import Outcome, gpu_evidence, measurements, outcomes, printable, verdict
from s1rt.engines.verify.results import Verification


def as_junit(verification: Verification) -> str:
    root = Element("testsuites", name=FORMAT, time=f"{verification.seconds:.3f}")
    _add_verdict(root, verification)
    for outcome in outcomes(verification):
        _add_target(root, outcome)
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_verdict(root: Element, verification: Verification) -> None:
    """A test of its own, since a CI takes a file with no failed test for a pass, even an empty one."""
    suite = _add(root, "testsuite", name="verdict")
    test = _add(suite, "testcase", classname="s1rt", name="verdict")
    if not verification.passed:
        first = verification.first_failure
        where = f" The first failure is {first.place}, in {first.target}." if first else ""
        _add(test, "failure", message=verdict(verification) + where)
    lines = [f"{verification.model} in {verification.bundle}", gpu_evidence(verification)]
    _add(test, "system-out", "\n".join([*lines, *verification.notes]))


def _add_target(root: Element, outcome: Outcome) -> None:
    suite = _add(root, "testsuite", name=outcome.target.title)
    classname = f"s1rt.{outcome.target.name}"
    if outcome.status == "skipped":
        _add(
            _add(suite, "testcase", classname=classname, name="all checks"),
            "skipped",
            message=outcome.summary,
        )
    for check in outcome.checks:
        test = _add(suite, "testcase", classname=classname, name=f"{check.subject}: {check.place}")
        lines = (check.detail, measurements(check), "The outputs were cached." if check.cached else "")
        output = "\n".join(filter(None, lines))
        if not check.passed:
            _add(test, "failure", output, message=check.detail or measurements(check))
        elif output:
            _add(test, "system-out", output)


def _add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})
    element.text = printable(text)
    return element
