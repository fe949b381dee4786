"""What Vela takes of a System One request, in the wording of its publisher's server."""

from collections.abc import Mapping
from functools import partial

from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.api.refusals import invalid
from s1rt.runtime.api.request import (
    Dialect,
    ParsedQuestion,
    ParsedRequest,
    is_blank,
    read_request,
    refuse_taken_ids,
)
from s1rt.runtime.api.types import TEXT_KEY, Overflow, Question
from s1rt.runtime.families.vela.config import Preset
from s1rt.runtime.families.vela.request import (
    MAX_QUESTIONS,
    Reading,
    ReplyBudget,
    VelaQuestion,
    VelaRequest,
    canonical_text,
    json_size,
)
from s1rt.runtime.families.vela.routing import is_hallucination_label
from s1rt.runtime.families.vela.state import State, read_state, span_reading, target_roles

_ANSWER_BYTES = 64
"""What an answer or a probability takes in a reply, besides its names."""
_NO = "No. The statement or question is not satisfied."
_YES = "Yes. The statement or question is satisfied."


def read_body(
    body: object, presets: Mapping[str, Preset], overflow: Overflow = "error", legacy: bool = False
) -> tuple[ParsedRequest[State], VelaRequest]:
    read = ("instructions", "criteria", "over")
    dialect = Dialect(
        {
            "noul": (*read, "x_window_tokens", "threshold"),
            "choice": read,
            "score": read,
            "span": (*read, "threshold", "head"),
            "set": (*read, "threshold"),
        },
        {name: _defaults(preset) for name, preset in presets.items()},
        max_questions=MAX_QUESTIONS,
        needs_model=True,
        terse=True,
    )
    parsed = read_request(body, dialect, partial(read_state, legacy=legacy), overflow)
    cuts = not legacy or overflow != "error"  # there, a question could not overrule the model's "error"
    questions, reply = [], ReplyBudget()
    for each in parsed.questions:
        questions.append(_question(each, parsed.state, presets.get(each.fields.get("preset") or ""), cuts))
        reply.charge(_reply_size(questions[-1], parsed.state))
    refuse_taken_ids({each.id: list(each.entries) for each in questions if each.task == "set"}, parsed)
    return parsed, VelaRequest(parsed.state.parts, tuple(questions), "state", reply.spent)


def _defaults(preset: Preset) -> Question:
    criteria = None if preset.task == "span" else list(preset.entries)
    return {
        "type": preset.task,
        "instructions": preset.text or None,
        "over": preset.over,
        "criteria": criteria,
    }


def _reply_size(question: VelaQuestion, state: State) -> int:
    """Bound the bytes of a question's answer, without its spans."""
    id, names = json_size(question.id), sum(json_size(name) + _ANSWER_BYTES for name in question.entries)
    if question.task == "span":
        return 5 * id + state.names_size
    return (len(question.entries) + 2) * id + 3 * names if question.task == "set" else 2 * (id + names)


def _question(parsed: ParsedQuestion, state: State, preset: Preset | None, cuts: bool) -> VelaQuestion:
    kind, fields = parsed.kind, parsed.fields
    instructions, over = fields.get("instructions"), fields.get("over")
    if is_blank(parsed.id):
        raise invalid(("questions",), "question IDs must not be empty or whitespace")
    if is_blank(instructions):
        raise parsed.invalid("instructions", "instructions must not be empty or whitespace")
    targets, reading = target_roles(over, state, (*parsed.location, "over")), Reading()
    entries = _preset_entries(parsed, preset) if preset else _entries(parsed)
    about_answer = kind == "span" and (parsed.id == "halu" or is_hallucination_label(entries))
    if kind == "span":
        targets, reading = span_reading(over, targets, state, about_answer, pii=fields.get("preset") == "pii")
    question = VelaQuestion(
        id=parsed.id,
        location=parsed.location,
        task="choice" if kind == "noul" else kind,
        text="" if instructions is None else canonical_text(instructions),
        targets=targets,
        entries=entries,
        abstain=kind in ("noul", "choice"),
        threshold=None if kind == "noul" else fields.get("threshold"),
        head=fields.get("head"),
        noul=kind == "noul",
        reading=reading,
        preset=fields.get("preset"),
        require_full_input=bool(fields.get("require_full_input")),
        may_cut=parsed.may_cut and cuts,
        protects=over is not None and not state.legacy,
        window=parsed.window,
    )
    if state.is_parsed or not state.legacy:
        _refuse_unread_text(question, state, chose_target=over is not None or about_answer)
    return question


def _refuse_unread_text(question: VelaQuestion, state: State, *, chose_target: bool) -> None:
    """Refuse a question that must read everything, if it would leave out keys that the caller did not."""
    unread = state.repeated_keys if question.require_full_input or question.window else ()
    if question.require_full_input and not chose_target and (coverage := question.reading.coverage):
        unread = coverage.left
    if unread:
        message = f"{quoted(unread[0])} in the state would go unread; name the keys to read in over"
        message += f', or have all read by sending {{"{TEXT_KEY}": STATE}}'
        raise invalid(question.location, message)


def _preset_entries(question: ParsedQuestion, preset: Preset) -> Mapping[str, str | None]:
    """Return the preset's entries, or those of them that `criteria` lists."""
    criteria = question.fields.get("criteria")
    if criteria in (None, list(preset.entries)):
        return preset.entries
    names = criteria if isinstance(criteria, list | tuple) and preset.task == "span" else ()
    if not names or not all(isinstance(name, str) and name in preset.entries for name in names):
        message = (
            f"a span preset's criteria may list some of its labels, {list(preset.entries)}; or give none"
        )
        raise question.invalid("criteria", message)
    return {canonical_text(name): preset.entries[name] for name in names}


def _entries(question: ParsedQuestion) -> dict[str, str]:
    where = (*question.location, "criteria")
    if question.kind == "noul":
        no, yes = question.outcomes()
        for key, text in (("true", yes), ("false", no)):
            if is_blank(text):
                raise invalid((*where, key), "Noul criterion must not be empty or whitespace")
        return {
            "no": _NO if no is None else canonical_text(no),
            "yes": _YES if yes is None else canonical_text(yes),
        }
    if question.kind == "score":
        for index, level in enumerate(levels := question.levels()):
            if level is None or is_blank(level):
                raise invalid((*where, index), "Score criterion must not be empty or whitespace")
        if len(entries := dict.fromkeys(map(canonical_text, levels), "")) < len(levels):
            raise invalid(where, "score levels must be distinct")
        return entries
    options = question.options(fewest=2 if question.kind == "choice" else 1)
    for name, description in options.items():
        if is_blank(name) or is_blank(description):
            raise invalid((*where, name), "option names and descriptions must not be empty or whitespace")
    return {name: "" if text is None else canonical_text(text) for name, text in options.items()}
