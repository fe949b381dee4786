"""Tiny encoders of every architecture: against transformers, in every form of their graphs, and verified."""

import pytest

import s1rt
from s1rt.engines.verify.verify import VerifyOptions, verify
from tests.support.encoders import CONTEXT, TINY
from tests.support.pipelines import assert_as_pipeline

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
