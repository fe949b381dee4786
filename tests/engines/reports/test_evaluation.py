import json
import re
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest

from s1rt.engines.reports.evaluation import document_of
from s1rt.engines.reports.formats import as_page
from s1rt.engines.reports.scores import evaluation_report
from s1rt.evaluate.limits import limit_on
from s1rt.evaluate.results import Evaluation, Run
from s1rt.evaluate.scorecard import Scorecard
from s1rt.scoring.outcomes import Expected
from tests.support.bundles import FIXTURES
from tests.support.commands import run
from tests.support.labelled import decided, row, write_lines

VELA = FIXTURES / "format-1"
HOSTILE = "<script>|`[a](b)\x1b[2J{{7*7}}"
RUN = Run("tuned", "vela", "0" * 64, "cpu", "fp32", "a CPU", 1, 0, 0, (), 1.0, 1.0, 1.0, "2026-01-02")


@pytest.mark.parametrize(
    ("command", "options", "shown"),
    [
        (["eval", VELA], ["--min", "f1=1"], ["Reliability", "Threshold sweep", "Confusion", "<mark"]),
        (
            ["compare", VELA, FIXTURES / "format-1-cua"],
            ["--max-changed", 0],
            ["Speed", "Broken rows"],
        ),
    ],
)
def test_a_missed_limit_shows_in_every_format_and_users_text_stays_text(
    capfd, tmp_path, command, options, shown
):
    criteria = dict.fromkeys([HOSTILE, "b"])
    questions = {
        HOSTILE: {"type": "choice", "criteria": criteria},
        "s": {"type": "span", "criteria": criteria},
    }
    spans = [{"start": 1, "end": 12, "label": HOSTILE}]
    lines = [
        {"id": HOSTILE, "state": HOSTILE, "questions": questions, "expected": {HOSTILE: name, "s": spans}}
        for name in criteria
    ]
    result = run(
        capfd,
        *command,
        write_lines(tmp_path / "l.jsonl", lines),
        *options,
        "--backend",
        "cpu",
        "--report",
        tmp_path,
    )
    assert result.status == 1, result.err
    assert "FAILED" in result.out.splitlines()[-1] and "\x1b" not in result.out

    page = (tmp_path / "report.html").read_text()
    assert all(
        part in page for part in [*shown, "<title>Failed", "&lt;script&gt;", "{{7*7}}", "default-src 'none'"]
    )
    assert "<script" not in page and "\x1b" not in page
    summary = (tmp_path / "summary.md").read_text()
    assert "## Failed" in summary
    assert not re.search(r"(?<!\\)(<script|\[a)", re.sub(r"``.*?``|(?<!\\)`[^`\n]*`", "", summary))
    data = json.loads((tmp_path / "report.json").read_text())
    assert (data["passed"], data["command"], next(iter(data["questions"]))) == (False, command[0], HOSTILE)
    missed = sum(not limit["passed"] for limit in data["limits"])
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == str(1 + missed)

    assert run(capfd, *command, tmp_path / "absent.jsonl", "--report", tmp_path).status == 2
    assert [path.name for path in tmp_path.iterdir()] == ["l.jsonl"]  # no old verdict is left


@pytest.mark.parametrize(
    ("limit", "value", "written"),
    [
        (0.02, 1 / 120, ["0.0200", "0.00833"]),
        (0.9, 0.89996, ["0.90000", "0.89996"]),
        (0.9995, 1.0, ["0.9995", "1.000"]),
        (1500.0, 1200, ["1,500", "1,200"]),
    ],
)
def test_rounding_changes_no_limit_and_hides_no_miss(limit, value, written):
    words = dict.fromkeys(("command", "headline", "subject", "verdict"), "")
    empty = dict.fromkeys(("tables", "sections", "notes"), ())
    limits = [limit_on("m", "minimum", limit, value)]
    document = document_of(**words, **empty, passed=True, limits=limits, runs={"Model": RUN}, result=RUN)
    assert [cell.text for cell in document.tables[0].rows[0][2:4]] == written


@pytest.mark.parametrize(
    "command", [["eval", "tuned"], ["compare", "tuned", "tuned"], ["calibrate", "-o", "out", "tuned"]]
)
def test_every_format_has_the_date_and_names_the_bundle(capfd, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned").symlink_to(VELA)
    line = {"state": "x", "questions": {"q": {"type": "noul", "instructions": "?"}}, "expected": {"q": True}}
    rows, start = write_lines(tmp_path / "l.jsonl", [line]), datetime.now(UTC).replace(microsecond=0)
    out = run(capfd, *command, rows, "--backend", "cpu", "--report", tmp_path).out
    data = json.loads((tmp_path / "report.json").read_text())
    date, model = datetime.fromisoformat(data["date"]), data.get("run", data.get("old"))["model"]
    assert start <= date <= datetime.now(UTC)
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("timestamp") == data["date"]
    for text in (
        out,
        *((tmp_path / name).read_text() for name in ("report.html", "summary.md", "junit.xml")),
    ):
        assert f"{date:%Y-%m-%d %H:%M:%S} UTC" in text and f"tuned ({model}, fp32" in text


def test_a_threshold_can_be_read_from_a_confident_models_sweep():
    card = Scorecard()
    for number, (label, yes) in enumerate([("no", 0.003), ("yes", 0.03), *[("yes", 0.9995)] * 3]):
        card.add(row(number), "noul", Expected((label,)), decided("noul", ("no", "yes"), [1 - yes, yes]))
    report = evaluation_report(Evaluation("rows", 5, 0, 0, 0, RUN, {"q": card.scores("noul")}, ()))
    sweep = report.details["sections"][0].plots[1]
    assert [(each[0].aside, *(cell.text for cell in each)) for each in sweep.table.rows] == [
        ("in use", "0.500", "1.00", "0.750", "0.857"),
        ("", "0.00100 to 0.00200", "0.800", "1.00", "0.889"),
        ("best F1", "0.00500 to 0.0200", "1.00", "1.00", "1.00"),
        ("", "0.0500 to 0.999", "1.00", "0.750", "0.857"),
    ]
    assert [sweep.x.position(at) for at in (0, 0.01, 0.5, 1)] == pytest.approx([0, 1 / 6, 0.5, 1], abs=1e-3)
    page = as_page(report)
    assert '<path class="in-use" d="M169.0 180V10H169.0V180Z"/>' in page
    assert "0.00500 to 0.0200" in page
