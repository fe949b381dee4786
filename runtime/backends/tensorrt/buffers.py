"""Gives each tensor that crosses between graphs a fixed place in one block of GPU memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from s1rt.runtime.backends.contract import Step
from s1rt.runtime.bundle.manifest import Graph, TensorSpec
from s1rt.runtime.bundle.shapes import shape_at

ALIGNMENT = 512
"""TensorRT refuses scratch memory that is aligned less, although its docstring asks for only 256."""


@dataclass(frozen=True)
class Buffer:
    offset: int
    size: int
    last_reader: int
    """A position in the running order. After that graph has run, another tensor may take this place."""


@dataclass(frozen=True)
class Buffers:
    """Places are sized for the largest pass, so that no address depends on a pass's size."""

    positions: Mapping[str, int]
    """Each graph's place in the running order. The heads share the last."""
    by_output: Mapping[str, Buffer]
    """By GRAPH for a first output, and GRAPH.NAME for a further one."""

    @property
    def size(self) -> int:
        return max(buffer.offset + buffer.size for buffer in self.by_output.values())

    @classmethod
    def plan(cls, order: Sequence[Graph], limits: Mapping[str, int]) -> "Buffers":
        """Put each output in the first gap that tensors which are still needed leave for it."""
        body = [graph for graph in order if graph.role != "head"]
        positions = dict.fromkeys((graph.name for graph in order), len(body))
        positions |= {graph.name: position for position, graph in enumerate(body)}
        readers = {source: positions[graph.name] for graph in body for source in graph.sources.values()}
        first_reader = next(positions[graph.name] for graph in body if graph.role == "input")
        buffers: dict[str, Buffer] = {}
        for position, graph in enumerate(body):
            for name, spec in Step(graph.name, {}, graph.name).outputs(graph.variants["bf16"]).items():
                size, offset = tensor_bytes(spec, shape_at(spec, limits)), 0
                for live in sorted((b for b in buffers.values() if b.last_reader >= position), key=_offset):
                    if live.offset - offset >= size:
                        break
                    offset = live.offset + live.size
                buffers[name] = Buffer(offset, size, readers.get(name, max(position + 1, first_reader)))
        return cls(positions, buffers)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def tensor_bytes(spec: TensorSpec, shape: tuple[int, ...]) -> int:
    return aligned(math.prod(shape) * spec.itemsize)


def _offset(buffer: Buffer) -> int:
    return buffer.offset
