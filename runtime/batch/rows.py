"""Turns an input file into rows, each a request with its number and id."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from s1rt.runtime.api.files import EXPECTED, ID, folded, request_of, with_model
from s1rt.runtime.api.json_checks import json_fault
from s1rt.runtime.api.types import as_text, is_text, unmarked
from s1rt.runtime.batch.columns import Columns, Wanted, cell_of, listed, require_columns, with_repeats
from s1rt.runtime.batch.readers.binary import Sheet
from s1rt.runtime.batch.readers.delimited import Delimited
from s1rt.runtime.batch.readers.records import Record, Table
from s1rt.runtime.batch.readers.table import open_table
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.files.digests import digest_of, record_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan, Planner

MAX_COLUMNS = 16_384
ALL = "*"
"""As a carried column, it stands for all but the id."""
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class Row:
    number: int
    """From 1, and without the header and empty rows, so that it does not depend on how the file was saved."""
    line: int
    id: str
    """As JSON text."""
    request: Json | str
    """The body, perhaps without its `model`, or why there is none. A table's state is marked `as_text`."""
    expected: object = None
    """The row's `expected` answers, unchecked."""
    cells: Json = field(default_factory=dict)
    """Of the labels and carried columns that the input has, named as `InputRows.open` was given them."""

    @property
    def state(self) -> object:
        """The request's state without its mark as text; empty if the row could not be read."""
        return unmarked(self.request.get("state")) if isinstance(self.request, dict) else ""

    def plan(self, planner: Planner) -> Plan:
        """Check and tokenise the row's request, or raise `RequestError`: 400 if the row could not be read."""
        if isinstance(self.request, str):
            raise RequestError(400, self.request)
        return planner.plan(with_model(self.request, planner.name))


@dataclass(frozen=True)
class InputRows:
    """The rows of an input file, which is read afresh for each iteration, also in another process."""

    path: Path
    table: Table
    names: tuple[str, ...]
    """Of all columns, and of the nested fields that were asked for."""
    columns: Columns
    questions: Json | None
    """None if each row is a whole request."""
    version: tuple[int, int]
    """The file's size and modification time, to notice a change during the run."""
    kept: tuple[str, ...]
    """The columns whose cells go with each row."""
    takes_json: bool
    """Whether the text columns were named, so that a list or an object in them is meant to be read."""

    @classmethod
    def open(
        cls,
        path: Path,
        questions: Json | None = None,
        *,
        texts: Sequence[str] = (),
        id: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        labels: Sequence[str] = (),
        carried: Sequence[str] = (),
        legacy: bool = False,
    ) -> "InputRows":
        """Open a file of requests or, with `questions`, a table.

        The columns in `labels` and `carried` become each row's `cells`, and no part of a whole request.
        Labels need not exist, and are not taken for the text. Carried columns must exist.
        """
        wanted = Wanted(
            texts, id, _fields_asked_about(questions or {}), [*labels, *(questions or ())], legacy
        )
        table = open_table(path.resolve(), wanted, encoding, sheet)
        version, nested = (
            _version(path),
            [name for name in (*texts, id or ID, *labels, *carried) if "." in name],
        )
        names = _names(islice(table.records(), 100 if legacy else None), nested, path)
        if ALL in carried:
            whole = {wanted.id_name, *map(folded, nested)} - set(map(folded, carried))
            carried = [
                *(name for name in names if folded(name) not in whole),
                *(n for n in carried if n != ALL),
            ]
        require_columns(names, carried)
        present = [name for name in labels if folded(name) in map(folded, names)]
        kept = (*with_repeats(names, present), *with_repeats(names, carried))
        if questions is None:
            columns = _request_columns(names, texts, id)
        else:
            _announce(table, columns := wanted.choose(names), names, present)
        takes_json = bool(texts) or legacy or columns.texts == ("state",)
        return cls(
            path.resolve(), table, names, columns, questions, version, (*dict.fromkeys(kept),), takes_json
        )

    def __iter__(self) -> Iterator[Row]:
        for number, record in enumerate(self.table.records(), 1):
            if _version(self.path) != self.version:
                break
            yield self._row(number, record)
        if _version(self.path) != self.version:
            raise S1rtError(f"{self.path} changed during the run. Start again with --overwrite.")

    def digest(self) -> str:
        """Hash the file together with the way in which it is read."""
        return digest_of(record_of(self.path), self.table.spelling, ascii(self.columns))

    def _row(self, number: int, record: Record) -> Row:
        def cell(name: str) -> object:
            value = cell_of(record.values, name)
            return None if isinstance(value, float) and math.isnan(value) else value  # a data frame's gap

        id, cells, fault = cell(self.columns.id), {name: cell(name) for name in self.kept}, record.fault
        if found := json_fault([id, cells]):
            fault = fault or f"The row's id, or a cell that goes with it, is not valid: {found.message}."
            id, cells = None if json_fault(id) else id, {}
        if isinstance(id, float) and record.source:  # 1.10 is not 1.1
            written = str(cell_of(json.loads(record.source, parse_float=str), self.columns.id))
        else:
            written = json.dumps(id, ensure_ascii=False)
        request = fault or self._request(record.values, {name: cell(name) for name in self.columns.texts})
        return Row(number, record.line, written, request, cell(EXPECTED), cells)

    def _request(self, values: Json, texts: Json) -> Json | str:
        if self.questions is None:
            apart = set(map(folded, self.kept)) - {"model", "state", "questions"}
            request = request_of(values, self.columns.id)
            return {key: value for key, value in request.items() if folded(key) not in apart}
        if len(set(map(folded, values))) < len(values):
            return "Two of the row's keys differ only in their case. Rename one."
        state: Json = {
            n: v if isinstance(v, str | list | dict) else str(v) for n, v in texts.items() if v is not None
        }
        if all(isinstance(value, str) and not value.strip() for value in state.values()):
            return f"The row has no text in {listed(texts)}."
        if not self.takes_json and not all(isinstance(v, str) or is_text(v) for v in state.values()):
            return (
                f"{listed(state)} holds a list or an object. If that is one row's text, name it with --text."
            )
        value = state if self.columns.keyed else state[self.columns.texts[0]]
        return {"state": value if is_text(value) else as_text(value), "questions": self.questions}


def _names(records: Iterator[Record], nested: Sequence[str], path: Path) -> tuple[str, ...]:
    """Read every row for its columns, since a key may first come in the last."""
    seen: dict[str, object] = {}
    first = None
    for record in records:
        first = first or record
        seen |= dict.fromkeys([*record.values, *(n for n in nested if cell_of(record.values, n) is not None)])
        if len(seen) > MAX_COLUMNS:
            raise S1rtError(f"{path} has over {MAX_COLUMNS:,} columns. Give each row the same keys.")
    if first is None:
        raise S1rtError(f"{path} has no rows. Give at least one, below any header.")
    if first.fault and not seen:
        raise S1rtError(f"No row of {path} can be read. On line {first.line}: {first.fault}")
    names: dict[str, str] = {}
    for name in seen:
        names.setdefault(folded(name), name)
    return tuple(names.values())


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _request_columns(names: Sequence[str], texts: Sequence[str], id: str | None) -> Columns:
    if texts or "questions" not in names:
        raise S1rtError(
            f"To read the input as a table, say what to ask with --questions. Its fields: {listed(names)}."
        )
    require_columns(names, [id] if id else [])
    return Columns(id or ID, texts=(), keyed=False)


def _fields_asked_about(questions: Json) -> list[str]:
    overs = [question.get("over") for question in questions.values()]
    names = [name for over in overs for name in (over if isinstance(over, list) else [over])]
    return [name for name in names if isinstance(name, str)]


def _announce(table: Table, columns: Columns, names: Sequence[str], labels: Sequence[str]) -> None:
    """Say how the table is read, and what of it is not."""
    read = {*map(folded, (*columns.texts, columns.id, *labels)), EXPECTED}
    ids = [name for name in names if folded(name) == folded(columns.id)]
    facts = [f"Text: {listed(columns.texts)}.", f"Id: {listed(ids) or 'none'}."]
    if unread := [name for name in names if folded(name) not in read]:
        facts.append(f"Not read: {listed(unread)}.")
    if isinstance(table, Sheet):
        facts.append(f"Sheet: {table.spelling!r}.")
    elif table.spelling.startswith(("cp", "mac", "gb", "big")):
        facts.append(f"Encoding: {table.spelling}.")
    if isinstance(table, Sheet | Delimited) and table.header.line > 1:
        facts.append(f"The header is on line {table.header.line}; the lines above it are not read.")
    _log.info(" ".join(facts))
