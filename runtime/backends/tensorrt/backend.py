"""Runs a bundle's engines and kernels on the GPU: one upload, one download and one synchronise a pass."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import get_args

import numpy as np

from s1rt.runtime.backends.contract import BACKBONE, Backend, Program, Step, blank_pass
from s1rt.runtime.backends.tensorrt.backbone import CAPTURED_TOKENS, SplitBackbone, dedicated_sizes
from s1rt.runtime.backends.tensorrt.buffers import tensor_bytes
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.engines import Binding, Engines
from s1rt.runtime.backends.tensorrt.library import Library, Specialisation, library_for
from s1rt.runtime.backends.tensorrt.memory import BoundStep, MemoryMap, lay_out
from s1rt.runtime.backends.tensorrt.mixers import as_kernels
from s1rt.runtime.backends.tensorrt.sharing import shared_gpu
from s1rt.runtime.backends.tensorrt.transfers import Transfers
from s1rt.runtime.backends.tensorrt.workspace import Workspace
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Build
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import shape_at, usual_sizes
from s1rt.runtime.errors import BackendError, DeviceLostError, StorageError, UnavailableError
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.paths import cache_folder
from s1rt.scoring.arrays import Floats

_RECOMMENDED_DRIVER = 13_010
"""CUDA 13.1, which driver 590 brings. NVIDIA's own packages of TensorRT-RTX 1.7 ask for that driver."""
_FIRST_SAVE_SECONDS, _LONGEST_SAVE_SECONDS = 10.0, 600.0
_log = logging.getLogger("s1rt")


class TensorRtBackend(Backend):
    name = "tensorrt"
    precision = Precision.BF16

    @staticmethod
    def files(bundle: Bundle) -> list[str]:
        """The files of a bundle that this backend reads."""
        build = _build_of(bundle)
        mixers = [graph for graph in bundle.manifest.running_order(build.kind) if graph.mixer]
        weights = [file for graph in mixers for file in graph.variants["bf16"].weights]
        return [
            *(engine.path for engine in build.engines.values()),
            *{k.path: 0 for k in build.kernels},
            *weights,
        ]

    @staticmethod
    def check_available(bundle: Bundle, device: int = 0) -> None:
        build = _build_of(bundle)
        bundle.require_variant("bf16", build.kind)
        library_for(build.flavour, BackendError)
        with contextlib.closing(Device(device)) as gpu:
            _require_suitable(gpu, build)

    def __init__(self, bundle: Bundle, device: int = 0, *, specialisation: Specialisation = "lazy") -> None:
        if specialisation not in (choices := get_args(Specialisation)):
            raise BackendError(f"Specialisation must be one of {', '.join(choices)}, not {specialisation!r}.")
        build = _build_of(bundle)
        library = library_for(build.flavour, BackendError)
        _require_current(bundle, build, library)
        self._order = bundle.manifest.running_order(build.kind)
        files = {
            g.name: as_kernels(g.variants["bf16"]) if g.mixer else g.variants["bf16"] for g in self._order
        }
        self.graphs, self.limits, self._profiles = files, build.profiles[-1].limits, build.profiles
        self._captured_tokens: set[int] = set()
        gpu = shared_gpu(device)
        self._closed, self._lock = threading.Event(), gpu.turn

        with contextlib.ExitStack() as resources:
            self._device = resources.enter_context(contextlib.closing(Device(device)))
            self.hardware = self._device.name
            _require_suitable(self._device, build)
            gpu.require_room(self._device, build)
            _warn_of_settings(self._device)
            self._engines = Engines(library, self._device, specialisation, _jit_path(self.hardware, build))
            resources.callback(self._engines.close)
            self._workspace = Workspace(bundle, build, self._device, self._engines, gpu, resources)
            resources.callback(self._device.destroy_graphs)
            pixels = [spec for g in self._order if g.role == "encoder" for spec in files[g.name].inputs]
            self._transfers = Transfers(
                self._device, sum(tensor_bytes(s, shape_at(s, self.limits)) for s in pixels)
            )
            self._backbone = (
                SplitBackbone(self._order, files, self._workspace) if build.kind == "split" else None
            )
            if self._backbone:
                self.graphs = files | {BACKBONE: self._backbone.file}
                self._prepare_buckets(self._backbone)
            self._engines.save_jit_cache()
            self._resources = resources.pop_all()
        threading.Thread(target=self._keep_saving, name="s1rt-jit-cache", daemon=True).start()

    @property
    def details(self) -> dict[str, object]:
        return {
            "engines": "split" if self._backbone else "staged",
            "contexts": self._engines.context_count,
            "cuda_graph_tokens": sorted(self._captured_tokens),
        }

    def warm_up(self) -> None:
        """Run the backbone at the short profile's usual sizes, so that their kernels get specialised.

        One longer pass follows, since CUDA loads a profile's kernels only when they are first launched.
        """
        short = self._profiles[0].limits
        longer = [sizes for sizes in usual_sizes(self.limits) if sizes["tokens"] > short["tokens"]]
        for sizes in (dedicated_sizes if self._backbone else usual_sizes)(short) + longer[:1]:
            self.run(self._blank_pass(sizes))
        self._save_jit_cache()

    def close(self) -> None:
        if not self._closed.is_set():
            self._save_jit_cache()
            with self._lock, self._resources:
                self._closed.set()

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        profile = next(
            index
            for index, candidate in enumerate(self._profiles)
            if all(size <= candidate.limits[axis] for sizes in axes for axis, size in sizes.items())
        )
        with self._lock:
            with self._uploaded(program, axes, profile) as layout:
                self._enqueue(layout, profile)
                self._transfers.download(layout)
            return self._transfers.fetched(layout)

    def _enqueue(self, layout: MemoryMap, profile: int) -> None:
        for launch in layout.launches:
            graph, bindings = launch.graph, self._bindings(launch)
            if self._backbone and graph == BACKBONE:
                self.replayed_passes += self._backbone.enqueue(profile, bindings)
            else:
                for call in self._workspace.calls(graph, profile, bindings):
                    call()

    @contextlib.contextmanager
    def _uploaded(self, program: Program, axes: list[dict[str, int]], profile: int) -> Iterator[MemoryMap]:
        """Queue a program's upload, and afterwards wait for the stream.

        It waits after a failure too: queued work still uses the buffers, and a lost GPU shows here.
        """
        if self._closed.is_set():
            raise BackendError("The backend is closed.")
        self._device.enter()
        buffers = (self._backbone or self._workspace).buffers
        layout = lay_out(program, axes, self.graphs, self._profiles[profile].limits, buffers)
        self._transfers.make_room(layout)
        try:
            self._transfers.upload(layout)
            yield layout
        finally:
            if not self._device.lost:
                self._device.synchronise()

    def _bindings(self, launch: BoundStep) -> dict[str, Binding]:
        bases = {
            "inputs": self._transfers.inputs.address,
            "buffers": self._workspace.address,
            "results": self._transfers.results.address,
        }
        return {name: Binding(bases[p.area] + p.offset, p.shape) for name, p in launch.tensors.items()}

    def _prepare_buckets(self, backbone: SplitBackbone) -> None:
        """Give each bucket of the short profile its contexts, and capture the small ones."""
        refusal: BackendError | None = None
        for sizes in dedicated_sizes(self._profiles[0].limits):
            captured = sizes["tokens"] <= CAPTURED_TOKENS and refusal is None
            with self._lock, self._uploaded(self._blank_pass(sizes), [sizes], profile=0) as layout:
                bindings = self._bindings(layout.launches[0])
                backbone.dedicate(bindings, captured=captured)
                if not captured:
                    continue
                # TensorRT binds and compiles on the first run, which a capture cannot hold.
                backbone.enqueue(0, bindings)
                self._device.synchronise()
                try:
                    backbone.capture(self._device, bindings)
                    self._captured_tokens.add(sizes["tokens"])
                except DeviceLostError:
                    raise
                except BackendError as error:
                    refusal = error
        if refusal:
            _log.warning(
                "CUDA graphs were refused, so short passes are enqueued call by call, and slower. %s", refusal
            )

    def _blank_pass(self, sizes: Mapping[str, int]) -> Program:
        if not self._backbone:
            return blank_pass(self._order, "bf16", sizes)
        sizes = {**sizes, "reads": min(sizes["reads"], sizes["tokens"])}
        zeros = {
            spec.name: np.zeros(shape_at(spec, sizes), spec.host_dtype) for spec in self._backbone.file.inputs
        }
        return Program((Step(BACKBONE, zeros, BACKBONE),), fetch=())

    def _keep_saving(self) -> None:
        """Save the kernels that are compiled in the background, since a process may be killed at any time."""
        seconds = _FIRST_SAVE_SECONDS
        while not self._closed.wait(seconds):
            self._save_jit_cache()
            seconds = min(2 * seconds, _LONGEST_SAVE_SECONDS)

    def _save_jit_cache(self) -> None:
        with self._lock, contextlib.suppress(BackendError):  # a lost GPU is reported by the next pass
            if not self._closed.is_set():
                self._device.enter()
                self._engines.save_jit_cache()


def _require_suitable(device: Device, build: Build) -> None:
    if device.capability not in build.targets:
        targets = ", ".join(f"SM{target}" for target in build.targets)
        raise UnavailableError(f"{device.name} is SM{device.capability}, and the engines are for {targets}.")
    if device.memory_bytes < build.device_bytes:
        raise UnavailableError(
            f"{device.name} has {device.memory_bytes / 1e9:.1f} GB, and the engines need "
            f"{build.device_bytes / 1e9:.1f} GB. `s1rt build --gpu` names a --max-tokens that fits."
        )


def _warn_of_settings(device: Device) -> None:
    if "NVIDIA_TF32_OVERRIDE" in os.environ:
        _log.warning("NVIDIA_TF32_OVERRIDE is set, but engines are built without it, and may fail. Unset it.")
    if device.driver < _RECOMMENDED_DRIVER:
        _log.warning("NVIDIA asks for driver 590 or later for this TensorRT, and an older one is installed.")


def _jit_path(hardware: str, build: Build) -> Path | None:
    try:
        return cache_folder() / "jit" / digest_of(hardware, build)[:40]
    except StorageError as error:
        logging.getLogger(__name__).warning("Every start compiles its kernels again. %s", error)
        return None


def _build_of(bundle: Bundle) -> Build:
    if bundle.manifest.build is None:
        which = "it" if bundle.holds("bf16") else "the full bundle that it was slimmed from"
        raise BackendError(f"{bundle.folder} has no engines. Run `s1rt build` on {which}.")
    return bundle.manifest.build


def _require_current(bundle: Bundle, build: Build, library: Library) -> None:
    remedy = "Rebuild them from the full bundle with `s1rt build`."
    if build.tensorrt_version != library.version:
        raise UnavailableError(
            f"The engines in {bundle.folder} load only on {library.title} {build.tensorrt_version}, "
            f"and {library.version} is installed. {remedy}"
        )
    for name, graph in bundle.engine_graphs(build.kind).items():
        engine = build.engines.get(name)
        slimmed = graph.path not in bundle.manifest.files  # so the graph cannot have changed
        if engine is None or not (slimmed or engine.graph_digest == bundle.graph_digest(graph)):
            raise BackendError(
                f"The engines in {bundle.folder} were not built from its graph {name}. {remedy}"
            )
