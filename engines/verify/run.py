"""Runs the graphs up to the next frozen output, on many passes, and returns their outputs."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import s1rt.engines.verify
import s1rt.runtime.backends
from s1rt.engines.verify.results import GraphInputs
from s1rt.runtime.backends.contract import BACKBONE, Backend, Program, Step
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Graph, GraphFile, Manifest
from s1rt.runtime.errors import BackendError, BundleError, StorageError
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.files.digests import array_digest
from s1rt.runtime.files.staging import require_disk
from s1rt.scoring.arrays import Array, Floats
from s1rt.store.cache import cached, source_digest

_CACHED_SPLIT_TOKENS = 4096
"""A split graph hands on about ten times a stage's bytes, which for more tokens would flood the cache."""
_SAMPLE_ROWS = 16
_INPUTS = "inputs"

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
    inputs: Sequence[GraphInputs] = ()
    """A small feed of each of the graphs that have just run, if they ran on the CPU."""

    @classmethod
    def at_start(cls, passes: Iterable[Pass]) -> "GraphOutputs":
        return cls({packed: {} for packed in passes})

    def logits(self, packed: Pass) -> list[Floats]:
        """Read the logits of each block of a pass, once its heads have run."""
        return [logits for _, logits in packed.logits(self.by_pass[packed])]


RunGraphs = Callable[[Bundle, Backend, Sequence[Graph], GraphOutputs], GraphOutputs]
"""Takes every pass through one of `frozen_groups`, or raises `GraphError`."""


def frozen_groups(graphs: Iterable[Graph]) -> Iterator[list[Graph]]:
    """Group the graphs so that each group ends in one whose output is frozen."""
    group = []
    for graph in graphs:
        group.append(graph)
        if graph.stage or graph.role not in ("split", "mixer"):
            yield group
            group = []


def run_on_cpu(
    bundle: Bundle, backend: Backend, graphs: Sequence[Graph], earlier: GraphOutputs
) -> GraphOutputs:
    """Run some graphs on the tensors in `earlier`, wherever they came from, or read the cache."""
    steps = [
        (packed, step) for graph in graphs for packed in earlier.by_pass for step in steps_of(packed, graph)
    ]
    tokens = sum(packed.tables.length for packed in earlier.by_pass)
    try:
        if not steps or (len(graphs) > 1 and tokens > _CACHED_SPLIT_TOKENS):
            return _computed(bundle, backend, graphs, earlier)
        return _through_cache(bundle, backend, graphs, earlier, steps)
    except StorageError:
        raise
    except (BackendError, BundleError) as error:
        raise GraphError(str(error)) from error


def run_on_device(
    bundle: Bundle, backend: Backend, graphs: Sequence[Graph], earlier: GraphOutputs
) -> GraphOutputs:
    """Run each pass from its start up to the last of `graphs`, so that no input of theirs leaves the device.

    Fetching all stages in one run would take gigabytes of the card. The logits come from the very programs
    that a service runs.
    """
    graph = graphs[-1]

    def advance(packed: Pass, tensors: Tensors) -> Tensors:
        program, own = packed.program, steps_of(packed, graph)
        if not own or tensors.keys() >= set(program.fetch):  # one run gives all the heads' outputs
            return tensors
        if graph.role == "head":
            pieces = [piece for piece, _, _ in packed.tables.placed]
            return backend.run(Pass(pieces, bundle.manifest, backend.graphs).program)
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


def still_needed(packed: Pass, tensors: Tensors, later: set[str]) -> dict[str, Floats]:
    """Keep what the `later` graphs read or the pass returns, so that long cases hold two stages at most."""
    inputs = (value for step in packed.program.steps if step.graph in later for value in step.inputs.values())
    needed = {*packed.program.fetch, *(value for value in inputs if isinstance(value, str))}
    return {name: tensor for name, tensor in tensors.items() if name in needed}


def _after(graph: Graph, bundle: Bundle, backend: Backend) -> set[str]:
    order = running_order(bundle.manifest, backend)
    return {each.name for each in order[order.index(graph) + 1 :]}


def _computed(
    bundle: Bundle, backend: Backend, graphs: Sequence[Graph], earlier: GraphOutputs
) -> GraphOutputs:
    """Run one graph at a time, and unload it, since a 9B model has 32 GB in FP32."""
    by_pass, inputs = dict(earlier.by_pass), {}
    for graph in graphs:
        later = _after(graph, bundle, backend)
        try:
            for packed, tensors in by_pass.items():
                results = still_needed(packed, tensors, later)
                for step in steps_of(packed, graph):
                    fetch = tuple(step.outputs(backend.graphs[graph.name]))
                    results |= backend.run(Program(step.alone(tensors).steps, fetch))
                    if graph.name not in inputs and _is_sampled(graph, bundle.manifest):
                        inputs[graph.name] = GraphInputs.of(graph, _sample(graph, step.feed(tensors)))
                by_pass[packed] = results
        finally:
            backend.unload()
    return GraphOutputs(by_pass, earlier.cached, [*inputs.values()])


def _is_sampled(graph: Graph, manifest: Manifest) -> bool:
    """Leave out all but the first mixer of a kind, whose inputs cannot be cut short, and are large."""
    return not graph.mixer or graph is next(
        each for each in manifest.split_graphs if each.mixer == graph.mixer
    )


def _sample(graph: Graph, feed: dict[str, Array]) -> dict[str, Array]:
    """Cut a split graph's feed to a few tokens, since it treats each alone."""
    if graph.role != "split":
        return feed
    cut = {name: values[:_SAMPLE_ROWS] for name, values in feed.items()}
    return cut | {"read_rows": np.arange(len(cut["hidden"]), dtype=np.int32)} if "read_rows" in cut else cut


def _through_cache(
    bundle: Bundle,
    backend: Backend,
    graphs: Sequence[Graph],
    earlier: GraphOutputs,
    steps: Sequence[tuple[Pass, Step]],
) -> GraphOutputs:
    files = [backend.graphs[graph.name] for graph in graphs]

    def make(folder: Path) -> None:
        tokens = sum(packed.tables.length for packed in passes)
        require_disk(folder, 4 * tokens * bundle.manifest.backbone.hidden_size, "Caching the graphs' outputs")
        outputs = _computed(bundle, backend, graphs, earlier)
        for index, (packed, tensors) in enumerate(outputs.by_pass.items()):
            _save(
                folder / f"{index}.npz",
                {n: t for n, t in tensors.items() if n not in earlier.by_pass[packed]},
            )
        for each in outputs.inputs:
            _save(folder / f"{each.graph}.{_INPUTS}.npz", each.feed)
        # A file that changed meanwhile would poison the cache.
        bundle.check(name for file in files for name in (file.path, *file.weights))

    def digest(packed: Pass, value: Array | str) -> str:
        given = earlier.by_pass[packed].get(value, value) if isinstance(value, str) else value
        return given if isinstance(given, str) else array_digest(given)

    passes = list(earlier.by_pass)
    inputs = [
        (
            passes.index(packed),
            step.output,
            {name: digest(packed, value) for name, value in step.inputs.items()},
        )
        for packed, step in steps
    ]
    code = [source_digest(package) for package in (s1rt.engines.verify, s1rt.runtime.backends)]
    where = onnx_runtime().__version__, backend.hardware, type(backend).__name__, backend.details
    entry = cached(
        "outputs", (code, where, files, [*map(bundle.graph_digest, files)], len(passes), inputs), make
    )

    later = _after(graphs[-1], bundle, backend)
    by_pass = {
        packed: still_needed(packed, tensors, later) | _load(entry.folder / f"{index}.npz")
        for index, (packed, tensors) in enumerate(earlier.by_pass.items())
    }
    feeds = [(graph, entry.folder / f"{graph.name}.{_INPUTS}.npz") for graph in graphs]
    return GraphOutputs(
        by_pass,
        earlier.cached | {graphs[-1].name} if entry.cached else earlier.cached,
        [GraphInputs.of(graph, _load(path)) for graph, path in feeds if path.name in entry.files],
    )


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    content = io.BytesIO()  # numpy's own error for a full disk does not say so
    np.savez(content, allow_pickle=False, **arrays)
    path.write_bytes(content.getbuffer())


def _load(path: Path) -> dict[str, Array]:
    with np.load(path) as stored:
        return dict(stored)
