"""Valid requests with one value replaced, which reach far deeper than random JSON does."""

from hypothesis import strategies as st

_WORDS = ["", " ", "user", "answer", "request", "span", "set", "score", "broad", "true", "labels", "name"]
_ODD = ["\ud800", '{"a": NaN}', "{}", "{", b"x", float("nan"), float("inf"), 10**400, 0.5, -1, object()]
_TEXT = st.sampled_from(_WORDS) | st.text(max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from(_ODD) | _TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(_TEXT | st.sampled_from([1, None]), inner, max_size=3)
    ),
    max_leaves=5,
)


def mutations_of(value):
    return st.builds(_replaced, st.just(value), st.sampled_from(list(_paths(value))), VALUES)


def _paths(value):
    yield ()
    if isinstance(value, (dict, list)):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in list(children)[:6]:
            yield from ((key, *path) for path in _paths(child))


def _replaced(value, path, new):
    if not path:
        return new
    changed = value.copy()
    changed[path[0]] = _replaced(value[path[0]], path[1:], new)
    return changed
