"""Adds INT8 graphs to a bundle: measures what the products multiply on some requests, and quantises them.

Encoders and heads stay in FP32, and share the CPU graphs' files.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from s1rt.export.cache_keys import runtime_key
from s1rt.export.checkpoint.graphs import GraphSource
from s1rt.export.families.open import Checkpoint
from s1rt.export.graphs import GRAPHS, append_array, append_weight, graph_key, take_listing, write_variant
from s1rt.export.lowering.base import stored_weights_of
from s1rt.export.lowering.int8 import Int8Lowering
from s1rt.export.lowering.observing import ObservingLowering
from s1rt.export.lowering.quantise import channel_energy, smoothing_factors
from s1rt.export.tracing.trace import trace
from s1rt.runtime.api.files import plan_all, with_model
from s1rt.runtime.backends.ort.cpu import cpu_session
from s1rt.runtime.backends.ort.session import failing_as_backend_error
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.bundle.manifest import GraphFile, Manifest
from s1rt.runtime.bundle.shapes import axis_limits, pass_tokens
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.packing import Size, computed_tokens, split
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.files.text import Json, write_json
from s1rt.runtime.plan import Plan
from s1rt.runtime.progress import Timeline
from s1rt.scoring.arrays import Array, Floats
from s1rt.store.cache import cached

ENOUGH_TOKENS = 16_384
"""Smoothing takes no further request once it has this many tokens."""


def choose_requests(checkpoint: Checkpoint, requests: Mapping[str, Json]) -> dict[str, Json]:
    """Check a user's requests, and draw from them at random until there are `ENOUGH_TOKENS`."""
    named = {name: with_model(body, checkpoint.planner.name) for name, body in requests.items()}
    chosen: dict[str, Json] = {}
    tokens = 0
    for name in random.Random(0).sample(list(named), len(named)):
        if tokens < ENOUGH_TOKENS:
            chosen[name] = named[name]
            tokens += computed_tokens(plan_all(checkpoint.planner, {name: named[name]})[name].trees)
    if not chosen:
        raise S1rtError("There are no requests to smooth with. Give at least one.")
    return chosen


def add_int8_graphs(
    checkpoint: Checkpoint, bundle: Bundle, requests: Mapping[str, Json], offered: int, timeline: Timeline
) -> Manifest:
    """Write the graphs into the bundle's folder, and return its manifest with them.

    They are smoothed with `requests`, which were chosen from `offered` ones.
    """
    sources, files = checkpoint.model.graphs, dict(bundle.manifest.files)
    with timeline.activity("measure the activations") as activity:
        plans = [*plan_all(checkpoint.planner, requests).values()]
        tokens = sum(computed_tokens(plan.trees) for plan in plans)
        key = runtime_key(), [*map(graph_key, sources)], _model_files(bundle), repr(requests)
        smoothing = cached("smoothing", key, partial(_write_smoothing, sources, bundle, plans))
        activity.cached = smoothing.cached
        activity.note = f"{len(plans):,} of {offered:,} requests, {tokens:,} tokens"

    graphs = []
    for source, graph in zip(sources, bundle.manifest.graphs, strict=True):
        variant = graph.variants["cpu"]
        if source.role in ("input", "stage"):
            with timeline.activity(f"quantise {source.name}") as activity:
                factors = f"{source.name}.npz"
                write = partial(_write_graph, source, smoothing.folder / factors)
                entry = cached(GRAPHS, (graph_key(source), "int8", smoothing.files.get(factors)), write)
                activity.cached = entry.cached
                files |= entry.copy_into(bundle.folder, GRAPHS)
            variant = take_listing(bundle.folder, files, source.name, GraphFile)
        graphs.append(replace(graph, variants={**graph.variants, "int8": variant}))
    return replace(bundle.manifest, graphs=tuple(graphs), files=files)


def _model_files(bundle: Bundle) -> list[str]:
    """Identify the tokenizer and settings, which turn the requests into tokens."""
    return [bundle.manifest.files[name].sha256 for name in bundle.files_under(MODEL)]


def _write_smoothing(sources: Sequence[GraphSource], bundle: Bundle, plans: list[Plan], folder: Path) -> None:
    """Run the plans through the FP32 graphs, one graph at a time, and write each stage's factors."""
    manifest, graphs = bundle.manifest, bundle.graphs("cpu")
    capacity = Size.capacity(axis_limits(manifest, pass_tokens(manifest.backbone)))
    pieces = [piece for plan in plans for piece in split(plan.trees, capacity)]
    outputs: dict[Pass, dict[str, Array]] = {Pass([piece], manifest, graphs): {} for piece in pieces}
    for source in (source for source in sources if source.role != "head"):
        energies = _run_observed(source, bundle.folder, graphs[source.name], outputs)
        factors: dict[str, Floats] = {}
        for names, energy in energies.items():
            matrices = (source.weights[name].read().numpy() for name in names)
            factors |= dict.fromkeys(names, smoothing_factors(energy, matrices))
        if factors:
            np.savez(folder / f"{source.name}.npz", allow_pickle=False, **factors)


def _run_observed(
    source: GraphSource, folder: Path, file: GraphFile, outputs: dict[Pass, dict[str, Array]]
) -> dict[tuple[str, ...], Floats]:
    """Advance each pass by one graph. Returns the `channel_energy` before each group of matrices."""
    lowering, rewritten = ObservingLowering(), None
    if source.role == "stage":
        stored = ir.load(folder / file.path).graph.initializers
        weights = {name: tensor for name in source.weights if (tensor := stored[name].const_value)}
        model = lowering.lower(trace(source.module), source.module, weights)
        rewritten = ir.to_proto(model).SerializeToString()
    session = cpu_session(folder / file.path, rewritten, [folder / name for name in file.weights])
    energies: dict[tuple[str, ...], Floats] = {}
    for packed, earlier in outputs.items():
        for step in (step for step in packed.program.steps if step.graph == source.name):
            feed = step.feed(earlier)
            if "read_rows" in feed:  # the few rows that heads read would say little about the last layer
                feed["read_rows"] = np.arange(packed.tables.length, dtype=np.int32)
            with failing_as_backend_error(f"run graph {source.name}"):
                output, *observed = session.run(None, feed)
            outputs[packed] = {step.output: output.copy()}
            for names, rows in zip(map(tuple, lowering.matrices.values()), observed, strict=True):
                energies[names] = channel_energy(rows) + energies.get(names, 0)
    return energies


def _write_graph(source: GraphSource, factors: Path, folder: Path) -> None:
    """Write NAME.int8.onnx, all its weights in NAME.int8.bin, and its entry for the manifest."""
    traced, path = trace(source.module), folder / f"{source.name}.int8.bin"
    large = {name for node in traced for name in stored_weights_of(node)}
    weights: dict[str, ir.TensorProtocol] = {
        # The lowering replaces a large weight, so its values are never asked for.
        name: ir.ExternalTensor(path.name, 0, 0, ir.DataType.FLOAT, shape=ir.Shape(weight.shape), name=name)
        if name in large
        else append_weight(path, name, weight, torch.bfloat16 if weight.is_bf16 else torch.float32)
        for name, weight in source.weights.items()
    }
    smoothing = dict(np.load(factors)) if source.role == "stage" else {}
    lowering = Int8Lowering(source.weights, smoothing, partial(append_array, path))
    file = write_variant(source.name, "int8", lowering, traced, source.module, weights, folder)
    write_json(folder / f"{source.name}.json", file)
