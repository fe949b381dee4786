"""Reads workbooks and Parquet, with the libraries of the [tables] extra."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from s1rt.runtime.api.files import folded
from s1rt.runtime.batch.columns import Wanted, listed
from s1rt.runtime.batch.readers.grid import TOP, GridRow, Header, find_header
from s1rt.runtime.batch.readers.records import Record
from s1rt.runtime.errors import S1rtError, require

MAX_WORKBOOK_BYTES = 2**28
"""A sheet is held in memory, which takes about ten times the file's size."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    spelling: str
    """Its name."""
    header: Header

    @classmethod
    def open(cls, path: Path, name: str | None, wanted: Wanted) -> "Sheet":
        """Take the named sheet, or else the one that has the columns."""
        if path.stat().st_size > MAX_WORKBOOK_BYTES:
            raise S1rtError(f"{path} has over 256 MiB. Save its sheet as CSV.")
        with _workbook(path) as workbook:
            names = workbook.sheet_names
        if not (chosen := [each for each in names if name is None or folded(each) == folded(name)]):
            raise S1rtError(f"{path} has no sheet {name!r}. Its sheets: {listed(names)}.")
        headers = {each: find_header(list(islice(_rows(path, each), TOP)), wanted) for each in chosen}
        if not (sheets := [cls(path, each, header) for each, header in headers.items() if header]):
            raise S1rtError(f"{path} is empty. Give a table with a header.")
        best, *rivals = (s for s in sheets if s.header.rank == min(each.header.rank for each in sheets))
        if rivals:
            names = [each.spelling for each in (best, *rivals)]
            raise S1rtError(f"{path} has tables on the sheets {listed(names)}. Choose one with --sheet.")
        return best

    def records(self) -> Iterator[Record]:
        return self.header.records(_rows(self.path, self.spelling))


@contextlib.contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    calamine = require("python_calamine", "tables")
    try:
        with path.open("rb") as file:  # by its path, the suffix would decide the format
            yield calamine.CalamineWorkbook.from_filelike(file)
    except calamine.CalamineError as error:
        raise S1rtError(
            f"Cannot read {path} as a workbook: {error}. Save it as .xlsx, with no password."
        ) from error


def _rows(path: Path, name: str) -> Iterator[GridRow]:
    with _workbook(path) as workbook:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    for line, row in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        # A workbook knows no integers.
        yield (
            line,
            [int(c) if isinstance(c, float) and c.is_integer() else msgspec.to_builtins(c) for c in row],
        )


@dataclass(frozen=True)
class Parquet:
    path: Path
    spelling = "parquet"

    def records(self) -> Iterator[Record]:
        arrow, parquet = (require(module, "tables") for module in ("pyarrow", "pyarrow.parquet"))
        try:
            with parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                if len(set(names := file.schema_arrow.names)) < len(names):
                    raise S1rtError(f"{self.path} has two columns of one name: {listed(names)}. Rename one.")
                rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield Record(number, msgspec.to_builtins(row, enc_hook=str))
        except (arrow.ArrowException, OSError) as error:
            raise S1rtError(f"Cannot read {self.path} as Parquet: {error}. Export it again.") from error
