"""The output file, and the journal beside it that lets a run resume.

The journal's first line holds the run's digests. Each later line is the checksum of one output line,
written before that line is. So wherever a run is killed, every whole line of its output can be recognised.
"""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from s1rt.runtime.errors import S1rtError

_MARK = b"s1rt-batch-1 "
_RESTART = "Give --overwrite to replace it, or choose another output."


@dataclass(frozen=True)
class RunDigests:
    """Digests of everything that decides the output."""

    model: str
    questions: str
    input: str


@dataclass(frozen=True)
class RowError:
    message: str
    line: int


@dataclass(frozen=True)
class _Outcome:
    error: RowError | None = None


@dataclass
class Tally:
    """What the output holds, including the rows of earlier runs."""

    rows: int = 0
    bad: int = 0
    first_error: RowError | None = None

    def count(self, line: bytes) -> None:
        self.rows += 1
        if error := msgspec.json.decode(line, type=_Outcome).error:
            self.bad += 1
            self.first_error = self.first_error or error


class OutputFile:
    """Appends lines to the output and the journal.

    It changes nothing on disk before its first line, so that a run that cannot start destroys nothing.
    """

    def __init__(
        self, file: BinaryIO, journal: Path, digests: RunDigests, files: contextlib.ExitStack
    ) -> None:
        self.tally = Tally()
        self._file = file
        self._journal_path = journal
        self._journal: BinaryIO | None = None
        self._digests = digests
        self._files = files
        self._kept_bytes = self._kept_journal_bytes = 0

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, digests: RunDigests, overwrite: bool) -> Iterator["OutputFile"]:
        if path.exists() and not path.is_file():
            raise S1rtError(f"{path} is not a regular file. Name the JSON Lines file to write.")
        journal = Path(f"{path.resolve()}.journal")
        with contextlib.ExitStack() as files:
            try:
                journal.parent.mkdir(parents=True, exist_ok=True)
                file = files.enter_context(path.open("a+b"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise S1rtError(f"Another run is writing {path}. Wait for it to end.") from error
            except OSError as error:
                raise S1rtError(f"Cannot write {path}: {error.strerror}.") from error
            output, earlier = cls(file, journal, digests, files), _digests_in(journal)
            if file.tell() and not overwrite:
                _require_same_digests(path, earlier, digests)
                output._keep_finished_rows(path)
            yield output
            os.fsync(file.fileno())

    def write(self, line: bytes) -> None:
        self._journal = self._journal or self._start()
        for file, content in ((self._journal, _checksum(line)), (self._file, line)):
            file.write(content)
            file.flush()
        self.tally.count(line)

    def _start(self) -> BinaryIO:
        self._file.truncate(self._kept_bytes)
        journal = self._files.enter_context(self._journal_path.open("ab"))
        journal.truncate(self._kept_journal_bytes)
        if not self._kept_journal_bytes:
            journal.write(_MARK + msgspec.json.encode(self._digests) + b"\n")
        return journal

    def _keep_finished_rows(self, path: Path) -> None:
        self._file.seek(0)
        with self._journal_path.open("rb") as journal:
            self._kept_journal_bytes = len(journal.readline())
            for line in self._file:
                if (recorded := journal.readline()) != _checksum(line):
                    # A kill tears the last line. A power cut may also leave the journal behind the output.
                    unfinished = not line.endswith(b"\n") or not recorded.endswith(b"\n")
                    start = b'{"row":%d,' % (self.tally.rows + 1)
                    if unfinished and start.startswith(
                        line[:64].replace(b" ", b"").strip(b"\0")[: len(start)]
                    ):
                        return
                    raise S1rtError(
                        f"Line {self.tally.rows + 1} of {path} is not as s1rt wrote it. {_RESTART}"
                    )
                self.tally.count(line)
                self._kept_bytes += len(line)
                self._kept_journal_bytes += len(recorded)


def _checksum(line: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(line)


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


def _require_same_digests(path: Path, earlier: RunDigests | None, digests: RunDigests) -> None:
    if earlier is None:
        raise S1rtError(f"{path} exists, and no journal shows it to be the output of this run. {_RESTART}")
    for differs, what in (
        (earlier.model != digests.model, "another model, or other settings of it"),
        (earlier.questions != digests.questions, "other questions"),
        (earlier.input != digests.input, "another input, or other columns of it"),
    ):
        if differs:
            raise S1rtError(f"{path} holds the answers for {what}. {_RESTART}")
