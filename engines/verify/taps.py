"""Makes a graph put out some rows of a value inside it, even one in the body of a loop."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import onnx_ir as ir

_ROWS = 16


def tap(graph: ir.Graph, beside: ir.Node, value: ir.Value, name: str) -> None:
    """Add the output `name`: evenly spaced rows of a value that the node `beside` can see, as FP32.

    If that node is in a loop, the output has a further first axis, for the steps.
    """
    scope, numbers = beside.graph, count()
    assert scope is not None

    def add(op: str, inputs: Sequence[ir.Value], attributes: Mapping[str, object] | None = None) -> ir.Value:
        output = ir.Value(name=f"{name}/{next(numbers)}")
        scope.append(ir.node(op, inputs, attributes, outputs=[output]))  # type: ignore[arg-type]
        return output

    def constant(values: object) -> ir.Value:
        return add("Constant", [], {"value": ir.tensor(np.array(values, np.int64))})

    spread = add("Mul", [constant(range(_ROWS)), add("Shape", [value], {"end": 1})])
    rows = add("Gather", [value, add("Div", [spread, constant(_ROWS)])])
    output = add("Cast", [rows], {"to": int(ir.DataType.FLOAT)})
    if scope is not graph:
        output.dtype = ir.DataType.FLOAT
        scope.outputs.append(output)
        (loop,) = (
            node for node in graph if "body" in node.attributes and node.attributes["body"].value is scope
        )
        loop.resize_outputs(len(loop.outputs) + 1)
        output = loop.outputs[-1]
    output.name, output.dtype = name, ir.DataType.FLOAT
    graph.outputs.append(output)
