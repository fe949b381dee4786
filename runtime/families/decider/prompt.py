"""The prompt that Decider was trained on. Its wording belongs to the model's publisher.

    Context:
    STATE

    Question: TEXT
    Options:
    (A) OPTION
    (B) OPTION
    Answer: (

The answer is the label that would come next. A prompt is made of parts, which are tokenised apart.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import TypeAlias

import numpy as np
from tokenizers import Tokenizer

from s1rt.runtime.api.request import NO_YES, windows
from s1rt.runtime.families.decider.config import DeciderConfig
from s1rt.runtime.families.decider.request import Wording
from s1rt.runtime.tokenizer import TextEncoder, characters_of, disable_control_tokens
from s1rt.scoring.arrays import Ints

_CONTEXT = "Context:\n"
_FEW_LABELS = "ABCDEFGHIJ"
"""So many options are written as text. With more, each label is put in as a token."""
_MARKER = re.compile(r"\n(?=Question( \d+)?: .*\nOptions:|Options:\n\(|Answer( \d+)?: \()")
"""The start of a line in users' text that reads as the prompt's own. Such a line is indented."""
_LEVEL_NUMBER = re.compile(r"\A\s*-?\d+\s*:\s*")
_NONES, _NONE_OF_THE_ABOVE = ("none", "n/a", "none of these"), "none of the above"
_NEUTRAL_NONE = "not listed here"

_Part: TypeAlias = str | Ints


@dataclass(frozen=True, eq=False)
class Prompt:
    """All that follows the state."""

    ids: Ints
    slots: tuple[int, ...]
    """For each question, the index of the token after which its label would come."""


def isolated_levels(score: Wording) -> list[Wording]:
    """Ask about each level apart, without its number or its neighbours."""
    levels = (_LEVEL_NUMBER.sub("", level) for level in score.names)
    texts = (f"{score.text}\nProposed answer: {level}\nDoes the proposed answer fit?" for level in levels)
    return [replace(score, text=text, names=NO_YES, options=NO_YES) for text in texts]


def neutralized(question: Wording) -> Wording:
    """Reword the options that read like "none of the above"."""

    def is_none(option: str) -> bool:
        plain = option.strip().lower()
        return plain in _NONES or plain.startswith(_NONE_OF_THE_ABOVE)

    return replace(question, options=tuple(_NEUTRAL_NONE if is_none(o) else o for o in question.options))


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, config: DeciderConfig, legacy: bool = False) -> None:
        self._text = TextEncoder(tokenizer)
        self._labels, self._chat = np.array(config.label_ids, np.int32), config.chat
        self.head = self._text.encode(config.chat.head if config.chat else "")
        """The tokens before the context."""
        self._tail = self._text.encode(config.chat.tail if config.chat else "")
        if not legacy:
            disable_control_tokens(tokenizer)
        self._escaped: Callable[[str], str] = str if legacy else partial(_MARKER.sub, "\n ")

    def context(self, state: str, limit: int | None = None) -> Ints | None:
        """Tokenise the context, or return None if it has more than `limit` tokens."""
        text = self._escaped(f"{_CONTEXT}{state}")
        return self._text.encode(text) if limit is None else self._text.encode_within(text, limit)

    def windows(self, context: Ints, size: int) -> dict[range, Ints]:
        """Cut a context into overlapping ones of `size` tokens, each under its own heading, by its range."""
        heading = self._text.encode(_CONTEXT)
        own = windows(len(context) - len(heading), max(1, size - len(heading)))
        ranges = [range(each.start + len(heading), each.stop + len(heading)) for each in own]
        later = {each: np.concatenate([heading, context[each.start : each.stop]]) for each in ranges[1:]}
        return {ranges[0]: context[: ranges[0].stop], **later}

    def characters(self, state: str, tokens: range) -> tuple[int, int]:
        """Find some of the context's tokens in the state, which lacks the heading and what escaping adds."""
        text = f"{_CONTEXT}{state}"
        added = [found.end() + n for n, found in enumerate(_MARKER.finditer(text))]
        ends = characters_of(self._text.tokenizer, self._escaped(text), tokens)
        start, end = (max(0, at - bisect_left(added, at) - len(_CONTEXT)) for at in ends)
        return start, end

    def prompts(self, groups: Iterable[Sequence[Wording]], limit: int) -> Iterator[Prompt | None]:
        """Yield a prompt for each group of questions, or None if it has more than `limit` tokens."""
        encode = cache(partial(self._text.encode_within, limit=limit))  # the same options often come again

        def prompt(questions: Sequence[Wording]) -> Prompt | None:
            pieces, slots, length = [], [], 0
            for parts in self._up_to_each_slot(questions):
                for part in parts:
                    ids = encode(part) if isinstance(part, str) else part
                    if ids is None or (length := length + len(ids)) > limit:
                        return None
                    pieces.append(ids)
                slots.append(length - 1)
            return Prompt(np.concatenate(pieces), tuple(slots))

        return map(prompt, groups)

    def _up_to_each_slot(self, questions: Sequence[Wording]) -> list[list[_Part]]:
        """List the parts that lead to the first answer, then those from there to the second, and so on."""
        numbers = [f" {n + 1}" for n in range(len(questions))] if len(questions) > 1 else [""]
        asked = [
            [
                f"\n\nQuestion{number}: {self._escaped(question.text)}\nOptions:",
                *self._options(question.options),
            ]
            for number, question in zip(numbers, questions, strict=True)
        ]
        answers = [f"\nAnswer{number}: (" for number in numbers]
        if self._chat:  # the user asks all the questions, and then the assistant answers them
            first = [*chain.from_iterable(asked), self._tail, answers[0].removeprefix("\n")]
            later: list[list[_Part]] = [[answer] for answer in answers[1:]]
            return [first, *later]
        return [_joined([*parts, answer]) for parts, answer in zip(asked, answers, strict=True)]

    def _options(self, options: Sequence[str]) -> Iterator[_Part]:
        options = list(map(self._escaped, options))
        if len(options) <= len(_FEW_LABELS):
            yield "".join(
                f"\n({label}) {option}" for label, option in zip(_FEW_LABELS, options, strict=False)
            )
        else:
            for label, option in zip(self._labels[:, None], options, strict=False):
                yield from ("\n(", label, f") {option}")


def _joined(parts: list[_Part]) -> list[_Part]:
    """Make one text of parts that are all text, which the plain layout tokenises as a whole."""
    texts = [part for part in parts if isinstance(part, str)]
    return ["".join(texts)] if len(texts) == len(parts) else parts
