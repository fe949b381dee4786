"""Reads CSV and TSV. The separator is the one under which a header is found."""

import contextlib
import csv
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from s1rt.runtime.api.json_checks import is_unicode
from s1rt.runtime.batch.columns import Wanted
from s1rt.runtime.batch.readers.grid import TOP, GridRow, Header, find_header
from s1rt.runtime.batch.readers.records import Record
from s1rt.runtime.batch.readers.text_file import MAX_LINE, TextFile
from s1rt.runtime.errors import S1rtError

NO_SEPARATOR = "\x1f"
"""For a single column, where a spreadsheet leaves other locales' separators unquoted."""
_SEPARATORS = f"{NO_SEPARATOR},;\t|"
_DECLARATION = re.compile(r'"?sep=([^"\r\n])', re.IGNORECASE)
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class Delimited:
    file: TextFile
    separator: str
    header: Header
    spaced: bool
    """Whether a space follows each separator, and is no part of the cells."""
    quoted: bool = True

    @classmethod
    def open(cls, file: TextFile, wanted: Wanted) -> "Delimited":
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        declared, found = _DECLARATION.match(next(file.lines(), "")), []
        for separator in NO_SEPARATOR + declared[1] if declared else _SEPARATORS:
            reader, top, line = csv.reader(file.lines(), delimiter=separator), dict[int, list[str]](), 1
            with contextlib.suppress(csv.Error):
                for cells in islice(reader, TOP):
                    top[line], line = cells, reader.line_num + 1
            header = find_header([*top.items()][bool(declared) :], wanted)
            # With no name to go by, a separator must be in every row.
            if header and (
                header.rank < 2
                or separator == NO_SEPARATOR
                or all(len(row) != 1 for at, row in top.items() if at >= header.line)
            ):
                _, *later = filter(str.strip, top[header.line])
                found.append(cls(file, separator, header, bool(later) and all(c[0] == " " for c in later)))
        if not found:
            raise S1rtError(f"{file.path} is empty. Give a table with a header.")
        return min(found, key=lambda table: table.header.doubt)._with_its_quoting()

    @property
    def spelling(self) -> str:
        return self.file.encoding

    def records(self) -> Iterator[Record]:
        for record in self.header.records(self._rows()):
            is_text = all(map(is_unicode, record.values.values()))
            yield record if is_text else replace(record, fault=self.file.undecodable)

    def _with_its_quoting(self) -> "Delimited":
        """Databases write TSV in which a quote is only a letter. Each line then has all the columns."""
        width, plain = len(self.header.cells), replace(self, quoted=False)
        if self.separator == "\t" and all(len(cells) in (0, width) for _, cells in plain._rows()):
            with contextlib.suppress(S1rtError):  # quotes count only if they are valid, and join no lines
                if sum(1 for _ in self._rows()) == sum(1 for _ in plain._rows()):
                    return self
            return plain
        # Two stray quotes join the rows between them into one cell, which is valid CSV.
        inner_row = re.compile(rf"\n\d+{re.escape(self.separator)}\S")
        if line := next(
            (line for line, cells in self._rows() if inner_row.search("".join(map(str, cells)))), 0
        ):
            _log.warning("A cell on line %d holds what look like rows. If they are, mend its quotes.", line)
        return self

    def _rows(self) -> Iterator[GridRow]:
        line = self.header.line
        reader = csv.reader(
            islice(self.file.lines(), line - 1, None),
            delimiter=self.separator,
            skipinitialspace=self.spaced,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            for cells in reader:
                yield line, cells
                line = self.header.line + reader.line_num
        except csv.Error as error:
            raise S1rtError(
                f"In {self.file.path}, a quote in the row on line {line} is not closed at the end "
                'of its cell. Put the whole cell in quotes, and write a quote inside it as "".'
            ) from error
