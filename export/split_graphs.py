"""Writes the split graphs and the mixers. They read their weights from the stages' files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import torch

from s1rt.export.backbones.contract import Place, TraceableBackbone, shift_layer
from s1rt.export.checkpoint.graphs import GraphSource
from s1rt.export.checkpoint.tensors import Weight
from s1rt.export.graphs import append_weight, write_variant
from s1rt.export.lowering.engine import EngineLowering
from s1rt.export.lowering.plain import PlainLowering
from s1rt.export.tracing.trace import trace
from s1rt.runtime.bundle.manifest import Graph, Variant

_DTYPES: dict[Variant, ir.DataType] = {"fp32": ir.DataType.FLOAT, "bf16": ir.DataType.BFLOAT16}

_Stored = Mapping[Variant, Mapping[str, ir.TensorProtocol]]
"""Where each variant stores the backbone's weights, by names whose layers count through the whole model."""


def write_split_graphs(
    backbone: TraceableBackbone, stages: Sequence[GraphSource], staged: Path, folder: Path
) -> Iterator[Graph]:
    """Write them to `folder`, for use beside the stages' graphs in `staged`. Yields their entries."""
    layers = backbone.stages()
    weights = {shift_layer(n, layers[s.name].start): w for s in stages for n, w in s.weights.items()}
    stored: _Stored = {
        variant: {
            shift_layer(name, layers[stage.name].start): value.const_value
            for stage in stages
            for name, value in ir.load(staged / f"{stage.name}.{variant}.onnx").graph.initializers.items()
            if name in stage.weights and value.const_value is not None
        }
        for variant in _DTYPES
    }
    stage_before = {own.stop: name for name, own in layers.items()}
    count = max(stage_before)
    for index in range(count + 1):
        yield replace(_write_split(backbone, index, count, stored, folder), stage=stage_before.get(index))
        if index < count:
            yield _write_mixer(backbone, index, weights, folder)


def _write_split(backbone: TraceableBackbone, index: int, count: int, stored: _Stored, folder: Path) -> Graph:
    name, layers = f"split{index}", range(max(index - 1, 0), min(index + 1, count))
    place: Place = "first" if index == 0 else "last" if index == count else "middle"
    with torch.device("meta"):
        module = backbone.split(layers, place)
    variants = {}
    for variant, dtype in _DTYPES.items():
        weights = {
            own: _renamed(stored[variant][shift_layer(own, layers.start)], own)
            for own, _ in module.named_parameters()
        }
        variants[variant] = write_variant(
            name, variant, EngineLowering(dtype), trace(module), module, weights, folder
        )
    earlier = {"embedded": "input", "hidden": f"split{index - 1}", "mixed": f"mixer{index - 1}"}
    handed_on = (spec.name for spec in module.inputs if spec.name.startswith("mixed_"))
    earlier |= {own: f"split{index - 1}.{own.removeprefix('mixed_')}" for own in handed_on}
    sources = {spec.name: earlier[spec.name] for spec in module.inputs if spec.name in earlier}
    return Graph(name, "split", variants, sources)


def _write_mixer(
    backbone: TraceableBackbone, index: int, tensors: Mapping[str, Weight], folder: Path
) -> Graph:
    name = f"mixer{index}"
    with torch.device("meta"):
        module = backbone.mixer(index)
    # A mixer's weight has a file to itself, which the kernels read as it is.
    weights = {
        own: append_weight(
            folder / f"{name}.bin", own, tensors[f"layers.{index}.{module.stored_as}"], torch.float32
        )
        for own, _ in module.named_parameters()
    }
    variants = {
        variant: write_variant(name, variant, PlainLowering(dtype), trace(module), module, weights, folder)
        for variant, dtype in _DTYPES.items()
    }
    sources = {spec.name: f"split{index}.{spec.name}" for spec in module.inputs}
    return Graph(name, "mixer", variants, sources, mixer=module.mixer)


def _renamed(tensor: ir.TensorProtocol, name: str) -> ir.ExternalTensor:
    assert isinstance(tensor, ir.ExternalTensor)
    return ir.ExternalTensor(
        tensor.location, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=name
    )
