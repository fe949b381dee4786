"""Writes one graph in its three variants, with each weight stored once per precision."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx_ir as ir
import torch

from s1rt.export.cache_keys import code_key
from s1rt.export.checkpoint.graphs import GraphSource
from s1rt.export.checkpoint.tensors import Weight, raw_bytes
from s1rt.export.lowering.base import Lowering, stored_weights_of
from s1rt.export.lowering.cpu import CpuLowering
from s1rt.export.lowering.engine import EngineLowering
from s1rt.export.tracing.ops import Traceable
from s1rt.export.tracing.trace import trace
from s1rt.runtime.bundle.manifest import Graph, GraphFile, Variant
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.files.digests import FileRecord
from s1rt.runtime.files.text import read_json, write_json
from s1rt.scoring.arrays import Array

T = TypeVar("T")

GRAPHS = "graphs"
"""The bundle's folder for graphs and their weights."""

_ALIGNMENT = 4096
"""So that ONNX Runtime can map a tensor rather than read it."""


def graph_key(source: GraphSource) -> object:
    return code_key(), source.name, type(source.module).__name__, source.module.settings, source.digests


def write_graph(source: GraphSource, folder: Path) -> None:
    """Write NAME.VARIANT.onnx and the weights, and NAME.json, which is the graph's entry in the manifest."""
    traced = trace(source.module)
    large = {name for node in traced for name in stored_weights_of(node)}
    fp32_weights: dict[str, ir.TensorProtocol] = {}
    bf16_weights: dict[str, ir.TensorProtocol] = {}
    for name, weight in source.weights.items():
        if name in large and not weight.is_bf16:
            fp32_weights[name] = append_weight(
                folder / f"{source.name}.fp32.bin", name, weight, torch.float32
            )
            bf16_weights[name] = append_weight(
                folder / f"{source.name}.bf16.bin", name, weight, torch.bfloat16
            )
        else:
            dtype = torch.bfloat16 if weight.is_bf16 else torch.float32
            fp32_weights[name] = bf16_weights[name] = append_weight(
                folder / f"{source.name}.bin", name, weight, dtype
            )

    lowerings: dict[Variant, tuple[Lowering, Mapping[str, ir.TensorProtocol]]] = {
        "cpu": (CpuLowering(), fp32_weights),
        "fp32": (EngineLowering(ir.DataType.FLOAT), fp32_weights),
        "bf16": (EngineLowering(ir.DataType.BFLOAT16), bf16_weights),
    }
    variants = {
        variant: write_variant(source.name, variant, lowering, traced, source.module, weights, folder)
        for variant, (lowering, weights) in lowerings.items()
    }
    write_json(folder / f"{source.name}.json", Graph(source.name, source.role, variants))


def write_variant(
    name: str,
    variant: Variant,
    lowering: Lowering,
    traced: ir.Graph,
    module: Traceable,
    weights: Mapping[str, ir.TensorProtocol],
    folder: Path,
) -> GraphFile:
    """Lower a trace, and save it as NAME.VARIANT.onnx beside the files that hold its weights."""
    model, file = lowering.lower(traced, module, weights), f"{name}.{variant}.onnx"
    ir.save(model, folder / file)
    used = (value.const_value for value in model.graph.initializers.values())
    locations = {str(tensor.location) for tensor in used if isinstance(tensor, ir.ExternalTensor)}
    return GraphFile(
        f"{GRAPHS}/{file}",
        tuple(f"{GRAPHS}/{location}" for location in sorted(locations)),
        lowering.input_specs,
        tuple(map(lowering.declared, module.outputs)),
        Precision.FP32 if variant == "cpu" else Precision(variant),
    )


def take_listing(bundle: Path, files: dict[str, FileRecord], name: str, kind: type[T]) -> T:
    """Read NAME.json, which the cache keeps beside graphs, and drop it from the bundle and `files`."""
    listing = f"{GRAPHS}/{name}.json"
    content = read_json(bundle / listing, kind)
    (bundle / listing).unlink()
    del files[listing]
    return content


def append_weight(path: Path, name: str, weight: Weight, dtype: torch.dtype) -> ir.ExternalTensor:
    offset, length = _append(path, (raw_bytes(slab.to(dtype)) for slab in weight.slabs()))
    onnx_type = ir.DataType.BFLOAT16 if dtype == torch.bfloat16 else ir.DataType.FLOAT
    return ir.ExternalTensor(path.name, offset, length, onnx_type, shape=ir.Shape(weight.shape), name=name)


def append_array(path: Path, name: str, array: Array) -> ir.ExternalTensor:
    offset, length = _append(path, [np.ascontiguousarray(array).data])
    onnx_type = ir.DataType.from_numpy(array.dtype)
    return ir.ExternalTensor(path.name, offset, length, onnx_type, shape=ir.Shape(array.shape), name=name)


def _append(path: Path, parts: Iterable[memoryview]) -> tuple[int, int]:
    """Add one tensor's bytes to a file, and return their offset and length."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.writelines(parts)
        return offset, file.tell() - offset
