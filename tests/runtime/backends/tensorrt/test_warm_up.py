"""A model answers with few contexts, and adds the rest without holding up its passes or another model's."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from s1rt.runtime.backends.tensorrt import warm_up
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.execution import scheduler as scheduling
from s1rt.runtime.execution.scheduler import Scheduler
from tests.runtime.backends.tensorrt.test_split import asking, outputs_of
from tests.support.stand_in import stand_in_device

PATIENCE = 60


@pytest.fixture
def bundle(cua_text_bundle):
    return cua_text_bundle


@pytest.fixture
def gpu(bundle):
    with stand_in_device(bundle) as gpu:
        yield gpu


@pytest.fixture
def backend(bundle, gpu):
    with contextlib.closing(TensorRtBackend(bundle)) as backend:
        yield backend


@contextlib.contextmanager
def held_up(gpu, function):
    """Make the next call of a function last until the block ends. Yields a wait for that call."""
    reached, released = threading.Event(), threading.Event()

    def hold(called):
        if called == function and not reached.is_set():
            reached.set()
            assert released.wait(PATIENCE)

    gpu.on_call = hold
    try:
        yield lambda: reached.wait(PATIENCE)
    finally:
        released.set()


def test_it_starts_with_a_context_for_each_engine_and_profile_and_ends_with_the_estimate(
    bundle, gpu, backend
):
    build, gpu.computes = bundle.manifest.build, False
    assert len(gpu.contexts) == 2 * len(build.engines)
    backend.warm_up()
    backend.finish_warm_up()
    assert len(gpu.contexts) == warm_up.context_count(bundle.manifest, build)


@pytest.mark.parametrize("slow", ["create_execution_context", "serialize"])
@pytest.mark.parametrize("work", ["another model's load", "its own warming up"])
def test_a_pass_waits_for_no_slow_context_or_save(bundle, gpu, backend, slow, work, monkeypatch):
    expected = outputs_of(backend, bundle, [asking(10)])
    monkeypatch.setattr(warm_up, "captured_sizes", lambda limits, all=warm_up.captured_sizes: all(limits)[:1])
    start = backend.finish_warm_up if "own" in work else lambda: TensorRtBackend(bundle).close()
    with ThreadPoolExecutor(2) as pool:
        with held_up(gpu, slow) as reached:
            behind = pool.submit(start)
            assert reached()
            actual = pool.submit(outputs_of, backend, bundle, [asking(10)]).result(PATIENCE)
            assert not behind.done()
        behind.result()
    np.testing.assert_array_equal(actual, expected)


def test_answers_stay_the_same_all_through_warming_up(bundle, gpu, backend):
    expected = {tokens: outputs_of(backend, bundle, [asking(tokens)]) for tokens in (10, 100, 200)}
    backend.warm_up()
    while 256 not in backend.details["cuda_graph_tokens"]:
        for tokens, logits in expected.items():
            np.testing.assert_array_equal(outputs_of(backend, bundle, [asking(tokens)]), logits)
        assert backend.helper.is_alive()
    assert backend.replayed_passes


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("BUDGET_SECONDS", -1, "It has taken"),
        ("SPARE_HOST_BYTES", 2**60, "The host has only"),
        ("SPARE_DEVICE_BYTES", 2**60, "The GPU has only"),
        (None, None, "injected fault"),
    ],
)
def test_it_stops_at_its_budget_or_a_refusal_and_still_answers(
    bundle, gpu, backend, monkeypatch, s1rt_log, name, value, reason
):
    contexts = set(gpu.contexts)
    monkeypatch.setattr(warm_up, name, value) if name else gpu.fail("create_execution_context", code=1)
    backend.finish_warm_up()
    assert gpu.contexts == contexts and reason in s1rt_log.text
    assert outputs_of(backend, bundle, [asking(10)]).any()


def test_the_next_pass_is_prepared_while_one_runs(bundle, gpu, backend, monkeypatch):
    prepared = threading.Semaphore(0)

    def counted(*arguments, make=scheduling.Pass):
        packed = make(*arguments)
        prepared.release()
        return packed

    monkeypatch.setattr(scheduling, "Pass", counted)
    with contextlib.closing(Scheduler(backend, bundle.manifest)) as scheduler:
        with held_up(gpu, "cudaStreamSynchronize") as reached:
            first = scheduler.submit([asking(10)])
            assert reached() and prepared.acquire(timeout=PATIENCE)
            second = scheduler.submit([asking(10)])
            assert prepared.acquire(timeout=PATIENCE) and not first.done()
        np.testing.assert_array_equal(first.result(), second.result())
