"""Hub ids go to a fake of `snapshot_download`, which filters with the Hub client's own function."""

import hashlib
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from s1rt.export.checkpoint import open_checkpoint
from s1rt.export.locate import check_shipped_digests, locate
from tests.support import bundles
from tests.support.checkpoints import VELA_SHARD, copy_of, edited_json, refused

COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture(autouse=True)
def hub(tmp_path, vela, monkeypatch):
    repos = {"org/vela": vela, "org/base": bundles.CUA_BASE, "org/adapters": bundles.CUA_ADAPTERS}
    hub = SimpleNamespace(asked=[], fetched=set())

    def snapshot_download(repo, *, revision, allow_patterns, ignore_patterns):
        hub.asked.append((repo, revision))
        if repo not in repos:
            raise OSError("404 Client Error.\n\nRepository Not Found")
        snapshot = tmp_path / "hub" / repo / "snapshots" / COMMIT
        names = [str(path.relative_to(repos[repo])) for path in repos[repo].rglob("*") if path.is_file()]
        for name in filter_repo_objects(
            names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            hub.fetched.add(f"{repo}/{name}")
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            if not (snapshot / name).exists():
                (snapshot / name).symlink_to(repos[repo] / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return hub


@pytest.mark.parametrize(
    ("name", "revision"), [("org/vela", "v1"), ("org/vela@v1", None), ("org/vela@v1", "v1")]
)
def test_a_hub_id_is_read_at_one_commit_which_is_recorded(hub, vela, name, revision):
    source = open_checkpoint(name, revision=revision).source
    assert hub.asked == [("org/vela", "v1"), ("org/vela", COMMIT)]
    assert (source.revision, source.digest) == (COMMIT, open_checkpoint(str(vela)).source.digest)


def test_neither_code_nor_pickles_nor_other_folders_are_downloaded(hub, vela):
    wanted = {f"org/vela/{path.name}" for path in vela.iterdir()}
    (vela / "onnx").mkdir()
    for name in ("modeling.py", "pytorch_model.bin", "onnx/model.safetensors", "onnx/config.json"):
        (vela / name).touch()
    open_checkpoint("org/vela")
    assert hub.fetched == wanted


def test_an_adapter_is_a_hub_id_with_a_subfolder_and_its_own_revision(hub):
    source = open_checkpoint("org/base", adapter="org/adapters/text@refs/pr/1").source
    assert ("org/adapters", "refs/pr/1") in hub.asked
    assert source.adapter == f"org/adapters/text@{COMMIT}"
    assert not any("multimodal" in name for name in hub.fetched)


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, vela):
    with edited_json(vela / "config.json") as config:
        config["model_type"] = "modernbert"
    with refused("modernbert"):
        open_checkpoint("org/vela")
    assert hub.fetched == {"org/vela/config.json"}


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("org/absent", None, "404 Client Error"),
        ("org/adapters/txet", None, "txet"),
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
    assert not hub.asked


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
    check_shipped_digests(vela)
    (vela / "broad_head.safetensors").unlink()
    with refused("broad_head.safetensors is missing", "SHA256SUMS"):
        check_shipped_digests(vela)


def test_an_lfs_pointer_is_called_one_rather_than_a_mismatch(vela):
    write_sums(vela)
    (vela / VELA_SHARD).write_text("version https://git-lfs.github.com/spec/v1\n")
    with refused("Git LFS pointer"):
        check_shipped_digests(vela)


def test_a_line_that_is_no_digest_is_refused(vela):
    (vela / "SHA256SUMS").write_text("\nabc  config.json\n")
    with refused("Line 2", "SHA256SUMS"):
        check_shipped_digests(vela)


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
        open_checkpoint("locked/base", adapter="locked/adapter/text")


def test_a_lock_file_may_lie_inside_the_base(tmp_path):
    base = copy_of(bundles.CUA_BASE, tmp_path / "any name")
    shutil.copy(bundles.CUA_BASE.parent / "weights.lock.json", base)
    check_shipped_digests(base)
    flip_last_bit(base / "config.json")
    with refused("config.json", "weights.lock.json"):
        check_shipped_digests(base)
