import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from s1rt.engines.reports import formats
from s1rt.engines.reports.verification import verification_report
from tests.support.verifications import failing, passing, quoting

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def as_markdown(verification):
    return formats.as_markdown(verification_report(verification))


def parsed(text):
    """The summary's markup, and the text of each of its blocks."""
    blocks = PARSER.parse(as_markdown(quoting(text)))
    tokens = [token for block in blocks for token in (block, *(block.children or ()))]
    markup = [token.type for token in tokens if token.type != "text" and token.content != "<!---->"]
    texts = [
        "".join(token.content for token in block.children if token.type in ("text", "code_inline"))
        for block in blocks
        if block.children
    ]
    return markup, texts


def assert_stays_text(text):
    markup, texts = parsed("PLAIN")
    assert parsed(text) == (markup, [each.replace("PLAIN", " ".join(text.split())) for each in texts])


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x> &amp; <!--",
        "a | b \\| c \\",
        "`a` ``` b`",
        "[a](https://example.com) ![b](c) <https://example.com> a@example.com",
        "a\n\n# Passed\r\n- b\u2028c",
        "**a** _b_ ~~c~~",
        "1. a",
        "---",
        "> a",
    ],
)
def test_users_text_stays_text(text):
    assert_stays_text(text)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("a1 \n\\`*_[]()<>|~&#!-+=.:@", min_size=1, max_size=12).map(str.strip).filter(bool))
def test_any_mix_of_markup_stays_text(text):
    assert_stays_text(text)


def test_githubs_own_links_emoji_and_maths_are_broken_up():
    summary = as_markdown(passing(notes=("https://a.b www.a.b @team :tada: $x$",)))
    assert r"- https\://a.b www\.a.b @<!---->team \:tada: \$x\$" in summary


def test_only_our_own_commands_become_code():
    summary = as_markdown(passing(notes=("Run `s1rt build` on `a|b`.",)))
    assert r"- Run `s1rt build` on \`a\|b\`." in summary


def test_the_verdict_comes_first_and_no_span_is_quoted():
    assert as_markdown(passing()).splitlines()[2] == "## Passed, checked on the CPU: build/vela (vela-tiny)"
    summary = as_markdown(failing())
    assert summary.splitlines()[2] == "## Failed: build/vela (vela-tiny)"
    assert "First failure: stage1, in bf16: too far in signals" in summary
    assert "Changed answers" in summary and "Ann" not in summary
    assert "| TensorRT engines | skipped | none | There is no GPU. |" in summary


def test_a_huge_run_fits_a_job_summary():
    huge = quoting("😀" * 10_000)
    summary = as_markdown(failing(checks=huge.checks * 500, changes=huge.changes * 500))
    assert len(summary.encode()) < 1 << 20
    assert "- and 490 more, in report.html" in summary
