"""Numbers and users' text, as every format shows them."""

import re

_QUOTED_COMMAND = re.compile(r"(?<![^ ])`((?:s1rt |--)[a-z0-9 -]*[a-z0-9])`(?!`)")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def number(value: float) -> str:
    """Three significant digits."""
    if value == 0 or 0.01 <= value < 999:
        return f"{value:.3g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{digits}e{int(exponent)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def split_commands(sentence: str) -> list[str]:
    """Prose and, at the odd indices, the commands and options of ours that it has in backticks."""
    return _QUOTED_COMMAND.split(sentence)


def printable(text: str) -> str:
    """Spell out the characters that XML forbids, that do not show, or that reorder their neighbours."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return "{} min {} s".format(*divmod(round(seconds), 60))
