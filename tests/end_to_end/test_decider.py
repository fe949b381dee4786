"""Decider from its checkpoint to its answers, against the publisher's package, and through every command."""

import asyncio
import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import typesafe_sdk as sdk

import s1rt
from benchmarks import against_decider
from s1rt.engines.build.build import build
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.loading import open_planner
from tests.support import bundles, commands
from tests.support.checkpoints import copy_of
from tests.support.decider_cases import (
    DECIDER,
    LAYOUTS,
    assert_as_recorded,
    random_cases,
    record,
    recorded_cases,
)
from tests.support.labelled import found, write_lines
from tests.support.servers import serving, url_of
from tests.support.stand_in import stand_in_device
from tests.support.tampering import edited_json

pytestmark = pytest.mark.slow
needs_package = pytest.mark.skipif(
    not find_spec("decider"), reason="needs `pip install --no-deps decider-ai`"
)

STATE = "My card was charged twice."
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"billing": None, "login": "passwords"}},
    "refund": {"type": "noul", "instructions": "Is money owed?"},
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "medium", "high"]},
}
PLAIN = [{"question": "Who?", "options": ["billing", "login"]}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The plain model has engines, and the other has INT8 graphs."""
    folder = tmp_path_factory.mktemp("decider")
    bundles.compiled(DECIDER / "plain", folder / "plain")
    bundles.exported(DECIDER / "chat", folder / "chat", precision="int8")
    return {layout: folder / layout for layout in LAYOUTS}


@pytest.fixture(scope="module")
def models(folders):
    with s1rt.load(folders["plain"], "cpu") as plain, s1rt.load(folders["chat"], "cpu") as chat:
        yield {"plain": plain, "chat": chat}


@pytest.fixture
def model(models):
    return models["plain"]


@pytest.fixture(scope="module")
def client(models):
    with serving(s1rt.create_app(models["plain"], api_key="secret")) as client:
        client.headers["authorization"] = "Bearer secret"
        yield client


def reader_of(case, folders, models, layout):
    """Only a case whose text spells a control token or a marker needs the legacy rules."""
    if not re.search(r"<\||think>|nAnswer: \(|nOptions:", json.dumps(case["arguments"])):
        return models[layout]
    return s1rt.DeciderModel(open_planner(Bundle.open(folders[layout]), True), models[layout].scheduler)


def probabilities(response):
    answers = response["answers"]
    return [
        answers["refund"]["noul"],
        *(p for q in ("team", "urgency") for p in answers[q]["probabilities"].values()),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tokens_and_answers_are_those_that_were_recorded(folders, models, layout):
    cases = recorded_cases(layout)
    assert len(cases) == 40
    for case in cases:
        assert_as_recorded(reader_of(case, folders, models, layout), layout, case)


@needs_package
@pytest.mark.parametrize(("layout", "seed"), [("plain", 10), ("chat", 11)])
def test_other_requests_get_the_tokens_and_answers_of_the_package(folders, models, layout, seed):
    for case in random_cases(seed, 8):
        assert_as_recorded(reader_of(case, folders, models, layout), layout, record(layout, case))


def test_the_state_is_computed_once(model):
    before = model.counters.tokens
    response = model.system_one("0" * 500, QUESTIONS)
    assert model.counters.tokens - before == response["usage"]["input_tokens"] < 2 * 500


def test_every_form_of_decide_gives_the_same_answers(model):
    (alone,) = model.decide(STATE, PLAIN)
    requests = [("Hello.", PLAIN * 2), ("Nothing to ask.", []), (STATE, PLAIN)]
    for batch in (model.decide_batch(requests), asyncio.run(model.decide_batch_async(requests))):
        assert [len(answers) for answers in batch] == [2, 0, 1]
        assert batch[2][0]["probs"] == pytest.approx(alone["probs"], abs=1e-5)
    assert asyncio.run(model.decide_async(STATE, PLAIN)) == [alone]
    assert model.decide(STATE, []) == []


def test_a_call_may_replace_the_options_that_concern_it(model):
    together = asyncio.run(model.system_one_async(STATE, QUESTIONS, independent=False))
    assert together == model.system_one_request(
        {"state": STATE, "questions": QUESTIONS, "independent": False}
    )
    assert together != model.system_one(STATE, QUESTIONS)
    with pytest.raises(TypeError, match="layout"):
        model.system_one(STATE, QUESTIONS, layout="schema_first")


def test_criteria_may_have_the_keys_that_python_suggests(model):
    def answers(yes, low, high):
        noul, score = {"criteria": {yes: "owed"}}, {"criteria": {high: "now", low: "later"}}
        return model.system_one(STATE, {"a": QUESTIONS["refund"] | noul, "b": QUESTIONS["urgency"] | score})

    assert answers(True, 2, 10) == answers("true", "2", "10")


def test_the_server_gives_the_librarys_answer_whichever_model_is_named(model, client):
    for named in ({}, {"model": "decider-2b"}):
        reply = client.post("/v1/systemone", json={"state": STATE, "questions": QUESTIONS, **named})
        assert reply.json() == model.system_one(STATE, QUESTIONS)
    refused = client.post("/v1/systemone", json={"state": STATE})
    assert (refused.status_code, refused.json()["detail"][0]["loc"]) == (422, ["body", "questions"])
    repeated = client.post("/v1/systemone", content='{"state": "a", "state": "b", "questions": {}}')
    assert repeated.status_code == 422 and "given twice" in repeated.text
    assert "level_fit" in client.get("/openapi.json").text


def test_the_sdk_works(model, client):
    questions = QUESTIONS | {"refund": sdk.Noul(instructions="Is money owed?")}
    expected = model.system_one(STATE, questions)["answers"]
    with sdk.TypeSafeClient(api_key="secret", base_url=url_of(client)) as remote:
        answers = remote.system_one(state=STATE, questions=questions).answers
        assert [card.name for card in remote.models.list().models] == ["decider-tiny-plain"]
    parsed = answers["team"].probabilities, answers["refund"].noul, answers["urgency"].score
    assert parsed == (
        expected["team"]["probabilities"],
        expected["refund"]["noul"],
        expected["urgency"]["score"],
    )


def test_jevcompat_finds_it_conformant(client, tmp_path):
    command = [Path(sys.executable).with_name("jevcompat"), "test", url_of(client), "--key", "secret"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_batch_answers_each_row_of_a_table(folders, model, tmp_path, capfd):
    (tmp_path / "rows.csv").write_text(f"id,text\n1,{STATE}\n2,[1]\n")
    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    arguments = (
        tmp_path / "rows.csv",
        "--questions",
        tmp_path / "questions.json",
        "-o",
        tmp_path / "out.jsonl",
    )
    outcome = commands.run(capfd, "batch", folders["plain"], *arguments, "--backend", "cpu")
    assert outcome.status == 0, outcome.err
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    for line, state in zip(lines, (STATE, "[1]"), strict=True):
        expected = probabilities(model.system_one(state, QUESTIONS))
        assert probabilities(line.get("response", line)) == pytest.approx(expected, abs=2e-4)


@pytest.fixture(scope="module")
def labelled(models, tmp_path_factory):
    """A file whose labels are the plain model's own answers in three rows of four."""
    lines = []
    for number in range(48):
        state, wrong = f"{number * 7919} {STATE[number % 20 :]}", number % 4 == 0
        team, refund, urgency = models["plain"].system_one(state, QUESTIONS)["answers"].values()
        level = int(max(urgency["probabilities"], key=urgency["probabilities"].get))
        expected = {
            "team": ("login", "billing")[(team["choice"] == "billing") != wrong],
            "refund": (refund["noul"] > 0.5) != wrong,
            "urgency": (level + wrong) % 3,
        }
        lines.append({"state": state, "questions": QUESTIONS, "expected": expected})
    return write_lines(tmp_path_factory.mktemp("labelled") / "rows.jsonl", lines)


def test_eval_scores_each_kind_of_question(folders, labelled, capfd):
    scores = found(capfd, "eval", folders["plain"], labelled)["questions"]
    assert {name: each["accuracy"] for name, each in scores.items()} == dict.fromkeys(QUESTIONS, 0.75)


def test_compare_shows_what_int8_moves(folders, labelled, capfd):
    result = found(capfd, "compare", folders["chat"], folders["chat"], labelled, "--new-precision", "int8")
    assert result["decisions"] == 48 * len(QUESTIONS)
    assert all(0 < each["movement"]["largest"] < 0.1 for each in result["questions"].values())


def test_a_calibrated_bundle_answers_at_the_fitted_temperatures(folders, model, labelled, tmp_path, capfd):
    fits = found(capfd, "calibrate", folders["plain"], labelled, "-o", tmp_path / "out")["temperatures"]
    fitted = {kind: fit["new"] for kind, fit in fits.items() if fit["status"] == "fitted"}
    assert fits.keys() == {"choice", "noul", "score"} and fitted
    expected = s1rt.DeciderModel(model.planner.with_options(temperature_by_type=fitted), model.scheduler)
    with s1rt.load(tmp_path / "out", "cpu") as calibrated:
        answers = [each.system_one(STATE, QUESTIONS) for each in (calibrated, expected, model)]
    assert answers[0] == answers[1] != answers[2] and expected.digest != model.digest


def test_verification_passes_in_fp32_and_int8(folders):
    verification = verify(folders["chat"], VerifyOptions("cpu"))
    assert verification.passed and {"cpu", "int8"} <= {check.target for check in verification.checks}


def test_nouls_at_the_published_temperature_are_announced_and_checked_on_their_logits(tmp_path, s1rt_log):
    checkpoint = copy_of(DECIDER / "plain", tmp_path / "checkpoint")
    with edited_json(checkpoint / "decider_config.json") as settings:
        settings["temperature_by_type"] = {"noul": 0.05}
    verification = verify(bundles.exported(checkpoint, tmp_path / "bundle").folder, VerifyOptions("cpu"))
    assert (
        "noul questions at a temperature of 0.05" in s1rt_log.text and "choice questions" not in s1rt_log.text
    )
    checks = {check.place: check for check in verification.checks if check.target == "bf16"}
    assert verification.passed and "noul questions" not in checks
    assert 0.01 < checks["noul questions' logits"].worst.share < 1


@needs_package
def test_the_benchmark_gives_all_three_the_same_request(folders, monkeypatch, capsys):
    request = DECIDER.parents[1] / "benchmarks/workloads/decider/one.json"
    monkeypatch.setattr(sys, "argv", ["", *map(str, (DECIDER / "chat", folders["chat"], request))])
    against_decider.main()
    package, fp32, int8 = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-3:])
    assert package == 0 and fp32 <= 1e-4 < int8 < 0.1


@pytest.mark.parametrize("engines", ["split", "staged"])
def test_both_kinds_of_engine_answer_on_the_stand_in_device(folders, model, tmp_path, engines):
    bundle = Bundle.open(folders["plain"])
    if engines == "staged":
        bundle = build(
            Bundle.open(copy_of(bundle.folder, tmp_path / "staged")), engines="staged", max_tokens=512
        )
    assert bundle.manifest.build.kind == engines
    with stand_in_device(bundle), s1rt.load(bundle.folder, "tensorrt") as on_device:
        for independent in (True, False):
            ours, expected = (
                m.system_one(STATE, QUESTIONS, independent=independent) for m in (on_device, model)
            )
            assert probabilities(ours) == pytest.approx(probabilities(expected), abs=2e-4)
