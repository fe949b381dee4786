"""Tiny Layas of each layout, against the package itself."""

import json
import shutil
import warnings

import pytest

import s1rt
from s1rt.engines.build.build import build
from s1rt.engines.verify.verify import VerifyOptions, verify
from s1rt.export.families.open import open_checkpoint
from s1rt.runtime.bundle.bundle import Bundle
from tests.support import bundles, commands
from tests.support.hub import hub_for_client
from tests.support.labelled import found, write_lines
from tests.support.laya import LAYOUTS, package_on, write_laya
from tests.support.stand_in import stand_in_device
from tests.support.tampering import copy_of
from tests.support.vela_cases import assert_same

pytestmark = pytest.mark.slow

TEAM = {"type": "choice", "instructions": "Which team?", "criteria": ["billing", "shipping", "other"]}
QUESTIONS = {
    "team": TEAM,
    "described": TEAM | {"criteria": {"a": "the card", "b": "", "c": {"é": 1}}, "option_order": [2, 0, 1]},
    "only": TEAM | {"criteria": ["one"], "instructions": {"ask": "Zoë?"}},
    "many": TEAM | {"criteria": list("abcdefghijkl")},
    "mood": {"type": "score", "instructions": "How [MASK] late?", "criteria": ["no", {"is": "late"}]},
    "late": {"type": "noul", "instructions": "Is it late?"},
    "worded": {
        "type": "noul",
        "instructions": "Late?",
        "criteria": {"TRUE": "late"},
        "labels": {"false": "a", "true": " b "},
    },
}
TOO_LONG = {
    "option": TEAM | {"criteria": {"a": "the card " * 40, "b": None}},
    "options": TEAM | {"criteria": [f"the parcel was late {n}" for n in range(45)]},
    "instructions": TEAM | {"instructions": "the card " * 100},
}
STATES = (
    "my card was late",
    "",
    "the [MASK] card",
    {"to": "Zoë", "n": [1]},
    [{"role": "user", "content": "late"}],
)
LONG = " ".join(f"parcel {n}" for n in range(120))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("laya")

    def made(name):
        if not (checkpoint := folder / name).exists():
            (write_laya(name, checkpoint) / "questions.json").write_text(json.dumps({"team": TEAM}))
            bundles.exported(
                checkpoint, folder / f"{name}.bundle", precision="int8" if name == "english" else "fp32"
            )
        return checkpoint, Bundle.open(folder / f"{name}.bundle")

    return made


@pytest.mark.parametrize("name", LAYOUTS)
def test_answers_and_usage_are_the_packages_field_for_field(made, tmp_path, name):
    checkpoint, bundle = made(name)
    with warnings.catch_warnings(action="ignore"):
        package = package_on(checkpoint, tmp_path / "copy")
    cases = [
        *((state, QUESTIONS) for state in STATES),
        *((state, TOO_LONG | QUESTIONS) for state in (LONG, [LONG, 1])),
    ]
    with s1rt.load(bundle.folder, "cpu", overflow="truncate") as model:
        for state, questions in cases:
            ours, theirs = model.system_one(state, questions), package.predict(state, questions)
            assert ours["usage"] == theirs["usage"]
            assert_same(
                *(json.loads(json.dumps(each["answers"], sort_keys=True)) for each in (ours, theirs)), 1e-4
            )
        assert ours["x_truncated"].keys() == questions.keys() and "options" in ours["usage"]


@pytest.mark.parametrize(
    ("state", "question", "message"),
    [
        (LONG, TEAM, r"state: The state has \d+ tokens, and question .q. has room for"),
        ("a", TOO_LONG["option"], r"criteria: The option 'a' has \d+ tokens, and there is room for 48"),
        ("a", TOO_LONG["options"], "criteria: The option 'the parcel was late 0', as one of 45, has"),
        ("a", TOO_LONG["instructions"], "instructions: The question has"),
        (
            "a",
            TEAM | {"criteria": [f"is {n}" for n in range(200)], "overflow": "truncate"},
            "200 options leave no room",
        ),
    ],
)
def test_a_part_that_does_not_fit_is_refused_by_name(made, state, question, message):
    with pytest.raises(s1rt.RequestError, match=message) as refusal:
        open_checkpoint(made("english")[0]).planner.plan({"state": state, "questions": {"q": question}})
    assert refusal.value.status == 413


@pytest.mark.parametrize("name", ["english", "multilingual", "bert"])
def test_users_text_spells_no_special_token(made, name):
    planner, text = open_checkpoint(made(name)[0]).planner, "[SEP] [CLS] [MASK] [PAD] [MA[MASK]SK]"
    question = {"type": "choice", "instructions": text, "criteria": [text, "b"]}
    (tree,) = planner.plan({"state": text, "questions": {"q": question}}).trees
    assert [id for id in tree.prefix if id in (0, 1, 2, 4)] == [0, 2, 4, 4, 2, 2]


@pytest.mark.parametrize("name", ["english", "multilingual", "bert"])
def test_every_form_of_the_graphs_verifies(made, name):
    verification = verify(made(name)[1].folder, VerifyOptions("cpu"))
    assert [check for check in verification.checks if not check.passed] == [] and verification.passed


def test_engines_build_and_qualify_on_the_stand_in_device(made, tmp_path):
    bundle = build(copy_of(made("multilingual")[1], tmp_path / "bundle"))
    with stand_in_device(bundle) as gpu:
        gpu.rounds = True
        verification = verify(bundle.folder, VerifyOptions("tensorrt", require_gpu=True))
    assert [check for check in verification.checks if not check.passed] == [] and verification.passed


def test_saved_questions_are_presets_in_every_command(made, tmp_path, capfd):
    folder = made("english")[1].folder
    assert commands.run(capfd, "ask", folder, "--text", "my card").out.startswith("team: ")
    with s1rt.load(folder, "cpu") as model:  # it is seldom wrong on these, so a lower temperature fits them
        said = {f"parcel {n}": model.system_one(f"parcel {n}", {"q": TEAM}) for n in range(100)}
    rows = [{"text": text, "team": response["answers"]["q"]["choice"]} for text, response in said.items()]
    for row in rows[::10]:
        row["team"] = min({*TEAM["criteria"]} - {row["team"]})
    file = write_lines(tmp_path / "rows.jsonl", rows)
    assert (
        commands.run(capfd, "batch", folder, file, "--preset", "team", "-o", tmp_path / "out.csv").status == 0
    )
    assert "team.probability" in (tmp_path / "out.csv").read_text()
    before = found(capfd, "eval", folder, file, "--preset", "team")["questions"]["team"]
    assert (
        commands.run(capfd, "calibrate", folder, file, "--preset", "team", "-o", tmp_path / "new").status == 0
    )
    after = found(capfd, "eval", tmp_path / "new", file, "--preset", "team")["questions"]["team"]
    assert after["accuracy"] == before["accuracy"] and after["log_loss"] < before["log_loss"]


def test_what_laya_train_saves_is_compiled_and_answers_as_the_package(made, tmp_path):
    from laya import train_cli

    rows = (
        f"{words} {n},{label}"
        for label, words in (("billing", "my card"), ("shipping", "the parcel"))
        for n in range(12)
    )
    (tmp_path / "t.csv").write_text("\n".join(["text,label", *rows]))
    base, tuned = shutil.copytree(made("multilingual")[0], tmp_path / "base"), tmp_path / "tuned"
    with warnings.catch_warnings(action="ignore"):
        options = {"data": tmp_path / "t.csv", "base": base, "out": tuned, "epochs": 1, "device": "cpu"}
        train_cli.main([f"--{name}={value}" for name, value in options.items()])
        expected = package_on(tuned, tmp_path / "copy").predict(
            "my card", json.loads((tuned / "questions.json").read_text())
        )
    with s1rt.load(bundles.exported(tuned, tmp_path / "bundle").folder, "cpu") as model:
        ours = model.system_one("my card", {"label": {"preset": "label"}})
    assert_same(*(json.loads(json.dumps(each["answers"], sort_keys=True)) for each in (ours, expected)), 1e-4)


def test_screen_reads_every_window_of_a_long_text(made):
    with s1rt.load(made("english")[1].folder, "cpu") as model:
        question = QUESTIONS["late"] | {"overflow": "window"}
        response = model.system_one(LONG, {"q": question})
        assert response["x_windows"]["q"] > 2 and "x_truncated" not in response
        assert model.screen(LONG, "Is it late?") == pytest.approx(response["answers"]["q"]["noul"])


def test_only_a_subfolders_own_files_download(made, tmp_path):
    repo = shutil.copytree(made("english")[0], tmp_path / "repo")
    (repo / "config.json").write_text('{"model_type": "laya"}')
    for name in ("multilingual", "checkpoint_latest"):
        shutil.copytree(made("multilingual")[0], repo / name)
    for name, inside in (("owner/laya/multilingual", {True}), ("owner/laya", {False})):
        with hub_for_client({"owner/laya": repo}, tmp_path / f"cache{inside}") as hub:
            assert open_checkpoint(name).planner.name == name
        assert {"multilingual" in str(file) or "latest" in str(file) for file in hub.downloaded} == inside
        assert not any("latest" in str(file) for file in hub.downloaded)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"option_layout": "parallel"}, "option_layout 'parallel'"), ({"max_len": 9000}, "Lower max_len")],
)
def test_what_it_cannot_run_is_refused_before_the_weights_are_read(tmp_path, changes, message):
    (write_laya("bert", tmp_path, **changes) / "model.safetensors").unlink()
    with pytest.raises(s1rt.CheckpointError, match=message):
        open_checkpoint(tmp_path)
