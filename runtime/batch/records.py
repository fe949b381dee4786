"""What the readers of CSV and JSON Lines have in common."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from s1rt.runtime.files.text import Json

SAMPLE = 100
"""The rows at the start of a file from which its columns are told."""


@dataclass(frozen=True)
class Record:
    """A row that is not empty, by column."""

    line: int
    values: Json = field(default_factory=dict)
    fault: str | None = None
    """Why it cannot be answered. `values` then hold whatever could be read."""
    source: str = ""
    """The line of JSON, which alone knows the digits of a number."""


class Table(Protocol):
    @property
    def names(self) -> tuple[str, ...]:
        """The columns, as the file spells them."""

    def records(self) -> Iterator[Record]: ...
