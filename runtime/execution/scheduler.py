"""The one worker that owns a backend, and packs the requests that wait into shared passes."""

import contextlib
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from s1rt.runtime.backends.contract import Backend, Program, Step
from s1rt.runtime.bundle.manifest import Manifest
from s1rt.runtime.bundle.shapes import shared_limits
from s1rt.runtime.errors import BackendError, DeviceLostError, RequestError
from s1rt.runtime.execution.packing import Piece, Size, split
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.plan import GraphCall, Image, Tree
from s1rt.scoring.arrays import Floats

MAX_QUEUE = 64
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class Counters:
    """The work done since the model was loaded."""

    passes: int = 0
    tokens: int = 0


@dataclass(eq=False)
class _Job:
    pieces: deque[Piece]
    blocks: int
    future: Future[list[Floats]] = field(default_factory=Future)
    """Stays pending until it has a result, so that a request can be cancelled between its passes."""
    logits: dict[int, Floats] = field(default_factory=dict)

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):  # cancelled, or failed in an earlier piece
            self.future.set_exception(error)

    def finish_if_whole(self) -> None:
        if len(self.logits) == self.blocks:
            with contextlib.suppress(InvalidStateError):
                self.future.set_result([self.logits[index] for index in range(self.blocks)])


class Scheduler:
    """Takes one piece from each request in turn, so that a long request delays a short one by one pass."""

    def __init__(self, backend: Backend, manifest: Manifest, max_queue: int = MAX_QUEUE) -> None:
        self.backend = backend
        self.manifest = manifest
        self.counters = Counters()
        self.max_queue = max_queue
        self._capacity = Size.capacity(backend.limits)
        self._shared = Size.capacity(shared_limits(manifest, self._capacity.tokens))
        self._refusal: BackendError | None = None
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._process = os.getpid()
        self._worker = threading.Thread(target=self._work, name="s1rt-worker", daemon=True)
        self._worker.start()

    @property
    def healthy(self) -> bool:
        return self._refusal is None and os.getpid() == self._process

    @property
    def queued(self) -> int:
        with self._changed:
            return sum(not job.future.done() for job in self._waiting)

    def submit(self, trees: Sequence[Tree]) -> Future[list[Floats]]:
        """Queue a request. Its future gives the logits of every block, in order."""
        if os.getpid() != self._process:
            raise BackendError("A model does not survive a fork. Load it in the process that uses it.")
        job = _Job(deque(split(trees, self._capacity)), sum(len(tree.blocks) for tree in trees))
        with self._changed:
            if self._refusal:
                raise copy(self._refusal)
            if len(self._waiting) >= self.max_queue:
                self._waiting = deque(other for other in self._waiting if not other.future.done())
            if len(self._waiting) >= self.max_queue:
                raise RequestError(429, f"The queue is full ({self.max_queue} requests). Try again shortly.")
            if job.pieces:
                self._waiting.append(job)
                self._changed.notify()
        if not job.blocks:
            job.finish_if_whole()
        return job.future

    def run(self, trees: Sequence[Tree]) -> list[Floats]:
        future = self.submit(trees)
        try:
            return future.result()
        finally:
            future.cancel()  # after an interrupt, nobody waits for the rest

    def close(self) -> None:
        """Finish the queued requests, refuse new ones, and release the backend."""
        if os.getpid() != self._process:
            return
        with self._changed:
            self._refusal = self._refusal or BackendError("The model is closed.")
            self._changed.notify()
        if threading.current_thread() is not self._worker:
            self._worker.join()

    def _work(self) -> None:
        batch: list[tuple[_Job, Piece]] = []
        try:
            while self._wait_for_work():
                batch = self._take_batch()
                self._run_batch(batch)
                self._requeue(batch)
                batch.clear()  # an idle model holds no request
        except BaseException as error:  # without a worker, whoever waits would wait for ever
            self._fail_permanently(error, [job for job, _ in batch])
        finally:
            self.backend.close()

    def _fail_permanently(self, cause: BaseException, running: list[_Job]) -> None:
        """Fail every request, now and from now on."""
        if isinstance(cause, DeviceLostError):
            refusal: BackendError = copy(cause)
        else:
            refusal = BackendError(f"The model's worker stopped on {cause!r}. Load the model again.")
        _log.error("%s", refusal)
        with self._changed:
            self._refusal = refusal
            doomed = [*running, *self._waiting]
            self._waiting.clear()
        for job in doomed:
            job.fail(copy(refusal))  # raising an error writes its traceback, so threads cannot share one

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._refusal)
            return bool(self._waiting)

    def _take_batch(self) -> list[tuple[_Job, Piece]]:
        """The next piece in line, and whatever else is already waiting and fits beside it."""
        batch: list[tuple[_Job, Piece]] = []
        size = Size()
        with self._changed:
            passed_over: deque[_Job] = deque()
            for job in (job for job in self._waiting if not job.future.done()):
                before = len(batch)
                while job.pieces and (not batch or (size + job.pieces[0].size).within(self._shared)):
                    size += job.pieces[0].size
                    batch.append((job, job.pieces.popleft()))
                if len(batch) == before:
                    passed_over.append(job)
            self._waiting = passed_over
        return batch

    def _requeue(self, batch: list[tuple[_Job, Piece]]) -> None:
        """Unfinished requests go behind those that arrived during their pass."""
        with self._changed:
            self._waiting.extend(
                dict.fromkeys(job for job, _ in batch if job.pieces and not job.future.done())
            )

    def _run_batch(self, batch: list[tuple[_Job, Piece]]) -> None:
        batch = [(job, piece) for job, piece in batch if not job.future.done()]
        if not batch:
            return
        try:
            self._run_pass(batch)
        except DeviceLostError:
            raise
        except Exception as error:  # whatever it is, it belongs to a request, and the worker must live on
            if len(batch) == 1:
                batch[0][0].fail(error)
            else:
                for item in batch:
                    self._run_batch([item])

    def _run_pass(self, batch: list[tuple[_Job, Piece]]) -> None:
        pieces = [self._with_features(job, piece) for job, piece in batch]
        packed = Pass(pieces, self.manifest, self.backend.graphs)
        outputs = self.backend.run(packed.program)
        self.counters = Counters(self.counters.passes + 1, self.counters.tokens + packed.tables.length)
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise BackendError(f"The {self.backend.name} backend gave values that are not finite.")
        jobs = [job for job, piece in batch for _ in piece.branches]
        for job, (branch, logits) in zip(jobs, packed.logits(outputs), strict=True):
            job.logits[branch.index] = logits
            job.finish_if_whole()

    def _with_features(self, job: _Job, piece: Piece) -> Piece:
        """Encode an image apart from the pass if later pieces need it too, so that it is encoded once."""
        tree, image = piece.tree, piece.tree.image
        if not (
            image and isinstance(image.features, GraphCall) and job.pieces and job.pieces[0].tree is tree
        ):
            return piece
        step = Step(image.features.graph, image.features.inputs, "features")
        features = self.backend.run(Program((step,), (step.output,)))[step.output]
        encoded = replace(tree, image=Image(image.tokens, features))
        job.pieces = deque(
            replace(later, tree=encoded) if later.tree is tree else later for later in job.pieces
        )
        return replace(piece, tree=encoded)
