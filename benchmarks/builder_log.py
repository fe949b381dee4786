"""Builds a graph with the builder's most detailed log, and reads the engine's steps from it."""

import math
import re
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnx

from s1rt.engines.build.log import Log
from s1rt.engines.build.worker import BuilderOptions, _config
from s1rt.runtime.backends.tensorrt.library import Library, library_for
from s1rt.runtime.errors import BuildError
from s1rt.runtime.files.digests import digest_of
from s1rt.store.cache import cached

_STEP = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*?), Constants: (.*?), Outputs: (.*)", re.M)
_TENSOR = re.compile(r"Dimensions: \[([-\d,]*)\].*?Datatype: (\w+)")
_ITEM_BYTES: Mapping[str, int] = {"Int64": 8, "Float": 4, "Int32": 4, "BFloat16": 2, "Half": 2, "Bool": 1}
_ON_THE_HOST = {"shape_call", "ShapeHostToDevice", "cjmp", "memset", "copy", "cast", "add", "mul", "div"}
"""The types of step that work out shapes, offsets and jumps. Any other counts as a kernel."""


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    """With -1 for a dynamic axis."""
    item_bytes: int

    def bytes(self, rows: int) -> int:
        return self.item_bytes * math.prod(rows if size < 0 else size for size in self.shape)


@dataclass(frozen=True)
class EngineStep:
    name: str
    type: str
    inputs: tuple[Tensor, ...]
    constants: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def is_kernel(self) -> bool:
        return self.type not in _ON_THE_HOST

    @property
    def is_product(self) -> bool:
        return self.is_kernel and (self.type != "kgen" or "mha" in self.name)

    @property
    def is_jump(self) -> bool:
        """Whether it is part of a loop or a branch."""
        return self.type == "cjmp"

    @property
    def is_copy_to_host(self) -> bool:
        return self.name.startswith("copy_d2h")

    def bytes(self, rows: int) -> int:
        """Add up the tensors that it reads and writes, with `rows` for each dynamic axis."""
        written = sum(tensor.bytes(rows) for tensor in self.outputs)
        # A gather, such as that of the embeddings, reads only some rows of its table.
        most = written if "Gath" in self.name else math.inf
        constants = sum(int(min(tensor.bytes(rows), most)) for tensor in self.constants)
        return sum(tensor.bytes(rows) for tensor in self.inputs) + constants + written


def engine_steps(graph: Path, options: BuilderOptions, builder: Executor) -> list[EngineStep]:
    """List an engine's steps. Graphs that differ only in their weights share one build, in the cache.

    `builder` must be another process, since TensorRT keeps the first logger that it is given.
    """

    def make(folder: Path) -> None:
        (folder / "log").write_text(builder.submit(_detailed_log, graph, options).result(), "utf-8")

    key = library_for(options.flavour, BuildError).version, _structure(graph), options
    return read_steps((cached("builder-logs", key, make).folder / "log").read_text("utf-8"))


def read_steps(log: str) -> list[EngineStep]:
    steps = [EngineStep(name, kind, *map(_tensors, lists)) for name, kind, *lists in _STEP.findall(log)]
    if not any(step.is_kernel for step in steps):
        raise BuildError("This version of TensorRT does not list an engine's kernels as s1rt expects.")
    return steps


def _tensors(text: str) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(tuple(int(size) for size in shape.split(",") if size), _ITEM_BYTES[dtype])
        for shape, dtype in _TENSOR.findall(text)
    )


@cache
def _structure(graph: Path) -> str:
    model = onnx.load(graph, load_external_data=False)
    for tensor in model.graph.initializer:
        del tensor.external_data[:]
    return digest_of(model.SerializeToString().hex())


@cache
def _library_and_log() -> tuple[Library, Log]:
    library = library_for("rtx", BuildError)
    return library, Log(library, "VERBOSE")


def _detailed_log(graph: Path, options: BuilderOptions) -> str:
    library, log = _library_and_log()
    builder = library.api.Builder(log.logger)
    network = builder.create_network(0)
    parser = library.api.OnnxParser(network, log.logger)
    config = _config(library, log, builder, options)
    config.profiling_verbosity = library.api.ProfilingVerbosity.DETAILED
    if not (parser.parse_from_file(bytes(graph)) and builder.build_serialized_network(network, config)):
        raise BuildError(log.explained(f"{library.title} cannot build {graph}"))
    return "\n".join(line for message in log.drain() for line in message.splitlines() if _STEP.match(line))
