"""What a classifier takes of a request, and the texts that it finds in the state."""

from collections.abc import Iterator
from typing import cast

from s1rt.runtime.api.json_checks import quoted
from s1rt.runtime.api.messages import is_conversation, named_texts
from s1rt.runtime.api.refusals import Location, invalid, too_long
from s1rt.runtime.api.request import MAX_OPTIONS, Dialect, ParsedQuestion, is_blank, text_of
from s1rt.runtime.api.types import Question, is_text
from s1rt.runtime.families.classifier.config import LABELS, ClassifierConfig
from s1rt.runtime.families.encoders import MAX_CHARACTERS, keys_read
from s1rt.runtime.files.text import Json

MAX_NAME = 256
"""Characters in a question's id or the name of a text, which a response repeats."""
HYPOTHESIS = "This text is about {}."


def dialect_of(config: ClassifierConfig) -> Dialect:
    """An NLI model answers any question about options. A model with fixed labels answers only its presets."""
    if config.task == "nli":
        read = ("over", "instructions", "criteria")
        options = (*read, "x_hypothesis")
        return Dialect(
            {
                "noul": (*read, "x_window_tokens", "threshold"),
                "choice": options,
                "score": options,
                "set": (*options, "threshold"),
            },
            normalise=_normalised,
        )
    own: Question = {"type": "choice" if config.task == "single_label" else "set"}
    presets = {LABELS: own} | {label: Question(type="noul") for label in config.labels if label != LABELS}
    return Dialect(
        {
            "noul": ("over", "x_window_tokens", "threshold"),
            "choice": ("over",),
            "set": ("over", "threshold"),
            "span": ("over", "threshold", "criteria", "x_window_tokens", "x_split_words"),
        },
        {LABELS: {"type": "span"}} if config.task == "tokens" else presets,
        presets_only=True,
        normalise=_normalised,
    )


def _normalised(question: Json, location: Location) -> Json:
    """Leave out null fields, and read a list of names as options with no descriptions."""
    if is_blank(id := str(location[-1])) or len(id) > MAX_NAME:
        raise invalid(location, f"a question's id must have 1 to {MAX_NAME} characters")
    question = {key: value for key, value in question.items() if value is not None}
    names = question.get("criteria")
    if question.get("type") == "score" or not isinstance(names, list | tuple):
        return question
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise invalid((*location, "criteria"), "a list of options must hold distinct names")
    return question | {"criteria": dict.fromkeys(names)}


def texts_of(state: object, question: ParsedQuestion) -> dict[str, str]:
    """Return the texts that a question reads, by name: a string has the name "", and a value of JSON its
    path."""
    texts, size = {}, 0
    for name, text in _leaves(keys_read(state, question), (), for_spans=question.kind == "span"):
        if name in texts:
            raise invalid(("state",), f"two values have the path {quoted(name)}; rename one's key")
        texts[name], size = text, size + len(name) + len(text)
        if size > MAX_CHARACTERS:
            raise too_long(("state",), f"The state has over {MAX_CHARACTERS:,} characters. Send it in parts.")
    return texts


def joined_text(state: object, question: ParsedQuestion) -> str:
    """Join the texts that a question reads, a line each.

    Their names are read too, unless the caller chose them.
    """
    texts = texts_of(state, question)
    if "over" in question.fields or is_text(state) or isinstance(state, str):
        return "\n".join(texts.values())
    return "\n".join(f"{name}: {text}" for name, text in texts.items())


def _leaves(value: object, path: tuple[str, ...], for_spans: bool) -> Iterator[tuple[str, str]]:
    if len(name := ".".join(path)) > MAX_NAME:
        raise invalid(("state",), f"the path of a value may have {MAX_NAME} characters; shorten its keys")
    if (
        for_spans
        and is_conversation(value)
        and (texts := named_texts(cast(list[Json], value), ("state", *path)))
    ):
        for name, text in texts.items():
            yield from _leaves(text, (*path, name), for_spans)
    elif isinstance(value, dict | list | tuple) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, text_of(key)), for_spans)
    else:
        yield name, text_of(value)


def hypotheses_of(question: ParsedQuestion) -> dict[str, str]:
    """Write what an NLI model is to hold against the text, for each option by its name."""
    template = question.fields.get("x_hypothesis")
    if template is not None and template.count("{}") != 1:
        raise question.invalid("x_hypothesis", "the template must hold {} once, for the option")
    if question.kind == "noul":
        _, true = question.outcomes()
        if not (statement := _described(question.fields.get("instructions")) or _described(true)):
            raise question.invalid("instructions", "give the statement that may be true of the text")
        return {"yes": statement}
    if question.kind == "score":
        levels = list(map(_described, question.levels(MAX_OPTIONS)))
        if len(set(filter(None, levels))) < len(levels):
            raise question.invalid("criteria", "give each level a text of its own")
        return {level: (template or "{}").replace("{}", level) for level in levels}
    options = question.options(fewest=1 if question.kind == "set" else 2)
    if any(map(is_blank, options)):
        raise question.invalid("criteria", "an option's name must not be blank")
    return {
        name: _described(text) or (template or HYPOTHESIS).replace("{}", name)
        for name, text in options.items()
    }


def _described(content: object) -> str:
    """Return some content as text, which is empty if it says nothing."""
    return "" if content is None or is_blank(content) else text_of(content)
