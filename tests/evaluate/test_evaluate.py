import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.bundles import FIXTURES
from tests.support.commands import run
from tests.support.labelled import found, write_lines

VELA = FIXTURES / "format-1"
NOUL = {"urgent": {"type": "noul", "instructions": "?"}}


def test_the_metrics_are_those_of_the_responses(capfd, answered, labelled):
    questions = found(capfd, "eval", VELA, labelled)["questions"]
    rows = [(line["expected"], response, response["answers"]) for line, response in answered]
    right = {
        "team": [e["team"] == a["team"]["choice"] for e, _, a in rows],
        "urgent": [e["urgent"] == (a["urgent"]["noul"] > 0.5) for e, _, a in rows],
        "level": [e["level"] == round(a["level"]["score"]) for e, _, a in rows],
        "tags": [e["tags"] == r["sets"]["tags"]["selected"] for e, r, _ in rows],
    }
    assert {name: questions[name]["accuracy"] for name in right} == {n: np.mean(v) for n, v in right.items()}
    losses = [-np.log(a["team"]["probabilities"][e["team"]]) for e, _, a in rows]
    assert questions["team"]["log_loss"] == pytest.approx(np.mean(losses), abs=1e-5)

    wanted, given = (
        {(n, s["start"], s["end"], s["label"]) for n, spans in enumerate(side) for s in spans}
        for side in ([e["pii"] for e, _, _ in rows], [r["spans"]["pii"] for _, r, _ in rows])
    )
    assert 0 < questions["pii"]["f1"] == 2 * len(wanted & given) / (len(wanted) + len(given))
    assert questions["pii"]["labels"]["PERSON"]["expected"] == sum(span[3] == "PERSON" for span in wanted)
    low, high = questions["pii"]["intervals"]["f1"]
    assert low < questions["pii"]["f1"] < high


def test_a_table_scores_as_its_requests_do(capfd, answered, tmp_path):
    lines = [line for line, _ in answered[:6]]
    (tmp_path / "q.json").write_text(json.dumps(lines[0]["questions"]))
    with (tmp_path / "t.csv").open("w", encoding="utf-16", newline="") as file:
        table = csv.writer(file, delimiter="\t")
        table.writerow(["Text", "Team", "urgent", "level", "tags", "gold"])
        for line in lines:
            team, urgent, level, tags, pii = line["expected"].values()
            table.writerow(
                [
                    line["state"],
                    team.upper(),
                    str(urgent).upper(),
                    level,
                    ";".join(tags) or "[]",
                    json.dumps(pii),
                ]
            )
    scores = [
        found(capfd, "eval", VELA, write_lines(tmp_path / "l.jsonl", lines)),
        found(
            capfd, "eval", VELA, tmp_path / "t.csv", "--questions", tmp_path / "q.json", "--label", "pii=gold"
        ),
    ]
    for question in (question for each in scores for question in each["questions"].values()):
        del question["mistakes"]  # whose lines differ
    assert scores[0]["questions"] == scores[1]["questions"]


@pytest.mark.parametrize(
    ("options", "refused", "truncated"), [(("--overflow", "truncate"), 2, 1), ((), 3, 0)]
)
def test_refused_and_truncated_rows_are_counted(capfd, tmp_path, options, refused, truncated):
    states = "fine", " ", "far too long " * 900
    lines = [
        {"model": "another", "state": s, "questions": NOUL, "expected": {"urgent": True}} for s in states
    ]
    path = write_lines(tmp_path / "l.jsonl", [*lines, "{cut off", {"state": "no label", "questions": NOUL}])
    result = found(capfd, "eval", VELA, path, "--max", "refused=0", *options, status=1)
    assert [result[key] for key in ("rows", "unlabelled", "refused", "truncated")] == [
        5,
        1,
        refused,
        truncated,
    ]
    urgent = result["questions"]["urgent"]
    assert [urgent[key] for key in ("rows", "refused", "truncated")] == [3, refused - 1, truncated]
    assert urgent["accuracy"] <= (4 - refused) / 3
    assert result["run"]["refusals"][0]["line"] == 2


def test_a_limit_is_met_only_by_a_value_that_is_there(capfd, answered, tmp_path):
    lines = [line | {"expected": {"urgent": False, "team": "a"}} for line, _ in answered[:3]]
    verdicts = {
        "accuracy=0": [True, True],
        "team.a.recall=0": [True],
        "rows=3": [True],
        "urgent.rows=4": [False],
        "urgent.recall=0": [False],  # there are no positives
        "overlap_f1=0": [False],  # no span question has labels
        "team.z.f1=0": [False],
        "team.roc_auc=0": [False],
    }
    limits = [part for rule in verdicts for part in ("--min", rule)]
    result = found(capfd, "eval", VELA, write_lines(tmp_path / "l.jsonl", lines), *limits, status=1)
    assert [limit["passed"] for limit in result["limits"]] == [v for own in verdicts.values() for v in own]
    assert result["passed"] is False


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", (), "has no rows"),
        (json.dumps({"state": "x", "questions": NOUL}), (), "has no labels"),
        (None, ("--min", "acuracy=0.9"), "no metric 'acuracy'"),
        (None, ("--min", "teem.accuracy=0.9"), "no such question"),
        (None, ("--min", "accuracy=90"), "from 0 to 1"),
        (None, ("--max", "brier=nan"), "is written as"),
        (None, ("--min", "0.9"), "is written as"),
        (None, ("--label", "team=gold"), "without --questions"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(capfd, labelled, tmp_path, content, options, cause):
    path = labelled if content is None else write_lines(tmp_path / "l.jsonl", [content])
    result = run(capfd, "eval", tmp_path / "no bundle", path, *options)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


@pytest.mark.slow
def test_the_commands_read_a_pipe_and_import_no_tool_of_the_compiler(labelled, tmp_path):
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "polygraphy", "triton", "ml_dtypes"]))
        import s1rt.evaluate.calibrate, s1rt.evaluate.evaluate
        import s1rt.engines.reports.calibration, s1rt.engines.reports.scores
        from s1rt.cli import main
        try:
            main()
        finally:
            assert "torch" not in sys.modules
    """
    command = [
        sys.executable,
        "-c",
        script,
        "compare",
        VELA,
        VELA,
        "-",
        "--backend",
        "cpu",
        "--report",
        tmp_path,
    ]
    result = subprocess.run(
        command, input=labelled.read_text().split("\n")[0], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("0 of 5 decisions changed (0.00%), in 0 of 1 row of stdin; 0 refused.\n")


def test_a_line_that_is_no_request_still_misses_its_label(capfd, tmp_path):
    line = {"state": "x", "questions": {"q": {"type": "noul", "instructions": "?"}}, "expected": {"q": True}}
    path = write_lines(tmp_path / "l.jsonl", [line | {"state": "\ud800"}, line])
    scores = found(capfd, "eval", VELA, path, status=1)["questions"]["q"]
    assert (scores["refused"], scores["labels"]["yes"]["expected"]) == (1, 2)


def test_the_questions_may_come_through_a_pipe(capfd, tmp_path):
    (tmp_path / "t.csv").write_text("text,label\nHelp me now!,yes\nNo hurry at all.,no\n")
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "w") as pipe:
        json.dump(NOUL, pipe)
        pipe.close()
        result = found(capfd, "eval", VELA, tmp_path / "t.csv", "--questions", f"/dev/fd/{reader}")
    assert result["questions"]["urgent"]["rows"] == 2
