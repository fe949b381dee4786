"""What the stand-in's kernels compute, from nothing but the addresses and grids that were launched."""

import functools
import itertools

import numpy as np

from benchmarks.interpreted import interpret_kernel
from s1rt.engines.kernels.launches import buffers_of
from s1rt.runtime.bundle.shapes import shape_at
from s1rt.runtime.execution.tables import QUERY_TILE, TILE, ChunkColumn, Resume, segment_table_of
from tests.support.stand_in_cuda import scribble
from tests.support.stand_in_tensorrt import run_twin, twin_session

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "i32": "int32"}


class MixerRuns:
    """A mixer's launches must come in order. Its FP32 twin runs at the last, unless the GPU interprets."""

    def __init__(self, gpu, bundle):
        self._gpu, self._bundle = gpu, bundle
        self._graphs = [graph for graph in bundle.manifest.split_graphs if graph.mixer]
        self._session = functools.cache(functools.partial(twin_session, bundle))
        self._run = None
        """The mixer in progress, its chunks, its pointers by name, and how many launches it has had."""

    def work(self, kernels, grid, pointers):
        """Return the work of a launch. `kernels` are the manifest's records of its cubin."""
        return lambda: self._execute(kernels, grid, pointers)

    def _execute(self, kernels, grid, pointers):
        gpu = self._gpu
        first = self._first_launch_of(kernels)
        gpu.require(first or self._run, f"{kernels[0].name} was launched out of turn")
        mixer, chunks, addresses, done = (first, grid[0], {}, 0) if first else self._run
        records = self._records(mixer)
        record = records[done]
        gpu.require(record in kernels, f"{kernels[0].name} was launched out of turn")
        rows = gpu.multiprocessors if record.persistent else chunks
        gpu.require(grid == (rows, *record.grid), f"{record.name} has the grid {grid}")
        for name, pointer in zip(record.parameters, pointers, strict=True):
            gpu.require(name or not pointer, "Triton's own parameters are not null")
            gpu.require(pointer % 16 == 0, f"{name} is misaligned")
            gpu.require(addresses.setdefault(name, pointer) == pointer, f"{name} moved between launches")
        last = done + 1 == len(records)
        self._run = None if last else (mixer, chunks, addresses, done + 1)

        tensors = self._tensors(mixer, chunks, addresses)
        if not (gpu.computes and tensors["output"].size):
            return
        if gpu.interprets:
            interpret_kernel(
                mixer, record, grid, [tensors[name] if name else 0 for name in record.parameters]
            )
        elif last:
            self._compute(mixer, tensors)

    def _records(self, mixer):
        kernels = self._bundle.manifest.build.kernels
        return [k for k in kernels if (k.mixer, k.target) == (mixer.name, self._gpu.target)]

    def _first_launch_of(self, kernels):
        mixers = dict.fromkeys(graph.mixer for graph in self._graphs)
        return next((mixer for mixer in mixers if self._records(mixer)[0] in kernels), None)

    def _tensors(self, mixer, chunks, addresses):
        """View each buffer as far as the launched chunk table lets the kernels reach."""
        gpu, buffers = self._gpu, buffers_of(mixer)
        table = gpu.tensor(addresses["chunk_table"], "int32", (chunks, len(ChunkColumn)))
        tokens = int(table[:, ChunkColumn.STOP].max())
        tensors = {"chunk_table": table}
        if "segment_table" in addresses:
            tensors["segment_table"] = gpu.tensor(addresses["segment_table"], "int32", (chunks, 3))
            gpu.require(
                (tensors["segment_table"] == segment_table_of(table)).all(), "the two tables disagree"
            )
        for name, shape in mixer.weights.items():
            tensors[name] = gpu.tensor(addresses[name], "float32", shape)
        for name in addresses.keys() & buffers.keys():
            buffer = buffers[name]
            shape = chunks if buffer.scratch else tokens, buffer.size
            tensors[name] = gpu.tensor(addresses[name], _DTYPES[buffer.element], shape)
        written = {"output", *(name for name, buffer in buffers.items() if buffer.scratch)}
        for one, other in itertools.combinations(tensors, 2):
            overlap = written & {one, other} and np.may_share_memory(tensors[one], tensors[other])
            gpu.require(not overlap, f"{mixer.name} would overwrite its own data: {one} and {other}")
        return tensors

    def _compute(self, mixer, tensors):
        graph = next((g for g in self._graphs if g.mixer == mixer and self._has_weights(g, tensors)), None)
        self._gpu.require(graph, f"the weights are those of no {mixer.name} layer")
        sizes, inputs = {"tokens": len(tensors["output"])}, {"chunk_table": tensors["chunk_table"]}
        for spec in graph.variants["fp32"].inputs:
            if spec.name in tensors:
                inputs[spec.name] = tensors[spec.name].reshape(shape_at(spec, sizes))

        def twin(feed):
            return run_twin(self._session(graph.name), feed | _cpu_tables(feed["chunk_table"]))

        self._gpu.compute(mixer.name, twin, inputs, {"output": tensors["output"]})
        for name, buffer in buffers_of(mixer).items():
            if buffer.scratch:
                scribble(tensors[name].view(np.uint8).ravel())

    def _has_weights(self, graph, tensors):
        files = zip(graph.mixer.weights, graph.variants["fp32"].weights, strict=True)
        return all(
            (self._bundle.folder / file).read_bytes() == tensors[name].tobytes() for name, file in files
        )


def _cpu_tables(chunk_table):
    """Derive from the kernels' table those that a mixer's twin reads."""
    segments, tiles = [], []
    for index in np.flatnonzero(chunk_table[:, ChunkColumn.SEGMENT_CHUNKS]):
        row = chunk_table[index]
        start = row[ChunkColumn.START]
        stop = chunk_table[index + row[ChunkColumn.SEGMENT_CHUNKS] - 1, ChunkColumn.STOP]
        segments.append((start, stop, row[ChunkColumn.PAST_START], row[ChunkColumn.PAST_STOP]))
        resume = Resume.SAVED if row[ChunkColumn.LOAD_SLOT] else Resume.ZERO
        for first in range(start, stop, TILE):
            saves = row[ChunkColumn.SAVE_SLOT] > 0 and first + TILE >= stop
            tiles.append((first, min(first + TILE, stop), resume, saves))
            resume = Resume.RUNNING
    queries = [(at, min(at + QUERY_TILE, b), a, b) for a, b, *_ in segments for at in range(a, b, QUERY_TILE)]
    tables = {"segments": segments, "tiles": tiles, "query_tiles": queries}
    return {name: np.array(rows, np.int32) for name, rows in tables.items()}
