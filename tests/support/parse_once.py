"""Keeps two results that onnxscript 0.7 parses again and again. They are a third of a tiny model's export."""

import functools

from onnx_ir.schemas import OpSignature
from onnxscript._framework_apis import torch_2_11


def install():
    signatures, parse = {}, OpSignature.from_op_schema

    def from_op_schema(schema):
        key = schema.domain, schema.name, schema.since_version
        if key not in signatures:
            signatures[key] = parse(schema)
        return signatures[key]

    OpSignature.from_op_schema = staticmethod(from_op_schema)  # called for each node that is lowered
    torch_2_11.get_torchlib_ops = functools.cache(torch_2_11.get_torchlib_ops)  # called for each trace
