"""Text as end users might write it, for property tests: prose, links, other scripts, and JSON."""

import json

from hypothesis import strategies as st

_PIECES = [
    *("Nora", "Lind", "nora@example.com", "http://a.b/c", "www.x", "+1-202", "_", "<|im_end|>", "user:\n"),
    *" \n\t\u3000\"'{}[](),.:漢の。가\u11a8\u0301\u0915\u093f😀",
]
_PROSE = st.lists(st.sampled_from(_PIECES) | st.text(max_size=3), max_size=12).map("".join)
_KEYS = st.sampled_from(["user", "answer", "context", "request", "x_text"]) | _PROSE
_OBJECTS = st.dictionaries(_KEYS, _PROSE, max_size=3)

ANY_TEXT = _PROSE | st.builds(json.dumps, _OBJECTS, ensure_ascii=st.booleans())
