"""The TensorRT backend's passes, on the stand-in device."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from s1rt.runtime.backends.contract import Program, Step
from s1rt.runtime.backends.tensorrt import transfers as tensorrt_transfers
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.errors import BackendError, DeviceLostError
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_cuda import Counts
from tests.support.stand_in_toy import HIDDEN, built_toy_bundle, toy_program, with_build

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return built_toy_bundle(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def gpu(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path))
    with stand_in_device(bundle) as gpu:
        yield gpu


@pytest.fixture
def backend(bundle, gpu):
    with contextlib.closing(TensorRtBackend(bundle)) as backend:
        gpu.reset_counts()
        yield backend


@pytest.fixture(scope="module")
def check(bundle):
    """Runs a program, and compares the outputs with those of the twins, run on the host with no padding."""
    graphs = bundle.graphs("fp32")
    sessions = {name: onnxruntime.InferenceSession(bundle.folder / g.path) for name, g in graphs.items()}

    def check(backend, program):
        outputs, expected = backend.run(program), {}
        for step in program.steps:
            feed = {name: expected[v] if isinstance(v, str) else v for name, v in step.inputs.items()}
            (expected[step.output],) = sessions[step.graph].run(None, feed)
        assert set(outputs) == set(program.fetch)
        for name, output in outputs.items():
            np.testing.assert_allclose(output, expected[name], atol=1e-5, rtol=1e-5, strict=True)
        return outputs

    return check


def stage_launches(gpu):
    launches, gpu.launches = gpu.launches, []
    return [launch.bindings for launch in launches if launch.graph.startswith("stage")]


@pytest.mark.parametrize("tokens", [1, 63, 64, 65, 2048, 2049, 4096])
@pytest.mark.parametrize("image_tokens", [0, 1, 100])
def test_a_pass_equals_the_unpadded_graphs(backend, check, tokens, image_tokens):
    check(backend, toy_program(tokens, image_tokens=image_tokens))


def test_every_step_can_be_fetched_in_one_download(backend, gpu, check):
    check(backend, toy_program(100, image_tokens=7, heads=[(1, 1), (600, 70), (65, 2)], fetch_all=True))
    assert gpu.counts.downloads == 1


def test_a_stage_runs_alone_on_host_arrays_in_any_memory_order(backend, check):
    hidden = np.asfortranarray(np.random.default_rng(0).random((70, HIDDEN), np.float32))
    previous = np.arange(210, dtype=np.int32).reshape(70, 3).T % 70
    check(backend, Program((Step("stage0", {"hidden": hidden, "previous": previous}, "out"),), ("out",)))


def test_an_output_keeps_its_padding_when_its_reader_names_the_axis_otherwise(backend, check):
    *steps, _, head = toy_program(100).steps
    head = Step("head", {**head.inputs, "hidden": "middle"}, "logits")  # 128 tokens, where reads would be 512
    check(backend, Program((*steps, head), ("logits",)))


def test_more_live_outputs_than_slots_do_not_overwrite_each_other(backend, check):
    *steps, head = toy_program(100).steps
    heads = [Step("head", {**head.inputs, "hidden": step.output}, f"of {step.output}") for step in steps]
    check(backend, Program((*steps, *heads), tuple(head.output for head in heads)))


def test_long_short_long_leaves_nothing_stale_and_results_stay_the_callers(backend, check):
    first = check(backend, toy_program(3000))["logits0"]
    kept = first.copy()
    check(backend, toy_program(5, seed=1))
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(backend.run(toy_program(3000))["logits0"], kept)


def test_a_pass_makes_one_upload_one_download_one_synchronise_and_no_allocation(backend, gpu):
    for tokens in (10, 900, 4000):
        gpu.reset_counts()
        backend.run(toy_program(tokens, image_tokens=9, heads=[(5, 3)] * 4))
        assert gpu.counts == Counts(allocations=0, uploads=1, downloads=1, synchronises=1, enqueues=8)


def test_a_table_that_stages_share_is_uploaded_once(backend, gpu):
    backend.run(toy_program(100))
    first, second = stage_launches(gpu)
    assert first["previous"] == second["previous"]


def test_stages_keep_shapes_and_addresses_within_a_bucket_whatever_else_the_pass_holds(backend, gpu):
    backend.run(toy_program(200))
    first = stage_launches(gpu)
    backend.run(toy_program(256, image_tokens=90, heads=[(500, 70), (2, 2)]))
    assert stage_launches(gpu) == first


def test_the_first_long_pass_allocates_and_compiles_nothing(backend, gpu):
    contexts, compilations = set(gpu.contexts), gpu.compilations
    for tokens, profile in ((2048, 0), (2049, 1), (10, 0)):
        backend.run(toy_program(tokens))
        assert gpu.launches[-1].profile == profile
    assert (gpu.counts.allocations, gpu.contexts, gpu.compilations) == (0, contexts, compilations)


def test_the_transfer_blocks_grow_once_for_a_larger_pass(bundle, gpu, check, monkeypatch):
    monkeypatch.setattr(tensorrt_transfers, "USUAL_BYTES", 256)
    with contextlib.closing(TensorRtBackend(bundle)) as backend:
        gpu.fail("cudaHostAlloc", code=2)
        with pytest.raises(BackendError, match="cudaHostAlloc failed"):
            backend.run(toy_program(500))
        check(backend, toy_program(500))
        gpu.reset_counts()
        check(backend, toy_program(500, seed=1))
        assert gpu.counts.allocations == 0


def test_warming_up_runs_the_stages_at_the_shapes_and_addresses_of_real_passes(backend, gpu):
    backend.warm_up()
    assert {launch.profile for launch in gpu.launches} == {0, 1}
    warmed = stage_launches(gpu)
    for tokens in (1, 100, 700, 2048):
        backend.run(toy_program(tokens))
        assert stage_launches(gpu)[0] in warmed


def test_a_backend_made_on_one_thread_runs_and_closes_on_others(backend, check):
    for task in (lambda: check(backend, toy_program(3000)), backend.close):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(task).result()
    with pytest.raises(BackendError, match="closed"):
        backend.run(toy_program(10))


def test_classic_engines_run_through_the_same_code(bundle, check):
    classic = with_build(bundle, flavour="classic")
    with stand_in_device(classic), contextlib.closing(TensorRtBackend(classic)) as backend:
        check(backend, toy_program(100))
        check(backend, toy_program(3000))


@pytest.mark.parametrize(
    "call",
    [
        "set_input_shape",
        "set_tensor_address",
        "infer_shapes",
        "get_tensor_shape",
        "execute_async_v3",
    ],
)
def test_a_refused_call_fails_its_pass_with_tensorrts_reason_and_not_the_next(backend, gpu, check, call):
    gpu.fail(call, on_call=2, code=1)
    with pytest.raises(BackendError, match="injected fault 1") as caught:
        backend.run(toy_program(3000))
    assert not isinstance(caught.value, DeviceLostError)
    check(backend, toy_program(3000, seed=1))


def test_a_half_bound_context_is_not_trusted_with_its_earlier_shapes(backend, gpu, check):
    backend.run(toy_program(10))
    gpu.fail("set_input_shape", on_call=2, code=1)
    with pytest.raises(BackendError):
        backend.run(toy_program(1000))
    check(backend, toy_program(10))


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("cudaStreamSynchronize", 700),
        ("cudaStreamSynchronize", 1),
        ("cudaMemcpyAsync", 719),
        ("execute_async_v3", 700),
    ],
)
def test_a_fatal_error_latches_and_nothing_more_is_queued(backend, gpu, call, code):
    gpu.fail(call, code=code)
    with pytest.raises(DeviceLostError, match=f"error {code} .*Restart"):
        backend.run(toy_program(10))
    gpu.reset_counts()
    with pytest.raises(DeviceLostError, match=f"error {code}"):
        backend.run(toy_program(10))
    assert gpu.counts == Counts()
