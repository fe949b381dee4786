import copy
import enum
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.runtime.api.types import as_text
from s1rt.runtime.errors import BackendError, BundleError, RequestError
from s1rt.runtime.families.cua.api import CuaApi
from s1rt.runtime.families.registry import CUA
from tests.support.cua_cases import CASES, load_case, planner_for, write_model_folder

IMAGE = load_case("variant-tiny")["request"]["state"]


def choice(goal="Go.", **criteria):
    return {"type": "choice", "instructions": goal, "criteria": criteria or {"a": "Yes", "b": "No"}}


def request(state="Screen", **questions):
    return {"model": "cua-s1-4b-0.2", "state": state, "questions": questions or {"q": choice()}}


def refusal(body, mode="text"):
    with pytest.raises(RequestError) as caught:
        planner_for(mode).plan(body)
    return caught.value


def test_the_letters_are_the_ids_32_to_57():
    assert planner_for("text").letter_ids == tuple(range(32, 58))


def test_the_prefix_is_all_that_the_prompts_share():
    [tree] = planner_for("text").plan(request(p=choice(a="Save"), q=choice(a="Quit"))).trees
    assert tree.blocks[0].ids[0] != tree.blocks[1].ids[0]
    assert (tree.image, tree.positions) == (None, None)
    [tree] = planner_for("text").plan(request(p=choice(), q=choice())).trees
    assert [len(block.ids) for block in tree.blocks] == [0, 0]


def test_the_image_lies_in_the_prefix_and_blocks_count_on_from_its_positions():
    planner = planner_for("multimodal")
    plan = planner.plan(load_case("image-two-questions")["request"])
    [tree] = plan.trees
    assert np.array_equal(
        tree.image.tokens, np.flatnonzero(tree.prefix == planner.tokenizer.id_of("<|image_pad|>"))
    )
    assert tree.image.features.graph == "vision"
    assert tree.image.features.inputs["pixels"].shape == (len(tree.image.tokens), 4, 1536)
    for prompt, block in zip(plan.prompts, tree.blocks, strict=True):
        onward = np.tile(tree.positions.max() + 1 + np.arange(len(block.ids)), (3, 1))
        assert np.array_equal(np.hstack([tree.positions, onward]), plan.image.positions(len(prompt.ids)))


def test_the_readout_takes_the_first_letters_at_the_last_token():
    [tree] = planner_for("text").plan(request()).trees
    [call] = tree.blocks[0].readout.calls()
    assert (call.graph, call.batchable) == ("letters", True)
    assert call.rows["last_rows"].tolist() == [len(tree.prefix) - 1]
    assert tree.blocks[0].readout.logits([np.arange(26.0)[None]]).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("logits", "chosen", "confidence"), [([20, 20], "a", 0), ([-3e38, 3e38], "b", 1)], ids=["tie", "certain"]
)
def test_answers_at_the_extremes(logits, chosen, confidence):
    answer = planner_for("text").plan(request()).respond([np.array(logits, np.float32)])["answers"]["q"]
    assert (answer["choice"], answer["confidence"]) == (chosen, confidence)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_no_answer(value):
    with pytest.raises(BackendError, match="not finite"):
        planner_for("text").plan(request()).respond([np.array([0, value], np.float32)])


@pytest.mark.parametrize(("mode", "state", "status"), [("text", "Screen", 413), ("multimodal", IMAGE, 422)])
def test_a_prompt_may_have_exactly_the_most_tokens(mode, state, status):
    planner = planner_for(mode)
    spare = planner.config.max_tokens - len(planner.plan(request(state, q=choice("7"))).prompts[0].ids)
    [prompt] = planner.plan(request(state, q=choice("7" * (spare + 1)))).prompts
    assert len(prompt.ids) == planner.config.max_tokens
    assert refusal(request(state, q=choice("7" * (spare + 2))), mode).status == status


def test_text_mode_checks_model_state_count_questions_and_lengths_in_that_order():
    many = {f"q{n}": choice("7" * 20_000 if n == 0 else None) for n in range(63)} | {"bad": {}, "extra": {}}
    body = {"model": "other", "state": "", "questions": many, "ignored": float("nan")}
    for status, cause, mend in [
        (400, "finite", lambda: body.pop("ignored")),
        (422, "model", lambda: body.update(model="cua-s1-4b-0.2")),
        (422, "state", lambda: body.update(state="Screen")),
        (413, "not 65", lambda: many.pop("extra")),
        (422, "questions.bad", lambda: many.pop("bad")),
        (413, '"q0"', lambda: many.pop("q0")),
    ]:
        error = refusal(body)
        assert error.status == status and cause in error.detail
        mend()
    assert len(planner_for("text").plan(body).prompts) == 62


def test_python_values_that_are_not_json_give_400():
    circular = []
    circular.append(circular)
    for state in (circular, b"bytes", {1: "key"}, [{1.5}], {"\udc00": 1}, [10**5000]):
        error = refusal(request(state))
        assert error.status == 400 and b"state" in error.detail.encode()


def test_tuples_and_string_enums_read_as_their_json():
    Goal = enum.Enum("Goal", {"SAVE": "Save it"}, type=str)
    body = request(("a", 1), q=choice(Goal.SAVE))
    native, parsed = (planner_for("text").plan(each) for each in (body, json.loads(json.dumps(body))))
    assert native.prompts[0].text == parsed.prompts[0].text


def test_threads_get_their_serial_plans():
    def ids(case):
        return [
            each.ids.tolist()
            for each in planner_for(case["adapter"], legacy=True).plan(case["request"]).prompts
        ]

    cases = [load_case(name) for names in CASES.values() for name in names]
    serial = list(map(ids, cases))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ids, cases * 2)) == serial * 2


def test_a_bundle_without_the_vision_graph_is_refused(tmp_path):
    with pytest.raises(BundleError, match="no graph 'vision'"):
        CUA.open_planner(write_model_folder(tmp_path, "multimodal"), ["letters"])


texts = st.text(st.characters(exclude_categories=()), max_size=6) | st.sampled_from(
    ["choice", "<|image_pad|>"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


def objects_in(value):
    if isinstance(value, dict):
        yield value
        for child in value.values():
            yield from objects_in(child)


def outcome(action):
    try:
        plan = action()
    except RequestError as error:
        assert error.status in (400, 413, 422) and error.detail.encode()
        return error.status
    response = plan.respond([np.zeros(len(prompt.option_keys), np.float32) for prompt in plan.prompts])
    return json.dumps(response, ensure_ascii=False, allow_nan=False).encode()


@pytest.mark.parametrize(
    ("mode", "state"), [("text", "Screen"), ("multimodal", IMAGE)], ids=["text", "image"]
)
@settings(derandomize=True, deadline=None, max_examples=200)
@given(data=st.data())
def test_any_changed_field_is_answered_or_refused_alike_over_http_and_in_the_library(mode, state, data):
    planner, body = planner_for(mode), copy.deepcopy(request(state))
    fields = data.draw(st.sampled_from(list(objects_in(body))))
    fields[data.draw(st.sampled_from(list(fields)) | texts)] = data.draw(values)
    raw = json.dumps(body, ensure_ascii=False).encode(errors="surrogatepass")
    assert outcome(lambda: planner.plan(body)) == outcome(
        lambda: planner.plan(CuaApi(planner, None).parse(raw))
    )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 140), st.integers(0, 3), st.binary(max_size=4))
def test_damaged_bytes_raise_nothing_but_request_errors(start, length, inserted):
    planner, raw = planner_for("text"), json.dumps(request()).encode()
    assert outcome(
        lambda: planner.plan(CuaApi(planner, None).parse(raw[:start] + inserted + raw[start + length :]))
    )


def test_marked_text_is_the_same_prompt_and_full_input_is_confirmed():
    body = request()
    question = body["questions"]["q"] | {"require_full_input": True}
    plan = planner_for("text").plan(body | {"state": as_text(body["state"]), "questions": {"q": question}})
    assert plan.prompts[0].text == planner_for("text").plan(body).prompts[0].text
    logits = np.zeros(len(question["criteria"]), np.float32)
    assert plan.respond([logits])["answers"]["q"]["input_coverage"] == "complete"


def test_require_full_input_is_true_or_false():
    assert "true or false" in str(refusal(request(q=choice() | {"require_full_input": "yes"})))
