"""Reads JSON Lines."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from s1rt.runtime.api.files import EXPECTED, folded, parse_file_json
from s1rt.runtime.api.json_checks import is_unicode, json_fault
from s1rt.runtime.batch.columns import USUAL_NAMES
from s1rt.runtime.batch.records import SAMPLE, Record
from s1rt.runtime.batch.text_file import MAX_LINE, Line, TextFile
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json

_SPEAKER = frozenset(("role", "from", "speaker"))


@dataclass(frozen=True)
class JsonLines:
    file: TextFile
    names: tuple[str, ...]

    @classmethod
    def open(cls, file: TextFile, id: str) -> "JsonLines":
        """Find the columns, and refuse JSON that holds its rows in another way than one to a line."""
        first, *more = islice((line.text.strip() for line in file.lines() if line.text.strip()), 2)
        if first in ("{", "[") or re.match(r"\[\s*{", first) or (first.startswith("[") and not more):
            raise S1rtError(
                f"{file.path} is a JSON array or indented JSON, not JSON Lines. Put one object on each line, "
                "as `jq -c '.[]'` does for an array and `jq -c .` for objects."
            )
        names: dict[str, object] = {}
        for record in islice(cls(file, ()).records(), SAMPLE):
            names |= dict.fromkeys(record.values)
            if not more and not record.fault and _is_whole_table(record.values, id):
                raise S1rtError(
                    f"{file.path} holds a whole table on one line. Put one row on each line, as "
                    "`jq -c '.KEY[]'` does, or pandas with to_json(orient='records', lines=True). "
                    "If it is a single row, give it an id."
                )
        return cls(file, tuple(names))

    def records(self) -> Iterator[Record]:
        return (self._record(line) for line in self.file.lines() if line.too_long or line.text.strip())

    def _record(self, line: Line) -> Record:
        if line.too_long:
            return Record(line.number, fault=f"The line has more than {MAX_LINE:,} characters.")
        fault = None if is_unicode(line.text) else self.file.undecodable
        source = line.text.strip()
        try:
            value = parse_file_json(source, "The line")
        except S1rtError as error:
            return Record(line.number, fault=fault or str(error))
        if not isinstance(value, dict):
            return Record(line.number, fault="The line is not a JSON object.")
        if not fault and (found := json_fault(value)):
            fault = f"The line is not a valid request: {found.message}."
        return Record(line.number, value, fault, source)


def _is_whole_table(line: Json, id: str) -> bool:
    """Tell a table in one object, by rows or by columns, from one row whose cells are lists or objects."""
    cells = {folded(name): value for name, value in line.items() if folded(name) != EXPECTED}
    if "questions" in cells or any(
        isinstance(cells.get(name), str | int | float) for name in ("text", "state")
    ):
        return False
    if (key := cells.get(folded(id))) is not None:
        return _is_column(key) and sum(map(_is_column, cells.values())) > 1
    if cells.keys() == {"state"}:
        return False
    if cells and all(map(_is_column, cells.values())):
        return True
    unusual = [cell for name, cell in cells.items() if name not in USUAL_NAMES]
    by_index = [unusual] if len(unusual) == len(cells) > 1 else []
    # Beside a string, which may be this row's text, only rows with usual columns show a table.
    beside_text = any(isinstance(cell, str) for cell in cells.values())
    return any(
        not beside_text or (isinstance(row, dict) and not USUAL_NAMES.isdisjoint(map(folded, row)))
        for row in _first_rows([*unusual, *by_index])
    )


def _is_column(value: object) -> bool:
    """Tell whether this is a list of plain values, or an object of them by row number, as pandas writes."""
    if isinstance(value, dict) and all(map(str.isdecimal, value)):
        value = list(value.values())
    return (
        isinstance(value, list) and bool(value) and not any(isinstance(cell, dict | list) for cell in value)
    )


def _first_rows(values: Iterable[object]) -> Iterator[object]:
    """Yield the first row of each list of rows, however it is wrapped. A conversation is not one."""
    for value in values:
        if isinstance(value, dict):
            yield from _first_rows(value.values())
        elif isinstance(value, list) and all(map(_is_row, value)):
            yield from value[:1]


def _is_row(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and _SPEAKER.isdisjoint(value))
