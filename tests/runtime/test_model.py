import asyncio
import contextlib
import gc
import os
import pydoc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import s1rt
from tests.support.servers import wait_until
from tests.support.stand_in import stand_in_device
from tests.support.traffic import CHOICE, held_passes, request_for, samples_for
from tests.support.vela_cases import assert_same

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(vela_bundle):
    with s1rt.load(vela_bundle.folder, "cpu") as loaded:
        yield loaded


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_8_threads_with_50_mixed_requests_each_get_their_serial_answers(vela_bundle, backend):
    device = stand_in_device(vela_bundle) if backend == "tensorrt" else contextlib.nullcontext()
    with device, s1rt.load(vela_bundle.folder, backend) as model:
        choice, options, _, hallucination = samples_for(model)
        short = [request_for(model, f"Order {number} is late.") for number in range(7)]
        bodies = [choice, options, hallucination, *short, request_for(model, " ")]

        def outcome(body):
            try:
                return model.system_one_request(body)
            except s1rt.RequestError as error:
                return error.detail

        def client(first):
            for number in range(first, first + 50):
                assert_same(outcome(bodies[number % len(bodies)]), serial[number % len(bodies)], 1e-5)

        serial = [outcome(body) for body in bodies]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(client, range(8)))
        assert model.counters.passes < 300, "passes were shared"


def test_screenshots_asked_about_at_once_get_their_serial_answers(cua_image_bundle):
    with s1rt.load(cua_image_bundle.folder, "cpu") as model, ThreadPoolExecutor(6) as pool:
        bodies = samples_for(model)
        serial = [model.system_one_request(body) for body in bodies]
        assert_same(list(pool.map(model.system_one_request, bodies * 2)), serial * 2, 1e-5)


def test_error_700_on_the_third_synchronise_fails_that_request_and_all_later_ones(vela_bundle):
    with (
        stand_in_device(vela_bundle, settled=True) as gpu,
        s1rt.load(vela_bundle.folder, "tensorrt") as model,
    ):
        body = request_for(model)
        gpu.fail("cudaStreamSynchronize", on_call=3, code=700)
        assert model.system_one_request(body) == model.system_one_request(body)
        with pytest.raises(s1rt.DeviceLostError):
            model.system_one_request(body)
        gpu.reset_counts()
        with pytest.raises(s1rt.DeviceLostError):
            model.system_one_request(body)
        assert (model.healthy, gpu.counts.enqueues, gpu.counts.uploads) == (False, 0, 0)


def test_the_async_entry_point_gives_the_same_answers_and_errors(model):
    async def ask(*bodies):
        return await asyncio.gather(*map(model.system_one_request_async, bodies), return_exceptions=True)

    answer, refusal = asyncio.run(ask(request_for(model), {}))
    assert answer == model.system_one_request(request_for(model))
    assert isinstance(refusal, s1rt.RequestError) and refusal.status == 422


def test_cancelling_a_task_drops_its_request(model):
    async def scenario(passes):
        first = asyncio.create_task(model.system_one_request_async(request_for(model)))
        await asyncio.to_thread(passes.wait_for_one)
        second = asyncio.create_task(model.system_one_request_async(request_for(model)))
        await asyncio.to_thread(wait_until, lambda: model.queued)
        second.cancel()
        await asyncio.to_thread(wait_until, lambda: not model.queued)
        passes.release()
        await first

    with held_passes() as passes:
        asyncio.run(scenario(passes))
        model.system_one_request(request_for(model))
        assert passes.started == 2


def test_ever_new_questions_do_not_grow_the_heap_without_bound(model):
    def live_blocks_after(batch):
        for number in range(20):
            criteria = {f"option {batch} {number} {option}": None for option in range(250)}
            model.planner.plan(request_for(model, team=CHOICE | {"criteria": criteria}))
        gc.collect()
        return sys.getallocatedblocks()

    full = live_blocks_after("first")
    assert live_blocks_after("second") - full < 1000  # keeping 5,000 options would take over 10,000


def test_a_model_that_is_dropped_stops_its_worker(vela_bundle):
    before = set(threading.enumerate())
    model = s1rt.load(vela_bundle.folder, "cpu")
    [worker] = set(threading.enumerate()) - before
    del model
    assert not worker.is_alive()


def test_a_closed_model_says_so(vela_bundle):
    with s1rt.load(vela_bundle.folder, "cpu") as model:
        model.close()
    with pytest.raises(s1rt.BackendError, match="closed"):
        model.system_one_request(request_for(model))


def test_a_model_refuses_to_run_in_a_forked_process(model, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert not model.healthy
    with pytest.raises(s1rt.BackendError, match="fork"):
        model.system_one_request(request_for(model))


def test_importing_s1rt_imports_only_the_standard_library(tmp_path):
    program = (
        "import sys; before = set(sys.modules); import s1rt\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "s1rt\n"


def test_a_service_imports_no_export_tools_and_exits_with_its_model_open(vela_bundle, tmp_path):
    program = (
        "import sys, s1rt; app = s1rt.create_app(sys.argv[1], 'cpu')\n"
        "print(sorted({'torch', 'transformers', 'onnx', 'polygraphy', 'ray'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", program, vela_bundle.folder]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[]\n"


@pytest.mark.parametrize("kind", [s1rt.VelaModel, s1rt.DeciderModel, s1rt.ClassifierModel])
def test_help_shows_what_each_method_returns(kind):
    page = pydoc.render_doc(kind, renderer=pydoc.plaintext)
    assert "Generator" not in page and "-> s1rt.runtime.api.types.Response" in page
