"""Runs the input graph, the split engines and the mixers as one step, with every call prepared in advance.

Each call into CUDA releases Python's lock, and beside a busy thread it takes milliseconds to get it back.
So a small pass replays as one CUDA graph, and a larger one makes only the calls that put work on the stream.
"""

from collections.abc import Iterator, Mapping, Sequence

from s1rt.runtime.backends.contract import BACKBONE, Step
from s1rt.runtime.backends.tensorrt.buffers import Buffers
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.engines import Binding
from s1rt.runtime.backends.tensorrt.workspace import Call, Workspace
from s1rt.runtime.bundle.manifest import Graph, GraphFile
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import bucketed_for_kernels, shape_at, usual_sizes

CAPTURED_TOKENS = 512
"""Each captured bucket needs a context for every engine, and longer passes outlast their calls anyway."""


class SplitBackbone:
    def __init__(self, order: Sequence[Graph], files: Mapping[str, GraphFile], workspace: Workspace) -> None:
        self._graphs = [graph for graph in order if graph.role in ("input", "split", "mixer")]
        self._files, self._workspace = files, workspace
        inputs = {s.name: s for g in self._graphs for s in files[g.name].inputs if s.name not in g.sources}
        first, last, buffers = self._graphs[0].name, self._graphs[-1].name, workspace.buffers
        self.file = GraphFile("", (), tuple(inputs.values()), files[last].outputs, Precision.BF16)
        """The inputs and the output of the whole."""
        self.buffers = Buffers(
            {**buffers.positions, BACKBONE: buffers.positions[first]},
            {**buffers.by_output, BACKBONE: buffers.by_output[last]},
        )
        self._prepared: dict[tuple[int, frozenset[tuple[str, Binding]]], list[Call]] = {}

    def calls(self, profile: int, bindings: Mapping[str, Binding]) -> list[Call]:
        if (key := (profile, frozenset(bindings.items()))) not in self._prepared:
            self._prepared[key] = list(self._prepare(profile, bindings, captured=False))
        return self._prepared[key]

    def capture(self, device: Device, bindings: Mapping[str, Binding]) -> None:
        """From now on, replay passes with these shapes and addresses as a CUDA graph. It runs one first."""
        calls = list(self._prepare(0, bindings, captured=True))

        def enqueue() -> None:
            for call in calls:
                call()

        enqueue()  # TensorRT binds and compiles on the first run, which a capture cannot hold
        device.synchronise()
        self._prepared[0, frozenset(bindings.items())] = [device.capture(enqueue)]

    def _prepare(self, profile: int, bindings: Mapping[str, Binding], captured: bool) -> Iterator[Call]:
        sizes = {
            axis: size
            for spec in self.file.inputs
            for axis, size in zip(spec.shape, bindings[spec.name].shape, strict=True)
            if isinstance(axis, str)
        }
        known, last = dict(bindings), self._graphs[-1].name
        for graph in self._graphs:
            file = self._files[graph.name]
            own = {spec.name: known[graph.sources.get(spec.name, spec.name)] for spec in file.inputs}
            for name, spec in Step(graph.name, {}, graph.name).outputs(file).items():
                fixed = Binding(
                    self._workspace.address + self.buffers.by_output[name].offset, shape_at(spec, sizes)
                )
                known[name] = own[spec.name] = bindings[spec.name] if name == last else fixed
            yield from self._workspace.calls(graph.name, profile, own, captured)


def captured_sizes(limits: Mapping[str, int]) -> list[dict[str, int]]:
    """List the sizes of the text passes that replay as CUDA graphs: few or many reads in each bucket."""
    sizes: list[dict[str, int]] = []
    for usual in usual_sizes(limits):
        for reads in (1, usual["tokens"]):
            padded = bucketed_for_kernels(usual | {"reads": reads}, limits)
            if padded["tokens"] <= CAPTURED_TOKENS and padded not in sizes:
                sizes.append(padded)
    return sizes
