"""Which encoders are refused, how early, and what their tokenizers make of users' text."""

import pytest

from s1rt.export.families.open import open_checkpoint
from tests.support.checkpoints import edited_json, refused
from tests.support.encoders import SPECIAL, write_tiny
from tests.support.hub import hub_for_client

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "no task head"),
        ({"architectures": None}, "no task head"),
        ({"problem_type": "regression"}, "regression head"),
        ({"id2label": {"0": "score"}, "label2id": {"score": 0}}, "regression head"),
        ({"id2label": {"0": "a", "1": "a"}}, "a name of its own"),
        ({"model_type": "electra"}, "electra"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "mish"}, "mish"),
    ],
    ids=str,
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_download(tmp_path, changes, cause):
    folder = write_tiny("bert-nli", tmp_path / "model")
    with edited_json(folder / "config.json") as config:
        config |= changes
    with hub_for_client({"org/model": folder}, tmp_path / "hub") as hub, refused(cause):
        open_checkpoint("org/model")
    assert "org/model/config.json" in hub.downloaded
    assert "org/model/model.safetensors" not in hub.downloaded


@pytest.mark.parametrize("name", ["distilbert", "modernbert", "xlm-roberta"])
def test_no_text_spells_a_special_token(tmp_path, name):
    planner = open_checkpoint(str(write_tiny(name, tmp_path))).planner
    for text in ("".join(SPECIAL), " ".join(SPECIAL) + " ", "a[SEP] [CLS] b"):
        (tree,) = planner.plan({"state": text, "questions": {"q": {"preset": "labels"}}}).trees
        assert tree.prefix[[0, -1]].tolist() == [0, 2] and min(tree.prefix[1:-1]) >= len(SPECIAL)


def test_a_head_that_was_not_saved_is_not_made_up(tmp_path):
    with edited_json(write_tiny("bert-tagger", tmp_path) / "config.json") as config:
        config["architectures"] = ["BertForSequenceClassification"]
    with refused("pooler"):
        open_checkpoint(str(tmp_path))
