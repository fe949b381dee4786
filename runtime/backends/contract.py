"""The one contract behind which every backend runs graphs."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from s1rt.runtime.bundle.manifest import Graph, GraphFile, TensorSpec, Variant
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import shape_at
from s1rt.runtime.errors import BackendError
from s1rt.scoring.arrays import Array, Floats

FATAL_ERRORS = frozenset({226, 700, 702, 710, *range(714, 720), 721, 810, 911})
"""After these, every CUDA call of the process fails."""


BACKBONE = "backbone"
"""A backend may offer a graph of this name, which is the input graph and all the layers as one step."""


@dataclass(frozen=True, eq=False)
class Step:
    """One run of one graph."""

    graph: str
    inputs: Mapping[str, Array | str]
    """A host array, or the name of an earlier step's output."""
    output: str
    """Names the graph's first output. A further one is named OUTPUT.NAME."""

    def outputs(self, graph: GraphFile) -> dict[str, TensorSpec]:
        """The graph's outputs, by the names that later steps know them by."""
        first, *further = graph.outputs
        return {self.output: first} | {f"{self.output}.{spec.name}": spec for spec in further}

    def feed(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs, with earlier steps' outputs in place of their names."""
        return {name: outputs[v] if isinstance(v, str) else v for name, v in self.inputs.items()}

    def alone(self, outputs: Mapping[str, Array]) -> "Program":
        return Program((Step(self.graph, self.feed(outputs), self.output),), (self.output,))


@dataclass(frozen=True, eq=False)
class Program:
    """The steps of one pass. Only the outputs named in `fetch` return to the host."""

    steps: tuple[Step, ...]
    fetch: tuple[str, ...]

    def expiries(self) -> list[list[str]]:
        """For each step, the outputs that nothing needs once it has run."""
        last_use = {
            name: index
            for index, step in enumerate(self.steps)
            for name in (step.output, *step.inputs.values())
            if isinstance(name, str) and name not in self.fetch
        }
        expiries: list[list[str]] = [[] for _ in self.steps]
        for name, index in last_use.items():
            expiries[index].append(name)
        return expiries


def blank_pass(graphs: Iterable[Graph], variant: Variant, sizes: Mapping[str, int]) -> Program:
    """The input graph and the stages on zeros, chained and sharing their tables as in a real pass."""
    zeros: dict[TensorSpec, Array] = {}
    steps: list[Step] = []
    previous: TensorSpec | None = None
    for graph in graphs:
        if graph.role in ("input", "stage"):
            inputs: dict[str, Array | str] = {
                spec.name: steps[-1].output
                if previous and (spec.dtype, spec.shape) == (previous.dtype, previous.shape)
                else zeros.setdefault(spec, np.zeros(shape_at(spec, sizes), spec.dtype))
                for spec in graph.variants[variant].inputs
            }
            steps.append(Step(graph.name, inputs, graph.name))
            previous = graph.variants[variant].outputs[0]
    return Program(tuple(steps), fetch=())


class Backend(ABC):
    """Runs programs, on one thread at a time unless it is `reentrant` or `pipelined`.

    Zeros appended along a dynamic axis of an engine graph's inputs never change the rest of its output,
    so a backend may pad to any size that suits it. It returns outputs without the padding.
    """

    name: str
    precision: Precision
    graphs: Mapping[str, GraphFile]
    limits: Mapping[str, int]
    """The largest size of each dynamic axis."""
    hardware: str
    reentrant = False
    """Whether two threads may run programs at once, after `warm_up`."""
    helper: threading.Thread | None = None
    """A thread of its own, which `close` waits for."""
    pipelined = False
    """Whether a second thread may hand it the next program while one runs."""

    @property
    def replayed_passes(self) -> int:
        """How many passes have run their backbone as one CUDA graph."""
        return 0

    @property
    def details(self) -> dict[str, object]:
        """Facts about how it runs, for `s1rt bench`."""
        return {}

    def run(self, program: Program) -> dict[str, Floats]:
        """Check a program against the graphs' declared inputs, and run it. The caller owns the results."""
        axes, shapes = self.measure(program)
        outputs = self._run(program, axes)
        for name in program.fetch:
            if outputs[name].shape != shapes[name]:
                raise BackendError(f"Output {name} has shape {outputs[name].shape}, not {shapes[name]}.")
        return outputs

    def measure(self, program: Program) -> tuple[list[dict[str, int]], dict[str, tuple[int, ...]]]:
        """Check a program. Returns the size of each dynamic axis, step by step, and each output's shape."""
        axes, shapes = [], dict[str, tuple[int, ...]]()
        for step in program.steps:
            axes.append(sizes := self._axes(step, shapes))
            shapes |= {n: shape_at(spec, sizes) for n, spec in step.outputs(self.graphs[step.graph]).items()}
        return axes, shapes

    @abstractmethod
    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        """Run a checked program. `axes` holds the size of each dynamic axis, step by step."""

    def warm_up(self) -> None:  # noqa: B027
        """Do now whatever would slow the first requests. What only makes them quicker may go on behind."""

    def finish_warm_up(self) -> None:  # noqa: B027
        """Wait for that, or do it now, so that passes run as they will in a service that has settled."""

    def unload(self) -> None:  # noqa: B027
        """Free the graphs that can be loaded again on demand. The backend stays usable."""

    @abstractmethod
    def close(self) -> None:
        """Release the graphs and all memory. Safe to call twice."""

    def _axes(self, step: Step, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for spec in self.graphs[step.graph].inputs:
            where = f"Input {spec.name} of graph {step.graph}"
            value = step.inputs.get(spec.name)
            if value is None:
                raise BackendError(f"{where} is missing.")
            if not isinstance(value, str) and value.dtype != spec.host_dtype:
                raise BackendError(f"{where} is {value.dtype}, not {spec.host_dtype}.")
            shape = shapes[value] if isinstance(value, str) else value.shape
            expected = tuple(
                sizes.setdefault(axis, size) if isinstance(axis, str) else axis
                for axis, size in zip(spec.shape, shape, strict=False)
            )
            if len(shape) != len(spec.shape) or shape != expected:
                raise BackendError(f"{where} has shape {shape}, which does not match {spec.shape}.")
        for axis, size in sizes.items():
            if not 1 <= size <= self.limits[axis]:
                raise BackendError(f"Graph {step.graph} takes 1 to {self.limits[axis]} {axis}, not {size}.")
        return sizes
