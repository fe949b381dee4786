"""The built-in requests whose tensors are frozen with a bundle."""

from s1rt.runtime.api.request import MAX_OPTIONS
from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.families.decider.planner import DeciderPlanner
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Mode

_COMPLAINT = "My card was charged twice and the parcel never came."
_ITEMS = ("lamp", "kettle", "chair", "blanket", "radio", "teapot", "mirror")
_LONG_STATE_TOKENS = 16_384
"""The reference holds a prompt's attention whole, so a state of the full length would not fit in memory."""

_TEAM: Json = {
    "type": "choice",
    "instructions": "Which team should handle this?",
    "criteria": {"billing": "charges and refunds", "shipping": None, "login": None},
}
_REFUND: Json = {"type": "noul", "instructions": "Is money owed?"}
_URGENCY: Json = {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "high", "dire"]}


def samples(mode: Mode, planner: DeciderPlanner) -> dict[str, Json]:
    """Return the requests by name. Each mode starts with those of the mode before it."""
    requests = {"choice": _request(_COMPLAINT, team=_TEAM)}
    if mode == "fast":
        return requests

    ticket = {"from": "Zoë Müller", "text": "灯坏了。 I want my money back.", "paid": 49.5}
    requests["kinds"] = _request(ticket, refund=_REFUND, urgency=_URGENCY, item=_items(12))
    requests["one-prompt"] = _request(_COMPLAINT, refund=_REFUND, urgency=_URGENCY) | {"independent": False}
    if mode == "standard":
        return requests

    requests[f"{MAX_OPTIONS}-options"] = _request(_COMPLAINT, item=_items(MAX_OPTIONS))
    length = len(planner.plan(_request(f"{_COMPLAINT}\n0", team=_TEAM)).trees[0].prefix)
    for name, offset in (("below", -1), ("at", 0), ("above", 1)):
        digits = "0" * (1 + (offset - length) % CHUNK)  # each is a token
        requests[f"chunk-edge-{name}"] = _request(f"{_COMPLAINT}\n{digits}", team=_TEAM)
    requests["long-state"] = _request(_orders(planner, _LONG_STATE_TOKENS), team=_TEAM)
    return requests


def _request(state: object, **questions: Json) -> Json:
    return {"state": state, "questions": questions}


def _items(count: int) -> Json:
    names = [f"{_ITEMS[number % len(_ITEMS)]} {number}" for number in range(count)]
    return {"type": "choice", "instructions": "Which item is it about?", "criteria": dict.fromkeys(names)}


def _orders(planner: DeciderPlanner, tokens: int) -> str:
    """Write a list of about `tokens` tokens that never repeats itself."""

    def lines(count: int) -> str:
        return "".join(
            f"Order {n * 7919 % 100_000:05}: one {_ITEMS[n % len(_ITEMS)]}.\n" for n in range(count)
        )

    trial = 10 * len(_ITEMS)
    context = planner.encoder.context(lines(trial))
    assert context is not None
    return lines(tokens * trial // len(context))
