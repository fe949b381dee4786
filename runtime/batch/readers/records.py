"""What every reader gives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from s1rt.runtime.files.text import Json


@dataclass(frozen=True)
class Record:
    """A row that is not empty, by column."""

    line: int
    """In a workbook, its row. In a JSON array or Parquet, its place, from 1."""
    values: Json = field(default_factory=dict)
    fault: str | None = None
    """Why it cannot be answered. `values` then hold whatever could be read."""
    source: str = ""
    """The line of JSON, which alone knows the digits of a number."""


class Table(Protocol):
    """It holds no rows, so that it can be sent to another process."""

    @property
    def spelling(self) -> str:
        """What else decides how the file is read: its encoding, or the sheet."""

    def records(self) -> Iterator[Record]: ...
