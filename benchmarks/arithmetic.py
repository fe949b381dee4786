"""Counts the arithmetic of a graph or a mixer by precision, and the bytes that a mixer's kernels move."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from s1rt.engines.kernels.launches import CHUNKS_PER_STATE, Launch, buffers_of, launches_of
from s1rt.runtime.bundle.manifest import GraphFile, Mixer
from s1rt.runtime.bundle.shapes import CHUNK, shape_at
from s1rt.runtime.execution.tables import ChunkColumn
from s1rt.scoring.arrays import Ints

Kind = Literal["BF16 weight products", "BF16 attention", "BF16 delta rule", "FP32 products"]
Shape = tuple[int, ...]


def count(path: Path, file: GraphFile, sizes: Mapping[str, int]) -> Counter[Kind]:
    """Count the operations in the products of one run of a graph; a multiply-add is two."""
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
        elif node.op_type in ("Attention", "Gemm", "MatMul"):
            kind, amount = _count_node(node, known)
            total[kind] += amount
    return total


def _count_node(node: NodeProto, known: Mapping[str, tuple[int, Shape]]) -> tuple[Kind, int]:
    (dtype, first), output = known[node.input[0]], math.prod(known[node.output[0]][1])
    if node.op_type == "Attention":  # over the whole mask, which the kernel cannot skip
        return "BF16 attention", 4 * output * known[node.input[1]][1][-2]
    kind: Kind = "BF16 weight products" if dtype == TensorProto.BFLOAT16 else "FP32 products"
    return kind, 2 * output * first[-1]


def count_mixer(mixer: Mixer, chunk_table: Ints) -> Counter[Kind]:
    """Count the operations in a mixer's products as its kernels compute them, in whole tiles."""
    constants = dict(launches_of(mixer)[0].constants)
    if mixer.kind == "segment_attention":
        firsts = chunk_table[:, ChunkColumn.SEGMENT_CHUNKS].astype(np.int64)
        near = np.minimum(firsts, 1 + 2 * -(-mixer.window // CHUNK)) if mixer.window else firsts
        products = 6 if mixer.table_length else 2  # a relative bias takes two more, each twice as wide
        squares = int((firsts * near).sum()) * CHUNK * CHUNK
        return Counter({"BF16 attention": 2 * mixer.heads * squares * products * constants["TILE"]})
    key, value = constants["KEY_TILE"], constants["VALUE_TILE"]
    if mixer.kind == "attention":
        column = dict(zip(ChunkColumn, chunk_table.T.astype(np.int64), strict=True))
        prefix = column[ChunkColumn.PAST_STOP] - column[ChunkColumn.PAST_START]
        seen = prefix + column[ChunkColumn.STOP] - column[ChunkColumn.SEGMENT_START]
        keys = int(np.ceil(seen / constants["STEP"]).sum()) * constants["STEP"]
        return Counter({"BF16 attention": 2 * mixer.heads * CHUNK * keys * (key + value)})
    squares = mixer.key_heads * 2 * CHUNK * CHUNK * key  # Q K' and K K'
    inverse = 2 * (CHUNK.bit_length() - 2) * CHUNK**3
    carried = 3 * CHUNK * key * value + 2 * CHUNK * CHUNK * value
    return Counter({"BF16 delta rule": 2 * len(chunk_table) * (squares + mixer.heads * (inverse + carried))})


def launch_bytes(mixer: Mixer, launch: Launch, chunk_table: Ints) -> int:
    """Count the bytes of the buffers that a launch reads or writes, over the chunks that fall to it."""
    forked = dict(launch.constants).get("FORKED")
    own = chunk_table
    if forked is not None:
        own = chunk_table[(chunk_table[:, ChunkColumn.LOAD_SLOT] > 0) == forked]
    tokens = int((own[:, ChunkColumn.STOP] - own[:, ChunkColumn.START]).sum())
    firsts = own[own[:, ChunkColumn.SEGMENT_CHUNKS] > 0]
    states = int(np.count_nonzero(firsts[:, [ChunkColumn.LOAD_SLOT, ChunkColumn.SAVE_SLOT]]))
    # `carry` reads the values from `output`, and writes its results over them.
    special = {"states": states * CHUNKS_PER_STATE, "output": tokens if forked is None else 2 * tokens}
    return sum(
        buffer.bytes * special.get(name, len(own) if buffer.scratch else tokens)
        for name, buffer in buffers_of(mixer).items()
        if name in dict(launch.pointers)
    )
