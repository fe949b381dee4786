"""The output file, and the journal beside it that lets a run resume.

The journal's first line holds the run's digests. Each later line is the checksum of one record of output,
written before that record is. So wherever a run is killed, every whole record can be recognised.
"""

import contextlib
import fcntl
import logging
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import msgspec

from s1rt.runtime.batch.formats import OutputFormat, RowError, RowResult
from s1rt.runtime.batch.model_choice import ModelIdentity
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import S1rtError

_MARK = b"s1rt-batch-1 "
_RESTART = "Give --overwrite to replace it, or choose another output."
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class RunDigests:
    """Digests of everything that decides the output. A stored journal may have only the first three."""

    model: str
    questions: str
    input: str
    layout: str = ""
    """Of the format and the carried columns; empty for plain JSON Lines."""
    answered_by: ModelIdentity | None = None
    """Known only once a model has loaded, since its backend may choose the precision."""
    legacy: bool = True
    """Whether requests are read by the publisher's rules, as they were before this field existed."""


@dataclass
class RowCounts:
    """What the output holds, including the rows of earlier runs."""

    rows: int = 0
    bad: int = 0
    cut: int = 0
    """Rows that were answered from only a part of their text."""
    first_error: RowError | None = None

    def count(self, outcome: RowResult) -> None:
        self.rows += 1
        self.cut += outcome.truncated
        if error := outcome.error:
            self.bad += 1
            self.first_error = self.first_error or error


class OutputFile:
    """Appends records to the output and the journal.

    It changes nothing on disk before its first row, so that a run that cannot start destroys nothing.
    """

    def __init__(
        self,
        path: Path,
        file: BinaryIO,
        format: OutputFormat,
        digests: RunDigests,
        files: contextlib.ExitStack,
    ) -> None:
        self.tally = RowCounts()
        self._path = path
        self._file = file
        self._format = format
        self._journal: BinaryIO | None = None
        self._digests = digests
        self._files = files
        self._kept_bytes = self._kept_journal_bytes = 0

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, path: Path, format: OutputFormat, digests: RunDigests, overwrite: bool
    ) -> Iterator["OutputFile"]:
        if path.exists() and not path.is_file():
            raise S1rtError(f"{path} is not a regular file. Name the file to write.")
        journal = _journal_of(path)
        with contextlib.ExitStack() as files:
            try:
                journal.parent.mkdir(parents=True, exist_ok=True)
                file = files.enter_context(path.open("a+b"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise S1rtError(f"Another run is writing {path}. Wait for it to end.") from error
            except OSError as error:
                raise S1rtError(f"Cannot write {path}: {error.strerror}.") from error
            output, earlier = cls(path, file, format, digests, files), _digests_in(journal)
            if file.tell() and not overwrite:
                output._resume(_same_run(path, earlier, digests))
            try:
                yield output
            finally:
                os.fsync(file.fileno())

    def require_precision(self, precision: Precision) -> None:
        """Refuse to mix quantised answers with others. FP32 and BF16 mix, so a run can move to a GPU."""
        earlier = self._digests.answered_by
        before = earlier.precision if earlier else Precision.FP32  # such a journal was never INT8's
        if self.tally.rows and (before is Precision.INT8) != (precision is Precision.INT8):
            raise S1rtError(
                f"{self._path} holds the answers of another model, which ran in {before}, not {precision}. "
                f"Resume with --precision {before}, or start again with --overwrite."
            )

    def admit(self, model: ModelIdentity) -> None:
        """Note the model whose answers follow, or refuse it if the output holds another's."""
        self.require_precision(model.precision)
        earlier = self._digests.answered_by
        if earlier and earlier.precision != model.precision:
            _log.warning(
                "The earlier rows are in %s, and the rest in %s.", earlier.precision, model.precision
            )
        elif earlier and earlier.digest != model.digest:
            raise S1rtError(
                f"{self._path} holds the answers of another model: the digest {earlier.digest}. {_RESTART}"
            )
        self._digests = replace(self._digests, answered_by=model)

    def write(self, line: bytes) -> None:
        """Add the record for a row's line of JSON."""
        self._journal = self._journal or self._start()
        record = self._format.record(line)
        self._append(self._journal, record)
        self.tally.count(self._format.outcome(record))

    def _append(self, journal: BinaryIO, record: bytes) -> None:
        for file, content in ((journal, _checksum(record)), (self._file, record)):
            file.write(content)
            file.flush()

    def _start(self) -> BinaryIO:
        self._file.truncate(self._kept_bytes)
        journal = self._files.enter_context(_journal_of(self._path).open("ab"))
        journal.truncate(self._kept_journal_bytes)
        if not self._kept_journal_bytes:
            journal.write(_MARK + msgspec.json.encode(self._digests) + b"\n")
            if self._format.header:
                self._append(journal, self._format.header)
        return journal

    def _resume(self, earlier: RunDigests) -> None:
        """Count the finished rows, and note where they end. With none, the run starts afresh."""
        self._file.seek(0)
        header, kept = self._format.header, 0
        with _journal_of(self._path).open("rb") as journal:
            journal.readline()
            for record, whole in self._format.records(self._file):
                if (recorded := journal.readline()) != _checksum(record):
                    # A kill tears the last record. A power cut may also leave the journal behind the output.
                    start = (header or self._format.start(self.tally.rows + 1)).replace(b" ", b"")[:32]
                    found = record[:256].replace(b" ", b"").strip(b"\0")[: len(start)]
                    if not (whole and recorded.endswith(b"\n")) and start.startswith(found):
                        return
                    place = "The header" if header else f"Row {self.tally.rows + 1}"
                    raise S1rtError(f"{place} of {self._path} is not as s1rt wrote it. {_RESTART}")
                kept += len(record)
                if header:
                    header = b""
                    continue
                self.tally.count(self._format.outcome(record))
                self._kept_bytes, self._kept_journal_bytes, self._digests = kept, journal.tell(), earlier


def unfinished_run(path: Path) -> RunDigests | None:
    """Return the digests of the run that has written to this output, if one has."""
    return _digests_in(_journal_of(path)) if path.is_file() and path.stat().st_size else None


def _journal_of(path: Path) -> Path:
    return Path(f"{path.resolve()}.journal")


def _checksum(record: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(record)


def _digests_in(journal: Path) -> RunDigests | None:
    if not journal.exists():
        return None
    with journal.open("rb") as file:
        first = file.readline(1024)
    if not _MARK.startswith(first[: len(_MARK)]):
        raise S1rtError(f"The run would replace {journal}, which is not its journal. Choose another output.")
    try:
        return msgspec.json.decode(first.removeprefix(_MARK), type=RunDigests)
    except msgspec.DecodeError:
        return None


def _same_run(path: Path, earlier: RunDigests | None, digests: RunDigests) -> RunDigests:
    """Return the journal's digests if they are those of this run."""
    if earlier is None:
        raise S1rtError(f"{path} exists, and no journal shows it to be the output of this run. {_RESTART}")
    for differs, what in (
        (earlier.model != digests.model, "for another model, or other settings of it"),
        (earlier.questions != digests.questions, "for other questions"),
        (earlier.input != digests.input, "for another input, or other columns of it"),
        (earlier.layout != digests.layout, "in another layout, by --format or --keep"),
    ):
        if differs:
            raise S1rtError(f"{path} holds the answers {what}. {_RESTART}")
    return earlier
