from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.engines.reports.excerpts import CONTEXT, excerpt
from s1rt.engines.verification.results import Change
from s1rt.runtime.plan import MarkedSpan


def pieces(text, lost=(), gained=()):
    spans = [tuple(MarkedSpan(start, end, "L") for start, end in side) for side in (lost, gained)]
    return list(excerpt(Change("bf16", "case", "pii", True, "", text, *spans)))


def test_overlapping_spans_are_cut_at_code_points():
    found = pieces("😀 Ann Lee Co.", lost=[(2, 9)], gained=[(6, 12)])
    assert [(piece.head, piece.sides, [label.side for label in piece.labels]) for piece in found] == [
        ("😀 ", (), []),
        ("Ann ", ("lost",), []),
        ("Lee", ("lost", "gained"), ["lost"]),
        (" Co", ("gained",), ["gained"]),
        (".", (), []),
    ]


def test_a_long_text_and_a_long_span_keep_only_what_lies_near_an_edge():
    found = pieces("a" * 5000 + "b" * 5000 + "c" * 5000, lost=[(5000, 10_000)])
    assert [(piece.head, piece.omitted, piece.tail) for piece in found] == [
        ("", 5000 - CONTEXT, "a" * CONTEXT),
        ("b" * CONTEXT, 5000 - 2 * CONTEXT, "b" * CONTEXT),
        ("c" * CONTEXT, 5000 - CONTEXT, ""),
    ]


SPANS = st.lists(st.tuples(st.integers(0, 900), st.integers(0, 900)).map(sorted), max_size=4)


@settings(derandomize=True, deadline=None)
@given(SPANS, SPANS)
def test_each_character_is_marked_by_the_spans_that_cover_it(lost, gained):
    text = "".join(map(chr, range(0x1F000, 0x1F000 + 900)))
    found = pieces(text, lost, gained)
    assert sum(len(piece.head) + piece.omitted + len(piece.tail) for piece in found) == len(text)
    assert sum(len(piece.labels) for piece in found) == len(lost) + len(gained)
    for piece in found:
        for index in map(text.index, piece.head + piece.tail):
            assert ("lost" in piece.sides) == any(start <= index < end for start, end in lost)
            assert ("gained" in piece.sides) == any(start <= index < end for start, end in gained)
