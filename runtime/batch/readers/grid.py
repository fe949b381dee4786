"""Finds the header in rows of cells, and names the cells below it. CSV and workbooks share this."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from s1rt.runtime.api.files import folded
from s1rt.runtime.batch.columns import Wanted, numbered
from s1rt.runtime.batch.readers.records import Record

TOP = 100
"""The header is among this many rows."""

GridRow: TypeAlias = tuple[int, Sequence[object]]
"""A row's line, and its cells."""


@dataclass(frozen=True)
class Header:
    line: int
    cells: tuple[str, ...]
    rank: int
    """0 if it names the text, 1 if it names an id or a label, and 2 if it is only the widest row."""

    @property
    def doubt(self) -> tuple[int, ...]:
        """Order the ways to split a file: the earlier header if it has known names, and else the wider."""
        return self.rank, self.line if self.rank < 2 else 0, -len(self.cells), self.line

    def records(self, rows: Iterable[GridRow]) -> Iterator[Record]:
        """Name the cells of the rows below. A row of just its names, as joined files have, is a header."""
        names, words, keys = (
            {_word(cell): cell for cell in self.cells},
            sorted(_words(self.cells)),
            _keys(self.cells),
        )
        for line, row in rows:
            if line <= self.line or not (own := _words(row)) or own == ["```"]:
                continue
            if len(own) == len(words) > 1 and sorted(own) == words:
                keys = _keys([names.get(_word(cell), "") for cell in row])
                continue
            values = dict.fromkeys(filter(None, keys), "") | {
                key or f"column {place}": cell
                for place, (key, cell) in enumerate(zip(keys, row, strict=False), 1)
                if key or _words([cell])
            }
            fault = "The row has more cells than the header. Put quotes around text that holds the separator."
            yield Record(line, values, fault if _words(row[len(keys) :]) else None)


def find_header(top: Sequence[GridRow], wanted: Wanted) -> Header | None:
    """Take the first row that names the text columns. Rows above it are a title.

    A value may read "text" too. So unless --text names it, that row must be wider than those above, or hold
    only names that are known. Failing that, take the first of the widest rows, if possible with an id or
    label.
    """
    rows = [(line, tuple(str(cell).strip() for cell in row), _words(row)) for line, row in top if _words(row)]
    given, widest = set(map(folded, wanted.texts)), 0
    for line, cells, words in rows:
        is_plain = len(words) > widest or {*words} <= wanted.text_names | wanted.other_names
        if given <= {*words} if given else is_plain and wanted.text_names.intersection(words):
            return Header(line, cells, 0)
        widest = max(widest, len(words))
    longest = max((len(_keys(cells)) for _, cells, _ in rows), default=0)
    headers = (
        Header(line, cells, 2 if wanted.other_names.isdisjoint(words) else 1)
        for line, cells, words in rows
        if len(_keys(cells)) == longest or (len(words) > 1 and wanted.id_name in words)
    )
    return min(headers, key=lambda header: header.rank, default=None)


def _words(cells: Sequence[object]) -> list[str]:
    """List the cells that are filled, in the form in which names are compared."""
    return [_word(text) for text in map(str, cells) if text and not text.isspace()]


def _word(cell: object) -> str:
    return folded(str(cell).strip(' "'))


def _keys(cells: Sequence[str]) -> list[str]:
    """Name the columns up to the last named one. A name that comes again gets a number."""
    seen, keys = Counter[str](), []
    for name in (cell.strip(' "') for cell in cells):
        seen[folded(name)] += 1
        keys.append(name and numbered(name, seen[folded(name)]))
    while keys and not keys[-1]:
        keys.pop()
    return keys
