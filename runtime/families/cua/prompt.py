"""The prompt that Cua-S1 was trained on. Its wording belongs to the model's publisher."""

import re
import string
from collections.abc import Sequence
from dataclasses import replace

from s1rt.runtime.families.cua.request import Question, Request
from s1rt.runtime.families.cua.tokens import template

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


def escaped(request: Request) -> Request:
    """Indent the lines of users' text that read as the prompt's own. Labels have no line breaks."""
    state = _MARKER.sub(" ", request.state) if isinstance(request.state, str) else request.state
    return Request(
        state, tuple(replace(each, goal=_MARKER.sub(" ", each.goal)) for each in request.questions)
    )


def shared_parts(state: str | None) -> tuple[Sequence[str], str]:
    """Return what comes before and after the goal, for a text state or, with None, for a screenshot."""
    if state is None:
        marked = template(f"{_OPENING}<|vision_start|>{IMAGE_PAD}<|vision_end|>")
        return marked, f"{_TASK}The current screenshot is attached.\n\n"
    return template(_OPENING), f"{_TASK}Accessibility tree:\n{state}\n\n"


def prompt_parts(shared: tuple[Sequence[str], str], question: Question) -> tuple[str, ...]:
    """Write one question's prompt, in parts that meet at a control token, or where a letter starts a line."""
    opening, screen = shared
    goal = f"Goal: {question.goal}\n\n" if question.goal else ""
    options = "".join(
        f'{letter}. Decision "{label}" -> select\n'
        for letter, label in zip(LETTERS, question.labels, strict=False)
    )
    return *opening, goal, screen, f"Options:\n{options}\n", *template(_CLOSING)
