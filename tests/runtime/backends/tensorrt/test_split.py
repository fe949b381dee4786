"""Split engines and kernels on the stand-in device, against the CPU backend."""

import contextlib
import dataclasses
import shutil

import numpy as np
import pytest
from cuda.bindings import driver, runtime

import s1rt
from s1rt.runtime.backends.contract import Program, Step
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.errors import BackendError, DeviceLostError
from s1rt.runtime.execution.passes import Pass
from s1rt.runtime.execution.tables import ChunkColumn
from s1rt.runtime.plan import Block, GraphCall
from tests.support.runners import running
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_cuda import Counts, Violation
from tests.support.stand_in_driver import Driver
from tests.support.stand_in_runtime import Cuda
from tests.support.stand_in_toy import with_build
from tests.support.trees import Calls, ints, pieces_of, tree_of

pytestmark = pytest.mark.slow

TOLERANCE = 2e-4
CAPTURED = [64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048]


@pytest.fixture(scope="module")
def bundle(cua_text_bundle):
    return cua_text_bundle


@pytest.fixture
def gpu(bundle):
    with stand_in_device(bundle) as gpu:
        yield gpu


@pytest.fixture
def backend(bundle, gpu):
    with started(bundle, gpu) as backend:
        yield backend


@pytest.fixture(scope="module")
def errors(bundle):
    """Runs trees as one pass, and returns how far its outputs are from the CPU backend's."""
    with running(bundle) as cpu:

        def errors(backend, *trees):
            actual, expected = (outputs_of(each, bundle, trees) for each in (backend, cpu.backend))
            return np.abs(actual - expected)

        yield errors


@contextlib.contextmanager
def started(bundle, gpu):
    gpu.computes = False  # the passes of a load are blank
    with contextlib.closing(TensorRtBackend(bundle)) as backend:
        backend.finish_warm_up()
        gpu.computes = True
        gpu.reset_counts()
        yield backend


def outputs_of(backend, bundle, trees):
    packed = Pass(pieces_of(*trees), bundle.manifest, backend.graphs)
    return np.concatenate([logits for _, logits in packed.logits(backend.run(packed.program))])


def asking(tokens, reads=1, seed=0):
    """A tree of so many tokens, whose last `reads` go through the head."""
    tree = tree_of(tokens, 0, seed=seed)
    call = GraphCall("letters", rows={"last_rows": ints(range(tokens - reads, tokens))})
    return dataclasses.replace(tree, blocks=(Block("q", ints([]), Calls([call])),))


def test_every_short_bucket_replays_as_one_graph_with_few_reads_or_many(backend, gpu, errors):
    assert backend.details["cuda_graph_tokens"] == CAPTURED
    for tokens in (1, *CAPTURED, 65):
        for reads in (1, tokens):
            gpu.reset_counts()
            assert errors(backend, asking(tokens, reads)).max() < TOLERANCE
            assert gpu.counts == Counts(uploads=1, downloads=1, synchronises=1, enqueues=2)  # with the head
            assert gpu.calls["cudaGraphLaunch"] == 1


def test_a_shared_pass_of_forked_trees_gives_each_its_own_states(backend, errors):
    trees = tree_of(70, 5, 0, 66), tree_of(3, 1, 2, seed=1), tree_of(520, 9, 9, seed=2), tree_of(9, 2, seed=3)
    assert errors(backend, *trees).max() < TOLERANCE


def test_no_pass_allocates_or_changes_a_context_not_even_the_first_long_one(backend, gpu, errors):
    contexts = set(gpu.contexts)
    assert len(contexts) == backend.details["contexts"]
    many_segments = [asking(2, seed=seed) for seed in range(40)]
    for trees in ([asking(2049)], [asking(10)], many_segments, [asking(513)], [asking(10, seed=1)]):
        gpu.reset_counts()
        assert errors(backend, *trees).max() < TOLERANCE
        assert gpu.counts == Counts(uploads=1, downloads=1, synchronises=1, enqueues=gpu.counts.enqueues)
        assert (gpu.contexts, len(gpu.streams)) == (contexts, 1)


@pytest.mark.parametrize(
    ("call", "reason", "captured"),
    [
        ("execute_async_v3", "not permitted when stream is capturing", []),
        ("cudaStreamBeginCapture", "error 900", CAPTURED[1:]),
        ("cudaStreamEndCapture", "error 900", CAPTURED[1:]),
        ("cudaGraphInstantiate", "error 900", CAPTURED[1:]),
    ],
)
def test_a_refused_capture_warns_once_and_gives_up_no_other(
    bundle, gpu, errors, s1rt_log, call, reason, captured
):
    if call == "execute_async_v3":
        gpu.refuses_capture = True
    else:
        gpu.fail(call, code=900)
    with started(bundle, gpu) as backend:
        (warning,) = [record.message for record in s1rt_log.records if record.levelname == "WARNING"]
        assert "CUDA graphs were refused" in warning and reason in warning
        for tokens in (10, 200, 10):
            assert errors(backend, asking(tokens)).max() < TOLERANCE
        assert (backend.details["cuda_graph_tokens"], backend.replayed_passes) == (captured, bool(captured))


@pytest.mark.parametrize(("call", "tokens"), [("cudaGraphLaunch", 10), ("cuLaunchKernel", 2049)])
def test_a_failed_launch_fails_only_its_pass_unless_it_is_fatal(backend, gpu, errors, call, tokens):
    gpu.fail(call, code=1)
    with pytest.raises(BackendError, match=f"{call} failed"):
        errors(backend, asking(tokens))
    assert errors(backend, asking(tokens)).max() < TOLERANCE
    gpu.fail(call, code=700)
    with pytest.raises(DeviceLostError):
        errors(backend, asking(tokens))


def test_the_kernels_own_source_answers_from_the_addresses_and_grids_of_a_replayed_graph(
    backend, gpu, errors
):
    def forked(seed):
        tree = tree_of(66 if seed else 3, 2, 3, seed=seed)
        rows = [range(len(tree.prefix) - 1, len(tree.prefix) + len(block.ids)) for block in tree.blocks]
        calls = [Calls([GraphCall("letters", rows={"last_rows": ints(own)})]) for own in rows]
        blocks = (dataclasses.replace(b, readout=call) for b, call in zip(tree.blocks, calls, strict=True))
        return dataclasses.replace(tree, blocks=tuple(blocks))

    def forget(inputs):
        inputs["chunk_table"][:, ChunkColumn.LOAD_SLOT] = 0

    trees, gpu.rounds = (forked(0), forked(1)), True
    rounding = errors(backend, *trees).mean()
    gpu.plant("delta_rule", inputs=forget)
    unforked = errors(backend, *trees).mean()
    gpu.interprets = True
    # The kernels round their products' operands too, besides the tensors that cross.
    assert errors(backend, *trees).mean() < 3 * rounding < unforked / 3
    assert backend.replayed_passes == 3


@pytest.mark.parametrize("name", ["split2", "attention", "delta_rule_fp32"])
def test_a_fault_can_be_planted_in_one_engine_or_kernel(backend, gpu, errors, name):
    gpu.plant(name, outputs=lambda outputs: outputs["output"][:1].fill(1))
    assert errors(backend, asking(10)).max() > 10 * TOLERANCE
    gpu.plant(name)
    assert errors(backend, asking(10)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda kernel: {"threads": 2 * kernel.threads}, BackendError, "cuLaunchKernel failed"),
        (lambda kernel: {"shared_bytes": kernel.shared_bytes - 1}, Violation, "too little shared memory"),
        (lambda kernel: {"shared_bytes": 100 << 10}, BackendError, "cuFuncSetAttribute failed"),
        (lambda kernel: {"grid": (1, 1)}, Violation, "has the grid"),
        (lambda kernel: {"path": kernel.path.replace("sm89", "sm120")}, BackendError, "error 209"),
    ],
)
def test_a_launch_that_does_not_fit_its_cubin_is_caught(bundle, gpu, errors, change, error, message):
    kernels = tuple(dataclasses.replace(k, **change(k)) for k in bundle.manifest.build.kernels)
    with pytest.raises(error, match=message), started(with_build(bundle, kernels=kernels), gpu) as backend:
        errors(backend, asking(10))
    gpu.violations.clear()


def test_a_manifest_that_forgets_tritons_own_parameters_is_caught(bundle):
    kernels = bundle.manifest.build.kernels
    short = tuple(dataclasses.replace(k, parameters=tuple(filter(None, k.parameters))) for k in kernels)
    with stand_in_device(bundle := with_build(bundle, kernels=short)) as gpu:
        with pytest.raises(Violation, match="other parameters"), started(bundle, gpu):
            pass
        gpu.violations.clear()


def test_shared_memory_above_48_kb_is_asked_for(bundle, gpu, errors):
    kernels = tuple(dataclasses.replace(k, shared_bytes=99 << 10) for k in bundle.manifest.build.kernels)
    with started(with_build(bundle, kernels=kernels), gpu) as backend:
        assert errors(backend, asking(10)).max() < TOLERANCE


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (12, 0), (12, 1)])
def test_every_target_gets_its_own_cubins(bundle, gpu, errors, capability):
    gpu.capability = capability
    with started(bundle, gpu) as backend:
        assert errors(backend, asking(10)).max() < TOLERANCE
        assert {cubin.target for cubin in gpu.modules.values()} == {gpu.target}


def test_device_chooses_the_card_and_the_caller_keeps_its_own(bundle, gpu):
    gpu.count, gpu.capabilities[0] = 2, (9, 0)
    gpu.current.append(0)  # as another library has left it
    with s1rt.load(bundle.folder, "tensorrt", device=1):
        assert [stream.device for stream in gpu.streams.values()] == [1] and gpu.current == [0]
    for device, message in ((0, "is SM90"), (2, "no GPU 2. Choose a device from 0 to 1")):
        with pytest.raises(BackendError, match=message):
            s1rt.load(bundle.folder, "tensorrt", device=device)
    assert gpu.current == [0]


def test_bf16_inputs_are_rounded_to_even_and_a_nan_stays_one(backend, gpu):
    name = "split1"
    inputs = {
        s.name: np.zeros([1 if a == "tokens" else a for a in s.shape], s.host_dtype)
        for s in backend.graphs[name].inputs
    }
    inputs["mixed"].flat[:3] = np.uint32([0x3F808000, 0x3F818000, 0x7FFFFFFF]).view(np.float32)
    seen = {}
    gpu.plant(name, inputs=seen.update)
    backend.run(Program((Step(name, inputs, "out"),), ()))
    np.testing.assert_array_equal(seen["mixed"].flat[:3], [1, 1 + 2**-6, np.nan])


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="the real calls would reach a GPU")
def test_the_real_bindings_take_every_argument_that_the_backend_passes(bundle, gpu, errors, monkeypatch):
    """They convert their arguments before they look for a driver."""
    tried = set()

    def with_real(stand_in, real):
        def call(self, *arguments):
            if real.__name__ not in tried:
                tried.add(real.__name__)
                with contextlib.suppress(RuntimeError):  # there is no libcuda
                    real(*arguments)
            return stand_in(self, *arguments)

        return call

    for ours, real in ((Cuda, runtime), (Driver, driver)):
        for name in [name for name, value in vars(ours).items() if name.startswith("cu") and callable(value)]:
            if not isinstance(getattr(ours, name), type):
                monkeypatch.setattr(ours, name, with_real(getattr(ours, name), getattr(real, name)))
    kernels = tuple(dataclasses.replace(k, shared_bytes=99 << 10) for k in bundle.manifest.build.kernels)
    with started(with_build(bundle, kernels=kernels), gpu) as backend:
        errors(backend, asking(10))
    assert {"cuLaunchKernel", "cuFuncSetAttribute", "cudaGraphLaunch", "cudaGraphExecDestroy"} <= tried
