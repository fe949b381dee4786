"""A request as the scheduler sees it, and the order in which waiting requests get their passes."""

import contextlib
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import TypeAlias

from s1rt.runtime.execution.packing import Piece, Size
from s1rt.scoring.arrays import Floats


@dataclass(eq=False)
class Job:
    pieces: deque[Piece]
    """Those that have not had their pass."""
    blocks: int
    tokens: int
    """All that it computes, with a prefix counted in each pass that repeats it."""
    long: bool
    """Whether that is more than a shared pass holds."""
    future: Future[list[Floats]] = field(default_factory=Future)
    """Stays pending until it has a result, so that a request can be cancelled between its passes."""
    logits: dict[int, Floats] = field(default_factory=dict)
    queued_at: float | None = None
    started_at: float | None = None

    @property
    def waited(self) -> float | None:
        """The seconds in the queue before its first pass, or so far. None if it was never queued."""
        return None if self.queued_at is None else (self.started_at or time.monotonic()) - self.queued_at

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):  # cancelled, or failed in an earlier piece
            self.future.set_exception(error)

    def finish_if_whole(self) -> None:
        if len(self.logits) == self.blocks:
            with contextlib.suppress(InvalidStateError):
                self.future.set_result([self.logits[index] for index in range(self.blocks)])


Batch: TypeAlias = list[tuple[Job, Piece]]
"""The pieces of one pass."""


class JobQueue:
    """The jobs that wait for a pass. The caller does the locking.

    Jobs take turns, a pass at a time. After a long job's pass, short jobs go first for as many tokens as it
    held. So a short job waits for one long pass however many are queued, and long jobs keep half the tokens.
    """

    def __init__(self, shared: Size) -> None:
        self.jobs: deque[Job] = deque()
        self._shared = shared
        self._running = 0
        self._owed_tokens = 0

    def add(self, job: Job) -> None:
        job.queued_at = time.monotonic()
        self.jobs.append(job)

    def drop_finished(self) -> None:
        self.jobs = deque(job for job in self.jobs if not job.future.done())

    @property
    def ready(self) -> bool:
        """Whether to take a pass now. No long one is taken ahead, or a short job could wait for two."""
        line = self._line()
        return bool(line) and not (self._running and line[0].long)

    def take_batch(self) -> Batch:
        """Take the next piece in line, and whatever else is already waiting and fits beside it."""
        self.drop_finished()
        self._running += 1
        batch: Batch = []
        size = Size()
        for job in self._line():
            while job.pieces and (not batch or (size + job.pieces[0].size).within(self._shared)):
                size += job.pieces[0].size
                batch.append((job, job.pieces.popleft()))
                job.started_at = job.started_at or time.monotonic()
        taken = {job for job, _ in batch}
        self.jobs = deque(job for job in self.jobs if job not in taken)
        self._owed_tokens = size.tokens if any(job.long for job in taken) else self._owed_tokens - size.tokens
        return batch

    def put_back(self, batch: Batch) -> None:
        """Queue the unfinished jobs of a pass behind those that arrived during it."""
        self._running -= 1
        self.jobs.extend(dict.fromkeys(job for job, _ in batch if job.pieces and not job.future.done()))

    def _line(self) -> list[Job]:
        short = [job for job in self.jobs if not job.long]
        return short if short and self._owed_tokens > 0 else list(self.jobs)
