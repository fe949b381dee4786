"""Runs passes so that every graph's output can be seen."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import s1rt.engines.verify
import s1rt.runtime.backends
from s1rt.export.storage.cache import cached, source_digest
from s1rt.export.storage.staging import require_disk
from s1rt.runtime.backends.contract import Backend, Program
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Graph
from s1rt.runtime.errors import BackendError, BundleError, StorageError
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.files.digests import array_digest
from s1rt.scoring.arrays import Floats

Outputs = Mapping[Pass, dict[str, Floats]]
"""For each pass, its steps' outputs by name. The functions here fill them in."""


@dataclass(frozen=True)
class Finished:
    graph: Graph
    cached: bool = False
    failure: str | None = None
    """Why it gave no usable output."""


def run_on_device(bundle: Bundle, backend: Backend, passes: Outputs) -> Iterator[Finished]:
    """For each graph, the passes run from their start up to it, so that its inputs never left the device.

    Fetching all stages at once would take gigabytes of the card. The logits come from unchanged programs.
    """
    for graph in bundle.manifest.graphs:
        try:
            for packed, outputs in passes.items():
                steps, names = packed.program.steps, [step.graph for step in packed.program.steps]
                if graph.name not in names or packed.program.fetch[0] in outputs:
                    continue
                if graph.role == "head":
                    outputs |= backend.run(packed.program)
                else:
                    outputs.clear()
                    outputs |= backend.run(Program(steps[: names.index(graph.name) + 1], (graph.name,)))
        except BackendError as error:
            yield Finished(graph, failure=str(error))
            return
        yield Finished(graph)


def run_by_graph(
    bundle: Bundle, backend: Backend, passes: Outputs, graphs: Sequence[Graph]
) -> Iterator[Finished]:
    """All passes go through one graph before the next is loaded, since a 9B model has 32 GB in FP32."""
    for graph in graphs:
        wanted = [
            (outputs, step.alone(outputs))
            for packed, outputs in passes.items()
            for step in packed.program.steps
            if step.graph == graph.name
        ]
        try:
            results, was_cached = _results(bundle, backend, graph, [program for _, program in wanted])
        except StorageError:
            raise
        except (BackendError, BundleError) as error:
            yield Finished(graph, failure=str(error))
            return
        finally:
            backend.close()
        for (outputs, program), result in zip(wanted, results, strict=True):
            outputs[program.fetch[0]] = result
        yield Finished(graph, was_cached)
        if graph.role != "head":  # so that long cases hold two stages' outputs at most
            for outputs in passes.values():
                for name in [name for name in outputs if name != graph.name]:
                    del outputs[name]


def _results(
    bundle: Bundle, backend: Backend, graph: Graph, programs: list[Program]
) -> tuple[list[Floats], bool]:
    if not programs:
        return [], False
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
    return [np.load(entry.folder / f"{index}.npy") for index in range(len(programs))], entry.cached
