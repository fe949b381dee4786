"""Runs the FP32 graphs on a GPU with ONNX Runtime's CUDA provider."""

import re
from typing import TYPE_CHECKING

import numpy as np

from s1rt.runtime.axes import axis_limits
from s1rt.runtime.backends.contract import Backend, Program
from s1rt.runtime.backends.device import FATAL_ERRORS
from s1rt.runtime.backends.onnx_runtime import failing_as_backend_error, onnx_runtime
from s1rt.runtime.bundle import Bundle
from s1rt.runtime.errors import BackendError, DeviceLostError
from s1rt.scoring.arrays import Floats

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtValue

_PROVIDER = "CUDAExecutionProvider"
_DEVICE = "cuda"
_ARENA = "gpu:0"
_OUT_OF_MEMORY = re.compile(r"out of memory|Failed to allocate memory|ALLOC_FAILED", re.IGNORECASE)
_CONTEXT_LOST = re.compile(rf"CUDA failure ({'|'.join(map(str, FATAL_ERRORS))})\b")


def require_cuda() -> None:
    ort = onnx_runtime("cuda")
    if _PROVIDER not in ort.get_available_providers():
        raise BackendError("ONNX Runtime has no CUDA provider; install the [cuda] extra in place of [cpu].")
    with failing_as_backend_error("reach a GPU"):
        ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32), _DEVICE)


class CudaBackend(Backend):
    """Tensors stay on the device between graphs, through I/O binding."""

    name = "cuda"
    exact = True

    def __init__(self, bundle: Bundle) -> None:
        self._ort = onnx_runtime("cuda")
        self.graphs = bundle.graphs("fp32")
        self.limits = axis_limits(bundle.manifest, bundle.manifest.backbone.max_tokens)
        self.hardware = "CUDA device 0"
        try:
            self._sessions = {
                name: self._open(str(bundle.folder / g.path)) for name, g in self.graphs.items()
            }
        except BackendError as error:
            if _OUT_OF_MEMORY.search(str(error)):
                needed = 4 * bundle.manifest.backbone.matrix_weights / 1e9
                raise BackendError(
                    f"The model does not fit this GPU in FP32 (over {needed:.0f} GB). "
                    "Use the tensorrt backend."
                ) from error
            raise

    @staticmethod
    def files(bundle: Bundle) -> list[str]:
        return bundle.graph_files("fp32")

    @staticmethod
    def check_available(bundle: Bundle) -> None:
        require_cuda()

    def close(self) -> None:
        self._sessions.clear()

    def _open(self, path: str) -> "InferenceSession":
        options = self._ort.SessionOptions()
        options.log_severity_level = 4
        provider = (_PROVIDER, {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"})
        with failing_as_backend_error(f"load {path}"):
            session = self._ort.InferenceSession(path, options, providers=[provider], enable_fallback=0)
        # onnxruntime-gpu 1.32 lists the provider with no driver, and then runs on the CPU without an error.
        if session.get_providers()[0] != _PROVIDER:
            raise BackendError("ONNX Runtime could not start CUDA. Check the NVIDIA driver, CUDA and cuDNN.")
        return session

    def _run(self, program: Program, axes: list[dict[str, int]]) -> dict[str, Floats]:
        try:
            with failing_as_backend_error("run a pass on the GPU"):
                return self._run_bound(program)
        except BackendError as error:
            if _CONTEXT_LOST.search(str(error)):
                raise DeviceLostError(f"{error} Restart the process.") from error
            if _OUT_OF_MEMORY.search(str(error)):
                tokens = max(sizes.get("tokens", 0) for sizes in axes)
                raise BackendError(
                    f"A pass of {tokens} tokens does not fit this GPU in FP32. "
                    "Shorten the request, or use the tensorrt backend."
                ) from error
            raise

    def _run_bound(self, program: Program) -> dict[str, Floats]:
        outputs: dict[str, OrtValue] = {}
        uploads: dict[int, OrtValue] = {}  # stages share their tables
        # Each session has its own arena: give the activations back, or every stage would keep a peak's worth.
        options = self._ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", _ARENA)
        for step, expired in zip(program.steps, program.expiries(), strict=True):
            session = self._sessions[step.graph]
            binding = session.io_binding()
            for name, value in step.inputs.items():
                if not isinstance(value, str) and id(value) not in uploads:
                    uploads[id(value)] = self._ort.OrtValue.ortvalue_from_numpy(
                        np.ascontiguousarray(value), _DEVICE
                    )
                binding.bind_ortvalue_input(
                    name, outputs[value] if isinstance(value, str) else uploads[id(value)]
                )
            binding.bind_output(self.graphs[step.graph].output.name, _DEVICE)
            session.run_with_iobinding(binding, options)
            (outputs[step.output],) = binding.get_outputs()
            for name in expired:
                del outputs[name]
        return {name: np.array(outputs[name].numpy()) for name in program.fetch}
