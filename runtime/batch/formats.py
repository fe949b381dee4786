"""The forms in which a batch writes its results: JSON Lines, and CSV for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO, Protocol

import msgspec

from s1rt.runtime.api.files import folded
from s1rt.runtime.files.text import Json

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


@dataclass(frozen=True)
class CsvFormat:
    carried: Sequence[str]
    questions: Mapping[str, bool]
    """Whether each has a confidence beside its answer."""

    @property
    def header(self) -> bytes:
        first, last = ["row", "id"], ["truncated", "error", "error.line"]
        taken = {*first, *last}

        def unique(name: str, prefix: str) -> str:
            while folded(name) in taken:
                name = f"{prefix}.{name}"
            taken.add(folded(name))
            return name

        answers = [
            unique(name, "answer")
            for question, has_confidence in self.questions.items()
            for name in (question, f"{question}.confidence")[: 1 + has_confidence]
        ]
        carried = [unique(name, "input") for name in self.carried]
        return "\ufeff".encode() + _record([*first, *carried, *answers, *last])  # Excel needs the mark

    def record(self, line: bytes) -> bytes:
        result = msgspec.json.decode(line, type=_Result)
        id = bytes(result.id).decode()  # a number keeps its digits
        cells: list[object] = [result.row, msgspec.json.decode(id) if id[0] in '"n' else id]
        cells += (result.columns.get(name) for name in self.carried)
        for question, has_confidence in self.questions.items():
            cells.append(result.answer(question))
            if has_confidence:
                cells.append(result.answers.get(question, {}).get("confidence"))
        if error := result.error:
            return _record([*cells, None, error.message, error.line])
        return _record([*cells, result.truncated, None, None])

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
        return b"%d," % row

    def outcome(self, record: bytes) -> RowResult:
        if record.endswith(b'""\r\n'):
            return RowResult(x_truncated=record.endswith(b'"true","",""\r\n'))
        csv.field_size_limit(max(csv.field_size_limit(), len(record)))
        *_, message, line = next(csv.reader(io.StringIO(record.decode(), newline="")))
        return RowResult(error=RowError(message, int(line)))


def _record(values: Sequence[object]) -> bytes:
    # All text is quoted, since some spreadsheets also split at semicolons and tabs.
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, values))
    return text.getvalue().encode()


def _cell(value: object) -> str | float:
    """Return a cell that a spreadsheet shows and does not run. Lists and objects become JSON."""
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
