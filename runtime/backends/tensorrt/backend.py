"""Runs a bundle's engines on the GPU. Between a pass's one upload and one download, nothing leaves it."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from s1rt.runtime.backends.contract import Backend, Program, blank_pass
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.engines import Binding, Engines
from s1rt.runtime.backends.tensorrt.library import Library, Specialisation, library_for
from s1rt.runtime.backends.tensorrt.memory import (
    ALIGNMENT,
    SLOTS,
    MemoryMap,
    Place,
    aligned,
    lay_out,
    slot_bytes,
)
from s1rt.runtime.backends.tensorrt.transfers import Transfers
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Build, Variant
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import usual_sizes
from s1rt.runtime.errors import BackendError, StorageError
from s1rt.runtime.files.cache import cache_folder
from s1rt.runtime.files.digests import digest_of
from s1rt.scoring.arrays import Floats


@dataclass(frozen=True)
class _Workspace:
    """One block: the slots, then the engines' scratch. It serves its profile and all shorter ones."""

    profile: int
    address: int
    slot_size: int


class TensorRtBackend(Backend):
    name = "tensorrt"
    precision = Precision.BF16
    variant: Variant = "bf16"

    @staticmethod
    def files(bundle: Bundle) -> list[str]:
        """The files of a bundle that this backend reads."""
        return [engine.path for engine in _build_of(bundle).engines.values()]

    @staticmethod
    def check_available(bundle: Bundle) -> None:
        library_for(_build_of(bundle).flavour, BackendError)
        Device().close()

    def __init__(self, bundle: Bundle, *, specialisation: Specialisation = "lazy") -> None:
        if specialisation not in (choices := get_args(Specialisation)):
            raise BackendError(f"Specialisation must be one of {', '.join(choices)}, not {specialisation!r}.")
        build = _build_of(bundle)
        library = library_for(build.flavour, BackendError)
        _require_current(bundle, build, library)
        self.graphs = bundle.graphs("bf16")
        self.limits = build.profiles[-1].limits
        self._profiles = build.profiles
        self._graphs = {graph.name: graph for graph in bundle.manifest.graphs}
        self._workspace: _Workspace | None = None
        self._closed = False

        with contextlib.ExitStack() as resources:
            self._device = resources.enter_context(contextlib.closing(Device()))
            self.hardware = self._device.name
            jit_path = _jit_path(self.hardware, build)
            self._engines = Engines(library, self._device, specialisation, jit_path)
            resources.callback(self._engines.close)
            for name, graph in self._graphs.items():
                self._engines.load(graph, bundle.folder / build.engines[name].path, len(build.profiles))
            self._transfers = Transfers(self._device)
            self._workspace_for(0)
            self._engines.prepare(0)
            self._engines.save_jit_cache()
            self._resources = resources.pop_all()

    def warm_up(self) -> None:
        """Run the backbone at the short profile's usual sizes, so that their kernels get specialised."""
        for sizes in usual_sizes(self._profiles[0].limits):
            self.run(blank_pass(self._graphs.values(), "bf16", sizes))
        self._engines.save_jit_cache()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with self._resources, contextlib.suppress(BackendError):
            self._device.enter()
            self._engines.save_jit_cache()  # with the kernels that were compiled in the background

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        if self._closed:
            raise BackendError("The backend is closed.")
        self._device.enter()
        profile = next(
            index
            for index, candidate in enumerate(self._profiles)
            if all(size <= candidate.limits[axis] for sizes in axes for axis, size in sizes.items())
        )
        workspace = self._workspace_for(profile)
        layout = lay_out(program, axes, self._graphs, self._profiles[profile].limits, workspace.slot_size)
        self._transfers.make_room(layout)
        with self._synchronised():
            self._transfers.upload(layout)
            self._enqueue(layout, profile, workspace)
            self._transfers.download(layout)
        return self._transfers.fetched(layout)

    @contextlib.contextmanager
    def _synchronised(self) -> Iterator[None]:
        """Wait also after a failure: queued work still uses the buffers, and it shows if the GPU is lost."""
        try:
            yield
        finally:
            if not self._device.lost:
                self._device.synchronise()

    def _enqueue(self, layout: MemoryMap, profile: int, workspace: _Workspace) -> None:
        bases = {
            "inputs": self._transfers.inputs.address,
            "slots": workspace.address,
            "results": self._transfers.results.address,
        }

        def bound(place: Place) -> Binding:
            return Binding(bases[place.area] + place.offset, place.shape)

        for launch in layout.launches:
            self._engines.enqueue(launch.graph, profile, {n: bound(p) for n, p in launch.tensors.items()})

    def _workspace_for(self, profile: int) -> _Workspace:
        if old := self._workspace:
            if old.profile >= profile:
                return old
            # The card need not have room for both. If this fails, the next pass allocates anew.
            self._workspace = None
            self._device.free(old.address)
        limits = self._profiles[profile].limits
        slot_size = slot_bytes(self._graphs.values(), limits)
        scratch = aligned(max(ALIGNMENT, *map(self._engines.scratch_bytes, range(profile + 1))))
        address = self._device.allocate(
            SLOTS * slot_size + scratch, f"a pass of up to {limits['tokens']} tokens"
        )
        self._engines.share_scratch(address + SLOTS * slot_size, scratch)
        self._workspace = _Workspace(profile, address, slot_size)
        return self._workspace


def _jit_path(hardware: str, build: Build) -> Path | None:
    try:
        return cache_folder() / "jit" / digest_of(hardware, build)[:40]
    except StorageError as error:
        logging.getLogger(__name__).warning("Every start compiles its kernels again. %s", error)
        return None


def _build_of(bundle: Bundle) -> Build:
    if bundle.manifest.build is None:
        raise BackendError(f"{bundle.folder} has no engines. Run `s1rt build` on it.")
    return bundle.manifest.build


def _require_current(bundle: Bundle, build: Build, library: Library) -> None:
    remedy = "Rebuild them from the full bundle with `s1rt build`."
    if build.tensorrt_version != library.version:
        raise BackendError(
            f"The engines in {bundle.folder} load only on {library.title} {build.tensorrt_version}, "
            f"and {library.version} is installed. {remedy}"
        )
    for name, graph in bundle.graphs("bf16").items():
        engine = build.engines.get(name)
        slimmed = graph.path not in bundle.manifest.files  # so the graph cannot have changed
        if engine is None or not (slimmed or engine.graph_digest == bundle.graph_digest(graph)):
            raise BackendError(
                f"The engines in {bundle.folder} were not built from its graph {name}. {remedy}"
            )
