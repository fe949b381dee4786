"""Runs the FP32 graphs on a GPU with ONNX Runtime's CUDA provider."""

import contextlib
import io
import logging
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from s1rt.runtime.backends.contract import FATAL_ERRORS, Backend, Program, blank_pass
from s1rt.runtime.backends.ort.session import failing_as_backend_error, onnx_runtime, open_session
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import GraphFile, Manifest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.bundle.shapes import CHUNK, axis_limits, pass_tokens
from s1rt.runtime.errors import BackendError, DeviceLostError
from s1rt.scoring.arrays import Floats

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtValue

_PROVIDER = "CUDAExecutionProvider"
_DEVICE = "cuda"
_MAKE_ROOM = "Stop other programs that use the GPU, or use the tensorrt backend."
_OUT_OF_MEMORY = re.compile(r"out of memory|Failed to allocate memory|ALLOC_FAILED", re.IGNORECASE)
_CONTEXT_LOST = re.compile(rf"CUDA failure ({'|'.join(map(str, FATAL_ERRORS))})\b")
_log = logging.getLogger("s1rt")


class _OutOfMemoryError(BackendError):
    """The GPU has too little free memory. It can still be used."""


def require_cuda(device: int = 0) -> ModuleType:
    """Import ONNX Runtime, load the CUDA libraries that it links to, and make sure that it reaches a GPU."""
    ort = onnx_runtime("cuda")
    if _PROVIDER not in ort.get_available_providers():
        raise BackendError("ONNX Runtime has no CUDA provider; install the [cuda] extra in place of [cpu].")
    # NVIDIA's wheels are not on the linker's path. This finds them, and only prints what it cannot load.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    try:
        with failing_as_backend_error("reach a GPU"):
            ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32), _DEVICE, device)
    except BackendError as error:
        if missing := re.findall(r"Failed to load (\S+):", printed.getvalue()):
            raise BackendError(
                f"ONNX Runtime cannot load {', '.join(missing)}. Install s1rt with its [cuda] extra."
            ) from error
        raise
    return ort


class CudaBackend(Backend):
    """Tensors stay on the device between graphs, through I/O binding."""

    name = "cuda"
    precision = Precision.FP32

    def __init__(self, bundle: Bundle, device: int = 0) -> None:
        self._ort, self._device = require_cuda(device), device
        self.graphs = bundle.graphs("fp32")
        self.hardware = f"CUDA device {device}"
        self._encoders = {graph.name for graph in bundle.manifest.graphs if graph.role == "encoder"}
        self._sessions: dict[str, InferenceSession] = {}
        try:
            for name, graph in self.graphs.items():
                self._sessions[name] = self._open(bundle.folder, graph)
            self.limits = self._limits_that_fit(bundle.manifest)
        except BackendError as error:
            self.close()
            if isinstance(error, _OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
                needed = 4 * bundle.manifest.backbone.matrix_weights / 1e9
                raise BackendError(
                    f"The model does not fit this GPU in FP32 (over {needed:.0f} GB). {_MAKE_ROOM}"
                ) from error
            raise

    @staticmethod
    def files(bundle: Bundle) -> list[str]:
        return bundle.graph_files("fp32")

    @staticmethod
    def check_available(bundle: Bundle, device: int = 0) -> None:
        bundle.require_variant("fp32")
        require_cuda(device)

    def close(self) -> None:
        self._sessions.clear()

    def _open(self, folder: Path, graph: GraphFile) -> "InferenceSession":
        options = self._ort.SessionOptions()
        options.log_severity_level = 4
        provider = (
            _PROVIDER,
            {"device_id": str(self._device), "use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"},
        )
        session = open_session(
            folder / graph.path, [folder / name for name in graph.weights], options, provider
        )
        # onnxruntime-gpu 1.32 lists the provider with no driver, and then runs on the CPU without an error.
        if session.get_providers()[0] != _PROVIDER:
            raise BackendError("ONNX Runtime could not start CUDA. Check the NVIDIA driver, CUDA and cuDNN.")
        return session

    def _limits_that_fit(self, manifest: Manifest) -> dict[str, int]:
        """Find the longest pass that fits beside the weights, going down from the window a quarter at a time.

        FP32 attention takes memory that is quadratic in the tokens, and how much depends on the kernel that
        ONNX Runtime picks. So each size is tried, on the first stage: the others are alike.
        """
        window = tokens = pass_tokens(manifest.backbone)
        while True:
            limits = axis_limits(manifest, tokens)
            steps = blank_pass(manifest.graphs, "fp32", limits).steps[:2]
            try:
                self._run(Program(steps, fetch=()), [limits] * len(steps))
                break
            except _OutOfMemoryError:
                if not (tokens := tokens * 3 // 4 // CHUNK * CHUNK):
                    raise
        if tokens < window:
            _log.warning(
                "The GPU's free memory holds FP32 passes of %d tokens, and the model's window is %d. "
                "Requests that need more are refused. %s",
                tokens,
                window,
                _MAKE_ROOM,
            )
        return limits

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        try:
            with failing_as_backend_error("run a pass on the GPU"):
                return self._run_bound(program)
        except BackendError as error:
            if _CONTEXT_LOST.search(str(error)):
                raise DeviceLostError(f"{error} Restart the process.") from error
            if not _OUT_OF_MEMORY.search(str(error)):
                raise
        # Raised out here, since the cause's traceback would keep the pass's tensors on the GPU.
        tokens = max(sizes.get("tokens", 0) for sizes in axes)
        if program.steps[0].graph in self._encoders:
            what, remedy = "A pass with this image", "Send a smaller image."
        else:
            what, remedy = f"A pass of {tokens} tokens", "Shorten the request."
        raise _OutOfMemoryError(f"{what} does not fit the GPU's free memory in FP32. {remedy} {_MAKE_ROOM}")

    def _run_bound(self, program: Program) -> dict[str, Floats]:
        outputs: dict[str, OrtValue] = {}
        uploads: dict[int, OrtValue] = {}  # stages share their tables
        # Each session has its own arena: give the activations back, or every stage would keep a peak's worth.
        options = self._ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self._device}")
        for step, expired in zip(program.steps, program.expiries(), strict=True):
            session = self._sessions[step.graph]
            binding = session.io_binding()
            for name, value in step.inputs.items():
                if not isinstance(value, str) and id(value) not in uploads:
                    uploads[id(value)] = self._ort.OrtValue.ortvalue_from_numpy(
                        np.ascontiguousarray(value), _DEVICE, self._device
                    )
                binding.bind_ortvalue_input(
                    name, outputs[value] if isinstance(value, str) else uploads[id(value)]
                )
            specs = step.outputs(self.graphs[step.graph])
            for spec in specs.values():
                binding.bind_output(spec.name, _DEVICE, self._device)
            session.run_with_iobinding(binding, options)
            outputs.update(zip(specs, binding.get_outputs(), strict=True))
            for name in expired:
                del outputs[name]
        return {name: np.array(outputs[name].numpy()) for name in program.fetch}
