"""What can be held to the frozen tensors, cheapest first, and which of it this machine can run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from s1rt.engines.verify.emulation import RoundingBackend, TwinBackend
from s1rt.engines.verify.results import Target
from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.backends.ort.cuda import CudaBackend, require_cuda
from s1rt.runtime.backends.selection import why_unavailable
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.library import Specialisation
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import BackendError
from s1rt.runtime.requests.samples import Mode

BUNDLE = Target("bundle", "Files, and the ties between graphs and engines", "built")
SCORING = Target("scoring", "Tokens, and scoring on the frozen logits", "checked on the CPU")
HEADS = Target("heads", "Heads on the frozen hidden states", "checked on the CPU")
CPU = Target("cpu", "CPU graphs", "checked on the CPU")
TWINS = Target("fp32", "Engine graphs' FP32 twins", "checked on the CPU")
ROUNDED = Target("bf16", "BF16 engine graphs, emulated by rounding", "checked on the CPU")
CUDA = Target("cuda", "FP32 graphs on ONNX Runtime's CUDA provider", "run on a GPU")
ENGINES = Target("tensorrt", "TensorRT engines", "run on a GPU")

_STRATEGIES: dict[Specialisation, str] = {"none": "general kernels only", "eager": "specialised kernels only"}
"""A running service passes from the first to the second, so an audit checks both."""


@dataclass(frozen=True)
class Runner:
    target: Target
    start: Callable[[Bundle], Backend]


def runners(bundle: Bundle, choice: BackendChoice, mode: Mode) -> list[Runner]:
    """Those that cannot run are listed too, with the reason. A backend that is asked for by name must run."""
    if choice != "auto" and (reason := why_unavailable(bundle, choice)):
        raise BackendError(f"The {choice} backend cannot run {bundle.folder}. {reason}")
    found = [
        Runner(replace(target, skipped=_why_lacking(bundle, backend)), backend)
        for target, backend in ((CPU, CpuBackend), (TWINS, TwinBackend), (ROUNDED, RoundingBackend))
    ]
    if choice == "cuda":
        found.append(Runner(CUDA, CudaBackend))
    reason = (
        why_unavailable(bundle, "tensorrt") if choice in ("auto", "tensorrt") else f"--backend is {choice}."
    )
    found.append(Runner(replace(ENGINES, skipped=reason), TensorRtBackend))
    if mode == "audit" and not reason:
        for strategy, kernels in _STRATEGIES.items():
            target = Target(f"{ENGINES.name}-{strategy}", f"{ENGINES.title}, {kernels}", ENGINES.evidence)
            found.append(Runner(target, partial(TensorRtBackend, specialisation=strategy)))
    if all(runner.target.skipped for runner in found):
        raise BackendError(f"Nothing in {bundle.folder} can run here. Verify the full bundle. {reason}")
    return found


def require_device(choice: BackendChoice) -> None:
    """Fail if a GPU is asked for and there is none, which needs no bundle to tell."""
    if choice == "tensorrt":
        Device().close()
    elif choice == "cuda":
        require_cuda()


def _why_lacking(bundle: Bundle, backend: type[CpuBackend]) -> str | None:
    return None if bundle.manifest.files.keys() >= set(backend.files(bundle)) else "The bundle was slimmed."
