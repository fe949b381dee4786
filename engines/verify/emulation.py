"""Runs the engine graphs, and their FP32 twins, on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir
from google.protobuf.message import DecodeError

from s1rt.runtime.backends.contract import Program
from s1rt.runtime.backends.ort.cpu import CpuBackend, cpu_session
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import EngineKind, Variant
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BackendError
from s1rt.scoring.arrays import Floats

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MOVE_DATA = ("Gather", "Squeeze", "Transpose", "Unsqueeze")
"""The operators that ONNX Runtime's CPU provider has in BF16."""

_LONG = {"tokens": 4096, "image_tokens": 512}
"""Above these sizes, attention is computed in `_PARTS` parts."""
_PARTS = 16


class TwinBackend(CpuBackend):
    """Runs the engine graphs' FP32 twins."""

    variant: Variant = "fp32"

    def __init__(self, bundle: Bundle, kind: EngineKind = "staged") -> None:
        super().__init__(bundle)
        self.graphs = bundle.graphs(self.variant, kind)
        self._long = False

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        long = any(sizes.get(axis, 0) > size for sizes in axes for axis, size in _LONG.items())
        if long != self._long:
            self.unload()
            self._long = long
        return super()._run(program, axes)

    def _open(self, graph: str) -> "InferenceSession":
        path = self._folder / self.graphs[graph].path
        model = read_graph(path, graph)
        _cross_in_fp32(model.graph)
        _emulate_bf16(model.graph)
        if self._long:
            _split_attention(model.graph)
        for value in (value for node in model.graph for value in node.outputs if not value.is_graph_output()):
            value.type = value.shape = None  # ONNX Runtime infers them for the edited graph
        return cpu_session(path, ir.to_proto(model).SerializeToString(), self._weights(graph))


class Bf16Emulation(TwinBackend):
    """Runs the BF16 engine graphs, rounding wherever an engine would."""

    variant = "bf16"
    precision = Precision.BF16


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


def _emulate_bf16(graph: ir.Graph) -> None:
    """Do all arithmetic on BF16 tensors in FP32 and round the result, as tensor cores do."""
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


def _split_attention(graph: ir.Graph) -> None:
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
