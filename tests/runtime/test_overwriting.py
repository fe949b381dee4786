"""A loaded model keeps answering from the bytes that were hashed, whatever happens to its bundle."""

import shutil
import subprocess
import sys
import tempfile

import pytest

import s1rt
from s1rt.runtime.backends.ort.cpu import CpuBackend
from tests.support.bundles import FIXTURES

# In a process of its own, since the fault that it guards against is a SIGBUS.
OVERWRITE = """
import json, pathlib, sys, s1rt
folder = pathlib.Path(sys.argv[1])
request = json.loads((folder / "model/known-answer.json").read_bytes())["request"]
files = [path for path in folder.rglob("*") if path.is_file()]
with s1rt.load(folder, "cpu") as model:
    first = model.system_one_request(request)
    for path in files:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert model.system_one_request(request) == first
    for path in files:
        path.write_bytes(b"")
    assert model.system_one_request(request) == first and model.healthy
"""


@pytest.mark.parametrize("name", ["format-1", "format-1-cua"])
def test_zeroing_and_then_emptying_every_file_changes_no_answer(tmp_path, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    done = subprocess.run([sys.executable, "-c", OVERWRITE, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_weights_that_change_after_they_were_hashed_stop_the_load(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "bundle")
    open_graph = CpuBackend._open

    def change_and_open(backend, graph):
        if graph == "span_broad":  # which the known answer does not reach
            with (folder / "graphs/span_broad.bin").open("r+b") as file:
                file.write(bytes(4))
        return open_graph(backend, graph)

    monkeypatch.setattr(CpuBackend, "_open", change_and_open)
    with pytest.raises(s1rt.BundleError, match=r"span_broad\.bin changed while the bundle was being read"):
        s1rt.load(folder, "cpu")


def test_with_no_temporary_folder_the_embeddings_are_held_in_memory(tmp_path, monkeypatch, s1rt_log):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with s1rt.load(FIXTURES / "format-1", "cpu") as model:  # which checks the known answer
        assert model.healthy
    assert "TMPDIR cannot take a copy" in s1rt_log.text
