"""Writes a question as Laya was trained to read it. The state and a last SEP follow.

CLS "KIND question: INSTRUCTIONS" SEP (MASK " OPTION")* SEP
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from s1rt.runtime.api.refusals import Location, invalid, too_long
from s1rt.runtime.api.request import MAX_OPTIONS, NO_YES, ParsedQuestion, is_blank, text_of
from s1rt.runtime.families.laya.config import LayaConfig
from s1rt.runtime.files.text import Json
from s1rt.scoring.arrays import Ints

_OPTION_TOKENS = 48
_FOR_INSTRUCTIONS = 16
"""The options must leave so many of the question's tokens."""
_FEWEST_FOR_OPTION, _FEWEST_FOR_INSTRUCTIONS = 4, 8
_OUTCOMES = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}


@dataclass(frozen=True, eq=False)
class Prompt:
    names: tuple[str, ...]
    ids: Ints
    markers: Ints
    """Each option's, in the order of `names`."""
    cut_tokens: int
    collapsed: Json | None
    """How many options are still distinct, if not all."""


def normalised(question: Json, location: Location) -> Json:
    """Read a list of labels as options with no descriptions, and a noul's keys in any case."""
    kind, criteria = question.get("type"), question.get("criteria")
    if kind == "noul" and isinstance(criteria, dict):
        return question | {"criteria": {text_of(key).lower(): text for key, text in criteria.items()}}
    if kind != "choice" or not isinstance(criteria, list | tuple):
        return question
    names = [text_of(name) for name in criteria if isinstance(name, str | int | float)]
    if len(set(names)) < len(criteria):
        raise invalid((*location, "criteria"), "a list of options must hold distinct names")
    return question | {"criteria": dict.fromkeys(names)}


def prompt_of(question: ParsedQuestion, config: LayaConfig, encode: Callable[[str], Ints]) -> Prompt:
    """Cut each part as the package does if the question allows that, and refuse the part otherwise."""
    cut_tokens = 0

    def within(ids: Ints, most: int, key: str, part: str) -> Ints:
        nonlocal cut_tokens
        if len(ids) > most and not question.may_cut:
            message = f"{part} has {len(ids):,} tokens, and there is room for {most:,}. Shorten it"
            raise too_long((*question.location, key), f'{message}, or set overflow: "truncate" cuts it.')
        cut_tokens += max(0, len(ids) - most)
        return ids[:most]

    if (instructions := question.fields.get("instructions")) in (None, [], {}) or is_blank(instructions):
        raise question.invalid("instructions", "give the question in words")
    texts = _option_texts(question)
    order = question.fields.get("option_order", range(len(texts)))
    if sorted(order) != [*range(len(texts))]:
        raise question.invalid("option_order", f"option_order must hold each number below {len(texts)} once")
    options = {name: encode(f" {text}") for name, text in texts.items()}
    most, shared, share = _OPTION_TOKENS, config.question_tokens - _FOR_INSTRUCTIONS, None
    if sum(1 + min(len(ids), most) for ids in options.values()) > shared:
        share = max(_FEWEST_FOR_OPTION, shared // len(options))
        most = min(most, share - 1)
    beside = f", as one of {len(options)}," if share else ""
    kept = [within(ids, most, "criteria", f"The option {name!r}{beside}") for name, ids in options.items()]
    slots = [np.append(config.mask_id, kept[index]) for index in order]

    room = max(_FEWEST_FOR_INSTRUCTIONS, config.question_tokens - sum(map(len, slots)))
    asked = within(
        encode(f"{question.kind} question: {text_of(instructions)}"), room, "instructions", "The question"
    )
    starts = np.cumsum([len(asked) + 2, *map(len, slots[:-1])], dtype=np.int32)
    ids = np.concatenate([[config.cls_id], asked, [config.sep_id], *slots, [config.sep_id]], dtype=np.int32)
    if starts[-1] >= config.max_tokens or (len(ids) >= config.max_tokens and not question.may_cut):
        raise too_long(
            (*question.location, "criteria"), f"{len(slots)} options leave no room for the state. Give fewer."
        )
    distinct = len({slot.tobytes() for slot in slots})
    collapsed = {"total": len(slots), "distinct": distinct, "tokens_per_option": share}
    return Prompt(
        tuple(texts), ids, starts[np.argsort(order)], cut_tokens, collapsed if distinct < len(slots) else None
    )


def _option_texts(question: ParsedQuestion) -> dict[str, str]:
    """Write each option as the model reads it, by its name in a decision."""
    if question.kind == "choice":
        options = question.options(fewest=1).items()
        return {name: name if text in (None, "") else f"{name}: {text_of(text)}" for name, text in options}
    if question.kind == "score":
        if None in (levels := question.levels(MAX_OPTIONS)):
            raise question.invalid("criteria", "give each level a text")
        return {str(level): f"level {level}: {text_of(text)}" for level, text in enumerate(levels)}
    given = question.fields.get("labels") or dict(zip(_OUTCOMES, _OUTCOMES, strict=True))
    words = [given.get(key, "").strip() for key in _OUTCOMES]
    if len(given) != 2 or len(set(filter(None, words))) != 2:
        raise question.invalid("labels", "labels must give false and true a word each, and two that differ")
    return {
        name: f"{word}: {usual if text in (None, '') else text_of(text)}"
        for name, word, text, usual in zip(
            NO_YES, words, question.outcomes(), _OUTCOMES.values(), strict=True
        )
    }
