"""Runs a bundle's graphs in each of their forms, with no planner and no check on load."""

import contextlib
import shutil
import tempfile

import pytest

from s1rt.engines.build.build import build
from s1rt.engines.build.gpus import RTX_TARGETS
from s1rt.engines.verify.emulation import Bf16Emulation, TwinBackend
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.bundle.bundle import Bundle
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

STAND_INS = ["stand-in", "stand-in staged"]
"""The TensorRT backend with the bundle's own engines, which are split, and with staged ones."""
ON_A_CARD = [pytest.param(form, marks=pytest.mark.gpu) for form in ("gpu", "gpu staged")]
BF16_FORMS = ["rounded", *ON_A_CARD]
"""The engine graphs on the CPU, and the engines themselves. One test judges both."""


@contextlib.contextmanager
def running(bundle, form="cpu", max_tokens=None):
    """Yield a scheduler. Only one stand-in may run at a time."""
    form, _, engines = form.partition(" ")
    if form == "gpu":
        skip_without_card()
    with contextlib.ExitStack() as stack:
        if engines:
            bundle = rebuilt(bundle, stack.enter_context(tempfile.TemporaryDirectory()), engines=engines)
        if form == "stand-in":
            stack.enter_context(stand_in_device(bundle))
        backend = _BACKENDS[form](bundle)
        if max_tokens:
            backend.limits = axis_limits(bundle.manifest, max_tokens)
        yield stack.enter_context(contextlib.closing(Scheduler(backend, bundle.manifest)))


def rebuilt(bundle, folder, **options):
    """A copy of the bundle, built with other options."""
    return build(Bundle.open(shutil.copytree(bundle.folder, folder, dirs_exist_ok=True)), **options)


def skip_without_card():
    try:
        with contextlib.closing(Device()) as device:
            if device.capability not in RTX_TARGETS:
                pytest.skip(f"TensorRT-RTX cannot target {device.name}")
    except BackendError as error:
        pytest.skip(str(error))
