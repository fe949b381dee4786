"""Builds a TensorRT engine from each graph of a bundle, and adds the engines to it."""

import contextlib
import dataclasses
import inspect
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from s1rt.engines.build import worker
from s1rt.engines.build.gpus import Card, card_named
from s1rt.engines.build.memory import MemoryBudget, memory_summary
from s1rt.engines.build.worker import BuilderOptions, BuilderProcess, BuildJob, Footprint, ShapeRange
from s1rt.export.storage.bundles import require_writable, rewritten, write_manifest
from s1rt.export.storage.cache import CacheEntry, cached, is_cached
from s1rt.export.storage.staging import link_or_copy, require_disk, same_disk
from s1rt.runtime.backends.tensorrt import library as tensorrt_library
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.library import Library, Rtx, library_for
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Build, Engine, GraphFile, Profile, TensorRtEdition
from s1rt.runtime.bundle.shapes import CHUNK, SHORT_TOKENS, axis_limits, shape_at
from s1rt.runtime.errors import BackendError, BuildError, BundleError
from s1rt.runtime.files.cache import cache_folder
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import read_json, write_json
from s1rt.runtime.progress import Timeline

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
class _Built:
    entry: CacheEntry
    footprint: Footprint


def build(
    bundle: Bundle,
    *,
    gpu: str = "rtx4090",
    max_tokens: int | None = None,
    flavour: TensorRtEdition = "rtx",
    timeline: Timeline | None = None,
) -> Bundle:
    """Give a bundle engines for passes of up to `max_tokens` tokens, by default the model's window.

    A build that fails leaves the bundle as it was, and the finished engines in the cache.
    """
    # The folder is replaced at the end, after which a relative path such as "." would lead nowhere.
    bundle = Bundle(bundle.folder.resolve(), bundle.manifest)
    card = card_named(gpu)
    limits = {
        n: axis_limits(bundle.manifest, n)
        for n in profile_tokens(bundle.manifest.backbone.max_tokens, max_tokens)
    }
    library = library_for(flavour, BuildError)
    builder = _builder_identity(library, card)
    _require_files(bundle)
    recipes = {
        name: _Recipe(
            bundle.graph_digest(graph),
            BuilderOptions(
                flavour, card.capability, tuple(_ranges(graph, sizes) for sizes in limits.values())
            ),
            builder,
        )
        for name, graph in bundle.graphs("bf16").items()
    }
    built = _engines(bundle, recipes, list(limits), card, timeline or Timeline())
    budget = _budget(bundle, list(limits), built)
    record = Build(
        gpu=card.name,
        flavour=flavour,
        tensorrt_version=library.version,
        profiles=tuple(Profile(sizes, budget.activation_bytes[n]) for n, sizes in limits.items()),
        engines={
            name: Engine(f"{ENGINES}/{name}.engine", recipes[name].graph_digest, one.footprint.weight_bytes)
            for name, one in built.items()
        },
        device_bytes=budget.device_bytes(budget.max_tokens),
        targets=(card.capability,),
    )
    _log.info("Built the engines: %s.", memory_summary(record))
    return _with_engines(
        bundle, record, {record.engines[name].path: one.entry for name, one in built.items()}
    )


def require_builder(gpu: str, flavour: TensorRtEdition) -> None:
    """Fail if this machine can build nothing for that card."""
    _builder_identity(library_for(flavour, BuildError), card_named(gpu))


def profile_tokens(window: int, max_tokens: int | None) -> list[int]:
    """The most tokens in a pass under each profile."""
    if max_tokens is None:
        max_tokens = window
    elif not CHUNK <= max_tokens <= window:
        raise BuildError(
            f"--max-tokens must be between {CHUNK} and the model's window of {window}, not {max_tokens}."
        )
    return sorted({min(SHORT_TOKENS, max_tokens), max_tokens})


def _ranges(graph: GraphFile, limits: Mapping[str, int]) -> dict[str, ShapeRange]:
    ones = dict.fromkeys(limits, 1)
    usual = {axis: max(1, limit // 4) for axis, limit in limits.items()}
    return {
        s.name: ShapeRange(shape_at(s, ones), shape_at(s, usual), shape_at(s, limits)) for s in graph.inputs
    }


def _builder_identity(library: Library, card: Card) -> str:
    """Covers the library, our code that drives it, and the GPU if that takes part."""
    sources = [inspect.getsource(module) for module in (worker, tensorrt_library)]
    return digest_of(library.version, sources, isinstance(library, Rtx) or _local_gpu(library, card))


def _local_gpu(library: Library, card: Card) -> str:
    problem = f"Classic {library.title} builds only on the GPU that it targets."
    remedy = "`--tensorrt rtx` needs no GPU."
    try:
        device = Device()
    except BackendError as cause:
        raise BuildError(f"{problem} {cause} {remedy}") from cause
    device.close()
    if device.capability != card.capability:
        raise BuildError(
            f"{problem} {device.name} is SM{device.capability}, not SM{card.capability}. {remedy}"
        )
    return device.name


def _require_files(bundle: Bundle) -> None:
    """Fail now if a file is absent. Digests are checked only for the graphs that the builder reads."""
    listed = bundle.manifest.files
    needed = {*bundle.graph_files("bf16"), *listed} - set(bundle.files_under(ENGINES))
    bundle.check(name for name in needed if name not in listed or not (bundle.folder / name).is_file())


def _weight_bytes(bundle: Bundle, graph: GraphFile) -> int:
    return sum(bundle.manifest.files[name].size for name in graph.weights)


def _budget(bundle: Bundle, lengths: Sequence[int], built: Mapping[str, _Built]) -> MemoryBudget:
    """Engines that are still to come count with their weight files, and no activations."""
    weights = sum(
        built[name].footprint.weight_bytes if name in built else _weight_bytes(bundle, graph)
        for name, graph in bundle.graphs("bf16").items()
    )
    activations = {
        tokens: max((one.footprint.activation_bytes[index] for one in built.values()), default=0)
        for index, tokens in enumerate(lengths)
    }
    return MemoryBudget(bundle.manifest, weights, activations)


def _engines(
    bundle: Bundle,
    recipes: Mapping[str, _Recipe],
    lengths: Sequence[int],
    card: Card,
    timeline: Timeline,
) -> dict[str, _Built]:
    """Build the stages last. They are alike, so from the first of them on the budget is close to final."""
    _budget(bundle, [CHUNK], {}).require_fit(card)  # the weights alone
    graphs = bundle.manifest.graphs
    missing = [graph.variants["bf16"] for graph in graphs if not is_cached(ENGINES, recipes[graph.name])]
    if missing:
        require_writable(bundle)
    require_disk(cache_folder(), sum(_weight_bytes(bundle, g) for g in missing), "Building the engines")
    built: dict[str, _Built] = {}
    with contextlib.closing(BuilderProcess()) as process:
        for graph in sorted(graphs, key=lambda graph: graph.role == "stage"):
            built[graph.name] = _engine(bundle, graph.name, recipes[graph.name], process, timeline)
            if graph.role == "stage":
                _budget(bundle, lengths, built).require_fit(card)
    return {graph.name: built[graph.name] for graph in graphs}


def _engine(
    bundle: Bundle, name: str, recipe: _Recipe, process: BuilderProcess, timeline: Timeline
) -> _Built:
    graph = bundle.graphs("bf16")[name]

    def make(folder: Path) -> None:
        bundle.check((graph.path, *graph.weights))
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


def _with_engines(bundle: Bundle, record: Build, entries: Mapping[str, CacheEntry]) -> Bundle:
    """The bundle with the engines of `entries`, by their paths in it. If it has them, it is left alone."""
    old = set(bundle.files_under(ENGINES))
    kept = {name: file for name, file in bundle.manifest.files.items() if name not in old}
    added = {path: entry.files[_ENGINE] for path, entry in entries.items()}
    manifest = dataclasses.replace(bundle.manifest, build=record, files=kept | added)
    if manifest == bundle.manifest and _holds(bundle, entries):
        return bundle
    if not same_disk(bundle.folder, cache_folder()):  # so they are copied, not linked
        require_disk(bundle.folder, sum(file.size for file in added.values()), "Storing the engines")
    with rewritten(bundle, bundle.folder, kept) as staging:
        for path, entry in entries.items():
            if os.path.lexists(staging / path):  # writing through a link would change the file behind it
                raise BundleError(f"The engine would replace {bundle.folder / path}. Move that first.")
            link_or_copy(entry.folder / _ENGINE, staging / path)
        manifest = write_manifest(staging, manifest)
    return Bundle(bundle.folder, manifest)


def _holds(bundle: Bundle, entries: Mapping[str, CacheEntry]) -> bool:
    try:
        # The cache has just checked its files, and so the links to them.
        bundle.check(
            path
            for path, entry in entries.items()
            if not (bundle.folder / path).samefile(entry.folder / _ENGINE)
        )
    except (BundleError, OSError):
        return False
    return True
