"""Checks a System One body. The order of the checks and their wording are those that clients know."""

from collections.abc import Mapping
from typing import cast

from s1rt.runtime.families.vela.noul_windows import DEFAULT_WINDOW, SMALLEST_WINDOW
from s1rt.runtime.families.vela.presets import Preset
from s1rt.runtime.families.vela.refusals import ReplyBudget, json_size, limit_questions
from s1rt.runtime.families.vela.request import (
    Question,
    Reading,
    Request,
    Task,
    checked_head,
    checked_threshold,
    is_blank,
    text_of,
)
from s1rt.runtime.families.vela.routing import is_hallucination_label
from s1rt.runtime.families.vela.state import State, read_state
from s1rt.runtime.families.vela.targets import span_reading, target_roles
from s1rt.runtime.files.text import Json
from s1rt.runtime.requests.json_checks import quoted
from s1rt.runtime.requests.refusals import (
    Location,
    Overflow,
    invalid,
    question_overflow,
    refuse_unknown_keys,
    require_json,
    requires_full_input,
)
from s1rt.runtime.requests.texts import TEXT_KEY

BODY_KEYS = ("state", "model", "questions")
_COMMON_KEYS = ("type", "instructions", "criteria", "over", "preset", "overflow", "require_full_input")
_QUESTION_KEYS = {
    "noul": (*_COMMON_KEYS, "x_window_tokens"),
    "choice": _COMMON_KEYS,
    "score": _COMMON_KEYS,
    "span": (*_COMMON_KEYS, "threshold", "head"),
    "set": (*_COMMON_KEYS, "threshold"),
}
MAX_ENTRIES = 255
MAX_LEVELS = 10
_ANSWER_BYTES = 64
"""What an answer or a probability takes in a reply, besides its names."""
_NO = "No. The statement or question is not satisfied."
_YES = "Yes. The statement or question is satisfied."


def read_body(
    body: object,
    served_name: str | None,
    presets: Mapping[str, Preset],
    overflow: Overflow = "error",
    legacy: bool = False,
) -> tuple[str, Request]:
    """Return the model that the body names, and its request."""
    if not isinstance(body, dict):
        raise invalid((), "the request body must be a JSON object")
    require_json(body)
    for key in BODY_KEYS:
        if key not in body:
            raise invalid((key,), "Field required", "missing")
    refuse_unknown_keys(body, BODY_KEYS, ())
    model = body["model"]
    if not isinstance(model, str) or is_blank(model):
        raise invalid(("model",), "model must not be empty or whitespace")
    if served_name is not None and model != served_name:
        raise invalid(("model",), "Model is not served by this runtime", "value_error.model")
    state = read_state(body["state"], legacy)
    reply = ReplyBudget()
    questions = _read_questions(body["questions"], state, presets, reply, overflow)
    return model, Request(state.parts, questions, "state", reply_bytes=reply.spent)


def _read_questions(
    value: object, state: State, presets: Mapping[str, Preset], reply: ReplyBudget, overflow: Overflow
) -> tuple[Question, ...]:
    if not isinstance(value, dict) or not value:
        raise invalid(("questions",), "questions must be a non-empty object of named questions")
    limit_questions(len(value))
    questions = []
    for name, item in value.items():
        questions.append(_read_question(text_of(name), item, state, presets, overflow))
        reply.charge(_reply_size(questions[-1], state))
    keys = set(value)
    for question in questions:
        for label in question.entries if question.task == "set" else ():
            if (view := f"{question.id}.{label}") in keys:
                raise invalid(("questions", view), "collides with the Noul view of a set label")
            keys.add(view)
    return tuple(questions)


def _reply_size(question: Question, state: State) -> int:
    """Bound the bytes of a question's answer, without its spans."""
    id, names = json_size(question.id), sum(json_size(name) + _ANSWER_BYTES for name in question.entries)
    if question.task == "span":
        return 5 * id + state.names_size
    return (len(question.entries) + 2) * id + 3 * names if question.task == "set" else 2 * (id + names)


def _read_question(
    name: str, value: object, state: State, presets: Mapping[str, Preset], default: Overflow
) -> Question:
    if is_blank(name):
        raise invalid(("questions",), "question IDs must not be empty or whitespace")
    if not isinstance(value, dict):
        raise invalid(("questions",), "a question must be an object with a type")
    location = ("questions", name)
    if preset := _read_preset(value, presets, location):
        defaults: Json = {"type": preset.task, "instructions": preset.text or None, "over": preset.over}
        value = defaults | {key: item for key, item in value.items() if item is not None}
    kind = text_of(value["type"]) if isinstance(value.get("type"), str) else ""
    if kind not in _QUESTION_KEYS:
        raise invalid((*location, "type"), f"type must be one of {list(_QUESTION_KEYS)}", "literal_error")
    refuse_unknown_keys(value, _QUESTION_KEYS[kind], location)
    instructions, over, criteria = value.get("instructions"), value.get("over"), value.get("criteria")
    if is_blank(instructions):
        raise invalid((*location, "instructions"), "instructions must not be empty or whitespace")
    targets, reading = target_roles(over, state, (*location, "over")), Reading()
    where = (*location, "criteria")
    entries = _preset_entries(criteria, preset, where) if preset else _read_entries(criteria, kind, where)
    about_answer = kind == "span" and (name == "halu" or is_hallucination_label(entries))
    if kind == "span":
        targets, reading = span_reading(over, targets, state, about_answer, pii=value.get("preset") == "pii")
    overflow = question_overflow(value, location, has_windows=kind in ("noul", "span"))
    question = Question(
        id=name,
        location=location,
        task="choice" if kind == "noul" else cast(Task, kind),
        text="" if instructions is None else text_of(instructions),
        targets=targets,
        entries=entries,
        abstain=kind in ("noul", "choice"),
        threshold=checked_threshold(value.get("threshold"), location),
        head=checked_head(value.get("head"), location),
        noul=kind == "noul",
        reading=reading,
        preset=text_of(value["preset"]) if preset else None,
        require_full_input=requires_full_input(value, location),
        overflow=None if state.legacy and default == "error" else overflow,
        protects=over is not None and not state.legacy,
        window=_read_window(value, kind, overflow or default, location),
        legend=tuple(entries if preset else value["criteria"]) if kind == "score" else (),
    )
    if state.is_parsed or not state.legacy:
        _refuse_unread_text(question, state, chose_target=over is not None or about_answer)
    return question


def _refuse_unread_text(question: Question, state: State, *, chose_target: bool) -> None:
    """Refuse a question that must read everything, if it would leave out keys that the caller did not."""
    unread = state.repeated_keys if question.require_full_input or question.window else ()
    if question.require_full_input and not chose_target and (coverage := question.reading.coverage):
        unread = coverage.left
    if unread:
        message = f"{quoted(unread[0])} in the state would go unread; name the keys to read in over"
        message += f', or have all read by sending {{"{TEXT_KEY}": STATE}}'
        raise invalid(question.location, message)


def _read_preset(question: Json, presets: Mapping[str, Preset], location: Location) -> Preset | None:
    if (name := question.get("preset")) is None:
        return None
    if not isinstance(name, str) or name not in presets:
        known = f"must be one of {list(presets)}" if presets else "is not known: this model has none"
        raise invalid((*location, "preset"), f"preset {known}", "literal_error")
    if question.get("type") not in (None, presets[name].task):
        raise invalid((*location, "type"), f"this preset is a {presets[name].task} question; leave type out")
    return presets[name]


def _preset_entries(criteria: object, preset: Preset, location: Location) -> Mapping[str, str | None]:
    """Return the preset's entries, or those of them that `criteria` lists."""
    if criteria is None:
        return preset.entries
    names = criteria if isinstance(criteria, (list, tuple)) and preset.task == "span" else ()
    if not names or not all(isinstance(name, str) and name in preset.entries for name in names):
        message = (
            f"a span preset's criteria may list some of its labels, {list(preset.entries)}; or give none"
        )
        raise invalid(location, message)
    return {text_of(name): preset.entries[name] for name in names}


def _read_window(question: Json, kind: str, overflow: Overflow, location: Location) -> int | None:
    size = question.get("x_window_tokens")
    if size is None:
        return DEFAULT_WINDOW if kind == "noul" and overflow == "window" else None
    if overflow != "window" or not isinstance(size, int) or size < SMALLEST_WINDOW:
        message = f'x_window_tokens must be a whole number from {SMALLEST_WINDOW}, with overflow "window"'
        raise invalid((*location, "x_window_tokens"), message)
    return size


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
