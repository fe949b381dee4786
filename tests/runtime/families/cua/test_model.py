from types import SimpleNamespace

import numpy as np
import pytest

from s1rt.runtime.errors import RequestError
from s1rt.runtime.model import Model
from tests.support.cua_cases import load_case, planner_for


def test_system_one_fills_in_the_model_name_and_checks_a_given_one():
    case = load_case("text-basic")
    logits = [np.array(question["letter_logits"], np.float32) for question in case["questions"].values()]
    model = Model(planner_for("text"), SimpleNamespace(run=lambda trees: logits))
    state, questions = case["request"]["state"], case["request"]["questions"]
    assert model.system_one(state, questions) == model.system_one_request(case["request"])
    with pytest.raises(RequestError, match="model must be"):
        model.system_one(state, questions, model="other")
