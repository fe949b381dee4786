"""Writes and tokenises the prompt that Cua-S1 was trained on. Its wording is the publisher's."""

import re
import string
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
from tokenizers import Tokenizer

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.cua.request import Choice
from s1rt.runtime.tokenizer import (
    CONTROL_TOKEN,
    TOKENIZER,
    TextEncoder,
    disable_control_tokens,
    open_tokenizer,
)
from s1rt.scoring.arrays import Ints

LETTERS = string.ascii_uppercase
IMAGE_PAD = "<|image_pad|>"

_OPENING = (
    "<|im_start|>system\n"
    "You are a one-pass computer-use decision model. You are shown the current state of a screen and a "
    "fixed, closed list of candidate (element, action) options, each given a single letter. Choose exactly "
    "one option: the single best next action to take. Answer with ONLY that option's letter -- no words, no "
    "punctuation, no explanation.<|im_end|>\n<|im_start|>user\n"
)
_TASK = "App: Cua Driver\nTask family: closed-candidate decision\n\n"
_CLOSING = "Answer with a single letter.<|im_end|>\n<|im_start|>assistant\n<think>\n"

_MARKER = re.compile(
    r'^(?=Goal: |App: Cua Driver|Accessibility tree:|[A-Z]\. Decision "|Answer with a single)', re.MULTILINE
)


def escaped(text: str) -> str:
    """Indent the lines of users' text that read as the prompt's own.

    Labels need none: they have no line breaks.
    """
    return _MARKER.sub(" ", text)


def shared_parts(state: str | None) -> tuple[Sequence[str], str]:
    """Return what comes before and after the goal, for a text state or, with None, for a screenshot."""
    if state is None:
        marked = template(f"{_OPENING}<|vision_start|>{IMAGE_PAD}<|vision_end|>")
        return marked, f"{_TASK}The current screenshot is attached.\n\n"
    return template(_OPENING), f"{_TASK}Accessibility tree:\n{state}\n\n"


def prompt_parts(shared: tuple[Sequence[str], str], choice: Choice) -> tuple[str, ...]:
    """Write one question's prompt, in parts that meet at a control token, or where a letter starts a line."""
    opening, screen = shared
    goal = f"Goal: {choice.goal}\n\n" if choice.goal else ""
    options = "".join(
        f'{letter}. Decision "{label}" -> select\n'
        for letter, label in zip(LETTERS, choice.labels, strict=False)
    )
    return *opening, goal, screen, f"Options:\n{options}\n", *template(_CLOSING)


_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_STEPS: tuple[dict[str, object], ...] = (
    {"type": "NFC"},
    {"type": "Split", "pattern": {"Regex": _QWEN_PATTERN}, "behavior": "Isolated", "invert": False},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
)


class _Control(str):
    """A control token that the prompt itself has. The same spelling in users' text is not one."""


def template(text: str) -> list[str]:
    """Split a piece of the prompt's own wording at its control tokens."""
    return [_Control(part) if n % 2 else part for n, part in enumerate(CONTROL_TOKEN.split(text)) if part]


class PromptTokenizer:
    def __init__(self, folder: Path, legacy: bool = False) -> None:
        self._path, self._tokenizer = folder / TOKENIZER, open_tokenizer(folder)
        self._shortcuts = _is_qwen_pipeline(self._tokenizer)
        self._encoder = TextEncoder(self._tokenizer)
        self._added = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        if not legacy:
            disable_control_tokens(self._tokenizer)

    def id_of(self, token: str) -> int:
        id: int | None = self._tokenizer.token_to_id(token)
        if id is None:
            raise BundleError(f"{self._path} has no token {token}, so it is not a Cua-S1 base's tokenizer.")
        return id

    def encode(self, prompts: Iterable[Sequence[str]], limit: int) -> Iterator[Ints | None]:
        """Yield the ids of each prompt, given as parts; None for a prompt of more than `limit` tokens.

        Parts must meet where a letter follows a line feed or an added token. No token of Qwen's spans such a
        place, so a part that several prompts have is encoded once. Other tokenizers get
        all the text between control tokens at once.
        """
        known: dict[str, Ints | None] = {}
        for prompt in prompts:
            pieces: list[Ints | None] = []
            for control, parts in groupby(
                prompt, lambda part: isinstance(part, _Control) and part in self._added
            ):
                for part in parts if control or self._shortcuts else ["".join(parts)]:
                    if not control and part not in known:
                        known[part] = self._encoder.encode_within(part, limit)
                    pieces.append(np.array([self.id_of(part)], np.int32) if control else known[part])
            fitting = [ids for ids in pieces if ids is not None]
            fits = len(fitting) == len(pieces) and sum(map(len, fitting)) <= limit
            yield np.concatenate(fitting) if fits else None


def _is_qwen_pipeline(tokenizer: Tokenizer) -> bool:
    if tokenizer.normalizer is None or tokenizer.pre_tokenizer is None:
        return False
    steps = [
        msgspec.json.decode(tokenizer.normalizer.__getstate__()),
        *msgspec.json.decode(tokenizer.pre_tokenizer.__getstate__()).get("pretokenizers", []),
    ]
    return (
        len(steps) == len(_QWEN_STEPS)
        and all(wanted.items() <= step.items() for wanted, step in zip(_QWEN_STEPS, steps, strict=True))
        and not any(
            token.lstrip or token.rstrip or token.single_word or "\n" in token.content
            for token in tokenizer.get_added_tokens_decoder().values()
        )
    )
