"""Runs a pass on the GPU, with one upload, one download and one synchronise."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from s1rt.runtime.backends.contract import BACKBONE, Program, Step, blank_pass
from s1rt.runtime.backends.tensorrt.backbone import SplitBackbone
from s1rt.runtime.backends.tensorrt.buffers import tensor_bytes
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.engines import Binding
from s1rt.runtime.backends.tensorrt.memory import BoundStep, MemoryMap, lay_out
from s1rt.runtime.backends.tensorrt.mixers import as_kernels
from s1rt.runtime.backends.tensorrt.transfers import Transfers
from s1rt.runtime.backends.tensorrt.workspace import Workspace
from s1rt.runtime.bundle.manifest import Build, Graph
from s1rt.runtime.bundle.shapes import shape_at
from s1rt.runtime.errors import BackendError
from s1rt.scoring.arrays import Floats


class Runner:
    """Any thread may call it. Passes take turns on the GPU, and are laid out while they wait."""

    def __init__(
        self,
        order: Sequence[Graph],
        build: Build,
        device: Device,
        workspace: Workspace,
        turn: threading.RLock,
    ) -> None:
        self.device, self.workspace, self.turn = device, workspace, turn
        self.closed = threading.Event()
        self.replayed_passes = 0
        self._order, self._profiles = order, build.profiles
        files = {g.name: as_kernels(g.variants["bf16"]) if g.mixer else g.variants["bf16"] for g in order}
        pixels = [spec for graph in order if graph.role == "encoder" for spec in files[graph.name].inputs]
        largest = build.profiles[-1].limits
        self._transfers = Transfers(device, sum(tensor_bytes(s, shape_at(s, largest)) for s in pixels))
        self.backbone = SplitBackbone(order, files, workspace) if build.kind == "split" else None
        self.graphs = files | ({BACKBONE: self.backbone.file} if self.backbone else {})

    def run(self, program: Program, axes: Sequence[Mapping[str, int]]) -> dict[str, Floats]:
        profile = next(
            index
            for index, candidate in enumerate(self._profiles)
            if all(size <= candidate.limits[axis] for sizes in axes for axis, size in sizes.items())
        )
        layout = self.lay_out(program, axes, profile)
        with self.device.current(), self.turn:
            with self.uploaded(layout):
                for step in layout.launches:
                    self._enqueue(step, profile)
                self._transfers.download(layout)
            return self._transfers.fetched(layout)

    def lay_out(self, program: Program, axes: Sequence[Mapping[str, int]], profile: int) -> MemoryMap:
        buffers = (self.backbone or self.workspace).buffers
        return lay_out(program, axes, self.graphs, self._profiles[profile].limits, buffers)

    @contextlib.contextmanager
    def uploaded(self, layout: MemoryMap) -> Iterator[None]:
        """Take a turn on the GPU and queue a pass's upload. Afterwards, wait for the stream.

        It waits after a failure too: queued work still uses the buffers, and a lost GPU shows here.
        """
        with self.turn:
            if self.closed.is_set():
                raise BackendError("The backend is closed.")
            self.device.require_alive()
            self._transfers.make_room(layout)
            try:
                self._transfers.upload(layout)
                yield
            finally:
                if not self.device.lost:
                    self.device.synchronise()

    def bindings(self, step: BoundStep) -> dict[str, Binding]:
        """Give the addresses of a step's tensors, in the pass that has been uploaded."""
        bases = {
            "inputs": self._transfers.inputs.address,
            "buffers": self.workspace.address,
            "results": self._transfers.results.address,
        }
        return {name: Binding(bases[p.area] + p.offset, p.shape) for name, p in step.tensors.items()}

    def blank_pass(self, sizes: Mapping[str, int]) -> Program:
        """Make a pass of zeros, which has the shapes and addresses of a real one, and no heads."""
        if not self.backbone:
            return blank_pass(self._order, "bf16", sizes)
        sizes = {**sizes, "reads": min(sizes["reads"], sizes["tokens"])}
        zeros = {s.name: np.zeros(shape_at(s, sizes), s.host_dtype) for s in self.backbone.file.inputs}
        return Program((Step(BACKBONE, zeros, BACKBONE),), fetch=())

    def _enqueue(self, step: BoundStep, profile: int) -> None:
        if self.backbone and step.graph == BACKBONE:
            self.replayed_passes += self.backbone.enqueue(profile, self.bindings(step))
        else:
            for call in self.workspace.calls(step.graph, profile, self.bindings(step)):
                call()
