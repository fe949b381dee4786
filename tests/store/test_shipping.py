"""Pushes and pulls, through a folder, and HTTP and S3 on loopback."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import s1rt
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.reference import Reference
from s1rt.runtime.files import remote
from s1rt.runtime.files.digests import records_of
from s1rt.store.shipping import pull, push
from tests.support import commands
from tests.support.bundles import FIXTURES
from tests.support.traffic import CHOICE

OLD = FIXTURES / "format-1"
WEIGHTS, SECRET = "graphs/stage0.bin", "made-up-secret"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def pushed(tmp_path):
    return push(Bundle.open(OLD), str(tmp_path / "store"))


@contextlib.contextmanager
def over_http(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"ACCESS_KEY_ID": "made-up-id", "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    settings |= dict.fromkeys(("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"), str(tmp_path / "none"))
    settings |= {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "DEFAULT_REGION": "us-east-1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    s3fs.S3FileSystem().mkdir("models")
    yield "s3://models/guard"
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def stored(reference, name):
    index = json.loads(Path(reference.url, "sha256", reference.digest).read_bytes())
    return Path(reference.url, "sha256", index["files"][name]["sha256"])


def test_s3_carries_every_byte_with_the_engines_and_sends_each_file_once(
    vela_bundle, bucket, tmp_path, capfd
):
    source = shutil.copytree(vela_bundle.folder, tmp_path / "source")
    first, again = (commands.run(capfd, "push", source, bucket) for _ in range(2))
    assert first.out == again.out and first.out.startswith(f"{bucket}@sha256:") and "Sent 0 of" in again.err
    pulled, twice = (commands.run(capfd, "pull", first.out.strip(), "-o", tmp_path / "b") for _ in range(2))
    assert records_of(tmp_path / "b") == records_of(source) and any(tmp_path.glob("b/engines/*.engine"))
    assert "Downloaded 0.0 MB" not in pulled.err and "Downloaded 0." in twice.err
    missing = commands.run(capfd, "inspect", f"{bucket}@sha256:{'0' * 64}")
    assert missing.status == 2 and "not there" in missing.err
    assert SECRET not in "".join(each.out + each.err for each in (first, pulled, missing))


def test_whatever_only_reads_a_bundle_takes_a_reference_and_then_needs_no_store(pushed, tmp_path, capfd):
    (rows := tmp_path / "rows.jsonl").write_text(
        json.dumps({"state": "Late.", "questions": {"q": CHOICE}, "expected": {"q": "billing"}})
    )
    with over_http(pushed.url) as url:
        reference = f"{url}@sha256:{pushed.digest}"
        with s1rt.load(reference, "cpu") as model, s1rt.load(OLD, "cpu") as local:
            assert model.digest == local.digest
        assert "only reads over HTTP" in commands.run(capfd, "push", OLD, url).err
    (pointer := tmp_path / "current").write_text(f"{reference}\r\n")
    for command in (
        ("inspect", pointer),
        ("batch", reference, rows, "-o", tmp_path / "out.jsonl"),
        ("eval", reference, rows),
        ("compare", reference, pointer, rows),
    ):
        assert commands.run(capfd, *command).status == 0, command
    assert "`s1rt pull` it first" in commands.run(capfd, "verify", reference).err


@pytest.mark.parametrize("name", [WEIGHTS, "manifest.json"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "does not match"),
        (lambda path: path.write_bytes(path.read_bytes() * 2), "does not match"),
        (Path.unlink, "not there"),
    ],
    ids=["changed", "longer", "missing"],
)
def test_a_changed_or_missing_file_is_refused_and_nothing_is_left(pushed, tmp_path, name, spoil, message):
    spoil(stored(pushed, name))
    with pytest.raises(s1rt.BundleError, match=f"{name}.*{message}"):
        pull(pushed, tmp_path / "out/b")
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["../escaped", "/tmp/escaped", "graphs/../../escaped", "", "unlisted.txt"])
def test_an_index_with_a_name_of_its_own_is_refused(pushed, tmp_path, name):
    index = json.loads(Path(pushed.url, "sha256", pushed.digest).read_bytes())
    content = json.dumps({"files": index["files"] | {name: index["files"][WEIGHTS]}}).encode()
    Path(pushed.url, "sha256", digest := sha256(content).hexdigest()).write_bytes(content)
    with pytest.raises(s1rt.BundleError, match=r"outside the folder|not those of its manifest"):
        pull(Reference(pushed.url, digest), tmp_path / "out/b")
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{0}\n# before: {0}\n", "one line"),
        ("", "holds no reference"),
        ("http://[x@sha256:" + "0" * 64, "valid URL"),
    ],
)
def test_a_file_must_hold_exactly_one_reference(pushed, tmp_path, content, cause):
    (tmp_path / "current").write_text(content.format(pushed))
    with pytest.raises(s1rt.S1rtError, match=cause):
        Bundle.open(tmp_path / "current")


def test_a_blank_store_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(s1rt.S1rtError, match="blank"):
        push(Bundle.open(OLD), "")


def test_a_cached_bundle_that_has_rotted_names_the_remedy(pushed):
    weights = pushed.cached() / WEIGHTS
    before = weights.stat()
    weights.write_bytes(bytes(before.st_size))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(s1rt.BundleError, match="Delete that folder"):
        s1rt.load(str(pushed), "cpu")
    shutil.rmtree(pushed.cached())
    s1rt.load(str(pushed), "cpu").close()


def test_a_damaged_bundle_is_not_pushed(tmp_path):
    (shutil.copytree(OLD, tmp_path / "b") / WEIGHTS).write_bytes(b"other")
    with pytest.raises(s1rt.BundleError, match="damaged"):
        push(Bundle.open(tmp_path / "b"), str(tmp_path / "store"))
    assert all(sha256(path.read_bytes()).hexdigest() == path.name for path in tmp_path.glob("store/sha256/*"))


@pytest.mark.parametrize("method", ["put", "get"])
def test_a_killed_transfer_leaves_nothing_that_loads_and_the_next_one_works(pushed, tmp_path, method):
    arguments = (
        ("push", OLD, tmp_path / "second") if method == "put" else ("pull", pushed, "-o", tmp_path / "out/b")
    )
    script = f"""
import os, s1rt.cli
from s1rt.runtime.files.remote import RemoteStore
real, calls = RemoteStore.{method}, []
def dying(*given):
    real(*given), calls.append(1)
    if len(calls) == 9:
        os.kill(os.getpid(), 9)
RemoteStore.{method} = dying
s1rt.cli.main()
"""
    assert subprocess.run([sys.executable, "-c", script, *map(str, arguments)]).returncode == -signal.SIGKILL
    second = Reference(str(tmp_path / "second"), pushed.digest)
    for left in (str(second), *(path for path in tmp_path.glob("out/**") if path.is_dir())):
        with pytest.raises(s1rt.BundleError):
            Bundle.open(left)
    pull(push(Bundle.open(OLD), second.url), tmp_path / "out/b")
    assert records_of(tmp_path / "out/b") == records_of(OLD) and len([*(tmp_path / "out").iterdir()]) == 1


def test_pulls_at_once_are_safe_and_a_cache_that_was_touched_is_pulled_again(pushed, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: pushed.cached(), range(4)))
        list(pool.map(lambda _: pull(pushed, tmp_path / "b"), range(4)))
    assert records_of(folder) == records_of(tmp_path / "b") == records_of(OLD)
    for name in (WEIGHTS, "verdict.json"):
        (folder / name).write_bytes(b"0" * (OLD / WEIGHTS).stat().st_size)
        assert records_of(pushed.cached()) == records_of(OLD)


def test_a_long_transfer_shows_its_progress(pushed, tmp_path, monkeypatch, s1rt_log):
    monkeypatch.setattr(remote, "_LOG_SECONDS", 0)
    pull(push(Bundle.open(OLD), str(tmp_path / "second")), tmp_path / "b")
    assert s1rt_log.text.count("Sent ") > 5 and s1rt_log.text.count("Pulled ") > 5


@pytest.mark.parametrize(
    "url",
    [
        f"http://me:{SECRET}@127.0.0.1:1/a",
        f"s3://id:{SECRET}@b",
        f"http://127.0.0.1:1/a?sig={SECRET}",
        f"ftp://me:{SECRET}@b",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_shown(url, tmp_path, capfd):
    reference = f"{url}@sha256:{'0' * 64}"
    for command in (
        ("push", OLD, url),
        ("pull", reference, "-o", tmp_path / "b"),
        ("serve", url),
        ("verify", reference),
        ("compare", OLD, reference, OLD / "manifest.json"),
    ):
        outcome = commands.run(capfd, *command)
        assert outcome.status == 2 and SECRET not in outcome.out + outcome.err
