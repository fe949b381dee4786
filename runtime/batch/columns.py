"""Chooses the columns of a table that hold the text, by one rule, and finds a row's cells."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from s1rt.runtime.api.files import EXPECTED, ID, folded
from s1rt.runtime.bundle.migrations import guessed_text_columns
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json

ANY_LABEL = ("label", "labels", "entities")
"""The columns that hold the labels of a sole question, as labelling tools name them."""
_INDEX = "column 1"
"""A first column with no name, in which data frames write their index."""


@dataclass(frozen=True)
class Columns:
    """Journals hold the `repr` of this."""

    id: str
    """The name of the id column, which the input need not have."""
    texts: tuple[str, ...]
    """Spelt as the model sees them."""
    keyed: bool
    """The state is an object by column, rather than the one column's value."""


@dataclass(frozen=True)
class Wanted:
    """The names that the user has given to columns."""

    texts: Sequence[str] = ()
    id: str | None = None
    over: Sequence[str] = ()
    """What the questions ask about. These may also name parts of a state, and no column."""
    labels: Collection[str] = ()
    legacy: bool = False
    """Whether to read as a run did that is being resumed, and that began before the rule."""

    @cached_property
    def id_name(self) -> str:
        return folded(self.id or ID)

    @cached_property
    def text_names(self) -> set[str]:
        return {"text", *map(folded, self.over)}

    @cached_property
    def other_names(self) -> set[str]:
        return {self.id_name, EXPECTED, *ANY_LABEL, *map(folded, self.labels)} - self.text_names

    def choose(self, names: Sequence[str]) -> Columns:
        """Take the columns of --text, or else `text` and those of `over`, or else the only other column."""
        require_columns(names, [*self.texts, *filter(None, [self.id])])
        if len(with_repeats(names, [self.id_name])) > 1:
            raise S1rtError(f"The input has more than one column named {self.id_name!r}. Rename the others.")
        spelt = {folded(name): name for name in self.over}
        others = [name for name in names if folded(name) not in {*self.other_names, _INDEX}]
        texts = self.texts or [name for name in map(folded, names) if name in self.text_names]
        if self.legacy and not self.texts:
            texts = guessed_text_columns([*map(folded, names)], self.id_name, spelt)
        # The first line of a lone column that has several words may be a row, and no header.
        elif not texts and len(others) == 1 and (len(names) > 1 or len(others[0].split()) == 1):
            texts = [folded(others[0])]
        if not texts:
            example = shlex.quote(others[-1][:60]) if others else "COLUMN"
            raise S1rtError(
                f"Cannot tell which column holds the text. The columns: {listed(names) or 'none'}. "
                f"Name it, as in --text {example}, and repeat the flag for several. "
                "If those are values, add a header such as id,text."
            )
        texts = with_repeats(names, self.texts or [spelt.get(name, name) for name in texts])
        return Columns(self.id or ID, tuple(texts), len(texts) > 1 or texts[0] in ("image", *self.over))


def numbered(name: str, count: int) -> str:
    """Name the column that is the `count`-th of its name."""
    return name if count == 1 else f"{name} ({count})"


def with_repeats(names: Sequence[str], wanted: Iterable[str]) -> list[str]:
    """List the wanted columns, each followed by any further ones of its name."""
    found: dict[str, str] = {}
    for name in wanted:
        repeat = re.compile(rf"{re.escape(folded(name))} \(\d+\)")
        for each in (name, *(other for other in names if repeat.fullmatch(folded(other)))):
            found.setdefault(folded(each), each)
    return list(found.values())


def cell_of(values: Json, name: str) -> object:
    """Look a column up, in any case. A name such as `ticket.description` may lead into an object."""
    if name in values:
        return values[name]
    cells, name = {folded(key): value for key, value in values.items()}, folded(name)
    outer, _, inner = name.partition(".")
    within = cells.get(outer)
    return cell_of(within, inner) if name not in cells and isinstance(within, dict) else cells.get(name)


def require_columns(names: Sequence[str], wanted: Iterable[str]) -> None:
    for name in wanted:
        if folded(name) not in map(folded, names):
            raise S1rtError(f"The input has no column {name!r}. Its columns: {listed(names)}.")


def listed(names: Iterable[str]) -> str:
    text = ", ".join(repr(name.strip()[:60]) for name in names)
    return text if len(text) <= 1000 else f"{text[:1000]}..."
