"""What can be compared with the frozen tensors, cheapest first, and which of it this machine can run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from s1rt.engines.verify.emulation import Bf16Emulation, PaddedTwin, PlainBackend, TwinBackend
from s1rt.engines.verify.results import Evidence, Target
from s1rt.engines.verify.run import RunGraphs, run_on_cpu, run_on_device
from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.ort.cpu import CpuBackend, Int8Backend
from s1rt.runtime.backends.ort.cuda import CudaBackend, require_cuda
from s1rt.runtime.backends.ort.kernels import calls_kernels, library_path
from s1rt.runtime.backends.selection import why_unavailable
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.library import Specialisation
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import BackendError
from s1rt.runtime.plan import Mode

BUNDLE = Target("bundle", "The files are intact and belong together", Evidence.BUILT)
SCORING = Target("scoring", "Reading requests and scoring answers", Evidence.CPU)
HEADS = Target("heads", "The model's output layers", Evidence.CPU)
CPU = Target("cpu", "The model on the CPU", Evidence.CPU)
PLAIN = Target("plain", "The model on the CPU, with ONNX operators in place of the C kernels", Evidence.CPU)
FP32 = Target("fp32", "The model for TensorRT, in full precision on the CPU", Evidence.CPU)
STAGES = Target("stages", "The model for the cuda backend, run on the CPU", Evidence.CPU)
BF16 = Target("bf16", "The model for TensorRT, with BF16 emulated on the CPU", Evidence.CPU)
INT8 = Target("int8", "The INT8 model on the CPU", Evidence.CPU)
CUDA = Target("cuda", "The model on the cuda backend", Evidence.GPU)
ENGINES = Target("tensorrt", "TensorRT engines and kernels", Evidence.GPU)

_STRATEGIES: dict[Specialisation, Target] = {
    "none": Target("tensorrt-none", "TensorRT engines, general kernels only", Evidence.GPU),
    "eager": Target("tensorrt-eager", "TensorRT engines, specialised kernels only", Evidence.GPU),
}
"""A running service passes from the first to the second, so an audit checks both."""


@dataclass(frozen=True)
class TargetBackend:
    """A target that runs the whole model: how to load it, and how to run its graphs."""

    target: Target
    load: Callable[[Bundle], Backend]
    run: RunGraphs
    has_engines: bool = False
    """Whether it runs the real engines, and so decides the GPU qualification."""


def backends_for(bundle: Bundle, choice: BackendChoice, mode: Mode, device: int) -> list[TargetBackend]:
    """List the targets in running order. One that cannot run is marked skipped, unless `choice` names it."""
    if choice not in ("auto", "cpu") and (reason := why_unavailable(bundle, choice, device)):
        raise BackendError(f"The {choice} backend cannot run {bundle.folder}. {reason}")
    kind = bundle.manifest.engine_kind

    def on_cpu(target: Target, load: Callable[[Bundle], Backend], files: list[str]) -> TargetBackend:
        slimmed = None if bundle.manifest.files.keys() >= set(files) else "The bundle was slimmed."
        return TargetBackend(replace(target, skipped=slimmed), load, run_on_cpu)

    found = [
        on_cpu(CPU, CpuBackend, bundle.graph_files("cpu")),
        on_cpu(FP32, partial(PaddedTwin, kind=kind), bundle.graph_files("fp32", kind)),
        on_cpu(BF16, partial(Bf16Emulation, kind=kind), bundle.graph_files("bf16", kind)),
    ]
    if mode != "fast" and library_path() and calls_kernels(bundle):
        found.insert(1, on_cpu(PLAIN, PlainBackend, bundle.graph_files("cpu")))
    if kind == "split":
        found.append(on_cpu(STAGES, TwinBackend, bundle.graph_files("fp32")))
    if bundle.graphs("int8"):
        found.append(on_cpu(INT8, Int8Backend, bundle.graph_files("int8")))
    if choice == "cuda":
        found.append(TargetBackend(CUDA, partial(CudaBackend, device=device), run_on_device))
    reason = (
        why_unavailable(bundle, "tensorrt", device)
        if choice in ("auto", "tensorrt")
        else f"--backend is {choice}."
    )
    engines = partial(TensorRtBackend, device=device, verifying=True)
    found.append(TargetBackend(replace(ENGINES, skipped=reason), engines, run_on_device, has_engines=True))
    for strategy, target in _STRATEGIES.items() if mode == "audit" and not reason else ():
        found.append(
            TargetBackend(target, partial(engines, specialisation=strategy), run_on_device, has_engines=True)
        )
    return found


def require_device(choice: BackendChoice, device: int = 0) -> None:
    """Fail if a GPU is asked for and there is none, which needs no bundle to tell."""
    if choice == "tensorrt":
        Device(device).close()
    elif choice == "cuda":
        require_cuda(device)
