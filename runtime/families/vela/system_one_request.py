"""Checks a System One body. The order of the checks and their wording are those that clients know."""

from collections.abc import Collection
from typing import cast

from s1rt.runtime.families.vela.refusals import Location, invalid, limit_questions, require_json
from s1rt.runtime.families.vela.request import (
    Question,
    Request,
    Task,
    checked_head,
    checked_threshold,
    is_blank,
    text_of,
)
from s1rt.runtime.families.vela.state import State, read_state
from s1rt.runtime.files.text import Json

BODY_KEYS = ("state", "model", "questions")
_COMMON_KEYS = ("type", "instructions", "criteria", "over")
_QUESTION_KEYS = {
    "noul": _COMMON_KEYS,
    "choice": _COMMON_KEYS,
    "score": _COMMON_KEYS,
    "span": (*_COMMON_KEYS, "threshold", "head"),
    "set": (*_COMMON_KEYS, "threshold"),
}
MAX_ENTRIES = 255
MAX_LEVELS = 10
_NO = "No. The statement or question is not satisfied."
_YES = "Yes. The statement or question is satisfied."


def read_body(body: object, served_name: str | None) -> tuple[str, Request]:
    """Return the model that the body names, and its request."""
    if not isinstance(body, dict):
        raise invalid((), "the request body must be a JSON object")
    require_json(body)
    for key in BODY_KEYS:
        if key not in body:
            raise invalid((key,), "Field required", "missing")
    _refuse_extra_keys(body, BODY_KEYS, ())
    model = body["model"]
    if not isinstance(model, str) or is_blank(model):
        raise invalid(("model",), "model must not be empty or whitespace")
    if served_name is not None and model != served_name:
        raise invalid(("model",), "Model is not served by this runtime", "value_error.model")
    state = read_state(body["state"])
    return model, Request(state.parts, _read_questions(body["questions"], state), "state")


def _refuse_extra_keys(value: Json, allowed: Collection[str], location: Location) -> None:
    if extra := value.keys() - allowed:
        raise invalid((*location, min(extra)), "Extra inputs are not permitted", "extra_forbidden")


def _read_questions(value: object, state: State) -> tuple[Question, ...]:
    if not isinstance(value, dict) or not value:
        raise invalid(("questions",), "questions must be a non-empty object of named questions")
    limit_questions(len(value))
    questions = tuple(_read_question(text_of(name), item, state) for name, item in value.items())
    for question in questions:
        if question.task == "set":
            for label in question.entries:
                if (view := f"{question.id}.{label}") in value:
                    raise invalid(("questions", view), "collides with the Noul view of a set label")
    return questions


def _read_question(name: str, value: object, state: State) -> Question:
    if is_blank(name):
        raise invalid(("questions",), "question IDs must not be empty or whitespace")
    if not isinstance(value, dict):
        raise invalid(("questions",), "a question must be an object with a type")
    location = ("questions", name)
    kind = text_of(value["type"]) if isinstance(value.get("type"), str) else ""
    if kind not in _QUESTION_KEYS:
        raise invalid((*location, "type"), f"type must be one of {list(_QUESTION_KEYS)}", "literal_error")
    _refuse_extra_keys(value, _QUESTION_KEYS[kind], location)
    instructions, over, criteria = value.get("instructions"), value.get("over"), value.get("criteria")
    if is_blank(instructions):
        raise invalid((*location, "instructions"), "instructions must not be empty or whitespace")
    targets = _read_targets(over, kind, state, (*location, "over"))
    field = state.fields.get(over) if isinstance(over, str) else None
    return Question(
        id=name,
        location=location,
        task="choice" if kind == "noul" else cast(Task, kind),
        text="" if instructions is None else text_of(instructions),
        targets=targets,
        entries=_read_entries(criteria, kind, (*location, "criteria")),
        abstain=kind in ("noul", "choice"),
        threshold=checked_threshold(value.get("threshold"), location),
        head=checked_head(value.get("head"), location),
        noul=kind == "noul",
        field=(field.start, field.end) if field else None,
        legend=tuple(value["criteria"]) if kind == "score" else (),
    )


def _read_targets(over: object, kind: str, state: State, location: Location) -> tuple[str, ...]:
    present = tuple(state.parts)
    if over is None:
        if kind != "span":
            return present
        return ("answer",) if "answer" in present else present[:1]
    roles = set()
    for item in over if isinstance(over, (list, tuple)) else [over]:
        if not isinstance(item, str):
            raise invalid(location, "over must be a state key, a part name or a list of them")
        if (role := state.role_of(item)) is None:
            known = f"fields: {sorted(state.fields)}, parts: {list(present)}"
            raise invalid(location, f"'{item}' is not a field of the state ({known})")
        roles.add(role)
    if not roles:
        raise invalid(location, "over must not be empty")
    return tuple(role for role in present if role in roles)


def _read_entries(criteria: object, kind: str, location: Location) -> dict[str, str]:
    if kind == "noul":
        return _read_outcomes({} if criteria is None else criteria, location)
    if kind == "score":
        return _read_levels(criteria, location)
    fewest = 2 if kind == "choice" else 1
    if not isinstance(criteria, dict) or not fewest <= len(criteria) <= MAX_ENTRIES:
        raise invalid(location, f"{kind} criteria must be an object with {fewest} to {MAX_ENTRIES} entries")
    for name, description in criteria.items():
        if is_blank(name) or is_blank(description):
            raise invalid((*location, name), "option names and descriptions must not be empty or whitespace")
    return {text_of(name): "" if value is None else text_of(value) for name, value in criteria.items()}


def _read_outcomes(criteria: object, location: Location) -> dict[str, str]:
    if not isinstance(criteria, dict) or criteria.keys() - {"true", "false"}:
        raise invalid(location, "noul criteria is an object with optional true / false")
    for key in ("true", "false"):
        if is_blank(criteria.get(key)):
            raise invalid((*location, key), "Noul criterion must not be empty or whitespace")
    no, yes = criteria.get("false"), criteria.get("true")
    return {"no": _NO if no is None else text_of(no), "yes": _YES if yes is None else text_of(yes)}


def _read_levels(criteria: object, location: Location) -> dict[str, str]:
    if not isinstance(criteria, (list, tuple)) or not 2 <= len(criteria) <= MAX_LEVELS:
        raise invalid(location, f"score criteria must be a list of 2 to {MAX_LEVELS} levels")
    for index, level in enumerate(criteria):
        if level is None or is_blank(level):
            raise invalid((*location, index), "Score criterion must not be empty or whitespace")
    entries = dict.fromkeys(map(text_of, criteria), "")
    if len(entries) < len(criteria):
        raise invalid(location, "score levels must be distinct")
    return entries
