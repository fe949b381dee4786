"""Keeps results that onnxscript 0.7 and torch work out again and again.

They are half of a tiny model's export.
"""

import functools

from onnx_ir.schemas import OpSignature
from onnxscript._framework_apis import torch_2_11


def install():
    from torch._export import utils as export_utils
    from torch.onnx._internal.exporter import _registration

    signatures, parse = {}, OpSignature.from_op_schema

    def from_op_schema(schema):
        key = schema.domain, schema.name, schema.since_version
        if key not in signatures:
            signatures[key] = parse(schema)
        return signatures[key]

    OpSignature.from_op_schema = staticmethod(from_op_schema)  # called for each node that is lowered
    torch_2_11.get_torchlib_ops = functools.cache(torch_2_11.get_torchlib_ops)  # called for each trace

    # torch 2.13 lists every operator of its dispatcher, and builds its registry, again for each trace.
    export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)
    _registration.ONNXRegistry.from_torchlib = staticmethod(
        functools.cache(_registration.ONNXRegistry.from_torchlib)
    )
