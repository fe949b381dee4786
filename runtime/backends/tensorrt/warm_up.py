"""Makes a model that already answers quicker, with further contexts and a CUDA graph for each short bucket.

Making a context compiles kernels, at a cost that NVIDIA does not state. So that happens outside the GPU's
lock, which is taken only for a context's first run and for a capture, and it ends when time or memory runs
out.
"""

import logging
import time
from collections.abc import Iterator, Mapping

from s1rt.runtime.backends.host import available_bytes
from s1rt.runtime.backends.tensorrt.backbone import SplitBackbone
from s1rt.runtime.backends.tensorrt.runner import Runner
from s1rt.runtime.bundle.manifest import Build, Manifest
from s1rt.runtime.bundle.shapes import bucketed_for_kernels, usual_sizes
from s1rt.runtime.errors import BackendError, DeviceLostError

CONTEXT_HOST_BYTES, CONTEXT_DEVICE_BYTES = 8 << 20, 2 << 20
"""What estimates allow for each context. Neither has been measured."""
BUDGET_SECONDS = 600.0
SPARE_HOST_BYTES, SPARE_DEVICE_BYTES = 512 << 20, 256 << 20
"""No context is added unless this much memory is free."""

_log = logging.getLogger("s1rt")


class WarmUp:
    def __init__(self, runner: Runner, manifest: Manifest, build: Build) -> None:
        self.captured_tokens: set[int] = set()
        self._runner, self._refusals = runner, list[BackendError]()
        self._steps = self._all_steps(manifest, build)

    def finish(self) -> None:
        """Do all that is left, within the budget. Only a lost GPU is an error: the model answers without."""
        end, reason = time.monotonic() + BUDGET_SECONDS, None
        try:
            for _ in self._steps:
                if self._runner.closed.is_set() or (reason := self._shortage(end)):
                    break
        except DeviceLostError:
            raise
        except BackendError as error:
            reason = str(error)
        self._steps = iter(())
        if reason and not self._runner.closed.is_set():
            _log.warning("Warming up has stopped early, so some passes stay slower. %s", reason)
        if self._refusals:
            _log.warning("CUDA graphs were refused, so some passes stay slower. %s", self._refusals[0])
            self._refusals.clear()

    def _shortage(self, end: float) -> str | None:
        if time.monotonic() > end:
            return f"It has taken {BUDGET_SECONDS:.0f} s. The next start goes on from the JIT cache."
        if (host := available_bytes()) is not None and host < SPARE_HOST_BYTES:
            return f"The host has only {host / 1e6:.0f} MB of memory left."
        if (free := self._runner.device.free_bytes()) < SPARE_DEVICE_BYTES:
            return f"The GPU has only {free / 1e6:.0f} MB of memory left."
        return None

    def _all_steps(self, manifest: Manifest, build: Build) -> Iterator[None]:
        """Do the work, and pause before each new context."""
        runner = self._runner
        if runner.backbone:
            for sizes in captured_sizes(build.profiles[0].limits):
                yield from self._capture(runner.backbone, sizes)
        for graph, profile in _second_contexts(manifest, build):
            yield
            context = runner.workspace.new_context(graph)
            with runner.turn:
                runner.workspace.add_to_pool(graph, profile, context)

    def _capture(self, backbone: SplitBackbone, sizes: Mapping[str, int]) -> Iterator[None]:
        """Give one size of pass contexts of its own, and capture it. If that is refused, they still serve."""
        runner, workspace = self._runner, self._runner.workspace
        layout = runner.lay_out(runner.blank_pass(sizes), [sizes], profile=0)
        with runner.uploaded(layout):
            bindings = runner.bindings(layout.launches[0])
        for graph, own in backbone.bind(bindings):
            if not (graph.mixer or workspace.is_dedicated(graph.name, own)):
                yield
                context = workspace.new_context(graph.name, captured=True)
                with runner.uploaded(layout):
                    context.enqueue(
                        own
                    )  # TensorRT binds and compiles on a first run, which no capture can hold
                    workspace.dedicate(graph.name, own, context)
        try:
            with runner.turn:
                backbone.capture(runner.device, bindings)
            self.captured_tokens.add(sizes["tokens"])
        except DeviceLostError:
            raise
        except BackendError as error:
            self._refusals.append(error)


def captured_sizes(limits: Mapping[str, int]) -> list[dict[str, int]]:
    """List the padded sizes of the short profile's text passes: each bucket of tokens, and of reads."""
    sizes: list[dict[str, int]] = []
    for usual in usual_sizes(limits):
        for reads in (1, min(usual["tokens"], 512), usual["tokens"]):
            if (padded := bucketed_for_kernels(usual | {"reads": reads}, limits)) not in sizes:
                sizes.append(padded)
    return sizes


def context_count(manifest: Manifest, build: Build) -> int:
    """Count the contexts of a model that has warmed up."""
    count = len(build.engines) * len(build.profiles) + len(_second_contexts(manifest, build))
    if build.kind == "staged":
        return count
    sizes = captured_sizes(build.profiles[0].limits)
    # Of the input graph and the split graphs, only the last has reads.
    before_last = sum(graph.role == "split" for graph in manifest.split_graphs)
    return count + before_last * len({each["tokens"] for each in sizes}) + len(sizes)


def _second_contexts(manifest: Manifest, build: Build) -> list[tuple[str, int]]:
    """A head often runs twice in a pass, and a long request often takes passes of two sizes."""
    return [
        (graph.name, profile)
        for graph in manifest.running_order(build.kind)
        for profile in range(len(build.profiles))
        if graph.role == "head" or (graph.role == "split" and profile > 0)
    ]
