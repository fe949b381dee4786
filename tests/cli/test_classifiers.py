"""Tiny classifiers through each command, and as guards."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import typesafe_sdk as sdk

import s1rt
from benchmarks import against_encoders
from tests.support import commands
from tests.support.labelled import found, write_lines
from tests.support.servers import serving, url_of

pytestmark = pytest.mark.slow

TEXT = "I am Nora Lind, and my card was charged twice."
LABELS = {"labels": {"preset": "labels"}}
TEXTS = [f"{number * 7919} {TEXT[number % 20 :]}" for number in range(60)]


@pytest.fixture(scope="module")
def folders(tiny_encoder):
    names = {"classifier": "distilbert", "tagger": "bert-tagger", "nli": "deberta-v3"}
    return {role: tiny_encoder(name)[1].folder for role, name in names.items()}


@pytest.fixture(scope="module")
def models(folders):
    loaded = {role: s1rt.load(folder, "cpu") for role, folder in folders.items()}
    yield loaded
    for model in loaded.values():
        model.close()


def printed(capfd, *arguments):
    outcome = commands.run(capfd, *arguments)
    assert outcome.status == 0, outcome.err
    return outcome.out


def test_redact_replaces_a_taggers_spans_in_a_text_of_any_length(models):
    text = f"{TEXT}\n" * 40
    result = models["tagger"].redact(text, placeholder=lambda span: "_" * len(span["text"]))
    spans = models["tagger"].system_one(text, LABELS)["spans"]["labels"]
    covered = {at for span in spans for at in range(span["start"], span["end"])}
    assert max(covered) > len(text) - len(TEXT)
    assert (
        all(result.text[at] == "_" or text[at].isspace() for at in covered) and result.text.count("\n") == 40
    )
    assert all(mine in ("_", theirs) for mine, theirs in zip(result.text, text, strict=True))
    assert {span["label"] for span in models["tagger"].redact(text, 0.01, ["LOC"]).spans} == {"LOC"}


def test_screen_gives_the_highest_window(models):
    short = models["classifier"].system_one(TEXT, {"q": {"preset": "INJECTION"}})["answers"]["q"]["noul"]
    assert models["classifier"].screen(TEXT, "INJECTION") == short
    assert 0 < models["classifier"].screen(TEXT * 40, "INJECTION") < 1
    assert 0 < models["nli"].screen(TEXT * 40, "Money is owed.") < 1


def test_a_model_refuses_the_job_of_another_kind(models):
    with pytest.raises(s1rt.RequestError, match="use an entity tagger"):
        models["classifier"].redact(TEXT)
    with pytest.raises(s1rt.RequestError, match="use a text classifier"):
        models["tagger"].screen(TEXT, "PER")


def test_ask(folders, models, capfd):
    def ask(role, *arguments):
        return printed(capfd, "ask", folders[role], "--text", TEXT, *arguments)

    choice = models["classifier"].system_one(TEXT, LABELS)["answers"]["labels"]["choice"]
    assert ask("classifier").startswith(f"labels: {choice}\n")
    assert ask("tagger", "--redact") == models["tagger"].redact(TEXT).text + "\n"
    assert ask("nli", "--choice", "billing,shipping").split()[0] in ("billing", "shipping")
    assert "windows" in ask("classifier", "--preset", "INJECTION", "--window", 16)
    refused = commands.run(capfd, "ask", folders["classifier"], "--text", TEXT, "--question", "Is it rude?")
    assert refused.status == 2 and "fixed labels" in refused.err


def test_the_server_answers_as_the_library_and_conforms(models, tmp_path):
    questions = {"refund": sdk.Noul(instructions="Money is owed.")}
    with serving(s1rt.create_app(models["nli"], api_key="secret")) as client:
        with sdk.TypeSafeClient(api_key="secret", base_url=url_of(client)) as remote:
            noul = remote.system_one(state=TEXT, questions=questions).answers["refund"].noul
        command = [Path(sys.executable).with_name("jevcompat"), "test", url_of(client), "--key", "secret"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert noul == models["nli"].system_one(TEXT, questions)["answers"]["refund"]["noul"]
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_server_refuses_a_long_text_and_describes_itself(models):
    with serving(s1rt.create_app(models["classifier"])) as client:
        assert client.post("/v1/systemone", json={"state": TEXT * 40, "questions": LABELS}).status_code == 413
        assert "x_hypothesis" in client.get("/openapi.json").text


@pytest.mark.parametrize(("flags", "status"), [((), 1), (("--overflow", "truncate"), 0)])
def test_batch_cuts_a_long_row_only_if_told_to(folders, tmp_path, capfd, flags, status):
    (tmp_path / "rows.csv").write_text(f"id,text\n1,[1]\n2,{'card ' * 400}\n")
    arguments = tmp_path / "rows.csv", "--preset", "labels", "-o", tmp_path / "out.jsonl", *flags
    assert commands.run(capfd, "batch", folders["classifier"], *arguments).status == status
    short, long = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert "answers" in short
    assert long["x_truncated"] == {"labels": 102} if flags else long["error"]["status"] == 413


@pytest.fixture(params=["classifier", "tagger", "nli"])
def labelled(request, folders, models, tmp_path):
    """A bundle, and a file whose labels are its own answers in three rows of four."""
    choice = {"labels": {"type": "choice", "criteria": ["billing", "shipping"]}}
    questions, lines = choice if request.param == "nli" else LABELS, []
    for number, text in enumerate(TEXTS):
        response = models[request.param].system_one(text, questions)
        if request.param == "tagger":
            label = response["spans"]["labels"] if number % 4 else []
        else:
            probabilities = response["answers"]["labels"]["probabilities"]
            label = (max if number % 4 else min)(probabilities, key=probabilities.get)
        lines.append({"state": text, "questions": questions, "expected": {"labels": label}})
    return folders[request.param], write_lines(tmp_path / "rows.jsonl", lines)


def test_eval_compare_and_calibrate(labelled, tmp_path, capfd):
    bundle, rows = labelled
    assert found(capfd, "eval", bundle, rows)["questions"]["labels"]["accuracy"] == 0.75
    moved = found(capfd, "compare", bundle, bundle, rows, "--new-precision", "int8")["questions"]["labels"]
    assert 0 < moved["movement"]["largest"] < 0.2
    ((setting, fit),) = found(capfd, "calibrate", bundle, rows, "-o", tmp_path / "out")[
        "temperatures"
    ].items()
    with s1rt.load(tmp_path / "out", "cpu") as calibrated:
        assert calibrated.planner.config.temperatures == {setting: fit["new"]} and fit["new"] != 1
    assert "PASSED" in printed(capfd, "verify", tmp_path / "out", "--mode", "fast")


def test_slim_inspect_and_bench(folders, tmp_path, capfd):
    printed(capfd, "slim", folders["tagger"], "-o", tmp_path / "slim", "--precision", "int8")
    assert "classifier" in printed(capfd, "inspect", tmp_path / "slim")
    assert "int8" in printed(capfd, "bench", tmp_path / "slim", "--json", "--runs", 1, "--clients", 1)


def test_the_benchmark_gives_its_peers_the_same_model(tiny_encoder, tmp_path, capsys):
    checkpoint, bundle = tiny_encoder("bert-tagger")
    (tmp_path / "texts.conll").write_text("I\tO\nam\tO\nNora\tB-person\n\nthe\tO\ncard\tO\n")
    against_encoders.main([*map(str, (checkpoint, bundle.folder, tmp_path / "texts.conll")), "--runs", "1"])
    assert "5 decisions, these change: ORT 0," in capsys.readouterr().out


def test_ask_cuts_a_long_text_only_if_told_to(folders, capfd):
    arguments = "ask", folders["classifier"], "--text", TEXT * 40
    assert '"truncate" reads only its start' in commands.run(capfd, *arguments).err
    assert "tokens were not read" in commands.run(capfd, *arguments, "--overflow", "truncate").out
