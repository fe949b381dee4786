import asyncio
import enum
import inspect
import json
from concurrent.futures import Future
from operator import methodcaller
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s1rt.runtime.bundle.bundle import Bundle, model_digest
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.vela.layout import LayoutBuilder
from s1rt.runtime.families.vela.model import VelaModel
from s1rt.runtime.loading import open_planner
from tests.support.mutations import VALUES, mutations_of
from tests.support.vela_cases import (
    FIXTURES,
    METHOD_CALLS,
    assert_same,
    blocks_of,
    load_case,
    planner_for,
    random_logits,
    replay,
)


def model_with(run=random_logits, overrides=None, **options):
    return VelaModel(planner_for(overrides, **options), SimpleNamespace(run=run))


def replaying(case):
    return model_with(lambda trees: replay(case, trees))


def tokens_run_by(call):
    trees = []
    call(model_with(lambda planned: trees.extend(planned) or random_logits(planned)))
    return [(tree.prefix.tolist(), [block.ids.tolist() for block in tree.blocks]) for tree in trees]


@pytest.mark.parametrize("call", METHOD_CALLS, ids=lambda call: call["method"])
def test_methods_count_the_recorded_tokens_and_return_the_recorded_keys(call, monkeypatch):
    layouts, build = [], LayoutBuilder.build
    monkeypatch.setattr(LayoutBuilder, "build", lambda self: layouts.append(build(self)) or layouts[-1])
    result = getattr(model_with(), call["method"])(**call["arguments"])
    assert sum(layout.input_tokens for layout in layouts) == call["input_tokens"]
    assert list(result) == list(call["result"])


def test_system_one_names_the_model_itself():
    case = load_case("all_kinds")
    response = replaying(case).system_one(case.request["state"], case.request["questions"])
    assert_same(response, case.response, 1e-6)


def test_system_one_takes_the_sdks_question_objects():
    sdk = pytest.importorskip("typesafe_sdk")
    objects = {
        "a": sdk.Choice(criteria={"x": None, "y": "why"}),
        "b": sdk.Noul(instructions="Is it?"),
        "c": sdk.Score(instructions="How much?", criteria=["low", "high"]),
    }
    plain = {
        "a": {"type": "choice", "criteria": {"x": None, "y": "why"}},
        "b": {"type": "noul", "instructions": "Is it?"},
        "c": {"type": "score", "instructions": "How much?", "criteria": ["low", "high"]},
    }
    assert model_with().system_one("Hello.", objects) == model_with().system_one("Hello.", plain)


def test_a_list_of_requests_is_run_at_once_and_answered_in_order():
    cases = [load_case(name) for name in ("multi_span", "choice", "window_three")]
    runs = []

    def run(trees):
        runs.append(len(blocks_of(trees)))
        return [x for case in cases for x in replay(case, planner_for().plan(case.request).trees)]

    results = model_with(run).predict([case.predict_request for case in cases])
    assert_same(results, [case.predict for case in cases], 1e-6)
    assert len(runs) == 1


def test_predict_generic_is_predict_under_other_keys_and_without_abstaining():
    question = {"type": "choice", "text": "Which?", "options": ["a", "b"]}
    texts = {"user": "Hello.", "context": "World."}
    row = {
        "parts": [{"role": role, "text": text} for role, text in texts.items()],
        "questions": [question | {"over": "context"}],
    }
    request = {
        "parts": [{"type": role, "text": text} for role, text in texts.items()],
        "questions": [question | {"target_part": "context", "abstain": False}],
    }
    assert tokens_run_by(lambda m: m.predict_generic(row)) == tokens_run_by(lambda m: m.predict(request))
    assert model_with().predict_generic([row]) == [model_with().predict(request)]


def test_labels_without_descriptions_are_one_task_in_a_list_or_a_map():
    listed = tokens_run_by(lambda model: model.classify_text("Hello.", ["a", "b"]))
    assert tokens_run_by(lambda model: model.classify_text("Hello.", {"a": None, "b": None})) == listed


def as_enums(value):
    """Each string as a member of a `(str, Enum)`, which `str` and f-strings show by its name."""
    if isinstance(value, dict):
        return {as_enums(key): as_enums(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_enums(item) for item in value]
    return enum.Enum("Text", {"MEMBER": value}, type=str).MEMBER if isinstance(value, str) else value


ALL_KINDS = load_case("all_kinds")
SEVERAL_KEYS = ALL_KINDS.request | {"state": {"title": "Late", "body": "Where is it?", "answer": "Soon."}}


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("system_one_request", {"body": SEVERAL_KEYS | {"questions": {"q": {"type": "noul"}}}}),
        ("system_one_request", {"body": ALL_KINDS.request}),
        ("predict", {"req": ALL_KINDS.predict_request}),
        *((call["method"], call["arguments"]) for call in METHOD_CALLS),
    ],
)
def test_a_member_of_a_string_enum_counts_as_its_value(method, arguments):
    enums = {name: as_enums(value) for name, value in arguments.items()}
    plain, found = (tokens_run_by(methodcaller(method, **given)) for given in (arguments, enums))
    assert found == plain
    assert getattr(model_with(), method)(**enums) == getattr(model_with(), method)(**arguments)


def request_with(*questions):
    return {"parts": [{"type": "user", "text": "Hello."}], "questions": list(questions)}


CHOICE = {"id": "q", "type": "choice", "options": ["a", "b"]}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.predict(request_with(CHOICE, CHOICE)), "two questions have the id"),
        (lambda m: m.predict(request_with(CHOICE | {"target_part": "answer"})), "one or more of the parts"),
        (lambda m: m.predict(request_with(CHOICE | {"type": "noul"})), "type must be"),
        (lambda m: m.predict(request_with()), "questions must be"),
        (lambda m: m.classify_text(None, ["a", "b"]), "text must be a string"),
        (lambda m: m.classify_text("x", "ab"), "labels must be a list of names"),
        (lambda m: m.classify_text("x", []), "labels must be a list of names"),
        (lambda m: m.score("x", "How much?", []), "levels must be a list of names"),
        (lambda m: m.classify_text("x", ["a", "a"]), "a name of its own"),
        (lambda m: m.extract_entities("x", []), "list of names"),
        (lambda m: m.extract_entities("x", list(map(str, range(2049)))), "2,048 labels"),
        (lambda m: m.extract_entities("x", ["a"], threshold=50), "threshold must be"),
        (lambda m: m.score("x", "How much?", ["a", "b"], values={"a": 1}), "a number for each level"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(call, cause):
    with pytest.raises(RequestError, match=cause):
        call(model_with())


def test_a_method_needs_its_wording_from_the_calibration():
    with pytest.raises(RequestError, match="no relevance_schema"):
        model_with(overrides={"calibration_without": ["relevance_schema"]}).score_relevance("a", "b")


def test_a_method_that_cannot_report_a_cut_warns_of_it():
    with pytest.warns(UserWarning, match="'user': [0-9]+") as caught:
        model_with(overrides={"max_length": 256}, overflow="truncate").classify_text("7" * 500, ["a", "b"])
    assert caught[0].filename == __file__


@settings(max_examples=800, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(METHOD_CALLS), st.data())
def test_any_argument_gives_a_result_or_a_refusal(call, data):
    method, arguments = getattr(model_with(), call["method"]), call["arguments"]
    name = data.draw(st.sampled_from(list(inspect.signature(method).parameters)))
    value = data.draw(mutations_of(arguments[name]) if name in arguments else VALUES)
    try:
        reply = method(**arguments | {name: value})
    except RequestError as error:
        reply = error.detail
    assert json.dumps(reply, allow_nan=False, ensure_ascii=False).encode()


def submit(trees):
    future = Future()
    future.set_result(random_logits(trees))
    return future


CALLS = {call["method"]: call["arguments"] for call in METHOD_CALLS} | {
    "predict": {"req": [ALL_KINDS.predict_request]},
    "predict_generic": {"rows": {"parts": [{"role": "user", "text": "Hi."}], "questions": [CHOICE]}},
    "system_one": {"state": "Hi.", "questions": {"q": {"preset": "pii"}}, "model": "mine"},
    "system_one_request": {"body": ALL_KINDS.request},
    "redact": {"text": "I am Nora Lind."},
    "screen": {"text": "I am Nora Lind.", "question": "Is it rude?"},
}


@pytest.mark.parametrize("method", CALLS)
def test_the_async_form_gives_the_same_result_without_the_blocking_call(method):
    model = VelaModel(planner_for(), SimpleNamespace(submit=submit))
    result = asyncio.run(getattr(model, f"{method}_async")(**CALLS[method]))
    assert result == getattr(model_with(), method)(**CALLS[method])


def test_an_option_that_changes_the_calibration_changes_the_digest():
    bundle = Bundle.open(FIXTURES.parent / "format-1")
    scheduler = SimpleNamespace(manifest=bundle.manifest, backend=SimpleNamespace(precision=Precision.FP32))
    off, on = (
        VelaModel(open_planner(bundle, noul_calibration=each), scheduler).digest for each in (False, True)
    )
    assert model_digest(bundle.manifest, Precision.FP32) == off != on
