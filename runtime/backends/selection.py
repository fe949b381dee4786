"""Chooses and starts a backend."""

import logging
from typing import Protocol, get_args

from s1rt.runtime.backends.contract import Backend
from s1rt.runtime.backends.names import BackendChoice, BackendName
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.backends.ort.cuda import CudaBackend
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BackendError, BundleError, DeviceLostError, S1rtError

_log = logging.getLogger("s1rt")


class BackendClass(Protocol):
    precision: Precision

    def __call__(self, bundle: Bundle, device: int = 0) -> Backend: ...

    def files(self, bundle: Bundle) -> list[str]:
        """The files of the bundle that it reads."""

    def check_available(self, bundle: Bundle, device: int = 0) -> None:
        """Fail, quickly, if it cannot run on this machine."""


_CLASSES: dict[str, BackendClass] = {"tensorrt": TensorRtBackend, "cuda": CudaBackend, "cpu": CpuBackend}


def backend_class(name: str) -> BackendClass:
    if name not in _CLASSES:
        raise S1rtError(f"There is no backend {name!r}. Choose from {', '.join(get_args(BackendChoice))}.")
    return _CLASSES[name]


def why_unavailable(bundle: Bundle, name: str, device: int = 0) -> str | None:
    """Why a backend cannot run this bundle on this machine; None if it can."""
    chosen = backend_class(name)
    try:
        chosen.check_available(bundle, device)
        if missing := set(chosen.files(bundle)) - bundle.manifest.files.keys():
            return f"The bundle was slimmed for another backend, and lacks {min(missing)}."
    except (BundleError, DeviceLostError):
        raise
    except S1rtError as error:
        return str(error)
    return None


def start_backend(
    bundle: Bundle, choice: str, device: int = 0, precision: str | None = None, threads: int | None = None
) -> Backend:
    """`auto` passes over backends that the machine lacks. One that is there and then fails is an error."""
    reasons = []
    for name in get_args(BackendName) if choice == "auto" else (choice,):
        chosen = backend_class(name)
        if precision not in (None, chosen.precision):
            reasons.append(f"{name}: It computes in {chosen.precision}, not {precision}.")
            continue
        if reason := why_unavailable(bundle, name, device):
            reasons.append(f"{name}: {reason}")
            continue
        bundle.check(chosen.files(bundle))
        backend = CpuBackend(bundle, threads=threads) if name == "cpu" else chosen(bundle, device)
        if reasons:
            _log.warning(
                "Using the %s backend (%s). Passed over %s", name, backend.hardware, " ".join(reasons)
            )
        else:
            _log.info("Using the %s backend (%s).", name, backend.hardware)
        return backend
    subject = "No backend can" if choice == "auto" else "The backend cannot"
    raise BackendError(f"{subject} run {bundle.folder}. {' '.join(reasons)}")
