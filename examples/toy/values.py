"""Makes up the names, addresses and numbers in tickets, and assigns templates and names to splits."""

import tomllib
import zlib
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Literal

Split = Literal["train", "validation", "test"]

TEMPLATES = tomllib.loads(Path(__file__).with_name("templates.toml").read_text("utf-8"))

_SPLITS: tuple[Split, ...] = ("train", "train", "train", "validation", "train", "train", "test")
_NAMES = {kind: names.split() for kind, names in TEMPLATES["names"].items()}
_ONSETS = ("", "", "", *"bcdfghjklmnprstvwyzdklmnrst", "br", "ch", "cl", "fr", "gr", "ph", "sh", "st", "th")
_VOWELS = (*"aaaeeeiiioouy", "ai", "ea", "ee", "ia", "ou")
_CODAS = ("", "", "", "", "", "", "", "", *"dlmnnrst", "ck", "ll", "nd", "ng", "rt", "son")
_MAILBOXES = ("{0}", "{0}.{1}", "{0}.{1}", "{0}{1}", "{0}_{1}", "{0}{2}", "{0[0]}{1}", "{0[0]}.{1}")
_HOSTS = ("example", "example", "gmail", "outlook", "yahoo", "mail", "company")
_DOMAINS = ("com", "com", "com", "org", "net", "io", "de", "co.uk")
_PHONES = (
    *("###-###-####", "###-####", "### ### ####", "###.###.####", "0##########", "0#### ######"),
    *("+#-###-###-####", "+# ### ### ####", "+## ## #### ####", "+###########", "0## #### ####"),
    *("555-####", "555-###-####", "###-555-####", "##########", "(###) ###-####", "+# (###) ###-####"),
)


def split_at(position: int) -> Split:
    """Assign five positions in seven to training, one to validation and one to the test."""
    return _SPLITS[position % len(_SPLITS)]


def split_of_name(name: str) -> Split:
    return split_at(zlib.crc32(name.lower().encode()))


def made_up_word(rng: Random) -> str:
    syllables = rng.choice((1, 2, 2, 2, 3))
    word = "".join(rng.choice(part) for _ in range(syllables) for part in (_ONSETS, _VOWELS, _CODAS))
    return word if len(word) > 2 else made_up_word(rng)


def _name(rng: Random, split: Split, kind: str) -> str:
    listed = rng.random() < 0.3
    while True:
        name: str = rng.choice(_NAMES[kind]) if listed else made_up_word(rng).title()
        if split_of_name(name) == split:
            return name


def _person(rng: Random, split: Split) -> str:
    kinds = ("given", "family") if rng.random() < 0.65 else ("given",)
    return " ".join(_name(rng, split, kind) for kind in kinds)


def _email_address(rng: Random, split: Split) -> str:
    given, family = _name(rng, split, "given"), _name(rng, split, "family")
    mailbox = rng.choice(_MAILBOXES).format(given, family, rng.randrange(100))
    host = rng.choice(_HOSTS) if rng.random() < 0.7 else made_up_word(rng)
    address = f"{mailbox}@{host}.{rng.choice(_DOMAINS)}".lower()
    return address.encode("ascii", "ignore").decode().replace("'", "")


def _digits(*patterns: str) -> Callable[[Random, Split], str]:
    """Make a generator that fills each # of one of the patterns with a digit. N is a digit above 0."""

    def generate(rng: Random, split: Split) -> str:
        digits = {"#": "0123456789", "N": "123456789"}
        return "".join(rng.choice(digits.get(mark, mark)) for mark in rng.choice(patterns))

    return generate


VALUES: dict[str, Callable[[Random, Split], str]] = {
    "PERSON": _person,
    "EMAIL_ADDRESS": _email_address,
    "PHONE_NUMBER": _digits(*_PHONES),
    "order": _digits("N###", "N####", "N#####", "A-####", "ORD-#####"),
    "amount": _digits("$N#", "$N#.##", "$N##", "N# euros", "N# dollars", "£N#", "€N#.##", "N#.##"),
    "count": _digits("N", "N", "1#"),
    "date": _digits("N/1#", "202#-0N-1#"),
    "word": lambda rng, split: made_up_word(rng),
}
