"""Runs graphs on the CPU with ONNX Runtime."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from s1rt.runtime.backends.contract import Backend, Program
from s1rt.runtime.backends.host import processor_name, release_freed_memory, thread_count
from s1rt.runtime.backends.ort.kernels import kernels_in_use, library_path
from s1rt.runtime.backends.ort.session import failing_as_backend_error, onnx_runtime, open_session
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Variant
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import axis_limits, pass_tokens
from s1rt.scoring.arrays import Array, Floats

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_OPENED_AT_ONCE = 2


class CpuBackend(Backend):
    name = "cpu"
    precision = Precision.FP32
    variant: Variant = "cpu"
    reentrant = True
    use_kernels = True

    def __init__(self, bundle: Bundle, device: int = 0, threads: int | None = None) -> None:
        self._threads = threads or thread_count()
        self.graphs = bundle.graphs(self.variant)
        self.limits = axis_limits(bundle.manifest, pass_tokens(bundle.manifest.backbone))
        self.hardware = f"{processor_name()}, {self._threads} threads"
        self._bundle, self._folder, self._mixers_by = bundle, bundle.folder, kernels_in_use(bundle)
        self._sessions: dict[str, InferenceSession] = {}

    @classmethod
    def files(cls, bundle: Bundle) -> list[str]:
        return bundle.graph_files(cls.variant)

    @classmethod
    def check_available(cls, bundle: Bundle, device: int = 0) -> None:
        bundle.require_variant(cls.variant)
        onnx_runtime()

    @property
    def details(self) -> dict[str, object]:
        return {"cpu_mixers": self._mixers_by}

    def warm_up(self) -> None:
        """Check each graph's files and open it, several at a time.

        Opening a stage takes more memory than it keeps. So the last ones, which set the peak, go one by one.
        """

        def prepare(graph: str) -> None:
            if graph not in self._sessions:
                self._bundle.check((self.graphs[graph].path, *self.graphs[graph].weights))
                self._session(graph)

        last = [graph.name for graph in self._bundle.manifest.graphs if graph.role == "stage"][
            -_OPENED_AT_ONCE:
        ]
        with ThreadPoolExecutor(min(self._threads, _OPENED_AT_ONCE)) as pool:
            list(pool.map(prepare, (graph for graph in self.graphs if graph not in last)))
        for graph in self.graphs:
            prepare(graph)

    def unload(self) -> None:
        self._sessions.clear()

    def close(self) -> None:
        self.unload()

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        values: dict[str, Array] = {}
        for step, expired in zip(program.steps, program.expiries(), strict=True):
            session = self._session(step.graph)
            with failing_as_backend_error(f"run graph {step.graph}"):
                results = session.run(None, step.feed(values))
            values.update(zip(step.outputs(self.graphs[step.graph]), results, strict=True))
            del results  # or an expired output would live through the next step
            for name in expired:
                del values[name]
        # ONNX Runtime's arrays are views into its arena, which they would keep from reuse.
        return {name: values[name].copy() for name in program.fetch}

    def _session(self, graph: str) -> "InferenceSession":
        if graph not in self._sessions:
            self._sessions[graph] = self._open(graph)
            release_freed_memory()  # the weights as they were before ONNX Runtime packed them
        return self._sessions[graph]

    def _open(self, graph: str) -> "InferenceSession":
        path = self._folder / self.graphs[graph].path
        return cpu_session(
            path, weights=self._weights(graph), threads=self._threads, kernels=self.use_kernels
        )

    def _weights(self, graph: str) -> list[Path]:
        return [self._folder / name for name in self.graphs[graph].weights]


class Int8Backend(CpuBackend):
    """Runs the CPU graphs whose large products are in INT8."""

    precision = Precision.INT8
    variant = "int8"

    @classmethod
    def check_available(cls, bundle: Bundle, device: int = 0) -> None:
        bundle.require_int8()
        super().check_available(bundle, device)


def cpu_session(
    path: Path,
    rewritten: bytes | None = None,
    weights: Sequence[Path] = (),
    threads: int | None = None,
    kernels: bool = True,
) -> "InferenceSession":
    """A session for the graph at `path`, or for a rewritten form of it that reads the same weights.

    Without `kernels`, the graph's functions run as they are written.
    """
    ort = _with_shared_arena()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or thread_count()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.enable_mem_pattern = False  # it plans for one set of shapes, and no two passes share theirs
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # Sessions run one after another, so a pool that stops spinning at once costs no more than a shared one.
    # ONNX Runtime's global pool would break every other session in a process that embeds us.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if kernels and (library := library_path()):
        with failing_as_backend_error(f"load {library}"):
            options.register_custom_ops_library(library)
    return open_session(path, weights, options, "CPUExecutionProvider", rewritten)


@cache
def _with_shared_arena() -> ModuleType:
    """The module, with one arena registered for all the graphs to share."""
    ort = onnx_runtime()
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with contextlib.suppress(RuntimeError):  # the host program has registered its own, which serves as well
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
    return ort
