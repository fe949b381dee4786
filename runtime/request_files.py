"""Reads request bodies from files."""

import json
from pathlib import Path

from s1rt.runtime.documents import Json, read_text
from s1rt.runtime.errors import S1rtError


def parse_json(text: str, source: object) -> object:
    """`source` names the text in errors."""
    try:
        return json.loads(text)
    except RecursionError as error:
        raise S1rtError(f"{source} is nested too deeply to be a request.") from error
    except ValueError as error:
        raise S1rtError(f"{source} is not JSON: {error}.") from error


def read_requests(path: Path) -> dict[str, Json]:
    """One request, a JSON array of them, or JSON Lines. They are named by their place in the file."""
    text = read_text(path)
    # Not splitlines(), which also cuts at characters that may stand inside a JSON string.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise S1rtError(f"{path} is empty. Give one request per line.")
    try:
        whole = parse_json(text, path)
    except S1rtError:
        if not next(iter(lines.values())).strip().endswith("}"):
            raise  # one value over several lines
        values = {
            f"line {number}": parse_json(line, f"Line {number} of {path}") for number, line in lines.items()
        }
    else:
        values = {
            f"request {n}": value for n, value in enumerate(whole if isinstance(whole, list) else [whole], 1)
        }
    requests = {name: value for name, value in values.items() if isinstance(value, dict)}
    if others := [name for name in values if name not in requests]:
        raise S1rtError(
            f"In {path}, {others[0]} is not a JSON object. A request has model, state and questions."
        )
    return requests
