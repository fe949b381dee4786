"""Reads requests and questions from files."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeGuard

from s1rt.runtime.api.json_checks import parse_json
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.files.text import Json, read_text
from s1rt.runtime.plan import Plan, Planner

ID, EXPECTED = "id", "expected"
"""What a line may hold beside its request: its name, and the right answers by question."""


def parse_file_json(text: str, source: object) -> object:
    """Parse JSON, and explain a mistake in plain words. `source` names the text in errors."""

    def repeated(key: str) -> None:
        raise S1rtError(f"{source} gives the key {key[:64]!a} twice in one object. Rename or remove one.")

    try:
        return parse_json(text, repeated)
    except RecursionError as error:
        raise S1rtError(f"{source} is nested too deeply to be a request.") from error
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise S1rtError(f"{source} is not JSON at {place}: {_cause(error)}.") from error
    except ValueError as error:
        raise S1rtError(f"{source} holds an integer with too many digits.") from error


def _cause(error: json.JSONDecodeError) -> str:
    """Explain a syntax error. Python says what it expected; for common slips, say what it found."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "it is empty"
    if rest.startswith("```"):
        return "remove the Markdown code fence"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if rest.startswith(tuple("'\u2018\u2019\u201c\u201d\u201e")):
        return 'strings need straight double quotes (")'
    if (before.endswith(",") and rest.startswith(("}", "]"))) or "trailing comma" in error.msg:
        return "no comma may follow the last item"
    if error.msg == "Extra data":
        return "more follows the end of the first value"
    return error.msg.removesuffix(" at").removesuffix(" starting")


def read_questions(path: Path) -> Json:
    """Read an object from name to question, alone or as the `questions` of a request."""
    value = parse_file_json(read_text(path), path)
    if isinstance(value, dict) and _is_questions(value.get("questions")):
        value = value["questions"]
    if not _is_questions(value):
        raise S1rtError(
            f"{path} must be an object from name to question, such as "
            '{"urgent": {"type": "noul", "instructions": "Is it urgent?"}}.'
        )
    return value


def with_presets(questions: Json, names: Sequence[str]) -> Json:
    """Add the model's ready-made questions, each under its own name."""
    presets = {name: {"preset": name} for name in names}
    if taken := [name for name in presets if questions.get(name, presets[name]) != presets[name]]:
        raise S1rtError(f"A question is named {taken[0]!r} already, as the preset would be. Rename it.")
    return questions | presets


def _is_questions(value: object) -> TypeGuard[Json]:
    return isinstance(value, dict) and bool(value) and all(isinstance(item, dict) for item in value.values())


def read_requests(path: Path) -> dict[str, Json]:
    return parse_requests(read_text(path), path)


def parse_requests(text: str, source: object) -> dict[str, Json]:
    """Parse one request, a JSON array of them, or JSON Lines. They are named by their place in `source`.

    As in a batch, each may have an `id` and `expected` answers, which are dropped, and may lack its `model`.
    """
    # Not splitlines(), which also cuts at characters that may stand inside a JSON string.
    lines = {number: line for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if not lines:
        raise S1rtError(f"{source} is empty. Give one request per line.")
    try:
        whole = parse_file_json(text, source)
    except S1rtError:
        if not next(iter(lines.values())).strip().endswith("}"):
            raise  # one value over several lines
        values = {
            f"line {number}": parse_file_json(line, f"Line {number} of {source}")
            for number, line in lines.items()
        }
    else:
        values = {
            f"request {n}": value for n, value in enumerate(whole if isinstance(whole, list) else [whole], 1)
        }
    if not values:
        raise S1rtError(f"{source} is an empty array. Give at least one request.")
    requests = {name: request_of(value) for name, value in values.items() if isinstance(value, dict)}
    if others := [name for name in values if name not in requests]:
        raise S1rtError(f"In {source}, {others[0]} is not a JSON object. A request has state and questions.")
    return requests


def request_of(line: Json, id: str = ID) -> Json:
    """Return a line's request: all but its id and its expected answers."""
    beside = (folded(id), EXPECTED)
    return {key: value for key, value in line.items() if folded(key) not in beside}


def with_model(request: Json, name: str) -> Json:
    """Name the model in a request that does not."""
    return request if "model" in request else {"model": name, **request}


def folded(name: str) -> str:
    """Fold a name's case and spaces, so that the names of columns and keys can be compared."""
    return " ".join(name.split()).lower()


def plan_all(planner: Planner, requests: Mapping[str, Json]) -> dict[str, Plan]:
    """Plan every request, and fail, naming it, on one that is refused or would not run the model."""
    if not requests:
        raise S1rtError("There are no requests. Give at least one.")
    plans = {}
    for name, request in requests.items():
        try:
            plans[name] = planner.plan(request)
        except RequestError as error:
            raise S1rtError(f"Request {name!r} is refused: {error}") from error
        if not any(tree.blocks for tree in plans[name].trees):
            raise S1rtError(
                f"Request {name!r} needs no pass of the model, so it would show nothing. Remove it."
            )
    return plans
