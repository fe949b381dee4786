"""Answers a batch on Ray Data, with one model in each actor.

One task reads the input on this node, and this process writes the output, so the nodes need no shared disk.
Each item of the dataset is a pickled parcel of rows, since requests fit no Arrow schema. Our own errors
travel in parcels too: raised in a task, they would reach the user as pages of Ray's tracebacks.
"""

import contextlib
import logging
import pickle
import socket
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import ray
import ray.data
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError

from s1rt.runtime.backends.selection import precision_for
from s1rt.runtime.batch.answering import HOW_TO_RESUME, IN_FLIGHT, answer_rows
from s1rt.runtime.batch.model_choice import ModelChoice, ModelIdentity
from s1rt.runtime.batch.rows import InputRows
from s1rt.runtime.batch.run import Results
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.reference import absolute
from s1rt.runtime.cluster.actors import Actors, Node
from s1rt.runtime.errors import BackendError, BundleError, S1rtError

ATTEMPTS = 3
"""How often actors are started for the same rows."""
_PARCEL_ROWS = 2 * IN_FLIGHT
_PARCEL_BYTES = 8 * 2**20
_BUFFERED_BYTES = 256 * 2**20
_log = logging.getLogger("s1rt")

_Item = dict[str, bytes]


@dataclass
class _Parcel:
    """Pickled rows on the way out, lines of output on the way back."""

    contents: list[bytes] = field(default_factory=list)
    failure: S1rtError | None = None
    """Ends the run after `contents`."""
    model: ModelIdentity | None = None
    """The one that answered. With the backend `auto`, nodes may differ in precision."""

    def results(self) -> Results:
        if self.model:
            yield self.model
        yield from self.contents
        if self.failure:
            raise self.failure

    def packed(self) -> _Item:
        return {"parcel": pickle.dumps(self)}

    @staticmethod
    def of(item: _Item) -> "_Parcel":
        parcel: _Parcel = pickle.loads(item["parcel"])
        return parcel


@dataclass(frozen=True)
class RayCluster:
    """A runner for `run_batch`."""

    address: str
    actors: int | None = None

    def __call__(self, choice: ModelChoice, rows: InputRows, done: int) -> Results:
        """Answer the rows. When an actor is lost, start again at the next row, on the nodes that are left."""
        int8 = precision_for(Bundle.open(choice.bundle), choice.precision) == Precision.INT8
        backend = "cpu" if choice.backend == "auto" and int8 else choice.backend  # so that no GPU is reserved
        choice = replace(choice, bundle=absolute(choice.bundle))
        losses: Counter[int] = Counter()  # by the rows that were done, so that progress starts a new count
        with _connected(self.address):
            while True:
                actors = Actors.probe_pass(
                    _nodes(), backend, self.actors, choice.threads, or_fewer=bool(losses)
                )
                _log.info(
                    "Ray actors: %d. Backend: %s. Threads each: %d.",
                    actors.count,
                    actors.backend,
                    actors.threads,
                )
                dataset = _pipeline(replace(choice, backend=actors.backend), rows, done, actors)
                try:
                    for item in dataset.iter_rows():
                        parcel = _Parcel.of(item)
                        done += len(parcel.contents)
                        yield from parcel.results()
                    return
                except ExecutionTimeoutError as error:
                    raise BackendError(
                        f"Ray has waited too long for row {done + 1}. If other jobs hold the nodes, or rows "
                        f"take that long, raise RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S. {HOW_TO_RESUME}"
                    ) from error
                except RayError as error:
                    losses[done] += 1
                    if losses[done] == ATTEMPTS:
                        raise BackendError(
                            f"Ray lost an actor in each of {ATTEMPTS} attempts to answer from row {done + 1} "
                            "on. A row may crash the model, or a node may lack memory. The rows before it "
                            f"are saved. {HOW_TO_RESUME} Ray says: {error}"
                        ) from error
                    _log.warning("Ray lost an actor or its node. Starting again at row %d.", done + 1)


class Answerer:
    """A Ray actor that loads one model and answers parcels of rows."""

    def __init__(self, choice: ModelChoice, digest: str) -> None:
        self._failure: S1rtError | None = None
        try:
            if choice.digest() != digest:
                raise BundleError(f"{choice.bundle} holds another model. Copy the same bundle to every node.")
            self._model = choice.load(IN_FLIGHT)
        except S1rtError as error:
            self._failure = BackendError(f"On the Ray node {socket.gethostname()}: {error}")

    def __call__(self, item: _Item) -> _Item:
        if self._failure:
            return _Parcel(failure=self._failure).packed()
        rows = _Parcel.of(item)
        lines = _Parcel(failure=rows.failure, model=ModelIdentity.of(self._model))
        try:
            for line in answer_rows(self._model, map(pickle.loads, rows.contents)):
                lines.contents.append(line)
        except S1rtError as error:
            lines.failure = error
        return lines.packed()


def _read(rows: InputRows, done: int, _seed: object) -> Iterator[_Item]:
    parcel = _Parcel()
    try:
        for row in islice(rows, done, None):
            parcel.contents.append(pickle.dumps(row))
            if len(parcel.contents) == _PARCEL_ROWS or sum(map(len, parcel.contents)) >= _PARCEL_BYTES:
                yield parcel.packed()
                parcel = _Parcel()
    except S1rtError as error:
        parcel.failure = error
    yield parcel.packed()


def _pipeline(choice: ModelChoice, rows: InputRows, done: int, actors: Actors) -> ray.data.Dataset:
    seed = ray.data.from_items([0])
    context = seed.context
    context.target_max_block_size = 1  # one parcel to a block: by default, 128 MB would gather first
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=_BUFFERED_BYTES
    )
    context.enable_progress_bars = context.print_on_execution_start = False
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    with warnings.catch_warnings():
        # Ray 2.61 deprecates these limits, but has no other way to set them.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        parcels = seed.flat_map(partial(_read, rows, done), num_cpus=0, label_selector=here, max_retries=0)
        return parcels.map(
            Answerer,
            fn_constructor_args=(choice, choice.digest()),
            compute=ray.data.ActorPoolStrategy(size=actors.count),
            max_restarts=0,  # by default, Ray restarts an actor for ever
            max_task_retries=-1,  # only while the actor is unreachable, until Ray knows its node to be dead
            **actors.options(choice.answer_variables()),
        )


def _nodes() -> list[Node]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return [Node(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """Join a running cluster; never start one."""
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and "/" not in host and port.isdecimal() and int(port) < 2**16):
        raise S1rtError(
            f"--ray takes the HOST:PORT that `ray start --head` prints, or auto, not {address!r}. "
            "Run it on a node of the cluster, or through `ray job submit`."
        )
    try:
        if host:  # Ray itself tries a dead address for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise S1rtError(f"Cannot join the Ray cluster at {address}: {error}") from error
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # it logs a traceback for each lost actor
    try:
        yield
    finally:
        ray.shutdown()
