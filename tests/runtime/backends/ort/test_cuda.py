"""The cuda backend's own code, on the CPU package dressed as onnxruntime-gpu. It proves nothing of CUDA."""

import gc
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime as real
import pytest

import s1rt
from s1rt.runtime.backends.ort.cuda import CudaBackend
from s1rt.runtime.backends.selection import why_unavailable
from s1rt.runtime.families.classifier.samples import samples
from tests.support import cua_cases
from tests.support.cua_cases import recorded_response
from tests.support.hub_cache import snapshot_of
from tests.support.vela_cases import assert_same, load_case

pytestmark = pytest.mark.slow

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
OUT_OF_MEMORY = ["CUDA failure 2: out of memory", "Failed to allocate memory for requested buffer of size 9"]


class OnDevice(SimpleNamespace):
    """Unlike its base, it can be referred to weakly."""


class FakeGpuPackage:
    """Takes only CUDA's names, and hands the work to the real package under the CPU's."""

    SessionOptions = real.SessionOptions

    def __init__(self):
        self.started, self.device_error, self.load_error, self.run_error = [CUDA, CPU], None, None, None
        self.provider_options, self.uploads, self.downloads = [], [], 0
        self.preloaded, self.missing_libraries, self.allocated = False, [], []
        self.most_tokens = 1024  # a stage runs out of memory on more
        self.OrtValue = SimpleNamespace(ortvalue_from_numpy=self._upload)

    def get_available_providers(self):
        return [CUDA, CPU]

    def preload_dlls(self):
        self.preloaded = True
        for library in self.missing_libraries:
            print(f"Failed to load {library}: {library}: cannot open shared object file")

    def RunOptions(self):
        options = real.RunOptions()
        return SimpleNamespace(
            real=options,
            add_run_config_entry=lambda k, v: options.add_run_config_entry(k, {"gpu:0": "cpu:0"}[v]),
        )

    def InferenceSession(self, path, options, providers, **settings):
        ((provider, provider_options),) = providers
        assert provider == CUDA
        self.provider_options.append(provider_options)
        _raise(self.load_error)
        session = real.InferenceSession(path, options, providers=[CPU], **settings)
        assert not session._enable_fallback, "a failed run would be tried again on the CPU"
        return SimpleNamespace(
            get_providers=lambda: self.started,
            io_binding=lambda: self._binding(session.io_binding()),
            run_with_iobinding=lambda binding, options: self._run(session, binding, options),
        )

    def _run(self, session, binding, options):
        _raise(self.run_error)
        if "reach" in binding.shapes and binding.shapes["reach"][0] > self.most_tokens:
            _raise(OUT_OF_MEMORY[1])
        session.run_with_iobinding(binding.real, options.real)

    def _binding(self, binding):
        def bind(name, value):
            shapes[name] = value.real.shape()
            binding.bind_ortvalue_input(name, value.real)

        return SimpleNamespace(
            real=binding,
            shapes=(shapes := {}),
            bind_ortvalue_input=bind,
            bind_output=lambda name, device, device_id: binding.bind_output(name, {"cuda": "cpu"}[device]),
            get_outputs=lambda: [self._on_device(value) for value in binding.get_outputs()],
        )

    def _upload(self, array, device, device_id):
        _raise(self.device_error)
        if self.missing_libraries or not self.preloaded:
            _raise("Can't allocate memory on the CUDA device using this package of OnnxRuntime.")
        self.uploads.append(array)
        return self._on_device(real.OrtValue.ortvalue_from_numpy(array, {"cuda": "cpu"}[device]))

    def _on_device(self, value):
        def download():
            self.downloads += 1
            return value.numpy()

        tensor = OnDevice(real=value, numpy=download)
        self.allocated.append(weakref.ref(tensor))
        return tensor


def _raise(message):
    if message:
        raise RuntimeError(message)


@pytest.fixture
def ort(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", package := FakeGpuPackage())
    return package


@pytest.fixture
def model(ort, vela_bundle):
    with s1rt.load(vela_bundle.folder, "cuda") as model:
        yield model


def test_it_answers_in_fp32_with_tf32_off(ort, model, vela_bundle):
    case = load_case("all_kinds")
    assert_same(model.system_one_request(case.request), case.response, 1e-4)
    assert [options["use_tf32"] for options in ort.provider_options] == ["0"] * len(
        vela_bundle.manifest.graphs
    )


def test_tensors_stay_on_the_device_between_graphs_and_tables_go_up_once(ort, cua_image_bundle):
    case = cua_cases.load_case("image-two-questions")
    with s1rt.load(cua_image_bundle.folder, "cuda") as model:
        ort.uploads, ort.downloads = [], 0
        assert_same(
            model.system_one_request(case["request"]), recorded_response(case, cua_image_bundle), 1e-4
        )
    host_inputs = {spec.name for graph in cua_image_bundle.graphs("fp32").values() for spec in graph.inputs}
    assert (len(ort.uploads), ort.downloads) == (len(host_inputs - {"hidden", "features"}), 1)


def test_features_in_any_memory_order_are_uploaded_in_rows(ort, cua_image_bundle):
    ids = [cua_image_bundle.manifest.backbone.image_token_id] * 3
    features = np.random.default_rng(0).random((3, cua_image_bundle.manifest.backbone.hidden_size))
    with s1rt.load(cua_image_bundle.folder, "cuda") as model:
        model.hidden_states(ids, np.asfortranarray(features), np.zeros((3, 3), int))
    assert all(array.flags.c_contiguous for array in ort.uploads)


def test_a_session_that_quietly_started_on_the_cpu_is_refused(ort, vela_bundle):
    ort.started = [CPU]
    with pytest.raises(s1rt.BackendError, match=r"could not start CUDA\. Check the NVIDIA driver"):
        s1rt.load(vela_bundle.folder, "cuda")


@pytest.mark.skipif(CUDA in real.get_available_providers(), reason="onnxruntime-gpu is installed")
def test_the_cpu_package_is_refused_with_the_extra_to_install(vela_bundle):
    with pytest.raises(s1rt.BackendError, match=r"no CUDA provider.*\[cuda\] extra"):
        s1rt.load(vela_bundle.folder, "cuda")


def test_the_gpu_package_without_a_gpu_is_unavailable(ort, vela_bundle):
    assert why_unavailable(vela_bundle, "cuda") is None
    ort.device_error = "CUDA failure 35: CUDA driver version is insufficient"
    assert "driver version is insufficient" in why_unavailable(vela_bundle, "cuda")


def test_missing_cuda_libraries_are_named_and_nothing_is_printed(ort, vela_bundle, capfd):
    ort.missing_libraries = ["libcublas.so.13", "libcudart.so.13"]
    with pytest.raises(s1rt.BackendError, match=r"load libcublas\.so\.13, libcudart\.so\.13\..*\[cuda\]"):
        s1rt.load(vela_bundle.folder, "cuda")
    assert capfd.readouterr().out == ""


def test_it_answers_from_the_hubs_cache(ort, vela_bundle, tmp_path):
    case = load_case("choice")
    with s1rt.load(snapshot_of(vela_bundle.folder, tmp_path), "cuda") as model:
        assert_same(model.system_one_request(case.request), case.response, 1e-4)


@pytest.mark.parametrize(("room", "limit"), [(1024, 1024), (1000, 768), (64, 64)])
def test_passes_are_sized_to_the_free_memory(ort, vela_bundle, s1rt_log, room, limit):
    backbone = replace(vela_bundle.manifest.backbone, max_tokens=1024)
    ort.most_tokens = room
    backend = CudaBackend(replace(vela_bundle, manifest=replace(vela_bundle.manifest, backbone=backbone)))
    assert backend.limits["tokens"] == limit
    assert (f"passes of {limit} tokens" in s1rt_log.text) == (limit < 1024)


def test_a_small_card_splits_what_it_can_and_refuses_the_rest(ort, vela_bundle):
    case, ort.most_tokens = load_case("all_kinds"), 832
    with s1rt.load(vela_bundle.folder, "cuda") as model:
        assert case.response["usage"]["input_tokens"] > 832
        assert_same(model.system_one_request(case.request), case.response, 1e-4)
        with pytest.raises(s1rt.RequestError, match=r"needs 833 tokens.*cuda.*GPU's memory") as refusal:
            model.hidden_states([1] * 833)
    assert refusal.value.status == 413


def test_a_pass_that_does_not_fit_leaves_nothing_on_the_device(ort, vela_bundle):
    gc.disable()  # the next, smaller try needs the memory at once
    try:
        CudaBackend(vela_bundle)
        assert ort.allocated and not any(tensor() for tensor in ort.allocated)
    finally:
        gc.enable()


def test_weights_that_leave_no_room_for_a_pass_are_refused(ort, vela_bundle):
    ort.most_tokens = 63
    with pytest.raises(s1rt.BackendError, match=r"model does not fit this GPU.*Stop other programs"):
        CudaBackend(vela_bundle)


def test_an_image_that_does_not_fit_is_named_as_the_cause(ort, cua_image_bundle):
    with s1rt.load(cua_image_bundle.folder, "cuda") as model:
        ort.run_error = OUT_OF_MEMORY[1]
        with pytest.raises(s1rt.BackendError, match="Send a smaller image"):
            model.system_one_request(cua_cases.load_case("image-two-questions")["request"])


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
def test_a_model_that_does_not_fit_is_refused_with_its_size(ort, vela_bundle, error):
    backbone = replace(vela_bundle.manifest.backbone, matrix_weights=7 * 10**9)
    ort.load_error = error
    with pytest.raises(s1rt.BackendError, match=r"does not fit this GPU in FP32 \(over 28 GB\).*tensorrt"):
        CudaBackend(replace(vela_bundle, manifest=replace(vela_bundle.manifest, backbone=backbone)))


def test_another_failure_to_load_keeps_its_own_reason(ort, vela_bundle):
    ort.load_error = "libcudnn.so.9: cannot open shared object file"
    with pytest.raises(s1rt.BackendError, match=r"could not load .*libcudnn"):
        CudaBackend(vela_bundle)


def test_a_pass_that_does_not_fit_says_so_and_the_model_lives_on(ort, model):
    case = load_case("choice")
    ort.run_error = OUT_OF_MEMORY[1]
    with pytest.raises(s1rt.BackendError, match=r"187 tokens does not fit.*Shorten.*tensorrt"):
        model.system_one_request(case.request)
    ort.run_error = None
    assert_same(model.system_one_request(case.request), case.response, 1e-4)


def test_a_corrupt_context_ends_the_model(ort, model):
    ort.run_error = "CUDA failure 700: an illegal memory access was encountered"
    with pytest.raises(s1rt.DeviceLostError, match="Restart the process"):
        model.hidden_states([1])
    assert not model.healthy


@pytest.mark.gpu
@pytest.mark.skipif(CUDA not in real.get_available_providers(), reason="needs onnxruntime-gpu")
def test_a_real_gpu_gives_the_recorded_response(vela_bundle):
    if reason := why_unavailable(vela_bundle, "cuda"):
        pytest.skip(reason)
    case = load_case("all_kinds")
    with s1rt.load(vela_bundle.folder, "cuda") as model:
        assert_same(model.system_one_request(case.request), case.response, 1e-4)


@pytest.mark.parametrize("name", ["modernbert", "deberta-v3"])
def test_an_encoder_answers_as_on_the_cpu(tiny_encoder, monkeypatch, name):
    folder = tiny_encoder(name)[1].folder

    def logits(backend):
        with s1rt.load(folder, backend) as model:
            plans = map(model.planner.plan, samples("standard", model.planner).values())
            return np.array(model.submit(*plans).result())

    expected = logits("cpu")
    monkeypatch.setitem(sys.modules, "onnxruntime", FakeGpuPackage())
    assert logits("cuda") == pytest.approx(expected, abs=1e-4)
