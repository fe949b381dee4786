"""Runs the engine graphs, and their FP32 twins, on the CPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from s1rt.runtime.backends.contract import Program
from s1rt.runtime.backends.ort.cpu import CpuBackend, cpu_session
from s1rt.runtime.backends.ort.session import failing_as_backend_error
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import EngineKind, GraphFile, TensorSpec, Variant
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import bucketed
from s1rt.runtime.errors import BackendError
from s1rt.scoring.arrays import Array, Floats

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MOVE_DATA = ("Gather", "Squeeze", "Transpose", "Unsqueeze")
"""The operators that ONNX Runtime's CPU provider has in BF16."""

_LONG = {"tokens": 4096, "image_tokens": 512}
"""Above these sizes, attention is computed in `_PARTS` parts."""
_PARTS = 16

Edit = Callable[[ir.Graph], None]
Compute = Callable[[Mapping[str, Array]], dict[str, Floats]]


class PlainBackend(CpuBackend):
    """Runs the CPU graphs as a machine without the C kernels does."""

    use_kernels = False


class TwinBackend(CpuBackend):
    """Runs the engine graphs' FP32 twins."""

    variant: Variant = "fp32"

    def __init__(self, bundle: Bundle, kind: EngineKind = "staged") -> None:
        super().__init__(bundle)
        self.graphs = bundle.graphs(self.variant, kind)
        self._mixers = {graph.name for graph in bundle.manifest.split_graphs if graph.mixer}
        self._long = False

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        long = any(map(is_long, axes))
        if long != self._long:
            self.unload()
            self._long = long
        return super()._run(program, axes)

    def _open(self, graph: str) -> "InferenceSession":
        edits = [emulate_bf16, *([split_attention] if self._long else [])]
        return _session(self._folder, self.graphs[graph], edits)


class PaddedTwin(TwinBackend):
    """Runs the twins at the sizes that engines are run at, which shows that the padding changes nothing."""

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        (step,), (sizes,) = program.steps, axes
        if step.graph in self._mixers:  # kernels touch only real tokens
            return super()._run(program, axes)
        file, padded, feed = self.graphs[step.graph], bucketed(sizes, self.limits), step.feed({})

        def padding(spec: TensorSpec) -> list[int]:
            return [padded[axis] - sizes[axis] if isinstance(axis, str) else 0 for axis in spec.shape]

        inputs = {spec.name: np.pad(feed[spec.name], [(0, n) for n in padding(spec)]) for spec in file.inputs}
        outputs = super()._run(Program((replace(step, inputs=inputs),), program.fetch), [padded])
        specs = step.outputs(file)
        return {name: values[: len(values) - padding(specs[name])[0]] for name, values in outputs.items()}


class Bf16Emulation(TwinBackend):
    """Runs the BF16 engine graphs, rounding wherever an engine would."""

    variant = "bf16"
    precision = Precision.BF16


def open_graph(bundle: Bundle, file: GraphFile, *edits: Edit) -> Compute:
    """Load an edited graph, as a function from its inputs to all its outputs."""
    session = _session(bundle.folder, file, edits)
    names = [output.name for output in session.get_outputs()]

    def compute(feed: Mapping[str, Array]) -> dict[str, Floats]:
        with failing_as_backend_error(f"run {file.path}"):
            return {name: each.copy() for name, each in zip(names, session.run(None, feed), strict=True)}

    return compute


def add_output(graph: ir.Graph, value: ir.Value | None, name: str) -> None:
    """Make a value inside a graph a further output, in FP32."""
    output = ir.val(name, ir.DataType.FLOAT)
    graph.append(ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT)}, outputs=[output]))
    graph.outputs.append(output)


def _session(folder: Path, file: GraphFile, edits: Sequence[Edit]) -> "InferenceSession":
    model = read_graph(folder / file.path, Path(file.path).name)
    for edit in edits:
        edit(model.graph)
    for value in (value for node in model.graph for value in node.outputs if not value.is_graph_output()):
        value.type = value.shape = None  # ONNX Runtime infers them for the edited graph
    weights = [folder / name for name in file.weights]
    return cpu_session(folder / file.path, ir.to_proto(model).SerializeToString(), weights)


def read_graph(path: Path, name: str) -> ir.Model:
    """Read a graph without its weights."""
    try:
        return ir.load(path, format="protobuf")
    except (DecodeError, ir.serde.SerdeError) as error:
        raise BackendError(f"Graph {name} is not an ONNX file. Export it again.") from error


def is_cast_to_bf16(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BFLOAT16


def _cross_in_fp32(graph: ir.Graph) -> None:
    """Make the graph take and give its BF16 tensors as FP32, as a backend's host arrays are."""
    for value in (value for value in graph.inputs if value.dtype == ir.DataType.BFLOAT16):
        uses, value.dtype = list(value.uses()), ir.DataType.FLOAT
        cast = _cast(value, ir.DataType.BFLOAT16, f"{value.name}/rounded")
        graph.insert_before(graph[0], cast)
        for node, index in uses:
            node.replace_input_with(index, cast.outputs[0])
    for index, value in enumerate(graph.outputs):
        if value.dtype == ir.DataType.BFLOAT16:
            name, value.name = str(value.name), f"{value.name}/rounded"
            graph.append(cast := _cast(value, ir.DataType.FLOAT, name))
            graph.outputs[index] = cast.outputs[0]
            cast.outputs[0].dtype, cast.outputs[0].shape = ir.DataType.FLOAT, value.shape


def emulate_bf16(graph: ir.Graph) -> None:
    """Do all arithmetic on BF16 tensors in FP32 and round the result, as tensor cores do."""
    _cross_in_fp32(graph)
    bf16 = {name for name, weight in graph.initializers.items() if weight.dtype == ir.DataType.BFLOAT16}
    for node in list(graph):
        on_bf16 = {i: value for i, value in enumerate(node.inputs) if value and value.name in bf16}
        if not (is_cast_to_bf16(node) if node.op_type == "Cast" else on_bf16):
            continue
        result = str(node.outputs[0].name)
        bf16.add(result)
        if node.op_type in ("Cast", *_MOVE_DATA):
            continue
        casts = {i: _cast(value, ir.DataType.FLOAT, f"{result}/input{i}") for i, value in on_bf16.items()}
        inputs = [casts[i].outputs[0] if i in casts else value for i, value in enumerate(node.inputs)]
        in_fp32 = _copy(node, inputs, f"{result}/unrounded")
        _replace(
            graph, node, [*casts.values(), in_fp32, _cast(in_fp32.outputs[0], ir.DataType.BFLOAT16, result)]
        )


def is_long(sizes: Mapping[str, int]) -> bool:
    return any(sizes.get(axis, 0) > size for axis, size in _LONG.items())


def split_attention(graph: ir.Graph) -> None:
    """Compute each Attention for a part of its queries at a time.

    ONNX Runtime holds all of a node's scores at once: 10 GB for 8 heads and 16,384 tokens.
    """
    for node in [node for node in graph if node.op_type == "Attention"]:
        (query, key, value, mask), result = node.inputs, node.outputs[0].name
        queries, masks = _split(query, f"{result}/q"), _split(mask, f"{result}/mask")
        parts = [
            _copy(node, [queries.outputs[i], key, value, masks.outputs[i]], f"{result}/part{i}")
            for i in range(_PARTS)
        ]
        joined = ir.node("Concat", [part.outputs[0] for part in parts], {"axis": 2})
        _replace(graph, node, [queries, masks, *parts, joined])


def _cast(value: ir.Value, dtype: ir.DataType, output: str) -> ir.Node:
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[ir.Value(name=output)])


def _split(value: ir.Value | None, prefix: str) -> ir.Node:
    outputs = [ir.Value(name=f"{prefix}{i}") for i in range(_PARTS)]
    return ir.node("Split", [value], {"axis": 2, "num_outputs": _PARTS}, outputs=outputs)


def _copy(node: ir.Node, inputs: Sequence[ir.Value | None], output: str) -> ir.Node:
    return ir.node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=[ir.Value(name=output)])


def _replace(graph: ir.Graph, old: ir.Node, new: Sequence[ir.Node]) -> None:
    """Put `new` in the place of `old`. The last of them gives its output."""
    ir.convenience.replace_nodes_and_values(graph, old, [old], new, old.outputs, new[-1].outputs)
