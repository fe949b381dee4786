import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from s1rt.engines.reports import formats
from s1rt.engines.reports.verification import MOST_CHANGES, verification_report
from s1rt.engines.verify.results import Check
from tests.support.verifications import failing, passing, quoting


class Page(HTMLParser):
    def __init__(self, verification, commands=()):
        super().__init__()
        self.elements, self.texts = [], []
        self.html = formats.as_page(verification_report(verification, commands))
        self.feed(self.html[self.html.index("<body>") :])
        self.text = " ".join("".join(self.texts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_pass_starts_with_its_verdict_and_says_what_did_not_run():
    text = Page(passing(notes=("No case has a span.",))).text
    assert text.startswith(
        "Passed, checked on the CPU build/vela (vela-tiny): 5 checks passed, on 2 cases in standard mode. "
        "Nothing ran on a GPU"
    )
    assert "not run on a GPU TensorRT enginesSkipped. There is no GPU." in text
    assert "Notes on the verdict No case has a span." in text
    assert "First failure" not in text


def test_a_failure_names_the_first_failing_stage():
    text = Page(failing()).text
    assert text.startswith("Failed")
    assert "First failure stage1 in BF16 engine graphs too far in signals" in text


def test_the_page_has_the_cache_hits_the_memory_the_times_and_the_commands():
    text = Page(passing(), ["polygraphy run 'a b'"]).text
    assert "stage0 states cached 0 / 0.000200" in text
    assert "10.5 GB of an RTX 4090\u2019s 25.8 GB, at 8,192 tokens" in text
    assert "first result after 1.25 s" in text
    assert "run fp32 cached 1.50 s" in text
    assert "polygraphy run 'a b'" in text


def test_only_the_failing_stage_is_drawn_beyond_its_gate():
    elements = Page(failing()).elements
    gates = [float(attrs["x"][:-1]) for _, attrs in elements if attrs.get("class") == "beyond"]
    dots = [attrs for _, attrs in elements if attrs.get("r") == "4" and attrs["cx"].endswith("%")]
    beyond = [float(dot["cx"][:-1]) > gate for dot, gate in zip(dots, gates, strict=True)]
    assert beyond == ["failed" in dot["class"] for dot in dots] == [False, False, False, True]


def test_spans_are_marked_in_their_text_and_add_no_space_to_it():
    html = re.sub('<span class="label.*?</span>', "", Page(failing()).html)
    assert re.findall(r"<b>(\w+)</b><blockquote.*?>(.*?)</blockquote>", html, re.DOTALL) == [
        ("lost", "Call <mark>Ann</mark> in Oslo."),
        ("gained", "Call Ann in <mark>Oslo</mark>."),
    ]


def test_changes_that_are_not_allowed_come_before_the_cut():
    [change] = failing().changes
    text = Page(failing(changes=(replace(change, allowed=True),) * (MOST_CHANGES + 4) + (change,))).text
    assert "pii not allowed" in text
    assert "report.json lists 5 more." in text


def test_users_text_stays_text():
    text = "</title></pre><script>alert(1)</script>\"'><img src=x> &amp; {{ 7 * 7 }} <!--"
    word = "x" * len(text)
    page, plain = Page(quoting(text), [text]), Page(quoting(word), [word])
    assert [tag for tag, _ in page.elements] == [tag for tag, _ in plain.elements]
    assert page.text == plain.text.replace(word, text)
    assert "<script" not in page.html


def test_only_our_own_commands_become_code():
    html = Page(passing(notes=("Use `--mode audit` on `<b>`.",))).html
    assert "<li>Use <code>--mode audit</code> on `&lt;b&gt;`.</li>" in html
    command = "s1rt compare BUNDLE BUNDLE TRAFFIC --new-precision int8"
    html = Page(passing(notes=(f"Count: `{command}`, with the `build` extra.",))).html
    assert f"<li>Count: <code>{command}</code>, with the <code>build</code> extra.</li>" in html


def test_the_page_loads_nothing():
    html = Page(failing()).html
    assert re.findall(r'(?:src|href)="(.*?)"', html) == ["data:,"]
    assert not re.search(r"<script|url\(|@import", html)


@pytest.mark.parametrize("checks", [(), (Check("fp32", "states", "stage0", False, "NaN"),)])
def test_a_run_that_measured_nothing_still_has_a_page(checks):
    bare = passing(checks=checks, build=None, cases=(), activities=(), first_result_seconds=None)
    assert Page(bare).text.startswith("Failed")
