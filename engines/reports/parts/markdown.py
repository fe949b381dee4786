"""Builds Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from s1rt.engines.reports.parts.files import SIGNATURE
from s1rt.engines.reports.parts.text import printable, split_commands

# GitHub drops a summary of more than 1 MiB.
_MOST_ITEMS, _MOST_CHARACTERS = 10, 500

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#]|:(?=\S)|(?<=www)\.|^[-+]|(?<=\d)[.)](?= |$)", re.IGNORECASE)


def summary(blocks: Iterable[str]) -> str:
    """Sign and join the blocks that are not empty."""
    return "\n\n".join([f"<!-- {SIGNATURE} -->", *filter(None, blocks)]) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def section(title: str, items: Sequence[str]) -> str:
    lines = [f"- {item}" for item in items[:_MOST_ITEMS]]
    if len(items) > _MOST_ITEMS:
        lines.append(f"- and {len(items) - _MOST_ITEMS:,} more, in report.html")
    return "\n".join([f"### {title}", "", *lines]) if items else ""


def code(text: str) -> str:
    """Text from a request. Outside tables, nothing in a code span is markup."""
    line = _one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " if "`" in line else ""
    return f"{fence}{padding}{line}{padding}{fence}" if line else ""


def prose(text: str) -> str:
    """Our own sentences, which may name a path or a question."""
    parts = split_commands(_one_line(text))
    return "".join(f"`{part}`" if index % 2 else _escaped(part) for index, part in enumerate(parts))


def _escaped(text: str) -> str:
    # No backslash keeps GitHub from linking an address or a user's name, but a comment inside it does.
    return _MARKUP.sub(r"\\\g<0>", text).replace("@", "@<!---->")


def _one_line(text: str) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= _MOST_CHARACTERS else line[:_MOST_CHARACTERS] + "…"
