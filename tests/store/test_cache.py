import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import pytest

from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.digests import records_of
from s1rt.runtime.files.paths import cache_folder
from s1rt.store.cache import cached, is_cached, source_digest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))


def make(folder):
    (folder / "result").write_text("made")


def test_an_entry_is_made_once_for_each_kind_and_key():
    asked = [
        ("a", {"x": 1, "y": 2}),
        ("a", {"y": 2, "x": 1}),
        ("a", {"x": 2, "y": 2}),
        ("b", {"x": 1, "y": 2}),
    ]
    assert [cached(kind, key, make).cached for kind, key in asked] == [False, True, False, False]
    assert is_cached(*asked[0]) and not is_cached("a", 0)


def test_copied_files_are_apart_from_the_caches_and_come_with_their_records(tmp_path):
    entry = cached("kind", 1, make)
    assert entry.copy_into(tmp_path / "bundle", "graphs") == records_of(tmp_path / "bundle")
    assert not (tmp_path / "bundle/graphs/result").samefile(entry.folder / "result")


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "result").write_text("mode"),
        lambda folder: (folder / "result").unlink(),
        lambda folder: (folder / "entry.json").write_text("{"),
    ],
    ids=["changed", "missing", "index"],
)
def test_a_damaged_entry_is_made_again(damage):
    damage(cached("kind", 1, make).folder)
    entry = cached("kind", 1, make)
    assert not entry.cached and (entry.folder / "result").read_text() == "made"


def test_a_failure_leaves_no_entry():
    with pytest.raises(ZeroDivisionError):
        cached("kind", 1, lambda folder: make(folder) or 1 / 0)
    assert not is_cached("kind", 1)
    assert not cached("kind", 1, make).cached


def test_an_entry_of_another_user_is_still_used(monkeypatch):
    def refuse(*_):
        raise PermissionError

    cached("kind", 1, make)
    monkeypatch.setattr(os, "utime", refuse)
    assert cached("kind", 1, make).cached


def test_two_runs_at_once_agree_on_an_entry_whose_bytes_vary_as_an_engines_do():
    both = threading.Barrier(2)

    def varying(folder):
        both.wait(10)
        (folder / "result").write_bytes(os.urandom(8))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: cached("kind", 1, varying), range(2))
    assert first.files == second.files == records_of(first.folder, ["result"])


def test_a_cache_that_cannot_be_written_is_named_with_its_variable(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(S1rtError, match=r"Cannot write to .*cache.*S1RT_CACHE"):
        cached("kind", 1, make)


def test_the_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("S1RT_CACHE", "~/mine")
    assert cache_folder() == Path("/home/me/mine")
    monkeypatch.setenv("S1RT_CACHE", "")
    assert cache_folder() == Path("/xdg/s1rt")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path("/home/me/.cache/s1rt")


def test_a_packages_digest_follows_its_code_and_not_its_place(tmp_path):
    def digest(name, code):
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner/module.py").write_text(code)
        package = ModuleType(name)
        package.__path__ = [str(tmp_path / name)]
        return source_digest(package)

    assert digest("a", "x = 1") == digest("b", "x = 1") != digest("c", "x = 2")
