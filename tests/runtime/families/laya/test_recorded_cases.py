"""The published models' recorded prompts, logits and answers, which laya-apple ships."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from s1rt.export.checkpoint.locate import LAYA_CONFIG, Location
from s1rt.export.checkpoint.tokenizer import auto_tokenizer, tokenizer_without_specials
from s1rt.export.families.laya.checkpoint import Settings
from s1rt.runtime.families.laya.config import LayaConfig
from s1rt.runtime.families.laya.planner import LayaPlanner
from s1rt.runtime.files.text import read_settings
from s1rt.scoring.probabilities import softmax
from tests.support.encoders import downloaded
from tests.support.vela_cases import assert_same

FOLDER = Path(os.environ.get("S1RT_EXTRA_FIXTURES", "")) / "laya"
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="needs laya/ in S1RT_EXTRA_FIXTURES")


def planned(layout, recording, tokenizer):
    settings = read_settings(FOLDER / layout / LAYA_CONFIG, Settings)
    sizes = settings.max_len, settings.head_max_len, 50281, 50282, 50284
    planner = LayaPlanner(
        LayaConfig("laya", *sizes, "[MASK]", settings.temperatures(), {}), tokenizer, "truncate"
    )
    for case in json.loads((FOLDER / "recorded" / recording).read_bytes())["cases"]:
        yield case, planner.plan({"state": case["state"], "questions": case["questions"]})


def test_the_prompts_are_the_recorded_ids():
    location = Location("ModernBERT", Path(downloaded("answerdotai/ModernBERT-base")))
    tokenizer = Tokenizer.from_buffer(tokenizer_without_specials(location, auto_tokenizer(location), 50368))
    count = 0
    for case, plan in planned("english", "laya.json", tokenizer):
        for tree, item in zip(plan.trees, case["items"], strict=True):
            ours = tree.prefix.tolist(), tree.blocks[0].readout.markers.tolist(), tree.token_types[0]
            assert ours == (item["ids"], item["markers"], item["qtype"]), case["name"]
            count += 1
    assert count == 176


@pytest.mark.parametrize(
    ("layout", "recording"), [("english", "laya.json"), ("multilingual", "laya-multilingual.json")]
)
def test_the_recorded_logits_give_the_recorded_answers(layout, recording):
    for case, plan in planned(layout, recording, Tokenizer(models.WordLevel({"a": 0}, "a"))):
        rows = zip(case["logits"], case["action_logits"], case["items"], strict=True)
        logits = [np.append(z[: len(item["markers"])], softmax(np.array(act))[0]) for z, act, item in rows]
        answers = plan.respond(logits)["answers"], case["answers"]
        assert_same(*(json.loads(json.dumps(each, sort_keys=True)) for each in answers), 1e-4)
