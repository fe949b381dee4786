"""Published weights, against transformers. A test skips if its model does not download.

`test_classifier.py` has the offline twins.
"""

import os
import re
import runpy
import shlex
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import s1rt
from benchmarks import public_data
from s1rt.engines.verify.verify import VerifyOptions, verify
from tests.support import bundles, commands
from tests.support.encoders import ENTITIES, SENTIMENT, TAGS, TOPICS, ZERO_SHOT, downloaded, with_head
from tests.support.labelled import found, write_lines
from tests.support.pipelines import assert_as_pipeline

pytestmark = pytest.mark.slow

TEXTS = [
    "I am Nora Lind from Oslo, and Visa charged my card twice.",
    "Zoë O'Neill (São Paulo)  wrote:\nwhat a fine film! 東京 🙂",
    "On Monday, Amir Haddad told reporters in Leeds that the line would reopen within a week. " * 12,
]


@pytest.fixture(scope="module")
def bundle_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")

    def bundle_of(repo):
        if not (folder / repo).exists():
            bundles.exported(downloaded(repo), folder / repo, precision="int8", mode="fast")
        return folder / repo

    return bundle_of


def public(name):
    path = Path(os.environ.get("S1RT_EXTRA_FIXTURES", "")) / "data" / name
    return path if path.exists() else pytest.skip(f"needs data/{name} in S1RT_EXTRA_FIXTURES")


@pytest.mark.parametrize("repo", [SENTIMENT, ENTITIES, ZERO_SHOT])
def test_a_trained_model_answers_as_its_pipeline(bundle_of, repo):
    with s1rt.load(bundle_of(repo), "cpu") as model:
        assert_as_pipeline(model, downloaded(repo), TEXTS)


def test_every_form_of_a_trained_model_verifies(bundle_of):
    verification = verify(bundle_of(SENTIMENT), VerifyOptions("cpu", "fast"))
    assert verification.passed and {"bf16", "int8"} <= {check.target for check in verification.checks}


@pytest.mark.parametrize(
    ("repo", "labels"), [("FacebookAI/roberta-base", TAGS), ("answerdotai/ModernBERT-base", TOPICS)], ids=str
)
def test_a_trained_backbone_with_a_new_head_answers_as_its_pipeline(tmp_path, repo, labels):
    checkpoint = with_head(repo, labels, tmp_path / "checkpoint")
    with s1rt.load(bundles.exported(checkpoint, tmp_path / "bundle", mode="fast").folder, "cpu") as model:
        assert_as_pipeline(model, checkpoint, TEXTS)


def test_the_readme_opens_with_what_the_trained_models_say(bundle_of, capfd):
    session = (bundles.FIXTURES.parent / "README.md").read_text().split("```")[1].replace("\\\n", " ")
    folders = {name: bundle_of(repo) for repo, name in re.findall(r"s1rt compile (\S+) -o (\S+)", session)}
    asked = re.findall(r"\$ s1rt ask (\S+) (.*)\n([^$]*)", session)
    assert len(asked) == 2
    for name, arguments, shown in asked:
        printed = commands.run(capfd, "ask", folders[name], *shlex.split(arguments)).out
        assert re.sub(r" *\d+%", "", printed).split() == re.sub(r" *\d+%", "", shown).split()


def test_the_example_service_guards_a_chat_with_the_trained_tagger(bundle_of, capsys):
    example = runpy.run_path(str(bundles.FIXTURES.parent / "examples/guard_service.py"))
    texts = "I am Nora Lind from Oslo.", "Is Amir Haddad meeting Nora Lind?"
    with TestClient(example["create_app"](str(bundle_of(ENTITIES)))) as client:
        reply = client.post("/chat", json={"messages": [{"role": "user", "content": text} for text in texts]})
    assert "Is [PER_2] meeting [PER_1]?" in capsys.readouterr().out and reply.text == f"You wrote: {texts[1]}"


def test_eval_finds_the_persons_that_the_pipeline_finds(bundle_of, tmp_path, capfd):
    from transformers import pipeline

    texts = public_data.entities(public("wnut17/test.conll"))[: int(os.environ.get("S1RT_EVAL_ROWS", 40))]
    tagger = pipeline("token-classification", downloaded(ENTITIES), aggregation_strategy="first")
    true = {(n, a, b) for n, (_, spans) in enumerate(texts) for a, b, label in spans if label == "person"}
    entities = ((n, each) for n, (text, _) in enumerate(texts) for each in tagger(text))
    said = {(n, each["start"], each["end"]) for n, each in entities if each["entity_group"] == "PER"}
    lines = [
        {
            "state": text,
            "questions": {"q": {"preset": "labels", "criteria": ["PER"]}},
            "expected": {"q": [{"start": a, "end": b, "label": "PER"} for at, a, b in true if at == n]},
        }
        for n, (text, _) in enumerate(texts)
    ]
    scores = found(capfd, "eval", bundle_of(ENTITIES), write_lines(tmp_path / "rows.jsonl", lines))
    ours, right = scores["questions"]["q"], len(true & said)
    assert right and (ours["precision"], ours["recall"]) == pytest.approx(
        (right / len(said), right / len(true))
    )


def test_eval_routes_the_intents_as_the_pipeline_does(bundle_of, tmp_path, capfd):
    from sklearn.metrics import accuracy_score, f1_score
    from transformers import pipeline

    names = ["card arrival", "exchange rate", "cancel transfer", "change pin"]
    rows = [
        (text, intent.replace("_", " ")) for text, intent in public_data.intents(public("banking77/test.csv"))
    ]
    texts, true = zip(*[row for row in rows if row[1] in names][::10], strict=True)
    router = pipeline("zero-shot-classification", downloaded(ZERO_SHOT))
    said = [
        each["labels"][0] for each in router(list(texts), names, hypothesis_template="This text is about {}.")
    ]
    questions = {"q": {"type": "choice", "criteria": names}}
    lines = [
        {"state": a, "questions": questions, "expected": {"q": b}} for a, b in zip(texts, true, strict=True)
    ]
    ours = found(capfd, "eval", bundle_of(ZERO_SHOT), write_lines(tmp_path / "rows.jsonl", lines))[
        "questions"
    ]["q"]
    assert ours["accuracy"] == pytest.approx(accuracy_score(true, said)) and ours["accuracy"] > 0.5
    assert ours["f1"] == pytest.approx(f1_score(true, said, average="macro"))
