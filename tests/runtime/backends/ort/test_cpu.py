import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import s1rt
from s1rt.runtime.backends.contract import Program, Step
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.backends.ort.session import onnx_runtime
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.execution.passes import Pass
from tests.support.tampering import reseal
from tests.support.trees import pieces_of, tree_of


def program_for(backend, bundle, tree):
    return Pass(pieces_of(tree), bundle.manifest, backend.graphs).program


@pytest.fixture
def copy(vela_bundle, tmp_path):
    ignore = shutil.ignore_patterns("engines")
    return Bundle.open(shutil.copytree(vela_bundle.folder, tmp_path / "copy", ignore=ignore))


def test_results_are_only_those_fetched_and_stay_the_callers(vela_bundle):
    backend = CpuBackend(vela_bundle)
    program = program_for(backend, vela_bundle, tree_of(9, 4))
    outputs = backend.run(program)
    (states,) = outputs.values()
    kept = states.copy()
    backend.run(program_for(backend, vela_bundle, tree_of(9, 4, seed=1)))
    backend.close()
    backend.close()
    assert tuple(outputs) == program.fetch and states.flags.owndata
    np.testing.assert_array_equal(states, kept)


def test_a_failed_run_names_the_graph_and_the_next_one_works(vela_bundle):
    backend = CpuBackend(vela_bundle)
    good = program_for(backend, vela_bundle, tree_of(9, 4))
    first = good.steps[0]
    bad = Step(first.graph, {**first.inputs, "token_ids": first.inputs["token_ids"] + 10**6}, "out")
    with pytest.raises(s1rt.BackendError, match=f"could not run graph {first.graph}"):
        backend.run(Program((bad,), ("out",)))
    assert np.isfinite(*backend.run(good).values()).all()


def test_it_needs_no_file_beyond_those_that_it_lists(copy):
    for name in set(copy.files_under("graphs") + copy.files_under("frozen")) - set(CpuBackend.files(copy)):
        (copy.folder / name).unlink()
    with s1rt.load(copy.folder, "cpu") as model:
        assert model.backend == "cpu" and "threads" in model.hardware


def test_one_changed_byte_in_the_weights_stops_the_load(copy):
    name = copy.graphs("cpu")["stage0"].weights[0]
    content = bytearray((copy.folder / name).read_bytes())
    content[-1] ^= 1
    (copy.folder / name).write_bytes(content)
    with pytest.raises(s1rt.BundleError, match=f"{name} does not match"):
        s1rt.load(copy.folder, "cpu")


def test_a_graph_that_onnx_runtime_rejects_is_named(copy):
    (copy.folder / copy.graphs("cpu")["stage0"].path).write_text("no graph")
    with pytest.raises(s1rt.BackendError, match=r"could not load .*stage0"):
        CpuBackend(reseal(copy.folder)).warm_up()


def test_without_onnx_runtime_the_extra_is_named(vela_bundle):
    script = "import sys; sys.modules['onnxruntime'] = None; import s1rt; s1rt.load(sys.argv[1], 'cpu')"
    done = subprocess.run([sys.executable, "-c", script, vela_bundle.folder], capture_output=True, text=True)
    assert "BackendError" in done.stderr and "[cpu] extra" in done.stderr


def test_onnx_runtime_is_told_not_to_report_to_its_makers(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    onnx_runtime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
