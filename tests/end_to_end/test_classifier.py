"""Tiny encoders of every architecture: against transformers, in every form of their graphs, and verified."""

import numpy as np
import pytest

import s1rt
from s1rt.engines.build.build import build
from s1rt.engines.verify.verify import VerifyOptions, verify
from tests.support.encoders import CONTEXT, TINY
from tests.support.pipelines import assert_as_pipeline
from tests.support.stand_in import stand_in_device
from tests.support.tampering import copy_of, edit_weight, reseal

pytestmark = pytest.mark.slow

TEXTS = [
    "I am Nora Lind, and my card was charged twice.",
    "x",
    "Zoë (Oslo)  wrote:\nthe parcel is late!",
    " ".join(["the parcel was late", "and Nora is on to a card"] * 26),
]


def of_tokens(planner, count):
    text = "the card " * CONTEXT
    while len(planner.tokenizer.ids(text)) > count:
        text = text[:-1].rstrip()
    return text


@pytest.mark.parametrize("name", TINY)
def test_answers_are_the_pipelines_up_to_the_length_limit(tiny_encoder, name):
    checkpoint, bundle = tiny_encoder(name)
    with s1rt.load(bundle.folder, "cpu") as model:
        assert model.planner.config.max_tokens == CONTEXT
        assert_as_pipeline(model, checkpoint, [*TEXTS, of_tokens(model.planner, CONTEXT - 2)])


@pytest.mark.parametrize("name", TINY)
def test_every_form_of_the_graphs_verifies(tiny_encoder, name):
    verification = verify(tiny_encoder(name)[1].folder, VerifyOptions("cpu", "audit"))
    assert [check for check in verification.checks if not check.passed] == []
    assert {"cpu", "fp32", "bf16", "stages", "int8"} <= {check.target for check in verification.checks}


@pytest.mark.parametrize(
    ("name", "engines"),
    [
        ("modernbert", "split"),
        ("deberta-v3", "split"),
        ("deberta-v2", "staged"),
    ],
)
def test_engines_build_and_qualify_on_the_stand_in_device(tiny_encoder, tmp_path, name, engines):
    bundle = build(copy_of(tiny_encoder(name)[1], tmp_path / "bundle"), engines=engines)
    with stand_in_device(bundle) as gpu:
        gpu.rounds = True
        verification = verify(bundle.folder, VerifyOptions("tensorrt", require_gpu=True))
    assert [check for check in verification.checks if not check.passed] == []
    assert verification.passed and "tensorrt" in {check.target for check in verification.checks}


@pytest.mark.parametrize(
    ("name", "graph", "weight", "change"),
    [
        ("bert-nli", "input", "tables.token_types.weight", lambda table: table[[0, 0]]),
        ("roberta-tagger", "input", "tables.positions.weight", lambda table: table[np.arange(CONTEXT) % 256]),
        ("deberta-v3", "stage0", "layers.1.position_table", lambda table: table[::-1]),
        ("distilbert", "stage0", "layers.0.down.bias", lambda bias: bias * 1.05),
        ("modernbert", "classifier", "classifier.bias", lambda bias: bias + 0.01),
    ],
    ids=["token types ignored", "positions wrap", "position tables swapped", "a bias off", "a head off"],
)
def test_a_planted_fault_fails_at_its_place(tiny_encoder, tmp_path, name, graph, weight, change):
    bundle = copy_of(tiny_encoder(name)[1], tmp_path / "bundle")
    edit_weight(bundle, graph, weight, change)
    verification = verify(reseal(bundle.folder).folder, VerifyOptions("cpu"))
    assert not verification.passed and verification.first_failure.place == graph
