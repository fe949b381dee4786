"""Runs a bundle's graphs in each of their forms, with no planner and no check on load."""

import contextlib

import pytest

from s1rt.engines.verify.emulation import Bf16Emulation, TwinBackend
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.bundle.shapes import axis_limits
from s1rt.runtime.errors import BackendError
from s1rt.runtime.execution.scheduler import Scheduler
from tests.support.stand_in import stand_in_device

_BACKENDS = {
    "cpu": CpuBackend,
    "twin": TwinBackend,
    "rounded": Bf16Emulation,
    "stand-in": TensorRtBackend,
    "gpu": TensorRtBackend,
}

BF16_FORMS = ["rounded", pytest.param("gpu", marks=pytest.mark.gpu)]
"""The engine graphs on the CPU, and the engines themselves. One test judges both."""


@contextlib.contextmanager
def running(bundle, form="cpu", max_tokens=None):
    """Yield a scheduler. Only one stand-in may run at a time."""
    if form == "gpu":
        skip_without_card()
    with stand_in_device(bundle) if form == "stand-in" else contextlib.nullcontext():
        backend = _BACKENDS[form](bundle)
        if max_tokens:
            backend.limits = axis_limits(bundle.manifest, max_tokens)
        with contextlib.closing(Scheduler(backend, bundle.manifest)) as scheduler:
            yield scheduler


def skip_without_card():
    try:
        with contextlib.closing(Device()) as device:
            if device.capability != 89:
                pytest.skip(f"{device.name} is not an SM89 card")
    except BackendError as error:
        pytest.skip(str(error))
