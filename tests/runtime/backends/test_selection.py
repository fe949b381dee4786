import contextlib
import logging
import sys

import pytest

from s1rt import BackendError, S1rtError
from s1rt.engines.slim import slim
from s1rt.runtime.backends import selection
from s1rt.runtime.backends.ort.cuda import CudaBackend
from s1rt.runtime.backends.selection import start_backend
from tests.support.stand_in import stand_in_device


@pytest.fixture
def gpu(vela_bundle, monkeypatch):
    """The stand-in, on a machine whose ONNX Runtime cannot use it."""

    def unavailable(bundle, device):
        raise BackendError("No CUDA provider.")

    monkeypatch.setattr(CudaBackend, "check_available", unavailable)
    with stand_in_device(vela_bundle) as device:
        yield device


def chosen(bundle, choice):
    with contextlib.closing(start_backend(bundle, choice)) as backend:
        return backend.name


def test_auto_takes_tensorrt_and_logs_it(vela_bundle, gpu, s1rt_log):
    assert chosen(vela_bundle, "auto") == "tensorrt"
    assert f"Using the tensorrt backend ({gpu.name})" in s1rt_log.text


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path):
    monkeypatch.setattr(selection, "_NVIDIA_DRIVER", tmp_path)


def test_auto_warns_of_what_it_passed_over_and_why(vela_bundle, gpu, s1rt_log):
    gpu.count = 0
    assert chosen(vela_bundle, "auto") == "cpu"
    record = s1rt_log.records[-1]
    assert record.levelno == logging.WARNING
    assert "tensorrt: " in record.message and "cuda: No CUDA provider." in record.message


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("capability", (9, 0), "is SM90, and the engines are for SM80, SM86, SM89"),
        ("memory_bytes", 1 << 20, "GB, and the engines need"),
    ],
    ids=["H100", "too small"],
)
def test_auto_passes_over_a_card_that_the_engines_do_not_suit(
    vela_bundle, gpu, s1rt_log, setting, value, reason
):
    setattr(gpu, setting, value)
    assert chosen(vela_bundle, "auto") == "cpu"
    assert s1rt_log.records[-1].levelno == logging.WARNING and reason in s1rt_log.records[-1].message


def test_a_named_backend_never_falls_back(vela_bundle, gpu):
    gpu.count = 0
    with pytest.raises(BackendError, match=r"The backend cannot run .* tensorrt: "):
        chosen(vela_bundle, "tensorrt")


def test_auto_does_not_hide_a_gpu_that_is_there_and_fails(vela_bundle, gpu):
    gpu.fail("cudaMalloc", code=2)
    with pytest.raises(BackendError, match="GB free"):
        chosen(vela_bundle, "auto")


def test_a_missing_package_names_its_extra(vela_bundle, gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(BackendError, match=r"\[rtx\]"):
        chosen(vela_bundle, "tensorrt")


def test_when_nothing_can_run_every_reason_is_given(vela_bundle, gpu, tmp_path):
    gpu.count = 0
    with pytest.raises(BackendError, match=r"No backend can run .*tensorrt: .*cuda: .*cpu: .*slimmed"):
        chosen(slim(vela_bundle, tmp_path / "slim", "tensorrt"), "auto")


def test_an_unknown_name_lists_the_choices(vela_bundle):
    with pytest.raises(S1rtError, match="auto, tensorrt, cuda, cpu"):
        chosen(vela_bundle, "gpu")
