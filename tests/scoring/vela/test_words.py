import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.scoring.vela.words import align_words, as_ranges, split_units, split_words, units_of
from tests.support.vela_cases import FIXTURES, read

VECTORS = read(FIXTURES / "vectors" / "words_and_decode.json")["vectors"]


def test_words_and_units_equal_every_vector():
    assert len(VECTORS) > 300
    for vector in VECTORS:
        assert split_words(vector["text"]).tolist() == vector["words"], vector["text"]
        assert split_units(vector["text"]).tolist() == vector["units"], vector["text"]


def test_first_tokens_equal_every_vector():
    for vector in VECTORS:
        kept, firsts = align_words(as_ranges(vector["words"]), as_ranges(vector["token_offsets"]))
        assert (kept.tolist(), firsts.tolist()) == (vector["kept_words"], vector["first_tokens"])


def test_a_token_with_an_empty_range_starts_no_word():
    kept, firsts = align_words(as_ranges([(0, 2), (3, 4), (5, 6)]), as_ranges([(1, 1), (0, 2), (4, 6)]))
    assert (kept.tolist(), firsts.tolist()) == ([[0, 2], [5, 6]], [1, 2])


def test_ideographic_spaces_are_words_that_share_no_unit():
    text = "1.2\u3000\u3000x"
    units = units_of(text, split_words(text))
    assert (units[1:] == units[:-1]).tolist() == [True, True, False, False, False]


# The word rules again, one character at a time and without regular expressions.
CJK_RANGES = [
    *((0x2E80, 0x2FFF), (0x3000, 0x303F), (0x3040, 0x30FF), (0x3100, 0x31FF), (0x3400, 0x4DBF)),
    *((0x4E00, 0x9FFF), (0xA000, 0xA4CF), (0xAC00, 0xD7AF), (0x8C48, 0xFAFF), (0xFE30, 0xFE4F)),
    *((0xFF00, 0xFFEF), (0x13A0, 0x13EF)),
]
FOLDED_INTO_CJK = {
    0x25C,
    0x261,
    0x265,
    0x266,
    0x26A,
    0x26C,
    0x282,
    0x287,
    0x29D,
    0x29E,
    0x1C88,
    0x1D79,
    0x1D8E,
}


def is_cjk(c):
    return ord(c) in FOLDED_INTO_CJK or any(low <= ord(c) <= high for low, high in CJK_RANGES)


def is_letter(c):
    return (c.isascii() and c.isalpha()) or c in "\u0130\u0131\u017f\u212a"


def run_end(text, start, belongs):
    return next((index for index in range(start, len(text)) if not belongs(text[index])), len(text))


def ascii_run_end(text, start, extra):
    return run_end(text, start, lambda c: is_letter(c) or c in "0123456789" + extra)


def link_end(text, start):
    for scheme in ("http://", "https://", "www."):
        body = start + len(scheme)
        if text[start:body].replace("\u017f", "s").lower() == scheme:
            end = run_end(text, body, lambda c: not c.isspace() and not is_cjk(c))
            if end > body:
                return max(body + 1, len(text[:end].rstrip(".,;:!?)]}>\"'\u201d\u2019\u00bb")))
    return None


def address_end(text, start):
    at = ascii_run_end(text, start, "._%+-")
    if at > start and text[at : at + 1] == "@":
        for dot in range(ascii_run_end(text, at + 1, ".-") - 1, at + 1, -1):
            if text[dot] == "." and (end := run_end(text, dot + 1, is_letter)) > dot + 2:
                return end
    return None


def handle_end(text, start):
    end = ascii_run_end(text, start + 1, "_")
    return end if text[start] == "@" and end > start + 1 else None


def plain_end(text, start):
    def belongs(c):
        return (c.isalnum() or c == "_") and not is_cjk(c)

    if not belongs(text[start]):
        return start + 1 if is_cjk(text[start]) or not text[start].isspace() else None
    end = run_end(text, start, belongs)
    while text[end : end + 1] == "-" and (further := run_end(text, end + 1, belongs)) > end + 1:
        end = further
    return end


def naive_words(text):
    words, start = [], 0
    while start < len(text):
        ends = (rule(text, start) for rule in (link_end, address_end, handle_end, plain_end))
        if end := next(filter(None, ends), None):
            words.append([start, end])
        start = end or start + 1
    return words


FRAGMENTS = [
    *("http://", "HTTP\u017f://", "www.", "a@b.cd", "@x.org", ".com", "a", "Zb", "7"),
    *'@@..--_%+ \n)"!/\u00e9\u0301\u0131\u212a\u025c\u13a0\u5ba2\u3000\ue000\u00bb\U0001f600\U00020000',
]


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))
def test_words_follow_the_rules_read_naively(text):
    assert split_words(text).tolist() == naive_words(text)


SIZE = 400_000  # a quadratic scan would take the better part of an hour


@pytest.mark.parametrize(
    ("text", "words", "units"),
    [
        ("a." * SIZE, 2 * SIZE, 1),
        ("a." * SIZE + "@", 2 * SIZE + 1, 1),
        ("a." * SIZE + "@b.cd", 1, 1),
        ("x@" + "a." * SIZE, 2 * SIZE + 1, 1),
        ("-" * SIZE + " @", SIZE + 1, 2),
        ("http://" + "." * SIZE + "x", 1, 1),
        ("http://" + "." * SIZE, SIZE, 2),
        ("www." + "a@b.cd/" * SIZE, 1, 1),
    ],
    ids=range(8),
)
def test_long_runs_that_stall_a_backtracking_pattern_are_split(text, words, units):
    ranges = split_words(text)
    assert (len(ranges), len(split_units(text))) == (words, units)
    assert np.diff(ranges).sum() == len(text.replace(" ", ""))
