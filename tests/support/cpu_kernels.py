"""Graphs of one ONNX function each, with seeded inputs at awkward sizes."""

from functools import partial

import numpy as np
import onnx_ir as ir

from s1rt.export.lowering.base import FLOAT
from s1rt.export.lowering.cpu import CpuLowering
from s1rt.export.lowering.int8 import quantise_rows
from s1rt.export.tracing.ops import floats
from s1rt.runtime.execution.tables import IndexTables
from tests.support.check_kernels import session_for
from tests.support.trees import pieces_of, tree_of

FOREST = (33, 1, 70, 2), (1, 0), (2, 3, 1), (520, 31, 33), (64, 0)
TEXTS = [(length, 0) for length in (1, 7, 32, 33, 65, 300)]


def case(build, forest=FOREST, conv_width=4, **widths):
    """`widths` gives each input's axes after its tokens, or in a list all of its axes."""
    tables = IndexTables(pieces_of(*(tree_of(*lengths) for lengths in forest)), conv_width)
    random, lowering = np.random.default_rng(0), CpuLowering()
    shapes = {name: own if isinstance(own, list) else (tables.length, *own) for name, own in widths.items()}
    feed = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs = [
        lowering.input(floats(name, *(f"{name}{n}" for n in range(x.ndim)))) for name, x in feed.items()
    ]
    for number, output in enumerate(outputs := build(lowering, *inputs)):
        output.type = ir.TensorType(FLOAT if output is outputs[-1] else ir.DataType.UINT8)
        lowering.builder.add_output(output, f"output{number}")
    feed |= {spec.name: getattr(tables, spec.name) for spec in lowering.input_specs if spec.name not in feed}
    return ir.to_proto(lowering.finish()).SerializeToString(), feed


def delta_rule(key_heads=2, heads=4, keys=20, values=40, conv_width=4, forest=FOREST):
    sizes = {"key_heads": key_heads, "key_size": keys, "value_heads": heads, "value_size": values}

    def build(lowering, qkv, z, scales, *others):
        lowering.unscaled[z] = z, scales
        lowering.project = lambda rows, weight: rows
        taps, log_decay, beta, norm = others
        settings = sizes | {"keep_fp32": 0, "epsilon": 1e-3, "conv_width": conv_width}
        return [lowering.delta_mixer(qkv, None, taps, log_decay, beta, z, norm, **settings)]

    channels = 2 * key_heads * keys + heads * values
    shapes = {"qkv": (channels,), "z": (heads * values,), "scales": (1,), "taps": [channels, 1, conv_width]}
    model, feed = case(build, forest, conv_width, **shapes, log_decay=(heads,), beta=(heads,), norm=[values])
    return model, feed | {"log_decay": -(feed["log_decay"] ** 6) / 9, "beta": 1 / (1 + np.exp(feed["beta"]))}


def tree_attention(heads=4, key_heads=2, size=24):
    def build(lowering, *inputs):
        return [lowering.tree_attention(*inputs, heads=heads, key_heads=key_heads, size=size)]

    return case(build, query=(heads, size), key=(key_heads, size), value=(key_heads, size))


def segment_attention(window, size):
    def build(lowering, *inputs):
        return [lowering.segment_attention(*inputs, heads=3, size=size, window=window, length=0)]

    return case(build, TEXTS, query=(3, size), key=(3, size), value=(3, size))


def quantise(width):
    def build(lowering, *inputs):
        return lowering.call(lowering.op, "Quantise", partial(quantise_rows, channels=width), inputs)

    return case(build, TEXTS, rows=(width,), factors=[width])


def swiglu(width):
    def build(lowering, gate, up, scales):
        lowering.unscaled[gate] = gate, lowering.op.Mul(scales, 40.0)  # far into both tails
        return [lowering.swiglu(lowering.op, gate, up)]

    return case(build, TEXTS, gate=(width,), up=(width,), scales=(1,))


CASES = {
    "delta rule": delta_rule,
    "delta rule of published sizes": partial(delta_rule, 1, 1, 128, 128),
    "delta rule of odd sizes": partial(delta_rule, 3, 3, 7, 5, 6),
    "delta rule of one token": partial(delta_rule, conv_width=2, forest=[(1, 0)]),
    "tree attention": tree_attention,
    "tree attention of published sizes": partial(tree_attention, 4, 1, 256),
    "whole texts": partial(segment_attention, 0, 64),
    "narrow window": partial(segment_attention, 3, 7),
    "wide window": partial(segment_attention, 64, 20),
    **{f"quantise {width}": partial(quantise, width) for width in (7, 64, 200)},
    **{f"swiglu {width}": partial(swiglu, width) for width in (3, 100)},
}


def save_cases(folder):
    """Write each case's graph, its inputs, and what the function's own body gives."""
    for name, make in CASES.items():
        model, feed = make()
        (folder / f"{name}.onnx").write_bytes(model)
        np.savez(folder / f"{name}.in.npz", **feed)
        np.savez(folder / f"{name}.out.npz", *session_for(model, None).run(None, feed))
    return folder
