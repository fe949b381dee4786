"""Lowers to ONNX Runtime's products, with a few ONNX functions between them.

Each function's body says in plain operators what it computes. Where s1rt's C kernels are installed, ONNX
Runtime runs the kernel of the same name in its place (`runtime/backends/ort/kernels`).
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir
from onnx_ir import Value
from onnxscript import OpBuilder

from s1rt.export.lowering.base import FLOAT, DeltaSizes, LayerLowering
from s1rt.export.lowering.plain import PlainLowering, silu
from s1rt.runtime.backends.ort.kernels import DOMAIN
from s1rt.runtime.execution.tables import TILE


class CpuLowering(PlainLowering, LayerLowering):
    def __init__(self) -> None:
        super().__init__()
        self.unscaled: dict[Value, tuple[Value, Value]] = {}
        """For an INT8 product, its sums and its rows' scales. A kernel multiplies those as it reads them."""

    def product(self, op: OpBuilder, rows: Value, weight: Value) -> Value:
        """As `project`, in the graph or loop that `op` builds."""
        return self._fp32_product(op, rows, weight)

    def project(self, rows: Value, weight: Value) -> Value:
        return self.product(self.op, rows, weight)

    def gated_mlp(self, rows: Value, gate: Value, up: Value, down: Value) -> Value:
        """In equal slices of at most a tile, so that the widest tensors stay in the cache."""
        total = self.op.Shape(rows, end=1)
        count = self.op.Div(self.op.Add(total, TILE - 1), TILE)

        def step(op: OpBuilder, index: Value, _: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
            own = op.Slice(rows, *(op.Div(op.Mul(i, total), count) for i in (index, op.Add(index, 1))))
            inner = self.swiglu(op, self.product(op, own, gate), self.product(op, own, up))
            return self.product(op, inner, down), []

        return self.loop(count, step, [])

    def swiglu(self, op: OpBuilder, gate: Value, up: Value) -> Value:
        def body(plain: PlainLowering, *factors: Value) -> Value:
            inner: Value = plain.op.Mul(
                silu(plain.op, plain.op.Mul(*factors[:2])), plain.op.Mul(*factors[2:])
            )
            return inner

        return self.call(op, "Swiglu", body, [*self._factors(gate), *self._factors(up)])[0]

    def look_up(self, indices: Value, table: Value) -> Value:
        rows: Value = self.op.Cast(self.op.Gather(table, indices), to=FLOAT)
        return rows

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
        def body(plain: PlainLowering, *inputs: Value) -> Value:
            op, (by_tap, log_decay, beta, norm) = plain.op, inputs[4:]
            taps = op.Unsqueeze(op.Transpose(by_tap), [1])
            heads = plain.delta_rule(op.Mul(*inputs[:2]), taps, log_decay, beta, **sizes)
            return plain.gated_norm(heads, op.Mul(*inputs[2:4]), norm, epsilon, DeltaSizes(**sizes))

        qkv = self._fp32_product(self.op, rows, weight) if keep_fp32 else self.project(rows, weight)
        by_tap = self.op.Transpose(self.op.Squeeze(taps, [1]))
        inputs = [*self._factors(qkv), *self._factors(z), by_tap, log_decay, beta, norm]
        return self.call(self.op, "DeltaRule", body, inputs, epsilon=epsilon, **sizes)[0]

    def tree_attention(self, query: Value, key: Value, value: Value, **sizes: int) -> Value:
        def body(plain: PlainLowering, query: Value, key: Value, value: Value) -> Value:
            return plain.tree_attention(query, key, value, **sizes)

        return self.call(self.op, "TreeAttention", body, [query, key, value], **sizes)[0]

    def segment_attention(
        self, query: Value, key: Value, value: Value, table: Value | None = None, **sizes: int
    ) -> Value:
        if table is not None:  # the kernel has no relative bias
            return super().segment_attention(query, key, value, table, **sizes)

        def body(plain: PlainLowering, query: Value, key: Value, value: Value) -> Value:
            return plain.segment_attention(query, key, value, None, **sizes)

        return self.call(self.op, "SegmentAttention", body, [query, key, value], **sizes)[0]

    def call(
        self,
        op: OpBuilder,
        name: str,
        body: Callable[..., Value | Sequence[Value]],
        inputs: Sequence[Value],
        **settings: float,
    ) -> Sequence[Value]:
        """Call the function `name`, which `body` defines for these settings.

        The index tables that the body asks for follow the inputs.
        """
        plain, overload = PlainLowering(), "_".join(map(str, settings.values()))
        results = body(plain, *(plain.builder.input(f"input{n}") for n in range(len(inputs))))
        plain.graph.outputs.extend([results] if isinstance(results, Value) else results)
        self.functions.setdefault(
            (name, overload), _as_function(plain.finish().graph, name, overload, settings)
        )
        tables, count = map(self.input, plain.input_specs), len(plain.graph.outputs)
        made = getattr(op, name)(*inputs, *tables, _domain=DOMAIN, _outputs=count, **settings)
        outputs: Sequence[Value] = made if count > 1 else [made]
        outputs[0].producer().overload = overload  # type: ignore[union-attr]
        return outputs

    def _fp32_product(self, op: OpBuilder, rows: Value, weight: Value) -> Value:
        matrix = self.op.Cast(weight, to=FLOAT)  # outside any loop, so that it is folded on loading
        product: Value = op.Gemm(rows, matrix, transB=1)
        return product

    def _factors(self, product: Value) -> tuple[Value, Value]:
        return self.unscaled.get(product) or (product, self._one)

    @cached_property
    def _one(self) -> Value:
        return self.constant(np.ones((1, 1), np.float32))


def _as_function(graph: ir.Graph, name: str, overload: str, settings: dict[str, float]) -> ir.Function:
    """A function may hold no initializers, so they become nodes."""
    for value in [*graph.initializers.values()]:
        constant = ir.node("Constant", [], {"value": value.const_value})
        graph.insert_before(graph[0], constant)
        value.replace_all_uses_with(constant.outputs[0])
        constant.outputs[0].name = graph.initializers.pop(str(value.name)).name
    attributes = [ir.Attr(setting, ir.AttributeType.UNDEFINED, None) for setting in settings]
    return ir.Function(DOMAIN, name, overload, graph=graph, attributes=attributes)
