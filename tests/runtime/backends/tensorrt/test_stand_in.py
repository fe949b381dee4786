"""The stand-in device is only worth its strictness, and its likeness to the installed bindings."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt_rtx
from cuda.bindings import driver, runtime

from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.backends.tensorrt.device import Device, HostBuffer
from s1rt.runtime.backends.tensorrt.library import ErrorLog, Rtx
from tests.support import stand_in_tensorrt
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_cuda import Stream, Violation
from tests.support.stand_in_driver import Driver
from tests.support.stand_in_runtime import Cuda
from tests.support.stand_in_toy import built_toy_bundle, toy_program


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return built_toy_bundle(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def rig(bundle):
    """The first stage, bound correctly by hand for 64 tokens."""
    with stand_in_device(bundle) as gpu, (device := Device()).current():
        library = Rtx()
        runtime = library.api.Runtime(ErrorLog(library).logger)
        engine = runtime.deserialize_cuda_engine((bundle.folder / "engines/stage0.engine").read_bytes())
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(
            tensorrt_rtx.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        library.configure_runtime(config, config.create_runtime_cache(), "eager")
        context = engine.create_execution_context(config)
        size = engine.get_device_memory_size_for_profile_v2(0)
        at = {name: device.allocate(8192, name) for name in ("hidden", "previous", "out")}
        scratch = device.allocate(size, "scratch")
        context.set_device_memory(scratch, size)
        assert context.set_input_shape("hidden", (64, 32)) and context.set_input_shape("previous", (3, 64))
        assert all(context.set_tensor_address(name, address) for name, address in at.items())
        yield SimpleNamespace(gpu=gpu, device=device, config=config, context=context, scratch=scratch, **at)
        gpu.violations.clear()
        gpu.streams[device.stream] = Stream(0)
        device.close()


def public(holder):
    return [name for name in dir(holder) if not name.startswith("_")]


def parameters(method):
    return list(inspect.signature(method).parameters)[1:]


@pytest.mark.parametrize(
    "name", ["Runtime", "ICudaEngine", "IRuntimeConfig", "IRuntimeCache", "IExecutionContext"]
)
def test_its_tensorrt_methods_and_their_parameters_are_the_real_ones(name):
    ours, real = getattr(stand_in_tensorrt, name), getattr(tensorrt_rtx, name)
    assert public(ours) and set(public(ours)) <= set(public(real))
    for method in filter(inspect.isfunction, (getattr(ours, member) for member in public(ours))):
        overloads = re.findall(rf"{method.__name__}\(self(.*)\) ->", getattr(real, method.__name__).__doc__)
        assert parameters(method) in [re.findall(r", (\w+): ", overload) for overload in overloads]


def test_its_engine_attributes_are_the_real_ones(rig):
    assert set(public(rig.context._engine)) <= set(public(tensorrt_rtx.ICudaEngine))


@pytest.mark.parametrize(("ours", "real"), [(Cuda, runtime), (Driver, driver)])
def test_its_cuda_functions_and_their_parameters_are_the_real_ones(ours, real):
    assert set(public(ours)) <= set(public(real))
    for name, method in inspect.getmembers(ours, inspect.isfunction):
        if name.startswith("cu"):
            assert parameters(method) == list(inspect.signature(getattr(real, name)).parameters), name


def test_fresh_memory_is_poisoned_and_copies_happen_only_at_the_synchronise(rig):
    source, target = rig.device.pin(256), rig.device.pin(256)
    rig.device.download(target, rig.out, 256)
    rig.device.synchronise()
    assert np.isnan(target.content.view(np.float32)).all()
    source.content[:] = 1
    rig.device.upload(rig.out, source, 256)
    rig.device.download(target, rig.out, 256)
    assert np.isnan(target.content.view(np.float32)).all()
    source.content[:] = 2
    rig.device.synchronise()
    assert (target.content == 2).all()


def test_a_shape_outside_the_profile_is_refused_and_the_last_one_stays(rig):
    assert not rig.context.set_input_shape("hidden", (2049, 32))
    assert rig.context.get_tensor_shape("out") == (64, 32)


def test_a_profile_switch_voids_the_shapes(rig):
    assert rig.context.execute_async_v3(rig.device.stream)
    assert rig.context.set_optimization_profile_async(1, rig.device.stream)
    assert set(rig.context.infer_shapes()) == {"hidden", "previous"}
    assert not rig.context.execute_async_v3(rig.device.stream)


MISTAKES = {
    "misaligned": lambda rig: rig.context.set_tensor_address("out", rig.out + 16),
    "not inside a device allocation": lambda rig: rig.context.set_tensor_address("out", rig.out + 256),
    "overwrite its own data": lambda rig: rig.context.set_tensor_address("out", rig.hidden),
    "scratch is too small": lambda rig: rig.context.set_device_memory(rig.scratch, 256),
    "default stream": lambda rig: rig.context.execute_async_v3(0),
    "not inside a pinned allocation": lambda rig: rig.device.upload(rig.out, HostBuffer(4096, None), 256),
    "freed while work was queued": lambda rig: (
        rig.context.execute_async_v3(rig.device.stream) and rig.device.free(rig.out)
    ),
}


@pytest.mark.parametrize("rule", MISTAKES)
def test_what_a_gpu_would_let_pass_is_a_violation(rig, rule):
    with pytest.raises(Violation, match=rule):
        MISTAKES[rule](rig)
        rig.context.execute_async_v3(rig.device.stream)


def enqueue(rig):
    assert rig.context.execute_async_v3(rig.device.stream)


def captured(rig):
    rig.gpu.zero_outputs = True  # its inputs are poison
    enqueue(rig)
    rig.device.synchronise()
    return rig.device.capture(lambda: enqueue(rig))


CAPTURE_MISTAKES = {
    "cudaStreamSynchronize during": lambda rig: rig.device.capture(rig.device.synchronise),
    "cudaMalloc during": lambda rig: rig.device.capture(lambda: rig.device.allocate(256, "more")),
    "first run": lambda rig: rig.device.capture(lambda: enqueue(rig)),
    "bound again": lambda rig: captured(rig) and rig.context.set_input_shape("hidden", (64, 32)),
    "will be swapped": lambda rig: (Rtx().configure_runtime(rig.config, None, "lazy"), captured(rig)),
}


@pytest.mark.parametrize("rule", CAPTURE_MISTAKES)
def test_a_capture_has_cudas_rules(rig, rule):
    with pytest.raises(Violation, match=rule):
        CAPTURE_MISTAKES[rule](rig)


def test_captured_work_runs_only_when_it_is_replayed(rig):
    replay, out = captured(rig), rig.gpu.tensor(rig.out, "float32", (64, 32))
    out[:] = 1
    rig.device.synchronise()
    assert out.all()
    replay()
    rig.device.synchronise()
    assert not out.any()


def test_a_thread_must_make_the_device_current_and_have_the_stream_to_itself(rig):
    def synchronise():
        with rig.device.current():
            rig.device.synchronise()

    enqueue(rig)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(Violation, match="no device current"):
            pool.submit(rig.device.synchronise).result()
        with pytest.raises(Violation, match="two threads"):
            pool.submit(synchronise).result()


def test_two_streams_may_not_compute_at_once(rig):
    enqueue(rig)
    rig.gpu.streams[1] = Stream(0)
    with pytest.raises(Violation, match="two models"):
        rig.context.execute_async_v3(1)
    del rig.gpu.streams[1]


def test_a_leak_fails_the_block(bundle):
    with (
        pytest.raises(AssertionError, match="1 device blocks leaked"),
        stand_in_device(bundle),
        (device := Device()).current(),
    ):
        device.allocate(1, "a leak")


def test_it_can_put_out_zeros_without_complaint(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path))
    with stand_in_device(bundle) as gpu:
        backend = TensorRtBackend(bundle)
        assert backend.run(toy_program(10))["logits0"].all()
        gpu.zero_outputs = True
        assert not backend.run(toy_program(10))["logits0"].any()
        backend.close()
