"""The real builder on exported graphs. Four layers never show its crash on a Scan after an Attention."""

import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

import s1rt
from s1rt.engines.build.build import build
from s1rt.engines.build.worker import BuilderProcess, Footprint
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.store.frozen.read import read_frozen
from tests.support import bundles
from tests.support.checkpoints import FULL, LINEAR, random_vela
from tests.support.runners import skip_without_card
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_cuda import Counts
from tests.support.vela_cases import assert_same

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deep_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    checkpoint = random_vela(folder / "checkpoint", [LINEAR, LINEAR, LINEAR, FULL] * 2)
    return bundles.compiled(checkpoint, folder / "bundle", engines="staged")


@pytest.mark.parametrize(
    ("fixture", "graphs", "window"),
    [
        ("deep_bundle", "input stage0 stage1 candidate span_router span_broad", 16384),
        ("cua_text_bundle", "input {splits} letters", 16384),
        ("cua_image_bundle", "vision input {splits} letters", 4096),
    ],
)
def test_every_graph_gets_an_engine_for_the_whole_window(request, fixture, graphs, window):
    bundle = request.getfixturevalue(fixture)
    build = bundle.manifest.build
    bundle.check(bundle.manifest.files)
    splits = " ".join(graph.name for graph in bundle.manifest.split_graphs if graph.role == "split")
    assert list(build.engines) == graphs.format(splits=splits).split()
    assert build.targets == (80, 86, 89, 120, 121)
    assert build.profiles[-1].limits["tokens"] == window
    assert 0 < build.profiles[0].activation_bytes <= build.profiles[-1].activation_bytes < build.device_bytes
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


@pytest.mark.parametrize("fixture", ["deep_bundle", "vela_bundle", "cua_image_bundle"])
def test_the_budget_is_the_weights_and_what_the_backend_allocates(request, fixture):
    bundle = request.getfixturevalue(fixture)
    record = bundle.manifest.build
    weights = sum(engine.weight_bytes for engine in record.engines.values())
    with stand_in_device(bundle) as gpu, s1rt.load(bundle.folder, "tensorrt"):
        assert record.device_bytes == weights + gpu.allocated_bytes


def test_split_is_the_default_and_every_mixer_has_kernels_for_every_target(vela_bundle):
    record, files = vela_bundle.manifest.build, vela_bundle.manifest.files
    mixers = {graph.mixer.name for graph in vela_bundle.manifest.split_graphs if graph.mixer}
    assert record.kind == "split"
    assert {(kernel.mixer, kernel.target) for kernel in record.kernels} == {
        (mixer, target) for mixer in mixers for target in (*record.targets, 90)
    }
    assert {kernel.path for kernel in record.kernels} == set(vela_bundle.files_under("kernels"))
    vela_bundle.check(files)


def test_a_build_of_the_other_kind_leaves_nothing_stale(vela_bundle, tmp_path):
    def built_files():
        paths = [*folder.glob("engines/*"), *folder.glob("kernels/*")]
        return {path.relative_to(folder).as_posix() for path in paths}

    folder = shutil.copytree(vela_bundle.folder, tmp_path / "bundle")
    split_files = built_files()
    staged = build(Bundle.open(folder), engines="staged")
    assert built_files() == {f"engines/{graph.name}.engine" for graph in staged.manifest.graphs}
    assert not staged.files_under("kernels") and not staged.manifest.build.kernels
    assert build(staged).manifest == vela_bundle.manifest
    assert built_files() == split_files


def test_a_weight_file_that_split_graphs_share_is_hashed_once(vela_bundle, tmp_path, monkeypatch):
    def pretend(process, name, job):
        Path(os.fsdecode(job.engine_path)).write_text(name)
        return Footprint(0, (0, 0))

    def count(self, names):
        hashed.update(names)

    hashed = Counter()
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("s1rt.engines.build.build.compile_kernels", lambda *_: ((), {}))
    monkeypatch.setattr(BuilderProcess, "build", pretend)
    monkeypatch.setattr(Bundle, "check", count)
    build(Bundle.open(shutil.copytree(vela_bundle.folder, tmp_path / "bundle")))
    assert hashed["graphs/stage0.bin"] == 1


def test_without_triton_split_engines_are_refused_before_any_work(vela_bundle, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(s1rt.BuildError, match=r"\[build\] extra, or use --engines staged"):
        build(vela_bundle)
    with pytest.raises(s1rt.BuildError, match="need Triton"):
        s1rt.compile(tmp_path / "not even read", tmp_path / "bundle")


@pytest.mark.gpu
def test_real_engines_pass_the_check_on_load(deep_bundle):
    skip_without_card()
    with s1rt.load(deep_bundle.folder) as model:
        assert model.backend == "tensorrt"
