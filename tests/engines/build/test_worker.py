"""The life and death of the builder's child process."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import tensorrt_rtx

from s1rt.engines.build import worker
from s1rt.engines.build.build import build
from s1rt.engines.build.gpus import RTX_TARGETS
from s1rt.engines.build.log import Log
from s1rt.engines.build.worker import BuilderOptions
from s1rt.runtime.backends.tensorrt.library import Rtx
from s1rt.runtime.errors import BuildError
from s1rt.runtime.progress import Timeline
from tests.support.stand_in_toy import toy_bundle

pytestmark = pytest.mark.slow

# Stops the child, so that it stands for one deep in a build, prints its id, and is killed.
KILLED_PARENT = """
import os, signal, subprocess, sys
from s1rt.engines.build.build import build
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.progress import Timeline

class Child(subprocess.Popen):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        Child.last = self

subprocess.Popen = Child

def die(activity):
    Child.last.send_signal(signal.SIGSTOP)
    print(Child.last.pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

build(Bundle.open(sys.argv[1]), timeline=Timeline(die))
"""


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    return toy_bundle(tmp_path / "bundle")


@pytest.fixture
def children(monkeypatch):
    """Every process that the test starts."""
    started, popen = [], subprocess.Popen

    def record(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", record)
    return started


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.mark.parametrize(("retire_after", "expected"), [(worker._RETIRE_AFTER_BYTES, 1), (1, 5)])
def test_small_graphs_share_a_child_and_large_ones_do_not(
    bundle, children, monkeypatch, retire_after, expected
):
    monkeypatch.setattr(worker, "_RETIRE_AFTER_BYTES", retire_after)
    build(bundle)
    assert [child.returncode is not None for child in children] == [True] * expected


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGSEGV, r"crashed \(Segmentation fault"), (signal.SIGKILL, "lack of memory")],
)
def test_a_dead_builder_is_an_error_and_finished_engines_are_kept(bundle, children, number, message):
    with pytest.raises(BuildError, match=f"engine input: .*{message}"):
        build(bundle, timeline=Timeline(lambda activity: children[0].send_signal(number)))
    timeline = Timeline()
    build(bundle, timeline=timeline)
    assert [activity.cached for activity in timeline.activities] == [True, False, False, False, False]


def test_ctrl_c_ends_a_busy_builder(bundle, children):
    def interrupt_soon(activity):
        children[0].send_signal(signal.SIGSTOP)
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()

    # A test run in the background starts with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            build(bundle, timeline=Timeline(interrupt_soon))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert children[0].returncode == -signal.SIGKILL


def test_a_killed_parent_leaves_no_orphan(bundle):
    parent = subprocess.run([sys.executable, "-c", KILLED_PARENT, bundle.folder], capture_output=True)
    child, deadline = int(parent.stdout), time.monotonic() + 20
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.01)
    if is_running(child):
        os.kill(child, signal.SIGKILL)
        pytest.fail("The builder outlived its parent.")


def test_nvidia_tf32_override_does_not_reach_the_builder(bundle, children, monkeypatch):
    """The engines cannot show it, since two builds of one graph do not always give the same bytes."""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setenv("NVIDIA_OTHER", "1")
    seen = set()
    build(bundle, timeline=Timeline(lambda activity: seen.update(psutil.Process(children[0].pid).environ())))
    assert "NVIDIA_OTHER" in seen and "NVIDIA_TF32_OVERRIDE" not in seen


def test_the_builder_takes_every_target_without_tf32_or_hidden_allocations():
    library = Rtx()
    log = Log(library, "ERROR")
    builder = tensorrt_rtx.Builder(log.logger)
    config = worker._config(library, log, builder, BuilderOptions("rtx", RTX_TARGETS, ()))
    targets = [config.get_compute_capability(index).name for index in range(config.num_compute_capabilities)]
    assert targets == ["SM80", "SM86", "SM89", "SM120", "SM121"]
    assert not config.get_flag(tensorrt_rtx.BuilderFlag.TF32)
    assert config.get_flag(tensorrt_rtx.BuilderFlag.REQUIRE_USER_ALLOCATION)
