import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import s1rt
from s1rt.export import exporter
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.formats import MANIFEST
from s1rt.runtime.files.digests import records_of
from s1rt.runtime.files.paths import cache_folder
from s1rt.runtime.progress import Timeline
from tests.support import bundles
from tests.support.checkpoints import VELA_SHARD, copy_of, edited_json, edited_tensors

pytestmark = pytest.mark.slow

SPLIT = "the split graphs"
FREEZING = "freeze answers and gates"


@pytest.fixture
def own_cache(vela_bundle, cua_text_bundle, tmp_path, monkeypatch):
    """The run's cache less what other tests' checkpoints added, since a kept cache has seen them all."""
    shutil.copytree(cache_folder() / "traces", tmp_path / "cache/traces")
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))


def redone(checkpoint, output, **options):
    bundles.exported(checkpoint, output, timeline=(timeline := Timeline()), **options)
    steps = (each for each in timeline.activities if each.name.startswith("export") or each.name == FREEZING)
    return [each.name.removeprefix("export ") for each in steps if not each.cached]


def exported_files(bundle):
    return {
        name: record
        for name, record in bundle.manifest.files.items()
        if not name.startswith(("engines/", "kernels/"))
    }


def test_the_manifest_lists_every_file_and_none_tells_of_this_machine(vela_bundle, cua_image_bundle):
    for bundle in (vela_bundle, cua_image_bundle):
        found = records_of(bundle.folder)
        del found[MANIFEST]
        assert found == bundle.manifest.files
        places = [
            ".staging-",
            cache_folder(),
            bundle.folder.parent,
            Path(exporter.__file__).parent,
            "site-packages",
        ]
        for name in (MANIFEST, *exported_files(bundle)):
            content = (bundle.folder / name).read_bytes()
            assert not [place for place in places if str(place).encode() in content], name


def test_a_weight_is_stored_once_per_precision_and_is_no_link_into_the_cache(vela_bundle):
    stage = [vela_bundle.graphs(variant)["stage0"].weights for variant in ("cpu", "fp32", "bf16")]
    assert stage[0] == stage[1] == stage[2]
    assert all((vela_bundle.folder / name).stat().st_nlink == 1 for name in stage[0])


def test_an_export_from_nothing_gives_the_same_bytes(cua_text_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    again = bundles.exported(bundles.CUA_BASE, tmp_path / "bundle", adapter=bundles.CUA_ADAPTERS / "text")
    assert again.manifest.files == exported_files(cua_text_bundle)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_that_an_editor_or_git_saved_again_give_the_same_bundle(
    vela_bundle, cua_image_bundle, vela, tmp_path, encoding
):
    cua = copy_of(bundles.CUA_BASE.parent, tmp_path / "cua")  # with its list of digests
    for path in (*vela.glob("*.json"), *cua.rglob("*.json")):
        path.write_bytes(path.read_bytes().decode().replace("\n", "\r\n").encode(encoding))
    assert bundles.exported(vela, tmp_path / "a").manifest.files == exported_files(vela_bundle)
    image = bundles.exported(cua / "base", tmp_path / "b", adapter=cua / "adapter/multimodal")
    assert image.manifest.files == exported_files(cua_image_bundle)


def test_only_what_depends_on_a_change_is_done_again(own_cache, vela, tmp_path):
    output = tmp_path / "bundle"
    assert redone(vela, output) == [
        "input",
        "stage0",
        "candidate",
        "span_router",
        "span_broad",
        SPLIT,
        FREEZING,
    ]
    assert redone(vela.rename(tmp_path / "moved"), output) == []
    vela = (tmp_path / "moved").rename(vela)
    with edited_tensors(vela / VELA_SHARD) as tensors:
        tensors["span2.v.weight"] *= 2
    assert redone(vela, output) == ["span_router", FREEZING]
    with edited_json(vela / "calibration.json") as calibration:
        calibration["temperature"]["choice"] *= 2
    assert redone(vela, output) == [FREEZING]


def test_a_changed_layer_or_scale_redoes_the_stages_that_hold_it(own_cache, cua, tmp_path):
    arguments = {"checkpoint": cua / "base", "output": tmp_path / "bundle", "adapter": cua / "adapter/text"}
    redone(**arguments)
    with edited_tensors(cua / "adapter/text/adapter_model.safetensors") as tensors:
        tensors["base_model.model.model.layers.3.mlp.up_proj.lora_B.weight"] *= 2
    assert redone(**arguments) == ["stage1", SPLIT, FREEZING]
    with edited_json(cua / "adapter/text/adapter_config.json") as config:
        config["lora_alpha"] = 8
    assert redone(**arguments) == ["stage0", "stage1", SPLIT, FREEZING]


def test_a_bundle_that_was_edited_in_place_does_not_spoil_the_next(own_cache, vela, tmp_path):
    first = bundles.exported(vela, tmp_path / "first")
    (first.folder / first.graphs("cpu")["candidate"].weights[0]).write_bytes(b"edited")
    assert redone(vela, tmp_path / "second") == []
    Bundle.open(tmp_path / "second").check(first.manifest.files)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("earlier", [False, True], ids=["first export", "over a bundle"])
def test_an_export_that_stops_at_any_step_leaves_what_was_there(vela_bundle, tmp_path, earlier, error):
    output = tmp_path / "bundle"
    if earlier:
        bundles.exported(bundles.VELA, output)
    before = records_of(tmp_path)

    for step in ("export input", "export span_broad", FREEZING):

        def stop(activity, step=step):
            if activity.name == step:
                # What a kill would leave at this moment.
                loadable = [path.parent for path in tmp_path.rglob(MANIFEST) if path.parent.name != "frozen"]
                assert loadable == [output] * earlier
                raise error

        with pytest.raises(error):
            bundles.exported(bundles.VELA, output, timeline=Timeline(stop))
        assert records_of(tmp_path) == before and output.exists() == earlier


def test_a_new_export_replaces_the_whole_of_an_earlier_bundle(vela_bundle, cua_text_bundle, tmp_path):
    output = copy_of(cua_text_bundle.folder, tmp_path / "bundle")
    bundles.exported(bundles.VELA, output)
    assert records_of(output).keys() == {MANIFEST, *exported_files(vela_bundle)}


def test_the_output_never_replaces_the_checkpoint_or_a_folder_around_it(vela, tmp_path):
    before = records_of(tmp_path)
    for output in (vela, vela / "config.json", tmp_path):
        with pytest.raises(s1rt.BundleError, match="Choose another path"):
            bundles.exported(vela, output, timeline=Timeline(lambda _: pytest.fail("the work began")))
    assert records_of(tmp_path) == before


def test_the_output_may_be_the_empty_working_folder(vela_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = bundles.exported(bundles.VELA, Path())
    bundle.check(bundle.manifest.files)
    assert Bundle.open(".").manifest == bundle.manifest


def test_too_little_disk_is_found_before_anything_is_written(own_cache, vela, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(s1rt.BundleError, match=r"Exporting needs .*S1RT_CACHE"):
        bundles.exported(vela, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists() and not (cache_folder() / "graphs").exists()
