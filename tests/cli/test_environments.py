"""Commands with no home folder, a cache that takes nothing, or a locale that is not UTF-8."""

import errno
import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from s1rt.runtime.bundle.manifest_file import with_checksum
from tests.support import bundles, commands
from tests.support.stand_in import stand_in_device

pytestmark = pytest.mark.slow

REQUEST = bundles.FIXTURES / "demo/vela.json"


@pytest.fixture
def s1rt(capfd):
    return partial(commands.run, capfd)


def _failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def no_home(patch):
    for name in ("HOME", "XDG_CACHE_HOME", "S1RT_CACHE"):
        patch.delenv(name, raising=False)
    patch.setattr(pwd, "getpwuid", {}.__getitem__)


def read_only(patch):
    patch.setattr(tempfile, "mkdtemp", _failing(errno.EROFS))
    patch.setattr(Path, "write_bytes", _failing(errno.EROFS))


def full(patch):
    patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))


def filled_meanwhile(patch):
    patch.setattr(Path, "write_bytes", _failing(errno.ENOSPC))


CAUSES = {no_home: "no home folder", read_only: "Read-only", full: "are free", filled_meanwhile: "No space"}


@pytest.mark.parametrize("spoil", CAUSES)
def test_an_unusable_cache_is_a_bad_set_up_and_not_a_failed_check(
    s1rt, vela_bundle, tmp_path, monkeypatch, spoil
):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path))
    spoil(monkeypatch)
    outcome = s1rt("verify", vela_bundle.folder, "--mode", "fast")
    error = outcome.err.partition("error: ")[2]
    assert outcome.status == 2 and CAUSES[spoil] in error and "S1RT_CACHE" in error
    assert "FAIL" not in outcome.out + outcome.err


def test_a_read_only_cache_serves_what_it_holds_and_fails_no_check_on_the_rest(
    s1rt, vela_bundle, tmp_path, monkeypatch
):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path))
    verify = partial(s1rt, "verify", vela_bundle.folder, "--mode", "fast")
    assert verify().status == 0
    read_only(monkeypatch)
    assert verify().status == 0
    shutil.rmtree(tmp_path / "twins")
    assert verify().status == 2


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
@pytest.mark.parametrize("spoil", [no_home, read_only, filled_meanwhile])
def test_answering_needs_no_cache(s1rt, vela_bundle, tmp_path, monkeypatch, spoil, backend):
    ask = partial(s1rt, "ask", vela_bundle.folder, REQUEST, "--backend", backend)
    with stand_in_device(vela_bundle):
        expected = ask().out
        monkeypatch.setenv("S1RT_CACHE", str(tmp_path))
        spoil(monkeypatch)
        outcome = ask()
    assert (outcome.status, outcome.out) == (0, expected)
    assert ("S1RT_CACHE" in outcome.err) == (backend == "tensorrt")


@pytest.fixture(params=["C", "latin1"])
def in_locale(request, tmp_path):
    """Runs a command in a process of its own, with a cache whose name is not UTF-8."""
    if request.param == "latin1":
        define = ["localedef", "-i", "en_US", "-f", "ISO-8859-1", tmp_path / "latin1"]
        if not shutil.which(define[0]) or subprocess.run(define, check=False).returncode:
            pytest.skip("needs the sources of glibc's locales")
    settings = {"LC_ALL": request.param, "LOCPATH": tmp_path, "PYTHONUTF8": "0"}
    settings["S1RT_CACHE"] = tmp_path / os.fsdecode(b"cach\xe9")

    def run(*arguments):
        command = [sys.executable, "-m", "s1rt", *arguments]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode("latin-1")
        return done.stdout

    return run


def test_names_that_the_locale_cannot_spell_change_nothing(s1rt, in_locale, vela_bundle, tmp_path):
    bundle = shutil.copytree(vela_bundle.folder, tmp_path / os.fsdecode("模型".encode() + b"\xe9"))
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    manifest["source"]["checkpoint"] = "模型"
    (bundle / "manifest.json").write_bytes(with_checksum(manifest))

    assert in_locale("ask", bundle, REQUEST).decode() == s1rt("ask", vela_bundle.folder, REQUEST).out
    assert rb"\u6a21\u578b" in in_locale("inspect", bundle)
    report = json.loads(in_locale("verify", bundle, "--mode=fast", "--json", "--report", f"{bundle}.report"))
    assert report["passed"] and report["source"]["checkpoint"] == "模型"


def test_engines_are_built_between_folders_whose_names_are_not_utf8(s1rt, vela_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / os.fsdecode(b"cach\xe9")))
    bundle = shutil.copytree(vela_bundle.folder, tmp_path / os.fsdecode(b"caf\xe9"))
    built = json.loads(s1rt("build", bundle, "--max-tokens", "64", "--json").out)
    assert built["engines"].keys() == vela_bundle.manifest.build.engines.keys()
    assert built["profiles"][-1]["limits"]["tokens"] == 64
