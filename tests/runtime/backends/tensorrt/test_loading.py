"""How the TensorRT backend starts, and why it refuses to."""

import contextlib
import dataclasses
import shutil
import sys
import threading

import pytest
import tensorrt_rtx

from s1rt.runtime.backends.tensorrt import backend as tensorrt_backend
from s1rt.runtime.backends.tensorrt import engines as tensorrt_engines
from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.backends.tensorrt.library import ErrorLog, Rtx
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import BackendError
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_toy import built_toy_bundle, toy_bundle, toy_program, with_build


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return built_toy_bundle(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def gpu(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    with stand_in_device(bundle) as gpu:
        yield gpu


@pytest.fixture
def copy(bundle, tmp_path):
    return Bundle.open(shutil.copytree(bundle.folder, tmp_path / "copy"))


def compilations_of_a_start(bundle, gpu):
    gpu.compilations = 0
    TensorRtBackend(bundle).close()
    return gpu.compilations


def test_the_engines_are_all_that_it_reads_and_only_as_it_starts(copy, gpu):
    files = {name: copy.manifest.files[name] for name in TensorRtBackend.files(copy)}
    shutil.rmtree(copy.folder / "graphs")
    backend = TensorRtBackend(Bundle(copy.folder, dataclasses.replace(copy.manifest, files=files)))
    shutil.rmtree(copy.folder)
    assert backend.run(toy_program(10))["logits0"].shape == (5, 3)
    assert (backend.hardware, backend.limits["tokens"]) == (gpu.name, 4096)
    backend.close()


@pytest.mark.parametrize("specialisation", ["lazy", "eager", "none"])
def test_specialisation_reaches_every_engine_and_tensorrt_captures_nothing(bundle, gpu, specialisation):
    backend = TensorRtBackend(bundle, specialisation=specialisation)
    backend.run(toy_program(10))
    backend.close()
    configs = {launch.graph: launch.config for launch in gpu.launches}
    strategies = {config.dynamic_shapes_kernel_specialization_strategy.name for config in configs.values()}
    assert strategies == {specialisation.upper()}
    assert {config.cuda_graph_strategy.name for config in configs.values()} == {"DISABLED"}


def test_an_unknown_specialisation_is_refused(bundle):
    with pytest.raises(BackendError, match="lazy, eager, none"):
        TensorRtBackend(bundle, specialisation="fast")


def test_a_second_start_takes_its_kernels_from_the_jit_cache(bundle, gpu):
    assert [compilations_of_a_start(bundle, gpu) for _ in range(2)] == [5, 0]


def test_the_jit_cache_is_saved_at_load_and_as_it_grows_without_a_close(bundle, gpu, tmp_path, monkeypatch):
    write, saved = tensorrt_engines.write_atomically, threading.Event()

    def write_and_tell(path, content):
        write(path, content)
        if b"specialised later" in content:
            saved.set()

    monkeypatch.setattr(tensorrt_engines, "write_atomically", write_and_tell)
    monkeypatch.setattr(tensorrt_backend, "_FIRST_SAVE_SECONDS", 0.01)
    with contextlib.closing(TensorRtBackend(bundle)) as backend:
        (path,) = (tmp_path / "cache" / "jit").iterdir()
        assert b"stage1" in path.read_bytes()
        backend.warm_up()
        gpu.launches[0].config._cache._kernels.add("specialised later")
        assert saved.wait(30)


def test_only_a_tf32_override_or_an_old_driver_warns(bundle, gpu, monkeypatch, s1rt_log):
    def warnings():
        s1rt_log.clear()
        TensorRtBackend(bundle).close()
        return [record.message for record in s1rt_log.records if record.levelname == "WARNING"]

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    assert warnings() == []
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    gpu.driver = 13_000
    tf32, driver = warnings()
    assert "NVIDIA_TF32_OVERRIDE" in tf32 and "driver 590" in driver


def test_memory_that_another_program_holds_is_named(bundle, gpu):
    gpu.memory_bytes = bundle.manifest.build.device_bytes
    theirs = gpu.allocate(gpu.memory_bytes // 2)
    with pytest.raises(BackendError, match=r"GB free, but .* Stop other programs"):
        TensorRtBackend(bundle)
    del gpu.blocks[theirs]


def test_a_damaged_jit_cache_is_replaced(bundle, gpu, tmp_path):
    compilations_of_a_start(bundle, gpu)
    (path,) = (tmp_path / "cache" / "jit").iterdir()
    path.write_bytes(b"junk")
    assert [compilations_of_a_start(bundle, gpu) for _ in range(2)] == [5, 0]


def test_a_cache_folder_that_cannot_be_written_costs_one_warning(bundle, gpu, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, which stops even root")
    assert compilations_of_a_start(bundle, gpu) == 5
    assert ["Cannot save the JIT cache" in r.message for r in caplog.records if r.levelname == "WARNING"] == [
        True
    ]


def test_a_bundle_without_engines_says_how_to_get_them(tmp_path):
    with pytest.raises(BackendError, match=r"has no engines\. Run `s1rt build`"):
        TensorRtBackend(toy_bundle(tmp_path))


@pytest.mark.parametrize("module", ["tensorrt_rtx", "cuda.bindings.runtime"])
def test_a_missing_package_names_its_extra(bundle, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BackendError, match=rf"{module} cannot be imported.*\[rtx\]"):
        TensorRtBackend(bundle)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a driver")
def test_the_real_bindings_report_the_missing_driver(bundle):
    with pytest.raises(BackendError, match="No NVIDIA driver"):
        TensorRtBackend(bundle)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("driver", 12_040, "CUDA 12.4, which is too old"),
        ("count", 0, "finds no GPU"),
        ("capability", (9, 0), "is SM90, and the engines are for SM80, "),
        ("memory_bytes", 1 << 20, "GB, and the engines need"),
    ],
)
def test_an_unfit_machine_is_told_why_and_nothing_leaks(bundle, gpu, setting, value, message):
    setattr(gpu, setting, value)
    with pytest.raises(BackendError, match=message):
        TensorRtBackend(bundle)


@pytest.mark.parametrize(
    "call",
    [
        "deserialize_cuda_engine",
        "create_runtime_config",
        "create_runtime_cache",
        "set_runtime_cache",
        "create_execution_context",
        "set_device_memory",
        "set_optimization_profile_async",
    ],
)
def test_a_refused_call_stops_the_start_with_tensorrts_reason(bundle, gpu, call):
    gpu.fail(call, code=1)
    with pytest.raises(BackendError, match=f"TensorRT says: {call}: injected fault"):
        TensorRtBackend(bundle)


def test_engines_of_another_tensorrt_version_ask_for_a_rebuild(bundle, gpu):
    with pytest.raises(BackendError, match=r"only on TensorRT-RTX 1\.0, .* `s1rt build`"):
        TensorRtBackend(with_build(bundle, tensorrt_version="1.0"))


def test_an_engine_of_another_graph_asks_for_a_rebuild(bundle, gpu, tmp_path):
    changed = toy_bundle(tmp_path / "changed", reseed=["stage1"])
    stale = Bundle(bundle.folder, dataclasses.replace(changed.manifest, build=bundle.manifest.build))
    with pytest.raises(BackendError, match="not built from its graph stage1"):
        TensorRtBackend(stale)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "Cannot read"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"junk" * 100), "not an engine"),
        (lambda path: path.write_bytes(path.read_bytes()[:1000]), "cannot load"),
        (lambda path: shutil.copy(path.with_stem("input"), path), "does not have the tensors"),
    ],
)
def test_a_damaged_engine_is_named(copy, gpu, damage, message):
    damage(copy.folder / "engines" / "head.engine")
    with pytest.raises(BackendError, match=message) as caught:
        TensorRtBackend(copy)
    assert "head.engine" in str(caught.value)


def test_the_real_runtime_diagnoses_a_file_and_reports_to_our_recorder(capfd):
    library = Rtx()
    errors = ErrorLog(library)
    runtime = tensorrt_rtx.Runtime(errors.logger)
    runtime.error_recorder = errors.recorder
    assert library.why_unloadable(runtime, bytes(4096)) == "the file is not an engine"
    assert runtime.deserialize_cuda_engine(bytes(4096)) is None
    assert "It failed. TensorRT says: IRuntime::deserializeCudaEngine" in str(errors.explain("It failed"))
    assert (errors.recorder.num_errors(), runtime.error_recorder) == (0, errors.recorder)
    assert "Exception caught" not in "".join(capfd.readouterr())  # as when a method is missing
