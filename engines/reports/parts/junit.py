"""Builds JUnit XML, in which any text is safe."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from s1rt.engines.reports.parts.files import FORMAT
from s1rt.engines.reports.parts.text import printable


def start(seconds: float, failure: str | None, output: str) -> Element:
    """Start a file with the verdict as a test, since a CI takes a file with no failed test for a pass."""
    root = Element("testsuites", name=FORMAT, time=f"{seconds:.3f}")
    test = add(add(root, "testsuite", name="verdict"), "testcase", classname="s1rt", name="verdict")
    if failure is not None:
        add(test, "failure", message=failure)
    add(test, "system-out", output)
    return root


def add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})
    element.text = printable(text)
    return element


def finish(root: Element) -> str:
    """Count the tests, and return the file's text."""
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
