from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.engines.reports.text import CONTEXT, excerpt
from s1rt.runtime.plan import MarkedSpan


def test_overlapping_spans_are_cut_at_code_points():
    person, firm = MarkedSpan(2, 9, "PERSON"), MarkedSpan(6, 12, "FIRM")
    found = excerpt("😀 Ann Lee Co.", [person, firm])
    assert [(piece.head, piece.depth, piece.ending) for piece in found] == [
        ("😀 ", 0, ()),
        ("Ann ", 1, ()),
        ("Lee", 2, (person,)),
        (" Co", 1, (firm,)),
        (".", 0, ()),
    ]


def test_a_long_text_and_a_long_span_keep_only_what_lies_near_an_edge():
    found = excerpt("a" * 5000 + "b" * 5000 + "c" * 5000, [MarkedSpan(5000, 10_000, "B")])
    assert [(piece.head, piece.omitted, piece.tail) for piece in found] == [
        ("", 5000 - CONTEXT, "a" * CONTEXT),
        ("b" * CONTEXT, 5000 - 2 * CONTEXT, "b" * CONTEXT),
        ("c" * CONTEXT, 5000 - CONTEXT, ""),
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 900)).map(sorted), max_size=6))
def test_each_character_is_marked_by_the_spans_that_cover_it(ranges):
    text = "".join(map(chr, range(0x1F000, 0x1F000 + 900)))
    found = list(excerpt(text, [MarkedSpan(start, end, "L") for start, end in ranges]))
    assert sum(len(piece.head) + piece.omitted + len(piece.tail) for piece in found) == len(text)
    assert sum(len(piece.ending) for piece in found) == len(ranges)
    for piece in found:
        for index in map(text.index, piece.head + piece.tail):
            assert piece.depth == sum(start <= index < end for start, end in ranges)
