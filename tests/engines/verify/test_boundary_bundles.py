"""Cua-S1's upstream format, as `freeze` writes it and as `verify` reads it."""

import os
import shutil
from pathlib import Path

import pytest

from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.export.families.open import open_checkpoint
from s1rt.export.reference.freeze import freeze
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.loading import open_planner
from s1rt.store.frozen import cua_boundary as boundary
from tests.support import bundles
from tests.support.tampering import copy_of, edit_weight, reseal

pytestmark = pytest.mark.slow


def freeze_boundary(folder, adapter="multimodal"):
    checkpoint = open_checkpoint(
        str(bundles.CUA_BASE), family="cua-s1", adapter=str(bundles.CUA_ADAPTERS / adapter)
    )
    freeze(checkpoint, folder, format="boundary")
    return folder


@pytest.fixture(scope="module")
def ours(cache, tmp_path_factory):
    return freeze_boundary(tmp_path_factory.mktemp("boundary"))


@pytest.fixture(params=["ours", "recorded"])
def frozen(request):
    if request.param == "ours":
        return request.getfixturevalue("ours")
    if not (extra := os.environ.get("S1RT_EXTRA_FIXTURES")):
        pytest.skip("S1RT_EXTRA_FIXTURES is not set")
    return Path(extra) / "cua/boundary"


def test_two_runs_give_equal_manifests(ours, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    again = freeze_boundary(tmp_path / "again")
    assert (again / "manifest.json").read_bytes() == (ours / "manifest.json").read_bytes()


def test_the_text_adapter_has_no_boundary(tmp_path):
    with pytest.raises(S1rtError, match="multimodal adapter"):
        freeze_boundary(tmp_path / "boundary", adapter="text")
    assert not (tmp_path / "boundary").exists()


def test_it_passes(cua_image_bundle, frozen):
    verification = verify(cua_image_bundle.folder, VerifyOptions(frozen=frozen))
    assert verification.passed
    measured = {check.place for check in verification.checks if check.target == "bf16" and check.worst}
    assert measured == {"vision", "input", "stage1", "letters", "choice questions"}


def test_one_changed_byte_fails(cua_image_bundle, frozen, tmp_path):
    copy = shutil.copytree(frozen, tmp_path / "copy", copy_function=shutil.copyfile)
    path = min((copy / "tensors").iterdir())
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    verification = verify(cua_image_bundle.folder, VerifyOptions(frozen=copy))
    assert not verification.passed and path.name in verification.first_failure.detail


def test_a_bundle_with_the_other_adapter_fails(cua_text_bundle, frozen):
    verification = verify(cua_text_bundle.folder, VerifyOptions(frozen=frozen))
    assert not verification.passed and verification.first_failure.place == "tokens"


def test_the_tower_and_the_language_stages_are_judged_apart(cua_image_bundle, ours, tmp_path):
    bundle = copy_of(cua_image_bundle, tmp_path / "bundle")
    edit_weight(bundle, "vision", "merger.linear_fc2.weight", lambda weight: 1.05 * weight)
    checks = verify(reseal(bundle.folder).folder, VerifyOptions(frozen=ours)).checks
    states = {
        check.place: check.passed for check in checks if (check.target, check.subject) == ("cpu", "states")
    }
    assert states == {"vision": False, "input": True, "stage1": True}


def test_a_bf16_bundle_is_judged_by_our_own_bf16_gates(cua_image_bundle, ours, tmp_path):
    planner, cases = open_planner(cua_image_bundle), {}
    for question in boundary.read_boundary(ours).questions:
        t = question.tensors
        outputs = boundary.ModelTensors(
            t.image_features, t.inputs_embeds[0], t.last_hidden_state[0], t.candidate_logits
        )
        empty = boundary.BoundaryCase(question.case, question.request, planner.plan(question.request), [])
        cases.setdefault(question.case, empty).outputs.append(outputs)
    configs = boundary.ConfigFiles(
        *(ours / f"configs/{name}.json" for name in ("base", "processor", "adapter"))
    )
    boundary.write_boundary(
        tmp_path / "bf16", cases.values(), configs, planner.letter_ids, boundary.Provenance(), "bfloat16"
    )

    verification = verify(cua_image_bundle.folder, VerifyOptions(frozen=tmp_path / "bf16"))
    own = verify(cua_image_bundle.folder, VerifyOptions(mode="fast"))
    limits = ({(c.target, c.place): c.worst.limit for c in v.checks if c.worst} for v in (verification, own))
    assert verification.passed
    assert next(limits)["cpu", "choice questions"] == next(limits)["bf16", "choice questions"]
