"""Runs the engine graphs, and their FP32 twins, on the CPU."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import onnx
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto
from onnx.helper import make_node

from s1rt.runtime.backends.contract import Program
from s1rt.runtime.backends.ort.cpu import CpuBackend, cpu_session
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Variant
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BackendError
from s1rt.scoring.arrays import Floats

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MOVE_DATA = ("Gather", "Squeeze", "Transpose", "Unsqueeze")
"""The operators that ONNX Runtime's CPU provider has in BF16."""

_LONG = {"tokens": 4096, "image_tokens": 512}
_PARTS = 16


class TwinBackend(CpuBackend):
    variant: Variant = "fp32"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._long = False

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        long = any(sizes.get(axis, 0) > size for sizes in axes for axis, size in _LONG.items())
        if long != self._long:
            self.close()
            self._long = long
        return super()._run(program, axes)

    def _open(self, graph: str) -> "InferenceSession":
        path = self._folder / self.graphs[graph].path
        model = read_graph(path.read_bytes(), graph)
        nodes = list(_with_bf16_by_rounding(model.graph))
        if self._long:
            nodes = [new for node in nodes for new in _with_attention_in_parts(node)]
        del model.graph.node[:], model.graph.value_info[:]
        model.graph.node.extend(nodes)
        return cpu_session(path, model.SerializeToString(), self._weights(graph))


class RoundingBackend(TwinBackend):
    variant = "bf16"
    precision = Precision.BF16


def read_graph(content: bytes, name: str) -> onnx.ModelProto:
    try:
        return onnx.load_from_string(content)
    except DecodeError as error:
        raise BackendError(f"Graph {name} is not an ONNX file. Export it again.") from error


def _with_bf16_by_rounding(graph: onnx.GraphProto) -> Iterator[NodeProto]:
    """BF16 tensors stay BF16, but arithmetic on them is done in FP32 and rounded, as tensor cores do."""
    narrow = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.BFLOAT16}
    for original in graph.node:
        node = NodeProto()
        node.CopyFrom(original)
        result = node.output[0]
        if node.op_type == "Cast":
            is_narrow = onnx.helper.get_node_attr_value(node, "to") == TensorProto.BFLOAT16
        else:
            is_narrow = not narrow.isdisjoint(node.input)
        if is_narrow:
            narrow.add(result)
        if not is_narrow or node.op_type in ("Cast", *_MOVE_DATA):
            yield node
            continue
        for index, name in enumerate(node.input):
            if name in narrow:
                node.input[index] = f"{result}/input{index}"
                yield make_node("Cast", [name], [node.input[index]], to=TensorProto.FLOAT)
        node.output[0] = f"{result}/unrounded"
        yield node
        yield make_node("Cast", [node.output[0]], [result], to=TensorProto.BFLOAT16)


def _with_attention_in_parts(node: NodeProto) -> Iterator[NodeProto]:
    """ONNX Runtime holds all of Attention's scores at once: 10 GB for 8 heads and 16,384 tokens."""
    if node.op_type != "Attention":
        yield node
        return
    (query, key, value, mask), result = node.input, node.output[0]
    queries, masks, results = (
        [f"{result}/{kind}{i}" for i in range(_PARTS)] for kind in ("q", "mask", "part")
    )
    yield make_node("Split", [query], queries, axis=2, num_outputs=_PARTS)
    yield make_node("Split", [mask], masks, axis=2, num_outputs=_PARTS)
    for some_queries, their_mask, part in zip(queries, masks, results, strict=True):
        attention = make_node("Attention", [some_queries, key, value, their_mask], [part])
        attention.attribute.extend(node.attribute)
        yield attention
    yield make_node("Concat", results, [result], axis=2)
