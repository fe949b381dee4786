import numpy as np
import pytest

import s1rt
from s1rt.runtime.backends.ort.cpu import CpuBackend


@pytest.mark.parametrize("head", ["candidate", "span_router", "span_broad"])
def test_any_wrong_head_fails_the_load(vela_bundle, monkeypatch, head):
    def spoilt(backend, program, run=CpuBackend.run):
        return {name: values + name.startswith(head) for name, values in run(backend, program).items()}

    monkeypatch.setattr(CpuBackend, "run", spoilt)
    with pytest.raises(s1rt.BackendError, match="known-answer check"):
        s1rt.load(vela_bundle.folder, "cpu")


@pytest.mark.parametrize("name", ["vela_bundle", "cua_image_bundle"])
def test_a_fault_in_shared_passes_alone_fails_the_load(name, request, monkeypatch):
    def spoilt(backend, program, run=CpuBackend.run):
        positions = next(step.inputs["positions"] for step in program.steps if step.graph == "input")
        trees = np.count_nonzero(~positions.any(axis=1))
        return {name: values + (trees > 1) for name, values in run(backend, program).items()}

    bundle = request.getfixturevalue(name)
    monkeypatch.setattr(CpuBackend, "run", spoilt)
    with pytest.raises(s1rt.BackendError, match="known-answer check"):
        s1rt.load(bundle.folder, "cpu")
