"""The prompt that Cua-S1 was trained on. Its wording belongs to the model's publisher."""

import string

from s1rt.runtime.families.cua.request import Question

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
_CLOSING = "\nAnswer with a single letter.<|im_end|>\n<|im_start|>assistant\n<think>\n"


def shared_parts(state: str | None) -> tuple[str, str]:
    """Return the text before and after the goal, for a text state or, with None, for a screenshot."""
    if state is None:
        marked = f"{_OPENING}<|vision_start|>{IMAGE_PAD}<|vision_end|>"
        return marked, f"{_TASK}The current screenshot is attached.\n\n"
    return _OPENING, f"{_TASK}Accessibility tree:\n{state}\n\n"


def prompt_parts(shared: tuple[str, str], question: Question) -> tuple[str, ...]:
    """Write one question's prompt, in parts that meet where a letter follows a line feed or added token."""
    opening, screen = shared
    goal = f"Goal: {question.goal}\n\n" if question.goal else ""
    options = "".join(
        f'{letter}. Decision "{label}" -> select\n'
        for letter, label in zip(LETTERS, question.labels, strict=False)
    )
    return opening, goal, screen, f"Options:\n{options}{_CLOSING}"
