"""The real builder on exported graphs. Four layers never show its crash on a Scan after an Attention."""

import pytest

import s1rt
from s1rt.export.frozen.read import read_frozen
from tests.support import bundles
from tests.support.checkpoints import FULL, LINEAR, random_vela
from tests.support.runners import skip_without_card
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_cuda import Counts
from tests.support.vela_cases import assert_same


@pytest.fixture(scope="module")
def deep_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    checkpoint = random_vela(folder / "checkpoint", [LINEAR, LINEAR, LINEAR, FULL] * 2)
    return bundles.compiled(checkpoint, folder / "bundle")


@pytest.mark.parametrize(
    ("fixture", "graphs", "window"),
    [
        ("deep_bundle", "input stage0 stage1 candidate span_router span_broad", 16384),
        ("cua_text_bundle", "input stage0 stage1 letters", 16384),
        ("cua_image_bundle", "vision input stage0 stage1 letters", 4096),
    ],
)
def test_every_graph_gets_an_engine_for_the_whole_window(request, fixture, graphs, window):
    bundle = request.getfixturevalue(fixture)
    build = bundle.manifest.build
    bundle.check(bundle.manifest.files)
    assert list(build.engines) == graphs.split()
    assert build.profiles[-1].limits["tokens"] == window
    assert 0 < build.profiles[0].activation_bytes < build.profiles[-1].activation_bytes < build.device_bytes
    for engine in build.engines.values():
        assert (bundle.folder / engine.path).read_bytes()[:4] == b"vtrt"


def test_eight_layers_answer_as_stock_transformers_with_one_transfer_each_way_in_a_pass(deep_bundle):
    cases = read_frozen(deep_bundle.folder / "frozen").cases
    with stand_in_device(deep_bundle) as gpu, s1rt.load(deep_bundle.folder, "tensorrt") as model:
        for case in cases:
            assert_same(model.system_one_request(case.request), case.response, 1e-4)
        for case in cases:
            gpu.reset_counts()
            model.system_one_request(case.request)
            assert gpu.counts == Counts(
                0, uploads=1, downloads=1, synchronises=1, enqueues=gpu.counts.enqueues
            )


@pytest.mark.gpu
def test_real_engines_pass_the_check_on_load(deep_bundle):
    skip_without_card()
    with s1rt.load(deep_bundle.folder) as model:
        assert model.backend == "tensorrt"
