"""With no option set, a command fails rather than pass on a part of its input, and leaks none of it."""

import json
import re
import shutil
from pathlib import Path

import pytest

import s1rt
from s1rt.runtime.files.digests import records_of
from tests.support import bundles, toy
from tests.support.commands import run
from tests.support.labelled import write_lines
from tests.support.tampering import edited_json

pytestmark = pytest.mark.slow

SECRET = "Quillfeather"
TEAM = {"team": {"type": "choice", "criteria": {"billing": None, "shipping": None}}}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, toy_bundle):
    monkeypatch.chdir(tmp_path)
    Path("toy").symlink_to(toy_bundle.folder)


def files_with_the_secret(folder):
    return {
        path.name
        for path in Path(folder).rglob("*")
        if path.is_file() and SECRET.encode() in path.read_bytes()
    }


@pytest.mark.parametrize("command", [("eval", "toy"), ("compare", "toy", "toy")], ids=lambda each: each[0])
def test_a_gate_fails_on_refused_rows_and_its_summary_quotes_none(command, capfd):
    wrong = {"state": f"My card, {SECRET}.", "questions": TEAM, "expected": {"team": "shipping"}}
    refused = wrong | {"state": {SECRET: "a"}, "questions": {"team": TEAM["team"] | {"over": "user"}}}
    rows = write_lines(Path("rows.jsonl"), [wrong, refused, '{"state": "cut sh'])
    outcome = run(capfd, *command, rows, "--report", "report")
    assert outcome.status == 1 and re.match(r"FAILED.* 2 refused", outcome.out.splitlines()[-1])
    assert files_with_the_secret("report") == {"report.html", "report.json"}
    assert "quotes the requests" in Path("report/report.html").read_text().partition("<h1")[0]
    assert [run(capfd, *command, rows, "--max", f"refused={most}").status for most in (1, 2)] == [1, 0]


def test_calibrate_fails_and_writes_nothing_if_it_misses_the_recall(capfd):
    lines = toy.lines(toy.VALIDATION)[:120]
    for line in lines:  # a label that is a part of a word, which no threshold finds
        line["expected"]["pii"].append({"start": 0, "end": 1, "label": "PHONE_NUMBER"})
    outcome = run(
        capfd, "calibrate", "toy", write_lines(Path("rows.jsonl"), lines), "-o", "out", "--recall", 0.99
    )
    assert outcome.status == 1 and "0.99 was not reached" in outcome.out and not Path("out").exists()


def test_traffic_that_is_frozen_and_verified_stays_out_of_the_cache_and_the_summary(
    vela_bundle, capfd, monkeypatch, cache
):
    monkeypatch.setenv(
        "S1RT_CACHE", str(shutil.copytree(cache, "cache", ignore=shutil.ignore_patterns(".*")))
    )
    assert run(capfd, "freeze", bundles.VELA, "-o", "built-in").status == 0

    def entries():
        return {
            path for kind in ("frozen", "reference", "outputs") for path in Path("cache").glob(f"{kind}/*")
        }

    kept = entries()
    questions = {"q": {"type": "choice", "criteria": {SECRET: None, "b": None}}}
    write_lines(Path("rows.jsonl"), [{"state": f"I am {SECRET}.", "questions": questions}])
    assert run(capfd, "freeze", bundles.VELA, "-o", "frozen", "--requests", "rows.jsonl").status == 0
    with edited_json(Path("frozen/0.json")) as exchange:
        exchange["response"]["answers"]["q"]["probabilities"][SECRET] += 0.1
    with edited_json(Path("frozen/manifest.json")) as manifest:
        manifest["files"] |= records_of(Path("frozen"), ["0.json"])
    arguments = "--frozen", "frozen", "--mode", "fast", "--report", "report"
    assert run(capfd, "verify", vela_bundle.folder, *arguments).status == 1
    assert files_with_the_secret("report") == {"report.html", "report.json"}
    assert entries() == kept != set()


@pytest.mark.parametrize(
    "arguments",
    [
        ("slim", "toy", "--backend", "cpu", "-o", "s3://models/v2"),
        ("export", bundles.TOY, "-o", "gs://models"),
        ("batch", "toy", toy.TEST, "-o", "https://example.com/out.jsonl"),
        ("eval", "toy", toy.TEST, "--report", "s3://reports"),
        ("verify", "toy", "--report", "az://reports"),
    ],
    ids=lambda each: each[0],
)
def test_a_url_is_no_output(arguments, capfd):
    outcome = run(capfd, *arguments)
    assert (outcome.status, "not a URL" in outcome.err, [*Path().iterdir()]) == (2, True, [Path("toy")])


def test_nor_is_it_in_python():
    with pytest.raises(s1rt.S1rtError, match="not a URL"):
        s1rt.compile(bundles.TOY, "s3://models/v2")


def test_serve_does_not_listen_to_the_world_without_a_key(capfd):
    outcome = run(capfd, "serve", "toy", "--host", "0.0.0.0", "--port", 0)
    assert outcome.status == 2 and "--no-auth" in outcome.err


def test_a_printed_redaction_shows_nothing_that_was_removed(capfd):
    printed = run(capfd, "ask", "toy", "--redact", "--json", "--text", "Write to nora@example.com.").out
    assert json.loads(printed)["text"] == "Write to [EMAIL_ADDRESS]." and "nora" not in printed


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_batch_counts_the_rows_that_it_was_allowed_to_cut(format, capfd):
    write_lines(Path("rows.jsonl"), [{"state": text, "questions": TEAM} for text in ("a", "\u9f98" * 6000)])
    arguments = "batch", "toy", "rows.jsonl", "-o", f"out.{format}"
    assert "1 answered, 1 bad." in run(capfd, *arguments).err
    for flags in (["--overwrite"], []):  # the second run only reads what the first one wrote
        assert (
            "0 bad. Text was cut, and not all read, in 1"
            in run(capfd, *arguments, "--overflow", "truncate", *flags).err
        )
    assert Path(f"out.{format}").read_bytes().startswith(b"{") == (format == "jsonl")


def test_batch_writes_no_text_under_a_workbooks_name(capfd):
    outcome = run(capfd, "batch", "toy", toy.TEST, "-o", "out.xlsx", "--format", "csv")
    assert outcome.status == 2 and not Path("out.xlsx").exists()


@pytest.mark.parametrize("flags", [(), ("--overflow", "truncate")], ids=["as it was", "with the flag"])
def test_a_batch_of_an_earlier_release_resumes_under_its_rules(flags, capfd):
    states = "a", '{"user": "b"}', "b", "\u9f98" * 6000
    write_lines(Path("rows.jsonl"), [{"state": state, "questions": TEAM} for state in states])
    arguments = "batch", "toy", "rows.jsonl", "-o", "out"
    assert run(capfd, *arguments).status == 1
    Path("out").write_text(Path("out").read_text().splitlines(keepends=True)[0])
    Path("out.journal").write_text(Path("out.journal").read_text().replace(',"legacy":false', ""))
    assert run(capfd, *arguments, *flags).status == 0
    _, parsed, plain, cut = map(json.loads, Path("out").read_text().splitlines())
    assert parsed["usage"] == plain["usage"] and cut["x_truncated"]
