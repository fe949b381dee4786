"""The built-in requests whose tensors are frozen with a bundle."""

import base64
import bisect
import io

import numpy as np
from PIL import Image

from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.families.cua.config import PUBLISHED_NAME, CuaConfig, largest_image
from s1rt.runtime.families.cua.planner import CuaPlanner
from s1rt.runtime.families.cua.request import MAX_OPTIONS
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Mode

_DIALOG = 'dialog "Save changes?"\n  button "Save"\n  button "Cancel"'
_SETTINGS = (
    'window "Account settings"\n  textbox "Display name" value="Zoë Müller" modified\n'
    '  checkbox "Weekly digest" checked\n  link "语言 / Language"\n  button "Save"\n  button "Cancel"'
)
_CONTROLS = ("button", "link", "checkbox", "textbox", "menuitem")
_ITEMS = ("Invoice", "Receipt", "Report", "Draft", "Contact", "Folder", "Reminder")


def samples(mode: Mode, planner: CuaPlanner) -> dict[str, Json]:
    """Return the requests by name. Each mode starts with those of the mode before it."""
    config = planner.config
    dialog = _screenshot(config, 320, 200) if config.vision else _DIALOG
    requests = {"dialog": _request(dialog, next=_choice("Keep the changes.", save="Save", cancel="Cancel"))}
    if mode == "fast":
        return requests

    requests["three-questions"] = _request(
        _screenshot(config, 270, 410) if config.vision else _SETTINGS,
        next=_choice("Save the new display name.", save="Click Save", cancel="Click Cancel", wait="Wait"),
        undo=_choice("Save nothing and leave.", save="Click Save", cancel="Click Cancel"),
        language=_choice({"goal": "更改语言"}, open={"click": "语言 / Language"}, scroll=None, wait=None),
    )
    requests["no-goal"] = _request(
        _screenshot(config, 150, 60, "jpeg")
        if config.vision
        else {"role": "alert", "buttons": ["OK", "Retry"]},
        next=_choice(None, ok='Press "OK"', retry='Press "Retry"', close="Close the window", wait="Wait"),
    )
    if mode == "standard":
        return requests

    every_letter = {f"item{number}": f"Click {_row(number)}" for number in range(MAX_OPTIONS)}
    requests["26-options"] = _request(dialog, next=_choice("Open the latest report.", **every_letter))
    edge = (_length(planner, _listing(dialog, "")) // CHUNK + 2) * CHUNK
    for name, length in (("below", edge - 1), ("at", edge), ("above", edge + 1)):
        requests[f"chunk-edge-{name}"] = _of_length(planner, dialog, length)
    largest = dialog
    if config.vision:
        largest = _screenshot(config, *largest_image(config.vision, config.max_pixels))
        requests["largest-image"] = _request(largest, next=_choice("Read on.", open="Open", scroll="Scroll"))
    requests["longest-prompt"] = _of_length(planner, largest, config.max_tokens)
    return requests


def _request(state: object, **questions: Json) -> Json:
    return {"model": PUBLISHED_NAME, "state": state, "questions": questions}


def _choice(goal: object, **criteria: object) -> Json:
    return {"type": "choice", "instructions": goal, "criteria": criteria}


def _row(number: int) -> str:
    return f'{_CONTROLS[number % len(_CONTROLS)]} "{_ITEMS[number % len(_ITEMS)]} {number * 7919 % 100_000}"'


def _listing(state: object, rows: str) -> Json:
    return _request(state, next=_choice(f"Open one of these.\n{rows}", open="Open", back="Go back"))


def _length(planner: CuaPlanner, request: Json) -> int:
    return len(planner.plan(request).prompts[0].ids)


def _of_length(planner: CuaPlanner, state: object, length: int) -> Json:
    """Make a prompt of exactly `length` tokens, from rows of a list and then digits at a token each."""

    def filled(count: int) -> Json | None:
        rows = "".join(f"{_row(number)}\n" for number in range(count)) + "0"
        try:
            spare = length - _length(planner, _listing(state, rows))
            request = _listing(state, rows + "".join(str(index % 10) for index in range(spare)))
            return request if _length(planner, request) == length else None
        except RequestError:  # too many tokens or characters
            return None

    count = bisect.bisect_left(range(1, length // 4), True, key=lambda count: filled(count) is None)
    if (request := filled(count)) is None:
        raise S1rtError(f"No built-in request of {length} tokens fits this model. Freeze with --requests.")
    return request


def _screenshot(config: CuaConfig, width: int, height: int, format: str = "png") -> Json:
    """Draw a window with a shaded title bar, rows of marks like text, and buttons.

    It is drawn with integers and no font, so that the pixels are the same everywhere.
    """
    while width * height > config.max_pixels:
        width, height = max(width // 2, 1), max(height // 2, 1)
    y, x = np.indices((height, width))
    pixels = np.full((height, width, 3), (243, 244, 246), np.uint8)
    line, column = y // 18, x // 3
    in_text = (
        (x > 8) & (x < width * (35 + line * 37 % 60) // 100) & (y % 18 > 8) & ((column + line * 5) % 13 > 1)
    )
    pixels[in_text & ((column * 7 + y // 2 * column + line * 3) % 5 < 3)] = (31, 41, 55)
    bar = y < height // 8
    pixels[bar] = np.stack([40 + 90 * x // width, 70 + 60 * x // width, 200 - 50 * x // width], axis=-1)[bar]
    buttons = pixels[height * 13 // 16 : height * 15 // 16]
    buttons[:, width * 9 // 16 : width * 12 // 16] = (22, 163, 74)
    buttons[:, width * 13 // 16 : width * 31 // 32] = (220, 38, 38)

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return {"image": f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"}
