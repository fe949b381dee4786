"""Reads a text file of any size line by line, in whichever encoding it was saved."""

import codecs
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from s1rt.runtime.api.json_checks import is_unicode
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import encoding_of, refuse_lfs_pointer

MAX_LINE = 32 * 2**20
"""Characters: four times the largest request that a model takes."""

_EXPORT = "Export the table as CSV or JSON Lines"
_NOT_TEXT = {
    b"PK\x03\x04": f"an Excel or OpenDocument workbook, or a zip archive. {_EXPORT}",
    b"\xd0\xcf\x11\xe0": f"an Excel workbook. {_EXPORT}",
    b"PAR1\x15": f"a Parquet file. {_EXPORT}",
    b"%PDF-": f"a PDF. {_EXPORT}",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
}
_OTHER_SCRIPT = re.compile("[\udc80-\udcff]{4}")
"""Western languages do not put four accented letters in a row; Cyrillic, Greek and CJK code pages do."""
_log = logging.getLogger("s1rt")

# Python's "surrogateescape" raises on damaged UTF-16, where one bad line should cost one row.
codecs.register_error("s1rt.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    """Any line ending is a line feed, and undecodable bytes are lone surrogates."""
    too_long: bool = False
    """Then `text` is only its start."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None = None) -> "TextFile":
        if path.exists() and not path.is_file():
            raise S1rtError(f"{path} is not a regular file. The input is read twice, so save it to a file.")
        try:
            with path.open("rb") as file:
                head = file.read(64)
        except OSError as error:
            raise S1rtError(f"Cannot read {path}: {error.strerror}.") from error
        refuse_lfs_pointer(head, path, S1rtError)
        for mark, advice in _NOT_TEXT.items():
            if head.startswith(mark):
                raise S1rtError(f"{path} is {advice}.")
        opened = cls(path.resolve(), encoding or encoding_of(head))
        try:
            next(opened.lines(), None)
        except (LookupError, UnicodeError) as error:
            raise S1rtError(
                f"Cannot read {path} as {opened.encoding!r}. Give an encoding such as utf-8 or cp1252."
            ) from error
        return opened

    def lines(self) -> Iterator[Line]:
        with self.path.open(encoding=self.encoding, errors="s1rt.mark") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                too_long = len(text) > MAX_LINE and not text.endswith("\n")
                while too_long and (rest := file.readline(2**20)) and not rest.endswith("\n"):
                    pass
                yield Line(number, text.lstrip("\ufeff"), too_long)  # joined files keep each part's mark

    def or_windows_1252(self) -> "TextFile":
        """Switch to Excel's default encoding if no line with an accent is valid UTF-8."""
        if self.encoding != "utf-8-sig":
            return self
        first, western = None, True
        for line in self.lines():
            if not line.text.isascii():
                if is_unicode(line.text):
                    return self
                first = first or line.number
                western = western and not _OTHER_SCRIPT.search(line.text)
        if first is None:
            return self
        if not western:
            raise S1rtError(
                f"{self.path} is not UTF-8 (line {first}). Save it as CSV UTF-8, "
                "or name its encoding, as in --encoding cp1251."
            )
        _log.warning(
            "Line %d is not UTF-8, so the file is read as Windows-1252. If it is not, give --encoding.", first
        )
        return TextFile(self.path, "cp1252")

    @property
    def undecodable(self) -> str:
        """What to say about a line that holds a lone surrogate."""
        name = self.encoding.removesuffix("-sig").upper()
        return f"The line is not {name} text. Save the file as UTF-8, or give --encoding."
