"""Reads a text file of any size line by line."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import chardet

from s1rt.runtime.errors import S1rtError

UTF_8 = "utf-8-sig"
"""Journals hold this spelling."""
MAX_LINE = 32 * 2**20
"""Characters: four times the largest request that a model takes."""
MAX_DETECTED_BYTES = 2**30
"""Detecting an encoding holds the whole file in memory, since a sample would miss a late accent."""

_USUAL = (
    *("ascii", "utf-8", UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5hkscs"),
)


def detect_encoding(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_DETECTED_BYTES:
        raise S1rtError(f"{path} has over 1 GiB, so name its encoding, as in --encoding utf-8.")
    found = chardet.detect(path.read_bytes(), max_bytes=size, include_encodings=_USUAL, compat_names=False)
    if found["encoding"] is None:
        raise S1rtError(f"{path} is not text. Save the table as CSV, or give its --encoding.")
    return UTF_8 if found["encoding"] in ("ascii", "utf-8") else codecs.lookup(found["encoding"]).name


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    newline: str | None = ""
    """As for `open`. By default line ends stay as they are, so that offsets fit the stored text."""

    def lines(self, longest: int = MAX_LINE) -> Iterator[str]:
        """Yield the lines. A byte that cannot be decoded becomes a lone surrogate, and spoils one row."""
        try:
            with self.path.open(
                encoding=self.encoding, errors="surrogateescape", newline=self.newline
            ) as file:
                for number, text in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
                    if len(text) > longest:
                        raise S1rtError(
                            f"Line {number} of {self.path} has over {longest:,} characters. Shorten it."
                        )
                    yield text.lstrip("\ufeff")  # joined files keep each part's mark
        except (LookupError, UnicodeError) as error:
            raise S1rtError(
                f"Cannot read {self.path} as {self.encoding!r}. Give an --encoding such as utf-8 or cp1252."
            ) from error

    @property
    def undecodable(self) -> str:
        name = self.encoding.removesuffix("-sig").upper()
        return f"The line is not {name} text. Save the file as UTF-8, or give --encoding."
