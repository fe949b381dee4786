from xml.etree.ElementTree import fromstring

from s1rt.engines.reports import formats
from s1rt.engines.reports.verification import verification_report
from tests.support.verifications import failing, passing, quoting


def as_junit(verification):
    return formats.as_junit(verification_report(verification))


def counts(element):
    return [int(element.get(name)) for name in ("tests", "failures", "skipped")]


def test_each_check_is_a_test_and_a_skipped_target_says_why():
    root = fromstring(as_junit(passing()))
    assert counts(root) == [7, 0, 1]
    assert [counts(suite)[0] for suite in root] == [1, 1, 2, 2, 1]
    assert root.find(".//testcase[@classname='s1rt.tensorrt']/skipped").get("message") == "There is no GPU."


def test_a_failure_has_its_place_and_its_numbers():
    root = fromstring(as_junit(failing()))
    assert counts(root) == [9, 3, 1]
    failure = root.find(".//testcase[@classname='s1rt.bf16'][@name='states: stage1']/failure")
    assert failure.text == "too far in signals\nlargest error 0.900 against a gate of 0.0800"
    assert "stage1, in bf16" in root.find(".//testcase[@name='verdict']/failure").get("message")


def test_a_run_with_no_checks_fails():
    assert fromstring(as_junit(passing(checks=()))).get("failures") == "1"


def test_markup_and_control_characters_stay_text():
    text = '"/><skipped/>]]> &amp; <!--\n'
    root = fromstring(as_junit(quoting(text + "\0\x1b\ud800\uffff")).encode())
    message = root.find(".//testcase[@classname='s1rt.bf16']/failure").get("message")
    assert message == text + r"\x00\x1b\ud800\uffff"
    assert [each.tag for each in root.iter()] == [
        each.tag for each in fromstring(as_junit(quoting("a"))).iter()
    ]
