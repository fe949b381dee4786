"""What a target must lower, and the walk that rebuilds a traced graph for it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass, RemoveUnusedNodesPass
from onnxscript import GraphBuilder

from s1rt.export.tracing.ops import DOMAIN, Traceable, ints
from s1rt.export.tracing.trace import OPSET
from s1rt.runtime.bundle.manifest import TensorSpec
from s1rt.scoring.arrays import Array

FLOAT, INT32, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL
MICROSOFT = "com.microsoft"
L2_EPSILON = 1e-6
UNSEEN = -1e30
"""The bias of a key that a query must not see."""

_IR_VERSION = 11
_STORED_WEIGHTS = {"project": 1, "look_up": 1, "delta_mixer": 1, "gated_mlp": 3}
"""How many of an operator's inputs, after the first, are weights that it takes in their stored type."""


@dataclass(frozen=True)
class DeltaSizes:
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    conv_width: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def edges(self) -> tuple[int, ...]:
        """Where the queries, the keys and the values start and end among the channels."""
        return 0, self.keys, 2 * self.keys, 2 * self.keys + self.values

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.value_heads // self.key_heads


@dataclass(frozen=True)
class SegmentSizes:
    heads: int
    size: int
    window: int
    """How many tokens a token sees on each side; 0 for all."""
    length: int
    """The longest segment that the table of relative positions serves."""


class Lowering(ABC):
    """Builds one graph. Its abstract methods define the operators of `ops`; tensors are FP32 unless noted."""

    def __init__(self, compute_dtype: ir.DataType = FLOAT) -> None:
        """With FLOAT as `compute_dtype`, a graph has the same nodes as with BFLOAT16, but none rounds."""
        self._compute_dtype = compute_dtype
        self._cast_values: dict[Value, Value] = {}
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET})
        self.builder = GraphBuilder(self.graph)
        self.op = self.builder.op
        self._inputs: dict[TensorSpec, Value] = {}
        self._bodies = itertools.count()
        self.functions: dict[tuple[str, str], ir.Function] = {}

    @abstractmethod
    def tree_attention(self, query: Value, key: Value, value: Value, **sizes: int) -> Value:
        """Each token attends to its own path. All tensors are [tokens, heads or key heads, size]."""

    @abstractmethod
    def full_attention(
        self, query: Value, key: Value, value: Value, valid: Value, *, heads: int, size: int
    ) -> Value:
        """Each row of [rows, heads, size] attends to all those whose `valid` is not zero."""

    @abstractmethod
    def segment_attention(
        self, query: Value, key: Value, value: Value, table: Value | None = None, **sizes: int
    ) -> Value:
        """Each token attends to its segment in both directions. `sizes` are those of `SegmentSizes`.

        `table` [2, heads, 2 * length, size] holds a vector for each offset from 1 - length to length. Before
        scaling, a pair's score gains query · table[0] at the key's offset from the query, and key · table[1]
        at the query's offset from the key.
        """

    def gated_norm(self, heads: Value, z: Value, norm: Value, epsilon: float, size: DeltaSizes) -> Value:
        """Norm each of [tokens, value heads, value size], and multiply by SiLU(z), which is flat."""
        normed = self.op.Reshape(self.op.RMSNormalization(heads, norm, epsilon=epsilon), [-1, size.values])
        gated: Value = self.op.Mul(normed, self.op.Mul(z, self.op.Sigmoid(z)))
        return gated

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(self._inputs)

    def input(self, spec: TensorSpec) -> Value:
        if spec not in self._inputs:
            self._inputs[spec] = self.builder.input(spec.name, _dtype(spec), spec.shape)
        return self._inputs[spec]

    def declared(self, spec: TensorSpec) -> TensorSpec:
        """Give a module's input or output the type that it has in this graph."""
        return replace(spec, dtype=spec.host_dtype) if self._compute_dtype == FLOAT else spec

    def to_compute_dtype(self, value: Value) -> Value:
        if value not in self._cast_values:
            self._cast_values[value] = self.op.Cast(value, to=self._compute_dtype)
        return self._cast_values[value]

    def to_fp32(self, value: Value) -> Value:
        fp32: Value = self.op.Cast(value, to=FLOAT)
        self._cast_values[fp32] = value  # so that the way back needs no node
        return fp32

    def table(self, name: str, *shape: int | str) -> Value:
        """One of the index tables of `IndexTables`, as a further input of the graph."""
        return self.input(ints(name, *shape))

    def constant(self, array: Array) -> Value:
        return self.builder.initializer(
            ir.tensor(array), f"constant_{len(self.graph.initializers)}", qualify=False
        )

    def zeros(self, *shape: int) -> Value:
        zeros: Value = self.op.Expand(self.constant(np.zeros((), np.float32)), list(shape))
        return zeros

    def body(
        self, build: Callable[..., Sequence[Value]], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> ir.Graph:
        """The body of a loop or a branch. Its values get a scope, as ONNX forbids shadowing."""
        scope = f"body{next(self._bodies)}"
        for value in (*inputs, *outputs):
            value.name = f"{scope}.{value.name}"
        self.builder.push_module(scope)
        try:
            return self.builder.subgraph(build, inputs, outputs, name=scope)
        finally:
            self.builder.pop_module()

    def lower(
        self, traced: ir.Graph, module: Traceable, weights: Mapping[str, ir.TensorProtocol]
    ) -> ir.Model:
        """Copy a traced graph node by node, with its weights bound and its custom operators lowered."""
        stored = {name: self.builder.initializer(tensor, name) for name, tensor in weights.items()}
        values = {spec.name: self.input(self.declared(spec)) for spec in module.inputs}
        values |= {s.name: self.to_fp32(values[s.name]) for s in module.inputs if s.dtype == "bfloat16"}
        values |= {name: self.op.Cast(weight, to=FLOAT) for name, weight in stored.items()}
        for name, initializer in traced.initializers.items():
            assert initializer.const_value is not None
            values[name] = self.constant(initializer.const_value.numpy())

        for node in traced:
            inputs = [value and values[str(value.name)] for value in node.inputs]
            for index, weight in enumerate(stored_weights_of(node), 1):
                inputs[index] = stored.get(weight, inputs[index])
            if node.domain == DOMAIN:
                sizes = {name: attribute.value for name, attribute in node.attributes.items()}
                outputs: Sequence[Value] = [getattr(self, node.op_type)(*inputs, **sizes)]
            else:
                outputs = [Value(name=f"traced.{value.name}", type=value.type) for value in node.outputs]
                copy = ir.Node(
                    "", node.op_type, inputs, node.attributes.values(), outputs=outputs, name=node.name
                )
                self.graph.append(copy)
            values |= {str(old.name): new for old, new in zip(node.outputs, outputs, strict=True)}
        for spec, traced_output in zip(module.outputs, traced.outputs, strict=True):
            output = values[str(traced_output.name)]
            output = self.to_compute_dtype(output) if spec.dtype == "bfloat16" else output
            output.type, output.shape = ir.TensorType(_dtype(self.declared(spec))), ir.Shape(spec.shape)
            self.builder.add_output(output, spec.name)
        return self.finish()

    def finish(self) -> ir.Model:
        """Make a model of the graph, once it has its outputs."""
        self.graph.name = "s1rt"
        for domain in {node.domain for node in self.graph.all_nodes()}:
            self.graph.opset_imports.setdefault(domain, 1)
        model = ir.Model(
            self.graph, ir_version=_IR_VERSION, producer_name="s1rt", functions=[*self.functions.values()]
        )
        RemoveUnusedNodesPass()(model)
        # A node that a loop adds to the outer graph is numbered apart from the body, and may share a name.
        NameFixPass()(model)
        ClearMetadataAndDocStringPass()(model)
        return model


class LayerLowering(Lowering):
    """Also lowers the operators that have large weights, which a mixer's own graph lacks."""

    @abstractmethod
    def project(self, rows: Value, weight: Value) -> Value:
        """rows [n, in] times the transpose of weight [out, in], which has its stored type."""

    @abstractmethod
    def gated_mlp(self, rows: Value, gate: Value, up: Value, down: Value) -> Value:
        """down(SiLU(gate(rows)) * up(rows)), where each weight is applied as in `project`."""

    @abstractmethod
    def look_up(self, indices: Value, table: Value) -> Value:
        """Rows of a table that has its stored type."""

    @abstractmethod
    def delta_mixer(
        self,
        rows: Value,
        weight: Value,
        taps: Value,
        log_decay: Value,
        beta: Value,
        z: Value,
        norm: Value,
        *,
        keep_fp32: int,
        epsilon: float,
        **sizes: int,
    ) -> Value:
        """Projection, causal convolution, SiLU, L2 norms, the gated delta rule, and then `gated_norm`.

        Each token follows its own path. rows and weight are as in `project`, but stay FP32 if `keep_fp32`;
        taps [channels, 1, width]; log_decay and beta [tokens, value heads]; `sizes` as in `DeltaSizes`.
        """


def stored_weights_of(node: ir.Node) -> list[str]:
    """The matrices or the table that follow a traced node's first input, which engines may hold in BF16."""
    if node.domain != DOMAIN or node.attributes.get_int("keep_fp32"):
        return []
    return [str(weight.name) for weight in node.inputs[1:][: _STORED_WEIGHTS.get(node.op_type, 0)] if weight]


def _dtype(spec: TensorSpec) -> ir.DataType:
    return {"int32": INT32, "float32": FLOAT, "bfloat16": ir.DataType.BFLOAT16}[spec.dtype]
