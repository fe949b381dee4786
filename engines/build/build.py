"""Builds a TensorRT engine from each graph of a bundle, and adds the engines to it."""

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from s1rt.engines.build import worker
from s1rt.engines.build.gpus import RTX_TARGETS, card_named
from s1rt.engines.build.memory import MemoryBudget, memory_summary
from s1rt.engines.build.worker import BuilderOptions, BuilderProcess, BuildJob, Footprint, ShapeRange
from s1rt.engines.kernels.compile import KERNEL_TARGETS, compile_kernels
from s1rt.engines.kernels.launches import KERNELS, require_32_bit_indices
from s1rt.runtime.backends.tensorrt import library as tensorrt_library
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.library import Library, Rtx, library_for
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import (
    Build,
    Engine,
    EngineKind,
    GraphFile,
    Kernel,
    Profile,
    TensorRtFlavour,
)
from s1rt.runtime.bundle.shapes import CHUNK, SHORT_TOKENS, axis_limits, pass_tokens, shape_at
from s1rt.runtime.errors import BackendError, BuildError, BundleError
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.paths import cache_folder
from s1rt.runtime.files.staging import clone_or_copy, require_disk
from s1rt.runtime.files.text import read_json, write_json
from s1rt.runtime.progress import Timeline
from s1rt.store.bundles import require_writable, rewritten, write_manifest
from s1rt.store.cache import CacheEntry, cached, is_cached

ENGINES = "engines"
"""The folder of a bundle, and of the cache, that holds them."""
_log = logging.getLogger("s1rt")
_ENGINE, _FOOTPRINT = "model.engine", "footprint.json"


@dataclass(frozen=True)
class _Recipe:
    """All that an engine depends on: its key in the cache."""

    graph_digest: str
    options: BuilderOptions
    builder: str


@dataclass(frozen=True)
class _Builder:
    version: str
    identity: str
    """Covers the library, our code that drives it, and the GPU if that takes part."""
    targets: tuple[int, ...]
    kernel_targets: tuple[int, ...]


@dataclass(frozen=True)
class _Built:
    entry: CacheEntry
    footprint: Footprint


def build(
    bundle: Bundle,
    *,
    gpu: str = "rtx4090",
    max_tokens: int | None = None,
    flavour: TensorRtFlavour = "rtx",
    engines: EngineKind | None = None,
    timeline: Timeline | None = None,
) -> Bundle:
    """Give a bundle engines for passes of up to `max_tokens` tokens, by default the largest.

    They are split by default, if the bundle has split graphs. `gpu` sets only the memory budget.
    A build that fails leaves the bundle as it was, and the finished engines in the cache.
    """
    # The folder is replaced at the end, after which a relative path such as "." would lead nowhere.
    bundle, timeline = Bundle(bundle.folder.resolve(), bundle.manifest), timeline or Timeline()
    manifest, card, kind = bundle.manifest, card_named(gpu, flavour), _kind(bundle, engines)
    limits = {n: axis_limits(manifest, n) for n in profile_tokens(pass_tokens(manifest.backbone), max_tokens)}
    builder = _builder(flavour, kind)
    _require_files(bundle, kind)
    _budget(bundle, kind, [CHUNK], {}, ()).require_fit(card)  # the weights alone
    recipes = {
        name: _Recipe(
            bundle.graph_digest(graph),
            builder_options(graph, limits.values(), flavour, builder.targets),
            builder.identity,
        )
        for name, graph in bundle.engine_graphs(kind).items()
    }
    _require_storage(bundle, kind, recipes)
    mixers = [graph.mixer for graph in manifest.running_order(kind) if graph.mixer]
    tokens, longest = max(limits.items())
    for mixer in mixers:
        require_32_bit_indices(mixer, tokens, longest["chunks"])
    kernels, files = compile_kernels(mixers, builder.kernel_targets, timeline)
    built: dict[str, _Built] = {}
    check = functools.cache(lambda name: bundle.check([name]))  # split graphs share their weight files
    with contextlib.closing(BuilderProcess()) as process:
        # The backbone comes last. Its graphs are alike, so after the first few the budget is close to final.
        for name, graph in _backbone_last(bundle, kind):
            built[name] = _engine(bundle, name, graph, recipes[name], process, check, timeline)
            budget = _budget(bundle, kind, list(limits), built, kernels)
            if _is_backbone(bundle, name):
                budget.require_fit(card)
    record = Build(
        gpu=card.name,
        flavour=flavour,
        tensorrt_version=builder.version,
        profiles=tuple(Profile(sizes, budget.activation_bytes[n]) for n, sizes in limits.items()),
        engines={
            name: Engine(f"{ENGINES}/{name}.engine", recipe.graph_digest, built[name].footprint.weight_bytes)
            for name, recipe in recipes.items()
        },
        device_bytes=budget.device_bytes(budget.max_tokens),
        targets=builder.targets,
        kind=kind,
        kernels=kernels,
    )
    _log.info("Built the %s engines: %s.", kind, memory_summary(record))
    files |= {engine.path: (built[name].entry, _ENGINE) for name, engine in record.engines.items()}
    return _with_build(bundle, record, files)


def require_builder(gpu: str, flavour: TensorRtFlavour, engines: EngineKind | None = None) -> None:
    """Fail if this machine cannot build such engines for a newly exported bundle."""
    card_named(gpu, flavour)
    _builder(flavour, engines or "split")


def builder_options(
    graph: GraphFile,
    profiles: Iterable[Mapping[str, int]],
    flavour: TensorRtFlavour = "rtx",
    targets: tuple[int, ...] = RTX_TARGETS,
) -> BuilderOptions:
    """Describe how to build a graph, given each profile's `axis_limits`."""
    return BuilderOptions(flavour, targets, tuple(_ranges(graph, limits) for limits in profiles))


def profile_tokens(largest: int, max_tokens: int | None) -> list[int]:
    """The most tokens in a pass under each profile."""
    if max_tokens is None:
        max_tokens = largest
    elif not CHUNK <= max_tokens <= largest:
        raise BuildError(
            f"--max-tokens must be between {CHUNK} and the model's largest pass of {largest}, "
            f"not {max_tokens}."
        )
    return sorted({min(SHORT_TOKENS, max_tokens), max_tokens})


def _ranges(graph: GraphFile, limits: Mapping[str, int]) -> dict[str, ShapeRange]:
    ones = dict.fromkeys(limits, 1)
    usual = {axis: max(1, limit // 4) for axis, limit in limits.items()}
    return {
        s.name: ShapeRange(shape_at(s, ones), shape_at(s, usual), shape_at(s, limits)) for s in graph.inputs
    }


def _kind(bundle: Bundle, asked: EngineKind | None) -> EngineKind:
    if asked == "split" and not bundle.manifest.split_graphs:
        raise BuildError(
            f"{bundle.folder} was exported by an earlier version, and has no split graphs. "
            "Export it again, or use --engines staged."
        )
    return asked or ("split" if bundle.manifest.split_graphs else "staged")


def _builder(flavour: TensorRtFlavour, kind: EngineKind) -> _Builder:
    if kind not in (kinds := get_args(EngineKind)):
        raise BuildError(f"The engines must be {' or '.join(kinds)}, not {kind!r}.")
    library = library_for(flavour, BuildError)
    if kind == "split" and not importlib.util.find_spec("triton"):
        raise BuildError(
            "Split engines need Triton. Install s1rt with its [build] extra, or use --engines staged."
        )
    code = library.version, [inspect.getsource(module) for module in (worker, tensorrt_library)]
    if isinstance(library, Rtx):
        return _Builder(library.version, digest_of(code), RTX_TARGETS, KERNEL_TARGETS)
    device = _local_gpu(library)
    if kind == "split" and device.capability not in KERNEL_TARGETS:
        raise BuildError(
            f"{device.name} is SM{device.capability}, which the kernels of split engines do not support. "
            "Use --engines staged."
        )
    targets = (device.capability,)
    return _Builder(library.version, digest_of(code, device.name), targets, targets)


def _local_gpu(library: Library) -> Device:
    try:
        device = Device()
    except BackendError as cause:
        raise BuildError(
            f"Classic {library.title} builds only on the GPU that it targets. {cause} "
            "`--tensorrt rtx` needs no GPU."
        ) from cause
    device.close()
    return device


def _require_files(bundle: Bundle, kind: EngineKind) -> None:
    """Fail now if a file is absent. Digests are checked only for the graphs that the builder reads."""
    listed = bundle.manifest.files
    needed = {*bundle.graph_files("bf16", kind), *listed} - _built_files(bundle)
    bundle.check(name for name in needed if name not in listed or not (bundle.folder / name).is_file())


def _require_storage(bundle: Bundle, kind: EngineKind, recipes: Mapping[str, _Recipe]) -> None:
    graphs = bundle.engine_graphs(kind)
    missing = [graphs[name] for name, recipe in recipes.items() if not is_cached(ENGINES, recipe)]
    if missing:
        require_writable(bundle)
    require_disk(cache_folder(), _weight_bytes(bundle, missing), "Building the engines")


def _built_files(bundle: Bundle) -> set[str]:
    return {*bundle.files_under(ENGINES), *bundle.files_under(KERNELS)}


def _weight_bytes(bundle: Bundle, graphs: Iterable[GraphFile]) -> int:
    """Count each file once: several split graphs read the same stage's."""
    return sum(bundle.manifest.files[name].size for name in {n for graph in graphs for n in graph.weights})


def _budget(
    bundle: Bundle,
    kind: EngineKind,
    lengths: Sequence[int],
    built: Mapping[str, _Built],
    kernels: tuple[Kernel, ...],
) -> MemoryBudget:
    """Budget a build so far. Until its last engine is built, the weight files stand in for the weights."""
    graphs = bundle.engine_graphs(kind)
    weights = sum(one.footprint.weight_bytes for one in built.values())
    if len(built) < len(graphs):
        weights = max(weights, _weight_bytes(bundle, graphs.values()))
    activations = {
        tokens: max((one.footprint.activation_bytes[index] for one in built.values()), default=0)
        for index, tokens in enumerate(lengths)
    }
    return MemoryBudget(bundle.manifest, weights, activations, kind, kernels)


def _is_backbone(bundle: Bundle, name: str) -> bool:
    return any(g.name == name and g.role in ("stage", "split") for g in bundle.manifest.all_graphs)


def _backbone_last(bundle: Bundle, kind: EngineKind) -> list[tuple[str, GraphFile]]:
    return sorted(bundle.engine_graphs(kind).items(), key=lambda item: _is_backbone(bundle, item[0]))


def _engine(
    bundle: Bundle,
    name: str,
    graph: GraphFile,
    recipe: _Recipe,
    process: BuilderProcess,
    check: Callable[[str], None],
    timeline: Timeline,
) -> _Built:
    def make(folder: Path) -> None:
        for file in (graph.path, *graph.weights):
            check(file)
        paths = bytes(bundle.folder / graph.path), bytes(folder / _ENGINE)
        job = BuildJob(*paths, recipe.graph_digest, recipe.options)
        write_json(folder / _FOOTPRINT, process.build(name, job))

    with timeline.activity(f"build {name}") as activity:
        entry = cached(ENGINES, recipe, make)
        footprint = read_json(entry.folder / _FOOTPRINT, Footprint)
        activity.cached = entry.cached
        activity.note = (
            f"{footprint.weight_bytes / 1e6:,.1f} MB of weights, "
            f"{footprint.activation_bytes[-1] / 1e6:,.1f} MB of activations"
        )
    return _Built(entry, footprint)


def _with_build(bundle: Bundle, record: Build, entries: Mapping[str, tuple[CacheEntry, str]]) -> Bundle:
    """Put cached files into the bundle, in place of its last build's. If it has them, it is left alone."""
    old = _built_files(bundle)
    kept = {name: file for name, file in bundle.manifest.files.items() if name not in old}
    added = {path: entry.files[name] for path, (entry, name) in entries.items()}
    manifest = dataclasses.replace(bundle.manifest, build=record, files=kept | added)
    if manifest == bundle.manifest and _holds(bundle, entries):
        return bundle
    require_disk(bundle.folder, sum(file.size for file in added.values()), "Storing the engines")
    with rewritten(bundle, bundle.folder, kept) as staging:
        for path, (entry, name) in entries.items():
            if os.path.lexists(staging / path):  # writing through a link would change the file behind it
                raise BundleError(f"The build would replace {bundle.folder / path}. Move that first.")
            clone_or_copy(entry.folder / name, staging / path)
        manifest = write_manifest(staging, manifest)
    return Bundle(bundle.folder, manifest)


def _holds(bundle: Bundle, entries: Mapping[str, tuple[CacheEntry, str]]) -> bool:
    try:
        bundle.check(entries)
    except (BundleError, OSError):
        return False
    return True
