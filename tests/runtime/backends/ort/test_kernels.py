"""Each C kernel against the body of the ONNX function that it stands in for."""

import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import pytest

import s1rt
from s1rt.runtime.backends.ort import kernels
from s1rt.runtime.bundle.bundle import Bundle
from tests.support import bundles, commands
from tests.support.check_kernels import SETS, check_all, session_for
from tests.support.cpu_kernels import CASES, delta_rule, save_cases, tree_attention

ROOT = Path(__file__).parents[4]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_cases(tmp_path_factory.mktemp("kernels"))


def test_installing_built_the_library():
    assert kernels.library_path()


@pytest.mark.parametrize("limit", SETS)
def test_every_instruction_set_agrees_with_the_functions_at_any_thread_count(saved, monkeypatch, limit):
    monkeypatch.setenv("S1RT_KERNELS", limit)
    assert check_all(saved, kernels.library_path()) == len(CASES)


@pytest.mark.slow
def test_the_address_sanitizer_finds_nothing(saved, tmp_path):
    (module,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
    flags = "-shared", "-fPIC", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    build = ["gcc", *module["extra-compile-args"], *flags, "-I", sysconfig.get_path("include")]
    subprocess.run([*build, *module["sources"], "-o", tmp_path / "checked.so"], cwd=ROOT, check=True)
    runtimes = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, ROOT / "tests/support/check_kernels.py", saved, tmp_path / "checked.so"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.split() == [str(len(CASES))] * len(SETS), done.stderr[-3000:]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_comes_through(name, poison):
    model, feed = CASES[name]()
    session = session_for(model, kernels.library_path())
    for key in (key for key, values in feed.items() if values.dtype == np.float32):
        spoiled = feed[key].copy()
        spoiled[-1] = poison
        assert not np.isfinite(session.run(None, feed | {key: spoiled})[-1]).all(), key


def changed(table, row, column, value):
    table = table.copy()
    table[row, column] = value
    return table


@pytest.mark.parametrize(
    ("case", "name", "spoil"),
    [
        (delta_rule, "tiles", lambda table: table[:-1]),
        (delta_rule, "tiles", lambda table: changed(table, -1, 1, 10**6)),
        (delta_rule, "tiles", lambda table: changed(table, 0, 2, 2)),
        (delta_rule, "tiles", lambda table: changed(table, 0, 3, 0)),
        (delta_rule, "previous", lambda table: changed(table, 3, 0, 10**6)),
        (delta_rule, "previous", lambda table: changed(table, 3, 0, -1)),
        (delta_rule, "beta", lambda values: values[1:]),
        (delta_rule, "z", lambda values: values[:, 1:]),
        (delta_rule, "taps", lambda values: values[1:]),
        (delta_rule, "norm", lambda values: values[1:]),
        (delta_rule, "scales", lambda values: values[1:]),
        (tree_attention, "segments", lambda table: changed(table, 1, 3, 10**6)),
        (tree_attention, "segments", lambda table: changed(table, 1, 2, -1)),
        (tree_attention, "segments", lambda table: table[1:]),
        (tree_attention, "value", lambda values: values[:, :, 1:]),
        (tree_attention, "key", lambda values: values[1:]),
        (CASES["whole texts"], "query_tiles", lambda table: table[1:]),
        (CASES["quantise 64"], "factors", lambda values: values[1:]),
        (CASES["swiglu 100"], "up", lambda values: values[1:]),
    ],
)
def test_an_argument_that_would_lead_out_of_bounds_is_refused(case, name, spoil):
    """Only a kernel words it so, which also shows that each one takes its function's place."""
    model, feed = case()
    with pytest.raises(Exception, match="Its inputs must meet"):
        session_for(model, kernels.library_path()).run(None, feed | {name: spoil(feed[name])})


def test_inspect_and_bench_say_what_computes_the_mixers(vela_bundle, monkeypatch, capfd):
    assert "C kernels (" in commands.run(capfd, "inspect", vela_bundle.folder).out
    assert "C kernels (" in commands.run(capfd, "bench", vela_bundle.folder, "--runs=1", "--clients=1").out
    assert "export the bundle again" in kernels.kernels_in_use(Bundle.open(bundles.FIXTURES / "format-1"))
    monkeypatch.setenv("S1RT_KERNELS", "off")
    assert kernels.kernels_in_use(vela_bundle).endswith("is off")
    monkeypatch.setenv("S1RT_KERNELS", "none")
    with pytest.raises(s1rt.S1rtError, match="S1RT_KERNELS must be one of"):
        s1rt.load(vela_bundle.folder, "cpu")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_bundle_passes_its_known_answer_where_no_library_was_built(tiny_encoder, monkeypatch, precision):
    bundle = tiny_encoder("modernbert")[1]
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    with s1rt.load(bundle.folder, "cpu", precision=precision) as model:
        assert "with a C compiler" in model.scheduler.backend.details["cpu_mixers"]
