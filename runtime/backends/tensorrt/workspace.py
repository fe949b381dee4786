"""All that a pass runs on: engines and their contexts, kernels, and one block of memory."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from s1rt.runtime.backends.tensorrt.buffers import ALIGNMENT, Buffers, aligned
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.engines import Binding, Context, ContextPool, Engines
from s1rt.runtime.backends.tensorrt.mixers import CHUNK_TABLE, Mixers, scratch_bytes
from s1rt.runtime.backends.tensorrt.sharing import SharedGpu
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Build, Graph, Mixer

Call = Callable[[], object]
"""Puts some work on the stream."""


class Workspace:
    """The block holds the buffers, then one scratch area, which engines and kernels use in turn."""

    def __init__(
        self, bundle: Bundle, build: Build, device: Device, engines: Engines, gpu: SharedGpu, held: ExitStack
    ) -> None:
        """Load the kernels and the engines, with one context for each profile, which can serve any pass.

        What must be released afterwards is added to `held`.
        """
        self._device, self._engines = device, engines
        order, limits = bundle.manifest.running_order(build.kind), build.profiles[-1].limits
        self._graphs = {graph.name: graph for graph in order}
        profiles, with_engines = range(len(build.profiles)), [graph for graph in order if not graph.mixer]
        for graph in with_engines:
            engines.load(graph, bundle.folder / build.engines[graph.name].path, len(profiles))

        self.buffers = Buffers.plan(order, limits)
        needs = [*map(engines.scratch_bytes, profiles), scratch_bytes(build.kernels, limits["chunks"])]
        scratch = aligned(max(ALIGNMENT, *needs))
        purpose = f"a pass of {limits['tokens']} tokens"
        self.address = held.enter_context(gpu.block(device, self.buffers.size + scratch, purpose))
        self._scratch = self.address + self.buffers.size, scratch
        self._weights = {g.name: self._upload_weights(bundle, g, g.mixer) for g in order if g.mixer}
        self._pools = {(graph.name, profile): ContextPool() for graph in with_engines for profile in profiles}
        for name, profile in self._pools:
            self.add_to_pool(name, profile, self.new_context(name))
        self._dedicated: dict[tuple[str, int, frozenset[tuple[str, Binding]]], Context] = {}
        self._mixers = Mixers(device, bundle.folder, build.kernels) if build.kernels else None
        if self._mixers:
            held.callback(self._mixers.close)

    def new_context(self, graph: str, *, captured: bool = False) -> Context:
        """Make a context, which is slow, and may be done while passes run."""
        return self._engines.new_context(graph, self._scratch, captured=captured)

    def add_to_pool(self, graph: str, profile: int, context: Context) -> None:
        context.select_profile(profile)
        self._pools[graph, profile].add(context)

    def is_dedicated(self, graph: str, bindings: Mapping[str, Binding]) -> bool:
        return (graph, 0, frozenset(bindings.items())) in self._dedicated

    def dedicate(self, graph: str, bindings: Mapping[str, Binding], context: Context) -> None:
        """Keep a context for the runs of an engine that have these bindings, in the short profile."""
        self._dedicated[graph, 0, frozenset(bindings.items())] = context

    def calls(self, graph: str, profile: int, bindings: Mapping[str, Binding]) -> list[Call]:
        """Prepare one run of an engine or a mixer, which may be repeated."""
        if mixer := self._graphs[graph].mixer:
            assert self._mixers is not None
            addresses = {name: binding.address for name, binding in bindings.items()} | self._weights[graph]
            chunks = bindings[CHUNK_TABLE.name].shape[0]
            return [*self._mixers.launches(mixer.name, addresses, chunks, self._scratch[0])]
        dedicated = self._dedicated.get((graph, profile, frozenset(bindings.items())))
        return [partial((dedicated or self._pools[graph, profile]).enqueue, bindings)]

    def _upload_weights(self, bundle: Bundle, graph: Graph, mixer: Mixer) -> dict[str, int]:
        """Put a mixer's weight on the GPU, if it has one. Returns its address by its name."""
        files = zip(mixer.weights, graph.variants["bf16"].weights, strict=True)
        return {name: self._device.store((bundle.folder / file).read_bytes(), file) for name, file in files}
