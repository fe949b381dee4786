"""Counts the engine graphs' arithmetic by precision, and estimates an RTX 4090's floor from it.

    python -m benchmarks.arithmetic BUNDLE benchmarks/workloads/*.json

It needs no GPU, and measures nothing: the times are estimates from the card's published peak rates.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import onnx
from onnx import NodeProto, TensorProto
from rich.console import Console
from rich.table import Table

from s1rt.runtime.backends.contract import Step
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import GraphFile
from s1rt.runtime.bundle.shapes import bucketed, chunks_in, shape_at
from s1rt.runtime.execution.packing import Size, split
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.files.text import Json, read_json
from s1rt.runtime.loading import open_planner

Kind = Literal["BF16 weight products", "BF16 attention", "FP32 products", "FP32 elementwise"]
Shape = tuple[int, ...]

# From NVIDIA's Ada architecture paper: dense BF16 with FP32 accumulation, plain FP32, and memory bandwidth.
BF16_RATE, FP32_RATE, BYTES_PER_SECOND = 165.2e12, 82.6e12, 1008e9

_MOVES_DATA = {
    *("Cast", "Concat", "Constant", "Expand", "Gather", "Identity", "Pad", "Range", "Reshape", "Shape"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
_PER_VALUE = {"RMSNormalization": 4, "LayerNormalization": 7, "Gelu": 8}
"""Operations for each value, where it is not one."""


def count(path: Path, file: GraphFile, sizes: Mapping[str, int]) -> Counter[Kind]:
    """The operations of one run of a graph; a multiply-add is two."""
    model = onnx.load(path, load_external_data=False)
    del model.graph.value_info[:]
    for spec, value in zip(file.inputs, model.graph.input, strict=True):
        for dimension, size in zip(value.type.tensor_type.shape.dim, shape_at(spec, sizes), strict=True):
            dimension.dim_value = size
    return _count_graph(onnx.shape_inference.infer_shapes(model, data_prop=True).graph, {}, sizes)


def _count_graph(
    graph: onnx.GraphProto, outer: Mapping[str, tuple[int, Shape]], sizes: Mapping[str, int]
) -> Counter[Kind]:
    known = {**outer, **{tensor.name: (tensor.data_type, tuple(tensor.dims)) for tensor in graph.initializer}}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        # Inference loses only the length of a Range, and the graphs range over nothing but their tokens.
        shape = tuple(d.dim_value or sizes.get(d.dim_param) or sizes["tokens"] for d in tensor.shape.dim)
        known[value.name] = tensor.elem_type, shape
    total: Counter[Kind] = Counter()
    for node in graph.node:
        if node.op_type == "Scan":
            body = _count_graph(onnx.helper.get_node_attr_value(node, "body"), known, sizes)
            total.update({kind: amount * sizes["chunks"] for kind, amount in body.items()})
        elif node.op_type not in _MOVES_DATA:
            kind, amount = _count_node(node, known)
            total[kind] += amount
    return total


def _count_node(node: NodeProto, known: Mapping[str, tuple[int, Shape]]) -> tuple[Kind, int]:
    (dtype, first), output = known[node.input[0]], math.prod(known[node.output[0]][1])
    if node.op_type == "Attention":  # over the whole mask, which the kernel cannot skip
        return "BF16 attention", 4 * output * known[node.input[1]][1][-2]
    if node.op_type in ("Gemm", "MatMul"):
        return (
            "BF16 weight products" if dtype == TensorProto.BFLOAT16 else "FP32 products",
            2 * output * first[-1],
        )
    return "FP32 elementwise", _PER_VALUE.get(node.op_type, 1) * max(output, math.prod(first))


def _steps_of(
    bundle: Bundle, request: Json, limits: Mapping[str, int]
) -> Iterator[tuple[str, dict[str, int]]]:
    """Each graph that the request runs, with its axes as the TensorRT backend pads them."""
    graphs = bundle.graphs("bf16")

    def axes(step: Step) -> dict[str, int]:
        arrays = ((spec, step.inputs[spec.name]) for spec in graphs[step.graph].inputs)
        pairs = (zip(spec.shape, a.shape, strict=True) for spec, a in arrays if not isinstance(a, str))
        return {axis: size for pair in pairs for axis, size in pair if isinstance(axis, str)}

    for piece in split(open_planner(bundle).plan(request).trees, Size.capacity(limits)):
        sizes: dict[str, int] = {"features": 1}
        for step in Pass([piece], bundle.manifest, graphs).program.steps:
            sizes |= axes(step)
            yield step.graph, bucketed(sizes, limits)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("requests", type=Path, nargs="*")
    arguments = parser.parse_args()
    bundle, build = arguments.bundle, arguments.bundle.manifest.build
    if build is None:
        parser.error("The bundle has no engines. Run `s1rt build` on it.")
    graphs = bundle.graphs("bf16")
    stages = [graph.name for graph in bundle.manifest.graphs if graph.role == "stage"]
    weight_seconds = sum(build.engines[name].weight_bytes for name in stages) / BYTES_PER_SECOND

    plain = {"tokens": 1024, "reads": 1024, "chunks": chunks_in(1024)}
    runs = {"1,024 tokens": [(name, plain) for name in stages]}
    for path in arguments.requests:
        runs[path.stem] = list(_steps_of(bundle, read_json(path, Json), build.profiles[-1].limits))

    kinds: tuple[Kind, ...] = ("BF16 weight products", "BF16 attention", "FP32 products", "FP32 elementwise")
    table = Table("GFLOP", "padded tokens", *kinds, "all else / weight products", "estimated floor", box=None)
    for name, steps in runs.items():
        total: Counter[Kind] = Counter()
        for graph, sizes in steps:
            total += count(bundle.folder / graphs[graph].path, graphs[graph], sizes)
        passes = [sizes["tokens"] for graph, sizes in steps if graph == stages[0]]
        products, attention, *wide = (total[kind] for kind in kinds)
        seconds = (
            max(products / BF16_RATE, len(passes) * weight_seconds)
            + attention / BF16_RATE
            + sum(wide) / FP32_RATE
        )
        amounts = (f"{total[kind] / 1e9:,.1f}" for kind in kinds)
        table.add_row(
            name,
            f"{sum(passes):,}",
            *amounts,
            f"{total.total() / products - 1:.1%}",
            f"{seconds * 1e3:.1f} ms",
        )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
