"""The workers that own a backend, and pack the requests that wait into shared passes."""

import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from s1rt.runtime.backends.contract import Backend, Program, Step
from s1rt.runtime.bundle.manifest import Manifest
from s1rt.runtime.bundle.shapes import shared_limits
from s1rt.runtime.errors import BackendError, DeviceLostError, RequestError
from s1rt.runtime.execution.jobs import Batch, Job, JobQueue
from s1rt.runtime.execution.packing import Piece, Size, merge_equal_prefixes, require_whole_texts, split
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.plan import GraphCall, Image, Tree
from s1rt.scoring.arrays import Floats

MAX_QUEUE = 64
_FORKED = "A model does not survive a fork. Load it in the process that uses it."
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class Counters:
    """The work done since the model was loaded."""

    passes: int = 0
    tokens: int = 0

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(self.passes + other.passes, self.tokens + other.tokens)


class Scheduler:
    """Runs the requests of many threads on one backend, in the order that `JobQueue` gives."""

    def __init__(self, backend: Backend, manifest: Manifest, max_queue: int = MAX_QUEUE) -> None:
        self.backend = backend
        self.manifest = manifest
        self.counters = Counters()
        self.max_queue = max_queue
        self.merges_prefixes = True
        """A benchmark that sends one request many times turns this off."""
        self._capacity = Size.capacity(backend.limits)
        self._shared = Size.capacity(shared_limits(manifest, self._capacity.tokens))
        self._refusal: BackendError | None = None
        self._queues = self._main_queue, self._side_queue = JobQueue(self._shared), JobQueue(self._shared)
        self._changed = threading.Condition()
        self._process = os.getpid()
        self._second_worker: threading.Thread | None = None
        """On a GPU it prepares the next pass while one runs. On a CPU it runs the long passes."""
        if backend.pipelined:
            self._start_second_worker(self._main_queue)
        self._worker = threading.Thread(target=self._work_then_close, name="s1rt-worker", daemon=True)
        self._worker.start()

    @property
    def healthy(self) -> bool:
        return self.failure is None

    @property
    def failure(self) -> str | None:
        """Why requests are refused, or None while all is well."""
        if os.getpid() != self._process:
            return _FORKED
        return str(self._refusal) if self._refusal else None

    @property
    def queued(self) -> int:
        with self._changed:
            return sum(not job.future.done() for queue in self._queues for job in queue.jobs)

    def prepare(self, trees: Sequence[Tree]) -> Job:
        """Cut a request into passes, without queueing it."""
        if not self.manifest.backbone.causal:
            require_whole_texts(trees, self.manifest.backbone.max_tokens)
        pieces = deque(split(trees, self._capacity))
        tokens = sum(piece.size.tokens for piece in pieces)
        return Job(pieces, sum(len(tree.blocks) for tree in trees), tokens, long=tokens > self._shared.tokens)

    def enqueue(self, job: Job, *, overlap: bool = False) -> Future[list[Floats]]:
        """Queue a job. Its future gives the logits of every block, in order.

        With `overlap`, a long job runs on a second thread if the backend allows it, and delays no short one.
        """
        if os.getpid() != self._process:
            raise BackendError(_FORKED)
        aside = overlap and job.long and self.backend.reentrant
        with self._changed:
            if self._refusal:
                raise copy(self._refusal)
            if sum(len(queue.jobs) for queue in self._queues) >= self.max_queue:
                for queue in self._queues:
                    queue.drop_finished()
                if self.queued >= self.max_queue:
                    message = f"The queue is full ({self.max_queue} requests). Try again shortly."
                    raise RequestError(429, message)
            if aside and not self._second_worker:
                self._start_second_worker(self._side_queue)
            if job.pieces:
                (self._side_queue if aside else self._main_queue).add(job)
                self._changed.notify_all()
        if not job.blocks:
            job.finish_if_whole()
        return job.future

    def submit(self, trees: Sequence[Tree]) -> Future[list[Floats]]:
        return self.enqueue(self.prepare(trees))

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
            self._changed.notify_all()
        # The garbage collector may close a model on any thread.
        if threading.current_thread() not in (self._worker, self._second_worker, self.backend.helper):
            self._worker.join()

    def _start_second_worker(self, queue: JobQueue) -> None:
        worker = threading.Thread(target=self._work, args=(queue,), name="s1rt-second-worker", daemon=True)
        worker.start()
        self._second_worker = worker

    def _work_then_close(self) -> None:
        try:
            self._work(self._main_queue)
            if self._second_worker:
                self._second_worker.join()
        finally:
            self.backend.close()

    def _work(self, queue: JobQueue) -> None:
        batch: Batch = []
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: queue.ready or (self._refusal and not queue.jobs))
                    if not queue.jobs:
                        return
                    batch = queue.take_batch()
                self._run_batch(batch)
                with self._changed:
                    queue.put_back(batch)
                    if queue.jobs or self._refusal:
                        self._changed.notify_all()
                batch.clear()  # an idle model holds no request
        except BaseException as error:  # without a worker, whoever waits would wait for ever
            self._fail_permanently(error, [job for job, _ in batch])

    def _fail_permanently(self, cause: BaseException, doomed: list[Job]) -> None:
        """Fail these jobs and every other, now and from now on."""
        if isinstance(cause, DeviceLostError):
            refusal: BackendError = copy(cause)
        else:
            refusal = BackendError(f"The model's worker stopped on {cause!r}. Load the model again.")
        _log.error("%s", refusal)
        with self._changed:
            self._refusal = refusal
            for queue in self._queues:
                doomed += queue.jobs
                queue.jobs.clear()
            self._changed.notify_all()
        for job in doomed:
            job.fail(copy(refusal))  # raising an error writes its traceback, so threads cannot share one

    def _run_batch(self, batch: Batch) -> None:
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

    def _run_pass(self, batch: Batch) -> None:
        pieces = [self._with_features(job, piece) for job, piece in batch]
        pieces = merge_equal_prefixes(pieces) if self.merges_prefixes else pieces
        packed = Pass(pieces, self.manifest, self.backend.graphs)
        outputs = self.backend.run(packed.program)
        with self._changed:
            self.counters += Counters(1, packed.tables.length)
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise BackendError(f"The {self.backend.name} backend gave values that are not finite.")
        owners = {trimmed: job for job, piece in batch for trimmed in piece.blocks}
        for trimmed, logits in packed.logits(outputs):
            job = owners[trimmed]
            job.logits[trimmed.index] = logits
            job.finish_if_whole()

    def _with_features(self, job: Job, piece: Piece) -> Piece:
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
