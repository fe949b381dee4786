"""The forms in which a batch writes its results row by row: JSON Lines, and CSV for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO, Protocol

import msgspec

from s1rt.runtime.api.files import folded
from s1rt.runtime.files.text import Json

Cell = str | int | float | bool | None

_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[-+=@\uff0b\uff0d\uff1d\uff20]")
"""What a spreadsheet may run, when a cell starts with it. Some take the full-width signs too."""
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?")


@dataclass(frozen=True)
class RowError:
    message: str
    line: int


class RowResult(msgspec.Struct, frozen=True, kw_only=True):
    x_truncated: object = None
    x_span_inputs: dict[str, Json] = {}
    error: RowError | None = None

    @property
    def truncated(self) -> bool:
        """Whether text was cut, or went unread because the publisher's rules parsed a string as JSON."""
        return bool(self.x_truncated) or any(
            each["parsed"] and each["left"] for each in self.x_span_inputs.values()
        )


class OutputFormat(Protocol):
    """Writes one record for each row, and reads records back so that a run can resume."""

    @property
    def header(self) -> bytes:
        """The record before the first row's, or nothing."""

    def record(self, line: bytes) -> bytes:
        """Convert a row's line of JSON."""

    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        """Yield each record of a file, and whether it is whole. Only the last may not be."""

    def start(self, row: int) -> bytes:
        """Return what the record of this row starts with."""

    def outcome(self, record: bytes) -> RowResult: ...


class JsonLinesFormat:
    header = b""

    def record(self, line: bytes) -> bytes:
        return line

    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        return ((line, line.endswith(b"\n")) for line in file)

    def start(self, row: int) -> bytes:
        return b'{"row":%d,' % row

    def outcome(self, record: bytes) -> RowResult:
        return msgspec.json.decode(record, type=RowResult)


class _Result(RowResult, frozen=True):
    row: int
    id: msgspec.Raw
    columns: Json = {}
    answers: dict[str, Json] = {}
    sets: dict[str, Json] = {}
    spans: Json = {}

    def answer(self, question: str) -> object:
        if question in self.spans:
            return self.spans[question]
        if question in self.sets:
            return self.sets[question]["selected"]
        answer = self.answers.get(question)
        return answer and answer[answer["type"]]

    def detail(self, question: str, name: str) -> object:
        answer = self.answers.get(question, {})
        return (
            max(answer.get("probabilities", {}).values(), default=None)
            if name == "probability"
            else answer.get(name)
        )


@dataclass(frozen=True)
class Layout:
    """The columns of results as a table."""

    carried: Sequence[str]
    questions: Mapping[str, Sequence[str]]
    """With the details that follow each one's answer, such as its probability."""

    @property
    def names(self) -> list[str]:
        first, last = ["row", "id"], ["truncated", "error", "error.line"]
        taken = {*first, *last}

        def unique(name: str, prefix: str) -> str:
            while folded(name) in taken:
                name = f"{prefix}.{name}"
            taken.add(folded(name))
            return name

        answers = [
            unique(name, "answer")
            for question, details in self.questions.items()
            for name in (question, *(f"{question}.{detail}" for detail in details))
        ]
        return [*first, *(unique(name, "input") for name in self.carried), *answers, *last]

    def cells(self, line: bytes) -> list[Cell]:
        """Convert a row's line of JSON. Lists and objects stay JSON."""
        result = msgspec.json.decode(line, type=_Result)
        id = bytes(result.id).decode()  # a number keeps its digits, of which a spreadsheet holds 15
        cells: list[object] = [result.row, msgspec.json.decode(id) if re.match(r'["n]|\d{1,15}$', id) else id]
        cells += (result.columns.get(name) for name in self.carried)
        for question, details in self.questions.items():
            cells += result.answer(question), *(result.detail(question, name) for name in details)
        error = result.error
        cells += (None, error.message, error.line) if error else (result.truncated, None, None)
        return [cell if isinstance(cell, Cell) else msgspec.json.encode(cell).decode() for cell in cells]


@dataclass(frozen=True)
class CsvFormat:
    layout: Layout
    separator: str = ","

    @property
    def header(self) -> bytes:
        return "\ufeff".encode() + self._record(self.layout.names)  # Excel needs the mark

    def record(self, line: bytes) -> bytes:
        return self._record(self.layout.cells(line))

    def records(self, file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
        lines: list[bytes] = []
        quotes = 0
        for line in file:
            lines.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):  # otherwise the line ends inside a cell
                yield b"".join(lines), True
                lines.clear()
        if lines:
            yield b"".join(lines), False

    def start(self, row: int) -> bytes:
        return f"{row}{self.separator}".encode()

    def outcome(self, record: bytes) -> RowResult:
        csv.field_size_limit(max(csv.field_size_limit(), len(record)))
        *_, cut, message, line = next(
            csv.reader(io.StringIO(record.decode(), newline=""), delimiter=self.separator)
        )
        return RowResult(error=RowError(message, int(line))) if line else RowResult(x_truncated=cut == "true")

    def _record(self, cells: Sequence[Cell]) -> bytes:
        return f"{self.separator.join(map(self._written, cells))}\r\n".encode()

    def _written(self, cell: Cell) -> str:
        """Spell a cell so that a spreadsheet shows it, and does not run it."""
        if isinstance(cell, int | float) and not isinstance(cell, bool):
            # Excel separates with semicolons where the decimal mark is a comma.
            return repr(cell).replace(".", ",") if self.separator == ";" else repr(cell)
        text = "" if cell is None else str(cell).lower() if isinstance(cell, bool) else cell
        text = f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
        return '"{}"'.format(
            text.replace('"', '""')
        )  # all text, since some spreadsheets split at any separator
