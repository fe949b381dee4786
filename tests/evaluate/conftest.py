import numpy as np
import pytest

import s1rt
from tests.support.bundles import FIXTURES
from tests.support.labelled import write_lines

NAMES = ["Nora", "Ivo", "Mia", "Kofi", "Lena", "Omar", "Ruth", "Yuki"]
PLACES = ["Oslo", "Lima", "Cork", "Pune", "Kyiv", "Graz", "Bonn", "Nice"]
QUESTIONS = {
    "team": {"type": "choice", "instructions": "?", "criteria": dict.fromkeys("abc")},
    "urgent": {"type": "noul", "instructions": "?", "criteria": {"true": "y", "false": "n"}},
    "level": {"type": "score", "instructions": "?", "criteria": ["lo", "hi"]},
    "tags": {"type": "set", "instructions": "?", "criteria": dict.fromkeys("xy")},
    "pii": {"type": "span", "instructions": "?", "criteria": dict.fromkeys(("PERSON", "GPE"))},
}


@pytest.fixture(scope="session")
def answered():
    """Generated lines for the released Vela bundle, each with its response. Labels are drawn from those."""
    random, pairs = np.random.default_rng(0), []
    with s1rt.load(FIXTURES / "format-1", "cpu") as model:
        for name, place in ((name, place) for name in NAMES for place in PLACES):
            response = model.system_one(state := f"{name} is in {place}", QUESTIONS)
            answers = response["answers"]
            expected = {
                "team": random.choice(list("abc"), p=list(answers["team"]["probabilities"].values())).item(),
                "urgent": random.random() < answers["urgent"]["noul"],
                "level": int(random.random() < answers["level"]["score"]),
                "tags": [tag for tag in "xy" if random.random() < answers[f"tags.{tag}"]["noul"]],
                "pii": [{"start": 0, "end": len(name), "label": "PERSON"}, *response["spans"]["pii"][-1:]],
            }
            pairs.append(({"state": state, "questions": QUESTIONS, "expected": expected}, response))
    return pairs


@pytest.fixture(scope="session")
def labelled(answered, tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("labelled") / "labelled.jsonl", [line for line, _ in answered])
