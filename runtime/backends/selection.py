"""Chooses and starts a backend."""

import logging
from pathlib import Path
from typing import Protocol, get_args

from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.ort.cpu import CpuBackend, Int8Backend
from s1rt.runtime.backends.ort.cuda import CudaBackend
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BackendError, BundleError, DeviceLostError, S1rtError

_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_log = logging.getLogger("s1rt")


class BackendClass(Protocol):
    name: str
    precision: Precision

    def __call__(self, bundle: Bundle, device: int = 0) -> Backend: ...

    def files(self, bundle: Bundle) -> list[str]:
        """The files of the bundle that it reads."""

    def check_available(self, bundle: Bundle, device: int = 0) -> None:
        """Fail, quickly, if it cannot run on this machine."""


_CLASSES: tuple[BackendClass, ...] = (TensorRtBackend, CudaBackend, CpuBackend, Int8Backend)
"""In the order of `BackendName`. The first of each name has that backend's own precision."""


def backend_class(name: str, precision: str | None = None) -> BackendClass:
    """Look up the class that runs a backend in a precision, by default its own."""
    named = [each for each in _CLASSES if each.name == name]
    if not named:
        raise S1rtError(f"There is no backend {name!r}. Choose from {', '.join(get_args(BackendChoice))}.")
    for each in named:
        if precision in (None, each.precision):
            return each
    own = " or ".join(each.precision for each in named)
    raise BackendError(
        f"The {name} backend computes in {own}, not {precision}. "
        f"Leave out the precision, or choose the {' or '.join(_names_for(precision))} backend."
    )


def precision_for(bundle: Bundle, asked: str | None) -> str | None:
    """Return the precision that was asked for, or INT8 if the bundle was slimmed to that."""
    slimmed_to_int8 = bundle.holds("int8") and not bundle.holds("cpu")
    return Precision.INT8 if asked is None and slimmed_to_int8 else asked


def why_unavailable(bundle: Bundle, name: str, device: int = 0, precision: str | None = None) -> str | None:
    """Say why a backend cannot run this bundle on this machine, or return None if it can."""
    chosen = backend_class(name, precision)
    try:
        chosen.check_available(bundle, device)
        if missing := set(chosen.files(bundle)) - bundle.manifest.files.keys():
            return f"The bundle was slimmed for another backend or precision, and lacks {min(missing)}."
    except (BundleError, DeviceLostError):
        raise
    except S1rtError as error:
        return str(error)
    return None


def start_backend(
    bundle: Bundle,
    choice: str,
    device: int = 0,
    precision: str | None = None,
    threads: int | None = None,
    *,
    eager: bool = False,
) -> Backend:
    """Start the chosen backend, or for "auto" the first one of that precision that the machine has.

    One that is there and then fails is an error. With `eager`, TensorRT specialises its kernels for a new
    shape before it runs that, and not in the background.
    """
    if choice in ("auto", "cpu"):
        precision = precision_for(bundle, precision)
    reasons = []
    for name in _names_for(precision) if choice == "auto" else (choice,):
        if reason := why_unavailable(bundle, name, device, precision):
            reasons.append(f"{name}: {reason}")
            continue
        backend = _start(backend_class(name, precision), bundle, device, threads, eager)
        _log.info("Using the %s backend (%s).", name, backend.hardware)
        if reasons:  # which are news only on a machine that has a GPU
            level = logging.WARNING if _NVIDIA_DRIVER.exists() else logging.DEBUG
            _log.log(level, "Passed over %s", " ".join(reasons))
        return backend
    subject = "No backend can" if choice == "auto" else "The backend cannot"
    arithmetic = f" in {precision}" if precision else ""
    raise BackendError(f"{subject} run {bundle.folder}{arithmetic}. {' '.join(reasons)}")


def _names_for(precision: str | None) -> list[str]:
    """List the backends that compute in a precision, fastest first."""
    if precision not in (None, *Precision):
        raise S1rtError(f"There is no precision {precision!r}. Choose from {', '.join(Precision)}.")
    return list(dict.fromkeys(each.name for each in _CLASSES if precision in (None, each.precision)))


def _start(chosen: BackendClass, bundle: Bundle, device: int, threads: int | None, eager: bool) -> Backend:
    if isinstance(chosen, type) and issubclass(chosen, CpuBackend):
        if device:
            _log.warning("The cpu backend uses no GPU, so device %d has no effect.", device)
        return chosen(bundle, threads=threads)  # which checks its files as it warms up
    bundle.check(chosen.files(bundle))
    if threads:
        _log.warning("The %s backend runs on the GPU, so the number of threads has no effect.", chosen.name)
    if eager and chosen is TensorRtBackend:
        return TensorRtBackend(bundle, device, specialisation="eager")
    return chosen(bundle, device)
