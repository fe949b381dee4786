"""Runs the input graph, the split engines and the mixers as one step, with every call prepared in advance.

Each call into CUDA releases Python's lock, and beside a busy thread it takes milliseconds to get it back.
So a short pass replays as one CUDA graph, and a long one makes only the calls that put work on the stream.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from s1rt.runtime.backends.contract import BACKBONE, Step
from s1rt.runtime.backends.tensorrt.buffers import Buffers
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.engines import Binding
from s1rt.runtime.backends.tensorrt.workspace import Call, Workspace
from s1rt.runtime.bundle.manifest import Graph, GraphFile
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import shape_at

_Key = tuple[int, frozenset[tuple[str, Binding]]]
"""A profile and the bindings of the whole."""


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
        self._prepared: dict[_Key, list[Call]] = {}
        self._replays: dict[_Key, Call] = {}

    def enqueue(self, profile: int, bindings: Mapping[str, Binding]) -> bool:
        """Put a pass on the stream. Returns whether it went as one CUDA graph."""
        if replay := self._replays.get(key := (profile, frozenset(bindings.items()))):
            replay()
            return True
        if key not in self._prepared:
            runs = (self._workspace.calls(g.name, profile, own) for g, own in self.bind(bindings))
            self._prepared[key] = [call for calls in runs for call in calls]
        for call in self._prepared[key]:
            call()
        return False

    def capture(self, device: Device, bindings: Mapping[str, Binding]) -> None:
        """From now on, replay passes with these bindings as a CUDA graph. Each context must have run."""
        self._prepared.pop(key := (0, frozenset(bindings.items())), None)  # it names the shared contexts
        self._replays[key] = device.capture(partial(self.enqueue, 0, bindings))

    def bind(self, bindings: Mapping[str, Binding]) -> Iterator[tuple[Graph, dict[str, Binding]]]:
        """Derive each graph's bindings from those of the whole."""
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
            yield graph, own
