"""Chooses the reader of a file: by its first bytes and, for text, also by its suffix."""

import json
from pathlib import Path

from s1rt.runtime.batch.columns import Wanted
from s1rt.runtime.batch.readers.binary import Parquet, Sheet
from s1rt.runtime.batch.readers.conll import Conll
from s1rt.runtime.batch.readers.delimited import Delimited
from s1rt.runtime.batch.readers.json_rows import JsonRows
from s1rt.runtime.batch.readers.records import Table
from s1rt.runtime.batch.readers.text_file import UTF_8, TextFile, detect_encoding
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import refuse_lfs_pointer

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_table(path: Path, wanted: Wanted, encoding: str | None, sheet: str | None) -> Table:
    if path.exists() and not path.is_file():
        raise S1rtError(
            f"{path} is not a regular file. The input is read more than once, so save it to a file."
        )
    try:
        with path.open("rb") as opened:
            head = opened.read(4096)
    except OSError as error:
        raise S1rtError(f"Cannot read {path}: {error.strerror}.") from error
    refuse_lfs_pointer(head, path, S1rtError)
    if head.startswith(_WORKBOOKS):
        return Sheet.open(path, sheet, wanted)
    if sheet is not None:
        raise S1rtError(f"{path} is not a workbook, so it has no sheets. Leave out --sheet.")
    if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
        raise S1rtError(f"{path} is compressed, so unpack it first.")
    if head.startswith(b"PAR1"):
        return Parquet(path)

    suffix, unicode = path.suffix.lower(), json.detect_encoding(head)
    start = head.decode(unicode, "ignore").lstrip()
    if not head:
        raise S1rtError(f"{path} is empty. Give a table with a header, or JSON Lines.")
    if (
        suffix in (".jsonl", ".ndjson")
        or start[:1] == "{"
        or (start[:1] == "[" and suffix not in (".csv", ".tsv"))
    ):
        is_whole = start[:1] == "[" or start.partition("\n")[0].strip() == "{"
        return JsonRows(TextFile(path, encoding or (UTF_8 if unicode == "utf-8" else unicode)), not is_whole)
    file = TextFile(path, encoding or detect_encoding(path))
    if wanted.legacy:  # line ends were changed to line feeds, and what was not Unicode was Windows-1252
        file = TextFile(path, file.encoding if encoding or "utf" in file.encoding else "cp1252", newline=None)
    return Conll(file) if suffix in (".conll", ".bio", ".iob") else Delimited.open(file, wanted)
