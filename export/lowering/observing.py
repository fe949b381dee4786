"""Lowers to a CPU graph that also puts out the rows which its large products multiply."""

import onnx_ir as ir
from onnx_ir import Value

from s1rt.export.lowering.base import FLOAT
from s1rt.export.lowering.cpu import CpuLowering


class ObservingLowering(CpuLowering):
    """Its further outputs follow the module's own, in the order of `matrices`."""

    def __init__(self) -> None:
        super().__init__()
        self.matrices: dict[Value, list[str]] = {}
        """The names of the weights that multiply each tensor of rows."""

    def project(self, rows: Value, weight: Value) -> Value:
        self.matrices.setdefault(rows, []).append(str(weight.name))
        return super().project(rows, weight)

    def gated_mlp(self, rows: Value, gate: Value, up: Value, down: Value) -> Value:
        """Without the loop, which would hide the inner rows."""
        return self.project(self.swiglu(self.op, self.project(rows, gate), self.project(rows, up)), down)

    def finish(self) -> ir.Model:
        for number, rows in enumerate(self.matrices):
            output = self.op.Identity(rows)
            output.type = ir.TensorType(FLOAT)
            self.builder.add_output(output, f"rows{number}")
        return super().finish()
