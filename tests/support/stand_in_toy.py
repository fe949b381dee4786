"""A bundle of small hand-made graphs with the roles and axes of a real one, and programs to run on it."""

import dataclasses
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

from s1rt.engines.build.build import build
from s1rt.runtime.backends.contract import Program, Step
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Backbone, Graph, GraphFile, Manifest, Source, TensorSpec
from s1rt.runtime.files.digests import records_of
from s1rt.store.bundles import write_manifest

HIDDEN, VOCABULARY, PIXELS = 32, 50, 16
ELEMENT_TYPES = {"bf16": onnx.TensorProto.BFLOAT16, "fp32": onnx.TensorProto.FLOAT}

# LOW stands for the type of the weights. Each graph has one, named `weight`.
ENCODER = """(float[image_tokens, 16] pixels) => (float[image_tokens, 32] out) {
    low = Cast<to=LOW>(pixels)  product = MatMul(low, weight)  out = Cast<to=1>(product) }"""
INPUT = """(int32[tokens] ids, float[image_tokens, 32] features, int32[tokens] feature_row)
    => (float[tokens, 32] out) {
    low = Gather(weight, ids)  words = Cast<to=1>(low)
    seen = Gather(features, feature_row)  out = Add(words, seen) }"""
_LAYER = """before = Gather<axis=0>(hidden, previous)  axes = Constant<value_ints=[0]>()
    mixed = ReduceMean<keepdims=0>(before, axes)  low = Cast<to=LOW>(mixed)  product = MatMul(low, weight)
    high = Cast<to=1>(product)  bent = Tanh(high)"""
STAGE = f"""(int32[3, tokens] previous, float[tokens, 32] hidden) => (float[tokens, 32] out) {{
    {_LAYER}  out = Add(hidden, bent) }}"""
LAST_STAGE = f"""(float[tokens, 32] hidden, int32[reads] read, int32[3, tokens] previous)
    => (float[reads, 32] out) {{ {_LAYER}  all = Add(hidden, bent)  out = Gather(all, read) }}"""
HEAD = """(float[reads, 32] hidden, int32[words] word_rows, int32[labels] label_rows)
    => (float[words, labels] out) {
    w = Gather(hidden, word_rows)  l = Gather(hidden, label_rows)  high = Cast<to=1>(weight)
    projected = MatMul(w, high)  across = Transpose(l)  out = MatMul(projected, across) }"""

GRAPHS = {
    "encoder": ("encoder", ENCODER, PIXELS),
    "input": ("input", INPUT, VOCABULARY),
    "stage0": ("stage", STAGE, HIDDEN),
    "stage1": ("stage", LAST_STAGE, HIDDEN),
    "head": ("head", HEAD, HIDDEN),
}


def toy_bundle(folder: Path, *, window=4096, texts=None, reseed=()) -> Bundle:
    """`texts` replaces the text of some graphs, and those in `reseed` get other weights."""
    graphs = []
    for seed, (name, (role, text, rows)) in enumerate(GRAPHS.items()):
        weight = np.random.default_rng([seed, name in reseed]).normal(0, 0.2, (rows, HIDDEN))
        text = (texts or {}).get(name, text)
        fp32 = _write_graph(folder, name, "fp32", text, weight.astype(np.float32))
        bf16 = _write_graph(folder, name, "bf16", text, weight.astype(ml_dtypes.bfloat16))
        graphs.append(Graph(name, role, {"cpu": fp32, "fp32": fp32, "bf16": bf16}))
    manifest = Manifest(
        family="toy",
        source=Source("toy", None, None, "0"),
        tools={},
        backbone=Backbone(HIDDEN, VOCABULARY, window, 4, 2 * HIDDEN * HIDDEN),
        axis_limits={"image_tokens": 100, "words": 600, "labels": 70},
        graphs=tuple(graphs),
        files=records_of(folder),
    )
    write_manifest(folder, manifest)
    return Bundle.open(folder)


def toy_program(tokens, *, image_tokens=0, heads=((5, 3),), fetch_all=False, seed=0) -> Program:
    """A pass of random inputs, with one head step for each (words, labels) in `heads`."""
    rng = np.random.default_rng(seed)

    def indices(bound, *shape):
        return rng.integers(bound, size=shape, dtype=np.int32)

    steps, reads = [], max(1, tokens // 2)
    features = np.zeros((1, HIDDEN), np.float32)
    if image_tokens:
        features = "features"
        steps.append(Step("encoder", {"pixels": rng.random((image_tokens, PIXELS), np.float32)}, features))
    ids, rows = indices(VOCABULARY, tokens), indices(max(1, image_tokens), tokens)
    previous = indices(tokens, 3, tokens)
    steps += [
        Step("input", {"ids": ids, "features": features, "feature_row": rows}, "embedded"),
        Step("stage0", {"hidden": "embedded", "previous": previous}, "middle"),
        Step("stage1", {"hidden": "middle", "previous": previous, "read": indices(tokens, reads)}, "last"),
    ]
    for index, (words, labels) in enumerate(heads):
        inputs = {"hidden": "last", "word_rows": indices(reads, words), "label_rows": indices(reads, labels)}
        steps.append(Step("head", inputs, f"logits{index}"))
    return Program(tuple(steps), tuple(step.output for step in steps if fetch_all or step.graph == "head"))


def with_build(bundle: Bundle, **changes) -> Bundle:
    """The bundle, with other values in the record of its build."""
    record = dataclasses.replace(bundle.manifest.build, **changes)
    return Bundle(bundle.folder, dataclasses.replace(bundle.manifest, build=record))


def built_toy_bundle(folder: Path) -> Bundle:
    """A toy bundle with real engines."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S1RT_CACHE", str(folder / "cache"))
        return build(toy_bundle(folder / "bundle"))


def _write_graph(folder, name, variant, text, weight) -> GraphFile:
    body = text.replace("LOW", str(ELEMENT_TYPES[variant]))
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> {name} {body}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    path, weights = f"graphs/{name}.{variant}.onnx", f"{name}.{variant}.weights"
    (folder / "graphs").mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / path, save_as_external_data=True, location=weights, size_threshold=512)
    inputs = tuple(map(_spec, model.graph.input))
    return GraphFile(path, (f"graphs/{weights}",), inputs, tuple(map(_spec, model.graph.output)))


def _spec(value) -> TensorSpec:
    tensor = value.type.tensor_type
    shape = tuple(axis.dim_param or axis.dim_value for axis in tensor.shape.dim)
    return TensorSpec(value.name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)
