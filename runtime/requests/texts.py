"""Marks a request's state as text, so that no family reads a structure into what an end user wrote.

The mark is plain JSON, `{"x_text": ...}`, so it can be pickled, frozen and sent over HTTP.
"""

from collections.abc import Mapping

from s1rt.runtime.files.text import Json

TEXT_KEY = "x_text"


def as_text(text: str | Mapping[str, object]) -> Json:
    """Make a state of one text, or of several named ones, that is read as it is written.

    A span question then reads every named text, and each span gives its text's name as `input`.
    """
    return {TEXT_KEY: dict(text) if isinstance(text, Mapping) else text}


def is_text(state: object) -> bool:
    """Tell whether `as_text` made this state."""
    return isinstance(state, dict) and state.keys() == {TEXT_KEY}


def unmarked(state: object) -> object:
    """Return what `as_text` was given, or any other state as it is."""
    return state[TEXT_KEY] if isinstance(state, dict) and is_text(state) else state
