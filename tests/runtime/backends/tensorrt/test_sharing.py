"""Several models on one stand-in GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.sharing import SharedGpu
from s1rt.runtime.backends.tensorrt.warm_up import CONTEXT_DEVICE_BYTES, context_count
from s1rt.runtime.errors import UnavailableError
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_toy import built_toy_bundle, toy_program


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return built_toy_bundle(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def gpu(bundle):
    with stand_in_device(bundle) as gpu:
        yield gpu


def context_bytes(bundle):
    return CONTEXT_DEVICE_BYTES * context_count(bundle.manifest, bundle.manifest.build)


def logits_of(backend, tokens):
    return backend.run(toy_program(tokens))["logits0"]


def test_two_models_fit_where_two_workspaces_would_not_and_take_turns(bundle, gpu):
    with contextlib.closing(TensorRtBackend(bundle)) as first:
        expected = {tokens: logits_of(first, tokens) for tokens in (10, 100)}
        gpu.memory_bytes = 2 * bundle.manifest.build.device_bytes - 1 + context_bytes(bundle)
        alone = len(gpu.blocks)
        with contextlib.closing(TensorRtBackend(bundle)) as second, ThreadPoolExecutor(2) as pool:
            assert len(gpu.blocks) == 2 * alone - 1
            # The stand-in fails the test if both compute at once.
            for actual, tokens in zip(
                pool.map(logits_of, [first, second] * 9, [10, 100] * 9), [10, 100] * 9, strict=True
            ):
                np.testing.assert_array_equal(actual, expected[tokens])
            first.close()
            np.testing.assert_array_equal(logits_of(second, 10), expected[10])


def test_a_model_that_cannot_fit_takes_no_memory_from_the_loaded_one(bundle, gpu):
    with contextlib.closing(TensorRtBackend(bundle)) as first:
        gpu.memory_bytes = gpu.allocated_bytes + context_bytes(bundle)
        gpu.reset_counts()
        with pytest.raises(UnavailableError, match="beside the models that are loaded"):
            TensorRtBackend(bundle)
        assert gpu.counts.allocations == 0 and logits_of(first, 10).any()


def test_a_model_gets_the_smallest_block_that_holds_it_or_a_new_one(gpu):
    shared = SharedGpu()
    with contextlib.closing(Device()) as device, device.current(), contextlib.ExitStack() as held:
        small, large, *others = (
            held.enter_context(shared.block(device, size, "a pass")) for size in (1000, 3000, 900, 2000)
        )
        assert others == [small, large] and gpu.allocated_bytes == 4000
