"""Runs one graph on many passes, and returns its outputs."""

import io
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import s1rt.engines.verify
import s1rt.runtime.backends
from s1rt.export.storage.cache import cached, source_digest
from s1rt.export.storage.staging import require_disk
from s1rt.runtime.backends.contract import BACKBONE, Backend, Program, Step
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Graph, GraphFile, Manifest
from s1rt.runtime.errors import BackendError, BundleError, StorageError
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.files.digests import array_digest
from s1rt.scoring.arrays import Floats

Tensors = Mapping[str, Floats]
"""Outputs of one pass's steps, by the names that its program gives them."""


class GraphError(Exception):
    """A graph gave no usable output."""


@dataclass(frozen=True, eq=False)
class GraphOutputs:
    """Where some passes stand after a graph: its outputs, and the earlier ones that are still needed."""

    by_pass: Mapping[Pass, Tensors]
    cached: frozenset[str] = frozenset()
    """The graphs so far whose outputs came from the cache."""

    @classmethod
    def at_start(cls, passes: Iterable[Pass]) -> "GraphOutputs":
        return cls({packed: {} for packed in passes})

    def logits(self, packed: Pass) -> list[Floats]:
        """Read the logits of each block of a pass, once its heads have run."""
        return [logits for _, logits in packed.logits(self.by_pass[packed])]


RunGraph = Callable[[Bundle, Backend, Graph, GraphOutputs], GraphOutputs]
"""Takes every pass one graph further, or raises `GraphError`."""


def run_on_cpu(bundle: Bundle, backend: Backend, graph: Graph, earlier: GraphOutputs) -> GraphOutputs:
    """Run a graph alone on the tensors in `earlier`, wherever they came from.

    It is unloaded afterwards, since a 9B model has 32 GB in FP32.
    """
    programs = [
        (packed, Program(step.alone(tensors).steps, tuple(step.outputs(backend.graphs[graph.name]))))
        for packed, tensors in earlier.by_pass.items()
        for step in steps_of(packed, graph)
    ]
    try:
        results, was_cached = _cached_results(bundle, backend, graph, [program for _, program in programs])
    except StorageError:
        raise
    except (BackendError, BundleError) as error:
        raise GraphError(str(error)) from error
    finally:
        backend.unload()

    graphs = running_order(bundle.manifest, backend)
    later = {each.name for each in graphs[graphs.index(graph) + 1 :]}
    by_pass = {packed: _still_needed(packed, tensors, later) for packed, tensors in earlier.by_pass.items()}
    for (packed, _), result in zip(programs, results, strict=True):
        by_pass[packed] |= result
    return GraphOutputs(by_pass, earlier.cached | {graph.name} if was_cached else earlier.cached)


def run_on_device(bundle: Bundle, backend: Backend, graph: Graph, earlier: GraphOutputs) -> GraphOutputs:
    """Run each pass from its start up to a graph, so that the graph's inputs never leave the device.

    Fetching all stages in one run would take gigabytes of the card. The logits come from unchanged programs.
    """

    def advance(packed: Pass, tensors: Tensors) -> Tensors:
        program, own = packed.program, steps_of(packed, graph)
        if not own or tensors.keys() >= set(program.fetch):  # one run gives all the heads' outputs
            return tensors
        if graph.role == "head":
            return backend.run(program)
        return backend.run(Program(program.steps[: program.steps.index(own[0]) + 1], (graph.name,)))

    try:
        return GraphOutputs({packed: advance(packed, tensors) for packed, tensors in earlier.by_pass.items()})
    except BackendError as error:
        raise GraphError(str(error)) from error


def running_order(manifest: Manifest, backend: Backend) -> tuple[Graph, ...]:
    """List the graphs of a pass on this backend."""
    return manifest.running_order("staged" if manifest.last_stage in backend.graphs else "split")


def graphs_of(backend: Backend) -> dict[str, GraphFile]:
    """List a backend's graphs without the fused backbone, so that a pass has a step for each."""
    return {name: file for name, file in backend.graphs.items() if name != BACKBONE}


def steps_of(packed: Pass, graph: Graph) -> list[Step]:
    """List the steps of a pass that run a graph. A head may have several, or none."""
    return [step for step in packed.program.steps if step.graph == graph.name]


def _still_needed(packed: Pass, tensors: Tensors, later: set[str]) -> dict[str, Floats]:
    """Keep what the `later` graphs read or the pass returns, so that long cases hold two stages at most."""
    inputs = (value for step in packed.program.steps if step.graph in later for value in step.inputs.values())
    needed = {*packed.program.fetch, *(value for value in inputs if isinstance(value, str))}
    return {name: tensor for name, tensor in tensors.items() if name in needed}


def _cached_results(
    bundle: Bundle, backend: Backend, graph: Graph, programs: list[Program]
) -> tuple[list[dict[str, Floats]], bool]:
    """Run each program, or read its output from the cache. Also says whether it was the cache."""
    if not programs:
        return [], False
    if graph.role in ("split", "mixer"):
        return [backend.run(program) for program in programs], False
    file = backend.graphs[graph.name]

    def make(folder: Path) -> None:
        largest = (max(array.nbytes for array in program.steps[0].feed({}).values()) for program in programs)
        require_disk(folder, sum(largest), f"Caching the outputs of {graph.name}")
        for index, program in enumerate(programs):
            content = io.BytesIO()  # numpy's own error for a full disk does not say so
            np.save(content, backend.run(program)[program.fetch[0]])
            (folder / f"{index}.npy").write_bytes(content.getbuffer())
        bundle.check((file.path, *file.weights))  # or a file changed meanwhile would poison the cache

    inputs = [{name: array_digest(array) for name, array in p.steps[0].feed({}).items()} for p in programs]
    code = [source_digest(package) for package in (s1rt.engines.verify, s1rt.runtime.backends)]
    key = code, onnx_runtime().__version__, backend.hardware, file, bundle.graph_digest(file), inputs
    entry = cached("outputs", key, make)
    return [
        {p.fetch[0]: np.load(entry.folder / f"{index}.npy")} for index, p in enumerate(programs)
    ], entry.cached
