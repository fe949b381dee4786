"""Builds with the real TensorRT-RTX builder, on small hand-made graphs."""

import dataclasses
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tensorrt_rtx

from s1rt.engines.build import memory as budget
from s1rt.engines.build.build import build, require_builder
from s1rt.engines.build.gpus import CARDS
from s1rt.engines.build.worker import BuilderProcess, Footprint
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import QUALIFICATION
from s1rt.runtime.bundle.shapes import axis_limits
from s1rt.runtime.errors import BuildError, BundleError
from s1rt.runtime.progress import Timeline
from tests.support.stand_in import stand_in_device
from tests.support.stand_in_toy import GRAPHS, HIDDEN, STAGE, VOCABULARY, toy_bundle, with_build

pytestmark = pytest.mark.slow

QUADRATIC_STAGE = """(int32[3, tokens] previous, float[tokens, 32] hidden) => (float[tokens, 32] out) {
    before = Gather<axis=0>(hidden, previous)  axes = Constant<value_ints=[0]>()
    keys = ReduceMean<keepdims=0>(before, axes)  across = Transpose(keys)  scores = MatMul(hidden, across)
    bent = Tanh(scores)  out = MatMul(bent, hidden) }"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def shared_cache(cache, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(cache))


@pytest.fixture
def empty_cache(shared_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def bundle(tmp_path):
    return toy_bundle(tmp_path / "bundle")


def rebuilt(bundle, **options):
    """The graphs that a build does not take from the cache."""
    timeline = Timeline()
    build(bundle, timeline=timeline, **options)
    assert len(timeline.activities) == len(GRAPHS)
    return [activity.name.removeprefix("build ") for activity in timeline.activities if not activity.cached]


def give_the_card(monkeypatch, room):
    card = dataclasses.replace(CARDS["rtx4090"], memory_bytes=budget.RESERVE_BYTES + room)
    monkeypatch.setitem(CARDS, "rtx4090", card)


def assert_whole(bundle):
    assert Bundle.open(bundle.folder).manifest == bundle.manifest
    bundle.check(bundle.manifest.files)


def test_every_graph_gets_an_engine_tied_to_it_even_from_hard_links(bundle, tmp_path, empty_cache):
    for index, name in enumerate(bundle.graph_files("bf16")):
        (tmp_path / str(index)).hardlink_to(bundle.folder / name)
    built = build(bundle)
    assert_whole(built)
    record = built.manifest.build
    assert (record.gpu, record.flavour, record.tensorrt_version) == (
        "rtx4090",
        "rtx",
        tensorrt_rtx.__version__,
    )
    engines = {f"engines/{name}.engine" for name in GRAPHS}
    assert set(built.manifest.files) == set(bundle.manifest.files) | engines
    for name, graph in bundle.graphs("bf16").items():
        assert record.engines[name].graph_digest == bundle.graph_digest(graph)
    assert record.engines["input"].weight_bytes == VOCABULARY * HIDDEN * 2
    short, long = record.profiles
    assert (short.limits, long.limits) == tuple(axis_limits(bundle.manifest, n) for n in (2048, 4096))
    assert 0 < short.activation_bytes < long.activation_bytes < record.device_bytes


def test_a_short_build_has_one_profile_and_replaces_the_earlier_engines(bundle):
    long = build(bundle)
    short = build(long, max_tokens=2048)
    assert_whole(short)
    assert [profile.limits["tokens"] for profile in short.manifest.build.profiles] == [2048]
    assert short.manifest.files["engines/stage0.engine"] != long.manifest.files["engines/stage0.engine"]


def test_with_no_change_nothing_is_built_or_rewritten(bundle, monkeypatch):
    built = build(bundle)
    (built.folder / QUALIFICATION).write_text("{}")
    monkeypatch.setattr(sys, "executable", "no builder may start")
    assert rebuilt(built) == []
    assert (built.folder / QUALIFICATION).exists()


def test_only_a_changed_graph_is_built_again(bundle, tmp_path):
    build(bundle)
    assert rebuilt(toy_bundle(tmp_path / "changed", reseed=["stage1"])) == ["stage1"]


def test_another_tensorrt_version_builds_everything_again(bundle, monkeypatch):
    build(bundle)
    monkeypatch.setattr(tensorrt_rtx, "__version__", "99")
    assert rebuilt(bundle) == ["encoder", "input", "head", "stage0", "stage1"]


def test_a_rebuild_repairs_missing_and_damaged_engines(bundle):
    built = build(bundle)
    (built.folder / "engines/input.engine").unlink()
    assert_whole(build(built))
    (built.folder / "engines/head.engine").write_bytes(b"junk")
    assert rebuilt(built) == []  # the cache has its own copy
    assert_whole(Bundle.open(built.folder))


def test_it_builds_the_working_folder(bundle, monkeypatch):
    monkeypatch.chdir(bundle.folder)
    assert_whole(build(Bundle.open(".")))


def test_damaged_weights_are_not_built(bundle, empty_cache):
    path = bundle.folder / bundle.graphs("bf16")["encoder"].weights[0]
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(BundleError, match=f"{path.name} does not match"):
        build(bundle)


def test_a_missing_file_or_a_slimmed_bundle_is_refused(bundle):
    slimmed = Bundle(bundle.folder, dataclasses.replace(bundle.manifest, files={}))
    with pytest.raises(BundleError, match="use the full bundle"):
        build(slimmed)
    (bundle.folder / bundle.graphs("fp32")["head"].path).unlink()
    with pytest.raises(BundleError, match="is missing"):
        build(bundle)


def test_a_full_disk_is_found_before_building(bundle, empty_cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(BundleError, match="Building the engines needs"):
        build(bundle)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STAGE.replace("(int32[3", "(int32[tokens] spare, int32[3"), "ignores the input spare"),
        (STAGE.replace("Tanh", "NoSuchOperator"), "cannot parse its graph: .*NoSuchOperator"),
        (
            STAGE.replace("bent = Tanh(high)", "s = Constant<value_ints=[7, 32]>() bent = Reshape(high, s)"),
            "refused its graph. TensorRT says: .+",
        ),
    ],
    ids=["unused input", "unknown operator", "impossible shape"],
)
def test_a_graph_that_tensorrt_does_not_follow_is_named_and_the_bundle_stays_whole(tmp_path, text, message):
    bundle = toy_bundle(tmp_path / "bundle", texts={"stage0": text})
    with pytest.raises(BuildError, match=f"(?s)engine stage0: .*{message}"):
        build(bundle)
    assert_whole(bundle)


def test_a_build_that_is_too_large_stops_at_once_and_names_a_length_that_fits(tmp_path, monkeypatch):
    bundle = toy_bundle(tmp_path / "bundle", window=16_384, texts={"stage0": QUADRATIC_STAGE})
    give_the_card(monkeypatch, 500 * 10**6)
    timeline = Timeline()
    with pytest.raises(BuildError, match="would fit") as caught:
        build(bundle, timeline=timeline)
    assert timeline.activities[-1].name == "build stage0"
    assert_whole(bundle)
    suggested = int(re.search(r"--max-tokens (\d+)", str(caught.value))[1])
    assert build(bundle, max_tokens=suggested).manifest.build.device_bytes <= 500 * 10**6


def test_weights_that_cannot_fit_are_refused_before_any_build(bundle, monkeypatch):
    give_the_card(monkeypatch, 1000)
    timeline = Timeline()
    with pytest.raises(BuildError, match="No --max-tokens would fit"):
        build(bundle, timeline=timeline)
    assert timeline.activities == []


@pytest.mark.parametrize("max_tokens", [-1, 0, 63, 4097])
def test_max_tokens_must_lie_within_the_window(bundle, max_tokens):
    with pytest.raises(
        BuildError, match=f"between 64 and the model's largest pass of 4096, not {max_tokens}"
    ):
        build(bundle, max_tokens=max_tokens)


def test_a_flavour_that_is_unknown_or_not_installed_says_so(bundle, monkeypatch):
    with pytest.raises(BuildError, match="Choose rtx or classic"):
        build(bundle, flavour="lean")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(BuildError, match=r"\[tensorrt\] extra"):
        build(bundle, flavour="classic")


def test_the_gpu_sets_only_the_budget(bundle):
    default = build(bundle)
    assert default.manifest.build.targets == (80, 86, 89, 120, 121)
    other = build(default, gpu="16 gb")
    assert other.manifest.build == dataclasses.replace(default.manifest.build, gpu="16GB")
    assert other.manifest.files == default.manifest.files
    with pytest.raises(BuildError, match=r"the 1 GB GPU has room for 0\.0 GB"):
        build(other, gpu="1GB")


def test_a_bundle_without_split_graphs_gets_staged_engines_and_needs_no_triton(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    record = build(bundle).manifest.build
    assert (record.kind, record.kernels) == ("staged", ())
    with pytest.raises(BuildError, match="Export it again, or use --engines staged"):
        build(bundle, engines="split")
    with pytest.raises(BuildError, match="split or staged, not 'whole'"):
        build(bundle, engines="whole")


def test_classic_tensorrt_builds_for_the_gpu_that_is_present(bundle, empty_cache, monkeypatch):
    def pretend(process, name, job):
        Path(os.fsdecode(job.engine_path)).write_text(name)
        return Footprint(0, (0, 0))

    monkeypatch.setattr(BuilderProcess, "build", pretend)
    built = build(bundle)
    with stand_in_device(with_build(built, flavour="classic")) as gpu:
        gpu.capability = (9, 0)
        assert build(built, flavour="classic").manifest.build.targets == (90,)
        gpu.capability = (10, 0)
        with pytest.raises(BuildError, match=r"SM100, which the kernels .* Use --engines staged"):
            require_builder("rtx4090", "classic")
        gpu.driver = 0
        with pytest.raises(BuildError, match=r"No NVIDIA driver.*`--tensorrt rtx` needs no GPU"):
            build(built, flavour="classic")
