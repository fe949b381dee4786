"""Hub ids go through the real client, to a stand-in for the Hub."""

import hashlib
import shutil

import pytest
from huggingface_hub import constants

from s1rt.export.checkpoint.locate import locate
from s1rt.export.families.open import open_checkpoint
from tests.support import bundles
from tests.support.checkpoints import INDEX, VELA_SHARD, copy_of, edited_json, refused
from tests.support.hub import COMMIT, hub_for_client

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def hub(tmp_path, vela, cua, monkeypatch):
    repos = {"org/vela": vela, "org/base": cua / "base", "org/adapters": cua / "adapter"}
    with hub_for_client(repos, tmp_path / "hub") as hub:
        monkeypatch.chdir(tmp_path)
        yield hub


def weights_downloaded(hub):
    return {name for name in hub.downloaded if name.endswith(".safetensors")}


@pytest.mark.parametrize(
    ("name", "revision"), [("org/vela", "v1"), ("org/vela@v1", None), ("org/vela@v1", "v1")]
)
def test_a_hub_id_is_read_at_one_commit_which_is_recorded(hub, vela, name, revision):
    source = open_checkpoint(name, revision=revision).source
    assert set(hub.revisions) - {("org/vela", COMMIT)} == {("org/vela", "v1")}
    assert (source.revision, source.digest) == (COMMIT, open_checkpoint(str(vela)).source.digest)


def test_neither_code_nor_pickles_nor_other_folders_are_downloaded(hub, vela):
    wanted = {f"org/vela/{path.name}" for path in vela.iterdir()} - {"org/vela/tokenizer_config.json"}
    (vela / "onnx").mkdir()
    for name in (
        "modeling.py",
        "pytorch_model.bin",
        "onnx/model.safetensors",
        "onnx/config.json",
        "optimizer.safetensors",
    ):
        (vela / name).touch()
    open_checkpoint("org/vela")
    assert hub.downloaded == wanted


def test_an_adapter_is_a_hub_id_with_a_subfolder_and_its_own_revision(hub):
    source = open_checkpoint("org/base", family="cua-s1", adapter="org/adapters/text@refs/pr/1").source
    assert ("org/adapters", "refs/pr/1") in hub.revisions
    assert source.adapter == f"org/adapters/text@{COMMIT}"
    assert not any("multimodal" in name for name in hub.downloaded)


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, vela):
    with edited_json(vela / "config.json") as config:
        config["model_type"] = "gemma3"
    with refused("gemma3"):
        open_checkpoint("org/vela")
    assert hub.downloaded == {"org/vela/config.json"}


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("org/absent", None, "404"),
        ("org/vela@v1", "v2", "two revisions"),
    ],
)
def test_what_the_hub_cannot_give_is_named(name, revision, cause):
    with refused(cause):
        locate(name, revision)


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("absent", None, "no folder absent"),
        ("./org/vela", None, "no folder"),
        ("/absent/vela", None, "no folder"),
        ("vela/absent/deeper", None, "no folder"),
        ("~nobody-of-this-name/vela", None, "no folder"),
        ("", None, "no folder"),
        ("vela/config.json", None, "is a file"),
        ("vela", "main", "--revision is for Hub ids"),
    ],
)
def test_a_mistaken_path_never_reaches_the_hub(hub, name, revision, cause):
    with refused(cause):
        locate(name, revision)
    assert not hub.revisions


def write_sums(folder, line="{digest}  {name}\n", encoding="utf-8"):
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    lines = (line.format(digest=d, upper=d.upper(), name=name) for name, d in digests.items())
    (folder / "SHA256SUMS").write_bytes("".join(lines).encode(encoding))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("{digest}  {name}\n", "utf-8"),
        ("{upper} *{name}\r\n\r\n", "utf-16"),
        ("# x\n{digest}  ./{name}\n", "utf-8-sig"),
    ],
)
def test_sha256sums_in_any_style_catches_one_changed_bit(vela, line, encoding):
    write_sums(vela, line, encoding)
    open_checkpoint(str(vela))
    flip_last_bit(vela / VELA_SHARD)
    with refused(VELA_SHARD, "does not match", "SHA256SUMS"):
        open_checkpoint(str(vela))


def test_a_listed_head_that_was_not_downloaded_is_not_taken_for_a_model_without_one(vela):
    (vela / "README.md").touch()
    write_sums(vela)
    (vela / "README.md").unlink()
    open_checkpoint(str(vela))
    (vela / "broad_head.safetensors").unlink()
    with refused("broad_head.safetensors is missing", "SHA256SUMS"):
        open_checkpoint(str(vela))


def test_an_lfs_pointer_is_called_one_rather_than_a_mismatch(vela):
    write_sums(vela)
    (vela / VELA_SHARD).write_text("version https://git-lfs.github.com/spec/v1\n")
    with refused("Git LFS pointer"):
        open_checkpoint(str(vela))


def test_a_line_that_is_no_digest_is_refused(vela):
    (vela / "SHA256SUMS").write_text("\nabc  config.json\n")
    with refused("Line 2", "SHA256SUMS"):
        open_checkpoint(str(vela))


@pytest.mark.parametrize(
    "name",
    [
        "base/tokenizer.json",
        "base/model.safetensors-00002-of-00002.safetensors",
        "adapter/text/adapter_model.safetensors",
    ],
)
def test_the_lock_file_covers_the_base_and_the_adapter(tmp_path, name):
    folder = copy_of(bundles.CUA_BASE.parent, tmp_path / "locked")
    flip_last_bit(folder / name)
    with refused(name, "weights.lock.json"):
        open_checkpoint("locked/base", family="cua-s1", adapter="locked/adapter/text")


def test_a_lock_file_may_lie_inside_the_base(tmp_path):
    base = copy_of(bundles.CUA_BASE, tmp_path / "any name")
    shutil.copy(bundles.CUA_BASE.parent / "weights.lock.json", base)
    locate(str(base)).fetch("config.json")
    flip_last_bit(base / "config.json")
    with refused("config.json", "weights.lock.json"):
        locate(str(base)).fetch("config.json")


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        (
            "calibration.json",
            lambda content: content.update(temperature={"choice": None}),
            "calibration.json",
        ),
        ("tokenizer.json", lambda content: content.pop("model"), "tokenizer.json"),
        ("config.json", lambda content: content["backbone_config"].update(hidden_act="relu"), "hidden_act"),
        (INDEX, lambda content: content["weight_map"].pop("set_bias"), "missing: set_bias"),
    ],
)
def test_a_fault_in_a_small_file_is_found_before_any_weights_are_downloaded(hub, vela, file, change, cause):
    with edited_json(vela / file) as content:
        change(content)
    with refused(cause):
        open_checkpoint("org/vela")
    assert not weights_downloaded(hub)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("adapter/multimodal/adapter_config.json", {"r": 8}, "misshapen"),
        ("adapter/multimodal/adapter_config.json", {"use_dora": True}, "use_dora"),
        ("base/preprocessor_config.json", {"resample": 2}, "resample"),
    ],
)
def test_an_adapter_and_a_processor_are_checked_before_the_base_is_downloaded(hub, cua, file, change, cause):
    with edited_json(cua / file) as content:
        content |= change
    with refused(cause):
        open_checkpoint("org/base", family="cua-s1", adapter="org/adapters/multimodal")
    assert not any(name.startswith("org/base") for name in weights_downloaded(hub))


@pytest.mark.parametrize("name", ["org/adapters", "org/adapters/txet"])
def test_a_wrong_adapter_folder_on_the_hub_is_named(name):
    with refused(name, *(["multimodal, text"] if name == "org/adapters" else [])):
        open_checkpoint("org/base", family="cua-s1", adapter=name)


def test_a_stale_digest_of_a_file_that_is_not_read_does_no_harm(vela):
    for name in ("MODEL_MANIFEST.json", "optimizer.safetensors", "absent.safetensors"):
        (vela / name).write_text("old")
    write_sums(vela)
    (vela / "absent.safetensors").unlink()
    for name in ("MODEL_MANIFEST.json", "optimizer.safetensors"):
        flip_last_bit(vela / name)
    assert open_checkpoint(str(vela)).source.digest == open_checkpoint(str(bundles.VELA)).source.digest


@pytest.mark.parametrize(("root", "subfolder"), [(".", "adapter/text"), ("adapter", "text")])
def test_a_lock_file_above_a_subfolder_is_fetched(hub, cua, root, subfolder):
    hub.repos["org/locked"] = cua / root
    shutil.copy(bundles.CUA_BASE.parent / "weights.lock.json", cua / root)
    flip_last_bit(cua / "adapter/text/adapter_model.safetensors")
    with refused("adapter_model.safetensors does not match", "weights.lock.json"):
        open_checkpoint("org/base", family="cua-s1", adapter=f"org/locked/{subfolder}")


def test_a_download_folder_that_cannot_be_written_is_the_cause_given(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file/hub"))
    with refused("Cannot download", "HF_HOME"):
        open_checkpoint("org/vela")


def test_offline_a_cache_counts_only_if_a_listing_shows_it_whole(tmp_path, monkeypatch):
    snapshot = open_checkpoint("org/vela").location.folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint("org/vela").source.revision == COMMIT
    (snapshot / "broad_head.safetensors").unlink()
    with refused("did not give it"):
        open_checkpoint("org/vela")
    shutil.copytree(
        tmp_path / "hub", tmp_path / "older", symlinks=True, ignore=shutil.ignore_patterns("trees")
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "older"))
    with refused("only a part"):
        open_checkpoint("org/vela")
