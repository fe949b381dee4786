"""Each family says where the window lies that gave a noul's answer."""

import numpy as np
import pytest

from s1rt.export.families.open import open_checkpoint
from s1rt.runtime.families.laya.config import KINDS, SIZES, LayaConfig
from s1rt.runtime.families.laya.planner import LayaPlanner
from tests.support import encoders
from tests.support.decider_cases import DECIDER
from tests.support.vela_cases import planner_for

TEXT = " ".join(f"Zoë {n} [MASK] <option>\nAnswer: (late" for n in range(20))
ASKED = {"type": "noul", "instructions": "Is it?", "overflow": "window", "x_window_tokens": 48}


def vela():
    planner = planner_for()
    return planner, planner.prompt.text.tokenizer, [0, 9, 0]


def decider():
    planner = open_checkpoint(DECIDER / "plain").planner
    return planner, planner.encoder._text.tokenizer, [0, 9]


def nli():
    planner = encoders.planner_of("deberta-v3")
    return planner, planner.tokenizer.tokenizer, [0, 9, 0]


def laya():
    temperatures, tokenizer = (
        {f"{kind}:{size}": 1.0 for kind in KINDS for size in SIZES},
        encoders._tokenizer("bpe"),
    )
    return (
        LayaPlanner(LayaConfig("laya", 300, 160, 0, 2, 4, "[MASK]", temperatures, {}), tokenizer, "error"),
        tokenizer,
        [0, 9, 0],
    )


@pytest.mark.parametrize("family", [vela, nli, laya, pytest.param(decider, marks=pytest.mark.slow)])
def test_the_range_is_the_text_that_the_deciding_window_held(family):
    planner, tokenizer, yes = family()
    plan = planner.plan({"model": planner.name, "state": TEXT, "questions": {"q": ASKED}})

    def plain(text):
        return "".join(
            filter(lambda c: c.isascii() and c.isalnum(), text.replace("UNK", "").replace("MASK", ""))
        )

    ends = []
    for winner, tree in enumerate(plan.trees):
        logits = [np.float32(yes) * (n == winner) for n in range(len(plan.trees))]
        start, end = planner.characters(TEXT, plan.decisions(logits)[0].window)
        assert len(plain(TEXT[start:end])) > 10
        assert plain(TEXT[start:end]) in plain(tokenizer.decode(tree.prefix.tolist()))
        ends += start, end
    assert len(plan.trees) > 5 and (ends[0], ends[-1]) == (0, len(TEXT))
