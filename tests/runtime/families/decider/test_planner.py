"""What the recorded cases cannot show: refusals, limits, and what s1rt adds to the package."""

import numpy as np
import pytest

from s1rt.export.families.open import open_checkpoint, write_model_files
from s1rt.runtime.api.types import as_text
from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.families.contract import FittedSettings
from s1rt.runtime.families.decider import planner as planner_module
from s1rt.runtime.families.decider.config import DeciderOptions as Options
from s1rt.runtime.families.decider.request import read_plain
from s1rt.runtime.families.registry import DECIDER as FAMILY
from tests.support.checkpoints import copy_of, edited_json
from tests.support.decider_cases import DECIDER

NOUL = {"type": "noul", "instructions": "Late?"}
SCORE = {"type": "score", "instructions": "How late?", "criteria": ["a day", "a week", "a year"]}
CHOICE = {"instructions": "Who?", "criteria": ["post", "shop", "bank"]}


@pytest.fixture(scope="module")
def planner():
    return open_checkpoint(DECIDER / "plain").planner


def body(state="The parcel is late.", **questions):
    return {"state": state, "questions": questions or {"q": NOUL}}


def logits_for(plan):
    return [
        np.arange(block.readout.options, dtype=np.float32) for tree in plan.trees for block in tree.blocks
    ]


def refusal(planner, request):
    with pytest.raises(RequestError) as raised:
        planner.plan(request)
    return raised.value.status, ".".join(map(str, raised.value.detail[0]["loc"][1:]))


@pytest.mark.parametrize(
    ("request_", "place"),
    [
        ([], ""),
        ({"questions": {"q": NOUL}}, "state"),
        (body(float("nan")), "state"),
        (body("\ud800"), "state"),
        (body() | {"questions": {}}, "questions"),
        (body() | {"model": False}, "model"),
        (body() | {"independent": "perhaps"}, "independent"),
        (body() | {"assets": {"photo": {}}}, "assets"),
        (body(q={"preset": "pii"}), "questions.q.preset"),
        (body(q="Late?"), "questions.q"),
        (body(q=NOUL | {"type": "span"}), "questions.q.type"),
        (body(q=NOUL | {"type": ["noul"]}), "questions.q.type"),
        (body(q=NOUL | {"criteria": ["yes"]}), "questions.q.criteria"),
        (body(q=SCORE | {"overflow": "window"}), "questions.q.overflow"),
        (body(q={"type": "noul", "criteria": {"true": ""}}), "questions.q.instructions"),
        (body(q=CHOICE | {"instructions": ""}), "questions.q.instructions"),
        (body(q=CHOICE | {"criteria": ["same", "same"]}), "questions.q.criteria"),
        (body(q=CHOICE | {"criteria": list(range(256))}), "questions.q.criteria"),
        (body(q=SCORE | {"criteria": list(range(11))}), "questions.q.criteria"),
        (body(q=SCORE | {"criteria": {"low": "a", "high": "b"}}), "questions.q.criteria"),
    ],
)
def test_a_bad_request_is_refused_with_its_place(planner, request_, place):
    assert refusal(planner, request_) == (422, place)


@pytest.mark.parametrize(
    "arguments",
    [
        (1, []),
        ("", {}),
        ("", [{"question": "?", "options": "ab"}]),
        ("", [{"question": "?", "options": ["a"]}]),
    ],
)
def test_bad_arguments_of_decide_are_refused(arguments):
    with pytest.raises(RequestError):
        read_plain(*arguments, Options())


def test_a_request_that_is_too_large_is_refused(planner, monkeypatch):
    assert refusal(planner, body(**{str(n): SCORE for n in range(342)})) == (413, "questions")
    assert refusal(planner, body([0] * (2**18 + 1))) == (413, "state")
    assert refusal(planner, body(q=NOUL | {"instructions": "a " * 40_000})) == (413, "questions.q")
    assert refusal(planner, body(q=SCORE | {"instructions": "a" * 6_000_000})) == (413, "questions")
    assert refusal(planner, body(**{"q" * 2**21: NOUL})) == (413, "questions")
    monkeypatch.setattr(planner_module, "MAX_TOKENS", 300)
    planner.plan(body("0" * 100, a=NOUL, b=NOUL, c=NOUL))  # the state counts once
    assert refusal(planner, body("0" * 100, **dict.fromkeys("abcdefghij", NOUL))) == (413, "questions")


def test_a_cut_is_reported_or_refused(planner):
    planner = planner.with_options(overflow="truncate")
    context = len(planner.encoder.context(""))
    whole, cut = (body("0" * (32_768 - context + extra)) for extra in (0, 5))
    plans = [planner.plan(request) for request in (whole, cut)]
    assert [plan.respond(logits_for(plan)).get("x_truncated") for plan in plans] == [None, {"state": 5}]
    assert [plan.truncated for plan in plans] == [False, True]
    assert np.array_equal(*(plan.trees[0].prefix for plan in plans))
    assert refusal(planner.with_options(overflow="error"), cut) == (413, "state")

    strict = {"questions": {"q": NOUL | {"require_full_input": True}}}
    assert refusal(planner, cut | strict) == (413, "state")
    plan = planner.plan(whole | strict)
    assert plan.respond(logits_for(plan))["answers"]["q"]["input_coverage"] == "complete"


def test_a_state_that_is_marked_as_text_is_read_without_its_mark(planner):
    marked, plain = (planner.plan(body(state)).trees[0].prefix for state in (as_text("[1]"), "[1]"))
    assert np.array_equal(marked, plain)


@pytest.mark.parametrize("mode", ["fast", "standard", "audit"])
def test_every_sample_can_be_planned_whole(planner, mode):
    plans = {name: planner.plan(request) for name, request in FAMILY.samples(mode, planner).items()}
    assert next(iter(plans)) == "choice" and not any(plan.truncated for plan in plans.values())
    edges = [len(plan.trees[0].prefix) % 64 for name, plan in plans.items() if name.startswith("chunk-edge")]
    assert edges == ([63, 0, 1] if mode == "audit" else [])


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature_by_type": {"bool": 1}}, {"overflow": "cut"}, {"max_state_tokens": 0}],
)
def test_a_bad_option_is_named(planner, options):
    with pytest.raises(S1rtError, match=next(iter(options))):
        planner.with_options(**options)


@pytest.mark.parametrize("curve", [None, {"a": 1, "b": 0.5}])
def test_a_fitted_temperature_changes_only_the_questions_that_named_it(tmp_path, curve):
    with edited_json(copy_of(DECIDER / "plain", tmp_path / "checkpoint") / "decider_config.json") as settings:
        settings["temperature_by_options"] = curve
    write_model_files(open_checkpoint(tmp_path / "checkpoint").model, tmp_path / "model")

    def scalings(**options):
        plan = FAMILY.open_planner(tmp_path / "model", ["letters"], **options).plan(
            body(a=SCORE, b=NOUL, c=CHOICE)
        )
        return [decision.scaling for decision in plan.decisions(logits_for(plan))]

    score, *others = scalings()
    FAMILY.write_settings(tmp_path / "model", FittedSettings({score.setting: 9.0}))
    assert [each.temperature for each in scalings()] == [9.0, *(each.temperature for each in others)]
    assert scalings(temperature=2) == [None] * 3


def test_the_published_servers_variables_give_the_defaults_of_options(monkeypatch, tmp_path):
    write_model_files(open_checkpoint(DECIDER / "plain").model, tmp_path)

    def options(**given):
        return FAMILY.open_planner(tmp_path, ["letters"], **given).options

    monkeypatch.setenv("DECIDER_TEMPERATURE", "2.5")
    monkeypatch.setenv("DECIDER_MAX_STATE_TOKENS", "100")
    assert options() == Options(temperature=2.5, max_state_tokens=100)
    assert options(temperature=1) == Options(temperature=1, max_state_tokens=100)
    assert options(**FAMILY.frozen_options) == Options(rounded=False)
    for value in ("many", "4"):
        monkeypatch.setenv("DECIDER_MAX_STATE_TOKENS", value)
        with pytest.raises(S1rtError, match="DECIDER_MAX_STATE_TOKENS"):
            options()


def test_a_noul_in_windows_reads_every_token_and_gives_the_highest_yes(planner):
    state = " ".join(map(str, range(100)))
    windowed = NOUL | {"overflow": "window", "x_window_tokens": 64}
    plan = planner.with_options(rounded=False).plan(body(state, all=windowed, team=CHOICE))
    *parts, whole = plan.trees
    texts = [planner.encoder._text.tokenizer.decode(tree.prefix.tolist()) for tree in parts]
    assert all(text.startswith("Context:\n") and text.endswith("Answer: (") for text in texts)
    assert set(state.split()) <= {word for text in texts for word in text.split()}
    assert np.array_equal(whole.prefix, planner.plan(body(state, team=CHOICE)).trees[0].prefix)

    logits = [np.array([0, 3 if n == 2 else -1], np.float32) for n in range(len(parts))]
    response = plan.respond([*logits, np.zeros(3, np.float32)])
    alone = planner.with_options(rounded=False).plan(body()).respond(logits[2:3])
    assert response["answers"]["all"] == pytest.approx(alone["answers"]["q"])
    assert response["x_windows"] == {"all": len(parts)} and "x_truncated" not in response


def test_a_state_that_fits_one_window_has_the_plain_prompt(planner):
    plain, windowed = (planner.plan(body(q=NOUL | more)) for more in ({}, {"overflow": "window"}))
    assert np.array_equal(plain.trees[0].prefix, windowed.trees[0].prefix)


def test_serving_refuses_the_variables_that_would_change_the_prompt(planner, monkeypatch):
    monkeypatch.setenv("DECIDER_LAYOUT", "plain")
    assert FAMILY.make_api(planner, "served").plan(body()).model == "served"
    for variable, value in (("DECIDER_SCHEMA_CACHE", "1"), ("DECIDER_LAYOUT", "chat")):
        monkeypatch.setenv(variable, value)
        with pytest.raises(S1rtError, match=variable):
            FAMILY.make_api(planner, None)
