import re

import pytest

import s1rt
from s1rt.evaluate import deciding
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution import scheduler
from s1rt.runtime.families.contract import FittedSettings
from s1rt.store.recalibration import write_recalibrated
from tests.support.bundles import FIXTURES
from tests.support.commands import run
from tests.support.labelled import found, write_lines

VELA = FIXTURES / "format-1"


@pytest.fixture
def few(answered, tmp_path):
    return write_lines(tmp_path / "few.jsonl", [line for line, _ in answered[:8]])


def test_a_bundle_does_not_differ_from_itself_in_any_digit(capfd, answered, tmp_path, monkeypatch):
    monkeypatch.setattr(deciding, "_GROUP", 4)
    path = write_lines(tmp_path / "l.jsonl", [*(line for line, _ in answered[:10]), "{cut off"])
    result = found(
        capfd, "compare", VELA, VELA, path, "--max-changed", 0, "--max-accuracy-loss", 0, "--max", "refused=1"
    )
    assert [result[key] for key in ("rows", "decisions", "changed", "refused_by_both")] == [11, 50, 0, 1]
    for question in result["questions"].values():
        assert (question["movement"]["largest"], question["labelled"]["verdict"]) == (0, "same")
    assert result["old"]["digest"] == result["new"]["digest"]


def test_the_changes_are_those_of_the_responses(capfd, answered, few, tmp_path):
    settings = FittedSettings({"choice": 4.0}, {"pii": 0.999, "set:tags": 0.0})
    new = write_recalibrated(Bundle.open(VELA), settings, tmp_path / "new").folder
    with s1rt.load(new, "cpu") as model:
        pairs = [(old, model.system_one(line["state"], line["questions"])) for line, old in answered[:8]]
    result = found(capfd, "compare", VELA, new, few, "--max-changed", 0.01, status=1)
    urgent, tags, pii = (result["questions"][name] for name in ("urgent", "tags", "pii"))
    moves = [abs(old["answers"]["urgent"]["noul"] - now["answers"]["urgent"]["noul"]) for old, now in pairs]
    assert (urgent["changed"], urgent["movement"]["largest"]) == (0, pytest.approx(max(moves), abs=1e-5))
    assert tags["changed"] == sum(old["sets"]["tags"]["selected"] != ["x", "y"] for old, _ in pairs)
    assert not any(now["spans"]["pii"] for _, now in pairs)
    assert sum(pii["spans_lost"].values()) == sum(len(old["spans"]["pii"]) for old, _ in pairs) > 0
    assert result["changed_fraction"] == (tags["changed"] + pii["changed"]) / 40
    assert pii["labelled"]["difference"]["recall"] == -pii["labelled"]["old"]["recall"] < 0


def test_a_row_that_one_side_refuses_has_changed(capfd, few):
    result = found(
        capfd, "compare", VELA, FIXTURES / "format-1-cua", few, "--max-accuracy-loss", 0.1, status=1
    )
    assert (result["changed_fraction"], result["new"]["refused"], result["old"]["refused"]) == (1, 8, 0)
    team = result["questions"]["team"]
    assert {each["new"] for each in team["transitions"]} == {"(refused)"}
    assert (team["movement"], team["labelled"]["new"]["accuracy"]) == (None, 0)


def test_a_gate_on_no_decision_at_all_fails(capfd, tmp_path):
    path = write_lines(tmp_path / "l.jsonl", [{"state": "x", "questions": {}}])
    assert found(capfd, "compare", VELA, VELA, path, "--max-changed", 1, status=1)["changed_fraction"] is None
    assert "has no labels" in run(capfd, "compare", VELA, VELA, path, "--max-accuracy-loss", 1).err


def test_a_row_that_the_backend_refuses_costs_no_other(capfd, answered, few, monkeypatch):
    def split(trees, capacity, whole=scheduler.split):
        if any(len(tree.prefix) > 200 for tree in trees):
            raise RequestError(413, "Too long for these engines.")
        return whole(trees, capacity)

    monkeypatch.setattr(scheduler, "split", split)
    line = answered[0][0] | {"expected": None}
    write_lines(few, [line, line | {"state": "word " * 220}, line])
    result = found(capfd, "compare", VELA, VELA, few, status=1)
    assert result["new"]["refusals"] == [{"line": 2, "message": "Too long for these engines."}]
    assert result["decisions"] == 10


def test_each_side_takes_its_own_precision(capfd, few):
    result = run(capfd, "compare", VELA, VELA, few, "--backend", "cpu", "--new-precision", "bf16")
    assert (result.status, result.out) == (2, "")
    assert "bf16" in result.err


def test_traffic_may_use_one_name_for_questions_of_several_kinds(capfd, answered, tmp_path):
    questions = answered[0][0]["questions"]
    lines = [{"state": "x", "questions": {"q": questions[name]}} for name in ("team", "pii")]
    result = found(capfd, "compare", VELA, VELA, write_lines(tmp_path / "l.jsonl", lines))
    assert (result["questions"]["q"]["kind"], result["decisions"]) == ("choice or span", 2)


def test_a_gate_on_labels_that_neither_side_answered_fails(capfd, tmp_path):
    line = {"state": " ", "questions": {"q": {"type": "noul", "instructions": "?"}}, "expected": {"q": True}}
    path = write_lines(tmp_path / "l.jsonl", [line, line | {"state": "x", "expected": None}])
    limit, _ = found(capfd, "compare", VELA, VELA, path, "--max-accuracy-loss", 1, status=1)["limits"]
    assert (limit["name"], limit["value"]) == ("q.accuracy_loss", None)


def test_lost_spans_count_where_no_row_was_wholly_right(capfd, answered, no_spans, tmp_path):
    lines = [
        {
            "state": line["state"],
            "questions": {"pii": line["questions"]["pii"]},
            "expected": {"pii": [*response["spans"]["pii"], {"start": 1, "end": 2, "label": "GPE"}]},
        }
        for line, response in answered
        if response["spans"]["pii"]
    ]
    path = write_lines(tmp_path / "l.jsonl", lines[:10])
    result = found(capfd, "compare", VELA, no_spans, path, "--max-accuracy-loss", 0.1, status=1)
    pair = result["questions"]["pii"]["labelled"]
    assert (pair["fixed"], pair["broken"], pair["verdict"]) == (0, 0, "worse")
    losses = {limit["name"]: limit["value"] for limit in result["limits"]}
    assert losses == {"pii.accuracy_loss": 0, "pii.f1_loss": pytest.approx(pair["old"]["f1"])}


def test_a_question_of_the_traffic_gives_a_ci_runner_no_command(capfd, tmp_path):
    questions = {name: {"type": "noul", "instructions": "?"} for name in ("::error::a", "b ##[error]c")}
    path = write_lines(tmp_path / "l.jsonl", [{"state": "x", "questions": questions}])
    out = run(capfd, "compare", VELA, VELA, path, "--backend", "cpu").out
    assert r"  \x3a:error::a" in out
    assert r"b \x23#[error]c" in out


@pytest.fixture
def no_spans(tmp_path):
    return write_recalibrated(Bundle.open(VELA), FittedSettings({}, {"pii": 0.999}), tmp_path / "new").folder


def test_a_limit_on_one_question_sees_what_the_pooled_one_misses(capfd, answered, few, no_spans):
    changed = sum(bool(response["spans"]["pii"]) for _, response in answered[:8])
    options = [f"--max-changed={limit}" for limit in ("0.1", "pii=0.1", "team=0")]
    limits = found(capfd, "compare", VELA, no_spans, few, *options, status=1)["limits"]
    assert [(each["name"], each["value"], each["passed"]) for each in limits] == [
        ("changed_fraction", changed / 40, True),
        ("pii.changed_fraction", changed / 8, False),
        ("team.changed_fraction", 0, True),
    ]


def test_a_limit_on_a_question_that_neither_side_answered_fails(capfd, tmp_path):
    line = {"state": " ", "questions": {"a.b=c": {"type": "noul", "instructions": "?"}}}
    path = write_lines(tmp_path / "l.jsonl", [line])
    limit, _ = found(capfd, "compare", VELA, VELA, path, "--max-changed", "a.b=c=1", status=1)["limits"]
    assert (limit["name"], limit["value"], limit["passed"]) == ("a.b=c.changed_fraction", None, False)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("taem=0.1", "'taem', which no row asks. The questions: 'team', 'urgent', 'level', 'tags', 'pii'."),
        ("team.a=0.1", "'team.a', which no row asks"),
        *((limit, "from 0 to 1") for limit in ("team", "team=", "=0.1", "team=2", "-0.1", "nan", "2%")),
    ],
)
def test_a_bad_limit_on_changes_stops_before_a_model_runs(capfd, few, limit, cause):
    result = run(capfd, "compare", VELA, VELA, few, f"--max-changed={limit}")
    assert (result.status, result.out) == (2, "")
    assert cause in result.err and "Rows" not in result.err


def test_an_old_question_that_no_row_asks_is_refused(capfd, few, tmp_path):
    (tmp_path / "old.json").write_text('{"taem": {"type": "noul", "instructions": "Is it?"}}')
    result = run(capfd, "compare", VELA, VELA, few, "--old-questions", tmp_path / "old.json")
    assert result.status == 2 and "--old-questions is set for 'taem'" in result.err


def test_the_log_says_which_model_is_running(capfd, few, no_spans):
    lines = run(capfd, "compare", VELA, no_spans, few, "--backend", "cpu").err.splitlines()
    assert [line for line in lines if "model:" in line or line.startswith("Rows")] == [
        f"New model: {no_spans}.",
        "Rows: 8.",
        f"Old model: {VELA}.",
        "Rows: 8.",
    ]


@pytest.mark.parametrize("way", ["lost", "gained"])
def test_a_changed_row_is_judged_by_its_label(capfd, answered, no_spans, tmp_path, way):
    line, spans = next((line, spans) for line, response in answered if (spans := response["spans"]["pii"]))
    labels = [spans, [], [{"start": 1, "end": 2, "label": "GPE"}], None]
    line = line | {"questions": {"pii": line["questions"]["pii"]}}
    path = write_lines(tmp_path / "l.jsonl", [line | {"expected": {"pii": label}} for label in labels])
    sides, broken, fixed = ((VELA, no_spans), 1, 2) if way == "lost" else ((no_spans, VELA), 2, 1)
    changes = found(capfd, "compare", *sides, path, "--report", tmp_path)["questions"]["pii"]["changes"]
    effects = [(each["line"], each["effect"]) for each in changes]
    assert effects == [(broken, "broken"), (fixed, "fixed"), (3, "still wrong"), (4, None)]
    assert [each["expected"] for each in changes[2:]] == ["1 span", None]
    marks = re.findall(r'"quote (\w+)"><b>(.*?)</b>', (tmp_path / "report.html").read_text())
    worse, better = ("worse", f"wrongly {way}"), ("better", f"rightly {way}")
    assert marks == [worse, better, better if way == "lost" else worse, (way, way)]
    summary = (tmp_path / "summary.md").read_text()
    assert f"Broken rows in pii: lines {broken}" in summary and line["state"] not in summary
