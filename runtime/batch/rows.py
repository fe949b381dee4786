"""Turns an input file into rows, each a request with its number and id."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from s1rt.runtime.api.files import EXPECTED, ID, folded, request_of, with_model
from s1rt.runtime.api.json_checks import json_fault
from s1rt.runtime.api.types import as_text, is_text, unmarked
from s1rt.runtime.batch.columns import Columns, listed, require_columns
from s1rt.runtime.batch.csv_table import CsvTable
from s1rt.runtime.batch.json_lines import JsonLines
from s1rt.runtime.batch.prose import require_text
from s1rt.runtime.batch.records import Record, Table
from s1rt.runtime.batch.text_file import TextFile
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.files.digests import digest_of, record_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan, Planner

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
    """Those of the labels and carried columns that the row has, named as `InputRows.open` was given them."""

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

    file: TextFile
    table: Table
    columns: Columns
    questions: Json | None
    """None if each row is a whole request."""
    version: tuple[int, int]
    """The file's size and modification time, to notice a change during the run."""
    kept: tuple[str, ...]
    """The columns whose cells go with each row."""

    @classmethod
    def open(
        cls,
        path: Path,
        questions: Json | None = None,
        *,
        texts: Sequence[str] = (),
        id: str | None = None,
        encoding: str | None = None,
        labels: Sequence[str] = (),
        carried: Sequence[str] = (),
    ) -> "InputRows":
        """Open JSON Lines of requests or, with `questions`, a table.

        The columns in `labels` and `carried` become each row's `cells`, and no part of a whole request.
        Labels need not exist, and are not taken for the text. Carried columns must exist.
        """
        file = TextFile.open(path, encoding)
        version = _version(path)
        start = next((line.text.lstrip()[:1] for line in file.lines() if line.text.strip()), None)
        if start is None:
            raise S1rtError(f"{path} is empty. Give JSON Lines or CSV.")
        suffix = path.suffix.lower()
        table: Table
        if (
            start == "{"
            or suffix in (".jsonl", ".ndjson")
            or (start == "[" and suffix not in (".csv", ".tsv"))
        ):
            table = JsonLines.open(file, id or ID)
        elif questions is None:
            raise S1rtError(f"{path} is not JSON Lines. If it is a table, say what to ask with --questions.")
        else:
            file = file if encoding else file.or_windows_1252()
            table = CsvTable.open(file, [*texts, *filter(None, [id])])
        require_columns(table.names, carried)
        kept = tuple(dict.fromkeys((*labels, *carried)))
        if questions is None:
            return cls(file, table, _request_columns(table.names, texts, id), None, version, kept)
        asked = _fields_asked_about(questions)
        columns = Columns.choose(table.names, texts, id, asked, labels)
        read = {*map(folded, (*columns.texts, columns.id, *labels)), EXPECTED}
        unread = [name for name in table.names if folded(name) not in read]
        if not texts and not set(columns.texts) <= set(asked):
            require_text(columns, table.records(), unread)
        _announce(columns, table.names, unread)
        return cls(file, table, columns, questions, version, kept)

    def __iter__(self) -> Iterator[Row]:
        for number, record in enumerate(self.table.records(), 1):
            if _version(self.file.path) != self.version:
                break
            yield self._row(number, record)
        if _version(self.file.path) != self.version:
            raise S1rtError(f"{self.file.path} changed during the run. Start again with --overwrite.")

    def digest(self) -> str:
        """Hash the file together with the way in which it is read."""
        return digest_of(record_of(self.file.path), self.file.encoding, ascii(self.columns))

    def _row(self, number: int, record: Record) -> Row:
        values = record.values
        keys = {folded(key): key for key in reversed(values)}
        cells = {name: values[keys[folded(name)]] for name in self.kept if folded(name) in keys}
        return Row(
            number,
            record.line,
            _id_of(record, keys.get(folded(self.columns.id), self.columns.id)),
            record.fault or self._request(values),
            values.get(keys.get(EXPECTED, EXPECTED)),
            {name: None if json_fault(cell) else cell for name, cell in cells.items()},
        )

    def _request(self, values: Json) -> Json | str:
        if self.questions is None:
            apart = set(map(folded, self.kept)) - {"model", "state", "questions"}
            request = request_of(values, self.columns.id)
            return {key: value for key, value in request.items() if folded(key) not in apart}
        if (state := self.columns.state(values)) is None:
            return f"The row has no text in {listed(self.columns.texts)}."
        return {"state": state if is_text(state) else as_text(state), "questions": self.questions}


def _id_of(record: Record, key: str) -> str:
    id = record.values.get(key)
    if json_fault(id):
        return "null"  # and the record says why
    if isinstance(id, float):  # 1.10 is not 1.1
        return str(json.loads(record.source, parse_float=str)[key])
    return json.dumps(id, ensure_ascii=False)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _request_columns(names: Sequence[str], texts: Sequence[str], id: str | None) -> Columns:
    if texts or (names and "questions" not in names):
        raise S1rtError(
            f"To read the input as a table, say what to ask with --questions. Its fields: {listed(names)}."
        )
    require_columns(names, [id] if id else [])
    return Columns(id or ID, texts=(), keyed=False)


def _fields_asked_about(questions: Json) -> list[str]:
    overs = [question.get("over") for question in questions.values()]
    names = [name for over in overs for name in (over if isinstance(over, list) else [over])]
    return [name for name in names if isinstance(name, str)]


def _announce(columns: Columns, names: Sequence[str], unread: Sequence[str]) -> None:
    ids = [name for name in names if folded(name) == folded(columns.id)]
    rest = f" Not read: {listed(unread)}." if unread else ""
    _log.info("Text: %s. Id: %s.%s", listed(columns.texts), listed(ids) or "none", rest)
