"""The built-in requests whose tensors are frozen, so that a bundle can be checked without the checkpoint."""

from collections.abc import Callable
from itertools import cycle, islice

from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.vela.planner import VelaPlanner
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Mode, Tree
from s1rt.scoring.vela.calibration import UncalibratedError
from s1rt.scoring.vela.windows import WINDOW_ABOVE

_COMPLAINT = "My card was charged twice and the parcel never came."
_CONTACT = "I am Nora Lind of Bergen: write to nora@example.com or call +1-202-555-0143 by 3 May."
_PROSE = (
    f"{_CONTACT} {_COMPLAINT} The ferry to Hamburg leaves at nine, unless the wind picks up. "
    "Dr. Okoro has read the report and wants two more tests. See https://example.org/help for the rest."
)
_FILLER = " a"
"""One token in a byte-level vocabulary, however often it is repeated."""

_TEAM: Json = {
    "type": "choice",
    "instructions": "Which team should handle this?",
    "criteria": {"billing": "charges and refunds", "shipping": None, "login": None},
}
_PII: Json = {
    "type": "span",
    "instructions": "Which spans are personal information?",
    "criteria": {"PERSON": "a person's name", "EMAIL_ADDRESS": "an e-mail address", "PHONE_NUMBER": None},
}
_LOW_THRESHOLD = 0.05
"""Trained weights pass it on names and addresses, and random weights on many words."""


def samples(mode: Mode, planner: VelaPlanner) -> dict[str, Json]:
    """Return the requests by name. The first is short, and serves as the known answer."""
    found = {"choice": _body(planner, _COMPLAINT, team=_TEAM)}
    if mode == "fast":
        return found
    found |= _standard(planner)
    if mode == "audit":
        found |= _audit(planner)
    # A model with a small window cannot take them all.
    return {name: body for name, body in found.items() if name == "choice" or _trees(planner, body)}


def _standard(planner: VelaPlanner) -> dict[str, Json]:
    claim = {
        "source": "The museum opens at ten and is closed on Mondays.",
        "answer": "The museum opens at six every day, and entry costs 40 euros.",
    }
    unsupported = {
        "type": "span",
        "instructions": "Which spans of the answer are not supported by the context?",
        "criteria": {"unsupported": "a claim not supported by the context"},
    }
    spans = {"pii": _PII, "contact": _PII | {"threshold": _LOW_THRESHOLD}}
    if planner.routing.has_broad_head:
        spans["entities"] = {
            "type": "span",
            "instructions": "Which spans are named entities of these types?",
            "criteria": {"person": None, "city": None},
        }
    found = {
        "options": _body(
            planner,
            _COMPLAINT,
            refund={"type": "noul", "instructions": "Is money owed?"},
            urgency={
                "type": "score",
                "instructions": "How urgent is it?",
                "criteria": ["low", "medium", "high"],
            },
            issues={"type": "set", "instructions": "What went wrong?", "criteria": _TEAM["criteria"]},
        ),
        "spans": _body(planner, _CONTACT, **spans),
        "hallucination": _body(planner, claim, halu=unsupported),
    }
    return {name: _with_missing_thresholds(planner, body) for name, body in found.items()}


def _with_missing_thresholds(planner: VelaPlanner, body: Json) -> Json:
    """Give a threshold to each question for which the model's calibration has none."""

    def completed(name: str, question: Json) -> Json:
        try:
            planner.plan(body | {"questions": {name: question}})
        except RequestError as error:
            if isinstance(error.__cause__, UncalibratedError):
                return question | {"threshold": _LOW_THRESHOLD}
        return question

    return body | {"questions": {name: completed(name, each) for name, each in body["questions"].items()}}


def _audit(planner: VelaPlanner) -> dict[str, Json]:
    found = {f"chunk_edge_{length}": _chunk_edge(planner, length) for length in (CHUNK - 1, CHUNK, CHUNK + 1)}
    long_text = _prose(planner, WINDOW_ABOVE + CHUNK)
    found["windows"] = _body(planner, long_text, contact=_PII | {"threshold": _LOW_THRESHOLD})
    found["full_window"] = _body(planner, _prose(planner, planner.config.max_length), team=_TEAM)
    return found


def _chunk_edge(planner: VelaPlanner, length: int) -> Json:
    """Make a request whose prefix and whose block both have `length` tokens, modulo the chunk."""

    def body(state: int, instructions: int) -> Json:
        question = _TEAM | {"instructions": _TEAM["instructions"] + _FILLER * instructions}
        return _body(planner, _COMPLAINT + _FILLER * state, team=question)

    def fillers(build: Callable[[int], Json], size: Callable[[Tree], int]) -> int:
        counts = range(2 * CHUNK)
        fitting = (
            n for n in counts for tree in _trees(planner, build(n)) if (size(tree) - length) % CHUNK == 0
        )
        return next(fitting, 0)

    state = fillers(lambda count: body(count, 0), lambda tree: len(tree.prefix))
    return body(state, fillers(lambda count: body(state, count), lambda tree: len(tree.blocks[0].ids)))


def _prose(planner: VelaPlanner, tokens: int) -> str:
    """Write `tokens` tokens of text, give or take one. Numbered sentences keep it from repeating itself."""
    sentences = islice(cycle(_PROSE.split(". ")), tokens // 4 + 1)
    text = " ".join(f"{number}: {sentence}." for number, sentence in enumerate(sentences, 1))
    encoded = planner.prompt.text.encode_with_ranges(text, len(text))
    assert encoded, "no character of it is several tokens"
    return text[: encoded[1][:tokens][-1, 1]]


def _body(planner: VelaPlanner, state: object, **questions: Json) -> Json:
    cut = {name: question | {"overflow": "truncate"} for name, question in questions.items()}
    return {"model": planner.name, "state": state, "questions": cut}


def _trees(planner: VelaPlanner, body: Json) -> list[Tree]:
    try:
        return list(planner.plan(body).trees)
    except RequestError as error:
        if error.status != 413:
            raise
        return []
