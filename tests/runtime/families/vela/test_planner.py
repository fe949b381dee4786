import copy
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.runtime.errors import BackendError, RequestError
from s1rt.runtime.families.vela.request import MAX_CHARACTERS, MAX_QUESTIONS, MAX_TOKENS
from tests.support.mutations import mutations_of
from tests.support.vela_cases import (
    CASES,
    assert_same,
    blocks_of,
    load_case,
    logit_shape,
    planner_for,
    random_logits,
    recorded_logits,
)

NOUL = {"type": "noul"}
SPAN = {"type": "span", "criteria": {"thing": None}}
THREE_WINDOWS = "1 2 3 4 " * 500


def body(state, **questions):
    return {"model": "any", "state": state, "questions": questions or {"q": NOUL}}


def refusal(request, planner=None):
    with pytest.raises(RequestError) as caught:
        (planner or planner_for()).plan(request)
    (detail,) = caught.value.detail
    return caught.value.status, detail["loc"][1:], detail["msg"]


def computed_tokens(plan):
    return sum(len(tree.prefix) for tree in plan.trees) + sum(len(b.ids) for b in blocks_of(plan.trees))


def test_every_window_contributes_its_own_spans():
    plan = planner_for().plan(body(THREE_WINDOWS, q=SPAN))
    blocks = blocks_of(plan.trees)
    assert [block.name for block in blocks] == ["q (window 1)", "q (window 2)", "q (window 3)"]

    def starts(positive):
        logits = [np.full(logit_shape(block), -5, np.float32) for block in blocks]
        for index in positive:
            logits[index][::7] = 20
        return {span["start"] for span in plan.respond(logits)["spans"]["q"]}

    assert not starts([])
    alone = [starts([index]) for index in range(3)]
    assert all(len(found) > 30 for found in alone)
    assert min(alone[0]) < min(alone[1]) < max(alone[0]) < min(alone[2]) < max(alone[1]) < max(alone[2])
    assert all(len(starts({0, 1, 2} - {index})) < len(starts([0, 1, 2])) for index in range(3))


def test_block_names_stay_distinct_when_an_id_reads_like_a_window():
    plan = planner_for().plan(body(THREE_WINDOWS, **{"q (window 1)": NOUL, "q": SPAN}))
    assert len({block.name for block in blocks_of(plan.trees)}) == 4
    assert list(plan.respond(random_logits(plan.trees))["answers"]) == ["q (window 1)", "q"]


def test_a_span_question_whose_words_were_all_cut_runs_nothing():
    plan = planner_for({"max_length": 256}, overflow="truncate").plan(body("\n \t" * 300 + "word", q=SPAN))
    response = plan.respond([])
    assert not plan.trees
    assert (response["answers"]["q"]["noul"], response["spans"]) == (0.0, {"q": []})
    assert response["x_truncated"]["user"] > 300


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_answer(value):
    plan = planner_for().plan(body("Alice met Bob", q=SPAN))
    with pytest.raises(BackendError, match="not finite"):
        plan.respond([np.float32([[0], [value], [0]])])


@pytest.mark.parametrize(
    "name", ["truncate_span", "truncate_targeted", "truncate_untargeted", "window_truncated"]
)
def test_overflow_error_refuses_what_would_be_cut(name):
    case = load_case(name)
    status, location, message = refusal(case.request, planner_for(case.overrides, overflow="error"))
    assert (status, location) == (413, ["state"])
    for role, lost in case.response["x_truncated"].items():
        assert f"the {role} part would lose {lost:,} of" in message


def test_windows_that_cover_a_text_longer_than_the_model_reads_lose_nothing():
    plan = planner_for(overflow="error").plan(body("1 " * 10_000, q=SPAN))
    assert "x_truncated" not in plan.respond(random_logits(plan.trees))


@pytest.mark.parametrize("character", ["\U0001f600", "\u9f98", "7"])
def test_text_is_cut_by_tokens_not_characters(character):
    planner = planner_for({"max_length": 512}, overflow="error")
    room = len(planner_for({"max_length": 512}, overflow="truncate").plan(body("7" * 600)).trees[0].prefix)
    room -= len(planner.plan(body("7")).trees[0].prefix) - 1
    fitting = room // len(planner.prompt.text.encode(character))
    assert planner.plan(body(character * fitting)).trees
    assert refusal(body(character * (fitting + 1)), planner)[0] == 413


def test_nesting_is_limited():
    def state(depth):
        return json.loads('{"a":' * depth + "1" + "}" * depth)

    assert planner_for().plan(body(state(63))).trees
    assert refusal(body(state(64)))[::2] == (422, "objects and arrays may be nested at most 64 deep")


def test_under_the_legacy_rules_json_text_too_deep_to_parse_is_refused():
    assert "nested" in refusal(body('{"a":' * 100_000), planner_for(legacy=True))[2]


def test_questions_are_limited_and_share_their_prefix():
    questions = {f"q{index}": SPAN for index in range(MAX_QUESTIONS)}
    (tree,) = planner_for().plan(body("Hello.", **questions)).trees
    assert len(tree.blocks) == MAX_QUESTIONS
    assert refusal(body("Hello.", more=SPAN, **questions))[:2] == (413, ["questions"])


@pytest.mark.parametrize(
    ("key", "build"),
    [
        ("state", lambda text: body(text + "x")),
        ("state", lambda text: body({"request": text, "answer": "x"})),
        ("questions", lambda text: body("x", q=NOUL | {"instructions": text})),
    ],
)
def test_characters_are_limited(key, build):
    status, location, message = refusal(build("x" * MAX_CHARACTERS))
    assert (status, location) == (413, [key])
    assert "4,194,304 characters" in message


def test_the_token_limit_counts_what_is_computed():
    def request(count):
        return body("7" * 2000, **{f"q{index}": SPAN for index in range(count)})

    (tree,) = planner_for().plan(request(1)).trees
    fitting = (MAX_TOKENS - len(tree.prefix)) // len(tree.blocks[0].ids)
    assert MAX_TOKENS - 2200 < computed_tokens(planner_for().plan(request(fitting))) <= MAX_TOKENS
    assert refusal(request(fitting + 1))[0] == 413


@pytest.mark.parametrize("text", ["\U0001f9ed" * 80_000, "0 f " * 2**20], ids=["emoji", "hex"])
def test_a_span_target_with_too_many_tokens_is_refused(text):
    assert "262,144 tokens" in refusal(body(text, q=SPAN))[2]


def test_words_times_labels_are_limited(monkeypatch):
    monkeypatch.setattr("s1rt.runtime.families.vela.layout.MAX_WORD_SCORES", 5)
    assert planner_for().plan(body("a b c d e", q=SPAN)).trees
    assert refusal(body("a b c", q=SPAN, r=SPAN))[0] == 413


def test_threads_get_their_serial_answers_and_requests_stay_as_they_were():
    cases = [case for case in map(load_case, CASES) if not case.overrides]
    before = copy.deepcopy([case.request for case in cases])

    def answer(case):
        plan = planner_for(legacy=True).plan(case.request)
        return plan.respond(recorded_logits(case, plan))

    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(answer, cases * 3)), [case.response for case in cases * 3], 1e-6)
    assert [case.request for case in cases] == before


SEEDS = [load_case(name).request for name in ("all_kinds", "fields_clipped", "over_lists", "noul", "score")]


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(SEEDS).flatmap(mutations_of), st.sampled_from([64, 700, 16384]))
def test_any_body_gets_json_back_as_an_answer_or_as_a_refusal(request, max_length):
    try:
        plan = planner_for({"max_length": max_length}).plan(request)
    except RequestError as error:
        assert error.status in (413, 422)
        reply = error.detail
    else:
        reply = plan.respond(random_logits(plan.trees))
    assert json.dumps(reply, allow_nan=False, ensure_ascii=False).encode()
