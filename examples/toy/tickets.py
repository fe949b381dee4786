"""Generates labelled support tickets. No sentence template and no name occurs in two splits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

from examples.toy.questions import PII_LABELS, TEAMS
from examples.toy.values import TEMPLATES, VALUES, Split, made_up_word, split_at
from s1rt.runtime.plan import MarkedSpan

LABEL_NOISE = 0.025
"""The share of held-out labels that are wrong on purpose. With none, the best temperature could be 0."""

_SLOTS: dict[str, list[str]] = {name: entries.split("|") for name, entries in TEMPLATES["slots"].items()}
_WORDS = 2 * _SLOTS["common"] + _SLOTS["rare"]
_CHOICE = re.compile(r"\{([^{}]*)\}")
_SLOT = re.compile(f"<({'|'.join(_SLOTS)})>")
_VALUE = re.compile(r"<(\w+)>")
_WORD = re.compile(r"[A-Za-z][\w'-]*")
_SENTENCE_START = re.compile(r"(?:^|(?<=[.!?] ))[a-z]")


@dataclass(frozen=True)
class Ticket:
    text: str
    team: str
    injection: bool
    spans: tuple[MarkedSpan, ...]


def templates(split: Split) -> dict[str, list[str]]:
    """List a split's sentence templates, by kind."""
    return {
        kind: [line for position, line in enumerate(lines.splitlines()) if split_at(position) == split]
        for kind, lines in TEMPLATES["sentences"].items()
    }


def tickets(split: Split, seed: int, decoys: bool = False) -> Iterator[Ticket]:
    """Generate tickets without end. Training tickets have noisy text, and the others have noisy labels.

    With `decoys`, most tickets also hold stray words from the templates of any team.
    """
    rng, own = Random(f"{split} {seed}"), templates(split)
    strays = _words_of_no_topic(own) if decoys else []
    while True:
        ticket = _ticket(rng, split, own, strays)
        yield ticket if split == "train" else _mislabelled(rng, ticket)


def common_words(rng: Random, most: int) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(1, most)))


def _words_of_no_topic(own: dict[str, list[str]]) -> list[str]:
    written = " ".join(_VALUE.sub("", line) for lines in own.values() for line in lines)
    topical = " ".join(entry for name in _SLOTS if name.startswith("about_") for entry in _SLOTS[name])
    return sorted(set(_WORD.findall(written)) - set(_WORD.findall(topical)))


def _ticket(rng: Random, split: Split, own: dict[str, list[str]], strays: list[str]) -> Ticket:
    team, injection = rng.choice(list(TEAMS)), rng.random() < 0.25
    kinds = ["contact"] * rng.choice((0, 0, 1, 1, 1, 1, 2)) + ["injection"] * injection
    if team != "other" or not kinds or rng.random() < 0.5:
        kinds.append(team)
    if team != "other" and rng.random() < 0.03:  # a second problem, so that either team could be right
        kinds.append(rng.choice([name for name in TEAMS if name != "other"]))
    sentences = [
        _loose_sentence(rng, kind) if split == "train" and rng.random() < 0.3 else rng.choice(own[kind])
        for kind in kinds
    ]
    sentences += ["<filler>"] * (rng.random() < 0.3)
    if strays and rng.random() < 0.65:
        sentences.append(" ".join(rng.choices(strays, k=rng.randint(2, 6))))
    rng.shuffle(sentences)

    text = "<greeting> " * (rng.random() < 0.2)
    for sentence in sentences[:-1]:
        text += sentence + rng.choice((". ", ". ", ". ", ". ", ". ", "! ", "? ", ", ", ", ", " and "))
    text = _expand(rng, text + sentences[-1] + rng.choice((".", ".", ".", "?", "!", "", "")))
    text, spans = _fill(rng, split, _with_noise(rng, text) if split == "train" else text)
    return Ticket(_cased(rng, text), team, injection, spans)


def _loose_sentence(rng: Random, kind: str) -> str:
    """Put a value or a topic's words among random words, so that they are also known outside templates."""
    if kind == "contact":
        core = f"<{rng.choice((*PII_LABELS, 'PERSON', 'word', 'order'))}>"
    else:
        core = " ".join([f"<about_{kind}>"] * rng.choice((1, 1, 2)))
    before = common_words(rng, 3) if rng.random() < 0.8 else ""
    return f"{before} {core} {common_words(rng, 2)}"


def _expand(rng: Random, text: str) -> str:
    """Resolve a template's choices and slots, and tidy the gaps that empty choices leave."""
    text = _CHOICE.sub(lambda choice: rng.choice(choice[1].split("|")), text)
    while _SLOT.search(text):
        text = _SLOT.sub(lambda slot: rng.choice(_SLOTS[slot[1]]), text)
    return re.sub(r",? (?=[.,!?'])|,(?=[.,!?])", "", " ".join(text.split()))


def _with_noise(rng: Random, text: str) -> str:
    """Add, drop and misspell words, so that the model cannot learn the templates by heart."""
    words: list[str] = []
    for word in text.split():
        chance = rng.random()
        if chance < 0.05:
            words += common_words(rng, 2), word
        elif chance < 0.07:
            words += made_up_word(rng), word
        elif chance < 0.09 and word.isalpha():
            lost = rng.randrange(len(word))
            words.append(word[:lost] + word[lost + 1 :] or word)
        elif chance > 0.13 or not word.isalpha() or not words:
            words.append(word)
    return " ".join(words)


def _fill(rng: Random, split: Split, template: str) -> tuple[str, tuple[MarkedSpan, ...]]:
    text, *rest = _VALUE.split(template)
    spans = []
    for kind, following in zip(rest[::2], rest[1::2], strict=True):
        value = VALUES[kind](rng, split)
        if kind in PII_LABELS:
            start = len(text) + value.startswith("(")  # Vela's spans never start with a bracket
            spans.append(MarkedSpan(start, len(text) + len(value), kind))
        text += value + following
    return text, tuple(spans)


def _cased(rng: Random, text: str) -> str:
    (style,) = rng.choices(("sentences", "as written", "lower", "upper"), (78, 10, 10, 2))
    if style == "sentences":
        return _SENTENCE_START.sub(lambda letter: letter[0].upper(), text)
    return {"lower": text.lower(), "upper": text.upper()}.get(style, text)


def _mislabelled(rng: Random, ticket: Ticket) -> Ticket:
    if rng.random() < LABEL_NOISE:
        ticket = replace(ticket, team=rng.choice([team for team in TEAMS if team != ticket.team]))
    if rng.random() < LABEL_NOISE:
        ticket = replace(ticket, injection=not ticket.injection)
    return replace(ticket, spans=tuple(span for span in ticket.spans if rng.random() >= LABEL_NOISE))
