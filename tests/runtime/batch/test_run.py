import base64
import csv
import errno
import io
import itertools
import json
import re
import signal
import threading

import pyarrow.parquet
import pytest
import python_calamine
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from PIL import Image

import s1rt
from s1rt.cli import console, main
from s1rt.runtime.backends.ort.cpu import CpuBackend
from s1rt.runtime.batch.answering import IN_FLIGHT, answer_rows
from s1rt.runtime.batch.output import OutputFile
from s1rt.runtime.batch.rows import InputRows, Row
from tests.support import batches
from tests.support.texts import ANY_TEXT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def vela(vela_bundle):
    with s1rt.load(vela_bundle.folder, "cpu") as model:
        yield model


@pytest.fixture
def run(vela_bundle, tmp_path, monkeypatch, capsys):
    """The exit status and the messages of a run that writes out.jsonl."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "questions.json").write_text(json.dumps(batches.QUESTIONS))

    def run(*arguments, bundle=vela_bundle):
        with pytest.raises(SystemExit) as exit:
            main(["batch", str(bundle.folder), "-o", "out.jsonl", "--backend", "cpu", *map(str, arguments)])
        return exit.value.code, capsys.readouterr().err

    return run


def screenshot():
    Image.new("RGB", (64, 64), "teal").save(png := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


@pytest.mark.parametrize("fixture", ["vela_bundle", "cua_text_bundle", "cua_image_bundle"])
def test_a_table_gets_the_models_own_answers(run, tmp_path, request, fixture):
    bundle = request.getfixturevalue(fixture)
    column, cell = ("image", screenshot()) if "image" in fixture else ("text", "My parcel is late.")
    (tmp_path / "in.csv").write_text(f'id;{column}\n006;\n007;"{cell}"\n')
    assert run("in.csv", "--questions", "questions.json", bundle=bundle)[0] == 1
    bad, good = batches.read_lines(tmp_path / "out.jsonl")
    message = f"The row has no text in '{column}'."
    assert bad == {"row": 1, "id": "006", "error": {"status": 400, "message": message, "line": 2}}
    assert (good["row"], good["id"]) == (2, "007")
    with s1rt.load(bundle.folder, "cpu") as model:
        state = {"image": cell} if column == "image" else cell
        batches.assert_same_answer(good, model.system_one(state, batches.QUESTIONS))


WORDS = {"words": {"type": "span", "criteria": {"PERSON": None}, "threshold": 0}}
CELL = ANY_TEXT.filter(str.strip)
COLUMNS = st.sampled_from([["text"], ["state"], ["title", "body"], ["prompt", "context", "response"]])


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(COLUMNS.flatmap(lambda names: st.fixed_dictionaries(dict.fromkeys(names, CELL))), st.booleans())
@example({"text": '{"user": "I am Nora Lind", "answer": "ok"}'}, True)
@example({"text": "It is late.\r\n\r\nI am Nora Lind"}, True)
@example({"user": '{"answer": "Nora"}', "answer": "Lind"}, False)
def test_each_span_slices_its_cell_and_at_threshold_0_no_word_survives(vela, tmp_path_factory, cells, as_csv):
    with (path := tmp_path_factory.getbasetemp() / "spans").open("w", encoding="utf-8", newline="") as file:
        if as_csv:  # in which a line may start with a byte order mark
            assume("\ufeff" not in "".join(cells.values()))
            csv.writer(file).writerows([["id", *cells], [1, *cells.values()]])
        else:
            json.dump(cells, file, ensure_ascii=False)
    [line] = answer_rows(vela, InputRows.open(path, WORDS, texts=[*cells], encoding="utf-8"))
    left = {name: list(cell) for name, cell in cells.items()}
    for span in json.loads(line)["spans"]["words"]:
        [name] = [span["input"]] if len(cells) > 1 else cells
        assert cells[name][span["start"] : span["end"]] == span["text"]
        left[name][span["start"] : span["end"]] = " " * len(span["text"])
    assert not re.search(r"\w", "".join(itertools.chain(*left.values())))


def test_a_preset_needs_no_questions_file(run, vela, tmp_path):
    (tmp_path / "in.csv").write_text("text\nI am Nora Lind of Bergen.\n")
    assert "must be one of" in run("in.csv", "--preset", "pie")[1]
    assert run("in.csv", "--preset", "pii")[0] == 0
    [line] = batches.read_lines(tmp_path / "out.jsonl")
    expected = vela.system_one("I am Nora Lind of Bergen.", {"pii": {"preset": "pii"}})
    assert (line["usage"], line["spans"]) == (expected["usage"], expected["spans"])


def test_a_killed_run_resumes_and_still_reports_its_early_bad_row(run, vela, vela_bundle, tmp_path):
    source, output = batches.write_requests(tmp_path / "in.jsonl", 300, bad={2}), tmp_path / "out.jsonl"
    with batches.start(vela_bundle.folder, source, "-o", output) as process:
        batches.wait_for_rows(process, output, 3)
        process.kill()
    kept = output.read_bytes().splitlines(keepends=True)[:-1]
    output.write_bytes(output.read_bytes()[:-20])
    status, log = run(source)
    assert (status, f"Resuming: {len(kept)} of 300" in log, "line 2" in log) == (1, True, True)
    assert output.read_bytes().startswith(b"".join(kept))
    batches.assert_complete(output, vela, 300, bad={2})
    assert run(source)[0] == 1


def test_a_failing_backend_stops_the_run_and_spoils_no_row(run, vela, tmp_path, monkeypatch):
    source, output = batches.write_requests(tmp_path / "in.jsonl", 80), tmp_path / "out.jsonl"
    real = CpuBackend.run

    def failing(self, program):
        if output.stat().st_size:
            raise s1rt.BackendError("Out of memory.")
        return real(self, program)

    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "run", failing)
        status, log = run(source)
    assert (status, "Out of memory." in log) == (2, True)
    assert 0 < len(batches.read_lines(output)) < 80
    assert run(source)[0] == 0
    batches.assert_complete(output, vela, 80)


def test_a_changed_input_questions_file_or_model_is_not_resumed(run, tmp_path, cua_text_bundle):
    for name, text in (("in.csv", "Hi"), ("other.csv", "Ho")):
        (tmp_path / name).write_text(f"id,text,note\n1,{text},Bye\n")
    (tmp_path / "other.json").write_text(json.dumps({"other": batches.QUESTIONS["team"]}))
    asking = ("--questions", "questions.json")
    assert run("in.csv", *asking)[0] == 0
    before = (tmp_path / "out.jsonl").read_bytes()
    for (status, log), cause in (
        (run("other.csv", *asking), "another input"),
        (run("in.csv", *asking, "--text", "note"), "other columns"),
        (run("in.csv", "--questions", "other.json"), "other questions"),
        (run("in.csv", *asking, bundle=cua_text_bundle), "another model"),
        (run("in.csv", *asking, "--overflow", "truncate"), "other settings"),
    ):
        assert (status, cause in log) == (2, True), log
    assert (tmp_path / "out.jsonl").read_bytes() == before
    assert run("other.csv", *asking, "--overwrite")[0] == 0
    assert (tmp_path / "out.jsonl").read_bytes() != before


def test_csv_carries_columns_along_and_resumes(run, vela, tmp_path):
    (tmp_path / "in.csv").write_text('id,text,team\n1,"=1+1\nis late",billing\n2,,\n3,Hi,shipping\n')
    asking, output = ("in.csv", "--questions", "questions.json", "-o", "out.csv"), tmp_path / "out.csv"
    status, log = run(*asking, "--keep", "team", "--format", "jsonl")
    assert (status, f"Digest: {vela.digest}" in log) == (1, True)
    first, *_ = batches.read_lines(output)
    assert first["columns"] == {"team": "billing"}

    as_csv = (*asking, "--keep", "text", "--keep", "team")
    assert "another layout" in run(*as_csv)[1]
    assert run(*as_csv, "--overwrite")[0] == 1
    output.write_bytes(output.read_bytes()[:-9])
    assert "Resume with --precision fp32" in run(*as_csv, "--precision", "int8")[1]
    status, log = run(*as_csv, "--precision", "fp32", "--threads", 2)
    assert (status, "Resuming: 2 of 3" in log, "2 threads" in log, "on line 4" in log) == (
        1,
        True,
        True,
        True,
    )
    with output.open(encoding="utf-8-sig", newline="") as file:
        found = [(row["id"], row["text"], row["input.team"], row["team"]) for row in csv.DictReader(file)]
    assert found[:2] == [
        ("1", "'=1+1\nis late", "billing", first["answers"]["team"]["choice"]),
        ("2", "", "", ""),
    ]
    assert len(found) == 3


def cells_of(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".csv":
        return list(csv.DictReader(path.read_text("utf-8-sig").splitlines(), delimiter=";"))
    names, *rows = (
        python_calamine.load_workbook(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.parquet"])
def test_every_table_keeps_its_cells_and_resumes_after_a_failed_write(run, vela, tmp_path, monkeypatch, name):
    def failing(self, line, write=OutputFile.write):
        if self.tally.rows == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, line)

    (tmp_path / "in.csv").write_text("id;text;note\n007;Hi;=1+1\n008;Ho;b\n009;Late;c\n")
    questions = batches.QUESTIONS | {"late": {"type": "noul", "threshold": 0.999}}
    (tmp_path / "questions.json").write_text(json.dumps(questions))
    command = "in.csv", "--questions", "questions.json", "--keep", "*", "-o", name
    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "write", failing)
        status, log = run(*command)
    assert (status, f"Cannot write {name}: No space" in log, "same command" in log) == (2, True, True)
    assert "Resuming: 2 of 3" in run(*command)[1]

    first, *_ = rows = cells_of(tmp_path / name)
    assert [(row["id"], row["text"]) for row in rows] == [("007", "Hi"), ("008", "Ho"), ("009", "Late")]
    assert (first["note"], first["late.choice"]) == ("'=1+1" if "csv" in name else "=1+1", "no")
    expected = max(vela.system_one("Hi", questions)["answers"]["team"]["probabilities"].values())
    assert float(str(first["team.probability"]).replace(",", ".")) == pytest.approx(expected, abs=1e-5)


def test_a_workbook_that_someone_has_made_or_edited_is_left_alone(run, tmp_path):
    (tmp_path / "in.csv").write_text("text\nHi\n")
    command, output = ("in.csv", "--questions", "questions.json", "-o", "out.xlsx"), tmp_path / "out.xlsx"
    output.write_text("mine")
    assert (run(*command)[0], run(*command, "--format", "csv")[0], output.read_text()) == (2, 2, "mine")
    assert run(*command, "--overwrite")[0] == 0 and len(cells_of(output)) == 1
    output.write_text("edited")
    assert (run(*command)[0], output.read_text()) == (0, "edited")


STUCK_AT_ROW_3 = """
import itertools, signal, sys, threading
from concurrent.futures import Future
from s1rt.cli import main
from s1rt.runtime.model import Model

submit, rows, hang = Model.submit, itertools.count(1), threading.Event().wait
Model.submit = lambda model, plan: Future() if next(rows) == 3 else submit(model, plan)
Model.close = lambda model: hang()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
main(sys.argv[1:])
"""


def test_ctrl_c_does_not_wait_for_the_rows_in_flight(run, vela, vela_bundle, tmp_path):
    source, output = batches.write_requests(tmp_path / "in.jsonl", 5), tmp_path / "out.jsonl"
    with batches.start(vela_bundle.folder, source, "-o", output, program=("-c", STUCK_AT_ROW_3)) as process:
        batches.wait_for_rows(process, output, 2)
        process.send_signal(signal.SIGINT)
        log = process.communicate(timeout=120)[1]
    assert (process.returncode, "To resume, run the same command" in log, "Traceback" in log) == (
        130,
        True,
        False,
    )
    assert "Resuming: 2 of 5" in run(source)[1]
    batches.assert_complete(output, vela, 5)


def test_the_input_is_never_overwritten(run, tmp_path):
    source = batches.write_requests(tmp_path / "in.jsonl", 1)
    (tmp_path / "out.jsonl").symlink_to(source)
    status, log = run(source, "--overwrite")
    assert (status, "would replace" in log, "state" in source.read_text()) == (2, True, True)


def test_faulty_questions_are_refused_once(run, tmp_path):
    (tmp_path / "in.csv").write_text("text\nHi\nHo\n")
    (tmp_path / "questions.json").write_text('{"team": {"type": "chioce"}}')
    status, log = run("in.csv", "--questions", "questions.json")
    assert (status, "questions.team.type" in log, (tmp_path / "out.jsonl").exists()) == (2, True, False)


def test_a_log_gets_plain_lines_of_progress(run, tmp_path, monkeypatch):
    monkeypatch.setattr(console, "_LOG_SECONDS", 0)
    _, log = run(batches.write_requests(tmp_path / "in.jsonl", 2))
    assert "1 of 2 rows (50%)" in log
    assert "\r" not in log and "\x1b" not in log


def test_an_endless_input_is_read_only_a_little_ahead_and_shares_passes(vela, monkeypatch):
    numbers, filled, real = itertools.count(1), threading.Event(), CpuBackend.run

    def rows():
        for number in numbers:
            if number == IN_FLIGHT:
                filled.set()
            yield Row(number, number, '"\u2028"', batches.request(number))

    monkeypatch.setattr(CpuBackend, "run", lambda self, program: filled.wait(60) and real(self, program))
    before, stream = vela.counters.passes, answer_rows(vela, rows())
    lines = list(itertools.islice(stream, 40))
    stream.close()
    assert [json.loads(line)["row"] for line in b"".join(lines).decode().splitlines()] == [*range(1, 41)]
    assert next(numbers) <= 41 + IN_FLIGHT
    assert vela.counters.passes - before < 40
