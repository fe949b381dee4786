"""Decides where each tensor of a pass lies in GPU memory. It touches no device.

Three areas hold the tensors: `inputs`, which one copy fills; two `slots`, between which the hidden
states go back and forth; and `results`, which one copy fetches.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from s1rt.runtime.backends.contract import Program, Step
from s1rt.runtime.bundle.manifest import Graph, TensorSpec
from s1rt.runtime.bundle.shapes import bucketed, shape_at
from s1rt.runtime.errors import BackendError
from s1rt.scoring.arrays import Array

ALIGNMENT = 256
SLOTS = 2

Area = Literal["inputs", "slots", "results"]


@dataclass(frozen=True)
class Place:
    area: Area
    offset: int
    shape: tuple[int, ...]
    """With the padding."""
    dtype: str


@dataclass(frozen=True)
class Launch:
    """One run of one engine."""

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
    launches: list[Launch]
    results: dict[str, Result]
    input_bytes: int
    result_bytes: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def slot_bytes(graphs: Iterable[Graph], limits: Mapping[str, int]) -> int:
    """The size of a slot that holds whatever one engine hands to the next."""
    outputs = (graph.variants["bf16"].outputs[0] for graph in graphs if graph.role != "head")
    return max(_bytes(spec, shape_at(spec, limits)) for spec in outputs)


def lay_out(
    program: Program,
    axes: Sequence[Mapping[str, int]],
    graphs: Mapping[str, Graph],
    limits: Mapping[str, int],
    slot_size: int,
) -> MemoryMap:
    """Place the tensors of a checked program, padded to buckets within `limits`.

    Equal shapes give a stage equal addresses, whatever else the pass holds, so its CUDA graph stays valid.
    """
    padded = _padded_axes(program, axes, graphs, limits)
    ends: dict[Area, int] = {"inputs": 0, "results": 0}

    def append(area: Area, spec: TensorSpec, shape: tuple[int, ...]) -> Place:
        place = Place(area, ends[area], shape, spec.dtype)
        ends[area] += _bytes(spec, shape)
        return place

    # Stages come first, so that the size of an image or of a head's inputs does not move their tables.
    uploads: dict[tuple[int, tuple[int, ...]], tuple[Array, Place]] = {}
    inputs: dict[Step, dict[str, Place]] = {step: {} for step in program.steps}
    for step in sorted(program.steps, key=lambda step: graphs[step.graph].role != "stage"):
        for spec in graphs[step.graph].variants["bf16"].inputs:
            if not isinstance(array := step.inputs[spec.name], str):
                shape = shape_at(spec, padded[step])
                if (key := (id(array), shape)) not in uploads:
                    uploads[key] = array, append("inputs", spec, shape)
                inputs[step][spec.name] = uploads[key][1]

    last_read = {name: index for index, step in enumerate(program.steps) for name in _chained(step).values()}
    busy_until = [-1] * SLOTS
    outputs: dict[str, Place] = {}
    launches, results = [], {}
    for index, step in enumerate(program.steps):
        graph = graphs[step.graph]
        tensors = inputs[step] | {name: outputs[source] for name, source in _chained(step).items()}
        for name, spec in step.outputs(graph.variants["bf16"]).items():
            shape = shape_at(spec, padded[step])
            free = [slot for slot in range(SLOTS) if busy_until[slot] < index]
            if name in program.fetch or name != step.output or graph.role == "head" or not free:
                place = append("results", spec, shape)
            else:
                # An encoder takes the far slot, so that stages alternate alike with and without an image.
                slot = free[-1] if graph.role == "encoder" else free[0]
                busy_until[slot] = last_read.get(name, index)
                place = Place("slots", slot * slot_size, shape, spec.dtype)
            outputs[name] = tensors[spec.name] = place
            if name in program.fetch:
                results[name] = Result(place, shape_at(spec, axes[index]))
        launches.append(Launch(step.graph, tensors))
    return MemoryMap(list(uploads.values()), launches, results, ends["inputs"], ends["results"])


def _padded_axes(
    program: Program,
    axes: Sequence[Mapping[str, int]],
    graphs: Mapping[str, Graph],
    limits: Mapping[str, int],
) -> dict[Step, dict[str, int]]:
    padded: dict[Step, dict[str, int]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for step, sizes in zip(program.steps, axes, strict=True):
        graph = graphs[step.graph].variants["bf16"]
        padded[step] = bucketed(sizes, limits)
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


def _bytes(spec: TensorSpec, shape: tuple[int, ...]) -> int:
    return aligned(math.prod(shape) * spec.itemsize)
