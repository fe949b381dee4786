"""A family is recognised or stated, and a model is named after what it is."""

import hashlib
import json
import os
from pathlib import Path

import pytest

import s1rt
from s1rt.export.families.cua import published
from s1rt.export.families.open import open_checkpoint
from s1rt.runtime.families.cua.config import PUBLISHED_NAME, PUBLISHED_VERSION
from tests.support import bundles, commands
from tests.support.checkpoints import edited_json, edited_tensors, refused
from tests.support.cua_cases import load_case

LOCK = Path(os.environ.get("S1RT_EXTRA_FIXTURES", "absent")) / "cua/shapes/weights.lock.json"


def opened(cua, adapter="adapter/text", **options):
    return open_checkpoint(str(cua / "base"), adapter=str(cua / adapter), **options)


@pytest.fixture
def as_published(cua, monkeypatch):
    """Let the tiny checkpoint's digests be the pinned ones."""

    def digest(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    weights = cua / "adapter/text/adapter_model.safetensors"
    monkeypatch.setattr(published, "ADAPTER_DIGESTS", {digest(weights): "text"})
    monkeypatch.setattr(
        published, "BASE_DIGESTS", {p.name: digest(p) for p in cua.glob("base/*.safetensors")}
    )


@pytest.mark.skipif(not LOCK.is_file(), reason="needs S1RT_EXTRA_FIXTURES")
def test_the_digests_are_those_that_the_publisher_pins():
    base, adapter = json.loads(LOCK.read_bytes())["artifacts"]
    assert {
        n: f["sha256"] for n, f in base["files"].items() if n.endswith(".safetensors")
    } == published.BASE_DIGESTS
    assert {
        f["sha256"]: n.partition("/")[0] for n, f in adapter["files"].items() if n.endswith(".safetensors")
    } == published.ADAPTER_DIGESTS
    assert f"{adapter['repo_id']}@{adapter['revision']}" == PUBLISHED_VERSION


def test_the_published_model_is_recognised_without_a_notice(cua, as_published, s1rt_log):
    config = opened(cua).planner.config
    assert (config.name, config.version, s1rt_log.messages) == (PUBLISHED_NAME, PUBLISHED_VERSION, [])


@pytest.mark.parametrize("changed", ["base", "scale", "adapter"])
def test_any_change_loses_the_published_name(cua, as_published, changed):
    if changed == "scale":
        with edited_json(cua / "adapter/text/adapter_config.json") as config:
            config["use_rslora"] = True
    else:
        with edited_tensors(max((cua / changed).glob("**/*.safetensors"))) as tensors:
            tensors[max(tensors)] += 1
    (cua / "adapter").rename(cua / PUBLISHED_NAME)
    checkpoint = opened(cua, f"{PUBLISHED_NAME}/text", family="cua-s1")
    assert checkpoint.planner.name == f"cua-s1-{checkpoint.source.digest[:8]}"


def test_another_adapter_needs_its_family_and_has_its_own_name(cua):
    (cua / "adapter/text").rename(cua / "checkout-agent")
    with refused("--family cua-s1"):
        opened(cua, "checkout-agent")
    checkpoint = opened(cua, "checkout-agent", family="cua-s1")
    assert checkpoint.planner.config.version == f"checkout-agent@{checkpoint.source.digest[:12]}"


def test_it_answers_under_its_own_name_whichever_of_the_two_a_request_gives(cua_text_bundle):
    request = load_case("text-basic")["request"]
    with s1rt.load(cua_text_bundle.folder, "cpu") as model:
        for name in (model.name, PUBLISHED_NAME):
            answered = model.system_one_request(request | {"model": name})["model"]
            assert answered == f"adapter@{cua_text_bundle.manifest.source.digest[:12]}:text"


def test_frozen_tensors_serve_the_same_weights_under_another_name(cua, cua_text_bundle, tmp_path, capfd):
    renamed = (cua / "adapter/text").rename(cua / "renamed")
    frozen = tmp_path / "frozen"
    assert (
        commands.run(
            capfd, "freeze", cua / "base", "--family", "cua-s1", "--adapter", renamed, "-o", frozen
        ).status
        == 0
    )
    outcome = commands.run(capfd, "verify", cua_text_bundle.folder, "--frozen", frozen, "--mode", "fast")
    assert outcome.status == 0, outcome.out


def test_a_merged_model_with_a_tower_may_be_said_to_read_text(cua, s1rt_log):
    assert open_checkpoint(str(cua / "base"), family="cua-s1").planner.config.mode == "multimodal"
    assert "--modality text" in s1rt_log.text
    (cua / "base/preprocessor_config.json").unlink()
    assert open_checkpoint(str(cua / "base"), family="cua-s1", modality="text").planner.config.mode == "text"


@pytest.mark.parametrize(("family", "causes"), [("cua-s1", ["--family vela"]), ("qwen", ["vela, cua-s1"])])
def test_a_family_that_cannot_be_is_refused(family, causes):
    with refused(*causes):
        open_checkpoint(str(bundles.VELA), family=family)


def test_a_quantised_checkpoint_is_called_one(cua):
    with edited_json(cua / "base/config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8"}
    with refused("quantised"):
        opened(cua)
