import json

import pytest

from s1rt.runtime.errors import CheckpointError, RequestError
from s1rt.runtime.vela.planner import VelaPlanner
from tests.support.vela_cases import load_case, planner_for, read, recorded_logits, write_model_files

GRAPHS = ["candidate", "span_router", "span_broad"]


@pytest.fixture
def folder(tmp_path):
    write_model_files(tmp_path, {})
    return tmp_path


def opened_with(folder, name, changes, **options):
    (folder / name).write_text(json.dumps(read(folder / name) | changes))
    return VelaPlanner.open(folder, GRAPHS, **options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"thresholds": None}, "missing required field `thresholds`"),
        ({"thresholds": {"set:*": 0.3}}, "lacks `span:\\*`"),
        ({"thresholds": {"set:*": 0.3, "span:*": 2}}, "`span:\\*` must be from 0 to 1"),
        ({"temperature": {"set": 0}}, "`set` must be above 0.*temperature"),
        ({"temperature": {"span": "hot"}}, "temperature.span"),
        ({"broad_head": {"threshold": 0.5}}, "missing required field `temperature`.*broad_head"),
        ({"noul_calibration": {"T": -1, "b": 0}}, "`T` must be above 0"),
        ({"pii_length_rule": {"anchors": [{"n_tokens": 9, "threshold": 0.1}] * 2}}, "rising"),
        ({"pii_length_rule": {"anchors": [{"n_tokens": 9, "threshold": 0}]}}, "above 0"),
        ({"pii_length_rule": None, "pii_buckets": []}, "needs `pii_length_rule` or `pii_buckets`"),
    ],
)
def test_a_bad_calibration_is_refused_by_file_and_key(folder, changes, cause):
    with pytest.raises(CheckpointError, match=f"calibration.json is not valid: .*{cause}"):
        opened_with(folder, "calibration.json", changes)


def test_a_window_of_no_tokens_is_refused(folder):
    with pytest.raises(CheckpointError, match="max_length"):
        opened_with(folder, "config.json", {"max_length": 0})


@pytest.mark.parametrize("name", ["config.json", "calibration.json", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    with pytest.raises(CheckpointError, match=name):
        VelaPlanner.open(folder, GRAPHS)
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=name):
        VelaPlanner.open(folder, GRAPHS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_answers(folder, encoding):
    for path in folder.iterdir():
        path.write_text(path.read_text(encoding="utf-8") + "\n\n", encoding, newline="\r\n")
    case = load_case("all_kinds")
    saved, clean = VelaPlanner.open(folder, GRAPHS).plan(case.request), planner_for().plan(case.request)
    assert saved.respond(recorded_logits(case, saved)) == clean.respond(recorded_logits(case, clean))


def test_the_tokenizers_own_truncation_is_ignored(folder):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    planner = opened_with(folder, "tokenizer.json", {"truncation": truncation})
    assert len(planner.prompt.encode("1234567890")) == 10


def test_an_empty_calibration_block_turns_the_broad_head_off(folder):
    assert planner_for().routing.has_broad_head
    assert not opened_with(folder, "calibration.json", {"broad_head": {}}).routing.has_broad_head


def test_a_question_whose_threshold_is_not_calibrated_must_give_one(folder):
    planner = opened_with(folder, "calibration.json", {"thresholds": {"set:*": 0.3, "span:*": 0.5}})
    question = {"type": "span", "criteria": {"insult": None}}
    body = {"model": "m", "state": "Hello.", "questions": {"toxic": question}}
    with pytest.raises(RequestError, match="no threshold for span:toxic"):
        planner.plan(body)
    question["threshold"] = 0.2
    assert planner.plan(body).trees


@pytest.mark.parametrize(
    ("argument", "variable", "default", "on"),
    [
        (None, "", False, False),
        (None, "", True, True),
        (None, " YES ", False, True),
        (None, "0", True, False),
        (False, "1", True, False),
        (True, "0", False, True),
    ],
)
def test_noul_calibration_follows_the_argument_then_the_variable_then_the_file(
    folder, monkeypatch, argument, variable, default, on
):
    monkeypatch.setenv("VELA2_NOUL_CALIBRATION", variable)
    block = {"noul_calibration": {"T": 2, "b": 0, "default": default}}
    planner = opened_with(folder, "calibration.json", block, noul_calibration=argument)
    assert (planner.noul_calibration is not None) == on
