"""Commands on a bundle in the Hub's cache, which is a folder of relative symbolic links to blobs."""

import errno
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from s1rt import create_app, load
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.verdict import Verdict, write_verdict
from s1rt.runtime.files.digests import records_of
from tests.support import bundles, commands
from tests.support.hub_cache import snapshot_of
from tests.support.servers import serving
from tests.support.stand_in import stand_in_device
from tests.support.tampering import copy_of

pytestmark = pytest.mark.slow

REQUEST = bundles.FIXTURES / "demo/vela.json"


@pytest.fixture
def s1rt(capfd):
    return partial(commands.run, capfd)


@pytest.fixture
def snapshot(vela_bundle, tmp_path):
    """It has a file of the Hub's own, as every repository does. No test may touch its blobs."""
    source = shutil.copytree(vela_bundle.folder, tmp_path / "source")
    write_verdict(Bundle.open(source), Verdict(True, "2026-01-01", "fast", False))
    (source / ".gitattributes").write_text("*.bin filter=lfs\n")
    yield snapshot_of(source, tmp_path / "hub")
    blobs = records_of(tmp_path / "hub/blobs")
    assert blobs.keys() == {record.sha256 for record in records_of(source).values()}
    for name, record in blobs.items():
        status = (tmp_path / "hub/blobs" / name).stat()
        assert (record.sha256, status.st_nlink, status.st_mode & 0o777) == (name, 1, 0o444)


@pytest.fixture
def answer(s1rt, vela_bundle):
    return json.loads(s1rt("ask", vela_bundle.folder, REQUEST).out)


def test_it_answers_as_the_plain_bundle_does(s1rt, vela_bundle, snapshot, answer, tmp_path):
    body = json.loads(REQUEST.read_bytes())
    assert json.loads(s1rt("ask", snapshot, REQUEST).out) == answer
    assert s1rt("inspect", snapshot, "--json").out == s1rt("inspect", tmp_path / "source", "--json").out

    (tmp_path / "in.jsonl").write_text(json.dumps(body))
    for bundle, output in ((snapshot, "linked.jsonl"), (vela_bundle.folder, "plain.jsonl")):
        assert s1rt("batch", bundle, tmp_path / "in.jsonl", "-o", tmp_path / output).status == 0
    assert (tmp_path / "linked.jsonl").read_bytes() == (tmp_path / "plain.jsonl").read_bytes()

    timed = json.loads(s1rt("bench", snapshot, REQUEST, "--runs", "1", "--clients", "1", "--json").out)
    assert timed["timings"][0]["tokens"] == answer["usage"]["input_tokens"]


def test_it_is_served(snapshot, answer):
    with load(snapshot) as model, serving(create_app(model)) as client:
        assert client.post("/v1/systemone", json=json.loads(REQUEST.read_bytes())).json() == answer


def test_a_slim_bundle_outlives_the_snapshot(s1rt, snapshot, answer, tmp_path):
    assert s1rt("slim", snapshot, "-o", tmp_path / "slim", "--backend", "cpu").status == 0
    shutil.rmtree(snapshot)
    assert not any(path.is_symlink() for path in (tmp_path / "slim").rglob("*"))
    assert json.loads(s1rt("ask", tmp_path / "slim", REQUEST).out) == answer


def test_it_verifies_with_an_empty_cache_and_linked_frozen_tensors(s1rt, snapshot, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    report = json.loads(
        s1rt("verify", snapshot, "--mode=fast", "--frozen", snapshot / "frozen", "--json").out
    )
    assert report["passed"] and {"cpu", "fp32", "bf16"} <= {check["target"] for check in report["checks"]}
    assert not any(check["cached"] for check in report["checks"])


def test_weights_that_are_linked_to_other_folders_than_their_graphs_load(s1rt, vela_bundle, answer, tmp_path):
    bundle = copy_of(vela_bundle, tmp_path / "bundle").folder
    for weights in list(bundle.glob("graphs/*.bin")):  # as git-annex and DVC store them
        (tmp_path / weights.stem).mkdir()
        weights.symlink_to(weights.rename(tmp_path / weights.stem / "content"))
    assert json.loads(s1rt("ask", bundle, REQUEST).out) == answer


def test_a_build_changes_only_the_manifest_and_the_engines(s1rt, snapshot):
    def links():
        return {path: path.readlink() for path in snapshot.rglob("*") if path.is_symlink()}

    kept = {
        p: to
        for p, to in links().items()
        if p.suffix not in (".engine", ".cubin")
        and p not in (snapshot / "manifest.json", snapshot / "verdict.json")
    }
    assert s1rt("build", snapshot, "--max-tokens", "448").status == 0
    assert links() == kept and snapshot / ".gitattributes" in kept
    assert not (snapshot / "verdict.json").exists()  # it was about other engines
    built = Bundle.open(snapshot)
    built.check(built.manifest.files)
    assert built.manifest.build.profiles[-1].limits["tokens"] == 448


def test_a_build_in_a_read_only_snapshot_is_refused_at_once(s1rt, snapshot, tmp_path, monkeypatch):
    access = os.access  # permissions would not stop root
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    outcome = s1rt("build", snapshot)
    assert outcome.status == 2 and "is read-only. Use a copy: `cp -rL" in outcome.err
    assert not (tmp_path / "cache").exists()


def test_a_read_only_snapshot_passes_on_a_gpu_and_says_that_no_record_is_kept(
    s1rt, vela_bundle, snapshot, monkeypatch
):
    def write_bytes(path, content, write=Path.write_bytes):
        if path.is_relative_to(snapshot):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with stand_in_device(vela_bundle):
        outcome = s1rt("verify", snapshot, "--mode", "fast", "--backend", "tensorrt", "--require-gpu")
    assert outcome.status == 0 and "cannot take the record of this run on a GPU (Read-only" in outcome.out
