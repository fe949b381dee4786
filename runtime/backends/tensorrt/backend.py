"""The backend that runs a bundle's engines and kernels: what it asks of a machine, and its start and end."""

import contextlib
import logging
import os
import threading
from pathlib import Path
from typing import get_args

from s1rt.runtime.backends.contract import Backend, Program
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.engines import Engines
from s1rt.runtime.backends.tensorrt.failures import refuse_if_failed_on
from s1rt.runtime.backends.tensorrt.library import Library, Specialisation, library_for
from s1rt.runtime.backends.tensorrt.runner import Runner
from s1rt.runtime.backends.tensorrt.sharing import shared_gpu
from s1rt.runtime.backends.tensorrt.warm_up import CONTEXT_DEVICE_BYTES, WarmUp, context_count
from s1rt.runtime.backends.tensorrt.workspace import Workspace
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Build
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import usual_sizes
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
    pipelined = True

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

    def __init__(
        self,
        bundle: Bundle,
        device: int = 0,
        *,
        specialisation: Specialisation = "lazy",
        verifying: bool = False,
    ) -> None:
        """Load the fewest contexts that serve every pass. Only `verifying` loads engines that have failed."""
        if specialisation not in (choices := get_args(Specialisation)):
            raise BackendError(f"Specialisation must be one of {', '.join(choices)}, not {specialisation!r}.")
        build = _build_of(bundle)
        library = library_for(build.flavour, BackendError)
        _require_current(bundle, build, library)
        manifest, gpu, self._device = bundle.manifest, shared_gpu(device), Device(device)
        with self._device.current(), contextlib.ExitStack() as resources:
            resources.callback(self._device.close)
            self.hardware = self._device.name
            if not verifying:
                refuse_if_failed_on(self.hardware, bundle)
            _require_suitable(self._device, build)
            gpu.require_room(self._device, build, context_count(manifest, build) * CONTEXT_DEVICE_BYTES)
            _warn_of_settings(self._device)
            self._engines = Engines(library, self._device, specialisation, _jit_path(self.hardware, build))
            resources.callback(self._engines.close)
            workspace = Workspace(bundle, build, self._device, self._engines, gpu, resources)
            resources.callback(self._device.destroy_graphs)
            self._runner = Runner(
                manifest.running_order(build.kind), build, self._device, workspace, gpu.turn
            )
            self._engines.save_jit_cache()
            self._resources = resources.pop_all()
        self.graphs, self.limits = self._runner.graphs, build.profiles[-1].limits
        self._short_limits, self._warm_up = build.profiles[0].limits, WarmUp(self._runner, manifest, build)
        self._compiling = threading.Lock()
        """Held to add contexts, to save their kernels and to close. Passes never wait for it."""

    @property
    def details(self) -> dict[str, object]:
        return {
            "engines": "split" if self._runner.backbone else "staged",
            "contexts": self._engines.context_count,
            "cuda_graph_tokens": sorted(self._warm_up.captured_tokens),
        }

    @property
    def replayed_passes(self) -> int:
        return self._runner.replayed_passes

    def warm_up(self) -> None:
        """Run a pass in each profile, since CUDA loads kernels at their first launch. A thread does the rest.

        Staged engines get no contexts for single sizes, so they run at all short sizes, to be specialised.
        """
        short = usual_sizes(self._short_limits)
        longer = [sizes for sizes in usual_sizes(self.limits) if sizes["tokens"] > short[-1]["tokens"]]
        for sizes in (short[:1] if self._runner.backbone else short) + longer[:1]:
            self.run(self._runner.blank_pass(sizes))
        self.helper = threading.Thread(target=self._work_in_background, name="s1rt-warm-up", daemon=True)
        self.helper.start()

    def finish_warm_up(self) -> None:
        with self._compiling:
            if not self._runner.closed.is_set():
                with self._device.current():
                    self._warm_up.finish()
                    self._engines.save_jit_cache()

    def close(self) -> None:
        with self._runner.turn:  # so that no pass is running
            was_closed = self._runner.closed.is_set()
            self._runner.closed.set()
        if not was_closed:
            with self._compiling, self._device.current(), self._resources:
                self._engines.save_jit_cache()

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        return self._runner.run(program, axes)

    def _work_in_background(self) -> None:
        """Warm up, and keep saving the kernels that TensorRT specialises, as a process may be killed."""
        seconds = _FIRST_SAVE_SECONDS
        with contextlib.suppress(DeviceLostError):  # the next pass reports it
            self.finish_warm_up()
            while not self._runner.closed.wait(seconds):
                self.finish_warm_up()  # of which only the saving is left
                seconds = min(2 * seconds, _LONGEST_SAVE_SECONDS)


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
