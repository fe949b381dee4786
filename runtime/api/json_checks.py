"""Parses JSON strictly, and checks that a Python value is valid JSON before anything recurses into it."""

import codecs
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice

from s1rt.runtime.files.text import Json

MAX_DEPTH = 64
"""Objects and arrays inside one another, counting the outermost."""

MAX_VALUES = 4 * 2**20
"""Also bounds the walk of a value that holds the same list many times over."""

MAX_BODY_VALUES = 2**18
"""In an HTTP body. Parsing holds Python's lock, and a value of three bytes becomes an object of eighty."""

_MAX_INTEGER_BITS = 14_280  # Python refuses to print more than 4,300 digits
_SCANNED_BYTES = 2**16
_REPEATED = object()


@dataclass(frozen=True)
class JsonFault:
    path: tuple[str | int, ...]
    """The keys and indices that lead to the fault. They are safe to print and to encode."""
    message: str


def json_fault(value: object, depth: int = 0) -> JsonFault | None:
    """Find the first reason why `value` cannot be written as UTF-8 JSON. Tuples count as arrays.

    `depth` is the number of objects and arrays that already lie around it.
    """
    remaining = MAX_VALUES

    def visit(item: object, depth: int) -> JsonFault | None:
        nonlocal remaining
        if not isinstance(item, (dict, list, tuple)):
            message = _scalar_fault(item)
            return JsonFault((), message) if message else None
        if depth >= MAX_DEPTH:
            return JsonFault((), f"objects and arrays may be nested at most {MAX_DEPTH} deep")
        remaining -= len(item)
        if remaining < 0:
            return JsonFault((), f"a request may hold at most {MAX_VALUES:,} values")
        if isinstance(item, dict):
            for key in item:
                if not isinstance(key, str):
                    return JsonFault((), f"object keys must be strings, not {type(key).__name__}")
                if not is_unicode(key):
                    return JsonFault((), "an object key holds a lone surrogate, which is not valid Unicode")
        for key, child in item.items() if isinstance(item, dict) else enumerate(item):
            if child is None or (type(child) is str and child.isascii()):
                continue
            if fault := visit(child, depth + 1):
                return JsonFault((key, *fault.path), fault.message)
        return None

    return visit(value, depth)


def is_unicode(text: str) -> bool:
    """Tell whether the text is free of lone surrogates, which a JSON escape such as `\\ud800` gives."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def _scalar_fault(value: object) -> str | None:
    if value is _REPEATED:
        return "the key is given twice with different values; rename or remove one"
    if isinstance(value, str):
        return None if is_unicode(value) else "the text holds a lone surrogate, which is not valid Unicode"
    if isinstance(value, float):
        return None if math.isfinite(value) else "numbers must be finite: JSON has no NaN or infinity"
    if isinstance(value, int):
        return None if value.bit_length() <= _MAX_INTEGER_BITS else "the integer has too many digits"
    return None if value is None else f"a value of type {type(value).__name__} is not JSON"


def quoted(name: str) -> str:
    """Quote a name from a request, making it safe and short enough for a message."""
    return json.dumps(name if len(name) <= 64 else f"{name[:64]}...", ensure_ascii=False)


def parse_json(text: str | bytes, on_repeat: Callable[[str], object] = lambda key: _REPEATED) -> object:
    """Parse JSON. A key that is repeated with another value gets the result of `on_repeat`.

    By default that is a marker, which `json_fault` reports, so a repeat passes in a part that is dropped.
    """

    def to_object(pairs: list[tuple[str, object]]) -> Json:
        if len(fields := dict(pairs)) < len(pairs):
            for key, value in pairs:
                kept = fields[key]
                # Python takes 1 for true, and ignores the order of keys. The model reads both.
                if value is not kept and (value != kept or repr(value) != repr(kept)):
                    fields[key] = on_repeat(key)
        return fields

    return json.loads(text, object_pairs_hook=to_object, parse_int=_integer)


def _integer(digits: str) -> int:
    """Convert an integer in Python code, so that other threads can run between thousands of long ones."""
    return int(digits)


def holds_too_many_values(*chunks: bytes, limit: int = MAX_BODY_VALUES) -> bool:
    """Tell whether JSON's objects and arrays have over `limit` items, before it is joined or parsed."""
    if sum(map(len, chunks)) <= limit:
        return False
    slices = (raw[at : at + _SCANNED_BYTES] for raw in chunks for at in range(0, len(raw), _SCANNED_BYTES))
    encoding = json.detect_encoding(bytes(islice(chain(*chunks), 4)))
    count, in_string, escape = 0, False, ""
    for piece in codecs.iterdecode(slices, encoding, "replace"):
        if "\\" in (text := escape + piece):
            text = text.replace("\\\\", "").replace('\\"', "")
        escape = "\\" if text.endswith("\\") else ""
        between_quotes = text.split('"') if '"' in text else [text]  # looking is far quicker than splitting
        bare = "0".join(between_quotes[in_string::2])  # with a digit in place of each string
        count += sum(map(bare.count, ",[{")) - bare.count("[]") - bare.count("{}")
        if count > limit:
            return True
        in_string ^= len(between_quotes) % 2 == 0
    return False
