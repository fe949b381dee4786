import shutil
from dataclasses import replace

import pytest

import s1rt
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.bundle.bundle import KNOWN_ANSWER
from s1rt.store.bundles import write_manifest
from tests.support.stand_in import stand_in_device
from tests.support.traffic import request_for


@pytest.fixture
def copy(vela_bundle, tmp_path):
    return shutil.copytree(vela_bundle.folder, tmp_path / "bundle")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_each_family_loads_as_its_own_class(vela_bundle, cua_text_bundle):
    with s1rt.load(vela_bundle.folder, "cpu") as vela, s1rt.load(str(cua_text_bundle.folder), "cpu") as cua:
        assert (type(vela), type(cua)) == (s1rt.VelaModel, s1rt.Model)


@pytest.mark.parametrize("part", ["tokenizer", "known answer", "weights"])
def test_one_changed_bit_in_a_file_that_is_needed_fails_the_load(vela_bundle, copy, part):
    weights = CpuBackend.files(vela_bundle)[-1]
    name = {"tokenizer": "model/tokenizer.json", "known answer": KNOWN_ANSWER, "weights": weights}[part]
    flip_a_bit(copy / name)
    with pytest.raises(s1rt.BundleError, match=f"{name} does not match"):
        s1rt.load(copy, "cpu")


def test_the_files_of_other_backends_are_not_needed(copy):
    shutil.rmtree(copy / "engines")
    shutil.rmtree(copy / "frozen")
    with s1rt.load(copy, "cpu") as model:
        assert model.system_one_request(request_for(model))["answers"]


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_a_read_only_bundle_works_and_nothing_writes_to_it(vela_bundle, copy, backend):
    def times():  # the superuser could write in spite of the modes
        return {path: path.stat().st_ctime_ns for path in [copy, *copy.rglob("*")]}

    for path in times():
        path.chmod(0o555)
    before = times()
    with stand_in_device(vela_bundle), s1rt.load(copy, backend) as model:
        assert model.system_one_request(request_for(model))["answers"]
    assert times() == before


def test_a_gpu_that_returns_zeros_fails_the_load_and_is_released(vela_bundle):
    with stand_in_device(vela_bundle) as gpu:
        gpu.zero_outputs = True
        with pytest.raises(s1rt.BackendError, match="known-answer check: its logits are all zero"):
            s1rt.load(vela_bundle.folder)


def test_an_exact_backend_that_is_slightly_off_fails_the_load(vela_bundle, monkeypatch):
    run = CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda *given: {k: v + 0.02 for k, v in run(*given).items()})
    with pytest.raises(s1rt.BackendError, match=r"off by 0\.02"):
        s1rt.load(vela_bundle.folder, "cpu")


def test_a_bundle_of_an_unknown_family_asks_for_an_upgrade(vela_bundle, copy):
    write_manifest(copy, replace(vela_bundle.manifest, family="third"))
    with pytest.raises(s1rt.BundleError, match="Upgrade"):
        s1rt.load(copy)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_queue": 0}, "at least 1"), ({"max_queue": "8"}, "whole number"), ({"colour": 1}, "no option")],
)
def test_bad_options_are_named(vela_bundle, options, message):
    with pytest.raises(s1rt.S1rtError, match=message):
        s1rt.load(vela_bundle.folder, **options)
