"""From a checkpoint to a bundle of graphs and frozen tensors."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from s1rt.export.backbones.contract import TraceableBackbone
from s1rt.export.cache_keys import TOOLS
from s1rt.export.checkpoint.graphs import GraphSource
from s1rt.export.families.open import Checkpoint, write_model_files
from s1rt.export.graphs import GRAPHS, graph_key, take_listing, write_graph
from s1rt.export.int8_graphs import add_int8_graphs, choose_requests
from s1rt.export.reference.freeze import frozen_entry
from s1rt.export.split_graphs import write_split_graphs
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.bundle.bundle import FROZEN, KNOWN_ANSWER, MODEL, Bundle
from s1rt.runtime.bundle.manifest import FORMAT, Graph, Manifest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.packing import trimmed_blocks
from s1rt.runtime.files.digests import FileRecord, records_of
from s1rt.runtime.files.paths import cache_folder
from s1rt.runtime.files.staging import require_disk, same_disk
from s1rt.runtime.files.text import Json, write_json
from s1rt.runtime.known_answer import KnownAnswer
from s1rt.runtime.plan import Mode
from s1rt.runtime.progress import Timeline
from s1rt.store.bundles import write_manifest
from s1rt.store.cache import cached, is_cached, tool_versions
from s1rt.store.frozen.format import FrozenCase
from s1rt.store.frozen.gates import Gates
from s1rt.store.frozen.read import read_frozen
from s1rt.store.outputs import staged_output

_SPLIT_LISTING = "split"


def export(
    checkpoint: Checkpoint,
    output: Path,
    *,
    mode: Mode = "standard",
    precision: str = Precision.FP32,
    smoothing: Mapping[str, Json] | None = None,
    timeline: Timeline | None = None,
) -> Bundle:
    """Write a bundle without engines. An earlier bundle at `output` stays whole until this one is.

    The `precision` "int8" adds INT8 graphs, smoothed with the frozen requests or with those in `smoothing`.
    """
    output = output.resolve()  # "." would not survive the folder's replacement
    timeline, model = timeline or Timeline(), checkpoint.model
    int8 = wants_int8(precision, smoothing is not None)
    chosen = None if smoothing is None else choose_requests(checkpoint, smoothing)
    with staged_output(output, FORMAT) as staging:
        _require_disk(model.graphs, staging, int8)
        files: dict[str, FileRecord] = {}
        graphs = []
        for source in model.graphs:
            with timeline.activity(f"export {source.name}") as activity:
                entry = cached(GRAPHS, graph_key(source), partial(write_graph, source))
                activity.cached = entry.cached
                files |= entry.copy_into(staging, GRAPHS)
            graphs.append(take_listing(staging, files, source.name, Graph))
        with timeline.activity("export the split graphs") as activity:
            stages = [source for source in model.graphs if source.role == "stage"]
            write = partial(_write_split_graphs, model.backbone, stages, staging / GRAPHS)
            entry = cached(GRAPHS, [graph_key(stage) for stage in stages], write)
            activity.cached = entry.cached
            files |= entry.copy_into(staging, GRAPHS)
        split_graphs = take_listing(staging, files, _SPLIT_LISTING, tuple[Graph, ...])

        requests = checkpoint.family.samples("audit" if mode == "audit" else "standard", checkpoint.planner)
        files |= frozen_entry(checkpoint, requests, timeline).copy_into(staging, FROZEN)
        write_model_files(model, staging / MODEL)
        write_json(staging / KNOWN_ANSWER, _known_answer(checkpoint, staging / FROZEN))
        files |= records_of(staging, (f"{MODEL}/{path.name}" for path in (staging / MODEL).iterdir()))

        manifest = Manifest(
            family=checkpoint.family.name,
            source=checkpoint.source,
            tools=tool_versions(*TOOLS),
            backbone=model.backbone.record(),
            axis_limits=dict(model.axis_limits),
            graphs=tuple(graphs),
            split_graphs=split_graphs,
            files=files,
        )
        if int8:
            bundle, offered = Bundle(staging, manifest), len(smoothing or requests)
            manifest = add_int8_graphs(checkpoint, bundle, chosen or requests, offered, timeline)
        manifest = write_manifest(staging, manifest)
    return Bundle(output, manifest)


def wants_int8(precision: str, has_smoothing: bool) -> bool:
    """Say whether these options add INT8 graphs, or fail if they cannot be followed."""
    if precision not in (Precision.FP32, Precision.INT8):
        raise S1rtError(
            f"The precision to export must be fp32 or int8, not {precision!r}. "
            "Every bundle has the graphs of its BF16 engines."
        )
    if precision == Precision.INT8:
        onnx_runtime()  # smoothing runs the FP32 graphs
    elif has_smoothing:
        raise S1rtError("Only INT8 graphs are smoothed. Add `--precision int8`, or leave out the requests.")
    return precision == Precision.INT8


def _write_split_graphs(
    backbone: TraceableBackbone, stages: list[GraphSource], staged: Path, folder: Path
) -> None:
    write_json(folder / f"{_SPLIT_LISTING}.json", list(write_split_graphs(backbone, stages, staged, folder)))


def _known_answer(checkpoint: Checkpoint, folder: Path) -> KnownAnswer:
    """Take the first frozen case, and each later one that is the first to reach a head."""
    frozen = read_frozen(folder)
    assert frozen.gates is not None
    answers, reached = [], set[str]()
    for case in frozen.cases:
        trees = checkpoint.planner.plan(case.request).trees
        heads = {trimmed.head for _, blocks in trimmed_blocks(trees) for trimmed in blocks}
        if not heads <= reached:
            answers.append(_answer_of(case, heads, frozen.gates))
            reached |= heads
    return replace(answers[0], others=tuple(answers[1:]))


def _answer_of(case: FrozenCase, heads: set[str], gates: Gates) -> KnownAnswer:
    rows = max(len(block) for block in case.logits)
    fp32, bf16, int8 = (
        max(gates.at(precision).tensors[head].largest(rows) for head in heads) for precision in Precision
    )
    logits = np.concatenate([block.ravel() for block in case.logits]).tolist()
    return KnownAnswer(case.request, logits, fp32, bf16, int8_limit=int8)


def _require_disk(graphs: tuple[GraphSource, ...], staging: Path, int8: bool) -> None:
    def size(source: GraphSource) -> int:
        """At worst, an FP32 weight is stored a second time in BF16."""
        return sum(
            math.prod(weight.shape) * (2 if weight.is_bf16 else 6) for weight in source.weights.values()
        )

    quantised = int8 * sum(math.prod(weight.shape) for source in graphs for weight in source.weights.values())
    missing = quantised + sum(size(source) for source in graphs if not is_cached(GRAPHS, graph_key(source)))
    require_disk(cache_folder(), missing, "Exporting")
    beside = missing if same_disk(cache_folder(), staging) else 0
    require_disk(staging, sum(map(size, graphs)) + quantised + beside, "Storing the bundle")
