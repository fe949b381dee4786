"""Decides where each tensor of a pass lies in GPU memory. It touches no device.

Three areas hold the tensors: `inputs`, which one copy fills; `buffers`, the fixed places through which graphs
hand on their outputs; and `results`, which one copy fetches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from s1rt.runtime.backends.contract import BACKBONE, Program, Step
from s1rt.runtime.backends.tensorrt.buffers import Buffers, tensor_bytes
from s1rt.runtime.bundle.manifest import GraphFile, TensorSpec
from s1rt.runtime.bundle.shapes import bucketed, bucketed_for_kernels, shape_at
from s1rt.runtime.errors import BackendError
from s1rt.scoring.arrays import Array

Area = Literal["inputs", "buffers", "results"]


@dataclass(frozen=True)
class Place:
    area: Area
    offset: int
    shape: tuple[int, ...]
    """With the padding."""
    dtype: str


@dataclass(frozen=True)
class BoundStep:
    """One run of one graph."""

    graph: str
    tensors: dict[str, Place]
    """Its inputs and outputs."""


@dataclass(frozen=True)
class Result:
    place: Place
    shape: tuple[int, ...]
    """Without the padding."""


@dataclass(frozen=True, eq=False)
class MemoryMap:
    uploads: list[tuple[Array, Place]]
    launches: list[BoundStep]
    results: dict[str, Result]
    input_bytes: int
    result_bytes: int


def lay_out(
    program: Program,
    axes: Sequence[Mapping[str, int]],
    graphs: Mapping[str, GraphFile],
    limits: Mapping[str, int],
    buffers: Buffers,
) -> MemoryMap:
    """Place the tensors of a checked program, padded to buckets within `limits`.

    Equal shapes give the backbone equal addresses, whatever else the pass holds, so its CUDA graphs apply.
    """
    padded = _padded_axes(program, axes, graphs, limits)
    ends: dict[Area, int] = {"inputs": 0, "results": 0}

    def append(area: Area, spec: TensorSpec, shape: tuple[int, ...]) -> Place:
        place = Place(area, ends[area], shape, spec.dtype)
        ends[area] += tensor_bytes(spec, shape)
        return place

    # Tables of tokens come first, so that the size of an image or of a head's inputs does not move them.
    uploads: dict[tuple[int, tuple[int, ...], str], tuple[Array, Place]] = {}
    tensors: dict[Step, dict[str, Place]] = {step: {} for step in program.steps}
    given = [(step, spec) for step in program.steps for spec in graphs[step.graph].inputs]
    for step, spec in sorted(given, key=lambda pair: _upload_order(pair[1])):
        if not isinstance(array := step.inputs[spec.name], str):
            shape = shape_at(spec, padded[step])
            if (key := (id(array), shape, spec.dtype)) not in uploads:
                uploads[key] = array, append("inputs", spec, shape)
            tensors[step][spec.name] = uploads[key][1]

    offsets = _buffer_offsets(program, graphs, buffers)
    outputs: dict[str, Place] = {}
    results = {}
    for step, sizes in zip(program.steps, axes, strict=True):
        tensors[step] |= {name: outputs[source] for name, source in _chained(step).items()}
        for name, spec in step.outputs(graphs[step.graph]).items():
            shape = shape_at(spec, padded[step])
            if name in offsets:
                outputs[name] = Place("buffers", offsets[name], shape, spec.dtype)
            else:
                outputs[name] = append("results", spec, shape)
            tensors[step][spec.name] = outputs[name]
            if name in program.fetch:
                results[name] = Result(outputs[name], shape_at(spec, sizes))
    launches = [BoundStep(step.graph, own) for step, own in tensors.items()]
    return MemoryMap(list(uploads.values()), launches, results, ends["inputs"], ends["results"])


def _upload_order(spec: TensorSpec) -> int:
    axes = ("tokens", "chunks", "features", "reads")
    return next((rank for rank, axis in enumerate(axes) if axis in spec.shape), len(axes))


def _buffer_offsets(program: Program, graphs: Mapping[str, GraphFile], buffers: Buffers) -> dict[str, int]:
    """Find the outputs that can use their fixed places: those that are read only as in a usual pass."""
    positions = [buffers.positions[step.graph] for step in program.steps]
    heads = max(buffers.positions.values())
    if any(earlier >= later != heads for earlier, later in pairwise(positions)):
        return {}
    last_read = {
        source: position
        for step, position in zip(program.steps, positions, strict=True)
        for source in _chained(step).values()
    }
    offsets = {}
    for step in program.steps:
        for name in step.outputs(graphs[step.graph]):
            buffer = buffers.by_output.get(step.graph + name.removeprefix(step.output))
            if buffer and name not in program.fetch and last_read.get(name, 0) <= buffer.last_reader:
                offsets[name] = buffer.offset
    return offsets


def _padded_axes(
    program: Program,
    axes: Sequence[Mapping[str, int]],
    graphs: Mapping[str, GraphFile],
    limits: Mapping[str, int],
) -> dict[Step, dict[str, int]]:
    padded: dict[Step, dict[str, int]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for step, sizes in zip(program.steps, axes, strict=True):
        graph = graphs[step.graph]
        padded[step] = (bucketed_for_kernels if step.graph == BACKBONE else bucketed)(sizes, limits)
        # An earlier output keeps its padding, even where its reader names the axis otherwise.
        chained = [
            (spec, shapes[source]) for spec in graph.inputs if (source := _chained(step).get(spec.name))
        ]
        for spec, shape in chained:
            padded[step] |= {a: size for a, size in zip(spec.shape, shape, strict=True) if isinstance(a, str)}
        if any(shape_at(spec, padded[step]) != shape for spec, shape in chained):
            raise BackendError(f"Graph {step.graph} reads earlier outputs whose padding differs.")
        shapes |= {name: shape_at(spec, padded[step]) for name, spec in step.outputs(graph).items()}
    return padded


def _chained(step: Step) -> dict[str, str]:
    return {name: value for name, value in step.inputs.items() if isinstance(value, str)}
