"""The requests and results of `predict`, in which the caller names the parts and their order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from s1rt.runtime.api.refusals import Location, invalid, refuse_unknown_keys, require_json
from s1rt.runtime.api.request import checked_fields, limit_questions, may_cut
from s1rt.runtime.api.types import Overflow
from s1rt.runtime.families.vela.answers import Answer, OptionAnswer, SpanAnswer, SpanScorer
from s1rt.runtime.families.vela.layout import RequestLayout
from s1rt.runtime.families.vela.request import (
    MAX_QUESTIONS,
    ROLES,
    Task,
    VelaQuestion,
    VelaRequest,
    canonical_text,
)
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import require_finite
from s1rt.scoring.arrays import Floats
from s1rt.scoring.probabilities import expectation, softmax

_TASKS = ["choice", "score", "set", "span"]
_QUESTION_KEYS = (
    "id",
    "type",
    "text",
    "options",
    "labels",
    "levels",
    "values",
    "abstain",
    "threshold",
    "head",
    "overflow",
    "require_full_input",
)
_MAX_VALUE = 1e300  # so that a weighted sum stays finite


@dataclass(frozen=True)
class PredictForm:
    """What differs between `predict` and `predict_generic`."""

    role_key: str
    target_key: str
    abstain: bool
    several_spans: bool


PREDICT = PredictForm("type", "target_part", abstain=True, several_spans=True)
GENERIC = PredictForm("role", "over", abstain=False, several_spans=False)


def read_request(value: object, form: PredictForm, overflow: Overflow, legacy: bool) -> VelaRequest:
    if not isinstance(value, dict):
        raise invalid((), "a request must be an object with parts and questions")
    require_json(value)
    parts = _read_parts(_objects(value, "parts"), form)
    items = _objects(value, "questions")
    limit_questions(len(items), MAX_QUESTIONS)
    questions: dict[str, VelaQuestion] = {}
    for index, item in enumerate(items):
        question = _read_question(index, item, tuple(parts), form, overflow, legacy)
        if questions.setdefault(question.id, question) is not question:
            raise invalid((*question.location, "id"), f"two questions have the id {question.id!r}")
    if not form.several_spans and sum(question.task == "span" for question in questions.values()) > 1:
        raise invalid(("questions",), "a row may have one span question; predict takes several")
    return VelaRequest(parts, tuple(questions.values()), "parts")


def _objects(request: Json, key: str) -> Sequence[Json]:
    items = request.get(key)
    if not isinstance(items, (list, tuple)) or not items or not all(isinstance(item, dict) for item in items):
        raise invalid((key,), f"{key} must be a non-empty list of objects")
    return items


def _read_parts(items: Sequence[Json], form: PredictForm) -> dict[str, str]:
    parts: dict[str, str] = {}
    for index, item in enumerate(items):
        role = item.get(form.role_key)
        if role not in ROLES or role in parts:
            message = f"{form.role_key} must be one of {list(ROLES)}, each at most once"
            raise invalid(("parts", index, form.role_key), message)
        if not isinstance(item.get("text"), str):
            raise invalid(("parts", index, "text"), "text must be a string")
        parts[item[form.role_key]] = item["text"]
    return parts


def _read_question(
    index: int, item: Json, roles: tuple[str, ...], form: PredictForm, overflow: Overflow, legacy: bool
) -> VelaQuestion:
    location = ("questions", index)
    if item.get("type") not in _TASKS:
        raise invalid((*location, "type"), f"type must be one of {_TASKS}", "literal_error")
    if not legacy:
        refuse_unknown_keys(item, (*_QUESTION_KEYS, form.target_key), location)
    task = cast(Task, canonical_text(item["type"]))
    entries = _read_entries(item, location)
    used = (
        "overflow",
        "require_full_input",
        *{"set": ["threshold"], "span": ["threshold", "head"]}.get(task, ()),
    )
    fields = checked_fields({key: item.get(key) for key in used}, location)
    if fields["overflow"] == "window":
        raise invalid(
            (*location, "overflow"), "predict reads no question in windows; use screen", "literal_error"
        )
    id = f"q{index}" if item.get("id") is None else item["id"]
    return VelaQuestion(
        id=canonical_text(id) if isinstance(id, str) else str(id),
        location=location,
        task=task,
        text="" if item.get("text") is None else canonical_text(item["text"]),
        targets=_read_targets(item.get(form.target_key), task, roles, (*location, form.target_key)),
        entries=entries,
        abstain=task == "choice" and bool(item.get("abstain", form.abstain)),
        threshold=fields.get("threshold"),
        head=fields.get("head"),
        values=_read_values(item.get("values"), list(entries), location) if task == "score" else (),
        require_full_input=bool(fields["require_full_input"]),
        may_cut=may_cut(fields, overflow),
        protects=not legacy and item.get(form.target_key) is not None,
    )


def _read_targets(target: object, task: str, roles: tuple[str, ...], location: Location) -> tuple[str, ...]:
    if target is None:
        return ("user",) if "user" in roles else roles[:1]
    targets = tuple(target) if isinstance(target, (list, tuple)) else (target,)
    if not 0 < len(targets) <= len(roles) or any(role not in roles for role in targets):
        raise invalid(location, f"the target must be one or more of the parts {list(roles)}")
    if task == "span" and len(targets) > 1:
        raise invalid(location, "a span question reads one part; ask one question for each")
    return targets


def _read_entries(item: Json, location: Location) -> dict[str, str | None]:
    is_span = item["type"] == "span"
    keys = ("labels", "options") if is_span else ("options", "labels", "levels")
    key = max(keys, key=lambda key: (bool(item.get(key)), key in item))  # an error names the caller's key
    given = item.get(key)
    if not given or not isinstance(given, (dict, list, tuple)):
        raise invalid((*location, key), f"{key} must be a list of names, or a map of names to descriptions")
    if isinstance(given, dict):
        undescribed = None if is_span else ""
        return {
            name: undescribed if value is None else canonical_text(value) for name, value in given.items()
        }
    entries: dict[str, str | None] = {}
    for index, entry in enumerate(given):
        name, value = (
            (entry.get("name"), entry.get("description")) if isinstance(entry, dict) else (entry, None)
        )
        if name is None or canonical_text(name) in entries:
            raise invalid((*location, key, index), "each entry needs a name of its own")
        entries[canonical_text(name)] = "" if value is None else canonical_text(value)
    return entries


def _read_values(values: object, names: list[str], location: Location) -> tuple[float, ...]:
    if values is None:
        return ()
    if isinstance(values, dict):
        values = [values.get(name) for name in names]
    if (
        not isinstance(values, (list, tuple))
        or len(values) != len(names)
        or not all(isinstance(value, (int, float)) and abs(value) < _MAX_VALUE for value in values)
    ):
        raise invalid((*location, "values"), "values must give a number for each level, as a list or a map")
    return tuple(map(float, values))


def write_result(layout: RequestLayout, logits: Sequence[Floats]) -> Json:
    require_finite(logits)
    windows = max(scorer.windows if isinstance(scorer, SpanScorer) else 0 for scorer in layout.scorers)
    meta: Json = {"tokens": layout.part_tokens, "windows": windows, "sequences": layout.rows}
    if layout.truncated:
        meta["x_truncated"] = layout.truncated
    return {"answers": [_write_answer(answer) for answer in layout.answers(logits)], "meta": meta}


def _write_answer(answer: Answer) -> Json:
    details = _span_details(answer) if isinstance(answer, SpanAnswer) else _option_details(answer)
    return {"id": answer.question.id, "type": answer.question.task, **details}


def _option_details(answer: OptionAnswer) -> Json:
    question = answer.question
    if question.task == "set":
        return {
            "answer": answer.selected,
            "probabilities": answer.probabilities,
            "threshold": answer.threshold,
        }
    details: Json = {"answer": answer.best, "probabilities": answer.probabilities}
    if question.abstain:
        details["abstain_probability"] = float(softmax(answer.logits)[-1])
    if question.task == "score":
        probabilities = list(answer.probabilities.values())
        levels = range(len(probabilities))
        values = question.values or [level / max(1, levels[-1]) for level in levels]
        details["expected_index"] = expectation(levels, probabilities)
        details["score"] = expectation(values, probabilities)
    return details


def _span_details(answer: SpanAnswer) -> Json:
    text, names = answer.scorer.words.text, list(answer.question.entries)
    return {
        "target_part": answer.question.targets[0],
        "spans": [
            {"start": start, "end": end, "label": names[label], "probability": p, "text": text[start:end]}
            for start, end, label, p in answer.spans
        ],
        "threshold": answer.threshold.value,
        "threshold_rule": answer.threshold.rule,
        "head": answer.scorer.route.head,
        "head_reason": answer.scorer.route.reason,
    }
