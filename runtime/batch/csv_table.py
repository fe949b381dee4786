"""Reads CSV as spreadsheets save it: finds the header under any title, and the delimiter from the header."""

import contextlib
import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice, product

from s1rt.runtime.api.files import ID, folded
from s1rt.runtime.api.json_checks import is_unicode
from s1rt.runtime.batch.columns import USUAL_NAMES, listed
from s1rt.runtime.batch.records import SAMPLE, Record
from s1rt.runtime.batch.text_file import MAX_LINE, Line, TextFile
from s1rt.runtime.errors import S1rtError

_NO_DELIMITER = "\x1f"
"""For a single column, where a spreadsheet leaves other locales' delimiters unquoted."""
_DELIMITERS = f"{_NO_DELIMITER},;\t|"
_DECLARATION = re.compile(r'"?sep=([^"\n])', re.IGNORECASE)
_MAX_HEADER = 2**17
_REPORTED = 5
_FENCE = "```"
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class Header:
    line: int
    last_line: int
    delimiter: str
    cells: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(cell for cell in self.cells if cell.strip())

    @property
    def words(self) -> set[str]:
        """The names, in the form in which they are compared."""
        return set(map(_word, self.names))

    @property
    def spaced(self) -> bool:
        """A space follows each delimiter, so it is no part of the cells."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


@dataclass(frozen=True)
class CsvTable:
    file: TextFile
    header: Header
    names: tuple[str, ...]

    @classmethod
    def open(cls, file: TextFile, named: Sequence[str]) -> "CsvTable":
        """Find the header, which has the columns in `named`, and refuse a file with a faulty quote."""
        header = _find_header(file, {folded(name) for name in named})
        table = cls(file, header, tuple(name.strip(' "') for name in header.names))
        if header.line > 1:
            _log.info("The header is on line %d; the lines above it are not read.", header.line)
        table._report_guesses()
        return table

    def records(self) -> Iterator[Record]:
        places = self._places(self.header.cells)
        width = _width(self.header.cells)
        fenced = next(_filled(self.file.lines())).text.startswith(_FENCE)  # as copied from Markdown
        for cells, lines in self._rows():
            if not any(map(str.strip, cells)) or (fenced and cells == [_FENCE]):
                continue
            if self._is_header(cells):  # joined files repeat their header, perhaps in another order
                places, width = self._places(cells), _width(cells)
                continue
            fault = None
            if not all(map(is_unicode, cells)):
                fault = self.file.undecodable
            elif _width(cells) > width:
                fault = (
                    "The row has more cells than the header has names. "
                    f"Put quotes around text that holds {self.header.delimiter!r}."
                )
            values = {name: cells[place] if place < len(cells) else "" for name, place in places.items()}
            yield Record(lines[0].number, values, fault)

    def _report_guesses(self) -> None:
        """Read every row, and name the first few that may not be read as their author meant."""
        joined: list[str] = []
        headers: list[str] = []
        places = self._places(self.header.cells)
        for cells, lines in self._rows():
            if len(joined) < _REPORTED and self._looks_like_rows(lines):
                joined.append(f"{lines[0].number} (to line {lines[-1].number})")
            if len(headers) < _REPORTED and self._is_header(cells) and self._places(cells) != places:
                headers.append(str(lines[0].number))
        if joined:
            _log.warning(
                "Check for a stray quote on line %s: lines that look like rows are read as one cell. "
                'If they are rows, put each text in quotes, and write a quote inside it as "".',
                ", ".join(joined),
            )
        if headers:
            _log.info(
                "Another header on line %s gives the order of the columns below it.", ", ".join(headers)
            )

    @cached_property
    def _words(self) -> set[str]:
        return self.header.words

    def _places(self, header: Sequence[str]) -> dict[str, int]:
        """Find the table's columns in a header, which may lack some."""
        places = {_word(cell): place for place, cell in enumerate(header)}
        return {name: places[_word(name)] for name in self.names if _word(name) in places}

    def _is_header(self, cells: Sequence[str]) -> bool:
        """Tell whether a row names the table's columns: all of them, only them, or the id and another."""
        if sum(map(len, cells)) >= _MAX_HEADER:
            return False
        words, names = {_word(cell) for cell in cells if cell.strip()}, self._words
        if len(shared := words & names) < 2:
            return False
        return shared in (words, names) or (
            ID in shared and not any(map(str.isdigit, "".join(words - names)))
        )

    def _rows(self) -> Iterator[tuple[list[str], list[Line]]]:
        """Yield the cells of each row below the header, and the lines that they came from."""
        lines: list[Line] = []

        def feed() -> Iterator[str]:
            for line in dropwhile(lambda line: line.number <= self.header.last_line, self.file.lines()):
                if line.too_long:
                    raise S1rtError(
                        f"Line {line.number} of {self.file.path} has more than {MAX_LINE:,} characters. "
                        "Shorten or remove it."
                    )
                lines.append(line)
                yield line.text

        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        try:
            for cells in csv.reader(
                feed(), delimiter=self.header.delimiter, skipinitialspace=self.header.spaced, strict=True
            ):
                yield cells, lines
                lines = []
        except csv.Error as error:
            raise S1rtError(
                f"In {self.file.path}, a quote in the row on line {lines[0].number} is not closed at the end "
                'of its cell. Put the whole cell in quotes, and write a quote inside it as "".'
            ) from error

    def _looks_like_rows(self, lines: list[Line]) -> bool:
        """Tell whether a row's lines each look like a row. Two stray quotes join rows in that way."""
        delimiters = len(self.header.cells) - 1
        full = (line.text.count(self.header.delimiter) >= delimiters for line in lines if line.text.strip())
        return len(lines) > 1 and all(full)


def _word(name: str) -> str:
    return folded(name.strip(' "'))


def _width(cells: Sequence[str]) -> int:
    """Count a row's cells up to its last filled one."""
    return max(place for place, cell in enumerate(cells, 1) if cell.strip())


def _find_header(file: TextFile, named: set[str]) -> Header:
    top = list(islice(_filled(file.lines()), SAMPLE))
    declared = _DECLARATION.match(top[0].text) if top else None
    candidates = list(_splits(top[1:], declared[1]) if declared else _splits(top, _DELIMITERS))
    if candidates and (header := _likeliest(candidates, named)):
        return header
    first = max(candidates, key=lambda each: (-each.line, len(each.names))).names if candidates else ()
    if named:
        raise S1rtError(f"{file.path} has no column {listed(sorted(named))}. It starts with {listed(first)}.")
    raise S1rtError(
        f"Cannot tell which column of {file.path} holds the text. "
        f"It starts with {listed(first) or 'no row'}. "
        "Name the column with --text, or add a header such as id,text."
    )


def _likeliest(candidates: Sequence[Header], named: set[str]) -> Header | None:
    """Pick the first line with the most expected column names, unless they may be a row's values."""

    def expected(candidate: Header) -> tuple[int, int]:
        return len(candidate.words & named), len(candidate.words & USUAL_NAMES)

    best = max(candidates, key=lambda each: (expected(each), -each.line, len(each.cells)))
    given, usual = expected(best)
    if usual > 1 and (ID in best.words or best.words <= USUAL_NAMES):
        return best
    # Words such as "user" and "question" are values too. A line above that is as wide may be their header.
    above = [
        other
        for other in candidates
        if other.line < best.line
        and other.delimiter == best.delimiter
        and len(other.names) >= max(2, len(best.names))
    ]
    for other in above:
        if expected(other)[0] == given and (given or other.words & {ID, "text"}):
            return other
    return best if given or (usual and not above) else None


def _filled(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if line.text.strip(f"{_DELIMITERS} \n") and len(line.text) < _MAX_HEADER)


def _splits(lines: Sequence[Line], delimiters: str) -> Iterator[Header]:
    """Yield each way to read a row that starts on one of the lines. A header's cells may be wrapped."""
    for start, delimiter in product(range(len(lines)), delimiters):
        reader = csv.reader((line.text for line in lines[start:]), delimiter=delimiter, strict=True)
        with contextlib.suppress(csv.Error):
            cells = tuple(next(reader))
            yield Header(lines[start].number, lines[start + reader.line_num - 1].number, delimiter, cells)
