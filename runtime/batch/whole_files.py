"""Writes the formats that cannot be appended to, workbooks and Parquet, from a finished run's JSON Lines."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from s1rt.runtime.batch.formats import Cell, Layout
from s1rt.runtime.errors import S1rtError, require

LIBRARIES = {"xlsx": "xlsxwriter", "parquet": "pyarrow.parquet"}
MAX_SHEET_ROWS = 2**20 - 1
_MAX_CELL = 32_767
_GROUP_ROWS = 16_384

_Rows = Callable[[], Iterator[list[Cell]]]


def write_whole(format: str, layout: Layout, lines: Path, path: Path) -> None:
    """Convert the results in `lines`. The file at `path` appears whole, or not at all."""

    def rows() -> Iterator[list[Cell]]:
        with lines.open("rb") as file:
            yield from map(layout.cells, file)

    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        try:
            (_workbook if format == "xlsx" else _parquet)(
                layout.names, rows, staged := Path(folder, path.name)
            )
        except S1rtError as error:
            raise S1rtError(f"{error} All results are in {lines}, as JSON Lines.") from error
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        staged.replace(path)


def _workbook(names: list[str], rows: _Rows, path: Path) -> None:
    writer = require("xlsxwriter", "tables")
    try:
        with writer.Workbook(
            path, {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}
        ) as book:
            sheet = book.add_worksheet("results")
            sheet.freeze_panes(1, 0)
            for row, cells in enumerate(cells for part in ([names], rows()) for cells in part):
                for column, cell in enumerate(cells):
                    is_text = isinstance(cell, str) or (isinstance(cell, int) and abs(cell) >= 10**15)
                    # Written as a string, no text is taken for a formula, a link or a number.
                    if (
                        sheet.write_string(row, column, str(cell))
                        if is_text
                        else sheet.write(row, column, cell)
                    ):
                        raise S1rtError(
                            f"Row {row}'s {names[column]!r} does not fit a workbook, whose cells hold "
                            f"{_MAX_CELL:,} characters. Write .csv or .parquet."
                        )
    except writer.exceptions.FileCreateError as error:
        raise error.args[0] from error


def _parquet(names: list[str], rows: _Rows, path: Path) -> None:
    """Give each column the type of its cells, or make it text if they differ."""
    arrow, parquet = (require(module, "tables") for module in ("pyarrow", "pyarrow.parquet"))
    seen = [set[type]() for _ in names]
    for cells in rows():
        for kinds, cell in zip(seen, cells, strict=True):
            kinds.add(str if isinstance(cell, int) and abs(cell) >= 2**63 else type(cell))
    types = {(int,): "int64", (float,): "double", (float, int): "double", (bool,): "bool"}
    chosen = [types.get(tuple(sorted(kinds - {type(None)}, key=str)), "string") for kinds in seen]
    schema, remaining = arrow.schema(zip(names, chosen, strict=True)), rows()
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(remaining, _GROUP_ROWS)):
            columns = [
                [cell if cell is None or kind != "string" else str(cell) for cell in column]
                for kind, column in zip(chosen, zip(*group, strict=True), strict=True)
            ]
            writer.write_table(arrow.table(columns, schema=schema))
