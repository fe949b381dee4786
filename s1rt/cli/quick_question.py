"""Makes a request of the options of `ask --text`, and shows its response to a person."""

import re
from collections.abc import Iterator, Mapping, Sequence

from s1rt.runtime.api.types import Response, as_text
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json

_OWN = "answer"
_UNPRINTABLE = re.compile(
    r"\r(?!\n)|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""What a terminal would act on: control characters, and those that reorder a line."""


def question_of(
    instructions: str | None, entries: Mapping[str, Sequence[str] | None], window: int | None
) -> Json | None:
    """Build the question that the options ask, if any. `entries` holds the values of each kind's option."""
    given = {kind: values for kind, values in entries.items() if values}
    if len(given) > 1:
        raise S1rtError(f"Ask one question at a time: give only one of --{' and --'.join(given)}.")
    if window is not None and (given or instructions is None):
        raise S1rtError("--window is for a yes/no question: give --question, with no options or labels.")
    for kind, values in given.items():
        described = _described(kind, values)
        levels = [f"{name}: {text}" if text else name for name, text in described.items()]
        return {
            "type": kind,
            "instructions": instructions,
            "criteria": levels if kind == "score" else described,
        }
    if instructions is None:
        return None
    return {"type": "noul", "instructions": instructions, **in_windows(window)}


def in_windows(tokens: int | None) -> Json:
    """Give the keys that put a yes/no question to windows of so many tokens, if a number is given."""
    return {} if tokens is None else {"overflow": "window", "x_window_tokens": tokens}


def _described(kind: str, values: Sequence[str]) -> dict[str, str | None]:
    """Read values such as `a,b` and `c=what c means`."""
    entries: dict[str, str | None] = {}
    for value in values:
        names, _, description = value.partition("=")
        *plain, last = (name.strip() for name in names.split(","))
        for name, text in (*((name, "") for name in plain), (last, description.strip())):
            if name in entries:
                raise S1rtError(f"--{kind} has {name!r} twice. Give each name once.")
            if name:
                entries[name] = text or None
    return entries


def text_request(
    text: str, context: str | None, own: Json | None, named: Json, threshold: float | None, *, may_cut: bool
) -> Json:
    """Build a request that reads all of the text, unless `may_cut`. `own` is the options' `question_of`."""
    if own and _OWN in named:
        raise S1rtError(f"A question in --questions is named {_OWN!r}, as yours would be. Rename it.")
    questions = named | ({_OWN: own} if own else {})
    if not questions:
        raise S1rtError(
            "What do you want to know about the text? Give --question for yes or no, or --choice, --score, "
            "--set, --span, --preset, --questions or --redact."
        )
    key = "answer" if any(each.get("preset") == "halu" for each in questions.values()) else "user"
    completed = {}
    for name, question in questions.items():
        finds_spans = question.get("type") == "span" or question.get("preset") in ("pii", "halu")
        completed[name] = {
            "require_full_input": not may_cut and question.get("overflow") != "truncate",
            **question,
        }
        if finds_spans and context is not None:
            completed[name].setdefault("over", key)
        if threshold is not None and (
            finds_spans or question.get("type") == "set" or question.get("preset") == "labels"
        ):
            completed[name]["threshold"] = threshold
    if threshold is not None and not any("threshold" in each for each in completed.values()):
        raise S1rtError("--threshold is for sets and spans, and no question is one. Leave it out.")
    if key == "answer" and context is None:
        raise S1rtError("The halu preset checks the text against a source. Give that with --context.")
    return {
        "state": as_text(text if context is None else {key: text, "context": context}),
        "questions": completed,
    }


def printable(text: str) -> str:
    """Spell out what a terminal would act on. Line ends and tabs stay."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def answer_lines(response: Response, names: Sequence[str]) -> Iterator[str]:
    """Yield a line for each question's answer, and below it one for each option or span."""
    for name in names:
        summary, details = _summary(response, name)
        yield _one_line(summary if list(names) == [_OWN] else f"{name}: {summary}")
        yield from (f"  {_one_line(detail)}" for detail in details)
    if lost := response.get("x_truncated"):
        yield f"The text was cut: up to {max(lost.values()):,} tokens were not read."


def _summary(response: Response, name: str) -> tuple[str, list[str]]:
    if (spans := response.get("spans", {}).get(name)) is not None:
        details = [
            f"{span['probability']:4.0%}  {span['label']}  {span['start']}-{span['end']}  {span['text']}"
            for span in spans
        ]
        return f"{len(spans) or 'no'} span{'' if len(spans) == 1 else 's'}", details
    if selection := response.get("sets", {}).get(name):
        return ", ".join(selection["selected"]) or "none", _ranked(selection["probabilities"])
    answer = response["answers"][name]
    if answer["type"] == "choice":
        return answer["choice"], _ranked(answer["probabilities"])
    if answer["type"] == "score":
        levels, probabilities = answer["legend"], answer["probabilities"]
        likeliest = levels[max(probabilities, key=probabilities.__getitem__)]
        details = [f"{p:4.0%}  {levels[index]}" for index, p in probabilities.items()]
        return f"{likeliest} (score {answer['score']:.2f}, from 0 to {len(levels) - 1})", details
    windows = response.get("x_windows", {}).get(name, 1)
    where = f", the highest of {windows} windows" if windows > 1 else ""
    return f"{'yes' if answer['noul'] > 0.5 else 'no'} ({answer['noul']:.0%} yes{where})", []


def _ranked(probabilities: Mapping[str, float]) -> list[str]:
    return [f"{p:4.0%}  {name}" for name, p in sorted(probabilities.items(), key=lambda item: -item[1])]


def _one_line(text: str) -> str:
    return printable(text.replace("\r", "\\r").replace("\n", "\\n"))
