"""Reads and writes text and JSON files, however an editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec

from s1rt.runtime.errors import CheckpointError, S1rtError

Json: TypeAlias = dict[str, Any]
"""A JSON object at the edge of the program: a request body or a response."""

T = TypeVar("T")

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LFS_POINTER = b"version https://git-lfs"


def encoding_of(head: bytes) -> str:
    """Detect the encoding of a text file that starts with these bytes."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: the first character of JSON or of a table header is nearly always ASCII.
    if head[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if head[:1] == b"\0" else "utf-8-sig"


def decode_text(raw: bytes, source: object, error: type[S1rtError] = S1rtError) -> str:
    """Decode a file's bytes. `source` names the file in errors."""
    try:
        return raw.decode(encoding_of(raw))
    except UnicodeDecodeError as cause:
        line = raw.count(b"\n", 0, cause.start) + 1
        raise error(f"{source} is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8.") from cause


def refuse_lfs_pointer(head: bytes, path: Path, error: type[S1rtError]) -> None:
    """Fail if `head`, the start of the file at `path`, is Git LFS's placeholder for it."""
    if head.startswith(_LFS_POINTER):
        raise error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_text(path: Path, error: type[S1rtError] = S1rtError) -> str:
    try:
        raw = path.read_bytes()
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}. Check the path and its permissions.") from cause
    refuse_lfs_pointer(raw, path, error)
    return decode_text(raw, path, error)


def as_utf8(path: Path, error: type[S1rtError]) -> bytes:
    """Read a text file as UTF-8 with line feeds, however an editor saved it."""
    return read_text(path, error).replace("\r\n", "\n").encode()


def read_json(path: Path, schema: type[T], error: type[S1rtError] = S1rtError) -> T:
    """Parse a file into `schema`, usually a dataclass. Keys that the schema lacks are ignored."""
    try:
        return msgspec.json.decode(read_text(path, error), type=schema)
    except (msgspec.DecodeError, RecursionError) as cause:
        raise error(_not_valid(path, cause)) from cause


def read_settings(path: Path, schema: type[T], error: type[S1rtError] = CheckpointError) -> T:
    """Parse a publisher's file as their Python tools do, which write and read NaN and Infinity."""
    try:
        parsed = json.loads(read_text(path, error))
    except (ValueError, RecursionError) as cause:
        raise error(_not_valid(path, cause)) from cause
    return convert_settings(parsed, schema, path, error)


def convert_settings(
    value: object, schema: type[T], path: Path, error: type[S1rtError] = CheckpointError
) -> T:
    """Convert a part of the file at `path`. 256.0 and "256" count as 256."""
    try:
        return msgspec.convert(value, schema, strict=False, str_keys=True)
    except msgspec.ValidationError as cause:
        raise error(_not_valid(path, cause)) from cause


def _not_valid(path: Path, cause: Exception) -> str:
    return f"{path} is not valid: {cause}. Correct it, or get the file again."


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.format(encode_json(value), indent=1) + b"\n")


def encode_json(value: object, order: Literal["deterministic"] | None = None) -> bytes:
    """Encode a value as UTF-8 JSON, even if it holds file names that the locale could not decode."""
    try:
        return msgspec.json.encode(value, order=order)
    except UnicodeEncodeError:
        return msgspec.json.encode(_legible_strings(msgspec.to_builtins(value)), order=order)


def valid_unicode(name: str) -> str:
    """Make a file name or argument printable: bytes that the locale rejected become UTF-8 or escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _legible_strings(value: object) -> object:
    if isinstance(value, dict):
        return {_legible_strings(key): _legible_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_legible_strings(item) for item in value]
    return valid_unicode(value) if isinstance(value, str) else value
